"""Decides for which constant parameters of a template the IR of one instantiation serves every value.

Clang shows `x[i * TILE]` as `x[i * 16]`. Lowering makes that 16 a literal named TILE, which the passes treat
as they do a macro that another build may change. But lowering may also fold it: in `if constexpr`, a type, a
`sizeof` or a case label. So each mention of a parameter in the text must be found again in the IR, as must
each mention of a constant that is made from one. A parameter with any other mention is *fixed*.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from halfconv.diagnostics import Span
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.lowering import Unit
from halfconv.frontend.templates import parameter_cursors, substituted_name
from halfconv.frontend.text import decode, identifiers
from halfconv.frontend.translation_unit import TranslationUnit
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import find
from halfconv.ir.types import Array, Pointer, Scalar

_WORD = re.compile(rb'"(?:\\.|[^"\\\n])*"|(?<![\w.])([A-Za-z_]\w*)')
BOUNDS = r"__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)"
_IF_CONSTEXPR = re.compile(rb"if[\s\\]*constexpr\b")
WITH_BODIES = ("FUNCTION_DECL", "CXX_METHOD", "CONSTRUCTOR", "CONVERSION_FUNCTION")


class Source(Unit, Protocol):
    unit: TranslationUnit


@dataclass(frozen=True)
class Meaning:
    """What a template parameter stands for, in terms of the kernel's own."""

    text: str
    roots: frozenset[str]


def key_of(use: Cursor) -> tuple[int, Place]:
    """Two cursors for one expression are unequal if they were reached by different paths."""
    return hash(use), use.spelled_at


class Constants:
    """The uses of the parameters `names` in one instantiation, and in the templates it hands them to."""

    def __init__(self, source: Source, kernel: Cursor, names: Iterable[str]) -> None:
        self.source, self.kernel = source, kernel
        self._meanings = {kernel: {name: Meaning(name, frozenset([name])) for name in names}}
        self._mentions: dict[Cursor, list[tuple[Cursor, Cursor]]] = defaultdict(list)  # By callee.
        self._handed_on: set[tuple[int, Place]] = set()
        for function in self._reached() if self._meanings[kernel] else ():
            self._meanings_in(function)
        self.names = {
            key_of(use): meanings[name].text
            for function, meanings in self._meanings.items()
            for use in (function.walk() if meanings else ())
            if (name := substituted_name(source, use) or "") in meanings
        }
        self.assertions = dict(self._assertions())
        self.reaches_helpers = bool(self._handed_on)

    def _reached(self) -> list[Cursor]:
        functions = [self.kernel]
        for caller in functions:
            for cursor in caller.walk():
                callee = cursor.referenced if cursor.kind in ("DECL_REF_EXPR", "MEMBER_REF_EXPR") else None
                if callee and callee.kind in WITH_BODIES and callee.is_users:
                    functions += [callee] * (callee not in self._mentions and callee != self.kernel)
                    self._mentions[callee].append((caller, cursor))
        return functions

    def _meanings_in(self, function: Cursor) -> Mapping[str, Meaning]:
        """A helper's parameter has a meaning if every call gives it the same one."""
        if function not in self._meanings:
            self._meanings[function] = {}
            calls = [self._given(function, *mention) for mention in self._mentions[function]]
            for name, (meaning, _) in calls[0].items():
                if all(name in call and call[name][0] == meaning for call in calls):
                    self._meanings[function][name] = meaning
                    self._handed_on |= {key_of(use) for call in calls for use in call[name][1].walk()}
        return self._meanings[function]

    def _given(self, callee: Cursor, caller: Cursor, mention: Cursor) -> dict[str, tuple[Meaning, Cursor]]:
        template = callee.template
        if not template or mention.kind != "DECL_REF_EXPR" or self.source.macros.invocation_of(mention):
            return {}
        # Another value might choose another definition.
        rivals = [one for one in self.source.declarations if one.name == callee.name and one.is_definition]
        if rivals != [template] or mention.has("TEMPLATE_REF"):
            return {}
        everyone = parameter_cursors(template)
        head = identifiers(self._snippet(Place(callee.place.file, template.place.start, callee.place.start)))
        numbers = [
            (parameter, value)
            for parameter, value in zip(everyone, callee.template_values, strict=False)
            if parameter.kind == "TEMPLATE_NON_TYPE_PARAMETER"
        ]
        given = {}
        for (parameter, value), argument in zip(numbers, mention.expressions, strict=False):
            is_plain = head.count(parameter.name) == 1 and argument.constant == value
            if is_plain and (meaning := self._meaning_of(argument, parameter, self._meanings_in(caller))):
                given[parameter.name] = meaning, argument
        return given

    def _meaning_of(
        self, argument: Cursor, parameter: Cursor, known: Mapping[str, Meaning]
    ) -> Meaning | None:
        text = self._snippet(argument.place)
        names = identifiers(text)
        if not names or not set(names) <= known.keys() or not isinstance(parameter.type, Scalar):
            return None
        text = re.sub(r"(?<![\w.])[A-Za-z_]\w*", lambda word: known[word[0]].text, text)
        text = text if text.isidentifier() else f"({text})"
        while argument.kind == "UNEXPOSED_EXPR" and len(argument.children) == 1:
            argument = argument.children[0]
        text = text if argument.type == parameter.type else f"(({parameter.type.name}){text})"
        return Meaning(text, frozenset[str]().union(*(known[name].roots for name in names)))

    def _snippet(self, place: Place) -> str:
        return self.source.text_of(place.file).snippet(place.start, place.end)

    def _assertions(self) -> Iterator[tuple[Place, str]]:
        """Those that the converted kernel can repeat, since they name nothing local."""
        local = {one.name for one in self.kernel.walk() if one.kind.endswith("_DECL")}
        for statement in self.kernel.children[-1].children if self.kernel.children else ():
            if statement.has("STATIC_ASSERT") and not self.source.macros.invocation_of(statement):
                text = self._snippet(statement.place).rstrip("; ")
                if not local & self._words(re.sub(r'"(?:\\.|[^"\\])*"', "", text)):
                    yield statement.place, text

    def _words(self, code: str) -> set[str]:
        bodies = (macro.body for macro in self.source.macros.used_by(code))
        return set(identifiers(" ".join([code, *bodies])))

    def fixed(self, lowered: ir.Function) -> set[str]:
        """The parameters for which `lowered` is right only at this instantiation's value."""
        kept = Counter((one.span, one.name) for one in find(lowered.body, ir.Literal) if one.name)
        kept.update((one.span, one.symbol.name) for one in find(lowered.body, ir.Read))
        found: set[str] = set()
        for function, meanings in self._meanings.items():
            if meanings:
                uses = _Uses(self.source, function, meanings)
                found |= uses.shaping_code() | self._lost(function, uses, kept)
        return found

    def _lost(self, function: Cursor, uses: "_Uses", kept: Mapping[tuple[Span | None, str], int]) -> set[str]:
        file, lost = function.place.file, set[str]()
        text = self.source.text_of(file)
        for start, name in self._words_in(function, set(uses.roots)):
            at = Place(file, start, start)
            if (name, start) in uses.declared or any(at in place for place in self.assertions):
                continue
            invocation = self.source.macros.invocation_around(at)
            there = uses.at.get((name, (invocation or at).start), [])
            wanted = [use for use in there if uses.is_foldable(use) and key_of(use) not in self._handed_on]
            span = text.span((invocation or at).start)
            printed = uses.meanings[name].text if name in uses.meanings else name
            is_whole = invocation and function == self.kernel and kept.get((span, self._snippet(invocation)))
            if not is_whole and (not there or kept.get((span, printed), 0) < len(wanted)):
                lost |= uses.roots[name]
        return lost

    def _words_in(self, function: Cursor, names: set[str]) -> Iterator[tuple[int, str]]:
        """Where its text mentions one of `names`, itself or through a macro."""
        at, text = function.place, self.source.text_of(function.place.file)
        skipped = [(line.start, line.end) for line in text.directives_in(at.start, at.end)]
        skipped += [(place.start, place.end) for place in self.source.unit.inactive(at.file)]
        if function == self.kernel:  # The converted kernel has the same bounds.
            skipped += [
                bounds.span() for bounds in re.compile(BOUNDS.encode()).finditer(text.code, at.start, at.end)
            ]
        for word in _WORD.finditer(text.code, at.start, at.end):
            if word[1] and not any(start <= word.start() < end for start, end in skipped):
                yield from ((word.start(), name) for name in self._words(decode(word[1])) & names)


class _Uses:
    """Of one function's parameters, and of the constants and arrays that it makes from them."""

    def __init__(self, source: Source, function: Cursor, meanings: Mapping[str, Meaning]) -> None:
        self.source, self.function, self.meanings = source, function, meanings
        self.roots = {name: set(meaning.roots) for name, meaning in meanings.items()}
        self.declared: set[tuple[str, int]] = set()
        self.at: dict[tuple[str, int], list[Cursor]] = defaultdict(list)
        self._made: dict[Cursor, set[str]] = {}
        for cursor in function.walk():
            if cursor.kind in ("VAR_DECL", "PARM_DECL"):
                self.declared.add((cursor.name, cursor.written_at.start))
                self._note_variable(cursor)
            elif cursor.kind == "DECL_REF_EXPR":
                name = substituted_name(source, cursor) or cursor.name
                self.at[name, cursor.place.start].append(cursor)

    def _note_variable(self, variable: Cursor) -> None:
        initialiser, type_ = variable.initialiser, variable.type
        is_constant = variable.holds_const and initialiser and not isinstance(type_, Pointer)
        if is_constant and initialiser and isinstance(type_, Scalar):
            is_constant = initialiser.constant is not None
        if is_constant or isinstance(type_, Array):
            parts = variable.children if is_constant else variable.expressions[: -1 if initialiser else None]
            if roots := self._roots_in(parts):
                self._made[variable] = roots
                if is_constant:
                    self.roots.setdefault(variable.name, set()).update(roots)

    def _roots_in(self, trees: Sequence[Cursor]) -> set[str]:
        roots: set[str] = set()
        for cursor in (cursor for tree in trees for cursor in tree.walk() if cursor.kind == "DECL_REF_EXPR"):
            name, target = substituted_name(self.source, cursor) or "", cursor.referenced
            if name in self.meanings:
                roots |= self.roots[name]
            elif target:
                roots |= self._made.get(target, set())
        return roots

    def is_foldable(self, use: Cursor) -> bool:
        """Another variable may have the name of a constant."""
        return not use.name or use.referenced in self._made

    def shaping_code(self) -> set[str]:
        """The parameters that choose which code there is, or that reach a type other than an array's own."""
        roots: set[str] = set()
        for cursor in self.function.walk():
            if cursor.kind == "IF_STMT" and self._is_constexpr(cursor):
                branches = ("COMPOUND_STMT", "IF_STMT")
                roots |= self._roots_in([part for part in cursor.children if part.kind not in branches])
            elif cursor.kind == "CXX_UNARY_EXPR":
                roots |= self._roots_in([cursor])
            for child in cursor.expressions:
                is_rows = isinstance(child.type, Pointer) and isinstance(child.type.element, Array)
                decays = cursor.kind == "UNEXPOSED_EXPR" and isinstance(cursor.type, Pointer)
                is_array = isinstance(child.type, Array) and child.kind != "INIT_LIST_EXPR"
                if (is_array and not decays) or (is_rows and cursor.kind != "ARRAY_SUBSCRIPT_EXPR"):
                    roots |= self._shape_of(child)
        return roots

    def _shape_of(self, expression: Cursor) -> set[str]:
        """A vector such as `float4` is an array to the IR alone, and has its own length."""
        if expression.layers.around.strip("*") == "":
            return set()
        arrays = (one.referenced for one in expression.walk() if one.kind == "DECL_REF_EXPR")
        return set[str]().union(
            *(self._made.get(array, ()) for array in arrays if array and isinstance(array.type, Array))
        )

    def _is_constexpr(self, branch: Cursor) -> bool:
        at = branch.spelled_at
        return not at.file or bool(_IF_CONSTEXPR.match(self.source.text_of(at.file).code, at.start))
