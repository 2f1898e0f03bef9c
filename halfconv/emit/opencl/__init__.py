"""What OpenCL C spells differently. The printer itself is the one that prints CUDA."""
