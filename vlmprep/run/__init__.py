"""A run, from settings to a finished dataset. docs/architecture.md follows a row through these modules."""
