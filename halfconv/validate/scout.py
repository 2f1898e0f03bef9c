"""Tries a guessed launch of an OpenCL kernel on the PTX device first.

No OpenCL runtime notices an overrun of a `__local` or private array, or a read of one that was never written.
The PTX device does, so the original's IR is printed as CUDA for it. It only turns guesses down: what a
conversion is compared with always comes from the user's own text, on the OpenCL device.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from halfconv.analysis.accesses import element_bytes
from halfconv.devices.interface import CompileError, DeviceError, KernelFault, Launch, Local
from halfconv.devices.nvrtc import compile_ptx
from halfconv.emit.statements import Printer
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Node, Symbol
from halfconv.ir.traverse import declared, rewrite_body
from halfconv.ir.types import HALF, INT, UNSIGNED, Array, Opaque, Pointer, Scalar, Type, count_of, is_integer
from halfconv.passes.inline import inline_calls
from halfconv.validate.workloads import Workload

_ENTRY = "halfconv_scout"
_PRELUDE = """\
#include <cuda_fp16.h>
template <int size> struct alignas(size & -size & 15 ? size & -size : 16) Bytes { char bytes[size]; };
#define recip(x) (1 / (x))
#define mix(x, y, share) ((x) + ((y) - (x)) * (share))
#define step(edge, x) ((x) < (edge) ? 0.0f : 1.0f)
#define sign(x) ((x) > 0 ? 1.0f : (x) < 0 ? -1.0f : 0.0f)
#define mul24(x, y) ((x) * (y))
#define atomicIncrement(x) atomicAdd(x, 1)
#define atomicDecrement(x) atomicSub(x, 1)
"""
_CALLS = {"mad": "fma", "divide": "fdividef", "powr": "pow", "pown": "pow", "popcount": "__popc"}
_CALLS |= {"as_float": "__int_as_float", "as_int": "__float_as_int", "as_uint": "__float_as_uint"}
_ATOMICS = {"xchg": "Exch", "cmpxchg": "CAS", "inc": "Increment", "dec": "Decrement"}
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}


def has_arrays(function: Function) -> bool:
    return any(isinstance(one.type, Array) for one in (*function.parameters, *declared(function.body)))


def scouting_launch(function: Function, workload: Workload) -> Launch:
    """Raises DeviceError if the kernel has something that CUDA lacks."""
    try:
        module = compile_ptx(_PRELUDE + _as_cuda(function, workload.local_bytes))
    except CompileError as error:
        raise DeviceError(error.first_error) from None
    launch = workload.launch(module.ptx, {_ENTRY: _ENTRY}, _ENTRY, function.parameters)
    return replace(launch, arguments=tuple(one for one in launch.arguments if not isinstance(one, Local)))


def in_authors_words(fault: KernelFault) -> KernelFault:
    return KernelFault(re.sub(rf"the shared variable \w*{_ENTRY}E\d+v\d+_", "the local array ", str(fault)))


def _as_cuda(function: Function, local_bytes: Mapping[str, int]) -> str:
    plain, arrays = _Plain(), list[ir.Stmt]()
    for symbol in function.parameters:
        if symbol.space == "shared" and isinstance(symbol.type, Array):  # Each gets its own exact bounds.
            each = max(count_of(symbol.type.element) * element_bytes(symbol.type), 1)
            sized = replace(symbol.type, length=local_bytes[symbol.name] // each)
            plain.symbols[symbol] = plain.symbol(replace(symbol, type=sized))
            arrays.append(ir.Declare(plain.symbols[symbol]))
    parameters = tuple(plain.symbol(one) for one in function.parameters if one.space != "shared")
    body = (*arrays, *rewrite_body(inline_calls(function).body, plain.node))
    bare = Function(_ENTRY, parameters, body, function.result, function.span)
    printer = Printer(bare, parameters, set(), set(), HALF, " ")
    return printer.definition(f'extern "C" __global__ void {_ENTRY}')


class _Plain:
    """Takes away all that needs the user's declarations: names, macros, vectors and structs."""

    def __init__(self) -> None:
        self.symbols: dict[Symbol, Symbol] = {}

    def symbol(self, symbol: Symbol) -> Symbol:
        if symbol.space in ("module", "table"):
            raise DeviceError(f"{symbol.name} is a table")
        if symbol not in self.symbols:
            name = f"v{len(self.symbols)}_{re.sub('[^A-Za-z0-9]', '_', symbol.name)}"
            type_ = _plain_type(symbol.type)
            self.symbols[symbol] = Symbol(name, type_, symbol.space, volatile=symbol.volatile)
        return self.symbols[symbol]

    def node(self, node: Node) -> Node:
        changes: dict[str, Any] = {}
        if isinstance(node, Expr):
            changes |= {"type": _plain_type(node.type), "macro": None}
        if isinstance(node, ir.Read | ir.Declare | ir.Assign | ir.Atomic) and node.symbol:
            changes["symbol"] = self.symbol(node.symbol)
        match node:
            case ir.Literal() if isinstance(node.type, Scalar):
                changes |= {"name": None, "text": None, "assumes": None}
            case ir.Convert():
                changes["cast"] = None
            case ir.Declare():
                changes["extents"] = ()
            case ir.Loop():
                changes["pragma"] = None
            case ir.Call(name, function=None):
                bare = re.sub(r"^(native|half)_", "", name)
                changes["name"] = _CALLS.get(bare, bare)
            case ir.Atomic(name):
                op = name.partition("_")[2]
                changes["name"] = f"atomic{_ATOMICS.get(op, op.capitalize())}"
            case ir.Member(base, index, _, offset):
                start = ir.Convert(ir.address(base, index), type=Pointer(Scalar("char", "signed", 8)))
                return ir.Convert(ir.address(start, ir.number(offset)), type=changes["type"])
            case ir.Comment() | ir.Report():
                return ir.Block(())
            case ir.Foreign() | ir.Call():
                raise DeviceError("it calls a function that has no twin in CUDA")
        return replace(node, **changes)


def _plain_type(type_: Type) -> Type:
    match type_:
        case Pointer(element, _, volatile):
            return Pointer(_plain_type(element), volatile=volatile)
        case Array(element, length):
            return Array(_plain_type(element), length)
        case Opaque(size=size) if size:
            return Opaque(f"Bytes<{size}>", size)
        case Scalar(kind=kind, bits=bits) if is_integer(type_) and type_ not in (INT, UNSIGNED):
            return Scalar(f"{kind} {_INTEGERS[bits]}", kind, bits)
    return type_
