"""A launch's buffers, each between guards.

A guard that has changed shows a stray write, and a stray read gets bytes that spoil the result. On a CPU the
guards are themselves between pages that cannot be touched, so an access that goes further ends the process.
"""

import ctypes
import mmap
from typing import Any

import numpy as np

from halfconv.devices.interface import DeviceError
from halfconv.devices.requests import GUARD_BYTES, check_guards

# The guard at the end is counted in elements, so that a kernel and its conversion can stray equally far.
_GRANULE = 64
_UNTOUCHABLE_BYTES = (1 << 35, 1 << 24)  # Beyond any 32-bit index; or less, under `ulimit -v`.
_PROTECT = ctypes.CDLL(None).mprotect
_PROTECT.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class GuardedBuffer:
    def __init__(
        self, cl: Any, queue: Any, content: bytes, item_size: int, origin: int, filling: int
    ) -> None:
        """The byte at `origin` is aligned as the start of any buffer is."""
        self._cl, self._queue, self._filling, self._size = cl, queue, filling, len(content)
        self._alignment = max(queue.device.mem_base_addr_align // 8, 1)
        self._is_on_host = bool(queue.device.type & cl.device_type.CPU)
        self._pointers: dict[int, Any] = {}
        granule = max(_GRANULE * item_size, self._alignment)
        after = _rounded_up(max(len(content) - origin, 1), granule) + GUARD_BYTES * (not self._is_on_host)
        total = _rounded_up(GUARD_BYTES + max(origin, 0) + after, max(mmap.PAGESIZE, self._alignment))
        self._start = total - after - origin
        self._bytes = _between_pages(total) if self._is_on_host else np.empty(total, np.uint8)
        self._bytes[:] = filling
        self._bytes[self._start :][: self._size] = np.frombuffer(content, np.uint8)
        flags = cl.mem_flags.USE_HOST_PTR if self._is_on_host else cl.mem_flags.COPY_HOST_PTR
        self._whole = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | flags, hostbuf=self._bytes)

    def at(self, offset: int) -> Any:
        """The argument that points so many bytes into it."""
        start = self._start + offset
        if offset in self._pointers:
            return self._pointers[offset]
        if start % self._alignment == 0:
            pointer = self._whole.get_sub_region(start, max(self._size - offset, 1))
        elif self._is_on_host:
            pointer = self._cl.SVM(self._bytes[start:])
        else:
            raise DeviceError(f"arrays that overlap must start a multiple of {self._alignment} bytes apart")
        return self._pointers.setdefault(offset, pointer)

    def download(self, index: int) -> bytes:
        """Raises KernelFault if a guard has changed."""
        whole = np.empty_like(self._bytes)
        self._cl.enqueue_copy(self._queue, whole, self._whole)
        return check_guards(index, whole, self._start, self._size, self._filling)


def _between_pages(size: int) -> Any:
    for margin in _UNTOUCHABLE_BYTES:
        try:
            pages = np.frombuffer(mmap.mmap(-1, size + 2 * margin, mmap.MAP_PRIVATE, prot=0), np.uint8)
        except OSError:
            continue
        address = pages.ctypes.data + margin
        if _PROTECT(address, size, mmap.PROT_READ | mmap.PROT_WRITE) == 0:
            usable: Any = (ctypes.c_ubyte * size).from_address(address)
            usable.pages = pages  # They last as long as it does.
            return np.frombuffer(usable, np.uint8)
    raise DeviceError(f"there is no memory for a buffer of {size:,} bytes")


def _rounded_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
