"""Decides whether a kernel is packed, and how wide."""

from dataclasses import replace
from math import prod

from halfconv.analysis.accesses import Access, find_accesses
from halfconv.analysis.cost import estimate
from halfconv.analysis.gpus import multiprocessor_of
from halfconv.analysis.lanes import Lanes
from halfconv.analysis.launches import Launched
from halfconv.analysis.obstacles import obstacles
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.analysis.pins import Pin
from halfconv.analysis.pressure import registers_needed
from halfconv.analysis.typical import typical_launch
from halfconv.diagnostics import Unsupported
from halfconv.frontend.hints import Hints
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import assigned, declared, find, walk
from halfconv.ir.types import (
    bits_of,
    count_of,
    innermost,
    is_floating,
    is_integer,
    vector_of,
)
from halfconv.limits import MAX_PACKED_SIZE
from halfconv.models import analytical
from halfconv.passes.coordinates import coordinate_shapes, shares_a_block
from halfconv.passes.elementwise import divides_integers
from halfconv.passes.fragments import with_whole_rows
from halfconv.passes.loops import walked_accesses
from halfconv.passes.memory.interleaved import as_judged
from halfconv.passes.packing import multiples_of
from halfconv.passes.placement import LOOP_TRIPS
from halfconv.passes.structure import structured
from halfconv.plan import Options, Plan

LEAST_PACKED_THREADS = 8192  # Two warps for each multiprocessor of a large GPU.
LEAST_OCCUPANCY = 1 / 3  # Each packed thread has several threads' loads in flight.
USUAL_BLOCK = 512  # A block of so many threads should find its registers, if no larger one is known.
FEW_REGISTERS = 64  # They leave half a multiprocessor's threads resident.
TIE = 1.1  # Of predicted times.
WORTH_HALVING = 1.25  # The gain in sectors for which half the lanes are given up.
MOST_IN_ARRAYS = 64  # Elements. Two lanes' worth would leave no registers for the rest.


def with_packing(
    plan: Plan,
    function: Function,
    hints: Hints,
    options: Options,
    is_mapped: bool = False,
    launched: Launched | None = None,
) -> tuple[Plan, Pin | None]:
    """The plan with its width, and what stands in the way of packing."""
    if options.pack == "never" or hints.width == 1:
        return plan, None
    if sum(1 for _ in walk(function.body)) > MAX_PACKED_SIZE:
        return plan, Pin(f"it has more than {MAX_PACKED_SIZE:,} nodes, which packing would multiply", None)
    author, function = function, structured(as_judged(function, plan) if plan.tunes_accesses else function)
    judge = _Judge(function, replace(plan, width=hints.width or _widest(function, plan)))
    if not hints.width:
        launched = launched or Launched()
        width = judge.fitting_width(_registers_allowed(function, plan, launched))
        if options.pack == "auto" and not is_mapped:
            width = judge.fastest_width(width, author, hints, launched)
        judge = judge if width == judge.plan.width else _Judge(function, replace(plan, width=width))
    packed = judge.plan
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


def _registers_allowed(function: Function, plan: Plan, launched: Launched) -> float:
    """With more, too few warps would be resident, a block would not launch, or launch bounds would spill."""
    multiprocessor = multiprocessor_of(plan.capability)
    blocks = [] if shares_a_block(function) else [USUAL_BLOCK, *map(prod, launched.blocks)]
    return multiprocessor.registers / max(multiprocessor.threads * LEAST_OCCUPANCY, launched.bound, *blocks)


def _halvings(width: int) -> list[int]:
    return [one for one in (8, 4, 2) if one <= width]


def _widest(function: Function, plan: Plan) -> int:
    # A thread that moves vectors fills an access with fewer lanes.
    vectors = (
        vector_of(row.base.type) for row in find(function.body, ir.Row) if is_floating(innermost(row.type))
    )
    members = max((vector.alignment for vector in vectors if vector), default=1)
    segments = (call.width for call in find(function.body, ir.Collective))
    tile = min((int(one.value) for one in segments if isinstance(one, ir.Literal)), default=ir.WARP)
    return max(min(tile, _elements_in_access(plan) // members), 2)


class _Judge:
    def __init__(self, function: Function, plan: Plan) -> None:
        self.function, self.plan = function, plan
        self.accesses = find_accesses(function, shared=True)
        self.lanes = self._lanes(())

    def _lanes(self, multiples: tuple[str, ...]) -> Lanes:
        given = multiples_of(self.function, replace(self.plan, multiples=multiples))
        return Lanes(self.function, self.plan.width, coordinate_shapes(self.plan.width) | given)

    def fitting_width(self, registers: float) -> int:
        """The greatest that has registers enough, and does not waste sectors."""
        for width in _halvings(self.plan.width)[:-1]:
            is_wasteful = self._bytes_touched(width) > WORTH_HALVING * self._bytes_touched(width // 2)
            if not is_wasteful and registers_needed(self.function, self.lanes, width) <= registers:
                return width
        return 2

    def fastest_width(self, widest: int, author: Function, hints: Hints, launched: Launched) -> int:
        """By the cost model, of those that the launcher would take. A tie goes to the wider."""
        sure = tuple((name, value) for name, value in launched.values if name not in launched.unsure)
        registers = {
            one: round(registers_needed(self.function, self.lanes, one)) for one in _halvings(widest)
        }
        if not (sure or hints.values or "grid" in hints.geometry or registers[widest] > FEW_REGISTERS):
            return widest
        launch, gpu = typical_launch(author, hints, replace(launched, values=sure)), self.plan.hardware
        threads = prod(launch.grid or ()) * prod(launch.block)
        taken = [one for one in registers if threads >= LEAST_PACKED_THREADS * one]
        if len(taken) < 2:
            return taken[0] if taken else widest
        sizes = dict.fromkeys(self.plan.narrowed, self.plan.stored.bits // 8)
        try:
            works = {one: estimate(author, launch, sizes, one).work for one in taken}
        except Unsupported:
            return taken[0]
        seconds = {
            one: analytical.estimate(replace(work, registers=registers[one]), gpu).seconds
            for one, work in works.items()
        }
        return next(one for one in taken if seconds[one] <= min(seconds.values()) * TIE)

    def _bytes_touched(self, width: int) -> float:
        """For each thread. A pack of 32 bytes takes two accesses, and each touches all the warp's sectors."""
        total = 0.0
        for access in self._split(())[0] if self.plan.language == "cuda" else ():
            is_narrowed = access.buffer.name in self.plan.narrowed
            size = bits_of(self.plan.stored if is_narrowed else innermost(access.buffer.type)) // 8
            total += _weight([access]) * size * max(1, size * width / ACCESS_BYTES)
        return total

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
