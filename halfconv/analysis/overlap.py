"""Whether two accesses of one thread can reach the same element: proved by isl, or tested at run time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from math import prod

import islpy as isl

from halfconv.analysis.aliasing import Place, Site, is_arithmetic
from halfconv.analysis.inductions import step_of
from halfconv.analysis.polynomial import (
    Monomial,
    Polynomial,
    constant_value,
    launched_form,
    local_form,
    variable_atom,
)
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    copied,
    defined,
    reads,
    rewrite,
    substitution,
    walk,
)
from halfconv.ir.types import BOOL, UNSIGNED, Scalar, bits_of, element_of, is_integer
from halfconv.limits import STEPS_TO_ASK, spend


@dataclass(frozen=True)
class Counter:
    """A variable that moves steadily from `first`, and in the loop's body never passes `last`."""

    symbol: Symbol
    first: Expr
    last: Expr
    step: Expr
    rises: bool

    @property
    def stride(self) -> int | None:
        return launched_form(self.step).constant

    @property
    def values(self) -> range | None:
        """Those that it takes in this build, if they are constants."""
        header = self.first, self.last, self.step
        first, last, step = (local_form(one).substituted(constant_value).constant for one in header)
        if first is None or last is None or not step:
            return None
        return range(first, last + (1 if self.rises else -1), step)

    @property
    def ends(self) -> tuple[Expr, Expr]:
        """The least and the greatest."""
        return (self.first, self.last) if self.rises else (self.last, self.first)


def counter_of(loop: ir.Loop) -> Counter | None:
    match loop.start, loop.condition, loop.step:
        case (
            [ir.Declare(symbol, Expr() as first) | ir.Assign(symbol, first)],
            ir.Binary("<" | "<=" | ">" | ">=" as op, left, bound),
            [ir.Assign() as update],
        ) if update.symbol is symbol and is_integer(symbol.type) and symbol not in assigned(loop.body):
            step, rises = step_of(update), op[0] == "<"
        case _:
            return None
    if step is None or launched_form(left) != Polynomial.of(variable_atom(symbol)):
        return None
    if (
        reads((step, bound)) & defined(loop)
        or symbol in reads(first)
        or _sign(launched_form(step)) != (1 if rises else -1)
    ):
        return None
    last = ir.converted(bound, symbol.type)
    if op in ("<", ">"):
        last = plus(last, -1 if rises else 1)
    return Counter(symbol, first, last, step, rises)


def plus(value: Expr, amount: int) -> Expr:
    match value:
        case ir.Literal(int(known), None) if known + amount >= 0 and not value.macro:
            return ir.number(known + amount, value.type)
        case ir.Binary("+" | "-" as op, left, ir.Literal(int(known), None, macro=None)) if not value.macro:
            return plus(left, amount + (known if op == "+" else -known))
    return (
        ir.binary("+" if amount > 0 else "-", value, ir.number(abs(amount), value.type)) if amount else value
    )


def _sign(form: Polynomial) -> int | None:
    """Its sign, if none of its variables is negative."""
    values = (
        coefficient * prod(constant_value(atom) or 1 for atom in atoms) for atoms, coefficient in form.terms
    )
    signs = {1 if value > 0 else -1 for value in values}
    return signs.pop() if len(signs) == 1 else None


@dataclass(frozen=True)
class Range:
    """Every execution of an access lies between two addresses, in either order, unless a doubt holds."""

    one_end: Expr
    other_end: Expr
    doubts: tuple[Expr, ...] = ()


def meeting_tests(pairs: Iterable[tuple[Site, Site]], changing: set[Symbol]) -> list[Expr] | None:
    """Conditions of which one holds if the accesses of any pair reach one element. None if there are none.

    They are worked out before the statements that hold the sites, in which `changing` are defined.
    """
    return overlap_tests((range_of(one, changing), range_of(other, changing)) for one, other in pairs)


def overlap_tests(pairs: Iterable[tuple[Range | None, Range | None]]) -> list[Expr] | None:
    tests: dict[Expr, None] = {}
    for ours, theirs in pairs:
        if ours is None or theirs is None:
            return None
        tests |= dict.fromkeys((*ours.doubts, *theirs.doubts, meeting(ours, theirs)))
    return list(map(copied, tests))


def deciding_variables(test: Expr) -> set[Symbol] | None:
    """Those that decide how far apart its addresses are. None if more than variables does."""
    match test:
        case ir.Binary("||", left, right):
            ours, theirs = deciding_variables(left), deciding_variables(right)
            return None if ours is None or theirs is None else ours | theirs
        case ir.Binary() if is_arithmetic(test) and not contains(test, ir.Coordinate):
            return reads(test)
        case ir.Unary("!", operand):
            return deciding_variables(operand)
        case ir.Helper(_, arguments) if is_arithmetic(arguments):
            addresses = [one for one in arguments if not is_integer(one.type)]
            first, *others = places = [Place.at(*ir.subscript(one)) for one in addresses]
            atoms = {atom for place in others for atom in (place.offset - first.offset).atoms}
            variables = {variable_atom(symbol): symbol for symbol in reads(test)}
            is_plain = all(atom in variables or atom.kind == "constant" for atom in atoms)
            is_plain &= all(isinstance(place.root, ir.Read) for place in places)
            if is_plain and len({bits_of(element_of(one.type)) for one in addresses}) == 1:
                return reads(place.root for place in places) | {
                    variables[atom] for atom in atoms & set(variables)
                }
    return None


def any_of(tests: Iterable[Expr]) -> Expr:
    found = list(tests)
    return reduce(lambda left, right: ir.binary("||", left, right), found) if found else ir.FALSE


def meeting(ours: Range, theirs: Range) -> Expr:
    ends = ours.one_end, ours.other_end, theirs.one_end, theirs.other_end
    if ends[0] == ends[1] and ends[2] == ends[3]:
        return ir.negation(ir.Helper("apart", (ir.number(1), ends[0], ends[2]), type=BOOL))
    if ends[0] == ends[1] and element_of(ends[0].type) == element_of(ends[2].type):
        return ir.Helper("between", ends[1:], type=BOOL)
    return ir.Helper("overlap", ends, type=BOOL)


def _counters(site: Site, changing: set[Symbol]) -> list[Counter] | None:
    """Those that its address depends on, innermost first. None if anything else changes it."""
    found, needed = [], reads(site.address) & changing
    for loop in reversed(site.loops):
        counter = counter_of(loop)
        if counter is None or counter.symbol not in needed:
            continue
        first, last, step = map(site.spelt_out, (counter.first, counter.last, counter.step))
        # After a `break`, the bound may be one that no index could hold.
        is_cut = contains(loop.body, ir.Break, into_loops=False) or contains(loop.body, ir.Return)
        if is_cut or any(choice is loop.condition for choice, _ in site.choices):
            return None
        found.append(Counter(counter.symbol, first, last, step, counter.rises))
        needed = (needed - {counter.symbol}) | (reads((first, last)) & changing)
    parts = [site.address, *(end for counter in found for end in counter.ends)]
    return found if not needed and is_arithmetic(parts) else None


def range_of(site: Site, changing: set[Symbol]) -> Range | None:
    """In one loop, its ends are those of the first and the last iteration."""
    counters = _counters(site, changing)
    if counters is None:
        return None
    ends, doubts = [site.address, site.address], list[Expr]()
    for counter in counters:
        for side, end in enumerate(ends):
            place = Place.at(*ir.subscript(end))
            slope = place.offset.slope(variable_atom(counter.symbol))
            if slope is None or counter.symbol in reads(place.root):
                return None
            sign = _sign(slope) if slope.terms else 1
            # At an end that is never reached, an unsigned index may have wrapped.
            is_reached = not site.choices and (counter.stride in (1, -1) or (sign == 1 and counter.rises))
            if not is_reached and any(
                getattr(node, "type", None) == UNSIGNED for node in _moving(end, counter)
            ):
                return None
            if len(counters) == 1:
                value = (counter.first, counter.last)[side]
            elif sign is None or (negative := _negative(slope, end, changing)) is None:
                return None
            else:
                value = counter.ends[side if sign > 0 else 1 - side]
                doubts += negative
            ends[side] = simplified(rewrite(end, substitution({counter.symbol: value})))
        if _is_unsigned(counter.symbol):  # A negative step would take it round, and not to overflow.
            if (negative := _negative(launched_form(counter.step), counter.step, changing)) is None:
                return None
            doubts += negative
    return Range(ends[0], ends[1], tuple(doubts))


def _moving(address: Expr, counter: Counter) -> Iterator[ir.Node]:
    return (node for node in walk(address) if counter.symbol in reads(node))


def _is_unsigned(symbol: Symbol) -> bool:
    return isinstance(symbol.type, Scalar) and symbol.type.kind != "signed"


def _negative(form: Polynomial, source: Expr, changing: set[Symbol]) -> list[Expr] | None:
    """Conditions of which one holds if any of its variables is negative."""
    variables = {variable_atom(symbol): symbol for symbol in reads(source) - changing}
    atoms = sorted(atom for atom in form.atoms if atom.kind not in ("constant", "coordinate"))
    if any(atom not in variables for atom in atoms):
        return None
    signed = (variables[atom] for atom in atoms if not _is_unsigned(variables[atom]))
    return [ir.binary("<", ir.read(symbol), ir.number(0, symbol.type)) for symbol in signed]


def are_apart(one: Site, other: Site, changing: set[Symbol]) -> bool:
    """Whether they are in one buffer and reach no common element, in any two iterations of their loops."""
    if (
        one.place.root != other.place.root
        or reads(one.place.root) & changing
        or not is_arithmetic(one.place.root)
    ):
        return False
    ours, theirs = _counters(one, changing), _counters(other, changing)
    if ours is None or theirs is None:
        return False
    if not ours and not theirs:
        return bool(one.place.past(other.place))
    names: dict[tuple[Monomial, int], str] = {}
    first, second = _Affine(ours, names, 1), _Affine(theirs, names, 2)
    offsets = first.text(one.place.offset), second.text(other.place.offset)
    if None in offsets:
        return False
    constraints = " and ".join([f"{offsets[0]} = {offsets[1]}", *first.bounds(), *second.bounds()])
    spend(STEPS_TO_ASK)
    return bool(isl.Set(f"{{ [{', '.join(names.values())}] : {constraints} }}").is_empty())


class _Affine:
    """Writes polynomials for isl. A product of quantities that stay as they are is one more unknown."""

    def __init__(self, counters: list[Counter], names: dict[tuple[Monomial, int], str], side: int) -> None:
        self.counters, self.names, self.side = counters, names, side
        self.moving = {variable_atom(counter.symbol) for counter in counters}

    def text(self, form: Polynomial) -> str | None:
        terms = [str(form.offset)]
        for monomial, coefficient in form.terms:
            moves = any(atom in self.moving or atom.inputs & self.moving for atom in monomial)
            if moves and (len(monomial) > 1 or monomial[0] not in self.moving):
                return None
            if monomial:
                name = self.names.setdefault((monomial, self.side * moves), f"v{len(self.names)}")
                terms.append(f"{coefficient} * {name}")
        return " + ".join(terms)

    def bounds(self) -> Iterator[str]:
        for counter in self.counters:
            itself = self.text(Polynomial.of(variable_atom(counter.symbol)))
            first = self.text(launched_form(counter.first))
            if first and counter.stride and not _is_unsigned(counter.symbol):
                yield f"({itself} - ({first})) mod {abs(counter.stride)} = 0"
            for end, op in zip(counter.ends, (">=", "<="), strict=True):
                may_wrap = any(
                    getattr(getattr(node, "type", None), "kind", "") == "unsigned" for node in walk(end)
                )
                if not may_wrap and (bound := self.text(launched_form(end))):
                    yield f"{itself} {op} {bound}"


def simplified(expr: Expr) -> Expr:
    """Drops the terms that a constant in place of a counter leaves behind."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, ir.Convert) and is_integer(node.type) and _constant(node.operand) == 0:
            return ir.number(0, node.type)
        if not isinstance(node, ir.Binary) or not is_integer(node.type) or node.macro:
            return node
        left, right = _constant(node.left), _constant(node.right)
        match node.op:
            case "*" if 0 in (left, right):
                return ir.number(0, node.type)
            case "*" if 1 in (left, right):
                return node.right if left == 1 else node.left
            case "+" if left == 0:
                return node.right
            case "+" | "-" if right is not None:
                return plus(node.left, right if node.op == "+" else -right)
        return node

    return rewrite(expr, rule)


def _constant(expr: Expr) -> int | None:
    is_plain = isinstance(expr, ir.Literal) and not expr.name and not expr.assumes and is_integer(expr.type)
    return int(expr.value) if isinstance(expr, ir.Literal) and is_plain else None
