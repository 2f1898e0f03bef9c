"""halfconv's end of the socket that shim/channel.h talks to."""

import math
import socket
import struct
import time
from collections.abc import Iterator, Sequence

from halfconv.programs.process import Process

_GLANCE = 0.1  # Seconds between looks at whether the program is still there.


class Stop(Exception):
    """The program is not to go on, or has ended."""


class Channel:
    """Only the time spent waiting for the program counts against its timeout, and not the recording."""

    def __init__(self, connection: socket.socket, process: Process, timeout: float | None) -> None:
        self._connection, self._process = connection, process
        self._timeout = math.inf if timeout is None else timeout
        self._received = bytearray()
        self.waited = 0.0
        self.timed_out = False
        connection.settimeout(_GLANCE)

    def events(self) -> Iterator[list[str]]:
        """The program stands still from each until the next is asked for."""
        while True:
            started = time.monotonic()
            while (end := self._received.find(b"\n")) < 0:
                self._receive(started)
            self.waited += time.monotonic() - started
            yield self._take(end + 1)[:-1].decode(errors="replace").split("\t")
            self._request([(0, 0)])

    def read(self, ranges: Sequence[tuple[int, int]]) -> bytes | None:
        """Device memory by address and size; None if the runtime refuses, as it does after a fault."""
        ranges = [one for one in ranges if one[1]]
        self._request(ranges)
        started, answers = time.monotonic(), []
        for _, size in ranges:
            while len(self._received) <= size:
                self._receive(started)
            answers.append(self._take(1 + size))
        return b"".join(answer[1:] for answer in answers) if all(answer[0] for answer in answers) else None

    def finish(self) -> None:
        """Waits for a program that has closed its end."""
        started = time.monotonic()
        while self._process.poll(_GLANCE) is None and not self._is_late(started):
            pass

    def _request(self, ranges: Sequence[tuple[int, int]]) -> None:
        try:
            self._connection.sendall(b"".join(struct.pack("=QQ", *one) for one in ranges))
        except OSError:
            raise Stop from None

    def _take(self, size: int) -> bytearray:
        taken = self._received[:size]
        del self._received[:size]
        return taken

    def _receive(self, started: float) -> None:
        try:
            content = self._connection.recv(1 << 17)
        except TimeoutError:
            if self._process.poll() or self._is_late(started):
                raise Stop from None
            return
        except OSError:
            content = b""
        if not content or self._is_late(started):
            self.waited += time.monotonic() - started
            raise Stop
        self._received += content

    def _is_late(self, started: float) -> bool:
        self.timed_out |= self.waited + time.monotonic() - started > self._timeout
        return self.timed_out
