"""Runs PTX in this process, on memory that lasts from one launch to the next.

    memory = Memory()
    module = Module(Library(ptx), memory)
    x = memory.allocate(1024, "x")
    module.launch("scale", (1, 1, 1), (256, 1, 1), [x.to_bytes(8, "little")])
    memory.view(x, 1024)

One launch at a time may use a Memory.
"""

import ctypes
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from halfconv.devices.cpu import faults, jit
from halfconv.devices.cpu.layout import Context, Counting, Fault, Shape
from halfconv.devices.cpu.memory import Memory
from halfconv.devices.cpu.printing import formatted
from halfconv.devices.cpu.thread import literal_bits
from halfconv.devices.interface import Counts, DeviceError, Dim3, Tally
from halfconv.devices.ptx_module import PtxModule
from halfconv.devices.ptx_syntax import TYPE_BITS, Brackets, Group, Name
from halfconv.devices.requests import check_arguments, check_geometry

# With no limit given, this many instructions are allowed to each thread, or to each block if threads
# pause for each other. A runaway loop meets that in seconds, however large the grid may be.
THREAD_ALLOWANCE = 1_000_000_000
BLOCK_ALLOWANCE = 2_000_000_000
MOST_SHARED_BYTES = 227 * 1024  # What the most generous GPUs give a block.
_UNLIMITED = 1 << 62

# The quick build runs until it has taken about as long as optimising would. If that does not finish
# the launch, memory is put back and the optimised build starts again.
_QUICK_INSTRUCTIONS = 10_000_000
_QUICK_INSTRUCTIONS_PER_LINE = 50_000
_MOST_BYTES_TO_PUT_BACK = 64 << 20

_Printer = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_uint64, ctypes.c_uint64)
_MOST_OUTPUT_BYTES = 16 << 20


@dataclass(frozen=True)
class Run:
    counts: Counts | None
    seconds: float
    output: bytes  # What the kernel printed.


class Library:
    """A module's code, compiled entry by entry as it is launched."""

    def __init__(self, ptx: str, target: jit.Target | None = None) -> None:
        self.ptx = PtxModule(ptx)
        self._target = target or jit.host()
        self._kernels: dict[tuple[str, Counting], jit.Kernel] = {}

    def kernel(self, entry: str, counting: Counting) -> jit.Kernel:
        if (entry, counting) not in self._kernels:
            self._kernels[entry, counting] = jit.Kernel(self.ptx, entry, counting, self._target)
        return self._kernels[entry, counting]


class Module:
    """A library with its own copy of the variables."""

    def __init__(self, library: Library, memory: Memory) -> None:
        self.library = library
        self.memory = memory
        self._addresses: dict[str, int] = {}

    def address(self, name: str) -> int:
        """That of a __device__ or __constant__ variable, which is allocated when first asked for."""
        if name not in self._addresses:
            variable = self.library.ptx.variable(name)
            if variable.external or variable.space not in ("global", "const"):
                raise DeviceError(f"the PTX does not define {name} in global or constant memory")
            self._addresses[name] = self.memory.allocate(
                variable.size, f"the variable {name}", variable.managed
            )
            self._initialise(name)
        return self._addresses[name]

    def reset(self) -> None:
        """Gives the variables their first values again."""
        for name in list(self._addresses):
            self.memory.view(self._addresses[name], self.library.ptx.variable(name).size)[:] = 0
            self._initialise(name)

    def _initialise(self, name: str) -> None:
        variable = self.library.ptx.variable(name)
        width = TYPE_BITS[variable.type] // 8
        content = bytearray()
        for item in variable.initializer:
            assert not isinstance(item, Brackets | Group)
            bits = self._pointer(item) if isinstance(item, Name) else literal_bits(item, variable.type)
            content += (bits % 256**width).to_bytes(width, "little")
        self.memory.write(self._addresses[name], bytes(content))

    def _pointer(self, name: Name) -> int:
        """A pointer to a function is null: any kernel that calls through one is refused anyway."""
        return self.address(name.text) + name.offset if name.text in self.library.ptx.variables else 0

    def launch(
        self,
        entry: str,
        grid: Dim3,
        block: Dim3,
        arguments: Sequence[bytes],
        *,
        shared_bytes: int = 0,
        count: bool = False,
        instruction_limit: int | None = None,
        contrary: bool = False,
        strict_masks: bool = False,
        optimised: bool | None = None,
    ) -> Run:
        """`optimised` forces the choice of build. Both give the same results."""
        kernel = self._kernel(entry, grid, block, arguments, Counting(count))
        launch = _Launch(
            self, grid, block, arguments, shared_bytes, count, instruction_limit, contrary, strict_masks
        )
        if optimised is not None:
            return launch.run(kernel.program(optimised))
        budget = _QUICK_INSTRUCTIONS + _QUICK_INSTRUCTIONS_PER_LINE * kernel.length
        plainly_long = launch.threads * min(kernel.length, 20) > budget
        held = sum(content.size for content in self.memory.contents())
        if not (plainly_long or held > _MOST_BYTES_TO_PUT_BACK or kernel.has_optimised()):
            program = kernel.program(optimised=False)
            for name in program.shape.variables:
                self.address(name)
            saved = [(content, content.copy()) for content in self.memory.contents()]
            try:
                return launch.run(program, budget)
            except _OverBudget:
                for content, copy in saved:
                    content[:] = copy
        return launch.run(kernel.program(optimised=True))

    def sample(
        self,
        entry: str,
        grid: Dim3,
        block: Dim3,
        arguments: Sequence[bytes],
        chosen: Sequence[Dim3],
        shared_bytes: int,
        instruction_limit: int | None,
    ) -> tuple[Tally, ...]:
        """Runs those blocks of the grid, each up to the limit."""
        kernel = self._kernel(entry, grid, block, arguments, Counting.SAMPLES)
        launch = _Launch(self, grid, block, arguments, shared_bytes, True, instruction_limit, False, False)
        program, tallies = kernel.program(kernel.has_optimised()), list[Tally]()
        for place in chosen:
            tallies.append(launch.tally(program, place))
            executed = sum(threads for threads, _ in tallies[-1].opcodes.values())
            if executed * (len(chosen) - len(tallies)) > _QUICK_INSTRUCTIONS_PER_LINE * kernel.length:
                program = kernel.program(optimised=True)
        return tuple(tallies)

    def _kernel(
        self, entry: str, grid: Dim3, block: Dim3, arguments: Sequence[bytes], counting: Counting
    ) -> jit.Kernel:
        signature = self.library.ptx.signature(entry)
        check_geometry(signature, grid, block)
        check_arguments(signature, [len(argument) for argument in arguments])
        return self.library.kernel(entry, counting)


class _OverBudget(Exception):
    """The quick build did not finish in the instructions it was given."""


@dataclass(frozen=True)
class _Launch:
    module: Module
    grid: Dim3
    block: Dim3
    arguments: Sequence[bytes]
    shared_bytes: int
    count: bool
    instruction_limit: int | None
    contrary: bool
    strict_masks: bool

    @property
    def threads(self) -> int:
        return math.prod(self.grid) * math.prod(self.block)

    def run(self, program: jit.Program, budget: int = _UNLIMITED) -> Run:
        output = bytearray()
        with self._prepared(program.shape, self._areas(program.shape), output) as context:
            limit, context.limit = context.limit, min(context.limit, budget)
            start = time.perf_counter()
            program.launch(context)
            seconds = time.perf_counter() - start
            if context.fault == Fault.RUNAWAY and budget < min(limit, context.instructions):
                raise _OverBudget
            if context.fault:
                raise faults.exception(context, self.module.memory, bytes(output))
        counts = Counts(
            self.threads,
            context.instructions,
            context.half2_instructions,
            context.global_accesses,
            context.global_bytes,
            context.global_sectors,
            context.bank_conflicts,
        )
        return Run(counts if self.count else None, seconds, bytes(output))

    def tally(self, program: jit.Program, place: Dim3) -> Tally:
        areas = self._areas(program.shape)
        with self._prepared(program.shape, areas, bytearray()) as context:
            context.first_x, context.first_y, context.first_z = place
            context.taken_x = context.taken_y = context.taken_z = 1
            program.launch(context)
            if context.fault not in (0, Fault.RUNAWAY):
                raise faults.exception(context, self.module.memory, b"")
        opcodes: dict[str, tuple[int, int]] = {}
        counted = areas["tallies"].view(np.uint64).reshape(-1, 2).tolist()
        for own, (threads, warps) in zip(program.shape.opcodes, counted, strict=True):
            for opcode in own if threads else ():
                earlier = opcodes.get(opcode, (0, 0))
                opcodes[opcode] = earlier[0] + threads, earlier[1] + warps
        counts = (getattr(context, field.name) for field in fields(Tally)[2:])
        return Tally(opcodes, not context.fault, *counts)

    @contextmanager
    def _prepared(
        self, shape: Shape, areas: dict[str, NDArray[np.uint8]], output: bytearray
    ) -> Iterator[Context]:
        memory = self.module.memory
        allowance = BLOCK_ALLOWANCE if shape.cooperative else THREAD_ALLOWANCE
        printer = _Printer(lambda template, arguments: _print(memory, template, arguments, output))
        with self._windows(shape, areas):
            yield Context(
                *self.grid,
                *self.block,
                threads=math.prod(self.block),
                slots=ctypes.addressof(memory.slots),
                printer=ctypes.cast(printer, ctypes.c_void_p).value,
                record_size=shape.record_size,
                shared_size=areas["shared"].size,
                dynamic_size=self.shared_bytes,
                contrary=self.contrary,
                strict_masks=self.strict_masks,
                limit=_UNLIMITED if self.instruction_limit is None else max(self.instruction_limit, 0),
                allowance=allowance if self.instruction_limit is None else _UNLIMITED,
                **{f"taken_{axis}": count for axis, count in zip("xyz", self.grid, strict=True)},
                **{name: area.ctypes.data for name, area in areas.items()},
            )

    def _areas(self, shape: Shape) -> dict[str, NDArray[np.uint8]]:
        """The memory behind each pointer in the context."""
        shared_size = shape.shared_size + self.shared_bytes
        if shared_size > MOST_SHARED_BYTES:
            raise DeviceError(
                f"a block may have {MOST_SHARED_BYTES} bytes of shared memory, not {shared_size}"
            )
        parameters = b""
        for offset, argument in zip(shape.parameter_offsets, self.arguments, strict=True):
            parameters = parameters.ljust(offset, b"\0") + argument
        addresses = [self.module.address(name) for name in shape.variables]
        resident = math.prod(self.block) if shape.cooperative else 1
        return {
            "parameters": np.frombuffer(bytearray(parameters), np.uint8),
            "variables": np.array(addresses, np.uint64).view(np.uint8),
            "records": np.zeros(resident * shape.record_size // 8, np.uint64).view(np.uint8),
            "frames": np.zeros(resident * shape.frame_size, np.uint8),
            "shared": np.zeros(shared_size, np.uint8),
            "tallies": np.zeros(2 * len(shape.opcodes), np.uint64).view(np.uint8),
        }

    @contextmanager
    def _windows(self, shape: Shape, areas: dict[str, NDArray[np.uint8]]) -> Iterator[None]:
        """Gives the kernel's own variables their slots, for the length of the launch."""
        memory = self.module.memory
        homes = {
            "shared": (areas["shared"], "the shared variable"),
            "dynamic": (areas["shared"][shape.shared_size :], "the dynamic shared array"),
            "parameters": (areas["parameters"], "the parameter"),
            "frame": (areas["frames"], "the local memory"),
        }
        addresses = []
        for window in shape.windows:
            area, kind = homes[window.area]
            content = area if window.area == "dynamic" else area[window.offset : window.offset + window.size]
            addresses.append(memory.attach(window.slot, content, f"{kind} {window.name}"))
        try:
            yield
        finally:
            for address in addresses:
                memory.free(address)


def _print(memory: Memory, template: int, arguments: int, output: bytearray) -> int:
    """As on a GPU, printf returns the number of arguments, or a negative number if it failed."""
    try:
        text, taken = formatted(memory, template, arguments)
    except (DeviceError, ValueError, OverflowError, MemoryError):
        return -1
    output += text[: max(_MOST_OUTPUT_BYTES - len(output), 0)]
    return taken
