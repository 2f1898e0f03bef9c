"""The emitted file: how it reads, that it builds, and that it stays right under other macros."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import SAXPY, convert, elementwise, entry, names, original, run, uniform

from halfconv.devices.nvrtc import CompileError, compile_ptx
from halfconv.files import cuda_root

GOLDEN = Path(__file__).parent / "golden"
NO_OPERATORS = [f"-D__CUDA_NO_{name}__" for name in ("HALF_OPERATORS", "HALF2_OPERATORS", "HALF_CONVERSIONS")]


def nvcc(*words):
    compiler = cuda_root() / "bin" / "nvcc"
    done = subprocess.run([compiler, "-Werror", "all-warnings", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def added(source, **options):
    return convert(source, **options).source.partition("// halfconv: ")[2]


@pytest.mark.parametrize("name", ["saxpy", "diffuse"])
def test_golden_files(name):
    """After a deliberate change, HALFCONV_UPDATE_GOLDEN=1 rewrites them."""
    output, expected = convert((GOLDEN / f"{name}.cu").read_text()).source, GOLDEN / f"{name}_half.cu"
    if os.environ.get("HALFCONV_UPDATE_GOLDEN"):
        expected.write_text(output)
    assert output == expected.read_text()


def test_saxpy_gains_about_a_hundred_lines():
    assert len(convert(SAXPY).source.splitlines()) - len(SAXPY.splitlines()) <= 110


EVERY_HELPER = elementwise(
    """
    float v = x[i] * a + x[i + 1] / x[i + n];
    if (x[i] != 0) y[i] = expf(v) > 2 ? fmaxf(-v, y[i]) : fabsf(v);
    z[i + n] = tanhf(v);
    for (int k = 0; k < n; ++k) { z[i] += x[k]; y[k * n + i] = v; }""",
    "const float *x, float *y, float *z, float a, int n",
)


@pytest.mark.sampled
@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_outputs_build_together_with_no_half_operators(tmp_path, arch):
    half = convert(EVERY_HELPER, arith="half", pack="always").source
    bfloat16 = convert(
        EVERY_HELPER.replace("void k(", "void b("), arith="half", pack="always", storage="bfloat16"
    ).source
    assert "halfconv::refreshed" in half and "halfconv::hne" in bfloat16
    texts = [half, bfloat16, convert("static " + SAXPY, replace=True).source]
    texts.insert(0 if arch == "sm_75" else 3, (GOLDEN / "earlier_release.cu").read_text())
    (tmp_path / "all.cu").write_text("".join(texts))
    no_bfloat16 = [flag.replace("HALF", "BFLOAT16") for flag in NO_OPERATORS]
    flags = [f"-arch={arch}", "-std=c++11", *NO_OPERATORS, *no_bfloat16, "-DN=3", "-DW=2"]
    nvcc("-c", *flags, tmp_path / "all.cu", "-o", tmp_path / "all.o")


RUNTIME = """
#include <cstdio>
#include <cstdlib>
static dim3 pending_grid, pending_block;
extern "C" {
void **__cudaRegisterFatBinary(void *) { static void *handle; return &handle; }
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
char __cudaInitModule(void **) { return 1; }
void __cudaRegisterFunction(...) {}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t, void *) {
  pending_grid = grid, pending_block = block;
  return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *, void *) {
  *grid = pending_grid, *block = pending_block;
  return 0;
}
int __cudaGetKernel(const void **kernel, const void *function) { *kernel = function; return 0; }
int cudaFuncGetAttributes(size_t *attributes, const void *) { return attributes[3] = 512, 0; }  // Threads.
extern const void *packed_entry;
int __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t, void *) {
  printf("%u %u %u %u\\n", grid.x, grid.y, block.x, kernel == packed_entry ? *(unsigned *)arguments[0] : 0);
  return 0;
}
}
"""
DRIVER = """
#include <cstdio>
extern "C" { const void *packed_entry = (const void *)saxpy_half_x8; }
int main() {
  unsigned x, y, block; float a; size_t offset;
  while (scanf("%u %u %u %f %zu", &x, &y, &block, &a, &offset) == 5)
    halfconv_launch_saxpy(dim3(x, y), block, 0, nullptr, 500000, a, (__half *)256, (__half *)(512 + offset));
}
"""


@pytest.mark.sampled
@pytest.mark.parametrize("asks_for_registers", [False, True])
def test_the_generated_launcher_chooses_as_load_does(tmp_path, asks_for_registers):
    printing = SAXPY.replace("y[i] = a * x[i] + y[i];", '{ y[i] = a * x[i] + y[i]; printf("."); }')
    result = convert("#include <cstdio>\n" + printing if asks_for_registers else SAXPY)
    assert ("takes_block" in result.source) == asks_for_registers
    (tmp_path / "driver.cu").write_text(result.source + DRIVER)
    (tmp_path / "runtime.cpp").write_text("struct dim3 { unsigned x, y, z; };" + RUNTIME)
    sources = tmp_path / "driver.cu", tmp_path / "runtime.cpp"
    nvcc("-cudart", "none", "-cudadevrt", "none", "-nodlink", *sources, "-o", tmp_path / "driver")
    cases = [
        (1001, 1, 256, 2, 0),
        (1001, 1, 256, 2, 6),
        (1001, 1, 100, 2, 0),
        (4001, 1, 256, 2, 0),
        (1002, 1, 100, 2, 16),
        (9, 1, 256, 2, 0),
    ]
    cases += [(9, 99, 256, 0, 0), (999, 1, 256, 1e-6, 0), (999, 1, 256, -7e4, 0), (1 << 23, 1, 256, 2, 0)]
    cases += [(999, 1, 512, 2, 0), (999, 1, 1024, 2, 0)]
    lines = "\n".join(" ".join(map(str, case)) for case in cases)
    printed = subprocess.run([tmp_path / "driver"], input=lines, capture_output=True, text=True).stdout
    launcher, expected = result._conversion.attempts[0].emitted.launcher, []
    for x, y, block, a, offset in cases:
        given = (x, y, 1), (block, 1, 1), {"n": 500000, "a": a, "x": 256, "y": 512 + offset}
        blocks, n = (
            (launcher.packed(*given)[0][0], min(x * block, 500000)) if launcher.accepts(*given) else (x, 0)
        )
        expected.append(f"{blocks} {y} {block} {n}")
    assert [not line.endswith(" 0") for line in expected] == [1, 0, 1, 1, 1, 0, 1, 0, 0, 0, 1, 1]
    if asks_for_registers:  # That block is too large for the packed entry.
        expected[-1] = "999 1 1024 0"
    assert printed.splitlines() == expected


def test_converting_again_adds_nothing():
    for options in ({}, {"replace": True}, {"storage": "float"}):
        once = convert(SAXPY, **options).source
        assert convert(once, **options).source == once != SAXPY


def test_a_second_kernel_can_be_converted_later():
    once = convert(SAXPY + elementwise("y[i] = expf(x[i]);"), kernels=["saxpy"]).source
    twice = convert(once, check=True)
    assert entry(twice, "k")["validation"]["status"] == "passed"
    assert "k_half_x8" in compile_ptx(twice.source).ptx


def test_replace_drops_the_original_unless_the_file_still_needs_it():
    dropped = convert("#pragma halfconv range(x, 0, 1)\n" + SAXPY, replace=True)
    assert "void saxpy(" not in dropped.source and "#pragma halfconv" not in dropped.source
    assert "saxpy_half_x8" in compile_ptx(dropped.source).ptx
    needed = convert(SAXPY + "void host(float *x) { saxpy<<<1, 1>>>(1, 2, x, x); }", replace=True)
    assert SAXPY in needed.source and "not-replaced" in names(needed)


def test_names_comments_and_macros_are_the_authors():
    above = (
        "#define REAL float\n#define AT(r, c) ((r) * COLS + (c))\n#define COLS 64\n"
        "__device__ int next(int k) { return k + 1; }"
    )
    body = (
        "/* first */\n  REAL total = 0;  // second\n#pragma unroll 2\n"
        "  for (int r = 0; r < 4; r++) total += x[AT(r, i)];\n  y[next(i)] = total;"
    )
    text = added(elementwise(body, above=above), pack="never")
    for piece in (
        "/* first */",
        "REAL total = 0;  // second",
        "#pragma unroll 2",
        "r++",
        "total += ",
        "x[AT(r, i)]",
        "y[next(i)]",
    ):
        assert piece in text


def test_a_build_with_another_operator_for_a_macro_stops():
    result = convert(elementwise("y[i] = F(x[i] OP y[i]);"), defines={"OP": "+", "F": "fabsf"}, check=True)
    assert entry(result)["validation"]["status"] == "passed"
    compile_ptx(result.source, arch="sm_80", options=["-DOP=+", "-DF=fabsf"])
    with pytest.raises(CompileError, match="convert k again"):
        compile_ptx(result.source, arch="sm_80", options=["-DOP=-", "-DF=fabsf"])


def test_a_row_length_macro_may_change_after_conversion():
    body = "for (int r = 0; r < 3; ++r) y[r * COLS + i] = 2 * x[r * COLS + i];"
    result = convert(elementwise(body), defines={"COLS": 64}, pack="always")
    assert "COLS % 8 == 0" in result.source
    assert "64" not in result.source.partition("// halfconv: ")[2]
    compile_ptx(result.source, options=["-DCOLS=61"])
    arguments = 1, 64, uniform(192), uniform(192), 64
    np.testing.assert_array_equal(run(result, *arguments), run(original(result), *arguments))


@pytest.mark.parametrize(
    ("above", "body", "definition"),
    [
        ("#ifndef M\n#define M 4+1\n#endif", "y[i] = x[2 * M];", "-DM=9"),
        ("#ifndef GAIN\n#define GAIN 0.5f\n#endif", "y[i] = x[i] * GAIN;", "-DGAIN=1e-9f"),
        ("", "\n#ifdef NEGATE\ny[i] = -x[i];\n#else\ny[i] = x[i];\n#endif\n", "-DNEGATE"),
        ("#ifndef MODE\n#define MODE 2\n#endif", "\n#if MODE > 1\ny[i] = x[i];\n#endif\n", "-DMODE=0"),
        (
            "#ifdef SPARSE\n#define AT(k) (2 * (k))\n#else\n#define AT(k) (k)\n#endif",
            "y[AT(i)] = x[i];",
            "-DSPARSE",
        ),
    ],
)
def test_a_build_with_other_macros_stops_where_it_would_go_wrong(above, body, definition):
    output = convert(elementwise(body, above=above) + "#undef NEGATE\n", pack="always").source
    compile_ptx(output)
    with pytest.raises(CompileError) as caught:
        compile_ptx(output, options=[definition])
    assert "convert k again" in caught.value.log


def test_a_header_that_host_code_includes_still_compiles_there(tmp_path):
    (tmp_path / "shared.h").write_text(convert(f"#ifdef __CUDACC__\n{SAXPY}#endif\n").source)
    subprocess.run(["g++", "-fsyntax-only", "-x", "c++", tmp_path / "shared.h"], check=True)
    assert "saxpy_half_x8" in compile_ptx((tmp_path / "shared.h").read_text()).ptx


def test_a_conversion_for_one_gpu_does_not_build_for_another():
    body = "\n#if __CUDA_ARCH__ >= 900\ny[i] = x[i];\n#else\ny[i] = 1;\n#endif\n"
    output = convert(elementwise(body), arch="sm_90").source
    compile_ptx(output, arch="sm_100")
    with pytest.raises(CompileError, match="convert k again"):
        compile_ptx(output, arch="sm_80")


def test_launch_bounds_are_kept_and_a_packed_entry_drops_their_least_blocks():
    bounds = "__launch_bounds__(128, (1 + ((sizeof(float)) / 4)))"
    result = convert(SAXPY.replace("__global__", f"{bounds} __global__"), check=True, pack="always")
    assert entry(result)["validation"]["status"] == "passed"
    assert f"{bounds} saxpy_half(" in result.source
    assert "__launch_bounds__(128) saxpy_half_x8(" in result.source


def test_a_launcher_with_nothing_else_to_test_still_has_a_condition():
    source = elementwise("float sum = 0; for (int k = 0; k < n; ++k) sum += x[i * n + k]; y[i] = sum;")
    text = convert(source, memory="never").source
    assert "8 iterations in one" in text and "if (halfconv::takes_block(k_half_x8, block)) {" in text
