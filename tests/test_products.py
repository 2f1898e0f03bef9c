"""Matrix products on tensor cores. Small integers make every order of a sum give the same bits."""

from functools import cache

import numpy as np
import pytest
from harness import blocks, convert, entry, original, run

import halfconv
from halfconv.devices.nvrtc import compile_ptx
from halfconv.passes.memory.mappings import MAPPINGS

PLACE = """int col = blockIdx.x * blockDim.x + threadIdx.x;
  int row = blockIdx.y * blockDim.y + threadIdx.y;"""
PARAMETERS = "int m, int n, int d, int ld, const float *A, const float *B, float *C"
PLAIN = "for (int i = 0; i < d; ++i) sum += A[row * ld + i] * B[i * n + col];"


def product(loop=PLAIN, guard="row < m && col < n", store="C[row * n + col] = sum;", above=""):
    return f"""{above}
__global__ void k({PARAMETERS}) {{
  {PLACE}
  if ({guard}) {{
    float sum = 0;
    {loop}
    {store}
  }}
}}
"""


SOURCES = {
    "plain": product(),
    # Both factors are transposed, x runs down the result, and there is a batch, a weight and an epilogue.
    "batched": f"""
__global__ void k({PARAMETERS}) {{
  const unsigned row = blockIdx.x * blockDim.x + threadIdx.x, col = blockIdx.y * blockDim.y + threadIdx.y;
  if (row >= m || col >= n) return;
  C += blockIdx.z * m * n;
  const float *a = A + blockIdx.z * d * ld + row;
  C[row * n + col] *= 2;
  for (int i = 1; i <= d; i++, a += ld) {{
    const float b = B[col * d + i - 1];
    C[row * n + col] = fmaf(-0.5f * *a, b, C[row * n + col]);
  }}
  C[row * n + col] = fmaxf(C[row * n + col] + B[col], (float)row - 9);
}}
""",
    # One position is taken apart into four, and only a triangle is multiplied.
    "causal": f"""
__global__ void k({PARAMETERS}) {{
  const int at = blockIdx.x * blockDim.x + threadIdx.x, cells = 2 * m * n * n;
  if (at >= cells) return;
  const int key = at % n, query = at / n % n, head = at / (n * n) % 2, text = at / (2 * n * n);
  if (key > query) {{
    C[at] = -7;
    return;
  }}
  const int size = d / 2;
  const float *q = A + (text * n + query) * ld + head * size, *v = B + (text * n + key) * ld + head * size;
  float score = 0;
  for (int i = 0; i < size; i++) score += q[i] * v[i] + v[i] * q[i];
  C[at] = score;
}}
""",
}


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """Weighing the other mappings would take most of the time."""
    for other in set(MAPPINGS) - {"tensor"}:
        monkeypatch.delitem(MAPPINGS, other)


@cache
def converted(name):
    return convert(SOURCES[name])


def integers(count, seed):
    return np.random.default_rng(seed).integers(-2, 3, count).astype(np.float32)


def compare(name, grid, block, *arguments, takes="k_half_tensor"):
    result = converted(name)
    launch, _ = halfconv.load(result, "k", device="cpu")._launch(grid, block, arguments, {})
    assert takes in launch.entry
    actual, expected = (run(one, grid, block, *arguments)[-1] for one in (result, original(result)))
    np.testing.assert_array_equal(actual, expected)


def plain_arguments(m, n, d, ld):
    """No buffer is longer than it must be, so the device faults on any access beyond the author's."""
    return m, n, d, ld, integers((m - 1) * ld + d, 1), integers(d * n, 2), integers(m * n, 3)


@pytest.mark.sampled
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    "sizes", [(136, 200, 72, 80), (16, 16, 128, 128), (131, 133, 67, 67), (70, 64, 33, 40), (65, 130, 64, 64)]
)
def test_a_product_is_right_at_any_size(sizes, is_large):
    m, n = (1280, 1280) if is_large else sizes[:2]  # The launch decides the size of the tiles.
    compare("plain", (blocks(n, 16), blocks(m, 16)), (16, 16), *plain_arguments(*sizes))


@pytest.mark.filterwarnings("ignore:.*infinite or NaN")
@pytest.mark.parametrize("sizes", [(70, 72, 40, 48), (70, 71, 37, 41)])
def test_a_nan_stays_in_its_row_and_column(sizes):
    m, n, d, ld, a, b, c = plain_arguments(*sizes)
    a[[at for at in range(len(a)) if at % ld >= d]] = np.nan  # Between the rows.
    a[3 * ld], b[d * n - 1] = np.nan, np.inf
    compare("plain", (5, 5), (16, 16), m, n, d, ld, a, b, c)


@pytest.mark.parametrize(
    "sizes", [(3, 64, 64, 64), (64, 1, 64, 64), (64, 64, 2, 2), (32, 32, 16, 16), (64, 64, 32, 0)]
)
def test_the_launcher_refuses_a_degenerate_shape(sizes):
    compare("plain", (4, 4), (16, 16), *plain_arguments(*sizes), takes="k_halfi")


def test_a_launch_that_leaves_rows_out_neither_reads_nor_writes_them():
    m, n, d, ld, a, b, c = plain_arguments(200, 200, 32, 32)
    compare("plain", (5, 3), (16, 24), m, n, d, ld, a[: 72 * ld], b, c)


@pytest.mark.parametrize(("m", "n", "d", "ld"), [(72, 128, 24, 80), (67, 69, 19, 67)])
def test_transposed_factors_in_a_batch_keep_the_epilogue(m, n, d, ld):
    buffers = integers((2 * d - 1) * ld + m, 1), integers(n * d, 2), integers(2 * m * n, 3)
    compare("batched", (blocks(m, 32), blocks(n, 8), 2), (32, 8), m, n, d, ld, *buffers)


@pytest.mark.parametrize(("n", "d"), [(136, 32), (67, 38)])
def test_a_flat_position_and_a_causal_mask(n, d):
    buffers = integers(2 * n * d, 1), integers(2 * n * d, 2), integers(4 * n * n, 3)
    compare("causal", (blocks(4 * n * n, 256),), (256,), 2, n, d, d, *buffers)


def test_a_product_of_fixed_size_is_validated_on_a_corner():
    source = product(PLAIN.replace("< d", "< 512").replace("ld", "512"), "row < 512 && col < 512")
    kernel = entry(convert(source.replace("* n +", "* 512 +"), check=True))
    assert (kernel["mapped_entry"], kernel["validation"]["status"]) == ("k_half_tensor", "passed")


def test_it_builds_for_an_old_gpu_without_the_half_operators():
    flags = [f"-D__CUDA_NO_{what}__" for what in ("HALF_OPERATORS", "HALF2_OPERATORS", "HALF_CONVERSIONS")]
    ptx = compile_ptx(converted("plain").source, arch="sm_75", options=["-std=c++11", *flags]).ptx
    assert "wmma.mma" in ptx and "cp.async" not in ptx


def test_converting_it_again_adds_nothing():
    source = converted("plain").source
    assert convert(source).source == source


def loop(term, header="int i = 0; i < d; ++i"):
    return f"for ({header}) {term};"


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (product(loop("sum += A[row * d + i] * B[i * n + col]", "int i = 0; i <= row; ++i")), {}, "sizes"),
        (product(loop("sum += A[row * d + i] * B[i * n + col]", "int i = 0; i < d; i += 2")), {}, "by one"),
        (product(loop("sum += A[row * d + i] * B[i * n + col] * B[i]")), {}, "other than products"),
        (product(loop("sum = sum * 0.5f + A[row * d + i] * B[i * n + col]")), {}, "other than products"),
        (product(loop("sum += (A[row * d + i] - A[row]) * B[i * n + col]")), {}, "other than products"),
        (product(loop("if (i != row) sum += A[row * d + i] * B[i * n + col]")), {}, "branches"),
        (product(loop("sum += A[row * d + i + col] * B[i * n + col]")), {}, "a row of one matrix"),
        (product(loop("sum += A[row * d + 2 * i] * B[i * n + col]")), {}, "no neighbouring"),
        (product(loop("sum += C[row * n + i] * B[i * n + col]")), {}, "may write"),
        (product(guard="row < m && col < row"), {}, "rectangle"),
        (product(above="#pragma halfconv keep(B)"), {}, "stored as half"),
        (product(), {"pack": "always"}, "reorder"),
    ],
)
def test_a_near_miss_is_declined(source, options, reason):
    result = convert(source, **options)
    (change,) = [one for one in result._conversion.attempts[0].planner.changes if one.kind == "tensor"]
    assert not change.made and reason in change.text
    assert entry(result)["status"] == "converted" and "mma" not in result.source
