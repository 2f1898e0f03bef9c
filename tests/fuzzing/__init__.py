"""Random race-free kernels and launches, run beside their conversions."""
