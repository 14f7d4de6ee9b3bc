"""From a raw row to a `Chat`: which columns hold what, and how each is read."""

from vlmprep.sources.layouts.detection import detect
from vlmprep.sources.layouts.layout import Layout
from vlmprep.sources.layouts.stored import STORED
from vlmprep.sources.layouts.values import Number

__all__ = ["STORED", "Layout", "Number", "detect"]
