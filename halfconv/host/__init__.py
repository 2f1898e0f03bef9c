"""Follows device buffers through host code, and rewrites it to keep them narrow."""
