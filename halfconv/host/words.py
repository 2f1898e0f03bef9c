"""Finds uses of a name in the text, where clang's tree has none.

The tree lacks skipped `#if` branches, statements with an error in them, macro arguments that are dropped,
and templates that nothing instantiates. A buffer that is named there is not accounted for.
"""

import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from halfconv.diagnostics import Span
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.program import DEFINITIONS
from halfconv.frontend.text import Directive, Text, decode, identifiers
from halfconv.frontend.units import Unit, find_header

_TOKEN = re.compile(rb""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n]){1,4}'|\d[\w.']*|([A-Za-z_][\w\x80-\xff]*)""")
_NEVER = re.compile(rb"#\s*if\s+(0|false)\s")


@dataclass(frozen=True)
class Definition:
    """A `#define`, skipped or not."""

    name: str
    parameters: tuple[str, ...] | None
    body: str
    place: Place
    name_at: int
    body_at: int


class Words:
    """Every place here is in the file of a real path."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self._real: dict[str, str] = {}
        self.texts: dict[str, Text] = {}
        self._skipped: dict[str, list[Place]] = defaultdict(list)
        for unit in units:
            for file, text in unit.texts.items():
                self.texts.setdefault(file, text)
                self._skipped[file] += [self.real(place) for place in unit.parsed.inactive(text.name)]
        self.definitions: dict[str, list[Definition]] = defaultdict(list)
        self._in_file: dict[str, list[Definition]] = defaultdict(list)
        self._tokens: dict[str, list[Place]] = defaultdict(list)
        self._included_at: dict[str, Place] = {}  # For headers that only a skipped branch includes.
        self._dead: set[Place] = set()  # The directives under `#if 0`.
        self._seen: dict[str, list[Cursor]] = defaultdict(list)
        for file, text in self.texts.items():
            self._index(file, text)
        for unit in units:
            for file in unit.texts:
                self._index_skipped_headers(file, unit.include_dirs)
        self._pasting = [one for group in self.definitions.values() for one in group if "##" in one.body]

    def real(self, place: Place) -> Place:
        if place.file not in self._real:
            self._real[place.file] = os.path.realpath(place.file) if place.file else ""
        return replace(place, file=self._real[place.file])

    def span(self, place: Place) -> Span:
        return self.texts[place.file].span(place.start)

    def _index(self, file: str, text: Text) -> None:
        code = bytearray(text.code)
        for line in text.directives:
            blank = line.end
            if line.word == "define" and (definition := _definition(file, text, line)):
                self.definitions[definition.name].append(definition)
                self._in_file[file].append(definition)
                blank = definition.name_at + len(definition.name)
            elif line.word == "pragma" and line.rest.startswith(("omp", "acc")):
                continue
            code[line.start : blank] = b" " * (blank - line.start)
        for place in self._skipped[file]:
            if _NEVER.match(text.code, place.start) and not re.search(
                rb"#\s*elif", text.code[place.start : place.end]
            ):
                code[place.start : place.end] = b" " * (place.end - place.start)
                self._dead |= {
                    Place(file, one.start, one.start) for one in text.directives_in(place.start, place.end)
                }
        for token in _TOKEN.finditer(bytes(code)):
            if token[1]:
                self._tokens[decode(token[1])].append(Place(file, token.start(), token.start()))

    def _index_skipped_headers(self, file: str, include_dirs: Sequence[str]) -> None:
        text = self.texts[file]
        for line in text.directives:
            at = Place(file, line.start, line.start)
            if line.word != "include" or not self.is_skipped(at) or at in self._dead:
                continue
            path = find_header(line, (os.path.dirname(text.name), *include_dirs))
            if path and (header := os.path.realpath(path)) not in self.texts:
                self.texts[header] = inner = Text(path, Path(path).read_bytes())
                self._skipped[header] = [Place(header, 0, len(inner.code))]
                self._index(header, inner)
                self._index_skipped_headers(header, include_dirs)
                self._included_at[header] = at

    def in_body(self, macro: Definition) -> Iterator[tuple[str, Place]]:
        """The names of other macros in it."""
        file = macro.place.file
        for token in _TOKEN.finditer(self.texts[file].code, macro.body_at, macro.place.end):
            name = decode(token[1] or b"")
            if name in self.definitions and name not in (macro.parameters or ()):
                yield name, Place(file, *token.span())

    def is_taken(self, name: str) -> bool:
        return name in self._tokens or name in self.definitions

    def see(self, cursor: Cursor) -> None:
        """Notes that the name at `cursor` is accounted for."""
        self._seen[cursor.name].append(cursor)

    def macro_at(self, place: Place) -> Definition | None:
        """The definition that `place` lies in."""
        macros = self._in_file.get(place.file, [])
        position = bisect_right(macros, place.start, key=lambda macro: macro.place.start)
        return macros[position - 1] if position and place in macros[position - 1].place else None

    def expansion(self, name: str) -> set[str]:
        """The words that `name` may turn into, at any depth."""
        found, pending = set[str](), [name]
        while pending:
            words = {
                word for macro in self.definitions.get(pending.pop(), ()) for word in identifiers(macro.body)
            }
            pending += words - found
            found |= words
        return found

    def is_skipped(self, place: Place) -> bool:
        return any(place in skipped for skipped in self._skipped[place.file])

    def is_member(self, place: Place) -> bool:
        return (
            self.texts[place.file]
            .code[max(place.start - 80, 0) : place.start]
            .rstrip()
            .endswith((b".", b"->"))
        )

    def call_around(self, span: Span) -> str | None:
        """The word before the innermost bracket that is open at `span`."""
        text = self.texts.get(os.path.realpath(span.file))
        code, depth = text.code[: text.offset(span)] if text else b"", 0
        for bracket in reversed(list(re.finditer(rb"(\w*)\s*\(|\)", code[code.rfind(b";") + 1 :]))):
            depth += 1 if bracket[0] == b")" else -1
            if depth < 0 and bracket[1]:
                return decode(bracket[1])
            depth = max(depth, 0)
        return None

    def unseen(self, name: str, counts: Callable[[Place], bool]) -> Place | None:
        """The first use of `name` that `see` has not had, of those for which `counts` holds."""
        return next((use for use in self._unseen(name) if any(map(counts, self._with_includes(use)))), None)

    def _with_includes(self, use: Place) -> Iterator[Place]:
        """A header may be included in the middle of a function."""
        yield use
        if use.file in self._included_at:
            yield from self._with_includes(self._included_at[use.file])

    def _unseen(self, name: str) -> Iterator[Place]:
        seen = {self.real(cursor.spelled_at) for cursor in self._seen.get(name, ())}
        for token in self._tokens.get(name, ()):
            is_seen, macro = token in seen, self.macro_at(token)
            if macro is None and not is_seen:
                yield token
            if macro and name not in (macro.parameters or ()):
                yield from (
                    use for use in self.invocations(macro.name) if not is_seen or self.is_skipped(use)
                )
        for macro in self._pasting:
            for use in filter(self.is_skipped, self.invocations(macro.name)):
                statement = self.texts[use.file].code[use.start : use.start + 400].partition(b";")[0]
                yield from [use] * _may_paste(macro, identifiers(decode(statement)), name)

    def tokens(self, name: str) -> list[Place]:
        return self._tokens.get(name, [])

    def invocations(self, macro: str, inside: Iterable[str] = ()) -> Iterator[Place]:
        """The places outside any definition that lead to `macro`."""
        for token in self._tokens.get(macro, ()):
            outer = self.macro_at(token)
            if outer is None:
                yield token
            elif outer.name not in (macro, *inside):
                yield from self.invocations(outer.name, (macro, *inside))


def _may_paste(macro: Definition, words: Sequence[str], name: str) -> bool:
    """Whether `##` could make `name`, given some of `words` as arguments."""
    anything = f"({'|'.join(words)}|\\d*)"
    chains = (re.split(r"\s*##\s*", chain) for chain in re.findall(r"\w+(?:\s*##\s*\w+)+", macro.body))
    patterns = (
        "".join(anything if part in (macro.parameters or ()) else part for part in parts) for parts in chains
    )
    return any(re.fullmatch(pattern, name) for pattern in patterns)


def _definition(file: str, text: Text, line: Directive) -> Definition | None:
    head = re.compile(rb"#\s*define[\s\\]+(\w+)(?:\(([^)]*)\))?").match(text.code, line.start, line.end)
    if head is None or file == DEFINITIONS:
        return None
    parameters = None if head[2] is None else tuple(identifiers(decode(head[2])))
    body = text.snippet(head.end(), line.end)
    return Definition(
        decode(head[1]), parameters, body, Place(file, line.start, line.end), head.start(1), head.end()
    )
