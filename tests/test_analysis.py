"""What isl says of a kernel's accesses, held against what the CPU device counts."""

import json

import islpy as isl
import numpy as np
import pytest
from harness import convert, elementwise, launch, original

from halfconv.cli.main import main

MATRIX = """#pragma halfconv value(n, 96) grid(3, 24) block(32, 4)
__global__ void k(const float *a, const int *at, float *out, int n) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < n && y < n) out[y * n + x] = a[%s];
}
"""


def accesses(tmp_path, source, buffer):
    (tmp_path / "k.cu").write_text(source)
    assert main(["analyze", str(tmp_path / "k.cu"), "--report", str(tmp_path / "k.json")]) == 0
    (kernel,) = json.loads((tmp_path / "k.json").read_text())["kernels"]
    return [access for access in kernel["accesses"] if access["buffer"] == buffer]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("index", "kind", "stride", "footprint"),
    [
        ("y * n + x", "contiguous", "1", [0, 9215]),
        ("y * n + x + 1", "contiguous", "1", [1, 9216]),
        ("x * n + y", "strided", "n", [0, 9215]),
        ("2 * x", "strided", "2", [0, 190]),
        ("n - 1 - x", "reversed", "-1", [0, 95]),
        ("y", "uniform", "0", [0, 95]),
        ("x / 4", "irregular", None, [0, 23]),
        ("x % 8", "irregular", None, [0, 7]),
    ],
)
def test_pattern_footprint_and_sectors(tmp_path, index, kind, stride, footprint):
    (access,) = accesses(tmp_path, MATRIX % index, "a")
    assert (access["kind"], access["lane_stride"], access["footprint"], access["line"]) == (
        kind,
        stride,
        footprint,
        4,
    )
    arrays = np.ones(footprint[1] + 1, np.float32), np.zeros(1, np.int32), np.zeros(96 * 96, np.float32)
    counts = launch(original(convert(MATRIX % index)), (3, 24), (32, 4), *arrays, 96, count=True).counts
    warps, store_sectors = 96 * 96 // 32, 4
    assert access["sectors"] == counts.global_sectors / warps - store_sectors


def test_a_symbolic_row_length_is_delinearised(tmp_path):
    (access,) = accesses(tmp_path, MATRIX % "(y + 1) * n + x - 2", "a")
    thread = isl.Set("[n] -> { [1, 2, 0, 5, 3, 0] : n = 1000 }")
    element = thread.apply(isl.Map(access["relation"])).sample_point()
    assert [element.get_coordinate_val(isl.dim_type.set, k).to_python() for k in (0, 1)] == [
        2 * 4 + 3 + 1,
        32 + 5 - 2,
    ]


@pytest.mark.parametrize(
    ("index", "aligned", "conditions"),
    [("x + 8", True, []), ("x + 1", False, []), ("y * n + x", None, ["n"])],
)
def test_alignment(tmp_path, index, aligned, conditions):
    (access,) = accesses(tmp_path, MATRIX % index, "a")
    assert (access["aligned"], access["aligned_if"]) == (aligned, conditions)


def test_a_gather_is_indirect(tmp_path):
    (access,) = accesses(tmp_path, MATRIX % "at[x]", "a")
    assert (access["kind"], access["sectors"]) == ("indirect", None)


@pytest.mark.parametrize(
    ("body", "footprint"),
    [
        ("for (int k = 2; k < 9; k += 3) y[i] += x[k];", [2, 8]),
        ("const float *p = x + 4; int k = 0; while (k < 3) { y[i] += *p; p += 2; ++k; }", [4, 8]),
        ("auto *p = (const float4 *)x; for (int k = 0; k < 3; ++k, ++p) y[i] += p->y;", [1, 9]),
        ("int k = i - 1; if (k < 0) k = 0; y[i] = x[k];", [0, 98]),
        ("y[i] = x[min(i + 5, n - 1)];", [5, 99]),
        ("unsigned u = i - 3; y[i] = u < 5 ? x[u] : 0;", [0, 4]),
        ("bool inside = i > 9 && i < 20; if (!inside) return; y[i] = x[i];", [10, 19]),
    ],
)
def test_footprints_follow_control_flow(tmp_path, body, footprint):
    (access,) = accesses(tmp_path, elementwise(body, above="#pragma halfconv value(n, 100)"), "x")
    assert access["footprint"] == footprint


def test_the_listing_shows_each_access_under_its_line(tmp_path, capsys):
    accesses(tmp_path, elementwise("for (int k = 0; k < n; ++k) y[i] += x[i * n + k];"), "x")
    listing = capsys.readouterr().out
    assert "5 | for (int k = 0;" in listing
    assert "uncoalesced (stride n); 32 sectors per warp" in listing
    assert "the same element in every iteration of k" in listing
