"""The text that is added after one kernel: its entries and their launcher."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from halfconv.diagnostics import Unsupported, listed
from halfconv.emit.checks import branch_checks, checks_text, code_expanded, constants_relied_on
from halfconv.emit.expressions import ExpressionPrinter
from halfconv.emit.helpers import helper_block, helper_name
from halfconv.emit.host_macros import under_macros
from halfconv.emit.launcher import (
    MOST_IN_BLOCK,
    Choice,
    Launcher,
    launcher_for,
    launcher_text,
    prototype_text,
)
from halfconv.emit.layout import MARK, bracketed, comment
from halfconv.emit.names import namespace_members
from halfconv.emit.opencl.heads import (
    code_checks,
    half_enabled,
    opencl_assertions,
    opencl_head,
    with_contraction,
)
from halfconv.emit.opencl.helpers import Helpers
from halfconv.emit.opencl.packs import PackPrinter
from halfconv.emit.opencl.statements import OpenCLPrinter, declared_type
from halfconv.emit.records import Variant, taken_name
from halfconv.emit.signature import Signature
from halfconv.emit.statements import Printer
from halfconv.emit.templates import TemplateText, check_lengths, check_names
from halfconv.emit.vectors import vectors_in
from halfconv.frontend.program import DEFINITIONS, Kernel, Program
from halfconv.frontend.text import decode, identifiers
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.traverse import find
from halfconv.ir.types import HALF, Array, is_narrow
from halfconv.passes.elementwise import EXACT_IF_NARROW
from halfconv.passes.pipeline import Entries
from halfconv.plan import ENTRY_ENDING, REARRANGED, Plan


class Parts(NamedTuple):
    """Of a text that does not ask which GPU it is built for."""

    entries: str  # With the checks of what they rely on.
    launcher: str


@dataclass(frozen=True)
class Emitted:
    text: str
    parts: Parts
    helpers: frozenset[str]
    parameters: tuple[Symbol, ...]  # As declared.
    inputs: tuple[Symbol, ...]  # With the members of each struct in its place.
    scalar_name: str
    packed_name: str | None
    launcher: Launcher | None
    has_narrow_arithmetic: bool
    launcher_prototype: str  # Valid wherever a prototype of the kernel is.
    records: frozenset[Variant]  # The variants of structs that `text` names.
    types: Mapping[str, tuple[str, ...]]  # Of the parameters of each entry, by its name.
    overload: tuple[object, ...]  # C++ cannot tell apart two conversions of one name that agree in this.
    vectors: frozenset[Array] = frozenset()  # The narrowed vectors that it names.
    language: str = "cuda"
    definitions: tuple[str, ...] = ()  # OpenCL's helpers, each after those that it needs.
    fallback: Choice | None = None  # For the launches that `launcher` refuses.

    @property
    def choices(self) -> list[Choice]:
        """In the order in which they are tried."""
        first = [Choice(self.packed_name, self.launcher)] if self.packed_name and self.launcher else []
        return [*first, *filter(None, [self.fallback])]


def scalar_name(kernel: Kernel) -> str:
    return f"{kernel.name}_half" + REARRANGED * bool(kernel.rearranged)


def launcher_name(kernel: Kernel) -> str:
    return f"halfconv_launch_{kernel.name}" + REARRANGED * bool(kernel.rearranged)


def parameter_types(parameters: Sequence[Symbol], language: str) -> list[str]:
    if language == "opencl":
        printer = PackPrinter(lambda symbol: symbol.name, HALF)
        return [printer.type(declared_type(symbol, printer)) for symbol in parameters]
    return [ExpressionPrinter(lambda symbol: symbol.name, set(), HALF).type(one.type) for one in parameters]


def is_generated(program: Program, kernel: Kernel) -> bool:
    above = program.text_of(kernel.place.file).content[max(kernel.place.start - 2000, 0) : kernel.place.start]
    is_marked = re.search(rb"// %s.*\n([ \t]*//.*\n)*\s*\Z" % MARK.encode(), above)
    return kernel.scope.startswith("halfconv::") or bool(is_marked and re.search(ENTRY_ENDING, kernel.name))


def emit_kernel(
    program: Program, kernel: Kernel, plan: Plan, entries: Entries, *, exported: bool = False
) -> Emitted:
    """`exported` makes the launcher one that other files can call."""
    name, scalar = kernel.name, scalar_name(kernel)
    reserved, indent, printers = _reserved_names(program, kernel), _indent(program, kernel), list[Printer]()
    signature, template = Signature(program, kernel, plan), TemplateText(kernel)
    hidden = namespace_members(program, kernel)
    is_opencl = plan.language == "opencl"
    check_names(program, kernel)
    types: dict[str, tuple[str, ...]] = {}
    records = frozenset(variant for variant in signature.variants.values() if variant.narrowed)
    if taken := taken_name(program, records, plan.narrow):
        raise Unsupported(f"the name {taken} is taken; rename that declaration", kernel.span, "name-taken")

    def printer_for(function: Function, on_device: bool = True) -> Printer:
        parameters = signature.parameters(function, on_device)
        kind = OpenCLPrinter if is_opencl else Printer
        printers.append(kind(function, parameters, reserved, hidden, plan.narrow, indent))
        return printers[-1]

    def entry(function: Function, entry_name: str, description: str, launcher: Launcher | None) -> str:
        check_lengths(kernel, function)
        printer = printer_for(function)
        types[entry_name] = tuple(printer.expressions.type(printer.type_of(one)) for one in printer.signature)
        head = _head(program, kernel, plan, launcher)
        definition = template.with_assertions(printer.definition(head + entry_name), indent)
        definition = with_contraction(program, kernel, definition) if is_opencl else definition
        return f"{comment(f'{MARK} {description}')}\n{template.entry_head()}{definition}"

    stored = f"{listed(list(plan.narrowed)) or 'its buffers'} stored as {plan.storage}"
    stored += "".join(f", {name} over 2^{exponent}" for name, exponent in plan.scales.items())
    stored += f", and {kernel.rearranged}" * bool(kernel.rearranged)
    parts = [
        entry(entries.scalar, scalar, f"{name} with {stored}. Takes the launch geometry of {name}.", None)
    ]
    choices: list[Choice] = []
    for its_plan, its in ((plan, entries), (plan.fallen_back, entries.fallback)):
        if its and its.packed:
            choices.append(choice := Choice(scalar + its_plan.ending, launcher_for(its_plan, its)))
            changes = [f"with {its.packed.mapped.summary}"] if its.packed.mapped else []
            changes += [f"{its_plan.width} {its_plan.lanes} in one"] * (its_plan.width > 1)
            description = f"{scalar}, {', '.join(changes)}. Launch with {launcher_name(kernel)}."
            parts.append(entry(its.packed.function, choice.name, description, choice.launcher))
    packed, launcher = choices[0] if choices else (None, None)
    launch, prototype, assumptions = "", "", list[str]()
    if is_opencl and launcher:
        parts[-1], assumptions = under_macros(program, launcher, parts[-1])
    if not is_opencl:  # Its launchers are in a header of their own.
        host = printer_for(entries.scalar, on_device=False)
        launch = _launcher(kernel, template, host, types, choices, exported)
        early = list(signature.early_types(entries.scalar, printers[0].expressions.type))
        opening = _launcher_head(kernel, template.launcher_result, exported, is_definition=False)
        prototype = template.launcher_head(is_definition=False) + prototype_text(opening, early)

    helpers = frozenset(template.helpers).union(*(printer.expressions.helpers for printer in printers))
    definitions = {name: text for one in printers for name, text in one.expressions.definitions.items()}
    for_checks = Helpers()
    of_code = code_checks(program, kernel, for_checks) if is_opencl else []
    definitions |= for_checks.definitions
    if not is_opencl and (expanded := code_expanded(program, kernel, parts[0])):
        helpers, assumptions = helpers | {"same_code"}, [*assumptions, *expanded]
    _check_macros(program, kernel, helpers, definitions, plan)
    is_narrowed = _has_narrow_arithmetic(entries.scalar)
    assumptions += [text for printer in printers for text in printer.expressions.assumptions]
    assumptions += constants_relied_on(program, entries.scalar) if is_narrowed else []

    def checks(of_gpu: bool) -> str:
        if is_opencl:
            assertions = opencl_assertions(kernel, list(dict.fromkeys(assumptions)), of_code)
            assertions += half_enabled(program, kernel) if is_narrowed else []
            return "\n".join([*assertions, *branch_checks(program, kernel)])
        return checks_text(program, kernel, assumptions, of_gpu)

    return Emitted(
        "\n\n".join(filter(None, [checks(of_gpu=True), *parts, launch])),
        Parts("\n\n".join(filter(None, [checks(of_gpu=False), *parts])), launch),
        helpers,
        signature.parameters(entries.scalar),
        entries.scalar.parameters,
        scalar,
        packed,
        launcher,
        is_narrowed,
        prototype,
        records,
        types,
        (types[scalar], template.identity),
        vectors_in(entries.scalar),
        plan.language,
        tuple(definitions.values()),
        next(iter(choices[1:]), None),
    )


def _has_narrow_arithmetic(function: Function) -> bool:
    """An operation on all the members of a vector at once is a helper."""
    joined = (one for one in find(function.body, ir.Helper) if one.name in EXACT_IF_NARROW)
    calls: list[ir.Call | ir.Helper] = [*find(function.body, ir.Call), *joined]
    sums_in_half = any(one.half_terms for one in find(function.body, ir.Assign))
    return sums_in_half or any(is_narrow(argument.type) for call in calls for argument in call.arguments)


def _launcher(
    kernel: Kernel,
    template: TemplateText,
    printer: Printer,
    types: Mapping[str, tuple[str, ...]],
    choices: Sequence[Choice],
    exported: bool,
) -> str:
    scalar = scalar_name(kernel)
    opening = _launcher_head(kernel, template.launcher_result, exported, is_definition=True)
    addressed = []
    for name, launcher in choices:
        called = name + template.forwarded
        cast = f"static_cast<void (*)({', '.join(types[name])})>({called})"
        addressed.append(
            (Choice(called, launcher), cast if kernel.is_overloaded or template.chooses else called)
        )
    launch = launcher_text(opening, printer, scalar + template.forwarded, addressed)
    instantiations = template.instantiations(launcher_name(kernel), types[scalar]) if exported else ()
    launch = "\n".join([template.launcher_head(is_definition=True) + launch, *instantiations])
    purpose = comment(f"Stands for {kernel.name}{template.forwarded}<<<grid, block, shared, stream>>>(...).")
    return f"#ifndef __CUDACC_RTC__\n{purpose}\n{launch}\n#endif"


def _check_macros(
    program: Program, kernel: Kernel, helpers: frozenset[str], definitions: Mapping[str, str], plan: Plan
) -> None:
    """The file's macros come after the helpers and can reach only their names. `-D` reaches inside them."""
    is_opencl = plan.language == "opencl"
    code = (
        "\n".join(definitions.values()) if is_opencl else helper_block(helpers, plan.narrow, hide_half=False)
    )
    inside = set(identifiers(re.sub("//.*", "", code)))
    called = {*definitions, *(helper_name(helper, plan.narrow) for helper in helpers)}
    for name, macro in program.macros.definitions.items():
        if name in called or (macro.place.file == DEFINITIONS and name in inside):
            raise Unsupported(f"the macro {name} would change a helper; rename it", kernel.span, "name-taken")


def _head(program: Program, kernel: Kernel, plan: Plan, launcher: Launcher | None) -> str:
    """What stands before an entry's name: the original's linkage and launch bounds.

    `launcher` is None for the scalar entry.
    """
    signature = program.active_code(replace(kernel.place, end=kernel.cursor.children[-1].place.start))
    if plan.language == "opencl":
        block = launcher.geometry.block if launcher and launcher.geometry else None
        return opencl_head(program, kernel, signature, not launcher or launcher.shrinks != "block", block)
    macros = [
        one.name for one in program.macros.used_by(signature) if one.body.startswith("__launch_bounds__")
    ]
    names = "|".join(["__launch_bounds__", *macros])
    bounds = [
        found[1] + bracketed(signature[found.end() :])
        for found in re.finditer(rf"\b({names})\b\s*", signature)
    ]
    if launcher and launcher.geometry:  # Its block is not the author's.
        bounds = [f"__launch_bounds__({prod(launcher.geometry.block)})"]
    elif launcher:  # A least number of blocks would deny it the registers that its lanes need.
        bounds = [
            re.sub(r"^(__launch_bounds__\([^,<()]*),.*", r"\1)", one, flags=re.DOTALL) for one in bounds
        ]
    takes_any_block = bool(launcher and launcher.takes_any_block and not bounds)
    opening = [f"__launch_bounds__({MOST_IN_BLOCK})"] * takes_any_block
    is_static = kernel.cursor.storage == "STATIC"
    linkage = ["static"] if is_static else ['extern "C"'] * (kernel.cursor.link_name == kernel.name)
    return " ".join([*linkage, *opening, "__global__ void", *bounds, ""])


def _launcher_head(kernel: Kernel, result: str, exported: bool, is_definition: bool) -> str:
    if kernel.cursor.is_internal:  # Two files may each have such a kernel, and then need a launcher each.
        return f"[[maybe_unused]] static inline {result} {launcher_name(kernel)}"
    # A C kernel's prototype and its definition may each stand inside `extern "C" {}` or outside it.
    is_outside = is_definition and not exported and kernel.place != kernel.cursor.place
    linkage = 'extern "C++" ' * (kernel.cursor.link_name == kernel.name and not is_outside)
    return f"{linkage}{'inline ' * (not exported)}{result} {launcher_name(kernel)}"


def _reserved_names(program: Program, kernel: Kernel) -> set[str]:
    """Those that a generated variable would capture or be replaced by."""
    used = {cursor.name for cursor in program.dependencies(kernel.cursor)}
    parameters = kernel.template.names if kernel.template else ()
    return {*program.macros.definitions, *used, *parameters, "halfconv"}


def _indent(program: Program, kernel: Kernel) -> str:
    body = kernel.cursor.children[-1].place
    code = decode(program.text_of(body.file).content[body.start : body.end])
    first = re.search(r"\n(\t| {2,4})[\t ]*[^\s#]", code)
    return first[1] if first else "  "
