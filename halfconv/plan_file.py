"""The file that `tune` writes and `--plan` replays, and the test of whether it still fits the source."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any

from halfconv.choices import MOST_EXPONENT, Choices
from halfconv.diagnostics import Error, Span, listed
from halfconv.frontend.units import Unit
from halfconv.models.records import Malformed, record_from
from halfconv.plan import Options
from halfconv.project import Source

FORMAT = 1
_TOKEN = re.compile(rb'"(?:\\.|[^"\\\n])*"|[\w.]+|\S')


@dataclass(frozen=True)
class Settings:
    """The options of the conversion that was measured."""

    pack: str = "auto"
    memory: str = "auto"
    fast_math: bool = False
    narrow_double: bool = False
    tolerance: float = 1e-2
    arch: str | None = None
    gpu: str | None = None


@dataclass(frozen=True)
class Subject:
    """One thing that the plan was made for."""

    name: str
    digest: str


@dataclass(frozen=True)
class PlanFile:
    choices: Choices
    settings: Settings
    subjects: tuple[Subject, ...]
    defines: tuple[str, ...] = ()

    def applied_to(self, options: Options) -> Options:
        return replace(options, **vars(self.settings), storage=self.choices.storage, choices=self.choices)

    def as_json(self) -> bytes:
        """Without what is at its default, and with a line for each buffer, kernel and subject."""

        def lines(records: Sequence[Any]) -> str:
            return "[" + ",".join(f"\n      {json.dumps(_stated(one))}" for one in records) + "\n    ]"

        parts = (
            f'"format": {FORMAT}',
            f'"choices": {{\n    "storage": "{self.choices.storage}",\n'
            f'    "buffers": {lines(self.choices.buffers)},\n'
            f'    "kernels": {lines(self.choices.kernels)}\n  }}',
            f'"settings": {json.dumps(_stated(self.settings))}',
            f'"defines": {json.dumps(self.defines)}',
            f'"subjects": {lines(self.subjects)}'.replace("\n  ", "\n"),
        )
        return ("{\n  " + ",\n  ".join(parts) + "\n}\n").encode()


def _stated(record: Any) -> dict[str, Any]:
    pairs = ((field, getattr(record, field.name)) for field in fields(record))
    return {field.name: value for field, value in pairs if field.default is MISSING or value != field.default}


def plan_of(options: Options, sources: Sequence[Source], units: Sequence[Unit]) -> PlanFile:
    assert options.choices
    settings = Settings(**{field.name: getattr(options, field.name) for field in fields(Settings)})
    return PlanFile(options.choices, settings, subjects_of(units), _defines(sources))


def read_plan(path: str) -> PlanFile:
    try:
        data = json.loads(Path(path).read_bytes())
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise Malformed(f"its `format` is not {FORMAT}, the only one that this version reads")
        plan = record_from(PlanFile, data)
        _check(plan.choices)
    except OSError as error:
        raise Error("unreadable-input", Span(path), f"cannot read the plan: {error.strerror}") from None
    except (ValueError, Malformed) as error:
        cause = error if isinstance(error, Malformed) else "it is not JSON"
        raise Error("bad-plan", Span(path), f"{cause}; correct it, or run `halfconv tune` again") from None
    return plan


def _check(choices: Choices) -> None:
    counts = Counter(path for one in choices.buffers for path in set(one.parameters))
    for path in (path for path, count in counts.items() if count > 1):
        raise Malformed(f"{path} has two lines, and a parameter has one format")
    for one in choices.buffers:
        name = listed(list(one.names))
        if one.format not in (one.original, choices.storage):
            raise Malformed(f"the format of {name} must be {one.original} or {choices.storage}")
        if abs(one.exponent) > MOST_EXPONENT or (one.exponent and one.original != "float"):
            raise Malformed(f"{name} cannot have the exponent {one.exponent}")
        if one.range and (len(one.range) != 2 or one.range[0] > one.range[1]):
            raise Malformed(f"the range of {name} must be its least and its greatest value")
    for kernel in (one for one in choices.kernels if one.width not in (None, 1, 2, 4, 8)):
        raise Malformed(f"the width of {kernel.name} must be 1, 2, 4 or 8")


def check_fresh(plan: PlanFile, path: str, sources: Sequence[Source], units: Sequence[Unit]) -> None:
    """Raises Error, which names the most particular thing that has changed."""
    then, now = ({one.name: one.digest for one in each} for each in (plan.subjects, subjects_of(units)))
    causes = [
        f"{name} {'is new' if name not in then else 'is gone' if name not in now else 'has changed'}"
        for name in dict.fromkeys((*now, *then))
        if then.get(name) != now.get(name)
    ]
    # A build adds definitions of its own, such as NDEBUG, which the program may never name.
    codes = [text.code for unit in units for text in unit.texts.values()]
    given = _defines(sources)
    codes += (os.fsencode(one.partition("=")[2]) for one in (*given, *plan.defines))
    words = {os.fsdecode(word) for code in codes for word in re.findall(rb"\w+", code)}
    if any(re.split("[=(]", one)[0] in words for one in set(given) ^ set(plan.defines)):
        was, is_ = (" ".join(f"-D{one}" for one in each) or "no -D" for each in (plan.defines, given))
        causes.insert(0, f"it was tuned with {was}, and this has {is_}")
    if causes:
        raise Error("stale-plan", Span(path), f"the plan is stale: {causes[0]}; run `halfconv tune` again")
    names = {kernel.name for unit in units if unit.program for kernel in unit.program.kernels}
    for kernel in (one for one in plan.choices.kernels if one.name not in names):
        raise Error("bad-plan", Span(path), f"there is no kernel {kernel.name}; correct the plan")


def subjects_of(units: Sequence[Unit]) -> tuple[Subject, ...]:
    """Each kernel with its hints, and each file. The host code counts, because it makes the data."""
    found: dict[str, str] = {}
    for program in (unit.program for unit in units if unit.program):
        for kernel in program.kernels:
            code = program.text_of(kernel.place.file).code[kernel.place.start : kernel.place.end]
            hints = re.sub(r", span=Span\(.*?column=\w+\)", "", repr(replace(kernel.hints, keep=set())))
            found[f"the kernel {kernel.label}"] = digest_of(
                code + f"{hints}{sorted(kernel.hints.keep)}".encode()
            )
    files: dict[str, list[str]] = {}  # By name alone, so that a tree may move.
    for file, text in dict(item for unit in units for item in unit.texts.items()).items():
        name = "the source" if len(units) == 1 and file == units[0].file else os.path.basename(file)
        files.setdefault(name, []).append(digest_of(text.code))
    found |= {name: " ".join(sorted(digests)) for name, digests in sorted(files.items())}
    return tuple(Subject(*pair) for pair in found.items())


def digest_of(code: bytes) -> str:
    """Of its tokens, so that layout and line endings do not count."""
    return hashlib.sha256(b" ".join(_TOKEN.findall(code))).hexdigest()[:16]


def _defines(sources: Sequence[Source]) -> tuple[str, ...]:
    return tuple(sorted({define for source in sources for define in source.defines}))
