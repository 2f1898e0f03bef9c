"""What to do with each kernel, as plain data."""
