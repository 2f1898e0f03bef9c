"""What NVRTC's view of a program must hold: the user's declarations, and the library headers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from halfconv.frontend.clang import Cursor
from halfconv.frontend.program import Program
from halfconv.frontend.text import identifiers

FUNCTIONS = (
    "FUNCTION_DECL",
    "FUNCTION_TEMPLATE",
    "CXX_METHOD",
    "CONSTRUCTOR",
    "DESTRUCTOR",
    "CONVERSION_FUNCTION",
)
_TEMPLATES = ("FUNCTION_TEMPLATE", "CLASS_TEMPLATE", "CLASS_TEMPLATE_PARTIAL_SPECIALIZATION")
_ALIASES = ("USING_DECLARATION", "NAMESPACE_ALIAS")

# Each takes up to a second to compile, so the user's `#include` of one counts only if a kernel refers to it.
_SLOW_HEADERS = {
    r"cooperative_groups(\.h|/.*)": r"/cooperative_groups",
    r"mma\.h": r"/mma\.h",
    r"cuda_(pipeline|awbarrier).*|cuda/(?!std/).*": r"/cuda_(pipeline|awbarrier)|/cccl/cuda/",
}
# These often come in through a header that NVRTC cannot take, such as cuBLAS's or `cub/cub.cuh`.
_INDIRECT_HEADERS = re.compile(
    r"/(cuda_(?:fp16|bf16|fp8)\.h|cuComplex\.h|driver_types\.h|cub/(?:block|warp|thread)/\w+\.cuh)(?:pp)?$"
)
_STANDARD_HEADERS = ("type_traits", "limits", "utility")
_BUILT_IN = {"move", "forward", "initializer_list"}
_STANDARD_CLASSES = ("array", "tuple", "complex")  # Each has a header of its name.


class Contents:
    def __init__(self, program: Program, kernels: Sequence[Cursor]) -> None:
        self.program = program
        self.needed = set[Cursor]().union(*map(program.dependencies, kernels))
        while found := {one for one in self._found_by_name() if one not in self.needed}:
            self.needed = self.needed.union(found, *map(program.dependencies, found))

    @cached_property
    def declarations(self) -> list[Cursor]:
        """Those at namespace scope, in order."""
        names = {cursor.name for cursor in self.needed if cursor.kind in FUNCTIONS}
        places = defaultdict(list)
        for cursor in self.needed:
            places[cursor.place.file].append(cursor.place)

        def is_wanted(cursor: Cursor) -> bool:
            if cursor.kind == "VAR_DECL" and not cursor.holds_const and not _is_visible(cursor):
                return False  # Only a host function can have needed it.
            is_prototype = cursor.name in names and not cursor.is_definition and cursor.has("CUDADEVICE_ATTR")
            holds_needed = any(place in cursor.place for place in places[cursor.place.file])
            return is_prototype or holds_needed or cursor.kind == "USING_DIRECTIVE"

        return list(filter(is_wanted, self.program.declarations))

    def code_of(self, cursors: Iterable[Cursor]) -> str:
        """With the bodies of the macros that they use."""
        places = (cursor.place for cursor in cursors)
        code = " ".join(self.program.text_of(at.file).snippet(at.start, at.end) for at in places)
        return " ".join([code, *(macro.body for macro in self.program.macros.used_by(code))])

    def _found_by_name(self) -> Iterator[Cursor]:
        """Clang's tree leaves out what attributes name, and what a template will once it is instantiated."""
        instances = (
            cursor for cursor in self.needed if cursor.kind in ("FUNCTION_DECL", "STRUCT_DECL", "CLASS_DECL")
        )
        yield from (template for one in instances if (template := one.template) and template.is_users)
        words = set(identifiers(self.code_of(self.needed).replace(".", " ")))
        templates = [cursor for cursor in self.needed if cursor.kind in _TEMPLATES]
        dependent = set(identifiers(self.code_of(templates).replace(".", " ")))
        for cursor in self.program.declarations:
            if cursor.kind in _ALIASES:
                is_named = cursor.name in words
            elif cursor.kind == "USING_DIRECTIVE":
                yield from (one for one in self._referred_to([cursor]) if one.kind == "NAMESPACE_ALIAS")
                continue
            elif cursor.kind in FUNCTIONS:
                is_operator = bool(templates) and re.match(r"operator\W", cursor.name)
                is_named = bool(is_operator or cursor.name in dependent) and cursor.has("CUDADEVICE_ATTR")
            elif cursor.kind == "VAR_DECL":
                is_named = cursor.name in words and cursor.holds_const and cursor.constant is not None
            else:
                is_named = cursor.name in dependent
            if is_named and cursor not in self.needed and self._compiles(cursor):
                yield cursor

    def _compiles(self, cursor: Cursor) -> bool:
        used = self.program.dependencies(cursor)
        return not any(problem.place in one.place for problem in self.program.unit.problems for one in used)

    def _referred_to(self, cursors: Iterable[Cursor]) -> set[Cursor]:
        names = (inner for cursor in cursors for inner in cursor.walk() if "REF" in inner.kind)
        return {name.referenced for name in names if name.referenced}

    @cached_property
    def _library(self) -> list[Cursor]:
        return [cursor for cursor in self._referred_to(self.needed) if not cursor.is_users]

    def takes_header(self, name: str) -> bool:
        """Whether the user's `#include <name>` stays."""
        files = (cursor.place.file for cursor in self._library)
        for header, defines in _SLOW_HEADERS.items():
            if re.fullmatch(header, name):
                return any(re.search(defines, file) for file in files)
        return bool(re.fullmatch(r"cuda_(fp16|bf16)\.h|math_constants\.h|cuda/std/.*", name))

    def library_lines(self, text: str, prelude: str) -> Iterator[str]:
        """What stands in for the other headers that `text` needs. NVIDIA's `cuda::std` serves as `std`."""
        found = (_INDIRECT_HEADERS.search(cursor.place.file) for cursor in self._library)
        yield from sorted({f"#include <{header[1]}>" for header in found if header})
        code = re.sub(r"(?m)^\s*#.*|//.*", "", text)
        code = " ".join([code, *(macro.body for macro in self.program.macros.used_by(code))])
        named = set(re.findall(r"(?<!cuda::)\bstd\s*::\s*(\w+)", code))
        paths = (cursor.qualified_name.split("::") for cursor in self._library if cursor.kind != "NAMESPACE")
        named |= {path[1] for path in paths if path[0] == "std" and len(path) > 1} & set(identifiers(code))
        if missing := sorted(named - _BUILT_IN - set(re.findall(r"using ::(\w+)", prelude))):
            headers = [*_STANDARD_HEADERS, *(name for name in _STANDARD_CLASSES if name in missing)]
            yield from (f"#include <cuda/std/{header}>" for header in headers)
            yield from (f"namespace std {{ using cuda::std::{name}; }}" for name in missing)


def _is_visible(cursor: Cursor) -> bool:
    """Whether the device can see a variable."""
    return cursor.type_spelling.startswith("texture<") or any("ATTR" in one.kind for one in cursor.children)
