"""Stages tiles through shared memory. `mapping.py` is the way in."""
