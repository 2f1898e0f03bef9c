"""Lowers one function definition to IR."""

import re
from dataclasses import replace

from halfconv.frontend.calls import Calls, takes_address
from halfconv.frontend.clang import Cursor
from halfconv.frontend.expressions import (
    DROPPED,
    Unit,
    checked_type,
    cooperation,
    refusal,
)
from halfconv.frontend.macros import Macros
from halfconv.frontend.members import check_tables, flattened, record_held
from halfconv.frontend.text import decode
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Symbol
from halfconv.ir.traverse import contains, find, reads
from halfconv.ir.types import VOID, Array, Pointer, Scalar, Type, element_of


def lower_function(unit: Unit, definition: Cursor) -> ir.Function:
    return _Statements(unit, definition).function()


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


class _Statements(Calls):
    def __init__(self, unit: Unit, definition: Cursor) -> None:
        super().__init__(unit, definition)
        self.definition, self.text = definition, unit.text_of(definition.place.file)
        self.position = 0  # Comments before this offset have been placed.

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
        self.position = block.place.start
        body = self.body(block)
        for escaped in find(body, ir.AddressOf):
            raise refusal(definition, f"a pointer to the variable {escaped.symbol.name}")
        body = self.without_unread_copies(body)
        check_tables(parameters, body, definition)
        return ir.Function(definition.name, tuple(parameters), body, definition.result_type, definition.span)

    def body(self, cursor: Cursor) -> Body:
        is_block = cursor.kind == "COMPOUND_STMT"
        with self.collecting() as statements:
            for child in cursor.children if is_block else [cursor]:
                self.comments(child.place.start)
                self.statement(child)
            if is_block:
                self.comments(cursor.place.end - 1)
                self.position = max(self.position, cursor.place.end)
        while statements and statements[-1] == ir.Comment(""):
            statements.pop()
        return tuple(statements)

    def comments(self, end: int) -> None:
        """Places the comments and blank lines up to the offset `end`."""
        content = self.text.content
        for start, stop in [*self.text.comments_in(self.position, end), (end, end)]:
            gap = content[self.position : start]
            if self.pending and re.search(rb"\n\s*\n\s*$", gap):
                self.pending.append(ir.Comment(""))
            if stop > start:
                text = re.sub(r"\s*\n", "\n", decode(content[start:stop]))
                text = text.rstrip("\\ \t\n")  # A last backslash would swallow the next line.
                self.pending.append(ir.Comment(text, bool(self.pending) and b"\n" not in gap))
            self.position = max(self.position, stop)

    def statement(self, cursor: Cursor, pragma: str | None = None) -> None:
        kind, span, parts = cursor.kind, cursor.span, cursor.children
        if kind == "COMPOUND_STMT":
            self.pending.append(ir.Block(self.body(cursor), span=span))
        elif kind == "IF_STMT":
            if parts[0].kind in ("VAR_DECL", "DECL_STMT") or self.follows(parts[0]) == b";":
                raise refusal(cursor, "a declaration or statement in a condition")
            condition = self.value(parts[0])
            self.comments(parts[1].place.start)
            branches = [self.body(branch) for branch in parts[1:]]
            self.pending.append(ir.If(condition, *branches, span=span))
        elif kind in ("FOR_STMT", "WHILE_STMT", "DO_STMT"):
            self.loop(cursor, pragma)
        elif kind == "UNEXPOSED_STMT" and len(parts) == 1:
            lines = self.text.directives_in(cursor.place.start, parts[0].place.start)
            self.statement(parts[0], next((line.rest for line in lines if line.word == "pragma"), None))
        else:
            self.comments(cursor.place.end)
            self.simple(cursor)

    def follows(self, cursor: Cursor) -> bytes:
        if self.unit.macros.invocation_of(cursor):
            return b""
        return self.text.code[cursor.place.end : cursor.place.end + 200].lstrip()[:1]

    def simple(self, cursor: Cursor) -> None:
        kind, span = cursor.kind, cursor.span
        if kind == "DECL_STMT":
            for declaration in cursor.children:
                self.declare(declaration)
        elif kind == "RETURN_STMT":
            value = None
            if cursor.children and self.definition.result_type == VOID:
                self.effect(cursor.children[0])
            elif cursor.children:
                value = self.value(cursor.children[0])
            self.pending.append(ir.Return(value, span=span))
        elif kind in ("BREAK_STMT", "CONTINUE_STMT"):
            self.pending.append(ir.Break(span=span) if kind == "BREAK_STMT" else ir.Continue(span=span))
        elif cursor.is_expression:
            self.effect(cursor)
        elif kind != "NULL_STMT":
            raise refusal(cursor)

    def declare(self, declaration: Cursor) -> None:
        if declaration.kind in (*DROPPED, "STATIC_ASSERT"):
            return
        if declaration.kind != "VAR_DECL":
            raise refusal(declaration, "a local type")
        if declaration.has("CUDASHARED_ATTR"):
            raise cooperation(declaration, "shared memory")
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

    def loop(self, cursor: Cursor, pragma: str | None) -> None:
        if cursor.has("VAR_DECL"):
            raise refusal(cursor, "a declaration in a loop's condition")
        first, test, step, inner = self.loop_parts(cursor)
        with self.collecting() as start:
            if first:
                self.simple(first)
        with self.collecting() as steps:
            if step:
                self.effect(step)
        with self.collecting() as testing:
            condition = self.value(test) if test else ir.TRUE
        self.comments(inner.place.start)
        body = self.body(inner)
        is_do = cursor.kind == "DO_STMT"
        plain_steps = all(isinstance(stmt, ir.Assign | ir.Store) for stmt in steps)
        if (not plain_steps or (is_do and testing)) and contains(body, ir.Continue, into_loops=False):
            raise refusal(cursor, "continue in a loop whose header has side effects")
        if not plain_steps:
            body, steps = (ir.Block(body), *steps), []
        if testing:
            leave: Body = (*testing, ir.If(ir.negation(condition), (ir.Break(),)))
            body, condition = (ir.Block(body), *leave) if is_do else (*leave, *body), ir.TRUE
        if is_do and ir.converted(ir.number(0), condition.type) == condition and not _leaves(body):
            self.pending.append(ir.Block(body, span=cursor.span))  # The wrapper of a macro, not a loop.
            return
        stable = pragma if pragma and self.unit.macros.is_stable(pragma) and self.is_kernel else None
        loop = ir.Loop(tuple(start), condition, body, tuple(steps), not is_do, stable, span=cursor.span)
        self.pending.append(
            loop if ir.fits_loop_header(start) else ir.Block((*start, replace(loop, start=())))
        )

    def loop_parts(self, cursor: Cursor) -> tuple[Cursor | None, Cursor | None, Cursor | None, Cursor]:
        parts = cursor.children
        if cursor.kind != "FOR_STMT":
            test, body = parts if cursor.kind == "WHILE_STMT" else reversed(parts)
            return None, test, None, body
        if len(parts) == 4:
            return parts[0], parts[1], parts[2], parts[3]
        # Clang leaves out the missing parts, so the semicolons tell which are there.
        header = self.text.code[cursor.place.start : parts[-1].place.start]
        if header.count(b";") != 2:
            raise refusal(cursor, "a macro for an incomplete loop header")
        slots = {header[: part.place.start - cursor.place.start].count(b";"): part for part in parts[:-1]}
        return slots.get(0), slots.get(1), slots.get(2), parts[-1]


def _declarable(declaration: Cursor) -> Type:
    type_ = checked_type(declaration)
    if isinstance(type_, Pointer) and isinstance(type_.element, Array):
        raise refusal(declaration, "a pointer to an array")
    return type_


def _leaves(body: Body) -> bool:
    return contains(body, ir.Break, ir.Continue, into_loops=False)
