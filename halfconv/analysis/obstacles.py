"""What would make it wrong to run neighbouring threads as the lanes of one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from halfconv.analysis.accesses import Access
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.conditions import Condition
from halfconv.analysis.lanes import Lanes, WarpLanes
from halfconv.analysis.pins import Pin
from halfconv.analysis.relations import TYPICAL_BLOCK, Relations, Setting
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.traverse import contains, find, meets, walk
from halfconv.ir.types import Array, Opaque, Pointer, bits_of, count_of, innermost

# The library types that a pack can hold.
_PLAIN_VALUES = re.compile(
    r"(::)?((u?(char|short|int|long|longlong)|float|double)[124]|__half2|__nv_bfloat162)"
)
_IN_STEP = "its threads may rely on running in step, through volatile memory"


def obstacles(function: Function, lanes: Lanes, accesses: Sequence[Access]) -> Iterator[Pin]:
    buffers = Buffers(function)
    for node in walk(function.body):
        match node:
            case ir.Atomic(symbol=Symbol()):
                yield Pin("its threads may be waiting for each other through an atomic", node.span)
            case ir.Foreign(effects="any"):
                yield Pin(f"{_named(node)} may depend on which thread runs it", node.span)
            case ir.Load(base) | ir.Store(base) if _is_volatile(base, buffers):
                if {buffer.space for buffer in buffers.of(base)} not in ({"local"}, {"shared"}):
                    yield Pin("its threads may be waiting for each other through volatile memory", node.span)
            case ir.Collective(_, members, width) if not all(map(lanes.is_uniform, (members, width))):
                yield Pin("neighbouring threads may take part in different warp operations", node.span)
            case ir.If(condition, then, otherwise) if meets(then) and meets(otherwise):
                if contains(node, ir.Collective) and not lanes.is_uniform(condition):
                    yield Pin("its warp operations may meet across the two sides of a branch", node.span)
                # Whole warps may get away with this. A packed warp would hold threads of both sides.
                has_barriers = contains(then, ir.Barrier) and contains(otherwise, ir.Barrier)
                if has_barriers and not WarpLanes(function, lanes).is_uniform(condition):
                    yield Pin("its barriers may meet across the two sides of a branch", node.span)
            case ir.Declare(symbol) if not lanes.is_uniform(ir.read(symbol)):
                yield from _unfit_for_lanes(symbol)
    relations = Relations(accesses, Setting(TYPICAL_BLOCK))
    stores = [access for access in accesses if isinstance(access.node, ir.Store)]
    for store, other in product(stores, accesses):
        if store.buffer is not other.buffer or store.phase != other.phase or other.writes:
            continue
        if _is_volatile(store.node.base, buffers) or _is_volatile(other.node.base, buffers):
            if not _is_safe_out_of_step(function, store, other, lanes, relations):
                yield Pin(_IN_STEP, other.node.span)
        # A race between neighbours may work by luck of the schedule, which packing would change.
        elif (
            store.exact
            and other.exact
            and (other.index - store.index).constant
            and relations.is_shared(store, other, within=8)
        ):
            yield Pin(
                f"a thread reads an element of {other.buffer.name} that its neighbour writes", other.node.span
            )


def _is_volatile(base: ir.Expr, buffers: Buffers) -> bool:
    return (isinstance(base.type, Pointer) and base.type.volatile) or any(
        one.volatile for one in buffers.of(base)
    )


def _is_safe_out_of_step(
    function: Function, store: Access, load: Access, lanes: Lanes, relations: Relations
) -> bool:
    """For two accesses with no barrier between them."""
    if store.index == load.index and lanes.stride_of(store.node) == 1 and not store.counters:
        return True
    if store.exact and load.exact:
        return not relations.is_shared(_in_any_build(store), _in_any_build(load))
    # One step of a tree, in a loop that meets at a barrier each time round.
    loops = [loop for loop in find(function.body, ir.Loop) if any(node is store.node for node in walk(loop))]
    is_one_step = any(node is load.node for node in walk(store.node))
    return is_one_step and bool(loops) and contains(loops[-1], ir.Barrier)


def _in_any_build(access: Access) -> Access:
    """Another build or launch may pass a test such as `BLOCK >= 64`."""

    def loosened(test: Condition) -> Condition:
        if test.parts:
            return replace(test, parts=tuple(map(loosened, test.parts)))
        atoms = test.value.all_atoms
        is_of_thread = any(atom.kind == "counter" or atom.name.startswith("threadIdx") for atom in atoms)
        return test if is_of_thread or not atoms else Condition(">=")

    return replace(access, conditions=tuple(map(loosened, access.conditions)))


def _named(code: ir.Foreign) -> str:
    """The function that it calls, or the word that it opens with."""
    name = re.search(r"(\w+)\s*(<[^()]*>)?\s*\(", re.sub(r"\bvolatile\b", "", code.text))
    return name[1] if name else "code that halfconv does not look into"


def _unfit_for_lanes(symbol: Symbol) -> Iterator[Pin]:
    element = innermost(symbol.type)
    if isinstance(symbol.type, Pointer):
        return
    if isinstance(element, Opaque) and not _PLAIN_VALUES.fullmatch(element.name):
        yield Pin(f"each thread has its own object {symbol.name}", symbol.span)
    if isinstance(symbol.type, Array) and count_of(symbol.type) * bits_of(element) // 8 % (
        symbol.alignment or 1
    ):
        yield Pin(f"each thread has its own aligned array {symbol.name}", symbol.span)
