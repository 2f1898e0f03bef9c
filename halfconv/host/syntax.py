"""Finds the parts of a call in the text. Clang gives no extents inside a macro's arguments or definition."""

import re
from dataclasses import dataclass

from halfconv.emit.edits import Edit, inserting, replacing
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.text import decode
from halfconv.host.expressions import bare
from halfconv.host.words import Words

SPACE = rb"(?:\s|\\\r?\n)*"
_PIECE = re.compile(
    rb""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n]){1,4}'|>>\s*>(?=%s\()|<<\s*<|->|[<>]=|<<|[][(){},<>#]""" % SPACE
)
_TEMPLATE_ARGUMENTS = re.compile(rb"%s<(?:[^<>;]|<(?:[^<>;]|<[^<>;]*>)*>)*>" % SPACE)
_OPERAND = re.compile(rb"\s*(?:\*\s*[\w.]+(?:->[\w.]+)*|[\w.]+(?:->[\w.]+)*\[\w+\])(?![\w[(.]|->|\+\+|--)")


class Uneditable(Exception):
    """The text cannot be changed as it would have to be. The argument finishes "it stays float: ..."."""


@dataclass(frozen=True)
class Bracketed:
    start: int  # Of the opening bracket.
    items: tuple[Place, ...]
    end: int  # Of the closing bracket.


def callee_of(call: Cursor) -> Cursor:
    """The expression that names the function."""
    return next((bare(part) for part in call.expressions if bare(part).name == call.name), call)


def configuration_of(launch: Cursor) -> Cursor:
    """What clang makes of `<<<grid, block>>>`."""
    return next(
        (part for part in launch.expressions if part.kind == "CALL_EXPR" and "Config" in part.name), launch
    )


class Syntax:
    def __init__(self, words: Words) -> None:
        self.words = words

    def code(self, place: Place) -> bytes:
        if place.file not in self.words.texts:
            raise Uneditable("the text that would have to change is not in one of the program's files")
        return self.words.texts[place.file].code

    def name(self, call: Cursor) -> Place:
        """The word by which `call` names its function, which may be a macro for that name alone."""
        callee = callee_of(call)
        for at in map(self.words.real, (callee.spelled_at, callee.written_at)):
            known = at.file in self.words.texts
            word = (
                re.compile(rb"[\w\x80-\xff]+(?=%s[(<])" % SPACE).match(self.code(at), at.start)
                if known
                else None
            )
            name = decode(word[0]) if word else ""
            aliases = self.words.definitions.get(name, ())
            is_alias = aliases and all(one.parameters is None and one.body.isidentifier() for one in aliases)
            if word and (name == call.name or is_alias):
                return Place(at.file, at.start, word.end())
        raise Uneditable(f"a macro puts the call to {call.name} together from parts")

    def renamed(self, call: Cursor, name: str, scope: str = "") -> Edit:
        """Drops any template arguments."""
        at = self.name(call)
        code = self.code(at)
        arguments = _TEMPLATE_ARGUMENTS.match(code, at.end)
        return replacing(
            at.file, at.start, arguments.end() if arguments else at.end, self.qualified(at, name, scope)
        )

    def template_arguments(self, call: Cursor) -> list[str]:
        """Those that are written after its name."""
        at = self.name(call)
        written = _TEMPLATE_ARGUMENTS.match(self.code(at), at.end)
        inside = " ".join(decode(written[0]).replace("\\\n", " ").split())[1:-1] if written else ""
        arguments, depth = [""], 0
        for character in inside:
            depth += (character in "(<[{") - (character in ")>]}")
            if (character, depth) == (",", 0):
                arguments.append("")
            else:
                arguments[-1] += character
        return [argument.strip() for argument in arguments if argument]

    def arguments(self, call: Cursor) -> tuple[Place, ...]:
        at = self.name(call)
        explicit = _TEMPLATE_ARGUMENTS.match(self.code(at), at.end)
        return self.bracketed(at.file, explicit.end() if explicit else at.end, rb"\(", _written(call)).items

    def bracketed(self, file: str, after: int, opening: bytes, count: int) -> Bracketed:
        """The `count` items in the brackets that open next, with the pattern `opening`."""
        code = self.words.texts[file].code
        head = re.compile(SPACE + b"(" + opening + b")").match(code, after)
        # A comma between `<` and `>` is tried as a separator, and then as part of a template's arguments.
        for brackets in (b"", b"<>") if head else ():
            assert head
            found = _split(code, head.end(), brackets)
            if (
                found
                and len(found) == count
                and not self.words.texts[file].directives_in(after, found[-1][1])
            ):
                items = tuple(Place(file, *_trimmed(code, *span)) for span in found)
                return Bracketed(head.start(1), items, found[-1][1])
        raise Uneditable("a macro or an #if supplies some of the arguments of this call")

    def as_call(self, call: Cursor) -> list[Edit]:
        """`<<<grid, block>>>(x)` becomes `(grid, block, 0, 0, x)`."""
        configuration = configuration_of(call)
        at = self.words.real(configuration.spelled_at)
        code = self.code(at)
        found = self.bracketed(at.file, at.start, rb"<<\s*<", _written(configuration))
        if _written(call) != len(call.arguments):
            raise Uneditable("this launch relies on a default argument")
        tail = re.compile(rb">>\s*>%s\([ \t]*(\\?\r?\n)?" % SPACE).match(code, found.end)
        if tail is None:
            raise Uneditable("a macro supplies the arguments of this launch")
        rest = ", 0" * (4 - len(found.items)) + ("," if tail[1] else ", ")
        opening = Place(at.file, len(code[: at.start].rstrip(b" \t")), found.items[0].start)
        closing = Place(at.file, found.items[-1].end, tail.start(1) if tail[1] else tail.end())
        return [self.keeping_comments(opening, "("), self.keeping_comments(closing, rest)]

    def kernel_name(self, launch: Cursor) -> Place:
        chevrons = self.words.real(configuration_of(launch).spelled_at)
        name = self._passed_kernel(launch, chevrons) or self.name(launch)
        if self.words.macro_at(name) and not self.words.macro_at(chevrons):
            raise Uneditable("a macro supplies the kernel and its template arguments")
        return name

    def _passed_kernel(self, call: Cursor, chevrons: Place) -> Place | None:
        """The kernel's name in `LAUNCH(kernel, ...)`, if that macro has no other use for it."""
        macro, name = self.words.macro_at(chevrons), self.words.real(callee_of(call).spelled_at)
        parameter = re.search(
            r"(\w+)[ \t]*\Z", decode(self.code(chevrons)[chevrons.start - 80 : chevrons.start])
        )
        if macro is None or parameter is None or self.words.macro_at(name):
            return None
        invocation = self.words.real(configuration_of(call).written_at)
        is_direct = re.match(rf"{macro.name}\b", decode(self.code(invocation)[invocation.start :][:200]))
        uses = re.findall(rf'"(?:\\.|[^"\\])*"|(?<!#)\b({parameter[1]})\b', macro.body).count(parameter[1])
        is_named = self.code(name).startswith(call.name.encode(), name.start)
        return (
            Place(name.file, name.start, name.start + len(call.name.encode()))
            if is_direct and is_named and uses == 1
            else None
        )

    def qualified(self, old: Place, name: str, scope: str) -> str:
        """`scope` is added, since a `using` would bring only the old name."""
        is_qualified = re.search(
            rb"::\s*(template\s*)?\Z", self.code(old)[max(old.start - 80, 0) : old.start]
        )
        return name if is_qualified else scope + name

    def keeping_comments(self, place: Place, new: str) -> Edit:
        text = self.words.texts[place.file]
        comments = (
            decode(text.content[start:end]) for start, end in text.comments_in(place.start, place.end)
        )
        return Edit(place, new + "".join(one + ("\n" if one.startswith("//") else " ") for one in comments))

    def size_of(self, size: Cursor, element: str) -> list[Edit]:
        at = self.words.real(size.spelled_at)
        code, after = self.code(at), at.start + len(b"sizeof")
        if not code.startswith(b"sizeof", at.start):
            raise Uneditable("the alignment of its elements is asked for")
        if operand := _OPERAND.match(code, after):
            return [replacing(at.file, after, operand.end(), f"({element})")]
        found = self.bracketed(at.file, after, rb"\(", 1)
        if code[found.end + 1 :].lstrip().startswith((b"[", b".", b"->")):
            raise Uneditable("halfconv cannot tell where this sizeof ends")
        return [Edit(found.items[0], element)]


def wrapped(item: Place, function: str) -> list[Edit]:
    return [inserting(item.file, item.start, f"{function}("), inserting(item.file, item.end, ")")]


def _written(call: Cursor) -> int:
    """How many of its arguments are not defaults."""
    return sum(bool(argument.place.file) for argument in call.arguments)


def _split(code: bytes, start: int, more_brackets: bytes) -> list[tuple[int, int]] | None:
    items, depth = [], 0
    for piece in _PIECE.finditer(code, start):
        token = b"".join(piece[0].split())
        if token in (b"(", b"[", b"{", b"<<<", more_brackets[:1]):
            depth += 1
        elif token in (b")", b"]", b"}", b">>>", more_brackets[1:]):
            depth -= 1
        if depth < 0 or (token == b"," and not depth):
            items.append((start, piece.start()))
            start = piece.end()
        if depth < 0:
            return None if token == b">" else items
    return None


def _trimmed(code: bytes, start: int, end: int) -> tuple[int, int]:
    item = code[start:end]
    return end - len(item.lstrip(b" \t\r\n\\")), start + len(item.rstrip(b" \t\r\n\\"))
