"""Cheaper arithmetic: algebra before precision is chosen, and the choice of instructions after."""
