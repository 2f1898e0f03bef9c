"""Finds the input that may be the very buffer that a kernel writes.

    softmax(x, x, n)        ->        if (in == out || disjoint(in, ..., out, ...)) softmax_half_spread(...)

Both are touched only as one row, and every read comes before the first write. One member takes an element of
both, in that order, so it reads what it would have read had they been apart, as the original does.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import permutations

from halfconv.analysis.accesses import Access
from halfconv.ir.nodes import Symbol
from halfconv.ir.types import element_of
from halfconv.passes.memory.geometry import Mapped
from halfconv.passes.memory.readonly import with_parameters
from halfconv.passes.memory.walks.cuts import Cut


def in_place(cuts: Sequence[Cut], accesses: Sequence[Access]) -> Iterator[tuple[Symbol, Symbol]]:
    """Each input, with an output that it may be. `accesses` are in source order."""
    for cut in cuts:
        for source, target in permutations({row.place: row for row in cut.rows}.values(), 2):
            buffers = source.buffer, target.buffer
            if source.index != target.index or len({element_of(one.type) for one in buffers}) > 1:
                continue
            own = {id(node) for row in cut.rows if row.index == source.index for node in row.nodes}
            both = [access for access in accesses if access.buffer in buffers]
            first = next((at for at, access in enumerate(both) if access.writes), len(both))
            is_in_order = all(
                (access.buffer is source.buffer) == (at < first) for at, access in enumerate(both)
            )
            is_once = all(id(access.node) in own and len(access.counters) == 1 for access in both)
            if is_in_order and is_once and first < len(both):
                yield buffers


def taking_in_place(mapped: Mapped, barred: Collection[tuple[str, str]]) -> Mapped:
    """Its launcher lets those pairs be one, so they lose `restrict`. `barred` must still be apart."""
    pairs = {frozenset(one.name for one in pair) for pair in mapped.in_place} - set(map(frozenset, barred))
    apart = tuple(
        (replace(one, may_coincide={one.buffer.name, other.buffer.name} in pairs), other)
        for one, other in mapped.geometry.apart
    )
    names = {one.buffer.name for pair in apart if pair[0].may_coincide for one in pair}
    plain = {one: replace(one, restrict=False) for one in mapped.function.parameters if one.name in names}
    function = with_parameters(mapped.function, plain)
    return replace(mapped, function=function, geometry=replace(mapped.geometry, apart=apart))
