"""Keeps recorded values on disk, and picks the sample that stands for a large buffer."""

import functools
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CHUNK = 1 << 18  # Bytes that are handled at once; their temporaries stay in cache.
_WINDOWS, _WINDOW = 64, 1024
SAMPLE = _WINDOWS * _WINDOW


@dataclass(frozen=True, slots=True)
class Blob:
    path: Path
    start: int
    size: int

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), self.size if size is None else size, self.start + offset)

    def chunks(self) -> Iterator[bytes]:
        return (self.read(offset, size) for offset, size in pieces(0, self.size))

    def sample(self) -> bytes:
        return b"".join(self.read(offset, size) for offset, size in windows(self.size))


def append(path: Path, content: bytes, to: Blob | None = None) -> Blob:
    """`to`, if given, ends the file, and the result takes it in."""
    with path.open("ab") as file:
        start = file.tell()
        file.write(content)
    return Blob(path, to.start, to.size + len(content)) if to else Blob(path, start, len(content))


def pieces(start: int, end: int) -> Iterator[tuple[int, int]]:
    return ((offset, min(CHUNK, end - offset)) for offset in range(start, end, CHUNK))


@functools.lru_cache(maxsize=256)
def windows(size: int) -> tuple[tuple[int, int], ...]:
    """Offsets and sizes. They are jittered, or all could fall in the same columns of a matrix."""
    if size <= SAMPLE:
        return ((0, size),)
    stride, jitter = size // _WINDOWS // 8 * 8, random.Random(size)
    starts = [n * stride + jitter.randrange(0, stride - _WINDOW + 1, 8) for n in range(1, _WINDOWS - 1)]
    return tuple((start, _WINDOW) for start in (0, *starts, (size - _WINDOW) // 8 * 8))
