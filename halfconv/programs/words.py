"""Gets users' paths and macros past nvcc, which splits its options at commas and gives them to a shell."""

import os
import re
from collections.abc import Sequence
from pathlib import Path


def is_plain(text: str) -> bool:
    return re.fullmatch(r"[\w./+=@-]*", text) is not None


class Aliases:
    """Symbolic links with plain names, in `folder`, for the paths that need one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._targets: dict[str, str] = {}

    def of(self, path: str) -> str:
        if is_plain(path) and not path.startswith(("-", "@")):
            return path
        link = self._folder / f"alias-{len(self._targets)}-link"
        link.symlink_to(Path(path).absolute())
        self._targets[str(link)] = path
        return str(link)

    def source(self, path: str, stand_in: Path) -> list[str]:
        """The words that name a source file. nvcc follows links, so `stand_in` may have to include it."""
        if is_plain(path + os.path.realpath(path)):
            return [os.path.join(os.curdir, path) if path[0] in "-@" else path]
        included, words = str(Path(path).absolute()), []
        if re.search(r'["\\\n]', included):
            included = self.of(included)
            words = [f"-Xcompiler=-iquote,{self.of(str(Path(path).absolute().parent))}"]
        stand_in.write_bytes(os.fsencode(f'#include "{included}"\n'))
        self._targets[str(stand_in)] = path
        return [*words, str(stand_in)]

    def restored(self, log: str) -> str:
        """A compiler's messages, with the user's paths."""
        for link, path in self._targets.items():
            log = log.replace(link, path)
        return log


def definitions(defines: Sequence[str], header: Path) -> list[str]:
    """Options that define these macros, by way of `header` if any has more than a plain value."""
    if all(map(is_plain, defines)):
        return [f"-D{define}" for define in defines]
    lines = []
    for define in defines:
        name, equals, value = define.partition("=")
        lines.append(f"#undef {name.partition('(')[0]}\n#define {name} {value if equals else 1}\n")
    header.write_bytes(os.fsencode("".join(lines)))
    # Unlike nvcc's own -include, this comes before cuda_runtime.h, as a -D does.
    return [f"-Xcompiler=-imacros,{header}"]
