"""How a team walks along rows, for `spread.py`. `sweeps.py` is the way in."""
