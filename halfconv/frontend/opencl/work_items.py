"""OpenCL's work-item functions, as thread coordinates.

    get_local_id(0)         ->        (size_t)threadIdx.x
    get_global_id(1)        ->        (size_t)(blockIdx.y * blockDim.y + threadIdx.y)

The second is short by the launch's offset, so its `threadIdx` is marked, and is printed with that offset.
"""

from dataclasses import replace
from typing import Any

from halfconv.diagnostics import Span
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr
from halfconv.ir.traverse import copied
from halfconv.ir.types import Type

_COORDINATES: dict[str, Any] = {
    "get_local_id": "threadIdx",
    "get_group_id": "blockIdx",
    "get_local_size": "blockDim",
    "get_num_groups": "gridDim",
}
NAMES = (*_COORDINATES, "get_global_id", "get_global_size")


def along(name: str, dimension: int, type_: Type, span: Span) -> Expr:
    if dimension >= 3:
        return ir.Literal(int(not name.endswith("_id")), type=type_, span=span)

    def of(coordinate: Any) -> ir.Coordinate:
        return replace(ir.coordinate(coordinate, "xyz"[dimension]), span=span)

    value: Expr
    if name == "get_global_id":
        start = ir.binary("*", of("blockIdx"), of("blockDim"))
        value = ir.binary("+", start, replace(of("threadIdx"), has_offset=True))
    elif name == "get_global_size":
        value = ir.binary("*", of("gridDim"), of("blockDim"))
    else:
        value = of(_COORDINATES[name])
    return ir.Convert(value, type=type_, span=span, macro=f"{name}({dimension})")


def along_any(name: str, dimension: Expr, type_: Type, span: Span) -> Expr:
    """For a dimension that is not constant."""
    value = along(name, 3, type_, span)
    for known in (2, 1, 0):
        test = ir.binary("==", copied(dimension), ir.number(known, dimension.type))
        value = ir.Select(test, along(name, known, type_, span), value, type=type_, span=span)
    return value


def local_rank(type_: Type, span: Span) -> Expr:
    """`get_local_linear_id()`."""
    rank = along("get_local_id", 2, type_, span)
    for dimension in (1, 0):
        rows = ir.binary("*", rank, along("get_local_size", dimension, type_, span))
        rank = ir.binary("+", rows, along("get_local_id", dimension, type_, span))
    return rank
