"""Gives a matrix product to the tensor cores.

    if (row < m && col < n) {                     product_tile tile;
      float sum = bias[col];                      add_product(tile, along_sum(A, ...), across_sum(B, ...));
      for (i = 0; i < k; i++)              ->     const float *sums = sums_of(tile, 0);
        sum += A[row * k + i] * B[i * n + col];   for each row and col of the tile that falls to this thread:
      C[row * n + col] = tanhf(sum);                the author's code, with `sum += sums[cell]` for her loop
    }

The kernel writes neither factor, so a block may multiply them before any of its threads does anything else.
Products are exact, and are added in float in another order. Rows and columns never mix, and the zeros that
fill a tile beyond the end of the sum meet only each other, so a NaN reaches the sums that it did before.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import permutations

from halfconv.analysis.buffers import is_address
from halfconv.analysis.liveness import Liveness
from halfconv.diagnostics import listed
from halfconv.ir import nodes as ir
from halfconv.ir.exits import without_continues, without_returns
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol, binary, converted, coordinate, number, read
from halfconv.ir.traverse import assigned, contains, copied_body, find
from halfconv.ir.types import FLOAT, HALF, INT, UNSIGNED, VOID, Opaque, Pointer, is_narrow
from halfconv.passes.memory.geometry import (
    MOST_BLOCKS,
    MOST_POSITIONS,
    WIDE,
    Declined,
    Geometry,
    Mapped,
    threads_along,
    wide,
)
from halfconv.passes.memory.positions import Positions, added_symbol
from halfconv.passes.memory.products.axes import Axes, Axis, axes_of
from halfconv.passes.memory.products.epilogue import THREADS, Epilogue, Part, counting, signed
from halfconv.passes.memory.products.shapes import PART, Factor, Product, Roles, product_of, slope_of
from halfconv.passes.memory.products.sizes import Sizes
from halfconv.passes.memory.products.terms import Sum, sum_of
from halfconv.passes.memory.tiles.forms import Forms, Path, Values, all_of, simplified
from halfconv.passes.memory.tiles.guards import tidied
from halfconv.passes.versions import with_versions
from halfconv.plan import Plan

# Tiles of twice the side load half as much, and are taken if most of a large GPU still has work.
LEAST_LARGE_TILES = 100


def tensor(positions: Positions, plan: Plan) -> Mapped:
    if plan.language != "cuda" or plan.stored != HALF:
        raise Declined("tensor cores are used only in CUDA, on buffers of half")
    loads = (find(loop.body, ir.Load) for loop in find(positions.function.body, ir.Loop))
    if not any(sum(is_narrow(load.type) for load in own) > 1 for own in loads):
        raise Declined("no loop multiplies two elements that are stored as half")
    sizes, reasons = Sizes(positions), list[Declined]()
    for space in axes_of(positions, _structured(positions.function), sizes):
        forms, live = Forms(space.function), Liveness(space.function.body)
        for loop, values, path in _loops(space.function.body, space.values, (), forms):
            try:
                total = sum_of(loop, values, forms, live.after[id(loop)])
                names = _names(total)
                product = _first_product(total, path, _roles(space, forms), sizes)
            except Declined as reason:
                reasons.append(reason)
                continue
            side = added_symbol(space.function, "tile_side", is_parameter=True)
            body = _body(product, Epilogue(space, loop, path, total, product), read(side))
            return Mapped(
                replace(space.function, parameters=(*space.function.parameters, side), body=body),
                _geometry(positions, product, sizes),
                f"{listed(names)} multiplied on tensor cores",
                reorders=True,
                is_packed=True,
            )
    raise reasons[-1]


def _first_product(total: Sum, path: Path, choices: Iterable[Roles], sizes: Sizes) -> Product:
    reason = Declined("its factors are not a row of one matrix and a column of another")
    for roles in choices:
        known = dict(sizes.tests)
        try:
            if product := product_of(total, path, roles, sizes):
                return product
        except Declined as cause:
            sizes.tests, reason = known, cause
    raise reason


def _structured(function: Function) -> Function:
    """A thread runs the body many times, so each time must start from the same parameters."""
    function = replace(function, body=copied_body(without_continues(without_returns(function.body))))
    if assigned(function.body).intersection(function.parameters):
        function = with_versions(function)
    return replace(function, body=copied_body(function.body))


def _loops(body: Body, values: Values, path: Path, forms: Forms) -> Iterator[tuple[ir.Loop, Values, Path]]:
    """The outermost, each with what holds before it."""
    for stmt in body:
        match stmt:
            case ir.Loop():
                yield stmt, values, path
            case ir.Block(inner):
                yield from _loops(inner, values, path, forms)
            case ir.If(condition, then, otherwise) if contains(stmt, ir.Loop):
                for side, holds in ((then, True), (otherwise, False)):
                    yield from _loops(side, values, path + forms.tests(condition, holds, values), forms)
        values = forms.after(stmt, values)


def _roles(space: Axes, forms: Forms) -> Iterator[Roles]:
    """Columns are best where the results lie side by side."""
    stored = [site.element for site in forms.sites(space.function.body, space.values, ()) if site.writes]

    def scattered(order: tuple[Axis, ...]) -> int:
        slopes = (element and slope_of(element, order[0].at) for element in stored)
        return sum(not slope or slope.constant != 1 for slope in slopes)

    for columns, *others in sorted(permutations(space.axes), key=scattered):
        if others:
            yield others[0], columns, others[1] if others[1:] else None


def _names(total: Sum) -> list[str]:
    """Of the factors' buffers."""
    names: dict[str, None] = {}
    for element in (element for pair in total.pairs for element in pair):
        roots = [one.symbol for one in find(element.base, ir.Read) if is_address(one)]
        if any(root.space != "parameter" for root in roots) or not roots:
            raise Declined("a factor is not in one of the kernel's buffers")
        if element.type != HALF:
            raise Declined(f"{roots[0].name} is not stored as half")
        names[roots[0].name] = None
    return list(names)


def _geometry(positions: Positions, product: Product, sizes: Sizes) -> Geometry:
    x, y, z = product.columns.begun, product.rows.begun, product.batch.begun if product.batch else wide(1)
    for length, most in (x, MOST_POSITIONS), (y, MOST_BLOCKS * PART), (z, MOST_BLOCKS):
        sizes.require(length, "<=", most)
    area = simplified(binary("*", binary("*", x, y), z))
    enough = (area, LEAST_LARGE_TILES * 4 * PART**2), (x, 2 * PART), (y, 2 * PART)
    is_large = all_of(binary(">=", size, wide(least)) for size, least in enough)
    side = ir.Select(is_large, wide(2 * PART), wide(PART), type=WIDE)
    across, down = (binary("+", binary("/", binary("-", one, wide(1)), side), wide(1)) for one in (x, y))
    arguments = *positions.arguments, side
    # It takes a launch that stops short of the kernel's own guard too.
    guarded = [threads_along(axis) for axis in positions.guarded]
    tests = (
        one
        for one in positions.tests
        if not (isinstance(one, ir.Binary) and one.op == ">=" and one.left in guarded)
    )
    return Geometry((across, down, z), (THREADS, 1, 1), arguments, (*tests, *sizes.needed))


def _body(product: Product, epilogue: Epilogue, side: Expr) -> Body:
    row, column = product.rows.at, product.columns.at
    tile = Symbol("tile", Opaque("halfconv::product_tile"))
    firsts = {at: Symbol(f"first_{name}", INT, const=True) for at, name in ((row, "row"), (column, "column"))}
    body: list[Stmt] = [
        ir.Declare(firsts[at], converted(binary("*", coordinate("blockIdx", axis), side), INT))
        for at, axis in ((row, "y"), (column, "x"))
    ]
    body += [ir.Declare(product.batch.at, coordinate("blockIdx", "z"))] if product.batch else []

    counts = {at: Symbol(name, INT, const=True) for at, name in ((row, "rows"), (column, "columns"))}
    body += (ir.Declare(count, product.counts[at]) for at, count in counts.items())

    def call(factor: Factor, at: Symbol) -> Expr:
        arguments = factor.start, factor.pitch, read(firsts[at]), read(counts[at])
        return ir.Helper(
            "along_sum" if factor.is_along_sum else "across_sum", arguments, type=Opaque("factor")
        )

    work: Body = tuple(
        ir.Evaluate(
            ir.Helper(
                "add_product",
                (read(tile), side, call(left, row), call(right, column), product.depth),
                type=VOID,
            )
        )
        for left, right in product.factors
    )
    tests = list(product.shared_tests)
    tests += [binary("<=", *(read(firsts[at]) for at in product.triangle))] if product.triangle else []
    body += ir.Declare(tile), *((ir.If(all_of(tests), work),) if tests else work), ir.Comment("")
    return tidied(copied_body((*body, *_parts(tile, firsts, counts, epilogue, side))))


def _parts(
    tile: Symbol, firsts: dict[Symbol, Symbol], counts: dict[Symbol, Symbol], epilogue: Epilogue, side: Expr
) -> Body:
    thread = Symbol("thread", INT, const=True)
    sums, part = Symbol("sums", Pointer(FLOAT, const=True), const=True), Symbol("part", INT)
    own = {at: replace(first, name=first.name.replace("first", "part")) for at, first in firsts.items()}
    offsets = (binary("*", binary(op, read(part), number(2)), number(PART)) for op in "/%")
    corner = (
        ir.Declare(own[at], signed("+", read(first), offset))
        for (at, first), offset in zip(firsts.items(), offsets, strict=True)
    )
    shared = ir.Declare(sums, ir.Helper("sums_of", (read(tile), read(part)), type=sums.type))
    count = ir.Select(binary("==", side, converted(number(PART), UNSIGNED)), number(1), number(4), type=INT)
    body = shared, *corner, *epilogue.statements(Part(sums, thread, own, counts))
    return ir.Declare(thread, converted(coordinate("threadIdx"), INT)), counting(
        part, count, body, "unroll 1"
    )
