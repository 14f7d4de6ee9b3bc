"""Bin packing of sample lengths, with an optional limit on the images in a bin."""

from vlmprep.packing.bins import knapsack
from vlmprep.packing.plan import plan_bins

__all__ = ["knapsack", "plan_bins"]
