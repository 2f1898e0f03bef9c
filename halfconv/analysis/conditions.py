"""Conditions on polynomials, and the operations that a polynomial cannot express."""

from dataclasses import dataclass

from halfconv.analysis.polynomial import Polynomial

ONE = Polynomial.of(1)


@dataclass(frozen=True)
class Condition:
    """`value >= 0`, `value = 0`, an "and" or "or" of `parts`, or "unknown"."""

    op: str
    value: Polynomial = ONE
    parts: tuple["Condition", ...] = ()

    @property
    def leaves(self) -> list["Condition"]:
        return [leaf for part in self.parts for leaf in part.leaves] if self.parts else [self]

    @property
    def facts(self) -> list[Polynomial]:
        """Values that are not negative where it holds."""
        if self.op == "and":
            return [fact for part in self.parts for fact in part.facts]
        return {">=": [self.value], "=": [self.value, -self.value]}.get(self.op, [])


UNKNOWN = Condition("unknown")


@dataclass(frozen=True)
class Operation:
    """The detail of an atom that is a quotient, a remainder, or a choice between `operands`."""

    op: str
    operands: tuple[Polynomial, ...]
    conditions: tuple[Condition, ...] = ()  # For a choice: when each operand may be the one.
    of_bytes: bool = False  # A quotient that turns a count of bytes into one of elements.


def comparison(op: str, left: Polynomial, right: Polynomial, holds: bool, unsigned: bool) -> Condition:
    if op in ("==", "!="):
        differs = Condition(
            "or", parts=(Condition(">=", left - right - ONE), Condition(">=", right - left - ONE))
        )
        return Condition("=", left - right) if (op == "==") == holds else differs
    small, large = (left, right) if (op in ("<", "<=")) == holds else (right, left)
    plain = Condition(">=", large - small - ONE if (op in ("<", ">")) == holds else large - small)
    # An unsigned value that has gone below zero is larger than any other.
    if unsigned and any(coefficient < 0 for _, coefficient in small.terms):
        return Condition("and", parts=(plain, Condition(">=", small)))
    if unsigned and any(coefficient < 0 for _, coefficient in large.terms):
        return Condition("or", parts=(plain, Condition(">=", -large - ONE)))
    return plain
