"""Counts the accesses of a launch without running it, for `analysis/cost.py`."""
