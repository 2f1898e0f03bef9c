"""Templates, specialisations, overloads, and kernels that are defined outside their namespace."""

import subprocess
import sys

import numpy as np
import pytest
from harness import INDEX, SAXPY, blocks, convert, entry, names, original, relative_l2, uniform

import halfconv
from halfconv.devices.nvrtc import CompileError, compile_ptx
from halfconv.files import cuda_root

N = 1003
BUFFERS = "const float *x, float *y, int n"
NO_OPERATORS = [f"-D__CUDA_NO_{name}__" for name in ("HALF_OPERATORS", "HALF2_OPERATORS", "HALF_CONVERSIONS")]


def kernel(name, body, head="template <int C>", parameters=BUFFERS):
    return (
        f"{head}\n__global__ void {name}({parameters}) {{\n  {INDEX}\n  if (i >= n) return;\n  {body}\n}}\n"
    )


def instantiated(name, *arguments, parameters="const float *, float *, int"):
    return "".join(f"template __global__ void {name}<{one}>({parameters});\n" for one in arguments)


def rows(result, name):
    return [row for row in result.report["kernels"] if row["name"] == name]


def applied(result, name, x, *more):
    y = np.zeros(N, np.float32)
    halfconv.load(result, name, device="cpu")(blocks(N, 128), 128, (x, y, N, *more))
    return y


def assert_agrees(result, name):
    x = uniform(16 * N)
    assert relative_l2(applied(result, name, x), applied(original(result), name, x)) < 2e-3


def nvcc(folder, *arguments):
    command = [cuda_root() / "bin" / "nvcc", "-std=c++17", *NO_OPERATORS, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


HELPERS = """
#define STRIDED(i) ((i) * C)
#define TWICE (2 * C)
template <unsigned Step> __device__ float every(const float *x, int i) { return x[i * Step]; }
template <int Step> __device__ float pair(const float *x, int i) { return every<Step>(x, i) + x[i + Step]; }
template <int Step> __device__ int special() { return Step; }
template <> __device__ int special<3>() { return 0; }
template <int Step, int Next = Step + 1> __device__ int defaulted() { return Next; }
template <int Step> __device__ int both() { return Step; }
template <int Step> struct Traits { static constexpr int step = Step + 1; };
template <int Length> __device__ int length(float (&)[Length]) { return Length; }
"""
OPEN = {
    "plain": "y[i] = x[i * C] + x[i + C];",
    "local": "constexpr int step = C / 2 + 1; y[i] = x[i * step];",
    "macros": "y[i] = x[STRIDED(i)] + x[i + TWICE];",
    "handed_on": "y[i] = pair<C>(x, i) + pair<C / 2 + 1>(x, i);",
    "branch": "if (C > 4) y[i] = x[i]; else y[i] = -x[i];",
    "array": "float a[C]; for (int j = 0; j < C; j++) a[j] = x[i + j]; y[i] = a[i % C];",
    "rows": "float a[2][C]; for (int j = 0; j < 2 * C; j++) a[j % 2][j / 2] = x[i + j]; y[i] = a[1][i % C];",
    "captured": "auto at = [=](int j) { return x[j + C]; }; y[i] = at(i);",
    "scaled": "y[i] = x[i] * (1.0f / C);",
    "asserted": 'static_assert(C < 100, "too large"); y[i] = x[i + C];',
}
FIXED = {
    "chosen": "if constexpr (C > 4) y[i] = x[i]; else y[i] = -x[i];",
    "chosen_by_local": "constexpr bool big = C > 4; if constexpr (big) y[i] = x[i]; else y[i] = -x[i];",
    "specialised": "y[i] = x[i + special<C>()];",
    "by_default": "y[i] = x[i + defaulted<C>()];",
    "coinciding": "y[i] = x[i + both<C>()] - x[i + both<8>() + 1];",
    "trait": "y[i] = x[i + Traits<C>::step];",
    "sized": "float a[C]; a[0] = x[i]; y[i] = a[0] + x[i + sizeof(a)];",
    "deduced": "float a[C]; a[0] = x[i]; y[i] = a[0] + x[i + length(a)];",
    "enumerated": "enum { step = C }; y[i] = x[i + step];",
    "aliased": "typedef char Bytes[C]; y[i] = x[i + sizeof(Bytes)];",
    "ranged": "float a[C] = {}; int count = 0; for (float one : a) count++; y[i] = x[i + count];",
}
CONSTANTS = HELPERS + "".join(
    kernel(name, body) + instantiated(name, 8) for name, body in (OPEN | FIXED).items()
)


@pytest.fixture(scope="module")
def constants():
    return convert(CONSTANTS, pack="always")


@pytest.mark.parametrize("name", OPEN)
def test_one_text_serves_values_that_the_file_never_uses(constants, name):
    row = entry(constants, name)
    assert (row["status"], row["template"]["cases"]) == ("converted", [{}])
    for value in (3, 12):
        assert_agrees(constants, f"{name}<{value}>")


@pytest.mark.parametrize("name", FIXED)
def test_a_folded_constant_serves_its_own_value_and_no_other(constants, name):
    row = entry(constants, name)
    assert (row["status"], row["template"]["cases"]) == ("converted", [{"C": "8"}]), row["reason"]
    assert_agrees(constants, name)
    with pytest.raises(halfconv.Error, match=f"the source has {name}<8>"):
        halfconv.load(constants, f"{name}<3>")


@pytest.mark.parametrize(
    ("name", "message"), [("chosen_half<3>", "convert it again"), ("asserted_half<100>", "too large")]
)
def test_other_values_do_not_compile(constants, name, message):
    with pytest.raises(CompileError, match=message):
        compile_ptx(constants.source, names=[name])


def test_an_open_constant_keeps_arithmetic_in_float():
    result = convert(kernel("k", "y[i] = x[i] * C / C;") + instantiated("k", 2), arith="half")
    assert not entry(result)["half_arithmetic"]
    x = uniform(N, 1, 2)
    np.testing.assert_allclose(applied(result, "k<100000>", x), x, rtol=1e-3)


MATMUL = """
template <int TILE>
__global__ void __launch_bounds__(TILE * TILE) matmul(const float *A, const float *B, float *C, int n) {
  __shared__ float a[TILE][TILE], b[TILE][TILE];
  int tx = threadIdx.x, ty = threadIdx.y, row = blockIdx.y * TILE + ty, column = blockIdx.x * TILE + tx;
  float sum = 0;
  for (int start = 0; start < n; start += TILE) {
    a[ty][tx] = row < n && start + tx < n ? A[row * n + start + tx] : 0.f;
    b[ty][tx] = column < n && start + ty < n ? B[(start + ty) * n + column] : 0.f;
    __syncthreads();
    for (int k = 0; k < TILE; k++) sum += a[ty][k] * b[k][tx];
    __syncthreads();
  }
  if (row < n && column < n) C[row * n + column] = sum;
}
"""


@pytest.fixture(scope="module")
def matmul():
    hint = (
        "#pragma halfconv block(TILE, TILE) value(n, 40) grid((n + TILE - 1) / TILE, (n + TILE - 1) / TILE)"
    )
    return convert(hint + MATMUL, pack="always", check=True)


@pytest.mark.parametrize("tile", [5, 8, 12, 32])
def test_a_header_librarys_tiles_take_any_size(matmul, tile):
    assert entry(matmul)["validation"]["status"] == "passed"
    n, side = 40, blocks(40, tile)
    a, b, c = uniform(n * n), uniform(n * n, seed=1), np.zeros(n * n, np.float32)
    halfconv.load(matmul, f"matmul<{tile}>", device="cpu")((side, side), (tile, tile), (a, b, c, n))
    assert relative_l2(c, (a.reshape(n, n) @ b.reshape(n, n)).ravel()) < 1e-3


def test_a_guessed_constant_is_not_loaded_unasked(matmul):
    assert entry(matmul)["template"]["instantiations"] == []
    with pytest.raises(halfconv.Error, match="matmul<16>"):
        halfconv.load(matmul, "matmul")


REDUCTION = """
template <class T, unsigned BLOCK> __device__ T block_sum(T *partial, T sum) {
  partial[threadIdx.x] = sum;
  __syncthreads();
  for (unsigned step = BLOCK / 2; step >= 32; step /= 2) {
    if (threadIdx.x < step) partial[threadIdx.x] = sum += partial[threadIdx.x + step];
    __syncthreads();
  }
  if (threadIdx.x < 32)
    for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(0xffffffff, sum, step);
  return sum;
}
template <class T, unsigned BLOCK, int ITEMS> __global__ void total(const T *x, T *sums, int n) {
  extern __shared__ T partial[];
  T sum = 0;
  for (int item = 0; item < ITEMS; item++) {
    int i = (blockIdx.x * ITEMS + item) * BLOCK + threadIdx.x;
    if (i < n) sum += x[i];
  }
  sum = block_sum<T, BLOCK>(partial, sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
"""


@pytest.fixture(scope="module")
def reduction():
    return convert(REDUCTION, pack="always")


@pytest.mark.parametrize(("block", "items"), [(32, 1), (64, 3), (512, 2)])
def test_a_reduction_takes_any_block_size(reduction, block, items):
    assert entry(reduction)["width"] > 1
    x, sums = uniform(N, 0, 1), np.zeros(blocks(N, block * items), np.float32)
    total = halfconv.load(reduction, f"total<float, {block}, {items}>", device="cpu")
    total(sums.size, block, (x, sums, N), shared_mem=4 * block)
    assert relative_l2(sums, np.add.reduceat(x, range(0, N, block * items))) < 1e-3


def test_dynamic_shared_memory_of_another_type_still_builds(reduction, tmp_path):
    other = instantiated("total", "int, 64, 1", parameters="const int *, int *, int")
    (tmp_path / "other.cu").write_text(reduction.source + other)
    nvcc(tmp_path, "-ptx", "other.cu")


TYPED = "const T *x, T *y, int n"
FAMILIES = "".join(
    [
        "enum class Mode { copy, negate };\n",
        kernel("typed", "y[i] = x[i] * T(2);", "template <class T>", TYPED),
        kernel("indexed", "Index at = i; y[i] = x[at];", "template <class T, class Index>", TYPED),
        kernel("large", 'static_assert(C >= 64, ""); y[i] = x[i + C];', "template <class T, int C>", TYPED),
        kernel("steps", FIXED["chosen"]),
        kernel("general", "y[i] = x[i + C];"),
        kernel("general<2>", "y[i] = 3 * x[i];", "template <>"),
        "template <> __global__ void general<5>(const float *, float *, int);\n",
        kernel("modal", "y[i] = M == Mode::copy ? x[i] : -x[i];", "template <Mode M = Mode::copy>"),
        "__device__ float thrice(float value) { return 3 * value; }\n",
        kernel("pointed", "y[i] = F(x[i]);", "typedef float (*Function)(float);\ntemplate <Function F>"),
        instantiated("pointed", "thrice"),
        kernel("twin", "y[i] = x[i];", ""),
        kernel("twin", "y[i] = x[i] + a;", "", BUFFERS + ", float a"),
        f"namespace outer {{ namespace inner {{ __global__ void apart({BUFFERS}); }} }}\n",
        kernel("outer::inner::apart", "y[i] = -x[i];", ""),
        "namespace library {\n",
        kernel("mapped", "y[i] = transform(Tag(), x[i]) * Tag::gain;", "template <class Tag>"),
        "}\nstruct Halve { static constexpr float gain = 3; };\n",
        "__device__ float transform(Halve, float value) { return value / 2; }\n",
        instantiated("library::mapped", "Halve"),
        instantiated("steps", 1, 2, 8, 16),
        instantiated("general", 8),
    ]
)
HOST = """
template <class T> void run(T *x) { typed<<<1, 1>>>(x, x, 1); }
template void run(float *);
template void run(double *);
template void run(int *);
"""


@pytest.fixture(scope="module")
def families():
    return convert(FAMILIES + HOST, check=True)


def test_every_family_converts_and_validates(families):
    found = [(row["label"], row["status"], row["validation"]["status"]) for row in families.report["kernels"]]
    labels = [
        "typed",
        "indexed",
        "large",
        "steps<16>",
        "steps<2>",
        "general<8>",
        "general<2>",
        "modal",
        "pointed",
    ]
    labels += ["twin(const float *, float *, int)", "twin(const float *, float *, int, float)"]
    assert found == [(label, "converted", "passed") for label in (*labels, "apart", "mapped")]
    assert not [one for one in families.diagnostics if "kept" in one.message]


def test_instantiations_with_one_text_share_a_row(families):
    cases = [sorted(int(case["C"]) for case in row["template"]["cases"]) for row in rows(families, "steps")]
    assert cases == [[8, 16], [1, 2]]
    assert entry(families, "typed")["template"]["instantiations"] == [["float"]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("typed", lambda x: 2 * x),
        ("steps<1>", lambda x: -x),
        ("steps<8>", lambda x: x),
        ("general<2>", lambda x: 3 * x),
        ("general<7>", lambda x: x[7:]),
        ("large<float, 65>", lambda x: x[65:]),
        ("pointed<thrice>", lambda x: 3 * x),
        ("modal", lambda x: x),
        ("modal<Mode::negate>", lambda x: -x),
        ("twin(const float*, float*, int)", lambda x: x),
        ("outer::inner::apart", lambda x: -x),
        ("library::mapped<Halve>", lambda x: 1.5 * x),
    ],
)
def test_a_name_chooses_its_instantiation_or_overload(families, name, expected):
    x = uniform(2 * N)
    assert relative_l2(applied(families, name, x), expected(x)[:N]) < 1e-3


@pytest.mark.parametrize(
    "name", ["steps", "steps<3>", "general<5>", "typed<int>", "twin", "twin<1>", "typed<"]
)
def test_a_name_that_means_no_one_kernel_is_refused(families, name):
    with pytest.raises(halfconv.Error, match="does not name one kernel"):
        halfconv.load(families, name)


def test_the_launchers_build_with_nvcc_at_other_values(families, matmul, tmp_path):
    calls = """
        void use(__half *h) {
          halfconv_launch_typed(1, 1, 0, 0, h, h, 1);
          halfconv_launch_steps<1>(1, 1, 0, 0, h, h, 1);
          halfconv_launch_steps<16>(1, 1, 0, 0, h, h, 1);
          halfconv_launch_general<2>(1, 1, 0, 0, h, h, 1);
          halfconv_launch_general<7>(1, 1, 0, 0, h, h, 1);
          halfconv_launch_pointed<thrice>(1, 1, 0, 0, h, h, 1);
          halfconv_launch_twin(1, 1, 0, 0, h, h, 1, 2.f);
          outer::inner::halfconv_launch_apart(1, 1, 0, 0, h, h, 1);
          library::halfconv_launch_mapped<Halve>(1, 1, 0, 0, h, h, 1);
          halfconv_launch_matmul<10>(1, 1, 0, 0, h, h, h, 1);
        }"""
    (tmp_path / "all.cu").write_text(families.source + matmul.source + calls)
    nvcc(tmp_path, "-c", "all.cu")


def test_converting_again_adds_nothing(families, constants):
    for result in (families, constants):
        again = convert(result.source)
        assert again.source == result.source
        assert set(names(again)) == {"already-converted", "nothing-converted"}


def test_options_and_hints_reach_every_instantiation():
    source = "#pragma halfconv keep(y)\n" + kernel("k", FIXED["chosen"]) + instantiated("k", 1, 8) + SAXPY
    assert [row["narrowed"] for row in convert(source, kernels=["k"]).report["kernels"]] == [["x"], ["x"]]


def test_overloads_take_their_own_part_of_a_table(tmp_path):
    (tmp_path / "halfconv.toml").write_text('[kernels.k]\nkeep = ["x", "z"]\nsize.z = "n"\n')
    source = kernel("k", "y[i] = x[i];", "") + kernel("k", "y[i] = z[i];", "", "float *y, float *z, long n")
    result = convert(source, path=tmp_path / "k.cu", arith="float")
    assert [row["narrowed"] for row in result.report["kernels"]] == [["y"], ["y"]]


def test_constants_that_differ_only_in_type_are_not_confused():
    source = kernel("k", "y[i] = x[i] * (C - 3);", "template <auto C>") + instantiated("k", "2", "2u")
    assert sorted(row["status"] for row in convert(source).report["kernels"]) == ["converted", "kept"]


def test_a_guess_that_fixes_a_constant_is_pointed_out():
    assert "guessed-arguments" in names(convert(kernel("k", FIXED["chosen"])))


def test_replace_drops_a_template_only_if_nothing_names_it():
    source = kernel("k", "y[i] = x[i + C];")
    assert "void k(" not in convert(source, replace=True).source
    assert "not-replaced" in names(convert(source + instantiated("k", 1), replace=True))


def test_what_cannot_be_written_out_is_kept_with_its_reason():
    source = f"""
        constexpr int C = 1;
        __device__ float next(const float *x, int i) {{ return x[i + C]; }}
        {kernel("hiding", "y[i] = next(x, i + C);")}
        {kernel("packed", "y[i] = x[i];", "template <class... Rest>")}
        {kernel("unfit", "y[i] = Op::apply(x[i]);", "template <class Op>")}
        {kernel("local", "y[i] = x[i];", "template <class Op>")}
        void host(float *x) {{ struct Inside {{}}; local<Inside><<<1, 1>>>(x, x, 1); }}
        {kernel("clash", "y[i] = x[i];", "")}
        {kernel("clash", "y[i] = x[i];", "", "const double *x, float *y, int n")}"""
    reasons = [row["reason"] or "" for row in convert(source, narrow_double=True).report["kernels"]]
    expected = [
        "parameter C has the name",
        "on a pack",
        "explicit instantiation",
        "Op has no name",
        "",
        "same par",
    ]
    assert [part for part, reason in zip(expected, reasons, strict=True) if part in reason] == expected


def halfconv_command(folder, *arguments):
    command = [sys.executable, "-m", "halfconv", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


def test_files_that_share_a_template_share_its_conversions(tmp_path):
    (tmp_path / "k.cuh").write_text("#pragma once\n" + kernel("k", FIXED["chosen"]))
    for name, values in {"none": (), "one": (1,), "both": (1, 8)}.items():
        uses = "".join(f"auto *{name}{value} = k<{value}>;\n" for value in values)
        (tmp_path / f"{name}.cu").write_text(f'#include "k.cuh"\n{uses}')
    halfconv_command(tmp_path, "one.cu", "both.cu", "none.cu", "-o", "out", "--no-check")
    calls = "".join(f"halfconv_launch_k<{value}>(1, 1, 0, 0, h, h, 1);" for value in (1, 8))
    (tmp_path / "out" / "use.cu").write_text(f'#include "one.cu"\nvoid use(__half *h) {{ {calls} }}')
    nvcc(tmp_path / "out", "-ptx", "use.cu")


def test_a_file_that_sees_only_a_prototype_links_with_the_launchers(tmp_path):
    (tmp_path / "k.h").write_text(f"template <int C> __global__ void k({BUFFERS});\n")
    (tmp_path / "k.cu").write_text(
        '#include "k.h"\n' + kernel("k", FIXED["chosen"]) + instantiated("k", 1, 8)
    )
    launches = "k<1><<<1, 32>>>(x, x + 32, 32); k<8><<<1, 32>>>(x + 32, x, 32);"
    main = f"int main() {{ float *x; cudaMalloc(&x, 64 * sizeof(float)); {launches} cudaFree(x); }}"
    (tmp_path / "main.cu").write_text(f'#include "k.h"\n{main}\n')
    halfconv_command(tmp_path, "k.cu", "main.cu", "-o", "out", "--no-check")
    assert "halfconv_launch_k<8>" in (tmp_path / "out" / "main.cu").read_text()
    nvcc(tmp_path / "out", "k.cu", "main.cu", f"-L{cuda_root() / 'lib'}")


def test_analyze_reads_a_template(tmp_path):
    (tmp_path / "k.cu").write_text(kernel("k", "y[i] = x[i * C];") + instantiated("k", 4))
    printed = halfconv_command(tmp_path, "analyze", "k.cu")
    assert "kernel k<4>" in printed
    assert "uncoalesced" in printed
