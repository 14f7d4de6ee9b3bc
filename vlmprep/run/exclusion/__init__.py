"""`--exclude`: reading benchmarks, and finding the training rows that match theirs by question and by media."""
