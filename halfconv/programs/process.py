"""Starts programs and compilers so that nothing of them outlives the call.

with terminable(), scratch() as folder:
    ending = run(build(sources, folder, resolve_device("auto")), ["--size", "64"], timeout=10)
"""

import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from halfconv.devices.select import import_path
from halfconv.diagnostics import Diagnostic, Error
from halfconv.programs import journal
from halfconv.programs.words import is_plain

Stream = IO[Any] | int | None  # An open file, subprocess.DEVNULL or STDOUT, or None to pass ours on.
_LONGEST_WAIT = 3600.0  # poll overflows on a timeout of years.


@dataclass(frozen=True)
class Executable:
    path: Path
    device: str  # "cpu" or "gpu".
    sources: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ending:
    status: int  # As a shell gives it: 128 plus the number of a signal, and 124 for a timeout.
    seconds: float
    signal: str | None = None  # Such as "SIGSEGV".
    timed_out: bool = False
    problems: tuple[Diagnostic, ...] = ()  # What the CPU device has said on the program's stderr.
    launches: tuple[dict[str, Any], ...] = ()  # With `profile`, the counts of each.
    kernel: str | None = None  # The one that the CPU device was busy with.

    @property
    def failure(self) -> Diagnostic | None:
        """What to say of a program that did not end by itself."""
        if self.timed_out:
            where = f" in the kernel {self.kernel}" if self.kernel else ""
            cause = f"the program timed out{where} after {self.seconds:g} s"
            return Diagnostic("error", "timeout", None, f"{cause}; if it is only slow, raise --timeout")
        if self.signal:
            cause = f"{self.signal} ({signal.strsignal(self.status - 128)})"
            return Diagnostic("error", "program-crashed", None, f"the program was killed by signal {cause}")
        return None


class Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = signal.Signals(number)


@contextmanager
def terminable() -> Iterator[None]:
    """Ctrl-C, SIGTERM and SIGHUP raise `Terminated`. Only the first does, so that cleaning up can finish."""
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
        numbers.remove(signal.SIGHUP)

    def stop(number: int, frame: object) -> None:
        for other in numbers:
            signal.signal(other, signal.SIG_IGN)
        raise Terminated(number)

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                handlers.callback(signal.signal, number, signal.signal(number, stop))
        yield


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder whose path nvcc can take."""
    parent = tempfile.gettempdir()
    with tempfile.TemporaryDirectory(prefix="halfconv-", dir=parent if is_plain(parent) else "/tmp") as name:
        yield Path(name)


class Process:
    """A running command. Use it in a `with`: leaving that kills whatever remains of it."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        timeout: float | None = None,
        environment: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        stdin: Stream = None,
        stdout: Stream = None,
        stderr: Stream = None,
        pass_fds: Sequence[int] = (),
        records: IO[bytes] | None = None,
    ) -> None:
        self._name = str(command[0])
        self._records = records
        self._ending: Ending | None = None
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", Path(__file__).with_name("keeper.py"), str(theirs.fileno())],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno(), *pass_fds],
            )
        request = [*map(str, command)], {**os.environ, **(environment or {})}, str(cwd) if cwd else None
        self._channel.sendall(marshal.dumps(request))
        self._timeout = float("inf") if timeout is None else timeout
        self._deadline = time.monotonic() + self._timeout

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *exception: object) -> None:
        self._channel.close()
        self._keeper.wait()
        if self._records:
            self._records.close()

    def poll(self, seconds: float = 0) -> Ending | None:
        """How it ended, if it has within so many seconds. The timeout is enforced here and in `wait`."""
        if self._ending is None:
            watcher = select.poll()
            watcher.register(self._channel, select.POLLIN)
            if watcher.poll(1000 * max(min(seconds, self._deadline - time.monotonic()), 0)):
                self._ending = self._collect()
            elif time.monotonic() >= self._deadline:
                self._ending = self.stop()
                if self._ending.signal == "SIGKILL":
                    self._ending = replace(
                        self._ending, status=124, seconds=self._timeout, signal=None, timed_out=True
                    )
        return self._ending

    def wait(self) -> Ending:
        while (ending := self.poll(_LONGEST_WAIT)) is None:
            pass
        return ending

    def stop(self) -> Ending:
        """Kills it, unless it has ended."""
        if self._ending is None:
            self._channel.shutdown(socket.SHUT_WR)
            self._ending = self._collect()
        return self._ending

    def _collect(self) -> Ending:
        self._keeper.wait()
        answer: str | tuple[int | None, float] = (None, 0.0)
        with suppress(EOFError, ConnectionResetError):  # The keeper itself was killed.
            answer = marshal.loads(self._channel.recv(1 << 16))
        if isinstance(answer, str):
            raise Error("cannot-start", None, f"cannot start {self._name}: {answer}")
        status, seconds = answer
        noted = journal.read(self._records) if self._records else journal.Journal()
        ending = Ending(status or 0, seconds, None, False, noted.problems, noted.launches, noted.running)
        if status is not None and status >= 0:
            return ending
        number = signal.SIGKILL if status is None else -status
        name = signal.Signals(number).name if number in list(signal.Signals) else str(number)
        return replace(ending, status=128 + number, signal=name)


def start(
    executable: Executable,
    arguments: Sequence[str] = (),
    *,
    environment: Mapping[str, str] | None = None,
    profile: bool = False,
    **settings: Any,
) -> Process:
    """`environment` adds to ours. The other settings are those of `Process`; several may run at once."""
    command = [str(executable.path), *arguments]
    if executable.device != "cpu":
        return Process(command, environment=environment, **settings)
    records = tempfile.NamedTemporaryFile(dir=executable.path.parent, prefix="journal-")  # noqa: SIM115
    device = {
        "HALFCONV_PYTHON": sys.executable,
        "HALFCONV_IMPORT_PATH": os.pathsep.join(import_path()),
        "HALFCONV_JOURNAL": records.name,
        "HALFCONV_PROFILE": "1" * profile,
    }
    return Process(command, environment={**(environment or {}), **device}, records=records, **settings)


def run(executable: Executable, arguments: Sequence[str] = (), **settings: Any) -> Ending:
    with start(executable, arguments, **settings) as process:
        return process.wait()
