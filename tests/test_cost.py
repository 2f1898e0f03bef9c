"""Estimated sectors against the CPU device's counts, and what `analyze` makes of them."""

import json
import runpy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from harness import INDEX, SAXPY, convert, elementwise, launch, original

from halfconv.analysis.cost import estimate
from halfconv.analysis.relations import Setting
from halfconv.analysis.typical import typical_launch
from halfconv.cli.main import main
from halfconv.frontend.program import Program
from halfconv.models.profiles import load_profile

ROOT = Path(__file__).parents[1]
SECTORS = runpy.run_path(str(ROOT / "benchmarks/sectors.py"))
MATMUL = (ROOT / "kernels/matmul.cu").read_text()
MATRIX = f"""
__global__ void k(const float *a, float *y, int n, int pivot) {{
  {INDEX}
  int j = blockIdx.y * blockDim.y + threadIdx.y;
  %s
}}"""


@cache
def function_of(source):
    (kernel,) = Program("k.cu", source.encode(), "sm_80", (), (), (), False).kernels
    return kernel.function


def ragged(source, converted, **options):
    conversion = convert(source, **options)._conversion
    found = (SECTORS["comparisons"](conversion, one, converted, 6000) for one in conversion.attempts)
    return [next(each) for each in found]


@pytest.mark.slow
def test_the_example_kernels_are_within_five_percent():
    paths = [path for path in sorted((ROOT / "kernels").glob("*.cu")) if path.stem != "spmv_csr"]
    found = ragged("\n".join(path.read_text() for path in paths), False, memory="never", pack="never")
    assert {one.name for one in found if not one.cost.exact} == {"embedding"}
    assert [str(one) for one in found if abs(one.error) > 0.05] == []


@pytest.mark.slow
def test_what_the_compiler_merges_hoists_and_unrolls_is_within_five_percent():
    found = ragged((ROOT / "tests/awkward_accesses.cu").read_text(), False, memory="never", pack="never")
    assert [str(one) for one in found if abs(one.error) > 0.05 or not one.cost.exact] == []


@pytest.mark.parametrize("name", ["saxpy", "matmul", "bias_leaky_relu"])
def test_a_packed_entry_is_within_five_percent(name):
    (one,) = ragged((ROOT / f"kernels/{name}.cu").read_text(), True, pack="always")
    assert one.cost.exact
    assert abs(one.error) <= 0.05


@pytest.mark.parametrize("pivot", [0, 20_000, 32_600])
def test_a_large_launch_is_sampled_well_however_little_of_it_works(pivot):
    function = function_of(MATRIX % "if (i >= pivot && j >= pivot && i < n && j < n) y[j * n + i] = 0;")
    cost = estimate(function, Setting((32, 8, 1), (1024, 4096, 1), {"n": 32_768, "pivot": pivot}))
    assert cost.sectors == pytest.approx((32_768 - pivot) ** 2 / 8, rel=0.05)


def test_sizes_and_width_stand_for_narrowing_and_packing():
    function, setting = function_of(SAXPY), Setting((256, 1, 1), (4096, 1, 1), {"n": 1 << 20})
    wide, narrow = estimate(function, setting), estimate(function, setting, {"x": 2, "y": 2}, 8)
    assert (wide.sectors, narrow.sectors) == (3 << 17, 3 << 16)
    assert sum(one.requests for one in wide.shares) == 8 * sum(one.requests for one in narrow.shares)
    assert wide.dram_bytes == pytest.approx(12 << 20, rel=0.01)
    assert wide.bound == "DRAM"
    assert wide.seconds > 1.3 * narrow.seconds  # The launch itself is near half of it.
    assert estimate(function, setting, gpu=load_profile("t4").hardware).seconds > 5 * wide.seconds


def test_packed_iterations_take_one_sector_for_several():
    function = function_of(
        elementwise("float s = 0; for (int k = 0; k < n; k++) s += x[i * n + k]; y[i] = s;")
    )
    setting = typical_launch(function)
    plain, packed = estimate(function, setting), estimate(function, setting, {}, 4, "iterations")
    assert plain.sectors / packed.sectors == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize(("row", "passes"), [(32, 32), (33, 1)])
def test_bank_conflicts(row, passes):
    body = (
        f"__shared__ float t[32][{row}]; t[threadIdx.x][0] = x[i]; __syncthreads(); y[i] = t[0][threadIdx.x];"
    )
    cost = estimate(function_of(elementwise(body)), Setting((32, 1, 1), (1, 1, 1), {"n": 32}))
    assert [one.passes for one in cost.shares if one.space == "shared"] == [passes, 1]


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = x[(int)x[i]];",
        "if (x[i] > 0) y[i] = 1;",
        "if (x[i] > 0) return; y[i] = 1;",
        "for (int k = 0; k < x[0]; k++) y[i * n + k] = 1;",
        "for (int k = 0;; k++) y[i + k] = 1;",
        "memcpy(y + i, x + i, n);",
    ],
)
def test_a_guess_is_owned_up_to(body):
    function = function_of(elementwise(body))
    assert not estimate(function, typical_launch(function)).exact


@pytest.mark.parametrize(
    ("body", "values", "grid"),
    [
        (
            "if (i > pivot && j > pivot && i < n && j < n) y[j * n + i] -= a[pivot * n + i];",
            (2048, 2),
            (64, 256),
        ),
        ("if (i < n && j < pivot) y[j * 512 + i] = 0;", (512, 2048), (16, 256)),
        ("if (i <= j && j < n) y[j * n + i] = a[pivot];", (2048, 2), (64, 256)),
    ],
)
def test_the_typical_launch_covers_the_work(body, values, grid):
    setting = typical_launch(function_of(MATRIX % body))
    assert (tuple(setting.values.values()), setting.grid, setting.block) == (values, (*grid, 1), (32, 8, 1))


def analyzed(tmp_path, source, name="k.cu"):
    (tmp_path / name).write_text(source)
    assert main(["analyze", str(tmp_path / name), "--report", str(tmp_path / "k.json")]) == 0
    return json.loads((tmp_path / "k.json").read_text())["kernels"][0]


def test_analyze_estimates_the_launch_that_the_file_makes(tmp_path, capsys):
    host = """
    void multiply(int n, float *a, float *b, float *c) {
      dim3 block(16, 8), grid((n + block.x - 1) / block.x, (n + block.y - 1) / block.y);
      matmul<<<grid, block>>>(n, n, n / 2, a, b, c);
    }
    int main() { int n = 75; multiply(n, 0, 0, 0); }"""
    kernel = analyzed(tmp_path, MATMUL + host)
    assert kernel["launch"] == {
        "grid": [5, 10, 1],
        "block": [16, 8, 1],
        "values": {"m": 75, "n": 75, "k": 37},
    }
    arrays = np.ones((3, 75 * 75), np.float32)
    result = original(convert(MATMUL, memory="never"))
    counts = launch(result, (5, 10), (16, 8), 75, 75, 37, *(one.copy() for one in arrays), count=True).counts
    assert kernel["estimate"]["sectors"] == pytest.approx(counts.global_sectors, rel=0.05)
    shares = sum(access["estimate"]["sectors"] for access in kernel["accesses"])
    assert shares == pytest.approx(kernel["estimate"]["sectors"], abs=2)

    reuses = {one["buffer"]: {r["scope"]: r["factor"] for r in one["reuses"]} for one in kernel["accesses"]}
    assert reuses == {"A": {"warp": 16, "launch": 5}, "B": {"warp": 2, "block": 8, "launch": 10}, "C": {}}

    (made,) = [change for change in kernel["memory"] if change["made"] and change["kind"] == "tensor"]
    listing = capsys.readouterr().out
    assert f"{made['kind']} made: {made['text']}" in listing
    assert f"{made['before']['sectors']:,} sectors" in listing
    assert "exchanged declined: " in listing


def test_analyze_reads_opencl(tmp_path):
    source = """#pragma halfconv value(n, 512)
    __kernel void k(__global const float *x, __constant float *w, __global float *y, int n) {
      int i = get_global_id(0);
      if (i < n) for (int k = 0; k < n; k++) y[k * n + i] = x[i] * w[k];
    }"""
    kernel = analyzed(tmp_path, source, "k.cl")
    found = {one["buffer"]: one for one in kernel["accesses"]}
    assert [found[name]["estimate"]["sectors"] for name in "xwy"] == [512 * 64, 0, 512 * 64]
    assert found["x"]["reuses"] == [{"scope": "iterations", "factor": 512, "placement": "a register"}]
    assert found["w"]["reuses"][-1]["placement"] == "constant or read-only memory"


def test_analyze_reports_a_hint_that_cannot_be_worked_out(tmp_path, capsys):
    (tmp_path / "k.cu").write_text(elementwise("y[i] = x[i];", above="#pragma halfconv block(2048)"))
    assert main(["analyze", str(tmp_path / "k.cu")]) == 2
    assert "[bad-hint]" in capsys.readouterr().err
