"""Sorts printed lines by the words around their numbers, so that each finds its like in another run."""

import re
from collections import defaultdict
from typing import NamedTuple

NUMBER = re.compile(
    r"((?<![\w.])(?:0x[0-9a-f]+\b|[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf(?:inity)?)\b))", re.I
)
UNIT = re.compile(
    r"\s*[(\[]?(?:[mnuµ]?s|[mnu]?secs?|(?:milli|micro|nano)?seconds?|[kmgt]?flops?|fps"
    r"|(?![ck]?m/|rad/)[a-z]+/s(?:ec)?)(?![a-z_]|\s*[=:])",
    re.I,
)
SOURCE = r"\.(?:cuh?|[ch](?:pp|xx)?|cc|hh|inl)\b"
_BARE_HASH = re.compile(r"((?:checksum|hash|crc|md5|sha|digest)\d*\W+)(?=\d*[a-f])([0-9a-f]{8,})\b", re.I)
_SEPARATORS = (r"[,;|\t]", r"\s{2,}", r"\s")  # Of a table's headings.


class Kind(NamedTuple):
    words: tuple[str, ...]  # Before each number, and after the last. All units of time count as one.
    section: tuple[str, ...] = ()  # For bare numbers, the words of the nearest line above that has any.


def by_words(text: str) -> dict[Kind, list[str]]:
    lines, heading, section = defaultdict(list), "", tuple[str, ...]()
    for line in filter(str.strip, _BARE_HASH.sub(r"\g<1>0x\2", text).splitlines()):
        first, *rest = (" ".join(part.split()) for part in NUMBER.split(line)[::2])
        words = first, *(f"s{part[unit.end() :]}" if (unit := UNIT.match(part)) else part for part in rest)
        if any(map(has_letters, words)):
            heading, section = line, words
            lines[Kind(words)].append(line)
        else:
            lines[Kind(_labelled(words, heading, section), section)].append(line)
    return lines


def _labelled(words: tuple[str, ...], heading: str, section: tuple[str, ...]) -> tuple[str, ...]:
    """Only the line above tells a bare timing from a bare result, and only if it speaks of what follows."""
    count = len(words) - 1
    if len(section) > 1 and not (count == 1 and section[-1].endswith((":", "="))):
        return words
    for separator in _SEPARATORS if count > 1 else ():
        names = list(filter(has_letters, re.split(separator, heading)))
        if len(names) == count:
            return *(f"{part} {name.strip()}:" for part, name in zip(words, names, strict=False)), words[-1]
    return " ".join([*section, words[0]]), *words[1:]


def in_one_order(wanted: list[str], got: list[str]) -> list[str]:
    """Threads print in any order. `got` is put in that of `wanted`, if whole numbers tell its lines apart."""
    if wanted == got or not has_letters(NUMBER.sub("", wanted[0])):
        return got
    rows = [NUMBER.findall(line) for line in (*wanted, *got)]
    whole = [at for at, column in enumerate(zip(*rows, strict=True)) if all(map(str.isdigit, column))]
    keys = [tuple(row[at] for at in whole) for row in rows]
    ours, theirs = keys[: len(wanted)], dict(zip(keys[len(wanted) :], got, strict=True))
    return [theirs[key] for key in ours] if len(theirs) == len(got) and theirs.keys() == set(ours) else got


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))
