"""The README's chart: each version's gain over float."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from versions import BASELINE, DEFAULT, FAST, FLOAT, NAIVE, PYTORCH, TUNED

RESULTS = Path(__file__).parents[1] / "results"
COLOURS = {TUNED: "#999999", NAIVE: "#d9d9d9", DEFAULT: "#56b4e9", FAST: "#0072b2", BASELINE: "#e69f00"}
COLOURS |= {PYTORCH: "#cc79a7"}


class Chart(NamedTuple):
    title: str
    panels: dict[str, dict[str, dict[str, float]]]  # By heading, benchmark and version.


def _gains(figures: dict[str, dict[str, Any]], cost) -> dict[str, dict[str, float]]:
    return {
        name: {version: cost(own[FLOAT]) / cost(one) for version, one in own.items()}
        for name, own in figures.items()
    }


def counted(figures: dict[str, dict[str, Any]], arch: str) -> Chart:
    panels = {
        "times fewer PTX instructions than float": _gains(figures, lambda one: one.instructions),
        "times fewer sectors than float": _gains(figures, lambda one: one.sectors),
    }
    return Chart(f"Counted on the CPU device, for {arch}. These are not times.", panels)


def measured(folder: Path = RESULTS) -> Chart | None:
    """From the first file of a GPU's results that has timings."""
    for results in (json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))):
        timed = (one for one in results["records"] if one["step"] == "speed" and one.get("versions"))
        if (figures := {one["kernel"]: one["versions"] for one in timed}) and not results["rehearsal"]:
            panels = {
                "speed over float, kernel alone": _gains(figures, lambda one: one["seconds"]),
                "speed over float, with transfers": _gains(figures, lambda one: one["with_transfers"]),
            }
            return Chart(f"Measured on {results['card']}.", panels)
    return None


def draw(chart: Chart, path: Path) -> None:
    from matplotlib import rc_context, ticker  # A GPU machine need not have it.
    from matplotlib.figure import Figure

    figure = Figure((9, 6), layout="constrained")
    for axes, (heading, gains) in zip(figure.subplots(2), chart.panels.items(), strict=True):
        shown = [version for version in COLOURS if any(version in own for own in gains.values())]
        for place, version in enumerate(shown):
            offset = (place - (len(shown) - 1) / 2) * (width := 0.85 / len(shown))
            bars = {at + offset: own[version] for at, own in enumerate(gains.values()) if version in own}
            heights = [gain - 1 for gain in bars.values()]
            axes.bar(list(bars), heights, width, bottom=1, color=COLOURS[version], label=version)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axes.set_xticks(range(len(gains)), gains, fontsize=8)
        axes.set_title(heading, loc="left", fontsize=10)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.grid(axis="y", linewidth=0.3)
        axes.set_axisbelow(True)
    figure.suptitle(chart.title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "halfconv"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
