"""IR types as NumPy types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfconv.ir.types import BFLOAT16, Scalar, Type, innermost

Array = NDArray[Any]


def dtype_of(type_: Type) -> np.dtype[Any]:
    """Of a scalar, or of the elements behind a pointer. Anything else is bytes."""
    element = innermost(type_)
    if element == BFLOAT16:
        import ml_dtypes  # Slow to import, and seldom needed.

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    if not isinstance(element, Scalar):
        return np.dtype(np.uint8)
    return np.dtype(
        "?" if element.kind == "bool" else f"{element.kind[0].replace('s', 'i')}{element.bits // 8}"
    )


def holds_floats(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def as_argument(values: Array) -> np.generic:
    """An array that is passed by value, as one inside a struct is."""
    return np.void(values.tobytes())


def stored_as(values: Array, type_: Type) -> Array:
    """Rounds to nearest. What overflows becomes infinite, as it would on upload."""
    with np.errstate(over="ignore"):
        return values.astype(dtype_of(type_), copy=False)
