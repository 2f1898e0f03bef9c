"""The text that is added after one kernel: its entries and their launcher."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from halfconv.diagnostics import Unsupported, listed
from halfconv.emit.checks import checks_text, constants_relied_on
from halfconv.emit.helpers import helper_block, helper_name
from halfconv.emit.launcher import Launcher, launcher_for, launcher_text, prototype_text
from halfconv.emit.layout import MARK, comment
from halfconv.emit.names import namespace_members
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
from halfconv.ir.types import Array, is_narrow
from halfconv.passes.pipeline import Entries
from halfconv.plan import ENTRY_ENDING, Plan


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


def scalar_name(kernel: Kernel) -> str:
    return f"{kernel.name}_half"


def launcher_name(kernel: Kernel) -> str:
    return f"halfconv_launch_{kernel.name}"


def is_generated(program: Program, kernel: Kernel) -> bool:
    above = program.text_of(kernel.place.file).content[max(kernel.place.start - 2000, 0) : kernel.place.start]
    is_marked = re.search(rb"// %s.*\n([ \t]*//.*\n)*\s*\Z" % MARK.encode(), above)
    return kernel.scope.startswith("halfconv::") or bool(
        is_marked and re.search(ENTRY_ENDING, kernel.name)
    )


def emit_kernel(
    program: Program, kernel: Kernel, plan: Plan, entries: Entries, *, exported: bool = False
) -> Emitted:
    """`exported` makes the launcher one that other files can call."""
    name, scalar = kernel.name, scalar_name(kernel)
    reserved, indent, printers = _reserved_names(program, kernel), _indent(program, kernel), list[Printer]()
    signature, template = Signature(program, kernel, plan), TemplateText(kernel)
    hidden = namespace_members(program, kernel)
    check_names(program, kernel)
    types: dict[str, tuple[str, ...]] = {}
    records = frozenset(variant for variant in signature.variants.values() if variant.narrowed)
    if taken := taken_name(program, records, plan.narrow):
        raise Unsupported(f"the name {taken} is taken; rename that declaration", kernel.span, "name-taken")

    def printer_for(function: Function, on_device: bool = True) -> Printer:
        parameters = signature.parameters(function, on_device)
        printers.append(Printer(function, parameters, reserved, hidden, plan.narrow, indent))
        return printers[-1]

    def entry(function: Function, entry_name: str, description: str) -> str:
        check_lengths(kernel, function)
        printer = printer_for(function)
        types[entry_name] = tuple(printer.expressions.type(symbol.type) for symbol in printer.signature)
        head = _head(program, kernel, is_packed=entry_name != scalar)
        definition = template.with_assertions(printer.definition(head + entry_name), indent)
        return f"{comment(f'{MARK} {description}')}\n{template.entry_head()}{definition}"

    stored = f"{listed(list(plan.narrowed)) or 'its buffers'} stored as {plan.storage}"
    parts = [entry(entries.scalar, scalar, f"{name} with {stored}. Takes the launch geometry of {name}.")]
    packed, launcher = None, None
    if entries.packed:
        packed, launcher = scalar + plan.ending, launcher_for(plan, entries)
        changes = [f"with {entries.packed.mapped.summary}"] if entries.packed.mapped else []
        changes += [f"{plan.width} {plan.lanes} in one"] * (plan.width > 1)
        description = f"{scalar}, {', '.join(changes)}. Launch with {launcher_name(kernel)}."
        parts.append(entry(entries.packed.function, packed, description))
    opening = _launcher_head(kernel, template.launcher_result, exported, is_definition=True)
    names = scalar + template.forwarded, packed and packed + template.forwarded
    is_ambiguous = packed and (kernel.is_overloaded or template.chooses)
    address = f"static_cast<void (*)({', '.join(types[packed or ''])})>({names[1]})" if is_ambiguous else None
    launch = launcher_text(opening, printer_for(entries.scalar, on_device=False), *names, launcher, address)
    instantiations = template.instantiations(launcher_name(kernel), types[scalar]) if exported else ()
    launch = "\n".join([template.launcher_head(is_definition=True) + launch, *instantiations])
    purpose = comment(f"Stands for {name}{template.forwarded}<<<grid, block, shared, stream>>>(...).")
    launch = f"#ifndef __CUDACC_RTC__\n{purpose}\n{launch}\n#endif"

    helpers = frozenset(template.helpers).union(*(printer.expressions.helpers for printer in printers))
    _check_macros(program, kernel, helpers, plan)
    calls = find(entries.scalar.body, ir.Call)
    is_narrowed = any(is_narrow(argument.type) for call in calls for argument in call.arguments)
    assumptions = [text for printer in printers for text in printer.expressions.assumptions]
    assumptions += constants_relied_on(program, entries.scalar) if is_narrowed else []
    text = "\n\n".join(filter(None, [checks_text(program, kernel, assumptions), *parts, launch]))
    bare = "\n\n".join(filter(None, [checks_text(program, kernel, assumptions, of_gpu=False), *parts]))
    early = list(signature.early_types(entries.scalar, printers[0].expressions.type))
    opening = _launcher_head(kernel, template.launcher_result, exported, is_definition=False)
    prototype = template.launcher_head(is_definition=False) + prototype_text(opening, early)
    overload = types[scalar], template.identity
    parameters, inputs = signature.parameters(entries.scalar), entries.scalar.parameters
    vectors = vectors_in(entries.scalar)
    return Emitted(
        text,
        Parts(bare, launch),
        helpers,
        parameters,
        inputs,
        scalar,
        packed,
        launcher,
        is_narrowed,
        prototype,
        records,
        types,
        overload,
        vectors,
    )


def _check_macros(program: Program, kernel: Kernel, helpers: frozenset[str], plan: Plan) -> None:
    """The file's macros come after the helpers and can reach only their names. `-D` reaches inside them."""
    code = re.sub("//.*", "", helper_block(helpers, plan.narrow, hide_half=False))
    inside, called = set(identifiers(code)), {helper_name(helper, plan.narrow) for helper in helpers}
    for name, macro in program.macros.definitions.items():
        if name in called or (macro.place.file == DEFINITIONS and name in inside):
            raise Unsupported(f"the macro {name} would change a helper; rename it", kernel.span, "name-taken")


def _head(program: Program, kernel: Kernel, is_packed: bool) -> str:
    """What stands before an entry's name: the original's linkage and launch bounds."""
    signature = program.active_code(replace(kernel.place, end=kernel.cursor.children[-1].place.start))
    macros = [
        one.name for one in program.macros.used_by(signature) if one.body.startswith("__launch_bounds__")
    ]
    names = "|".join(["__launch_bounds__", *macros])
    bounds = [
        found[1] + _bracketed(signature[found.end() :])
        for found in re.finditer(rf"\b({names})\b\s*", signature)
    ]
    if is_packed:  # A least number of blocks would deny it the registers that its lanes need.
        bounds = [
            re.sub(r"^(__launch_bounds__\([^,<()]*),.*", r"\1)", one, flags=re.DOTALL) for one in bounds
        ]
    is_static = kernel.cursor.storage == "STATIC"
    linkage = ["static"] if is_static else ['extern "C"'] * (kernel.cursor.link_name == kernel.name)
    return " ".join([*linkage, "__global__ void", *bounds, ""])


def _bracketed(code: str) -> str:
    """The arguments that `code` opens with, if any."""
    depths = accumulate({"(": 1, ")": -1}.get(character, 0) for character in code)
    return (
        code[: next(end for end, depth in enumerate(depths, 1) if not depth)] if code.startswith("(") else ""
    )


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
