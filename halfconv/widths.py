"""Decides whether a kernel is packed, and how wide."""

import re
from collections.abc import Iterator
from dataclasses import replace

from halfconv.analysis.accesses import Access, find_accesses
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.lanes import Lanes
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.analysis.pins import Pin
from halfconv.analysis.relations import TYPICAL_BLOCK, Relations, Setting
from halfconv.frontend.hints import Hints
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.traverse import assigned, contains, declared, find, walk
from halfconv.ir.types import (
    Array,
    Opaque,
    Pointer,
    bits_of,
    count_of,
    innermost,
    is_floating,
    is_integer,
    vector_of,
)
from halfconv.passes.coordinates import coordinate_shapes
from halfconv.passes.packing import meets, multiples_of, structured
from halfconv.passes.placement import LOOP_TRIPS
from halfconv.plan import Options, Plan

LEAST_PACKED_THREADS = 8192  # Two warps for each multiprocessor of a large GPU.
WIDTH_BY_VARIABLES = ((16, 8), (40, 4))  # Each float variable takes a register per lane.
MOST_IN_ARRAYS = 64  # Elements. Two lanes' worth would leave no registers for the rest.

# The library types that a pack can hold.
_PLAIN_VALUES = re.compile(
    r"(::)?((u?(char|short|int|long|longlong)|float|double)[124]|__half2|__nv_bfloat162)"
)


def with_packing(plan: Plan, function: Function, hints: Hints, options: Options) -> tuple[Plan, Pin | None]:
    """The plan with its width, and what stands in the way of packing."""
    if options.pack == "never" or hints.width == 1:
        return plan, None
    function = structured(function)
    packed = replace(plan, width=hints.width or _width(function, plan))
    judge = _Judge(function, packed)
    obstacle = next(judge.obstacles(), None)
    if not obstacle and options.pack == "auto" and not hints.width:
        packed = replace(packed, multiples=judge.useful_multiples())
        obstacle = judge.no_gain(packed.multiples)
    if obstacle:
        return plan, obstacle
    least = LEAST_PACKED_THREADS * packed.width if options.pack == "auto" else 0
    return replace(packed, least_threads=least), None


def _width(function: Function, plan: Plan) -> int:
    own = (symbol.type for symbol in declared(function.body) if symbol.space == "local")
    variables = sum(
        count_of(type_) for type_ in own if not isinstance(type_, Pointer) and is_floating(innermost(type_))
    )
    width = next((width for most, width in WIDTH_BY_VARIABLES if variables <= most), 2)
    # A thread that moves vectors fills an access with fewer lanes.
    vectors = (
        vector_of(row.base.type) for row in find(function.body, ir.Row) if is_floating(innermost(row.type))
    )
    members = max((vector.alignment for vector in vectors if vector), default=1)
    segments = (call.width for call in find(function.body, ir.Collective))
    tile = min((int(one.value) for one in segments if isinstance(one, ir.Literal)), default=ir.WARP)
    return max(min(width, tile, ACCESS_BYTES // (4 if plan.storage == "float" else 2) // members), 2)


class _Judge:
    def __init__(self, function: Function, plan: Plan) -> None:
        self.function, self.plan, self.buffers = function, plan, Buffers(function)
        self.accesses = find_accesses(function, shared=True)
        self.lanes = self._lanes(())

    def _lanes(self, multiples: tuple[str, ...]) -> Lanes:
        given = multiples_of(self.function, replace(self.plan, multiples=multiples))
        return Lanes(self.function, self.plan.width, coordinate_shapes(self.plan.width) | given)

    def obstacles(self) -> Iterator[Pin]:
        """What would make packing wrong."""
        for node in walk(self.function.body):
            match node:
                case ir.Atomic(symbol=Symbol()):
                    yield Pin("its threads may be waiting for each other through an atomic", node.span)
                case ir.Foreign(effects="any"):
                    yield Pin(f"{_named(node)} may depend on which thread runs it", node.span)
                case ir.Load(base) | ir.Store(base) if self._is_volatile(base):
                    yield Pin("its threads may rely on running in step, through volatile memory", node.span)
                case ir.Collective(_, members, width) if not all(
                    map(self.lanes.is_uniform, (members, width))
                ):
                    yield Pin("neighbouring threads may take part in different warp operations", node.span)
                case ir.If(condition, then, otherwise) if meets(then) and meets(otherwise):
                    if contains(node, ir.Collective) and not self.lanes.is_uniform(condition):
                        yield Pin("its warp operations may meet across the two sides of a branch", node.span)
                case ir.Declare(symbol) if not self.lanes.is_uniform(ir.read(symbol)):
                    yield from _unfit_for_lanes(symbol)
        yield from self._exchanges()

    def _is_volatile(self, base: ir.Expr) -> bool:
        is_volatile = isinstance(base.type, Pointer) and base.type.volatile
        return any(
            buffer.space != "local" and (is_volatile or buffer.volatile) for buffer in self.buffers.of(base)
        )

    def _exchanges(self) -> Iterator[Pin]:
        """A race between neighbours may work by luck of the schedule, which packing would change."""
        exact = [access for access in self.accesses if access.exact]
        relations = Relations(self.accesses, Setting(TYPICAL_BLOCK))
        for store in (access for access in exact if isinstance(access.node, ir.Store)):
            for load in (access for access in exact if not access.writes):
                is_neighbour = load.buffer is store.buffer and (load.index - store.index).constant
                if is_neighbour and load.phase == store.phase and relations.is_shared(store, load, within=8):
                    reason = f"a thread reads an element of {load.buffer.name} that its neighbour writes"
                    yield Pin(reason, load.node.span)

    def useful_multiples(self) -> tuple[str, ...]:
        """The fewest parameters which, as multiples of the width, make `i / n` and `i % n` worth packing."""
        body = self.function.body
        divides = any(node.op in ("/", "%") and is_integer(node.type) for node in find(body, ir.Binary))
        if not divides or not self.no_gain(()):
            return ()
        fixed = (
            one for one in self.function.parameters if is_integer(one.type) and one not in assigned(body)
        )
        names = tuple(symbol.name for symbol in fixed if symbol.name and bits_of(symbol.type) >= 32)
        if self.no_gain(names):
            return ()
        best = self._balance(names)
        for name in names:
            fewer = tuple(other for other in names if other != name)
            names = fewer if self._balance(fewer) == best else names
        return names

    def _split(self, multiples: tuple[str, ...]) -> tuple[list[Access], list[Access]]:
        """The accesses to global memory that are contiguous, and those that are scattered."""
        lanes = self._lanes(multiples) if multiples else self.lanes
        contiguous, scattered = [], []
        for access in (access for access in self.accesses if access.buffer.space != "shared"):
            node = access.node
            stride = lanes.stride_of(node)
            if stride == 1 and not isinstance(node, ir.Atomic):
                contiguous.append(access)
            elif stride not in (0, 1):
                scattered.append(access)
        return contiguous, scattered

    def _balance(self, multiples: tuple[str, ...]) -> tuple[int, int]:
        contiguous, scattered = self._split(multiples)
        return _weight(contiguous), _weight(scattered)

    def no_gain(self, multiples: tuple[str, ...]) -> Pin | None:
        """Packing spreads a warp over more memory, which only contiguous accesses repay."""
        override = "--pack always overrides this"
        for symbol in declared(self.function.body):
            is_own = symbol.space == "local" and not self.lanes.is_uniform(ir.read(symbol))
            if is_own and count_of(symbol.type) > MOST_IN_ARRAYS:
                return Pin(f"each thread has its own large array {symbol.name}; {override}", symbol.span)
        contiguous, scattered = self._split(multiples)
        if contiguous and _weight(contiguous) >= _weight(scattered):
            return None
        worst = max(scattered, key=lambda access: len(access.counters), default=None)
        where = f" of {worst.buffer.name}" if worst else ""
        reason = f"neighbouring threads do not always touch neighbouring elements{where}; {override}"
        return Pin(reason, worst.node.span if worst else None)


def _weight(accesses: list[Access]) -> int:
    return sum(LOOP_TRIPS ** len(access.index.all_atoms & set(access.counters)) for access in accesses)


def _named(code: ir.Foreign) -> str:
    """The function that it calls, or the word that it opens with."""
    name = re.search(r"(\w+)\s*(<[^()]*>)?\s*\(", re.sub(r"\bvolatile\b", "", code.text))
    return name[1] if name else "code that halfconv does not look into"


def _unfit_for_lanes(symbol: Symbol) -> Iterator[Pin]:
    element = innermost(symbol.type)
    holds_objects = isinstance(element, Opaque) and not isinstance(symbol.type, Pointer)
    if holds_objects and not _PLAIN_VALUES.fullmatch(getattr(element, "name", "")):
        yield Pin(f"each thread has its own object {symbol.name}", symbol.span)
    if isinstance(symbol.type, Array) and count_of(symbol.type) * bits_of(element) // 8 % (
        symbol.alignment or 1
    ):
        yield Pin(f"each thread has its own aligned array {symbol.name}", symbol.span)
