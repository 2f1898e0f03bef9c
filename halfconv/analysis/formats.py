"""What the formats can hold, and what a type becomes in each."""

import math
import re
import zlib
from dataclasses import dataclass, replace

from halfconv.ir.types import BFLOAT16, FLOAT, HALF, Array, Pointer, Scalar, Type

GENERATED = "halfconv::"


@dataclass(frozen=True)
class Limits:
    digits: int  # Bits of significand.
    least: float  # The least normal value.
    greatest: float

    def holds(self, value: float) -> bool:
        """Whether rounding `value` costs no more than the format's last digit."""
        return value == 0 or math.isinf(value) or self.least <= abs(value) <= self.greatest

    def holds_exactly(self, value: float) -> bool:
        return math.isinf(value) or (
            self.holds(value) and (math.frexp(value)[0] * 2**self.digits).is_integer()
        )


LIMITS: dict[Scalar, Limits] = {
    HALF: Limits(11, 2.0**-14, 65504.0),
    BFLOAT16: Limits(8, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    FLOAT: Limits(24, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
}


def narrowed(type_: Type, stored: Scalar) -> Type:
    """A scalar, vector, array or pointer, with `stored` for its floats or doubles.

    A vector becomes a generated struct with the same members, which `emit.vectors` defines.
    """
    if not isinstance(type_, Pointer | Array):
        return stored
    if isinstance(type_, Array) and type_.vector:
        vector = replace(type_.vector, name=GENERATED + _narrowed_name(type_.vector.name, stored))
        return replace(type_, element=stored, vector=vector)
    return replace(type_, element=narrowed(type_.element, stored))


def _narrowed_name(original: str, stored: Scalar) -> str:
    original = original.removeprefix("struct ").removeprefix("::")
    if re.fullmatch("float[1-4]", original):
        return f"{stored.name}{'_' * stored.name[-1].isdigit()}{original[-1]}"
    if original.isidentifier():
        return f"{original}_{stored.name}"
    # `a::b` and `a<b>` have the same words.
    words = "_".join(re.findall(r"[^\W_]+", original))
    return f"{words}_{zlib.crc32(original.encode()) & 0xFFFF:04x}_{stored.name}"
