"""The text that is added after one kernel: its entries and their launcher."""

import json
import re
from dataclasses import dataclass

from halfconv.diagnostics import Unsupported, listed
from halfconv.emit.expressions import number_text
from halfconv.emit.helpers import helper_name
from halfconv.emit.launcher import Launcher, comment, launcher_text
from halfconv.emit.statements import Printer
from halfconv.frontend.program import Kernel, Program
from halfconv.frontend.text import decode, identifiers
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function, Symbol
from halfconv.ir.traverse import find
from halfconv.ir.types import is_floating, is_narrow
from halfconv.passes.pipeline import Entries
from halfconv.plan import Plan

MARK = "halfconv:"  # Opens the comment above each generated kernel.


@dataclass(frozen=True)
class Emitted:
    text: str
    helpers: frozenset[str]
    parameters: tuple[Symbol, ...]
    scalar_name: str
    packed_name: str | None
    launcher: Launcher | None
    has_narrow_arithmetic: bool


def scalar_name(kernel: Kernel) -> str:
    return f"{kernel.name}_half"


def launcher_name(kernel: Kernel) -> str:
    return f"halfconv_launch_{kernel.name}"


def is_generated(program: Program, kernel: Kernel) -> bool:
    text = program.text_of(kernel.place.file)
    above = text.content[max(kernel.place.start - 2000, 0) : kernel.place.start]
    return bool(re.search(rb"// %s.*\n(\s*//.*\n)*\s*\Z" % MARK.encode(), above))


def emit_kernel(program: Program, kernel: Kernel, plan: Plan, entries: Entries) -> Emitted:
    name, scalar, packed = kernel.name, scalar_name(kernel), entries.packed
    packed_name = f"{scalar}_x{plan.width}" if packed else None
    source = program.text.snippet(kernel.place.start, kernel.place.end)
    used = program.dependencies(kernel.cursor)
    reserved = {*program.macros.definitions, *(cursor.name for cursor in used), "halfconv"}
    reserved |= {
        word
        for macro in program.macros.used_by(source)
        for word in identifiers(macro.body)
        if word in program.declared_names
    }
    printers: list[Printer] = []

    def printer_for(function: Function) -> Printer:
        printers.append(Printer(function, reserved, plan.narrow, _indent(program, kernel)))
        return printers[-1]

    static = "static " * (kernel.cursor.storage == "STATIC")
    bounds = re.search(r"__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)", source.partition("{")[0])
    head = (
        'extern "C" ' * source.startswith("extern")
        + f"{static}__global__ void {bounds[0] + ' ' if bounds else ''}"
    )
    stored = (
        f"with {listed(list(plan.narrowed))} stored as {plan.storage}"
        if plan.narrowed
        else "with its buffers as they are"
    )
    parts = [comment(f"{MARK} {name} {stored}. Takes the launch geometry of {name}.")]
    parts[-1] += "\n" + printer_for(entries.scalar).definition(head + scalar)
    launcher = None
    if packed and packed_name:
        premises = {premise.name: premise for premise in packed.premises}
        aligned = tuple(buffer for buffer in entries.scalar.buffers if buffer.name in premises)
        multiples = tuple(
            premise for _, premise in sorted(premises.items()) if isinstance(premise, ir.Literal)
        )
        launcher = Launcher(
            plan.width, packed.whole_blocks, plan.least_threads, aligned, multiples, entries.guards
        )
        parts.append(
            comment(f"{MARK} {scalar}, {plan.width} threads in one. Launch with {launcher_name(kernel)}.")
        )
        parts[-1] += "\n" + printer_for(packed.function).definition(head + packed_name)
    launch = launcher_text(
        f"{'[[maybe_unused]] ' * kernel.cursor.is_internal}{static}inline void {launcher_name(kernel)}",
        printer_for(entries.scalar),
        scalar,
        packed_name,
        launcher,
    )
    purpose = comment(f"Stands for {name}<<<grid, block, shared, stream>>>(...).")
    parts.append(f"#ifndef __CUDACC_RTC__\n{purpose}\n{launch}\n#endif")

    helpers = frozenset[str]().union(*(printer.expressions.helpers for printer in printers))
    for helper in helpers:
        if (word := helper_name(helper, plan.narrow)) in program.macros.definitions:
            raise Unsupported(
                f"the macro {word} would replace a helper's name; rename it", kernel.span, "name-taken"
            )
    assumptions = [text for printer in printers for text in printer.expressions.assumptions]
    is_narrowed = any(
        is_narrow(part.type) for call in find(entries.scalar.body, ir.Call) for part in call.arguments
    )
    assumptions += _constants_relied_on(program, entries.scalar) if is_narrowed else []
    checks = _checks(program, kernel, assumptions)
    text = "\n\n".join([*filter(None, ["\n".join(checks)]), *parts])
    return Emitted(text, helpers, entries.scalar.parameters, scalar, packed_name, launcher, is_narrowed)


def _indent(program: Program, kernel: Kernel) -> str:
    body = kernel.cursor.children[-1].place
    first = re.search(r"\n(\t| {2,4})[\t ]*[^\s#]", decode(program.text.content[body.start : body.end]))
    return first[1] if first else "  "


def _constants_relied_on(program: Program, function: Function) -> list[str]:
    """Which operations may be narrow was worked out from the values of the macros in the arithmetic."""
    inputs = [*find(function.body, ir.Literal)]
    converted = {
        id(literal)
        for cast in find(function.body, ir.Convert)
        if is_floating(cast.type) and not any(find(cast, ir.Read))
        for literal in find(cast, ir.Literal)
    }
    return [
        f"({literal.name}) == {number_text(literal.value, literal.type)}"
        for literal in inputs
        if literal.name
        and program.macros.is_constant(literal.name)
        and (is_floating(literal.type) or id(literal) in converted)
    ]


def _checks(program: Program, kernel: Kernel, assumptions: list[str]) -> list[str]:
    """Stops a build whose macros differ in a way that the converted text would not follow."""
    advice = json.dumps(f"convert {kernel.name} again with this build's macros", ensure_ascii=False)
    lines = [f"static_assert({assumption}, {advice});" for assumption in dict.fromkeys(assumptions)]
    helpers = [
        cursor.place for cursor in program.dependencies(kernel.cursor) if cursor.kind == "FUNCTION_DECL"
    ]
    switches = program.macros.switches(
        kernel.cursor.place, [place for place in helpers if place != kernel.cursor.place]
    )
    return [*lines, f"#if {' || '.join(switches)}", f"#error {advice}", "#endif"] if switches else lines
