"""Kernels that cooperate or take any kind of argument validate with no hint, and never on a bad launch."""

from dataclasses import replace

import pytest
from harness import INDEX, convert, elementwise, entry, names

import halfconv
from halfconv import attempt
from halfconv.analysis.accesses import find_accesses
from halfconv.analysis.relations import Relations, Setting
from halfconv.frontend.program import Program
from halfconv.validate.kernel import Validator

TREE = """
__global__ void tree(const float *x, float *sums, int n) {
  extern __shared__ float part[];
  int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  part[t] = i < n ? x[i] * x[i] : 0;
  __syncthreads();
  for (int s = blockDim.x / 2; s > 0; s >>= 1) {
    if (t < s) part[t] += part[t + s];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = part[0];
}"""
TRANSPOSE = """
__global__ void transpose(const float *x, float *y, int w, int h) {
  __shared__ float tile[32][33];
  int tx = threadIdx.x, ty = threadIdx.y, left = blockIdx.x * 32, top = blockIdx.y * 32;
  for (int k = 0; k < 32; k += 8) tile[ty + k][tx] = x[(top + ty + k) * w + left + tx];
  __syncthreads();
  for (int k = 0; k < 32; k += 8) y[(left + ty + k) * h + top + tx] = tile[tx][ty + k];
}"""
ROW_SUM = """
__global__ void row_sum(const float *x, float *y, int rows, int columns) {
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (row >= rows) return;
  float sum = 0;
  for (int c = threadIdx.x % 32; c < columns; c += 32) sum += fabsf(x[row * columns + c]);
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(0xffffffff, sum, step);
  if (threadIdx.x % 32 == 0) y[row] = sum;
}"""


def mirror(name, size="blockDim.x", parameters="", first="", attribute=""):
    """Right only for a block of `size` threads. Its array gives no clue to that."""
    return f"""
__global__ void {attribute} {name}(const float *x, float *y{parameters}) {{
  __shared__ float s[2048];
  {first}
  {INDEX}
  s[threadIdx.x] = x[i];
  __syncthreads();
  y[i] = s[{size} - 1 - threadIdx.x];
}}"""


COOPERATING = {
    "tree": TREE,
    "transpose": TRANSPOSE,
    "row_sum": ROW_SUM,
    "asserted": mirror("asserted", 160, first="assert(blockDim.x == 160);"),
    "bounded": mirror("bounded", 96, attribute="__launch_bounds__(96)"),
    "launched": mirror("launched", 224)
    + "\nvoid f(float *x) { dim3 b(224); launched<<<4, b>>>(x, x + 896); }",
    "divisible": mirror(
        "divisible", parameters=", int t, int c, int heads", first="assert(t % 48 == 0 && c % heads == 0);"
    ),
    "told": """
__global__ void told(const float *x, float *y, int c, int block_size) {
  extern __shared__ float part[];
  float sum = 0;
  for (int i = threadIdx.x; i < c; i += block_size) sum += fabsf(x[blockIdx.x * c + i]);
  part[threadIdx.x] = sum;
  for (int s = block_size / 2; s; s /= 2) {
    __syncthreads();
    if (threadIdx.x < s) part[threadIdx.x] += part[threadIdx.x + s];
  }
  if (threadIdx.x == 0) y[blockIdx.x] = part[0];
}""",
}

KINDS_ABOVE = """#include <cuda_bf16.h>
#include <cuda_fp16.h>
struct Body { float mass; int other; float speed[3]; char tag; };
struct Tag {};
enum Mode { ADD = 3, SCALE = 7 };
__constant__ float4 weights[2];
__constant__ Body centre;
texture<float2, 1, cudaReadModeElementType> old;
"""
KINDS = {
    "vectors": ("y[i].y = x[i].x * weights[1].z;", "const float4 *x, float2 *y"),
    "casts": ("((float4 *)y)[i] = ((const float4 *)x)[i];", "const float *x, float *y"),
    "structs": ("b[i].speed[1] = x[b[i].other] * b[i].mass * centre.mass;", "const float *x, Body *b"),
    "halves": (
        "y[i] = __half2float(h[i]) * __half2float(a); b[i] = __float2bfloat16(x[i]);",
        "const float *x, const __half *h, __half a, __nv_bfloat16 *b, float *y",
    ),
    "pairs": ("p[i] = __hmul2(p[i], __float2half2_rn(x[i] * 0.7f));", "const float *x, __half2 *p"),
    "tagged": (
        "if (m == ADD) y[i] += x[i]; else if (m == SCALE) y[i] *= x[i];",
        "const float *x, float *y, Mode m, Tag",
    ),
    "pitched": (
        "y[i] = ((const float *)((const char *)x + i % 9 * pitch))[i / 9];",
        "const float *x, float *y, size_t pitch",
    ),
    "textured": (
        "y[i] = tex2D<float4>(a, i % 64, i / 64).y - tex1Dfetch<float>(b, i);",
        "cudaTextureObject_t a, cudaTextureObject_t b, float *y",
    ),
    "referenced": ("y[i] = tex1Dfetch(old, i).y;", "float *y"),
    "random_bits": ("y[i] = (r[i] ^ r[i + 1]) * 2.3283064e-10f;", "const unsigned *r, float *y"),
    "timed": (
        "long start = clock(); y[i] = 2 * x[i]; t[i] = clock() + start;",
        "const float *x, float *y, long *t",
    ),
}


def validated(source, **options):
    return convert(source, check=True, **options)


@pytest.fixture(scope="module")
def cooperating():
    return validated("#include <assert.h>\n" + "".join(COOPERATING.values()), pack="always")


@pytest.fixture(scope="module")
def kinds():
    kernels = (
        elementwise(body, f"{parameters}, int n").replace(" k(", f" {name}(")
        for name, (body, parameters) in KINDS.items()
    )
    return validated(KINDS_ABOVE + "".join(kernels))


@pytest.mark.parametrize("name", COOPERATING)
def test_the_launch_of_a_cooperating_kernel_is_guessed(cooperating, name):
    validation = entry(cooperating, name)["validation"]
    assert validation["status"] == "passed", validation
    assert validation["error"] > 0
    assert validation["buffers"][0]["elements"] >= 8
    assert "backed-off" not in names(cooperating)


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_argument_gets_inputs(kinds, name):
    validation = entry(kinds, name)["validation"]
    assert validation["status"] == "passed", entry(kinds, name)
    assert 0 < validation["error"] < 5e-3
    assert validation["buffers"][0]["elements"] > 1000


def test_the_members_of_a_struct_are_compared_as_numbers(kinds):
    assert [buffer["name"] for buffer in entry(kinds, "structs")["validation"]["buffers"]] == ["b.speed"]


def test_narrowed_doubles_are_validated():
    result = validated(elementwise("y[i] += x[i];", "const double *x, double *y, int n"), narrow_double=True)
    assert 1e-5 < entry(result)["validation"]["error"] < 1e-3


@pytest.mark.parametrize(
    "body",
    [
        "s[threadIdx.x] = x[i]; y[i] = s[threadIdx.x ^ 1];",
        "s[threadIdx.x] = x[i]; __syncthreads(); y[i] = fmaxf(s[threadIdx.x], s[1024]);",
        "s[threadIdx.x] = x[i]; __syncthreads(); y[i / 8] += s[threadIdx.x ^ 1];",
        "s[threadIdx.x] = x[i]; __syncthreads(); y[i] = y[i];",
        "s[threadIdx.x] = x[i]; __syncthreads(); y[i] = s[0] > 9;",
    ],
    ids=["no barrier", "unwritten", "lost updates", "nothing", "zeros"],
)
def test_a_launch_that_races_or_does_nothing_is_no_pass(body):
    source = f"__global__ void k(const float *x, float *y) {{ __shared__ float s[1025]; {INDEX} {body} }}"
    kernel = entry(validated(source))
    assert (kernel["status"], kernel["validation"]["status"]) == ("converted", "skipped")


@pytest.mark.parametrize(("size", "status"), [("n * 4", "passed"), ("n * 4 - 4", "skipped")])
def test_a_hint_sizes_dynamic_shared_memory(size, status):
    result = validated(f"#pragma halfconv value(n, 64) block(n) grid(1) shared({size}){TREE}")
    assert entry(result)["validation"]["status"] == status


def test_a_negative_count_of_shared_bytes_is_an_error():
    with pytest.raises(halfconv.Error, match="bad-hint"):
        validated(f"#pragma halfconv shared(-n){TREE}")


@pytest.mark.parametrize("source", [TREE, TRANSPOSE, ROW_SUM], ids=["tree", "transpose", "row_sum"])
def test_the_packed_entry_of_a_cooperating_kernel_is_run(monkeypatch, source):
    emit = attempt.emit_kernel

    def emit_wrongly(*arguments, **options):
        emitted = emit(*arguments, **options)
        if not emitted.packed_name:
            return emitted
        at = emitted.text.index("{", emitted.text.index(f"{emitted.packed_name}(")) + 1
        return replace(emitted, text=f"{emitted.text[:at]} if (blockIdx.x == 0) return; {emitted.text[at:]}")

    monkeypatch.setattr(attempt, "emit_kernel", emit_wrongly)
    result = validated(source, pack="always")
    assert (entry(result)["width"], entry(result)["validation"]["status"]) == (1, "passed")
    assert "disagree" in result.diagnostics[names(result).index("backed-off")].message


def test_the_cpu_device_judges_the_guesses_for_a_gpu(monkeypatch):
    ran = []

    class Card:
        kind, name = "gpu", "card"

        def __init__(self, device):
            self.device = device

        def run(self, launch):
            ran.append(launch)
            return self.device.run(launch)

    start = Validator.__init__
    monkeypatch.setattr(
        Validator, "__init__", lambda self, *given: start(self, *given[:3], Card(given[3]), *given[4:])
    )
    assert entry(validated(TRANSPOSE, pack="never"))["validation"]["status"] == "passed"
    assert {launch.block for launch in ran} == {(32, 8, 1)}
    assert not any(launch.contrary for launch in ran)


LIBRARIES = """#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cstdio>
#include <limits>
#include <type_traits>
namespace cg = cooperative_groups;
namespace shapes {
constexpr int twice(int n) { return 2 * n; }
const float gain = 1.25f;
const float loss = 1 / gain;
struct Scale {
  float by;
  void show() const { fprintf(stderr, "%f", by); }
  __device__ float operator()(float x) const { return by * x; }
};
}
using shapes::Scale;
template <class T> struct Floor;
template <> struct Floor<float> {
  static __device__ float get() { return -std::numeric_limits<float>::max(); }
};
template <class T> __device__ T larger(T x) {
  static_assert(std::is_floating_point<T>::value, "");
  return fmaxf(x, Floor<T>::get());
}
__global__ void k(const float *x, float *y, int n) {
  auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  Scale scale{shapes::loss * shapes::twice(1)};
  float top = cg::reduce(warp, larger(x[i]), cg::greater<float>());
  y[i] = scale(x[i] - top);
}"""


def test_the_view_has_the_libraries_and_declarations_that_a_kernel_needs():
    kernel = entry(validated(LIBRARIES))
    assert kernel["validation"]["status"] == "passed", kernel


def accesses_of(source):
    (kernel,) = Program("source.cu", source.encode(), "sm_80").kernels
    return find_accesses(kernel.function, shared=True)


def test_a_halving_loop_is_bounded_by_its_start_and_barriers_are_counted():
    accesses = accesses_of(TREE)
    shared = [access for access in accesses if access.buffer.name == "part"]
    relations = Relations(accesses, Setting((64, 1, 1), (2, 1, 1), {"n": 100}))
    assert [access.phase for access in shared] == [0, 1, 1, 1, 2]
    assert [relations.footprint(access)[1] for access in shared] == [63, 31, 63, 31, 0]
    assert shared[2].lane_stride.constant == 1


@pytest.mark.parametrize(
    ("parameter", "read", "footprint"),
    [
        ("float *x", "((float4 *)x)[i].z", (2, 38)),
        ("float3 *x", "x[i].y", (1, 28)),
        ("float *x", "*(float *)((char *)x + i * n)", (0, 18)),
        ("char *x", "((float *)x)[i]", (0, 39)),
        ("Body *x", "x[i + 1].speed[2]", (1, 10)),
    ],
)
def test_footprints_follow_casts_and_members(parameter, read, footprint):
    above = "struct Body { int id; float speed[3]; };"
    source = f"{above} __global__ void k({parameter}, float *y, int n) {{ {INDEX} y[i] = {read}; }}"
    accesses = accesses_of(source)
    assert Relations(accesses, Setting((5, 1, 1), (2, 1, 1), {"n": 8})).footprint(accesses[0]) == footprint
