"""Checks that a model reads a dataset's batches as it reads each sample alone, and as inference would prompt it."""
