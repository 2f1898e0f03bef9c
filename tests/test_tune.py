"""`halfconv tune` and `--plan`, on real programs and arrays."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import INDEX, convert, relative_l2, run

from halfconv import Error
from halfconv.choices import BufferChoice, Choices, KernelChoice
from halfconv.cli.main import main
from halfconv.conversion import convert_sources
from halfconv.plan import Options
from halfconv.project import Source
from halfconv.tune.quality import Metric, Results

CASES = Path(__file__).with_name("cases")
KERNEL = f"""
__global__ void step(int n, float gain, const float *tiny, const float *fine, float *huge, float *drift) {{
  {INDEX}
  if (i >= n) return;
  for (int k = 0; k < 3; k++) huge[i] += gain * tiny[i];
  drift[i] = fine[i] - 1000;
}}
"""
MAIN = """
int main(int count, char **words) {
  const int n = 70001, bytes = n * sizeof(float);
  static float a[n], b[n], c[n], d[n];
  for (int i = 0; i < n; i++) a[i] = (1 + i % 97) * 1e-9f, b[i] = 1000 + i % 89 * 0.01f, c[i] = 1e7f;
  float *tiny, *fine, *huge, *drift;
  cudaMalloc(&tiny, bytes); cudaMalloc(&fine, bytes);
  cudaMalloc(&huge, bytes);
  cudaMalloc(&drift, bytes);
  cudaMemcpy(tiny, a, bytes, cudaMemcpyHostToDevice);
  cudaMemcpy(fine, b, bytes, cudaMemcpyHostToDevice);
  cudaMemcpy(huge, c, bytes, cudaMemcpyHostToDevice);
  step<<<n / 256 + 1, 256>>>(n, count > 1 ? atof(words[1]) : 1e15f, tiny, fine, huge, drift);
  cudaMemcpy(c, huge, bytes, cudaMemcpyDeviceToHost);
  cudaMemcpy(d, drift, bytes, cudaMemcpyDeviceToHost);
  printf("%.4g %.4g\\n", c[n - 1], d[n - 1]);
}
"""
PROGRAM = f"#include <stdio.h>\n#include <stdlib.h>\n{KERNEL}{MAIN}"
CPU = "--device", "cpu"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder")
    (folder / "app.cu").write_text(PROGRAM)
    paths = str(folder / "app.cu"), "-o", str(folder / "out.cu"), "--report", str(folder / "report.json")
    assert main(["tune", *paths, *CPU, "--storage", "half", "--args", "2e15", "--", "1e15"]) == 0
    return folder


def stored(plan):
    buffers = json.loads(Path(plan).read_text())["choices"]["buffers"]
    return {one["names"][0]: (one["format"], one.get("exponent", 0)) for one in buffers}


def test_each_buffer_gets_the_format_that_its_data_allows(tuned, capfd):
    formats = stored(tuned / "out.plan.json")
    assert formats == {
        "tiny": ("half", -36),
        "fine": ("float", 0),
        "huge": ("half", 16),
        "drift": ("half", 0),
    }
    tuning = json.loads((tuned / "report.json").read_text())["tuning"]
    assert tuning["confirmation"]["passed"] and tuning["times"] == "predicted" and len(tuning["trials"]) <= 15
    assert main(["run", str(tuned / "out.cu"), *CPU]) == 0
    printed = list(map(float, capfd.readouterr().out.split()))
    assert printed == pytest.approx([1e7 + 3e6 * (1 + 70000 % 97), 70000 % 89 * 0.01], rel=2e-3)


def test_a_plan_replays_to_the_same_bytes_however_the_source_is_saved(tuned, tmp_path):
    words = "-o", str(tmp_path / "again.cu"), "--plan", str(tuned / "out.plan.json"), "--strict"
    assert main([str(tuned / "app.cu"), *words]) == 0
    assert (tmp_path / "again.cu").read_bytes() == (tuned / "out.cu").read_bytes()
    (tmp_path / "moved.cu").write_bytes(f"\ufeff// Déjà vu.\n{PROGRAM}".replace("\n", "\r\n").encode())
    assert main([str(tmp_path / "moved.cu"), *words]) == 0


@pytest.mark.parametrize(
    ("old", "new", "words", "cause"),
    [
        ("k < 3", "k < 4", [], "the kernel step has changed"),
        ("1e7f", "1e9f", [], "the source has changed"),
        ("", "", ["-Dbytes=size"], "tuned with no -D, and this has -Dbytes=size"),
    ],
)
def test_a_stale_plan_is_refused_with_the_cause(tuned, tmp_path, capsys, old, new, words, cause):
    (source := tmp_path / "app.cu").write_text(PROGRAM.replace(old, new))
    assert (
        main([str(source), "-o", str(tmp_path / "out.cu"), "--plan", str(tuned / "out.plan.json"), *words])
        == 2
    )
    assert cause in capsys.readouterr().err and not (tmp_path / "out.cu").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "`format`"),
        ('"exponent": 16', '"exponnet": 16', "exponnet"),
        ("{", "", "JSON"),
        ('"step.tiny"', '"step.tiny", "step.huge"', "step.huge has two lines"),
        ('{"name": "step"', '{"name": "stop"', "there is no kernel stop"),
    ],
)
def test_a_damaged_plan_is_named(tuned, tmp_path, capsys, old, new, cause):
    (plan := tmp_path / "plan.json").write_text((tuned / "out.plan.json").read_text().replace(old, new, 1))
    assert main([str(tuned / "app.cu"), "--diff", "--plan", str(plan)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "methods", [("kernel", "pipeline"), pytest.param(("threads", "kernel"), marks=pytest.mark.slow)]
)
def test_every_way_of_copying_is_followed_by_check(tuned, tmp_path, methods):
    plan = json.loads((tuned / "out.plan.json").read_text())
    buffers = {one["names"][0]: one for one in plan["choices"]["buffers"]}
    buffers["huge"] |= dict(zip(("upload", "download"), methods, strict=True))
    for name, exponent in (("tiny", -36), ("drift", -8)):
        buffers[name] |= {"format": "float", "wire": True, "exponent": exponent, "range": []}
    (path := tmp_path / "plan.json").write_text(json.dumps(plan))
    source = convert(PROGRAM, plan=path).source
    assert all(f"_by_{name}_half(" in source.partition("int main")[2] for name in (*methods, "wire"))
    report = tmp_path / "report.json"
    assert main(["check", str(tuned / "app.cu"), "--plan", str(path), *CPU, "--report", str(report)]) == 0
    errors = {one["name"]: one["error"] for one in json.loads(report.read_text())["buffers"]}
    assert 1e-5 < errors["huge"] < 1e-3 and 1e-5 < errors["drift"] < 1e-3


def test_a_kernel_is_tuned_on_arrays_and_loaded_with_its_scales(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    n, draw = 100_003, np.random.default_rng(0)
    arrays = {"tiny": draw.random(n) * 1e-7, "fine": 1000 + draw.random(n), "huge": draw.random(n) * 1e8}
    arrays = {name: values.astype(np.float32) for name, values in (arrays | {"drift": np.zeros(n)}).items()}
    words = ["tune", "k.cu", "-o", "out.cu", *CPU, "--input", f"n={n}", "--input", "gain=1e15"]
    Path("k.cu").write_text(KERNEL)
    assert main(words) == 2 and "--input tiny=FILE.npy" in capsys.readouterr().err
    for name, values in arrays.items():
        np.save(name, values)
        words += ["--input", f"{name}={name}.npy"]
    assert main(words) == 0
    assert [format_ for format_, _ in stored("out.plan.json").values()] == ["half", "float", "half", "half"]
    *_, huge, drift = run(convert(KERNEL, plan="out.plan.json"), n // 256 + 1, 256, n, 1e15, *arrays.values())
    assert 0 < relative_l2(huge, arrays["huge"] + 3e15 * arrays["tiny"].astype(float)) < 1e-3
    assert relative_l2(drift, arrays["fine"] - 1000) < 1e-3
    assert main([*words, "--tolerance", "1e-7"]) == 0
    assert (
        "beats the original, so it is kept" in capsys.readouterr().out
        and Path("out.cu").read_text() == KERNEL
    )


def test_each_metric():
    want = Results({"y": np.float32([100, 1, 0, np.nan])}, b"original")
    got = Results({"y": np.float32([100, 1.5, 0, 7])}, b"converted")
    errors = [Metric(name).error(want, got) for name in ("l2", "mean", "worst")]
    assert errors == pytest.approx([0.5 / np.hypot(100, 1), 0.5 / 3, 0.005])
    assert Metric("mean").error(want, Results({"y": np.float32([np.inf, 1, 0, 0])})) == np.inf
    script = "import sys, numpy; print('error', numpy.load(sys.argv[2] + '/y.npy')[1])"
    assert Metric(command=f'"{sys.executable}" -c "{script}"').error(want, got) == 1.5
    assert Metric(command='sh -c \'cmp "$0/stdout" "$1/stdout"\'').error(want, got) == np.inf
    for command, cause in [("false", "against itself"), ("sh -c 'echo error: 35%'", "as a number")]:
        with pytest.raises(Error, match=cause):
            Metric(command=command).error(want, got)


def test_verdicts_do_not_outlast_an_edit_to_the_users_metric(tmp_path):
    (script := tmp_path / "compare.py").write_text("print(0)")
    metric = Metric(command=f"python '{script}'")
    before = metric.fingerprint
    os.utime(script, (0, 0))
    assert metric.fingerprint != before


PATHS = f"""
#include <stdio.h>
__global__ void grow(const float *x, float *y) {{ {INDEX} y[i] = 1e5f * x[i]; }}
__global__ void twice(const float *a, float *b) {{ {INDEX} b[i] = 2 * a[i]; }}
int main(int count, char **) {{
  static float host[1 << 16];
  float *x, *y, *a, *b;
  cudaMalloc(&x, sizeof host);
  cudaMalloc(&y, sizeof host);
  cudaMalloc(&a, sizeof host);
  cudaMalloc(&b, sizeof host);
  for (int batch = 0; batch < 2; batch++) {{
    for (float &one : host) one = batch ? 1 : FIRST;
    cudaMemcpy(x, host, sizeof host, cudaMemcpyHostToDevice);
    cudaMemcpy(a, host, sizeof host, cudaMemcpyHostToDevice);
    grow<<<256, 256>>>(x, y);
    twice<<<256, 256>>>(a, b);
    cudaMemcpy(host, y, sizeof host, cudaMemcpyDeviceToHost);
    cudaMemcpy(host, b, sizeof host, cudaMemcpyDeviceToHost);
  }}
  if (count > 1) {{
    float *between;
    cudaMalloc(&between, sizeof host);
    grow<<<256, 256>>>(x, between);
    twice<<<256, 256>>>(between, b);
  }}
}}
"""


def test_a_buffer_that_a_plan_would_scale_in_two_ways_stays_float():
    exponents = {"grow.x": 0, "grow.y": 5, "twice.a": 0, "twice.b": 0}
    buffers = (BufferChoice((path[-1],), (path,), "float", "half", one) for path, one in exponents.items())
    options = Options(choices=Choices("half", tuple(buffers), (KernelChoice("grow"), KernelChoice("twice"))))
    conversion = convert_sources(
        [Source("app.cu", defines=("FIRST=1",))], options, {"app.cu": PATHS.encode()}
    )
    formats = {one.name: one.format for one in conversion.buffers}
    assert formats == {"x": "half", "y": "float", "a": "float", "b": "half", "between": "float"}


@pytest.mark.slow
def test_what_no_run_used_stays_float_and_every_batch_is_judged(tmp_path, capfd):
    (source := tmp_path / "app.cu").write_text(PATHS)
    words = "-DFIRST=1e-12f", "--metric", "worst", "--storage", "half"
    assert main(["tune", str(source), "-o", str(tmp_path / "out.cu"), *CPU, *words]) == 0
    printed, said = capfd.readouterr()
    assert "no run used between" in printed and "error 1.0e+00, fails" in said
    assert {format_ for format_, _ in stored(tmp_path / "out.plan.json").values()} <= {"float"}


@pytest.mark.parametrize(
    "words",
    [
        "k.cu --no-check -o gain.h",
        "analyze k.cu --report gain.h",
        "tune k.cu -o out.cu --plan gain.h",
        "tune k.cu -o x.data --input x=x.data",
    ],
)
def test_a_header_or_an_input_is_not_written_over(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"k.cu": f'#include "gain.h"\n{KERNEL}', "gain.h": "// Mine.", "x.data": "Mine."}
    for name, text in files.items():
        Path(name).write_text(text)
    assert main(words.split()) == 2
    assert {one.name: one.read_text() for one in tmp_path.iterdir()} == files


@pytest.mark.slow
@pytest.mark.parametrize("name", ["large_values", "slow_drift", "heat_pingpong"])
def test_a_tuned_case_passes_its_own_check(name, tmp_path):
    assert main(["tune", str(CASES / f"{name}.cu"), "-o", str(tmp_path / "out.cu"), *CPU]) == 0
    assert main(["run", str(tmp_path / "out.cu"), f"-I{CASES}", *CPU]) == 0


@pytest.mark.slow
def test_one_line_may_allocate_buffers_of_several_scales_through_a_wrapper(tmp_path):
    (source := tmp_path / "app.cu").write_text(f"""
    __global__ void product(const float *a, const float *b, float *c) {{ {INDEX} c[i] = a[i] * b[i]; }}
    static float host[1 << 17];
    static float *filled(float value) {{
      float *device;
      for (float &one : host) one = value;
      cudaMalloc(&device, sizeof host);
      cudaMemcpy(device, host, sizeof host, cudaMemcpyHostToDevice);
      return device;
    }}
    int main() {{
      float *a = filled(3e5f), *b = filled(1.5f), *c = filled(0);
      product<<<512, 256>>>(a, b, c);
      cudaMemcpy(host, c, sizeof host, cudaMemcpyDeviceToHost);
    }}""")
    assert main(["tune", str(source), "-o", str(tmp_path / "out.cu"), *CPU]) == 0
    assert stored(tmp_path / "out.plan.json") == {"a": ("half", 6), "b": ("half", 0), "c": ("half", 6)}


@pytest.mark.slow
def test_a_winner_that_loses_most_updates_says_so(tmp_path, capfd):
    (source := tmp_path / "app.cu").write_text(f"""
    __global__ void push(float *x) {{ {INDEX} x[i] += i % 4 ? 1e-5f : 0.125f; }}
    int main() {{
      static float host[1 << 18];
      float *x;
      for (float &one : host) one = 1;
      cudaMalloc(&x, sizeof host);
      cudaMemcpy(x, host, sizeof host, cudaMemcpyHostToDevice);
      for (int step = 0; step < 3; step++) push<<<1024, 256>>>(x);
      cudaMemcpy(host, x, sizeof host, cudaMemcpyDeviceToHost);
    }}""")
    assert main(["tune", str(source), "-o", str(tmp_path / "out.cu"), *CPU]) == 0
    assert "but x loses" in capfd.readouterr().out
