"""Device memory: allocations that last until they are freed, each in a slot of its own."""

import ctypes
import mmap
from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halfconv.devices.cpu.layout import (
    GLOBAL_SLOTS,
    LARGEST_ALLOCATION,
    PRIVATE_SLOTS,
    SLOT_SHIFT,
    SLOTS,
    Slot,
    generic_address,
)
from halfconv.devices.interface import DeviceError


@dataclass(frozen=True)
class Allocation:
    name: str  # What a fault calls it.
    content: NDArray[np.uint8]


class Memory:
    def __init__(self) -> None:
        self.slots = (Slot * SLOTS).from_buffer(mmap.mmap(-1, ctypes.sizeof(Slot) * SLOTS, mmap.MAP_PRIVATE))
        self._allocations: dict[int, Allocation] = {}
        self._unused = iter(GLOBAL_SLOTS)
        self._freed: deque[int] = deque()  # Reused last, so that a dangling pointer faults.

    def allocate(self, size: int, name: str, for_host: bool = False) -> int:
        """The device address of so many zero bytes. It is aligned to 256 bytes, and far more.

        `for_host` marks managed memory, which matters only where a program shares the memory.
        """
        try:
            if size > LARGEST_ALLOCATION:
                raise MemoryError
            content = np.zeros(size, np.uint8)
            slot = next(self._unused, None) or self._freed.popleft()
        except (MemoryError, IndexError):
            raise DeviceError(f"the CPU device has no room for the {size} bytes of {name}") from None
        return self.attach(slot, content, name)

    def attach(self, slot: int, content: NDArray[np.uint8], name: str) -> int:
        self._allocations[slot] = Allocation(name, content)
        self.slots[slot] = Slot(generic_address(slot), content.size, content.ctypes.data)
        return generic_address(slot)

    def repeat(self, address: int) -> None:
        """In a sampled launch, an access beyond that allocation then wraps round into it."""
        slot = self.slots[address >> SLOT_SHIFT]
        if slot.size.bit_count() != 1:
            raise DeviceError(f"a buffer of {slot.size} bytes cannot repeat")
        slot.ignored = (1 << 64) - slot.size

    def free(self, address: int) -> None:
        slot = address >> SLOT_SHIFT
        if slot not in self._allocations or address != generic_address(slot):
            raise DeviceError(f"nothing was allocated at {address:#x}")
        del self._allocations[slot]
        self.slots[slot] = Slot()
        if slot in GLOBAL_SLOTS:
            self._recycle(slot)

    def _recycle(self, slot: int) -> None:
        self._freed.append(slot)

    def locate(self, address: int) -> tuple[Allocation, int] | None:
        """The allocation nearest to an address, and the offset from its start, in bounds or not."""
        slot = address >> SLOT_SHIFT
        allocation = self._allocations.get(slot)
        return None if allocation is None else (allocation, address - generic_address(slot))

    def view(self, address: int, size: int | None = None) -> NDArray[np.uint8]:
        """The bytes themselves, to read or write. Without a size, all up to the allocation's end."""
        if found := self.locate(address):
            allocation, offset = found
            end = allocation.content.size if size is None else offset + size
            if 0 <= offset <= end <= allocation.content.size:
                slot = address >> SLOT_SHIFT
                if slot not in PRIVATE_SLOTS:
                    return allocation.content[offset:end]
                # The running thread has pointed the slot at its own copy.
                own = (ctypes.c_uint8 * (end - offset)).from_address(self.slots[slot].host + offset)
                return np.ctypeslib.as_array(own)
        raise DeviceError(f"the device address {address:#x} is out of bounds")

    def write(self, address: int, content: bytes) -> None:
        self.view(address, len(content))[:] = np.frombuffer(content, np.uint8)

    def string(self, address: int) -> bytes:
        return self.view(address)[: 1 << 16].tobytes().partition(b"\0")[0]

    def contents(self) -> list[NDArray[np.uint8]]:
        return [allocation.content for allocation in self._allocations.values()]
