"""One kernel with the user's own arrays, as the search sees it."""

import hashlib
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from halfconv.analysis.launches import Launched, launches_of
from halfconv.analysis.relations import Setting
from halfconv.analysis.typical import typical_launch
from halfconv.check import measure
from halfconv.choices import Choices
from halfconv.conversion import Conversion, convert_sources
from halfconv.diagnostics import Error, Span, listed
from halfconv.ir.nodes import Symbol
from halfconv.ir.types import Pointer, is_floating, is_integer
from halfconv.loaded import LoadedKernel
from halfconv.models.transfers import Way, assumed_ways
from halfconv.plan import Options
from halfconv.plan_file import subjects_of
from halfconv.project import Source
from halfconv.tune.forecasts import KernelTimes
from halfconv.tune.groups import Group, joined
from halfconv.tune.quality import Metric, Results, histograms
from halfconv.tune.subject import Forecast, Verdict

REPEATS = 10


@dataclass(frozen=True)
class _Call:
    launch: Setting
    arguments: dict[str, Any]  # In the kernel's order.


class KernelFile:
    """The file, read. Raises Error unless `options` pick one kernel of it."""

    def __init__(self, sources: Sequence[Source], options: Options) -> None:
        self.sources, self.options = sources, options
        self.plain = self.converted(Choices("half", (), ()))
        if len(attempts := self.plain.attempts) != 1:
            names = listed([one.kernel.label for one in attempts]) or "none"
            raise Error(
                "bad-option", None, f"--input is for one kernel, and there are {names}; pick with --kernel"
            )
        self.attempt, self.kernel = attempts[0], attempts[0].kernel
        if not self.kernel.function:
            assert self.kernel.refusal
            raise Error("cannot-load", self.kernel.span, f"{self.kernel.name}: {self.kernel.refusal.reason}")

    def converted(self, choices: Choices) -> Conversion:
        return convert_sources(self.sources, replace(self.options, storage=choices.storage, choices=choices))

    def call(self, words: Sequence[str]) -> _Call:
        """Each word is `NAME=FILE.npy` or `NAME=NUMBER`."""
        kernel, given = self.kernel, dict(word.partition("=")[::2] for word in words)
        assert kernel.function
        names = [one.name for one in kernel.parameters]
        for name in sorted(given.keys() - set(names)):
            raise Error("bad-option", None, f"{kernel.name} has no parameter {name}; it has {listed(names)}")
        arguments = {one.name: self._value(one, given.get(one.name)) for one in kernel.parameters}
        sizes = tuple((one.name, arguments[one.name]) for one in kernel.parameters if is_integer(one.type))
        blocks = launches_of(self.attempt.program, kernel).blocks
        hints = replace(kernel.hints, values={})
        launch = typical_launch(kernel.function, hints, Launched(blocks, sizes))
        return _Call(replace(launch, values={**launch.values, **dict(sizes)}), arguments)

    def _value(self, parameter: Symbol, text: str | None) -> Any:
        hints, name = self.kernel.hints, parameter.name
        is_buffer = isinstance(parameter.type, Pointer) and parameter.space != "shared"
        if text is None and name in hints.values:
            text = str(hints.evaluate(hints.values[name], {}))
        if text is None:
            raise Error(
                "bad-option",
                None,
                f"{name} has no value; add --input {name}={'FILE.npy' if is_buffer else 'NUMBER'}",
            )
        try:
            if is_buffer:
                return np.ascontiguousarray(np.load(text))
            return float(text) if is_floating(parameter.type) else int(text, 0)
        except (OSError, ValueError, EOFError) as error:
            raise Error(
                "unreadable-input", Span(text) if is_buffer else None, f"cannot read {name}: {error}"
            ) from None


class Arrays:
    def __init__(self, file: KernelFile, input_sets: Sequence[Sequence[str]], metric: Metric) -> None:
        self._file, self._metric, self._name = file, metric, file.kernel.name
        self._calls = [file.call(words) for words in input_sets]
        self._converted = lru_cache(maxsize=4)(file.converted)
        self._original = LoadedKernel(file.plain, file.kernel.label, file.options.device)
        try:
            self._expected = [self._results(self._original, call) for call in self._calls]
        except (TypeError, ValueError) as error:
            raise Error("bad-option", None, f"an input does not suit {self._name}: {error}") from None
        self._times = KernelTimes(
            {self._name: [call.launch for call in self._calls]}, file.options.profile.hardware
        )
        self.groups: Sequence[Group] = joined(
            [one for pair in zip(self._calls, self._expected, strict=True) for one in self._groups(*pair)]
        )
        # The copies are the user's to write, so they take the plainest way.
        ways = file.options.profile.transfers or assumed_ways()
        self.ways: Sequence[Way] = [one for one in ways if one.method in ("plain", "loop")]

    def _groups(self, call: _Call, expected: Results) -> list[Group]:
        groups = []
        for name, before in call.arguments.items():
            if isinstance(before, np.ndarray) and before.dtype in (measure.FLOAT, measure.DOUBLE):
                after = expected.arrays.get(name)
                each = [before] if after is None else [before, after]
                seen = measure.joined(measure.scan_of(one.tobytes(), one.dtype) for one in each)
                ends = None if seen.low is None or seen.high is None else (seen.low, seen.high)
                copies = (before.nbytes,), (before.nbytes,) * (after is not None)
                passed = (name,), (f"{self._name}.{name}",)
                groups.append(
                    Group(
                        *passed, "float" if before.itemsize == 4 else "double", before.nbytes, ends, *copies
                    )
                )
        return groups

    @property
    def obstacle(self) -> str | None:
        results = [values for one in self._expected for values in one.arrays.values()]
        if not results:
            return "the kernel changes none of its arrays"
        return (
            None
            if any(np.isfinite(one).any() for one in results)
            else "its results are not finite already in float"
        )

    @property
    def non_finite(self) -> list[str]:
        return sorted(
            {
                name
                for one in self._expected
                for name, values in one.arrays.items()
                if not np.isfinite(values).all()
            }
        )

    @cached_property
    def measured(self) -> float | None:
        return self._seconds(self._original, None)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for value in (value for call in self._calls for value in call.arguments.values()):
            digest.update(np.asarray(value).tobytes())
        given = self._file.sources, self._file.options, self._metric.fingerprint, self._original.device.name
        return repr((subjects_of(self._file.plain.units), given, digest.hexdigest()))

    def forecast(self, choices: Choices | None) -> Forecast:
        (attempt,) = (self._converted(choices) if choices else self._file.plain).attempts
        pins = attempt.planner.pins if attempt.planner else {}
        return Forecast(
            self._times.of([attempt], launched=False),
            frozenset(attempt.plan.narrowed if attempt.plan and attempt.emitted else ()),
            frozenset([self._name] if attempt.emitted else []),
            {buffer.name: pin.reason for buffer, pin in pins.items()},
        )

    def run(self, choices: Choices) -> Verdict:
        try:
            kernel = LoadedKernel(
                self._converted(choices), self._file.kernel.label, self._file.options.device
            )
            error = 0.0
            for call, want in zip(self._calls, self._expected, strict=True):
                got = self._results(kernel, call, want.arrays)
                error = max(error, self._metric.error(want, got))
            return Verdict(error, "", self._seconds(kernel, choices), histograms(want, got))
        except Error as failure:
            if failure.diagnostic.name not in ("kernel-fault", "cannot-load"):
                raise
            return Verdict(math.inf, failure.diagnostic.message)

    def _results(self, kernel: LoadedKernel, call: _Call, wanted: Mapping[str, Any] | None = None) -> Results:
        """The arrays that are `wanted`, or else those that have changed."""
        after = {
            name: np.copy(one) if isinstance(one, np.ndarray) else one for name, one in call.arguments.items()
        }
        assert call.launch.grid
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            kernel.run(
                call.launch.grid, call.launch.block, list(after.values()), shared_bytes=self._shared(call)
            )
        arrays = {name: one for name, one in after.items() if isinstance(one, np.ndarray)}
        changed = (name for name in arrays if arrays[name].tobytes() != call.arguments[name].tobytes())
        return Results({name: arrays[name].ravel() for name in (changed if wanted is None else wanted)})

    def _shared(self, call: _Call) -> int:
        hints = self._file.kernel.hints
        return int(hints.evaluate(hints.shared, call.launch.values)) if hints.shared else 0

    def _seconds(self, kernel: LoadedKernel, choices: Choices | None) -> float | None:
        if not kernel.is_opencl and kernel.device.kind != "gpu":
            return None
        chosen = choices.buffers if choices else [group.wide for group in self.groups]
        total = sum(
            group.transfer_seconds(one, self.ways) for group, one in zip(self.groups, chosen, strict=True)
        )
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            for call in self._calls:
                assert call.launch.grid
                settings = {"repeats": REPEATS, "shared_bytes": self._shared(call)}
                total += kernel.seconds(
                    call.launch.grid, call.launch.block, list(call.arguments.values()), settings
                )
        return total
