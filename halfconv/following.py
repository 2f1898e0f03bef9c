"""Turns what a plan file says of a kernel into the hints and options that its planner takes."""

from dataclasses import replace

from halfconv.diagnostics import Unsupported
from halfconv.frontend.formula import Formula
from halfconv.frontend.hints import Hints
from halfconv.frontend.program import Kernel
from halfconv.plan import Options


def followed(kernel: Kernel, options: Options) -> tuple[Hints, Options]:
    """Raises Unsupported if the plan keeps it."""
    choices, hints = options.choices, kernel.hints
    if choices is None:
        return hints, options
    if not (own := choices.of_kernel(kernel.name)):
        raise Unsupported("the plan leaves it as it is", kernel.span, "not-in-plan")
    assert kernel.function
    narrowed = choices.narrowed_in(kernel.name)
    wide = {buffer.name for buffer in kernel.function.buffers} - narrowed.keys()
    # Beside a scaled buffer, a range would only show that some value is too large for half.
    is_scaled = any(one.exponent for one in narrowed.values())
    seen = {
        name: (Formula(repr(one.range[0]), kernel.span), Formula(repr(one.range[1]), kernel.span))
        for name, one in narrowed.items()
        if one.range and name in {buffer.name for buffer in kernel.function.buffers}
    }
    scalars = {name: ends for name, ends in hints.ranges.items() if name not in narrowed}
    ranges = scalars if is_scaled else seen | hints.ranges
    hints = replace(hints, keep=hints.keep | wide, ranges=ranges, width=own.width or hints.width)
    return hints, replace(options, arith="float" if is_scaled else own.arith)
