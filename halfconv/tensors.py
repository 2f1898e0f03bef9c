"""Other libraries' arrays as NumPy sees them, with no copy."""

import sys
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np


class OnGpu(np.ndarray[Any, Any]):
    """Has the address, shape and type of an array on a GPU. Its elements must never be read here."""

    stream: int | None = None  # Whose earlier work a kernel must wait for.

    def __array_finalize__(self, other: Any) -> None:
        self.stream = getattr(other, "stream", None)

    def __repr__(self) -> str:
        return f"<{self.shape} of {self.dtype} on a GPU>"

    __str__ = __repr__


def as_array(value: Any) -> Any:
    """Takes a PyTorch tensor, and whatever has `__cuda_array_interface__` or DLPack. Gives back the rest."""
    if isinstance(value, np.ndarray):
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if value.is_conj() or value.is_neg():
            raise ValueError("a tensor's memory must hold its values; call resolve_conj() or resolve_neg()")
        is_bfloat16 = value.dtype == torch.bfloat16  # Neither protocol gets it to NumPy.
        plain = value.detach().view(torch.int16) if is_bfloat16 else value.detach()
        stream = torch.cuda.current_stream(value.device).cuda_stream if value.is_cuda else None
        array = _on_gpu(plain, stream) if value.is_cuda else plain.numpy()
        return array.view(ml_dtypes.bfloat16) if is_bfloat16 else array
    if hasattr(value, "__cuda_array_interface__"):
        array = _on_gpu(value, None)
        return array.view(value.dtype) if array.dtype.kind == "V" and hasattr(value, "dtype") else array
    return np.from_dlpack(value) if hasattr(value, "__dlpack__") else value


def _on_gpu(value: Any, stream: int | None) -> OnGpu:
    stated = value.__cuda_array_interface__
    interface = {
        key: stated[key] for key in ("shape", "typestr", "descr", "strides", "data") if key in stated
    }
    if not all(stated["shape"]):  # Its address may be null, which NumPy refuses.
        array = np.empty(stated["shape"], stated["typestr"]).view(OnGpu)
    else:
        array = np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=value)).view(
            OnGpu
        )
    array.stream = stated.get("stream") if stream is None else stream
    return array
