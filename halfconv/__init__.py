"""Converts float CUDA kernels to packed half precision.

`convert`, `load`, `Result`, `Error` and `BuildExtMixin` are public. Every module below this one is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from halfconv.api import Result, convert, load
    from halfconv.diagnostics import Error
    from halfconv.integrations.build_ext import BuildExtMixin

__all__ = ["BuildExtMixin", "Error", "Result", "convert", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Loads the compiler on first use. The device's worker process imports this package without it."""
    if name not in __all__:
        raise AttributeError(f"module 'halfconv' has no attribute {name!r}")
    module = {"Error": "diagnostics", "BuildExtMixin": "integrations.build_ext"}.get(name, "api")
    return getattr(import_module(f"halfconv.{module}"), name)
