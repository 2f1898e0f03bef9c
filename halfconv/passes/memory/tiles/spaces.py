"""The axes that tiles are laid along.

    row = at_x / n;  column = at_x % n;        ->        row = at_y;  column = at_x;

A kernel that takes one position apart has two axes all the same, and `at_y * n + at_x` numbers its threads.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from halfconv.analysis.polynomial import local_form
from halfconv.analysis.relations import Dim3
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Node, Symbol, binary, converted, read
from halfconv.ir.traverse import assigned, conjuncts, copied, find, rewrite_body
from halfconv.ir.types import UNSIGNED
from halfconv.passes.memory.geometry import (
    MOST_BLOCKS,
    MOST_POSITIONS,
    Geometry,
    blocks_of,
    threads_along,
    wide,
)
from halfconv.passes.memory.positions import Positions, added_symbol
from halfconv.passes.memory.tiles.counts import at_launcher
from halfconv.passes.memory.tiles.forms import (
    Forms,
    Path,
    bound,
    is_wide,
    plain_value,
    unconverted,
)
from halfconv.passes.memory.tiles.needs import LARGEST_TERM

LEAST_ROW = 8  # With shorter rows, most of each block would be idle.
Covers = Mapping[str, tuple[str, int]]


@dataclass(frozen=True)
class Space:
    function: Function
    at: Mapping[str, Symbol]
    threads: Mapping[str, Expr]  # No position that does anything is as large.
    launched: Path  # What sets the author's threads apart from surplus ones.
    naturals: frozenset[Symbol]
    given: set[Symbol]  # The parameters that a launcher knows by name.
    geometry: Callable[[Dim3, Covers], Geometry]


def spaces_of(positions: Positions, function: Function) -> Iterator[Space]:
    """`function` is that of `positions`, in another form."""
    own = len(function.parameters) - len(positions.arguments)
    space = Space(
        function,
        positions.at,
        {axis: read(symbol) for axis, symbol in positions.threads.items()},
        tuple(test for axis in positions.at for test in conjuncts(positions.is_launched(axis))),
        frozenset([*positions.at.values(), *function.parameters[own:]]),
        set(function.parameters[:own]),
        positions.geometry,
    )
    yield space
    if list(positions.at) == ["x"] and (split := _split(positions, space)):
        yield split


def _split(positions: Positions, space: Space) -> Space | None:
    function, whole = space.function, space.at["x"]
    forms, changing = Forms(function), assigned(function.body)
    values: dict[Symbol, Expr] = {symbol: read(symbol) for symbol in (whole, *function.parameters)}
    for stmt in find(function.body, ir.Declare):
        if stmt.value and stmt.symbol not in changing and (closed := forms.closed(stmt.value, values)):
            values[stmt.symbol] = closed

    def divisor(node: Node) -> Expr | None:
        if not isinstance(node, ir.Binary) or node.op not in ("/", "%") or not is_wide(node):
            return None
        left, right = forms.closed(node.left, values), forms.closed(node.right, values)
        return unconverted(right) if left and right and unconverted(left) == read(whole) else None

    divisors = Counter(filter(None, map(divisor, find(function.body, ir.Binary))))
    if not divisors:
        return None
    ((length, _),) = divisors.most_common(1)
    exact = at_launcher(length, set(function.parameters))
    if exact is None or plain_value(length) in range(LEAST_ROW):
        return None
    added = function.parameters[len(space.given) :]
    exact = bound(exact, dict(zip(added, positions.arguments, strict=True)))
    row, column = (Symbol(name, UNSIGNED, const=True) for name in ("at_y", "at_x"))
    size = added_symbol(function, "row_length", is_parameter=True)
    flat = binary("+", binary("*", read(row), read(size)), read(column))
    quotients = {
        symbol: read(row)
        for symbol, value in values.items()
        if divisor(value) == length and getattr(value, "op", "") == "/"
    }
    remainder = local_form(read(whole)) - local_form(read(row)) * local_form(length)

    def apart(node: Node) -> Node:
        if isinstance(node, ir.Binary) and divisor(node) == length:
            return converted(read(row if node.op == "/" else column), node.type)
        if isinstance(node, ir.Binary) and node.op == "-" and is_wide(node):  # `i - row * n`
            closed = forms.closed(node, {**values, **quotients, row: read(row)})
            if closed and local_form(closed) == remainder:
                return converted(read(column), node.type)
        return node

    def joined(node: Node) -> Node:
        return copied(flat) if node == read(whole) else node

    def geometry(block: Dim3, covers: Covers) -> Geometry:
        rows = binary("/", binary("+", threads_along("x"), binary("-", exact, wide(1))), exact)
        sizes = {new: blocks_of({"x": exact, "y": rows}[old], count) for new, (old, count) in covers.items()}
        tests = (
            binary(">=", exact, wide(LEAST_ROW)),
            binary("<=", exact, wide(LARGEST_TERM)),
            binary("<=", threads_along("x"), wide(MOST_POSITIONS)),
            binary("<=", sizes["y"], wide(MOST_BLOCKS)),
        )
        grid = sizes["x"], sizes["y"], wide(1)
        return Geometry(grid, block, (*positions.arguments, exact), (*positions.tests, *tests))

    body = rewrite_body(rewrite_body(function.body, apart), joined)
    launched = binary("<", read(column), read(size)), *(bound(test, {whole: flat}) for test in space.launched)
    return replace(
        space,
        function=replace(function, parameters=(*function.parameters, size), body=body),
        at={"x": column, "y": row},
        threads={
            "x": read(size),
            "y": binary("+", binary("/", space.threads["x"], read(size)), ir.number(1, UNSIGNED)),
        },
        launched=launched,
        naturals=space.naturals | {row, column, size},
        geometry=geometry,
    )
