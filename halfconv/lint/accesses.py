"""The rules about a kernel's accesses to global memory."""

from collections.abc import Iterator
from contextlib import suppress

from halfconv.analysis.accesses import Access, element_bytes, find_accesses
from halfconv.analysis.cost import estimate
from halfconv.analysis.launches import launches_of
from halfconv.analysis.patterns import ACCESS_BYTES, plain_text
from halfconv.analysis.polynomial import constant_value
from halfconv.analysis.relations import SECTOR_BYTES
from halfconv.analysis.shares import Share
from halfconv.analysis.typical import typical_launch
from halfconv.diagnostics import Diagnostic, Unsupported, listed
from halfconv.frontend.program import Kernel, Program
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import contains, find, meets
from halfconv.ir.types import innermost, is_narrow
from halfconv.lint.functions import Functions
from halfconv.lint.rules import finding

_WASTE = 4  # A gap of so many times what a thread takes.
_SPREAD, _SCATTERED = (
    8,
    24,
)  # Sectors for each of a warp's requests: with a stride, and with none that is fixed.


def uncoalesced(program: Program, kernel: Kernel) -> Iterator[Diagnostic]:
    """A gather is left alone, since its data decides. So is what a single thread of a warp does."""
    assert kernel.function
    suspects = [one for one in find_accesses(kernel.function) if _may_scatter(one)]
    shares: dict[int, Share] | None = None
    with suppress(Unsupported):
        if suspects:
            launch = typical_launch(kernel.function, kernel.hints, launches_of(program, kernel))
            shares = {id(one.node): one for one in estimate(kernel.function, launch).shares}
    for access in suspects:
        share, stride = (shares or {}).get(id(access.node)), access.lane_stride
        sectors = share.sectors / share.requests if share and share.requests else 0
        least = _SPREAD if stride else max(_SCATTERED, _WASTE * _width(access))
        if sectors >= least or (stride and shares is None):
            apart = f"{plain_text(stride)} elements apart" if stride else "far apart"
            advice = "give threadIdx.x the index that is contiguous, or stage it in shared memory"
            message = (
                f"neighbouring threads are {apart} in {access.buffer.name}, so each takes its own sector"
            )
            yield finding("uncoalesced-access", access.node.span or kernel.span, f"{message}; {advice}")


def _width(access: Access) -> int:
    """The bytes that a thread takes together: all of a vector's, if one access can."""
    base = access.node.base
    vector = base.base.type if isinstance(base, ir.Row) else None
    element = getattr(vector, "element", None)
    lanes = element.length if element and getattr(element, "vector", None) else 1
    size = element_bytes(base.type)
    return size * lanes if size * lanes <= ACCESS_BYTES else size


def _may_scatter(access: Access) -> bool:
    if access.buffer.is_constant or access.buffer.space == "table":
        return False
    if (stride := access.lane_stride) is None:
        return not any(atom.kind in ("data", "unknown") for atom in access.index.all_atoms)
    elements = stride.substituted(constant_value).constant
    return elements is None or abs(elements) * access.element_bytes >= max(
        SECTOR_BYTES, _WASTE * _width(access)
    )


def scalar_half(kernel: Kernel, functions: Functions) -> Iterator[Diagnostic]:
    """Of independent threads that each take the next element, unless a packed kernel may run instead."""
    function = kernel.function
    assert function
    if meets(function.body) or contains(function.body, ir.Atomic):
        return
    narrow = [one for one in find_accesses(function) if is_narrow(innermost(one.buffer.type))]
    strides = [one.lane_stride and one.lane_stride.constant for one in narrow]
    walked = [one for one, stride in zip(narrow, strides, strict=True) if stride == 1]
    is_plain = all(one.reach == 1 and not isinstance(one.node.base, ir.Row) for one in walked)
    if (
        not is_plain
        or any(one.writes and one not in walked for one in narrow)
        or not any(one.writes for one in walked)
    ):
        return
    # A loop is one of a reduction, unless every access moves on with it.
    if any(counter not in one.index.all_atoms for one in narrow for counter in one.counters if one in walked):
        return
    stored = next(one for one in walked if one.writes)
    if any(len(one.counters) > len(stored.counters) for one in narrow) or any(
        map(ir.has_effects, find(function.body, ir.Foreign))
    ):
        return
    for caller in functions.callers(kernel.cursor):
        branches = (one for one in caller.nodes if one.kind == "IF_STMT")
        chosen = {
            one.referenced for branch in branches for one in branch.walk() if one.kind == "DECL_REF_EXPR"
        }
        packed = {
            one.cursor for one in functions.callees(caller) if one.cursor.is_kernel and one.has_wide_pointers
        }
        if packed and chosen & {*packed, *kernel.cursors}:
            return
    names = listed(list(dict.fromkeys(one.buffer.name for one in walked)))
    message = f"each thread takes one element of {names}, which gains little over float"
    advice = "take two as half2, or eight in 16 bytes"
    yield finding("scalar-half", stored.node.span or kernel.span, f"{message}; {advice}")
