"""Writes a command's files, all or none."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from halfconv.diagnostics import Error, Span
from halfconv.files import replacing


def as_json(report: dict[str, Any]) -> bytes:
    return (json.dumps(report, indent=2, allow_nan=False) + "\n").encode()


def check_report_path(report: str | None, *sources: str | None) -> None:
    for source in filter(None, sources):
        if report and Path(report).resolve() == Path(source).resolve():
            raise Error(
                "bad-option", Span(report), "the report would overwrite this source file; name another"
            )


@contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error("unwritable-output", Span(path), f"cannot write it: {error.strerror}") from None


def write_all(contents: dict[str, bytes], make_folders: bool = False) -> None:
    with ExitStack() as staged:
        for path, content in contents.items():
            staged.enter_context(naming(path))
            if make_folders:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            if path == "-":
                sys.stdout.buffer.write(content)
            elif path.startswith(("/dev/std", "/dev/fd/")) or (
                Path(path).exists() and not Path(path).is_file()
            ):
                with open(path, "ab") as stream:  # Such as /dev/null, which must not be replaced.
                    stream.write(content)
            else:
                staged.enter_context(replacing(Path(path))).write_bytes(content)
