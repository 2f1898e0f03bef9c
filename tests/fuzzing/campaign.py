"""Runs random kernels at length, on every core. `make fuzz` starts it."""

import argparse
import gc
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from fuzzing.kernels import KINDS
from fuzzing.rounds import FORMATS, Round

ROUND = 25
MOST_SHOWN = 5
LEAST_PACKED = 0.7  # Below this share, the run says too little about packing.


def _rounds(seed, kinds):
    for number in itertools.count():
        first = seed * 10**9 + number * ROUND
        # Cooperative groups have rounds of their own, so that their header is seldom compiled.
        usual = ("groups",) if number % 30 == 8 else KINDS
        yield Round(range(first, first + ROUND), FORMATS[number % len(FORMATS)], kinds or usual)


def _play(round_):
    gc.set_threshold(200_000)
    return [(round_, seed, finding) for seed, finding in round_.findings().items()]


def _campaign(rounds, count, jobs):
    """How many kernels were distinct, how many of them ran packed, and the failures."""
    bodies, packed, failures, started = set(), set(), [], time.monotonic()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        while len(bodies) < count:
            for results in pool.map(_play, itertools.islice(rounds, -((len(bodies) - count) // ROUND))):
                bodies |= {finding.case.body for _, _, finding in results}
                packed |= {finding.case.body for _, _, finding in results if finding.ran_packed}
                for round_, seed, finding in (result for result in results if result[2].kind):
                    failures.append((round_, seed, finding))
                    print(f"Case {seed}, {finding.kind}: {finding.detail.splitlines()[0][:200]}", flush=True)
                if results[0][1] % (10 * ROUND) == 9 * ROUND:
                    seconds = time.monotonic() - started
                    print(f"{len(bodies)} kernels in {seconds:.0f} s, {len(failures)} failing", flush=True)
    return len(bodies), len(packed), sorted(failures, key=lambda failure: len(failure[2].case.body))


def _show(failures, shrinks):
    for round_, seed, finding in failures[:MOST_SHOWN]:
        print(f"\n{round_.describe(seed, finding)}\n")
    if failures and shrinks:
        round_, seed, finding = failures[0]
        print("Shrinking the first of these.", flush=True)
        print(f"\n{round_.describe(seed, round_.shrunk(seed, finding))}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000, help="at least this many distinct kernels")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--kind", action="append", choices=sorted({*KINDS, "groups"}), help="only these")
    parser.add_argument("--no-shrink", dest="shrinks", action="store_false", help="shrinking takes minutes")
    options = parser.parse_args()
    rounds = _rounds(options.seed, tuple(options.kind or ()))
    # Thousands of kernels that never come again would only fill the user's cache.
    with tempfile.TemporaryDirectory() as os.environ["HALFCONV_CACHE"]:
        distinct, packed, failures = _campaign(rounds, options.count, options.jobs)
        _show(failures, options.shrinks)
    kept = sum(finding.kind == "kept" for _, _, finding in failures)
    print(
        f"{distinct} distinct kernels from seed {options.seed}: {packed} ran packed, {kept} were kept, "
        f"{len(failures) - kept} disagreements"
    )
    return int(bool(failures) or packed < LEAST_PACKED * distinct)


if __name__ == "__main__":
    sys.exit(main())
