"""Rewrites threads that work together as independent ones, which a mapping can then lay out afresh."""
