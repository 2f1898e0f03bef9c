"""Lowers calls: CUDA's library to nodes of its own, and the user's functions to calls or inlined bodies."""

from dataclasses import replace
from typing import Literal, cast

from halfconv.diagnostics import Unsupported
from halfconv.frontend import library
from halfconv.frontend.clang import Cursor
from halfconv.frontend.expressions import (
    Target,
    address_of,
    checked_type,
    element_at,
    refusal,
)
from halfconv.frontend.members import Members, record_held
from halfconv.ir import nodes as ir
from halfconv.ir.inline import as_expression, expand, is_one_expression, is_small, size_of
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import assigned, contains, declared, reads
from halfconv.ir.types import Pointer, Scalar, is_integer
from halfconv.limits import MAX_SIZE


class Calls(Members):
    _in_report = False

    def value(self, cursor: Cursor, macro: str | None = None) -> Expr:
        is_string = cursor.kind == "UNEXPOSED_EXPR" and cursor.has("STRING_LITERAL")
        if self._in_report and is_string and isinstance(cursor.type, Pointer):
            return ir.Literal(1, text=cursor.children[0].name, type=cursor.type, span=cursor.span)
        return super().value(cursor, macro)

    def effect(self, cursor: Cursor) -> None:
        """`assert` stays a macro, so that NDEBUG still removes it."""
        if cursor.kind == "DECL_REF_EXPR" and cursor.referenced in self.structs:  # As in `(void)m;`.
            return None
        if cursor.kind != "CONDITIONAL_OPERATOR" or not _is_failed_assertion(cursor.children[2]):
            return super().effect(cursor)
        with self.collecting() as statements:
            self._report("assert", cursor.children[:1], cursor)
        if contains(statements, ir.Store, ir.Atomic) or assigned(statements) - set(declared(statements)):
            raise refusal(cursor, "an assert with side effects")
        self.pending += statements

    def _report(self, name: Literal["assert", "printf"], arguments: list[Cursor], cursor: Cursor) -> None:
        self._in_report = True
        values = tuple(self.value(argument) for argument in arguments)
        self._in_report = False
        self.pending.append(ir.Report(name, values, span=cursor.span))

    def call(self, cursor: Cursor, wanted: bool) -> Expr:
        callee = cursor.referenced
        name = callee.name if callee else ""
        if name == "operator=" and not wanted and self.struct(cursor.arguments[0]) is not None:
            self.assign_struct(cursor)
            return ir.FALSE
        if callee is None or callee.kind != "FUNCTION_DECL":
            raise refusal(
                cursor, f"the member function or constructor {name}" if callee else "an indirect call"
            )
        if name.startswith("__builtin_") and (constant := cursor.constant) is not None:
            return ir.Literal(constant, type=cursor.type, span=cursor.span)
        if name == "printf" and not wanted and not (callee.is_users and callee.is_definition):
            self._report("printf", cursor.arguments, cursor)
            return ir.FALSE
        if callee.is_users and not name.startswith("__builtin_"):
            return self._call_users(cursor, callee)
        op = library.operation_of(name)
        if not (op or name == "__ldg" or name in library.SINE_AND_COSINE or library.ATOMIC.fullmatch(name)):
            raise refusal(cursor, f"a call to {name}")
        arguments = [self.value(argument) for argument in cursor.arguments]
        if op:
            return ir.Call(name, tuple(arguments), op, type=checked_type(cursor), span=cursor.span)
        if name == "__ldg":
            return replace(ir.load(*ir.subscript(arguments[0]), cursor.span), intrinsic=name)
        if name in library.SINE_AND_COSINE:
            angle = self.held(arguments[0], "angle")
            for function, op, pointer in zip(
                library.SINE_AND_COSINE[name], ("sin", "cos"), arguments[1:], strict=True
            ):
                value = ir.Call(function, (angle,), op, type=angle.type, span=cursor.span)
                self.assign(cast(Target, element_at(*ir.subscript(pointer), cursor)), value, cursor)
            return ir.FALSE
        old = Symbol("old", checked_type(cursor)) if wanted else None
        self.pending += [ir.Declare(old)] if old else []
        self.pending.append(
            ir.Atomic(name, *ir.subscript(arguments[0]), tuple(arguments[1:]), old, span=cursor.span)
        )
        return ir.read(old) if old else ir.FALSE

    def _call_users(self, cursor: Cursor, callee: Cursor) -> Expr:
        if not callee.is_definition:
            raise refusal(cursor, f"{callee.name}, a function with no body here")
        function, statements = self.unit.function(callee), len(self.pending)
        arguments, by_name = list[Expr](), set[int]()
        referents: list[tuple[Symbol, Cursor]] = []
        is_called = is_pure(function) and not any(record_held(one, True) for one in callee.arguments)
        for parameter, argument in zip(callee.arguments, cursor.arguments, strict=True):
            given = argument if argument.place.file else parameter.initialiser or argument  # Or its default.
            first = len(arguments)
            if record_held(parameter, or_referred_to=True):
                members = self.known_struct(given).values()
                arguments += [ir.read(member) for member in members if parameter.name]
                by_name.update(range(first, len(arguments)) if parameter.is_reference else ())
            elif takes_address(parameter):
                arguments.append(address_of(self.target(given), given))
            elif parameter.is_reference and not is_called:
                arguments.append(self.bound(self.value(given)))
                by_name.add(len(arguments) - 1)
            else:
                arguments.append(self.value(given))
            variables = (one for one in arguments[first:] if isinstance(one, ir.Read | ir.AddressOf))
            referents += [(one.symbol, parameter) for one in variables if parameter.is_reference]
        _check_apart(referents, cursor)
        if not is_called or callee.is_instantiation:
            if size_of(function) > MAX_SIZE:
                raise Unsupported(f"inlining {callee.name} would make it too large", cursor.span)
            work, result = expand(function, arguments, by_name)
            self.pending += work
            return result or ir.FALSE
        call = ir.Call(
            callee.qualified_name, tuple(arguments), None, function, type=cursor.type, span=cursor.span
        )
        if not is_integer(function.result) or not is_one_expression(function) or not is_small(function):
            return call
        # Index helpers are seen through, and printed as the author's call for as long as that is right.
        at, written = (
            cursor.place,
            len(self.pending) == statements and cursor.spelled_at.start == cursor.place.start,
        )
        text = self.unit.text_of(at.file).snippet(at.start, at.end) if written else ""
        stable = text.endswith(")") and self.is_reusable(text)
        return replace(
            as_expression(function, arguments), macro=text if stable else None, parenthesised=False
        )


def _is_failed_assertion(cursor: Cursor) -> bool:
    """The C library's `assert` ends in this call."""
    return cursor.kind == "CALL_EXPR" and cursor.name == "__assert_fail"


def _check_apart(referents: list[tuple[Symbol, Cursor]], call: Cursor) -> None:
    """A function is lowered as if the members of its structs had no other names."""
    for symbol in dict.fromkeys(symbol for symbol, parameter in referents if parameter.struct):
        names = [parameter for other, parameter in referents if other is symbol]
        if len(names) > 1 and any(map(takes_address, names)):
            raise refusal(call, f"two references to {symbol.name} in one call")


def takes_address(parameter: Cursor) -> bool:
    """A `const &` to a scalar is passed as the value."""
    return parameter.is_reference and not (isinstance(parameter.type, Pointer) and parameter.type.const)


def is_pure(function: ir.Function) -> bool:
    """Whether converted code can go on calling it: it sees no memory or thread coordinates, and is silent."""
    scalar = all(
        isinstance(type_, Scalar) for type_ in (function.result, *(p.type for p in function.parameters))
    )
    if any(symbol.space in ("module", "shared") for symbol in reads(function.body)):
        return False
    return scalar and not contains(
        function.body, ir.Coordinate, ir.Report, ir.Barrier, ir.Collective, ir.Foreign
    )
