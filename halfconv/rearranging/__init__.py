"""Gives the device buffers of a whole program other layouts, where that pays."""
