"""IR types as NumPy types."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfconv.ir.nodes import Symbol
from halfconv.ir.types import BFLOAT16, Opaque, Scalar, Type, innermost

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


def is_handle(parameter: Symbol) -> bool:
    """Whether it is an object that the OpenCL runtime makes, which no bytes can stand for."""
    names = r"\b(image[123]d\w*_t|sampler_t|queue_t|pipe)\b"
    return isinstance(parameter.type, Opaque) and bool(re.search(names, parameter.type.name))


def as_argument(values: Array) -> np.generic:
    """An array that is passed by value, as one inside a struct is."""
    return np.void(values.tobytes())


def stored_as(values: Array, type_: Type) -> Array:
    """Rounds to nearest. What overflows becomes infinite, as it would on upload."""
    with np.errstate(over="ignore"):
        return values.astype(dtype_of(type_), copy=False)
