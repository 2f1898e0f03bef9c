"""Finds the row lengths that a packed entry must ask to be multiples of its width.

A misaligned pack moves in three or four pieces, each of which touches every sector of the warp's run. Where
peeling cannot align enough of them, the launch would touch more than the float original.
"""

from dataclasses import replace

from halfconv.analysis.pins import Pin
from halfconv.analysis.polynomial import Polynomial
from halfconv.analysis.streams import Streams
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function
from halfconv.ir.traverse import assigned, find, operands, walk
from halfconv.ir.types import bits_of, is_integer
from halfconv.passes.memory.tiles.forms import unconverted
from halfconv.passes.packing import lanes_of
from halfconv.passes.peeling import contiguous_in
from halfconv.passes.throughout import surroundings_of
from halfconv.plan import Plan

# Sectors for each one that an aligned pack touches, averaged over the rows of odd length.
_ACROSS, _IN_PIECES, _IN_FLOAT = 2.2, 3.5, 2.4


def with_whole_rows(function: Function, plan: Plan) -> tuple[Plan, Pin | None]:
    """With the fewest multiples that help, or why it is not to be packed. `function` is structured."""

    def given(names: tuple[str, ...]) -> Plan:
        return replace(plan, multiples=(*plan.multiples, *names))

    if plan.language != "cuda" or not plan.narrowed or not _is_fragmented(function, plan):
        return plan, None
    changing = assigned(function.body)
    fixed = (one for one in function.parameters if is_integer(one.type) and one not in changing)
    names = tuple(
        one.name for one in fixed if one.name and bits_of(one.type) >= 32 and one.name not in plan.multiples
    )
    if _is_fragmented(function, given(names)):
        return plan, _odd_constant(function, plan)
    for name in names:
        fewer = tuple(other for other in names if other != name)
        names = names if not fewer or _is_fragmented(function, given(fewer)) else fewer
    return given(names), None


def _odd_constant(function: Function, plan: Plan) -> Pin | None:
    """An offset that is merely unknown, such as one that data gives, may well be aligned."""
    mapping, lanes = lanes_of(function, plan)
    for one, _ in contiguous_in(mapping.function, lanes):
        products = (node for node in find(one.index, ir.Binary) if node.op == "*")
        for length in (side for node in products for side in map(unconverted, operands(node))):
            is_odd = (
                isinstance(length, ir.Literal) and length.value > plan.width and length.value % plan.width
            )
            if is_odd and lanes.address(one.base, one.index).modulus < plan.width:
                reason = f"its rows are no multiple of {plan.width} long, so packs would be moved in pieces"
                return Pin(f"{reason}; --pack always overrides this", one.span)
    return None


def _is_fragmented(function: Function, plan: Plan) -> bool:
    mapping, lanes = lanes_of(function, plan)
    streams, excess = Streams(mapping.function), 0.0
    around = surroundings_of(mapping, plan.width)
    loops = find(mapping.function.body, ir.Loop)
    ragged = set(map(id, walk(loop for loop in loops if around and around.lanes.diverges(loop))))
    seen: set[tuple[Expr, Polynomial, bool]] = set()
    for one, weight in contiguous_in(mapping.function, lanes):
        form = streams.settled_form(one.index)
        row = one.base, form - Polynomial.of(form.offset), isinstance(one, ir.Store)
        is_cheap = row in seen or lanes.address(one.base, one.index).modulus == lanes.width
        crosses = isinstance(one, ir.Load) and around and id(one) not in ragged and around.may_cross(one)
        excess += weight * ((1 if is_cheap else _ACROSS if crosses else _IN_PIECES) - _IN_FLOAT)
        seen.add(row)
    return excess > 0
