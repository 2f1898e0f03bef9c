"""Readies a kernel for packing.

    if (i >= n) return;        ->        if (i < n) {
    y[i] = x[i];                           y[i] = x[i];
                                         }

One lane cannot leave without the others, so each jump becomes a branch around what it would skip.
"""

from dataclasses import replace

from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.ir import nodes as ir
from halfconv.ir.exits import without_breaks, without_continues, without_returns
from halfconv.ir.nodes import Body, Function, Symbol
from halfconv.ir.traverse import declared, map_bodies, meets, rewrite_body, substitution
from halfconv.ir.types import Array, Scalar, count_of, innermost
from halfconv.passes.interiors import with_interiors
from halfconv.passes.sliding import without_sliding
from halfconv.passes.versions import with_versions
from halfconv.passes.warps import without_groups


def structured(function: Function) -> Function:
    """In the form that `Lanes` reads, and with shared memory aligned for wide accesses."""
    body = _without_breaks_from_meetings(without_continues(without_returns(without_groups(function).body)))
    shared = {symbol: _aligned(symbol) for symbol in declared(body) if symbol.space == "shared"}
    function = replace(function, body=rewrite_body(body, substitution(shared)) if shared else body)
    return with_interiors(with_versions(without_sliding(function)))


def _without_breaks_from_meetings(body: Body) -> Body:
    inner = (map_bodies(stmt, _without_breaks_from_meetings) for stmt in body)
    return tuple(
        new
        for stmt in inner
        for new in (without_breaks(stmt) if isinstance(stmt, ir.Loop) and meets(stmt) else (stmt,))
    )


def _aligned(shared: Symbol) -> Symbol:
    assert isinstance(shared.type, Array)
    element = innermost(shared.type)
    if shared.type.is_bare or shared.alignment >= ACCESS_BYTES or not isinstance(element, Scalar):
        return shared
    if shared.type.length >= 0:
        return replace(shared, alignment=ACCESS_BYTES)
    # Every `extern` declaration of one name in a file must have one type and alignment.
    kind = "".join(filter(str.isalnum, element.name)) + "s"
    row = count_of(shared.type.element)
    words = [shared.name.strip("_"), "aligned", "volatile" * shared.volatile, kind, f"by_{row}" * (row > 1)]
    name = "_".join(filter(None, words))
    return replace(shared, name=name, alignment=ACCESS_BYTES, authored=False)
