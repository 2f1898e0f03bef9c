"""The versions of one benchmark that are set side by side, each as a launch on the same data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from by_hand.launches import RIVALS
from workloads import BENCHMARKS, Case

import halfconv
from halfconv.devices.interface import Address, Launch, Outcome
from halfconv.devices.nvrtc import compile_ptx

HERE = Path(__file__).parent
TOLERANCE = 1e-2  # Against float: halfconv's default.
SAMPLE = 1 << 22  # Of a large result, at most about so many elements are compared.
FLOAT, TUNED, NAIVE, BASELINE = "float", "float, tuned", "naive half", "by hand"
DEFAULT, FAST, PYTORCH = "halfconv", "halfconv --fast-math", "PyTorch"
VERSIONS = FLOAT, TUNED, NAIVE, DEFAULT, FAST, BASELINE


@dataclass(frozen=True)
class Version:
    launch: Launch
    buffers: tuple[str, ...]  # Their names, in the launch's order.

    def results(self, outcome: Outcome, names: tuple[str, ...]) -> list[np.ndarray]:
        return [outcome.buffers[self.buffers.index(name)] for name in names]


@cache
def converted(name: str, arch: str, device: str, fast_math: bool) -> halfconv.Result:
    """Validated, so that what is counted is what a user would get."""
    path = HERE / "originals" / f"{name}.cu"
    return halfconv.convert(path.read_text(), path=path, arch=arch, device=device, fast_math=fast_math)


def builders(name: str, side: int, arch: str, device: str) -> dict[str, Callable[[], Version]]:
    case = BENCHMARKS[name].case(side)
    buffers = tuple(key for key, value in case.arguments.items() if isinstance(value, np.ndarray))

    def ours(fast_math: bool, is_converted: bool = True) -> Version:
        kernel = halfconv.load(converted(name, arch, device, fast_math), name, device)
        kernel = kernel if is_converted else kernel._original()
        launch, _ = kernel._launch(case.grid, case.block, list(case.arguments.values()), {})
        places = (value.buffer for value in launch.arguments if isinstance(value, Address))
        return Version(launch, tuple(key for _, key in sorted(zip(places, buffers, strict=True))))

    def theirs(role: str) -> Version:
        rivals = RIVALS[name](case.grid, case.block, case.arguments)
        entry = getattr(rivals, role)
        source = "".join((HERE / "by_hand" / file).read_text() for file in ("common.cuh", f"{name}.cu"))
        module = compile_ptx(source, arch=arch, names=[entry.name])
        halves = () if role == "tuned" else set(buffers) - set(rivals.stay_float)
        arrays = tuple(case.arguments[key].astype("f2" if key in halves else "f4") for key in buffers)
        geometry, values = (entry.grid, entry.block), _arguments(case, buffers)
        name_in_ptx = module.names[entry.name]
        launch = Launch(module.ptx, name_in_ptx, *geometry, values, arrays, shared_bytes=entry.shared_bytes)
        return Version(launch, buffers)

    found = {FLOAT: lambda: ours(True, False), DEFAULT: lambda: ours(False), FAST: lambda: ours(True)}
    if name in RIVALS:
        found |= {TUNED: lambda: theirs("tuned"), NAIVE: lambda: theirs("naive")}
        found |= {BASELINE: lambda: theirs("baseline")}
    return {version: found[version] for version in VERSIONS if version in found}


def _arguments(case: Case, buffers: tuple[str, ...]) -> tuple[Address | np.generic, ...]:
    return tuple(
        Address(buffers.index(key))
        if key in buffers
        else (np.int32 if type(value) is int else np.float32)(value)
        for key, value in case.arguments.items()
    )


def distance(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    """The worst relative L2 of any buffer; infinite if either holds a NaN or an infinity."""
    errors = []
    for pair in zip(expected, actual, strict=True):
        want, got = (values[:: values.size // SAMPLE | 1].astype(np.float64) for values in pair)
        errors.append(math.sqrt(np.square(got - want).sum() / np.square(want).sum()))
    return max(errors) if np.isfinite(errors).all() else math.inf
