"""The tuner's search, on made-up programs whose every candidate is known."""

import itertools
import math
import random

import pytest

from halfconv.models.transfers import assumed_ways
from halfconv.tune.groups import Group, joined
from halfconv.tune.search import Search
from halfconv.tune.session import tuned
from halfconv.tune.subject import Forecast, Verdict
from halfconv.tune.trials import Trials

TOLERANCE, STORAGES = 1e-2, ["half", "bfloat16", "float"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFCONV_CACHE", str(tmp_path))


class MadeUp:
    """Errors add as a p-norm, and a kernel gains most once all its buffers are narrow."""

    obstacle, measured, non_finite = None, None, ()
    ways = tuple(way for way in assumed_ways() if way.method != "wire")

    def __init__(self, seed, count, harder=1):
        draw = random.Random(seed)
        self.fingerprint, self.runs, self.power = repr((seed, count, harder)), 0, draw.choice([1, 2, 2, 4])
        self.kernels = {f"k{k}": draw.sample(range(count), draw.randint(1, count)) for k in range(3)}
        self.kernels["all"] = range(count)
        self.groups = [self._group(at, 1 << draw.randint(18, 26)) for at in range(count)]
        self.errors = [harder * 10 ** draw.uniform(-3, -1.7) for _ in range(count)]

    def _group(self, at, size):
        parameters = tuple(f"{name}.p{at}" for name, taken in self.kernels.items() if at in taken)
        return Group((f"b{at}",), parameters, "float", size, (0, 1), (size,), (size,) * (at % 2))

    def _narrow(self, choices):
        return {at for at, one in enumerate(choices.buffers) if one.is_narrowed} if choices else set()

    def forecast(self, choices):
        narrow, seconds = self._narrow(choices), {}
        for name, taken in self.kernels.items():
            moved = sum(self.groups[at].size / (2 if at in narrow else 1) for at in taken)
            seconds[name] = moved / 1e10 * (0.9 if narrow >= set(taken) else 1)
        return Forecast(seconds, frozenset(f"b{at}" for at in narrow), frozenset(self.kernels), {})

    def run(self, choices):
        self.runs += 1
        error = sum(self.errors[at] ** self.power for at in self._narrow(choices)) ** (1 / self.power)
        return Verdict(error * (8 if choices.storage == "bfloat16" else 1))


def searched(subject):
    search = Search(Trials(subject, TOLERANCE, lambda _: None), STORAGES)
    return search, search.best()


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_it_is_as_good_as_trying_everything(count):
    for seed in range(30):
        search, best = searched(subject := MadeUp(seed, count))
        assert subject.runs <= 3 * count + 3
        sets = (one for size in range(count + 1) for one in itertools.combinations(subject.groups, size))
        every = [search.choices(storage, set(one)) for one in sets for storage in STORAGES[:2]]
        least = min(search.trials.predicted(one) for one in every if subject.run(one).error <= TOLERANCE)
        assert (best.seconds if best else search.trials.baseline) <= least * 1.03, seed
        assert not best or subject.run(best.choices).error <= TOLERANCE


def test_a_second_search_runs_nothing():
    (_, first), (_, second) = searched(MadeUp(1, 5)), searched(again := MadeUp(1, 5))
    assert (again.runs, second.choices, second.was_cached) == (0, first.choices, True)


def test_a_crash_fails_only_its_candidate():
    class Crashing(MadeUp):
        def run(self, choices):
            return Verdict(math.inf, "it crashed") if 0 in self._narrow(choices) else Verdict(1e-3)

    first, *others = searched(Crashing(2, 3))[1].choices.buffers
    assert not first.is_narrowed and any(one.is_narrowed for one in others)


def test_a_winner_that_fails_on_the_unseen_set_is_searched_for_again():
    def subject_for(sets):
        return MadeUp(3, 4, harder=0.1 if sets == [["easy"]] else 1)

    result = tuned(subject_for, [["easy"], ["hard"]], STORAGES, TOLERANCE, lambda _: None)
    assert result.refuted and not result.confirmation
    assert MadeUp(3, 4).run(result.winner.choices).error <= TOLERANCE
    assert tuned(subject_for, [["hard"], ["easy"]], STORAGES, TOLERANCE, lambda _: None).confirmation


@pytest.mark.parametrize(
    ("original", "largest", "exponents"),
    [
        ("float", 100, (0, 0, None)),
        ("float", 1e9, (17, 0, None)),
        ("float", 1e-9, (-42, 0, None)),
        ("double", 1e9, (None, 0, 0)),
        ("double", 1e60, (None, None, None)),
    ],
)
def test_a_range_rules_formats_out(original, largest, exponents):
    group = Group(("x",), (), original, 8, (-largest, 0))
    assert tuple(map(group.exponent, STORAGES)) == exponents


def test_buffers_of_one_parameter_or_one_copy_are_one_group():
    passed = [("k.in", "k.out"), ("k.out",), ("other.x",), ()]
    groups = [Group((f"b{at}",), one, "float", 4, (at, at + 1)) for at, one in enumerate(passed)]
    found = joined(groups, [(2, 3)])
    assert [(one.names, one.seen) for one in found] == [(("b0", "b1"), (0, 2)), (("b2", "b3"), (2, 4))]
