"""A compiled kernel that takes NumPy arrays."""

import math
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from halfconv.analysis.buffers import holds_pointers
from halfconv.conversion import Conversion, open_device_or_fail
from halfconv.devices.interface import (
    Address,
    CompileError,
    DeviceError,
    Dim3,
    KernelFault,
    Launch,
    Local,
    Outcome,
)
from halfconv.diagnostics import Error, listed
from halfconv.frontend.parameters import is_all_leaves, leaves
from halfconv.frontend.records import Record
from halfconv.ir.nodes import Symbol
from halfconv.ir.types import Pointer, Scalar, count_of, innermost
from halfconv.lookup import find_kernel
from halfconv.plan import narrow_format
from halfconv.validate.arrays import Array, as_argument, dtype_of, is_handle, stored_as
from halfconv.validate.batch import architecture_for
from halfconv.validate.module import (
    Module,
    as_packed,
    by_name,
    grouped,
    module_source,
    qualified,
    takes,
    uninitialised_variables,
)
from halfconv.validate.opencl import program_source


@dataclass
class _Allocation:
    """Arrays that overlap on the host overlap on the device."""

    start: int
    end: int
    views: list[tuple[Symbol, Array]]

    def slice_of(self, array: Array) -> slice:
        first = (byte_bounds(array)[0] - self.start) // array.itemsize
        return slice(first, first + array.size)

    def upload(self) -> Array:
        symbol, first = self.views[0]
        values = np.empty(
            (self.end - self.start) // first.itemsize if first.size else 0, _device_dtype(symbol, first)
        )
        for other, array in self.views:
            if array.dtype != first.dtype or _device_dtype(other, array) != values.dtype:
                raise ValueError(
                    f"{symbol.name} and {other.name} overlap, but are stored in different formats"
                )
            stored = array.ravel() if array.dtype == values.dtype else stored_as(array.ravel(), other.type)
            values[self.slice_of(array)] = stored
            if stored.dtype != array.dtype and (lost := np.isinf(stored).sum() - np.isinf(array).sum()):
                warnings.warn(f"{lost} values of {other.name} overflow {stored.dtype}", RuntimeWarning, 4)
        return values


class LoadedKernel:
    def __init__(self, conversion: Conversion, name: str, device: str) -> None:
        options = conversion.options
        attempt = find_kernel(conversion.attempts, name)
        program = attempt.program
        self.kernel, self.emitted = attempt.kernel, attempt.emitted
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
        if operator.index(shared_mem) < 0:
            raise ValueError(f"shared_mem is a number of bytes, which {shared_mem} is not")
        if shared_mem and self.is_opencl:
            raise ValueError("OpenCL has no shared_mem; give each __local parameter its number of bytes")
        if np.any(offset) and not self.is_opencl:
            raise ValueError("CUDA has no global offset")
        self.run(
            grid, block, arguments, shared_bytes=operator.index(shared_mem), offset=_dim3(offset, least=0)
        )

    def run(
        self, grid: int | Sequence[int], block: int | Sequence[int], arguments: Sequence[Any], **settings: Any
    ) -> Outcome:
        """`settings` are fields of `Launch`."""
        if len(arguments) != len(self.parameters):
            names = ", ".join(symbol.name for symbol in self.parameters)
            raise TypeError(
                f"{self.kernel.name} takes {len(self.parameters)} arguments ({names}), not {len(arguments)}"
            )
        declared = dict(zip(self.kernel.parameters, arguments, strict=True))
        given = [value for symbol, whole in declared.items() for value in self._members(symbol, whole)]
        pairs = list(zip(self.inputs, given, strict=True))
        contents = {
            symbol: value.tobytes() for symbol, value in declared.items() if isinstance(value, np.void)
        }
        allocations = _allocations(
            [
                (symbol, self._array(symbol, value))
                for symbol, value in pairs
                if isinstance(symbol.type, Pointer) and value is not None
            ]
        )
        buffers = tuple(allocation.upload() for allocation in allocations)
        addresses = {
            symbol: Address(position, allocation.slice_of(array).start * buffers[position].itemsize)
            for position, allocation in enumerate(allocations)
            for symbol, array in allocation.views
        }
        values = tuple(addresses.get(symbol) or _scalar(symbol, value) for symbol, value in pairs)
        geometry, dimensions = (_dim3(grid), _dim3(block)), max(np.size(grid), np.size(block))
        entry = self.module.names[self._entry]
        launch = Launch(
            self.module.code, entry, *geometry, values, buffers, dimensions=dimensions, **settings
        )
        try:
            outcome = self.device.run(grouped(self._best_entry(launch), self.kernel, contents))
        except (KernelFault, DeviceError) as fault:
            raise Error("kernel-fault", self.kernel.span, f"{self.kernel.name}: {fault}") from None
        for allocation, before, after in zip(allocations, buffers, outcome.buffers, strict=True):
            for symbol, array in allocation.views:
                if self._is_written(symbol):
                    _download(
                        symbol, array, before[allocation.slice_of(array)], after[allocation.slice_of(array)]
                    )
        return outcome

    def _members(self, parameter: Symbol, value: Any) -> list[Any]:
        """One value for each of the kernel's inputs that `parameter` stands for."""
        record = self.kernel.records.get(parameter)
        if record is None:
            return [value]
        if isinstance(value, np.void):
            return _from_bytes(parameter.name, record, value.tobytes()) if parameter.name else []
        if not self.kernel.function and not is_all_leaves(record):  # It may read a member that has no value.
            raise TypeError(f"{parameter.name} must be a NumPy scalar with the layout of its type")
        return list(_by_member(parameter.name, record, value)) if parameter.name else []

    def _best_entry(self, launch: Launch) -> Launch:
        if not self.emitted or not self.emitted.launcher or not self.emitted.packed_name:
            return launch
        if any(launch.offset) or launch.any_block or not takes(self.module, launch):
            return launch
        if not self.emitted.launcher.accepts(launch.grid, launch.block, by_name(launch, self.inputs)):
            return launch
        entry = self.module.names[qualified(self.kernel, self.emitted.packed_name)]
        packed = as_packed(launch, entry, self.emitted)
        return packed if takes(self.module, packed) else launch

    def _is_written(self, symbol: Symbol) -> bool:
        is_const = isinstance(symbol.type, Pointer) and symbol.type.const
        return not is_const if self.written is None else symbol.name in self.written

    def _array(self, symbol: Symbol, value: Any) -> Array:
        assert isinstance(symbol.type, Pointer)
        if not isinstance(value, np.ndarray):
            raise TypeError(f"{symbol.name} must be a NumPy array, not {type(value).__name__}")
        if not value.flags.c_contiguous or (self._is_written(symbol) and not value.flags.writeable):
            raise ValueError(f"{symbol.name} must be C-contiguous, and writable if the kernel writes it")
        if not _holds_numbers(symbol):
            return value
        original = next(one for one in self.kernel.inputs if one.name == symbol.name)
        allowed = list(dict.fromkeys([dtype_of(original.type), dtype_of(symbol.type)]))
        numbers = _as_numbers(value) if count_of(symbol.type.element) > 1 else value
        if numbers.dtype not in allowed:
            raise TypeError(f"{symbol.name} must hold {' or '.join(map(str, allowed))}, not {value.dtype}")
        return numbers


def _device_dtype(symbol: Symbol, array: Array) -> np.dtype[Any]:
    return dtype_of(symbol.type) if _holds_numbers(symbol) else array.dtype


def _holds_numbers(buffer: Symbol) -> bool:
    """Of one type, whether alone or in vectors or rows."""
    return isinstance(innermost(buffer.type), Scalar) and not holds_pointers(buffer.type)


def _as_numbers(vectors: Array) -> Array:
    """A view of the members of a complex or a structured array, if they have one type and no padding."""
    if vectors.dtype.kind == "c":
        return vectors.reshape(-1).view(vectors.real.dtype)
    members = list(_member_dtypes(vectors.dtype))
    is_dense = len(set(members)) == 1 and len(members) * members[0].itemsize == vectors.itemsize
    return vectors.reshape(-1).view(members[0]) if is_dense else vectors


def _member_dtypes(dtype: np.dtype[Any]) -> Iterator[np.dtype[Any]]:
    if dtype.names:
        for name in dtype.names:
            yield from _member_dtypes(dtype[name])
    elif dtype.subdtype:
        yield from list(_member_dtypes(dtype.base)) * math.prod(dtype.shape)
    else:
        yield dtype


def _download(symbol: Symbol, array: Array, before: Array, after: Array) -> None:
    if after.dtype != array.dtype and (lost := (np.isfinite(before) & ~np.isfinite(after)).sum()):
        warnings.warn(
            f"{lost} values of {symbol.name} came back infinite or NaN in {after.dtype}", RuntimeWarning, 4
        )
    array[...] = after.reshape(array.shape)


def _allocations(arrays: list[tuple[Symbol, Array]]) -> list[_Allocation]:
    result: list[_Allocation] = []
    for symbol, array in sorted(arrays, key=lambda pair: byte_bounds(pair[1])):
        start = byte_bounds(array)[0]
        if result and start < result[-1].end:
            result[-1].end = max(result[-1].end, start + array.nbytes)
        else:
            result.append(_Allocation(start, start + array.nbytes, []))
        result[-1].views.append((symbol, array))
    return result


def _scalar(symbol: Symbol, value: Any) -> np.generic | Local:
    if symbol.space == "shared":
        return _local(symbol, value)
    if isinstance(symbol.type, Pointer):
        return np.uint64(0)
    if symbol.space == "table":
        return _table(symbol, value)
    if not isinstance(symbol.type, Scalar):
        if not isinstance(value, np.generic):
            raise TypeError(f"{symbol.name} must be a NumPy scalar with the layout of its type")
        return value
    dtype = dtype_of(symbol.type)
    try:
        result: np.generic = dtype.type(float(value) if dtype.kind in "fb" else operator.index(value))
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{symbol.name} must be a {symbol.type.name}, which {value!r} is not") from None
    return result


def _local(symbol: Symbol, value: Any) -> Local:
    size = value.size if type(value).__name__ == "LocalMemory" else value
    if not isinstance(size, int | np.integer) or size <= 0:
        raise TypeError(f"{symbol.name} must be a positive number of bytes, or a pyopencl.LocalMemory")
    return Local(int(size))


def _table(symbol: Symbol, value: Any) -> np.generic:
    values, dtype, count = np.asarray(value), dtype_of(symbol.type), count_of(symbol.type)
    if values.size != count or values.dtype.kind not in ("biuf" if dtype.kind == "f" else "biu"):
        raise TypeError(f"{symbol.name} must be {count} values of {dtype}")
    stored = values.astype(dtype)
    if dtype.kind != "f" and (stored != values).any():
        raise TypeError(f"{symbol.name} has a value that {dtype} cannot hold")
    return as_argument(stored)


def _by_member(name: str, record: Record, value: Any) -> Iterator[Any]:
    """A struct is a mapping, a tuple or list in the order of its members, or an object with attributes."""
    names = [member.name for member in record.members]
    wanted = {leaf.path.partition(".")[0] for leaf in leaves(record)}
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        value = dict(zip(names, value, strict=True)) if len(value) == len(names) else {}
    elif not isinstance(value, Mapping):
        value = {member: getattr(value, member) for member in names if hasattr(value, member)}
    if not wanted <= value.keys() <= set(names):
        raise TypeError(f"{name} must be a dict or a tuple with the members {', '.join(names)}")
    for member in (member for member in record.members if member.name in wanted):
        inner, path = value[member.name], f"{name}.{member.name}"
        yield from _by_member(path, member.record, inner) if member.record else [inner]


def _from_bytes(name: str, record: Record, content: bytes) -> list[Any]:
    if len(content) != record.size:
        raise TypeError(f"{name} takes {record.size} bytes, not {len(content)}")
    values: list[Any] = []
    for leaf in leaves(record):
        if isinstance(leaf.type, Pointer):
            if any(content[leaf.offset : leaf.offset + 8]):
                raise TypeError(
                    f"{name}.{leaf.path} is an address; pass {name} as a dict that holds an array"
                )
            values.append(None)
        else:
            numbers = np.frombuffer(content, dtype_of(leaf.type), count_of(leaf.type), leaf.offset)
            values.append(numbers[0] if isinstance(leaf.type, Scalar) else numbers)
    return values


def _dim3(extent: int | Sequence[int], least: int = 1) -> Dim3:
    extents = [operator.index(size) for size in np.atleast_1d(extent)]
    if not 1 <= len(extents) <= 3 or min(extents) < least:
        raise ValueError(f"{extent!r} is not one to three {'positive sizes' if least else 'offsets'}")
    x, y, z, *_ = [*extents, least, least]
    return x, y, z
