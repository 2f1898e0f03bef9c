"""OpenCL C's own constructs, run beside the original."""

from functools import cache

import numpy as np
import pytest
from harness import OPENCL_SAXPY, convert, entry, original, run

from halfconv.frontend.program import Program
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import find
from halfconv.ir.types import FLOAT, Array

ABOVE = """
#define DOT(a, b) (a.x * b.x + a.y * b.y)
#define REVERSED(v) (v).wzyx
typedef struct { float4 position; float4 velocity; } Body;
struct Mixed { float3 at; int id; float weights[2]; };
enum Side { LEFT, RIGHT };
__constant float taps[3] = {1, 2, 3};
__constant float4 bias = (float4)(1, 2, 3, 4);
__constant float gain = 2;
float total(float2 v) { return dot(v, (float2)(1)); }
float4 twice(float4 v) { return v + v; }
float2 ordered(float2 v) { if (v.x < v.y) return v; return v.yx; }
void bump(float4 *v, __global const float *p) { v->x += *p; (*v).zw = v->wz; }
Body made(float4 v) { Body b = {v, v.wzyx}; return b; }
int along(uint dimension) { return get_global_id(dimension); }
void add(volatile __global float *sum, float term) {
    union { uint bits; float real; } old, next = {0};
    do {
        old.real = *sum;
        next.real = old.real + term;
    } while (atomic_cmpxchg((volatile __global uint *)sum, old.bits, next.bits) != old.bits);
}
__kernel void called(__global const float *x, __global float *y) { y[get_global_id(0)] += x[1]; }
"""
# Each has the type of its buffers, and `v` is the four floats at `i`.
CASES = {
    "swizzles": (
        "float4",
        "v.xy = v.yx; v = REVERSED(v) + (v + v).yxwz; v.odd -= v.lo; y[i] = v + DOT(v, bias);",
    ),
    "stored_swizzles": ("float4", "y[i].wx = v.s12; y[i].yz = y[i].zy; (y + i)->x += x[i].wzyx.hi.y;"),
    "literals": ("float4", "float4 w = {1, 2, 3, 4}; y[i] = (float4)(1, v.zx, i).wzyx + (float4)(gain) * w;"),
    "threes": ("float3", "float3 a = x[i]; a.hi = a.lo; y[i].xy = a.zy; y[i].z = cross(a, bias.xyz).y;"),
    "sixteens": ("float16", "float16 a = x[i]; a.sF0 = a.s1a; a.even = a.hi; y[i] = a + a.lo.hi.lo.x;"),
    "eights": ("float8", "y[i] += clamp(x[i], -2.0f, 3.0f) + mad(x[i], 2, (float8)(v, -v));"),
    "masks": (
        "float4",
        "int4 t = v > 0; y[i] = convert_float4(t + 2 * !t + 4 * (t && v < 3) + 8 * isequal(v, 1));",
    ),
    "choices": (
        "float4",
        "int4 k = (int4)(1, -1, 0, -2); y[i] = (k ? v : 7.0f) + select(v, -v, v < bias) + (i & 1 ? v : bias)"
        " + select(1.0f, 2.0f, i) + any(k) + 2 * all(k);",
    ),
    "bytes": (
        "float4",
        "uchar4 c = (uchar4)(200, 100, 1, i); c += c; c <<= (uchar4)9; c++; y[i] = v + convert_float4(~c);",
    ),
    "conversions": (
        "float4",
        "y[i] = v + convert_float4(convert_uchar4_sat_rtp(bias * 70.5f)) + convert_float4(as_uchar4(i * 259))"
        " + as_float4(as_uint4(bias) ^ 0x80000000u);",
    ),
    "helpers": (
        "float4",
        "bump(&v, (__global const float *)x); y[i] = twice(v) + made(v).velocity + (x + 1)->wzyx;"
        " y[i].lo = ordered(v.hi);",
    ),
    "indexed": ("float4", "float4 a[2] = {v, 3}; y[i] = a[i & 1] + ((float *)&v)[i & 3];"),
    "listed": ("float", "y[i] = i & 1 ? ((float[]){1, v.y, 3})[i % 3] : x[i];"),
    "unions": (
        "float4",
        "union { float4 all; float each[4]; } u; u.all = v; u.each[i & 3] += u.all.y; y[i] = u.all;",
    ),
    "transfers": ("float", "vstore3(vload3(i, x + 1).zyx, i, y + 2); vstore2(v.hi, 200 + i, y);"),
    "structs": (
        "Body",
        "Body a = x[i], b; a.position.xyz += a.velocity.zyx; b = a;"
        " Body c = {b.velocity, b.position}; y[i] = c;",
    ),
    "padded": (
        "float",
        "struct Mixed m = {v.xyz, RIGHT, {2, v.w}}, n; n = m; y[i] = n.at.z + n.weights[n.id];",
    ),
    "truth": (
        "float",
        "int t = (i > 2) + !i + (i && 3); while (t--) y[i] += v.x && v.z; if (v.y) y[i] += taps[i % 3];",
    ),
    "second_results": (
        "float",
        "int e; float2 whole; float f = frexp(v.x, &e) + modf(v.yz / 4, &whole).y; fract(v.w / 2, y + i);"
        " y[i] += f + e + whole.x;",
    ),
    "geometry": (
        "float",
        "y[i] = dot(v, bias) + length((float2)(3, 4)); float dot = total(v.xy);"
        " y[i] += dot + mad24(i, 2, 1) + shuffle(v, (uint2)3).x;",
    ),
    "dimensions": ("float", "for (uint d = 0; d < 4; d++) y[i] += along(d) + get_local_size(d) + v.x;"),
    "kernels": ("float", "__constant float own[2] = {5, 6}; called(x, y); y[i] += own[i & 1];"),
    "local_memory": (
        "float",
        "__local float4 all[8]; __local int count; int t = get_local_id(0); count = 0; all[t] = v;"
        " barrier(CLK_LOCAL_MEM_FENCE); atomic_inc(&count); barrier(CLK_LOCAL_MEM_FENCE);"
        " y[i] = all[7 - t].z + count;",
    ),
    "asynchronous": (
        "float",
        "__local float s[8]; event_t e = async_work_group_copy(s, x + 8, 8, 0); wait_group_events(1, &e);"
        " y[i] = s[i & 7];",
    ),
    "exchanges": ("float", "add(y + 1, v.x);"),
    "offset_sums": (
        "float",
        "for (int k = 0; k < 3; k++) { y[get_global_id(0) * 8] += 1;"
        " y[get_global_id(0) * 8 + 1] += y[(get_group_id(0) * get_local_size(0) + get_local_id(0) + 3) * 8]"
        " * (get_global_offset(0) == 3); }",
    ),
    "offsets": (
        "float",
        "size_t j = get_group_id(0) * get_local_size(0) + get_local_id(0); y[i] = x[i] + 2 * x[j] + x[j + 1];"
        " uint k = (uint)get_group_id(0) * (uint)get_local_size(0) + (uint)get_local_id(0);"
        " y[100 + j] = x[i + 1] + x[k];",
    ),
}


@cache
def converted():
    kernels = (
        f"__kernel void {name}(__global const {type_} *x, __global {type_} *y) {{\n"
        "    int i = get_global_id(0);\n"
        f"    float4 v = vload4(i, (__global const float *)x);\n    {body}\n}}\n"
        for name, (type_, body) in CASES.items()
    )
    result = convert(ABOVE + "".join(kernels), language="opencl", arith="float", pack="never")
    return result, original(result)


def lowered(source, *options):
    return Program("k.cl", source.encode(), "sm_80", extra_args=options, language="opencl").kernels


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
def test_converted_code_gives_what_the_original_does(opencl, name):
    result, kept = converted()
    assert entry(result, name)["status"] == "converted", entry(result, name)["reason"]
    x, y = np.random.default_rng(0).integers(-4, 5, (2, 512)).astype(np.float32)
    for offset in ((0, 0, 0), (3, 0, 0)):
        actual, expected = (run(one, 3, 8, x, y, name=name, offset=offset)[1] for one in (result, kept))
        assert (expected != y).any()
        np.testing.assert_array_equal(actual, expected)


def test_the_terms_of_an_atomic_sum_are_narrowed_and_its_target_is_not():
    assert entry(converted()[0], "exchanges")["narrowed"] == ["x"]


def test_the_authors_own_halves_are_loaded_and_stored(opencl):
    source = """__kernel void k(__global const half *h, __global half *g, __global float *y) {
        int i = get_global_id(0);
        float3 v = vloada_half3(i, h);
        y[i] = v.z + vload_half(i, h);
        vstore_half2(v.yx, i, g);
    }"""
    h = np.arange(32, dtype=np.float16)
    _, g, y = run(
        convert(source, language="opencl"), 1, 8, h, np.zeros(16, np.float16), np.zeros(8, np.float32)
    )
    assert y.tolist() == (h[2::4] + h[:8]).tolist()
    assert g.tolist() == h.reshape(8, 4)[:, 1::-1].ravel().tolist()


def test_the_authors_own_halves_may_be_held_and_converted(opencl):
    source = """#pragma OPENCL EXTENSION cl_khr_fp16 : enable
    __kernel void k(__global const half4 *h, __global float4 *y) {
        const half4 v = h[get_global_id(0)];
        y[get_global_id(0)] += convert_float4(v.wzyx);
    }"""
    result, h = convert(source, language="opencl"), np.arange(32, dtype=np.float16)
    assert entry(result)["narrowed"] == ["y"]
    if opencl.has_half:
        _, y = run(result, 1, 8, h, np.ones(32, np.float32))
        assert y.tolist() == (h.reshape(8, 4)[:, ::-1].ravel() + 1).tolist()


def test_the_padding_of_a_vector_of_three_is_not_compared(opencl):
    source = "kernel void k(global float3 *y) { y[get_global_id(0)] = y[get_global_id(0)] + 1; }"
    kernel = entry(convert(source, language="opencl", check=True))
    assert (kernel["narrowed"], kernel["validation"]["status"]) == (["y"], "passed")


def test_a_local_parameter_is_shared_memory_even_if_it_moves():
    source = "kernel void k(global float *y, local float *s) { s += 2; s[0] = y[0]; y[1] = s[0]; }"
    (kernel,) = lowered(source)
    assert (kernel.function.parameters[1].space, kernel.function.parameters[1].type) == (
        "shared",
        Array(FLOAT, -1),
    )
    assert [one.name for one in kernel.function.buffers] == ["y"]


def test_a_barrier_keeps_its_fences():
    (kernel,) = lowered("kernel void k(global float *y) { barrier(CLK_GLOBAL_MEM_FENCE); barrier(1 | 2); }")
    fences = [one.fences for one in find(kernel.function.body, ir.Barrier)]
    assert fences == ["CLK_GLOBAL_MEM_FENCE", "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE"]


def test_a_required_group_size_is_known_and_its_macros_are_assumed():
    source = "__attribute__((reqd_work_group_size((SIDE) * 2, SIDE, 1))) " + OPENCL_SAXPY
    (kernel,) = lowered(source, "-DSIDE=4")
    assert kernel.function.required_block == (8, 4, 1)
    assert "(SIDE) == (4)" in kernel.function.assumes


def test_a_required_group_size_may_be_stated_on_a_prototype():
    prototype = "__attribute__((reqd_work_group_size(8, 1, 1))) " + OPENCL_SAXPY.partition(" {")[0]
    (kernel,) = lowered(f"{prototype};\n{OPENCL_SAXPY}")
    assert kernel.function.required_block == (8, 1, 1)


def test_samplers_keep_their_names(opencl):
    source = """__constant sampler_t nearest = CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
    float fetch(read_only image2d_t image, sampler_t how) { return read_imagef(image, how, (int2)(0, 1)).x; }
    __kernel void k(read_only image2d_t image, __global float *y) {
        const sampler_t own = CLK_FILTER_LINEAR | CLK_ADDRESS_NONE;
        y[get_global_id(0)] = fetch(image, nearest) + read_imagef(image, own, (float2)(0.5f)).y;
    }"""
    text = convert(source, language="opencl").source.partition("void k_half")[2]
    assert (
        "read_imagef(image, nearest, (int2)(0, 1))" in text and "CLK_FILTER_LINEAR | CLK_ADDRESS_NONE" in text
    )


def test_a_later_standard_is_read_when_asked_for():
    source = """float first(const float *p) { return *p; }
    kernel void k(global float *y) { y[get_local_linear_id()] = work_group_reduce_add(first(y)); }"""
    assert entry(convert(source, language="opencl", extra_args=["-cl-std=CL2.0"]))["status"] == "converted"


def test_atomics_and_global_variables_of_a_later_standard_keep_their_types():
    source = """global int count;
    kernel void k(global float *y) { y[0] *= 2; atomic_fetch_add((global atomic_uint *)&count, 1); }"""
    text = convert(source, language="opencl", extra_args=["-cl-std=CL2.0"]).source
    assert "atomic_uint *)&count" in text.partition("void k_half")[2] and "__constant" not in text


def test_a_generic_pointer_into_two_spaces_is_refused():
    source = (
        "kernel void k(global float *y, global float *z, local float *s) { float *p = s; p = z; *y *= *p; }"
    )
    kernel = entry(convert(source, language="opencl", extra_args=["-cl-std=CL2.0"]))
    assert "two address spaces" in kernel["reason"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("half h = y[0]; y[1] = h * h;", "computes in half already"),
        ("__constant float t[2] = {1, 2}; __constant float *p = t; y[0] = p[1];", "a __constant variable"),
        ("y[0] = REVERSED((float4)(y[1], 2, 3, 4)).x;", "a swizzle"),
        ("vstore4(TURNED, 0, y);", "a swizzle"),
        ("float t[4] = {[2] = 1}; y[0] = t[2];", "a designator"),
        ("bool b = y[1] > 0; y[0] = ((int4)b).x;", "a bool as a vector"),
    ],
)
def test_what_is_refused_says_why(body, reason):
    above = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n#define REVERSED(v) (v).wzyx\n"
    above += "#define TURNED ((float4)(1, 2, 3, 4)).yzwx\n"
    (kernel,) = lowered(f"{above}kernel void k(global float *y) {{ {body} }}")
    assert reason in kernel.refusal.reason
