"""OpenCL files on the command line, and the macros that their hosts supply."""

import json

import pytest
from harness import OPENCL_SAXPY, SAXPY, convert, entry, names

import halfconv
from halfconv.cli.main import main
from halfconv.devices.interface import CompileError, OpenClSource

SCALE = "__kernel void scale(__global float *y) {{ {} }}\n"
CHOSEN = "#ifdef SINGLE\ntypedef float real;\n#elif defined(DOUBLE)\ntypedef double real;\n#endif\n"


def said(source, **options):
    try:
        return "\n".join(map(str, convert(source, language="opencl", **options).diagnostics))
    except halfconv.Error as error:
        return str(error)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src").mkdir()
    (tmp_path / "src/saxpy.cl").write_text(OPENCL_SAXPY + SCALE.format("y[get_global_id(0)] *= 2;"))
    return tmp_path


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (SCALE.format("y[0] = GAIN * y[COUNT];"), "pass -D GAIN=... -D COUNT=... "),
        (SCALE.format("__local float t[TILE][TILE]; t[0][0] = y[0]; y[1] = t[0][0];"), "pass -D TILE=... "),
        ("__kernel void k(__global T *y) { T v = y[0]; y[1] = v; }", "pass -D T=TYPE "),
        (SCALE.format("real v = y[0]; y[1] = v;"), "pass -D real=TYPE "),
        (SCALE.format("y[0] = COMBINE(y[0], y[1]);"), "pass -D 'COMBINE(...)=...' "),
        ("#define AREA (SIDE * SIDE)\n" + SCALE.format("y[AREA] = 1;"), "pass -D SIDE=... "),
        (
            "typedef struct { float v[ORDER]; } N;\n__kernel void k(__global N *n) { n->v[0] = 1; }",
            "-D ORDER=... ",
        ),
        ("__attribute__((reqd_work_group_size(GROUP, 1, 1))) " + OPENCL_SAXPY, "pass -D GROUP=... "),
        (CHOSEN + "__kernel void k(__global real *y) { y[0] = 1; }", "pass -D SINGLE or -D DOUBLE "),
        ("#ifndef N\n#error no size\n#endif\n" + SCALE.format("y[N] = 1;"), "pass -D N=... "),
        (
            SCALE.format("\n#if RADIUS > 1\ny[1] = 1;\n#endif\ny[0] = 2;"),
            "pass -D RADIUS=... [missing-macro]",
        ),
        (
            SCALE.format("\n#ifdef A\ny[1] = 1;\n#elif defined B\ny[0] = 2;\n#endif\n"),
            "-D A or -D B [missing-macro]",
        ),
        (f"#ifdef FAST\n{OPENCL_SAXPY}#endif\n", "pass -D FAST [missing-macro]"),
        (SCALE.format("y[0] = work_group_reduce_add(y[1]);"), "--extra-arg -cl-std=CL2.0"),
    ],
)
def test_a_missing_macro_is_named(source, advice):
    assert advice in said(source)


def test_an_optional_macro_is_not_missed():
    above = "#ifndef N\n#define N 4\n#endif\n#if defined(A) && A > 1\n#elif defined(B)\n#else\n#endif\n"
    assert "-D" not in said(above + SCALE.format("\n#ifdef DEBUG\ny[1] = 0;\n#endif\ny[N] = 1;"))


def test_a_supplied_macro_keeps_its_name_and_another_type_stops_the_build(opencl):
    source = """typedef V vector;
    __kernel void k(__global T *y, __global const vector *x) {
        int i = get_global_id(0);
        y[STEP * i] = x[i].y;
    }"""
    text = convert(source, language="opencl", defines={"T": "float", "V": "float4", "STEP": 3}).source
    assert "STEP * i" in text.partition("void k_half")[2]
    assert "k_half" in opencl.build(OpenClSource(text, ("-DT=float", "-DV=float4", "-DSTEP=5")))
    for types in (("-DT=double", "-DV=float4"), ("-DT=int", "-DV=float4"), ("-DT=float", "-DV=float8")):
        with pytest.raises(CompileError, match="halfconv_macros_of_k"):
            opencl.build(OpenClSource(text, (*types, "-DSTEP=3")))


def test_other_code_from_the_host_stops_the_build(each_opencl):
    source = """#ifndef PART
    #define PART wzyx
    #endif
    __kernel void k(__global float4 *y) { int i = get_global_id(0); y[i] = MIX(F(y[i]), y[i].PART) OP 2; }"""
    given = {"F": "fabs", "MIX(a,b)": "fmax(a,b)", "PLUS": "+", "OP": "PLUS"}
    text = convert(source, language="opencl", defines=given).source

    def build(macros):
        lines = "".join(f"#define {name} {body}\n" for name, body in macros.items())
        return each_opencl.build(OpenClSource(lines + text, ()))

    assert "k_half" in build(given)
    for other in ({"F": "sqrt"}, {"MIX(a,b)": "fmin(a,b)"}, {"OP": "-"}, {"PART": "xyzw"}):
        with pytest.raises(CompileError, match="compile-time constant"):
            build(given | other)


@pytest.mark.parametrize("extension", ["cl_khr_fp64", "cl_khr_fp16", "cl_amd_media_ops"])
def test_asking_for_an_extension_keeps_no_kernel(opencl, extension):
    above = f"#ifdef {extension}\n#pragma OPENCL EXTENSION {extension} : enable\n#endif\n"
    body = f"int i = get_global_id(0);\n#ifdef {extension}\ny[i] += y[i];\n#else\ny[i] *= 2;\n#endif\n"
    result = convert(above + SCALE.format(body), language="opencl", check=True)
    assert entry(result)["validation"]["status"] == "passed"


def test_hints_are_read_from_pragmas_and_configuration(folder):
    (folder / "halfconv.toml").write_text('[kernels.saxpy]\nkeep = ["x"]\n')
    assert entry(convert(OPENCL_SAXPY, language="opencl"))["narrowed"] == ["y"]
    result = convert("#pragma halfconv keep(y)\n" + OPENCL_SAXPY.replace("saxpy", "other"), language="opencl")
    assert entry(result)["narrowed"] == ["x"] and entry(result)["file"] == "source.cl"


def test_converting_the_output_adds_nothing():
    first = convert(OPENCL_SAXPY, language="opencl")
    again = convert(first.source, language="opencl")
    assert again.source == first.source != OPENCL_SAXPY
    assert names(again) == ["already-converted", "nothing-converted"]


def test_one_kernel_is_replaced_and_shown_as_a_diff(folder, capsys):
    assert main(["src/saxpy.cl", "--no-check", "--diff", "--replace", "--kernel", "saxpy"]) == 0
    diff = capsys.readouterr().out
    assert "-__kernel void saxpy(" in diff and "void saxpy_half(" in diff and "scale_half" not in diff


def test_a_kernel_in_a_header_is_converted_in_its_place(folder):
    (folder / "all.cl").write_bytes(b'\xef\xbb\xbf// \xc3\xa9\r\n#include "saxpy.cl"\r\n')
    assert main(["all.cl", "-I", "src", "--no-check", "-o", "out.cl"]) == 0
    assert b"void saxpy_half(" in (folder / "out.cl").read_bytes()


def test_a_folder_may_hold_both_languages(folder):
    (folder / "src/saxpy.cu").write_text(SAXPY)
    assert main(["src", "--no-check", "-j1", "-o", "out", "--report", "report.json"]) == 0
    report = json.loads((folder / "report.json").read_text())
    assert [one["status"] for one in report["kernels"]] == ["converted"] * 3
    assert report["headers"] == ["out/saxpy.halfconv.h"]
    assert "vload_half" in (folder / "out/saxpy.cl").read_text()
    assert "__half" in (folder / "out/saxpy.cu").read_text()


def test_analyze_reads_opencl(folder, capsys):
    assert main(["analyze", "src/saxpy.cl"]) == 0
    assert "coalesced (stride 1)" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["run", "check"])
def test_whole_programs_are_cuda(folder, capsys, command):
    assert main([command, "src/saxpy.cl"]) == 2
    assert "takes CUDA programs, not OpenCL" in capsys.readouterr().err
