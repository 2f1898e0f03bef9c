"""What the layer is told of a converted program: its text, its launchers, and each parameter's format."""

import os
from dataclasses import dataclass

from halfconv.attempt import Attempt
from halfconv.choices import BufferChoice, Choices
from halfconv.conversion import Conversion
from halfconv.emit.host_launcher import HostLauncher
from halfconv.interposing.libraries import launchers_text
from halfconv.ir.nodes import Symbol
from halfconv.ir.types import FLOAT, Pointer, innermost

_BY_VALUE, _OTHER_BUFFER, _FLOATS, _NARROWED = range(4)  # As the layer's `Kind`.


@dataclass(frozen=True)
class Answer:
    content: bytes  # As the layer's `read_answer` takes it.
    launchers: str  # In C++.


def is_buffer(parameter: Symbol) -> bool:
    return isinstance(parameter.type, Pointer) and parameter.space != "shared"


def narrowed_in(attempt: Attempt) -> set[str]:
    """The parameters that its entries really take narrow, whatever a plan asked for."""
    return set(HostLauncher(attempt.kernel, attempt.emitted).narrowed) if attempt.emitted else set()


def format_words(name: str, exponent: int, choice: BufferChoice | None) -> str:
    """As the layer's `read_format` takes them."""
    threads = (int(bool(choice) and getattr(choice, way) == "threads") for way in ("upload", "download"))
    return " ".join(map(str, (exponent, *threads, "_".join(name.split()) or "_")))


def answer_of(conversion: Conversion, choices: Choices) -> Answer | None:
    """None if no kernel is converted."""
    attempts = [one for one in conversion.attempts if one.emitted]
    if not (header := conversion.host_header(conversion.units[0])):
        return None
    text, lines = conversion.one_file(), list[str]()
    for attempt in attempts:
        assert attempt.plan
        kernel, narrowed = attempt.kernel, narrowed_in(attempt)
        lines.append(f"{kernel.name} {len(kernel.parameters)}")
        for one in kernel.parameters:
            kind = _NARROWED if one.name in narrowed else _FLOATS if innermost(one.type) == FLOAT else None
            choice = choices.of_buffer([f"{kernel.name}.{one.name}"], ())
            name = choice.names[0] if choice and choice.names else one.name
            words = format_words(name, attempt.plan.scales.get(one.name, 0), choice)
            lines.append(f"{(kind or _OTHER_BUFFER) if is_buffer(one) else _BY_VALUE} {words}")
    table = "\n".join([f"{len(attempts)} {len(text)}", *lines, ""])
    return Answer(os.fsencode(table) + text, launchers_text(header, [one.kernel for one in attempts]))
