"""A part of the adapter: where a node of clang's tree stands in the text."""

import ctypes
import os
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from clang import cindex

from halfconv.diagnostics import Span

OWN_HEADERS = Path(__file__).parent / "include"


@cache
def bound(name: str, result: Any, *parameters: Any) -> Any:
    """A libclang function that the Python bindings leave out."""
    function = cindex.conf.lib[f"clang_{name}"]
    function.restype, function.argtypes = result, parameters
    return function


@dataclass(frozen=True)
class Place:
    """Where text that the user wrote stands. Inside a macro expansion, that is the invocation."""

    file: str
    start: int
    end: int

    def __contains__(self, other: "Place") -> bool:
        return self.file == other.file and self.start <= other.start and other.end <= self.end


class Located:
    _raw: Any

    @cached_property
    def place(self) -> Place:
        start, end = self._raw.extent.start, self._raw.extent.end
        return Place(start.file.name if start.file else "", start.offset, end.offset)

    @cached_property
    def span(self) -> Span:
        return span_of(self._raw.location)

    @cached_property
    def spelled_at(self) -> Place:
        """Where the first token really stands, which may be in a macro's definition."""
        return self._located("getSpellingLocation")

    @property
    def written_at(self) -> Place:
        """The same for a token in a macro's argument; for one in its definition, the macro's name."""
        return self._located("getFileLocation")

    def _located(self, question: str) -> Place:
        file, offset = cindex.c_object_p(), ctypes.c_uint()
        locate = bound(question, None, cindex.SourceLocation, *[ctypes.c_void_p] * 4)
        locate(self._raw.location, ctypes.byref(file), None, None, ctypes.byref(offset))
        return Place(cindex.File(file).name if file else "", offset.value, offset.value)

    @cached_property
    def is_users(self) -> bool:
        location = self._raw.location
        if location.is_in_system_header or location.file is None:
            return False
        return not location.file.name.startswith(f"{OWN_HEADERS}{os.sep}") and not self._is_built_in

    @property
    def _is_built_in(self) -> bool:
        """Clang declares each of OpenCL's functions where it is first used, with nothing before its name."""
        raw = self._raw
        is_function = is_opencl(raw) and raw.kind.name == "FUNCTION_DECL"
        return is_function and raw.extent.begin_int_data == raw.location.int_data and not raw.is_definition()

    @property
    def is_in_opencl(self) -> bool:
        return is_opencl(self._raw)

    @property
    def node(self) -> int:
        """The same for every cursor of one expression, by whatever path it was reached."""
        return int(self._raw.data[1])

    @property
    def name_offset(self) -> int:
        return int(self._raw.location.offset)

    @property
    def file_content(self) -> bytes:
        """Of the file that it stands in, as clang read it."""
        size, unit = ctypes.c_size_t(), self._raw.translation_unit
        read = bound("getFileContents", ctypes.c_void_p, cindex.TranslationUnit, cindex.File, ctypes.c_void_p)
        return ctypes.string_at(read(unit, self._raw.location.file, ctypes.byref(size)), size.value)


def is_opencl(raw: Any) -> bool:
    """Of a cursor."""
    return "is_opencl" in vars(raw.translation_unit)


def span_of(location: Any) -> Span:
    return Span(location.file.name if location.file else "<command line>", location.line, location.column)
