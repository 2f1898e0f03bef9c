"""The kernel sources that a running program builds, read as its runtime would read them."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from halfconv.choices import Choices
from halfconv.conversion import Conversion, convert_sources
from halfconv.diagnostics import listed
from halfconv.plan import Options
from halfconv.plan_file import Subject, digest_of
from halfconv.project import Source

_WITH_VALUES = "-D", "-I", "-U", "-include"
# The other options change how the text is compiled, and not what it says.
_MEANINGFUL = "-cl-std=", "-cl-single-precision-constant", "-cl-fast-relaxed-math", "-cl-finite-math-only"


@dataclass(frozen=True)
class Build:
    """One call of clBuildProgram."""

    folder: str  # The program's working directory.
    options: str
    text: bytes

    @staticmethod
    def asked(question: bytes) -> "Build":
        folder, options, text = question.split(b"\0", 2)
        return Build(os.fsdecode(folder), os.fsdecode(options), text)

    def converted(self, options: Options, choices: Choices) -> Conversion:
        """Raises Error if the text cannot be read."""
        given = list(self._options())
        folders = [os.path.join(self.folder, value) for name, value in given if name == "-I"]
        extra = [name + value for name, value in given if name == "-U" or name.startswith(_MEANINGFUL)]
        extra += [word for one in given if one[0] == "-include" for word in one]
        defines = tuple(value for name, value in given if name == "-D")
        source = Source(os.path.join(self.folder, "(program).cl"), tuple(folders), defines, tuple(extra))
        own = replace(options, storage=choices.storage, choices=choices, kernels=(), narrow_double=False)
        return convert_sources([source], own, {source.path: self.text})

    def subject(self, conversion: Conversion) -> Subject:
        """Its digest is of the text with its headers, and then of the options. Paths do not count."""
        texts = sorted(digest_of(text.code) for text in conversion.units[0].texts.values())
        options = repr([one for one in self._options() if one[0] != "-I"])
        digests = digest_of(" ".join(texts).encode()), digest_of(os.fsencode(options))
        return Subject(listed([one.kernel.name for one in conversion.attempts]), " ".join(digests))

    def _options(self) -> Iterator[tuple[str, str]]:
        """Each with its value, if it takes one."""
        try:
            words = iter(shlex.split(self.options))
        except ValueError:
            words = iter(self.options.split())
        for word in words:
            name = next((one for one in _WITH_VALUES if word.startswith(one)), None)
            yield (name, word.removeprefix(name) or next(words, "")) if name else (word, "")
