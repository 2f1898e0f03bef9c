"""Maps a packed thread to the logical threads that it stands for.

    int i = blockIdx.x * blockDim.x + threadIdx.x;        ->        int i = first;

Where threads share nothing, the launcher divides `grid.x` by the width and passes the logical number of
threads along x. Packed thread `p` stands for the logical threads `first = p * width` and up. A kernel that
tells blocks and threads apart gets both back by division, which needs every pack to lie within one block.

Where threads share memory or barriers, it divides `block.x` instead, so that a block stays a block.
Either way, a logical warp becomes `32 / width` neighbouring threads of one physical warp.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from halfconv.analysis.lanes import COUNT, Shape
from halfconv.analysis.polynomial import local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import ALL_AXES, Body, Expr, Function, Stmt, Symbol, binary, coordinate, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    find,
    map_bodies,
    map_operands,
    reads,
    rewrite,
    substitution,
    walk,
    without_variables,
)
from halfconv.ir.types import UNSIGNED, is_integer

Shrunk = Literal["grid", "block", "nothing"]

POSITION = binary("+", binary("*", coordinate("blockIdx"), coordinate("blockDim")), coordinate("threadIdx"))
_EXTENT = binary("*", coordinate("gridDim"), coordinate("blockDim"))


@dataclass(frozen=True)
class Mapping:
    function: Function  # With no coordinate left in it that packing changes.
    prologue: Body
    shapes: dict[Symbol | ir.Coordinate, Shape]
    block_multiple: int  # What `block.x` must be a multiple of.
    shrinks: Shrunk  # With the grid, the function has one more parameter.


def shares_a_block(function: Function) -> bool:
    symbols = (*function.parameters, *declared(function.body))
    return contains(function.body, ir.Barrier) or any(symbol.space == "shared" for symbol in symbols)


def coordinate_shapes(width: int) -> dict[Symbol | ir.Coordinate, Shape]:
    """Of the logical coordinates, in a block that is a whole number of packs wide."""
    return {
        coordinate(name, axis): Shape(int(name == "threadIdx"), width, is_natural=True)
        for name in ("threadIdx", "blockDim")
        for axis in ("x", ALL_AXES)
    }


def map_coordinates(function: Function, width: int) -> Mapping:
    return (_by_block if shares_a_block(function) else _by_grid)(function, width)


def _by_block(function: Function, width: int) -> Mapping:
    logical = coordinate_shapes(width)
    names = {"thread_x": coordinate("threadIdx"), "thread_rank": coordinate("threadIdx", ALL_AXES)}
    names |= {"block_size": coordinate("blockDim"), "block_threads": coordinate("blockDim", ALL_AXES)}
    symbols = {at: Symbol(name, UNSIGNED, const=True) for name, at in names.items()}

    def expression(expr: Expr) -> Expr:
        if isinstance(expr, ir.Coordinate) and expr in symbols:
            return read(symbols[expr])
        return map_operands(expr, expression)

    body = _mapped(function.body, expression)
    used = {at: symbols[at] for at in names.values() if symbols[at] in reads(body)}
    prologue = tuple(ir.Declare(symbol, _times(at, width)) for at, symbol in used.items())
    shapes: dict[Symbol | ir.Coordinate, Shape] = {symbol: logical[at] for at, symbol in used.items()}
    return Mapping(replace(function, body=body), prologue, shapes, width, "block")


def _by_grid(function: Function, width: int) -> Mapping:
    threads = Symbol("threads", UNSIGNED, "parameter")
    first, thread, block, size, grid, rank = (
        Symbol(name, UNSIGNED, const=True)
        for name in ("first", "thread_x", "block_x", "block_size", "grid_size", "thread_rank")
    )
    wholes = {local_form(POSITION): first, local_form(_EXTENT): threads}
    parts = {"threadIdx": thread, "blockIdx": block, "blockDim": size, "gridDim": grid}

    copies = _copies_of_coordinates(function.body)

    def expression(expr: Expr) -> Expr:
        if isinstance(expr, ir.Coordinate) and expr.axis == "x":
            return read(parts[expr.name])
        if expr == coordinate("threadIdx", ALL_AXES):
            return read(rank)
        if isinstance(expr, ir.Binary) and is_integer(expr.type):
            spelt = rewrite(expr, substitution(copies)) if reads(expr) & copies.keys() else expr
            if contains(spelt, ir.Coordinate) and (whole := wholes.get(local_form(spelt))):
                return ir.converted(read(whole), expr.type)
        return map_operands(expr, expression)

    body = _mapped(function.body, expression)
    body = without_variables(body, copies.keys() & reads(function.body) - reads(body))
    in_row = binary("%", read(first), coordinate("blockDim"))
    rows_above = binary("-", coordinate("threadIdx", ALL_AXES), coordinate("threadIdx"))
    definitions = {
        size: coordinate("blockDim"),
        block: binary("/", read(first), coordinate("blockDim")),
        thread: in_row,
        grid: binary("/", read(threads), coordinate("blockDim")),
        rank: binary("+", rows_above, in_row),
    }
    used = {symbol: value for symbol, value in definitions.items() if symbol in reads(body)}
    prologue: list[Stmt] = [
        ir.Declare(first, _times(POSITION, width)),
        ir.If(binary(">=", read(first), read(threads)), (ir.Return(),)),
        *(ir.Declare(symbol, value) for symbol, value in used.items()),
    ]
    logical = coordinate_shapes(width)
    stepping, multiple = logical[coordinate("threadIdx")], logical[coordinate("blockDim")]
    shapes: dict[Symbol | ir.Coordinate, Shape] = {block: COUNT, grid: COUNT}
    shapes |= {first: stepping, thread: stepping, rank: stepping, threads: multiple, size: multiple}
    if used:
        shapes[coordinate("blockDim", ALL_AXES)] = multiple
    mapped = replace(function, parameters=(*function.parameters, threads), body=body)
    block_multiple = ir.WARP if contains(body, ir.Collective) else width if used else 1
    return Mapping(mapped, tuple(prologue), shapes, block_multiple, "grid")


def _copies_of_coordinates(body: Body) -> dict[Symbol, Expr]:
    """Such as `int tx = threadIdx.x`."""
    changing = assigned(body)
    return {
        stmt.symbol: stmt.value
        for stmt in find(body, ir.Declare)
        if isinstance(stmt.value, ir.Coordinate | ir.Convert)
        and stmt.symbol not in changing
        and all(isinstance(one, ir.Coordinate | ir.Convert) for one in walk(stmt.value))
    }


def _mapped(body: Body, change: Callable[[Expr], Expr]) -> Body:
    return tuple(
        map_bodies(map_operands(stmt, change), lambda inner: _mapped(inner, change)) for stmt in body
    )


def _times(value: Expr, width: int) -> Expr:
    return binary("*", value, ir.converted(ir.number(width), UNSIGNED))
