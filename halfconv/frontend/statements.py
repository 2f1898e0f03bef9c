"""Lowers statements, and with them a whole function."""

import re
from collections.abc import Callable
from dataclasses import replace

from halfconv.diagnostics import Unsupported
from halfconv.frontend.assumptions import assumed_in
from halfconv.frontend.clang import Cursor
from halfconv.frontend.jumps import Case, Jump, Label, chosen_case, without_labels
from halfconv.frontend.loops import Loops
from halfconv.frontend.lowering import Unit, refusal
from halfconv.frontend.text import decode
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol
from halfconv.ir.traverse import assigned, copied, declared, find
from halfconv.ir.types import VOID, Pointer, Scalar, Type

_CASES = ("CASE_STMT", "DEFAULT_STMT")


class Statements(Loops):
    def __init__(self, unit: Unit, definition: Cursor) -> None:
        super().__init__(unit, definition)
        self.text = unit.text_of(definition.place.file)
        self.position = definition.children[-1].place.start if definition.children else 0
        # Comments before this offset have been placed.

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
        body = without_labels(tuple(statements))
        for jump in find(body, Jump) if cursor == self.definition.children[-1] else ():
            reason = f"its goto {jump.label} jumps into a block; move the label out to the level of the goto"
            raise Unsupported(reason, jump.span)
        return body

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
        elif kind in ("IF_STMT", "SWITCH_STMT"):
            with self.collecting() as statements:
                declares = self.branch(cursor) if kind == "IF_STMT" else self.switch(cursor)
            self.pending += [ir.Block(tuple(statements), span=span)] if declares else statements
        elif kind in ("FOR_STMT", "WHILE_STMT", "DO_STMT"):
            self.loop(cursor, self.reusable_pragma(pragma))
        elif kind == "CXX_FOR_RANGE_STMT":
            self.range_loop(cursor, self.reusable_pragma(pragma))
        elif kind == "UNEXPOSED_STMT" and len(parts) == 1:
            lines = self.text.directives_in(cursor.place.start, parts[0].place.start)
            self.statement(parts[0], next((line.rest for line in lines if line.word == "pragma"), None))
        elif kind == "LABEL_STMT":
            self.pending.append(Label(cursor.name, span=span))
            self.comments(parts[0].place.start)
            self.statement(parts[0])
        elif kind in _CASES:
            raise Unsupported("its switch jumps into a block or a loop; put each case at the top level", span)
        else:
            self.comments(cursor.place.end)
            self.simple(cursor)

    def _explicit(self, cursor: Cursor) -> Expr:
        if cursor.kind != "StmtExpr":
            return super()._explicit(cursor)
        (block,) = cursor.children
        if cursor.type == VOID:
            self.statement(block)
            return ir.FALSE
        *leading, last = block.children
        if not last.is_expression or not isinstance(cursor.type, Scalar | Pointer):
            raise refusal(cursor, "a statement expression whose value is not a number or a pointer")
        result = Symbol("outcome", cursor.type)
        with self.collecting() as statements:
            for child in leading:
                self.statement(child)
            value = self.value(last)
            self.pending.append(ir.Assign(result, value, span=last.span))
        self.pending += [ir.Declare(result), ir.Block(without_labels(tuple(statements)), span=cursor.span)]
        return ir.read(result)

    def branch(self, cursor: Cursor) -> bool:
        """Says whether the header declares anything."""
        header, parts = self.header(cursor), list(cursor.children)
        variable = parts.pop(0) if parts[0].kind == "VAR_DECL" else None
        first = parts.pop(0) if header.has_initialiser or not parts[0].is_expression else None
        if first:
            self.simple(first)
        if variable:
            self.declare(variable)
        test, *sides = parts
        if header.is_constexpr and not variable and (holds := test.constant) is not None:
            self.constant_branch(test, bool(holds), sides)
        else:
            condition = self.condition(test)
            self.comments(sides[0].place.start)
            branches = [self.body(side) for side in sides]
            self.pending.append(ir.If(condition, *branches, span=cursor.span))
        return bool(variable or (first and first.kind == "DECL_STMT"))

    def constant_branch(self, test: Cursor, holds: bool, sides: list[Cursor]) -> None:
        """An instantiation lacks the side that `if constexpr` discards, so `-D` must not choose it."""
        assumes = assumed_in(test, self.unit.macros)
        if assumes and not self.definition.is_instantiation:
            condition = self.condition(test)
            self.pending.append(ir.If(condition, *map(self.body, sides), span=test.span))
            return
        body: Body = ()
        for position, side in enumerate(sides):
            if position == (0 if holds else 1):
                body = self.body(side)
            self.position = max(self.position, side.place.end)
        if assumes:
            self.pending.append(ir.If(replace(ir.TRUE, assumes=assumes), body, span=test.span))
        else:
            self.pending += [ir.Block(body, span=test.span)] if declared(body) else body

    def switch(self, cursor: Cursor) -> bool:
        """Says whether the header declares anything."""
        if self.header(cursor).has_initialiser:  # libclang leaves it out of the tree.
            raise refusal(cursor, "a switch with an initialiser")
        *variables, test, block = cursor.children
        for variable in variables:
            self.declare(variable)
        selector, cases = self.value(test), [Case()]
        children = block.children if block.kind == "COMPOUND_STMT" else [block]
        for child in children:
            with self.collecting() as statements:
                statements += cases[-1].body[-1:]  # A comment may trail it.
                self.comments(child.place.start)
                if child.kind in _CASES:
                    cases[-1].body = (*cases[-1].body[:-1], *_trailing(statements))
                    del statements[: len(_trailing(statements))]
                    cases.append(Case())
                while child.kind in _CASES:
                    *values, child = child.children
                    cases[-1].is_default |= not values
                    cases[-1].tests += [self.case_test(values, selector.type)] if values else []
                    self.comments(child.place.start)
                self.statement(child)
            cases[-1].body = (*cases[-1].body[:-1], *statements)
        variable_read = selector.operand if isinstance(selector, ir.Convert) else selector
        changing = assigned(stmt for case in cases for stmt in case.body)
        if not isinstance(variable_read, ir.Read) or variable_read.symbol in changing:
            selector = self.held(selector, "selector")
        self.pending += chosen_case(selector, cases)
        return bool(variables)

    def case_test(self, values: list[Cursor], type_: Type) -> Callable[[Expr], Expr]:
        low, *high = (ir.converted(self.value(value), type_) for value in values)
        if not high:
            return lambda selector: ir.binary("==", selector, copied(low))
        return lambda selector: ir.conjunction(
            ir.binary(">=", selector, copied(low)), ir.binary("<=", copied(selector), copied(high[0]))
        )

    def simple(self, cursor: Cursor) -> None:
        kind, span = cursor.kind, cursor.span
        if kind == "DECL_STMT":
            for declaration in cursor.children:
                self.declare(declaration)
        elif kind == "RETURN_STMT":
            self.returned(cursor)
        elif kind in ("BREAK_STMT", "CONTINUE_STMT"):
            self.pending.append(ir.Break(span=span) if kind == "BREAK_STMT" else ir.Continue(span=span))
        elif kind == "GOTO_STMT":
            self.pending.append(Jump(cursor.children[0].name, span=span))
        elif kind == "ASM_STMT":
            self.assembly(cursor)
        elif cursor.is_expression:
            self.effect(cursor)
        elif kind != "NULL_STMT":
            raise refusal(cursor)


def _trailing(statements: list[Stmt]) -> list[Stmt]:
    """Without the comments at the end that have lines of their own, and so speak of what follows."""
    count = len(statements)
    while count and isinstance(last := statements[count - 1], ir.Comment) and not last.trailing:
        count -= 1
    return statements[:count]
