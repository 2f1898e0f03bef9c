"""Puts a loop on a count that all the threads of a block can share.

    for (k = i; k < n; k += 2, p++)        ->        for (now = 0; i + now < n; now += 2)
                                                       k is i + now, and p is p + now / 2

The count never wraps, so a test that has failed stays failed, and a thread may look many iterations ahead.
"""

from dataclasses import dataclass

from halfconv.analysis.buffers import is_address
from halfconv.analysis.inductions import steps_of
from halfconv.analysis.polynomial import local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol, binary, converted, number, read
from halfconv.ir.traverse import conjuncts, contains, defined, find, map_operands, reads, walk
from halfconv.ir.types import INT, UNSIGNED, Pointer, Scalar, bits_of, element_of, is_integer
from halfconv.passes.memory.geometry import WIDE, Declined, wide
from halfconv.passes.memory.tiles.forms import (
    Forms,
    Values,
    all_of,
    bound,
    is_total,
    is_wide,
    plain_value,
    simplified,
    unconverted,
    without,
)
from halfconv.passes.memory.tiles.needs import LARGEST_TERM, MIRRORED, Needs, is_unsigned

LEAST_END, LARGEST_END = -100_000_000, 1_000_000_000  # Between these, an int has room to look ahead.
_TOWARDS = {"+": "<", "-": ">"}
_UNSTEADY = "its loop does not count steadily towards a bound that can be told beforehand"


@dataclass(frozen=True)
class Count:
    counter: Symbol  # The author's.
    now: Symbol  # It goes from `start` by `op` and `stride`, while `tests` hold.
    start: Expr
    op: str
    stride: Expr
    tests: tuple[ir.Binary, ...]
    is_direct: bool  # Whether `now` is the counter's value, and not how far that has moved.
    values: Values  # As an iteration begins.
    launch_tests: tuple[Expr, ...]

    def ahead(self, origin: Expr, iterations: Expr) -> Expr:
        distance = binary("*", converted(iterations, self.now.type), self.stride)
        return simplified(binary(self.op, origin, distance))

    @property
    def test(self) -> Expr:
        return all_of(self.tests)

    def left(self, now: Expr) -> list[Expr]:
        """How many more iterations each test allows from `now`. It may be less than none."""

        def allowed(test: ir.Binary) -> Expr:
            ends = test.right, bound(test.left, {self.now: now})
            gap = binary("-", *(ends if self.op == "+" else ends[::-1]))
            spare = self.stride if "=" in test.op else binary("-", self.stride, number(1, self.now.type))
            return simplified(binary("/", binary("+", gap, spare), self.stride))

        return list(map(allowed, self.tests))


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
    comparisons = [_comparison(test, steps) for test in conjuncts(loop.condition)]
    if not loop.tests_first or len({one[:2] for one in comparisons}) != 1:
        raise Declined(_UNSTEADY)
    counter, left = comparisons[0][:2]
    (sign, stride), entry = steps[counter], forms.closed(left, values)
    ends: list[tuple[str, Expr]] = []
    for _, _, op, right in comparisons:
        end = forms.closed(right, steady)
        if entry and end and isinstance(counter.type, Pointer):
            entry, end = _pointer_ends(entry, end)
        if op == "!=" and plain_value(stride) == 1 and len(comparisons) == 1:
            op = _TOWARDS[sign]
        if not end or op[0] != _TOWARDS[sign]:
            raise Declined(_UNSTEADY)
        ends += [(op, one) for one in _nearest_of(end, sign)]
    if not entry or not needs.is_uniform(stride):
        raise Declined(_UNSTEADY)

    may_wrap = any(map(is_unsigned, (read(counter), left, entry, ends[0][1])))
    is_direct = is_integer(counter.type) and unconverted(left) == read(counter) and needs.is_uniform(entry)
    if not may_wrap and all(_keep_pace(entry, end, needs) for _, end in ends):
        origin = dict.fromkeys(needs.ranges, number(0, UNSIGNED))
        entry, ends = bound(entry, origin), [(op, bound(end, origin)) for op, end in ends]
    limits = [one for _, end in ends for one in _limits(entry, end, stride, sign, may_wrap)]
    launch_tests = _launch_tests(limits, given, needs)
    if launch_tests is None and may_wrap and not _cannot_wrap(counter, entry, stride, sign, needs, is_direct):
        raise Declined(f"the unsigned counter {counter.name} may wrap")
    type_ = WIDE if launch_tests is None else INT
    now = Symbol(counter.name, type_, const=True)
    entry, stride = (simplified(converted(one, type_)) for one in (entry, stride))
    start, moving = (entry, read(now)) if is_direct else (number(0, type_), binary("+", entry, read(now)))
    tests = tuple(binary(op, simplified(moving), simplified(converted(end, type_))) for op, end in ends)
    gone = binary("-", read(now), start) if sign == "+" else binary("-", start, read(now))
    iteration = simplified(binary("/", gone, stride))
    inside = steady | {symbol: _induced(values[symbol], *step, iteration) for symbol, step in steps.items()}
    if is_integer(counter.type):
        value = converted(read(now), counter.type)
        inside[counter] = value if is_direct else simplified(binary("+", values[counter], value))
    return Count(counter, now, start, sign, stride, tests, is_direct, inside, launch_tests or ())


def _keep_pace(entry: Expr, end: Expr, needs: Needs) -> bool:
    """Whether all threads have as far to go, as from `i - r` to `i + r`."""
    test, gap = binary("<", entry, end), local_form(end) - local_form(entry)
    moving = (at for at in needs.ranges if at in reads(test))
    return is_total(test) and all(
        needs.against(test, at) and variable_atom(at) not in gap.all_atoms for at in moving
    )


def _nearest_of(end: Expr, sign: str) -> list[Expr]:
    """A counter is below `min(a, b)` while it is below both."""
    if isinstance(end, ir.Call) and end.op == ("min" if sign == "+" else "max") and is_total(end):
        return [one for argument in end.arguments for one in _nearest_of(converted(argument, end.type), sign)]
    return [end]


def _step(symbol: Symbol, amount: Expr, steady: Values, forms: Forms) -> tuple[str, Expr] | None:
    """Its sign and its size."""
    sign, size = ("-", amount.operand) if isinstance(amount, ir.Unary) and amount.op == "-" else ("+", amount)
    if sign == "-" and is_unsigned(size) and isinstance(symbol.type, Pointer) and amount.span:
        return None  # The author's own negation wraps before it is added.
    closed = forms.closed(size, steady)
    is_whole = is_wide(read(symbol)) and bits_of(size.type) >= bits_of(symbol.type)
    return (sign, simplified(closed)) if closed and (is_whole or isinstance(symbol.type, Pointer)) else None


def _comparison(test: Expr, steps: dict[Symbol, tuple[str, Expr]]) -> tuple[Symbol, Expr, str, Expr]:
    """The counter, and the test with that on the left."""
    if isinstance(test, ir.Binary) and test.op in MIRRORED:
        for left, op, right in (test.left, test.op, test.right), (test.right, MIRRORED[test.op], test.left):
            counters = [symbol for symbol in steps if symbol in reads(left)]
            if len(counters) == 1 and _moves_with(left, counters[0]):
                return counters[0], left, op, right
    raise Declined(_UNSTEADY)


def _moves_with(expr: Expr, counter: Symbol) -> bool:
    if isinstance(counter.type, Pointer):
        return expr == read(counter) or (isinstance(expr, ir.Convert) and _moves_with(expr.operand, counter))
    slope = local_form(expr).slope(variable_atom(counter))
    casts = (one for one in find(expr, ir.Convert) if counter in reads(one))
    is_narrowed = any(bits_of(one.type) < bits_of(counter.type) for one in casts)
    return is_wide(expr) and slope is not None and slope.constant == 1 and not is_narrowed


def _pointer_ends(entry: Expr, end: Expr) -> tuple[Expr | None, Expr | None]:
    """For `p < start + n`."""

    def bare(pointer: Expr) -> Expr:
        is_alike = isinstance(pointer, ir.Convert) and is_address(pointer.operand)
        if (
            isinstance(pointer, ir.Convert)
            and is_alike
            and element_of(pointer.type) == element_of(pointer.operand.type)
        ):
            return bare(pointer.operand)
        return pointer

    match bare(end):
        case ir.Binary("+", start, length) if bare(start) == bare(entry):
            return number(0, length.type), length
    return None, None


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


def _limits(entry: Expr, end: Expr, stride: Expr, sign: str, may_wrap: bool) -> list[tuple[Expr, str, int]]:
    """What lets an int do the counting."""
    low, high = (entry, end) if sign == "+" else (end, entry)
    least = 0 if may_wrap else LEAST_END
    limits = [(low, ">=", least), (high, "<=", LARGEST_END)]
    limits += [(high, ">=", least), (low, "<=", LARGEST_END)] * (may_wrap or bits_of(end.type) > 32)
    return [*limits, (stride, ">=", 1), (stride, "<=", LARGEST_TERM)]


def _launch_tests(
    limits: list[tuple[Expr, str, int]], given: set[Symbol], needs: Needs
) -> tuple[Expr, ...] | None:
    """None if a launcher cannot tell."""
    tests = []
    for value, op, limit in limits:
        known, exact = plain_value(unconverted(value)), at_launcher(value, given)
        if limit in (0, LEAST_END, LARGEST_END) and _is_position(value, needs):
            continue  # The launcher already bounds those, by little more.
        if exact is None or (known is not None and not (known >= limit if op == ">=" else known <= limit)):
            return None
        if known is None:
            tests.append(binary(op, exact, wide(limit)))
    return tuple(tests)


def _is_position(value: Expr, needs: Needs) -> bool:
    """Or one a little further on."""
    inner = unconverted(value)
    if (
        isinstance(inner, ir.Binary)
        and inner.op == "+"
        and plain_value(unconverted(inner.right)) in range(LARGEST_TERM)
    ):
        inner = unconverted(inner.left)
    return isinstance(inner, ir.Read) and any(
        inner.symbol in (at, span.first) for at, span in needs.ranges.items()
    )


def at_launcher(expr: Expr, given: set[Symbol]) -> Expr | None:
    """As a launcher works it out, which agrees with the kernel wherever the result fits an int."""

    def is_plain(node: ir.Node) -> bool:
        if not isinstance(node, Expr) or not isinstance(node.type, Scalar) or not is_wide(node):
            return False
        if isinstance(node, ir.Read):
            return node.symbol in given
        if isinstance(node, ir.Binary) and node.op == "/":  # Of what cannot have wrapped.
            return isinstance(node.left, ir.Read | ir.Literal) and is_total(node)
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
