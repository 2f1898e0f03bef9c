"""Tiles in shared memory. Buffers have no element to spare, so a load too many is a fault."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from harness import convert, entry, launch, original, run, uniform
from tile_cases import CASES, ROWS, Case, X, Y, rows

from halfconv.passes.memory import mappings

FLOAT = {"storage": "float", "arith": "float"}
# Sizes, and how much of them the launch covers.
LAUNCHES = [((70, 67, 33), 1), ((33, 17, 19), 0.5), ((17, 9, 1), 5), ((40, 40, 0), 1), ((40, 0, 0), 2)]
GOLDEN = Path(__file__).parent / "golden" / "product_tiled.cu"


@pytest.fixture
def tiled(monkeypatch):
    """Converts with one mapping on offer."""

    def conversion(source, mapping="tiled", **options):
        for other in set(mappings.MAPPINGS) - {mapping}:
            monkeypatch.delitem(mappings.MAPPINGS, other)
        return convert(source, **{**FLOAT, "memory": "always", "pack": "never", **options})

    return conversion


def change(result, kind="tiled"):
    return next(one for one in entry(result)["memory"] if one["kind"] == kind)


def gain(result, *arguments):
    before, after = (launch(one, *arguments, count=True).counts for one in (original(result), result))
    return before.global_sectors / after.global_sectors


def assert_same(result, reference, *arguments, **settings):
    for ours, theirs in zip(run(result, *arguments, **settings), run(reference, *arguments), strict=True):
        assert ours.tobytes() == theirs.tobytes()


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_tiles_save_sectors_and_change_no_bits(tiled, case):
    result = tiled(case.source)
    reference = original(result)
    for sizes, cover in LAUNCHES:
        assert_same(result, reference, *case.launch(*sizes, cover=cover), contrary=cover == 1)
    assert gain(result, *case.launch(256, 64, 32)) >= case.gain


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["product_nt", "upper_triangle", "softmax"])
def test_large_tiles_packed_in_half_equal_the_plain_entry(tiled, name):
    case, half = CASES[name], {"storage": "half", "arith": "float"}
    result = tiled(case.source, "tiled_large", pack="always", **half)
    assert change(result, "tiled_large")["made"]
    reference = convert(case.source, pack="never", memory="never", **half)
    for sizes, cover in LAUNCHES[:3]:
        assert_same(result, reference, *case.launch(*sizes, cover=cover))


@pytest.mark.parametrize("name", ["product", "matvec", "transpose"])
def test_the_estimate_chooses_tiles(name):
    case = CASES[name]
    assert gain(convert(case.source, **FLOAT), *case.launch(256, 64, 64)) >= case.gain


def test_with_no_guard_only_the_launched_threads_load(tiled):
    body = f"""int j = {X}, i = {Y};
  for (int k = 0; k < p; k++) C[i * n + j] += A[i * p + k] * B[k * n + j];"""
    case = Case(body, "m * p, p * n, m * n", "n, m")
    result, arguments = tiled(case.source), case.launch(21, 35, 40, block=(5, 3))
    assert_same(result, original(result), *arguments)
    assert gain(result, *arguments) > 3


def test_a_block_with_no_thread_in_the_loop_loads_nothing(tiled):
    case = rows("if (i < m - p) return;\n  for (int j = 0; j < n; j++) C[i] += A[i * n + j] * B[j];")
    result, empty = tiled(case.source.replace("float *", "float *__restrict__ ")), uniform(0)
    counts = launch(result, 1, 64, empty, empty, empty, 50, 40, 0, count=True).counts
    assert (counts.threads, counts.global_accesses) == (2 * 256, 0)


def test_a_call_in_place_keeps_its_own_order(tiled):
    case = rows("for (int j = 1; j < n; j++) C[i * n + j] = A[i * n + j - 1] + 1;")
    result, data = tiled(case.source), np.zeros(40 * 70, np.float32)
    assert change(result)["made"]
    launch(result, 1, 64, data, uniform(0), data, 40, 70, 0)
    assert (data.reshape(40, 70) == np.arange(70)).all()


def test_rows_of_arrays_and_members_of_vectors(tiled):
    source = f"""#define N 70
__global__ void kernel(const float A[][N], const float4 *B, float *C, int m) {{
  {ROWS}
  for (int j = 0; j < N; j++) C[i] += A[i][j] * B[j].x + B[j].w;
}}"""
    result, arguments = tiled(source), (1, 64, uniform(50 * 70), uniform(280), uniform(50), 50)
    assert "B_w_tile" in result.source
    assert_same(result, original(result), *arguments)
    assert gain(result, *arguments) > 3


IN_TURNS = """#define TILE 32
#define BLOCK_ROWS 8
__global__ void kernel(float *out, const float *in, int width, int height) {
  int x = blockIdx.x * TILE + threadIdx.x, y = blockIdx.y * TILE + threadIdx.y;
  int from = x + width * y;
  for (int j = 0; j < TILE; j += BLOCK_ROWS)
    if (x < width && y + j < height) out[x * height + y + j] = in[from + j * width];
}
"""


@pytest.mark.parametrize("block_rows", [8, 4])
def test_a_transpose_whose_threads_take_rows_in_turns(tiled, block_rows):
    result = tiled(IN_TURNS)
    arguments = (3, 2), (32, block_rows), uniform(70 * 45), uniform(70 * 45, seed=1), 70, 45
    assert_same(result, original(result), *arguments)
    assert (gain(result, *arguments) > 3) == (block_rows == 8)


def test_turns_that_differ_by_more_than_their_row_stay_turns(tiled):
    result = tiled(IN_TURNS.replace("j * width]", "j * width] * j"))
    assert_same(result, original(result), (3, 2), (32, 8), uniform(70 * 45), uniform(70 * 45, seed=1), 70, 45)


def test_a_store_to_a_module_variable_stays(tiled):
    case = rows("for (int j = 0; j < n; j++) C[i] += A[i * n + j];\n  seen = 1;")
    source = tiled("__device__ int seen;\n" + case.source.replace("float *", "float *__restrict__ ")).source
    assert "seen = 1;" in source.partition("kernel_half_tiled(")[2]


DECLINED = {
    "leave its loop early": "for (int j = 0; j < n; j++) { if (A[i * n + j] > 0) break; C[i] += 1; }",
    "count steadily": "for (int j = 1; j < n; j *= 2) C[i] += A[i * n + j];",
    "may wrap": "for (size_t j = i - 1; j < n; j++) C[i] += A[i * n + j];",
    "used again before": "for (int j = 2; j < n; j++) C[i * n + j] += C[i * n + j / 2];",
    "reaches its loop": "if (C[i] > 0) for (int j = 0; j < n; j++) C[i] += A[i * n + j];",
    "which elements of A": "for (int j = 0; j < n; j++) if (C[i] < 1) C[i] += A[i * n + j];",
    "cannot tell when": "if (i > 9) for (int j = 0; j < n / p; j++) C[i] += A[i * n + j];",
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_cannot_be_staged_says_why(tiled, reason):
    found = change(tiled(rows(DECLINED[reason]).source))
    assert not found["made"]
    assert reason in found["text"]


@pytest.mark.parametrize("name", ["product_nt", "matvec", "transpose"])
def test_opencl(tiled, opencl, name):
    case = CASES[name]
    source = case.source.replace("__global__ void kernel", "__kernel void work").replace(
        "(const", "(__global const"
    )
    source = re.sub(r", (const )?float \*", r", __global \1float *", source)
    source = source.replace(X, "get_global_id(0)").replace(Y, "get_global_id(1)")
    options = {"language": "opencl", "storage": "half", "pack": "always" if name == "product_nt" else "never"}
    result = tiled(f"#pragma OPENCL FP_CONTRACT OFF\n{source}", **options)
    assert change(result)["made"]
    # Small integers make every sum exact, in half too.
    grid, block, *arrays, m, n, p = case.launch(70, 67, 33)
    assert_same(result, original(result), grid, block, *(np.round(2 * one) for one in arrays), m, n, p)


def test_a_tiled_product_reads_like_the_textbook(tiled):
    """After a deliberate change, HALFCONV_UPDATE_GOLDEN=1 rewrites the file."""
    (text,) = re.findall(r"(?ms)^__global__[^\n]*_tiled\(.*?^}\n", tiled(CASES["in_memory"].source).source)
    if os.environ.get("HALFCONV_UPDATE_GOLDEN"):
        GOLDEN.write_text(text)
    assert text == GOLDEN.read_text()


def test_a_value_that_only_guarded_threads_work_out_is_not_taken_for_the_whole_blocks(tiled):
    body = "int length = n / p; float s = 0; for (int k = 0; k < length; k++) s += A[i * n + k]; C[i] = s;"
    case = rows(body, "m * n, 1, m", f"int i = {X};")
    result = tiled(case.source)
    assert change(result)["made"]
    assert_same(result, original(result), *case.launch(256, 80, 2))
