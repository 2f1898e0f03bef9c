"""Finds and reads `halfconv.toml`."""

import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfconv.diagnostics import Error, Span

NAME = "halfconv.toml"
_OUTPUT = "each [[outputs]] has a `source` and an `output`, and may have a `plan` and a list of `options`"


@dataclass(frozen=True)
class Output:
    """A converted file that is kept beside its source. Paths start at the configuration's folder."""

    words: tuple[str, ...]  # Of the command that writes it.
    span: Span


@dataclass(frozen=True)
class Configuration:
    path: Path
    text: str
    settings: dict[str, Any]

    def span_of(self, word: str) -> Span:
        found = re.search(rf"(?m)^[^#\n]*?(?<![\w-]){re.escape(word)}(?![\w-])", self.text)
        return Span(str(self.path), self.text.count("\n", 0, found.end() if found else 0) + 1)

    @property
    def kernels(self) -> dict[str, dict[str, Any]]:
        kernels = self.settings.get("kernels", {})
        if not isinstance(kernels, dict) or not all(isinstance(table, dict) for table in kernels.values()):
            raise Error("bad-hint", self.span_of("kernels"), "hints go in tables named [kernels.NAME]")
        return kernels

    @property
    def outputs(self) -> list[Output]:
        tables = self.settings.get("outputs", [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise Error("bad-hint", self.span_of("outputs"), "outputs go in tables named [[outputs]]")
        return list(map(self._output, tables))

    def _output(self, table: dict[str, Any]) -> Output:
        for key in (key for key in table if key not in ("source", "output", "plan", "options")):
            raise Error("bad-hint", self.span_of(key), f"unknown key `{key}`; {_OUTPUT}")
        source, output, options = table.get("source"), table.get("output"), table.get("options", [])
        sources = source if isinstance(source, list) and source else [source]
        plan = ["--plan", table["plan"]] if "plan" in table else []
        words = [*sources, "-o", output, *plan, *(options if isinstance(options, list) else [None])]
        span = self.span_of(output if isinstance(output, str) else "outputs")
        if not all(isinstance(word, str) for word in words):
            raise Error("bad-hint", span, _OUTPUT)
        return Output(tuple(map(str, words)), span)


def configuration_of(file: str) -> Path | None:
    """The nearest, in that file's folder or one above it."""
    candidates = (folder / NAME for folder in Path(os.path.abspath(file)).parents)
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def read_configuration(path: Path) -> Configuration:
    try:
        text = path.read_text("utf-8-sig", "surrogateescape")
        configuration = Configuration(path, text, tomllib.loads(text))
    except (OSError, tomllib.TOMLDecodeError) as error:
        at = re.search(r"line (\d+), column (\d+)", str(error))
        raise Error("bad-hint", Span(str(path), *map(int, at.groups() if at else ())), str(error)) from None
    for key in (key for key in configuration.settings if key not in ("kernels", "outputs")):
        advice = "hints go under [kernels.NAME], and committed conversions under [[outputs]]"
        raise Error("bad-hint", configuration.span_of(key), f"unknown key `{key}`; {advice}")
    _ = configuration.kernels, configuration.outputs  # A mistake in either is an error for every command.
    return configuration
