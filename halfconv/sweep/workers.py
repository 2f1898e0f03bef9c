"""Reads files in worker processes. One that dies or overruns costs only the file that it had.

The standard library's pools cannot stop one task, and break as a whole when a worker dies.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from halfconv.devices.select import import_path
from halfconv.diagnostics import Diagnostic, Error, Span
from halfconv.plan import Options
from halfconv.project import Source
from halfconv.sweep.reading import Reading, read_file

_BOOTSTRAP = """
import sys
channel, *sys.path[:] = sys.argv[1:]
from halfconv.sweep.workers import serve
serve(int(channel))
"""
_GRACE = 0.5  # Seconds for a worker to remove a half-written file from the cache.
_LONGEST_WAIT = 3600.0  # poll overflows on a timeout of years.


def read_all(
    sources: Sequence[Source], options: Options, jobs: int, timeout: float
) -> Generator[tuple[Source, Reading], None, None]:
    """In the order that they finish. Closing the generator ends every worker."""
    pending, workers = list(reversed(sources)), list[_Worker]()
    with tempfile.TemporaryDirectory(prefix="halfconv-") as scratch:
        try:
            while pending or workers:
                while pending and len(workers) < jobs:
                    workers.append(_Worker(scratch))
                    workers[-1].begin(pending.pop(), options, timeout)
                left = min(worker.deadline for worker in workers) - time.monotonic()
                ready = wait([worker.channel for worker in workers], min(max(left, 0), _LONGEST_WAIT))
                for worker in list(workers):
                    if worker.channel not in ready and time.monotonic() < worker.deadline:
                        continue
                    source = worker.source
                    reading = worker.result() if worker.channel in ready else worker.overrun(timeout)
                    if pending and worker.process.returncode is None:
                        worker.begin(pending.pop(), options, timeout)
                    else:
                        worker.stop()
                        workers.remove(worker)
                    yield source, reading
        finally:
            for worker in workers:
                worker.process.terminate()
            for worker in workers:
                worker.stop()


class _Worker:
    source: Source
    deadline: float

    def __init__(self, scratch: str) -> None:
        ours, theirs = socket.socketpair()
        self.channel = Connection(ours.detach())
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the worker.
        try:
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOTSTRAP, str(theirs.fileno()), *import_path()],
                    stdin=subprocess.PIPE,  # Never written to. It closes if this process is killed.
                    stdout=self._errors,
                    stderr=self._errors,
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": "", "TMPDIR": scratch},
                    start_new_session=True,  # Ctrl-C is for the caller to handle.
                )
        except OSError as error:
            raise Error("cannot-start", None, f"cannot start a worker: {error}; lower --jobs") from None

    def begin(self, source: Source, options: Options, timeout: float) -> None:
        self.source, self.deadline = source, time.monotonic() + timeout
        with suppress(OSError):  # Its death shows when the result is read.
            self.channel.send((source, options))

    def result(self) -> Reading:
        with suppress(EOFError, OSError):
            reading: Reading = self.channel.recv()
            return reading
        self._end()
        status = self.process.returncode
        self._errors.seek(0)
        last_line = self._errors.read().decode(errors="replace").strip().splitlines()[-1:] * (status > 0)
        how = "; ".join([str(signal.strsignal(-status)) if status < 0 else f"status {status}", *last_line])
        advice = "if memory ran out, lower --jobs" if status == -signal.SIGKILL else "please report it"
        return self._failure("worker-died", f"the process that was converting it died ({how}); {advice}")

    def overrun(self, timeout: float) -> Reading:
        self.process.terminate()
        self._end()
        return self._failure("timeout", f"converting it took over {timeout:g} s; raise --timeout")

    def _failure(self, name: str, message: str) -> Reading:
        return Reading(error=Diagnostic("error", name, Span(self.source.path), message))

    def _end(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_GRACE)
        with suppress(ProcessLookupError):  # With any copy that it has forked to try a parse.
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def stop(self) -> None:
        self.channel.close()
        self._end()
        self._errors.close()
        assert self.process.stdin
        self.process.stdin.close()


def serve(descriptor: int) -> None:
    """The worker's side."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.register_at_fork(after_in_child=lambda: os.close(descriptor))  # Or a copy would hide its death.
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_end_with_caller, daemon=True).start()
    gc.set_threshold(200_000)
    with Connection(descriptor) as channel, suppress(EOFError, ConnectionError):
        while True:
            channel.send(read_file(*channel.recv()))
            gc.collect()  # Clang's trees are large, and Python cannot see their size.


def _end_with_caller() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)
