"""Converts float CUDA kernels to packed half precision."""

__version__ = "0.1.0"
