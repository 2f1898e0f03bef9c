"""Findings as SARIF 2.1.0."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from halfconv import __version__
from halfconv.diagnostics import Diagnostic, Span
from halfconv.frontend.text import BOM, decode
from halfconv.lint.rules import RULES

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def sarif_of(said: Sequence[Diagnostic]) -> dict[str, Any]:
    """What is no finding, such as a file that cannot be read, is a notification."""
    rules = [{"id": name, "shortDescription": {"text": text}} for name, text in RULES.items()]
    invocation = {
        "executionSuccessful": all(one.severity != "error" for one in said),
        "toolExecutionNotifications": [
            {"descriptor": {"id": one.name}, **_entry(one)} for one in said if one.name not in RULES
        ],
    }
    results = [
        {"ruleId": one.name, "ruleIndex": list(RULES).index(one.name), **_entry(one)}
        for one in said
        if one.name in RULES
    ]
    run = {
        "tool": {"driver": {"name": "halfconv", "version": __version__, "rules": rules}},
        "invocations": [invocation],
        "columnKind": "unicodeCodePoints",
        "results": results,
        "properties": {"format": 1},
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _entry(one: Diagnostic) -> dict[str, Any]:
    places = [{"physicalLocation": _location(one.span, one.name in RULES)}] if one.span else []
    return {"level": one.severity, "message": {"text": one.message}, "locations": places}


def _location(span: Span, has_column: bool) -> dict[str, Any]:
    path = Path(os.path.abspath(span.file))
    is_near = path.is_relative_to(Path.cwd())
    uri = quote(os.fsencode(path.relative_to(Path.cwd()))) if is_near else path.as_uri()
    region = {"startLine": max(span.line, 1)}
    if has_column:  # Clang's counts bytes.
        before = path.read_bytes().splitlines()[span.line - 1][: span.column - 1]
        region["startColumn"] = len(decode(before.removeprefix(BOM))) + 1
    return {"artifactLocation": {"uri": uri}, "region": region}
