"""How long a copy of floats takes, by each way of converting and sending them."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Direction = Literal["upload", "download"]


@dataclass(frozen=True)
class Way:
    """`plain` converts nothing, and `wire` narrows only for the bus."""

    direction: Direction
    method: Literal["plain", "loop", "threads", "pipeline", "kernel", "wire"]
    sizes: tuple[float, ...]  # In bytes of floats, rising.
    seconds: tuple[float, ...]

    def time_of(self, size: float) -> float:
        """Along straight lines between the points, and in proportion beyond the last."""
        at = bisect_left(self.sizes, size)
        if at == 0:
            return self.seconds[0]
        if at == len(self.sizes):
            return self.seconds[-1] * size / self.sizes[-1]
        share = (size - self.sizes[at - 1]) / (self.sizes[at] - self.sizes[at - 1])
        return self.seconds[at - 1] + share * (self.seconds[at] - self.seconds[at - 1])


# For a device that has not been calibrated: PCIe 4 and a recent host, in bytes a second and seconds.
_PAGEABLE, _PINNED, _IN_CACHE, _IN_MEMORY, _CACHE_BYTES = 10e9, 24e9, 30e9, 16e9, 16 << 20
_CALL, _THREADS, _PINNING, _KERNEL, _DEVICE = 10e-6, 100e-6, 500e-6, 30e-6, 500e9


def assumed_ways() -> tuple[Way, ...]:
    sizes = tuple(float(1 << power) for power in (0, 12, 16, 20, 24, 26, 28))

    def each(size: float) -> dict[str, float]:
        converting = size / (_IN_CACHE if size <= _CACHE_BYTES else _IN_MEMORY)
        narrow, on_device = _CALL + size / 2 / _PAGEABLE, _KERNEL + 1.5 * size / _DEVICE
        return {
            "plain": _CALL + size / _PAGEABLE,
            "loop": converting + narrow,
            "threads": _THREADS + converting / 2.5 + narrow,
            "pipeline": _PINNING + _CALL + max(converting, size / 2 / _PINNED),
            "kernel": _CALL + size / _PAGEABLE + on_device,
            "wire": converting + narrow + on_device,
        }

    directions: tuple[Direction, ...] = "upload", "download"
    return tuple(
        Way(direction, method, sizes, tuple(each(size)[method] for size in sizes))  # type: ignore[arg-type]
        for direction in directions
        for method in each(1)
    )


def time_of(ways: Sequence[Way], direction: str, method: str, sizes: Sequence[int]) -> float | None:
    """Of all those copies. None if the device has no such way."""
    way = next((one for one in ways if (one.direction, one.method) == (direction, method)), None)
    return None if way is None else sum(map(way.time_of, sizes))
