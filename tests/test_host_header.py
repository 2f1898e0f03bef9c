"""The C header for OpenCL hosts, built into real hosts and run on a CPU runtime."""

import itertools
import json
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from harness import OPENCL_SAXPY, SAXPY, convert

from halfconv.cli.main import main
from halfconv.devices.opencl.platforms import loader_settings
from halfconv.emit.launcher import size_key

HOSTS = Path(__file__).with_name("hosts")
KERNELS = (HOSTS / "kernels.cl").read_text()
C99, CPP = ("gcc", "-std=c99"), ("g++", "-x", "c++", "-std=c++11")
STRICT = ("-Wall", "-Wextra", "-pedantic", "-Werror")
DTYPES = {"half": np.float16, "bfloat16": ml_dtypes.bfloat16, "float": np.float32}


def compiled(folder, source, *flags, compiler=C99):
    (folder / "host.c").write_text(source)
    command = [*compiler, *STRICT, f"-I{HOSTS}", *flags, "host.c", "-o", "host", "-lOpenCL"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def build(folder, result, source, *flags, compiler=C99):
    (folder / "out.cl").write_text(result.source)
    (folder / "out.halfconv.h").write_text(result.header)
    outcome = compiled(folder, source, *flags, compiler=compiler)
    assert outcome.returncode == 0, outcome.stderr


def run(folder, *arguments):
    """On Intel's runtime where that is installed: pocl compiles a kernel again for each local size."""
    intel = loader_settings(os.environ).get("OCL_ICD_FILENAMES")
    settings = {"OCL_ICD_VENDORS": intel} if intel else {}
    outcome = subprocess.run(
        ["./host", *arguments], cwd=folder, capture_output=True, text=True, env=os.environ | settings
    )
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return outcome


def launches(outcome):
    return [(name, *map(int, rest)) for name, *rest in map(str.split, outcome.stdout.splitlines())]


@cache
def kernels():
    return convert(KERNELS, language="opencl", defines={"COLUMNS": 70}, pack="always", memory="always")


def test_the_manual_s_example_computes_saxpy(opencl, tmp_path):
    manual = (Path(__file__).parents[1] / "docs/opencl.md").read_text().partition("## C hosts")[2]
    example = re.search(r"```c\n(.*?)```", manual, re.DOTALL)[1].replace("saxpy_half.", "out.")
    caller = """
    static float x[100001], y[100001];
    int main(void) {
      open_device("out.cl", "");
      for (int i = 0; i < 100001; ++i) x[i] = (float)(i % 97), y[i] = (float)(i % 5);
      CHECK(saxpy(context, queue, program, 100001, 3, x, y));
      for (int i = 0; i < 100001; ++i) REQUIRE(y[i] == i % 97 * 3 + i % 5);
    }
    """
    source = f'#include "opening.h"\n{example}{caller}'
    build(tmp_path, convert(OPENCL_SAXPY, language="opencl"), source)
    outcome = run(tmp_path)
    assert [launch[0] for launch in launches(outcome)] == ["saxpy_half_x8"]
    assert "halfconv" not in outcome.stderr


@pytest.mark.parametrize(("compiler", "columns"), [(C99, 70), (CPP, 75)])
def test_launchers_run_the_entry_that_suits_the_launch_and_the_build(opencl, tmp_path, compiler, columns):
    result = kernels()
    build(tmp_path, result, (HOSTS / "launches.c").read_text(), compiler=compiler)
    transpose = result.report["kernels"][2]
    assert transpose["entry"] not in ("transpose_half", "transpose_half_x8")
    assert [launch[0] for launch in launches(run(tmp_path, f"-DCOLUMNS={columns}", str(columns)))] == [
        transpose["entry" if columns == 70 else "scalar_entry"],
        *("scale_half_x4", "scale_half_x4", "scale_half", "scale_half"),
        *("reverse_half_x2", "reverse_half"),
        *("fixed_half_x2", "fixed_half"),
    ]


AGREEMENT = """
typedef struct { int unused; float gain; } Settings;
__kernel void grid(__global const float *x, __global float *y, int n, Settings s) {
  int i = get_global_id(0);
  if (i < n) y[i] = s.gain * x[i];
}
__kernel void block(__global const float *x, __global float *y, int n, Settings s) {
  __local float held[1024];
  held[get_local_id(0)] = x[get_global_id(0)];
  barrier(CLK_LOCAL_MEM_FENCE);
  y[get_global_id(0)] = held[get_local_id(0) ^ 1];
}
__kernel void rows(__global const float *x, __global float *y, int n, Settings s) {
  int i = get_global_id(0), row = i / n, column = i % n;
  y[row * 2 * n + column] = x[row * 3 * n + column] + 1;
}
__kernel void mapped(__global const float *x, __global float *y, int n, Settings s) {
  int i = get_global_id(0);
  if (i < n) for (int k = 0; k < n; ++k) y[i] += x[i * n + k];
}
__kernel void uniform(__global const float *x, __global float *y, int n, Settings s) {
  int i = get_global_id(0);
  y[i] += x[0] - x[2] + x[4] - x[6] + x[8];
}
"""
GEOMETRIES = [
    ((1024, 1, 1), (128, 1, 1)),
    ((3, 1, 1), (32, 1, 1)),
    ((4001, 1, 1), (33, 1, 1)),
    ((512, 1, 1), (512, 1, 1)),
    ((8, 64, 1), (32, 8, 1)),
    ((5000, 2, 3), (12, 2, 2)),
    ((1 << 23, 1, 1), (256, 1, 1)),
]
# For x and y: a buffer of its own, a sub-buffer of one whole, or the host's memory; and its start in bytes.
PLACES = [
    (("own", 0), ("other", 0)),
    (("own", 0), ("own", 0)),
    (("whole", 0), ("whole", 8192)),
    (("whole", 0), ("whole", 7168)),
    (("whole", 1024), ("whole", 0)),
    (("host", 0), ("host", 8192)),
    (("host", 2), ("host", 8192)),
    (("host", 0), ("host", 8200)),
    (("host", 128), ("host", 16)),
    (("host", 112), ("host", 0)),
]
AGREEMENT_HOST = """
#include "opening.h"
#include "out.halfconv.h"
static char memory[1 << 16];
static halfconv_half_mem place(int kind, size_t start) {
  static cl_mem wholes[3];
  const cl_buffer_region region = {start, 1024};
  char *host = memory + (-(size_t)memory & 4095) + start;
  if (kind < 3 && !wholes[kind]) wholes[kind] = clCreateBuffer(context, 0, 1 << 16, NULL, NULL);
  halfconv_half_mem buffer = {kind < 3 ? wholes[kind] : NULL, NULL};
  if (kind == 2) buffer.mem = clCreateSubBuffer(buffer.mem, 0, CL_BUFFER_CREATE_TYPE_REGION, &region, NULL);
  if (kind == 3) buffer.mem = clCreateBuffer(context, CL_MEM_USE_HOST_PTR, 1024, host, NULL);
  REQUIRE(buffer.mem);
  return buffer;
}
int main(void) {
  FILE *cases = fopen("cases.txt", "r");
  size_t g[3], l[3], starts[2];
  int kernel, kinds[2], n;
  struct { int unused; float gain; } s = {0, 0};
  open_device("out.cl", "");
  is_dry = 1;
  while (fscanf(cases, "%d %zu %zu %zu %zu %zu %zu %d %zu %d %zu %d %f", &kernel, g, g + 1, g + 2, l, l + 1,
                l + 2, kinds, starts, kinds + 1, starts + 1, &n, &s.gain) == 13) {
    const halfconv_half_mem x = place(kinds[0], starts[0]), y = place(kinds[1], starts[1]);
    CHECK((kernel == 0 ? halfconv_launch_grid : kernel == 1 ? halfconv_launch_block :
           kernel == 2 ? halfconv_launch_rows : kernel == 3 ? halfconv_launch_mapped :
           halfconv_launch_uniform)(
        queue, program, 3, NULL, g, l, x, y, n, &s, 0, NULL, NULL));
  }
}
"""


def test_the_c_launcher_and_the_python_one_agree(opencl, tmp_path):
    result, kinds = convert(AGREEMENT, language="opencl"), ("own", "other", "whole", "host")
    emitted = [attempt.emitted for attempt in result._conversion.attempts]
    grid, block, rows, mapped, uniform = (one.launcher for one in emitted)
    assert grid.guards and block.shrinks == "block" and rows.divisors and mapped.geometry.apart
    assert uniform.constants
    lines, expected = [], []
    for number, (blocks, size), places, (n, gain) in itertools.product(
        range(5), GEOMETRIES, PLACES, [(64, 2.0), (60, 0.0), (56, 1e5), (0, -1e-6), (1 << 20, 1.0)]
    ):
        one, starts = emitted[number], [(kinds.index(kind), start) for kind, start in places]
        x, y = ((kind << 50) + start for kind, start in starts)
        arguments = {"x": x, "y": y, "n": n, "s.gain": gain}
        for name, (kind, _) in zip("xy", places, strict=True):
            arguments[size_key(name)] = 1024 if kind in ("whole", "host") else 1 << 16
        words = number, *np.multiply(blocks, size), *size, *starts[0], *starts[1], n, gain
        lines.append(" ".join(map(str, words)))
        name, added = one.scalar_name, ()
        if one.launcher.accepts(blocks, size, arguments):
            name, (blocks, size, added) = one.packed_name, one.launcher.packed(blocks, size, arguments)
        expected.append((name, *np.multiply(blocks, size).tolist(), *size, *added))
    (tmp_path / "cases.txt").write_text("\n".join(lines))
    build(tmp_path, result, AGREEMENT_HOST)
    assert [(*launch[:7], *launch[11:]) for launch in launches(run(tmp_path))] == expected
    assert len({launch[0] for launch in expected}) == 10


def transfer(folder, values, piece, storage="half"):
    """What the device holds, what comes back, and the warnings."""
    values.tofile(folder / "wide.bin")
    warnings = re.findall("halfconv: warning: (.*)", run(folder, str(piece)).stderr)
    back = np.fromfile(folder / "back.bin", values.dtype)
    return np.fromfile(folder / "narrow.bin", DTYPES[storage]), back, warnings


def build_transfers(folder, storage, wide, *flags):
    source, ending = OPENCL_SAXPY.replace("float", wide), "_of_doubles" * (wide == "double")
    result = convert(source, language="opencl", storage=storage, narrow_double=True)
    macros = f"-DWIDE={wide}", f"-DMEM=halfconv_{storage}_mem", f"-DCALL(f)=halfconv_##f##_{storage}{ending}"
    build(folder, result, (HOSTS / "transfers.c").read_text(), *macros, *flags)


def awkward_floats(dtype):
    """Every value of the format, the ties between them, and the floats on either side of each."""
    exact = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
    ties = (exact[:-1].astype(np.float64) / 2 + exact[1:].astype(np.float64) / 2).astype(np.float32)
    edges = np.float32([65519.996, 65520, 1e30, 3.4e38, 2**-25, 1e-45])
    bits = np.concatenate([exact, ties, edges, -edges]).view(np.uint32)
    return np.concatenate([bits, bits + 1, bits - 1]).view(np.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("storage", "wide", "flags"),
    [
        *itertools.product(
            ["half", "bfloat16"], ["float"], [(), ("-D__CUDA_ARCH__",)]
        ),  # That hides the vectors.
        ("half", "double", ()),
        ("float", "double", ()),
    ],
)
def test_transfers_round_every_value_to_nearest_even(opencl, tmp_path, storage, wide, flags):
    build_transfers(tmp_path, storage, wide, *flags)
    values = awkward_floats(DTYPES["half" if storage == "float" else storage])
    values = np.append(values.astype(np.float64), [0.1, 1e300]) if wide == "double" else values
    held, back, warnings = transfer(tmp_path, values, 100_003, storage)
    expected = values.astype(np.float32).astype(DTYPES[storage]).astype(np.float32)
    is_number = ~np.isnan(expected)
    for actual in (held.astype(np.float32), back.astype(np.float32)):
        assert np.array_equal(np.isnan(actual), ~is_number)
        assert actual[is_number].tobytes() == expected[is_number].tobytes()
    assert warnings == [
        f"'x' has values that overflow {storage} at upload",
        "'x' came back with non-finite values (infinity or NaN)",
    ]


def test_transfers_warn_only_of_what_is_lost(opencl, tmp_path):
    build_transfers(tmp_path, "half", "float")
    assert transfer(tmp_path, np.float32([0] * 20 + [1e-9, -65519]), 99)[2] == []
    assert transfer(tmp_path, np.float32([1e-8] * 20), 9)[2] == ["'x' is lost to underflow in half at upload"]


def test_a_narrowed_buffer_and_a_plain_one_cannot_be_confused(opencl, tmp_path):
    call = """#include "opening.h"
    #include "out.halfconv.h"
    X x; Y y;
    int main(void) { return halfconv_launch_transpose(queue, program, 1, 0, 0, 0, x, y, 1, 0, 0, 0); }
    """
    build(tmp_path, kernels(), call, "-DX=halfconv_half_mem", "-DY=cl_mem", "-fsyntax-only")
    for type_ in ("cl_mem", "halfconv_half_mem"):
        assert "incompatible type" in compiled(tmp_path, call, f"-DX={type_}", f"-DY={type_}").stderr


def test_headers_of_several_files_and_formats_share_a_host(opencl, tmp_path):
    for storage in DTYPES:
        source = OPENCL_SAXPY.replace("saxpy", f"in_{storage}")
        header = convert(source, language="opencl", storage=storage).header
        assert ("halfconv_create_" in header) == (storage != "float")
        assert "halfconv_apart" not in header
        (tmp_path / f"{storage}.h").write_text(header)
    source = "".join(f'#include "{storage}.h"\n' for storage in DTYPES) + "int main(void) {}\n"
    for compiler in (C99, CPP):
        outcome = compiled(tmp_path, source, "-DCL_TARGET_OPENCL_VERSION=110", "-O2", compiler=compiler)
        assert outcome.returncode == 0, outcome.stderr


def test_the_command_writes_the_header_beside_the_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("in.cl").write_text(OPENCL_SAXPY)
    Path("my out.h").write_text("mine")
    for _ in range(2):
        assert main(["in.cl", "-o", "my out.cl", "--no-check", "--report", "report.json"]) == 0
    assert Path("my out.halfconv.h").read_text() == convert(OPENCL_SAXPY, language="opencl").header
    assert json.loads(Path("report.json").read_text())["headers"] == ["my out.halfconv.h"]
    assert "for the host: my out.halfconv.h" in capsys.readouterr().out
    assert Path("my out.h").read_text() == "mine"
    before = set(os.listdir())
    assert main(["in.cl", "-o", "-", "--no-check"]) == main(["in.cl", "-o", os.devnull, "--no-check"]) == 0
    assert set(os.listdir()) == before


def test_a_file_that_halfconv_did_not_write_stays_and_nothing_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("in.cl").write_text(OPENCL_SAXPY)
    Path("out.halfconv.h").write_text("mine")
    assert main(["in.cl", "-o", "out.cl", "--no-check"]) == 2
    assert "[unwritable-output]" in capsys.readouterr().err
    assert Path("out.halfconv.h").read_text() == "mine"
    assert not Path("out.cl").exists()


def test_there_is_no_header_for_cuda_or_for_kept_kernels():
    assert convert(SAXPY).header is None
    assert convert(OPENCL_SAXPY.replace("float", "int"), language="opencl").header is None
