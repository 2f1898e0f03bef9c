"""Defines the structs that stand for narrowed vectors.

    const float4 *x        ->        const halfconv::half4 *x
    LatLong *places        ->        halfconv::LatLong_half *places

`analysis.formats.narrowed` gives such a type and its name. It has the original's members, so `x[i].y` reads
the same, and its size and alignment shrink with them. It names nothing of the user's, so it goes with the
helpers at the top of each file that uses it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from halfconv.analysis.formats import GENERATED
from halfconv.emit.layout import wrapped
from halfconv.emit.target import CUDA
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import declared, find
from halfconv.ir.types import Array, Pointer, Scalar, Type, innermost


def generated_vector(type_: Type) -> Array | None:
    """The narrowed vector that a type is, holds or points to."""
    if isinstance(type_, Array) and type_.vector:
        return type_ if type_.vector.name.startswith(GENERATED) else None
    return generated_vector(type_.element) if isinstance(type_, Pointer | Array) else None


def vectors_in(function: Function) -> frozenset[Array]:
    named: tuple[Symbol | Expr, ...] = (
        *function.parameters,
        *declared(function.body),
        *find(function.body, Expr),
    )
    return frozenset(filter(None, (generated_vector(one.type) for one in named)))


def element_name(type_: Type) -> str:
    """How to spell what a narrowed buffer holds: `__half`, `float` or `halfconv::half4`."""
    if (array := generated_vector(type_)) and array.vector:
        return array.vector.name
    element = innermost(type_)
    assert isinstance(element, Scalar), type_
    return CUDA.formats[element].scalar if element in CUDA.formats else element.name


def vector_block(vectors: Iterable[Array]) -> str:
    """Their definitions, to follow the format's header. Host compilers can read them too."""
    lines = [line for array in sorted(set(vectors), key=element_name) for line in _definition(array)]
    return "\n".join(["namespace halfconv {", *lines, "}  // namespace halfconv", "", ""]) if lines else ""


def _definition(array: Array) -> list[str]:
    assert array.vector and isinstance(array.element, Scalar)
    name = array.vector.name.removeprefix(GENERATED)
    alignment = f"alignas({array.vector.alignment * array.element.bits // 8}) " * (array.vector.alignment > 1)
    members = members_text(array.vector.members, element_name(array.element))
    guard = f"HALFCONV_STRUCT_{name}"
    return [
        f"#ifndef {guard}",
        f"#define {guard}",
        *wrapped(f"struct {alignment}{name} {members};"),
        "#endif",
    ]


def members_text(paths: Sequence[str], scalar: str) -> str:
    """The braces of a struct in which those paths name the elements in order."""
    ends: dict[str, list[int]] = {}
    inner: dict[str, dict[str, None]] = defaultdict(dict)
    for path in paths:
        head, _, rest = path.partition(".")
        name = head.partition("[")[0]
        ends[name] = [int(subscript) + 1 for subscript in re.findall(r"\[(\d+)\]", head)]
        inner[name][rest] = None

    def type_of(name: str) -> str:
        return scalar if "" in inner[name] else f"struct {members_text(list(inner[name]), scalar)}"

    def declarator(name: str) -> str:
        return name + "".join(f"[{length}]" for length in ends[name])

    groups = groupby(ends, type_of)
    return "{ " + " ".join(f"{type_} {', '.join(map(declarator, names))};" for type_, names in groups) + " }"
