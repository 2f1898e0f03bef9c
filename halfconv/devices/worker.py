"""The process in which kernels run, so that no crash of theirs reaches the caller.

It writes an `Identity` or a `DeviceError`. Then, for each `(code, request)` it reads, it writes a `Reply`
or an exception. `code` is None when it is the same as last time. With no request, OpenCL code is only built.
"""

import os
import pickle
import resource
import sys
import threading
import time
from typing import Any, BinaryIO

from halfconv.devices.interface import Code, CompileError, DeviceError, KernelFault
from halfconv.devices.requests import Backend


def serve(language: str, kind: str, parent: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # A kernel's printf must not get among the replies.
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    try:
        backend: Any = _backend(language, kind)
    except DeviceError as error:
        _send(replies, error)
        return
    _send(replies, backend.identity)
    code: Code = ""
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        new_code, request = pickle.load(sys.stdin.buffer)
        code = code if new_code is None else new_code
        try:
            _send(replies, backend.run(code, request) if request else backend.build(code))
        except (CompileError, DeviceError, KernelFault) as error:
            _send(replies, error)
        except Exception as error:
            _send(replies, DeviceError(f"the {backend.identity.kind} device failed: {error!r}"))


def _backend(language: str, kind: str) -> Backend:
    if language == "opencl":
        from halfconv.devices.opencl.backend import OpenClBackend

        return OpenClBackend(kind)
    if kind != "cpu":
        from halfconv.devices.gpu import GpuBackend

        try:
            return GpuBackend()
        except DeviceError:
            if kind == "gpu":
                raise
    from halfconv.devices.cpu.backend import CpuBackend

    return CpuBackend()


def _send(replies: BinaryIO, message: object) -> None:
    pickle.dump(message, replies, pickle.HIGHEST_PROTOCOL)
    replies.flush()


def _exit_with(parent: int) -> None:
    """A running kernel reads no input, so the closing of the pipe alone would not stop it."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)
