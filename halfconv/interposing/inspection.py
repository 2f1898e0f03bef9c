"""Times the layer's ways of converting and transferring. This is also the program that runs under it."""

import sys
from pathlib import Path

from halfconv.devices.opencl.platforms import choose, import_pyopencl
from halfconv.diagnostics import Error
from halfconv.interposing.running import NOT_LOADED, Interposer, Mode
from halfconv.models.transfers import Way

_SECONDS = 120


def inspected(kind: str, folder: Path) -> tuple[Way, ...]:
    """`kind` is "gpu" or "cpu". Raises Error."""
    command = [sys.executable, "-P", "-m", __name__, kind]
    run = Interposer(folder, "auto").run(command, Mode.PROFILED, measures_ways=True, timeout=_SECONDS)
    if run.ending.status:
        raise Error("bad-samples", None, f"the program that times copies exits with {run.ending.status}")
    if not run.trace.ways:
        raise Error("not-interposed", None, NOT_LOADED)
    return run.trace.measured_ways


def _launch(kind: str) -> None:
    """The layer measures at a program's first launch."""
    cl = import_pyopencl()
    queue = cl.CommandQueue(context := cl.Context([choose(cl, kind)]))
    cl.Program(context, "__kernel void idle() {}").build().idle(queue, (1,), None).wait()


if __name__ == "__main__":
    _launch(sys.argv[1])
