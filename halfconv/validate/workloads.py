"""Generated inputs. They depend on the original kernel and the user's hints, never on a conversion."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from halfconv.analysis.accesses import element_bytes
from halfconv.analysis.values import Values
from halfconv.devices.interface import Address, Argument, Code, Dim3, Launch, Local
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import operands
from halfconv.ir.types import BOOL, FLOAT, Pointer, Scalar, Type, count_of, is_floating, is_integer, vector_of
from halfconv.validate.arrays import Array, as_argument, dtype_of, holds_floats, stored_as
from halfconv.validate.fields import Fields, struct_size
from halfconv.validate.sizing import Sizer, Sizes

INSTRUCTION_LIMIT = 1 << 30
PERIOD = 100_003  # Longer buffers repeat. It is prime, so that no two rows are alike.

# Ranges for float data that has no declared range: for most buffers, and for divisors and their kin.
Scheme = tuple[tuple[float, float], tuple[float, float]]
SIGNED: Scheme = ((-1, 1), (2, 4))
POSITIVE: Scheme = ((0, 1), (2, 4))
FRACTIONS: Scheme = ((0.25, 0.75), (0.25, 0.75))  # For kernels that give NaN on the others.
WIDE: Scheme = ((-8, 8), (-8, 8))  # Reaches more branches, for comparing packed with scalar.


@dataclass(frozen=True)
class Workload:
    grid: Dim3
    block: Dim3
    scalars: dict[str, float]
    buffers: dict[str, Array]
    starts: dict[str, int]  # The element that each pointer points at.
    variables: dict[str, Array]  # The module's own.
    tables: dict[str, Array] = field(
        default_factory=dict
    )  # The arrays inside struct parameters, and opaque ones.
    shared_bytes: int = 0
    local_bytes: Mapping[str, int] = field(default_factory=dict)  # For each `__local` parameter.
    _stored: dict[tuple[str, Type], Array] = field(default_factory=dict, init=False)

    def stored(self, parameter: Symbol) -> Array:
        """Its buffer, in the parameter's format."""
        key = parameter.name, parameter.type
        if key not in self._stored:
            self._stored[key] = stored_as(self.buffers[parameter.name], parameter.type)
        return self._stored[key]

    def launch(self, code: Code, names: dict[str, str], entry: str, parameters: Sequence[Symbol]) -> Launch:
        """`names` gives the mangled name for each C++ name."""
        arguments: list[Argument] = []
        buffers: list[Array] = []
        for symbol in parameters:
            if isinstance(symbol.type, Pointer):
                buffers.append(self.stored(symbol))
                arguments.append(
                    Address(len(buffers) - 1, self.starts[symbol.name] * element_bytes(symbol.type))
                )
            elif symbol.name in self.local_bytes:
                arguments.append(Local(self.local_bytes[symbol.name]))
            elif symbol.name in self.tables:
                arguments.append(as_argument(self.tables[symbol.name]))
            else:
                arguments.append(np.array([self.scalars[symbol.name]]).astype(dtype_of(symbol.type))[0])
        symbols = {names[f"&{name}"]: values for name, values in self.variables.items()}
        return Launch(
            code,
            names[entry],
            self.grid,
            self.block,
            tuple(arguments),
            tuple(buffers),
            symbols,
            self.shared_bytes,
            instruction_limit=INSTRUCTION_LIMIT,
        )


class Generator:
    def __init__(self, sizer: Sizer, whole: Function, uninitialised: Sequence[Symbol]) -> None:
        """`whole` is the kernel with its calls inlined."""
        self.sizer, self.hints, self.uninitialised = sizer, sizer.hints, uninitialised
        self.delicate = _delicate_buffers(whole)
        self.fields = Fields(sizer.function)

    def scalars_of(self, buffers: Mapping[str, Array]) -> dict[str, Array]:
        """The same buffers, with those of structs taken apart."""
        symbols = self.sizer.function.buffers
        whole = {symbol: _without_padding(symbol, buffers[symbol.name]) for symbol in symbols}
        return dict(part for symbol in symbols for part in self.fields.split(symbol, whole[symbol]))

    def generate(self, sizes: Sizes, scheme: Scheme, widened: Sequence[str] = ()) -> Workload:
        """The buffers named in `widened` get the WIDE scheme."""
        scalars: dict[str, float] = {}
        buffers, variables, tables = {}, {}, {}
        for symbol in self.sizer.function.parameters:
            if isinstance(symbol.type, Pointer):
                count = sum(sizes.elements[symbol.name])
                buffers[symbol.name] = self._values(
                    symbol, count, sizes, WIDE if symbol.name in widened else scheme
                )
            elif symbol.space == "shared":
                continue
            elif symbol.space == "table" or struct_size(symbol.type):
                tables[symbol.name] = self._values(symbol, count_of(symbol.type), sizes, scheme)
            else:
                scalars[symbol.name] = self.scalar(symbol, sizes)
        for symbol in self.uninitialised:
            is_scalar = isinstance(symbol.type, Scalar)
            one = np.array([self.scalar(symbol, sizes)]).astype(dtype_of(symbol.type)) if is_scalar else None
            variables[symbol.name] = (
                one if one is not None else self._values(symbol, count_of(symbol.type), sizes, scheme)
            )
        starts = {name: before for name, (before, _) in sizes.elements.items()}
        contents = scalars, buffers, starts, variables, tables
        return Workload(sizes.grid, sizes.setting.block, *contents, sizes.shared_bytes, sizes.local_bytes)

    def _random(self, symbol: Symbol, sizes: Sizes) -> np.random.Generator:
        return np.random.default_rng([zlib.crc32(symbol.name.encode()), sizes.extent])

    def _range(self, symbol: Symbol, sizes: Sizes, otherwise: tuple[float, float]) -> tuple[float, float]:
        return self.hints.range_of(symbol.name, sizes.setting.values) or otherwise

    def scalar(self, symbol: Symbol, sizes: Sizes) -> float:
        if is_integer(symbol.type):
            return sizes.setting.values[symbol.name]
        if symbol.name in self.hints.values:
            return self.hints.evaluate(self.hints.values[symbol.name], sizes.setting.values)
        if symbol.type == BOOL:
            return sizes.ragged
        return float(np.float32(self._random(symbol, sizes).uniform(*self._range(symbol, sizes, (0.3, 0.9)))))

    def _values(self, symbol: Symbol, count: int, sizes: Sizes, scheme: Scheme) -> Array:
        random, size = self._random(symbol, sizes), struct_size(symbol.type)
        if not size:
            return self._numbers(symbol, dtype_of(symbol.type), count, random, sizes, scheme)
        # Members that the kernel does not name may still be copied, so they get floats' bytes.
        filling = self._numbers(symbol, dtype_of(FLOAT), -(-count * size // 4), random, sizes, scheme)
        structs = filling.view(np.uint8)[: count * size].reshape(count, size)
        for member in self.fields.of(symbol):
            view = member.of(structs)
            view[:] = self._numbers(symbol, view.dtype, view.size, random, sizes, scheme).reshape(view.shape)
        return structs.ravel()

    def _numbers(
        self,
        symbol: Symbol,
        dtype: np.dtype[Any],
        count: int,
        random: np.random.Generator,
        sizes: Sizes,
        scheme: Scheme,
    ) -> Array:
        if holds_floats(dtype):
            low, high = self._range(symbol, sizes, scheme[symbol in self.delicate])
            drawn = random.random(min(count, PERIOD), dtype=np.float32)
            # With all their digits in use, sums round, and so show the order in which they were made.
            shares = drawn + random.random(drawn.size) * 2.0**-24
            return np.resize((shares * high + (1 - shares) * low).astype(dtype), count)
        low, high = sizes.setting.contents.get(symbol.name, (0, 1))
        if self.sizer.usage.holds_loop_bounds(symbol):  # Row starts, as in a sparse matrix.
            return np.sort(random.integers(low, high + 1, count)).astype(dtype)
        if (
            self.sizer.usage.holds_indices(symbol) and high - low < 1 << 22
        ):  # Distinct, so that a scatter does not race.
            return np.resize(low + random.permutation(high - low + 1), count).astype(dtype)
        return random.integers(low, high, count, endpoint=True).astype(dtype)


def _delicate_buffers(function: Function) -> set[Symbol]:
    """Those whose values reach a divisor or a logarithm, where they would have to keep clear of zero."""
    flow, risky = Values(function, {}), list[Expr]()
    for node in flow.nodes.values():
        op, parts = getattr(node, "op", None), operands(node)
        if is_floating(node.type) and op in ("/", "fdivide", "fmod") and not flow.range(parts[1]).least:
            risky.append(parts[1])
        if op in ("rsqrt", "log", "log2", "log10") and flow.range(parts[0]).low <= 0:
            risky.append(parts[0])
    loads = (node for node in flow.closure(risky, flow.float_inputs) if isinstance(node, ir.Load))
    return {buffer for load in loads for buffer in flow.buffers.of(load.base)}


def _without_padding(buffer: Symbol, values: Array) -> Array:
    """A store to one of OpenCL's vectors of three may leave anything in the fourth place."""
    vector = vector_of(buffer.type)
    if vector is None or (len(vector.members), vector.alignment) != (3, 4):
        return values
    values = values.copy()
    values[3::4] = 0
    return values
