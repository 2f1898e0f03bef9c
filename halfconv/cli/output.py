"""Writes a command's files, all or none."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from halfconv.diagnostics import Error, Span
from halfconv.files import replacing

DONE, FINDING, UNUSABLE, SIGNALLED = 0, 1, 2, 128


def is_page(report: str | None) -> bool:
    return (report or "").lower().endswith((".html", ".htm"))


def as_json(report: dict[str, Any]) -> bytes:
    return (json.dumps(report, indent=2, allow_nan=False) + "\n").encode()


def check_report_path(report: str | None, *sources: str | None) -> None:
    for source in filter(None, sources):
        if report and Path(report).resolve() == Path(source).resolve():
            raise Error(
                "bad-option",
                Span(report),
                "this would overwrite a file that is read or written; name another",
            )


@contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error("unwritable-output", Span(path), f"cannot write it: {error.strerror}") from None


def is_stream(path: str) -> bool:
    """Whether it is something like /dev/null, which must not be replaced, and has nothing beside it."""
    is_named = path == "-" or path.startswith(("/dev/std", "/dev/fd/"))
    return is_named or (os.path.exists(path) and not os.path.isfile(path))


def header_beside(output: str) -> str:
    """The path for an OpenCL file's C header. `gemm.h` is likely to be the user's own."""
    from halfconv.emit.host_header import OPENING

    path = output.removesuffix(".cl") + ".halfconv.h"
    if os.path.lexists(path):
        with naming(path):
            is_ours = os.path.isfile(path) and OPENING.encode() in Path(path).read_bytes()
        if not is_ours:
            message = "the C header goes here, and halfconv did not write this file; move it, or change -o"
            raise Error("unwritable-output", Span(path), message)
    return path


def write_all(contents: dict[str, bytes], make_folders: bool = False) -> None:
    with ExitStack() as staged:
        for path, content in contents.items():
            staged.enter_context(naming(path))
            if make_folders:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            if path == "-":
                sys.stdout.buffer.write(content)
            elif is_stream(path):
                with open(path, "ab") as stream:
                    stream.write(content)
            else:
                staged.enter_context(replacing(Path(path))).write_bytes(content)
