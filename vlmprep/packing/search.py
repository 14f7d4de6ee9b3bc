from vlmprep.packing.histogram import Histogram, Plan
from vlmprep.packing.stock import Stock


def best_plan(histogram: Histogram) -> Plan:
    return Stock(histogram).finish()
