"""The CPU device behind a running program. runtime/connection.cpp starts it, and it ends with the program.

A request is an operation, some 64-bit words and a text. A reply is CUDA's error code, some words, what a
kernel printed, and what to say on stderr.
"""

import gc
import itertools
import math
import os
import re
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from halfconv.devices.cpu.engine import Library, Module
from halfconv.devices.interface import DeviceError, Dim3, KernelFault
from halfconv.devices.names import short_name
from halfconv.devices.ptx_syntax import Function, parse_variables
from halfconv.devices.requests import MOST_THREADS, check_geometry
from halfconv.diagnostics import Diagnostic, Severity, Span, as_refusal
from halfconv.programs import journal
from halfconv.programs.arena import Arena
from halfconv.programs.linking import linked

# From cudaError.
_INVALID_VALUE, _MEMORY_ALLOCATION, _INVALID_CONFIGURATION, _INVALID_SYMBOL = 1, 2, 9, 13
_FAULT_CODES = {"out-of-bounds": 700, "assertion": 710, "misaligned": 716}
_LAUNCH_FAILURE = 719

_STOP = 2**64 - 1  # In place of an error code, this ends the program.
_NO_LIMIT = 1 << 62  # Only the user knows how long is too long, and says so with --timeout.
_TRY_A_GPU = "the program was stopped; run it on a GPU"


@dataclass(frozen=True)
class _Reply:
    error: int = 0
    words: Sequence[int] = ()
    printed: bytes = b""
    said: str = ""


@dataclass(frozen=True)
class _Kernel:
    module: Module
    signature: Function
    name: str
    unread_axes: tuple[int, ...]  # Of threadIdx.

    def has_twins(self, block: Dim3) -> bool:
        """Threads that cannot tell each other apart race on all that they update.

        A GPU runs them nearly in step, so that `x[i] += y` counts once, and real programs rest on that.
        """
        return any(block[axis] > 1 for axis in self.unread_axes)


def serve(channel: int, arena: int) -> None:
    server = _Server(Arena(arena))
    threading.Thread(target=server.note_long_launches, daemon=True).start()
    gc.freeze()
    with suppress(ConnectionError), open(channel, "rb") as requests, open(os.dup(channel), "wb") as replies:
        while head := requests.read(24):
            operation, count, length = struct.unpack("3Q", head)
            words = struct.unpack(f"{count}Q", requests.read(8 * count))
            reply = server.answer(operation, words, requests.read(length))
            said = os.fsencode(reply.said)
            sizes = len(reply.words), len(reply.printed), len(said)
            replies.write(struct.pack(f"{4 + sizes[0]}Q", reply.error, *sizes, *reply.words))
            replies.write(reply.printed + said)
            replies.flush()
    os._exit(0)


def _integers(entry: Function, arguments: Sequence[bytes]) -> list[int | None]:
    """None for a float or a struct. PTX does not tell a pointer from an integer, or say which have signs."""
    return [
        int.from_bytes(value, "little", signed=True) if one.type not in ("f32", "f64", "b8") else None
        for one, value in zip(entry.parameters, arguments, strict=True)
    ]


class _Server:
    def __init__(self, memory: Arena) -> None:
        self._memory = memory
        self._modules: dict[int, Module] = {}
        self._kernels: dict[int, _Kernel] = {}
        self._allocations = itertools.count(1)
        self._warned: set[str] = set()
        self._running: _Kernel | None = None
        self._requests = 0
        self._counting = bool(os.environ["HALFCONV_PROFILE"])
        self._journal = os.open(os.environ["HALFCONV_JOURNAL"], os.O_WRONLY | os.O_APPEND)
        self._operations: list[Callable[..., _Reply]] = [  # In the order of runtime.h.
            self._allocate,
            self._free,
            self._load,
            self._describe,
            self._variable,
            self._launch,
            self._reset,
            self._refuse,
        ]

    def answer(self, operation: int, words: Sequence[int], text: bytes) -> _Reply:
        self._requests += 1
        try:
            return self._operations[operation](text, *words)
        except DeviceError as error:
            return self._stop("unsupported-kernel", f"{error}; {_TRY_A_GPU}")
        except Exception as error:
            return self._stop("internal-error", as_refusal(error, Span("")).reason)
        finally:
            self._running = None

    def note_long_launches(self) -> None:
        """So that a timeout can name the kernel, at no cost to short launches."""
        noted = None
        while True:
            request = self._requests
            time.sleep(0.1)
            kernel = self._running if request == self._requests else None
            if kernel is not noted:
                os.write(self._journal, journal.running_line(kernel.name if kernel else None))
                noted = kernel

    def _say(self, severity: Severity, name: str, message: str) -> str:
        problem = Diagnostic(severity, name, None, message)
        os.write(self._journal, journal.problem_line(problem))
        return f"{problem}\n"

    def _stop(self, name: str, message: str) -> _Reply:
        return _Reply(_STOP, said=self._say("error", name, message))

    def _refuse(self, what: bytes) -> _Reply:
        return self._stop(
            "unsupported-call", f"the CPU device does not support {what.decode()}; {_TRY_A_GPU}"
        )

    def _allocate(self, kind: bytes, size: int, for_host: int) -> _Reply:
        name = f"allocation {next(self._allocations)} ({kind.decode()} memory)"
        try:
            return _Reply(words=self._memory.placement(self._memory.allocate(size, name, bool(for_host))))
        except DeviceError:
            return _Reply(_MEMORY_ALLOCATION)

    def _free(self, _: bytes, address: int) -> _Reply:
        self._memory.free(address)
        return _Reply()

    def _reset(self, _: bytes) -> _Reply:
        for module in self._modules.values():
            module.reset()
        return _Reply()

    def _load(self, texts: bytes) -> _Reply:
        ptx = linked(texts.decode(errors="replace").split("\0")[:-1])
        self._modules[len(self._modules) + 1] = Module(Library(ptx), self._memory)
        return _Reply(words=[len(self._modules)])

    def _variable(self, text: bytes, number: int) -> _Reply:
        module, name = self._modules[number], text.decode()
        if name not in module.library.ptx.variables:
            return _Reply(_INVALID_SYMBOL)
        variable = module.library.ptx.variable(name)
        return _Reply(words=[*self._memory.placement(module.address(name)), variable.size, variable.managed])

    def _describe(self, names: bytes, number: int) -> _Reply:
        module = self._modules[number]
        entry, demangled = names.decode().split("\n")
        name, ptx = short_name(demangled), module.library.ptx
        if entry not in ptx.entries:
            raise DeviceError(f"the kernel {name} was built without plain PTX, which the CPU device needs")
        signature = ptx.signature(entry)
        used = ptx.text_used_by(entry)
        unread = tuple(index for index, axis in enumerate("xyz") if f"%tid.{axis}" not in used)
        self._kernels[len(self._kernels) + 1] = _Kernel(module, signature, name, unread)
        words = [len(self._kernels), math.prod(signature.tunings.get("maxntid", [MOST_THREADS]))]
        for space in ("shared", "local"):
            declarations = re.findall(rf"(?<!\S)\.{space}\s[^;]*;", used)
            words.append(sum(variable.size for text in declarations for variable in parse_variables(text)))
        offset = 0
        for parameter in signature.parameters:
            offset += -offset % parameter.alignment
            words += [offset, parameter.size]
            offset += parameter.size
        return _Reply(words=words)

    def _launch(self, packed: bytes, number: int, *geometry: int) -> _Reply:
        kernel = self._running = self._kernels[number]
        gx, gy, gz, bx, by, bz, shared, most_shared = geometry
        grid, block = (gx, gy, gz), (bx, by, bz)
        try:
            check_geometry(kernel.signature, grid, block)
        except DeviceError as error:
            cause = str(error).replace(kernel.signature.name, kernel.name)
            return self._not_launched(kernel, _INVALID_CONFIGURATION, cause)
        if shared > most_shared:
            cause = f"it may have {most_shared} bytes of dynamic shared memory, not {shared}"
            return self._not_launched(kernel, _INVALID_VALUE, cause)
        ends = itertools.accumulate((parameter.size for parameter in kernel.signature.parameters), initial=0)
        arguments = [packed[start:end] for start, end in itertools.pairwise(ends)]
        try:
            run = kernel.module.launch(
                kernel.signature.name,
                grid,
                block,
                arguments,
                shared_bytes=shared,
                count=self._counting or kernel.has_twins(block),  # Counting keeps a block in step.
                instruction_limit=_NO_LIMIT,
                optimised=True,  # A quick try would have to put back memory that the host shares.
            )
        except KernelFault as fault:
            said = self._say("error", "kernel-fault", f"the kernel {kernel.name} faulted: {fault}")
            return _Reply(0, [_FAULT_CODES.get(fault.kind, _LAUNCH_FAILURE)], fault.output, said)
        except DeviceError as error:
            raise DeviceError(f"cannot run the kernel {kernel.name}: {error}") from None
        if self._counting and run.counts:
            named = {"kernel": kernel.name, "entry": kernel.signature.name, "grid": grid, "block": block}
            given = {"shared_bytes": shared, "arguments": _integers(kernel.signature, arguments)}
            os.write(self._journal, journal.launch_line(named | given | asdict(run.counts)))
        return _Reply(printed=run.output)

    def _not_launched(self, kernel: _Kernel, error: int, cause: str) -> _Reply:
        if kernel.name in self._warned:
            return _Reply(error)
        self._warned.add(kernel.name)
        message = f"the kernel {kernel.name} was not launched: {cause}"
        return _Reply(error, said=self._say("warning", "invalid-launch", message))
