"""Builds whole programs and runs them, on a GPU or on the CPU device."""
