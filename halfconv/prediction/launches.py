"""The launch at which a kernel is predicted: a recorded one, the file's own, or a stated or guessed one."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from halfconv.analysis.launches import Launched
from halfconv.analysis.relations import Dim3, Setting
from halfconv.analysis.typical import typical_launch, with_hints
from halfconv.attempt import Attempt
from halfconv.conversion import Conversion
from halfconv.diagnostics import Error, Span, Unsupported
from halfconv.host.own_launch import OwnLaunches
from halfconv.ir.types import Scalar, is_integer
from halfconv.lookup import find_kernel
from halfconv.models.records import Malformed, record_from


@dataclass(frozen=True)
class Sized:
    setting: Setting
    source: str  # "recorded", "file", "hints" or "guessed".
    shared_bytes: int | None = None  # Dynamic ones, if that is known.


@dataclass(frozen=True)
class Recorded:
    """A launch in the file of `run --profile`."""

    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    instructions: int
    arguments: tuple[int | None, ...] = ()
    shared_bytes: int | None = None


def read_recorded(path: str) -> list[Recorded]:
    """Those that executed the most, over all their repeats, come first."""
    try:
        launches = [record_from(Recorded, one) for one in json.loads(Path(path).read_bytes())["launches"]]
        if any(len(sizes) != 3 or min(sizes) < 1 for one in launches for sizes in (one.grid, one.block)):
            raise Malformed("`grid` and `block` must be three sizes")
    except OSError as error:
        raise Error("unreadable-input", Span(path), f"cannot read it: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, Malformed) as error:
        cause = error if isinstance(error, Malformed) else "it is not JSON with a list of `launches`"
        raise Error("bad-recording", Span(path), f"{cause}; make it with `halfconv run --profile`") from None
    repeats = Counter(launches)
    return sorted(repeats, key=lambda one: -one.instructions * repeats[one])


def named(attempts: Sequence[Attempt], name: str) -> Attempt | None:
    with suppress(Error):
        found = find_kernel(attempts, name)
        return next(
            one for one in attempts if one.planner is found.planner and one.kernel.home == found.kernel.home
        )
    return None


class Launches:
    def __init__(self, conversion: Conversion, recorded: Sequence[Recorded] = ()) -> None:
        self._conversion, self._recorded = conversion, dict[int, Recorded]()
        for launch in recorded:
            if attempt := named(conversion.attempts, launch.kernel):
                self._recorded.setdefault(id(attempt), launch)
        self._own: dict[int, OwnLaunches] = {}

    def of(self, attempt: Attempt) -> Sized:
        kernel, planner = attempt.kernel, attempt.planner
        assert planner
        if recorded := self._recorded.get(id(attempt)):
            return _as_recorded(attempt, recorded)
        own = self._own_launch(attempt)
        setting = with_hints(own or planner.launch, planner.function, kernel.hints)
        is_stated = kernel.hints.values or kernel.hints.geometry or kernel.hints.sizes
        source = "hints" if is_stated else "file" if own else "guessed"
        stated = kernel.hints.shared
        shared = int(kernel.hints.evaluate(stated, setting.values)) if stated else None
        return Sized(setting, source, shared)

    def _own_launch(self, attempt: Attempt) -> Setting | None:
        program, conversion = attempt.program, self._conversion
        if program.language != "cuda" or b"<<<" not in program.text.content:
            return None
        with suppress(Unsupported):
            if id(program) not in self._own:
                folders = next(unit.include_dirs for unit in conversion.units if unit.program is program)
                kernels = [one.kernel for one in conversion.attempts if one.program is program]
                self._own[id(program)] = OwnLaunches(program, folders, kernels, conversion.options)
            found = self._own[id(program)].of(attempt.kernel)
            return found[1] if found else None
        return None


def _as_recorded(attempt: Attempt, launch: Recorded) -> Sized:
    assert attempt.planner
    values = {
        symbol.name: value % (symbol.type.limits[1] + 1) if symbol.type.kind == "unsigned" else value
        for symbol, value in zip(attempt.kernel.parameters, launch.arguments, strict=False)
        if value is not None and isinstance(symbol.type, Scalar) and is_integer(symbol.type)
    }
    grid, block = _dim3(launch.grid), _dim3(launch.block)
    guessed = typical_launch(attempt.planner.function, attempt.kernel.hints, Launched((block,)))
    setting = replace(guessed, grid=grid, block=block, values={**guessed.values, **values})
    return Sized(setting, "recorded", launch.shared_bytes)


def _dim3(sizes: Sequence[int]) -> Dim3:
    return sizes[0], sizes[1], sizes[2]
