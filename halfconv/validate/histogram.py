"""How many elements are off by how much."""

import numpy as np

from halfconv.validate.arrays import Array

LEAST_EXPONENT, PER_DECADE = -6, 2
# The exact ones; those under 1e-6; two for each power of ten; and those that are off by 1 or more.
BINS = 3 - LEAST_EXPONENT * PER_DECADE


def histogram(expected: Array, actual: Array, equal: int = 0) -> list[int]:
    """Of each element's error over its own expected value. `equal` more are known to be exact."""
    with np.errstate(all="ignore"):
        steps = np.floor((np.log10(np.abs((actual - expected) / expected)) - LEAST_EXPONENT) * PER_DECADE)
    bins = np.where(actual == expected, 0, np.clip(np.nan_to_num(steps + 2, nan=BINS), 1, BINS - 1))
    exact, *rest = np.bincount(bins.astype(np.intp), minlength=BINS).tolist()
    return [exact + equal, *rest]
