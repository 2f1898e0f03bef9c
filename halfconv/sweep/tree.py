"""Finds the source files under some folders, and the folders in which their headers lie."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from halfconv.emit.layout import MARK
from halfconv.files import cuda_root
from halfconv.frontend.clang import OWN_HEADERS
from halfconv.project import Source, language_of

HOST_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C")
_KERNEL_SUFFIXES = (".cu", ".cl")
HEADER_SUFFIXES = (".cuh", ".h", ".hh", ".hpp", ".hxx", ".inc", ".inl", ".ipp", ".tcc", ".tpp")
_BUILD_NAMES = re.compile(r"_?build|cmake-build-.*|CMakeFiles|node_modules|__pycache__")
_BUILD_MARKERS = ("CMakeCache.txt", "CACHEDIR.TAG", "pyvenv.cfg", "conda-meta", "meson-private")
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*([<"])([^">\r\n\0]+)[">]', re.MULTILINE)
_GENERATED = re.compile(rb"^[ \t]*// %s " % MARK.encode(), re.MULTILINE)
_MOST_SCANNED = 1 << 24  # Bytes of one file.


@dataclass(frozen=True)
class _Scan:
    is_text: bool
    has_kernels: bool
    mentions_cuda: bool
    is_generated: bool
    includes: tuple[tuple[bool, str], ...]  # Whether each name is in quotes, and the name.


@dataclass
class Tree:
    """Every list is sorted, and has paths that start as the user's did."""

    files: list[str] = field(default_factory=list)  # Of any kind.
    links: list[str] = field(default_factory=list)  # To folders. They are not followed.
    sources: list[str] = field(default_factory=list)  # Those that may define kernels, each once.
    skipped: dict[str, str] = field(default_factory=dict)  # With the reason.
    unreadable: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.scan = cache(_scan)
        self._by_name: dict[str, list[str]] = defaultdict(list)

    def add(self, path: str) -> None:
        self.files.append(path)
        self._by_name[os.path.basename(path)].append(path)

    def with_headers(self, source: Source) -> tuple[Source, set[str]]:
        """Adds the tree's folders for headers that would be missing. Also gives all that it may include."""
        folders, reached, pending = list(source.include_dirs), set[str](), [source.path]
        system = [word for word in source.extra_args if os.path.isdir(word)]
        system += _system_folders() if language_of(source.path) == "cuda" else []
        while pending:
            includer = pending.pop()
            for is_quoted, name in self.scan(includer).includes:
                header = _found(name, [os.path.dirname(includer)] * is_quoted + folders)
                if not header and not _found(name, system) and (folder := self._folder_of(name, includer)):
                    folders.append(folder)
                    header = os.path.join(folder, name)
                if header and os.path.realpath(header) not in reached:
                    reached.add(os.path.realpath(header))
                    pending.append(header)
        return replace(source, include_dirs=tuple(folders)), reached

    def _folder_of(self, name: str, includer: str) -> str | None:
        """The one that is nearest in the tree. Between two that are as near, there is no telling."""
        ending, by_nearness = os.sep + os.path.normpath(name), defaultdict(list)
        for path in self._by_name[os.path.basename(name)]:
            if path.endswith(ending) and os.path.isfile(path):
                shared = os.path.commonpath([os.path.abspath(path), os.path.abspath(includer)])
                by_nearness[len(shared)].append(path.removesuffix(ending))
        nearest = by_nearness[max(by_nearness, default=0)]
        return nearest[0] if len(nearest) == 1 else None


def read_tree(paths: Sequence[str], output: str | None = None) -> Tree:
    """A file or a folder that is named is taken, whatever it is called and whoever wrote it."""
    tree, chosen = Tree(), dict[str, str]()
    named = [path for path in paths if not os.path.isdir(path)]
    for root in (path for path in paths if os.path.isdir(path)):
        for path in _walk(root, tree, output and os.path.realpath(output)):
            tree.add(path)
    for path in (*named, *sorted(tree.files, key=os.path.islink)):
        if path not in named:
            if not path.endswith((*_KERNEL_SUFFIXES, *HOST_SUFFIXES, *HEADER_SUFFIXES)):
                continue
            if not (path.endswith(_KERNEL_SUFFIXES) or tree.scan(path).has_kernels):
                continue
            if tree.scan(path).is_generated:
                tree.skipped[path] = "halfconv wrote it"
                continue
        if os.path.exists(path) and not os.path.isfile(path):  # Reading a pipe would never end.
            tree.unreadable[path] = "it is not a regular file"
        else:
            chosen.setdefault(os.path.realpath(path), path)
    tree.sources = sorted(chosen.values())
    return tree


def files_under(root: str) -> Iterator[str]:
    """But for those that are hidden, or in a build folder."""
    return _walk(root, Tree(), None)


def _walk(root: str, tree: Tree, output: str | None) -> Iterator[str]:
    def note(error: OSError) -> None:
        tree.unreadable[error.filename] = str(error.strerror)

    for folder, folders, files in os.walk(root, onerror=note):
        entered = []
        for name in sorted(folders):
            path = os.path.join(folder, name)
            if name.startswith(".") or os.path.realpath(path) == output:
                continue
            if os.path.islink(path):
                tree.links.append(path)
                if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
                    tree.skipped[path] = "it is a link to a folder elsewhere"
            elif _BUILD_NAMES.fullmatch(name) or any(
                os.path.exists(os.path.join(path, marker)) for marker in _BUILD_MARKERS
            ):
                tree.skipped[path] = "it is a build folder"
            else:
                entered.append(name)
        folders[:] = entered
        yield from (os.path.join(folder, name) for name in sorted(files) if not name.startswith("."))


def _scan(path: str) -> _Scan:
    content = b""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            content = file.read(_MOST_SCANNED)
    includes = tuple((mark == b'"', os.fsdecode(name)) for mark, name in _INCLUDE.findall(content))
    is_text, is_generated = bool(content) and b"\0" not in content, bool(_GENERATED.search(content))
    return _Scan(is_text, b"__global__" in content, b"cuda" in content, is_generated, includes)


def _found(name: str, folders: Sequence[str]) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(folder, name) for folder in folders)), None)


@cache
def _system_folders() -> list[str]:
    """A header of the tree must not hide the compiler's own."""
    cuda, system = cuda_root() / "include", Path("/usr/include")
    others = (*system.glob("c++/*"), *system.glob("*-linux-*"), *Path("/usr/lib/gcc").glob("*/*/include"))
    return list(map(str, (cuda, cuda / "cccl", OWN_HEADERS, system, *others)))
