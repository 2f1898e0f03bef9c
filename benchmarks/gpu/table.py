"""The suite's results as a short table."""

from collections.abc import Iterator
from typing import Any

REHEARSAL = "REHEARSAL on the CPU device at small sizes: these figures say nothing about a GPU."
_ROW = "{:17}{:>6}{:>10}{:>12}{:>10}{:>8}{:>8}{:>8}"
_OF_KERNELS = ("convert", "agreement", "timing")


def table(results: dict[str, Any]) -> str:
    records = results["records"]
    found = {(record["step"], record["kernel"]): record for record in records}
    heading = f"Measured on {results['card']}, with {results['l2_bytes'] / 2**20:.0f} MiB of L2."
    lines = [
        REHEARSAL if results["rehearsal"] else heading,
        _ROW.format("kernel", "lanes", "error", "CPU differs", "float us", "scalar", "packed", "target"),
    ]
    for name in dict.fromkeys(record["kernel"] for record in records if record["step"] in _OF_KERNELS):
        lines.append(_row(name, *(found.get((step, name), {}) for step in _OF_KERNELS)))
    lines += _side_by_side(records)
    if "spread" in (copy := found.get(("copy", None), {})):
        rate = copy["bytes_per_second"] / 1e9
        lines.append(f"copy: {rate:.0f} GB/s read and written; two timings differ by {copy['spread']:.1%}")
    if "passed" in (tests := found.get(("tests", None), {})):
        counts = f"{tests['passed']} passed, {len(tests['problems'])} failed, {tests['skipped']} skipped"
        lines.append(f"tests marked gpu: {counts}")
    if "profile" in (calibration := found.get(("calibrate", None), {})):
        errors = (
            f"{min(each.values()):.0%} in {unit}" for unit, each in calibration["errors"].items() if each
        )
        lines.append(f"calibrated {calibration['profile']}: unseen kernels are off by {' and '.join(errors)}")
    opencl = found.get(("opencl", None), {})
    if "absent" in opencl:
        lines.append(f"OpenCL was not checked: {opencl['absent']}")
    elif "saxpy_speedup" in opencl:
        figures = f"{len(opencl['kernels'])} kernels validated; saxpy at {opencl['saxpy_speedup']:.2f}x"
        lines.append(f"OpenCL on {opencl['device']}: {figures}")
    failures = [record for record in records if record["status"] != "passed"]
    lines += [f"FAILED {title(record)}: {record['reason'][:160]}" for record in failures]
    lines.append(f"{len(records) - len(failures)} of {len(records)} passed in {results['seconds']:.0f} s")
    return "\n".join(lines)


def _side_by_side(records: list[dict[str, Any]]) -> Iterator[str]:
    row = "{:24}{:>10}{:>12}{:>16}{:>9}"
    for record in records:
        if versions := record.get("versions"):
            yield row.format(record["kernel"], "us", "over float", "with transfers", "of copy")
            original, copy = versions["float"], record.get("copy_bytes_per_second")
            for version, own in versions.items():
                gains = (f"{original[key] / own[key]:.2f}x" for key in ("seconds", "with_transfers"))
                share = f"{own['bytes'] / own['seconds'] / copy:.0%}" if copy else "-"
                yield row.format(f"  {version}", f"{own['seconds'] * 1e6:.0f}", *gains, share)
        elif record["step"] == "overall":
            yield "over float: a geometric mean of {geometric_mean:.2f}x, {best:.2f}x at best".format(
                **record
            )


def title(record: dict[str, Any]) -> str:
    return " ".join(filter(None, (record["step"], record["kernel"])))


def _row(name: str, conversion: dict[str, Any], agreement: dict[str, Any], timing: dict[str, Any]) -> str:
    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else form.format(value)

    entries = timing.get("entries", {})
    return _ROW.format(
        name,
        shown(conversion.get("width"), "{}"),
        shown(conversion.get("validation", {}).get("error"), "{:.1e}"),
        shown(max(agreement.get("relative_l2", {}).values(), default=None), "{:.1e}"),
        shown(entries["float"]["seconds"] * 1e6 if entries else None, "{:.0f}"),
        *(shown(entries.get(entry, {}).get("speedup"), "{:.2f}x") for entry in ("scalar", "packed")),
        shown(timing.get("target"), "{}x"),
    )
