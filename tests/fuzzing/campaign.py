"""Runs random kernels at length, on every core. `make fuzz` starts it."""

import argparse
import gc
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from fuzzing.kernels import KINDS, NEST_KINDS, OPENCL_KINDS
from fuzzing.rounds import FORMATS, MEMORY_FORMATS, PROGRAM_FORMATS, Round

ROUND = 25
MOST_SHOWN = 5
LANGUAGES = ("cuda", "opencl")
LEAST_PACKED = 0.7  # Below this share, the run says too little about packing.


def _families(kinds, languages):
    """The language, the kinds and the formats of each sort of round that is asked for."""
    every = [
        ("cuda", KINDS, FORMATS),
        ("cuda", NEST_KINDS, MEMORY_FORMATS),
        ("opencl", OPENCL_KINDS, FORMATS),
        ("opencl", NEST_KINDS, MEMORY_FORMATS),
    ]
    every += [("cuda", ("groups",), FORMATS)] * ("groups" in kinds)
    for language, usual, formats in every:
        chosen = tuple(kind for kind in usual if kind in (kinds or usual))
        if chosen and language in languages:
            yield language, chosen, formats
    if "layouts" in (kinds or ["layouts"]) and "cuda" in languages:
        yield "cuda", NEST_KINDS, PROGRAM_FORMATS


def _rounds(seed, families):
    for number in itertools.count():
        first = seed * 10**9 + number * ROUND
        turn, (language, kinds, formats) = number // len(families), families[number % len(families)]
        # Cooperative groups have rounds of their own, so that their header is seldom compiled.
        kinds = ("groups",) if kinds == KINDS and turn % 30 == 8 else kinds
        format_ = formats[(turn + seed) % len(formats)]
        yield Round(range(first, first + ROUND), format_, kinds, language, formats is PROGRAM_FORMATS)


def _play(round_):
    gc.set_threshold(200_000)
    return [(round_, seed, finding) for seed, finding in round_.findings().items()]


def _campaign(rounds, count, jobs):
    """How many kernels were distinct, how many ran packed, what they exercised, and the failures."""
    bodies, packed, failures, started = set(), set(), [], time.monotonic()
    exercised = Counter()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        while len(bodies) < count:
            for results in pool.map(_play, itertools.islice(rounds, -((len(bodies) - count) // ROUND))):
                bodies |= {finding.case.body for _, _, finding in results}
                packed |= {finding.case.body for _, _, finding in results if finding.ran_packed}
                exercised.update(change for _, _, finding in results for change in finding.exercised)
                for round_, seed, finding in (result for result in results if result[2].kind):
                    failures.append((round_, seed, finding))
                    print(f"Case {seed}, {finding.kind}: {finding.detail.splitlines()[0][:200]}", flush=True)
                if results[0][1] % (10 * ROUND) == 9 * ROUND:
                    seconds = time.monotonic() - started
                    print(f"{len(bodies)} kernels in {seconds:.0f} s, {len(failures)} failing", flush=True)
    return (
        len(bodies),
        len(packed),
        exercised,
        sorted(failures, key=lambda failure: len(failure[2].case.body)),
    )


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
    parser.add_argument(
        "--kind",
        action="append",
        choices=sorted({*KINDS, *NEST_KINDS, "groups", "layouts"}),
        help="only these",
    )
    parser.add_argument("--language", choices=LANGUAGES, help="only this one")
    parser.add_argument("--no-shrink", dest="shrinks", action="store_false", help="shrinking takes minutes")
    options = parser.parse_args()
    families = list(_families(options.kind or (), [options.language] if options.language else LANGUAGES))
    if not families:
        parser.error("that language has no kernels of those kinds")
    rounds = _rounds(options.seed, families)
    # Thousands of kernels that never come again would only fill the user's cache.
    with tempfile.TemporaryDirectory() as os.environ["HALFCONV_CACHE"]:
        distinct, packed, exercised, failures = _campaign(rounds, options.count, options.jobs)
        _show(failures, options.shrinks)
    kept = sum(finding.kind == "kept" for _, _, finding in failures)
    print(
        f"{distinct} distinct kernels from seed {options.seed}: {packed} ran packed, {kept} were kept, "
        f"{len(failures) - kept} disagreements"
    )
    print(
        "Changes to memory access:",
        ", ".join(f"{name} {n}" for name, n in sorted(exercised.items())) or "none",
    )
    is_about_packing = set(options.kind or ()).isdisjoint(NEST_KINDS)  # Many nests gain no second entry.
    return int(bool(failures) or (is_about_packing and packed < LEAST_PACKED * distinct))


if __name__ == "__main__":
    sys.exit(main())
