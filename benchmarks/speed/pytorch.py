"""The benchmarks for which PyTorch has one operation, in half."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

WARM_UP = 3
_DELAY_CYCLES = 50_000_000  # The GPU waits while launches are queued, so that it never waits for Python.


def _operations(torch: Any) -> dict[str, Callable[[Mapping[str, Any]], Any]]:
    functional = torch.nn.functional

    def rows(given, name):
        return given[name].view(-1, given["cols"])

    return {
        "saxpy": lambda given: given["y"].add_(given["x"], alpha=given["a"]),
        "gelu": lambda given: functional.gelu(given["in"], approximate="tanh"),
        "matvec": lambda given: torch.mv(rows(given, "A"), given["x"]),
        "matmul": lambda given: given["A"].view(given["m"], -1) @ given["B"].view(given["k"], -1),
        "sum": lambda given: given["x"].sum(dtype=torch.float32),
        "softmax": lambda given: torch.softmax(rows(given, "in"), 1),
        "layer_norm": lambda given: functional.layer_norm(
            rows(given, "in"), (given["cols"],), given["weight"], given["bias"]
        ),
    }


def timed(
    name: str, arguments: Mapping[str, Any], on_gpu: bool, repeats: int
) -> tuple[np.ndarray, float] | None:
    """The result and the median time. None if there is no such operation, or no PyTorch for that device."""
    try:
        import torch
    except ImportError:
        return None
    operation = _operations(torch).get(name)
    if not operation or (on_gpu and not torch.cuda.is_available()):
        return None
    device = "cuda" if on_gpu else "cpu"
    given = {
        key: torch.from_numpy(value).to(device).half() if isinstance(value, np.ndarray) else value
        for key, value in arguments.items()
    }
    result = operation(given).float().cpu().numpy().ravel()
    if not on_gpu:
        start = time.perf_counter()
        operation(given)
        return result, time.perf_counter() - start
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(WARM_UP + repeats)]
    torch.cuda._sleep(_DELAY_CYCLES)
    for start, end in pairs:
        start.record()
        operation(given)
        end.record()
    torch.cuda.synchronize()
    return result, statistics.median(start.elapsed_time(end) for start, end in pairs[WARM_UP:]) / 1000
