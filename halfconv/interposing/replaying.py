"""Converts the sources that a program builds as a plan says, if they are those that it was made for."""

import json
import os
import re
from functools import cache as once
from pathlib import Path

from halfconv.devices import cache
from halfconv.diagnostics import Error
from halfconv.files import cache_path
from halfconv.interposing.answers import Answer, answer_of
from halfconv.interposing.sources import Build
from halfconv.plan import Options
from halfconv.plan_file import PlanFile, Subject


@once
def converter_stamp() -> str:
    """Changes whenever halfconv's own files do."""
    files = (one for one in Path(__file__).parents[1].rglob("*.*") if one.suffix != ".pyc")
    return str(max(one.stat().st_mtime_ns for one in files))


class Replay:
    def __init__(self, plan: PlanFile) -> None:
        self._plan, self._options = plan, plan.applied_to(Options())
        self.causes: dict[Build, str] = {}  # Why a source that has the plan's kernels was left as it is.

    def answer(self, build: Build) -> Answer | None:
        plan = self._plan
        if not plan.choices.kernels:
            return None
        path = cache_path("answers", converter_stamp(), repr(plan), repr(build))
        if stored := cache.read(path):
            content, launchers = json.loads(stored)
            return Answer(os.fsencode(content), launchers)
        try:
            conversion = build.converted(self._options, plan.choices)
        except Error:
            return None
        if (subject := build.subject(conversion)) not in plan.subjects:
            if any(plan.choices.of_kernel(one.kernel.name) for one in conversion.attempts):
                self.causes[build] = self._cause(subject)
            return None
        found = answer_of(conversion, plan.choices)
        # A header may change, and the key does not hold it.
        if found and not re.search(rb"include\b", build.text + os.fsencode(build.options)):
            cache.write(path, json.dumps([os.fsdecode(found.content), found.launchers]).encode())
        return found

    def _cause(self, subject: Subject) -> str:
        if any(one.digest.split()[:1] == subject.digest.split()[:1] for one in self._plan.subjects):
            return f"the build options of {subject.name} have changed"
        return f"the source of {subject.name} has changed"
