"""The JSON and the tables for predictions on one GPU."""

from collections.abc import Iterator
from typing import Any

from halfconv.models.prediction import Prediction, least_energy
from halfconv.models.profile import Profile
from halfconv.prediction.forecast import Version
from halfconv.units import quantity

_VERSIONS = ("original", "converted")
_SOURCES = {"datasheet": "from its datasheet", "measured": "from a measured profile"}


def gpu_as_json(
    profile: Profile, original: Version, converted: Version | None, sweeps: bool
) -> dict[str, Any]:
    before, after = (one and _version_as_json(one, profile, sweeps) for one in (original, converted))
    return {
        "gpu": profile.name,
        "profile": profile.source,
        "original": before,
        "converted": after,
        "speedup": before["seconds"] / after["seconds"] if before and after else None,
    }


def _version_as_json(version: Version, profile: Profile, sweeps: bool) -> dict[str, Any]:
    found = _as_json(version.on(profile))
    if sweeps:
        least = least_energy(points := version.swept(profile))
        found["clocks"] = [_as_json(one) | {"least_energy": one is least} for one in points]
    return found


def _as_json(one: Prediction) -> dict[str, Any]:
    return {
        "seconds": one.seconds,
        "watts": one.watts,
        "joules": one.joules,
        "bound": one.bound,
        **one.clocks._asdict(),
        "model": one.model,
        "uncertainty": {"seconds": one.time_uncertainty, "watts": one.watts and one.power_uncertainty},
        "throttled": one.throttled,
    }


def said_of_gpu(gpu: dict[str, Any]) -> Iterator[str]:
    versions = {name: gpu[name] for name in _VERSIONS if gpu[name]}
    anchor = " and a measured time" * (gpu["original"]["model"] == "anchored")
    yield f"  predicted for {gpu['gpu']}, {_SOURCES[gpu['profile']]}{anchor}"
    yield f"    {'':10}{'bound by':16}{'time':>17}{'power':>15}{'energy':>10}{'speed-up':>10}"
    for name, one in versions.items():
        doubt = one["uncertainty"]
        time = f"{quantity(one['seconds'], 's')} +-{doubt['seconds']:.0%}"
        power = f"{quantity(one['watts'], 'W')} +-{doubt['watts']:.0%}" if one["watts"] else "unknown"
        gain = f"{gpu['speedup']:.2f}x" if name == "converted" else ""
        line = (
            f"    {name:10}{one['bound']:16}{time:>17}{power:>15}{quantity(one['joules'], 'J'):>10}{gain:>10}"
        )
        yield (line + "  at the power limit, so it will be slower" * one["throttled"]).rstrip()
    if "clocks" in gpu["original"]:
        yield from _said_of_sweep({name: one["clocks"] for name, one in versions.items()})


def _said_of_sweep(sweeps: dict[str, list[dict[str, Any]]]) -> Iterator[str]:
    yield f"    {'core':>6}{'memory':>8} MHz" + "".join(f"{name:>30}  " for name in sweeps).rstrip()
    for points in zip(*sweeps.values(), strict=True):
        cells = (
            "".join(
                f"{quantity(one[key], unit):>10}"
                for key, unit in (("seconds", "s"), ("watts", "W"), ("joules", "J"))
            )
            + (" *" if one["least_energy"] else " !" if one["throttled"] else "  ")
            for one in points
        )
        yield f"    {points[0]['core_mhz']:6.0f}{points[0]['memory_mhz']:8.0f}    {''.join(cells)}".rstrip()
    every = [one for points in sweeps.values() for one in points]
    marks = {"least_energy": "* the least energy", "throttled": "! past the power limit"}
    if said := [text for key, text in marks.items() if any(one[key] for one in every)]:
        yield f"    {'; '.join(said)}"
