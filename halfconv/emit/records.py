"""Variants of the user's structs, in which some float buffers are narrowed. Their layout is the same."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from halfconv.analysis.formats import narrowed
from halfconv.diagnostics import listed
from halfconv.emit.expressions import ExpressionPrinter
from halfconv.emit.layout import MARK, comment
from halfconv.emit.vectors import element_name
from halfconv.frontend.clang import Place
from halfconv.frontend.program import Program
from halfconv.frontend.records import Declaration, Member, Record
from halfconv.frontend.text import Text, decode
from halfconv.ir.types import Scalar

LONGEST_ENDING = 40
_REST_OF_LINE = re.compile(rb"[ \t]*(?=\r?\n|\Z)")


@dataclass(frozen=True)
class Variant:
    record: Record
    narrowed: frozenset[str]  # Some of `record.buffers`.

    @property
    def name(self) -> str:
        """Qualified."""
        buffers, stem = self.record.buffers, self.record.stem or self.record.name
        if not self.narrowed:
            return self.record.name
        if self.narrowed >= set(buffers):
            return f"{stem}_half"
        words = [f"_{path.replace('.', '_')}" for path in buffers]
        ending = "".join(word for word, path in zip(words, buffers, strict=True) if path in self.narrowed)
        if len(ending) > LONGEST_ENDING or _readings(ending, words) > 1:
            ending = f"_{sum(1 << bit for bit, path in enumerate(buffers) if path in self.narrowed):#x}"
        return f"{stem}_half{ending}"

    def of_member(self, member: Member) -> "Variant":
        """The variant that a member which is itself a struct has in this one."""
        assert member.record
        paths = (path for path in member.record.buffers if f"{member.name}.{path}" in self.narrowed)
        return Variant(member.record, frozenset(paths))


def _readings(ending: str, words: Sequence[str]) -> int:
    """How many choices of `words` spell it: `_a_b` may mean `a_b`, or `a` and `b`."""
    if not ending:
        return 1
    return sum(
        _readings(ending.removeprefix(word), words[position + 1 :])
        for position, word in enumerate(words)
        if ending.startswith(word)
    )


def needed(variants: Iterable[Variant]) -> list[Variant]:
    """Those that must be defined for these to be used, each after the ones that it holds."""

    def closure(variant: Variant) -> Iterator[Variant]:
        if variant.narrowed:
            for member in variant.record.members:
                yield from closure(variant.of_member(member)) if member.record else ()
            yield variant

    ordered = sorted(variants, key=lambda variant: (variant.name, variant.record.place.file))
    return list(dict.fromkeys(inner for variant in ordered for inner in closure(variant)))


def definitions(
    variants: Iterable[Variant], narrow: Scalar, text_of: Callable[[str], Text]
) -> list[tuple[Place, str]]:
    """What to insert where. Each text opens with a blank line. An earlier output's are not repeated."""
    found = []
    for variant in needed(variants):
        at = variant.record.place
        text = text_of(at.file)
        if not _is_defined(variant, narrow, text):
            rest = _REST_OF_LINE.match(text.code, at.end)  # A comment there is the original's.
            end = rest.end() if rest else at.end
            found.append((Place(at.file, end, end), f"\n\n{definition(variant, narrow, text)}"))
    return found


def taken_name(program: Program, variants: Iterable[Variant], narrow: Scalar) -> str | None:
    """A name that these need and that the program has given to something else."""
    for variant in needed(variants):
        is_ours = _is_defined(variant, narrow, program.text_of(variant.record.place.file))
        is_macro = variant.name.rpartition("::")[2] in program.macros.definitions
        if is_macro or (variant.name in program.declared_names and not is_ours):
            return variant.name
    return None


def _is_defined(variant: Variant, narrow: Scalar, text: Text) -> bool:
    return definition(variant, narrow, text) in decode(text.content).replace("\r\n", "\n")


def definition(variant: Variant, narrow: Scalar, text: Text) -> str:
    """`text` is that of the file with the original."""
    record, (position, end) = variant.record, variant.record.body
    pieces = []
    for declaration in record.declarations:
        if any(path in variant.narrowed for member, _ in declaration.declarators for path in member.buffers):
            margin = text.content[text.content.rfind(b"\n", 0, declaration.start) + 1 : declaration.start]
            gap = " " if margin.strip() else f"\n{decode(margin)}"
            pieces.append(decode(text.content[position : declaration.start]))
            pieces.append(f";{gap}".join(_statements(variant, declaration, narrow)))
            position = declaration.end
    body = "".join([*pieces, decode(text.content[position:end])]).replace("\r\n", "\n")
    body = _described(variant, narrow) if record.stem else body
    stored = listed([path for path in record.buffers if path in variant.narrowed])
    original, name = (qualified.rpartition("::")[2] for qualified in (record.name, variant.name))
    original = record.name if record.stem else original
    purpose = comment(f"{MARK} {original} with {stored} stored as {narrow.name}.")
    return f"{purpose}\n{record.head} {name} {body};"


def _described(variant: Variant, narrow: Scalar) -> str:
    printer, lines = ExpressionPrinter(lambda symbol: symbol.name, set(), narrow), []
    for member in variant.record.members:
        type_ = printer.type(
            narrowed(member.type, narrow) if member.name in variant.narrowed else member.type
        )
        lines.append(f"  {type_}{' ' * (not type_.endswith('*'))}{member.name};")
    return "\n".join(["{", *lines, "}"])


def _statements(variant: Variant, declaration: Declaration, narrow: Scalar) -> list[str]:
    """Neighbours that still have one type stay in one statement."""
    statements, previous = list[str](), None
    for member, declarator in declaration.declarators:
        specifier = declaration.specifier
        if variant.narrowed.intersection(member.buffers):
            type_ = (
                variant.of_member(member).name
                if member.record
                else element_name(narrowed(member.type, narrow))
            )
            specifier = type_.join(declaration.around)
        if specifier == previous and "*" not in specifier:
            statements[-1] += f", {declarator}"
        else:
            statements.append(f"{specifier}{' ' * (not specifier.endswith('*'))}{declarator}")
        previous = specifier
    return statements
