"""Stencils, edges and rows of odd length, bit for bit against the scalar entry."""

from functools import cache

import pytest
from harness import blocks, convert, launch, names, original, run, uniform

import halfconv

PLANE = "int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;"
INNER = "x > 0 && x < w - 1 && y > 0 && y < h - 1"
CROSS = "a[(y - 1) * w + x] + 2 * a[(y + 1) * w + x] - a[y * w + x - 1] * a[y * w + x + 1]"


def kernel(body, above=""):
    return f"{above}\n__global__ void k(const float *a, float *b, float *c, int w, int h) {{\n{body}\n}}\n"


@cache
def both(body, storage="half", memory="auto", above=""):
    options = {"storage": storage, "arith": "half" if storage == "half" else "float"}
    source = kernel(body, above)
    return convert(source, pack="always", memory=memory, **options), convert(source, pack="never", **options)


def compare(results, w, h, size=None, planes=1, **settings):
    """Returns the packed launch's outcome."""
    found = []
    for result in results:
        arrays = [uniform(size or w * h * planes, seed=seed) for seed in range(3)]
        outcome = launch(result, (blocks(w, 32), blocks(h, 4), planes), (32, 4, 1), *arrays, w, h, **settings)
        found.append((outcome, b"".join(array.tobytes() for array in arrays)))
    assert found[0][1] == found[1][1], (w, h)
    return found[0][0]


def entry_run(result, w, h, planes=1):
    """The name of the entry that the launcher picks."""
    arrays = [uniform(w * h * planes) for _ in range(3)]
    kernel = halfconv.load(result, "k", device="cpu")
    return kernel._launch((blocks(w, 32), blocks(h, 4), planes), (32, 4, 1), [*arrays, w, h], {})[0].entry


def counts(result, w, h):
    arrays = [uniform(w * h) for _ in range(3)]
    return launch(result, (blocks(w, 32), blocks(h, 8)), (32, 8), *arrays, w, h, count=True).counts


EVERY_SKEW = [(w, 11 + w % 7) for w in range(16, 25)] + [(267, 19)]
STRIPS = {
    "cross": f"{PLANE} if ({INNER}) b[y * w + x] = {CROSS};",
    "offset, in place, with two stores and a branch": """int x, y;
      x = blockIdx.x * blockDim.x + threadIdx.x + 1; y = blockIdx.y * blockDim.y + threadIdx.y + 1;
      if (x > w - 2 || y == h - 1 || y >= h) return;
      int i = y * w + x; float d = a[i + 1] - a[i - 1]; if (d < 0) d *= -3; c[i] += d; b[i] = d;""",
    "a loop, in float": f"""{PLANE} if (!({INNER})) return; float s = 0;
      for (int j = -1; j <= 1; j++) for (int i = -1; i <= 1; i++)
        s += c[j * 3 + i + 4] * a[(y + j) * w + x + i];
      b[y * w + x] = s;""",
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", STRIPS)
def test_strips_change_no_bits_at_any_row_length(name):
    results = both(STRIPS[name], "float" if "float" in name else "half")
    for w, h in EVERY_SKEW:
        assert "strips" in entry_run(results[0], w, h)
        compare(results, w, h)
    for w, h in (7, 9), (40, 2), (1, 1):
        assert "strips" not in entry_run(results[0], w, h)
        compare(results, w, h)


def test_a_small_or_narrow_launch_takes_no_strips():
    result = convert(kernel(STRIPS["cross"]))
    assert "(long long)h * w - (long long)w * 2 >= 524288" in " ".join(result.source.split())


def test_strips_read_nothing_past_the_last_element_that_the_original_reads():
    for w, h in EVERY_SKEW:
        compare(both(STRIPS["cross"]), w, h, size=w * h - 1)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"if ({INNER}) b[y * w + x] = (x % 2 ? 1.0f : 0.5f) * {CROSS};", "uses its position"),
        (f"if ({INNER} && x < y) b[y * w + x] = {CROSS};", "not a box"),
        (f"if ({INNER} && x != 5) b[y * w + x] = {CROSS};", "more than a border"),
        (f"if (x - 1u < w - 2u && y > 0 && y < h - 1) b[y * w + x] = {CROSS};", "may wrap"),
        (f"if ({INNER} && a[y * w + x] > 0) b[y * w + x] = {CROSS};", "not a box"),
        (f"if ({INNER}) b[y * w + x] = c[y * w + x] > 0 ? {CROSS} : 0;", "under a test"),
        (f"if ({INNER}) {{ float v = {CROSS}; int k = v > 0; b[y * w + x] = c[k]; }}", "no plain sum"),
        (f"if ({INNER}) b[y * w + x] = c[y] + {CROSS};", "fixed distances"),
        (f"if ({INNER}) {{ b[y * w + x] = {CROSS}; c[y * w + x] = b[y * w + x + 1]; }}", "been written"),
        (f"if ({INNER}) b[y * w + x] = a[y * w + x] + a[y * w + x + 9];", "more than a pack"),
    ],
)
def test_what_is_no_plain_stencil_gets_no_strips(body, reason):
    changes = convert(kernel(f"{PLANE} {body}"))._conversion.attempts[0].planner.changes
    (change,) = (one for one in changes if one.kind == "strips")
    assert not change.made and reason in change.text


GUARD = f"{PLANE} if (x >= w || y >= h) return;"
BORDERS = {
    "copied": f"{GUARD} if ({INNER}) b[y * w + x] = {CROSS}; else b[y * w + x] = a[y * w + x];",
    "clamped and wrapped": f"""{GUARD} int i = y * w + x, left = x == 0 ? i : i - 1, up = y > 0 ? i - w : i;
      int right = x + 1; if (right >= w) right = w - 1;
      b[i] = a[left] - a[up] * a[y * w + right] + a[min(y + 1, h - 1) * w + (x + w - 1) % w];""",
    "padded": f"""{GUARD} float s = 0;
      for (int j = -1; j <= 1; j++) for (int i = -1; i <= 1; i++)
        if (x + i >= 0 && x + i < w && y + j >= 0 && y + j < h) s += a[(y + j) * w + x + i];
      b[y * w + x] = s;""",
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", BORDERS)
def test_borders_and_odd_rows_change_no_bits_and_touch_less_than_float(name):
    results = both(BORDERS[name], memory="never")
    for w in (1, 2, 7, 8, 9, 31, 32, 35, 44, 50, 61, 64):
        compare(results, w, 9)
    packed, in_float = counts(results[0], 509, 8), counts(original(results[0]), 509, 8)
    assert packed.global_sectors < 0.9 * in_float.global_sectors
    assert packed.instructions < 0.8 * in_float.instructions


def test_peeling_keeps_to_the_threads_of_the_launch():
    results = both(f"{PLANE} if (x < w && y < h) b[y * w + x] += a[x];", memory="never")
    found = [run(one, (2, 3), (16, 3), *[uniform(37 * 9)] * 3, 37, 9)[1].tobytes() for one in results]
    assert found[0] == found[1]


ROW_TO_A_BLOCK = (
    "for (int x = threadIdx.x; x < w; x += blockDim.x) b[blockIdx.x * {0} + x] = a[blockIdx.x * {0} + x];"
)


def test_rows_that_cannot_be_peeled_are_packed_only_if_they_are_whole():
    assert "w % 8 == 0" in convert(kernel(ROW_TO_A_BLOCK.format("w")), memory="never").source
    assert "not-packed" in names(convert(kernel(ROW_TO_A_BLOCK.format("1001")), memory="never"))
