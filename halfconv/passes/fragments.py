"""Finds the row lengths that a packed entry must ask to be multiples of its width.

A misaligned pack moves in three or four pieces, each of which touches every sector of the warp's run. Where
peeling cannot align enough of them, the launch would touch more than the float original.
"""

from dataclasses import replace

from halfconv.analysis.polynomial import Polynomial
from halfconv.analysis.streams import Streams
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function
from halfconv.ir.traverse import assigned
from halfconv.ir.types import bits_of, is_integer
from halfconv.passes.packing import lanes_of
from halfconv.passes.peeling import contiguous_in
from halfconv.plan import Plan

# Sectors for each one that an aligned pack touches, averaged over the rows of odd length.
_IN_PIECES, _IN_FLOAT = 3.5, 2.4


def with_whole_rows(function: Function, plan: Plan) -> Plan:
    """With the fewest multiples that help, if any do. `function` is structured."""

    def given(names: tuple[str, ...]) -> Plan:
        return replace(plan, multiples=(*plan.multiples, *names))

    if plan.language != "cuda" or not plan.narrowed or not _is_fragmented(function, plan):
        return plan
    changing = assigned(function.body)
    fixed = (one for one in function.parameters if is_integer(one.type) and one not in changing)
    names = tuple(
        one.name for one in fixed if one.name and bits_of(one.type) >= 32 and one.name not in plan.multiples
    )
    if _is_fragmented(function, given(names)):
        return plan
    for name in names:
        fewer = tuple(other for other in names if other != name)
        names = names if not fewer or _is_fragmented(function, given(fewer)) else fewer
    return given(names)


def _is_fragmented(function: Function, plan: Plan) -> bool:
    mapping, lanes = lanes_of(function, plan)
    streams, excess = Streams(mapping.function), 0.0
    seen: set[tuple[Expr, Polynomial, bool]] = set()
    for one, weight in contiguous_in(mapping.function, lanes):
        form = streams.form(one.index)
        row = one.base, form - Polynomial.of(form.offset), isinstance(one, ir.Store)
        is_cheap = row in seen or lanes.address(one.base, one.index).modulus == lanes.width
        excess += weight * ((1 if is_cheap else _IN_PIECES) - _IN_FLOAT)
        seen.add(row)
    return excess > 0
