"""Lowers clang's expressions. Their effects become statements ahead of the value."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol, cast

from halfconv.diagnostics import Unsupported
from halfconv.frontend.clang import Cursor
from halfconv.frontend.macros import Macros
from halfconv.frontend.text import Text
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Stmt, Symbol
from halfconv.ir.traverse import contains
from halfconv.ir.types import (
    BOOL,
    INT,
    VOID,
    Array,
    Pointer,
    Scalar,
    Type,
    common_type,
    element_of,
    innermost,
    is_integer,
)
from halfconv.limits import MAX_DEPTH

_CASTS = ("CSTYLE_CAST_EXPR", "CXX_FUNCTIONAL_CAST_EXPR", "CXX_STATIC_CAST_EXPR")
_CASTS_OF_POINTERS = ("CXX_REINTERPRET_CAST_EXPR", "CXX_CONST_CAST_EXPR")
_LITERALS = ("INTEGER_LITERAL", "FLOATING_LITERAL", "CHARACTER_LITERAL", "CXX_BOOL_LITERAL_EXPR")
_COORDINATES = ("threadIdx", "blockIdx", "blockDim", "gridDim")
_DESCRIPTIONS = {
    "ASM_STMT": "inline assembly",
    "CXX_FOR_RANGE_STMT": "a range-based for",
    "GOTO_STMT": "goto",
    "LABEL_STMT": "a label",
    "LAMBDA_EXPR": "a lambda",
    "STRING_LITERAL": "a string",
    "SWITCH_STMT": "switch",
}

DROPPED = (
    "TYPEDEF_DECL",
    "TYPE_ALIAS_DECL",
    "ENUM_DECL",
    "USING_DECLARATION",
    "USING_DIRECTIVE",
    "NAMESPACE_ALIAS",
)

Target = ir.Read | ir.Load


class Unit(Protocol):
    """What lowering one function needs from the file around it."""

    macros: Macros

    def text_of(self, file: str) -> Text: ...
    def function(self, definition: Cursor) -> ir.Function: ...
    def module_variable(self, declaration: Cursor) -> Symbol: ...
    def constant_name(self, use: Cursor) -> str | None: ...


def refusal(cursor: Cursor, what: str | None = None) -> Unsupported:
    what = what or _DESCRIPTIONS.get(cursor.kind) or f"this {cursor.kind.lower().replace('_', ' ')}"
    return Unsupported(f"it uses {what}, which halfconv does not convert", cursor.span)


def cooperation(cursor: Cursor, through: str) -> Unsupported:
    reason = f"its threads cooperate through {through}; halfconv converts kernels with independent threads"
    return Unsupported(reason, cursor.span, "cooperating-threads")


def checked_type(cursor: Cursor) -> Type:
    inner = cursor.type.element if isinstance(cursor.type, Pointer) else cursor.type
    while isinstance(inner, Array):
        inner = inner.element
    if not isinstance(inner, Scalar) and inner != VOID:
        name = "a pointer to a pointer" if isinstance(inner, Pointer) else f"the type {cursor.type_spelling}"
        raise refusal(cursor, name)
    return cursor.type


class Expressions(ABC):
    def __init__(self, unit: Unit, definition: Cursor) -> None:
        self.unit = unit
        self.symbols: dict[Cursor, Symbol] = {}
        self.aliases: dict[Cursor, Target] = {}  # References, and what they are bound to.
        self.pending: list[Stmt] = []
        self.is_kernel = definition.has("CUDAGLOBAL_ATTR")
        # The author's text can be reused only where its names will mean what they did. Inlining moves a
        # helper's text to another scope, and lowering drops local declarations other than variables.
        self._keeps_scope = self.is_kernel and not any(map(_is_dropped, definition.walk()))
        self._expansions = {
            key: text
            for key, text in unit.macros.whole_expansions(definition).items()
            if self.is_reusable(text)
        }
        self._depth = 0

    def is_reusable(self, text: str) -> bool:
        macros = self.unit.macros
        is_sized = any("sizeof" in code for code in (text, *(macro.body for macro in macros.used_by(text))))
        return macros.is_constant(text) or (self._keeps_scope and not is_sized and macros.is_stable(text))

    @contextmanager
    def collecting(self) -> Iterator[list[Stmt]]:
        outer, self.pending = self.pending, []
        try:
            yield self.pending
        finally:
            self.pending = outer

    def held(self, value: Expr, name: str) -> ir.Read:
        """`value` as it is now, whatever later statements do."""
        symbol = Symbol(name, value.type)
        self.pending.append(ir.Declare(symbol, value, span=value.span))
        return ir.read(symbol)

    def value(self, cursor: Cursor, macro: str | None = None) -> Expr:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise Unsupported(f"an expression is nested more than {MAX_DEPTH} deep", cursor.span)
        macro = macro or self._expansions.get(id(cursor))
        if cursor.kind == "UNEXPOSED_EXPR" and len(cursor.children) == 1:
            result = self._converted(self.value(cursor.children[0], macro), cursor)
        else:
            statements = len(self.pending)
            result = self._explicit(cursor)
            if macro and len(self.pending) == statements:
                result = _named(result, macro, cursor)
        self._depth -= 1
        return result

    def effect(self, cursor: Cursor) -> None:
        """Lowers an expression whose value nobody reads."""
        if cursor.kind in ("PAREN_EXPR", "UNEXPOSED_EXPR", *_CASTS) and len(cursor.expressions) == 1:
            self.effect(cursor.expressions[0])
        elif cursor.kind == "BINARY_OPERATOR" and cursor.name == ",":
            for side in cursor.children:
                self.effect(side)
        elif cursor.kind == "CALL_EXPR":
            self.call(cursor, wanted=False)
        elif _is_update(cursor):
            self._update(cursor, wanted=False)
        elif cursor.kind == "CONDITIONAL_OPERATOR":
            condition = self.value(cursor.children[0])
            then, otherwise = (self._apart(self.effect, side)[0] for side in cursor.children[1:])
            self.pending.append(ir.If(condition, then, otherwise, span=cursor.span))
        else:
            self.value(cursor)

    def target(self, cursor: Cursor) -> Target:
        target = self.value(cursor)
        if isinstance(target, ir.Load) or (isinstance(target, ir.Read) and target.symbol.space != "module"):
            return replace(target, macro=None, parenthesised=False)
        raise refusal(cursor, "a write to something other than a local variable or an array element")

    def bound(self, value: Expr) -> Target:
        """What a reference to `value` stands for from here on."""
        if isinstance(value, ir.Load):
            return ir.load(self.held(ir.address(value.base, value.index), "element"), ir.number(0))
        return replace(value, macro=None) if isinstance(value, ir.Read) else self.held(value, "referent")

    def _apart(self, lower: Callable[[Cursor], Expr | None], cursor: Cursor) -> tuple[ir.Body, Expr]:
        with self.collecting() as statements:
            value = lower(cursor)
        return tuple(statements), value or ir.FALSE

    def _explicit(self, cursor: Cursor) -> Expr:
        kind, span, parts = cursor.kind, cursor.span, cursor.expressions
        if kind == "MEMBER_REF_EXPR":
            return self.member(cursor)
        if kind == "DECL_REF_EXPR":
            return self._reference(cursor)
        if kind == "CALL_EXPR":
            return self.call(cursor, wanted=True)
        if kind in ("CXX_NULL_PTR_LITERAL_EXPR", "GNU_NULL_EXPR"):
            return ir.NULL
        if kind == "PAREN_EXPR":
            return replace(self.value(parts[0]), parenthesised=True)
        if _is_update(cursor):
            return self._update(cursor, wanted=True)
        if kind in ("LAMBDA_EXPR", "STRING_LITERAL"):
            raise refusal(cursor)
        type_ = checked_type(cursor)
        if kind in (*_LITERALS, "CXX_UNARY_EXPR") and (constant := cursor.constant) is not None:
            text, name, assumes = self.unit.macros.spelling_of(cursor) if kind in _LITERALS else (None,) * 3
            return ir.Literal(constant, name, text, assumes=assumes, type=type_, span=span)
        if kind in (*_CASTS, *_CASTS_OF_POINTERS) and parts:
            return self._cast(cursor)
        if kind == "INIT_LIST_EXPR" and isinstance(type_, Array):
            return ir.Aggregate(tuple(self.value(part) for part in parts), type=type_, span=span)
        if kind == "INIT_LIST_EXPR":
            return ir.converted(self.value(parts[0]), type_) if parts else ir.number(0, type_)
        if kind == "ARRAY_SUBSCRIPT_EXPR":
            base, index = sorted(
                (self.value(part) for part in parts), key=lambda x: isinstance(x.type, Scalar)
            )
            return element_at(base, index if is_integer(index.type) else ir.converted(index, INT), cursor)
        if kind == "UNARY_OPERATOR":
            return self._unary(cursor)
        if kind == "BINARY_OPERATOR":
            return self._binary(cursor)
        if kind == "CONDITIONAL_OPERATOR":
            return self._choice(self.value(parts[0]), self._apart(self.value, parts[1]), parts[2], cursor)
        raise refusal(cursor)

    def _converted(self, value: Expr, cursor: Cursor) -> Expr:
        if isinstance(cursor.type, Pointer | Array):
            if isinstance(value, ir.Literal):
                return ir.NULL
            if innermost(cursor.type) == innermost(value.type):
                return value
        return ir.converted(value, checked_type(cursor))

    def _cast(self, cursor: Cursor) -> Expr:
        value = self.value(cursor.expressions[-1])
        if isinstance(value, ir.Convert) and value.cast is None and not value.parenthesised:
            value = value.operand  # Clang puts the conversion in an implicit cast under the written one.
        if isinstance(cursor.type, Pointer) and isinstance(value.type, Pointer):
            if cursor.type.element == value.type.element and cursor.type.const >= value.type.const:
                return value
        elif value.type == cursor.type:
            return value
        elif isinstance(cursor.type, Pointer) and isinstance(value.type, Scalar):
            raise refusal(cursor, "an integer as a pointer")
        name = cursor.type_spelling if is_integer(cursor.type) else ""
        portable = name if re.fullmatch(r"(std::)?(size|ptrdiff|u?int\d+)_t", name) else ""
        return ir.Convert(value, portable, type=cursor.type, span=cursor.span)

    def member(self, cursor: Cursor) -> Expr:
        """Of a thread coordinate. Structs are a subclass's."""
        owner = cursor.children[0] if cursor.children else cursor
        axis = cursor.referenced.name if cursor.referenced else self._member_name(cursor)
        if owner.name not in _COORDINATES or not owner.referenced or owner.referenced.is_users or not axis:
            raise refusal(cursor, f"a member of {owner.type_spelling}")
        return replace(ir.coordinate(owner.name, axis), span=owner.span)  # type: ignore[arg-type]

    def _member_name(self, cursor: Cursor) -> str:
        """Clang models `threadIdx.x` as a property, and libclang gives that no name."""
        at = cursor.children[0].spelled_at if cursor.children else cursor.spelled_at
        code = self.unit.text_of(at.file).code if at.file else b""
        match = re.compile(rb"\w+[\s\\]*\.[\s\\]*([xyz])\b").match(code, at.start)
        return match[1].decode() if match else ""

    def _reference(self, cursor: Cursor) -> Expr:
        declaration, span = cursor.referenced, cursor.span
        if declaration in self.aliases:
            return replace(self.aliases[declaration], span=span)
        if declaration in self.symbols:
            return replace(ir.read(self.symbols[declaration]), span=span)
        if declaration is None or declaration.kind not in ("VAR_DECL", "ENUM_CONSTANT_DECL"):
            if (constant := cursor.constant) is None:
                raise refusal(cursor, f"{cursor.name} as a value")
            return ir.Literal(constant, self.unit.constant_name(cursor), type=checked_type(cursor), span=span)
        in_memory = declaration.has("CUDACONSTANT_ATTR") and not declaration.holds_const
        is_enumerator = declaration.kind == "ENUM_CONSTANT_DECL"
        if is_enumerator or (declaration.holds_const and isinstance(cursor.type, Scalar) and not in_memory):
            constant = declaration.constant if is_enumerator else cursor.constant
            nameable = all(scope.kind in ("NAMESPACE", "ENUM_DECL") for scope in declaration.scopes)
            if constant is not None:
                name = declaration.qualified_name if nameable else None
                return ir.Literal(constant, name, type=cursor.type, span=span)
        return replace(ir.read(self.unit.module_variable(declaration)), span=span)

    def _unary(self, cursor: Cursor) -> Expr:
        op, (inner,) = cursor.unary_operator, cursor.children
        if op == "&":
            return address_of(self.target(inner), cursor)
        operand = self.value(inner)
        if op == "*":
            return element_at(*ir.subscript(operand), cursor)
        if not op:
            raise refusal(cursor)
        return operand if op == "+" else ir.Unary(op, operand, type=cursor.type, span=cursor.span)

    def _binary(self, cursor: Cursor) -> Expr:
        op, (first, second) = cursor.name, cursor.children
        if op == ",":
            self.effect(first)
            return self.value(second)
        left = self.value(first)
        if op in ("&&", "||"):
            statements, right = self._apart(self.value, second)
            if statements:
                result = self.held(left, "holds")
                undecided = result if op == "&&" else ir.negation(result)
                self.pending.append(ir.If(undecided, (*statements, ir.Assign(result.symbol, right))))
                return result
        else:
            right = self.value(second)
        if isinstance(left.type, Scalar) and not isinstance(right.type, Scalar):
            left, right = right, left
        return ir.Binary(op, left, right, type=cursor.type, span=cursor.span)

    def _choice(self, condition: Expr, first: tuple[ir.Body, Expr], second: Cursor, cursor: Cursor) -> Expr:
        sides = [first, self._apart(self.value, second)]
        if not any(statements for statements, _ in sides):
            return ir.Select(condition, sides[0][1], sides[1][1], type=cursor.type, span=cursor.span)
        result = Symbol("chosen", cursor.type)
        then, otherwise = ((*statements, ir.Assign(result, value)) for statements, value in sides)
        self.pending += [ir.Declare(result), ir.If(condition, then, otherwise, span=cursor.span)]
        return ir.read(result)

    def _update(self, cursor: Cursor, wanted: bool) -> Expr:
        """`=`, `+=`, `++` and their kin."""
        sugar: str | None
        if cursor.kind == "UNARY_OPERATOR":
            sugar, operand = cursor.unary_operator, cast(Expr, ir.number(1))
            op = "+" if "+" in sugar else "-"
        else:
            op, operand = cursor.name[:-1], self.value(cursor.children[1])
            sugar = "op=" if op else None
        with self.collecting() as effects:
            target = self.target(cursor.children[0])
        if effects and not isinstance(operand, ir.Literal):  # C++17 evaluates the right side first.
            operand = self.held(operand, "operand")
        self.pending += effects
        before = self.held(target, "before") if wanted and sugar in ("x++", "x--") else None
        value = _combined(op, target, operand) if op else operand
        if wanted and not before and isinstance(target, ir.Load):
            before = value = self.held(value, "assigned")
        self.assign(target, value, cursor, sugar)
        return before or target

    def assign(self, target: Target, value: Expr, cursor: Cursor, sugar: str | None = None) -> None:
        if isinstance(target, ir.Read):
            self.pending.append(ir.Assign(target.symbol, value, span=cursor.span, sugar=sugar))
        else:
            self.pending.append(ir.Store(target.base, target.index, value, span=cursor.span, sugar=sugar))

    @abstractmethod
    def call(self, cursor: Cursor, wanted: bool) -> Expr:
        """`wanted` says that its value is read."""


def _is_dropped(cursor: Cursor) -> bool:
    """A local struct is taken apart, and one that is passed on may no longer have its type."""
    if cursor.kind == "CALL_EXPR":
        return any(argument.struct for argument in cursor.arguments)
    return cursor.kind in DROPPED or (cursor.kind == "VAR_DECL" and cursor.struct is not None)


def _is_update(cursor: Cursor) -> bool:
    if cursor.kind == "UNARY_OPERATOR":
        return "x" in cursor.unary_operator
    return cursor.kind == "COMPOUND_ASSIGNMENT_OPERATOR" or (cursor.kind, cursor.name) == (
        "BINARY_OPERATOR",
        "=",
    )


def _combined(op: str, target: Expr, operand: Expr) -> Expr:
    """The value that `target op= operand` assigns."""
    if not isinstance(target.type, Scalar) or not isinstance(operand.type, Scalar):
        return ir.binary(op, target, operand)
    shifts = op in ("<<", ">>")
    common = common_type(target.type, INT if shifts else operand.type)
    right = operand if shifts else ir.converted(operand, common)
    return ir.converted(ir.binary(op, ir.converted(target, common), right), target.type)


def element_at(base: Expr, index: Expr, cursor: Cursor) -> Expr:
    if isinstance(base, ir.AddressOf) and index == ir.number(0):
        return ir.read(base.symbol)
    if isinstance(row := element_of(base.type), Array):
        return ir.Row(base, index, type=Pointer(row.element), span=cursor.span)
    return ir.load(base, index, cursor.span)


def address_of(target: Target, cursor: Cursor) -> Expr:
    if isinstance(target, ir.Load):
        return replace(ir.address(target.base, target.index), span=cursor.span)
    if not isinstance(target.type, Scalar):
        raise refusal(cursor, "the address of a pointer or an array")
    return ir.AddressOf(target.symbol, type=Pointer(target.type), span=cursor.span)


def _named(value: Expr, macro: str, cursor: Cursor) -> Expr:
    """Records that the text `macro` stands for `value`."""
    loose = not value.parenthesised and isinstance(value, ir.Binary | ir.Select | ir.Unary | ir.Convert)
    if isinstance(value.type, Scalar) and not contains(value, ir.Read, ir.Coordinate):
        constant = cursor.constant
        if constant is not None and value.type != BOOL:
            return ir.Literal(constant, macro, loose=loose, type=value.type, span=cursor.span)
    return replace(value, macro=f"({macro})" if loose else macro, parenthesised=False)
