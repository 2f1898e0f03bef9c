"""Which kernels of some files are converted."""

from collections.abc import Sequence

from halfconv.diagnostics import Error, Span, Unsupported, listed
from halfconv.emit.kernel import is_generated
from halfconv.frontend.kernels import tell_apart
from halfconv.frontend.program import Kernel, Program
from halfconv.ir.types import DOUBLE, FLOAT
from halfconv.plan import Options


def chosen_kernels(programs: Sequence[Program], options: Options) -> list[tuple[Program, Kernel]]:
    """A kernel in a header that several files include is chosen once."""
    found: dict[tuple[str, int, str], list[tuple[Program, Kernel]]] = {}
    for program in programs:
        for kernel in (kernel for kernel in program.kernels if not is_generated(program, kernel)):
            found.setdefault(kernel.home, []).append((program, kernel))
    chosen = [one for family in found.values() for one in _distinct(family, options)]
    tell_apart([kernel for _, kernel in chosen])
    names = [{kernel.name, kernel.scope + kernel.name} for _, kernel in chosen]
    for name in options.kernels:
        if not any(name in known for known in names):
            known = listed(list(dict.fromkeys(kernel.name for _, kernel in chosen))) or "none"
            raise Error(
                "unknown-kernel", Span(programs[0].path), f"there is no kernel {name}; the file has {known}"
            )
    pairs = zip(chosen, names, strict=True)
    return [one for one, known in pairs if not options.kernels or known & set(options.kernels)]


def _distinct(family: list[tuple[Program, Kernel]], options: Options) -> list[tuple[Program, Kernel]]:
    """Of the kernels that several files make of one definition, or one file of one template."""
    first = family[0][1]
    if first.template is None:
        if any(kernel.cursor.identity != first.cursor.identity for _, kernel in family):
            first.refusal = Unsupported("the files that include it give it different types", first.span)
        return family[:1]
    elements = (FLOAT, DOUBLE)[: 1 + options.narrow_double]
    useful = [one for one in family if one[1].has_buffer_of(elements) and one[1].cursors] or family[:1]
    distinct: list[tuple[Program, Kernel]] = []
    for program, kernel in sorted(
        useful, key=lambda one: bool(one[1].template and one[1].template.is_guessed)
    ):
        assert kernel.template
        earlier = [one.template for other, one in distinct if other is not program and one.template]
        if not kernel.template.hand_over(earlier):
            distinct.append((program, kernel))
    return distinct
