"""Gives each run our standard input from the same point."""

import ctypes
import fcntl
import os
import select
import shutil
import socket
import stat
import subprocess
import sys
import termios
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PIECE = 1 << 16
_FIRST_PIECE = select.PIPE_BUF  # It fits in any empty pipe.
_GLANCE = 5  # Milliseconds.


class StandardInput:
    def __init__(self, copy: Path) -> None:
        self._copy = copy
        self._mode, self._start = 0, 0
        with suppress(OSError):
            self._mode = os.fstat(0).st_mode
            self._start = os.lseek(0, 0, os.SEEK_CUR)

    @contextmanager
    def opened(self) -> Iterator[int]:
        if stat.S_ISREG(self._mode):
            os.lseek(0, self._start, os.SEEK_SET)
            yield 0
        elif stat.S_ISFIFO(self._mode) or stat.S_ISSOCK(self._mode):
            reading, writing = os.pipe()
            feeder = threading.Thread(target=self._feed, args=(writing,), daemon=True)
            feeder.start()
            try:
                yield reading
            finally:
                os.close(reading)
                feeder.join()
        else:  # A terminal would wait at a prompt that nobody sees.
            yield subprocess.DEVNULL

    def _feed(self, pipe: int) -> None:
        with suppress(OSError), open(pipe, "wb") as program, self._copy.open("a+b") as copy:
            if copy.tell():
                copy.seek(0)
                shutil.copyfileobj(copy, program)
                program.flush()
            elif size := self._offer(pipe):
                copy.write(os.read(0, size))
            else:
                return
            while _has_input(pipe) and (content := os.read(0, _PIECE)):
                copy.write(content)
                program.write(content)
                program.flush()

    def _offer(self, pipe: int) -> int:
        """Passes on the first bytes without taking them, and returns how many once the program reads.

        Most programs never do, and what is in the pipe may be meant for the script that runs halfconv.
        """
        if not _has_input(pipe):
            return 0
        if stat.S_ISSOCK(self._mode):
            with socket.socket(fileno=os.dup(0)) as source:
                size = os.write(pipe, source.recv(_FIRST_PIECE, socket.MSG_PEEK))
        else:
            size = max(ctypes.CDLL(None).tee(0, pipe, ctypes.c_size_t(_FIRST_PIECE), 0), 0)
        watcher, is_closed = select.poll(), False
        watcher.register(pipe, 0)
        while size and int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder) == size:
            if is_closed:
                return 0
            is_closed = bool(watcher.poll(_GLANCE))
        return size


def _has_input(pipe: int) -> bool:
    """Waits for input or its end. False if the program's end of the pipe is closed first."""
    watcher = select.poll()
    watcher.register(0, select.POLLIN)
    watcher.register(pipe, 0)
    return pipe not in dict(watcher.poll())
