"""`prepare-geometry3k`."""


def prepare_geometry3k() -> None:
    """Write Geometry3K for verl."""
    raise NotImplementedError
