"""Builds a dataclass from parsed JSON, naming the field that does not fit."""

import math
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

Record = TypeVar("Record")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
_hints = cache(get_type_hints)


class Malformed(Exception):
    """Its text names the field."""


def record_from(kind: type[Record], data: object) -> Record:
    record: Record = _read(kind, data, "")
    return record


def _read(kind: Any, data: object, field: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType and NoneType in arguments:
        return None if data is None else _read(arguments[0], data, field)
    if origin is Literal:
        _expect(data in arguments, " or ".join(f'"{choice}"' for choice in arguments), data, field)
        return data
    if origin is tuple:
        _expect(isinstance(data, list), "a list", data, field)
        assert isinstance(data, list)
        if arguments[0] in _WORDS and all(_is(arguments[0], item) for item in data):
            return tuple(data)  # A forest has many thousands, which need no names unless one is wrong.
        return tuple(_read(arguments[0], item, f"{field}[{index}]") for index, item in enumerate(data))
    if is_dataclass(kind):
        return _read_fields(kind, data, field)
    _expect(_is(kind, data), _WORDS[kind], data, field)
    return data


def _read_fields(kind: Any, data: object, field: str) -> Any:
    _expect(isinstance(data, dict), "an object", data, field)
    assert isinstance(data, dict)
    prefix, hints = f"{field}." if field else "", _hints(kind)
    for one in fields(kind):
        if one.name not in data and one.default is MISSING:
            raise Malformed(f"`{prefix}{one.name}` is missing")
    # The top level is open to notes. Further down, a misspelt name would silently leave its default.
    if field and (unknown := data.keys() - hints.keys()):
        raise Malformed(f"`{prefix}{min(unknown)}` is not a known field")
    return kind(**{name: _read(hints[name], data[name], prefix + name) for name in hints if name in data})


def _is(kind: type, data: object) -> bool:
    if kind is float:
        return type(data) is int or (type(data) is float and math.isfinite(data))
    return type(data) is kind


def _expect(holds: bool, wanted: str, data: object, field: str) -> None:
    if not holds:
        raise Malformed(f"`{field}` must be {wanted}, not {repr(data)[:40]}")
