"""Converts float CUDA kernels to packed half precision.

`convert`, `load`, `Result` and `Error` are public. Every module below this one is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from halfconv.api import Result, convert, load
    from halfconv.diagnostics import Error

__all__ = ["Error", "Result", "convert", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Loads the compiler on first use. The device's worker process imports this package without it."""
    if name not in __all__:
        raise AttributeError(f"module 'halfconv' has no attribute {name!r}")
    return getattr(import_module("halfconv.diagnostics" if name == "Error" else "halfconv.api"), name)
