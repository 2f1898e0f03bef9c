"""Lowers OpenCL's built-in functions. One of vectors is called once for each component."""

from collections.abc import Callable
from functools import partial, reduce

from halfconv.frontend.bits import bit_cast, can_bit_cast
from halfconv.frontend.clang import Cursor
from halfconv.frontend.components import short_name
from halfconv.frontend.islands import Holes
from halfconv.frontend.opencl import library, work_items
from halfconv.frontend.opencl.vectors import Vectors, cast, is_set, mask, vector, vector_shape
from halfconv.frontend.shapes import shape_for
from halfconv.frontend.values import element_at, pinned, truth
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import contains, copied
from halfconv.ir.types import (
    BOOL,
    FLOAT,
    HALF,
    INT,
    Array,
    Scalar,
    Type,
    bits_of,
    innermost,
    is_floating,
    is_integer,
)

_FENCES = {1: "CLK_LOCAL_MEM_FENCE", 2: "CLK_GLOBAL_MEM_FENCE"}


class BuiltIns(Vectors):
    def call(self, cursor: Cursor, wanted: bool) -> Expr:
        callee = cursor.referenced
        if callee is None or callee.is_users or callee.name.startswith("__builtin_"):
            return super().call(cursor, wanted)
        name, given = callee.name, cursor.arguments
        if name in work_items.NAMES:
            return self._coordinate(name, cursor)
        if name == "get_local_linear_id":
            return work_items.local_rank(cursor.type, cursor.span)
        if name in ("barrier", "work_group_barrier") and len(given) == 1 and given[0].constant in range(4):
            self.assume_all(given[0])
            fences = " | ".join(text for bit, text in _FENCES.items() if int(given[0].constant or 0) & bit)
            self.pending.append(ir.Barrier(fences or "0", span=cursor.span))
            return ir.FALSE
        if name == "printf" and not wanted:
            self._report("printf", given, cursor)
            return ir.FALSE
        if library.ATOMIC.fullmatch(name):
            return self._atomic(name, cursor, wanted)
        if transfer := library.TRANSFER.fullmatch(name):
            return self._transfer(cursor, *transfer.groups("")) or self._carried(name, cursor, wanted)
        if name == "sincos" or name in library.WITH_SECOND_RESULT:
            return self._with_second_result(name, cursor)
        if name in ("any", "all"):
            tests = map(is_set, self.components(self.value(given[0]), cursor))
            return ir.converted(reduce(partial(ir.binary, "||" if name == "any" else "&&"), tests), INT)
        if rule := self._rule_for(name, cursor):
            return self._each(rule, given, cursor)
        return self._carried(name, cursor, wanted)

    def _coordinate(self, name: str, cursor: Cursor) -> Expr:
        (written,) = cursor.arguments
        work, dimension = self.apart(self.value, written)
        if not work and isinstance(known := written.constant, int):
            self.assume_all(written)
            return work_items.along(name, known, cursor.type, cursor.span)
        self.pending += work
        return work_items.along_any(name, self.settled(dimension, "dimension"), cursor.type, cursor.span)

    def _each(self, rule: Callable[..., Expr], given: list[Cursor], cursor: Cursor) -> Expr:
        shape = vector_shape(cursor)
        rows = zip(*self.operands(given, len(shape.fields) if shape else 1), strict=True)
        values = [rule(*row) for row in rows]
        return vector(shape, values, cursor) if shape else values[0]

    def _rule_for(self, name: str, cursor: Cursor) -> Callable[..., Expr] | None:
        """What gives one component of the result from those of the arguments."""
        is_vector, type_ = bool(vector_shape(cursor)), _element_type(cursor)

        def called(function: str, op: str | None, *arguments: Expr, result: Type = type_) -> Expr:
            return ir.Call(function, arguments, op, type=result, span=cursor.span)

        def answer(test: Expr) -> Expr:
            return mask(test, type_) if is_vector else ir.converted(test, type_)

        if conversion := library.CONVERSION.fullmatch(name):
            if conversion[2]:
                return partial(called, f"convert_{conversion[1]}{conversion[2]}", "convert")
            return lambda value: cast(value, type_)
        if name in library.COMPARISONS:
            return lambda left, right: answer(ir.binary(library.COMPARISONS[name], left, right))
        if name in library.TESTS:
            return lambda *values: answer(called(name, name, *values, result=BOOL))
        if name == "select":
            chooses = is_set if is_vector else truth
            return lambda other, chosen, test: ir.Select(
                chooses(test), chosen, other, type=type_, span=cursor.span
            )
        if name == "clamp":  # As OpenCL defines it.
            least, most = ("f" * is_floating(type_) + one for one in ("min", "max"))
            return lambda value, low, high: called(least, "min", called(most, "max", value, low), high)
        if name == "mad24":
            return lambda left, right, added: ir.binary("+", called("mul24", "mul", left, right), added)
        op = library.operation_of(name)
        return partial(called, name, op) if op and cursor.arguments else None

    def reinterpreted(self, cursor: Cursor) -> Expr:
        """`as_int(x)` and its kin."""
        (written,) = cursor.children
        source, target = _element_type(written), _element_type(cursor)
        if _length(written) == _length(cursor) and bits_of(source) == bits_of(target):
            return self._each(lambda value: same_bits(value, target), [written], cursor)
        holes = Holes()
        text = f"as_{_name_of(cursor)}({self.operand(self.value(written), written, holes)})"
        return self.carried(text, holes, "none", cursor, True, "bits", steers=True)

    def _transfer(
        self, cursor: Cursor, way: str, aligned: str, half: str, digits: str, rounding: str
    ) -> Expr | None:
        """`vload4(i, p)` is `p[4 * i]` and the three after it. None if it rounds in its own way."""
        *stored, offset, pointer = cursor.arguments
        if rounding not in ("", "_rte") or (half and stored and _element_type(stored[0]) != FLOAT):
            return None
        count = int(digits or 1)
        values = self.operands(stored, count)[0] if stored else []
        index, address = self.values([offset, pointer])
        if count > 1:
            step = ir.number(4 if aligned and count == 3 else count)
            is_lasting = not contains((index, address), ir.Load, ir.Foreign)
            if not is_lasting:
                index, address = self.held(index, "offset"), pinned(address, self.held, "vectors")
            index = ir.binary("*", index, ir.converted(step, index.type))
        later = (
            ir.binary("+", copied(index), ir.converted(ir.number(k), index.type)) for k in range(1, count)
        )
        places = [element_at(copied(address), one, cursor) for one in (index, *later)]
        if way == "store":
            names = [f"stored_{position}" for position in range(count)]
            values = [
                self.held(v, n) if count > 1 and contains(v, ir.Load) else v
                for v, n in zip(values, names, strict=True)
            ]
            for place, value in zip(places, values, strict=True):
                self.assign(place, cast(value, HALF) if half else value, cursor)
            return ir.FALSE
        values = [cast(place, FLOAT) if half else place for place in places]
        shape = vector_shape(cursor)
        if shape is None:
            return values[0]
        held = [
            self.held(one, f"loaded.{field.name}") for one, field in zip(values, shape.fields, strict=True)
        ]
        return vector(shape, held, cursor)

    def _with_second_result(self, name: str, cursor: Cursor) -> Expr:
        """That result goes through a variable, so that a buffer which receives it can still be narrowed."""
        *given, pointer = cursor.arguments
        shape, type_, span = vector_shape(cursor), _element_type(cursor), cursor.span
        rows = list(zip(*self.operands(given, _length(cursor)), strict=True))
        target = element_at(*ir.subscript(self.value(pointer)), cursor)
        results, seconds = list[Expr](), list[Expr]()
        for row in rows:
            if name == "sincos":
                angle = self.held(row[0], "angle")
                results.append(ir.Call("sin", (angle,), "sin", type=type_, span=span))
                seconds.append(ir.Call("cos", (copied(angle),), "cos", type=type_, span=span))
                continue
            second, holes = Symbol("second", Array(innermost(pointer.type), 1, is_bare=True)), Holes()
            self.pending.append(ir.Declare(second, span=span))
            text = f"{name}({', '.join(map(holes, (*row, ir.read(second))))})"
            call = ir.Foreign(text, tuple(holes.operands), "own", type=type_, span=span)
            results.append(self.held(call, f"{name}_result"))
            seconds.append(ir.load(ir.read(second), ir.number(0), span))
        record = pointer.layers.record
        if shape and record and (other := shape_for(record)):
            target = self.as_struct(target, other, cursor)
            self.assign_struct(target, vector(other, seconds, cursor), other, cursor)
            return vector(shape, results, cursor)
        self.assign(target, seconds[0], cursor)
        return results[0]

    def _carried(self, name: str, cursor: Cursor, wanted: bool) -> Expr:
        holes, given = Holes(), cursor.arguments
        texts = [self.operand(self.value(one), one, holes) for one in given]
        effects = library.effects_of(name, given[0].canonical_spelling if given else "")
        text = f"{name}({', '.join(texts)})"
        return self.carried(text, holes, effects, cursor, wanted, name, name.startswith("read_image"))


def same_bits(value: Expr, type_: Type) -> Expr:
    assert isinstance(type_, Scalar)
    if can_bit_cast(value.type, type_):
        return bit_cast(value, type_)
    if is_integer(value.type) and is_integer(type_):
        return cast(value, type_)
    return ir.Call(f"as_{short_name(type_)}", (value,), "bits", type=type_, span=value.span)


def _element_type(cursor: Cursor) -> Type:
    shape = vector_shape(cursor)
    return shape.fields[0].type if shape else cursor.type


def _length(cursor: Cursor) -> int:
    shape = vector_shape(cursor)
    return len(shape.fields) if shape else 1


def _name_of(cursor: Cursor) -> str:
    """Of its type."""
    return short_name(cursor.type) if isinstance(cursor.type, Scalar) else cursor.canonical_spelling
