"""Inlining moves code to another scope, and effects out of expressions. Neither may change what it means."""

import subprocess

import numpy as np
import pytest
from harness import INDEX, blocks, convert, entry, launch, original, run, uniform

from halfconv.files import cuda_root

N = 37
ABOVE = """
#include <cmath>
__constant__ float gain = 2;
constexpr int WIDTH = 3;
enum Mode { ADD = 1 };
struct Pair { float a, b; };
__device__ float bump(float v) { return v + 1; }
__device__ void apply(float &v) { v = bump(v) * gain + WIDTH + ADD; }
__device__ void paired(float *p) { Pair t[2] = {{p[0], 1}, {2, 3}}; p[0] = t[threadIdx.x & 1].a; }
__device__ void split(float &v) { int e; v = frexpf(v, &e); v += e; }
__device__ float &raised(float &v) { return v += 1; }
__device__ float step(float &v) { v += 1; return v; }
__device__ float less(float p, float q) { return p - 2 * q; }
__device__ void put(float p, float q, float &r) { r = p - 2 * q; }
__device__ float ignored(float v) { if (threadIdx.x) return v; return 2; }
struct Scaled {
  float v, w;
  __device__ Scaled() : v(7), w(8) {}
  __device__ Scaled(float p) : v(p * 2), w(1) {}
  __device__ Scaled(float p, float q) : v(q), w(p) {}
  __device__ Scaled operator++(int) { Scaled old = *this; v++; return old; }
};
struct Heir : Scaled { using Scaled::Scaled; float z = 3; };
template <class T> struct Twice { T v; __device__ Twice(T p) : v(p * 2) {} };
template <class T> struct Later : Twice<T> { using Twice<T>::Twice; };
struct Holder { Scaled s; float t; };
namespace inner {
inline namespace v1 { __constant__ float gain = 7; }
constexpr int WIDTH = 9;
enum Other { ADD = 40 };
struct Pair { int z; };
__device__ float bump(float v) { return v + 100; }
}
"""
BODIES = {
    "inner::values": "apply(a); out = a + gain + WIDTH + bump(b);",
    "inner::types": "out = a; paired(&out);",
    "under_reference": "float &r = a; { float a = 2; r += a; } out = a;",
    "under_capture": "auto f = [&] { return a + i; }; for (int i = 0; i < 3; i++) b += f(); out = b;",
    "under_initialiser": "{ float &r = a; float a = r * 2; b = a; } out = b;",
    "under_variable": "float Pair = 3, frexpf = 1; split(a); out = a; paired(&out); out += Pair + frexpf;",
    "updated_again": "out = a; (out += 1) *= 2; raised(out) *= 3; float &r = ++out; r *= 2;",
    "operands": "out = a; b = out * step(out); out = b + step(b);",
    "arguments": "put(a, step(a), out); out += less(b, step(b)) + fminf(b, step(b));",
    "braced_arguments": "Scaled s{a, step(a)}; out = s.v - 2 * s.w;",
    "postfix": "Scaled s(a, b); Scaled old = s++; out = s.v + 2 * old.v;",
    "inherited": "Heir h(a, b); Later<float> l(a); out = h.v + 2 * h.w + h.z + l.v;",
    "elements": "Scaled s[4] = {a, b, {a, 2}, {}}; out = s[i & 3].v + 2 * s[i & 3].w;",
    "members": "Holder h = {i, b}, g{{}, a}; out = h.s.v + h.t + g.s.w;",
    "generic_lambda": "auto f = [&](auto k) { return a * k; }; out = f(2) + f(b);",
    "integer_maths": "out = std::sqrt(i) + std::fmax(a, 0);",
    "unused_result": "ignored(a); out = a + b;",
}


def kernel(name, body):
    scope, _, name = name.rpartition("::")
    text = f"""__global__ void {name}(const float *x, float *y, int n) {{
  {INDEX}
  if (i >= n) return;
  float a = x[2 * i], b = x[2 * i + 1];
  {body.replace("out", "y[i]")}
  y[i] += b;
}}
"""
    return f"namespace {scope} {{\n{text}}}\n" if scope else text


SOURCE = ABOVE + "".join(kernel(name, body) for name, body in BODIES.items())


@pytest.fixture(scope="module")
def exact():
    return convert(SOURCE, storage="float", arith="float", pack="never")


def builds(source, folder, *options):
    (folder / "out.cu").write_text(source)
    command = [cuda_root() / "bin" / "nvcc", "-ptx", "-o", folder / "out.ptx", folder / "out.cu", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", [name.rpartition("::")[2] for name in BODIES])
def test_it_computes_what_the_original_does(exact, name):
    assert entry(exact, name)["status"] == "converted", entry(exact, name)["reason"]
    arguments = uniform(2 * N), np.zeros(N, np.float32), N
    actual, expected = (
        run(one, blocks(N, 16), 16, *arguments, name=name) for one in (exact, original(exact))
    )
    assert actual[1].tobytes() == expected[1].tobytes()


def test_it_builds_in_half_and_leaves_no_unused_result(tmp_path):
    source = convert(SOURCE, pack="always").source
    assert "ignored_result" not in source
    builds(source, tmp_path, "--expt-relaxed-constexpr")  # For std::sqrt of an integer.


def test_the_copy_of_a_host_template_follows_the_macro_in_its_argument(tmp_path):
    result = convert("""
#define BLOCK 64
template <int B> __global__ void scale(float *x) { x[blockIdx.x * B + threadIdx.x] *= 2; }
template <int B, class T> void launch(T *x, int n) { scale<B><<<n / B, B>>>(x); }
int main() {
  float host[256] = {}, *x;
  cudaMalloc(&x, sizeof host);
  cudaMemcpy(x, host, sizeof host, cudaMemcpyHostToDevice);
  launch<BLOCK>(x, 256);
}""")
    assert "launch_half<BLOCK, float>(x, 256)" in result.source
    builds(result.source, tmp_path)


CLASSES = f"""
namespace nn {{
template <class T> struct Args {{ const T *x; int n; T *y; }};
struct View {{ float *data; int step; __device__ float &operator[](int k) {{ return data[k * step]; }} }};
}}
template <class T> __global__ void doubled(nn::Args<T> a) {{ {INDEX} if (i < a.n) a.y[i] = 2 * a.x[i]; }}
__global__ void viewed(nn::View v, float *z, int n) {{ {INDEX} if (i < n) z[i] = 2 * v[i]; }}
template __global__ void doubled(nn::Args<float>);
"""


def test_the_buffers_in_a_class_are_narrowed(tmp_path):
    result = convert(CLASSES, pack="always")
    assert "nn::Args_float_half a" in result.source
    assert "nn::View_half v" in result.source
    x, y, z = uniform(N), np.zeros(N, np.float32), np.zeros(N, np.float32)
    launch(result, blocks(N, 16), 16, {"x": x, "n": N, "y": y}, name="doubled")
    launch(result, blocks(N, 16), 16, {"data": x, "step": 1}, z, N, name="viewed")
    assert y.tobytes() == z.tobytes() == (2 * x).tobytes()
    builds(result.source, tmp_path)
    assert convert(result.source).source == result.source


def test_a_launch_keeps_the_buffers_in_a_class_float(tmp_path):
    main = """int main() {
  float *x, *z;
  cudaMalloc(&x, 256 * sizeof(float));
  cudaMalloc(&z, 256 * sizeof(float));
  doubled<<<4, 64>>>(nn::Args<float>{x, 256, x});
  viewed<<<4, 64>>>(nn::View{x, 1}, z, 256);
}"""
    source = convert(CLASSES + main).source
    assert "float *x; __half *z;" in source
    builds(source, tmp_path)


FOLDED = {
    "typedef": "Row r; for (float &e : r) a += 1;",
    "deduced": "float v[COUNT] = {a}; a = length(v);",
    "size": "a *= sizeof(Sized);",
    "argument": "a = times<COUNT>(a);",
    "constant_argument": "a = times<MORE>(a);",
    "static_member": "a *= Box<COUNT>::value;",
}


def test_a_macro_that_is_folded_away_is_asserted():
    above = """
#define COUNT 4
constexpr int MORE = COUNT + 1;
typedef float Row[COUNT];
struct Sized { float w[MORE]; };
template <int K> struct Box { static constexpr int value = K + 1; };
template <int K> __device__ float times(float v) { return v * K; }
template <int K> __device__ float length(const float (&v)[K]) { return v[0] * K; }
"""
    kernels = (kernel(f"by_{name}", f"{body} out = a;") for name, body in FOLDED.items())
    source = convert(above + "".join(kernels), storage="float", arith="float", pack="never").source
    for name in FOLDED:
        assert f'static_assert((COUNT) == (4), "convert by_{name} again' in source
