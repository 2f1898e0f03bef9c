"""What is known of OpenCL's built-in functions."""

import re

from halfconv.frontend import library
from halfconv.frontend.library import Effects

ATOMIC = re.compile(r"atom(ic)?_(add|sub|xchg|inc|dec|cmpxchg|min|max|and|or|xor)")
CONVERSION = re.compile(r"convert_([a-z]+?)\d*((_sat)?(_rt[ezpn])?)")
TRANSFER = re.compile(r"v(load|store)(a?)(_half)?(\d*)(_rt[ezpn])?")
COMPARISONS = {"isequal": "==", "isnotequal": "!=", "isgreater": ">", "isgreaterequal": ">="}
COMPARISONS |= {"isless": "<", "islessequal": "<="}
TESTS = ("isnan", "isinf", "isfinite", "isnormal", "isordered", "isunordered", "islessgreater", "signbit")
WITH_SECOND_RESULT = ("fract", "modf", "frexp", "remquo", "lgamma_r")  # It goes through the last argument.

_TWINS = {"mad": "fma", "divide": "fdivide", "powr": "pow", "pown": "pow", "mul_hi": "mulhi"}
_TWINS |= {"popcount": "popc", "bitselect": "bits", "nan": "bits"}
_OTHERS = frozenset(
    """acospi asinpi atanpi atan2pi tanpi rootn recip maxmag minmag degrees radians mix sign step smoothstep
    abs_diff add_sat sub_sat hadd rhadd mad_hi mad_sat rotate upsample ctz""".split()  # noqa: SIM905
)
_OF_VECTORS = re.compile(r"dot|cross|(fast_)?(length|distance|normalize)|shuffle2?|get_global_offset")
_OF_ONE_ITEM = re.compile(r"(read|write)_image\w+|v(load|store)\w+|prefetch|printf")


def operation_of(name: str) -> str | None:
    """What a function of each component alone computes, by the name of its CUDA twin if it has one."""
    bare = re.sub(r"^(native|half)_", "", name)
    return _TWINS.get(bare) or library.operation_of(bare) or (bare if bare in _OTHERS else None)


def effects_of(name: str, first_type: str) -> Effects:
    """Of one that is carried along."""
    is_fetch = name.startswith("read_image") and "read_only" in first_type
    if is_fetch or name.startswith("get_image_") or _OF_VECTORS.fullmatch(name):
        return "none"
    return "own" if _OF_ONE_ITEM.fullmatch(name) else "any"
