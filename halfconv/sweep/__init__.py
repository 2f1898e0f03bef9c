"""Converts every file of a tree by itself, in parallel, and counts the results."""
