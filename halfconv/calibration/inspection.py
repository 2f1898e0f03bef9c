"""Times each way of converting and transferring that a converted CUDA program can use."""

from collections import defaultdict
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from halfconv.diagnostics import Error
from halfconv.emit.transfers import transfer_block
from halfconv.ir.types import HALF
from halfconv.models.transfers import Way
from halfconv.programs import process
from halfconv.programs.build import build
from halfconv.project import Source

SIZES = 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20  # In bytes of floats.
_METHODS = "loop", "threads", "pipeline", "kernel", "wire"
_SECONDS = 120


def inspected(device: str, folder: Path, sizes: Sequence[int] = SIZES) -> tuple[Way, ...]:
    """`folder` comes from `process.scratch`. Raises Error if there is no nvcc, or a copy fails."""
    helpers = [f"{direction}_by_{method}" for direction in ("upload", "download") for method in _METHODS]
    source, times = folder / "copies.cu", folder / "times"
    text = resources.files(__package__).joinpath(source.name).read_text("utf-8")
    source.write_text(transfer_block(helpers, HALF) + text, "utf-8")
    executable = build([Source(str(source))], folder, device)
    ending = process.run(executable, [str(times), *map(str, sizes)], timeout=_SECONDS)
    if ending.status:
        raise Error("bad-samples", None, f"the program that times copies exits with {ending.status}")
    found = defaultdict[tuple[Any, Any], list[float]](list)
    for direction, method, _, seconds in map(str.split, times.read_text().splitlines()):
        found[direction, method].append(float(seconds))
    return tuple(Way(*way, tuple(sizes), tuple(seconds)) for way, seconds in found.items())
