"""`halfconv lint FILE...`."""

import os
import sys
from collections.abc import Collection, Sequence

from halfconv.cli.output import DONE, FINDING, UNUSABLE, as_json, check_report_path, write_all
from halfconv.diagnostics import Diagnostic, Error, listed
from halfconv.frontend.text import encode
from halfconv.lint.files import Linter
from halfconv.lint.rules import RULES
from halfconv.lint.sarif import sarif_of
from halfconv.plan import Options
from halfconv.project import sources_in_tree, sources_of
from halfconv.report import FORMAT, diagnostic_of
from halfconv.sweep.tree import read_tree


def lint(
    paths: Sequence[str],
    options: Options,
    database: str | None,
    ignored: Collection[str],
    format_: str | None,
    output: str | None,
    report: str | None,
) -> int:
    ignored = {name for names in ignored for name in names.split(",")}
    for name in sorted(ignored - RULES.keys()):
        raise Error("bad-option", None, f"there is no rule {name}; the rules are {listed(list(RULES))}")
    files = read_tree(paths).sources
    if paths and not files:
        raise Error(
            "empty-input", None, "there is no CUDA or OpenCL source here; name a folder that has some"
        )
    sources = sources_in_tree(files, options, database) if paths else sources_of([], options, database)
    for path in (output, report):
        check_report_path(path, *(source.path for source in sources))
    check_report_path(report, output)
    linter = Linter(options, [path for path in paths if os.path.isdir(path)])
    said = dict.fromkeys(one for source in sources for one in linter.of(source) if one.name not in ignored)
    is_sarif = format_ == "sarif" or (format_ is None and _names_sarif(output))
    output = output or ("-" if is_sarif else None)
    contents = {output: _content(list(said), "sarif" if is_sarif else "text")} if output else {}
    contents |= {report: _content(list(said), "sarif" if _names_sarif(report) else "json")} if report else {}
    write_all(contents)
    for diagnostic in (one for one in said if not output or one.name not in RULES):
        print(diagnostic, file=sys.stderr)
    if any(one.severity == "error" for one in said):
        return UNUSABLE
    return FINDING if any(one.name in RULES for one in said) else DONE


def _names_sarif(path: str | None) -> bool:
    return (path or "").lower().endswith((".sarif", ".sarif.json"))


def _content(said: Sequence[Diagnostic], format_: str) -> bytes:
    if format_ == "text":
        return encode("".join(f"{one}\n" for one in said if one.name in RULES))
    if format_ == "sarif":
        return as_json(sarif_of(said))
    return as_json({"format": FORMAT, "diagnostics": list(map(diagnostic_of, said))})
