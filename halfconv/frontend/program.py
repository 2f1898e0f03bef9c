"""Reads a source file and finds its kernels."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from functools import cache, partial
from pathlib import Path

from halfconv.diagnostics import Diagnostic, Unsupported, as_refusal
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.conditionals import Conditional, evaluated_tests
from halfconv.frontend.constants import BOUNDS, WITH_BODIES, Constants, key_of
from halfconv.frontend.declarations import module_symbol
from halfconv.frontend.extent import check_expanded_size, check_extent, check_kernel_count
from halfconv.frontend.guesses import guesses_for, with_guesses
from halfconv.frontend.instances import groups_of
from halfconv.frontend.kernels import Kernel, as_written, tell_apart
from halfconv.frontend.lowering import symbol_for
from halfconv.frontend.macros import Macros
from halfconv.frontend.opencl.supplied import types_relied_on
from halfconv.frontend.parameters import flattened, record_held
from halfconv.frontend.parsing import DEFINITIONS, check_is_text, parse, read_source
from halfconv.frontend.problems import check_compiles, is_declared_by_user, warnings_for
from halfconv.frontend.stated import attach_hints
from halfconv.frontend.statements import Statements
from halfconv.frontend.templates import Template
from halfconv.frontend.text import Text, identifiers
from halfconv.frontend.translation_unit import TranslationUnit
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.types import BFLOAT16, DOUBLE, FLOAT, HALF
from halfconv.ir.verify import verify
from halfconv.limits import budget
from halfconv.plan import ENTRY_ENDING
from halfconv.project import Source

__all__ = ["DEFINITIONS", "Kernel", "Program", "parse", "read_source"]

_FUNCTIONS = ("FUNCTION_DECL", "FUNCTION_TEMPLATE")
_SCOPES = ("NAMESPACE", "LINKAGE_SPEC")
_PREPROCESSOR = ("MACRO_DEFINITION", "MACRO_INSTANTIATION", "INCLUSION_DIRECTIVE")


class Program:
    """One file, parsed. Raises Error when none of it can be used."""

    def __init__(
        self,
        path: str,
        content: bytes,
        arch: str,
        include_dirs: Sequence[str] = (),
        defines: Sequence[str] = (),
        extra_args: Sequence[str] = (),
        doubles: bool = False,
        language: str = "cuda",
        is_converted: bool = True,
    ) -> None:
        """`doubles` also reads the instantiations of templates that have only buffers of doubles.

        Unless it `is_converted`, kernels that are in 16 bits already are read too.
        """
        check_is_text(path, content)
        self.path, self.arch, self.language = path, arch, language
        self.is_converted, options = is_converted, (include_dirs, defines, extra_args)
        self._elements = (FLOAT, DOUBLE)[: 1 + doubles] if is_converted else (FLOAT, DOUBLE, HALF, BFLOAT16)
        self.source = Source(path, tuple(include_dirs), tuple(defines), tuple(extra_args))
        self.for_arch = cache(lambda other: Program(path, content, other, *options, doubles, language))
        self.standard = tuple(argument for argument in extra_args if argument.startswith("-std=c++"))[-1:]
        unit, definitions = parse(path, content, arch, *options, language=language)
        self._texts = {path: Text(path, content), DEFINITIONS: Text(DEFINITIONS, definitions)}
        self._adopt(unit)
        self._lowering = _lowering_of(language)
        self.module_variables: dict[Cursor, Symbol] = {}
        self._functions: dict[Cursor, Function | None] = {}
        self._tests: dict[str, list[Conditional]] = {}
        self._constants: Constants | None = None
        own = {one.identity for instances in self._templates.values() for one in instances}
        guesses = {
            template: guesses_for(self, template, instances)
            for template, instances in self._templates.items()
            if template.is_definition and not self._is_generated(template)
        }
        again = partial(parse, path, content, arch, include_dirs, defines, extra_args)
        guessed = with_guesses(unit, guesses, self.dependencies, lambda appended: again(appended)[0])
        if guessed is not unit:
            self._adopt(guessed)
        self.kernels = list(self._find_kernels(own))
        tell_apart(self.kernels)
        self.diagnostics: list[Diagnostic] = warnings_for(self, self.kernels)
        attach_hints(self, path, self.kernels)

    def _adopt(self, unit: TranslationUnit) -> None:
        self.unit, self.macros = unit, Macros(unit.cursors, self.text_of)
        self._dependencies: dict[Cursor, set[Cursor]] = {}
        self.declarations = list(_at_namespace_scope(unit.cursors))  # The user's, in order.
        self.declared_names = {cursor.qualified_name for cursor in self.declarations}
        self._templates: dict[Cursor, list[Cursor]] = {
            one: [] for one in self.declarations if one.kind == "FUNCTION_TEMPLATE" and _defines_kernel(one)
        }
        # libclang lists every function that is instantiated, for whatever reason, at the top level.
        for cursor in dict.fromkeys([*unit.cursors, *self.declarations]):
            if cursor.kind == "FUNCTION_DECL" and cursor.is_kernel and cursor.template:
                self._templates.setdefault(cursor.template, []).append(cursor)

    def _is_generated(self, template: Cursor) -> bool:
        """Whether it is an original, an entry or a helper in a file that halfconv wrote."""
        scope, name = template.qualified_name.removesuffix(template.name), template.name
        launchers = {f"{scope}halfconv_launch_{one}" for one in (name, re.sub(ENTRY_ENDING, "", name))}
        return scope.startswith("halfconv::") or bool(launchers & self.declared_names)

    @property
    def text(self) -> Text:
        return self._texts[self.path]

    def text_of(self, file: str) -> Text:
        if file not in self._texts:
            # A record names its file by the real path, and the main file need not be on disk.
            is_main = file == os.path.realpath(self.path)
            self._texts[file] = Text(file, self.text.content if is_main else Path(file).read_bytes())
        return self._texts[file]

    def active_code(self, place: Place) -> str:
        """On one line, without directives and the branches that they skip."""
        text, position, pieces = self.text_of(place.file), place.start, []
        gaps = [(line.start, line.end) for line in text.directives_in(place.start, place.end)]
        gaps += [(gap.start, gap.end) for gap in self.unit.inactive(place.file) if gaps and gap in place]
        for start, end in [*sorted(gaps), (place.end, place.end)]:
            pieces.append(text.snippet(position, start))
            position = max(position, end)
        return " ".join(pieces)

    def dependencies(self, declaration: Cursor) -> set[Cursor]:
        """The user's declarations that this one needs, at any depth, and itself."""
        found, pending = {declaration}, [declaration]
        while pending:
            cursor = pending.pop()
            if cursor not in self._dependencies:
                named = (inner.referenced for inner in cursor.walk() if "REF" in inner.kind)
                outside = (one for one in named if one and _is_apart(one, cursor))
                self._dependencies[cursor] = set(filter(is_declared_by_user, outside))
                self._dependencies[cursor] |= self._named_by_arguments(cursor)
            pending += self._dependencies[cursor] - found
            found |= self._dependencies[cursor]
        return found

    def _named_by_arguments(self, kernel: Cursor) -> set[Cursor]:
        """Clang's tree need not show a type that is a template argument."""
        if kernel.kind != "FUNCTION_DECL" or not kernel.is_kernel:
            return set()
        words = {word for one in kernel.template_values if isinstance(one, str) for word in identifiers(one)}
        return {one for one in self.declarations if one.name in words and "FUNCTION" not in one.kind}

    def conditionals(self, kernel: Kernel) -> list[Conditional]:
        """Those in the kernel, in or around the functions that it calls, and around the macros they use."""
        used = self.dependencies(kernel.cursor)
        functions = sorted((one.place for one in used if one.kind in WITH_BODIES), key=astuple)
        code = " ".join(self.text_of(at.file).snippet(at.start, at.end) for at in functions)
        # Constants and launch bounds keep their names, and so follow the build.
        macros = [
            one.place
            for one in self.macros.used_by(re.sub(BOUNDS, "", code))
            if not self.macros.is_constant(one.name) and not re.fullmatch(BOUNDS, one.body)
        ]
        found = []
        for place in functions + macros:
            end = kernel.place.end if place.file == kernel.place.file else math.inf
            for test in self._tests_in(place.file):
                is_around = place in test.governs and kernel.cursor.place not in test.governs
                if self.language == "opencl" and (
                    test.is_optional_extension or (test.names == ["cl_khr_fp16"] and not is_around)
                ):
                    continue
                if test.outdated_at >= end and (
                    test.governs in place or (is_around and not test.is_portability)
                ):
                    found.append(test)
        return found

    def _tests_in(self, file: str) -> list[Conditional]:
        if file not in self._tests:
            self._tests[file] = evaluated_tests(self.text_of(file), self.unit.inactive(file))
        return self._tests[file]

    def function(self, definition: Cursor) -> Function:
        if definition in self._functions:
            function = self._functions[definition]
            if function is None:
                raise Unsupported(f"{definition.name} is recursive", definition.span)
            return function
        check_extent(definition, sum(function is None for function in self._functions.values()))
        self._functions[definition] = None
        try:
            self._functions[definition] = function = self._lowering(self, definition).function()
        except Unsupported:
            del self._functions[definition]
            raise
        return function

    def module_variable(self, declaration: Cursor) -> Symbol:
        if declaration not in self.module_variables:
            self.module_variables[declaration] = module_symbol(declaration, self.declarations)
        return self.module_variables[declaration]

    def constant_name(self, use: Cursor) -> str | None:
        """What a template's constant is called in the kernel that is being lowered."""
        return self._constants.names.get(key_of(use)) if self._constants else None

    def _lower(self, definition: Cursor, constants: Constants | None = None) -> Function:
        with budget(definition.span):
            check_extent(definition, 0)
            check_compiles(self, definition)
            function = check_expanded_size(self._lowered(definition, constants))
            if self.language == "cuda":
                return function
            types = types_relied_on(self, self.dependencies(definition))
            return replace(function, assumes=(*function.assumes, *types))

    def _lowered(self, definition: Cursor, constants: Constants | None) -> Function:
        shared, self._constants = self._functions, constants
        if constants and constants.reaches_helpers:  # Their literals are then named after its parameters.
            self._functions = {}
        try:
            return verify(self.function(definition), "lowering")
        finally:
            self._functions, self._constants = shared, None

    def _find_kernels(self, own: set[str]) -> Iterator[Kernel]:
        """`own` has the identities of the instantiations that the file itself makes."""
        instances = (one for found in self._templates.values() for one in found)
        check_kernel_count(self.path, len({*filter(_defines_kernel, self.declarations), *instances}))
        overloads: dict[str, dict[str, bool]] = defaultdict(dict)  # Whether each is a kernel.
        for cursor in (one for one in self.declarations if one.kind in _FUNCTIONS):
            overloads[cursor.qualified_name][(cursor.template or cursor).identity] = cursor.is_kernel
        for cursor in self.declarations:
            if cursor in self._templates and not cursor.qualified_name.startswith("halfconv::"):
                kernels = list(self._instantiations(cursor, own))
            elif cursor.kind == "FUNCTION_DECL" and _defines_kernel(cursor) and not cursor.template:
                try:
                    kernels = [self._kernel(cursor, None, self._lower(cursor), None)]
                except Exception as cause:
                    kernels = [self._kernel(cursor, None, None, as_refusal(cause, cursor.span))]
            else:
                continue
            for kernel in kernels:
                kernel.is_overloaded = len(overloads[cursor.qualified_name]) > 1
                kernel.has_namesakes = sum(overloads[cursor.qualified_name].values()) > 1
                yield kernel

    def _instantiations(self, primary: Cursor, own: set[str]) -> Iterator[Kernel]:
        def is_wanted(instance: Cursor) -> bool:
            return self._kernel(instance).has_buffer_of(self._elements)

        instances = self._templates[primary]
        if not primary.is_definition and not any(one.is_definition for one in instances):
            return
        for group in groups_of(self, primary, instances, is_wanted, self._lower):
            group.template.is_guessed = not own & {one.identity for one in group.template.instances}
            if group.definition == primary:
                try:
                    check_compiles(self, primary)
                except Unsupported as refusal:
                    group.refusal = refusal
            yield self._kernel(group.definition, group.template, group.function, group.refusal)

    def _kernel(
        self,
        cursor: Cursor,
        template: Template | None = None,
        function: Function | None = None,
        refusal: Unsupported | None = None,
    ) -> Kernel:
        parameters, records, inputs = [], {}, list[Symbol]()
        for child in (child for child in cursor.children if child.kind == "PARM_DECL"):
            parameters.append(symbol := symbol_for(child, self.macros, True))
            if record := record_held(child):
                records[symbol] = record
            inputs += flattened(child, record, True).values() if record else [symbol]
        if function:
            inputs = list(function.parameters)
            separate = (symbol for symbol in inputs if "." not in symbol.name)
            parameters = [symbol if symbol in records else next(separate) for symbol in parameters]
        place = self._with_linkage(as_written(cursor).place)
        return Kernel(cursor, tuple(parameters), place, records, tuple(inputs), template, function, refusal)

    def _with_linkage(self, place: Place) -> Place:
        return Place(place.file, self.text_of(place.file).with_linkage(place.start), place.end)


def _lowering_of(language: str) -> type[Statements]:
    if language == "cuda":
        return Statements
    from halfconv.frontend.opencl.lowering import OpenCL

    return OpenCL


def _at_namespace_scope(cursors: list[Cursor]) -> Iterator[Cursor]:
    for cursor in cursors:
        if cursor.kind in _SCOPES:
            yield from _at_namespace_scope(cursor.children)
        elif cursor.kind not in _PREPROCESSOR and not cursor.is_implicit_instantiation:
            yield cursor


def _defines_kernel(cursor: Cursor) -> bool:
    return cursor.kind in _FUNCTIONS and cursor.is_definition and cursor.is_kernel


def _is_apart(target: Cursor, user: Cursor) -> bool:
    """The instantiations of one template share its place."""
    return target.place not in user.place or (target.kind == "FUNCTION_DECL" and target.is_instantiation)
