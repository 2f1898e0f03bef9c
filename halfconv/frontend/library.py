"""What is known of CUDA's own device functions."""

import re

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
SINE_AND_COSINE = {"sincosf": ("sinf", "cosf"), "__sincosf": ("__sinf", "__cosf"), "sincos": ("sin", "cos")}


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
