"""Puts a loop on a count that all the threads of a block can share.

    for (k = i; k < n; k += 2, p++)        ->        for (now = 0; i + now < n; now += 2)
                                                       k is i + now, and p is p + now / 2

The count never wraps, so a test that has failed stays failed, and a thread may look many iterations ahead.
"""

from dataclasses import dataclass

from halfconv.analysis.inductions import steps_of
from halfconv.analysis.polynomial import local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol, binary, converted, number, read
from halfconv.ir.traverse import contains, defined, map_operands, reads, walk
from halfconv.ir.types import INT, Pointer, Scalar, bits_of, is_integer
from halfconv.passes.memory.geometry import WIDE, Declined, wide
from halfconv.passes.memory.tiles.forms import (
    Forms,
    Values,
    is_wide,
    plain_value,
    simplified,
    unconverted,
    without,
)
from halfconv.passes.memory.tiles.needs import LARGEST_TERM, Needs, is_unsigned

LARGEST_END = (1 << 30) - 1  # Between such ends, a count in an int has room to look ahead.
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "!=": "!="}


@dataclass(frozen=True)
class Count:
    counter: Symbol  # The author's.
    now: Symbol  # It goes from `start` by `op` and `stride`, while `test` holds.
    start: Expr
    op: str
    stride: Expr
    test: ir.Binary
    values: Values  # As an iteration begins.
    launch_tests: tuple[Expr, ...]

    def ahead(self, origin: Expr, iterations: Expr) -> Expr:
        distance = binary("*", converted(iterations, self.now.type), self.stride)
        return simplified(binary(self.op, origin, distance))

    @property
    def end(self) -> Expr | None:
        """The `n` of a count that goes up by ones while it is below `n`."""
        is_plain = self.test.op == "<" and self.test.left == read(self.now) and plain_value(self.stride) == 1
        return self.test.right if is_plain and self.op == "+" else None


def count_of_loop(loop: ir.Loop, values: Values, forms: Forms, needs: Needs, given: set[Symbol]) -> Count:
    """`values` hold after its start. `given` are the parameters that a launcher can test."""
    if contains(loop.body, ir.Break, into_loops=False):
        raise Declined("a thread may leave its loop early, and never load the rest")
    steady = without(values, defined(loop.body + loop.step))
    steps = {
        symbol: step
        for symbol, amount in steps_of(loop).items()
        if symbol in values and (step := _step(symbol, amount, steady, forms))
    }
    counter, left, op, right = _comparison(loop, steps)
    sign, stride = steps[counter]
    entry, end = forms.closed(left, values), forms.closed(right, steady)
    if op == "!=" and plain_value(stride) == 1:
        op = "<" if sign == "+" else ">"
    if entry and end and isinstance(counter.type, Pointer):
        entry, end = _pointer_ends(entry, end)
    if not entry or not end or op[0] != {"+": "<", "-": ">"}[sign] or not needs.is_uniform(stride):
        raise Declined(f"the number of times round the loop over {counter.name} cannot be told beforehand")

    may_wrap = any(is_unsigned(one) for one in (read(counter), left, entry, end))
    is_direct = is_integer(counter.type) and unconverted(left) == read(counter) and needs.is_uniform(entry)
    tests = _launch_tests(entry, end, stride, sign, may_wrap, given)
    if tests is None and may_wrap and not _cannot_wrap(counter, entry, stride, sign, needs, is_direct):
        raise Declined(f"the unsigned counter {counter.name} may wrap")
    type_ = WIDE if tests is None else INT
    now = Symbol(counter.name, type_, const=True)
    entry, end, stride = (simplified(converted(one, type_)) for one in (entry, end, stride))
    start = entry if is_direct else number(0, type_)
    test = binary(op, read(now) if is_direct else simplified(binary("+", entry, read(now))), end)
    gone = binary("-", read(now), start) if sign == "+" else binary("-", start, read(now))
    iteration = simplified(binary("/", gone, stride))
    inside = steady | {symbol: _induced(values[symbol], *step, iteration) for symbol, step in steps.items()}
    if is_direct:
        inside[counter] = converted(read(now), counter.type)
    elif is_integer(counter.type):
        inside[counter] = simplified(binary("+", values[counter], converted(read(now), counter.type)))
    return Count(counter, now, start, sign, stride, test, inside, tests or ())


def _step(symbol: Symbol, amount: Expr, steady: Values, forms: Forms) -> tuple[str, Expr] | None:
    """Its sign and its size."""
    sign, size = ("-", amount.operand) if isinstance(amount, ir.Unary) and amount.op == "-" else ("+", amount)
    if sign == "-" and is_unsigned(size) and isinstance(symbol.type, Pointer) and amount.span:
        return None  # The author's own negation wraps before it is added.
    closed = forms.closed(size, steady)
    is_whole = is_wide(read(symbol)) and bits_of(size.type) >= bits_of(symbol.type)
    return (sign, simplified(closed)) if closed and (is_whole or isinstance(symbol.type, Pointer)) else None


def _comparison(loop: ir.Loop, steps: dict[Symbol, tuple[str, Expr]]) -> tuple[Symbol, Expr, str, Expr]:
    """The counter, and the loop's test with that on the left."""
    test = loop.condition
    if loop.tests_first and isinstance(test, ir.Binary) and test.op in _MIRRORED:
        for left, op, right in (test.left, test.op, test.right), (test.right, _MIRRORED[test.op], test.left):
            counters = [symbol for symbol in steps if symbol in reads(left)]
            if len(counters) == 1 and (is_wide(left) or isinstance(left.type, Pointer)):
                slope = local_form(left).slope(variable_atom(counters[0]))
                is_narrowed = any(
                    bits_of(one.type) < bits_of(counters[0].type)
                    for one in walk(left)
                    if isinstance(one, ir.Convert) and counters[0] in reads(one)
                )
                if slope and slope.constant == 1 and not is_narrowed:
                    return counters[0], left, op, right
    raise Declined("its loop does not count steadily towards one bound")


def _pointer_ends(entry: Expr, end: Expr) -> tuple[Expr | None, Expr | None]:
    """For `p < start + n`."""
    base, length = ir.subscript(end)
    while isinstance(entry, ir.Convert) and base != entry:
        entry = entry.operand
    is_from_entry = entry in (base, getattr(base, "operand", None)) and getattr(end, "op", "") == "+"
    return (number(0, length.type), length) if is_from_entry else (None, None)


def _induced(entry: Expr, sign: str, size: Expr, iteration: Expr) -> Expr:
    if isinstance(entry.type, Pointer):
        type_ = iteration.type if plain_value(size) == 1 else WIDE
    else:
        type_ = entry.type
    distance = binary("*", converted(iteration, type_), converted(size, type_))
    return simplified(binary(sign, entry, distance))


def _cannot_wrap(
    counter: Symbol, entry: Expr, stride: Expr, sign: str, needs: Needs, is_direct: bool
) -> bool:
    """Whether a loop that has unsigned parts, and that ends, goes as it would in 64 signed bits."""
    is_small = bits_of(entry.type) == 32 and is_unsigned(read(counter)) and is_direct
    return needs.is_natural(stride) and (is_small or (sign == "+" and needs.is_natural(entry)))


def _launch_tests(
    entry: Expr, end: Expr, stride: Expr, sign: str, may_wrap: bool, given: set[Symbol]
) -> tuple[Expr, ...] | None:
    """What lets an int do the counting. None if a launcher cannot tell."""
    low, high = (entry, end) if sign == "+" else (end, entry)
    least = 0 if may_wrap else -LARGEST_END
    limits = [(low, ">=", least), (high, "<=", LARGEST_END), (stride, ">=", 1), (stride, "<=", LARGEST_TERM)]
    limits += [(high, ">=", 0), (low, "<=", LARGEST_END)] * may_wrap
    tests = []
    for value, op, limit in limits:
        known, exact = plain_value(unconverted(value)), at_launcher(value, given)
        if exact is None or (known is not None and not (known >= limit if op == ">=" else known <= limit)):
            return None
        if known is None:
            tests.append(binary(op, exact, wide(limit)))
    return tuple(tests)


def at_launcher(expr: Expr, given: set[Symbol]) -> Expr | None:
    """As a launcher works it out, which agrees with the kernel wherever the result fits an int."""

    def is_plain(node: ir.Node) -> bool:
        if not isinstance(node, Expr) or not isinstance(node.type, Scalar) or not is_wide(node):
            return False
        if isinstance(node, ir.Read):
            return node.symbol in given
        return isinstance(node, ir.Literal | ir.Convert) or getattr(node, "op", "") in ("+", "-", "*")

    def widened(node: Expr) -> Expr:
        if isinstance(node, ir.Convert):
            return widened(node.operand)
        if isinstance(node, ir.Read | ir.Literal):
            return wide(node)
        inner = map_operands(node, widened)
        if isinstance(inner, ir.Unary):
            return ir.Unary(inner.op, inner.operand, type=WIDE)
        return binary(inner.op, inner.left, inner.right) if isinstance(inner, ir.Binary) else inner

    return widened(expr) if all(map(is_plain, walk(expr))) else None
