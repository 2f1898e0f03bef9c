"""Writes a product on tensor cores as the plain accesses that it makes.

    add_product(tile, 64, rows, columns, k)    ->     for (at = 0; at < k; at += 64) {
                                                     copy a tile of each factor;  load fragments;  barrier
                                                   }

It follows emit/kernel_helpers. The multiplications themselves are left out.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol, binary, converted, coordinate, number, read
from halfconv.ir.traverse import copied_body, find, rewrite_body
from halfconv.ir.types import FLOAT, INT, LONG, VOID, Array, Pack, Pointer, bits_of, element_of

_THREADS, _TILE, _PADDING, _LANES = 128, 4096, 8, 8
_FRAGMENTS = 16  # That a warp loads in each step.


class _Side(NamedTuple):
    first: Expr
    left: Expr  # Of the matrix, from there on.
    in_tile: int


def with_products_spelt(body: Body) -> Body:
    calls = [one for one in find(body, ir.Helper) if one.name == "add_product"]
    if not calls:
        return body
    start = calls[0].arguments[2]
    assert isinstance(start, ir.Helper)
    tiles = Symbol("tiles", Array(element_of(start.arguments[0].type), 4 * _TILE), "shared")
    sums = Symbol("sums", Array(FLOAT, 2 * _TILE), "shared")

    def rule(node: Node) -> Node:
        match node:
            case ir.Evaluate(
                ir.Helper("add_product", (_, side, ir.Helper() as rows, ir.Helper() as columns, depth))
            ):
                small, large = (_product(read(tiles), one, (rows, columns), depth) for one in (64, 128))
                return ir.If(_of("==", side, 64), (small,), (large,))
            case ir.Helper("sums_of"):
                return ir.Convert(read(sums), type=node.type)
            case ir.Helper("rows_aligned", (start, pitch)):
                return _is_aligned(start, pitch)
        return node

    return copied_body((ir.Declare(tiles), ir.Declare(sums), *rewrite_body(body, rule)))


def _of(op: str, left: Expr, right: Expr | int) -> Expr:
    return binary(
        op, converted(left, INT), number(right) if isinstance(right, int) else converted(right, INT)
    )


def _is_aligned(start: Expr, *lengths: Expr) -> Expr:
    rest = binary("&", ir.Helper("trusted", (start,), type=LONG), number(15, LONG))
    test: Expr = binary("==", rest, number(0, LONG))
    for length in lengths:
        test = ir.conjunction(test, _of("==", _of("%", length, 128 // bits_of(element_of(start.type))), 0))
    return test


def _counting(counter: Symbol, first: Expr, end: Expr, stride: int, body: Body) -> Stmt:
    step = ir.Assign(counter, _of("+", read(counter), stride))
    return ir.Loop(
        (ir.Declare(counter, first),), _of("<", read(counter), end), body, (step,), pragma="unroll 1"
    )


def _product(tiles: Expr, side: int, factors: tuple[ir.Helper, ir.Helper], depth: Expr) -> Stmt:
    at, step = Symbol("at", INT), _TILE // side
    wide, single = list[Stmt](), list[Stmt]()
    aligned: Expr = ir.TRUE
    for place, factor in enumerate(factors):
        start, pitch, first, count = factor.arguments
        vectors = _Side(first, _of("-", count, first), side)
        terms = _Side(read(at), _of("-", depth, read(at)), step)
        rows, columns = (vectors, terms) if factor.name == "along_sum" else (terms, vectors)
        corner = ir.address(start, _of("+", _of("*", rows.first, pitch), columns.first))
        to = ir.address(tiles, number(place * 2 * _TILE))
        wide += _copy(to, corner, pitch, rows, columns, _LANES)
        single += _copy(to, corner, pitch, rows, columns, 1)
        aligned = ir.conjunction(
            aligned, _is_aligned(start, pitch, depth if factor.name == "along_sum" else count)
        )
    body: list[Stmt] = [ir.If(aligned, tuple(wide), tuple(single))]
    which, lane = Symbol("which", INT), _of("%", coordinate("threadIdx"), ir.WARP)
    cell = _of("*", _of("+", _of("*", read(which), ir.WARP), lane), _LANES)
    fragment = ir.Load(ir.address(tiles, cell), number(0), type=Pack(element_of(tiles.type), _LANES))
    used = ir.Evaluate(ir.Helper("used", (fragment,), type=VOID))
    body += ir.Barrier(), _counting(which, number(0), number(_FRAGMENTS), 1, (used,))
    has_work = ir.conjunction(*(_of("<", *factor.arguments[2:]) for factor in factors))
    return ir.If(has_work, (_counting(at, number(0), depth, step, tuple(body)),))


def _copy(to: Expr, start: Expr, pitch: Expr, rows: _Side, columns: _Side, width: int) -> Iterator[Stmt]:
    height, length = rows.in_tile, columns.in_tile
    thread, across, turn = coordinate("threadIdx"), min(length // width, ir.WARP), Symbol("turn", INT)
    row = _of("+", _of("*", read(turn), _THREADS // across), _of("/", thread, across))
    type_ = element_of(start.type)
    for offset in range(0, length, across * width):
        column = _of("+", _of("*", _of("%", thread, across), width), offset)
        source = ir.address(start, _of("+", _of("*", row, pitch), column))
        value = ir.Load(source, number(0), type=Pack(type_, width) if width > 1 else type_)
        target = replace(
            ir.address(to, _of("+", _of("*", row, length + _PADDING), column)), type=Pointer(type_)
        )
        is_inside = ir.conjunction(_of("<", row, rows.left), _of("<", column, columns.left))
        copy = ir.If(is_inside, (ir.Store(target, number(0), value),))
        yield _counting(turn, number(0), number(height * across // _THREADS), 1, (copy,))
