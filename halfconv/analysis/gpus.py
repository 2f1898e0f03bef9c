"""What a multiprocessor holds, by compute capability."""

from typing import NamedTuple


class Multiprocessor(NamedTuple):
    threads: int  # That may be resident at once.
    registers: int = 1 << 16


# Each holds from its capability up to the next.
_MULTIPROCESSORS = {
    75: Multiprocessor(1024),
    80: Multiprocessor(2048),
    86: Multiprocessor(1536),
    90: Multiprocessor(2048),
    110: Multiprocessor(1536),
}


def multiprocessor_of(capability: int) -> Multiprocessor:
    return _MULTIPROCESSORS[max(known for known in _MULTIPROCESSORS if known <= capability)]
