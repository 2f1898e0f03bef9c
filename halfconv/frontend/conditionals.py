"""The `#if` branches that converted code was made from.

Inactive branches are not in clang's tree, so a conversion is right only while the same ones are taken.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfconv.diagnostics import Span
from halfconv.frontend.clang import Place
from halfconv.frontend.opencl.dialect import EXTENSIONS
from halfconv.frontend.text import Directive, Text, identifiers

OLDEST_ARCH = 750
_AGAINST_MACRO = re.compile(r"ARCH__\s*[<>=!]=?[\s(]*[A-Za-z_]|\b[A-Za-z_]\w*[\s)]*[<>=!]=?\s*__CUDA_ARCH__")
_DIFFER = re.compile(r"__(clang|llvm|GNUC|NVPTX|CUDACC_RTC)\w*|__CUDA__|CUDA_VERSION")


@dataclass(frozen=True)
class Conditional:
    """A condition that the preprocessor evaluated."""

    condition: str
    held: bool
    governs: Place  # From its directive to the `#endif`.
    span: Span
    outdated_at: float  # The offset of the next `#define` or `#undef` of a macro in it, as in a guard.

    @property
    def names(self) -> list[str]:
        return [name for name in identifiers(self.condition) if name != "defined"]

    @property
    def is_portability(self) -> bool:
        """Whether it only asks which compiler or system this is."""
        return all(re.match("_[_A-Z]", name) for name in self.names) and not self.tells_gpus_apart

    @property
    def is_optional_extension(self) -> bool:
        """Whether it only asks for OpenCL extensions that were absent: its branch suits any device."""
        return all(name.startswith("cl_") and name not in EXTENSIONS for name in self.names)

    @property
    def is_beyond_clang(self) -> bool:
        """Whether nvcc or NVRTC may decide it otherwise, in the very same build."""
        return any(map(_DIFFER.fullmatch, self.names))

    @property
    def reversed(self) -> str:
        """Holds in a build that would decide otherwise."""
        is_operand = re.fullmatch(r"defined\(\w+\)|\w+", self.condition)
        return "!" * self.held + (self.condition if is_operand else f"({self.condition})")

    @property
    def repeated(self) -> str:
        """Holds in a build that decides the same."""
        return replace(self, held=not self.held).reversed

    @property
    def is_about_device(self) -> bool:
        return "__CUDA_ARCH__" in self.condition

    @property
    def tells_gpus_apart(self) -> bool:
        numbers = map(int, re.findall(r"\b\d{3,4}\b", self.condition))
        is_newer = any(number >= OLDEST_ARCH for number in numbers)
        return self.is_about_device and (is_newer or bool(_AGAINST_MACRO.search(self.condition)))


def evaluated_tests(text: Text, inactive: Sequence[Place]) -> list[Conditional]:
    tests: list[Conditional] = []
    chains: list[list[tuple[Directive, bool]] | None] = []  # None where none of it was looked at.
    is_live: list[bool] = []
    for line in text.directives:
        after = Place(text.name, line.end + 1, line.end + 1)
        taken = not any(after in skipped and after.end < skipped.end for skipped in inactive)
        if line.word.startswith("if"):
            chains.append([] if all(is_live) else None)
            is_live.append(taken)
        elif chains and line.word.startswith("el"):
            is_live[-1] = taken
        chain = chains[-1] if chains else None
        if chain is not None and line.word.startswith(("if", "elif")) and not any(held for _, held in chain):
            chain.append((line, taken))
        elif chains and line.word == "endif":
            is_live.pop()
            tests += filter(None, (_test(text, start, held, line) for start, held in chains.pop() or []))
    return tests


def _test(text: Text, line: Directive, taken: bool, end: Directive) -> Conditional | None:
    names = set(identifiers(line.rest))
    if not names:
        return None
    later = (one for one in text.directives_in(line.start, len(text.code)) if one.word in ("define", "undef"))
    outdated_at = next((one.start for one in later if names & set(identifiers(one.rest)[:1])), math.inf)
    condition = f"defined({line.rest})" if line.word.endswith("def") else line.rest
    held = taken != line.word.endswith("ndef")
    return Conditional(
        condition, held, Place(text.name, line.start, end.end), text.span(line.start), outdated_at
    )
