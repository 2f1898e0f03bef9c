"""From source text to IR."""
