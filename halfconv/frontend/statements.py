"""Lowers statements, and with them a whole function."""

import re
from dataclasses import replace

from halfconv.frontend.clang import Cursor
from halfconv.frontend.cooperation import Cooperation
from halfconv.frontend.expressions import (
    Unit,
    refusal,
)
from halfconv.frontend.text import decode
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body
from halfconv.ir.traverse import contains
from halfconv.ir.types import VOID


def lower_function(unit: Unit, definition: Cursor) -> ir.Function:
    return _Statements(unit, definition).function()


class _Statements(Cooperation):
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


def _leaves(body: Body) -> bool:
    return contains(body, ir.Break, ir.Continue, into_loops=False)
