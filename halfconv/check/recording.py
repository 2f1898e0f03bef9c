"""Turns a running program's events into a trace, and decides which of its memory to look at.

Budgets are counted in the original's bytes, so two runs that do the same are looked at in the same places.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from halfconv.check import store
from halfconv.check.channel import Channel, Stop
from halfconv.check.downloads import Downloads, Shape
from halfconv.check.frames import Stack, Symbols, base_name
from halfconv.check.kernels import Kernels, Signature
from halfconv.check.layouts import REARRANGES, Move, Sighting, sightings
from halfconv.check.measure import DOUBLE, FLOAT
from halfconv.check.memory import Block, Memory, Pairing, Place, Places
from halfconv.check.trace import Allocation, Buffer, Direction, Launch, Scan, Space, Trace, Transfer, Use

SAMPLE_BUDGET = 128 << 20  # Once it is spent, fewer and fewer launches of each kernel are sampled.
SCAN_BUDGET = 512 << 20  # Likewise for reading whole buffers between launches.
_RESCALES = "halfconv::rescale_kernel"
_KINDS: dict[int, Direction | None] = {0: None, 1: "upload", 2: "download", 3: "device"}  # cudaMemcpyKind


@dataclass(frozen=True)
class Setting:
    kernels: Kernels
    describe: Callable[[Buffer], None]  # Adds what the conversion knows of an allocation.
    storage: str
    originals: Places | None = None
    most_launches: int | None = None


class Recorder:
    def __init__(self, channel: Channel, symbols: Symbols, setting: Setting, folder: Path) -> None:
        self.trace = Trace()
        self.pairing = Pairing(setting.originals, setting.storage)
        self.is_runaway = False
        self._channel, self._symbols, self._setting = channel, symbols, setting
        self._memory = Memory(channel)
        self._downloads = Downloads(self.trace, self._memory, folder)
        self._samples = folder / "samples"
        self._counts, self._allocated = Counter[str](), Counter[Buffer]()
        self._elements: dict[Buffer, set[np.dtype]] = defaultdict(set)
        self._thread = self._sampled = self._scanned = 0
        self._running: tuple[Launch, list[Block], bool] | None = None
        self._unread: dict[Block, None] = {}  # Memory that the host shares, and that the device has written.
        self._put_off: dict[Block, None] = {}

    def record(self) -> None:
        """Returns when the program has ended, or is to be stopped."""
        try:
            for thread, event, *fields in self._channel.events():
                self._thread = int(thread)
                getattr(self, f"_on_{event}")(*fields)
        except Stop:
            pass

    def _on_allocate(self, space: str, address: str, size: str, nanoseconds: str, callers: str) -> None:
        stack, block = self._symbols.stack(callers), Block(int(address), int(size), None)
        if not stack.is_helper:
            new = Buffer(cast(Space, space), block.size, stack.frames, stack.addresses)
            self._identify(block, (self._thread, stack.frames), new)
        self._memory.add(block)
        made = Allocation(block.buffer, block.size, int(nanoseconds) / 1e9, len(self.trace.launches))
        self.trace.allocations.append(made)

    def _on_symbol(self, space: str, signature: str, address: str, size: str) -> None:
        if int(address) not in self._memory.blocks:
            block, name = Block(int(address), int(size), None), base_name(signature)
            element = self._setting.kernels.variables.get(name.rpartition("::")[2])
            self._identify(block, name, Buffer(cast(Space, space), block.size, (), (), name, element))
            self._memory.add(block)
            if space == "managed" and self.trace.launches:
                self._view(block, None)

    def _identify(self, block: Block, place: Place, new: Buffer) -> None:
        block.buffer, is_narrow = self.pairing.buffer(place, new, self._memory.live)
        if block.buffer is new:
            self._setting.describe(new)
            self.trace.buffers.append(new)
        if self._setting.originals is None or block.buffer is new:
            block.buffer.sizes.append(block.size)
        block.original_size = block.buffer.sizes[
            min(self._allocated[block.buffer], len(block.buffer.sizes) - 1)
        ]
        self._allocated[block.buffer] += 1
        if is_narrow:
            block.format = block.buffer.format = self._setting.storage
            block.factor = 2.0**block.buffer.exponent
            block.buffer.element = DOUBLE if block.buffer.is_planned_double else FLOAT

    def _on_free(self, address: str) -> None:
        if (block := self._memory.blocks.get(int(address))) and block in self._unread | self._put_off:
            self._view(block, None)
        self._memory.remove(int(address))

    def _on_end(self) -> None:
        for block in self._put_off | self._unread:
            self._view(block, None)

    def _on_unseen(self, name: str) -> None:
        self.trace.unseen.add(name)

    def _on_wait(self, callers: str) -> None:
        if self._unread and not (stack := self._symbols.stack(callers)).is_helper:
            self._view_unread(stack)

    def _view_unread(self, stack: Stack) -> None:
        """The host may now read what it shares with the device."""
        for block in list(self._unread):
            if self._scanned < SCAN_BUDGET or block.length <= store.SAMPLE:
                self._scanned += block.length
                self._view(block, stack)
            else:
                self._put_off[block] = self._unread.pop(block)

    def _view(self, block: Block, stack: Stack | None) -> None:
        self._unread.pop(block, None)
        self._put_off.pop(block, None)
        self._downloads.add(
            block, 0, block, 0, Shape(block.size), stack.site() if stack else None, self._thread
        )

    def _note_write(self, block: Block) -> None:
        buffer = block.buffer
        if buffer and buffer.space not in ("device", "symbol") and not buffer.is_planned_narrow:
            self._unread[block] = None

    def _on_fill(self, address: str, size: str, error: str, nanoseconds: str, callers: str) -> None:
        self._transfer("fill", None, self._memory.at(int(address)), int(size), error, nanoseconds, callers)

    def _on_copy(self, *fields: str) -> None:
        to, start, kind = map(int, fields[:3])
        shape, (error, _, callers) = Shape(*map(int, fields[3:8])), fields[8:]
        stack, source, target = self._symbols.stack(callers), self._memory.at(start), self._memory.at(to)
        self._view_unread(stack)
        direction = _KINDS[kind] if kind in _KINDS else _direction(source, target)
        if direction is None or not shape.size:
            return
        if direction == "download" and not error:
            self._download(source, start, shape, stack)
        if direction == "device" and target:
            target.staged = (source, source.offset_of(start)) if source and stack.is_helper else None
            self._note_write(target)
        ends = (None if direction == "upload" else source, None if direction == "download" else target)
        self._transfer(direction, *ends, shape.size, *fields[8:])

    def _download(self, source: Block | None, address: int, shape: Shape, stack: Stack) -> None:
        if source is None:  # A library's memory.
            source = Block(address, shape.extent, None)
            self._identify(source, (self._thread, stack.frames), Buffer("device", source.size, stack.frames))
        start = source.offset_of(address)
        origin, offset = (source, start) if source.buffer else source.staged or (source, start)
        if origin is not source and source.format:  # Narrowed for the bus, and sent in pieces.
            offset += start
        if origin.buffer:
            self._downloads.add(origin, offset, source, start, shape, stack.site(), self._thread)

    def _transfer(
        self, direction: Direction, source: Block | None, target: Block | None, size: int, *rest: str
    ) -> None:
        error, nanoseconds, callers = rest
        site = self._symbols.stack(callers).site()
        if error:
            self.trace.copy_errors.setdefault(error, site)
            return
        if target:
            target.is_fresh, target.is_scanned = True, False
        buffers = (source.buffer if source else None, target.buffer if target else None)
        seconds, launches = int(nanoseconds) / 1e9, len(self.trace.launches)
        self.trace.transfers.append(Transfer(direction, *buffers, size, seconds, launches, site))

    def _on_launch(self, symbol: str, grid: str, block: str, shared: str, stream: str, *rest: str) -> None:
        signature = self._setting.kernels.signature(symbol)
        values = [bytes.fromhex(value) for value in rest[0].split()]
        if signature.entry == REARRANGES:
            self._on_move(Move.of(values), self._symbols.stack(rest[1]))
        if signature.entry.startswith(_RESCALES):
            self._on_rescale(values)
        if signature.entry.startswith("halfconv::"):
            return
        if len(self.trace.launches) == self._setting.most_launches:
            self.is_runaway = True
            raise Stop
        for sighting in sightings(self._setting.kernels.attempts(signature.kernel), signature.entry, values):
            self._rearranged(sighting)
        given = self._blocks_in(values, signature)
        launch = Launch(
            len(self.trace.launches) + 1,
            signature.kernel,
            signature.entry,
            self._symbols.stack(rest[1]).site(signature.entry),
            tuple(map(int, grid.split())),
            tuple(map(int, block.split())),
            int(shared),
            int(stream),
            b"".join(value for index, value in enumerate(values) if signature.parameter(index).is_number),
            [self._use(one, arguments, signature) for one, arguments in given.items()],
            thread=self._thread,
        )
        self.trace.launches.append(launch)
        self.trace.steps.append(launch)
        self._counts[launch.kernel] += 1
        count = self._counts[launch.kernel]
        # Odd strides, or a kernel that swaps two buffers would always be seen writing the same one.
        is_sampled = self._sampled < SAMPLE_BUDGET or count % (1 << count.bit_length() >> 4 | 1) == 0
        is_scanned = self._scanned < SCAN_BUDGET or count in (1, 2, 15, 256, 4095, 65536)
        for use, one in zip(launch.uses, given, strict=True):
            use.before = self._sample(one) if is_sampled else None
            use.scan_before = self._scan(one) if is_scanned and not one.is_scanned else None
        self._running = launch, list(given), is_scanned

    def _rearranged(self, sighting: Sighting | None) -> Block | None:
        block = self._memory.at(sighting.address) if sighting else None
        if not (sighting and block and block.buffer):
            return None
        block.places, block.buffer.element = sighting.places, FLOAT
        block.format = block.buffer.format = self._setting.storage if sighting.size == 2 else None
        return block

    def _on_move(self, move: Move, stack: Stack) -> None:
        target, source = self._rearranged(move.target), self._rearranged(move.source)
        if target:
            target.is_fresh, target.is_scanned = True, False
        elif source and move.source:
            start, shape = source.offset_of(move.source.address), Shape(move.count * move.source.size)
            self._downloads.add(source, start, source, start, shape, stack.site(REARRANGES), self._thread)

    def _on_rescale(self, values: list[bytes]) -> None:
        """A helper converts between a buffer and its own staging memory."""
        to, start = (int.from_bytes(value, "little") for value in values[:2])
        target, source = self._memory.at(to), self._memory.at(start)
        if target and target.buffer:
            target.is_fresh, target.is_scanned = True, False
        elif target and source:
            target.staged = source, source.offset_of(start)
            if not source.format:
                target.format, target.factor = self._setting.storage, 1 / struct.unpack("f", values[3])[0]

    def _on_launched(self, error: str, nanoseconds: str) -> None:
        if self._running is None:
            return
        (launch, blocks, is_scanned), self._running = self._running, None
        launch.error, launch.seconds = error, int(nanoseconds) / 1e9
        for use, block in zip(launch.uses, blocks, strict=True):
            use.after = use.before
            if use.may_write:
                use.after = self._sample(block) if use.before else None
                use.scan_after = self._scan(block) if is_scanned else None
                self._note_write(block)
        for block in self._memory.managed:  # A kernel may reach it through a pointer in memory.
            if not block.is_passed:
                self._note_write(block)

    def _blocks_in(self, values: list[bytes], signature: Signature) -> dict[Block, list[int]]:
        """Any aligned word of a struct that points into an allocation is taken for a pointer."""
        found: dict[Block, list[int]] = {}
        for index, value in enumerate(values):
            if not signature.parameter(index).is_number:
                for address in memoryview(value[: len(value) // 8 * 8]).cast("Q"):
                    if (block := self._memory.at(address)) and block.buffer:
                        found.setdefault(block, []).append(index)
        return found

    def _use(self, block: Block, arguments: list[int], signature: Signature) -> Use:
        buffer, parameters = block.buffer, [signature.parameter(index) for index in arguments]
        assert buffer
        if self._setting.originals is None:
            elements = self._elements[buffer]
            elements.update(one.element for one in parameters if one.element is not None)
            if elements:  # One allocation may be carved up into arrays of several types.
                buffer.element = next(iter(elements)) if len(elements) == 1 else None
            buffer.parameters.update(dict.fromkeys((signature.kernel, one.name) for one in parameters))
        names = tuple(one.name for one in parameters)
        use = Use(buffer, names, not all(one.is_const for one in parameters), block.is_fresh)
        block.is_fresh, block.is_passed = False, True
        return use

    def _sample(self, block: Block) -> store.Blob | None:
        content = self._memory.sample(block)
        self._sampled += max(
            min(block.length, store.SAMPLE), store.SAMPLE // 8
        )  # A small one takes time too.
        return None if content is None else store.append(self._samples, content)

    def _scan(self, block: Block) -> Scan | None:
        if block.buffer is None or (element := block.buffer.floating) is None:
            return None
        block.is_scanned = True
        self._scanned += max(block.length, store.SAMPLE)
        return self._memory.scan(block, element)


def _direction(source: Block | None, target: Block | None) -> Direction | None:
    """Of a copy with cudaMemcpyDefault. Managed memory takes the part that the other end leaves."""

    def rank(block: Block | None) -> int:
        space = block.buffer.space if block and block.buffer else "device" if block else "pinned"
        return {"device": 2, "symbol": 2, "managed": 1}.get(space, 0)

    if rank(source) == rank(target):
        return "device" if rank(source) else None
    return "download" if rank(source) > rank(target) else "upload"
