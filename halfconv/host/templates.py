"""The template arguments that follow the name of a launcher or a converted entry.

    scale<256><<<grid, block>>>(x)        ->        halfconv_launch_scale<256, float>(grid, block, 0, 0, x)

Those that the author wrote stay as they are, and so follow the build's macros. The others can no longer be
deduced once a buffer has another type, and are written out.
"""

import re
from dataclasses import replace

from halfconv.emit.edits import Edit, inserting
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.text import decode, identifiers
from halfconv.host.facts import Facts
from halfconv.host.syntax import SPACE, Syntax, Uneditable

_OPENING = re.compile(rb"%s<(?!<)" % SPACE)
_PIECE = re.compile(rb"""'(?:\\.|[^'\\\n]){1,4}'|->|<<|[<>]=|[][(){},<>;]""")


def completing(facts: Facts, name: Place, reference: Cursor) -> list[Edit]:
    """Adds to what follows `name`."""
    needed = _needed(facts, reference)
    if not needed:
        return []
    written, count = _written(facts, name)
    if count >= len(needed):
        return []
    missing = ", ".join(needed[count:])
    if written is None:
        return [inserting(name.file, name.end, f"<{missing}>")]
    words = identifiers(_text(facts, written))
    macros = {*words}.union(*map(facts.words.expansion, words))
    if "__VA_ARGS__" in macros or any(
        "," in macro.body and macro.parameters is None
        for word in macros
        for macro in facts.words.definitions.get(word, ())
    ):
        raise Uneditable("a macro may supply several of its template arguments")
    return [inserting(name.file, written.end, ", " * bool(count) + missing)]


def template_arguments(facts: Facts, reference: Cursor, within: Place) -> str:
    """With their brackets, for use beside the text `within` which `reference` stands."""
    kernel, instance = facts.kernels[facts.key(reference.referenced or reference)]
    at = facts.words.real(reference.spelled_at)
    name = replace(at, end=at.start + len(kernel.name.encode()))
    written, count = _written(facts, name) if name in within else (None, 0)
    if written and count >= len(_needed(facts, reference)):
        return f"<{_text(facts, written).strip()}>"
    return kernel.explicit_arguments(instance)


def _needed(facts: Facts, reference: Cursor) -> tuple[str, ...]:
    """As far as the last that has no default, or that may have been deduced."""
    kernel, instance = facts.kernels[facts.key(reference.referenced or reference)]
    if kernel.template is None:
        return ()
    arguments = kernel.template.instances[instance]
    places = (
        facts.words.real(one.place) for one in kernel.template.cursor.children if one.kind == "PARM_DECL"
    )
    words = {word for place in places for word in identifiers(_text(facts, place))}
    words = words.union(*map(facts.words.expansion, words))
    parameters = enumerate(kernel.template.parameters[: len(arguments)], 1)
    return arguments[: max((at for at, one in parameters if not one.default or one.name in words), default=0)]


def _text(facts: Facts, place: Place) -> str:
    return decode(Syntax(facts.words).code(place)[place.start : place.end])


def _written(facts: Facts, name: Place) -> tuple[Place | None, int]:
    """What stands between the brackets that follow a name, and how many arguments that is."""
    code = Syntax(facts.words).code(name)
    opening = _OPENING.match(code, name.end)
    if opening is None:
        return None, 0
    brackets, angles, commas = 0, 1, 0
    for piece in _PIECE.finditer(code, opening.end()):
        brackets += (piece[0] in b"([{") - (piece[0] in b")]}")
        angles += ((piece[0] == b"<") - (piece[0] == b">")) * (not brackets)
        commas += piece[0] == b"," and not brackets and angles == 1
        if brackets < 0 or piece[0] == b";":
            break
        if not angles:
            inside = code[opening.end() : piece.start()].rstrip()
            return Place(name.file, opening.end(), opening.end() + len(inside)), commas + bool(inside)
    raise Uneditable("halfconv cannot tell where these template arguments end")
