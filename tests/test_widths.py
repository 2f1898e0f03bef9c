"""How many lanes a packed entry gets."""

import pytest
from harness import INDEX, SAXPY, convert, elementwise, entry, launch, original, uniform


def width(source, **options):
    return entry(convert(source, memory="never", **options))["width"]


def holding(count):
    """A kernel with that many values live at once."""
    loads = " ".join(f"float v{k} = x[i + {8 * k}];" for k in range(count))
    return elementwise(f"{loads} y[i] = {' + '.join(f'v{k}' for k in range(count))};")


def test_only_values_that_are_live_together_count():
    chain = " ".join(f"float v{k + 1} = v{k} * 0.5f + 1;" for k in range(20))
    assert width(elementwise(f"float v0 = x[i]; {chain} y[i] = v20;"), arith="float") == 8
    assert [width(holding(count), arith="float", arch="sm_90") for count in (20, 28)] == [4, 2]


@pytest.mark.parametrize(("arch", "lanes"), [("sm_75", 8), ("sm_80", 4), ("sm_86", 8), ("sm_100", 4)])
def test_a_gpu_with_more_resident_threads_leaves_each_fewer_registers(arch, lanes):
    assert width(holding(16), arith="float", arch=arch) == lanes


def test_launch_bounds_and_large_blocks_leave_fewer_registers():
    source = holding(10)
    bounded = "#define MOST %d\n" + source.replace("void k", "void __launch_bounds__(MOST) k")
    launched = source + "void host(float *x, float *y, int n) { k<<<n, dim3(%d)>>>(x, y, n); }"
    assert [width(text % size, arith="float") for text in (bounded, launched) for size in (256, 1024)] == [
        8,
        4,
        8,
        4,
    ]


def test_buffers_that_stay_float_are_not_touched_twice():
    source = "#pragma halfconv keep(y)\n" + SAXPY
    result, n = convert(source), 1 << 16
    before, after = (
        launch(one, n // 256, 256, n, 2.0, uniform(n), uniform(n), count=True).counts.global_sectors
        for one in (original(result), result)
    )
    assert entry(result)["width"] == 4 and after * 6 == before * 5


@pytest.mark.parametrize(("n", "lanes"), [(1000, 8), (20000, 2), (40000, 4), (70000, 8), ("n", 8)])
def test_a_launch_that_is_known_to_be_small_gets_fewer_lanes(n, lanes):
    kernel = f"__global__ void k(float *y, int n) {{ {INDEX} if (i < n) y[i] *= 2; }}"
    assert (
        width(f"{kernel}\nvoid host(float *y, int n) {{ k<<<({n} + 255) / 256, 256>>>(y, {n}); }}") == lanes
    )
