"""What the 16-bit formats can hold."""

import math
from dataclasses import dataclass

from halfconv.ir.types import BFLOAT16, FLOAT, HALF, Scalar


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
