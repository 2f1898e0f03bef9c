"""OpenCL's output: how it reads, that it builds with and without half arithmetic, and what it computes."""

import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from harness import blocks, convert, entry, names, original, run, uniform

from halfconv.devices.interface import CompileError, OpenClSource

GOLDEN = Path(__file__).parent / "golden"
COUNT, GROUP = 123, 32
BUFFERS = "__global const float *x, __global float *y"
VECTORS = "__global const float{0} *x, __global float{0} *y"


def kernel(body, buffers=BUFFERS, above="", attributes=""):
    head = f"{above}\n__kernel {attributes} void k(int n, float a, {buffers})"
    return f"{head} {{\n  int i = get_global_id(0);\n  {body}\n}}\n"


def guarded(body, *rest, **named):
    return kernel(f"if (i >= n) return;\n  {body}", *rest, **named)


def opencl_of(source, **options):
    return convert(source, **{"language": "opencl", "pack": "always", **options})


def results(result, x, y, a=2.0, *more, **settings):
    return run(result, blocks(COUNT, GROUP), GROUP, COUNT, a, x, y, *more, **settings)[1]


def small_integers(seed):
    """Every format holds them, and what these kernels make of them."""
    return np.random.default_rng(seed).integers(-3, 4, 24 * 100).astype(np.float32)


@pytest.mark.parametrize("name", ["saxpy", "blur"])
def test_golden_files(name):
    """After a deliberate change, HALFCONV_UPDATE_GOLDEN=1 rewrites them."""
    output = convert((GOLDEN / f"{name}.cl").read_text(), language="opencl").source
    expected = GOLDEN / f"{name}_half.cl"
    if os.environ.get("HALFCONV_UPDATE_GOLDEN"):
        expected.write_text(output)
    assert output == expected.read_text()


SHAPES = {
    "masks": guarded("""
      bool is_large = x[i] > 1;
      float v = x[i];
      if (v != 0 && !is_large) { if (y[i] > 0) v = x[i + 1] * a; else v = -v; y[i + n] = v; }
      y[i] = is_large ? fmax(v, y[i]) : fabs(v) + is_large;"""),
    "pointers": guarded("""
      __global const float *from = x[i] > 0 ? x + i : x + 2 * i, *none = 0;
      __global const float *maybe = NULL;
      if (i & 1) maybe = i & 2 ? (__global const float *)0 : x;
      if (maybe != NULL) y[4 * i] = *maybe;
      float own[3] = {1, a, x[i]}, *last = own + 2;
      __global float (*rows)[4] = (__global float (*)[4])y;
      rows[i][1] = *from + *last + own[i % 3] + (none == 0);"""),
    "tiles": kernel("""
      __local float tile[2][32], first;
      const int l = get_local_id(0);
      __local float *row = tile[1];
      tile[0][l] = i < n ? x[i] : 0.0;
      row[l] = x[i + 128];
      if (l == 0) first = x[i];
      barrier(CLK_LOCAL_MEM_FENCE);
      if (i < n) y[i] = tile[0][31 - l] * a + row[l] + first;"""),
    "flags": kernel("""
      __local bool is_set[32];
      const int l = get_local_id(0);
      is_set[l] = x[i] > 0;
      if (y[i] > 1) is_set[l] = !is_set[l];
      barrier(CLK_LOCAL_MEM_FENCE);
      y[i] = is_set[l] != is_set[31 - l] ? x[i] : a;"""),
    "vectors": guarded(
        """
      float4 v = x[i], w = y[i].wzyx;
      v = v > w ? v * a : w + (float4)(1, 2, 3, 4);
      w.x = v.y;
      y[i] = v - w;
      y[i + n].z = x[i].w;""",
        VECTORS.format(4),
    ),
    "threes": guarded(
        "float3 v = x[i]; y[i].x = v.z + x[i >> 33].y; y[i].y = isnan(v.x) ? 0 : v.x; y[i].z = v.y * a;",
        VECTORS.format(3),
    ),
    "structs": guarded(
        "y[i].a = x[i].c + a; y[i].b = x[i].a; y[i].c = x[i].b * y[i].c;",
        "__global const three *x, __global three *y",
        "typedef struct { float a, b, c; } three;",
    ),
    "rows": guarded("""
      for (int j = 0; j < 11; j++) { y[i * 11 + j] = a * x[i * 11 + j]; y[i * 11 + j] += 1; }"""),
    "names": guarded(
        """
      float fma = x[i], select = y[i], any = shifted(fma, i), table = 1;
      if (fma > 0) select = fma * a + any;
      y[i] = select + table;""",
        "__constant float *x, __global float *y",
        "__constant float table[2] = {1, 2};\n"
        "float shifted(float v, int i) { float global_ = table[get_global_id(0) & 1]; return v + global_; }",
    ),
}


def check_exact(source, **options):
    """A launch with an offset takes the scalar entry."""
    x, y = small_integers(0), small_integers(1)
    result = opencl_of(source, memory="never", **options)
    assert entry(result)["width"] > 1
    assert entry(result)["narrowed"] == ["x", "y"] * (options.get("storage") != "float")
    for offset in ((0, 0, 0), (GROUP, 0, 0)):
        expected = results(original(result), x, y, offset=offset)
        assert not np.array_equal(expected, y)
        np.testing.assert_array_equal(results(result, x, y, offset=offset), expected)


@pytest.mark.sampled
@pytest.mark.parametrize("name", SHAPES)
def test_both_entries_equal_the_original_on_exact_values(opencl, name):
    check_exact(SHAPES[name], arith="half")


@pytest.mark.parametrize("storage", ["half", "bfloat16", "float"])
def test_each_format_on_each_runtime(each_opencl, storage):
    check_exact(SHAPES["masks"], storage=storage)


@pytest.mark.parametrize("arith", ["half", "float"])
def test_packing_changes_no_bits(each_opencl, arith):
    body = """
      y[i] = a * a + x[i];
      y[i + 128] = -(x[i] * y[i]) + x[i + 1];
      y[i + 256] = exp(x[i]) * 0.3f + y[i + 128] / a;"""
    result, x = opencl_of(guarded(body), arith=arith), uniform(512)
    scalar = results(result, x, x.copy(), 1.37, any_block=True)
    assert results(result, x, x.copy(), 1.37).tobytes() == scalar.tobytes()


@pytest.mark.parametrize(
    "source",
    [
        guarded("y[i] = a * (a + 1) + x[i]; y[i + 128] = x[i] - -(a * a);"),
        kernel("{\n#pragma OPENCL FP_CONTRACT OFF\n  y[i] = a * x[i] + y[i]; }"),
        guarded(
            "float4 v = x[i]; y[i] = a * (a + 1) + v * v; y[i + n] = (float4)(v.x * v.y, (v * a).yzw) + v;",
            VECTORS.format(4),
        ),
    ],
    ids=["scalars", "contraction off", "vectors"],
)
def test_float_storage_keeps_the_compilers_fused_products(opencl, source):
    result = opencl_of(source, storage="float", arith="float")
    x = np.random.default_rng(0).random(1024, np.float32)
    expected = results(original(result), x, x.copy(), 1.37)
    assert results(result, x, x.copy(), 1.37).tobytes() == expected.tobytes()


@pytest.mark.parametrize(("storage", "dtype"), [("half", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
@pytest.mark.filterwarnings("ignore:.*(infinite|overflow)")
def test_stores_round_to_nearest_even(each_opencl, storage, dtype):
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8, 2.0**-25, 3 * 2.0**-25, 65520]
    x = np.resize(np.float32([*ties, -0.0, np.inf, np.nan, 3.4e38, -1e-7, 0.1]), 128)
    source = guarded("y[i] = x[i];", above="#pragma halfconv keep(x)")
    result = opencl_of(source, storage=storage)
    assert entry(result)["narrowed"] == ["y"]
    expected = x.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(results(result, x, np.zeros_like(x))[:COUNT], expected[:COUNT])


def test_converted_files_build_as_one(opencl):
    texts = [
        opencl_of(SHAPES[name].replace("void k(", f"void {name}_{storage}_k("), storage=storage, arith="half")
        for name, storage in (("masks", "half"), ("vectors", "bfloat16"), ("vectors", "half"))
    ]
    entries = opencl.build(OpenClSource("".join(one.source for one in texts), ("-cl-std=CL1.2",)))
    assert {entry(one)["entry"] for one in texts} <= entries.keys()


def test_half_variables_stand_only_behind_the_extension():
    source = opencl_of(SHAPES["tiles"] + SHAPES["masks"].replace(" k(", " other("), arith="half").source
    assert "typedef half8" in source
    without = re.sub(r"#if(def | defined\()cl_khr_fp16.*?#else|//[^\n]*", "", source, flags=re.DOTALL)
    assert not re.search(r"\bhalf\d*\b(?! \*)", without)
    assert "cl_khr_fp16" not in opencl_of(SHAPES["masks"], arith="float").source


def test_a_double_literal_needs_no_doubles():
    source = opencl_of(guarded("y[i] = x[i] + (i > 0 ? x[i - 1] : 0.1);")).source.partition("// halfconv: ")[
        2
    ]
    assert "halfconv_double8" in source and not re.search(r"\bdouble\d*\b", source)


def test_a_file_may_disable_extensions(opencl):
    result = opencl_of(
        guarded("y[i] = a * x[i];", above="#pragma OPENCL EXTENSION all : disable"), arith="half"
    )
    assert entry(result)["half_arithmetic"]
    assert entry(result)["entry"] in opencl.build(OpenClSource(result.source, ()))


@pytest.mark.parametrize("length", ["", 2])
def test_a_build_with_other_macros_fails(each_opencl, length):
    source = guarded("y[i] = GAIN * x[i];", VECTORS.format(length))
    result = opencl_of(source, arith="half", defines=["GAIN=0.5f"])
    assert entry(result)["half_arithmetic"]
    assert "k_half" in each_opencl.build(OpenClSource(result.source, ("-DGAIN=0.5f",)))
    with pytest.raises(CompileError):
        each_opencl.build(OpenClSource(result.source, ("-DGAIN=1e-9f",)))


@pytest.mark.parametrize(("name", "count"), [("masks", 3), ("tiles", 2)])
def test_a_required_size_stays_unless_the_block_shrinks(name, count):
    source = SHAPES[name].replace("__kernel", "__kernel __attribute__((reqd_work_group_size(32, 1, 1)))")
    assert opencl_of(source, memory="never").source.count("reqd_work_group_size(32, 1, 1)") == count


def test_a_local_parameter_keeps_its_size_in_a_shrunk_block(opencl):
    body = """
      const int l = get_local_id(0);
      scratch[l] = x[i];
      barrier(CLK_LOCAL_MEM_FENCE);
      y[i] = scratch[(l + 1) % get_local_size(0)];"""
    result, x = opencl_of(kernel(body, f"{BUFFERS}, __local float *scratch")), uniform(128)
    types = [parameter["type"] for parameter in entry(result)["params"]]
    assert types == ["int", "float", "__global const half *", "__global half *", "__local float *"]
    expected = np.roll(x.reshape(-1, GROUP), -1, axis=1).ravel()
    np.testing.assert_array_equal(results(result, x, x.copy(), 2.0, 4 * GROUP), expected)


def test_a_variable_that_hides_an_inlined_constant_is_refused():
    above = "enum { TWO = 2 };\nint two(void) { return TWO + (get_global_id(0) & 1); }"
    result = opencl_of(guarded("int TWO = n; y[i] = x[i + TWO] * two();", above=above))
    assert entry(result)["status"] == "kept" and "name-taken" in names(result)
