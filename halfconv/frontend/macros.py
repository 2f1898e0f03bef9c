"""What the preprocessor did, so that converted code keeps macro names and states what it relies on."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.text import Text, identifiers

_NUMBER = re.compile(rb"\.?\d(?:[eEpP][+-]|[\w.'])*|'(?:\\.|[^'\\])+'|true|false")
_OPENS_WITH_OPERAND = ("BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR", "CONDITIONAL_OPERATOR")
_CLOSES_WITH_TOKEN = ("PAREN_EXPR", "CALL_EXPR", "ARRAY_SUBSCRIPT_EXPR", "INIT_LIST_EXPR")


@dataclass(frozen=True)
class Macro:
    name: str
    body: str
    takes_arguments: bool
    place: Place


def _words(code: str) -> list[str]:
    """A member's name may be a macro too."""
    return list(filter(None, re.findall(r"\d[\w.]*|(\w+)", code)))


class Macros:
    def __init__(self, cursors: Iterable[Cursor], text_of: Callable[[str], Text]) -> None:
        self._text_of = text_of
        self.definitions: dict[str, Macro] = {}
        self._in_file: dict[str, list[Macro]] = {}
        self._invocations: dict[tuple[str, int], Place] = {}
        self._ordered: dict[str, list[Place]] = {}
        self._expansions: dict[int, tuple[Cursor, dict[int, str]]] = {}
        self._redefined: set[str] = set()
        for cursor in cursors:
            if cursor.kind == "MACRO_INSTANTIATION":
                self._invocations[cursor.place.file, cursor.place.start] = cursor.place
            elif cursor.kind == "MACRO_DEFINITION":
                self._define(cursor.name, cursor.place)
        for file in self._in_file:
            self._redefined |= {line.rest for line in text_of(file).directives if line.word == "undef"}

    def _define(self, name: str, place: Place) -> None:
        text, after = self._text_of(place.file), place.start + len(name.encode())
        takes_arguments = text.code[after : after + 1] == b"("
        body = text.snippet(after, place.end)
        macro = Macro(
            name, body.partition(")")[2].strip() if takes_arguments else body, takes_arguments, place
        )
        if self.definitions.get(name, macro).body != macro.body:
            self._redefined.add(name)
        self.definitions[name] = macro
        self._in_file.setdefault(place.file, []).append(macro)

    def used_by(self, code: str) -> list[Macro]:
        """The user's macros that `code` expands, at any depth."""
        found: dict[str, Macro] = {}
        pending = _words(code)
        while pending:
            macro = self.definitions.get(pending.pop())
            if macro and macro.name not in found:
                found[macro.name] = macro
                pending += _words(macro.body)
        return list(found.values())

    def is_stable(self, code: str) -> bool:
        """Whether `code` means the same further down the file."""
        return not any(macro.name in self._redefined for macro in self.used_by(code))

    def is_constant(self, name: str) -> bool:
        """Whether `name` is a macro made of numbers alone."""
        if name not in self.definitions:
            return False
        macro, used = self.definitions[name], self.used_by(name)
        words = {word for inner in used for word in identifiers(inner.body)}
        plain = not any(inner.takes_arguments for inner in used) and words <= self.definitions.keys()
        return plain and bool(re.fullmatch(r"[-+(\s]*[\w.].*[\w.)]|[\w.]", macro.body))

    def name_for_type(self, declaration: Cursor, spelling: str) -> str:
        """The macro by which a declaration names the type `spelling`, or else that spelling."""
        at = declaration.place
        head = self._text_of(at.file).snippet(at.start, at.end).partition("=")[0]
        macros = (self.definitions.get(word) for word in identifiers(head))
        return next((m.name for m in macros if m and m.body == spelling and self.is_stable(m.name)), spelling)

    def invocation_of(self, cursor: Cursor) -> Place | None:
        """The macro invocation that all of `cursor` came from."""
        invocation = self._invocations.get((cursor.place.file, cursor.place.start))
        return invocation if invocation and cursor.place in invocation else None

    def invocation_around(self, place: Place) -> Place | None:
        """The outermost one."""
        if place.file not in self._ordered:
            found = (one for (file, _), one in self._invocations.items() if file == place.file)
            self._ordered[place.file] = outermost = list[Place]()
            for one in sorted(found, key=lambda one: one.start):
                outermost += [one] * (not outermost or one.start >= outermost[-1].end)
        ordered = self._ordered[place.file]
        position = bisect_right(ordered, place.start, key=lambda one: one.start)
        return ordered[position - 1] if position and place.start < ordered[position - 1].end else None

    def whole_expansions(self, function: Cursor) -> dict[int, str]:
        """The text of each invocation that expands to exactly one expression, by the `id` of its cursor.

        `#define M N+1` is one in `i < M` and is not in `2*M`.
        """
        if id(function) not in self._expansions:  # The entry holds the cursors, so that their ids last.
            self._expansions[id(function)] = function, self._whole_expansions(function)
        return self._expansions[id(function)][1]

    def _whole_expansions(self, function: Cursor) -> dict[int, str]:
        pieces: list[tuple[Place, Cursor, Cursor]] = []
        pending = [function]
        while pending:
            parent = pending.pop()
            for child in parent.children:
                invocation = self.invocation_of(child)
                if not invocation:
                    pending.append(child)
                elif not child.kind.endswith("_ATTR"):
                    pieces.append((invocation, parent, child))
        counts = Counter(invocation for invocation, _, _ in pieces)
        return {
            id(child): self._text_of(at.file).snippet(at.start, at.end)
            for at, parent, child in pieces
            if counts[at] == 1 and child.is_expression and self._owns_every_token(at, parent)
        }

    def _owns_every_token(self, at: Place, parent: Cursor) -> bool:
        """Whether no operator, bracket or keyword of `parent` came from the invocation as well."""
        text = self._text_of(at.file)
        code = text.snippet(at.start, at.end)
        if parent.place.start == at.start and parent.kind not in _OPENS_WITH_OPERAND:
            return False
        if parent.place.end <= at.end and parent.kind in _CLOSES_WITH_TOKEN:
            return False
        before = text.snippet(parent.place.start, at.start)
        if parent.kind in _OPENS_WITH_OPERAND and re.search(r"[\w)\].]$", before):
            return False
        if parent.kind == "VAR_DECL" and not before.endswith(("=", "[", "(")):
            return False
        balanced = all(re.search(r"[\w)\].']$", macro.body) for macro in self.used_by(code))
        return balanced and self.is_stable(code)

    def spelling_of(self, literal: Cursor) -> tuple[str | None, str | None, str | None]:
        """A literal's own text, the macro that is just that literal, and what its text relies on."""
        at = literal.spelled_at
        if not at.file or (at.file not in self._in_file and at.file != literal.place.file):
            return None, None, None
        token = _NUMBER.match(self._text_of(at.file).code, at.start)
        text = token[0].decode() if token else None
        macros = self._in_file.get(at.file, [])
        position = bisect_right(macros, at.start, key=lambda macro: macro.place.start)
        macro = macros[position - 1] if position else None
        if (
            not macro
            or at not in macro.place
            or not self.is_stable(macro.name)
            or not self.is_constant(macro.name)
        ):
            return text, None, None
        if macro.body.strip("() ") == text:
            return text, macro.name, None
        return text, None, f"({macro.name}) == ({macro.body})"
