"""Times the halfconv command against `nvcc -c`, and exits with 1 if a target is missed.

Without FILEs it takes those in kernels/, singly and as one file, and also measures how time grows
with the number of kernels.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from halfconv.files import cuda_root

KERNELS = sorted((Path(__file__).parents[1] / "kernels").glob("*.cu"))
# "cold" and "warm" both validate. They differ in whether this file's compiled kernels are cached.
TARGETS = {"--no-check": 1, "cold": 3, "warm": 3}
MOST_BYTES = 10**9
COPIES, MOST_GROWTH = 10, 12
SHARED_CACHES = ("headers", "grammars")  # These do not depend on the file being converted.

Command = Sequence[str | Path]


class Runner:
    def __init__(self, folder: Path, flags: list[str], strict: bool) -> None:
        self.folder, self.flags, self.strict = folder, flags, strict
        self.cache = folder / "cache"
        self.environment = os.environ | {"HALFCONV_CACHE": str(self.cache)}

    def prepared(self, mode: str, path: Path) -> Command:
        """The command for a mode. For "cold", the kernel caches are emptied first."""
        if mode == "nvcc":
            return [cuda_root() / "bin/nvcc", "-c", path, "-o", self.folder / "out.o", *self.flags]
        if mode == "cold":
            for kind in self.cache.glob("*"):
                if kind.name not in SHARED_CACHES:
                    shutil.rmtree(kind)
        checking = (
            ["--no-check"] if mode == "--no-check" else ["--device", "cpu", *["--strict"] * self.strict]
        )
        halfconv = Path(sys.executable).with_name("halfconv")
        return [halfconv, path, "-o", self.folder / "out.cu", *checking, *self.flags]

    def best_seconds(self, path: Path, modes: Sequence[str], repeats: int) -> dict[str, float]:
        """The modes take turns, so that a busy spell on the machine slows them all."""
        best = dict.fromkeys(modes, math.inf)
        for mode in [*modes] * repeats:
            command = self.prepared(mode, path)
            start = time.perf_counter()
            subprocess.run(command, env=self.environment, capture_output=True, text=True, check=True)
            best[mode] = min(best[mode], time.perf_counter() - start)
        return best

    def peak_bytes(self, path: Path) -> int:
        """The sum of each process's own peak, in a cold run that is not timed."""
        command, peaks = self.prepared("cold", path), {}
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, env=self.environment, stdout=quiet, stderr=quiet) as process:
            while process.poll() is None:
                peaks |= resident_peaks(process.pid)
                time.sleep(0.005)
        return sum(peaks.values())


def resident_peaks(pid: int) -> dict[int, int]:
    """In bytes, for a process and its descendants."""
    peaks = {}
    with suppress(OSError, IndexError):  # It has just ended.
        peaks[pid] = 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                peaks |= resident_peaks(int(child))
    return peaks


def against_nvcc(runner: Runner, paths: Sequence[Path], repeats: int) -> list[str]:
    """Returns the misses."""
    print(f"Measured, best of {repeats}; halfconv's times are over nvcc's, and cold and warm validate.")
    print(f"{'file':24}{'nvcc -c':>9}{''.join(f'{mode:>12}' for mode in TARGETS)}{'peak':>10}")
    misses = []
    for path in paths:
        try:
            seconds = runner.best_seconds(path, ["nvcc", *TARGETS], repeats)
        except subprocess.CalledProcessError as error:
            misses.append(f"{path.name}: {failure(error)}")
            continue
        ratios, peak = {mode: seconds[mode] / seconds["nvcc"] for mode in TARGETS}, runner.peak_bytes(path)
        cells = "".join(f"{ratio:11.2f}x" for ratio in ratios.values())
        print(f"{path.name:24}{seconds['nvcc']:7.2f} s{cells}{peak / 1e6:7.0f} MB", flush=True)
        misses += [f"{path.name}: {mode} time" for mode in TARGETS if ratios[mode] > TARGETS[mode]]
        misses += [f"{path.name}: memory"] * (peak >= MOST_BYTES)
    cells = "".join(f"{target:11}x" for target in TARGETS.values())
    print(f"{'target, at most':33}{cells}{MOST_BYTES / 1e6:7.0f} MB")
    return misses


def all_kernels(folder: Path, copies: int) -> Path:
    """One file that holds every kernel so many times."""
    text = "\n".join(path.read_text() for path in KERNELS)
    path = folder / f"all_{copies * len(KERNELS)}.cu"
    path.write_text("".join(f"namespace copy_{index} {{\n{text}}}\n" for index in range(copies)))
    return path


def growth(runner: Runner, repeats: int) -> list[str]:
    """Returns the misses."""
    paths = [all_kernels(runner.folder, copies) for copies in (1, COPIES)]
    print(f"\nMeasured, one file of {len(KERNELS)} kernels and one of {COPIES * len(KERNELS)}:")
    misses = []
    for mode, times in (("--no-check", repeats), ("cold", 1)):
        few, many = (runner.best_seconds(path, [mode], times)[mode] for path in paths)
        print(
            f"{mode:12}{few:7.2f} s{many:8.2f} s{many / few:7.1f}x (best of {times}; at most {MOST_GROWTH}x)"
        )
        misses += [f"growth of {mode} time"] * (many / few > MOST_GROWTH)
    return misses


def failure(error: subprocess.CalledProcessError) -> str:
    return f"{Path(error.cmd[0]).name} exited with {error.returncode}: {error.stderr.strip()[-300:]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("-I", dest="folders", action="append", default=[], help="for both commands")
    parser.add_argument("-D", dest="macros", action="append", default=[], help="for both commands")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    flags = [*(f"-I{folder}" for folder in options.folders), *(f"-D{macro}" for macro in options.macros)]
    with tempfile.TemporaryDirectory() as folder:
        # Our own kernels must all validate: skipping one would be a way to be fast.
        runner = Runner(Path(folder), flags, strict=not options.files)
        try:
            runner.best_seconds(KERNELS[0], ["nvcc", "cold"], 1)  # Fills the shared caches.
            paths = options.files or [*KERNELS, all_kernels(runner.folder, 1)]
            misses = against_nvcc(runner, paths, options.repeats)
            misses += [] if options.files else growth(runner, options.repeats)
        except subprocess.CalledProcessError as error:
            sys.exit(failure(error))
    print("\n".join(f"MISSED {miss}" for miss in misses) or "Every target is met.")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
