"""Maps a packed thread to the logical threads that it stands for.

    int i = blockIdx.x * blockDim.x + threadIdx.x;        ->        int i = first;

The launcher divides `grid.x` by the width and passes the logical number of threads along x. Packed
thread `p` stands for the logical threads `first = p * width` and up. A kernel that tells blocks and
threads apart gets both back by division, which needs every pack to lie within one block.
"""

from dataclasses import dataclass, replace

from halfconv.analysis.lanes import UNIFORM, Shape
from halfconv.analysis.polynomial import local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol, binary, coordinate, read
from halfconv.ir.traverse import contains, map_bodies, map_operands, reads
from halfconv.ir.types import UNSIGNED, is_integer

_POSITION = binary("+", binary("*", coordinate("blockIdx"), coordinate("blockDim")), coordinate("threadIdx"))
_EXTENT = binary("*", coordinate("gridDim"), coordinate("blockDim"))


@dataclass(frozen=True)
class Mapping:
    function: Function  # With one more parameter, and no x coordinate left in it.
    prologue: Body
    shapes: dict[Symbol, Shape]
    whole_blocks: bool  # Whether `block.x` must be a multiple of the width.


def map_coordinates(function: Function, width: int) -> Mapping:
    threads = Symbol("threads", UNSIGNED, "parameter")
    first, thread, block, size, grid = (
        Symbol(name, UNSIGNED, const=True)
        for name in ("first", "thread_x", "block_x", "block_size", "grid_size")
    )
    wholes = {local_form(_POSITION): first, local_form(_EXTENT): threads}
    parts = {"threadIdx": thread, "blockIdx": block, "blockDim": size, "gridDim": grid}

    def expression(expr: Expr) -> Expr:
        if isinstance(expr, ir.Coordinate) and expr.axis == "x":
            return read(parts[expr.name])
        is_index = isinstance(expr, ir.Binary) and is_integer(expr.type) and contains(expr, ir.Coordinate)
        if is_index and (whole := wholes.get(local_form(expr))):
            return ir.converted(read(whole), expr.type)
        return map_operands(expr, expression)

    def statements(body: Body) -> Body:
        return tuple(map_bodies(map_operands(stmt, expression), statements) for stmt in body)

    body = statements(function.body)
    definitions = {
        size: coordinate("blockDim"),
        block: binary("/", read(first), coordinate("blockDim")),
        thread: binary("%", read(first), coordinate("blockDim")),
        grid: binary("/", read(threads), coordinate("blockDim")),
    }
    used = {symbol: value for symbol, value in definitions.items() if symbol in reads(body)}
    prologue: list[Stmt] = [
        ir.Declare(first, binary("*", _POSITION, ir.converted(ir.number(width), UNSIGNED))),
        ir.If(binary(">=", read(first), read(threads)), (ir.Return(),)),
        *(ir.Declare(symbol, value) for symbol, value in used.items()),
    ]
    stepping, multiple = Shape(1, width), Shape(0, width)
    shapes = {
        first: stepping,
        thread: stepping,
        threads: multiple,
        size: multiple,
        block: UNIFORM,
        grid: UNIFORM,
    }
    mapped = replace(function, parameters=(*function.parameters, threads), body=body)
    return Mapping(mapped, tuple(prologue), shapes, whole_blocks=bool(used))
