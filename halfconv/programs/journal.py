"""What the CPU device notes while a program runs: a line of JSON for each problem or counted launch.

It is written as things happen, so it survives a crash or a timeout.
"""

import json
from dataclasses import dataclass
from typing import IO, Any

from halfconv.diagnostics import Diagnostic


@dataclass(frozen=True)
class Journal:
    problems: tuple[Diagnostic, ...] = ()
    launches: tuple[dict[str, Any], ...] = ()
    running: str | None = None  # A kernel that had been running for a while at the end.


def problem_line(problem: Diagnostic) -> bytes:
    return _line({"problem": [problem.severity, problem.name, problem.message]})


def launch_line(launch: dict[str, Any]) -> bytes:
    return _line({"launch": launch})


def running_line(kernel: str | None) -> bytes:
    return _line({"running": kernel})


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def read(stream: IO[bytes]) -> Journal:
    stream.seek(0)
    records = [json.loads(line) for line in stream if line.endswith(b"\n")]

    def each(kind: str) -> list[Any]:
        return [record[kind] for record in records if kind in record]

    problems = (Diagnostic(severity, name, None, message) for severity, name, message in each("problem"))
    return Journal(tuple(problems), tuple(each("launch")), [None, *each("running")][-1])
