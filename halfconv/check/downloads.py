"""Keeps each buffer's last download whole, and earlier ones as far as there is room."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from halfconv.check import store
from halfconv.check.measure import joined, scan_of
from halfconv.check.memory import Block, Memory
from halfconv.check.trace import Buffer, Download, Trace
from halfconv.diagnostics import Span

WHOLE_BUDGET = 1 << 30
SAMPLE_BUDGET = 256 << 20


@dataclass(frozen=True)
class Shape:
    """What a copy takes from its source: `depth` slices of `height` rows of `width` bytes."""

    width: int
    height: int = 1
    pitch: int = 0
    depth: int = 1
    slice_pitch: int = 0

    @property
    def size(self) -> int:
        return self.width * self.height * self.depth

    @property
    def extent(self) -> int:
        return (self.depth - 1) * self.slice_pitch + (self.height - 1) * self.pitch + self.width

    def without_gaps(self, content: bytes, offset: int) -> bytes:
        if self.size == self.extent:
            return content
        in_slice = np.arange(offset, offset + len(content)) % (self.slice_pitch or self.extent)
        row, column = np.divmod(in_slice, self.pitch)
        return np.frombuffer(content, np.uint8)[(row < self.height) & (column < self.width)].tobytes()


class Downloads:
    def __init__(self, trace: Trace, memory: Memory, folder: Path) -> None:
        self._trace, self._memory, self._folder = trace, memory, folder
        self._latest: dict[tuple[Buffer, int], tuple[Download, Path]] = {}
        self._whole = self._sampled = 0

    def add(
        self,
        origin: Block,
        offset: int,
        source: Block,
        start: int,
        shape: Shape,
        site: Span | None,
        thread: int,
    ) -> None:
        """Of `origin` at `offset`. The values are in `source` at `start`, where a helper may stage them."""
        buffer, steps, size = origin.buffer, self._trace.steps, shape.extent * source.scale
        assert buffer
        key = buffer, thread
        download, path = self._latest.get(key, (None, self._folder / f"latest-{len(self._latest)}"))
        last = next((step for step in reversed(steps) if step.thread == thread), None)
        if download is None or download is not last or download.ranges[-1][1] > offset:
            if download:
                self._retire(download)
            path.unlink(missing_ok=True)
            download = Download(buffer, len(self._trace.launches), site, thread)
            steps.append(download)
            self._latest[key] = download, path
        first = download.ranges.pop()[0] if download.ranges and download.ranges[-1][1] == offset else offset
        download.ranges.append((first, offset + size))
        for index, chunk in enumerate(self._memory.chunks(source, start, start + size)):
            content = shape.without_gaps(chunk, index * store.CHUNK)
            download.values = store.append(path, content, download.values)
            if buffer.element is not None:
                download.scan = joined([download.scan, scan_of(content, buffer.element)])

    def _retire(self, download: Download) -> None:
        whole, download.values, path = download.values, None, self._folder / "downloads"
        if whole is None:
            return
        if self._whole + whole.size <= WHOLE_BUDGET:
            self._whole += whole.size
            for content in whole.chunks():
                download.values = store.append(path, content, download.values)
        elif self._sampled < SAMPLE_BUDGET:
            download.values, download.is_sample = (
                store.append(path, whole.sample()),
                whole.size > store.SAMPLE,
            )
            self._sampled += download.values.size
