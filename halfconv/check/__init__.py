"""Runs a program as it is and converted, and compares what the two runs did."""
