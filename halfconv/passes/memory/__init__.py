"""Passes that change how memory is reached, and not what is computed."""
