"""Reads what a whole warp reads alike through the caches for data that cannot change.

    k(const half *w, float *y)                ->        k(const half *restrict w, float *y)
    k(__global const float *mask, ...)        ->        k(__constant float *mask, ...)

Compilers take the read-only path for a `restrict` buffer that is never written. A buffer is marked so only
if no store can reach it: all that are written are `restrict` already, or hold another format. OpenCL limits
the size of a `__constant` buffer, so that is left to the packed entry, whose launcher tests its size and that
it overlaps nothing that is written.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from halfconv.analysis.accesses import Access
from halfconv.analysis.aliasing import Place, sites_of
from halfconv.analysis.buffers import Buffers, holds_pointers
from halfconv.analysis.overlap import range_of
from halfconv.analysis.polynomial import Polynomial, constant_value
from halfconv.diagnostics import Span, listed
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.traverse import Tree, assigned, defined, find, rewrite_body, substitution, walk
from halfconv.ir.types import Pointer, Scalar, bits_of, element_of, innermost, is_narrow

CONSTANT_BYTES = 1024  # The least that any device allows one buffer, in the embedded profile.
MOST_CONSTANTS = 4  # Likewise, the arguments.


def uniformly_read(function: Function, accesses: Sequence[Access]) -> dict[str, Span | None]:
    """The buffers that are only read, each time at one element for all of a warp, and are not yet marked."""
    mixed = {one.buffer for one in accesses if one.writes or one.lane_stride != Polynomial()}
    return {
        one.buffer.name: one.node.span
        for one in reversed(accesses)
        if one.buffer in function.buffers and one.buffer not in mixed and "." not in one.buffer.name
        if not one.buffer.restrict and _space_of(one.buffer) != "constant"
    }


def why_writable(function: Function, name: str) -> str | None:
    """What might change that buffer while the kernel runs."""
    buffers, (buffer,) = Buffers(function), _named(function, [name])
    if reason := _why_unseen(function, buffers, buffer):
        return reason
    rivals = sorted(
        one.name
        for one in written_by(function)
        if one.space in ("parameter", "module") and not one.restrict
        if is_narrow(innermost(one.type)) == is_narrow(innermost(buffer.type))
    )
    return f"{listed(rivals)} may overlap it; declare them `restrict` if not" if rivals else None


def _why_unseen(function: Function, buffers: Buffers, buffer: Symbol) -> str | None:
    if buffer in buffers.volatile or buffer in buffers.written or buffer in buffers.escaped:
        return "it is volatile, or its address is handed on"
    is_indirect = any(holds_pointers(one.type) for one in (buffer, *written_by(function)))
    stores = (node for node in walk(function.body) if isinstance(node, ir.Store | ir.Atomic))
    is_lost = any(isinstance(one.base.type, Pointer) and not buffers.of(one.base) for one in stores)
    if is_indirect or is_lost or any(one.effects != "none" for one in find(function.body, ir.Foreign)):
        return "the kernel may store where halfconv cannot see"
    return None


def why_not_constant(function: Function, name: str, chosen: Sequence[str]) -> str | None:
    """What keeps that buffer out of `__constant` memory, if those are there already."""
    (buffer,) = _named(function, [name])
    if reason := _why_unseen(function, Buffers(function), buffer):
        return reason
    if len(chosen) + sum(_space_of(one) == "constant" for one in function.buffers) >= MOST_CONSTANTS:
        return f"a device need take only {MOST_CONSTANTS} `__constant` arguments"
    tests = [one for one in find(function.body, ir.Helper) if one.name == "whenever"]  # They suit any space.
    uses = _mentions(function.body, buffer) - _mentions(tests, buffer)
    loads = sum(one.base == ir.read(buffer) for one in find(function.body, ir.Load))
    if uses != loads or buffer in assigned(function.body) or not isinstance(element_of(buffer.type), Scalar):
        return "its address is used for more than subscripts, which ties it to `__global`"
    most = CONSTANT_BYTES * 8 // bits_of(element_of(buffer.type))
    is_small = all(end is not None and 0 <= end < most for end in _ends(function, buffer))
    return None if is_small else f"it may be larger than the {CONSTANT_BYTES} bytes that every device allows"


def _mentions(tree: Tree, buffer: Symbol) -> int:
    return sum(one.symbol is buffer for one in find(tree, ir.Read))


def _ends(function: Function, buffer: Symbol) -> Iterator[int | None]:
    changing = defined(function.body)
    for site in (site for site in sites_of(function.body) if site.node.base == ir.read(buffer)):
        if (found := range_of(site, changing)) is None:
            yield None
            return
        for end in (found.one_end, found.other_end):
            yield Place.at(*ir.subscript(end)).offset.substituted(constant_value).constant


def restrict_marks(function: Function, names: Iterable[str]) -> dict[Symbol, Symbol]:
    """For those of the buffers that nothing can write."""
    safe = (name for name in names if not why_writable(function, name))
    return {buffer: replace(buffer, restrict=True) for buffer in _named(function, safe)}


def in_constant_memory(function: Function, names: Iterable[str]) -> Function:
    def moved(buffer: Symbol) -> Symbol:
        assert isinstance(buffer.type, Pointer)
        return replace(buffer, type=replace(buffer.type, space="constant", const=False))

    return with_parameters(function, {buffer: moved(buffer) for buffer in _named(function, names)})


def written_by(function: Function) -> set[Symbol]:
    """Wide stores among them."""
    buffers = Buffers(function)
    wide = (one for one in find(function.body, ir.Helper) if one.name.startswith("store"))
    return buffers.written.union(*(buffers.of(one.arguments[0]) for one in wide))


def with_parameters(function: Function, new: dict[Symbol, Symbol]) -> Function:
    if not new:
        return function
    parameters = tuple(new.get(one, one) for one in function.parameters)
    return replace(function, parameters=parameters, body=rewrite_body(function.body, substitution(new)))


def _named(function: Function, names: Iterable[str]) -> list[Symbol]:
    wanted = set(names)
    return [buffer for buffer in function.buffers if buffer.name in wanted]


def _space_of(buffer: Symbol) -> str:
    return buffer.type.space if isinstance(buffer.type, Pointer) else ""
