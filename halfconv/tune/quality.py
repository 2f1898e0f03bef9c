"""How far a trial's results are from the original's."""

import math
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from halfconv.check.measure import difference
from halfconv.diagnostics import Error
from halfconv.validate.arrays import Array

COMMAND_SECONDS = 600


@dataclass(frozen=True)
class Results:
    arrays: Mapping[str, Array]  # What came back from each buffer.
    printed: bytes = b""


@dataclass(frozen=True)
class Metric:
    name: str = "l2"
    command: str | None = None  # The user's own, which overrides `name`.

    def __str__(self) -> str:
        names = {"l2": "relative L2", "mean": "mean relative error", "worst": "worst element"}
        return "your command's figure" if self.command else names[self.name]

    @property
    def fingerprint(self) -> str:
        """Changes with the script that a command names."""
        files = (Path(shutil.which(word) or word) for word in _words(self.command or ""))
        return repr((self, [one.stat().st_mtime_ns for one in files if os.path.isfile(one)]))

    def error(self, expected: Results, actual: Results) -> float:
        """Of the worst buffer. It is infinite for a new NaN or infinity, or a result that is missing."""
        if self.command:
            return _by_command(self.command, expected, actual)
        return max(
            (self._of(want, actual.arrays.get(name)) for name, want in expected.arrays.items()), default=0.0
        )

    def _of(self, want: Array, got: Array | None) -> float:
        if got is None or got.shape != want.shape:
            return math.inf
        found = difference(want.tobytes(), got.tobytes(), want.dtype)
        if self.name == "l2" or found.overflowed or not found.worst:
            return found.relative_l2
        if self.name == "worst":
            return found.worst.error / found.largest if found.largest else math.inf
        counted = np.isfinite(want)
        wanted, gotten = want[counted].astype(np.float64), got[counted].astype(np.float64)
        errors = np.abs(gotten - wanted)
        # An element counts for 1 at most, or one near zero would decide the mean.
        return float(np.mean(errors / np.maximum(np.maximum(np.abs(wanted), errors), 1e-300)))


def histograms(expected: Results, actual: Results) -> dict[str, Sequence[int]]:
    """Of each buffer of floats. A name with a number in brackets is that of an earlier download."""
    pairs = ((name, want, actual.arrays.get(name)) for name, want in expected.arrays.items())
    return {
        name: difference(want.tobytes(), got.tobytes(), want.dtype).histogram
        for name, want, got in pairs
        if got is not None and got.shape == want.shape and want.dtype.kind == "f" and " (" not in name
    }


def _by_command(command: str, expected: Results, actual: Results) -> float:
    """It takes two folders, and prints the error last. If it prints no number, its exit status decides."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in ("original", "converted")]
        for folder, results in zip(folders, (expected, actual), strict=True):
            folder.mkdir()
            (folder / "stdout").write_bytes(results.printed)
            for name, values in results.arrays.items():
                np.save(folder / (re.sub(r"[^\w.]+", "_", name) + ".npy"), values)
        try:
            words = [*_words(command), *map(str, folders)]
            done = subprocess.run(
                words, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, timeout=COMMAND_SECONDS
            )
        except subprocess.TimeoutExpired:
            return math.inf
        except OSError as error:
            raise Error("bad-option", None, f"cannot run the command of --compare: {error}") from None
    if done.returncode and actual is expected:
        raise Error("bad-option", None, "the command of --compare fails even for the original against itself")
    if done.returncode:
        _by_command(command, expected, expected)
        return math.inf
    line = done.stdout.decode(errors="replace").strip().rpartition("\n")[2]
    try:
        figure = abs(float("".join(line.split()[-1:])))
    except ValueError:
        if re.search(r"\d", line):
            message = (
                f"the command of --compare prints {line!r}; its last word must be the error, as a number"
            )
            raise Error("bad-option", None, message) from None
        figure = 0.0
    return math.inf if math.isnan(figure) else figure


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise Error("bad-option", None, f"cannot read the command of --compare: {error}") from None
