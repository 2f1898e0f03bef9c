"""Runs the steps in steps.py on a GPU, writes their results as JSON, and exits with 1 if any failed."""

import argparse
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from card import Card, find_card
from launches import KERNELS
from runner import Runner
from steps import SPEEDUP_TARGETS, STEPS, Step, results_folder
from table import REHEARSAL, table, title
from timed import overall
from versions import FAST
from workloads import BENCHMARKS

import halfconv
from halfconv.devices.interface import DeviceError

FORMAT = 1
SECONDS = 540  # With the installation before it, under ten minutes.
REHEARSAL_CARD = Card("cpu", 1 << 15)


def save(results: dict[str, Any], path: Path) -> None:
    plain = json.loads(json.dumps(results), parse_constant=lambda _: None)  # JSON has no NaN or infinity.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(plain, indent=1) + "\n")


def parse_options() -> argparse.Namespace:
    steps = [step.name for step in STEPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu is a rehearsal")
    parser.add_argument("--kernels", nargs="+", metavar="NAME", help="of kernels/, or of the benchmarks")
    parser.add_argument("--steps", nargs="+", default=steps, choices=steps)
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit for the whole suite")
    return parser.parse_args()


def kernels_of(step: Step, chosen: list[str] | None) -> list[str | None]:
    """A name that no step knows goes to those for kernels/, which then fail."""
    if not step.per_kernel:
        return [None]
    files = sorted(path.stem for path in KERNELS.glob("*.cu"))
    if step.kernels:
        return [name for name in chosen or step.kernels if name in step.kernels]
    names = (name for name in chosen or files if name in files or name not in BENCHMARKS)
    return sorted(names, key=lambda name: name not in SPEEDUP_TARGETS)


def overall_record(records: list[dict[str, Any]], is_rehearsal: bool) -> list[dict[str, Any]]:
    """One, if every benchmark was timed."""
    timings = {one["kernel"]: one.get("versions", {}) for one in records if one["step"] == "speed"}
    if not all(FAST in timings.get(name, ()) for name in BENCHMARKS):
        return []
    mean, best, missed = overall(timings)
    status = "failed" if missed and not is_rehearsal else "passed"
    figures = {"geometric_mean": mean, "best": best, "seconds": 0}
    return [{"step": "overall", "kernel": None, "status": status, "reason": "; ".join(missed), **figures}]


def main() -> int:
    options, start = parse_options(), time.monotonic()
    card = find_card() if options.device == "gpu" else REHEARSAL_CARD
    runner, is_rehearsal = Runner(options.device, card.l2_bytes), options.device == "cpu"
    try:
        architecture = runner.architecture()
    except DeviceError as error:
        sys.exit(str(error))
    stem = "rehearsal" if is_rehearsal else re.sub(r"[^a-z0-9]+", "-", card.name.lower())
    path = results_folder() / f"{stem}.json"
    results = {
        "format": FORMAT,
        "card": card.name,
        "arch": architecture,
        "l2_bytes": card.l2_bytes,
        "rehearsal": is_rehearsal,
        "halfconv": halfconv.__version__,
        "records": [],
    }
    print(REHEARSAL if is_rehearsal else card.name, flush=True)
    for step in (step for step in STEPS if step.name in options.steps):
        for kernel in kernels_of(step, options.kernels):
            record = runner.run(step, kernel, start + options.seconds - time.monotonic())
            print(f"{title(record)}: {record['status']}, {record['seconds']:.1f} s", flush=True)
            results["records"].append(record)
            results["seconds"] = time.monotonic() - start
            save(results, path)  # Each time, in case the whole run is killed.
    runner.close()
    results["records"] += overall_record(results["records"], is_rehearsal)
    save(results, path)
    print(f"\nThe full results are in {path}.\n{table(results)}")
    return int(any(record["status"] != "passed" for record in results["records"]))


if __name__ == "__main__":
    sys.exit(main())
