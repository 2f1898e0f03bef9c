"""Keeps each buffer's last download whole, and earlier ones as far as there is room."""

from pathlib import Path

from halfconv.check import store
from halfconv.check.measure import joined, scan_of
from halfconv.check.memory import Block, Memory
from halfconv.check.trace import Buffer, Download, Trace
from halfconv.diagnostics import Span

WHOLE_BUDGET = 1 << 30
SAMPLE_BUDGET = 256 << 20


class Downloads:
    def __init__(self, trace: Trace, memory: Memory, folder: Path) -> None:
        self._trace, self._memory, self._folder = trace, memory, folder
        self._latest: dict[Buffer, tuple[Download, Path]] = {}
        self._whole = self._sampled = 0

    def add(
        self, origin: Block, offset: int, source: Block, start: int, size: int, site: Span | None
    ) -> None:
        """Of `origin` at `offset`. The values are in `source` at `start`, where a helper may stage them."""
        buffer, steps = origin.buffer, self._trace.steps
        assert buffer
        download, path = self._latest.get(buffer, (None, self._folder / f"latest-{len(self._latest)}"))
        if download is None or download is not steps[-1] or download.ranges[-1][1] > offset:
            if download:
                self._retire(download)
            path.unlink(missing_ok=True)
            download = Download(buffer, len(self._trace.launches), site)
            steps.append(download)
            self._latest[buffer] = download, path
        first = download.ranges.pop()[0] if download.ranges and download.ranges[-1][1] == offset else offset
        download.ranges.append((first, offset + size))
        for content in self._memory.chunks(source, start, start + size):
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
