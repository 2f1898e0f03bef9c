"""Lists the files that a conversion read, as Make, Ninja and CMake take them."""

import os
import re
from collections.abc import Iterable, Sequence

from halfconv.diagnostics import Error


def depfile_text(targets: Sequence[str], files: Iterable[str]) -> bytes:
    """Each file also gets an empty rule, so that Make goes on once a header is deleted."""
    outputs = set(map(os.path.realpath, targets))
    needed = [_escaped(path) for path in sorted(set(map(os.path.realpath, files)) - outputs)]
    rule = " \\\n  ".join([f"{' '.join(map(_escaped, targets))}:", *needed])
    return os.fsencode("\n".join([rule, *(f"{path}:" for path in needed), ""]))


def files_in(depfile: bytes) -> list[str]:
    """Those that `depfile_text` was given."""
    empty_rules = re.findall(r"(?m)^(\S.*):$", os.fsdecode(depfile))
    return [re.sub(r"(\\*)\1\\([ \t#:])", r"\1\2", path).replace("$$", "$") for path in empty_rules]


def _escaped(path: str) -> str:
    if "\n" in path:
        raise Error("unwritable-output", None, f"a dependency file cannot name {path!a}; rename that")
    return re.sub(r"(\\*)([ \t#:])", r"\1\1\\\2", path).replace("$", "$$")
