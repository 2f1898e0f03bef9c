"""Lays out the charts, in the coordinates of their SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from halfconv.analysis.cost import Cost
from halfconv.models.hardware import Hardware
from halfconv.models.work import WARP
from halfconv.page.kernels import KernelView
from halfconv.validate.histogram import LEAST_EXPONENT, PER_DECADE

LEFT, RIGHT, TOP, BOTTOM = 62, 540, 16, 262
_MOST_TICKS, _LETTER = 8, 6  # The second is a width.
_PRODUCTS_IN_MMA = 2048


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[tuple[float, str]]  # A value and its label, from the least to the greatest.
    start: float
    end: float
    is_logarithmic: bool = True

    def at(self, value: float) -> float:
        """What is beyond an end stands at that end."""
        low, high = self.ticks[0][0], self.ticks[-1][0]
        scale = math.log if self.is_logarithmic else float
        share = (scale(min(max(value, low), high)) - scale(low)) / (scale(high) - scale(low))
        return round(self.start + share * (self.end - self.start), 1)


class Point(NamedTuple):
    x: float
    y: float
    style: str
    label: str
    tip: str


@dataclass
class Plot:
    x: Axis
    y: Axis
    lines: list[tuple[str, str, list[tuple[float, float]]]] = field(default_factory=list)  # Style and label.
    points: list[Point] = field(default_factory=list)

    @property
    def named(self) -> list[Point]:
        """Those whose labels have room. What was chosen comes first."""
        found: list[Point] = []
        for point in sorted(
            (one for one in self.points if one.label), key=lambda one: one.style != "converted"
        ):
            gaps = (
                (self.x.at(one.x) - self.x.at(point.x), self.y.at(one.y) - self.y.at(point.y), one)
                for one in found
            )
            if all(
                abs(up) > _LETTER * 2
                or abs(across) > _LETTER * (2 + len(max(one.label, point.label, key=len)))
                for across, up, one in gaps
            ):
                found.append(point)
        return found


def _decades(values: Iterable[float]) -> list[tuple[float, str]]:
    exponents = [math.log10(one) for one in values]
    low, high = math.floor(min(exponents) - 0.1), math.ceil(max(exponents) + 0.1)
    step = math.ceil((high - low) / _MOST_TICKS)
    powers = range(low, high + step, step)
    return [(10.0**power, f"{10.0**power:g}" if abs(power) < 4 else f"1e{power}") for power in powers]


def _operations(cost: Cost) -> float:
    work = cost.work
    return WARP * (work.single + work.double + work.special + work.half + 2 * work.half2)


def roofline(views: Sequence[KernelView], gpu: Hardware) -> Plot | None:
    """Both versions of a kernel are credited with the original's operations, so that higher is faster."""
    issued = WARP * gpu.multiprocessors * gpu.core_mhz / 1e3  # In billions a second, at one a cycle.
    peaks = {"float": issued / gpu.single_cycles, "half2": 2 * issued / gpu.half2_cycles}
    bandwidth, tracks = gpu.dram_bytes_per_second / 1e9, list[list[Point]]()
    for view in views:
        if not view.before or not (operations := _operations(view.before)):
            continue
        if view.after and view.attempt.plan and view.attempt.plan.mapping == "tensor":
            peaks["tensor cores"] = _PRODUCTS_IN_MMA * issued / WARP / gpu.mma_cycles
        name, track = view.attempt.kernel.label, list[Point]()
        for style, cost in (("original", view.before), ("converted", view.after)):
            if cost and cost.dram_bytes:
                x, y = operations / cost.dram_bytes, operations / cost.seconds / 1e9
                track.append(Point(x, y, style, "", f"{name}, {style}: bound by {cost.bound}"))
        tracks += [[*track[:-1], track[-1]._replace(label=name)]] if track else []
    points = [point for track in tracks for point in track]
    if not points:
        return None
    across = _decades([*(one.x for one in points), *(2 * peak / bandwidth for peak in peaks.values())])
    up = _decades([*(one.y for one in points), *peaks.values(), across[0][0] * bandwidth])
    x_title, y_title = "operations for each byte of DRAM", "billions of operations a second"
    plot = Plot(Axis(x_title, across, LEFT, RIGHT), Axis(y_title, up, BOTTOM, TOP), points=points)
    least, greatest = across[0][0], across[-1][0]
    for name, peak in peaks.items():
        plot.lines.append(
            ("roof", name, [(least, least * bandwidth), (peak / bandwidth, peak), (greatest, peak)])
        )
    plot.lines += [("track", "", [(one.x, one.y) for one in track]) for track in tracks]
    return plot


def trade_off(tuning: Mapping[str, Any]) -> Plot | None:
    """An error of zero stands at the left edge, and one that is not finite at the right."""
    trials, tolerance, original = tuning["trials"], tuning["tolerance"], tuning["original_seconds"]
    if not trials:
        return None
    points = [Point(0, 1, "original", "original", "the original")]
    for number, trial in enumerate(trials, 1):
        style = "converted" if trial == tuning["winner"] else "passed" if trial["passed"] else "failed"
        error = math.inf if trial["error"] is None else trial["error"]
        points.append(Point(error, original / trial["seconds"], style, str(number), trial["summary"]))
    errors = [one for one in (tolerance, *(point.x for point in points)) if 0 < one < math.inf] or [1e-2]
    across = _decades([min(errors) / 10, max(errors)])
    across[0] = across[0][0], "0"
    speeds = [point.y for point in points]
    low, high = min(speeds), max(speeds)
    step = next(
        one * 10.0**power for power in count(-2) for one in (1, 2, 5) if high - low < 5 * one * 10.0**power
    )
    steps = range(max(math.floor(low / step - 0.3), 0), math.ceil(high / step + 0.3) + 1)
    up = [(at * step, f"{at * step:g}x") for at in steps]
    y_axis = Axis(f"speed over the original's, {tuning['times']}", up, BOTTOM, TOP, False)
    plot = Plot(Axis("error, measured", across, LEFT, RIGHT), y_axis, points=points)
    plot.lines.append(("limit", "tolerance", [(tolerance, 0), (tolerance, up[-1][0])]))
    return plot


class Bar(NamedTuple):
    height: float  # As a share of the tallest.
    is_over: bool  # Whether its elements are off by more than the tolerance.
    tip: str
    label: str  # Of its left edge.


def bars(counts: Sequence[int], tolerance: float) -> list[Bar]:
    found = []
    for at, elements in enumerate(counts):
        low, high = (10 ** (LEAST_EXPONENT + (at - step) / PER_DECADE) for step in (2, 1))
        span = "exact" if not at else f"under {high:.0e}" if at == 1 else f"{low:.0e} to {high:.0e}"
        span = "off by 1 or more, or not finite" if at == len(counts) - 1 else span
        exponent, is_between = divmod(at - 2, PER_DECADE)
        label = "" if at < 2 or is_between else f"1e{exponent + LEAST_EXPONENT}".replace("1e0", "1")
        found.append(
            Bar(
                elements / max(*counts, 1), at > 1 and low >= tolerance * 0.999, f"{elements:,} {span}", label
            )
        )
    return found
