"""From IR to source text."""
