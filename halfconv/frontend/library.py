"""What is known of CUDA's own device functions."""

import re
from typing import Literal

from halfconv.frontend.clang import Cursor
from halfconv.ir.types import Scalar

Effects = Literal["none", "own", "any"]

_MATHS = frozenset(
    """abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh cospi cyl_bessel_i0
    cyl_bessel_i1 erf erfc erfcinv erfcx erfinv exp exp10 exp2 expm1 fabs fdim fdivide floor fma fmax
    fmin fmod hypot ilogb isfinite isinf isnan j0 j1 jn labs ldexp lgamma llabs llrint llround log log10
    log1p log2 logb lrint lround max min nearbyint nextafter norm3d norm4d normcdf normcdfinv pow rcbrt
    remainder rhypot rint rnorm3d rnorm4d round rsqrt saturate scalbn signbit sin sinh sinpi sqrt tan
    tanh tgamma trunc umax umin llmax llmin ullmax ullmin y0 y1 yn mul24 umul24 mulhi umulhi mul64hi
    umul64hi popc popcll clz clzll ffs ffsll brev brevll sad usad byte_perm funnelshift_l funnelshift_r
    """.split()  # noqa: SIM905
)
_SYNONYMS = {"fabs": "abs", "labs": "abs", "llabs": "abs", "fmin": "min", "fmax": "max", "umin": "min"}
_SYNONYMS |= {"umax": "max", "mul24": "mul", "umul24": "mul", "nearbyint": "rint"}

_PATTERNS = (
    (r"__\w+_as_\w+|__double2(hi|lo)int|__hiloint2double", "bits"),
    (r"__(float|double|u?int|u?ll)2(float|double|u?int|u?ll)_r[nzud]", "convert"),
    (r"__[fd](add|sub|mul|div|maf?|rcp|sqrt|rsqrt)_r[nzud]", "rounded"),
)

ATOMIC = re.compile(r"atomic(Add|Sub|Exch|Min|Max|Inc|Dec|CAS|And|Or|Xor)(_block|_system)?")
LOADS = ("__ldg", "__ldca", "__ldcg", "__ldcs", "__ldlu", "__ldcv")
STORES = ("__stwb", "__stcg", "__stcs", "__stwt")
CONVERSIONS: tuple[str, ...] = ("__half2float", "__bfloat162float", "__float2half", "__float2half_rn")
CONVERSIONS += ("__float2bfloat16", "__float2bfloat16_rn")
UPDATES = ("operator+=", "operator-=", "operator*=", "operator/=")
SINE_AND_COSINE = {"sincosf": ("sinf", "cosf"), "__sincosf": ("__sinf", "__cosf"), "sincos": ("sin", "cos")}

_FETCH = re.compile(r"tex(1D|2D|3D|Cubemap)(fetch|Layered)?(Lod|Grad|gather)?")
_SURFACE = re.compile(r"surf(1D|2D|3D|Cubemap)(Layered)?(read|write)")
_OF_NUMBERS = re.compile(r"__v[a-z]+[24]|__vi[a-z\d_]+|__dp[24]a\w*|__u?r?hadd|__fns|__funnelshift_\w+|nanf?")
_OF_ONE_THREAD = re.compile(
    r"""memcpy | memset | __builtin_mem(cpy|set) | malloc | free | printf | clock(64)? | __trap
      | __assert_fail | __builtin_(assume|assume_aligned|unreachable) | curand\w* | skipahead\w*
      | (frexp|modf|remquo|sincospi|r?norm|sincos|__sincos)f?""",
    re.VERBOSE,
)
_HEADERS_OF_NUMBERS = re.compile(r"(cuda_(fp|bf)\d+\.h(pp)?|cuComplex\.h|vector_(functions|types)\.h(pp)?)$")


def effects_of(function: Cursor) -> Effects:
    """Pointers among the arguments are the caller's to mind."""
    name = function.name
    if any(scope.name not in ("std", "__1") for scope in function.scopes if scope.kind == "NAMESPACE"):
        return "any"
    if name in (*LOADS, *STORES) or ATOMIC.fullmatch(name) or _SURFACE.fullmatch(name):
        return "own"
    if _HEADERS_OF_NUMBERS.search(function.span.file):
        return "any" if "shfl" in name else "none"
    if function.kind != "FUNCTION_DECL":
        return "any"
    if _FETCH.fullmatch(name) or _OF_NUMBERS.fullmatch(name) or name.startswith("make_"):
        return "none"
    if operation_of(name.removeprefix("__builtin_")) and isinstance(function.result_type, Scalar):
        return "none"
    return "own" if _OF_ONE_THREAD.fullmatch(name) else "any"


def steers(name: str) -> bool:
    """Whether its float arguments may choose an element."""
    return bool(_FETCH.fullmatch(name))


def operation_of(name: str) -> str | None:
    """What a function of numbers alone computes, whatever its precision; None for any other function."""
    for pattern, operation in _PATTERNS:
        if re.fullmatch(pattern, name):
            return operation
    bare = name.removeprefix("__")
    for candidate in (bare, bare.removesuffix("f")):
        if candidate in _MATHS:
            return _SYNONYMS.get(candidate, candidate)
    return None
