"""What is narrowed and what is pinned in kernels that cooperate, or that hold vectors, doubles or halves."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest
from harness import INDEX, convert, elementwise, entry, launch, original, relative_l2, run, uniform
from test_output import nvcc

N = 128


def zeros(count=N, dtype=np.float32):
    return np.zeros(count, dtype)


def kernels(bodies, parameters, above=""):
    """Parsing costs more than converting, so one source holds many."""
    start = f"{INDEX} int t = threadIdx.x;"
    return above + "".join(
        f"\n__global__ void {name}({parameters}) {{\n  {start}\n  {body}\n}}\n"
        for name, body in bodies.items()
    )


def converted_text(result, name):
    return result.source.partition(f"void {name}_half(")[2].partition("\n}\n")[0]


def both(result, name, *arguments, grid=2, block=64):
    """The arrays after the converted kernel, and after the original."""
    assert entry(result, name)["status"] == "converted", entry(result, name)["reason"]
    return [run(version, grid, block, *arguments, name=name) for version in (result, original(result))]


TILE = "__shared__ float s[64];"
TREE = "__syncthreads(); for (int d = 32; d; d /= 2) { if (t < d) s[t] += s[t + d]; __syncthreads(); }"
LOWEST = "float m = -3.4e38f; for (int k = 0; k < n; ++k)"
PINS = {
    "index_in_tile": (f"{TILE} s[t] = p[i]; __syncthreads(); y[i] = x[(int)(s[63 - t] * 2)];", "p"),
    "index_in_other_view": (
        "extern __shared__ float a[]; extern __shared__ float b[]; a[t] = p[i]; __syncthreads();"
        "y[i] = x[(int)(2 * b[63 - t])];",
        "p",
    ),
    "index_in_shared_scalar": (
        "__shared__ float at; if (t == 0) at = p[i]; __syncthreads(); y[i] = x[(int)(at * 2)];",
        "p",
    ),
    "index_in_shuffle": ("float v = __shfl_xor_sync(~0u, p[i], 1); y[i] = x[(int)(v * 2)];", "p"),
    "lane_of_shuffle": ("y[i] = __shfl_sync(~0u, x[i], (int)(p[i] * 2));", "p"),
    "sentinel_in_tile": (f"{TILE} s[t] = p[i] > 0 ? x[i] : 1e30f; __syncthreads(); y[i] = s[63 - t];", "y"),
    "sentinel_in_shuffle": ("y[i] = __shfl_xor_sync(~0u, p[i] > 0 ? x[i] : 1e30f, 1);", "y"),
    "test_after_tile": (f"{TILE} s[t] = p[i]; __syncthreads(); y[i] = s[63 - t] == -9999.f ? 0 : x[i];", "p"),
    "position_in_tile": (f"{TILE} s[t] = i + p[i]; __syncthreads(); y[i] = s[63 - t] + x[i];", "y"),
    "bits_of_tile": (f"{TILE} s[t] = p[i]; __syncthreads(); y[i] = ((int *)s)[t] & 1 ? x[i] : 0;", "p"),
    "volatile_pointer": ("const volatile float *q = p; y[i] = x[i] * q[i];", "p"),
    "pointer_in_array": ("const float *from[2] = {p, p + 1}; y[i] = x[i] * from[t & 1][i];", "p"),
    "address_in_assembly": (
        'float v; asm("ld.global.f32 %0, [%1];" : "=f"(v) : "l"(p + i)); y[i] = v * x[i];',
        "p",
    ),
    "texture_coordinate": ("y[i] = x[i] * tex1D<float>(n, p[i]);", "p"),
    "texture_at_position": ("y[i] = x[i] + p[i] * tex1D<float>(n, i + 0.5f) + tex1D<float>(n, i);", ""),
    "pitch": ("y[i] = x[i] * ((const float *)((const char *)p + n))[i];", "p"),
    "block_total": (f"{TILE} s[t] = x[i] * p[i]; {TREE} if (t == 0) y[blockIdx.x] = s[0];", "y"),
    "warp_total": (
        "float v = x[i] * p[i]; v += __shfl_xor_sync(~0u, v, 1); v += __shfl_xor_sync(~0u, v, 2);"
        "if (t % 4 == 0) y[i / 4] = v;",
        "y",
    ),
    "sum_across_barriers": ("for (int k = 0; k < n; ++k) { y[i] += x[k] * p[k]; __syncthreads(); }", "y"),
    "sum_handed_on": (
        "for (int k = 0; k < n; ++k) { if (t == k) y[blockIdx.x] += x[k] * p[k]; __syncthreads(); }",
        "y",
    ),
    "sum_along_threads": (
        "for (int k = 1; k < n; ++k) { y[k * 64 + t] = y[k * 64 + t - 65] + x[k] * p[k]; __syncthreads(); }",
        "y",
    ),
    "block_mean": (f"{TILE} s[t] = x[i] * p[i]; {TREE} if (t == 0) y[blockIdx.x] = s[0] / n;", ""),
    "normalised": (f"{TILE} s[t] = x[i] * p[i]; {TREE} y[i] = x[i] - s[0];", ""),
    "tile_in_place": (
        f"{TILE} for (int k = 0; k < n; ++k) {{ s[t] = y[k * 64 + t]; __syncthreads();"
        "y[k * 64 + t] = s[63 - t] * x[k] + p[k]; __syncthreads(); }",
        "",
    ),
    "rows_in_place": (
        "for (int r = blockIdx.x; r < n; r += gridDim.x) { float *row = y + r / n * n * n + r % n * n;"
        "float v = __shfl_xor_sync(~0u, p[t], 1); for (int k = t; k < n; k += 32) row[k] += x[k] * v; }",
        "",
    ),
    "sort_in_memory": (
        "y[i] = x[i] * p[i]; for (int k = 0; k < n; ++k) { __syncthreads(); float v = fmaxf(y[i], y[i ^ 1]);"
        "__syncthreads(); y[i] = v; }",
        "",
    ),
    "indices_beside_values": (
        "extern __shared__ float s[]; int *at = (int *)(s + blockDim.x); s[t] = p[i]; at[t] = i;"
        "__syncthreads(); y[i] = s[63 - t] * x[at[63 - t]];",
        "",
    ),
    "integer_data": ("y[i] = (x[i] > p[i]) + 2.0f * labels[i];", "y"),
    "scaled_integer_data": ("y[i] = x[i] * labels[i] + p[i];", ""),
    "maximum": (f"{LOWEST} m = fmaxf(m, x[k] * p[i]); y[i] = m;", ""),
    "maximum_by_test": (f"{LOWEST} if (x[k] > m) m = x[k]; y[i] = m; if (p[i] > 0) y[i] = 0;", ""),
    "masked_maximum": (f"{LOWEST} if (p[k] > 0) m = fmaxf(m, x[k]); y[i] = m;", "y"),
    "skipping_maximum": (f"{LOWEST} {{ if (p[k] > 0) continue; m = fmaxf(m, x[k]); }} y[i] = m;", "y"),
    "minimum_from_lowest": (f"{LOWEST} m = fminf(m, x[k] * p[i]); y[i] = m;", "y"),
    "infinity_in_tile": (
        f"{TILE} s[t] = i < n ? x[i] : -INFINITY; __syncthreads(); y[i] = fmaxf(s[63 - t], p[i]);",
        "",
    ),
}


@cache
def pinned():
    bodies = {name: body for name, (body, _) in PINS.items()}
    parameters, above = "const float *p, const float *x, float *y, int n", "__device__ int labels[128];"
    return convert(kernels(bodies, parameters, above), pack="never")


@pytest.mark.parametrize("name", PINS)
def test_pins_follow_values_between_threads(name):
    kernel, stays_float = entry(pinned(), name), set(PINS[name][1].split())
    assert set(kernel["narrowed"]) == {"p", "x", "y"} - stays_float, kernel["reason"]
    notes = [one.message for one in pinned().diagnostics if one.name == "buffer-stays-float"]
    assert all(any(note.startswith(f"{buffer} stays float") for note in notes) for buffer in stays_float)


def test_a_block_total_may_pass_what_half_holds():
    ours, theirs = both(pinned(), "block_total", uniform(N, 30, 60), uniform(N, 30, 60), zeros(2), N)
    assert theirs[2].min() > 65504
    np.testing.assert_allclose(ours[2], theirs[2], rtol=1e-6)


@pytest.mark.parametrize("name", ["block_total", "warp_total"])
def test_partial_sums_stay_float_under_arith_half(name):
    body = PINS[name][0].replace("x[i] * p[i]", "x[i]")
    source = kernels({name: body}, "const float *x, float *y", "#pragma halfconv range(y, 0, 5000)")
    result = convert(source, arith="half", pack="never")
    assert entry(result)["narrowed"] == ["x", "y"]
    ours, theirs = both(result, name, uniform(N, 1, 60), zeros(32))
    np.testing.assert_array_equal(ours[1], theirs[1].astype(np.float16))


def test_a_total_is_narrowed_where_nothing_else_could_be():
    body = f"{TILE} s[t] = x[i]; {TREE} if (t == 0) y[blockIdx.x] = s[0];"
    assert entry(
        convert(kernels({"k": body}, "const unsigned char *z, float *y").replace("x[i]", "z[i] / 9.f"))
    )["narrowed"] == ["y"]


def test_a_shuffled_value_may_go_straight_to_a_store():
    body = "float v = __shfl_xor_sync(~0u, x[i] * y[i], 1); z[i] = fmaxf(v, x[i]); y[i] = -v;"
    result = convert(kernels({"k": body}, "const float *x, float *y, float *z"), arith="half")
    ours, theirs = both(result, "k", uniform(N), uniform(N, seed=1), zeros())
    np.testing.assert_array_equal(ours[1:], np.float16(theirs[1:]))


def test_no_guard_on_an_argument_repeats_a_shared_array():
    body = "y[i] = a * x[i]; __shared__ float s[9000]; s[t] = sinf(x[i]); __syncthreads(); z[i] = s[63 - t];"
    result = convert(kernels({"k": body}, "const float *x, float *y, float *z, float a"), arith="half")
    assert converted_text(result, "k").count("__shared__") == 1
    ours, theirs = both(result, "k", uniform(N, 1e-3, 1e-2), zeros(), zeros(), 1e6)
    assert relative_l2(ours[1], theirs[1]) < 1e-3


def test_a_sum_in_memory_is_seen_across_a_barrier():
    body = "y[i] = x[i]; y[i] += 1; __syncthreads(); z[i] = y[i ^ 1]; __syncthreads(); y[i] += 1;"
    result = convert(kernels({"k": body}, "const float *x, float *__restrict__ y, float *__restrict__ z"))
    np.testing.assert_array_equal(*both(result, "k", np.arange(N, dtype=np.float32), zeros(), zeros()))


GIVE_BACK = "__syncthreads(); y[i] = s[63 - t] * 3;"
TILES = {
    "copies": (f"{TILE} s[t] = i < n ? x[i] : 0.5f; {GIVE_BACK}", True),
    "clamped": (f"{TILE} float v = -x[i]; float *at = s + t; *at = fmaxf(v, 0); {GIVE_BACK}", True),
    "square": (
        "__shared__ float s[8][9]; s[t / 8][t % 8] = x[i]; __syncthreads(); y[i] = s[t % 8][t / 8];",
        True,
    ),
    "chained": (
        f"{TILE} __shared__ float r[64]; r[t] = x[i]; __syncthreads(); s[t] = r[t ^ 1]; {GIVE_BACK}",
        True,
    ),
    "vectors": (
        "__shared__ float4 s[16]; if (t < 16) s[t] = ((const float4 *)x)[blockIdx.x * 16 + t];"
        "__syncthreads(); y[i] = ((float *)s)[63 - t] + s[t / 4].z;",
        True,
    ),
    "dynamic": (f"extern __shared__ float s[]; s[t] = x[i]; {GIVE_BACK}", True),
    "measured": (
        f"{TILE} for (int k = t; k < sizeof(s) / sizeof(float); k += 64) s[k] = x[i]; {GIVE_BACK}",
        True,
    ),
    "products": (f"{TILE} s[t] = x[i] * 1.1f; {GIVE_BACK}", False),
    "constant": (f"{TILE} s[t] = i < n ? x[i] : 0.1f; {GIVE_BACK}", False),
    "macro": (f"{TILE} s[t] = i < n ? x[i] : PAD; {GIVE_BACK}", False),
    "argument": (f"{TILE} if (i < n) a = x[i]; s[t] = a; {GIVE_BACK}", False),
    "is_volatile": (f"volatile {TILE} s[t] = x[i]; {GIVE_BACK}", False),
    "atomic": (f"{TILE} s[t] = x[i]; __syncthreads(); atomicAdd(&s[t ^ 1], a); {GIVE_BACK}", False),
    "two_views": (
        f"extern __shared__ float s[]; extern __shared__ float r[]; r[t] = x[i]; {GIVE_BACK}",
        False,
    ),
    "one_pointer": (
        f"{TILE} __shared__ float r[64]; s[t] = x[i]; r[t] = a; __syncthreads();"
        "y[i] = (t & 1 ? r : s)[t ^ 2];",
        False,
    ),
}


@cache
def tiled(pack):
    bodies = {name: body for name, (body, _) in TILES.items()}
    return convert(kernels(bodies, "const float *x, float *y, float a, int n", "#define PAD 0.0f"), pack=pack)


@pytest.mark.parametrize("pack", ["never", "always"])
@pytest.mark.parametrize("name", TILES)
def test_a_tile_is_narrowed_only_if_that_rounds_nothing(name, pack):
    text = converted_text(tiled(pack), name)
    assert ("__shared__" in text, "float s[" not in text and "float4 s[" not in text) == (
        True,
        TILES[name][1],
    )
    outputs = []
    for version in (tiled(pack), original(tiled(pack))):
        outputs.append(zeros())
        launch(version, 2, 64, uniform(N), outputs[-1], 0.1, N - 5, name=name, shared_bytes=256)
    stored = np.float32 if name == "atomic" else np.float16  # What atomics sum is a total.
    np.testing.assert_array_equal(outputs[0], outputs[1].astype(stored))


def test_a_large_local_array_of_copies_is_narrowed():
    body = "float row[64]; for (int k = 0; k < 64; ++k) row[k] = x[k] ; y[i] = row[(i * 7) % 64] * 3;"
    result = convert(kernels({"k": body}, "const float *x, float *y"))
    assert "__half row[64]" in result.source
    ours, theirs = both(result, "k", uniform(N), zeros())
    np.testing.assert_array_equal(ours[1], theirs[1].astype(np.float16))


VECTORS = f"""
struct LatLong {{ float lat, lng; }};
namespace scene {{ struct Body {{ float3 position; float weights[2]; }}; }}
template <class T> struct Pair {{ T first, second; __device__ T sum() const {{ return first + second; }} }};
struct Tagged {{ float value; int tag; }};
__global__ void scale(const float4 *x, float4 *y) {{
  {INDEX} float4 v = __ldg(x + i); y[i] = make_float4(v.w * 2, v.z, v.y, v.x + v.y);
}}
__global__ void places(const LatLong *x, float2 *y) {{ {INDEX} y[i].x = x[i].lng; y[i].y = x[i].lat * 2; }}
__global__ void bodies(const scene::Body *x, scene::Body *y) {{
  {INDEX} y[i] = x[i]; y[i].position.z += x[i].weights[i & 1];
}}
__global__ void pairs(const Pair<float> *x, Pair<float> *y) {{ {INDEX} y[i].second = x[i].sum(); }}
__global__ void rows(const float (*x)[3], float (*y)[3]) {{
  {INDEX} const float *row = x[i]; for (int k = 0; k < 3; ++k) y[i][k] = row[2 - k] * 2;
}}
__global__ void casts(const float *x, float *y) {{
  {INDEX} float4 v = reinterpret_cast<const float4 *>(x)[i]; v.x *= 2; ((float4 *)y)[i] = v;
}}
__global__ void flattened(const float3 *x, float3 *y) {{ {INDEX} ((float *)y)[3 * i + 1] = (&x[i].x)[2]; }}
__global__ void summed(const float2 *x, float2 *y) {{
  {INDEX} for (int k = 0; k < 6000; ++k) {{ y[i].x += fabsf(x[k % 128].x); y[i].y += fabsf(x[k % 128].y); }}
}}
__global__ void indexed(const float4 *x, float4 *y) {{ {INDEX} y[i].x = 2 * y[128 + (int)x[i].w].y; }}
__global__ void mixed(const Tagged *x, float *y) {{ {INDEX} y[i] = x[i].value * x[i].tag; }}
struct Cloud {{ float4 *position; const float *mass; }};
__global__ void members(Cloud cloud) {{ {INDEX} cloud.position[i].y = cloud.mass[i] * 2; }}
__global__ void only_mixed(Tagged *x) {{ {INDEX} x[i].value *= 2; }}
"""


@cache
def vectors(storage="half", pack="always"):
    return convert(VECTORS, storage=storage, pack=pack)


@pytest.mark.sampled
@pytest.mark.parametrize("storage", ["half", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "members"),
    {
        "scale": 4,
        "places": 2,
        "bodies": 5,
        "pairs": 2,
        "rows": 3,
        "casts": 4,
        "flattened": 3,
        "summed": 2,
    }.items(),
)
def test_buffers_of_vectors_are_narrowed(name, members, storage):
    result, dtype = vectors(storage), np.float16 if storage == "half" else ml_dtypes.bfloat16
    assert entry(result, name)["narrowed"] == ["x", "y"], entry(result, name)["reason"]
    x = uniform(N * members).astype(dtype).astype(np.float32).reshape(N, members)
    ours, theirs = both(result, name, x, np.zeros_like(x))
    assert theirs[1].any()
    np.testing.assert_array_equal(ours[1], theirs[1].astype(dtype).astype(np.float32))


def test_the_report_names_narrowed_vectors():
    types = [
        [one["type"] for one in entry(vectors(), name)["params"]] for name in ("scale", "places", "rows")
    ]
    assert types == [
        ["const halfconv::half4 *", "halfconv::half4 *"],
        ["const halfconv::LatLong_half *", "halfconv::half2 *"],
        ["const __half (*)[3]", "__half (*)[3]"],
    ]


def test_vectors_may_be_structured_complex_or_flat_arrays():
    flat = uniform(2 * N)
    expected = np.stack([flat[1::2], flat[::2] * 2], axis=1).ravel()
    for dtype in (np.float32, np.complex64, [("lat", "f4"), ("lng", "f4")], [("both", "f4", 2)]):
        y = zeros(2 * N).view(dtype)
        launch(vectors(), 2, 64, flat.view(dtype), y, name="places")
        np.testing.assert_array_equal(y.view(np.float32), expected)
    with pytest.raises(TypeError, match="x must hold float32 or float16"):
        launch(vectors(), 2, 64, flat.view([("lat", "f4"), ("lng", "i4")]), flat, name="places")


def test_a_struct_parameter_may_point_to_vectors():
    assert entry(vectors(), "members")["narrowed"] == ["cloud.position", "cloud.mass"]
    position, mass = np.ones((N, 4), np.float32), uniform(N)
    launch(vectors(), 2, 64, {"position": position, "mass": mass}, name="members")
    np.testing.assert_array_equal(position, np.stack([mass**0, mass * 2, mass**0, mass**0], axis=1))


def test_nvcc_builds_vectors_and_tiles_without_half_operators(tmp_path):
    path = tmp_path / "all.cu"
    path.write_text("\n".join(result.source for result in (vectors(), tiled("never"))))
    flags = [f"-D__CUDA_NO_{name}__" for name in ("HALF_OPERATORS", "HALF2_OPERATORS", "HALF_CONVERSIONS")]
    nvcc("-c", *flags, path, "-o", tmp_path / "all.o")
    assert (tmp_path / "all.o").stat().st_size


def test_an_index_in_one_member_keeps_the_whole_vector_float():
    assert entry(vectors(), "indexed")["narrowed"] == ["y"]


def test_a_mixed_struct_stays_as_it_is_and_says_why():
    assert entry(vectors(), "mixed")["narrowed"] == ["y"]
    why = "Tagged has members that are not floats"
    assert any(one.message.startswith(f"x stays float: {why}") for one in vectors().diagnostics)
    assert why in entry(vectors(), "only_mixed")["reason"]


DOUBLES = {
    "maths": "double v = x[i]; y[i] = v > 0.25 ? a * sqrt(v) + 0.1 : fabs(twice(v));",
    "summed": "for (int k = 0; k < 6000; ++k) y[i] += x[k % 128] * x[i] * 0.5;",
    "atomic": "atomicAdd(&y[i / 2], x[i] * a);",
    "tile": "__shared__ double s[64]; s[t] = x[i]; __syncthreads(); y[i] = s[63 - t] / a;",
    "vector": "if (i < 64) { double2 v = ((const double2 *)x)[i]; y[i] = v.x * v.y; }",
    "tiny": "y[i] = x[i] > 0 ? x[i] * 1e-200 * 1e200 : 1e-200;",
}
DOUBLE_SOURCE = kernels(
    DOUBLES, "const double *x, double *y, double a", "__device__ double twice(double v) { return 2 * v; }"
)


@cache
def doubles(storage):
    return convert(DOUBLE_SOURCE, storage=storage, narrow_double=True, pack="always")


def test_doubles_are_narrowed_only_on_request():
    kernel = entry(convert(DOUBLE_SOURCE, kernels=["maths"]))
    assert kernel["status"] == "kept"
    assert "--narrow-double" in kernel["reason"]


@pytest.mark.parametrize(
    ("storage", "spelling", "bound"), [("half", "__half", 5e-4), ("float", "float", 2e-7)]
)
@pytest.mark.parametrize("name", DOUBLES)
def test_doubles_are_stored_in_the_format_asked_for(name, storage, spelling, bound):
    result = doubles(storage)
    types = [parameter["type"] for parameter in entry(result, name)["params"]]
    assert types == [
        f"const {spelling} *",
        "double *" if name in ("atomic", "tiny") else f"{spelling} *",
        "double",
    ]
    ours, theirs = both(result, name, uniform(N).astype(np.float64), zeros(N, np.float64), 1.7)
    assert relative_l2(ours[1], theirs[1]) <= (0 if name in ("atomic", "tiny") else bound)


def test_arithmetic_on_narrowed_doubles_is_float():
    text = converted_text(doubles("float"), "maths").partition("{")[2]
    assert "sqrtf(v)" in text
    assert "double" not in text


def test_a_held_sum_of_doubles_follows_aliased_writes():
    body = "for (int k = 0; k < 3; ++k) { y[i] += 2; z[i] += 1; }"
    for storage in ("half", "float"):
        result = convert(
            elementwise(body, "double *y, double *z, int n"), storage=storage, narrow_double=True
        )
        data = zeros(N, np.float64)
        launch(result, 2, 64, data, data, N)
        assert (data == 9).all()


def test_floats_stay_beside_doubles_that_are_stored_as_float():
    source = elementwise("y[i] = x[i] * y[i];", "const double *x, float *y, int n")
    assert entry(convert(source, storage="float", narrow_double=True))["narrowed"] == ["x"]
    assert entry(convert(source))["narrowed"] == ["y"]


OWN = {
    "rounds": "h[i] = FROM(TO(g[i]) * TO(h[i]) + x[i]); y[i] = x[i];",
    "copies": "y[i] = TO(g[i]); h[i] = FROM(x[i]);",
    "computes": "h[i] = __hadd(__hmul(g[i], h[i]), FROM(x[i] * y[i])); y[i] = x[i] * y[i];",
    "chooses": "h[i] = x[i] > 0 ? g[i] : FROM(x[i] + y[i]); y[i] = TO(h[i]) * x[i];",
    "pairs": "if (t < 32) ((PAIR *)h)[i] = __hmul2(((const PAIR *)g)[i], TWO(x[i], y[i] * x[i]));",
}
OWN_FORMATS = {
    "half": (np.float16, "fp16", "__half", "half"),
    "bfloat16": (ml_dtypes.bfloat16, "bf16", "__nv_bfloat16", "bfloat16"),
}


@pytest.mark.sampled
@pytest.mark.parametrize("storage", ["half", "bfloat16"])
@pytest.mark.parametrize("own", OWN_FORMATS)
def test_the_authors_own_halves_keep_their_bits(own, storage):
    dtype, header, scalar, word = OWN_FORMATS[own]
    source = kernels(
        OWN, f"const {scalar} *g, {scalar} *h, const float *x, float *y", f"#include <cuda_{header}.h>"
    )
    words = {
        "FROM": f"__float2{word}",
        "TO": f"__{word}2float",
        "PAIR": f"{scalar}2",
        "TWO": f"__floats2{word}2_rn",
    }
    for placeholder, text in words.items():
        source = source.replace(placeholder, text)
    result = convert(source, storage=storage, arith="half", pack="always")
    g, h = (uniform(2 * N, seed=seed).astype(dtype) for seed in (1, 2))
    x, y = (np.round(uniform(N, -2, 2, seed) * 64) / 64 for seed in (3, 4))  # Both formats hold these.
    for name in OWN:
        assert entry(result, name)["narrowed"] == ["x", "y"], entry(result, name)["reason"]
        ours, theirs = both(result, name, g, h, x, y)
        assert ours[1].tobytes() == theirs[1].tobytes()
        np.testing.assert_array_equal(ours[3], theirs[3].astype(OWN_FORMATS[storage][0]).astype(np.float32))


@pytest.mark.parametrize("storage", ["half", "bfloat16"])
def test_a_load_with_a_cache_hint_stays_behind_its_test(storage):
    source = f"""__global__ void k(const float *x, float *y, int n, int rounds) {{
      {INDEX}
      for (int k = 0; k < rounds; ++k) if (i < n) y[k * n + i] = __ldg(&x[i]);
    }}"""
    result, x = convert(source, storage=storage, pack="never"), np.float32([1, 2, 3])
    assert entry(result)["narrowed"] == ["x", "y"]
    assert run(result, 1, 64, x, np.zeros(6, np.float32), 3, 2)[1].tolist() == [1, 2, 3] * 2
