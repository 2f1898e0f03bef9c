"""Validating and loading OpenCL kernels."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from harness import OPENCL_SAXPY, blocks, convert, entry, names, uniform

import halfconv
from halfconv.validate.batch import Batch, Candidate

SUMS = """
__kernel void sums(int n, __global const float *x, __global float *y, __local float *partial) {
  int i = get_global_id(0), own = get_local_id(0);
  partial[own] = i < n ? x[i] : 0.0f;
  for (int step = get_local_size(0) / 2; step > 0; step /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (own < step) partial[own] += partial[own + step];
  }
  if (own == 0) y[get_group_id(0)] = partial[0];
}
"""


def converted(source, **options):
    return convert(source, language="opencl", **options)


def validation(source, **options):
    result = converted(source, check=True, **options)
    assert "backed-off" not in names(result)
    return entry(result)["validation"]


def verdict_after(device, spoil, source=OPENCL_SAXPY):
    conversion = converted(source, arith="half", pack="always")._conversion
    (attempt,) = conversion.attempts
    text = spoil(attempt.emitted.text)
    assert text != attempt.emitted.text
    candidate = Candidate(attempt.kernel, attempt.planner, attempt.plan, replace(attempt.emitted, text=text))
    (verdict,) = Batch(attempt.program, conversion.options, device).check([candidate])
    return verdict


def first_in(name, code):
    """Puts `code` first in every definition of that entry."""

    def spoil(text):
        first, *definitions = text.split(f"void {name}(")
        return f"void {name}(".join([first, *(one.replace("{", f"{{\n{code}\n", 1) for one in definitions)])

    return spoil


def test_the_report_names_the_device_and_what_it_could_not_run(each_opencl):
    result = converted(OPENCL_SAXPY, check=True, arith="half")
    found = entry(result)["validation"]
    assert (found["status"], found["device"], found["device_name"]) == ("passed", "cpu", each_opencl.name)
    assert 0 < found["error"] < 2e-3
    assert ("partly-validated" in names(result)) == bool(found["untested"]) == (not each_opencl.has_half)
    assert found["timing"]["entry"] == entry(result)["entry"]
    assert found["timing"]["original_seconds"] > 0 and found["timing"]["converted_seconds"] > 0


@pytest.mark.parametrize("test", ["ifdef", "ifndef"])
def test_each_branch_that_the_device_can_take_is_run(opencl, test):
    verdict = verdict_after(opencl, first_in("saxpy_half", f"#{test} cl_khr_fp16\na *= 2;\n#endif"))
    assert verdict.status == ("failed" if opencl.has_half or test == "ifndef" else "passed")
    assert ("without cl_khr_fp16" in str(verdict.reason)) == (opencl.has_half and test == "ifndef")


@pytest.mark.parametrize(
    ("name", "code", "reason"),
    [
        ("saxpy_half_x8", "n -= 1;", "disagree"),
        ("saxpy_half_x8", "vstore_half(0.0f, n, y);", "out-of-bounds"),
        ("saxpy_half", "oops;", "does not compile: "),
    ],
)
def test_a_wrong_conversion_fails(opencl, name, code, reason):
    verdict = verdict_after(opencl, first_in(name, code))
    assert verdict.status == "failed"
    assert reason in verdict.reason


def test_an_entry_whose_block_the_device_refuses_is_said_to_be_untested(opencl):
    head = "void saxpy_half_x8("
    verdict = verdict_after(
        opencl, lambda text: text.replace(head, f"__attribute__((reqd_work_group_size(3, 1, 1))) {head}")
    )
    assert verdict.status == "passed"
    assert "saxpy_half_x8, because the device does not take its block" in verdict.untested[0]


def test_a_file_that_needs_the_extension_is_not_built_without_it(opencl):
    needs = "#if !defined(cl_khr_fp16)\n#error it is needed\n#endif\n"
    found = validation(needs + OPENCL_SAXPY, arith="half")
    assert found["status"] == ("passed" if opencl.has_half else "skipped")


class Unsteady:
    """A device on which the original has a race that does not show at first."""

    def __init__(self, device):
        self.device, self.has_run_conversion = device, False

    def __getattr__(self, name):
        return getattr(self.device, name)

    def run(self, launch):
        outcome = self.device.run(launch)
        self.has_run_conversion |= launch.entry != "saxpy"
        x, y = outcome.buffers
        return replace(outcome, buffers=(x, y[::-1].copy())) if self.has_run_conversion else outcome


def test_a_failure_is_not_believed_if_the_original_does_not_repeat(opencl):
    verdict = verdict_after(Unsteady(opencl), lambda text: text + "\n")
    assert verdict.status == "skipped"
    assert "depends on the order of threads" in verdict.reason


def test_local_parameters_are_sized(each_opencl):
    assert validation(SUMS)["status"] == "passed"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y[0] = x[i];", "order of threads"),
        ("__local float t[8]; t[own + 8] = x[i]; y[i] = t[own + 8];", "of the local array t"),
        ("__local float t[2048]; t[own] = x[i]; y[i] = fmax(t[own], t[own + 1024]);", "unwritten"),
    ],
)
def test_a_kernel_with_no_sound_launch_is_skipped(opencl, body, reason):
    head = "__kernel void k(int n, __global const float *x, __global float *y)"
    found = validation(f"{head} {{ int i = get_global_id(0), own = get_local_id(0); {body} }}")
    assert found["status"] == "skipped"
    assert reason in found["reason"]


def test_a_required_block_and_a_plane_chosen_by_the_host(opencl):
    source = """
    __kernel __attribute__((reqd_work_group_size(8, 2, 1)))
    void k(__global const float *x, __global float *y, int planes, int width, int plane) {
      int column = get_global_id(0), row = get_global_id(1), at = (plane * width + row) * width + column;
      if (plane < planes - 1 && row < width - 1 && column < width - 1) y[at] = x[at + width * width + 1];
      else y[at] = 0;
    }"""
    assert validation(source)["status"] == "passed"


def test_macros_and_headers_reach_the_device(opencl, tmp_path):
    (folder := tmp_path / "my headers").mkdir()
    (folder / "scale.h").write_text("// é\nfloat scaled(float v) { return v * SCALE; }\n")
    source = "\ufeff#include <scale.h>\r\n" + OPENCL_SAXPY.replace("a * x[i]", "scaled(x[i])")
    assert validation(source, include_dirs=[folder], defines={"SCALE": "(1 + 2)"})["status"] == "passed"


def test_images_are_not_made_up(opencl):
    source = """
    __kernel void k(__read_only image2d_t image, sampler_t how, __global float *y) {
      y[get_global_id(0)] = read_imagef(image, how, (int2)(get_global_id(0), 0)).x;
    }"""
    assert validation(source)["reason"] == "no image or sampler is generated for image and how"
    with pytest.raises(halfconv.Error, match="launch it with PyOpenCL"):
        halfconv.load(converted(source), "k")


@pytest.mark.parametrize("lacking", ["pyopencl", "platform"])
def test_with_no_device_it_converts_and_says_how_to_get_one(tmp_path, lacking):
    (tmp_path / "in.cl").write_text(OPENCL_SAXPY + SUMS)
    (empty := tmp_path / "empty").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OCL_ICD")}
    if lacking == "pyopencl":
        (empty / "pyopencl.py").write_text("raise ModuleNotFoundError(name='pyopencl')")
    environment |= {"OCL_ICD_VENDORS": str(empty), "PYTHONPATH": str(empty)}
    command = [sys.executable, "-m", "halfconv", "in.cl", "-o", "out.cl", "--report", "report.json"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    (warning,) = [line for line in done.stderr.splitlines() if ": note: " not in line]
    assert done.returncode == 0
    assert all(word in warning for word in ("[no-opencl-device]", "intel-opencl-rt", "pocl-opencl-icd"))
    assert lacking == "platform" or "halfconv[opencl]" in warning
    kernels = json.loads((tmp_path / "report.json").read_text())["kernels"]
    assert {(one["status"], one["validation"]["status"]) for one in kernels} == {("converted", "skipped")}
    assert "saxpy_half" in (tmp_path / "out.cl").read_text()


def test_a_loaded_kernel_takes_blocks_offsets_and_aliased_arrays(each_opencl):
    saxpy, n = halfconv.load(converted(OPENCL_SAXPY, arith="float", pack="always"), "saxpy", "cpu"), 1003
    x, y = uniform(n), np.ones(n, np.float32)
    saxpy(blocks(n, 64), 64, (n, 2, x, y))
    assert y.tolist() == (2 * x + 1).astype(np.float16).tolist()
    y[:] = 0
    saxpy(1, 64, (n, 1, x, y), offset=7)
    assert y.tolist() == [*[0] * 7, *x[7:71], *[0] * (n - 71)]
    y[:] = x
    saxpy(blocks(n, 64), 64, (n, 3, y, y))
    assert y.tolist() == (4 * x).tolist()
    assert min(saxpy.time(blocks(n, 64), 64, (n, 3, x, y), repeats=1)) > 0
    assert y.tolist() == (4 * x).tolist()


def test_rows_that_are_not_aligned_are_copied_to_tiles(each_opencl):
    """pocl's own `vload_half8` and `vstore_half8` fault on these."""
    source = """
    __kernel void k(int n, __global const float *a, __global const float *b, __global float *c) {
      int j = get_global_id(0), i = get_global_id(1);
      if (i < n && j < n) for (int k = 0; k < n; k++) c[i * n + j] += a[i * n + k] * b[k * n + j];
    }"""
    assert validation(source, pack="always", memory="always")["status"] == "passed"


def test_local_memory_is_a_count_of_bytes_or_pyopencls(opencl):
    pyopencl = pytest.importorskip("pyopencl")
    sums, x = halfconv.load(converted(SUMS), "sums", "cpu"), np.ones(100, np.float32)
    for room in (256, pyopencl.LocalMemory(256)):
        sums(2, 64, (100, x, y := np.zeros(2, np.float32), room))
        assert y.tolist() == [64, 36]
    with pytest.raises(TypeError, match="partial must be a positive number of bytes"):
        sums(2, 64, (100, x, y, x))
    with pytest.raises(ValueError, match="OpenCL has no shared_mem"):
        sums(2, 64, (100, x, y, 256), shared_mem=256)
    with pytest.raises(halfconv.Error, match="out-of-bounds"):
        sums(2, 64, (100, x, y[:1], 256))


def test_vectors_and_structs(opencl):
    types = pytest.importorskip("pyopencl.cltypes")
    source = """
    typedef struct { int n; float gain; } Settings;
    __kernel void k(Settings s, float4 bias, float3 shift, __global float4 *y, __global float3 *z) {
      int i = get_global_id(0);
      if (i < s.n) { y[i] = y[i].wzyx * s.gain + bias; z[i] += shift; }
    }"""
    kernel = halfconv.load(converted(source), "k", "cpu")
    settings = np.array((3, 2), [("n", "i4"), ("gain", "f4")])
    for by_value, y, z in (
        (({"n": 3, "gain": 2}, (1, 2, 3, 4), np.arange(3.0)), np.zeros((3, 4), "f4"), np.zeros((3, 4), "f4")),
        (
            (settings, types.make_float4(1, 2, 3, 4), types.make_float3(0, 1, 2)),
            np.zeros(3, types.float4),
            np.zeros(3, types.float3),
        ),
    ):
        y.view("f4").reshape(3, 4)[:, 0] = 5
        kernel(1, 4, (*by_value, y, z))
        assert y.view("f4").reshape(3, 4).tolist() == [[1, 2, 3, 14]] * 3
        assert z.view("f4").reshape(3, 4)[:, :3].tolist() == [[0, 1, 2]] * 3
    with pytest.raises(ValueError, match="takes four numbers"):
        kernel(1, 4, (*by_value, y, np.zeros((4, 3), "f4")))
