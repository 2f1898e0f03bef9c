"""Runs original and converted side by side."""
