"""Structs, classes, lambdas, references and islands compute what the original does."""

import re

import numpy as np
import pytest
from harness import INDEX, blocks, convert, elementwise, entry, original, relative_l2, run, uniform

N = 37
ABOVE = """
#define COUNT 3
__device__ float2 operator+(float2 a, float2 b) { return make_float2(a.x + b.x, a.y + b.y); }
__device__ float4 operator*(const float4 &a, float s) { return {a.x * s, a.y * s, a.z * s, a.w * s}; }
__device__ void operator+=(float2 &a, const float2 &b) { a.x += b.x; a.y += b.x; }
__device__ float2 turned(float2 v) { v = make_float2(v.y, v.x); return v; }
__device__ float2 sorted(float2 v) { if (v.x < v.y) return v; return turned(v); }
__device__ void twice(float2 *v) { v->x *= 2; (*v).y *= 2; }
__device__ float &larger(float &a, float &b) { if (a > b) return a; return b; }
__device__ const float &least(const float &a, const float &b) { return a < b ? a : b; }
__device__ float scaled(float v, float by = 3) { return v * by; }
__device__ float halved(float v, float) { return v / 2; }
__device__ float power(float v, int n) { return n ? power(v * v, n - 1) : v; }
__device__ void halve(float *v, int n) { if (n) { *v /= 2; halve(v, n - 1); } }
__device__ float summed(const float (&v)[3]) { return v[0] + v[1] + v[2]; }
__device__ void raised(volatile float *v) { v[0] += 1; }
template <class F> __device__ float applied(F f, float v) { return f(v) + f(v); }
template <float (*F)(float, float)> __device__ float through(float v) { return F(v, 2); }
__device__ float called(float (*f)(float, float), float v) { return f(v, 2); }
constexpr __host__ __device__ int squared(int n) { return n * n; }
template <int M> constexpr __host__ __device__ int total() {
  int s = 0; for (int k = 0; k < M; k++) s += k; return s;
}
struct Base { float bias = 2; __device__ float biased(float v) const { return v + bias; } };
class Line : public Base {
  float slope;
 public:
  static constexpr int terms = 2;
  __device__ explicit Line(float s) : slope(s * bias) {}
  __device__ Line() : Line(1) { bias = 4; }
  __device__ float operator()(float v) const { return biased(slope * v); }
  __device__ operator float() const { return slope; }
  __device__ Line &steeper() { slope += 1; return *this; }
  __device__ static float unit() { return 1; }
};
template <class Derived> struct Shape {
  __device__ float size() { return static_cast<Derived *>(this)->area(); }
};
struct Square : Shape<Square> { float side; __device__ float area() { return side * side; } };
struct Pair { float a, b; };
struct Mixed { int count; float2 at; float weights[COUNT]; float scale = 2; };
struct Counter { int n; __device__ int next() { return ++n; } };
struct View { float *data; float &last; __device__ float &operator[](int k) { return data[k]; } };
struct Copied {
  float v; __device__ Copied(float v) : v(v) {} __device__ Copied(const Copied &o) : v(o.v + 1) {}
};
template <class T> struct alignas(16) Packed {
  Packed() = default;
  __device__ explicit Packed(int4 bits) { memcpy(&payload, &bits, sizeof(bits)); }
  __device__ T &operator[](int k) { return payload[k]; }
  __device__ int4 bits() const { int4 b; memcpy(&b, &payload, sizeof(b)); return b; }
  static constexpr size_t size = sizeof(int4) / sizeof(T);
  T payload[size];
};
template <class T> __device__ Packed<T> fetch(const T *p) {
  return Packed<T>{__ldcs(reinterpret_cast<const int4 *>(p))};
}
template <class T> __device__ void put(T *p, Packed<T> v) { *reinterpret_cast<int4 *>(p) = v.bits(); }
struct Stack {
  float items[4];
  int n = 0;
  __device__ void push(float v) { items[n++] = v; }
  __device__ float &top() { return items[n - 1]; }
  __device__ float both() { auto add = [this](int k) { top() += items[k]; }; add(0); return top(); }
};
__device__ float emptied(Stack s) { s.items[0] = 0; return s.top(); }
__device__ float by_value(float2 v, float2 &w) { w.x = 7; return v.x; }
__device__ float by_reference(const float2 &v, float2 &w) { w.x = 7; return v.x; }
__device__ auto adder(float k) { return [=](float v) { return v + k; }; }
struct First { float v; __device__ First(float v) : v(v) {} };
struct Second { float v, w; __device__ Second(float u) : w(u + 1), v(u) {} };
struct Both : First, Second { __device__ Both(float p, float q) : Second(q), First(p) {} };
__device__ float second(const Second *s) { return s->v + 2 * s->w; }
union Bits { float f; unsigned u; };
enum class Side { left = 1, right };
constexpr Pair origin = {1, 2};
__device__ Pair table[2] = {{1, 2}, {3, 4}};
__constant__ Mixed settings = {2, {3, 4}, {5, 6, 7}};
__device__ float seen;
struct Animal { __device__ virtual float legs() const { return 4; } };
struct Bird : Animal { __device__ float legs() const override { return 2; } };
"""
# Each reads x[4 * i] to x[4 * i + 3], which are also a, b, c and d, and writes the same part of y.
BODIES = {
    "vector": "float4 v = ((const float4 *)x)[i]; v.y += v.w; reinterpret_cast<float4 *>(y)[i] = v * 2;",
    "member": "((float2 *)y)[2 * i].y = ((const Pair *)x)[2 * i + 1].a;",
    "in_place": "float2 *p = (float2 *)y + 2 * i; *p = {a, b}; *p = make_float2(p->y, p->x); p[1] = p[0];",
    "reference_cast": "reinterpret_cast<float4 &>(y[4 * i]) = (const float4 &)x[4 * i];",
    "cached": "__stcs((float4 *)y + i, __ldg((const float4 *)x + i)); __stcg(y + 4 * i, __ldcs(x + i));",
    "as_integers": "((int4 *)y)[i] = ((const int4 *)x)[i];",
    "packed": "auto v = fetch(x + 4 * i); for (int k = 0; k < v.size; k++) v[k] *= 2; put(y + 4 * i, v);",
    "copied_bytes": "float v[4]; memcpy(v, x + 4 * i, 16); out = v[i % 4];",
    "operators": "float2 v = make_float2(a, b) + float2{c, d}; v += v; out = v.x - 2 * v.y;",
    "own_argument": "float2 v = {a, b}; v = turned(v); v = make_float2(v.y, v.x + 1); out = v.x - 2 * v.y;",
    "returns": "float2 v = sorted({a, b}); twice(&v); out = v.x - 2 * v.y;",
    "choice": "float2 u = {a, b}, v = {c, d}, w = a < c ? u : v; (b < d ? u : v).x = 3;"
    "out = w.y + u.x - v.x;",
    "scalar_choice": "(a < b ? a : b) = 2; out = a - 3 * b + least(c, d);",
    "class": "Line f(a), g; out = f.steeper().steeper()(b) + g(c) + f + Line::unit() * f.terms;",
    "static_dispatch": "Square s; s.side = a; out = s.size();",
    "aggregates": "Mixed m = {1, a, b, {c}}, o = m, z{}; o.weights[1] = d; Pair p{a};"
    "out = m.at.y + o.weights[0] + o.weights[1] + m.weights[1] + z.scale + z.at.x + p.a + p.b;",
    "order": "Counter k{0}; int v[2] = {k.n, k.next()}; Pair p = {a++, a};"
    "out = v[0] + 2 * v[1] + p.a - 2 * p.b;",
    "references": "View v{y + 4 * i, a}; v[1] = b; v.last += 1; out = a;",
    "aliases": "float2 v{a, b}, *p = (float2 *)y + 2 * i + 1; p->x = c; out = by_value(v, v);"
    "out += 2 * by_value(*p, *p); v.x = d; out += by_reference(v, v);",
    "member_array": "Stack s; s.push(a); float &r = s.top(); s.push(b); r += 1; out = emptied(s);"
    "out += 2 * s.both();",
    "two_bases": "Both e(a, b); First f = e; out = second(&e) + 4 * f.v;",
    "captures": "float m[2][2] = {{a, b}, {c, d}}; float (&row)[2] = m[i % 2];"
    "auto f = [row] { return row[1]; }; auto g = adder(a); row[1] = a = 0; out = g(f());",
    "pinned_reference": "int k = 4 * i; float &r = y[k]; k++; r = a; y[k] = b;",
    "copy_constructor": "Copied p(a); Copied q = p; out = q.v;",
    "lambdas": "auto f = [=, &b, e = c * 2](float v) { b += 1; return v * a + e; }; a = 0;"
    "auto g = [&](auto v) { return v + b; }; out = applied(f, d); out += g(1) + g(c);",
    "mutable_lambda": "auto f = [a](float v) mutable { return a += v; }; out = applied(f, b);"
    "out += f(c) + a;",
    "functions": "out = through<scaled>(a) + called(halved, b) + scaled(c);",
    "bindings": "Pair p = {a, b}; auto [u, v] = p; auto &[s, t] = p; t = c; out = u - v + 2 * p.b + s;",
    "constants": "constexpr int m = total<3>(); float v[m] = {a, b, c}, w[squared(2)] = {d};"
    "out = summed(v) + w[0] * (int)Side::right + origin.b + sizeof(Mixed);",
    "local_type": "struct P { float v; __device__ float f() { return v * 2; } }; enum { k = 3 }; P p{a};"
    "out = p.f() + k;",
    "coordinates": "dim3 size = blockDim, one(2); uint3 t = threadIdx;"
    "out = a + t.x + size.x + one.x * one.z;",
    "struct_array": "float2 v[2] = {{a, b}, {c, d}}; float4 z[2] = {}; Mixed m[2]; m[i % 2].at = v[i % 2];"
    "out = m[i % 2].at.y + m[1].scale + z[1].w;",
    "module": "out = a * table[i % 2].b + settings.at.y + settings.weights[i % 3];",
    "halves": "__half h = a; h += __float2half(b); __nv_bfloat16 g(c);"
    "out = float(h * h) + __bfloat162float(g) + float(h > h * h ? h : -h);",
    "pairs_of_halves": "half2 h = __floats2half2_rn(a, b); h = __hmul2(h, h); h.y = c;"
    "float2 f = __half22float2(h); out = f.x + f.y + __half2float(h.x);",
    "recursion": "out = power(a, 1);",
    "standard": "cuda::std::swap(a, b); out = std::max(a, c) - cuda::std::move(b);",
    "rows": "const float (*rows)[4] = (const float (*)[4])x; out = rows[i][2];",
    "addresses": "float *p = i % 2 ? &a : &b; *p = 3; larger(c, d) = 5; out = a - b + 2 * c - d;",
    "vector_as_array": "float4 v = {a, b, c, d}; ((float *)&v)[i % 4] = 2; out = v.x + v.y - v.z;",
    "pitch": "out = *(const float *)((const char *)x + 16 * i + 4);",
    "pointers": "const float *p[2] = {x, x + 1}; const float **q = p; out = q[i % 2][4 * i];",
    "volatile": "volatile float v = a; v += b; out = v; raised(&out);",
    "union": "Bits v; v.f = a; v.u ^= 1u << 31; out = v.f;",
    "bits": "reinterpret_cast<int &>(a) ^= 1 << 31; out = a;",
    "written_by_island": "halve(&a, 2); int e; out = frexpf(a, &e); out += e;",
    "virtual": "Bird bird; const Animal &one = bird; out = a * one.legs();",
    "changed_parameter": "int *p = i % 2 ? &n : &i; out = a + *p;",
}
HEADERS = {
    "halves": "cuda_fp16.h cuda_bf16.h",
    "pairs_of_halves": "cuda_fp16.h",
    "standard": "algorithm cuda/std/utility",
}
IN_HALF = "vector member in_place cached as_integers packed copied_bytes class struct_array halves rows"


def kernel(body, name="k"):
    return f"""
__global__ void {name}(const float *x, float *y, int n) {{
  {INDEX}
  if (i >= n) return;
  float a = x[4 * i], b = x[4 * i + 1], c = x[4 * i + 2], d = x[4 * i + 3];
  {body.replace("out", "y[4 * i]")}
}}
"""


def source(name):
    headers = "".join(f"#include <{header}>\n" for header in HEADERS.get(name, "").split())
    return headers + ABOVE + kernel(BODIES[name])


def outputs(result):
    return run(result, blocks(N, 16), 16, uniform(4 * N), np.zeros(4 * N, np.float32), N)[1]


@pytest.mark.sampled
@pytest.mark.parametrize("name", BODIES)
def test_it_computes_what_the_original_does(name):
    exact = convert(source(name), storage="float", arith="float", pack="always")
    assert entry(exact)["status"] == "converted", entry(exact)["reason"]
    expected = outputs(original(exact))
    assert expected.any()
    assert outputs(exact).tobytes() == expected.tobytes()
    if name in IN_HALF.split():
        narrow = convert(source(name), pack="always")
        assert all("half" in parameter["type"] for parameter in entry(narrow)["params"][:2])
        assert relative_l2(outputs(narrow), expected) < 2e-3


@pytest.mark.parametrize("pack", ["never", "always"])
def test_a_vector_that_is_not_narrowed_keeps_its_wide_accesses(pack):
    body = "int4 k = __ldcs(at + i); __stcs(at + i, make_int4(k.y, k.x, k.w, k.z)); y[i] = x[i];"
    body += "uchar4 c = colours[i]; colours[i] = make_uchar4(c.y, c.x, c.w, c.z);"
    result = convert(
        elementwise(body, "const float *x, float *y, int4 *at, uchar4 *colours, int n"), pack=pack
    )
    assert "__ldcs(&at[i])" in result.source
    assert not re.search(r"__(ld|st)cs\(&[^;(]*\]\.[xyzw]", result.source)
    numbers = np.arange(4 * N, dtype=np.int32)
    arguments = (uniform(N), np.zeros(N, np.float32), numbers, numbers.astype(np.uint8), N)
    actual, expected = (run(one, blocks(N, 16), 16, *arguments) for one in (result, original(result)))
    assert [array.tobytes() for array in actual] == [array.tobytes() for array in expected]
