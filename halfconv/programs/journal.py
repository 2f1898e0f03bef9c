"""What the CPU device notes while a program runs: a line of JSON for each problem or counted launch.

It is written as things happen, so it survives a crash or a timeout.
"""

import json
from typing import IO, Any

from halfconv.diagnostics import Diagnostic


def problem_line(problem: Diagnostic) -> bytes:
    return _line({"problem": [problem.severity, problem.name, problem.message]})


def launch_line(launch: dict[str, Any]) -> bytes:
    return _line({"launch": launch})


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def read(stream: IO[bytes]) -> tuple[tuple[Diagnostic, ...], tuple[dict[str, Any], ...]]:
    stream.seek(0)
    records = [json.loads(line) for line in stream if line.endswith(b"\n")]
    problems = (record["problem"] for record in records if "problem" in record)
    return (
        tuple(Diagnostic(severity, name, None, message) for severity, name, message in problems),
        tuple(record["launch"] for record in records if "launch" in record),
    )
