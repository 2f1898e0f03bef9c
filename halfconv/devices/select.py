"""Opens a device: the caller's side of a worker process."""

import atexit
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np

from halfconv.devices.interface import (
    Address,
    Device,
    DeviceError,
    Dim3,
    KernelFault,
    Launch,
    Outcome,
    Struct,
)
from halfconv.devices.requests import Identity, Reply, Request

_BOOTSTRAP = """
import sys
kind, parent, *sys.path[:] = sys.argv[1:]
from halfconv.devices.worker import serve
serve(kind, int(parent))
"""


def open_device(kind: Literal["auto", "gpu", "cpu"]) -> Device:
    """The process's one device of this kind.

    Returns while the worker is still starting, except that "gpu" waits to hear that there is one.
    """
    if kind not in ("auto", "gpu", "cpu"):
        raise DeviceError(f"there is no device called {kind}; choose auto, gpu or cpu")
    device = _shared("cpu" if kind == "auto" and find_spec("cupy") is None else kind)
    if kind == "gpu":
        device.identify()
    return device


@functools.cache
def _shared(kind: str) -> "WorkerDevice":
    device = WorkerDevice(kind)
    atexit.register(device.close)
    return device


class WorkerDevice:
    def __init__(self, kind: str) -> None:
        self._wanted = kind
        self._lock = threading.RLock()
        self._identity = Identity("cpu", "cpu", None) if kind == "cpu" else None
        self._worker: _Worker | None = _Worker(kind)

    @property
    def kind(self) -> str:
        return self.identify().kind

    @property
    def name(self) -> str:
        return self.identify().name

    @property
    def arch(self) -> str | None:
        return self.identify().arch

    @property
    def process_id(self) -> int:
        """The worker's, once it is ready."""
        with self._lock:
            return self._ready().process.pid

    def identify(self) -> Identity:
        with self._lock:
            self._identity = self._identity or self._ready().identify()
            return self._identity

    def run(self, launch: Launch) -> Outcome:
        request = _request(launch)
        with self._lock:
            worker = self._ready()
            try:
                reply = worker.exchange(launch.ptx, request)
            except BaseException:  # A crash, or Ctrl-C with the kernel still running.
                self.close()
                raise
            if isinstance(reply, Exception):
                if self.kind == "gpu" and isinstance(reply, KernelFault):
                    self.close()  # The CUDA context is poisoned, or still busy.
                raise reply
        buffers = tuple(
            np.frombuffer(content, np.uint8).copy().view(old.dtype).reshape(old.shape)
            for content, old in zip(reply.buffers, launch.buffers, strict=True)
        )
        return Outcome(buffers, reply.counts, reply.seconds)

    def close(self) -> None:
        """Ends the worker. The next launch starts another."""
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.stop()

    def _ready(self) -> "_Worker":
        if self._worker is None or not self._worker.usable():
            self.close()
            self._worker = _Worker(self._identity.kind if self._identity else self._wanted)
        try:
            self._worker.identify()
        except BaseException:
            self.close()
            raise
        return self._worker


class _Worker:
    def __init__(self, kind: str) -> None:
        self._owner = os.getpid()
        self._identity: Identity | None = None
        self._ptx: str | None = None
        try:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the worker.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, kind, str(self._owner), *import_path()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": ""},
                start_new_session=True,  # Ctrl-C is for the caller to handle.
            )
        except OSError as error:
            raise DeviceError(f"cannot start the device's process: {error}") from error

    def usable(self) -> bool:
        """False after a fork, since the worker is then another process's, or if it died while idle."""
        return self._owner == os.getpid() and (self._identity is None or self.process.poll() is None)

    def identify(self) -> Identity:
        if self._identity is None:
            try:
                greeting = self._receive()
            except (EOFError, pickle.UnpicklingError):
                raise DeviceError(f"the device's process did not start: {self._cause_of_death()}") from None
            if isinstance(greeting, DeviceError):
                raise greeting
            self._identity = greeting
        return self._identity

    def exchange(self, ptx: str, request: Request) -> Reply | Exception:
        assert self.process.stdin is not None
        try:
            message = (None if ptx == self._ptx else ptx, request)
            pickle.dump(message, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
            self._ptx = ptx
            reply: Reply | Exception = self._receive()
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            cause = self._cause_of_death()
            # LLVM aborts on code it cannot compile, and Python exits: neither is the kernel's doing.
            ours = self.process.returncode >= 0 or self.process.returncode == -signal.SIGABRT
            kind = DeviceError if ours else KernelFault
            raise kind(f"the device's process died running {request.entry}: {cause}") from None
        return reply

    def stop(self) -> None:
        if self._owner != os.getpid():
            return
        self.process.kill()
        self.process.wait()
        for stream in (self.process.stdin, self.process.stdout, self._errors):
            assert stream is not None
            with suppress(OSError):
                stream.close()

    def _receive(self) -> Any:
        assert self.process.stdout is not None
        return pickle.load(self.process.stdout)

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=2)
        self.process.kill()
        status = self.process.wait()
        self._errors.seek(0)
        last_line = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return "; ".join([str(how), *last_line])


def import_path() -> list[str]:
    """The caller's, less its working folder, where a user's `random.py` would shadow the real one."""
    folders = [folder for folder in sys.path if os.path.isabs(folder) and not _is_working_folder(folder)]
    return [*folders, str(Path(__file__).parents[2])]


def _is_working_folder(folder: str) -> bool:
    try:
        return os.path.samefile(folder, os.curdir)
    except OSError:
        return False


def _request(launch: Launch) -> Request:
    def address(at: Address) -> Address:
        if not 0 <= at.buffer < len(launch.buffers):
            raise DeviceError(f"an argument points to buffer {at.buffer} of {len(launch.buffers)}")
        return Address(int(at.buffer), int(at.offset))

    def plain(argument: object) -> bytes | Address | Struct:
        if isinstance(argument, Address):
            return address(argument)
        if isinstance(argument, Struct):
            return Struct(argument.content, tuple((offset, address(at)) for offset, at in argument.addresses))
        if not isinstance(argument, np.generic):
            raise DeviceError(f"the argument {argument!r} is neither a NumPy scalar nor an Address")
        return np.asarray(argument).tobytes()

    if launch.shared_bytes < 0:
        raise DeviceError(f"a launch cannot have {launch.shared_bytes} bytes of shared memory")
    return Request(
        entry=launch.entry,
        grid=_plain(launch.grid),
        block=_plain(launch.block),
        arguments=tuple(map(plain, launch.arguments)),
        buffers=tuple(buffer.tobytes() for buffer in launch.buffers),
        symbols={name: content.tobytes() for name, content in launch.symbols.items()},
        shared_bytes=int(launch.shared_bytes),
        count=launch.count,
        repeats=launch.repeats,
        instruction_limit=launch.instruction_limit,
        contrary=launch.contrary,
        strict_masks=launch.strict_masks,
    )


def _plain(sizes: Dim3) -> Dim3:
    x, y, z = sizes
    return int(x), int(y), int(z)
