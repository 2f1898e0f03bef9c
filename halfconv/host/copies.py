"""Copies of functions and macros under new names, for the callers whose buffers have another format."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count

from halfconv.emit.edits import Edit, applied, inserting, replacing
from halfconv.emit.layout import MARK, comment
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.text import decode
from halfconv.host.facts import Routine
from halfconv.host.syntax import Syntax, Uneditable
from halfconv.host.words import Definition, Words

Edits = tuple[Edit, ...]


class Copies:
    def __init__(self, words: Words, read_only: Collection[str], format_name: str) -> None:
        self.words, self.read_only, self.format_name = words, read_only, format_name
        self.edits: list[Edit] = []
        self._names: set[str] = set()
        self._macros: dict[Definition, dict[Edits, str]] = defaultdict(dict)

    def _fresh_name(self, stem: str) -> str:
        names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
        self._names.add(name := next(n for n in names if n not in self._names and not self.words.is_taken(n)))
        return name

    def after(self, declaration: Cursor) -> Place:
        """Where a neighbour of a function's declaration can be inserted."""
        place = self.words.real(declaration.place)
        code = Syntax(self.words).code(place)
        rest = re.compile(rb"[ \t;]*" if declaration.is_definition else rb"\s*;[ \t]*").match(code, place.end)
        is_written_out = declaration.spelled_at.start == declaration.name_offset
        if rest is None or place.file in self.read_only or not is_written_out:
            raise Uneditable(f"nothing can be declared beside {declaration.name} at {declaration.span}")
        end = (
            rest.end() if code[rest.end() : rest.end() + 1] in b"\r\n" else place.end + len(rest[0].rstrip())
        )
        return Place(place.file, end, end)

    def function(self, routine: Routine, edits: Edits) -> str:
        old = routine.definition.name
        name = self._fresh_name(f"{old}_half")
        purpose = comment(f"{MARK} {old}, for buffers stored as {self.format_name}.")
        for declaration in (*routine.prototypes, routine.definition.template or routine.definition):
            after, place = self.after(declaration), self.words.real(declaration.place)
            text, at = self.words.texts[place.file], declaration.name_offset
            inside = [edit for edit in edits if edit.place in place]
            inside.append(replacing(place.file, at, at + len(old.encode()), name))
            copy = decode(applied(text, inside, text.with_linkage(place.start), place.end))
            self.edits.append(
                Edit(after, f"\n\n{purpose}\n{copy}" if declaration.is_definition else f"\n{copy};")
            )
        return name

    def instantiate(self, routine: Routine, name: str) -> None:
        """For the files that see only the prototype of a template's copy. `name` has its arguments."""
        unit = os.path.realpath(routine.definition.unit)
        scope = routine.definition.qualified_name.removesuffix(routine.definition.name)
        text = f"\ntemplate decltype({scope}{name}) {scope}{name};\n"
        if (edit := inserting(unit, len(self.words.texts[unit].content), text)) not in self.edits:
            self.edits.append(edit)

    def invocation(self, at: Place, edits: Sequence[Edit]) -> Edit:
        """Makes the invocation at `at` expand as if its macros had `edits`.

        A macro is never changed in place, since nothing shows every text that it may be expanded in.
        """
        word = re.compile(rb"\w+").match(Syntax(self.words).code(at), at.start)
        reached: set[Edit] = set()
        name = self._macro(decode(word[0]), edits, reached, ()) if word else None
        if word is None or name is None or reached != set(edits):
            raise Uneditable("halfconv cannot tell which macros lead to this")
        return replacing(at.file, at.start, word.end(), name)

    def _macro(
        self, name: str, edits: Sequence[Edit], reached: set[Edit], inside: tuple[str, ...]
    ) -> str | None:
        definitions, own = self.words.definitions.get(name, []) if name not in inside else [], list[Edit]()
        for macro in definitions:
            own += [edit for edit in edits if edit.place in macro.place]
            reached.update(own)
            for word, place in self.words.in_body(macro):
                if inner := self._macro(word, edits, reached, (*inside, name)):
                    own.append(Edit(place, inner))
        if not own:
            return None
        macro, at = definitions[0], definitions[0].place
        if len(definitions) > 1 or at.file in self.read_only:
            raise Uneditable(f"the macro {name} has several definitions, or its file cannot change")
        copies = self._macros[macro]
        if (key := tuple(own)) not in copies:
            copies[key] = self._fresh_name(name + ("_HALF" if name.isupper() else "_half"))
            renamed = replacing(at.file, macro.name_at, macro.name_at + len(name), copies[key])
            text = applied(self.words.texts[at.file], (renamed, *own), at.start, at.end)
            self.edits.append(inserting(at.file, at.end, f"\n{decode(text)}"))
        return copies[key]
