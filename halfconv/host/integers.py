"""Proves that integers at several places in host code have one value, and names that value at others."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.program import Program
from halfconv.frontend.text import decode, identifiers
from halfconv.frontend.units import Unit
from halfconv.host.cells import Cell
from halfconv.host.expressions import bare
from halfconv.host.facts import Facts, Instance, Site
from halfconv.host.outline import Outline
from halfconv.ir import nodes as ir
from halfconv.ir.types import INT, bits_of, is_integer

_WHOLE_WORD = re.compile(rb"(\w+)\s*[,);]")


@dataclass(frozen=True)
class Constant:
    """A number, a macro of numbers, or a constant at namespace scope."""

    name: str | None
    value: int
    unit: str | None  # In another file, its name may have another value.
    places: tuple[Place, ...] = field(default=(), compare=False)  # What must come before a use of the name.
    literal: ir.Literal = field(default=ir.number(0), compare=False)


@dataclass(frozen=True)
class Local:
    """The last value of a variable, in one call of its function."""

    instance: Instance
    declaration: int  # Its position in the outline.
    name: str


Origin = Constant | Local


class Integers:
    def __init__(self, facts: Facts, units: Sequence[Unit]) -> None:
        self.facts, self.words = facts, facts.words
        self._programs = {unit.program.path: unit.program for unit in units if unit.program}
        self._outline = cache(lambda routine: Outline(routine.definition, facts.words))

    def outline(self, instance: Instance) -> Outline:
        return self._outline(instance.routine)

    def constant(self, literal: ir.Literal, unit: str) -> Constant:
        """By its name if host code can use that, and otherwise by its value."""
        program, value = self._programs.get(unit), int(literal.value)
        places = _declared_at(program, literal.name) if program and literal.name else []
        if not places:
            return Constant(None, value, None, (), ir.number(value))
        return Constant(literal.name, value, unit, tuple(map(self.words.real, places)), literal)

    def origins(
        self, expr: Cursor, instance: Instance | None, passed: tuple[Instance, ...] = ()
    ) -> list[Origin]:
        """All that the expression is sure to equal, nearest first."""
        inner = bare(expr)
        if not all(is_integer(one.type) and bits_of(one.type) >= 32 for one in (expr, inner)):
            return []
        if written := self._written_constant(expr):
            return [written]
        if instance is None or inner.kind != "DECL_REF_EXPR" or inner.referenced is None:
            return []
        outline = self.outline(instance)
        declaration, position = outline.position(inner.referenced), outline.position(inner)
        if declaration is None or position is None:
            return []
        return self._of_variable(instance, declaration, position, passed)

    def _of_variable(
        self, instance: Instance, declaration: int, position: int, passed: tuple[Instance, ...]
    ) -> list[Origin]:
        outline = self.outline(instance)
        if not outline.is_settled(declaration, position):
            return []
        variable = outline.nodes[declaration]
        own: list[Origin] = [Local(instance, declaration, variable.name)]
        if outline.writes(declaration) or instance in passed:
            return own
        if variable.kind == "VAR_DECL":
            value = variable.initialiser
            is_circular = value and any(one.name == variable.name for one in value.walk())
            return own + (self.origins(value, instance, passed) if value and not is_circular else [])
        definition = instance.routine.definition
        if instance.is_exposed or not instance.callers or variable not in definition.arguments:
            return own
        index, found = definition.arguments.index(variable), []
        for call in instance.callers:
            given = call.cursor.arguments
            if len(given) != len(definition.arguments):
                return own
            found.append(self.origins(given[index], call.instance, (*passed, instance)))
        return own + [origin for origin in found[0] if all(origin in other for other in found)]

    def _written_constant(self, expr: Cursor) -> Constant | None:
        """If one word is the whole of an argument or an initialiser."""
        inner, value = bare(expr), expr.constant
        at = self.words.real(inner.written_at)
        text = self.words.texts.get(at.file)
        word = _WHOLE_WORD.match(text.code, at.start) if text else None
        if not (text and word and isinstance(value, int) and 0 <= value <= INT.limits[1]):
            return None
        if not text.code[: at.start].rstrip().endswith((b",", b"(", b"=")):
            return None
        name = decode(word[1])
        if name.isdigit():
            return self.constant(ir.number(value), expr.unit) if inner.kind == "INTEGER_LITERAL" else None
        if name not in self.words.definitions and inner.kind == "DECL_REF_EXPR" and inner.referenced:
            name = inner.referenced.qualified_name
        elif name not in self._programs[expr.unit].macros.definitions:
            return None
        is_loose = inner.kind not in ("INTEGER_LITERAL", "DECL_REF_EXPR")
        if is_loose and (inner.place.start, inner.place.end) != word.span(1):  # As in `TWICE(N)`.
            return None
        found = self.constant(ir.Literal(value, name, loose=is_loose, type=inner.type), expr.unit)
        return found if found.name else None

    def is_visible(self, constant: Constant, cursor: Cursor) -> bool:
        at, main = self.words.real(cursor.place), self.words.real(Place(cursor.unit, 0, 0)).file
        if constant.unit not in (None, cursor.unit):
            return False
        return all(
            one.end <= at.start if one.file == at.file else one.file != main for one in constant.places
        )

    def qualified(self, constant: Constant) -> ir.Literal:
        """By a name that nothing can hide."""
        if not constant.unit or constant.name in self._programs[constant.unit].macros.definitions:
            return constant.literal
        return replace(constant.literal, name=f"::{constant.name}", text=None, macro=None)

    def spelled(self, origin: Origin, site: Site) -> str | None:
        """An expression for it that can stand at a site."""
        if isinstance(origin, Constant) and self.is_visible(origin, site.cursor):
            return self.qualified(origin).name or str(origin.value)
        outline = self.outline(site.instance) if site.instance else None
        position = outline.position(site.cursor) if outline else None
        if site.instance is None or outline is None or position is None:
            return None
        for declaration in outline.variables_at(position):
            name = outline.nodes[declaration].name
            if name and origin in self._of_variable(site.instance, declaration, position, ()):
                return name
        return None

    def outlives(self, cells: set[Cell], origin: Origin) -> bool:
        """Whether a buffer may still be in use when the variable is made again, with another value."""
        if isinstance(origin, Constant):
            return False
        home, outline = origin.instance, self.outline(origin.instance)
        if self._happens_once(home, origin.declaration, ()):
            return False
        for variable in self.facts.variables:
            if not any(cell in cells for _, cell in variable.cell.reachable()):
                continue
            declaration = variable.declaration
            if variable.instance is None or declaration.storage == "STATIC":
                return True
            if variable.instance is home:
                at = outline.position(declaration)
                is_own = declaration.kind == "VAR_DECL" and not declaration.is_reference
                if not is_own or at is None or not outline.is_made_with(at, origin.declaration):
                    return True
            elif not _is_called_within(variable.instance, home, ()):
                return True
        return False

    def _happens_once(
        self, instance: Instance | None, position: int | None, passed: tuple[Instance, ...]
    ) -> bool:
        if instance is None or position is None or instance in passed or instance.is_exposed:
            return False
        outline = self.outline(instance)
        if outline.loops_around(position) or outline.jumps or outline.is_in_lambda(position):
            return False
        if len(instance.callers) != 1:
            return not instance.callers and instance.routine.definition.name == "main"
        call = instance.callers[0]
        at = self.outline(call.instance).position(call.cursor) if call.instance else None
        return self._happens_once(call.instance, at, (*passed, instance))


def _is_called_within(instance: Instance | None, home: Instance, passed: tuple[Instance, ...]) -> bool:
    if instance is home:
        return True
    if instance is None or instance in passed or instance.is_exposed or not instance.callers:
        return False
    return all(_is_called_within(call.instance, home, (*passed, instance)) for call in instance.callers)


def _declared_at(program: Program, name: str) -> list[Place]:
    """Nowhere, unless the name has one meaning throughout the file."""
    macros = program.macros
    if name in macros.definitions:
        used = macros.used_by(name)
        is_plain = macros.is_constant(name) and macros.is_stable(name)
        return [one.place for one in used] if is_plain and not any("," in one.body for one in used) else []
    if macros.definitions.keys() & set(identifiers(name)):
        return []
    return [one.place for one in _constants(program) if one.qualified_name == name][:1]


def _constants(program: Program) -> Iterator[Cursor]:
    for declaration in program.declarations:
        if declaration.kind == "ENUM_DECL":
            yield from declaration.children
        elif declaration.kind == "VAR_DECL" and declaration.holds_const and declaration.initialiser:
            is_on_device = declaration.has("CUDACONSTANT_ATTR") or declaration.has("CUDADEVICE_ATTR")
            yield from [declaration] * (not is_on_device)
