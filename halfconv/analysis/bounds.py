"""The least and greatest value of an index, in terms of what a launcher knows.

isl needs `n` fixed before it can bound `i * n + j`. Here the variables are eliminated one by one, innermost
first, each against a condition that limits it, and so the result is a polynomial in `n`.
"""

from collections.abc import Collection, Mapping, Sequence

from halfconv.analysis.conditions import ONE, Condition, Operation
from halfconv.analysis.polynomial import Atom, Polynomial

MOST_CASES = 16


class Unbounded(Exception):
    pass


class Bounds:
    def __init__(self, positions: Mapping[Atom, Atom]) -> None:
        """Each of `positions` runs from 0 to below the parameter that it maps to."""
        self.positions = positions
        self.positive: dict[Atom, None] = {}  # The results hold if each of these is at least 1.

    def greatest(
        self, value: Polynomial, conditions: Sequence[Condition], counters: Sequence[Atom]
    ) -> list[Polynomial]:
        """Where `conditions` hold, `value` is at most one of these. Raises Unbounded."""
        facts = [fact for condition in conditions for fact in condition.facts]
        facts += [one for fact in facts for one in _within_minimum(fact)]
        return self._greatest(value, facts, [*self.positions, *counters])

    def undominated(self, values: Collection[Polynomial]) -> list[Polynomial]:
        """Less each that another is never below."""
        kept: list[Polynomial] = []
        for value in values:
            if not any(_is_natural(other - value, self.positive) for other in kept):
                kept = [other for other in kept if not _is_natural(value - other, self.positive)] + [value]
        return kept

    def is_fixed(self, atom: Atom) -> bool:
        if atom.kind == "operation":
            operands = (one for operand in atom.detail.operands for one in operand.atoms)
            return atom.detail.op in ("/", "%") and all(map(self.is_fixed, operands))
        return atom.kind in ("parameter", "constant") and atom not in self.positions

    def _greatest(self, value: Polynomial, facts: list[Polynomial], order: list[Atom]) -> list[Polynomial]:
        varying = sorted(atom for atom in value.atoms if not self.is_fixed(atom))
        if not varying:
            for atom in value.all_atoms:
                if atom.kind == "operation":
                    self._require_positive(atom.detail.operands[1] - ONE)  # A divisor.
            return [value]
        others = [atom for atom in varying if atom not in order]
        atom = max(others, key=lambda one: len(one.inputs)) if others else max(varying, key=order.index)
        slope = value.slope(atom)
        if slope is None or not all(map(self.is_fixed, slope.atoms)):
            raise Unbounded
        sign = 1 if max(slope.terms, key=lambda term: len(term[0]))[1] > 0 else -1
        self._require_positive(size := slope * Polynomial.of(sign))
        rest = value - slope * Polynomial.of(atom)
        if atom.kind == "operation":
            cases = self._of_operation(atom, sign, facts, order)
            cases = [(rest + slope * end, known) for end, known in cases]
        elif atom in order:
            cases = [(rest + self._scaled_limit(atom, sign, size, facts, order), facts)]
            order = [one for one in order if one != atom]
        else:
            raise Unbounded
        found = [one for case, known in cases for one in self._greatest(case, known, order)]
        if len(found := self.undominated(found)) > MOST_CASES:
            raise Unbounded
        return found

    def _scaled_limit(
        self, atom: Atom, sign: int, size: Polynomial, facts: list[Polynomial], order: list[Atom]
    ) -> Polynomial:
        """What `sign * size * atom` is at most, in the variables outside `atom`."""
        outer, limits = order[: order.index(atom)], []
        for fact in facts:
            slope = fact.slope(atom)
            if not slope or not slope.terms or not all(map(self.is_fixed, slope.atoms)):
                continue
            step, room = slope * Polynomial.of(-sign), fact - slope * Polynomial.of(atom)
            is_known = all(self.is_fixed(one) or one in outer for one in room.atoms)
            if is_known and len(step.terms) == 1 and step.terms[0][1] > 0:
                limits.append((step, room))  # sign * step * atom <= room
        if not limits and atom in self.positions:
            limits.append((ONE, Polynomial.of(self.positions[atom]) - ONE if sign > 0 else Polynomial()))
        if not limits:
            raise Unbounded
        step, room = limits[0]
        for other_step, other in limits:
            if other_step == step and ((other - room).constant or 0) < 0:
                room = other
        self._require_positive(step - ONE)
        if (times := _quotient(size, step)) is not None:
            return times * room
        # Division towards zero never falls below the floor.
        return size * _divided(_only(self._greatest(room, facts, outer)), step)

    def _of_operation(
        self, atom: Atom, sign: int, facts: list[Polynomial], order: list[Atom]
    ) -> list[tuple[Polynomial, list[Polynomial]]]:
        """The far end of its value, with what is known, for each case."""
        operation: Operation = atom.detail
        if operation.op == "choice":
            sides = zip(operation.operands, operation.conditions, strict=True)
            return [(side, [*test.facts, *facts]) for side, test in sides]
        left, right = operation.operands
        if operation.op not in ("/", "%") or not all(map(self.is_fixed, right.atoms)):
            raise Unbounded
        self._require_positive(right - ONE)
        if operation.op == "/":
            direction = Polynomial.of(sign)
            ends = self._greatest(left * direction, facts, order)
            return [(_divided(end * direction, right), facts) for end in ends]
        if sign > 0:
            return [(right - ONE, facts)]
        is_natural = all(_is_natural(-end, self.positive) for end in self._greatest(-left, facts, order))
        return [(Polynomial() if is_natural else ONE - right, facts)]

    def _require_positive(self, value: Polynomial) -> None:
        """Makes sure that it is not negative."""
        if not _is_natural(value, value.atoms):
            raise Unbounded
        self.positive |= dict.fromkeys(sorted(value.atoms))


def _within_minimum(fact: Polynomial) -> list[Polynomial]:
    """What is below `a < b ? a : b` is below each of them."""
    for atom in sorted(fact.atoms):
        if atom.kind == "operation" and atom.detail.op == "choice" and fact.slope(atom) == ONE:
            (a, b), tests = atom.detail.operands, atom.detail.conditions
            gaps = zip(tests, (b - a, a - b), strict=True)
            if all(test.op == ">=" and test.value in (gap, gap - ONE) for test, gap in gaps):
                return [fact - Polynomial.of(atom) + side for side in (a, b)]
    return []


def _is_natural(value: Polynomial, positive: Collection[Atom]) -> bool:
    """Written in `atom - 1` for each of `positive`, it has no other atom and no negative coefficient."""
    if not all(atom in positive for atom in value.atoms):
        return False
    shifted = Polynomial()
    for monomial, coefficient in value.terms:
        term = Polynomial.of(coefficient)
        for atom in monomial:
            term *= Polynomial.of(atom) + ONE
        shifted += term
    return all(coefficient > 0 for _, coefficient in shifted.terms)


def _quotient(value: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """If `divisor`, which has one term, goes into every term."""
    ((factors, scale),) = divisor.terms
    terms = []
    for monomial, coefficient in value.terms:
        rest = list(monomial)
        for atom in factors:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % scale:
            return None
        terms.append((tuple(rest), coefficient // scale))
    return Polynomial.summing(terms)


def _divided(left: Polynomial, right: Polynomial) -> Polynomial:
    if not left.terms or right == ONE:
        return left
    name, inputs = f"(({left.text()}) / ({right.text()}))", left.all_atoms | right.all_atoms
    return Polynomial.of(Atom(name, "operation", Operation("/", (left, right)), inputs))


def _only(values: list[Polynomial]) -> Polynomial:
    if len(values) != 1:
        raise Unbounded
    return values[0]
