"""All that is known about one device, and its form in JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

from halfconv.diagnostics import Error, Span
from halfconv.models.analytical import estimate
from halfconv.models.hardware import Hardware, Power
from halfconv.models.learned import Learned, features_of
from halfconv.models.records import Malformed, record_from
from halfconv.models.transfers import Way
from halfconv.models.work import Work

FORMAT = 1
_OVERLAPS = ("pipe_overlap", "memory_overlap", "latency_overlap")
_RANGES = {
    **dict.fromkeys(_OVERLAPS, (1, 64)),
    **dict.fromkeys(("core_scaling", "memory_scaling"), (0.5, 2)),
    **dict.fromkeys(("least_voltage", "voltage_knee"), (0, 0.99)),
}
_NEVER_ZERO = """
multiprocessors core_mhz memory_mhz dram_bytes_per_second l2_bytes l1_bytes resident_warps loads_in_flight
launch_seconds limit_watts static_watts
"""


@dataclass(frozen=True)
class Uncertainty:
    """Mean relative errors on kernels that the profile was not fitted to. The defaults are assumed."""

    time: float = 0.3
    power: float = 0.3
    scaling: float = 0.05  # Of a time at other clocks, given one measured time of the same launch.


@dataclass(frozen=True)
class Profile:
    name: str
    source: Literal["datasheet", "measured"]
    hardware: Hardware
    power: Power | None = None
    kind: Literal["gpu", "cpu"] = "gpu"
    aliases: tuple[str, ...] = ()
    core_steps_mhz: tuple[float, ...] = ()  # What a sweep tries, besides the hardware's own clocks.
    memory_steps_mhz: tuple[float, ...] = ()
    uncertainty: Uncertainty = Uncertainty()
    learned_time: Learned | None = None
    learned_power: Learned | None = None
    transfers: tuple[Way, ...] = ()  # Empty unless they were measured.


def to_json(profile: Profile) -> str:
    """Each parameter gets a line, for people to edit, and each forest only one."""
    entries = [
        f' "{name}": '
        + json.dumps(value, indent=None if name.startswith(("learned", "transfers")) else 1).replace(
            "\n", "\n "
        )
        for name, value in ({"format": FORMAT} | asdict(profile)).items()
    ]
    return "{\n" + ",\n".join(entries) + "\n}\n"


def from_json(content: bytes, file: str) -> Profile:
    try:
        data = json.loads(content)
        _check_format(data)
        profile = record_from(Profile, data)
        _check_numbers(profile)
        _check_trees(profile)
    except json.JSONDecodeError as error:
        raise _bad(f"it is not JSON ({error.msg})", Span(file, error.lineno, error.colno)) from None
    except (ValueError, RecursionError):
        raise _bad("it is not JSON", Span(file)) from None
    except Malformed as error:
        raise _bad(str(error), Span(file)) from None
    return profile


def _bad(cause: str, span: Span) -> Error:
    return Error(
        "bad-profile", span, f"{cause}; correct it, or make the profile anew with `halfconv calibrate`"
    )


def _check_format(data: object) -> None:
    if not isinstance(data, dict) or "format" not in data:
        raise Malformed("`format` is missing")
    if type(found := data["format"]) is not int or found != FORMAT:
        raise Malformed(f"`format` is {found!r}, and this version of halfconv reads only {FORMAT}")


def _check_numbers(profile: Profile) -> None:
    parts = {"hardware": profile.hardware, "power": profile.power, "uncertainty": profile.uncertainty}
    for part, record in parts.items():
        for name, value in vars(record).items() if record else ():
            least, most = _RANGES.get(name, (0, 1e18))
            if not least <= value <= most:
                raise Malformed(f"`{part}.{name}` must be from {least:g} to {most:g}, not {value}")
            if value == 0 and name in _NEVER_ZERO.split():
                raise Malformed(f"`{part}.{name}` must be more than 0")
    for name in ("core_steps_mhz", "memory_steps_mhz"):
        if any(step <= 0 for step in getattr(profile, name)):
            raise Malformed(f"`{name}` must hold only clocks above 0")
    for way in profile.transfers:
        if not way.sizes or len(way.sizes) != len(way.seconds) or min(*way.sizes, *way.seconds) <= 0:
            raise Malformed(f"`transfers` must have a time above 0 for each size of {way.method}")
        if list(way.sizes) != sorted(set(way.sizes)):
            raise Malformed(f"`transfers` must have rising sizes for {way.method}")


def _check_trees(profile: Profile) -> None:
    work = Work(1, 1, 1)
    for name, learned in ("learned_time", profile.learned_time), ("learned_power", profile.learned_power):
        if not learned:
            continue
        known = features_of(work, estimate(work, profile.hardware), profile.hardware)
        if unknown := set(learned.features) - known.keys():
            raise Malformed(f"`{name}` uses the unknown feature `{min(unknown)}`")
        if not learned.trees or not all(tree.is_sound(len(learned.features)) for tree in learned.trees):
            raise Malformed(f"`{name}.trees` is damaged")
