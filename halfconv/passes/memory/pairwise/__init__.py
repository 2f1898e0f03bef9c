"""Sums in which every thread meets every element, as in an n-body force."""
