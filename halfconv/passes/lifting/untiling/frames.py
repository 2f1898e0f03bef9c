"""Other names for a launch's threads, under which a thread's row and column each lie along one axis.

    row = blockIdx.x * 32 + threadIdx.x / 32;        ->        row = blockIdx.y * 32 + threadIdx.y;
    col = blockIdx.y * 32 + threadIdx.x % 32;                  col = blockIdx.x * 32 + threadIdx.x;

The same threads share each block.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Node, binary, converted, coordinate
from halfconv.ir.traverse import assigned, copied, find, map_bodies, map_operands, rewrite, rewrite_body
from halfconv.ir.types import UNSIGNED
from halfconv.passes.lifting.lifted import Lifted
from halfconv.passes.memory.geometry import wide
from halfconv.passes.memory.tiles.forms import is_wide, unconverted

_OTHER = {"x": "y", "y": "x"}


@dataclass(frozen=True)
class Frame:
    function: Function
    launch: Mapping[ir.Coordinate, Expr] = field(default_factory=dict)  # As `Lifted` has it.
    tests: tuple[Expr, ...] = ()

    def authors(self, lifted: Lifted) -> Lifted:
        """With its tests and arguments in terms of the author's launch."""

        def rule(node: Node) -> Node:
            operand = node.operand if isinstance(node, ir.Convert) else None
            is_size = isinstance(operand, ir.Coordinate) and operand in self.launch
            return copied(self.launch[operand]) if is_size and isinstance(operand, ir.Coordinate) else node

        tests, arguments = (
            tuple(rewrite(one, rule) for one in exprs) for exprs in (lifted.tests, lifted.arguments)
        )
        return replace(lifted, tests=(*self.tests, *tests), arguments=arguments, launch=self.launch)


def frames_of(function: Function) -> Iterator[Frame]:
    frame = _with_rows(function) or Frame(function)
    yield frame
    if coordinate("blockIdx", "y") in set(find(function.body, ir.Coordinate)):
        grid = {
            coordinate("gridDim", axis): wide(coordinate("gridDim", other)) for axis, other in _OTHER.items()
        }
        body = rewrite_body(frame.function.body, _with_grid_turned)
        yield Frame(replace(function, body=body), {**frame.launch, **grid}, frame.tests)


def _with_grid_turned(node: Node) -> Node:
    if isinstance(node, ir.Coordinate) and node.name in ("blockIdx", "gridDim") and node.axis in _OTHER:
        return replace(node, axis=_OTHER[node.axis], macro=None)
    return node


def _with_rows(function: Function) -> Frame | None:
    """For a block of one row, whose threads the kernel takes apart by `/` and `%`."""
    body, thread = function.body, coordinate("threadIdx")
    if any(
        one.name == "blockDim" or (one.name == "threadIdx" and one != thread)
        for one in find(body, ir.Coordinate)
    ):
        return None
    changing, ranks = assigned(body), set[Expr]({thread})
    for stmt in find(body, ir.Declare):
        if (
            stmt.value
            and is_wide(stmt.value)
            and unconverted(stmt.value) in ranks
            and stmt.symbol not in changing
        ):
            ranks.add(ir.read(stmt.symbol))

    def divides(node: Node) -> bool:
        is_division = isinstance(node, ir.Binary) and node.op in ("/", "%") and is_wide(node)
        return is_division and isinstance(node, ir.Binary) and unconverted(node.left) in ranks

    match list({unconverted(one.right) for one in find(body, ir.Binary) if divides(one)}):
        case [ir.Literal(int(value)) as length] if value > 1:
            row = coordinate("threadIdx", "y")
        case _:
            return None

    def expression(expr: Expr) -> Expr:
        if isinstance(expr, ir.Binary) and divides(expr):
            return converted(copied(row if expr.op == "/" else thread), expr.type)
        if expr == thread:
            return copied(binary("+", binary("*", row, converted(length, UNSIGNED)), thread))
        return map_operands(expr, expression)

    def statements(body: ir.Body) -> ir.Body:
        return tuple(map_bodies(map_operands(stmt, expression), statements) for stmt in body)

    across, down = (coordinate("blockDim", axis) for axis in "xy")
    tests = (
        binary(">", wide(length), wide(0)),
        binary("==", binary("%", wide(across), wide(length)), wide(0)),
        binary("==", wide(down), wide(1)),
    )
    launch = {across: wide(length), down: binary("/", wide(across), wide(length))}
    return Frame(replace(function, body=statements(body)), launch, tests)
