"""Reads all the host code of an invocation, and decides what unseen code could reach."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, groupby

from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.program import Kernel
from halfconv.frontend.units import Unit
from halfconv.host.facts import Facts, Instance, Routine
from halfconv.host.guards import Guards, is_in_header
from halfconv.host.reader import FUNCTIONS, Reader
from halfconv.host.shapes import RECORDS, Struct
from halfconv.host.words import Words
from halfconv.plan import Options

MOST_INSTANCES = 200  # Of one function. Further calls share one, whose buffers stay float.
MOST_DEPTH = 40


def read_host_code(units: Sequence[Unit], kernels: Sequence[Kernel], options: Options) -> Facts:
    return _Flow(units, options.narrow_double).read(kernels, options.partial)


def _is_device_function(cursor: Cursor) -> bool:
    return cursor.has("CUDAGLOBAL_ATTR") or (
        cursor.has("CUDADEVICE_ATTR") and not cursor.has("CUDAHOST_ATTR")
    )


def _ambiguous(units: Sequence[Unit], words: Words) -> set[str]:
    """One invocation may hold several programs, such as an application and its tests."""
    homes = defaultdict(set)
    for cursor in (
        cursor for unit in units if unit.program and len(units) > 1 for cursor in unit.program.declarations
    ):
        for inner in (cursor, *cursor.children) if cursor.kind in RECORDS else (cursor,):
            if inner.is_definition:
                homes[inner.identity].add(words.real(inner.place).file)
    return {identity for identity, files in homes.items() if len(files) > 1}


def _bases(units: Sequence[Unit]) -> set[str]:
    found, pending = set(), [cursor for unit in units if unit.program for cursor in unit.program.declarations]
    while pending:
        cursor = pending.pop()
        if cursor.kind in (*RECORDS, "CLASS_TEMPLATE"):
            pending += cursor.children
        elif cursor.kind == "CXX_BASE_SPECIFIER" and cursor.layers.record:
            found.add(cursor.layers.record.identity)
    return found


class _Flow:
    def __init__(self, units: Sequence[Unit], with_doubles: bool) -> None:
        self.units, self.words = units, Words(units)
        self.facts = Facts(self.words, _ambiguous(units, self.words), _bases(units), with_doubles)
        self.definitions: dict[str, Cursor] = {}  # Of host functions, by key.
        self.prototypes: dict[str, list[Cursor]] = defaultdict(list)
        self.routines: dict[str, Routine] = {}
        self.defined: set[str] = set()
        self.used: dict[str, Cursor] = {}
        self.pointed_to: set[str] = set()
        self.unresolved: set[str] = set()  # Templates that are called where their body is not seen.
        self.classes: dict[tuple[Place, str], tuple[Cursor, Struct]] = {}
        self.for_half: set[str] = set()  # Names that a rewritten function could collide with.
        self.on_device: set[str] = set()  # What device code refers to.
        self.stack: list[Routine] = []
        self._known: set[tuple[Place, str]] = set()

    def read(self, kernels: Sequence[Kernel], is_partial: bool) -> Facts:
        self.facts.kernels = {
            self.facts.key(one): (kernel, one) for kernel in kernels for one in kernel.cursors
        }
        variables = [cursor for unit in self.units for cursor in self._index_unit(unit)]
        for _, group in groupby(variables, key=lambda one: (one.unit, one.place.file, one.place.start)):
            Reader(self.facts, self, None).declare(list(group), can_split=True)
        # Callers mostly follow what they call, so this order seldom reads a function with no caller.
        ordered = sorted(self.definitions.values(), key=lambda one: one.name == "main")
        for definition in reversed(ordered):
            routine = self._routine(definition)
            if routine and not routine.instances:
                self._outermost(routine)
        for definition, struct in list(self.classes.values()):
            self._read_fields(definition, struct)
        unseen = self._unseen_code() or ("the rest of the program" if is_partial else None)
        while exposed := [
            (r, why) for r in list(self.routines.values()) if (why := self._exposure(r, unseen))
        ]:
            for routine, why in exposed:
                self._expose(routine, why)
        for routine in self.routines.values() if is_partial else ():
            is_visible = not routine.definition.is_internal
            routine.is_shared = is_visible and is_in_header(self.words, self.units, routine.definition)
        Guards(self.facts, self.units, unseen).apply(self.classes.values(), self.on_device)
        return self.facts

    def _index_unit(self, unit: Unit) -> list[Cursor]:
        """Returns its global variables."""
        program, variables = unit.program, list[Cursor]()
        # Libraries and other files may call instantiations that nothing here does.
        instantiations = (cursor for cursor in unit.parsed.cursors if cursor.is_implicit_instantiation)
        for cursor in (*program.declarations, *instantiations) if program else ():
            variables += self._index(cursor)
            if cursor.kind == "FUNCTION_TEMPLATE" and cursor.has("CUDAGLOBAL_ATTR"):
                self.facts.templates.setdefault((cursor.unit, cursor.identity), []).append(cursor)
            for inner in (cursor, *cursor.children) if cursor.kind in RECORDS else (cursor,):
                if program and (inner.has("CUDAGLOBAL_ATTR") or inner.has("CUDADEVICE_ATTR")):
                    self.on_device |= {needed.identity for needed in program.dependencies(inner)}
        return variables

    def _index(self, cursor: Cursor) -> list[Cursor]:
        place, key = self.words.real(cursor.place), self.facts.key(cursor)
        if (place, key) in self._known or any(
            one.name == "halfconv" or one.is_closure for one in cursor.scopes
        ):
            return []
        self._known.add((place, key))
        self.words.see(cursor)
        if cursor.kind in (*FUNCTIONS, "FUNCTION_TEMPLATE", "VAR_DECL"):
            self.defined |= {key} if cursor.is_definition or cursor.is_defaulted else set()
            if cursor.kind == "VAR_DECL":
                return [cursor]
            self.for_half |= {cursor.qualified_name} if re.search("__half|__nv_bfloat16", key) else set()
            for parameter in cursor.children:
                self.words.see(parameter)
            if _is_device_function(cursor):
                self.facts.device_code.append(place)
            elif not cursor.is_definition:
                self.prototypes[key].append(cursor)
            elif cursor.kind != "FUNCTION_TEMPLATE" and not any("TEMPLATE" in s.kind for s in cursor.scopes):
                self.definitions.setdefault(key, cursor)
        elif cursor.kind in RECORDS and cursor.is_definition:
            if struct := self.facts.shapes.struct(cursor):
                self.classes[place, key] = cursor, struct
            return [variable for child in cursor.children for variable in self._index(child)]
        elif cursor.kind in RECORDS and (struct := self.facts.shapes.struct(cursor)):
            self.facts.forward += [(struct, cursor)] * all(one.kind == "NAMESPACE" for one in cursor.scopes)
        return []

    def read_class(self, definition: Cursor) -> None:
        """One that is defined in a function. Copies of the function would disagree about its members."""
        self.stack[-1].is_copyable = False
        self._index(definition)

    def _read_fields(self, definition: Cursor, struct: Struct) -> None:
        if not struct.plain:
            fields = [child for child in definition.children if child.kind == "FIELD_DECL"]
            Reader(self.facts, self, None).declare_fields(fields, self.facts.class_cell(struct))

    def note_use(self, declaration: Cursor, is_called: bool) -> None:
        if declaration.is_users:
            self.used[key := self.facts.key(declaration)] = declaration
            if not is_called and declaration.kind in FUNCTIONS and self._routine(declaration):
                self.pointed_to.add(key)

    def _routine(self, callee: Cursor) -> Routine | None:
        key = self.facts.key(callee)
        definition = self.definitions.get(key) or callee
        if key not in self.routines:
            if not definition.is_definition or _is_device_function(definition):
                return None
            template = definition.template
            is_specialised = (
                template and definition.kind == "FUNCTION_DECL" and not definition.is_implicit_instantiation
            )
            text = template if template and not is_specialised else definition
            is_copyable = (
                definition.kind in ("FUNCTION_DECL", "CXX_METHOD")
                and definition.name.isidentifier()
                and definition.name != "main"
                and self._has_copyable_text(text)
                and not (
                    definition.is_virtual or is_specialised or any(one.template for one in definition.scopes)
                )
                and (
                    not template
                    or (definition.kind == "FUNCTION_DECL" and all(definition.template_arguments))
                )
                and not any(one.kind == "VAR_DECL" and one.storage == "STATIC" for one in definition.walk())
            )
            is_generic = text is not definition or any(one.template for one in definition.scopes)
            place, prototypes = self.words.real(text.place), self.prototypes[self.facts.key(text)]
            self.routines[key] = Routine(definition, place, prototypes, is_copyable, is_generic)
        return self.routines[key]

    def _has_copyable_text(self, function: Cursor) -> bool:
        """A copy would be no class's friend, and would have half of an #if that chooses the signature."""
        place = self.words.real(function.place)
        lines = self.words.texts[place.file].directives_in(place.start, place.end)
        depths = list(accumulate(line.word.startswith("if") - (line.word == "endif") for line in lines))
        if min(depths, default=0) < 0 or any(depths[-1:]):
            return False
        befores = (
            self.words.texts[use.file].code[: use.start][-120:] for use in self.words.tokens(function.name)
        )
        return not any(re.search(rb"\b(friend|using)\b[^;{}]*\Z", before) for before in befores)

    def instance_for(self, callee: Cursor) -> Instance | None:
        if callee.template and not callee.is_definition:
            definition = self.definitions.get(self.facts.key(callee))
            routine = self._routine(callee) if definition and definition.is_implicit_instantiation else None
            if not (routine and routine.is_copyable):
                self.unresolved.add(callee.identity)
                return None
            routine.is_called_from_afar = True
        routine = self._routine(callee)
        if routine is None:
            return None
        places = [caller.place for caller in self.stack]
        for caller in self.stack[places.index(routine.place) :] if routine.place in places else ():
            caller.is_copyable = routine.is_copyable = False
        if not routine.is_copyable or not self._has_cells(routine):
            return routine.outermost or (
                routine.instances[-1] if routine.instances else self._outermost(routine)
            )
        if len(routine.instances) >= MOST_INSTANCES or len(self.stack) >= MOST_DEPTH:
            return self._expose(routine, "is called in too many ways to follow")
        return self._read(Instance(routine, len(self.stack)))

    def _has_cells(self, routine: Routine) -> bool:
        return any(map(self.facts.shapes.of, (routine.definition, *routine.definition.arguments)))

    def _outermost(self, routine: Routine) -> Instance:
        if routine.outermost is None:
            routine.outermost = Instance(routine, len(self.stack), is_entry=routine.definition.name == "main")
            self._read(routine.outermost)
        return routine.outermost

    def _read(self, instance: Instance) -> Instance:
        routine, reader = instance.routine, Reader(self.facts, self, instance)
        routine.instances.append(instance)
        self.stack.append(routine)
        reader.signature(instance)
        reader.body(routine.definition)
        self.stack.pop()
        return instance

    def _unseen_code(self) -> str | None:
        """How it shows that the program has files which were not passed."""
        in_c = {
            c.name for unit in self.units if not unit.program for c in unit.parsed.cursors if c.is_definition
        }
        if "main" not in in_c | {cursor.name for cursor in self.definitions.values()}:
            return "the file with main"
        for key, cursor in self.used.items():
            is_defined = (
                key in self.defined or cursor.is_definition or cursor.is_virtual or cursor.name in in_c
            )
            if not is_defined and not cursor.has("CUDAGLOBAL_ATTR") and not cursor.name.startswith("__"):
                return f"the file that defines {cursor.name}"
        # A header in angle brackets is a library's, which knows nothing of this program's names.
        for problem in (problem for unit in self.units for problem in unit.parsed.problems):
            at = self.words.real(problem.place)
            text = self.words.texts.get(at.file)
            if "file not found" in problem.message and text and text.code.startswith(b'"', at.start):
                return f"-I for {problem.message.split()[0]}"
        return None

    def _exposure(self, routine: Routine, unseen: str | None) -> str | None:
        """Why code that is not followed may call it, unless that has been seen to."""
        definition = routine.definition
        if (routine.outermost and routine.outermost.is_exposed) or definition.name == "main":
            return None
        if self.facts.key(definition) in self.pointed_to or definition.is_virtual:
            return "is called through a pointer"
        if definition.identity in self.unresolved or (definition.template and not routine.is_generic):
            return "is a template's instance that halfconv cannot copy"
        is_named = definition.name.isidentifier() and definition.kind != "CONSTRUCTOR"
        is_called = any(instance.callers for instance in routine.instances)
        if (not is_called and (routine.is_generic or not is_named)) or self._is_made_indirectly(definition):
            return "a library may call"
        if routine.is_copyable and definition.qualified_name in self.for_half:
            return "has an overload for half"
        is_visible = definition.kind == "FUNCTION_DECL" or is_in_header(
            self.words, self.units, definition.scopes[-1]
        )
        if unseen and is_visible and not definition.is_internal:
            return f"other files may call; pass {unseen} too, or make it static"
        if is_named and (use := self.words.unseen(definition.name, lambda _: True)):
            return f"{self.words.span(use)} may call in a way that halfconv cannot follow"
        return None

    def _is_made_indirectly(self, function: Cursor) -> bool:
        """Whether it is a constructor that `make_unique<T>` or `using T::T` may lead to."""
        for use in self.words.tokens(function.name) if function.kind == "CONSTRUCTOR" else ():
            code = self.words.texts[use.file].code
            before, after = (
                code[max(use.start - 80, 0) : use.start],
                code[use.start + len(function.name) :][:40],
            )
            if re.match(rb"\s*>", after) or re.search(rb"(<|\busing)[\s\w:]*\Z", before):
                return True
        return False

    def _expose(self, routine: Routine, why: str) -> Instance:
        instance, definition = self._outermost(routine), routine.definition
        instance.is_exposed = True
        is_called = any(other.callers for other in routine.instances)
        instance.is_entry = (
            not (is_called or is_in_header(self.words, self.units, definition))
            or self.facts.key(definition) in self.pointed_to
        )
        owners = [*definition.arguments, definition]
        for cell, owner in zip([*instance.parameters, instance.result], owners, strict=False):
            shape = self.facts.shapes.of(owner)
            if cell and not (
                shape and shape.struct and not shape.struct.plain and definition.kind != "FUNCTION_DECL"
            ):
                self.facts.escape(cell, f"it passes through {definition.name}, which {why}", owner.span)
                self.facts.marks.append((cell, "unknown"))
        return instance
