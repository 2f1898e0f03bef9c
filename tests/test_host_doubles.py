"""Under --narrow-double, host code holds buffers of doubles in the narrow format."""

import json
import subprocess
import sys

import pytest

import halfconv

PROGRAM = r"""
#include <cstdio>
#define UP cudaMemcpyHostToDevice
#define DOWN cudaMemcpyDeviceToHost
__global__ void twice(const double *from, double *to, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = 2 * from[i] + 1;
}
struct Held { double *values; };
const int n = 203;
static double in[n], out[n];
int main() {
  for (int i = 0; i < n; i++) in[i] = VALUE;
  double *x, *y, *spare;
  cudaMalloc(&x, n * sizeof *x); cudaMalloc(&y, sizeof in); cudaMalloc((void **)&spare, sizeof in);
  cudaMemcpy(spare, in, sizeof in, UP);
  cudaMemcpy(x, spare, sizeof in, cudaMemcpyDeviceToDevice);
  cudaMemset(x + 5, 0, 3 * sizeof(double));
  USE
  twice<<<4, 64>>>(x, y, n);
  cudaMemcpy(out + 1, y + 2, (n - 2) * sizeof(double), DOWN);
  for (double value : out) printf("%.4g\n", value);
}
"""


def program(value="i % 17 - 5", use=""):
    return PROGRAM.replace("VALUE", value).replace("USE", use)


def command(folder, verb, source, *words):
    (path := folder / "program.cu").write_text(source)
    words = [sys.executable, "-m", "halfconv", verb, path, "--device", "cpu", *words]
    return subprocess.run(words, capture_output=True, text=True)


@pytest.mark.sampled
@pytest.mark.parametrize("storage", ["half", "float"])
def test_check_compares_narrowed_doubles_with_the_originals(storage, tmp_path):
    words = ["--narrow-double", "--storage", storage, "--report", tmp_path / "report.json"]
    done = command(tmp_path, "check", program("(i % 17 - 5) / 3.0"), *words)
    assert done.returncode == 0, done.stdout + done.stderr
    buffers = {one["name"]: one for one in json.loads((tmp_path / "report.json").read_text())["buffers"]}
    assert [buffers[name]["narrowed_to"] for name in ("x", "y", "spare")] == [storage] * 3
    assert 0 < buffers["y"]["error"] < {"half": 1e-3, "float": 1e-7}[storage]


def test_doubles_beyond_the_format_are_reported(tmp_path):
    result = halfconv.convert(program("1e200"), narrow_double=True, storage="bfloat16", check=False)
    said = command(tmp_path, "run", result.source).stderr
    assert "'spare' has values that overflow float" in said and "'y' came back with non-finite" in said


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        ("cudaMemcpyAsync(x, in, 8, UP);", "only in a synchronous copy"),
        ("float two[2] = {}; cudaMemcpy(x, two, 8, UP);", "not known to be double"),
        ("Held one = {x}, other = {in}; (void)one, (void)other;", "whose objects would differ"),
        ("float *view = (float *)x; cudaMemset(view + 1, 0, 4);", "as floats and as doubles"),
    ],
)
def test_a_buffer_stays_double_with_a_reason(use, reason):
    result = halfconv.convert(program(use=use), narrow_double=True, check=False)
    buffers = {one["name"]: one for one in result.report["buffers"]}
    assert [buffers[name]["format"] for name in ("x", "spare", "y")] == ["double", "double", "half"]
    assert reason in buffers["x"]["reason"]


def test_doubles_are_left_alone_unless_asked_for():
    assert halfconv.convert(program(), check=False).source == program()
