"""Library calls, and functions that cannot be inlined, are carried along. What is refused says why."""

import subprocess

import numpy as np
import pytest
from harness import INDEX, blocks, convert, elementwise, entry, original, relative_l2, run, uniform

from halfconv.files import cuda_root
from halfconv.frontend.program import Program
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import find

LIBRARIES = f"""
#include <cuComplex.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <mma.h>
#define SIDE 16
using namespace nvcuda;
template <class T> __device__ T texel(cudaTextureObject_t t, float u) {{ return tex2D<T>(t, u, 0.5f); }}
__device__ unsigned lane(int depth) {{ return depth ? lane(depth - 1) + lane(depth - 1) : threadIdx.x; }}
__device__ float halved(float v) {{ return v / 2; }}
__device__ float doubled(float v) {{ return v * 2; }}
__global__ void fetches(const float *x, float *y, cudaTextureObject_t t) {{
  {INDEX}
  float4 v = texel<float4>(t, i);
  y[i] = x[i] * v.y + tex1Dfetch<unsigned char>(t, i);
}}
__global__ void surfaces(const float *x, float *y, cudaSurfaceObject_t s, cudaExtent size) {{
  {INDEX}
  if (i >= size.width) return;
  float2 v;
  surf2Dread(&v, s, 8 * i, 0);
  surf2Dwrite(make_float2(v.y, x[i]), s, 8 * i, 1);
  y[i] = x[i] + v.x;
}}
__global__ void complexes(const cuComplex *x, cuComplex *y) {{ {INDEX} y[i] = cuCmulf(x[i], cuConjf(x[i])); }}
__global__ void timed(const float *x, float *y, long long *t) {{ {INDEX} y[i] = x[i]; t[i] = clock64(); }}
__global__ void tiles(const half *a, const float *x, float *y, float *z) {{
  wmma::fragment<wmma::matrix_a, SIDE, SIDE, SIDE, half, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, half, wmma::col_major> right[1];
  wmma::fragment<wmma::accumulator, SIDE, SIDE, SIDE, float> sum;
  wmma::fill_fragment(sum, 0.0f);
  wmma::load_matrix_sync(left, a, SIDE);
  wmma::load_matrix_sync(right[0], a, SIDE);
  wmma::mma_sync(sum, left, right[0], sum);
  for (int k = 0; k < sum.num_elements; k++) sum.x[k] *= x[k];
  wmma::store_matrix_sync(z, sum, SIDE, wmma::mem_row_major);
  y[threadIdx.x] = x[threadIdx.x];
}}
__global__ void staged(const float *z, const float *x, float *y) {{
  __shared__ float tile[32];
  __pipeline_memcpy_async(&tile[threadIdx.x], z + threadIdx.x, sizeof(float));
  __pipeline_commit();
  __pipeline_wait_prior(0);
  y[threadIdx.x] = x[threadIdx.x] + tile[threadIdx.x];
}}
__global__ void points(const float *x, float *y, int n) {{
  float (*f)(float) = n ? halved : doubled;
  y[threadIdx.x] = f(x[threadIdx.x]);
}}
__global__ void recurses(const float *x, float *y, int n) {{ {INDEX} y[i] = x[i + lane(n)]; }}
"""
EFFECTS = {
    "fetches": "none",
    "complexes": "none",
    "surfaces": "own",
    "timed": "own",
    "tiles": "any",
    "staged": "any",
    "points": "any",
    "recurses": "any",
}


@pytest.fixture(scope="module")
def libraries():
    return convert(LIBRARIES)


def test_each_island_has_its_effects():
    for kernel in Program("source.cu", LIBRARIES.encode(), "sm_80").kernels:
        assert kernel.function, kernel.refusal
        islands = list(find(kernel.function.body, ir.Foreign))
        worst = max((island.effects for island in islands), key=["none", "own", "any"].index)
        assert worst == EFFECTS[kernel.name]
        assert any(island.steers for island in islands) == (kernel.name in ("fetches", "recurses"))


@pytest.mark.parametrize("name", EFFECTS)
def test_buffers_beside_an_island_are_narrowed(libraries, name):
    found = entry(libraries, name)
    assert found["status"] == "converted", found["reason"]
    types = {parameter["name"]: parameter["type"] for parameter in found["params"]}
    assert "half" in types["x"]
    assert "half" not in types.get("z", "")


def test_nvcc_builds_the_islands(libraries, tmp_path):
    (tmp_path / "out.cu").write_text(libraries.source)
    command = [cuda_root() / "bin" / "nvcc", "-ptx", "-arch=sm_80", "out.cu"]
    built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stderr
    assert "static_assert((SIDE) == (16)" in libraries.source


def test_a_functor_and_a_buffer_of_structs_as_parameters():
    above = """
    template <class T> struct Scale { T by; __device__ T operator()(T v) const { return v * by; } };
    struct Body { int kind; float mass; float2 at; __device__ float moment() const { return mass * at.y; } };
    """
    body = "Body b = bodies[i]; f.by += b.kind; y[i] = f(x[i]) + b.moment(); bodies[i].at.x = x[i];"
    result = convert(
        elementwise(body, "const float *x, float *y, Body *bodies, Scale<float> f, int n", above)
    )
    assert ["half" in one["type"] for one in entry(result)["params"][:3]] == [True, True, False]
    bodies = np.zeros(37, [("kind", "i4"), ("mass", "f4"), ("at", "f4", 2)])
    bodies["kind"], bodies["mass"], bodies["at"] = np.arange(37) % 3, uniform(37), uniform(74).reshape(37, 2)
    arguments = (uniform(37, seed=1), np.zeros(37, np.float32), bodies, {"by": 1.5}, 37)
    actual, expected = (run(one, blocks(37, 16), 16, *arguments) for one in (result, original(result)))
    assert relative_l2(actual[1], expected[1]) < 1e-3
    assert actual[2].tobytes() == expected[2].tobytes()


REFUSED = {
    "has a destructor": "struct Guard { float *p; __device__ ~Guard() { *p = 1; } }; Guard g{y + i};",
    "Made, which has a destructor": "struct Made { float v; __device__ ~Made() { v = 0; }"
    "static __device__ Made from(float v) { return {v}; } }; y[i] = Made::from(x[i]).v;",
    "uses new": "y[i] = *new float(x[i]);",
    "a static variable": "static int calls; y[i] = x[i] + calls++;",
    "local, private or unnamed type": "struct P { int a; float b; } p[2] = {}; y[i] = x[i] + p[i % 2].b;",
    "a pointer to a member": "float float2::*m = nullptr; float2 v = {x[i], 1}; y[i] = v.*m;",
    "captures *this": "struct S { float v; __device__ float f() { return [*this] { return v; }(); } };"
    "y[i] = S{x[i]}.f();",
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_says_why(reason):
    found = entry(convert(elementwise(REFUSED[reason])))
    assert found["status"] == "kept"
    assert reason in found["reason"]
