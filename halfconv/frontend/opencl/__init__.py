"""What OpenCL C adds to the lowering that it shares with CUDA."""
