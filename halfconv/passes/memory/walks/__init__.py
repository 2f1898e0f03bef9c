"""How a team walks along rows, for `spread.py`. `ranges.py` is the way in."""
