"""Finds the matrices of a sum of products, and how much of each the launch reads.

A factor must move along one axis and not the other, and have neighbouring elements either along that axis or
along the sum. The tests on the way to the loop must leave a rectangle of threads, or a triangle with its
diagonal. Then the launch reads every element of both matrices, and any block may read any of them.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from halfconv.analysis.buffers import is_address
from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol, binary, converted, number
from halfconv.ir.traverse import contains, find, reads
from halfconv.ir.types import INT, UNSIGNED, Array, innermost
from halfconv.passes.memory.geometry import MOST_POSITIONS, MOST_THREADS, Declined, wide
from halfconv.passes.memory.products.axes import Axis
from halfconv.passes.memory.products.sizes import Sizes, spelt
from halfconv.passes.memory.products.terms import Sum
from halfconv.passes.memory.tiles.forms import (
    Path,
    Unknown,
    bound,
    is_wide,
    lesser,
    offset_form,
    simplified,
    unconverted,
)

PART = 64  # The side of the smaller tile, as emit/kernel_helpers has it.
LEAST_SIDE = 16  # With less, most of each fragment would be zeros.
LEAST_WORK = 32**3  # Multiplications in a tile. Fewer are done sooner than a block can set one up.
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}

Roles = tuple[Axis, Axis, Axis | None]  # Rows, columns and batch.


@dataclass(frozen=True)
class Factor:
    start: Expr  # Where the first vector begins.
    pitch: Expr
    is_along_sum: bool  # Whether the elements of a vector are neighbours.


@dataclass(frozen=True)
class Product:
    rows: Axis
    columns: Axis
    batch: Axis | None
    counts: dict[Symbol, Expr]  # How many rows and columns reach the loop.
    depth: Expr
    factors: tuple[tuple[Factor, Factor], ...]  # That of the rows first.
    shared_tests: Path  # Those on the way to the loop that a whole block passes or fails.
    triangle: tuple[Symbol, Symbol] | None  # One position must not exceed the other.


class _Count(NamedTuple):
    own: Expr  # For the kernel.
    exact: Expr  # For the launcher.
    most: Expr  # No less, and shorter to write.


def slope_of(element: Expr, symbol: Symbol) -> Polynomial | None:
    """In elements. A pitch in bytes has none."""
    casts = (one for one in find(element, ir.Convert) if is_address(one) and is_address(one.operand))
    if any(innermost(one.type) != innermost(one.operand.type) for one in casts):
        return None
    return offset_form(element).slope(variable_atom(symbol))


def product_of(total: Sum, path: Path, roles: Roles, sizes: Sizes) -> Product | None:
    """None if the factors do not go by these rows and columns. Raises Declined."""
    rows, columns, batch = roles
    both = {rows.at, columns.at}
    pairs = [
        (left, right)
        for pair in total.pairs
        for left, right in (pair, pair[::-1])
        if reads(left) & both == {rows.at} and reads(right) & both == {columns.at}
    ]
    if len(pairs) < len(total.pairs):
        return None
    ends: dict[Symbol, list[Expr]] = {axis.at: [] for axis in (rows, columns, batch) if axis}
    shared, triangles = list[Expr](), set[tuple[Symbol, Symbol]]()
    for test in path:
        if isinstance(test, Unknown):
            raise Declined("whether a thread reaches its loop cannot be told beforehand")
        if not reads(test) & both:
            shared.append(test)
            if batch and batch.full != batch.begun and (end := _end_of(test, batch.at, sizes)):
                ends[batch.at].append(end)
        elif triangle := _triangle_of(test, both):
            triangles.add(triangle)
        else:
            at = rows.at if rows.at in reads(test) else columns.at
            if len(reads(test) & ends.keys()) > 1 or not (end := _end_of(test, at, sizes)):
                raise Declined("the threads that reach its loop do not fill a rectangle")
            ends[at].append(end)
    counts = {axis.at: _count(axis, ends[axis.at], sizes) for axis in (rows, columns)}
    if batch and batch.full != batch.begun:
        _count(batch, ends[batch.at], sizes, least=0)
    if len(triangles) > 1:
        raise Declined("the threads that reach its loop do not fill a rectangle")
    if triangles:
        sizes.require(counts[rows.at].exact, "==", counts[columns.at].exact)
    depth = _difference(total.end, total.first, sizes)
    exact = sizes.within(depth, LEAST_SIDE, MOST_POSITIONS)
    filled = (lesser(count.most, wide(PART)) for count in counts.values())
    sizes.require(binary("*", binary("*", exact, next(filled)), next(filled)), ">=", LEAST_WORK)
    factors = tuple(
        (
            _factor(left, rows.at, total.step, counts[rows.at].most, exact, sizes),
            _factor(right, columns.at, total.step, counts[columns.at].most, exact, sizes),
        )
        for left, right in pairs
    )
    own = {at: count.own for at, count in counts.items()}
    return Product(rows, columns, batch, own, depth, factors, tuple(shared), min(triangles, default=None))


def _difference(end: Expr, first: Expr, sizes: Sizes) -> Expr:
    """As an int. From a start that is not negative, signed and unsigned comparisons agree."""
    sizes.within(first, 0, MOST_POSITIONS)
    both = binary("-", converted(end, INT), converted(first, INT))
    return spelt(local_form(both), both)


def _end_of(test: Expr, at: Symbol, sizes: Sizes) -> Expr | None:
    """The `n` for which it amounts to `at < n`."""
    if not isinstance(test, ir.Binary) or test.op not in _MIRRORED or not is_wide(test.left):
        return None
    for op, left, right in (test.op, test.left, test.right), (_MIRRORED[test.op], test.right, test.left):
        slope = local_form(left).slope(variable_atom(at))
        if op in ("<", "<=") and at not in reads(right) and slope and slope.constant == 1:
            end = binary("+", right, number(1, right.type)) if op == "<=" else right
            return _difference(end, bound(left, {at: number(0, UNSIGNED)}), sizes)
    return None


def _triangle_of(test: Expr, positions: set[Symbol]) -> tuple[Symbol, Symbol] | None:
    if isinstance(test, ir.Binary) and test.op in ("<=", ">="):
        left, right = unconverted(test.left), unconverted(test.right)
        if (
            isinstance(left, ir.Read)
            and isinstance(right, ir.Read)
            and {left.symbol, right.symbol} == positions
        ):
            return (left.symbol, right.symbol) if test.op == "<=" else (right.symbol, left.symbol)
    return None


def _count(axis: Axis, ends: list[Expr], sizes: Sizes, least: int = LEAST_SIDE) -> _Count:
    sizes.require(axis.full, ">=", least)
    exact = [sizes.within(end, least) for end in ends]
    if axis.full != axis.begun:  # A row that was launched in part must not reach the loop.
        tests = binary("==", axis.full, axis.begun), *(binary(">=", axis.full, end) for end in exact)
        sizes.tests[reduce(lambda one, other: binary("||", one, other), tests)] = None
    own = dict.fromkeys([*ends, simplified(converted(axis.length, INT))])
    return _Count(
        reduce(lesser, own), reduce(lesser, dict.fromkeys([*exact, axis.full])), [*exact, axis.full][0]
    )


def _factor(element: ir.Load, at: Symbol, step: Symbol, count: Expr, depth: Expr, sizes: Sizes) -> Factor:
    """`count` and `depth` are the launcher's."""
    across, along = slope_of(element, at), slope_of(element, step)
    if not across or not along or 1 not in (across.constant, along.constant):
        raise Declined("a factor has no neighbouring elements, along the sum or across it")
    rows = (getattr(one.base.type, "element", None) for one in find(element, ir.Row))
    if contains(element, ir.Member) or any(isinstance(one, Array) and one.vector for one in rows):
        raise Declined("a factor is a member of a struct")
    is_along_sum = along.constant == 1
    pitch = spelt(across if is_along_sum else along, element)
    lines, length = (count, depth) if is_along_sum else (depth, count)
    span = binary("+", binary("*", lines, sizes.within(pitch, 1)), length)
    sizes.require(span, "<=", MOST_THREADS)
    first = bound(element, {at: number(0, UNSIGNED), step: number(0)})
    assert isinstance(first, ir.Load)
    return Factor(simplified(ir.address(first.base, first.index)), pitch, is_along_sum)
