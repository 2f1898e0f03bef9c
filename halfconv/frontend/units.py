"""One input file and the user's headers that it includes, each known by its real path."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from halfconv.frontend.clang import Place
from halfconv.frontend.program import DEFINITIONS, Program
from halfconv.frontend.text import Directive, Text
from halfconv.frontend.translation_unit import TranslationUnit, own_folders

_FOR_HOST_COMPILER = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C")


def find_header(line: Directive, folders: Iterable[str]) -> str | None:
    """The file that an `#include` names, in the first of `folders` that has it."""
    return next(filter(os.path.isfile, (os.path.join(folder, line.rest[1:-1]) for folder in folders)), None)


@dataclass(frozen=True)
class Include:
    place: Place  # The directive.
    header: str


@dataclass(eq=False)
class Unit:
    text: Text
    parsed: TranslationUnit
    include_dirs: tuple[str, ...]
    program: Program | None  # None for C, which is searched for names and never changed.

    @cached_property
    def file(self) -> str:
        return os.path.realpath(self.text.name)

    @property
    def is_cuda(self) -> bool:
        """Whether nvcc itself reads it. A build can ask for that whatever the name, as kernels show."""
        has_kernels = self.program and any(k.place.file == self.text.name for k in self.program.kernels)
        return bool(has_kernels) or not self.text.name.endswith(_FOR_HOST_COMPILER)

    @cached_property
    def texts(self) -> dict[str, Text]:
        names = dict.fromkeys(cursor.place.file for cursor in self.parsed.cursors)
        headers = [name for name in names if name not in ("", DEFINITIONS, self.text.name)]
        texts = [
            self.program.text_of(name) if self.program else Text(name, Path(name).read_bytes())
            for name in headers
            if os.path.isfile(name)
        ]
        return {os.path.realpath(text.name): text for text in texts} | {self.file: self.text}

    @property
    def files(self) -> set[str]:
        """All that clang read for it, but for the headers that come with halfconv."""
        headers = {*self.parsed.entered.values(), *(header for _, header in self.parsed.includes)}
        found = {*self.texts, *map(os.path.realpath, headers)}
        own = tuple(os.path.realpath(folder) + os.sep for folder in own_folders())
        return {path for path in found if os.path.isfile(path) and not path.startswith(own)}

    @cached_property
    def read_only(self) -> set[str]:
        """The files in which `__half` cannot be declared, or whose `#include` cannot be changed."""
        lines = (line for text in self.texts.values() for line in text.directives if line.word == "include")
        if self.program is None or not (self.is_cuda or any("cuda" in line.rest for line in lines)):
            return set(self.texts)
        reached = {self.file}
        while more := {one.header for one in self.includes if one.place.file in reached} - reached:
            reached |= more
        return self.texts.keys() - reached

    @cached_property
    def includes(self) -> list[Include]:
        """Those of one of `texts` in another, in the order that they are met."""
        found = (
            Include(replace(place, file=os.path.realpath(place.file)), os.path.realpath(header))
            for place, header in self.parsed.includes
        )
        return [one for one in found if one.place.file in self.texts and one.header in self.texts]
