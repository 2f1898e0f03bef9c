"""The bundled kernels and micro-benchmarks, in either language, and their launches."""

import math
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Literal, NamedTuple

from halfconv.analysis.relations import Setting

_WORDS = {
    "cuda": {
        "kernel": "__global__ void",
        "parameters": "int n, const float *x, const float *y, float *z",
        "shared": "__shared__",
        "barrier": "__syncthreads()",
        "i": "(int)(blockIdx.x * blockDim.x + threadIdx.x)",
        "j": "(int)(blockIdx.y * blockDim.y + threadIdx.y)",
        "tx": "threadIdx.x",
        "quick_sine": "__sinf",
    },
    "opencl": {
        "kernel": "__kernel void",
        "parameters": "int n, __global const float *x, __global const float *y, __global float *z",
        "shared": "__local",
        "barrier": "barrier(CLK_LOCAL_MEM_FENCE)",
        "i": "(int)get_global_id(0)",
        "j": "(int)get_global_id(1)",
        "tx": "get_local_id(0)",
        "quick_sine": "native_sin",
    },
}
_BLOCK, _SIDE = 256, 16


class Job(NamedTuple):
    """Its buffers have `n` elements for a line or a block, and n * n otherwise."""

    name: str
    shape: Literal["line", "plane", "rows", "block"] = "line"
    thinning: int = 1  # It gets so many times fewer elements, because each takes long.

    def launch(self, elements: int) -> tuple[Setting, int]:
        """With about so many elements in a buffer, and just how many."""
        elements //= self.thinning
        is_square = self.shape in ("plane", "rows")
        step = _SIDE if self.shape == "plane" else _BLOCK
        n = max((math.isqrt(elements) if is_square else elements) // step, 1) * step
        if self.shape == "plane":
            return Setting((_SIDE, _SIDE, 1), (n // _SIDE, n // _SIDE, 1), {"n": n}), n * n
        grid = 1 if self.shape == "block" else n // _BLOCK, 1, 1
        return Setting((_BLOCK, 1, 1), grid, {"n": n}), n * n if is_square else n


PROBES = (
    *map(Job, ("idle", "read", "write")),
    *(Job(name, "line", 16) for name in ("multiply", "reread", "roots", "conversions", "banks", "barriers")),
    Job("chase", "block"),
    Job("doubles", "line", 16),
)
KERNELS = (
    Job("triad"),
    Job("stencil", "plane"),
    Job("polynomial", "line", 4),
    Job("gelu", "line", 2),
    Job("decay", "line", 2),
    Job("filter", "line", 2),
    Job("strided"),
    Job("block_sums", "line", 4),
    Job("transpose", "plane"),
    Job("product", "plane", 32),
    Job("row_sums", "rows"),
    Job("pairs", "line", 1024),
)
# What each kernel is converted with, beside the original.
PRECISIONS: Mapping[str, Mapping[str, str]] = {"half": {"pack": "never", "memory": "never"}, "packed": {}}


def source_of(file: str, language: str, has_double: bool = True) -> str:
    text = resources.files(__package__).joinpath(file).read_text("utf-8")
    return Template(text).substitute(_WORDS[language], has_double=int(has_double))
