"""`halfconv predict`, and the converter's use of the same model."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from harness import INDEX, SAXPY, convert, elementwise, entry, launch, names, original, uniform
from pytest import approx

from halfconv.cli.main import main
from halfconv.models.profiles import load_profile, save_profile

PRODUCT = """
__global__ void k(int n, const float *a, const float *b, float *c) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x > y || y >= n) return;
  float sum = 0;
  for (int i = 0; i < 24; i++) sum += a[y * 24 + i] * b[i * n + x];
  c[y * n + x] = sum;
}"""
PLAIN = "--pack", "never", "--memory", "never"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HALFCONV_DATA", str(tmp_path / "data"))


def sized(source, hints):
    return f"#pragma halfconv {hints}\n{source.lstrip()}"


def predict(source, *words, file="in.cu", gpu=("--gpu", "h100")):
    Path(file).write_text(source)
    assert main(["predict", file, *gpu, "--report", "report.json", *words]) == 0
    (kernel,) = json.loads(Path("report.json").read_text())["kernels"]
    return kernel


def test_a_streaming_kernel_on_every_gpu(capsys):
    kernel = predict(SAXPY, gpu=())
    assert len(kernel["gpus"]) == 6
    for gpu in kernel["gpus"]:
        before, after = gpu["original"], gpu["converted"]
        assert 1.6 < gpu["speedup"] == before["seconds"] / after["seconds"] < 2.2
        assert (before["bound"], after["bound"], gpu["profile"]) == ("DRAM", "DRAM", "datasheet")
        assert (
            after["joules"] == approx(after["seconds"] * after["watts"])
            and after["joules"] < before["joules"]
        )
    said = capsys.readouterr().out
    assert "NVIDIA T4, from its datasheet" in said and "a guess" in said and "+-30%" in said


def test_widths_rank_as_published():
    large = sized(SAXPY, "value(n, 1 << 26)")
    kernels = predict(large, *PLAIN), predict(sized(large, "width(2)")), predict(large)
    assert [one["features"]["converted"]["entry"] for one in kernels] == [
        f"saxpy_half{x}" for x in ("", "_x2", "_x8")
    ]
    assert 1 < kernels[0]["speedup"] < kernels[1]["speedup"] < kernels[2]["speedup"]


def test_a_billion_threads_are_counted_from_a_few_blocks():
    small, large = (predict(sized(SAXPY, hint)) for hint in ("value(n, 1 << 20)", "size(x, 1 << 30)"))
    assert large["launch"]["grid"] == [1 << 22, 1, 1]
    for version in ("original", "converted"):
        few, many = small["features"][version], large["features"][version]
        assert many["method"] == "sampled"
        assert all(
            many[key] == approx(few[key] * 1024, rel=0.01)
            for key in ("instructions", "loaded_sectors", "read_bytes")
        )
    packed = large["features"]["converted"]
    assert (packed["half2"], packed["single"], packed["global_bytes"]) == (4 << 22, 0, 6 << 30)


@pytest.mark.sampled
@pytest.mark.parametrize(("n", "method", "error"), [(37, "counted", 0), (700, "sampled", 0.12)])
def test_features_agree_with_a_whole_run(n, method, error):
    kernel = predict(sized(PRODUCT, f"value(n, {n})"), *PLAIN)
    features, geometry = kernel["features"]["original"], [kernel["launch"][key] for key in ("grid", "block")]
    arguments = n, uniform(n * 24), uniform(n * 24), np.zeros(n * n, np.float32)
    counts = launch(original(convert(PRODUCT, memory="never")), *geometry, *arguments, count=True).counts
    assert features["method"] == method
    assert features["loaded_sectors"] + features["stored_sectors"] == approx(counts.global_sectors, rel=error)
    assert features["global_bytes"] == approx(counts.global_bytes, rel=error)


def test_a_warp_issues_for_one_lane_what_it_does_for_all():
    step = "float v = x[i]; for (int j = 0; j < n / 32; j++) v = __sinf(v); y[i] = v;"
    every, first = (
        predict(sized(elementwise(f"if ({test}) {{ {step} }}"), "value(n, 1024)"), *PLAIN)["features"][
            "original"
        ]
        for test in ("i >= 0", "i % 32 == 0")
    )
    assert every["special"] == first["special"] == 32 * 32
    assert every["global_bytes"] == 32 * first["global_bytes"]


def test_a_block_that_is_too_long_to_run_is_continued():
    source = elementwise("float s = 0; for (int j = 0; j < n; j++) s += x[j] * j; y[i] = s;")
    features = predict(sized(source, "value(n, 1 << 20)"), *PLAIN)["features"]["original"]
    assert features["method"] == "extrapolated"
    assert features["single"] == approx((1 << 40) / 32, rel=0.02)


def test_the_files_own_launch_and_a_recorded_one():
    host = """int main(int count, char **words) {
      int n = count > 1 ? atoi(words[1]) : 0; float *x, *y;
      cudaMalloc(&x, 4 << 24); cudaMalloc(&y, 4 << 24);
      saxpy<<<%s>>>(%s, 2, x, y); return cudaDeviceSynchronize(); }"""
    own = predict(SAXPY + host % ("1 << 17, 128", "1 << 24"))["launch"]
    assert own == {"grid": [1 << 17, 1, 1], "block": [128, 1, 1], "values": {"n": 1 << 24}, "source": "file"}
    Path("in.cu").write_text(source := "#include <stdlib.h>\n" + SAXPY + host % ("n / 64 + 1, 64", "n"))
    assert main(["run", "in.cu", "--profile", "run.json", "--", "777"]) == 0
    recorded = predict(source, "--recorded", "run.json")["launch"]
    assert recorded == {"grid": [13, 1, 1], "block": [64, 1, 1], "values": {"n": 777}, "source": "recorded"}


def test_a_sweep_marks_the_least_energy(capsys):
    points = predict(SAXPY, "--clocks")["converted"]["clocks"]
    (least,) = (one for one in points if one["least_energy"])
    assert least["joules"] == min(one["joules"] for one in points)
    assert least["core_mhz"] < max(one["core_mhz"] for one in points)
    assert len({one["memory_mhz"] for one in points}) > 1 and capsys.readouterr().out.count(" *") == 3


def test_a_measured_time_or_a_profilers_counters_anchor_it():
    timed = predict(SAXPY, "--time", "saxpy=25e-6")
    assert timed["original"]["seconds"] == approx(25e-6) and timed["original"]["model"] == "anchored"
    metrics = {"gpu__time_duration.sum": 400_000, "smsp__inst_executed.sum": 40 << 20}
    metrics |= {"dram__bytes_read.sum": 8 << 26, "dram__bytes_write.sum": 4 << 26}
    metrics |= {"launch__grid_size": 1 << 18, "launch__block_size": 256}
    units = {
        "gpu__time_duration.sum": "nsecond",
        "dram__bytes_read.sum": "byte",
        "dram__bytes_write.sum": "byte",
    }
    rows = [f'"0","saxpy(int, float)","{name}","{units.get(name, "")}","{n}"' for name, n in metrics.items()]
    Path("ncu.csv").write_text(
        "\n".join(['"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"', *rows])
    )
    counted = predict(SAXPY, "--counters", "ncu.csv")
    assert counted["original"]["seconds"] == approx(400e-6) and 1.6 < counted["speedup"] < 3
    assert main(["predict", "--counters", "ncu.csv", "--gpu", "h100", "--report", "alone.json"]) == 0
    (alone,) = json.loads(Path("alone.json").read_text())["kernels"]
    assert (alone["name"], alone["original"], alone["converted"]) == ("saxpy", counted["original"], None)


def test_opencl_and_kept_kernels_are_predicted_too():
    source = "__kernel void k(int n, __global float *y) { int i = get_global_id(0); if (i < n) y[i] *= 2; }"
    kernel = predict(source, file="in.cl")
    assert kernel["features"]["original"]["method"] == "estimated" and 1.5 < kernel["speedup"] < 2.2
    kept = predict(f"__global__ void k(int n, int *y) {{ {INDEX} if (i < n) y[i] += 1; }}")
    assert (kept["status"], kept["speedup"]) == ("kept", 1) and kept["original"]["seconds"] > 0


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--gpu", "h9000"], "`h9000`"),
        (["--gpu", "bad.json"], "`name` is missing"),
        (["--time", "1e-3"], "name it, once, with --gpu"),
        (["--gpu", "t4", "--time", "other=1"], "no kernel other"),
        (["--recorded", "bad.json"], "[bad-recording]"),
        (["--gpu", "t4", "--counters", "absent.csv"], "[unreadable-input]"),
    ],
)
def test_bad_input_is_named(words, said, capsys):
    Path("in.cu").write_text(SAXPY)
    Path("bad.json").write_text('{"format": 1}')
    assert main(["predict", "in.cu", *words, "--report", "report.json"]) == 2
    assert said in capsys.readouterr().err and not Path("report.json").exists()


def test_a_conversion_that_will_not_pay_draws_a_warning():
    assert "no-gain" in names(convert(sized(SAXPY, "value(n, 1000)")))
    assert "no-gain" not in names(convert(SAXPY))


def test_a_gpu_with_slow_halves_computes_in_float():
    profile = load_profile("t4")
    slow = save_profile(replace(profile, name="slow", hardware=replace(profile.hardware, half2_cycles=32)))
    assert entry(convert(SAXPY, gpu="t4"))["half_arithmetic"]
    assert not entry(convert(SAXPY, gpu=slow))["half_arithmetic"]
