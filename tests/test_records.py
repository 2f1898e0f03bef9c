"""Kernels that take structs, stand in headers, or are launched from other files."""

import subprocess
from collections import namedtuple
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness import INDEX, blocks, convert, elementwise, entry, launch, names, original, relative_l2, uniform

import halfconv
from halfconv.devices.select import open_device
from halfconv.emit.kernel import emit_kernel, is_generated
from halfconv.emit.records import Variant, definitions
from halfconv.emit.source import preamble
from halfconv.files import cuda_root
from halfconv.frontend.program import Program
from halfconv.frontend.records import plain_record
from halfconv.ir.types import HALF
from halfconv.passes.pipeline import run_passes
from halfconv.plan import Options
from halfconv.planner import Planner
from halfconv.validate.batch import Batch, Candidate

CASES = Path(__file__).parent / "cases"


def nvcc(*words):
    done = subprocess.run(
        [cuda_root() / "bin" / "nvcc", "-Werror", "all-warnings", *words], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def parsed(source, path="source.cu"):
    return Program(str(path), source.encode(), "sm_80")


def records(program):
    return {record.name: record for record in filter(None, map(plain_record, program.declarations))}


def with_variants(program, variants):
    content = program.text.content
    for at, text in sorted(definitions(variants, HALF, program.text_of), key=lambda x: x[0].start)[::-1]:
        content = content[: at.start] + text.encode() + content[at.start :]
    return content.decode()


def candidate(program, kernel, **keywords):
    planner = Planner(kernel.function, kernel.hints, Options())
    plan = planner.plan()
    entries = run_passes(kernel.function, plan, planner.stated)
    return Candidate(kernel, planner, plan, emit_kernel(program, kernel, plan, entries, **keywords))


PLAIN = """
#include <cstddef>
#define N 3
#define REAL float
#define PACKED __attribute__((packed))
typedef float real;
typedef const float *input;
struct Csr {
  int rows, *start;  // Row starts.
  float *value, scale, *__restrict__ weight = nullptr;
};  // Sparse.
namespace ns {
typedef struct { const real *a[N], **b; input c, d; REAL *e; float (*f)[2]; } Many, *ManyPointer;
struct __align__(32) Outer { char c; Many many[2]; struct Csr m = {}, n; alignas(16) float *q; dim3 d; };
}
struct Tight { char c; float *p; } PACKED instance;
class Open { public: float *p; };
struct Joined { float *a, *b, *a_b; };
"""


def test_a_record_lists_its_buffers():
    found = records(parsed(PLAIN))
    assert found["Csr"].buffers == ("value", "weight")
    assert found["ns::Many"].buffers == tuple("abcdef")
    assert found["ns::Outer"].buffers[5:] == ("many.f", "m.value", "m.weight", "n.value", "n.weight", "q")
    at = found["ns::Many"].place
    assert PLAIN[at.start : at.end].startswith("typedef") and PLAIN[at.start : at.end].endswith("Pointer;")


def test_other_structs_are_not_records():
    source = """
        #define POINTER float *
        #define DEFINE(name) struct name { float *p; };
        struct Base { float *p; };
        class Private { float *p; };
        struct Hidden { POINTER p; };
        DEFINE(Defined)
        struct Linked { float *a, *b = a; };
        struct Bits { int a : 3; };
        struct Derived : Base {};
        struct Static { static int a; };
        union Union { float *a; };
        template <class T> struct Generic { T *a; };
        template <> struct Generic<float> { float *a; };
        struct Constructed { Constructed(); };
        struct Method { float *p; int size() const; };
        struct Incomplete;
        struct { float *p; } nameless;
        struct Nested { union { int a; }; };
        struct Reference { float &r; };
        struct Defaulted { Base base = Base(); };
    """
    assert list(records(parsed(source))) == ["Base"]


def test_a_record_is_the_same_in_every_file_that_includes_it(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "types.h").write_text(PLAIN)
    first = records(parsed('#include "types.h"', tmp_path / "a.cu"))
    second = records(parsed('int other;\n#include "../types.h"', tmp_path / "sub" / "b.cu"))
    assert len(first) == 6 and set(first.values()) == set(second.values())


def test_variants_keep_the_layout_and_are_written_once(tmp_path):
    program = parsed(PLAIN)
    found = records(program)
    variants = [
        Variant(record, frozenset(paths))
        for record in found.values()
        for paths in (record.buffers, record.buffers[-1:], record.buffers[:2], ())
    ]
    assert len({variant.name for variant in variants}) == len(set(variants))
    assert {"Csr", "Csr_half", "Csr_half_weight", "ns::Outer_half"} <= {variant.name for variant in variants}
    source = "#include <cuda_fp16.h>\n#include <type_traits>\n" + with_variants(program, variants)
    assert (
        "};  // Sparse.\n\n// halfconv: Csr with" in source and "*start;  // Row starts.\n  __half" in source
    )
    checks = [
        f"{measure}({variant.name}{member}) == {measure}({variant.record.name}{member})"
        for variant in variants
        for measure, member in [
            *[("sizeof", ""), ("alignof", "")],
            *(("offsetof", f", {one.name}") for one in variant.record.members),
        ]
    ]
    types = {"Csr_half::scale": "float", "Csr_half_weight::value": "float *", "ns::Outer_half::n": "Csr_half"}
    types |= {"ns::Many_half::a": "const __half *[N]", "ns::Many_half::d": "const __half *"}
    checks += [f"std::is_same<decltype({member}), {type_}>::value" for member, type_ in types.items()]
    (tmp_path / "a.cu").write_text(source + "".join(f"static_assert({check});\n" for check in checks))
    nvcc("-c", tmp_path / "a.cu", "-o", tmp_path / "a.o")

    again = parsed(source)
    same = [Variant(records(again)[variant.record.name], variant.narrowed) for variant in variants]
    assert definitions(same, HALF, again.text_of) == []


def test_a_sparse_product_converts_and_runs():
    path = CASES / "spmv_csr.cu"
    result = convert(path.read_text(), path=path, check=True, pack="always")
    assert entry(result)["narrowed"] == ["m.value", "x", "y"]
    assert entry(result)["params"][0] == {"name": "m", "type": "Csr_half"}
    assert entry(result)["validation"]["status"] == "passed"
    random, rows = np.random.default_rng(0), 301
    start = np.cumsum([0, *random.integers(0, 9, rows)]).astype(np.int32)
    column = random.integers(0, rows, start[-1]).astype(np.int32)
    value, x, y = uniform(start[-1]), uniform(rows, seed=1), np.zeros(rows, np.float32)
    launch(result, blocks(rows, 64), 64, (rows, start, column, value), x, y)
    expected = [value[a:b] @ x[column[a:b]] for a, b in pairwise(start)]
    assert relative_l2(y, expected) < 1e-3


MATRIX = """
typedef struct { int width; int height; float *elements; } Matrix;
__device__ float get(const Matrix A, int row, int col) { return A.elements[row * A.width + col]; }
__device__ void set(Matrix &A, int row, int col, float value) { A.elements[row * A.width + col] = value; }
__global__ void multiply(const Matrix A, const Matrix B, Matrix C) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= C.height || col >= C.width) return;
  float sum = 0;
  for (int e = 0; e < A.width; ++e) sum += get(A, row, e) * B.elements[e * B.width + col];
  set(C, row, col, sum);
}
"""


def test_matrices_are_given_as_dicts_tuples_or_objects():
    result = convert(MATRIX, check=True)
    assert entry(result)["validation"]["status"] == "passed" and entry(result)["width"] == 8
    a, b, c = uniform(7 * 13), uniform(13 * 37, seed=1), np.zeros(7 * 37, np.float32)
    first = {"width": 13, "height": 7, "elements": a}
    second = namedtuple("Matrix", "elements width height")(b, 37, 13)
    launch(result, (3, 2), (16, 4), first, second, SimpleNamespace(width=37, height=7, elements=c))
    assert relative_l2(c, (a.reshape(7, 13) @ b.reshape(13, 37)).ravel()) < 1e-3
    for wrong in ({"width": 13, "elements": a}, {**first, "depth": 1}, (13, 7), 5):
        with pytest.raises(TypeError, match="A must be a dict or a tuple with the members width, height"):
            launch(result, 1, 1, wrong, second, first)
    with pytest.raises(TypeError, match=r"A\.elements must hold float32"):
        launch(result, 1, 1, (13, 7, np.ones(3)), second, first)


JOB = """
struct View { char tag; const float *data; int offset; };
struct Job {
  bool negate; View in; double gain; float *out, bias; int2 size; float taps[2][3]; float **unused;
};
"""
HELPERS = """
__device__ float at(const View &view, int i) { return view.data[i + view.offset]; }
__device__ float next(View view, int i) { ++view.offset; return at(view, i); }
__device__ void advance(View &view, int by) { view.offset += by; view.data += by; }
__device__ int count(int2 size) { return size.x * size.y; }
__device__ float tap(Job job, int k) { return job.taps[1][k]; }
#define AT(job, i) job.in.data[i]
#define LAST(job) (count(job.size) - 1)
#define OFFSET(view) view.offset
"""
BODIES = {
    "members": "job.out[i] = (job.negate ? -1 : 1) * job.in.data[i] * job.gain + job.bias + job.in.tag;",
    "table": "job.out[i] = job.taps[i % 2][i % 3] * AT(job, i) + tap(job, 2);",
    "helpers": "job.out[i] = next(job.in, i) + at(job.in, i) + count(job.size) + LAST(job);",
    "changed": "job.out += i; advance(job.in, job.in.offset); *job.out = at(job.in, i);",
    "copy": "View v = job.in; v.offset += i % 2; job.out[i] = v.data[i + OFFSET(v)] + job.in.offset;",
    "reference": "View &v = job.in; v.offset = 3; const auto &all = job; all.out[i] = at(job.in, i);",
    "assigned": "View v(job.in); advance(v, 1); if (i % 3) job.in = v; job.out[i] = at(job.in, i);",
    "summed": "(void)job; for (int k = 0; k < job.size.y; ++k) job.out[i] += job.in.data[i + k];",
}


@pytest.mark.sampled
@pytest.mark.parametrize("case", BODIES)
def test_members_behave_as_in_the_original(case):
    """All values are small integers, which every format holds."""
    source = elementwise(BODIES[case], "Job job, int n", JOB + HELPERS)
    converted = [convert(source, pack=pack, arith="half") for pack in ("never", "always")]
    assert [entry(result)["narrowed"] for result in converted] == [["job.in.data", "job.out"]] * 2
    for n in (1, 203):
        outputs = []
        for result in (original(converted[0]), *converted):
            data, out = np.arange(n + 8, dtype=np.float32) % 17, np.ones(n + 8, np.float32)
            job = {"negate": True, "in": (5, data, 2), "gain": 2, "out": out, "bias": 3, "size": (2, 4)}
            launch(result, blocks(n, 32), 32, {**job, "taps": [[1, 2, 3], [4, 5, 6]]}, n)
            outputs.append(out.tolist())
        assert outputs[0] == outputs[1] == outputs[2] != [1] * (n + 8)


def test_the_output_builds_without_warnings(tmp_path):
    kernels = [
        elementwise(body, "Job job, int n").replace("void k(", f"void {name}_kernel(")
        for name, body in BODIES.items()
    ]
    kernels.append(elementwise(BODIES["table"], "const __grid_constant__ Job job, View, int n"))
    result = convert(JOB + HELPERS + "".join(kernels), pack="always", check=True)
    assert {kernel["validation"]["status"] for kernel in result.report["kernels"]} == {"passed"}
    assert "k_half(const __grid_constant__ Job_half_in_data_out job, View unused, int n)" in result.source
    (tmp_path / "a.cu").write_text(result.source)
    nvcc("-c", tmp_path / "a.cu", "-o", tmp_path / "a.o")


def test_a_struct_with_nothing_narrowed_keeps_its_type():
    above = "typedef struct settings { float scale; int n; } Settings;"
    body = f"{INDEX} if (i < s.n * extent.y) y[i] = s.scale * y[i] + shift.z;"
    result = convert(
        f"{above} __global__ void k(Settings s, dim3 extent, float3 shift, float *y) {{ {body} }}"
    )
    assert "k_half(Settings s, dim3 extent, float3 shift, __half *y)" in result.source
    assert not result._conversion.attempts[0].emitted.records
    for scale in (2.0, 1e5):  # Half cannot hold the second, which the launcher must notice.
        y = np.full(1 << 16, 2.0**-6, np.float32)
        settings = np.array((scale, 1000), "f4, i4")[()]
        launch(result, 256, 256, settings, (1, 3, 1), (0, 0, 1), y)
        assert np.allclose(y[:3000], scale / 64 + 1, rtol=1e-3) and (y[3000:] == 2.0**-6).all()


@pytest.mark.parametrize(
    "definition",
    [
        "#pragma pack(push, 4)\nstruct S { int n; float *x, *y; };\n#pragma pack(pop)",
        "struct __align__(64) S { int n; alignas(16) float *x, *y; };",
        "namespace a { namespace b { struct T { int n; float *x, *y; }; } }\nusing S = a::b::T;",
    ],
)
def test_layout_and_scope_are_followed(definition):
    source = f"{definition}\n__global__ void k(char c, S s) {{ {INDEX} if (i < s.n) s.y[i] = s.x[i] * c; }}"
    result = convert(source, check=True)
    assert entry(result)["validation"]["status"] == "passed"
    x, y = uniform(77), np.zeros(77, np.float32)
    launch(result, 3, 32, 2, (77, x, y))
    assert (y == 2 * x).all()


def test_a_struct_is_told_from_its_namesake_beside_the_kernel():
    kernel = elementwise("b.y[i] = a.x[i];", "::S a, S b, int n", "struct S { float *y; };")
    result = convert(f"struct S {{ float *x; }};\nnamespace inner {{ {kernel} }}", check=True)
    assert entry(result)["validation"]["status"] == "passed"


def test_a_layout_that_nvrtc_gets_wrong_is_not_validated():
    above = "struct S { char c; float *y; } __attribute__((packed));"
    verdict = entry(convert(elementwise("s.y[i] = s.c;", "S s, int n", above), check=True))["validation"]
    assert verdict["status"] == "skipped" and "layout" in verdict["reason"]


LOOKUP = (
    "struct Table { int n; float *at, *value; };\n%s\n"
    + elementwise("y[i] = t.value[(int)t.at[i]];", "Table t, float *y, int n").lstrip()
)


def test_hints_name_members(tmp_path):
    assert entry(convert(LOOKUP % "", check=True))["validation"]["status"] == "skipped"
    pragma = "#pragma halfconv size(t.value, t.n) range(t.at, 0, t . n - 1) value(t.n, 50) keep(y)"
    (tmp_path / "halfconv.toml").write_text(
        '[kernels.k]\nsize.t.value = "t.n"\nrange = { "t.at" = [0, "t.n - 1"] }\nkeep = ["y"]\n'
    )
    for result in (
        convert(LOOKUP % pragma, check=True),
        convert(LOOKUP % "", path=tmp_path / "a.cu", check=True),
    ):
        assert entry(result)["validation"]["status"] == "passed"
        assert entry(result)["narrowed"] == ["t.value"]
        assert entry(result)["params"][0]["type"] == "Table_half_value"
    with pytest.raises(halfconv.Error, match=r"choose from t\.at, t\.value and y"):
        convert(LOOKUP % "#pragma halfconv size(t.values, 1)")


UNUSUAL = {
    "changed table": "job.taps[0][0] = i % 5; job.out[i] = job.taps[0][i % 2];",
    "row of a table": "const float *row = job.taps[i % 2]; job.out[i] = row[0];",
    "new struct": "View v = {0, job.in.data, 1}; job.out[i] = at(v, i);",
    "address": "View *v = &job.in; job.out[i] = v->data[i];",
    "two names": "both(job.in, job.in); job.out[i] = at(job.in, i);",
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_a_parameter_can_be_used_as_any_other_struct(case):
    above = JOB + HELPERS + "__device__ void both(View &a, const View &b) { a.offset++; a.data += b.offset; }"
    result = convert(
        elementwise(UNUSUAL[case] + "y[i] = 1;", "Job job, float *y, int n", above), pack="always"
    )
    assert entry(result)["status"] == "converted", entry(result)["reason"]
    outputs = []
    for one in (original(result), result):
        data, out = np.arange(60, dtype=np.float32) % 17, np.ones(37, np.float32)
        job = {"negate": True, "in": (5, data, 2), "gain": 2, "out": out, "bias": 3, "size": (2, 4)}
        launch(one, 2, 32, {**job, "taps": [[1, 2, 3], [4, 5, 6]]}, out.copy(), 37)
        outputs.append(out.tolist())
    assert outputs[0] == outputs[1] != [1] * 37


def test_a_variant_whose_name_is_taken_keeps_the_kernel():
    above = JOB + "struct View_half { int other; };\n#pragma halfconv range(job.out, 0, 1)"
    result = convert(elementwise("job.out[i] = job.in.data[i];", "Job job, int n", above))
    assert entry(result)["status"] == "kept" and "View_half is taken" in entry(result)["reason"]


def test_a_variant_from_an_earlier_output_is_used_again():
    source = LOOKUP % "#pragma halfconv size(t.value, 9) range(t.at, 0, 8)"
    program = parsed(source)
    earlier = with_variants(program, [Variant(records(program)["Table"], frozenset(["value"]))])
    result = convert("#include <cuda_fp16.h>\n" + earlier, check=True)
    assert entry(result)["validation"]["status"] == "passed"
    assert result.source.count("struct Table_half_value") == 1
    assert "name-taken" in names(convert("#include <cuda_fp16.h>\n" + earlier, storage="bfloat16"))


def test_a_kernel_in_a_header_is_emitted_from_its_own_text(tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "halfconv.toml").write_text('[kernels.k]\nrange = { "t.at" = [0, 8] }\n')
    kernel = LOOKUP.replace("void k", "void __launch_bounds__(128) k").replace("\n  ", "\n\t")
    header = kernel % "#pragma halfconv size(t.value, 9)"
    (tmp_path / "include" / "k.cuh").write_text(f"#ifndef K\n#define K\n{header}#endif\n")
    ours = "namespace halfconv { __global__ void narrow(float *y) { y[0] = 1; } }"
    program = parsed(f'#include "include/k.cuh"\n#include "include/k.cuh"\n{ours}', tmp_path / "main.cu")
    assert [is_generated(program, kernel) for kernel in program.kernels] == [False, True]
    converted = candidate(program, program.kernels[0])
    assert (
        "void __launch_bounds__(128) k_half(Table_half_value t, __half *y, int n) {\n\t"
        in converted.emitted.text
    )
    (verdict,) = Batch(program, Options(), open_device("cpu")).check([converted])
    assert verdict.status == "passed"


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("declared", "defined"),
    [("%s", "%s"), ("%s", 'extern "C" { %s }'), ('extern "C" { %s }', 'extern "C" %s')],
)
def test_an_exported_launcher_links_from_another_file(tmp_path, declared, defined):
    types = "typedef float real; typedef unsigned long count; struct S { float *x; };\n"
    kernel = f"__global__ void k(S s, real a, count n) {{ {INDEX} if (i < n) s.x[i] *= a; }}"
    program = parsed(types + defined % kernel)
    emitted = candidate(program, program.kernels[0], exported=True).emitted
    top = preamble(program, [emitted], HALF) + declared % emitted.launcher_prototype
    top += with_variants(parsed(types), [Variant(records(parsed(types))["S"], frozenset("x"))])
    added = f"\n{emitted.text}\n"
    (tmp_path / "a.cu").write_text(top + (defined % (kernel + added)))
    (tmp_path / "b.cu").write_text(top + "int main() { halfconv_launch_k(1, 1, 0, 0, {}, 1, 1); }\n")
    nvcc("-L", cuda_root() / "lib", tmp_path / "a.cu", tmp_path / "b.cu", "-o", tmp_path / "program")
    assert (tmp_path / "program").exists()
