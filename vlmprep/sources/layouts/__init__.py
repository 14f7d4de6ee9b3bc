"""Turns a raw row into a `Chat`: finds which columns hold what, and reads each of them."""

from vlmprep.sources.layouts.columns import NAMES, folded
from vlmprep.sources.layouts.detection import detect
from vlmprep.sources.layouts.layout import Layout
from vlmprep.sources.layouts.stored import STORED, ExportedLayout
from vlmprep.sources.layouts.values import Number, RawRow

__all__ = ["NAMES", "STORED", "ExportedLayout", "Layout", "Number", "RawRow", "detect", "folded"]
