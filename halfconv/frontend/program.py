"""Reads a source file and finds its kernels."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import cache, partial
from pathlib import Path

from halfconv.diagnostics import Diagnostic, Error, Span, Unsupported, as_refusal
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.conditionals import Conditional, evaluated_tests
from halfconv.frontend.constants import BOUNDS, WITH_BODIES, Constants, key_of
from halfconv.frontend.declarations import module_symbol
from halfconv.frontend.extent import check_expanded_size, check_extent, check_kernel_count
from halfconv.frontend.guesses import guesses_for, with_guesses
from halfconv.frontend.hints import Clause, Hints, gather, parse_pragma, read_configuration
from halfconv.frontend.instances import groups_of
from halfconv.frontend.lowering import symbol_for
from halfconv.frontend.macros import Macros
from halfconv.frontend.parameters import flattened, record_held
from halfconv.frontend.problems import check_compiles, is_declared_by_user, warnings_for
from halfconv.frontend.records import Record
from halfconv.frontend.statements import lower_function
from halfconv.frontend.templates import Template, bracketed
from halfconv.frontend.text import BOM, Directive, Text, encode, identifiers
from halfconv.frontend.translation_unit import TranslationUnit
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.types import DOUBLE, FLOAT, Pointer, Type, innermost
from halfconv.ir.verify import verify
from halfconv.limits import MAX_FILE_BYTES, budget

# `-D` options become this header, so that their macros have a place like any other.
DEFINITIONS = "/halfconv/command-line.h"
_SPACED_LAUNCH = re.compile(rb"(?<!operator)<<([ \t]+)<([^;]*?)>>([ \t]*)>(?=\s*\()")
_AS_NVCC = ("-D__NVCC__", "-D__CUDACC_VER_MAJOR__=13", "-D__CUDACC_VER_MINOR__=0")
_FUNCTIONS = ("FUNCTION_DECL", "FUNCTION_TEMPLATE")
_SCOPES = ("NAMESPACE", "LINKAGE_SPEC")
_PREPROCESSOR = ("MACRO_DEFINITION", "MACRO_INSTANTIATION", "INCLUSION_DIRECTIVE")


@dataclass
class Kernel:
    """A kernel, or those instantiations of a kernel template that one converted text serves."""

    cursor: Cursor  # The definition that is lowered. For a template, that is one instantiation.
    parameters: tuple[Symbol, ...]  # As declared.
    place: Place  # With any `extern "C"` or `template <...>` of its own.
    records: dict[Symbol, Record]  # For the parameters that are plain structs.
    inputs: tuple[Symbol, ...]  # The parameters, with the members of those structs in their place.
    template: Template | None = None
    function: Function | None = None
    refusal: Unsupported | None = None  # Why there is no `function`.
    hints: Hints = field(default_factory=Hints)
    pragmas: list[Directive] = field(default_factory=list)
    is_overloaded: bool = False  # Another function, or another template, has its name.
    has_siblings: bool = False  # Another `Kernel` stands for other instantiations of its template.

    def __post_init__(self) -> None:
        # Asked once, because validation runs in threads and libclang is not safe there.
        self.name, self.span = self.cursor.name, self.cursor.span
        self.scope = self.cursor.qualified_name.removesuffix(self.name)  # Such as "outer::inner::".
        self.declaration = _as_written(self.cursor)  # The one of `Program.declarations`.
        self.types = self.cursor.parameter_types

    @property
    def cursors(self) -> list[Cursor]:
        """Every definition that it stands for: what a launch refers to is one of these."""
        return list(self.template.instances) if self.template else [self.cursor]

    def explicit_arguments(self, instance: Cursor | None = None) -> str:
        """What follows the name of an entry or of the launcher, for one of `cursors`: `<float, 16>` or ""."""
        if self.template is None or not self.template.arguments:
            return ""
        return bracketed(self.template.instances[instance] if instance else self.template.arguments)

    @property
    def label(self) -> str:
        """Its name, with what tells it from the other kernels of that name."""
        arguments = self.explicit_arguments() * self.has_siblings
        return self.name + arguments + f"({', '.join(self.types)})" * self.is_overloaded

    @property
    def home(self) -> tuple[str, int, str]:
        """The same for all the kernels of one template, in every file that includes it."""
        place = self.template.cursor.place if self.template else self.place
        return os.path.realpath(place.file), place.start, self.name

    def has_buffer_of(self, elements: Collection[Type]) -> bool:
        return any(isinstance(one.type, Pointer) and innermost(one.type) in elements for one in self.inputs)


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
    ) -> None:
        _check_is_text(path, content)
        self.path, self.arch = path, arch
        self.for_arch = cache(lambda other: Program(path, content, other, include_dirs, defines, extra_args))
        self.standard = tuple(argument for argument in extra_args if argument.startswith("-std=c++"))[-1:]
        unit, definitions = parse(path, content, arch, include_dirs, defines, extra_args)
        self._texts = {path: Text(path, content), DEFINITIONS: Text(DEFINITIONS, definitions)}
        self._adopt(unit)
        self.module_variables: dict[Cursor, Symbol] = {}
        self._functions: dict[Cursor, Function | None] = {}
        self._tests: dict[str, list[Conditional]] = {}
        self._constants: Constants | None = None
        own = {one.identity for instances in self._templates.values() for one in instances}
        guesses = {
            template: guesses_for(self, template, instances)
            for template, instances in self._templates.items()
            if template.is_definition and not self._is_converted(template)
        }
        again = partial(parse, path, content, arch, include_dirs, defines, extra_args)
        guessed = with_guesses(unit, guesses, self.dependencies, lambda appended: again(appended)[0])
        if guessed is not unit:
            self._adopt(guessed)
        self.kernels = list(self._find_kernels(own))
        tell_apart(self.kernels)
        self.diagnostics: list[Diagnostic] = warnings_for(self, self.kernels)
        self._attach_hints()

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
            if cursor.kind == "FUNCTION_DECL" and cursor.has("CUDAGLOBAL_ATTR") and cursor.template:
                self._templates.setdefault(cursor.template, []).append(cursor)

    def _is_converted(self, template: Cursor) -> bool:
        """Whether it is an original, an entry or a helper in a file that halfconv wrote."""
        scope, name = template.qualified_name.removesuffix(template.name), template.name
        launchers = {f"{scope}halfconv_launch_{one}" for one in (name, re.sub(r"_half(_x\d)?$", "", name))}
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
        if kernel.kind != "FUNCTION_DECL" or not kernel.has("CUDAGLOBAL_ATTR"):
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
            self._functions[definition] = function = lower_function(self, definition)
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
            return check_expanded_size(self._lowered(definition, constants))

    def _lowered(self, definition: Cursor, constants: Constants | None) -> Function:
        if constants is None:
            return verify(self.function(definition), "lowering")
        # A helper's literals are named after the parameters of whichever kernel calls it.
        shared, self._functions, self._constants = self._functions, {}, constants
        try:
            return verify(self.function(definition), "lowering")
        finally:
            self._functions, self._constants = shared, None

    def _find_kernels(self, own: set[str]) -> Iterator[Kernel]:
        """`own` has the identities of the instantiations that the file itself makes."""
        instances = (one for found in self._templates.values() for one in found)
        check_kernel_count(self.path, len({*filter(_defines_kernel, self.declarations), *instances}))
        overloads = defaultdict(set)
        for cursor in (one for one in self.declarations if one.kind in _FUNCTIONS):
            overloads[cursor.qualified_name].add((cursor.template or cursor).identity)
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
                yield kernel

    def _instantiations(self, primary: Cursor, own: set[str]) -> Iterator[Kernel]:
        def is_wanted(instance: Cursor) -> bool:
            return self._kernel(instance).has_buffer_of((FLOAT, DOUBLE))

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
        place = self._with_linkage(_as_written(cursor).place)
        return Kernel(cursor, tuple(parameters), place, records, tuple(inputs), template, function, refusal)

    def _with_linkage(self, place: Place) -> Place:
        return Place(place.file, self.text_of(place.file).with_linkage(place.start), place.end)

    def _attach_hints(self) -> None:
        files = dict.fromkeys([self.path, *(kernel.place.file for kernel in self.kernels)])
        configured = {file: read_configuration(Path(os.path.abspath(file))) for file in files}
        stated: dict[int, list[Clause]] = {id(kernel): [] for kernel in self.kernels}
        for file in files:
            text, inactive = self.text_of(file), self.unit.inactive(file)
            for line in text.directives:
                word, _, rest = line.rest.partition(" ")
                at = Place(file, line.start, line.start)
                if (line.word, word) != ("pragma", "halfconv") or any(at in skipped for skipped in inactive):
                    continue
                clauses = parse_pragma(rest, text.span(line.start))
                later = (c for c in self.declarations if c.place.file == file and c.place.end > line.start)
                following = next(later, None)
                below = [kernel for kernel in self.kernels if kernel.declaration == following]
                if not below and not (following and _defines_kernel(following)):
                    advice = "put it directly above a kernel's definition"
                    raise Error(
                        "bad-hint", text.span(line.start), f"this pragma belongs to no kernel; {advice}"
                    )
                for kernel in below:
                    stated[id(kernel)] += clauses
                    kernel.pragmas.append(line)
        for kernel in self.kernels:
            # The file that is converted has the last word over the folder of a header that it includes.
            tables = (configured[file] for file in dict.fromkeys([kernel.place.file, self.path]))
            clauses = [one for table in tables for one in table.get(kernel.name, [])] + stated[id(kernel)]
            if kernel.template and not kernel.function:  # Its parameters may have no types yet.
                continue
            constants = kernel.template.constants if kernel.template else {}
            kernel.hints = gather(clauses, kernel.inputs, self.macros, constants)


def tell_apart(kernels: Sequence[Kernel]) -> None:
    """Leaves no instantiation of a template to two kernels. They may come from several programs."""
    families = defaultdict(list)
    for kernel in kernels:
        if kernel.template:
            families[kernel.home].append((kernel, kernel.template))
    for family in families.values():
        for position, (kernel, template) in enumerate(family):
            kernel.has_siblings = len(family) > 1
            template.has_rivals = sum(bool(one.function) for one, _ in family) > 1
            template.leave_to([earlier for _, earlier in family[:position]])


def _at_namespace_scope(cursors: list[Cursor]) -> Iterator[Cursor]:
    for cursor in cursors:
        if cursor.kind in _SCOPES:
            yield from _at_namespace_scope(cursor.children)
        elif cursor.kind not in _PREPROCESSOR and not cursor.is_implicit_instantiation:
            yield cursor


def _defines_kernel(cursor: Cursor) -> bool:
    return cursor.kind in _FUNCTIONS and cursor.is_definition and cursor.has("CUDAGLOBAL_ATTR")


def _as_written(definition: Cursor) -> Cursor:
    return (definition.template if definition.is_implicit_instantiation else None) or definition


def _is_apart(target: Cursor, user: Cursor) -> bool:
    """The instantiations of one template share its place."""
    return target.place not in user.place or (target.kind == "FUNCTION_DECL" and target.is_instantiation)


def parse(
    path: str,
    content: bytes,
    arch: str,
    include_dirs: Sequence[str],
    defines: Sequence[str],
    extra_args: Sequence[str],
    appended: bytes = b"",
) -> tuple[TranslationUnit, bytes]:
    """Also gives the text of the header that stands for the `-D` options."""
    defines = [*defines, *(argument[2:] for argument in extra_args if re.match("-D.", argument))]
    arguments = [*_AS_NVCC, "-include", DEFINITIONS, *(f"-I{folder}" for folder in include_dirs)]
    arguments += [argument for argument in extra_args if not re.match("-D.", argument)]
    definitions = encode("".join(map(_definition, defines)))
    # Visual Studio writes `<< <grid, block>> >`, which nvcc accepts. Closing the gaps moves no other byte.
    content = _SPACED_LAUNCH.sub(lambda gaps: b"<<<%s%s>>>%s" % gaps.groups(), content)
    texts = {path: content, DEFINITIONS: definitions}
    return TranslationUnit(path, texts, arch, arguments, appended), definitions


def read_source(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_FILE_BYTES + 1)  # Enough for the parser to refuse it.
    except OSError as error:
        raise Error("unreadable-input", Span(path), f"cannot read it: {error.strerror}") from None


def _check_is_text(path: str, content: bytes) -> None:
    if not content.removeprefix(BOM).strip():
        raise Error("empty-input", Span(path), "the file is empty")
    if b"\0" in content:
        raise Error("binary-input", Span(path), "this is not source text; if it is UTF-16, save it as UTF-8")
    if os.fsencode(path).decode(errors="replace") != path:
        raise Error("unreadable-input", None, f"the file name {path!a} is not UTF-8; rename the file")


def _definition(option: str) -> str:
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*(\([\w\s,.]*\))?", name) or re.search(r"[\r\n]|\\$", value):
        raise Error("bad-option", None, f"-D {option!r} is not NAME or NAME=VALUE on one line")
    return f"#define {name} {value if equals else 1}\n"
