"""The escapes that show only once all the host code has been read."""

from collections.abc import Iterable, Sequence

from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.units import Unit
from halfconv.host.cells import Cell, Reason
from halfconv.host.expressions import UNEXPLAINED
from halfconv.host.facts import Facts, Variable
from halfconv.host.shapes import Struct
from halfconv.host.words import Words


def is_in_header(words: Words, units: Sequence[Unit], declaration: Cursor) -> bool:
    return words.real(declaration.place).file not in (unit.file for unit in units)


class Guards:
    def __init__(self, facts: Facts, units: Sequence[Unit], unseen: str | None) -> None:
        """`unseen` names a file of the program that was not passed."""
        self.facts, self.words, self.units, self.unseen = facts, facts.words, units, unseen

    def apply(self, classes: Iterable[tuple[Cursor, Struct]], on_device: set[str]) -> None:
        self._guard_variables()
        self._guard_classes(classes, on_device)
        self._guard_holders()
        if any(unit.program and unit.parsed.problems for unit in self.units):
            self.facts.escapes = [(cell, self._clarified(reason)) for cell, reason in self.facts.escapes]

    def _guard_variables(self) -> None:
        found: dict[Cursor, Place | None] = {}
        for variable in self.facts.variables:
            declaration = variable.declaration
            if declaration not in found:
                found[declaration] = self._unseen_use(variable)
            if use := found[declaration]:
                self.facts.escape(variable.cell, self._why_unseen(use), self.words.span(use))
            is_global = variable.instance is None and declaration.kind == "VAR_DECL"
            if self.unseen and is_global and not declaration.is_internal:
                text = f"other files may use {declaration.name}; pass {self.unseen} too, or make it static"
                self.facts.escape(variable.cell, text, declaration.span)
                self.facts.marks.append((variable.cell, "unknown"))

    def _unseen_use(self, variable: Variable) -> Place | None:
        words, is_field = self.words, variable.declaration.kind == "FIELD_DECL"
        scope = variable.instance.routine.place if variable.instance else None

        def counts(use: Place) -> bool:
            if scope:
                return use in scope and not words.is_member(use)
            return not self.facts.is_device_code(use) and (is_field or not words.is_member(use))

        return words.unseen(variable.declaration.name, counts)

    def _why_unseen(self, use: Place) -> str:
        if self.words.is_skipped(use):
            return "it is used in a skipped #if branch; if a -D of your build selects that, pass it"
        return UNEXPLAINED

    def _clarified(self, reason: Reason) -> Reason:
        """Where there are errors, such a use is mostly a call to a library whose header is missing."""
        callee = self.words.call_around(reason.span) if reason.text == UNEXPLAINED else None
        return (
            Reason(f"it is passed to {callee}, in a call that clang cannot read", reason.span)
            if callee
            else reason
        )

    def _guard_classes(self, classes: Iterable[tuple[Cursor, Struct]], on_device: set[str]) -> None:
        for definition, struct in classes:
            names = [
                definition.identity,
                *(c.identity for c in definition.children if c.kind == "FIELD_DECL"),
            ]
            why = "device code uses" if on_device.intersection(names) else None
            if self.unseen and is_in_header(self.words, self.units, definition):
                why = f"other files may use; pass {self.unseen} too"
            if struct.plain:
                uses = (self.words.unseen(name, self._is_host_member) for name in struct.fields)
                self.facts.frozen |= set(struct.nested()) if why or any(uses) else set()
            elif why:
                text = f"it is a member of {definition.name}, which {why}"
                self.facts.escape(self.facts.class_cell(struct), text, definition.span)

    def _guard_holders(self) -> None:
        facts, marks = self.facts, {(cell.root, mark) for cell, mark in self.facts.marks}
        for member, owner, span in facts.member_addresses:
            if (member.root, "stepped") in marks:
                facts.escape(owner, "the address of one member may be used to reach the next", span)
        first: dict[Cell, Cell] = {}
        for memory, holder, span in facts.made_holders:
            known = {
                mark for mark in ("host", "unknown", "other type", "float") if (memory.root, mark) in marks
            }
            first.setdefault(memory.root, holder).join(holder)
            for cell in (memory, holder) if known != {"host"} else ():
                facts.escape(cell, "the pointer to it is handled as raw bytes", span)

    def _is_host_member(self, use: Place) -> bool:
        return self.words.is_member(use) and not self.facts.is_device_code(use)
