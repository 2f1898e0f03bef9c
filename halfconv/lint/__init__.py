"""Finds what is slow or unsafe in kernels as they are written."""
