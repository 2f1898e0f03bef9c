"""What every part of lowering a function shares: its names, its new variables, and places to write to."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol

from halfconv.diagnostics import Unsupported
from halfconv.frontend.assumptions import shaping
from halfconv.frontend.clang import Cursor
from halfconv.frontend.macros import Macros
from halfconv.frontend.shapes import shape_of
from halfconv.frontend.text import Text
from halfconv.frontend.typemap import is_nameable
from halfconv.frontend.values import (
    Context,
    Hold,
    NeedsMemory,
    Pointing,
    Projection,
    decayed,
    pinned,
    pointer_to,
)
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Stmt, Symbol
from halfconv.ir.traverse import assigned, contains, copied, declared, find, reads, walk
from halfconv.ir.types import (
    Array,
    Opaque,
    Pointer,
    Scalar,
    Type,
    innermost,
)

_DESCRIPTIONS = {
    "CXX_NEW_EXPR": "new",
    "CXX_DELETE_EXPR": "delete",
    "CXX_DYNAMIC_CAST_EXPR": "dynamic_cast",
    "STRING_LITERAL": "a string",
}

DROPPED = (
    "TYPEDEF_DECL",
    "TYPE_ALIAS_DECL",
    "ENUM_DECL",
    "STRUCT_DECL",
    "CLASS_DECL",
    "UNION_DECL",
    "FUNCTION_DECL",
    "USING_DECLARATION",
    "USING_DIRECTIVE",
    "NAMESPACE_ALIAS",
)


class Unit(Protocol):
    """What lowering one function needs from the file around it."""

    macros: Macros
    declarations: list[Cursor]
    is_converted: bool

    def text_of(self, file: str) -> Text: ...
    def function(self, definition: Cursor) -> ir.Function: ...
    def module_variable(self, declaration: Cursor) -> Symbol: ...
    def constant_name(self, use: Cursor) -> str | None: ...


def refusal(cursor: Cursor, what: str | None = None) -> Unsupported:
    what = what or _DESCRIPTIONS.get(cursor.kind) or f"this {cursor.kind.lower().replace('_', ' ')}"
    return Unsupported(f"it uses {what}, which halfconv does not convert", cursor.span)


def checked_name(name: str, cursor: Cursor) -> str:
    """Local types are not declared again."""
    if not is_nameable(name):
        raise refusal(cursor, "a local, private or unnamed type where converted code would have to name it")
    return name


def checked_type(cursor: Cursor) -> Type:
    if isinstance(inner := innermost(cursor.type), Opaque):
        checked_name(inner.name, cursor)
        if "[" in cursor.layers.around and inner.name.endswith("]"):
            raise refusal(cursor, "an array whose length is not constant")
    return cursor.type


def escaped(code: str) -> str:
    """For the text of a `Foreign`."""
    return code.replace("{", "{{").replace("}", "}}")


def takes_address(parameter: Cursor) -> bool:
    """Whether it is a reference through which a function may write."""
    return parameter.is_reference and not points_to_const(parameter.type)


def symbol_for(declaration: Cursor, macros: Macros | None, authored: bool) -> Symbol:
    """With no `macros`, the author's name for the type is not kept: it may be out of scope."""
    is_parameter, type_ = declaration.kind == "PARM_DECL", declaration.type
    if declaration.is_reference and not takes_address(declaration) and isinstance(type_, Pointer):
        type_ = type_.element
    spelling = declaration.type_spelling
    # A typedef of a pointer, or one from inside the function, cannot be reused.
    reusable = re.fullmatch(r"[\w: ]+", spelling) and spelling != "auto" and declaration.names_scalar_globally
    reusable = reusable and "volatile" not in declaration.resolved_spelling
    return Symbol(
        declaration.name,
        type_,
        "parameter" if is_parameter else "local",
        const=declaration.holds_const and not (is_parameter and isinstance(type_, Pointer)),
        restrict=declaration.is_restrict and macros is not None,
        spelling=macros.name_for_type(declaration, spelling) if macros and reusable else None,
        authored=authored and bool(declaration.name),
        span=declaration.span,
        volatile=declaration.holds_volatile and not is_parameter,
    )


class Lowering:
    def __init__(self, unit: Unit, definition: Cursor) -> None:
        self.unit, self.definition = unit, definition
        self.context = Context()
        self.symbols: dict[Cursor, Symbol] = {}
        self.aliases: dict[Cursor, Expr] = {}  # The names that are not one variable, and what they stand for.
        self.this: Expr | None = None
        self.pending: list[Stmt] = []
        self.is_kernel = definition.is_kernel
        # The author's text can be reused only where its names will mean what they did. Inlining moves a
        # helper's text to another scope, and lowering drops local declarations other than variables.
        inside = list(definition.walk())[1:] if self.is_kernel else []
        self._keeps_scope = self.is_kernel and not any(map(_is_dropped, inside))

    def is_reusable(self, text: str) -> bool:
        macros = self.unit.macros
        if macros.is_constant(text):
            return True
        if not self._keeps_scope or any(one.kind == "PARM_DECL" for one in self.context.in_memory):
            return False
        is_sized = any("sizeof" in code for code in (text, *(macro.body for macro in macros.used_by(text))))
        return not is_sized and macros.is_stable(text)

    def assume(self, cursor: Cursor) -> None:
        """What `cursor` says is worked into the IR, so another build must not change the macros in it."""
        at, macros = cursor.place, self.unit.macros
        if cursor.is_users and at.file:
            used = macros.used_by(self.unit.text_of(at.file).snippet(at.start, at.end))
            constants = (one for one in used if macros.is_constant(one.name) and macros.is_stable(one.name))
            self.context.assumed |= dict.fromkeys(f"({one.name}) == ({one.body})" for one in constants)

    def assume_all(self, cursor: Cursor) -> None:
        """The same, and for the constants and the types that it names."""
        for one in shaping(cursor):
            self.assume(one)

    @contextmanager
    def collecting(self) -> Iterator[list[Stmt]]:
        outer, self.pending = self.pending, []
        try:
            yield self.pending
        finally:
            self.pending = outer

    def generated(self, value: Expr, name: str, const: bool = False) -> Symbol:
        """A new variable that could hold `value`."""
        symbol = Symbol(name, decayed(value), const=const)
        self.context.generated.add(symbol)
        return symbol

    def held(self, value: Expr, name: str, const: bool = False) -> ir.Read:
        """`value` as it is now, whatever later statements do."""
        symbol = self.generated(value, name, const)
        self.pending.append(ir.Declare(symbol, value, span=value.span))
        return ir.read(symbol)

    def as_it_was(self, value: Expr, start: int) -> Expr:
        """`value` as it was before the pending statements from `start` on, which may change what it reads."""
        later = self.pending[start:]
        if not later or not isinstance(value.type, Scalar | Pointer) or contains(value, Pointing):
            return value
        if not reads(value) & assigned(later) and not (contains(value, ir.Load) and _writes_memory(later)):
            return value
        symbol = self.generated(value, "earlier")
        self.pending.insert(start, ir.Declare(symbol, value, span=value.span))
        return ir.read(symbol)

    def in_memory(self, symbol: Symbol, value: Expr | None) -> Expr:
        """Declares a variable whose address is needed."""
        type_ = Array(symbol.type, 1, is_bare=True)
        symbol, first = replace(symbol, type=type_, space="local", const=False, restrict=False), None
        if value and isinstance(type_.element, Opaque):  # It may have no default constructor, and no copy.
            last = self.pending[-1] if self.pending else None
            if isinstance(last, ir.Declare) and value == ir.read(last.symbol) and last.value:
                value = self.pending.pop().value if last.symbol in self.context.generated else value  # type: ignore[attr-defined]
            assert value
            whole = (
                value if isinstance(value, ir.Foreign) else ir.Foreign("{0}", (value,), "none", type=type_)
            )
            value, first = (
                None,
                ir.Foreign(whole.text, whole.arguments, whole.effects, whole.steers, type=type_),
            )
        self.pending.append(ir.Declare(symbol, first, span=symbol.span))
        if value:
            self.pending.append(ir.Store(ir.read(symbol), ir.number(0), value, span=symbol.span))
        return ir.load(ir.read(symbol), ir.number(0))

    def origin_of(self, value: Expr) -> Cursor | None:
        """The declaration that must go to memory if `value` is to have an address."""
        while isinstance(value, ir.Foreign) and value.arguments:
            value = value.arguments[0]
        if isinstance(value, ir.Foreign):
            return self.context.origins.get(value.text.partition(".")[0])
        return self.context.origins.get(value.symbol) if isinstance(value, ir.Read) else None

    def bound(self, value: Expr, name: str = "element", hold: Hold | None = None) -> Expr:
        """What a reference to `value` stands for from here on."""
        hold = hold or self.held
        match value:
            case ir.Load(base, index, None):
                return ir.load(pinned(base, hold, name), pinned(index, hold, name))
            case ir.Select(condition, ir.Read() | ir.Literal(), ir.Read() | ir.Literal()):
                return replace(value, condition=hold(condition, f"{name}_is_first"), macro=None)
            case ir.Select(condition, ir.Load(intrinsic=None), ir.Load(intrinsic=None)):
                return ir.load(hold(self.address_of(value, self.definition), name), ir.number(0))
            case ir.Read() | ir.Literal() | Projection() | Pointing():
                return replace(value, macro=None)
        copy = hold(value, name)
        if isinstance(copy, ir.Read) and isinstance(value, ir.Select):
            self.context.stand_ins.add(copy.symbol)
        return copy

    def address_of(self, value: Expr, cursor: Cursor) -> Expr:
        match value:
            case ir.Load(base, index):
                return replace(pointer_to(base, index), span=cursor.span)
            case ir.Read(Symbol(space="module")):
                return ir.Foreign("(&{0})", (value,), "none", type=Pointer(value.type, const=True))
            case ir.Read(symbol) if symbol not in self.context.stand_ins:
                return ir.AddressOf(symbol, type=Pointer(value.type, symbol.const), span=cursor.span)
            case ir.Select(condition, chosen, other):
                a, b = self.address_of(chosen, cursor), self.address_of(other, cursor)
                types = [type_ for type_ in map(decayed, (a, b)) if isinstance(type_, Pointer)]
                return ir.Select(condition, a, b, type=max(types, key=lambda type_: type_.const))
        raise NeedsMemory(self.origin_of(value))

    def apart(self, lower: Callable[[Cursor], Expr | None], cursor: Cursor) -> tuple[ir.Body, Expr]:
        with self.collecting() as statements:
            value = lower(cursor)
        return tuple(statements), value or ir.FALSE

    def assign(self, target: Expr, value: Expr, cursor: Cursor, sugar: str | None = None) -> None:
        match target:
            case ir.Read(symbol) if symbol.space != "module" and symbol not in self.context.stand_ins:
                self.pending.append(ir.Assign(symbol, value, span=cursor.span, sugar=sugar))
            case ir.Load(base, index):
                for member in find(base, Projection) if points_to_const(decayed(base)) else ():
                    raise NeedsMemory(self.origin_of(member))
                self.pending.append(ir.Store(base, index, value, span=cursor.span, sugar=sugar))
            case ir.Select(condition, chosen, other):
                value = self.held(value, "assigned")
                then, otherwise = (
                    self.apart(partial(self.assign, side, copied(value)), cursor)[0]
                    for side in (chosen, other)
                )
                self.pending.append(ir.If(condition, then, otherwise, span=cursor.span))
            case Pointing(struct):
                raise NeedsMemory(struct.origin)
            case _:
                raise NeedsMemory(self.origin_of(target))


def _writes_memory(statements: list[Stmt]) -> bool:
    """Other than the arrays that they declare."""
    own = {ir.read(symbol) for symbol in declared(statements) if isinstance(symbol.type, Array)}
    return any(
        isinstance(node, ir.Atomic | ir.Barrier)
        or (isinstance(node, ir.Store) and not (isinstance(node.base, ir.Read) and node.base in own))
        or (isinstance(node, ir.Foreign) and node.effects != "none")
        for node in walk(statements)
    )


def _is_dropped(cursor: Cursor) -> bool:
    """A local struct is taken apart, and one that is passed on may no longer have its type."""
    if cursor.kind == "CALL_EXPR":
        return any(argument.struct and shape_of(argument) for argument in cursor.arguments)
    if cursor.kind == "VAR_DECL":
        return cursor.is_reference or shape_of(cursor) is not None
    return cursor.kind in (*DROPPED, "LAMBDA_EXPR", "UNEXPOSED_DECL")


def points_to_const(type_: Type) -> bool:
    return isinstance(type_, Pointer) and type_.const
