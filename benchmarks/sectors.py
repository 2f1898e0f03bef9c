"""Compares estimated sectors with the CPU device's counts, at a ragged launch and at an even one.

It exits with 1 if an estimate that needed no guess is more than 5% off.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import halfconv
from halfconv.analysis.cost import Cost, estimate
from halfconv.analysis.launches import launches_of
from halfconv.analysis.relations import Setting
from halfconv.analysis.typical import typical_launch
from halfconv.attempt import Attempt
from halfconv.conversion import Conversion
from halfconv.diagnostics import Error
from halfconv.estimates import converted_cost
from halfconv.ir.types import Pointer, is_floating
from halfconv.loaded import LoadedKernel
from halfconv.passes.pipeline import run_passes
from halfconv.validate.arrays import dtype_of

KERNELS = Path(__file__).parents[1] / "kernels"
TOLERANCE = 0.05
MOST_REQUESTS = 100_000  # Warp-wide accesses in a launch. The device counts them slowly.
ADDRESSES = 1 << 44  # The estimate gives each buffer this many.


@dataclass(frozen=True)
class Comparison:
    name: str
    launch: Setting
    cost: Cost
    counted: int

    @property
    def error(self) -> float:
        return (self.cost.sectors - self.counted) / max(self.counted, 1)

    def __str__(self) -> str:
        figures = f"{self.cost.sectors:12,}{self.counted:12,}{self.error:9.1%}"
        note = " MISSED" * (abs(self.error) > TOLERANCE) if self.cost.exact else " (a guess)"
        return f"{self.name:26}{figures}  {self.launch.grid} by {self.launch.block}{note}"


def launches(attempt: Attempt, most: int) -> Iterator[Setting]:
    """The typical launch, with its sizes cut down until the device can count it."""
    function, hints = attempt.kernel.function, attempt.kernel.hints
    launched = launches_of(attempt.program, attempt.kernel)
    typical = typical_launch(function, hints, launched)
    for less in (5, 0):
        for size in (1 << power for power in (22, 20, 18, 16, 14, 12, 10, 9, 8, 7, 6, 5)):
            values = {name: min(value, size) - less * (value > 32) for name, value in typical.values.items()}
            launch = typical_launch(function, hints, replace(launched, values=tuple(values.items())))
            if sum(share.requests for share in estimate(function, launch).shares) <= most:
                break
        yield launch


def counted(conversion: Conversion, attempt: Attempt, launch: Setting, converted: bool) -> int:
    shares = estimate(attempt.kernel.function, launch).shares
    if sum(share.requests for share in shares) > 100 * MOST_REQUESTS:
        raise ValueError("it is too large to count; reduce its sizes with -D")
    arguments = []
    for symbol in attempt.kernel.parameters:
        if isinstance(symbol.type, Pointer):
            # A sample may miss the last element.
            end = max((one.extent[1] % ADDRESSES for one in shares if one.buffer == symbol.name), default=0)
            dtype = np.dtype(dtype_of(symbol.type))
            arguments.append(np.ones((min(end, 1 << 28) // dtype.itemsize // 2048 + 8) * 4096, dtype))
        else:
            arguments.append(1.0 if is_floating(symbol.type) else launch.values.get(symbol.name, 0))
    kernel = LoadedKernel(conversion, attempt.kernel.name, "cpu", converted)
    return kernel.run(
        launch.grid, launch.block, arguments, count=True, shared_bytes=16384
    ).counts.global_sectors


def comparisons(
    conversion: Conversion, attempt: Attempt, converted: bool = False, most: int = MOST_REQUESTS
) -> Iterator[Comparison]:
    function, planner, plan = attempt.kernel.function, attempt.planner, attempt.plan
    if not function or (converted and not attempt.emitted):
        return
    entries = converted and run_passes(function, plan, planner.stated)
    for launch in launches(attempt, most):
        cost = converted_cost(planner, plan, entries, launch) if converted else estimate(function, launch)
        yield Comparison(attempt.kernel.name, launch, cost, counted(conversion, attempt, launch, converted))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=sorted(KERNELS.glob("*.cu")))
    parser.add_argument("-D", dest="defines", action="append", default=[], metavar="NAME[=VALUE]")
    parser.add_argument("-I", dest="include_dirs", action="append", default=[], metavar="FOLDER")
    parser.add_argument(
        "--converted", choices=("half", "float"), help="compare the conversion to this storage"
    )
    given = parser.parse_args()
    options = {"storage": "float", "arith": "float"} if given.converted == "float" else {}
    options |= {"defines": given.defines, "include_dirs": given.include_dirs}
    options |= {} if given.converted else {"memory": "never", "pack": "never"}
    errors: list[float] = []
    print(f"{'kernel':26}{'estimated':>12}{'counted':>12}{'error':>9}  launch")
    for path in given.files:
        conversion = halfconv.convert(
            path.read_text("latin-1"), path=path, check=False, **options
        )._conversion
        for attempt in conversion.attempts:
            try:
                for one in comparisons(conversion, attempt, bool(given.converted)):
                    errors += [abs(one.error)] * one.cost.exact
                    print(one)
            except (Error, TypeError, ValueError) as error:
                print(f"{attempt.kernel.name:26}not run: {error}")
    worst, within = max(errors, default=0), sum(error <= TOLERANCE for error in errors)
    print(f"Of {len(errors)} estimates with no guess, {within} are within 5%. The worst is {worst:.1%} off.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
