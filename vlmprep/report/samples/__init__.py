"""From a dataset's rows to samples as a reader sees them."""
