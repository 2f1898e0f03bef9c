"""How a language spells what the IR means."""

from collections.abc import Mapping
from dataclasses import dataclass

from halfconv.analysis.rounding import MATHS
from halfconv.ir.types import BFLOAT16, HALF, Scalar


@dataclass(frozen=True)
class Format:
    header: str
    scalar: str
    pair: str
    to_float: str
    from_float: str
    from_floats: str  # Two floats to a pair.
    from_bits: str


@dataclass(frozen=True)
class Operation:
    arity: int
    scalar: str
    pair: str


@dataclass(frozen=True)
class Target:
    formats: Mapping[Scalar, Format]
    operations: Mapping[str, Operation]
    comparisons: Mapping[str, Operation]  # The pair form gives 16 set bits for each lane that holds.
    emulated: Mapping[tuple[Scalar, str], str]  # The helper for an operation that CUDA or some GPUs lack.
    restrict: str
    shared: str
    alignment: str  # A format string.

    def operation(self, name: str, narrow: Scalar) -> Operation:
        operation = self.operations.get(name) or self.comparisons[name]
        helper = self.emulated.get((narrow, name))
        return (
            Operation(operation.arity, f"halfconv::{helper}", f"halfconv::{helper}") if helper else operation
        )


_APPROXIMATE = ("exp2", "tanh", "erf")  # Helpers do these, and in half alone.

CUDA = Target(
    formats={
        HALF: Format(
            "cuda_fp16.h",
            "__half",
            "__half2",
            "__half2float",
            "__float2half",
            "__floats2half2_rn",
            "__ushort_as_half",
        ),
        BFLOAT16: Format(
            "cuda_bf16.h",
            "__nv_bfloat16",
            "__nv_bfloat162",
            "__bfloat162float",
            "__float2bfloat16",
            "__floats2bfloat162_rn",
            "__ushort_as_bfloat16",
        ),
    },
    operations={
        # Without `_rn`, ptxas may fuse a product and a sum in one entry and not in the other.
        **{name: Operation(2, f"__h{name}_rn", f"__h{name}2_rn") for name in ("add", "sub", "mul")},
        **{name: Operation(2, f"__h{name}", f"__h{name}2") for name in ("min", "max")},
        **{name: Operation(1, f"__h{name}", f"__h{name}2") for name in ("neg", "abs")},
        **{name: Operation(1, f"h{name}", f"h2{name}") for name in MATHS},
        **{f"{name}_approx": Operation(1, "", "") for name in _APPROXIMATE},
        "rcp": Operation(1, "hrcp", "h2rcp"),
        "fma": Operation(3, "__hfma", "__hfma2"),
        "div": Operation(2, "__hdiv", "__h2div"),
    },
    comparisons={
        **{name: Operation(2, f"__h{name}", f"__h{name}2_mask") for name in ("lt", "le", "gt", "ge", "eq")},
        "ne": Operation(2, "__hneu", "__hneu2_mask"),  # C's `!=` holds for a NaN.
    },
    emulated={(BFLOAT16, "fma"): "fused"} | {(HALF, f"{one}_approx"): f"half_{one}" for one in _APPROXIMATE},
    restrict="__restrict__",
    shared="__shared__",
    alignment="__align__({})",
)

# Its narrow values take C's operators, so emit/opencl/ needs no table of intrinsics.
OPENCL = Target(
    {}, {}, {}, {}, restrict="restrict", shared="__local", alignment="__attribute__((aligned({})))"
)
