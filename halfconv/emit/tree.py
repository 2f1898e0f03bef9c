"""Lays out the output when headers have changed too: pasted into one file, or side by side in a folder."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from halfconv.emit.edits import Edit, applied, replacing
from halfconv.emit.layout import MARK
from halfconv.frontend.text import BOM, Directive, Text, decode
from halfconv.frontend.units import Unit, find_header


@dataclass(frozen=True)
class Tree:
    files: dict[str, bytes]  # By relative path.
    inputs: list[str]  # The path of each unit.
    originals: dict[str, Text]


def by_file(edits: Iterable[Edit]) -> dict[str, list[Edit]]:
    grouped = defaultdict(list)
    for edit in edits:
        grouped[edit.place.file].append(edit)
    return grouped


def _with_includers(files: set[str], units: Sequence[Unit]) -> set[str]:
    """A header that includes a changed one must come along, or it would bring in the original."""
    includes = [one for unit in units for one in unit.includes]
    while more := {one.place.file for one in includes if one.header in files} - files:
        files = files | more
    return files


def _includes(file: str, text: Text, units: Sequence[Unit]) -> Iterator[tuple[Directive, str, bool]]:
    """Each line, the user's header that it names, and whether that is found beside `file`."""
    known = {one.place.start: one.header for unit in units for one in unit.includes if one.place.file == file}
    for line in (line for line in text.directives if line.word == "include"):
        quoted = re.fullmatch(r'"(.+)"', line.rest)
        beside = os.path.realpath(os.path.join(os.path.dirname(text.name), quoted[1])) if quoted else ""
        if os.path.isfile(beside):
            yield line, beside, True
        elif line.start in known:
            yield line, known[line.start], False


def _instead_of(file: str, text: Text, line: Directive, new: str) -> Edit:
    """A comment that follows the directive stays."""
    return replacing(file, line.start, line.start + len(text.code[line.start : line.end].rstrip()), new)


def pasted(unit: Unit, edits: Sequence[Edit], folder: str | None = None) -> bytes:
    """The unit's file, with each header that changes in place of its `#include`.

    It finds the other headers from `folder`, or else from where the original is.
    """
    in_file = by_file(edits)
    inlined = _with_includers(set(in_file), [unit]) - {unit.file}
    home = os.path.realpath(os.path.dirname(unit.text.name) if folder is None else folder)
    entered = {(os.path.realpath(file), line) for file, line in unit.parsed.entered}

    def found_from_home(line: Directive) -> str | None:
        path = find_header(line, (home, *unit.include_dirs))
        return path and os.path.realpath(path)

    def with_tests_moved(text: Text, moved: bytes) -> bytes:
        def moved_test(test: re.Match[bytes]) -> bytes:
            beside = os.path.realpath(os.path.join(os.path.dirname(text.name), os.fsdecode(test[2])))
            return test[1] + os.fsencode(os.path.relpath(beside, home)) if os.path.isfile(beside) else test[0]

        is_at_home = os.path.realpath(os.path.dirname(text.name)) == home
        return moved if is_at_home else re.sub(rb'(\b__has_include\s*\(\s*")([^"\n]+)', moved_test, moved)

    def content(file: str, inside: tuple[str, ...]) -> bytes:
        text, more = unit.texts[file], list[Edit]()
        taken = [edit.place for edit in in_file.get(file, ())]
        for line, header, _ in _includes(file, text, [unit]):
            if any(place.start <= line.start < place.end for place in taken):
                continue
            if header in inlined and (file, text.span(line.start).line) in entered and header not in inside:
                body = decode(content(header, (*inside, file)).removeprefix(BOM)).rstrip("\r\n")
                new = f"// {MARK} {line.rest}, converted.\n{body}\n// {MARK} end of {line.rest}."
            elif header in inlined and any(
                one.place.file == file and one.place.start == line.start for one in unit.includes
            ):
                new = f"// {MARK} {line.rest} stands above."
            elif (inside or folder is not None) and line.rest[:1] == '"' and found_from_home(line) != header:
                new = f'#include "{os.path.relpath(header, home)}"'
            else:
                continue
            more.append(_instead_of(file, text, line, new))
        once = (line for line in text.directives if inside and (line.word, line.rest) == ("pragma", "once"))
        more += (_instead_of(file, text, line, "") for line in once)
        return with_tests_moved(text, applied(text, [*in_file.get(file, ()), *more]))

    return content(unit.file, ())


def mirrored(units: Sequence[Unit], edits: Sequence[Edit], root: str | None = None) -> Tree:
    """The inputs, the headers that change, and those that would no longer be found, laid out from `root`."""
    in_file = by_file(edits)
    texts = {file: text for unit in units for file, text in unit.texts.items()}
    chosen = {*in_file, *(unit.file for unit in units)}
    includes: dict[str, list[tuple[Directive, str, bool]]] = {}
    while fresh := _with_includers(chosen, units) - includes.keys():
        for file in fresh:
            if file not in texts:
                texts[file] = Text(file, Path(file).read_bytes())
            includes[file] = list(_includes(file, texts[file], units))
            chosen |= {file, *(header for _, header, is_beside in includes[file] if is_beside)}
    paths = _destinations(
        sorted(includes), root or os.path.commonpath([os.path.dirname(unit.file) for unit in units])
    )
    files = {}
    for file, path in paths.items():
        more = []
        for line, header, _ in includes[file]:
            relative = (
                os.path.relpath(paths[header], os.path.dirname(path) or ".") if header in paths else None
            )
            if relative and (line.rest[0], os.path.normpath(line.rest[1:-1])) != ('"', relative):
                more.append(_instead_of(file, texts[file], line, f'#include "{relative}"'))
            elif (
                not relative
                and os.path.normpath(os.path.join(os.path.dirname(path), line.rest[1:-1])) in paths.values()
            ):
                # Another header of that name has moved in beside it.
                more.append(_instead_of(file, texts[file], line, f"#include <{line.rest[1:-1]}>"))
        files[path] = applied(texts[file], [*in_file.get(file, ()), *more])
    return Tree(files, [paths[unit.file] for unit in units], {paths[file]: texts[file] for file in paths})


def _destinations(files: Sequence[str], root: str) -> Mapping[str, str]:
    """A header from outside the inputs' folder goes by the rest of its path, as `include/common.h` does."""
    paths: dict[str, str] = {}
    for file in sorted(files, key=lambda file: not Path(file).is_relative_to(root)):
        rest = os.path.join(*(part for part in Path(os.path.relpath(file, root)).parts if part != ".."))
        choices = (os.path.join(str(number), rest) if number > 1 else rest for number in count(1))
        paths[file] = next(path for path in choices if path not in paths.values())
    return paths
