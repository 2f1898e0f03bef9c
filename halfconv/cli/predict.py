"""`halfconv predict IN`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from halfconv.attempt import Attempt
from halfconv.cli.costs import launch_as_json, said_of_launch
from halfconv.cli.output import as_json, check_report_path, write_all
from halfconv.cli.predictions import gpu_as_json, said_of_gpu
from halfconv.conversion import convert_sources
from halfconv.devices.names import short_name
from halfconv.diagnostics import Diagnostic, Error, Span, Unsupported, as_refusal, listed
from halfconv.estimates import WORTHWHILE
from halfconv.limits import budget
from halfconv.models.counters import Counted, read_counters
from halfconv.models.profile import Profile
from halfconv.models.profiles import load_profile, profile_names, user_folder
from halfconv.plan import Options
from halfconv.prediction.features import Features, KernelFeatures
from halfconv.prediction.forecast import Version, profiled, versions
from halfconv.prediction.launches import Launches, named, read_recorded
from halfconv.project import Source
from halfconv.report import FORMAT

Row = dict[str, Any]

_SOURCES = {
    "recorded": "as recorded",
    "file": "from the file's own launch, as far as its constants tell",
    "hints": "from hints",
    "guessed": "a guess; state yours with `#pragma halfconv value(...)`",
}
_METHODS = {
    "counted": "counted on the CPU device",
    "sampled": "counted in sampled blocks on the CPU device",
    "extrapolated": "counted in the start of sampled blocks on the CPU device",
    "estimated": "estimated from the source",
}
_RELEVANT = ("missing-header", "missing-macro", "does-not-compile")  # Of a conversion's diagnostics.


@dataclass(frozen=True)
class Request:
    sources: Sequence[Source]
    options: Options
    gpus: Sequence[str]
    recorded: str | None
    counters: Sequence[str]
    times: Mapping[str, float]  # By kernel. An empty name stands for the only one.
    sweeps: bool


def predict(request: Request, report: str | None) -> None:
    given = *(source.path for source in request.sources), request.recorded, *request.counters, *request.gpus
    check_report_path(report, *given)
    predictor, rows = _Predictor(request), list[Row]()
    stream = sys.stderr if report == "-" else sys.stdout
    for row, lines in predictor.of_sources() if request.sources else predictor.of_counters():
        rows.append(row)
        print("\n".join(lines), end="\n\n", file=stream, flush=True)
    if report:
        inputs, first = [source.path for source in request.sources], predictor.profiles[0]
        head = {"format": FORMAT, "inputs": inputs, "gpu": first.name, "profile": first.source}
        write_all({report: as_json(head | {"kernels": rows})})


def _warn(name: str, span: Span | None, message: str) -> None:
    print(Diagnostic("warning", name, span, message), file=sys.stderr)


class _Predictor:
    def __init__(self, request: Request) -> None:
        self.request = request
        names = request.gpus or sorted(path.stem for path in user_folder().glob("*.json")) or profile_names()
        self.profiles: list[Profile] = [load_profile(name) for name in names]
        if (request.times or request.counters) and len(self.profiles) > 1:
            raise Error("bad-option", None, "a measurement is of one GPU; name it, once, with --gpu")
        self.counted: dict[str, Counted] = {}  # The longest launch of each kernel.
        launches = read_counters(*map(Path, request.counters)) if request.counters else []
        for one in sorted(launches, key=lambda one: -one.work.instructions):
            self.counted.setdefault(short_name(one.kernel), one)

    def of_counters(self) -> Iterator[tuple[Row, list[str]]]:
        times = self._times(list(self.counted))
        for name, counted in sorted(self.counted.items()):
            version = profiled(counted, times.get(name))
            row, lines = self._tables([(version, None)])
            yield {"name": name, **row}, [f"kernel {name}, as the profiler counted it", *lines]

    def of_sources(self) -> Iterator[tuple[Row, list[str]]]:
        request = self.request
        recorded = read_recorded(request.recorded) if request.recorded else []
        conversion = convert_sources(request.sources, request.options)
        for diagnostic in (one for one in conversion.diagnostics if one.name in _RELEVANT):
            print(diagnostic, file=sys.stderr)
        attempts, launches = conversion.attempts, Launches(conversion, recorded)
        if not attempts:
            _warn("no-kernels", Span(request.sources[0].path), "the file defines no kernel")
        times = self._times([one.kernel.label for one in attempts])
        counted = {id(named(attempts, name)): one for name, one in self.counted.items()}
        for attempt in attempts:
            kernel = attempt.kernel
            row: Row = {"name": kernel.name, "label": kernel.label, "file": kernel.span.file}
            row |= {"line": kernel.span.line, "status": "converted" if attempt.emitted else "kept"}
            row["reason"] = attempt.refusal.reason if attempt.refusal else None
            heading = f"{kernel.span}: kernel {kernel.label}"
            if self.counted and id(attempt) not in counted:
                _warn("not-measured", kernel.span, f"the counters have no {kernel.label}; profile it too")
            try:
                with budget(kernel.span):
                    found, lines = self._kernel(
                        attempt, launches, times.get(kernel.label), counted.get(id(attempt))
                    )
            except Error:
                raise
            except Exception as cause:
                reason = as_refusal(cause, kernel.span).reason
                _warn("not-predicted", kernel.span, f"{kernel.label} cannot be predicted: {reason}")
                found, lines = {"original": None, "converted": None, "reason": reason}, ["  not predicted"]
            yield row | found, [heading, *lines]

    def _times(self, names: Sequence[str]) -> dict[str, float]:
        times = self.request.times
        if "" in times and len(names) != 1:
            raise Error("bad-option", None, "say which kernel the time is of, as in --time NAME=SECONDS")
        if unknown := times.keys() - {"", *names}:
            raise Error(
                "unknown-kernel", None, f"there is no kernel {min(unknown)}, only {listed(list(names))}"
            )
        return {name or names[0]: seconds for name, seconds in times.items()}

    def _kernel(
        self, attempt: Attempt, launches: Launches, seconds: float | None, counted: Counted | None
    ) -> tuple[Row, list[str]]:
        if not attempt.planner:
            raise attempt.refusal or Unsupported("it was not read", attempt.kernel.span)
        kernel, sized = attempt.kernel, launches.of(attempt)
        if self.request.recorded and sized.source != "recorded":
            _warn(
                "not-measured", kernel.span, f"the recorded run never launched {kernel.label}; run it on more"
            )
        both = KernelFeatures(attempt, sized)
        features = {"original": both.original, "converted": both.converted}
        works = both.original.work, both.converted.work
        row, table = self._tables([versions(*works, one, seconds, counted) for one in self.profiles])
        lines = [f"  at {said_of_launch(sized.setting)}: {_SOURCES[sized.source]}"]
        if counted:
            lines.append(f"  scaled to the {counted.work.blocks:,} blocks that the profiler counted")
        if attempt.refusal:
            lines.append(f"  it is kept, because {attempt.refusal.reason}")
        lines += (f"  {name}: {_said_of_features(one)}" for name, one in features.items())
        if attempt.emitted and row["speedup"] < WORTHWHILE:
            why = f"{row['speedup']:.2f}x the original's speed on {self.profiles[0].name}"
            _warn(
                "no-gain",
                kernel.span,
                f"converting {kernel.label} will not pay: it is predicted to have {why}",
            )
        row["launch"] = launch_as_json(sized.setting) | {"source": sized.source}
        row["features"] = {name: _features_as_json(one) for name, one in features.items()}
        return row, [*lines, *table]

    def _tables(self, pairs: Sequence[tuple[Version, Version | None]]) -> tuple[Row, list[str]]:
        each = zip(self.profiles, pairs, strict=True)
        gpus = [gpu_as_json(profile, *pair, self.request.sweeps) for profile, pair in each]
        return gpus[0] | {"gpus": gpus}, [line for gpu in gpus for line in said_of_gpu(gpu)]


def _said_of_features(features: Features) -> str:
    said = f"{features.entry}, " * bool(features.entry) + _METHODS[features.method]
    said += f" ({features.reason})" * bool(features.reason)
    return said + "; data decides some of its work, and the data is a guess" * (not features.is_exact)


def _features_as_json(features: Features) -> Row:
    counts = {name: value for name, value in asdict(features.work).items() if value is not None}
    return {"entry": features.entry, "method": features.method, "exact": features.is_exact, **counts}
