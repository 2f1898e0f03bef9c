"""Runs an unmodified OpenCL program under a layer that records what it does, or makes it follow a plan."""
