"""Reads a source file and finds its kernels."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from pathlib import Path

from halfconv.diagnostics import Diagnostic, Error, Span, Unsupported, as_refusal
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.conditionals import Conditional, evaluated_tests
from halfconv.frontend.declarations import symbol_for
from halfconv.frontend.expressions import checked_type
from halfconv.frontend.hints import Clause, Hints, gather, parse_pragma, read_configuration
from halfconv.frontend.macros import Macros
from halfconv.frontend.members import flattened, record_held
from halfconv.frontend.records import Record
from halfconv.frontend.statements import lower_function
from halfconv.frontend.text import BOM, Directive, Text, encode, identifiers
from halfconv.frontend.translation_unit import Problem, TranslationUnit
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.verify import verify

# `-D` options become this header, so that their macros have a place like any other.
DEFINITIONS = "/halfconv/command-line.h"
_STRICTER_MESSAGES = r"__shared__ variables|relocatable device code|inline assembly|variable-sized object"
_STRICTER_LINES = rb"<<\s+<|>>\s+>\s*\(|\basm\b"
_SPACED_LAUNCH = re.compile(rb"(?<!operator)<<([ \t]+)<([^;]*?)>>([ \t]*)>(?=\s*\()")
_AS_NVCC = ("-D__NVCC__", "-D__CUDACC_VER_MAJOR__=13", "-D__CUDACC_VER_MINOR__=0")
_SCOPES = ("NAMESPACE", "LINKAGE_SPEC")
_PREPROCESSOR = ("MACRO_DEFINITION", "MACRO_INSTANTIATION", "INCLUSION_DIRECTIVE")


@dataclass
class Kernel:
    cursor: Cursor
    parameters: tuple[Symbol, ...]  # As declared.
    place: Place  # With any `extern "C"` of its own.
    records: dict[Symbol, Record]  # For the parameters that are plain structs.
    inputs: tuple[Symbol, ...]  # The parameters, with the members of those structs in their place.
    function: Function | None = None
    refusal: Unsupported | None = None  # Why there is no `function`.
    hints: Hints = field(default_factory=Hints)
    pragmas: list[Directive] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Asked once, because validation runs in threads and libclang is not safe there.
        self.name, self.span = self.cursor.name, self.cursor.span
        self.scope = self.cursor.qualified_name.removesuffix(self.name)  # Such as "outer::inner::".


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
        self.path = path
        self.standard = tuple(argument for argument in extra_args if argument.startswith("-std=c++"))[-1:]
        self.unit, definitions = parse(path, content, arch, include_dirs, defines, extra_args)
        self._texts = {path: Text(path, content), DEFINITIONS: Text(DEFINITIONS, definitions)}
        self.macros = Macros(self.unit.cursors, self.text_of)
        self.diagnostics: list[Diagnostic] = []
        self.module_variables: dict[Cursor, Symbol] = {}
        self._functions: dict[Cursor, Function | None] = {}
        self._tests: dict[str, list[Conditional]] = {}
        self._dependencies: dict[Cursor, set[Cursor]] = {}
        self.kernels = list(self._find_kernels())
        self._report_problems()
        self._attach_hints()

    @property
    def text(self) -> Text:
        return self._texts[self.path]

    def text_of(self, file: str) -> Text:
        if file not in self._texts:
            # A record names its file by the real path, and the main file need not be on disk.
            is_main = file == os.path.realpath(self.path)
            self._texts[file] = Text(file, self.text.content if is_main else Path(file).read_bytes())
        return self._texts[file]

    @cached_property
    def declarations(self) -> list[Cursor]:
        """The user's declarations at namespace scope, in order."""

        def inside(cursors: list[Cursor]) -> Iterator[Cursor]:
            for cursor in cursors:
                if cursor.kind in _SCOPES:
                    yield from inside(cursor.children)
                elif cursor.kind not in _PREPROCESSOR and not cursor.is_implicit_instantiation:
                    yield cursor

        return list(inside(self.unit.cursors))

    @cached_property
    def declared_names(self) -> set[str]:
        return {cursor.qualified_name for cursor in self.declarations}

    def dependencies(self, declaration: Cursor) -> set[Cursor]:
        """The user's declarations that this one needs, at any depth, and itself."""
        found, pending = {declaration}, [declaration]
        while pending:
            cursor = pending.pop()
            if cursor not in self._dependencies:
                named = (inner.referenced for inner in cursor.walk() if "REF" in inner.kind)
                outside = (target for target in named if target and target.place not in cursor.place)
                self._dependencies[cursor] = set(filter(_is_declared_by_user, outside))
            pending += self._dependencies[cursor] - found
            found |= self._dependencies[cursor]
        return found

    def conditionals(self, kernel: Kernel) -> list[Conditional]:
        """Those in the kernel, in or around the functions that it calls, and around the macros they use."""
        used = self.dependencies(kernel.cursor)
        functions = sorted((one.place for one in used if one.kind == "FUNCTION_DECL"), key=astuple)
        code = " ".join(self.text_of(at.file).snippet(at.start, at.end) for at in functions)
        # A constant keeps its name, and so follows the build.
        macros = [one.place for one in self.macros.used_by(code) if not self.macros.is_constant(one.name)]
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
        self._functions[definition] = None
        try:
            self._functions[definition] = function = lower_function(self, definition)
        except Unsupported:
            del self._functions[definition]
            raise
        return function

    def module_variable(self, declaration: Cursor) -> Symbol:
        if declaration not in self.module_variables:
            symbol = Symbol(
                declaration.qualified_name, checked_type(declaration), "module", span=declaration.span
            )
            self.module_variables[declaration] = symbol
        return self.module_variables[declaration]

    def _find_kernels(self) -> Iterator[Kernel]:
        cursors = [
            cursor
            for cursor in self.declarations
            if cursor.kind in ("FUNCTION_DECL", "FUNCTION_TEMPLATE")
            and cursor.is_definition
            and cursor.has("CUDAGLOBAL_ATTR")
        ]
        uses = Counter(cursor.qualified_name for cursor in cursors)
        for cursor in cursors:
            kernel = self._kernel(cursor)
            try:
                self._check_compiles(cursor)
                if cursor.kind == "FUNCTION_TEMPLATE" or cursor.is_instantiation:
                    raise Unsupported("it is a template, which halfconv does not convert", cursor.span)
                if uses[cursor.qualified_name] > 1 or cursor.is_out_of_line:
                    raise Unsupported("it is overloaded, or defined outside its namespace", cursor.span)
                kernel.function = verify(self.function(cursor), "lowering")
                kernel.inputs = kernel.function.parameters
                separate = (symbol for symbol in kernel.inputs if "." not in symbol.name)
                kernel.parameters = tuple(
                    symbol if symbol in kernel.records else next(separate) for symbol in kernel.parameters
                )
            except Exception as cause:
                kernel.refusal = as_refusal(cause, cursor.span)
            yield kernel

    def _kernel(self, cursor: Cursor) -> Kernel:
        parameters, records, inputs = [], {}, list[Symbol]()
        for child in (child for child in cursor.children if child.kind == "PARM_DECL"):
            parameters.append(symbol := symbol_for(child, self.macros, True))
            if record := record_held(child):
                records[symbol] = record
            inputs += flattened(child, record, True).values() if record else [symbol]
        return Kernel(cursor, tuple(parameters), self._with_linkage(cursor.place), records, tuple(inputs))

    def _with_linkage(self, place: Place) -> Place:
        return Place(place.file, self.text_of(place.file).with_linkage(place.start), place.end)

    def _check_compiles(self, kernel: Cursor) -> None:
        """Clang recovers from errors silently, so a tree with one in it is not the user's program."""
        if not self.unit.problems:
            return
        used = self.dependencies(kernel)
        for problem in self.unit.problems:
            if any(problem.place in cursor.place for cursor in used):
                if self._nvcc_accepts(problem):
                    raise Unsupported(f"clang cannot read it: {problem.message}", problem.span)
                reason = f"it does not compile: {problem.message}; check -I and -D"
                raise Unsupported(reason, problem.span, "does-not-compile")
        # A statement that names a broken declaration vanishes, with no error of its own.
        code = " ".join(self.text_of(one.place.file).snippet(one.place.start, one.place.end) for one in used)
        words = {*identifiers(code), *(w for m in self.macros.used_by(code) for w in identifiers(m.body))}
        for cursor in (*used, *self.declarations):
            if cursor.name in words and cursor.is_invalid:
                cause = next(
                    (p.message for p in self.unit.problems if p.place in cursor.place), "it is invalid"
                )
                reason = f"it uses {cursor.name}, which does not compile: {cause}; check -I and -D"
                raise Unsupported(reason, cursor.span, "does-not-compile")

    def _nvcc_accepts(self, problem: Problem) -> bool:
        """Whether the error is one of those by which clang is stricter than nvcc."""
        if problem.in_system_header or problem.span.line < 1:
            return problem.in_system_header
        line = self.text_of(problem.place.file).content.split(b"\n")[problem.span.line - 1]
        return bool(re.search(_STRICTER_MESSAGES, problem.message) or re.search(_STRICTER_LINES, line))

    def _report_problems(self) -> None:
        missing = [problem for problem in self.unit.problems if "file not found" in problem.message]
        others = [p for p in self.unit.problems if p not in missing and not self._nvcc_accepts(p)]
        for problem in missing:
            message = f"{problem.message}; pass its folder with -I if the kernels depend on it"
            self.diagnostics.append(Diagnostic("warning", "missing-header", problem.span, message))
        broken = [k.refusal for k in self.kernels if k.refusal and k.refusal.name == "does-not-compile"]
        # An error within one kernel leaves its neighbours readable, unless it unbalances the braces.
        syntax = [
            problem
            for problem in others
            if problem.is_syntax and not missing
            if "'}'" in problem.message or not any(problem.place in kernel.place for kernel in self.kernels)
        ]
        if syntax:
            raise _ill_formed(syntax[0])
        if (others or (missing and not self.kernels)) and len(broken) == len(self.kernels):
            at_kernels = [problem for problem in others if any(problem.span == one.span for one in broken)]
            raise _ill_formed((missing or at_kernels or others)[0])
        elsewhere = [p for p in others if not any(p.place in kernel.place for kernel in self.kernels)]
        if elsewhere and not missing:
            message = f"{elsewhere[0].message}; kernels that do not depend on this are converted"
            self.diagnostics.append(Diagnostic("warning", "does-not-compile", elsewhere[0].span, message))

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
                kernel = next((kernel for kernel in self.kernels if kernel.cursor == following), None)
                if kernel is None:
                    advice = "put it directly above a kernel's definition"
                    raise Error(
                        "bad-hint", text.span(line.start), f"this pragma belongs to no kernel; {advice}"
                    )
                stated[id(kernel)] += clauses
                kernel.pragmas.append(line)
        for kernel in self.kernels:
            # The file that is converted has the last word over the folder of a header that it includes.
            tables = (configured[file] for file in dict.fromkeys([kernel.place.file, self.path]))
            clauses = [one for table in tables for one in table.get(kernel.name, [])] + stated[id(kernel)]
            kernel.hints = gather(clauses, kernel.inputs, self.macros)


def parse(
    path: str,
    content: bytes,
    arch: str,
    include_dirs: Sequence[str],
    defines: Sequence[str],
    extra_args: Sequence[str],
) -> tuple[TranslationUnit, bytes]:
    """Also gives the text of the header that stands for the `-D` options."""
    defines = [*defines, *(argument[2:] for argument in extra_args if re.match("-D.", argument))]
    arguments = [*_AS_NVCC, "-include", DEFINITIONS, *(f"-I{folder}" for folder in include_dirs)]
    arguments += [argument for argument in extra_args if not re.match("-D.", argument)]
    definitions = encode("".join(map(_definition, defines)))
    # Visual Studio writes `<< <grid, block>> >`, which nvcc accepts. Closing the gaps moves no other byte.
    content = _SPACED_LAUNCH.sub(lambda gaps: b"<<<%s%s>>>%s" % gaps.groups(), content)
    return TranslationUnit(path, {path: content, DEFINITIONS: definitions}, arch, arguments), definitions


def _is_declared_by_user(cursor: Cursor) -> bool:
    """Clang declares a built-in function where it is first used."""
    is_built_in = cursor.kind == "FUNCTION_DECL" and cursor.name.startswith("__") and not cursor.is_definition
    return cursor.is_users and cursor.kind != "NAMESPACE" and not is_built_in


def read_source(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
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


def _ill_formed(problem: Problem) -> Error:
    return Error("ill-formed-input", problem.span, f"{problem.message}; fix it, or check -I and -D")
