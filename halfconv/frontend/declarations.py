"""Lowers the parameters and variables of a function."""

import re
from abc import abstractmethod

from halfconv.frontend.calls import Calls, takes_address
from halfconv.frontend.clang import Cursor
from halfconv.frontend.expressions import (
    DROPPED,
    Unit,
    checked_type,
    refusal,
)
from halfconv.frontend.macros import Macros
from halfconv.frontend.members import check_tables, flattened, record_held
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Symbol
from halfconv.ir.traverse import find, reads
from halfconv.ir.types import VOID, Array, Pointer, Scalar, Type, element_of


def symbol_for(declaration: Cursor, macros: Macros, authored: bool) -> Symbol:
    is_parameter, type_ = declaration.kind == "PARM_DECL", declaration.type
    if declaration.is_reference and not takes_address(declaration):
        type_ = element_of(type_)
    spelling = declaration.type_spelling
    # A typedef of a pointer, or one from inside the function, cannot be reused.
    reusable = re.fullmatch(r"[\w: ]+", spelling) and spelling != "auto" and declaration.names_scalar_globally
    return Symbol(
        declaration.name,
        type_,
        "parameter" if is_parameter else "local",
        const=declaration.holds_const and not (is_parameter and isinstance(type_, Pointer)),
        restrict=declaration.is_restrict,
        spelling=macros.name_for_type(declaration, spelling) if reusable else None,
        authored=authored and bool(declaration.name),
        span=declaration.span,
    )


class Declarations(Calls):
    def __init__(self, unit: Unit, definition: Cursor) -> None:
        super().__init__(unit, definition)
        self.definition = definition

    @abstractmethod
    def body(self, cursor: Cursor) -> Body:
        """Of a block, or of one statement."""

    def function(self) -> ir.Function:
        definition = self.definition
        parameters: list[Symbol] = []
        for declaration in definition.arguments:
            if record := record_held(declaration, or_referred_to=not self.is_kernel):
                self.structs[declaration] = flattened(declaration, record, self.is_kernel)
                parameters += self.structs[declaration].values()
                continue
            (_declarable if self.is_kernel else checked_type)(declaration)
            self.symbols[declaration] = symbol = symbol_for(declaration, self.unit.macros, self.is_kernel)
            if takes_address(declaration):
                self.aliases[declaration] = ir.load(ir.read(symbol), ir.number(0))
            parameters.append(symbol)
        if not isinstance(definition.result_type, Scalar | Pointer) and definition.result_type != VOID:
            raise refusal(definition, f"{definition.name}, which returns a struct or a reference")
        if not definition.has("COMPOUND_STMT"):
            raise refusal(definition, f"{definition.name}, whose body does not compile")
        block = definition.children[-1]
        body = self.body(block)
        for escaped in find(body, ir.AddressOf):
            raise refusal(definition, f"a pointer to the variable {escaped.symbol.name}")
        body = self.without_unread_copies(body)
        check_tables(parameters, body, definition)
        return ir.Function(definition.name, tuple(parameters), body, definition.result_type, definition.span)

    def declare(self, declaration: Cursor) -> None:
        if declaration.kind in (*DROPPED, "STATIC_ASSERT"):
            return
        if declaration.kind != "VAR_DECL":
            raise refusal(declaration, "a local type")
        if declaration.storage in ("STATIC", "EXTERN") and not declaration.holds_const:
            raise refusal(declaration, "a static variable")
        initialiser = declaration.initialiser
        if initialiser and record_held(declaration, or_referred_to=True):
            return self.declare_struct(declaration, self.known_struct(initialiser))
        if (
            initialiser
            and initialiser.kind == "CALL_EXPR"
            and not isinstance(declaration.type, Scalar | Pointer)
        ):
            self.effect(initialiser)  # Its refusal, if any, says more than the type's.
        _declarable(declaration)
        if initialiser and declaration.is_reference:
            self.aliases[declaration] = self.bound(self.value(initialiser))
            return
        self.symbols[declaration] = symbol = symbol_for(declaration, self.unit.macros, self.is_kernel)
        parts = declaration.expressions
        value = self.value(parts.pop()) if initialiser else None
        if value and symbol in reads(value):
            raise refusal(declaration, f"{symbol.name} in its own initialiser")
        extents = [self.value(part) for part in reversed(parts)] if isinstance(symbol.type, Array) else []
        self.pending.append(ir.Declare(symbol, value, tuple(extents), span=declaration.span))


def _declarable(declaration: Cursor) -> Type:
    type_ = checked_type(declaration)
    if isinstance(type_, Pointer) and isinstance(type_.element, Array):
        raise refusal(declaration, "a pointer to an array")
    return type_
