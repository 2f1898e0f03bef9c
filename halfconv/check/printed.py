"""Compares what two runs printed: the words exactly, and the numbers by what the words call them."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import zip_longest

from halfconv.check.lines import NUMBER, SOURCE, UNIT, by_words, has_letters, in_one_order


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])")


_TIMING = _words(
    r"(?:run|wall)?tim(?:e(?! ?step)|es|er|ing)|elapsed|took|duration|latency|bandwidth|throughput|speed ?up"
    r"|performance|cycles|ticks|(?:milli|micro|nano)?seconds|[mu]?secs?|ms|[kmgt]flops?|[kmgt]i?b/s"
    r"|(?:free|used) mem[a-z]*"
)
_ERROR = _words(
    r"(?:max|rel|abs)*err(?:ors?)?|rel l2|residuals?|rmse|mse|mae|ulps?|p?snr"
    r"|(?:max|rel|abs|l[12]|largest|worst|cpu|host|ref|mean|avg|average|total).*diff[a-z]*|diff.*(?:cpu|host|ref).*"
)
_ERROR_IF_SMALL = _words(
    r"l1|l2|linf|norm|rms|delta|deviation|accuracy|diff[a-z]*|worst|rel|abs|eps|change|res"
)
_ERROR_BESIDE_ONE = _words(r"l1|l2|linf|rms|worst|max|mean|avg|rel|abs")
_MISMATCHES = _words(
    r"mismatch[a-z]*|match(?:es|ed|ing)?|miss(?:es)?|errors?|wrong|(?:in)?correct|bad|fail[a-z]*|differ[a-z]*"
)
_ITERATIONS = _words(r"iter[a-z]*|steps?|sweeps?|rounds?|passes|launches|epochs?")
_HASH = _words(r"checksum|hash|crc|md|sha|digest")
_PLACE = re.compile(rf"(?:{SOURCE}\W*|\bline\W*)$")
_NOISE = 1e-2  # Of the tolerance. A float sum in another order varies by less.
_SMALL = 1e-3  # A norm that is this small in the original is taken for that of an error.
_LIST = 4  # So many numbers in a row are judged together, as a buffer's elements are.


@dataclass(frozen=True)
class Change:
    before: str | None  # A whole line; None if that run has no such line.
    after: str | None
    reason: str
    fails: bool


def compare_text(before: str, after: str, tolerance: float, in_step: bool, again: str = "") -> list[Change]:
    """Out of step, a loop ran another number of times, so only the last of its lines are compared.

    `again` is from a second run of the original, if there was one.
    """
    if before == after:
        return []
    ours, theirs, repeated = map(by_words, (before, after, again))
    changes, gone, new = list[Change](), list[str](), list[str]()
    for kind in {**ours, **theirs}:
        wanted, got = ours.get(kind, []), theirs.get(kind, [])
        control = repeated[kind] if len(repeated.get(kind, [])) == len(wanted) > 0 else wanted
        if len(wanted) == len(got):
            rows = zip(wanted, in_one_order(wanted, got), in_one_order(wanted, control), strict=True)
            changes += _numbers(kind.words, list(rows), tolerance, in_step)
        elif wanted and got and not in_step:
            changes += _numbers(kind.words, [(wanted[-1], got[-1], control[-1])], tolerance, in_step)
        elif len(wanted) > len(got):
            gone.append(wanted[-1])
        else:
            new.append(got[-1])
    return [*(Change(*lines, "the words changed", True) for lines in zip_longest(gone, new)), *changes]


def _plain(label: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|_", " ", label).lower()


def _numbers(
    words: tuple[str, ...], rows: list[tuple[str, str, str]], tolerance: float, in_step: bool
) -> Iterator[Change]:
    if all(ours == theirs for ours, theirs, _ in rows):
        return
    labels = _labels(words)
    columns: dict[Hashable, list[tuple[int, int, str, str, str]]] = defaultdict(list)
    is_list = {label: labels.count(label) >= _LIST for label in set(labels)}
    for row, lines in enumerate(rows):
        for position, (want, got, again) in enumerate(zip(*map(NUMBER.findall, lines), strict=True)):
            label = labels[position]
            is_index = want == got and want.isdigit()
            if not is_index or not is_list[label]:
                columns[label if is_list[label] else position].append((row, position, want, got, again))
    found: dict[int, Change] = {}
    for column in columns.values():
        if changed := [entry for entry in column if entry[2] != entry[3]]:
            row, position, want, _, _ = max(changed, key=lambda entry: _error(*entry[2:4]))
            excuse = _excuse(words, position, labels[position], want, in_step)
            error = _relative_error([entry[2:4] for entry in column])
            noise = _relative_error([(entry[2], entry[4]) for entry in column])
            if not excuse and noise > _NOISE * tolerance and tolerance < error < math.inf:
                excuse = "it varies between runs of the original too"
            fails = not excuse and error > tolerance
            moved = f"a result is off by {error:.1e}" if math.isfinite(error) else "a result is far off"
            reason = excuse or (moved if fails else "within the tolerance")
            if row not in found or fails:
                found[row] = Change(*rows[row][:2], reason, fails)
    yield from found.values()


def _labels(words: tuple[str, ...]) -> list[str]:
    """For each number, the nearest words before it."""
    labels = [""]
    for part in words[:-1]:
        labels.append(_plain(part) if has_letters(part) else labels[-1])
    return labels[1:]


def _excuse(words: tuple[str, ...], position: int, label: str, want: str, in_step: bool) -> str | None:
    """Why a number is shown and not judged."""
    following = _plain(words[position + 1])
    if want.lower().startswith("0x"):
        return "a hash" if _HASH.search(label) else "an address"
    if want.isdigit() and _PLACE.search(words[position].lower()):
        return "a line of the source"
    if UNIT.match(following) or _TIMING.search(label):
        return "a timing"
    if want.isdigit() and _MISMATCHES.search(_clause(words, position)):
        return "the program's own count of mismatches"
    is_small = abs(float(want)) < _SMALL and _ERROR_IF_SMALL.search(label)
    is_beside = _ERROR_BESIDE_ONE.search(label) and _ERROR.search(_plain(" ".join(words)))
    if _ERROR.search(label) or is_small or is_beside:
        return "the program's own measure of error"
    if want.isdigit() and not in_step and _ITERATIONS.search(f"{label} {following}"):
        return "a count of iterations"
    return None


def _clause(words: tuple[str, ...], position: int) -> str:
    """The words around a number, as far as they do not label another: `errors above 0.05 percent: 7`."""
    start, end = position, position + 1
    while start and not words[start - 1].endswith(("=", ":")):
        start -= 1
    while end < len(words) and not words[end].endswith(("=", ":")):
        end += 1
    return _plain(" ".join(words[start:end]))


def _value(number: str) -> float:
    return 0.0 if number.lower().startswith("0x") else float(number)


def _error(want: str, got: str) -> float:
    """Beyond the one in the last printed decimal that rounding alone can make."""
    expected, actual = _value(want), _value(got)
    if not math.isfinite(expected):
        return 0.0
    if not math.isfinite(actual):
        return math.inf
    digits = re.search(r"\.(\d+)(?:e([-+]?\d{1,3}))?$", want, re.I)
    last_place = float(f"1e{int(digits[2] or 0) - len(digits[1])}") if digits else 0.0
    return max(abs(actual - expected) - 1.001 * last_place, 0.0)


def _relative_error(pairs: list[tuple[str, str]]) -> float:
    error = math.hypot(*(_error(want, got) for want, got in pairs if want != got))
    norm = math.hypot(*(value for want, _ in pairs if math.isfinite(value := _value(want))))
    return error / norm if norm and math.isfinite(error) else math.inf if error else 0.0
