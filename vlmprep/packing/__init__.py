"""Packs sample lengths into few bins, with an optional limit on the images in a bin."""

from vlmprep.packing.planner import knapsack, plan_bins

__all__ = ["knapsack", "plan_bins"]
