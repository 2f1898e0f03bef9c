"""A compiled kernel that takes arrays."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from halfconv.arguments import (
    Allocation,
    allocations_for,
    as_numbers,
    as_struct,
    by_member,
    by_value,
    dim3,
    download,
    from_bytes,
    holds_numbers,
)
from halfconv.attempt import Attempt
from halfconv.conversion import Conversion, open_device_or_fail
from halfconv.devices.interface import (
    Address,
    CompileError,
    DeviceError,
    KernelFault,
    Launch,
    Outcome,
)
from halfconv.diagnostics import Error, listed
from halfconv.frontend.parameters import is_all_leaves
from halfconv.ir.nodes import Symbol
from halfconv.ir.types import Pointer, count_of, vector_of
from halfconv.lookup import find_kernel
from halfconv.plan import narrow_format
from halfconv.resident import Resident
from halfconv.tensors import OnGpu, as_array
from halfconv.validate.arrays import Array, dtype_of, is_handle
from halfconv.validate.batch import architecture_for
from halfconv.validate.module import (
    Module,
    best_entry,
    grouped,
    module_source,
    qualified,
    uninitialised_variables,
)
from halfconv.validate.opencl import program_source


class Seconds(NamedTuple):
    original: float
    converted: float


class _Call(NamedTuple):
    pairs: list[tuple[Symbol, Any]]  # For each of the kernel's inputs.
    contents: dict[Symbol, bytes]  # Of the structs that were given whole.
    allocations: list[Allocation]

    @property
    def is_on_gpu(self) -> bool:
        return any(isinstance(array, OnGpu) for one in self.allocations for _, array in one.views)


class LoadedKernel:
    def __init__(self, conversion: Conversion, name: str, device: str, converted: bool = True) -> None:
        options = conversion.options
        attempt = find_kernel(conversion.attempts, name)
        attempt = attempt if converted else Attempt(attempt.program, attempt.kernel, attempt.planner)
        self._original = cache(lambda: LoadedKernel(conversion, name, device, converted=False))
        program = attempt.program
        self.kernel, self.emitted = attempt.kernel, attempt.emitted
        self._scales = attempt.plan.scales if attempt.plan and attempt.emitted else {}
        self.parameters = self.emitted.parameters if self.emitted else self.kernel.parameters
        self.inputs = self.emitted.inputs if self.emitted else self.kernel.inputs
        self.written = (
            {buffer.name for buffer in attempt.planner.buffers.written} if attempt.planner else None
        )
        if unset := [symbol.name for symbol in uninitialised_variables(program, self.kernel)]:
            raise Error(
                "cannot-load", self.kernel.span, f"{name} reads {listed(unset)}, which only host code can set"
            )
        self.is_opencl = options.language == "opencl"
        if self.is_opencl and (handles := [one.name for one in self.kernel.inputs if is_handle(one)]):
            message = f"{name} takes an image or a sampler in {listed(handles)}; launch it with PyOpenCL"
            raise Error("cannot-load", self.kernel.span, message)
        self.device = open_device_or_fail(replace(options, device=device).device, options.language)
        narrow, arch = narrow_format(options.storage), architecture_for(self.device, options.arch)
        kernels = [(self.kernel, self.emitted)]
        self._for_gpu = cache(
            lambda own: module_source(program, kernels, narrow).compile(options.arch or own)
        )
        try:
            self.module: Module = (
                program_source(program, kernels, narrow).build(self.device)
                if self.is_opencl
                else module_source(program, kernels, narrow).compile(arch)
            )
        except (CompileError, DeviceError) as error:
            compiler = self.device.name if self.is_opencl else "NVRTC"
            cause = error.first_error if isinstance(error, CompileError) else error
            raise Error("cannot-load", self.kernel.span, f"{compiler} rejects {name}: {cause}") from None
        if self._entry not in self.module.names:
            raise Error(
                "cannot-load", self.kernel.span, f"the branch with {name} is not for {self.device.name}"
            )

    @property
    def _entry(self) -> str:
        return qualified(self.kernel, self.emitted.scalar_name if self.emitted else self.kernel.name)

    def __call__(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        arguments: Sequence[Any],
        shared_mem: int = 0,
        offset: int | Sequence[int] = 0,
    ) -> None:
        """`shared_mem` is CUDA's dynamic shared memory, in bytes, and `offset` OpenCL's global offset."""
        settings, call = self._settings(shared_mem, offset), self._call(arguments)
        if not call.is_on_gpu:
            self.run(grid, block, arguments, **settings)
            return
        if self.is_opencl:
            raise TypeError("an OpenCL kernel takes no array that is on a CUDA GPU")
        written = {one.name for one in self.inputs if self._is_written(one)}
        try:
            resident = Resident(call.allocations, self._scales)
            module, nowhere = self._for_gpu(resident.gpu.arch), (np.empty(0),)
            resident.run(lambda at: self._entries(module, grid, block, call, at, nowhere, settings), written)
        except (CompileError, DeviceError) as fault:
            raise Error("kernel-fault", self.kernel.span, f"{self.kernel.name}: {fault}") from None

    def time(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        arguments: Sequence[Any],
        shared_mem: int = 0,
        offset: int | Sequence[int] = 0,
        repeats: int = 10,
    ) -> Seconds:
        """The median time of the original kernel and of its conversion. The arrays stay as they are."""
        if not self.is_opencl and self.device.kind != "gpu":
            raise Error("no-device", None, "CUDA is only emulated on the CPU, so its times mean nothing")
        if operator.index(repeats) < 1:
            raise ValueError(f"repeats must be positive, not {repeats}")
        settings = self._settings(shared_mem, offset) | {"repeats": repeats}
        return Seconds(*(one.seconds(grid, block, arguments, settings) for one in (self._original(), self)))

    def seconds(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        arguments: Sequence[Any],
        settings: dict[str, Any],
    ) -> float:
        """Of this version alone. `settings` are fields of `Launch`."""
        return self._outcome(self._launch(grid, block, arguments, settings)[0]).seconds or 0

    def _settings(self, shared_mem: int, offset: int | Sequence[int]) -> dict[str, Any]:
        if operator.index(shared_mem) < 0:
            raise ValueError(f"shared_mem is a number of bytes, which {shared_mem} is not")
        if shared_mem and self.is_opencl:
            raise ValueError("OpenCL has no shared_mem; give each __local parameter its number of bytes")
        if np.any(offset) and not self.is_opencl:
            raise ValueError("CUDA has no global offset")
        return {"shared_bytes": operator.index(shared_mem), "offset": dim3(offset, least=0)}

    def run(
        self, grid: int | Sequence[int], block: int | Sequence[int], arguments: Sequence[Any], **settings: Any
    ) -> Outcome:
        """`settings` are fields of `Launch`."""
        launch, allocations = self._launch(grid, block, arguments, settings)
        outcome = self._outcome(launch)
        for allocation, before, after in zip(allocations, launch.buffers, outcome.buffers, strict=True):
            for symbol, array in allocation.views:
                if self._is_written(symbol):
                    place = allocation.slice_of(array)
                    download(symbol, array, before[place], after[place], self._scales.get(symbol.name, 0))
        return outcome

    def _outcome(self, launch: Launch) -> Outcome:
        try:
            return self.device.run(launch)
        except (KernelFault, DeviceError) as fault:
            raise Error("kernel-fault", self.kernel.span, f"{self.kernel.name}: {fault}") from None

    def _launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        arguments: Sequence[Any],
        settings: dict[str, Any],
    ) -> tuple[Launch, list[Allocation]]:
        call = self._call(arguments)
        if call.is_on_gpu:
            raise TypeError("only arrays on the host can be timed; time a call with your library's events")
        buffers = tuple(allocation.upload(self._scales) for allocation in call.allocations)
        addresses = {
            symbol: Address(position, allocation.slice_of(array).start * buffers[position].itemsize)
            for position, allocation in enumerate(call.allocations)
            for symbol, array in allocation.views
        }
        return self._entries(self.module, grid, block, call, addresses, buffers, settings)[
            0
        ], call.allocations

    def _entries(
        self,
        module: Module,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        call: _Call,
        addresses: Mapping[Symbol, Address],
        buffers: tuple[Array, ...],
        settings: dict[str, Any],
    ) -> list[Launch]:
        """The launcher's choice, and then the scalar entry."""
        values = tuple(addresses.get(symbol) or by_value(symbol, value) for symbol, value in call.pairs)
        geometry, dimensions = (dim3(grid), dim3(block)), max(np.size(grid), np.size(block))
        entry = module.names[self._entry]
        launch = Launch(module.code, entry, *geometry, values, buffers, dimensions=dimensions, **settings)
        best = best_entry(launch, module, self.kernel, self.emitted)
        return [grouped(one, self.kernel, call.contents) for one in (best, launch)]

    def _call(self, arguments: Sequence[Any]) -> _Call:
        if len(arguments) != len(self.parameters):
            names = ", ".join(symbol.name for symbol in self.parameters)
            raise TypeError(
                f"{self.kernel.name} takes {len(self.parameters)} arguments ({names}), not {len(arguments)}"
            )
        declared = dict(zip(self.kernel.parameters, arguments, strict=True))
        declared |= {one: as_struct(value) for one, value in declared.items() if one in self.kernel.records}
        given = [value for symbol, whole in declared.items() for value in self._members(symbol, whole)]
        pairs = list(zip(self.inputs, given, strict=True))
        contents = {
            symbol: value.tobytes() for symbol, value in declared.items() if isinstance(value, np.void)
        }
        allocations = allocations_for(
            [
                (symbol, self._array(symbol, value))
                for symbol, value in pairs
                if isinstance(symbol.type, Pointer) and value is not None
            ]
        )
        return _Call(pairs, contents, allocations)

    def _members(self, parameter: Symbol, value: Any) -> list[Any]:
        """One value for each of the kernel's inputs that `parameter` stands for."""
        record = self.kernel.records.get(parameter)
        if record is None:
            return [value]
        if isinstance(value, np.void):
            return from_bytes(parameter.name, record, value.tobytes()) if parameter.name else []
        if not self.kernel.function and not is_all_leaves(record):  # It may read a member that has no value.
            raise TypeError(f"{parameter.name} must be a NumPy scalar with the layout of its type")
        return list(by_member(parameter.name, record, value)) if parameter.name else []

    def _is_written(self, symbol: Symbol) -> bool:
        is_const = isinstance(symbol.type, Pointer) and symbol.type.const
        return not is_const if self.written is None else symbol.name in self.written

    def _array(self, symbol: Symbol, value: Any) -> Array:
        assert isinstance(symbol.type, Pointer)
        if not isinstance(value := as_array(value), np.ndarray):
            raise TypeError(
                f"{symbol.name} must be a NumPy array, or one of CuPy or PyTorch, not {type(value).__name__}"
            )
        if not value.flags.c_contiguous or (self._is_written(symbol) and not value.flags.writeable):
            raise ValueError(f"{symbol.name} must be C-contiguous, and writable if the kernel writes it")
        if not holds_numbers(symbol):
            return value
        vector = vector_of(symbol.type)
        if vector and value.shape[1:][-1:] == (len(vector.members),) != (count_of(symbol.type.element),):
            raise ValueError(f"{symbol.name} has rows of three, and each of its vectors takes four numbers")
        original = next(one for one in self.kernel.inputs if one.name == symbol.name)
        allowed = list(dict.fromkeys([dtype_of(original.type), dtype_of(symbol.type)]))
        numbers = as_numbers(value) if count_of(symbol.type.element) > 1 else value
        if numbers.dtype not in allowed:
            raise TypeError(f"{symbol.name} must hold {' or '.join(map(str, allowed))}, not {value.dtype}")
        return numbers
