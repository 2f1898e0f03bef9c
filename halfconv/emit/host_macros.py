"""A host may build its program with other macros than those that its launcher's numbers came from.

The packed entry is then left out of the build, and the launcher, not finding it, takes the scalar one.
"""

import re
from collections.abc import Iterator

from halfconv.emit.expressions import number_text
from halfconv.emit.launcher import Launcher
from halfconv.frontend.program import Program
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import find
from halfconv.ir.types import is_integer

_INTEGER_ARITHMETIC = re.compile(r"([-+*/%<>&|^~()\s]|\b[A-Za-z_]\w*\b|\b(0[xX][\da-fA-F]+|\d+)[uUlL]*\b)+")


def under_macros(program: Program, launcher: Launcher, entry: str) -> tuple[str, list[str]]:
    """The packed entry's text; and what the preprocessor cannot test, which the build must assert."""
    tests, assertions = dict[str, None](), []
    for name, test in _premises(launcher):
        bodies = (macro.body for macro in program.macros.used_by(name))
        if program.macros.is_constant(name) and all(map(_INTEGER_ARITHMETIC.fullmatch, bodies)):
            tests[test] = None
        else:
            assertions.append(test)
    return f"#if {' && '.join(tests)}\n{entry}\n#endif" if tests else entry, assertions


def _premises(launcher: Launcher) -> Iterator[tuple[str, str]]:
    """Each name that the launcher relies on, and what must hold of it."""
    values = list(launcher.guards)
    if geometry := launcher.geometry:
        values += [*geometry.grid, *geometry.arguments, *geometry.tests]
        values += [end for pair in geometry.apart for one in pair for end in (one.first, one.end)]
    for literal in (literal for value in values for literal in find(value, ir.Literal)):
        if literal.name:
            number = literal.value if is_integer(literal.type) else number_text(literal.value, literal.type)
            yield literal.name, f"({literal.name}) == {number}"
        elif literal.assumes:
            yield "", literal.assumes
    for literal in launcher.multiples:
        if literal.name:
            yield literal.name, f"({literal.name}) % {launcher.width} == 0"
