"""What makes the entries and the launcher of a kernel template into templates themselves.

They have the author's parameters. Where the text is right for only some arguments, a `static_assert` says so,
or, if other texts have the same name, substitution fails for the rest.
"""

import json
import re
from collections.abc import Iterator, Sequence

from halfconv.diagnostics import Unsupported
from halfconv.emit.layout import wrapped
from halfconv.frontend.program import Kernel, Program
from halfconv.frontend.templates import Case, Parameter, Template, bracketed
from halfconv.frontend.text import identifiers
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import declared, find
from halfconv.ir.types import Array, is_floating


class TemplateText:
    """All of it is empty for a kernel that is not a template."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.template = kernel, kernel.template
        self.parameters = self.template.parameters if self.template else ()
        self.names = self.template.names if self.template else []
        self.condition = _condition(self.template) if self.template else ""
        has_rivals = bool(self.template and (self.template.has_rivals or kernel.is_overloaded))
        self.chooses = has_rivals and bool(self.condition)

    @property
    def helpers(self) -> set[str]:
        return helpers_in(self.condition + self.launcher_result)

    @property
    def identity(self) -> tuple[object, ...]:
        """What tells its launcher from that of another template with the same parameters."""
        named = self.parameters[: len(self.names)]
        return tuple((one.kind, one.type) for one in named), self.condition * self.chooses

    @property
    def forwarded(self) -> str:
        return bracketed(self.names) if self.names else ""

    def entry_head(self) -> str:
        chooser = [f"typename halfconv::only_if<({self.condition}), int>::type = 0"] * self.chooses
        return _head([*map(self._declared, self.parameters), *chooser])

    def launcher_head(self, is_definition: bool) -> str:
        """A default may be given only once."""
        named = self.parameters[: len(self.names)]
        return _head([self._declared(one) if is_definition else one.declaration for one in named])

    @property
    def launcher_result(self) -> str:
        return f"typename halfconv::only_if<({self.condition}), void>::type" if self.chooses else "void"

    def _declared(self, parameter: Parameter) -> str:
        """A type can no longer be deduced from a buffer, so the one that was converted is its default."""
        assert self.template
        default = parameter.default
        if not default and parameter.kind == "type":
            default = self.template.cases[0][parameter.name]
        return f"{parameter.declaration} = {default}" if default else parameter.declaration

    def with_assertions(self, definition: str, indent: str) -> str:
        assertions = list(self.template.assertions) if self.template else []
        if self.condition and not self.chooses:
            advice = json.dumps(
                f"instantiate {self.kernel.name} so, and convert it again", ensure_ascii=False
            )
            assertions.insert(0, f"static_assert({self.condition}, {advice})")
        head, opening, body = definition.partition(") {\n")
        lines = (line + "\n" for assertion in assertions for line in wrapped(f"{indent}{assertion};"))
        return "".join([head, opening, *lines, body])

    def instantiations(self, launcher: str, types: Sequence[str]) -> Iterator[str]:
        """For the files that see only a prototype of the launcher."""
        parameters = ", ".join(["dim3", "dim3", "size_t", "cudaStream_t", *types])
        for arguments in dict.fromkeys(self.template.instances.values()) if self.template else ():
            yield from wrapped(f"template void {launcher}{bracketed(arguments)}({parameters});")


def helpers_in(text: str) -> set[str]:
    """Those that test template arguments."""
    return set(re.findall(r"halfconv::(is_same|constant|only_if)<", text))


def _head(parameters: Sequence[str]) -> str:
    return "".join(line + "\n" for line in wrapped(f"template {bracketed(parameters)}")) if parameters else ""


def _condition(template: Template) -> str:
    """Holds for the arguments that the text is right for. Empty if it is right for all."""
    parameters = {parameter.name: parameter for parameter in template.parameters}

    def tests(case: Case) -> list[str]:
        return [_test(parameters[name], argument) for name, argument in case.items()]

    cases = [tests(case) for case in template.cases]
    parts = common = [test for test in cases[0] if all(test in case for case in cases)]
    choices = [[test for test in case if test not in common] for case in cases]
    excluded = [[test for test in tests(case) if test not in common] for case in template.excluded]
    if all(choices):
        either = " || ".join(one[0] if len(one) == 1 else f"({' && '.join(one)})" for one in choices)
        parts = [*common, f"({either})" if common or excluded else either]
    return " && ".join([*parts, *(f"!({' && '.join(one) or 'true'})" for one in excluded)])


def _test(parameter: Parameter, argument: str) -> str:
    name = parameter.name
    if parameter.kind == "type":
        return f"halfconv::is_same<{name}, {argument}>::value"
    if parameter.kind == "address":
        ours, theirs = (f"halfconv::constant<decltype({name}), {one}>" for one in (name, argument))
        return f"halfconv::is_same<{ours}, {theirs}>::value"
    return {"true": name, "false": f"!{name}"}.get(argument, f"{name} == {argument}")


def check_names(program: Program, kernel: Kernel) -> None:
    """A parameter's name would hide what an inlined function or an explicit specialisation means by it."""
    if kernel.template is None or kernel.function is None:
        return
    used = (one for one in program.dependencies(kernel.cursor) if not one.kind.startswith("TEMPLATE_"))
    outside = {one.name for one in used if all(s.kind in ("NAMESPACE", "ENUM_DECL") for s in one.scopes)}
    own = {one.name for one in (*kernel.parameters, *declared(kernel.function.body)) if one.authored}
    for name in sorted(set(kernel.template.names) & (outside | own)):
        reason = f"the template parameter {name} has the name of something else that it uses; rename one"
        raise Unsupported(reason, kernel.span, "name-taken")


def check_lengths(kernel: Kernel, entry: ir.Function) -> None:
    """An array's type has one instantiation's lengths. Only its extents follow the parameters."""
    if kernel.template and kernel.function and kernel.template.varying:
        written = {one.symbol.span: one for one in find(kernel.function.body, ir.Declare) if one.extents}
        for array in (one for one in find(entry.body, ir.Declare) if isinstance(one.symbol.type, Array)):
            original = written.get(array.symbol.span) if array.symbol.span else None
            is_same = original and original.symbol.name == array.symbol.name
            if original and is_same and len(array.extents) < len(original.extents):
                reason = f"the length of {array.symbol.name} would no longer follow its template arguments"
                raise Unsupported(reason, array.span)


def constants_in_arithmetic(program: Program, kernel: Kernel) -> set[str]:
    """The parameters that the text leaves open, and whose values may reach floating-point arithmetic."""
    if kernel.template is None or kernel.function is None:
        return set()
    body, varying = kernel.function.body, kernel.template.varying
    sources: list[ir.Expr] = [one for one in find(body, ir.Literal) if is_floating(one.type)]
    sources += [
        one for one in find(body, ir.Convert) if is_floating(one.type) > is_floating(one.operand.type)
    ]
    sources += [one for one in find(body, ir.Call) if one.function]
    # A variable may hold a parameter's value.
    is_indirect = any(not is_floating(read.type) for source in sources for read in find(source, ir.Read))
    code = " ".join(one.name or "" for one in find(body if is_indirect else sources, ir.Literal))
    code = " ".join([code, *(macro.body for macro in program.macros.used_by(code))])
    stated = (name for ends in kernel.hints.ranges.values() for end in ends for name in end.names)
    return varying & {*identifiers(code), *stated}
