"""The members of the structs in a buffer, so that each is filled and compared as what it is."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from halfconv.analysis.buffers import Buffers
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import find
from halfconv.ir.types import BFLOAT16, HALF, Opaque, Scalar, Type, element_of, innermost
from halfconv.validate.arrays import Array, dtype_of

_PAIRS = {"__half2": HALF, "__nv_bfloat162": BFLOAT16}


@dataclass(frozen=True)
class Field:
    path: str  # Empty where it is all of the struct.
    type: Scalar
    start: int  # In bytes.
    end: int

    def of(self, structs: Array) -> Array:
        """A view, given the bytes of one struct in each row."""
        return structs[:, self.start : self.end].view(dtype_of(self.type))


def struct_size(type_: Type) -> int:
    """Of the struct behind any pointer and arrays; 0 if that is a scalar."""
    element = innermost(type_)
    return max(element.size, 1) if isinstance(element, Opaque) else 0


class Fields:
    """Only those that the kernel names are known."""

    def __init__(self, function: Function) -> None:
        self._buffers = Buffers(function)
        self._members = list(find(function.body, ir.Member))

    def of(self, symbol: Symbol) -> list[Field]:
        element, size = innermost(symbol.type), struct_size(symbol.type)
        if not isinstance(element, Opaque):
            return []
        if element.name in _PAIRS:
            return [Field("", _PAIRS[element.name], 0, size)]
        named = {_offset(one): one for one in self._members if symbol in self._buffers.of(one)}
        starts, fields = sorted(start for start in named if start < size), []
        for start, following in zip(starts, [*starts[1:], size], strict=False):
            member, held = named[start], innermost(named[start].type)
            scalar = _PAIRS.get(held.name) if isinstance(held, Opaque) else held
            if isinstance(scalar, Scalar) and following - start >= (width := scalar.bits // 8):
                is_several = member.is_array or element_of(member.type) != scalar
                count = (following - start) // width if is_several else 1
                fields.append(Field(member.path, scalar, start, start + count * width))
        return fields

    def split(self, symbol: Symbol, content: Array) -> Iterator[tuple[str, Array]]:
        """A buffer as named arrays of scalars. Bytes of no known member keep the buffer's name."""
        if not (fields := self.of(symbol)):
            yield symbol.name, content
            return
        structs = content.reshape(-1, struct_size(symbol.type))
        unknown = np.ones(structs.shape[1], bool)
        for field in fields:
            unknown[field.start : field.end] = False
            yield ".".join(filter(None, (symbol.name, field.path))), field.of(structs).ravel()
        if unknown.any():
            yield symbol.name, structs[:, unknown].ravel()


def _offset(address: Expr) -> int:
    """From the start of the outermost struct."""
    if isinstance(address, ir.Member):
        return address.offset + _offset(address.base)
    return _offset(address.base) if isinstance(address, ir.Row) else 0
