"""Lowers calls: CUDA's library to nodes of its own, and the user's functions to calls or inlined bodies."""

from dataclasses import replace
from typing import Literal

from halfconv.diagnostics import Unsupported
from halfconv.frontend.clang import Cursor
from halfconv.frontend.expressions import COORDINATES
from halfconv.frontend.inlining import Recursive, TooLarge, with_defaults
from halfconv.frontend.intrinsics import Intrinsics
from halfconv.frontend.islands import owner_exists, uses_operator
from halfconv.frontend.lowering import escaped, refusal, takes_address
from halfconv.frontend.reach import FUNCTIONS
from halfconv.frontend.shapes import shape_of
from halfconv.frontend.values import Closure, Parts, Stored, stripped
from halfconv.ir import nodes as ir
from halfconv.ir.inline import as_expression, expand, is_one_expression, is_small, size_of
from halfconv.ir.nodes import Expr
from halfconv.ir.traverse import assigned, contains, declared, find, reads
from halfconv.ir.types import Array, Pointer, Scalar, element_of, is_integer, is_narrow
from halfconv.limits import MAX_SIZE, NAME


class Calls(Intrinsics):
    _in_report = False

    def value(self, cursor: Cursor, macro: str | None = None) -> Expr:
        is_string = cursor.kind == "UNEXPOSED_EXPR" and cursor.has("STRING_LITERAL")
        if is_string and isinstance(cursor.type, Pointer):
            text = cursor.children[0].name
            if self._in_report:
                return ir.Literal(1, text=text, type=cursor.type, span=cursor.span)
            return ir.Foreign(escaped(text), (), "none", type=cursor.type, span=cursor.span)
        return super().value(cursor, macro)

    def effect(self, cursor: Cursor) -> None:
        """`assert` stays a macro, so that NDEBUG still removes it."""
        if cursor.kind != "CONDITIONAL_OPERATOR" or not _is_failed_assertion(cursor.children[2]):
            return super().effect(cursor)
        with self.collecting() as statements:
            self._report("assert", cursor.children[:1], cursor)
        if contains(statements, ir.Store, ir.Atomic) or assigned(statements) - set(declared(statements)):
            raise refusal(cursor, "an assert with side effects")
        self.pending += statements

    def _report(self, name: Literal["assert", "printf"], arguments: list[Cursor], cursor: Cursor) -> None:
        self._in_report = True
        try:
            values = tuple(self.values(arguments))
        finally:
            self._in_report = False
        self.pending.append(ir.Report(name, values, span=cursor.span))

    def call(self, cursor: Cursor, wanted: bool) -> Expr:
        callee, given = cursor.referenced, cursor.arguments
        if callee is None and len(given) == len(cursor.expressions) == 1:  # An elided copy, before C++17.
            return self.value(given[0])
        if callee and callee.kind == "CONSTRUCTOR":
            return self._constructed(cursor, callee)
        is_named = uses_operator(cursor) or stripped(cursor.expressions[0]).kind != "CALL_EXPR"
        if callee is None or callee.kind not in FUNCTIONS or not is_named:
            pointer = self.value(cursor.expressions[0])
            if (callee := self.function_in(pointer)) is None:
                return self.indirect(cursor, pointer, wanted)
        if (
            callee.name == "operator="
            and uses_operator(cursor)
            and (callee.is_defaulted or not callee.is_users)
        ):
            return self._assigned(cursor, callee)
        if callee.name == "printf" and not wanted and not (callee.is_users and callee.is_definition):
            self._report("printf", given, cursor)
            return ir.FALSE

        owner = None
        if callee.kind != "FUNCTION_DECL" and not callee.is_static_member:
            written = given[0] if uses_operator(cursor) else None
            if coordinates := self._coordinates(cursor):
                return coordinates
            owner = self.object_of(cursor, written, owner_exists(cursor))
            given = given[1:] if written else given
        if not callee.is_users or callee.name.startswith("__builtin_"):
            known = self.intrinsic(cursor, callee, owner, wanted)
            return known or self.island(cursor, callee, owner, given, wanted)
        if callee.is_virtual_member or not (owner is None or isinstance(owner, Parts | Stored | Closure)):
            return self.island(cursor, callee, owner, given, wanted)
        return self._call_users(cursor, callee, owner, given, wanted)

    def _coordinates(self, call: Cursor) -> Expr | None:
        """All of `threadIdx`, or of its kin, as a vector."""
        written, shape = stripped(call.expressions[0]).expressions, shape_of(call)
        named = stripped(written[0]).referenced if written and shape else None
        if named is None or shape is None or named.name not in COORDINATES or named.is_users:
            return None
        axes = (ir.coordinate(named.name, axis) for axis in "xyz")  # type: ignore[arg-type]
        return Parts(shape, tuple(replace(one, span=call.span) for one in axes), type=shape.type)

    def _constructed(self, cursor: Cursor, constructor: Cursor) -> Expr:
        shape, given = shape_of(cursor), cursor.arguments
        if constructor.is_copying and (constructor.is_defaulted or not constructor.is_users):
            if shape and shape.has_own_copy:
                raise refusal(cursor, f"a copy of {shape.name}, which has a member with a copy constructor")
            value = self.value(given[0])
            if shape or isinstance(value, Closure) or value.type == cursor.type:
                return value
        elif shape and (constructor.is_users or constructor.is_defaulted):
            return self.temporary(shape, cursor)
        elif shape:
            return self.from_arguments(shape, constructor, given)
        elif is_narrow(cursor.type):
            return self.narrowed(self.value(given[0]) if given else None, cursor)
        return self.island(cursor, constructor, None, given, wanted=True)

    def _assigned(self, cursor: Cursor, operator: Cursor) -> Expr:
        left, right = cursor.arguments
        shape = shape_of(left)
        if not operator.is_copying and not is_narrow(left.type):
            return self.island(cursor, operator, self.value(left), [right], wanted=False)
        if shape and shape.has_own_copy:
            raise refusal(cursor, f"a copy of {shape.name}, which has a member with its own operator=")
        value = self.value(right)
        with self.collecting() as effects:
            target = self.value(left)
        if effects and not shape:  # C++17 evaluates the right side first.
            value = self.held(value, "operand")
        elif effects:
            value = self.referring(value, right, isinstance(value, Stored), "operand", self.held)
        self.pending += effects
        if shape:
            self.assign_struct(target, value, shape, cursor)
        else:
            self.assign(target, self.narrowed(value, left) if is_narrow(left.type) else value, cursor)
        return target

    def _call_users(
        self, cursor: Cursor, callee: Cursor, owner: Expr | None, given: list[Cursor], wanted: bool
    ) -> Expr:
        """A function that cannot be lowered is called as it is."""
        statements = len(self.pending)
        if callee.is_instantiation:  # Its arguments, written or deduced from an array, are worked into it.
            written = stripped(cursor.expressions[0]).expressions if owner is None else []
            arrays = (one for one in given if isinstance(one.type, Array))
            for one in (*written, *arrays, *_arguments_of_method(cursor, owner)):
                self.assume_all(one)
        try:
            if callee.is_definition and _takes_numbers(callee):
                function = self.unit.function(callee)
                if is_pure(function) or not any(one.is_reference for one in callee.arguments):
                    return self._call_with_numbers(cursor, callee, function, given)
            return self.inlined(cursor, callee, owner, given)
        except Unsupported as cause:
            is_inner = isinstance(cause, Recursive) and cause.callee in self.context.active
            if is_inner or cause.name == NAME or isinstance(owner, Closure):
                raise
            del self.pending[statements:]
            try:
                return self.island(cursor, callee, owner, given, wanted)
            except Unsupported:
                raise cause from None

    def _call_with_numbers(
        self, cursor: Cursor, callee: Cursor, function: ir.Function, given: list[Cursor]
    ) -> Expr:
        statements = len(self.pending)
        arguments = self.values(with_defaults(callee, given))
        self.context.assumed |= dict.fromkeys(function.assumes)
        has_halves = is_narrow(cursor.type) or any(is_narrow(one.type) for one in arguments)
        if not is_pure(function) or callee.is_instantiation or has_halves or not callee.name.isidentifier():
            if size_of(function) > MAX_SIZE:
                raise TooLarge(cursor)
            work, result = expand(function, arguments)
            self.pending += work
            return result or ir.FALSE
        call = ir.Call(
            callee.outside_name, tuple(arguments), None, function, type=cursor.type, span=cursor.span
        )
        if not is_integer(function.result) or not is_one_expression(function) or not is_small(function):
            return call
        # Index helpers are seen through, and printed as the author's call for as long as that is right.
        at = cursor.place
        is_written = len(self.pending) == statements and cursor.spelled_at.start == at.start
        text = self.unit.text_of(at.file).snippet(at.start, at.end) if is_written else ""
        stable = text.endswith(")") and self.is_reusable(text)
        return replace(
            as_expression(function, arguments), macro=text if stable else None, parenthesised=False
        )


def _arguments_of_method(call: Cursor, owner: Expr | None) -> list[Cursor]:
    """Those of its template that are written as numbers."""
    named = stripped(call.expressions[0])
    is_method = owner is not None and named.kind == "MEMBER_REF_EXPR"
    return [one for one in named.expressions if isinstance(one.type, Scalar)] if is_method else []


def _is_failed_assertion(cursor: Cursor) -> bool:
    """The C library's `assert` ends in this call."""
    return cursor.kind == "CALL_EXPR" and cursor.name == "__assert_fail"


def _takes_numbers(function: Cursor) -> bool:
    """And gives one, so that it means the same wherever it is called."""
    types = [
        element_of(one.type) if one.is_reference and isinstance(one.type, Pointer) else one.type
        for one in function.arguments
    ]
    is_free = function.kind == "FUNCTION_DECL" and not any(map(takes_address, function.arguments))
    return is_free and all(isinstance(type_, Scalar) for type_ in (function.result_type, *types))


def is_pure(function: ir.Function) -> bool:
    """Whether converted code can go on calling it: it sees no memory or thread coordinates, and is silent."""
    if any(symbol.space in ("module", "shared") for symbol in reads(function.body)):
        return False
    if any(one.effects != "none" or one.steers for one in find(function.body, ir.Foreign)):
        return False
    return not contains(function.body, ir.Coordinate, ir.Report, ir.Barrier, ir.Collective, ir.Atomic)
