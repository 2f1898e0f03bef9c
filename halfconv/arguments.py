"""Python's values as a kernel's arguments."""

import math
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from halfconv.analysis.buffers import holds_pointers
from halfconv.devices.interface import (
    Dim3,
    Local,
)
from halfconv.frontend.parameters import leaves
from halfconv.frontend.records import Record
from halfconv.ir.nodes import Symbol
from halfconv.ir.types import Pointer, Scalar, count_of, innermost
from halfconv.validate.arrays import Array, as_argument, dtype_of, stored_as


@dataclass
class Allocation:
    """Arrays that overlap on the host overlap on the device."""

    start: int
    end: int
    views: list[tuple[Symbol, Array]]

    def slice_of(self, array: Array) -> slice:
        first = (byte_bounds(array)[0] - self.start) // array.itemsize
        return slice(first, first + array.size)

    def stored_dtype(self, scales: Mapping[str, int]) -> np.dtype[Any]:
        symbol, first = self.views[0]
        for other, array in self.views:
            is_alike = scales.get(other.name, 0) == scales.get(symbol.name, 0) and array.dtype == first.dtype
            if not is_alike or _device_dtype(other, array) != _device_dtype(symbol, first):
                raise ValueError(
                    f"{symbol.name} and {other.name} overlap, but are stored in different formats"
                )
        return _device_dtype(symbol, first)

    def upload(self, scales: Mapping[str, int]) -> Array:
        """An array that is in the stored format already is taken to be scaled too."""
        first = self.views[0][1]
        values = np.empty(
            (self.end - self.start) // first.itemsize if first.size else 0, self.stored_dtype(scales)
        )
        for other, array in self.views:
            exponent = scales.get(other.name, 0)
            stored = (
                array.ravel()
                if array.dtype == values.dtype
                else stored_as(_times(array.ravel(), -exponent), other.type)
            )
            values[self.slice_of(array)] = stored
            if stored.dtype != array.dtype and (lost := np.isinf(stored).sum() - np.isinf(array).sum()):
                warnings.warn(f"{lost} values of {other.name} overflow {stored.dtype}", RuntimeWarning, 6)
        return values


def _device_dtype(symbol: Symbol, array: Array) -> np.dtype[Any]:
    return dtype_of(symbol.type) if holds_numbers(symbol) else array.dtype


def holds_numbers(buffer: Symbol) -> bool:
    """Of one type, whether alone or in vectors or rows."""
    return isinstance(innermost(buffer.type), Scalar) and not holds_pointers(buffer.type)


def as_numbers(vectors: Array) -> Array:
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


def download(symbol: Symbol, array: Array, before: Array, after: Array, exponent: int) -> None:
    if after.dtype != array.dtype and (lost := (np.isfinite(before) & ~np.isfinite(after)).sum()):
        warnings.warn(
            f"{lost} values of {symbol.name} came back infinite or NaN in {after.dtype}", RuntimeWarning, 4
        )
    array[...] = (after if after.dtype == array.dtype else _times(after, exponent)).reshape(array.shape)


def _times(values: Array, exponent: int) -> Array:
    return np.ldexp(values.astype(np.float32), exponent) if exponent else values


def allocations_for(arrays: list[tuple[Symbol, Array]]) -> list[Allocation]:
    result: list[Allocation] = []
    for symbol, array in sorted(arrays, key=lambda pair: byte_bounds(pair[1])):
        start = byte_bounds(array)[0]
        if result and start < result[-1].end:
            result[-1].end = max(result[-1].end, start + array.nbytes)
        else:
            result.append(Allocation(start, start + array.nbytes, []))
        result[-1].views.append((symbol, array))
    return result


def by_value(symbol: Symbol, value: Any) -> np.generic | Local:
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


def as_struct(value: Any) -> Any:
    """PyOpenCL's `make_float4` gives a structured array with no axes. A plain array lists the members."""
    if not isinstance(value, np.ndarray):
        return value
    return value[()] if value.dtype.names else value.tolist()


def by_member(name: str, record: Record, value: Any) -> Iterator[Any]:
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
        yield from by_member(path, member.record, inner) if member.record else [inner]


def from_bytes(name: str, record: Record, content: bytes) -> list[Any]:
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


def dim3(extent: int | Sequence[int], least: int = 1) -> Dim3:
    if extent is None:
        raise TypeError("the grid counts blocks, so neither it nor the block may be None")
    extents = [operator.index(size) for size in np.atleast_1d(extent)]
    if not 1 <= len(extents) <= 3 or min(extents) < least:
        raise ValueError(f"{extent!r} is not one to three {'positive sizes' if least else 'offsets'}")
    x, y, z, *_ = [*extents, least, least]
    return x, y, z
