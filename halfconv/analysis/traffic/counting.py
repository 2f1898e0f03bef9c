"""Counts what each access of a launch asks of memory."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from halfconv.analysis.accesses import trace
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.polynomial import Polynomial, constant_value
from halfconv.analysis.relations import SECTOR_BYTES, WARP, Setting
from halfconv.analysis.shares import Share
from halfconv.analysis.traffic.instructions import Mix
from halfconv.analysis.traffic.interpreter import Interpreter
from halfconv.analysis.traffic.products import with_products_spelt
from halfconv.analysis.traffic.redundancy import WIDEST_ACCESS, Fate, elements_of, fates_of
from halfconv.analysis.traffic.sampling import Value, busy_box, warps_of
from halfconv.analysis.traffic.unpacking import unpacked
from halfconv.analysis.traffic.unrolling import label, labelled
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Node
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    defined,
    find,
    map_bodies,
    map_operands,
    meets,
    operands,
    reads,
    walk,
    without_variables,
)
from halfconv.ir.types import Array, Opaque, Scalar, innermost

BANKS, BANK_BYTES = 32, 4
_MOST_ROWS, _LEAST_ROWS = 2048, 128
_MOST_WORK = 600_000  # Rows times nodes.


@dataclass(frozen=True)
class _Prepared:
    function: Function  # No access is a helper, or feeds nothing. Accesses and loops have labels.
    size: int
    buffers: Buffers
    originals: list[Node]  # By label.
    fates: dict[int, list[Fate]]


def keeps_blocks(function: Function) -> bool:
    """Whether packing would shrink its blocks, and not its grid."""
    shared = any(one.space == "shared" for one in (*function.parameters, *declared(function.body)))
    return shared or meets(function.body)


def shares_of(
    function: Function, setting: Setting, sizes: Mapping[str, int], width: int, lanes: str
) -> tuple[tuple[Share, ...], Mix]:
    """With the instructions that warps issue, roughly."""
    prepared = _prepared(function)
    threads = width if lanes == "threads" else 1
    rows = max(min(_MOST_ROWS, _MOST_WORK // prepared.size) // threads, _LEAST_ROWS)
    grid = setting.grid or (1, 1, 1)
    box = [range(length) for length in grid]
    while True:
        sample = warps_of(grid, setting.block, threads, keeps_blocks(function), rows, box)
        counter = _Counter(prepared, threads, width // threads)
        with np.errstate(all="ignore"):
            run = Interpreter(prepared.buffers, setting, sizes, sample, rows, counter.observe)
            run.lanes, run.iterations = threads, width // threads
            run.body(prepared.function.body)
        # Where most of a sample is idle, the rest is too few to go by.
        busy = busy_box(sample, counter.busy, box) if counter.busy and sample.weights.max() > 1 else box
        if 2 * math.prod(map(len, busy)) > math.prod(map(len, box)):
            accesses = sum(
                max(one.requests, one.passes * isinstance(one.node, ir.Collective)) for one in counter.shares
            )
            run.instructions["instructions"] += accesses
            return (*counter.shares, *_unseen(prepared)), run.instructions
        box = busy


def _unseen(prepared: _Prepared) -> Iterator[Share]:
    """What reaches global memory, and is not an access."""
    for node in walk(prepared.function.body):
        reached = prepared.buffers.reached_by(node) if isinstance(node, ir.Foreign) else set()
        if isinstance(node, ir.Read) and node.symbol.space == "module" and isinstance(node.type, Scalar):
            reached = set() if node.symbol.const else {node.symbol}
        for buffer in sorted(reached, key=lambda buffer: buffer.name):
            if _space([buffer]) == "global":
                yield Share(node, buffer.name, "global", False, 0, exact=False)


@lru_cache(maxsize=8)
def _prepared(function: Function) -> _Prepared:
    originals: list[Node] = []

    def plain(node: Any) -> Any:
        new = map_operands(node, plain)
        new = map_bodies(new, lambda body: tuple(map(plain, body))) if isinstance(new, ir.Stmt) else new
        if isinstance(new, ir.Load | ir.Store | ir.Atomic | ir.Barrier | ir.Collective | ir.Loop):
            originals.append(node)
            return labelled(new, len(originals) - 1)
        return new

    body = tuple(map(plain, unpacked(with_products_spelt(function.body))))
    copy = replace(function, body=without_variables(body, _unneeded(body)))
    return _Prepared(copy, sum(1 for _ in walk(body)) + 1, Buffers(copy), originals, fates_of(copy))


def _unneeded(body: ir.Body) -> set[ir.Symbol]:
    """The variables whose values reach no store, test or effect."""
    needed, feeds = set[ir.Symbol](), defaultdict[ir.Symbol, set[ir.Symbol]](set)
    for stmt in (node for node in walk(body) if isinstance(node, ir.Stmt)):
        if isinstance(stmt, ir.Declare | ir.Assign) and not (stmt.value and ir.has_effects(stmt.value)):
            feeds[stmt.symbol] |= reads(stmt)
        else:
            needed |= reads(operands(stmt)) | (
                assigned(stmt) if isinstance(stmt, ir.Assign | ir.Atomic) else set()
            )
    pending = list(needed)
    while pending:
        pending += (more := feeds.pop(pending.pop(), set()) - needed)
        needed |= more
    return {symbol for symbol in feeds if symbol not in needed and not isinstance(symbol.type, Array)}


def _walked(function: Function) -> set[int]:
    """The labels of the accesses that move on by one element in each iteration of an innermost loop."""
    inner = set(
        map(id, walk(loop for loop in find(function.body, ir.Loop) if not contains(loop.body, ir.Loop)))
    )
    accesses = (one for one in trace(function).accesses if id(one.node) in inner and one.counters)
    slopes = ((one.node, one.index.slope(one.counters[-1])) for one in accesses)
    return {
        label(node) for node, slope in slopes if slope and slope.substituted(constant_value).constant == 1
    }


def _neighbours(function: Function) -> set[int]:
    """The labels of the loads that packing takes from another's pack, if they are not aligned."""
    loads = [one for one in trace(function).accesses if not one.writes]
    rows = defaultdict[tuple[ir.Symbol, Polynomial], set[int]](set)
    for one in loads:
        rows[one.buffer, one.index - Polynomial.of(one.index.offset)].add(one.index.offset)
    loops = (loop for loop in find(function.body, ir.Loop) if not contains(loop.body, ir.Loop, ir.Store))
    short = set(
        map(
            id,
            walk(
                loop
                for loop in loops
                if all(one.symbol in defined(loop) for one in find((*loop.start, loop.condition), ir.Read))
            ),
        )
    )
    found = set()
    for one in loads:
        slope = one.index.slope(one.counters[-1]) if one.counters else None
        is_beside = len(rows[one.buffer, one.index - Polynomial.of(one.index.offset)]) > 1
        if is_beside or (id(one.node) in short and slope and slope.constant in (1, -1)):
            found.add(label(one.node))
    return found


class _Counter:
    def __init__(self, prepared: _Prepared, threads: int, iterations: int) -> None:
        self.prepared, self.threads, self.iterations = prepared, threads, iterations
        self.walked = _walked(prepared.function) if iterations > 1 else set()
        self.neighbours = _neighbours(prepared.function) if threads > 1 else set()
        self.shares: list[Share] = []
        self.busy: dict[str, tuple[int, int]] = {}  # The first and last block to make an access, by axis.

    def observe(self, run: Interpreter, node: Node, address: Value | None) -> None:
        sample, original = run.sample, self.prepared.originals[label(node)]
        count = float(sample.weights @ sample.active.any(axis=1))
        share = Share(original, "", "barrier", False, run.warps or count, count, passes=count)
        if isinstance(node, ir.Barrier):
            self.shares.append(share)
        elif isinstance(node, ir.Collective):
            self.shares.append(replace(share, space="shared", passes=count * self.threads))
        elif address and isinstance(node, ir.Load | ir.Store | ir.Atomic):
            buffers = sorted(self.prepared.buffers.of(node.base), key=lambda buffer: buffer.name)
            if space := _space(buffers):
                name = buffers[0].name if buffers else ""
                share = Share(original, name, space, not isinstance(node, ir.Load), share.warps)
                self.shares.append(self.counted(share, run, node, address))

    def counted(
        self, share: Share, run: Interpreter, node: ir.Load | ir.Store | ir.Atomic, address: Value
    ) -> Share:
        sample, fates = run.sample, self.prepared.fates.get(label(node), [Fate()])
        active = run.enclosing if all(fate.is_hoisted for fate in fates) else sample.active
        weights = np.zeros_like(sample.weights)
        for fate in fates:
            turns = (turn.data[:, 0] == 0 for loop in fate.once_in if (turn := sample.values["turn", loop]))
            own = reduce(operator.mul, turns, sample.weights * fate.share)
            if fate.again_in and (trips := sample.values["trips", fate.again_in[0]]):
                rounds, rest = np.divmod(trips.data[:, 0], fate.again_in[1])
                own *= 1 + ((rounds > 0) & (rest > 0))
            weights += own
        weights /= self.iterations if label(node) in self.walked else 1
        if not (rows := np.flatnonzero(weights * active.any(axis=1))).size:
            return share
        size, is_guessed = run.stride(node.base), run.is_guessing or np.any(address.guessed & active)
        addresses = np.broadcast_to(address.data, active.shape)[rows]
        active, weights = active[rows], weights[rows]
        requests, units = 0.0, 0.0
        for places, lanes in self.requests(node, addresses, active, size):
            requests += float(weights @ lanes.any(axis=1))
            units += float(weights @ _units(places, lanes, share.space))
        is_plain = not isinstance(innermost(node.base.type), Opaque)  # A struct may be copied piecemeal.
        self.note_busy(run, rows)
        touched = addresses[active]
        share = replace(share, sectors=units) if share.space == "global" else replace(share, passes=units)
        extent = int(touched.min()), int(touched.max()) + size
        return replace(share, requests=requests, extent=extent, exact=is_plain and not is_guessed)

    def note_busy(self, run: Interpreter, rows: Any) -> None:
        for axis in "xyz":
            blocks = run.number(ir.coordinate("blockIdx", axis)).data
            blocks = blocks[rows] if len(blocks) > 1 else blocks  # One row stands for every warp.
            ends = (int(blocks.min()), int(blocks.max()), *self.busy.get(axis, ()))
            self.busy[axis] = min(ends), max(ends)

    def requests(self, node: Node, addresses: Any, active: Any, size: int) -> list[tuple[Any, Any]]:
        """The warp-wide accesses that it becomes: their addresses and their lanes."""
        width = self.threads
        if width == 1:
            parts = range(0, elements_of(node) * size, WIDEST_ACCESS)
            return [(addresses + part, active) for part in parts]
        addresses, active = (grid.reshape(len(grid), WARP, width) for grid in (addresses, active))
        steps = np.diff(addresses, axis=2)
        both = active[:, :, 1:] & active[:, :, :-1]
        first = np.where(active, addresses, -1).max(axis=2)
        if isinstance(node, ir.Load) and both.any() and not steps[both].any():
            return [(first, active.any(axis=2))]
        is_whole = active.all(axis=2) & (steps == size).all(axis=2) & (not isinstance(node, ir.Atomic))
        is_wide = is_whole & (addresses[:, :, 0] % min(width * size, WIDEST_ACCESS) == 0)
        # Of a misaligned pack, one element is loaded if a neighbour has the rest. Or it moves in pieces.
        step = width if label(node) in self.neighbours else 2 if (width, size) == (8, 2) else 1
        single = [
            (addresses[:, :, lane], active[:, :, lane] & ~(is_whole if lane % step else is_wide))
            for lane in range(width)
        ]
        wide = [(addresses[:, :, 0] + part, is_wide) for part in range(0, width * size, WIDEST_ACCESS)]
        return [one for one in wide + single if one[1].any()]


def _space(buffers: list[ir.Symbol]) -> Any:
    """None for what stays within a thread."""
    if not buffers:
        return "global"
    buffer = buffers[0]
    if buffer.is_constant or getattr(buffer.type, "space", "") == "constant":
        return "constant"
    return {"parameter": "global", "module": "global", "shared": "shared"}.get(buffer.space)


def _units(addresses: Any, active: Any, space: str) -> Any:
    """For each warp: its sectors, or the passes that it makes over the banks or the constant cache."""
    cells = np.where(active, addresses // (SECTOR_BYTES if space == "global" else BANK_BYTES), -1)
    cells.sort(axis=1)
    is_new = np.diff(cells, axis=1, prepend=-1) != 0
    if space != "shared":
        return is_new.sum(axis=1)
    banks = cells % BANKS + np.arange(len(cells))[:, None] * BANKS
    return np.bincount(banks[is_new], minlength=len(cells) * BANKS).reshape(-1, BANKS).max(axis=1)
