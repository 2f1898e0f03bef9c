"""Measures a device, and fits its profile."""
