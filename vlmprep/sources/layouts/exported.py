"""Keeps the old import path of `ExportedLayout` working."""

from vlmprep.sources.layouts.stored import ExportedLayout

__all__ = ["ExportedLayout"]
