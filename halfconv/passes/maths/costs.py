"""What the approximations cost, for the choice of precision."""

# Instructions in sm_90 SASS: as half2, and as two floats.
FAST_COSTS = {"exp": (4, 4), "exp2": (3, 2), "tanh": (3, 6), "normcdf": (7, 22), "div": (6, 4)}
FAST_COSTS |= dict.fromkeys(("sqrt", "rsqrt", "log2"), (5, 2)) | dict.fromkeys(("log", "log10"), (7, 4))
FAST_COSTS |= dict.fromkeys(("sin", "cos"), (15, 12))
