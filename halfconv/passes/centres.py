"""Finds the pack that a stencil's neighbours are best taken from.

    x[i - 1] + x[i + 1]        ->        x[i]

Neither neighbour starts where a wide access can. Between them, a pack's lanes load every element of the
centre, so loading that touches nothing new. The second may be in a later statement.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from halfconv.analysis.polynomial import Polynomial, local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr
from halfconv.ir.traverse import copied, map_operands, operands, surely_loaded
from halfconv.ir.types import is_index


def centres_between(
    loads: Sequence[ir.Load], later: Sequence[ir.Load], width: int, form_of: Callable[[Expr], Polynomial]
) -> Iterator[ir.Load]:
    """`loads` are contiguous, and every lane makes them, and then `later`."""
    forms = [(load, form_of(load.index)) for load in (*loads, *later)]
    for load, form in forms[: len(loads)]:
        offset = (form.offset + width // 2) % width - width // 2
        centre = form - Polynomial.of(offset)
        others = ((at - centre).constant for other, at in forms if other.base == load.base)
        if offset and any(at is not None and at * offset <= 0 and abs(at - offset) <= width for at in others):
            index = _without_offset(copied(load.index))
            if form_of(index) != centre:
                step = ir.number(abs(offset), load.index.type)
                index = ir.binary("+" if offset < 0 else "-", copied(load.index), step)
            yield replace(load, base=copied(load.base), index=index, macro=None)


def loads_ahead(rest: Body) -> Iterator[ir.Load]:
    """Those that are sure to follow the first statement, while no index changes and nothing is stored."""
    for position, stmt in enumerate(rest):
        if position and isinstance(stmt, ir.Declare | ir.Assign | ir.Store):
            yield from surely_loaded(stmt)
        is_quiet = isinstance(stmt, ir.Declare | ir.Comment) or (
            isinstance(stmt, ir.Assign) and not is_index(stmt.symbol.type)
        )
        if not is_quiet or any(map(ir.has_effects, operands(stmt))):
            return


def _without_offset(index: ir.Expr) -> ir.Expr:
    match index:
        case ir.Binary("+" | "-", left, right) if local_form(right).constant is not None:
            return _without_offset(left)
        case ir.Binary("+" | "-") | ir.Convert():
            return map_operands(index, _without_offset)
    return index
