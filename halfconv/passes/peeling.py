"""Starts each row's packs where its main stream is aligned, whatever the row's length.

    first = p * 8;                                  skipped = row * n % 8;
    store_any(&y[row * n + first], ...);     ->     end = p * 8 + 8 - skipped, first = max(end - 8, 0);
                                                    if (first + 7 < end) store(&y[row * n + first], ...);

Independent threads may be grouped in any way. The first and the last pack of a row are short, and take the
path for edges; so there is one more pack to a row. Only a whole pack is aligned, and only that is moved wide.
"""

from collections import Counter
from dataclasses import replace

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.lanes import Lanes, Shape
from halfconv.analysis.polynomial import Polynomial
from halfconv.analysis.streams import Streams, Transfer, transfers_in
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Function, Symbol, binary, number, read
from halfconv.ir.traverse import conjuncts, contains, declared, find, operands, reads
from halfconv.ir.types import INT, UNSIGNED
from halfconv.passes.coordinates import Mapping
from halfconv.passes.placement import LOOP_TRIPS
from halfconv.passes.widen import can_be_wide


class PeeledLanes(Lanes):
    """It also knows the alignment of whatever keeps in step with the main stream."""

    def __init__(self, mapping: Mapping, width: int, streams: Streams, main: Polynomial) -> None:
        self._streams, self._main = streams, main
        super().__init__(mapping.function, width, mapping.shapes)

    def address(self, base: Expr, index: Expr) -> Shape:
        shape = super().address(base, index)
        place = self._streams.place(base, index) if shape.stride == 1 else None
        if place and (gap := _modulo(place[1] - self._main, self.width).constant) is not None:
            return replace(shape, modulus=self.width, remainder=gap, premises=frozenset([place[0]]))
        return shape


def peeled(mapping: Mapping, lanes: Lanes) -> tuple[Mapping, Lanes] | None:
    """None unless more is then aligned, and as much contiguous."""
    if mapping.shrinks != "grid" or mapping.block_multiple > 1:
        return None
    function, first, width = mapping.function, declared(mapping.prologue)[0], lanes.width
    contiguous = contiguous_in(function, lanes)
    if all(lanes.is_aligned(lanes.address(one.base, one.index)) for one, _ in contiguous):
        return None
    streams, weights = Streams(function), Counter[Polynomial]()
    own = Polynomial.of(streams.know(first))
    for one, weight in contiguous:
        place = streams.place(one.base, one.index)
        start = _modulo(place[1] - own, width) if place else own
        if own.atoms.isdisjoint(start.atoms):
            weights[start] += weight * (2 if isinstance(one, ir.Store) else 1)  # Stores write through.
    start = max(weights, key=weights.__getitem__, default=Polynomial())
    already = (
        weight * (2 if isinstance(one, ir.Store) else 1)
        for one, weight in contiguous
        if lanes.is_aligned(lanes.address(one.base, one.index))
    )
    if not start.terms or weights[start] <= sum(already):
        return None
    mapping = _skipping(mapping, first, streams.expression(start, UNSIGNED), width, lanes)
    after = PeeledLanes(mapping, width, streams, start + own)
    is_same = all(after.stride_of(one) == lanes.stride_of(one) for one, _ in transfers_in(function.body))
    return (mapping, after) if is_same else None


def contiguous_in(function: Function, lanes: Lanes) -> list[tuple[Transfer, int]]:
    """In global memory, with how often each may happen."""
    buffers = Buffers(function)
    return [
        (one, LOOP_TRIPS**depth)
        for one, depth in transfers_in(function.body)
        if can_be_wide(one, buffers)
        and all(buffer.space == "parameter" for buffer in buffers.of(one.base))
        and lanes.address(one.base, one.index).stride == 1
    ]


def _modulo(value: Polynomial, width: int) -> Polynomial:
    """A macro's value is left open, since another build may change it."""
    return Polynomial.summing((monomial, coefficient % width) for monomial, coefficient in value.terms)


def _skipping(mapping: Mapping, first: Symbol, start: Expr, width: int, lanes: Lanes) -> Mapping:
    unpeeled, threads = mapping.prologue[0], read(mapping.function.parameters[-1])
    assert isinstance(unpeeled, ir.Declare) and unpeeled.symbol is first and unpeeled.value
    skipped, beyond = (Symbol(name, UNSIGNED, const=True) for name in ("skipped", "beyond"))
    end, size = Symbol("end", INT, const=True), number(width, UNSIGNED)

    def choice(op: str, one: Expr, other: Expr) -> Expr:
        return ir.Select(binary(op, one, other), one, other, type=UNSIGNED)

    prologue = (
        ir.Comment("// Packs start where the row is aligned, so its first and last may be short."),
        ir.Declare(skipped, binary("%", start, size)),
        ir.Declare(beyond, binary("-", binary("+", unpeeled.value, size), read(skipped))),
        ir.Declare(first, binary("-", choice(">", read(beyond), size), size)),
        ir.If(binary(">=", read(first), threads), (ir.Return(),)),
        ir.Declare(end, ir.converted(choice("<", read(beyond), threads), INT)),
    )
    body = _guarded(mapping.function.body, binary("<", ir.converted(read(first), INT), read(end)), lanes)
    shapes = mapping.shapes | {first: Shape(1, is_natural=True)}
    return replace(mapping, function=replace(mapping.function, body=body), prologue=prologue, shapes=shapes)


def _guarded(body: Body, test: Expr, lanes: Lanes) -> Body:
    """The test joins the author's own, where only harmless declarations come before that."""
    for position, stmt in enumerate(body):
        if isinstance(stmt, ir.Comment):
            continue
        is_harmless = all(map(_is_harmless, operands(stmt)))
        if isinstance(stmt, ir.Declare | ir.Assign) and is_harmless and stmt.symbol.space != "module":
            continue
        rest: Body = (ir.If(test, body[position:]),)
        if isinstance(stmt, ir.If) and not stmt.otherwise and not code_of(body[position + 1 :]):
            if is_harmless and lanes.is_uniform(stmt.condition):
                rest = (replace(stmt, then=_guarded(stmt.then, test, lanes)), *body[position + 1 :])
            elif is_harmless and all(_is_of_indices(one, lanes) for one in conjuncts(stmt.condition)):
                rest = (replace(stmt, condition=binary("&&", stmt.condition, test)), *body[position + 1 :])
        return (*body[:position], *rest)
    return body


def _is_harmless(expr: Expr) -> bool:
    kinds = ir.Load, ir.Call, ir.Foreign, ir.Helper
    divisors = (one.right for one in find(expr, ir.Binary) if one.op in ("/", "%"))
    return not contains(expr, *kinds) and all(isinstance(one, ir.Literal) for one in divisors)


def _is_of_indices(test: Expr, lanes: Lanes) -> bool:
    return all(lanes.of_variable(symbol).stride is not None for symbol in reads(test))
