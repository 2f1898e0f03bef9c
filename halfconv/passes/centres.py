"""Finds the pack that a stencil's neighbours are best taken from.

    x[i - 1] + x[i + 1]        ->        x[i]

Neither neighbour starts where a wide access can. Between them, a pack's lanes load every element of the
centre, so loading that touches nothing new.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from halfconv.analysis.polynomial import Polynomial, local_form
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import copied, map_operands


def centres_between(loads: Sequence[ir.Load], width: int) -> Iterator[ir.Load]:
    """`loads` are contiguous, and every lane makes them."""
    forms = [(load, local_form(load.index)) for load in loads]
    for load, form in (one for one in forms if -width < one[1].offset < 0):
        gaps = ((at - form).constant for other, at in forms if other.base == load.base and at.offset > 0)
        index = _without_offset(copied(load.index))
        if (
            any(gap and gap <= width for gap in gaps)
            and local_form(index) + Polynomial.of(form.offset) == form
        ):
            yield replace(load, base=copied(load.base), index=index, macro=None)


def _without_offset(index: ir.Expr) -> ir.Expr:
    match index:
        case ir.Binary("+" | "-", left, right) if local_form(right).constant is not None:
            return _without_offset(left)
        case ir.Binary("+" | "-") | ir.Convert():
            return map_operands(index, _without_offset)
    return index
