"""The dataset format's one owner: its manifest, columns and files, and how a dataset is replaced, copied, verified."""
