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
    Code,
    Device,
    DeviceError,
    Dim3,
    Entry,
    Identity,
    KernelFault,
    Launch,
    Local,
    OpenClSource,
    Outcome,
    Struct,
)
from halfconv.devices.opencl.platforms import SETTINGS, cache_settings
from halfconv.devices.requests import Plain, Reply, Request

_BOOTSTRAP = """
import sys
language, kind, parent, *sys.path[:] = sys.argv[1:]
from halfconv.devices.worker import serve
serve(language, kind, int(parent))
"""

Settings = tuple[tuple[str, str | None], ...]  # Environment variables, each with its value if it has one.


def open_device(kind: Literal["auto", "gpu", "cpu"], language: str = "cuda") -> Device:
    """The process's one device of this kind, for this language.

    Returns while the worker is still starting, except that "gpu" waits to hear that there is one.
    """
    if kind not in ("auto", "gpu", "cpu"):
        raise DeviceError(f"there is no device called {kind}; choose auto, gpu or cpu")
    if language == "opencl":
        device = _shared(kind, language, tuple((name, os.environ.get(name)) for name in SETTINGS))
    else:
        device = _shared("cpu" if kind == "auto" and find_spec("cupy") is None else kind)
    if kind == "gpu":
        device.identify()
    return device


@functools.cache
def _shared(kind: str, language: str = "cuda", settings: Settings = ()) -> "WorkerDevice":
    device = WorkerDevice(kind, language, settings)
    atexit.register(device.close)
    return device


class WorkerDevice:
    def __init__(self, kind: str, language: str = "cuda", settings: Settings = ()) -> None:
        self._wanted, self._language, self._settings = kind, language, settings
        self._lock = threading.RLock()
        self._identity = Identity("cpu", "cpu", None) if (kind, language) == ("cpu", "cuda") else None
        self._worker: _Worker | None = _Worker(language, kind, settings)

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
    def has_half(self) -> bool:
        return self.identify().has_half

    @property
    def process_id(self) -> int:
        """The worker's, once it is ready."""
        with self._lock:
            return self._ready().process.pid

    def identify(self) -> Identity:
        with self._lock:
            self._identity = self._identity or self._ready().identify()
            return self._identity

    def build(self, source: OpenClSource) -> dict[str, Entry]:
        entries: dict[str, Entry] = self._exchange(source, None)
        return entries

    def run(self, launch: Launch) -> Outcome:
        reply: Reply = self._exchange(launch.code, _request(launch))
        buffers = tuple(
            np.frombuffer(content, np.uint8).copy().view(old.dtype).reshape(old.shape)
            for content, old in zip(reply.buffers, launch.buffers, strict=True)
        )
        return Outcome(buffers, reply.counts, reply.seconds, reply.tallies)

    def _exchange(self, code: Code, request: Request | None) -> Any:
        if isinstance(code, OpenClSource) != (self._language == "opencl"):
            raise DeviceError(f"this device was opened for {self._language}, and the code is not for that")
        with self._lock:
            worker = self._ready()
            try:
                reply = worker.exchange(code, request)
            except BaseException:  # A crash, or Ctrl-C with the kernel still running.
                self.close()
                raise
            if isinstance(reply, Exception):
                if isinstance(reply, KernelFault) and (self.kind, self._language) != ("cpu", "cuda"):
                    self.close()  # The context is poisoned, or still busy.
                raise reply
        return reply

    def close(self) -> None:
        """Ends the worker. The next launch starts another."""
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.stop()

    def _ready(self) -> "_Worker":
        if self._worker is None or not self._worker.usable():
            self.close()
            kind = self._identity.kind if self._identity else self._wanted
            self._worker = _Worker(self._language, kind, self._settings)
        try:
            self._worker.identify()
        except BaseException:
            self.close()
            raise
        return self._worker


class _Worker:
    def __init__(self, language: str, kind: str, settings: Settings) -> None:
        self._owner = os.getpid()
        self._identity: Identity | None = None
        self._code: Code | None = None
        variables = {**os.environ, **dict(settings), "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": ""}
        try:
            variables |= cache_settings(os.environ) if language == "opencl" else {}
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the worker.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, language, kind, str(self._owner), *import_path()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env={name: value for name, value in variables.items() if value is not None},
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

    def exchange(self, code: Code, request: Request | None) -> Any:
        assert self.process.stdin is not None
        try:
            message = (None if code == self._code else code, request)
            pickle.dump(message, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
            self._code = code
            return self._receive()
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            cause = self._cause_of_death()
            if request is None:
                raise DeviceError(f"the device's compiler crashed: {cause}") from None
            if isinstance(code, OpenClSource) and -self.process.returncode in (signal.SIGSEGV, signal.SIGBUS):
                raise KernelFault(f"out-of-bounds or misaligned access: {cause.partition(';')[0]}") from None
            # LLVM aborts on code it cannot compile, and Python exits: neither is the kernel's doing.
            ours = self.process.returncode >= 0 or self.process.returncode == -signal.SIGABRT
            kind = DeviceError if ours else KernelFault
            raise kind(f"the device's process died running {request.entry}: {cause}") from None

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

    def plain(argument: object) -> Plain:
        if isinstance(argument, Local):
            return argument
        if isinstance(argument, Address):
            return address(argument)
        if isinstance(argument, Struct):
            return Struct(argument.content, tuple((offset, address(at)) for offset, at in argument.addresses))
        if not isinstance(argument, np.generic):
            raise DeviceError(f"the argument {argument!r} is neither a NumPy scalar nor an Address")
        return np.asarray(argument).tobytes()

    if launch.shared_bytes < 0:
        raise DeviceError(f"a launch cannot have {launch.shared_bytes} bytes of shared memory")
    axes = zip(launch.grid, launch.block, launch.offset, strict=True)
    used = max((count for count, axis in enumerate(axes, 1) if axis != (1, 1, 0)), default=1)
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
        offset=_plain(launch.offset),
        any_block=launch.any_block,
        dimensions=max(used, launch.dimensions or 1),
        time_limit=launch.time_limit,
        item_sizes=tuple(buffer.itemsize for buffer in launch.buffers),
        sample=tuple(map(_plain, launch.sample)),
    )


def _plain(sizes: Dim3) -> Dim3:
    x, y, z = sizes
    return int(x), int(y), int(z)
