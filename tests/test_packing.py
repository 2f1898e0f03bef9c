"""The packed entry: the same bits as the scalar one, by wider accesses."""

import numpy as np
import pytest
from harness import INDEX, SAXPY, blocks, convert, elementwise, entry, launch, names, original, run, uniform

STENCIL = """
__global__ void k(const float *in, float *out, int width, int height) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < 1 || y < 1 || x >= width - 1 || y >= height - 1) return;
  int at = y * width + x;
  out[at] = in[at - 1] + in[at + 1] + in[at - width] + in[at + width] - in[at];
}
"""


@pytest.mark.parametrize("width", [2, 4, 8])
def test_packing_changes_no_bits_at_any_size(width):
    packed, scalar = (
        convert(f"#pragma halfconv width({width})\n{SAXPY}", pack="always"),
        convert(SAXPY, pack="never"),
    )
    assert entry(packed)["width"] == width
    for n in (1, 7, 8, 255, 257):
        for block in (8, 40, 100, 33):
            arguments = blocks(n, block), block, n, 1.7, uniform(n), uniform(n, seed=1)
            assert run(packed, *arguments)[1].tobytes() == run(scalar, *arguments)[1].tobytes()


def test_saxpy_moves_half_the_bytes_in_a_third_of_the_instructions():
    n, result = 1 << 16, convert(SAXPY)
    before, after = (
        launch(version, n // 256, 256, n, 2.5, uniform(n), uniform(n), count=True).counts
        for version in (original(result), result)
    )
    assert after.global_bytes * 2 == before.global_bytes
    assert after.global_bytes == 16 * after.global_accesses
    assert after.instructions * 3 <= before.instructions


@pytest.mark.parametrize(
    ("offset", "n", "threads"), [(0, 1 << 16, 1 << 13), (3, 1 << 16, 1 << 16), (0, 1024, 1024)]
)
def test_misaligned_and_small_launches_take_the_scalar_entry(offset, n, threads):
    base = uniform(2 * n + 16)
    x, y = base[: n + 16], base[n + offset : 2 * n + offset]
    expected = 2 * x[:n] + y
    assert launch(convert(SAXPY), n // 256, 256, n, 2.0, x, y, count=True).counts.threads == threads
    np.testing.assert_allclose(y, expected, atol=2e-3)


def test_a_kernel_with_no_bounds_test_stops_where_its_grid_does():
    result = convert(f"__global__ void k(float *y) {{ {INDEX} y[i] += 1; }}", pack="always")
    y = np.zeros(3 * 40, np.float32)
    assert launch(result, 3, 40, y, count=True).counts.threads == 40
    assert (y == 1).all()


@pytest.mark.parametrize("block", [16, 20, 64])
def test_blocks_and_threads_keep_their_logical_numbers(block):
    source = """__global__ void k(float *y, int n) {
      for (int c = threadIdx.x; c < n; c += blockDim.x)
        y[blockIdx.x * n + c] += (threadIdx.x & 63) + (gridDim.x & 15);
    }"""
    result = convert(source, pack="always")
    arguments = 11, block, np.zeros(11 * 75, np.float32), 75
    np.testing.assert_array_equal(run(result, *arguments), run(original(result), *arguments))


@pytest.mark.sampled
@pytest.mark.parametrize("width", [3, 61, 64])
def test_a_stencil_stays_in_bounds_on_rows_of_any_length(width):
    packed, scalar = convert(STENCIL, pack="always"), convert(STENCIL, pack="never")
    arguments = (blocks(width, 16), 3), (16, 4), uniform(width * 11), uniform(width * 11, seed=1), width, 11
    np.testing.assert_array_equal(run(packed, *arguments), run(scalar, *arguments))


def test_a_stencil_takes_its_neighbours_from_the_centre():
    counts = launch(
        convert(STENCIL, pack="always"), (32, 2), (32, 4), uniform(8192), uniform(8192), 1024, 8, count=True
    ).counts
    assert counts.global_accesses < 1.5 * 1022 * 6  # The original makes six for each point.


def test_neighbours_with_no_centre_still_take_one_wide_load():
    source = STENCIL.replace(" - in[at];", ";")
    result, launched = (
        convert(source, pack="always"),
        ((8, 4), (32, 8), uniform(8192), uniform(8192), 256, 32),
    )
    before, after = (launch(one, *launched, count=True).counts for one in (original(result), result))
    assert after.global_sectors < before.global_sectors
    assert np.array_equal(run(result, *launched)[1], run(convert(source, pack="never"), *launched)[1])


def test_float_is_not_packed_where_that_would_add_sectors():
    source = elementwise("y[i] = x[i + 1] + x[n + i + 3];")
    result = convert(source, storage="float")
    assert entry(result)["width"] == 1 and "not-packed" in names(result)
    assert entry(convert(source, storage="float", memory="never"))["width"] == 4


def test_a_masked_lane_is_neither_read_nor_rewritten():
    result = convert(elementwise("if (x[i] > 0) y[i] += x[i];"), pack="always")
    x = np.concatenate([np.ones(13, np.float32), -np.ones(51, np.float32)])
    y = np.zeros(13, np.float32)  # Any access by an inactive lane is out of bounds.
    launch(result, 1, 64, x, y, 64)
    assert (y == 1).all()


def test_both_sides_of_a_branch_share_one_wide_store():
    result = convert(elementwise("if (x[i] > 0) y[i] = x[i]; else y[i] = 0.1f * x[i];"), pack="always")
    assert launch(result, 1, 64, uniform(64), uniform(64), 64, count=True).counts.global_accesses == 16


def test_an_atomic_runs_once_for_each_active_lane():
    result = convert(elementwise("if (x[i] > 0) atomicAdd(y, 1.0f);"), pack="always")
    x, y = uniform(203), np.zeros(1, np.float32)
    launch(result, 4, 64, x, y, 203)
    assert (entry(result)["width"], y[0]) == (8, (x > 0).sum())


@pytest.mark.parametrize(
    ("body", "pack", "cause"),
    [
        ("for (int k = 0; k < n; k += 2) y[i] += x[i * n + k];", "auto", "neighbouring elements of x"),
        ("y[i] = y[i + 1] + x[i];", "always", "its neighbour writes"),
        ("y[atomicAdd((int *)x, 1)] = 1;", "always", "through an atomic"),
    ],
)
def test_a_kernel_that_is_not_packed_says_why(body, pack, cause):
    result = convert(elementwise(body), pack=pack, memory="never")
    assert (entry(result)["status"], entry(result)["width"]) == ("converted", 1)
    assert cause in result.diagnostics[names(result).index("not-packed")].message


def test_many_variables_make_a_narrower_pack():
    body = (
        "".join(f"float v{k} = tanhf(x[i] + {k});" for k in range(20))
        + "y[i] = "
        + "+".join(f"v{k}" for k in range(20))
        + ";"
    )
    assert entry(convert(elementwise(body)))["width"] in (2, 4)


ROWS = """__global__ void k(const float *x, float *y, float *total, int n) {
  const float *row = x + threadIdx.x * n;
  for (int j = 0; j < n; j++) total[threadIdx.x] += row[j];
  for (int j = 0; j <= n - 1; ++j) { int at = threadIdx.x * n + j; y[at] = row[j] * 0.5f + y[at]; }
}"""


@pytest.mark.parametrize("n", [5, 29, 64])
def test_a_thread_that_walks_a_row_packs_its_iterations(n):
    packed, scalar = convert(ROWS, memory="never"), convert(ROWS, pack="never")
    arguments = 1, 7, uniform(7 * n), uniform(7 * n, seed=1), np.zeros(7, np.float32), n
    for ours, theirs in zip(run(packed, *arguments), run(scalar, *arguments), strict=True):
        assert ours.tobytes() == theirs.tobytes()
    counts = launch(packed, *arguments, count=True).counts
    assert counts.threads == 7
    assert n % 8 or counts.global_accesses == 7 * (4 * n // 8 + 2)


@pytest.mark.sampled
@pytest.mark.parametrize("shift", [0, 1, 7, 8, -1, -8])
def test_packed_iterations_keep_their_order_when_buffers_overlap(shift):
    results = []
    for pack in ("auto", "never"):
        memory = uniform(100)
        x, y = memory[16:56], memory[16 + shift : 56 + shift]
        launch(convert(ROWS, pack=pack), 1, 1, x, y, memory[30:31], 40)
        results.append(memory.tobytes())
    assert results[0] == results[1]


def test_pointers_and_indices_that_are_moved_along_stay_contiguous():
    body = """int at = 0; at += blockIdx.x * blockDim.x; at += threadIdx.x;
      x += at; y += i; for (int k = 0; k < 2; ++k) { *y += *x; x += n; }"""
    packed, scalar = convert(elementwise(body), pack="always"), convert(elementwise(body), pack="never")
    for n in (61, 64):
        arguments = 2, 32, uniform(2 * n), uniform(n, seed=1), n
        assert run(packed, *arguments)[1].tobytes() == run(scalar, *arguments)[1].tobytes()
    counts = launch(packed, *arguments, count=True).counts
    assert counts.global_bytes == 16 * counts.global_accesses


def test_a_kernel_too_large_to_pack_is_still_narrowed(monkeypatch):
    monkeypatch.setattr("halfconv.widths.MAX_PACKED_SIZE", 10)
    result = convert(SAXPY, pack="always")
    assert (entry(result)["narrowed"], entry(result)["width"]) == (["x", "y"], 1)
    assert "packing would multiply" in result.diagnostics[names(result).index("not-packed")].message
