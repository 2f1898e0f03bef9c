"""Decides whether a kernel is packed, and how wide."""

from dataclasses import replace

from halfconv.analysis.accesses import Access, find_accesses
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.lanes import Lanes
from halfconv.analysis.obstacles import obstacles
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.analysis.pins import Pin
from halfconv.frontend.hints import Hints
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import assigned, declared, find, walk
from halfconv.ir.types import (
    Pointer,
    bits_of,
    count_of,
    innermost,
    is_floating,
    is_integer,
    vector_of,
)
from halfconv.limits import MAX_PACKED_SIZE
from halfconv.passes.coordinates import coordinate_shapes
from halfconv.passes.elementwise import divides_integers
from halfconv.passes.fragments import with_whole_rows
from halfconv.passes.loops import walked_accesses
from halfconv.passes.memory.interleaved import as_judged
from halfconv.passes.packing import multiples_of
from halfconv.passes.placement import LOOP_TRIPS
from halfconv.passes.structure import structured
from halfconv.plan import Options, Plan

LEAST_PACKED_THREADS = 8192  # Two warps for each multiprocessor of a large GPU.
WIDTH_BY_VARIABLES = ((16, 8), (40, 4))  # Each float variable takes a register per lane.
MOST_IN_ARRAYS = 64  # Elements. Two lanes' worth would leave no registers for the rest.


def with_packing(
    plan: Plan, function: Function, hints: Hints, options: Options, is_mapped: bool = False
) -> tuple[Plan, Pin | None]:
    """The plan with its width, and what stands in the way of packing."""
    if options.pack == "never" or hints.width == 1:
        return plan, None
    if sum(1 for _ in walk(function.body)) > MAX_PACKED_SIZE:
        return plan, Pin(f"it has more than {MAX_PACKED_SIZE:,} nodes, which packing would multiply", None)
    function = structured(as_judged(function, plan) if plan.tunes_accesses else function)
    packed = replace(plan, width=hints.width or _width(function, plan))
    judge = _Judge(function, packed)
    obstacle = next(obstacles(function, judge.lanes, judge.accesses), None)
    if not obstacle and options.pack == "auto" and not hints.width:
        packed = replace(packed, multiples=judge.useful_multiples())
        obstacle = judge.no_gain(packed.multiples)
        if not obstacle and not is_mapped:  # A mapping gains enough on any rows.
            packed, obstacle = with_whole_rows(function, packed)
    if obstacle:
        width = hints.width or _elements_in_access(plan)
        if judge.walks_memory(width):
            return replace(plan, width=width, lanes="iterations"), None
        return plan, obstacle
    least = LEAST_PACKED_THREADS * packed.width if options.pack == "auto" else 0
    return replace(packed, least_threads=least), None


def _elements_in_access(plan: Plan) -> int:
    return ACCESS_BYTES // (4 if plan.storage == "float" else 2)


def _width(function: Function, plan: Plan) -> int:
    own = (
        symbol
        for symbol in declared(function.body)
        if symbol.space == "local" and not isinstance(symbol.type, Pointer)
    )
    filled = Buffers(function).written  # An array of integers takes registers too, unless it is a table.
    variables = sum(count_of(one.type) for one in own if is_floating(innermost(one.type)) or one in filled)
    width = next((width for most, width in WIDTH_BY_VARIABLES if variables <= most), 2)
    # A thread that moves vectors fills an access with fewer lanes.
    vectors = (
        vector_of(row.base.type) for row in find(function.body, ir.Row) if is_floating(innermost(row.type))
    )
    members = max((vector.alignment for vector in vectors if vector), default=1)
    segments = (call.width for call in find(function.body, ir.Collective))
    tile = min((int(one.value) for one in segments if isinstance(one, ir.Literal)), default=ir.WARP)
    return max(min(width, tile, _elements_in_access(plan) // members), 2)


class _Judge:
    def __init__(self, function: Function, plan: Plan) -> None:
        self.function, self.plan = function, plan
        self.accesses = find_accesses(function, shared=True)
        self.lanes = self._lanes(())

    def _lanes(self, multiples: tuple[str, ...]) -> Lanes:
        given = multiples_of(self.function, replace(self.plan, multiples=multiples))
        return Lanes(self.function, self.plan.width, coordinate_shapes(self.plan.width) | given)

    def useful_multiples(self) -> tuple[str, ...]:
        """The fewest parameters which, as multiples of the width, make `i / n` and `i % n` worth packing."""
        body = self.function.body
        if not divides_integers(body) or not self.no_gain(()):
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

    def walks_memory(self, width: int) -> bool:
        """Whether most scattered accesses are a thread's walk, from a start that data does not set."""
        wide, (_, scattered) = walked_accesses(self.function, width), self._split(())
        walked = [access for access in scattered if id(access.node) in wide and access.exact]
        return bool(walked) and 2 * _weight(walked) >= _weight(scattered)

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
