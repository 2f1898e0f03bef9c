"""Counts what each access of a launch asks of memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from halfconv.analysis.accesses import trace
from halfconv.analysis.buffers import Buffers, is_address
from halfconv.analysis.interpreter import Interpreter
from halfconv.analysis.polynomial import constant_value
from halfconv.analysis.redundancy import WIDEST_ACCESS, Fate, fates_of
from halfconv.analysis.relations import SECTOR_BYTES, WARP, Setting
from halfconv.analysis.sampling import Value, warps_of
from halfconv.analysis.shares import Share
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Node
from halfconv.ir.traverse import contains, declared, find, meets, rewrite_body, walk
from halfconv.ir.types import Array, Pack

BANKS, BANK_BYTES = 32, 4
_MOST_ROWS, _LEAST_ROWS = 2048, 128
_MOST_WORK = 600_000  # Rows times nodes.
_LOADS, _STORES = ("load", "load_any"), ("store", "store_any")


@dataclass(frozen=True)
class _Prepared:
    function: Function  # Each access is a node of its own, and none is a helper.
    size: int
    buffers: Buffers
    originals: dict[int, Node]
    fates: dict[int, Fate]
    walked: set[int]  # The accesses that move on by one element in each iteration of an innermost loop.


def shares_of(
    function: Function, setting: Setting, sizes: Mapping[str, int], width: int, lanes: str
) -> tuple[Share, ...]:
    prepared = _prepared(function)
    threads = width if lanes == "threads" else 1
    rows = max(min(_MOST_ROWS, _MOST_WORK // prepared.size) // threads, _LEAST_ROWS)
    shared = any(one.space == "shared" for one in (*function.parameters, *declared(function.body)))
    sample = warps_of(setting.grid or (1, 1, 1), setting.block, threads, shared or meets(function.body), rows)
    counter = _Counter(prepared, threads, width // threads)
    with np.errstate(all="ignore"):
        Interpreter(prepared.buffers, setting, sizes, sample, rows, counter.observe).body(
            prepared.function.body
        )
    return tuple(counter.shares)


@lru_cache(maxsize=8)
def _prepared(function: Function) -> _Prepared:
    def plain(node: Node) -> Node:
        match node:
            case ir.Helper(name, (address,)) if name in _LOADS:
                return ir.Load(address, ir.number(0), type=node.type, span=node.span)
            case ir.Evaluate(ir.Helper(name, (address, value))) if name in _STORES:
                return ir.Store(address, ir.number(0), value, span=node.span)
        return replace(node) if _is_event(node) or isinstance(node, ir.Loop) else node

    copy = replace(function, body=rewrite_body(function.body, plain))
    pairs = zip(filter(_is_event, walk(copy.body)), filter(_is_event, walk(function.body)), strict=False)
    accesses = trace(copy).accesses
    innermost = [loop for loop in find(copy.body, ir.Loop) if not contains(loop.body, ir.Loop)]
    inner = set(map(id, walk(innermost)))
    slopes = {id(one.node): one.index.slope(one.counters[-1]) for one in accesses if one.counters}
    return _Prepared(
        copy,
        sum(1 for _ in walk(copy.body)) + 1,
        Buffers(copy),
        {id(new): old for new, old in pairs},
        fates_of(copy.body, accesses),
        {
            key
            for key, slope in slopes.items()
            if key in inner and slope and slope.substituted(constant_value).constant == 1
        },
    )


def _is_event(node: Node) -> bool:
    is_helper = isinstance(node, ir.Helper) and node.name in (*_LOADS, *_STORES)
    return is_helper or isinstance(node, ir.Load | ir.Store | ir.Atomic | ir.Barrier | ir.Collective)


class _Counter:
    def __init__(self, prepared: _Prepared, threads: int, iterations: int) -> None:
        self.prepared, self.threads, self.iterations = prepared, threads, iterations
        self.shares: list[Share] = []

    def observe(self, run: Interpreter, node: Node, address: Value | None) -> None:
        sample, fate = run.sample, self.prepared.fates.get(id(node), Fate())
        original = self.prepared.originals.get(id(node), node)
        is_active = sample.active.any(axis=1)
        warps = run.warps or float(sample.weights @ is_active)
        if address is None or not isinstance(node, ir.Load | ir.Store | ir.Atomic):
            count = float(sample.weights @ is_active) * (1 if isinstance(node, ir.Barrier) else self.threads)
            self.shares.append(
                Share(
                    original,
                    "",
                    "barrier" if isinstance(node, ir.Barrier) else "shared",
                    False,
                    warps,
                    count,
                    passes=count,
                )
            )
            return
        buffers = sorted(self.prepared.buffers.of(node.base), key=lambda buffer: buffer.name)
        if not is_address(node.base) or not (space := _space(buffers)):
            return
        share = Share(
            original, buffers[0].name if buffers else "", space, not isinstance(node, ir.Load), warps
        )
        for loop in fate.once_in:
            iteration = sample.values["iteration", loop]
            is_active = is_active & (iteration.data[:, 0] == 0 if iteration else True)
        if not fate.share or not is_active.any():
            self.shares.append(share)
            return
        active = sample.active[is_active]
        addresses = np.broadcast_to(address.data, sample.active.shape)[is_active]
        weights = sample.weights[is_active] * fate.share
        if id(node) in self.prepared.walked:
            weights = weights / self.iterations
        requests, units = 0.0, 0.0
        for places, lanes, times in self.requests(node, addresses, active, run.stride(node.base)):
            requests += times * float(weights @ lanes.any(axis=1))
            units += times * float(weights @ _units(places, lanes, space))
        is_guessed = run.is_guessing or bool(np.any(address.guessed & sample.active))
        touched = addresses[active]
        self.shares.append(
            replace(
                share,
                requests=requests,
                sectors=units if space == "global" else 0.0,
                passes=0.0 if space == "global" else units,
                extent=(int(touched.min()), int(touched.max()) + run.stride(node.base)),
                exact=not is_guessed,
            )
        )

    def requests(self, node: Node, addresses: Any, active: Any, size: int) -> list[tuple[Any, Any, int]]:
        """The warp-wide accesses that it becomes: their addresses, their lanes, and how many are alike."""
        width = self.threads
        if width == 1:
            type_ = node.value.type if isinstance(node, ir.Store) else getattr(node, "type", None)
            count = type_.width if isinstance(type_, Pack) else 1
            return [(addresses, active, math.ceil(count * size / WIDEST_ACCESS))]
        addresses, active = (grid.reshape(len(grid), WARP, width) for grid in (addresses, active))
        steps = np.diff(addresses, axis=2)
        both = active[:, :, 1:] & active[:, :, :-1]
        first = np.where(active, addresses, -1).max(axis=2)
        if isinstance(node, ir.Load) and both.any() and not steps[both].any():
            return [(first, active.any(axis=2), 1)]
        is_wide = active.all(axis=2) & (steps == size).all(axis=2) & (not isinstance(node, ir.Atomic))
        is_wide &= addresses[:, :, 0] % min(width * size, WIDEST_ACCESS) == 0
        single = [(addresses[:, :, lane], active[:, :, lane] & ~is_wide, 1) for lane in range(width)]
        wide = addresses[:, :, 0], is_wide, math.ceil(width * size / WIDEST_ACCESS)
        return [one for one in (wide, *single) if one[1].any()]


def _space(buffers: list[ir.Symbol]) -> Any:
    """None for what stays within a thread."""
    if not buffers:
        return "global"
    buffer = buffers[0]
    if getattr(buffer.type, "space", "") == "constant" or (
        buffer.space == "module" and buffer.const and isinstance(buffer.type, Array)
    ):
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
