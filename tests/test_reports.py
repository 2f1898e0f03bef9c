"""`assert` and `printf` in converted kernels."""

import numpy as np
import pytest
from harness import convert, elementwise, entry, launch, uniform

import halfconv
from halfconv.devices.cpu.engine import Library, Module
from halfconv.devices.cpu.memory import Memory

ABOVE = """
#include <cassert>
#include <cstdio>
__device__ float noisy(float v) { std::printf("helper\\n"); return v; }
"""


def test_each_logical_thread_prints_once():
    body = """
      if (x[i] > 0) printf("%s %d" " %.4f, \\"é\\"\\n", "at", i, x[i]);
      y[i] = x[i] * noisy(2);
    """
    result = convert(elementwise(body, above=ABOVE), pack="always", check=True)
    assert entry(result)["validation"]["status"] == "passed"
    compiled, x = halfconv.load(result, "k", device="cpu").module, uniform(43)
    memory = Memory()
    addresses = [memory.allocate(2 * x.size, name) for name in "xy"]
    memory.write(addresses[0], x.astype(np.float16).tobytes())
    arguments = [*(np.uint64(at).tobytes() for at in addresses), np.int32(43).tobytes()]
    run = Module(Library(compiled.ptx), memory).launch(
        compiled.names["k_half_x8"], (1, 1, 1), (32, 1, 1), arguments
    )
    expected = [f'at {i} {value:.4f}, "é"' for i, value in enumerate(x) if value > 0] + ["helper"] * 43
    assert sorted(run.output.decode().splitlines()) == sorted(expected)


@pytest.mark.parametrize("pack", ["never", "always"])
def test_an_assert_fails_for_any_lane_and_no_other(pack):
    body = 'assert(n > 0); assert(x[i] < 2 && "too large"); y[i] = x[i];'
    result = convert(elementwise(body, above=ABOVE), pack=pack, check=True)
    assert entry(result)["validation"]["status"] == "passed"
    assert "assert(n > 0);" in result.source.partition("k_half")[2]
    x, y = uniform(64), np.zeros(64, np.float32)
    x[43] = 3
    launch(result, 2, 32, x, y, 43)
    assert (y[:43] == x[:43]).all()
    for n in (44, 64):
        with pytest.raises(halfconv.Error, match="too large"):
            launch(result, 2, 32, x, y, n)


def test_validation_follows_ndebug():
    result = convert(elementwise("assert(n < 0); y[i] = x[i];", above=ABOVE), defines=["NDEBUG"], check=True)
    assert entry(result)["validation"]["status"] == "passed"
