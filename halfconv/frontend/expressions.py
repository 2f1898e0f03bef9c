"""Lowers clang's expressions. Their effects become statements ahead of the value."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import cast

from halfconv.diagnostics import Unsupported
from halfconv.frontend.clang import Cursor
from halfconv.frontend.lowering import Lowering, Unit, checked_type, points_to_const, refusal
from halfconv.frontend.shapes import Shape, shape_for, shape_of
from halfconv.frontend.values import (
    Closure,
    Parts,
    Pointing,
    Stored,
    casts_reference,
    decayed,
    element_at,
    truth,
)
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import contains, copied
from halfconv.ir.types import (
    BOOL,
    INT,
    VOID,
    Array,
    Opaque,
    Pointer,
    Scalar,
    common_type,
    innermost,
    is_integer,
    is_narrow,
)
from halfconv.limits import MAX_DEPTH

_CASTS = ("CSTYLE_CAST_EXPR", "CXX_FUNCTIONAL_CAST_EXPR", "CXX_STATIC_CAST_EXPR")
_CASTS_OF_POINTERS = ("CXX_REINTERPRET_CAST_EXPR", "CXX_CONST_CAST_EXPR")
_LITERALS = ("INTEGER_LITERAL", "FLOATING_LITERAL", "CHARACTER_LITERAL", "CXX_BOOL_LITERAL_EXPR")
COORDINATES = ("threadIdx", "blockIdx", "blockDim", "gridDim")


class Expressions(Lowering, ABC):
    def __init__(self, unit: Unit, definition: Cursor) -> None:
        super().__init__(unit, definition)
        self._expansions = unit.macros.whole_expansions(definition)
        self._depth = 0

    def value(self, cursor: Cursor, macro: str | None = None) -> Expr:
        if self._depth >= MAX_DEPTH:
            raise Unsupported(f"an expression is nested more than {MAX_DEPTH} deep", cursor.span)
        if not macro and (text := self._expansions.get(id(cursor))) and self.is_reusable(text):
            macro = text
        self._depth += 1
        try:
            if cursor.kind == "UNEXPOSED_EXPR" and len(cursor.children) == len(cursor.expressions) == 1:
                return self._converted(self.value(cursor.children[0], macro), cursor)
            statements = len(self.pending)
            result = self.typed(self._explicit(cursor), cursor)
        finally:
            self._depth -= 1
        is_plain = not isinstance(result, Parts | Stored | Closure | Pointing | ir.AddressOf)
        return (
            _named(result, macro, cursor)
            if macro and is_plain and len(self.pending) == statements
            else result
        )

    def values(self, cursors: Iterable[Cursor]) -> list[Expr]:
        """From left to right. C++ promises that only between braces, but it is what nvcc does."""
        lowered = [(self.value(cursor), len(self.pending)) for cursor in cursors]
        return [self.as_it_was(value, start) for value, start in reversed(lowered)][::-1]

    def condition(self, cursor: Cursor) -> Expr:
        return truth(self.value(cursor))

    def effect(self, cursor: Cursor) -> None:
        """Lowers an expression whose value nobody reads."""
        if cursor.kind in ("PAREN_EXPR", "UNEXPOSED_EXPR", *_CASTS) and len(cursor.expressions) == 1:
            self.effect(cursor.expressions[0])
        elif cursor.kind == "BINARY_OPERATOR" and cursor.name == ",":
            for side in cursor.children:
                self.effect(side)
        elif cursor.kind == "CALL_EXPR":
            self.call(cursor, wanted=False)
        elif is_update(cursor):
            self._update(cursor, wanted=False)
        elif cursor.kind == "UNEXPOSED_EXPR" and cursor.type == VOID and not cursor.expressions:
            pass  # It is `void()`.
        elif cursor.kind == "CONDITIONAL_OPERATOR":
            condition = self.condition(cursor.children[0])
            then, otherwise = (self.apart(self.effect, side)[0] for side in cursor.children[1:])
            self.pending.append(ir.If(condition, then, otherwise, span=cursor.span))
        else:
            self.value(cursor)

    def target(self, cursor: Cursor) -> Expr:
        return replace(self.value(cursor), macro=None, parenthesised=False)

    def _explicit(self, cursor: Cursor) -> Expr:
        kind, span, parts, type_ = cursor.kind, cursor.span, cursor.expressions, cursor.type
        if kind == "MEMBER_REF_EXPR":
            return self.member(cursor)
        if kind == "DECL_REF_EXPR":
            return self._reference(cursor)
        if kind == "CALL_EXPR":
            return self.call(cursor, wanted=True)
        if kind in ("CXX_NULL_PTR_LITERAL_EXPR", "GNU_NULL_EXPR"):
            return ir.NULL
        if kind in ("PAREN_EXPR", "COMPOUND_LITERAL_EXPR"):
            return replace(self.value(parts[-1]), parenthesised=True)
        if is_update(cursor):
            return self._update(cursor, wanted=True)
        if kind == "LAMBDA_EXPR":
            return self.closure(cursor)
        if kind == "CXX_THIS_EXPR" and self.this:
            return self.address_of(copied(self.this), cursor)
        is_constant = kind in (*_LITERALS, "CXX_UNARY_EXPR", "SIZE_OF_PACK_EXPR")
        if (is_constant or (kind == "UNEXPOSED_EXPR" and not parts)) and (
            constant := cursor.constant
        ) is not None:
            if kind == "CXX_UNARY_EXPR":
                self.assume_all(cursor)
            text, name, assumes = self.unit.macros.spelling_of(cursor) if kind in _LITERALS else (None,) * 3
            return ir.Literal(constant, name, text, assumes=assumes, type=type_, span=span)
        if kind in (*_CASTS, *_CASTS_OF_POINTERS) and parts:
            return self._cast(cursor)
        if kind == "INIT_LIST_EXPR":
            return self.braced(cursor)
        if kind == "ARRAY_SUBSCRIPT_EXPR":
            base, index = sorted(
                (self.value(part) for part in parts), key=lambda x: isinstance(x.type, Scalar)
            )
            return element_at(base, index if is_integer(index.type) else ir.converted(index, INT), cursor)
        if kind == "UNARY_OPERATOR":
            return self._unary(cursor)
        if kind == "BINARY_OPERATOR":
            return self._binary(cursor)
        if kind == "CONDITIONAL_OPERATOR" and (shape := shape_of(cursor)):
            return self.chosen_struct(self.condition(parts[0]), shape, cursor)
        if kind == "CONDITIONAL_OPERATOR":
            return self.choice(self.condition(parts[0]), self.value, parts[1:], cursor)
        if kind == "UNEXPOSED_EXPR" and len(parts) == 4:
            raise refusal(cursor, "`?:` with no middle operand")
        raise refusal(cursor)

    def _converted(self, value: Expr, cursor: Cursor) -> Expr:
        type_ = cursor.type
        if isinstance(type_, Opaque) or isinstance(value, Parts | Stored | Closure):
            return value
        if isinstance(value, Pointing) and (type_ == BOOL or _is_related(value.struct.shape, cursor)):
            return ir.TRUE if type_ == BOOL else value
        if not isinstance(type_, Pointer | Array):
            if isinstance(value, ir.Load) and cursor.holds_volatile:
                return replace(value, base=_volatile(value.base), macro=None)
            return ir.converted(value, type_)
        if isinstance(value, ir.Literal) and not value.value:
            return ir.NULL
        if innermost(type_) == innermost(value.type) or isinstance(type_, Array):
            return _volatile(value) if isinstance(type_, Pointer) and type_.volatile else value
        return ir.converted(value, checked_type(cursor))

    def _cast(self, cursor: Cursor) -> Expr:
        inner, type_ = cursor.expressions[-1], cursor.type
        value = self.value(inner)
        if isinstance(value, Parts | Stored | Pointing):
            shape = value.struct.shape if isinstance(value, Pointing) else value.shape
            if _is_related(shape, cursor) and isinstance(type_, Pointer) == isinstance(value, Pointing):
                return value
        if inner.type != type_ and casts_reference(cursor):
            address = value if isinstance(inner.type, Array) else self.address_of(value, cursor)
            pointer = Pointer(cursor.element_type, cursor.holds_const, cursor.holds_volatile)
            checked_type(cursor)
            return element_at(ir.Convert(address, "", type=pointer, span=cursor.span), ir.number(0), cursor)
        if isinstance(value, ir.Convert) and value.cast is None and not value.parenthesised:
            # Clang puts the conversion in an implicit cast under the written one.
            value = value.operand if value.type == type_ else value
        if isinstance(type_, Pointer) and isinstance(source := decayed(value), Pointer):
            if replace(source, const=type_.const) == type_ and type_.const >= source.const:
                return value
        elif value.type == type_ or isinstance(value, Closure):
            return value
        name = cursor.type_spelling if is_integer(type_) else ""
        portable = name if re.fullmatch(r"(std::)?(size|ptrdiff|u?int\d+)_t", name) else ""
        return ir.Convert(value, portable, type=checked_type(cursor), span=cursor.span)

    def member(self, cursor: Cursor) -> Expr:
        """Of a thread coordinate. Structs are a subclass's."""
        owner = cursor.children[0] if cursor.children else cursor
        axis = cursor.referenced.name if cursor.referenced else self._member_name(cursor)
        if owner.name not in COORDINATES or not owner.referenced or owner.referenced.is_users or not axis:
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
            return replace(copied(self.aliases[declaration]), span=span)
        if declaration in self.symbols:
            return replace(ir.read(self.symbols[declaration]), span=span)
        if declaration and declaration.kind in ("FUNCTION_DECL", "CXX_METHOD"):
            return self._function_pointer(declaration, cursor)
        if declaration is None or declaration.kind not in ("VAR_DECL", "ENUM_CONSTANT_DECL"):
            if isinstance(cursor.type, Scalar) and (constant := cursor.constant) is not None:
                return ir.Literal(constant, self.unit.constant_name(cursor), type=cursor.type, span=span)
            if declaration is None and cursor.expressions:  # A template's argument that is an address.
                return self.value(cursor.expressions[-1])
            raise refusal(cursor, f"{cursor.name} as a value")
        is_on_device = declaration.has("CUDACONSTANT_ATTR") or declaration.has("CUDADEVICE_ATTR")
        is_on_device = is_on_device or bool(declaration.space)
        is_enumerator = declaration.kind == "ENUM_CONSTANT_DECL"
        is_const = declaration.holds_const or declaration.space == "constant"
        if is_enumerator or (is_const and isinstance(cursor.type, Scalar)):
            constant = declaration.constant if is_enumerator else cursor.constant
            nameable = all(scope.kind in ("NAMESPACE", "ENUM_DECL") for scope in declaration.scopes)
            if constant is not None and not is_narrow(cursor.type):
                name = declaration.qualified_name if nameable and not declaration.is_instantiation else None
                if name is None:
                    self.assume_all(declaration)
                    self.assume_all(cursor)
                return ir.Literal(constant, name, type=cursor.type, span=span)
        initialiser = declaration.initialiser if declaration.holds_const and not is_on_device else None
        if initialiser and not isinstance(cursor.type, Array) and declaration.is_users:
            return self.value(initialiser)  # Device code may use the value of a host's constant, and no more.
        if declaration.name in COORDINATES and not declaration.is_users:
            raise refusal(cursor, f"{declaration.name} other than as a vector or by member")
        variable = replace(ir.read(self.unit.module_variable(declaration)), span=span)
        is_bare = isinstance(variable.type, Array) and variable.type.is_bare
        return element_at(variable, ir.number(0), cursor) if is_bare else variable

    def _function_pointer(self, function: Cursor, cursor: Cursor) -> Expr:
        arguments = function.template_arguments if function.is_instantiation else []
        chosen = f"<{', '.join(one or '(unnamed)' for one in arguments)}>" if arguments else ""
        type_ = function.type
        assert isinstance(type_, Opaque)
        text = (
            f"({type_.name[len('decltype(') : -2]}{function.outside_name}{chosen})"  # It picks the overload.
        )
        if self.context.functions.setdefault(text, function) != function:
            raise refusal(cursor, f"two functions named {function.name}")
        return ir.Foreign(text, (), "none", type=type_, span=cursor.span)

    def _unary(self, cursor: Cursor) -> Expr:
        op, (inner,) = cursor.unary_operator, cursor.children
        if op == "*" and inner.kind == "CXX_THIS_EXPR" and self.this:
            return copied(self.this)
        operand = self.value(inner)
        if inner.layers.base == "function" and operand.type == cursor.type:
            return operand
        if op == "&" and isinstance(inner.type, Array):
            return ir.Convert(operand, type=checked_type(cursor), span=cursor.span)
        if op == "&":
            return self.address_of(replace(operand, macro=None, parenthesised=False), cursor)
        if op == "*":
            return element_at(*ir.subscript(operand), cursor)
        if not op:
            raise refusal(cursor)
        if op == "!":
            return ir.converted(ir.Unary(op, truth(operand), type=BOOL, span=cursor.span), cursor.type)
        return operand if op == "+" else ir.Unary(op, operand, type=cursor.type, span=cursor.span)

    def _binary(self, cursor: Cursor) -> Expr:
        op, (first, second) = cursor.name, cursor.children
        if op == ",":
            self.effect(first)
            return self.value(second)
        if op in (".*", "->*"):
            raise refusal(cursor, "a pointer to a member")
        left = self.value(first)
        if op in ("&&", "||"):
            left, (statements, right) = truth(left), self.apart(self.condition, second)
            if statements:
                result = self.held(left, "holds")
                undecided = result if op == "&&" else ir.negation(result)
                self.pending.append(ir.If(undecided, (*statements, ir.Assign(result.symbol, right))))
                return ir.converted(result, cursor.type)
        else:
            start, right = len(self.pending), self.value(second)
            left = self.as_it_was(left, start)
        if isinstance(left.type, Scalar) and not isinstance(right.type, Scalar):
            left, right = right, left
        type_ = decayed(left) if isinstance(cursor.type, Array) else cursor.type
        if isinstance(left.type, Opaque):  # Pointers to functions.
            return ir.Foreign(f"({{0:operand}} {op} {{1:operand}})", (left, right), "none", type=type_)
        if op in (*ir.COMPARISONS, "&&", "||"):  # In C, they give an `int`.
            return ir.converted(ir.Binary(op, left, right, type=BOOL, span=cursor.span), type_)
        return ir.Binary(op, left, right, type=type_, span=cursor.span)

    def choice(
        self, condition: Expr, lower: Callable[[Cursor], Expr], parts: list[Cursor], cursor: Cursor | None
    ) -> Expr:
        """With no `cursor`, the sides give the type."""
        sides, span = [self.apart(lower, part) for part in parts], cursor.span if cursor else None
        types = [decayed(value) for _, value in sides]
        type_ = (
            cursor.type if cursor and not isinstance(cursor.type, Array) else max(types, key=points_to_const)
        )
        if not any(statements for statements, _ in sides):
            return ir.Select(condition, sides[0][1], sides[1][1], type=type_, span=span)
        result = Symbol("chosen", type_)
        self.context.stand_ins.add(result)
        then, otherwise = ((*statements, ir.Assign(result, value)) for statements, value in sides)
        self.pending += [ir.Declare(result), ir.If(condition, then, otherwise, span=span)]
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
        is_named_again = cursor in self.context.in_memory  # As in `(y[i] += 1) *= 2`.
        target = self.bound(target) if is_named_again else target
        before = self.held(copied(target), "before") if wanted and sugar in ("x++", "x--") else None
        value = combined(op, copied(target), operand) if op else operand
        if wanted and not before and isinstance(target, ir.Load) and not is_named_again:
            before = value = self.held(value, "assigned")
            self.context.stand_ins.add(before.symbol)
            self.context.origins[before.symbol] = cursor
        self.assign(target, value, cursor, sugar)
        return before or copied(target)

    @abstractmethod
    def typed(self, value: Expr, cursor: Cursor) -> Expr:
        """As `Parts` or `Stored`, if it is a struct that can be taken apart."""

    @abstractmethod
    def braced(self, cursor: Cursor) -> Expr: ...

    @abstractmethod
    def chosen_struct(self, condition: Expr, shape: Shape, cursor: Cursor) -> Expr: ...

    @abstractmethod
    def closure(self, cursor: Cursor) -> Expr: ...

    @abstractmethod
    def call(self, cursor: Cursor, wanted: bool) -> Expr:
        """`wanted` says that its value is read."""


def _is_related(shape: Shape, cursor: Cursor) -> bool:
    """Whether the class that `cursor` is, or points to, is `shape` or a base of it."""
    other = (
        shape_for(cursor.layers.record) if cursor.layers.record and len(cursor.layers.around) < 2 else None
    )
    return other is not None and shape.includes(other)


def _volatile(pointer: Expr) -> Expr:
    type_ = decayed(pointer)
    if not isinstance(type_, Pointer) or type_.volatile:
        return pointer
    return ir.Convert(pointer, type=replace(type_, volatile=True), span=pointer.span)


def is_update(cursor: Cursor) -> bool:
    if cursor.kind == "UNARY_OPERATOR":
        return "x" in cursor.unary_operator
    return cursor.kind == "COMPOUND_ASSIGNMENT_OPERATOR" or (cursor.kind, cursor.name) == (
        "BINARY_OPERATOR",
        "=",
    )


def combined(op: str, target: Expr, operand: Expr) -> Expr:
    """The value that `target op= operand` assigns."""
    if not isinstance(target.type, Scalar) or not isinstance(operand.type, Scalar):
        return ir.binary(op, target, operand)
    shifts = op in ("<<", ">>")
    common = common_type(target.type, INT if shifts else operand.type)
    right = operand if shifts else ir.converted(operand, common)
    return ir.converted(ir.binary(op, ir.converted(target, common), right), target.type)


def _named(value: Expr, macro: str, cursor: Cursor) -> Expr:
    """Records that the text `macro` stands for `value`."""
    loose = not value.parenthesised and isinstance(value, ir.Binary | ir.Select | ir.Unary | ir.Convert)
    loose = loose and not (isinstance(value, ir.Convert) and value.macro)  # It is written as a call.
    if isinstance(value.type, Scalar) and not contains(value, ir.Read, ir.Coordinate, ir.Foreign):
        constant = cursor.constant
        if constant is not None and value.type != BOOL:
            return ir.Literal(constant, macro, loose=loose, type=value.type, span=cursor.span)
    return replace(value, macro=f"({macro})" if loose else macro, parenthesised=False)
