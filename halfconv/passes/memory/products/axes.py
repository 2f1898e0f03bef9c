"""The axes among which a product finds its rows, its columns and its batch.

    column = i % n;  row = i / n % m;  batch = i / (n * m);   ->   column = at_x;  row = at_y;  batch = at_z;

A position that the kernel takes apart counts as two, and either of those may be taken apart again.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from halfconv.analysis.polynomial import local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Symbol, binary, converted, read
from halfconv.ir.traverse import assigned, copied, find, reads, rewrite_body, substitution
from halfconv.ir.types import UNSIGNED
from halfconv.passes.memory.geometry import MOST_POSITIONS, threads_along, wide
from halfconv.passes.memory.positions import Positions, added_symbol
from halfconv.passes.memory.products.sizes import Sizes, quotient
from halfconv.passes.memory.tiles.forms import Forms, Path, bound, is_wide, simplified, unconverted


@dataclass(frozen=True)
class Axis:
    at: Symbol
    length: Expr  # How many of its positions were launched in full, for the kernel.
    full: Expr  # The same for the launcher.
    begun: Expr  # With a last one that was launched in part.


@dataclass(frozen=True)
class Axes:
    function: Function
    axes: tuple[Axis, ...]  # The fastest first.
    launched: Path  # What sets the author's threads apart from surplus ones.

    @property
    def values(self) -> dict[Symbol, Expr]:
        return {one: read(one) for one in (*self.function.parameters, *(axis.at for axis in self.axes))}


def axes_of(positions: Positions, function: Function, sizes: Sizes) -> Iterator[Axes]:
    """`function` is that of `positions`, in another form. Each adds what it rests on to `sizes`."""
    found: Axes | None = Axes(
        function,
        tuple(
            Axis(at, read(positions.threads[axis]), threads_along(axis), threads_along(axis))
            for axis, at in positions.at.items()
        ),
        tuple(binary("<", read(at), read(positions.threads[axis])) for axis, at in positions.at.items()),
    )
    while found:
        yield found
        splits = (_Splitter(found, axis, sizes).split() for axis in found.axes)
        found = next(filter(None, splits), None) if len(found.axes) < 3 else None


class _Splitter:
    def __init__(self, space: Axes, axis: Axis, sizes: Sizes) -> None:
        self.space, self.axis, self.sizes = space, axis, sizes
        self.forms, self.values = Forms(space.function), space.values
        changing = assigned(space.function.body)
        for stmt in find(space.function.body, ir.Declare):
            closed = stmt.value and self.forms.closed(stmt.value, self.values)
            if closed and stmt.symbol not in changing:
                self.values[stmt.symbol] = closed

    def against(self, node: Node, *ops: str) -> Expr | None:
        """The `n` of `position op n`, if it is the same in all threads."""
        if not isinstance(node, ir.Binary) or node.op not in ops or not is_wide(node.left):
            return None
        left, right = (self.forms.closed(side, self.values) for side in (node.left, node.right))
        is_position = left is not None and unconverted(left) == read(self.axis.at)
        return (
            right if is_position and right and reads(right) <= set(self.space.function.parameters) else None
        )

    def split(self) -> Axes | None:
        function, axis, sizes = self.space.function, self.axis, self.sizes
        divisors = list(filter(None, (self.against(one, "/", "%") for one in find(function.body, ir.Binary))))
        length = next((one for one in divisors if all(quotient(other, one) for other in divisors)), None)
        if length is None:
            return None
        exact = sizes.within(length, 1, MOST_POSITIONS)
        sizes.require(axis.begun, "<=", MOST_POSITIONS)
        taken = {one.at.name for one in self.space.axes}
        name = next(f"at_{letter}" for letter in "yzx" if f"at_{letter}" not in taken)
        size = simplified(converted(length, UNSIGNED))
        low = Axis(replace(axis.at), size, exact, exact)
        high = Axis(
            added_symbol(function, name),
            binary("/", axis.length, size),
            binary("/", axis.full, exact),
            binary("/", binary("+", axis.begun, binary("-", exact, wide(1))), exact),
        )
        joined = {axis.at: binary("+", binary("*", read(high.at), size), read(low.at))}
        body = rewrite_body(
            self.apart(function.body, length, read(high.at), read(low.at)), substitution(joined)
        )
        launched = binary("<", read(low.at), size), *(bound(test, joined) for test in self.space.launched)
        place = self.space.axes.index(axis)
        axes = *self.space.axes[:place], low, high, *self.space.axes[place + 1 :]
        return Axes(replace(function, body=body), axes, launched)

    def apart(self, body: Body, length: Expr, high: Expr, low: Expr) -> Body:
        def rule(node: Node) -> Node:
            if not isinstance(node, ir.Binary):
                return node
            if node.op == "-" and is_wide(node) and self.is_remainder(node, length, high):
                return converted(copied(low), node.type)
            other = self.against(node, "/", "%", "<", ">=")
            if other is None or (times := quotient(other, length)) is None:
                return node
            if node.op == "%":
                return converted(copied(low), node.type) if local_form(times).constant == 1 else node
            if local_form(times).constant != 1:
                self.sizes.within(other, 0)
            return simplified(binary(node.op, converted(copied(high), times.type), times))

        return rewrite_body(body, rule)

    def is_remainder(self, node: Expr, length: Expr, high: Expr) -> bool:
        """As in `i - row * n`."""
        quotients = {
            symbol: high
            for symbol, value in self.values.items()
            if (divisor := self.against(value, "/")) and local_form(divisor) == local_form(length)
        }
        closed = self.forms.closed(node, {**self.values, **quotients, **dict.fromkeys(reads(high), high)})
        rest = local_form(read(self.axis.at)) - local_form(high) * local_form(length)
        return closed is not None and local_form(closed) == rest
