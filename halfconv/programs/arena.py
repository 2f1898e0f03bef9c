"""Device memory in a file that the user's program has mapped too, so that copies need no message."""

import bisect
import mmap
from collections import deque
from dataclasses import dataclass

import numpy as np

from halfconv.devices.cpu.layout import GLOBAL_SLOTS, SLOT_SHIFT, SLOTS, generic_address
from halfconv.devices.cpu.memory import Memory
from halfconv.devices.interface import DeviceError

# The host can map the addresses of the first slots, which end below programs and sanitisers. It can
# never map those of the last. What finds no slot of its own shares the pool's, and so has looser bounds.
_POOL = GLOBAL_SLOTS.start
_MAPPABLE = range(_POOL + 1, 1280)
_UNMAPPABLE = range(4096, SLOTS)
_ALIGNMENT = 256
_LEAST_BYTES_TO_RETURN = 1 << 20


@dataclass(frozen=True)
class Extent:
    offset: int
    size: int


class Arena(Memory):
    def __init__(self, file: int) -> None:
        super().__init__()
        self._file = mmap.mmap(file, 0)
        self._bytes = np.frombuffer(self._file, np.uint8)
        self._gaps = [(0, self._bytes.size)]  # The start and end of each, in order. All hold zeros.
        self._extents: dict[int, Extent] = {}
        self._vacant = {True: deque(_MAPPABLE), False: deque(_UNMAPPABLE)}
        self._pool_is_mapped = False

    def allocate(self, size: int, name: str, for_host: bool = False) -> int:
        vacant = self._vacant[for_host]
        extent = self._take(size, mmap.PAGESIZE if for_host and vacant else _ALIGNMENT, name)
        if vacant:
            address = self.attach(vacant.popleft(), self._bytes[extent.offset : extent.offset + size], name)
        else:
            address = self.attach(_POOL, self._bytes, "the pool of allocations") + extent.offset
        self._extents[address] = extent
        return address

    def free(self, address: int) -> None:
        slot = address >> SLOT_SHIFT
        if slot != _POOL:
            super().free(address)
        if extent := self._extents.pop(address, None):
            self._give_back(extent)

    def _recycle(self, slot: int) -> None:
        self._vacant[slot in _MAPPABLE].append(slot)

    def placement(self, address: int) -> list[int]:
        """The address and its offset in the file; then the address, size and offset of a mapping to make."""
        extent, slot = self._extents[address], address >> SLOT_SHIFT
        mapping = [0, 0, 0]
        if slot in _MAPPABLE:
            mapping = [address, extent.size, extent.offset]
        elif slot == _POOL and not self._pool_is_mapped:
            mapping = [generic_address(_POOL), self._bytes.size, 0]
            self._pool_is_mapped = True
        return [address, extent.offset, *mapping]

    def _take(self, size: int, alignment: int, name: str) -> Extent:
        padded = max(size + -size % alignment, alignment)
        for index, (start, end) in enumerate(self._gaps):
            offset = start + -start % alignment
            if offset + padded <= end:
                rest = (start, offset), (offset + padded, end)
                self._gaps[index : index + 1] = [gap for gap in rest if gap[0] < gap[1]]
                return Extent(offset, padded)
        raise DeviceError(f"the CPU device has no room for the {size} bytes of {name}")

    def _give_back(self, extent: Extent) -> None:
        start, end = extent.offset, extent.offset + extent.size
        self._clear(start, end)
        first = last = bisect.bisect(self._gaps, (start, end))
        if first > 0 and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]

    def _clear(self, start: int, end: int) -> None:
        if end - start >= _LEAST_BYTES_TO_RETURN:
            first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            try:
                self._file.madvise(mmap.MADV_REMOVE, first, last - first)
            except OSError:  # Some sandboxes lack it.
                self._bytes[first:last] = 0
            self._bytes[start:first] = self._bytes[last:end] = 0
        else:
            self._bytes[start:end] = 0
