"""Each piece of CUDA C++ that is converted must still compute what it did; the rest must be refused."""

import numpy as np
import pytest
from harness import (
    INDEX,
    SAXPY,
    blocks,
    convert,
    elementwise,
    entry,
    names,
    original,
    relative_l2,
    run,
    uniform,
)

import halfconv

BODIES = {
    "chained assignment": ("float a, b; a = b = x[i]; y[i] = a + b;", ""),
    "effects in an index": ("int k = i; y[k++] = x[i]; y[--k] += 1;", ""),
    "comment that continues": ("y[i] = 1;  // /\\\\\n\ny[i] += x[i];", ""),
    "right side first": ("int j = i; y[j++] = x[j]; float *p = y + i; *p++ += p[0];", ""),
    "const reference": ("const float &r = y[i], &t = x[i] * 2; y[i] = x[i]; y[i] += r + t;", ""),
    "const reference parameter": (
        "f(y[i], y[i]); y[i] += x[i];",
        "__device__ void f(float &a, const float &b) { a = 1; a += b; }",
    ),
    "const pointer into an output": (
        "const float *p = y + i * (n > 0), *q = 0; if (x[i] > 0) q = x; y[i] = *p + (q ? q[i] : 1);",
        "",
    ),
    "optional outputs": (
        "float v; f(nullptr, x[i]); f(&v, x[i]); f(y + i, v);",
        "__device__ void f(float *to, float v) { if (to) *to = v + 1; }",
    ),
    "enums": (
        "Mode m = Mode(i & 1); y[i] = f(x[i], m) + f(x[i], Mode::on) + int(m) + (B > i);",
        "enum class Mode { off, on };\nenum Plain { B = 7 };\n"
        "__device__ float f(float v, Mode m) { return m == Mode::on ? v : 2; }",
    ),
    "helper's macro over a hidden name": (
        "int R = 1; y[i] = f(x) * R + x[i];",
        "const int R = 2;\n#define D (2 * R)\n__device__ float f(const float *p) { return p[D]; }",
    ),
    "helper's call over a hidden name": (
        "int w = 1; y[i] = f(x) * w + x[i];",
        "__device__ int w(int k) { return 2 * k; }\n__device__ float f(const float *p) { return p[w(3)]; }",
    ),
    "macro over a template parameter": (
        "y[i] = f(x[i]);",
        "#define ONE T(1)\ntemplate <class T> __device__ T f(T v) { return v + ONE; }",
    ),
    "macro over a local type": ("typedef float real; y[i] = x[i] + ONE;", "#define ONE real(1)"),
    "size of an element": ("y[i] = x[i] * BYTES;", "#define BYTES sizeof(x[0])"),
    "nvcc's own macros": (
        "\n#if defined(__NVCC__) && __CUDACC_VER_MAJOR__ >= 9 && CUDART_VERSION > 9000\n"
        "y[i] = x[i];\n#else\ny[i] = 7;\n#endif\n",
        "",
    ),
    "branches on any GPU": (
        "\n#if __CUDA_ARCH__ >= 350\ny[i] = __ldg(x + i);\n#elif 1\ny[i] = 7;\n#endif\n",
        "",
    ),
    "calls that double at each level": (
        "y[i] = f12(x[i]);",
        "__device__ float f0(float v) { return v / 4096; }\n"
        + "".join(f"__device__ float f{k + 1}(float v) {{ return f{k}(v) + f{k}(v); }}\n" for k in range(12)),
    ),
    "negative offset, unsigned": (
        "int m = -1; unsigned u = i, s = u + n / 203 * m * 2u; y[u] = s >= n ? 0 : x[s];",
        "",
    ),
    "negative choice, unsigned": (
        "unsigned u = i, d = n > 0 ? -3 : 1u; if (x[u] < 2 && u + d < n) y[u] = x[u + d];",
        "",
    ),
    "complement, unsigned": ("unsigned u = i; size_t s = u + ~2u; if (s < n) y[u] = x[s];", ""),
    "definitions by compiler": (
        "y[i] = ID(x[i]);",
        "#if __GNUC__ >= 5\n#define ID(v) (v)\n#else\n#define ID(v) v\n#endif",
    ),
    "comma": ("int a, b; for (a = 0, b = 3; a < b; ++a, --b) y[i] += x[i];", ""),
    "effects behind &&": ("int k = 0; if (x[i] > 0 && ++k) y[i] = k; else y[i] = k - 1;", ""),
    "effects in ?:": ("int k = 1; y[i] = x[i] > 0 ? k++ : k--; y[i] += k;", ""),
    "integer times float": ("int k = 7; k *= 0.5f; y[i] = x[i] * k;", ""),
    "small integers": ("unsigned char c = i; c += 200; short s = -c; y[i] = x[i] + s / 64;", ""),
    "unsigned wrap": ("unsigned u = i - 3; y[i] = u < 5 ? x[u] : 2;", ""),
    "unsigned wrap, widened": ("size_t u = unsigned(i) - 3; if (u < n) y[i] = x[u];", ""),
    "unsigned wrap, masked": ("unsigned u = i; if (x[i] != 7 && u > 0) y[i] = x[u - 1];", ""),
    "hash": ("unsigned h = i * 2654435761u; int s = h; y[i] = s > 0 ? x[i] : -x[h % n];", ""),
    "precedence": ("y[i] = x[i] - (x[0] - 1) / (2 * (3 - -x[1])) - -(-x[2]);", ""),
    "pointer walk": ("const float *p = x + i; for (int k = 0; k < 3 && i + k < n; ++k) y[i] += *p++;", ""),
    "pointer choice": ("const float *p = i % 3 ? x : y; y[i] = p[i] * 2;", ""),
    "null test": ("const float *p = n < 0 ? x : nullptr; y[i] = p ? p[i] : x[i] + 1;", ""),
    "changed parameter": ("x += i; y += i; *y = *x * 3;", ""),
    "reference": ("float &out = y[i]; out = x[i]; out += 1;", ""),
    "auto and braces": ("auto v{x[i]}; const auto k = 2; y[i] = v * k;", ""),
    "shadowing": ("float v = x[i]; { float w = v; float v = w + 1; y[i] = v; } y[i] += v;", ""),
    "generated names": (
        "float lane = x[i], first = 2, threads = 3, result = 4; y[i] = lane * first + threads + result;",
        "",
    ),
    "macros with generated names": ("y[i] = x[i] * lane + first;", "#define lane 3\n#define first 2"),
    "table": ("const float w[2][2] = {{1, 2}, {3, 4}}; y[i] = x[i] * w[i & 1][i / 2 & 1];", ""),
    "own array": ("float w[4]; for (int k = 0; k < 4; ++k) w[k] = x[i] * k; y[i] = w[i & 3];", ""),
    "sincos": ("float s, c; sincosf(x[i], &s, &c); y[i] = s + 2 * c;", ""),
    "ldg": ("y[i] = __ldg(&x[i]) + __ldg(x + n - 1 - i);", ""),
    "std maths": (
        "y[i] = std::exp(x[i]) + std::fabs(x[i]) + pow(x[i], 2) + float(M_PI);",
        "#include <cmath>",
    ),
    "infinity": (
        "y[i] = fmaxf(x[i], -INFINITY) + fminf(x[i], FLT_MAX);",
        "#include <cfloat>\n#include <cmath>",
    ),
    "constants": (
        "y[i] = x[i] * a::GAIN + B + warpSize;",
        "namespace a { constexpr float GAIN = 3; }\nenum { B = 2 };",
    ),
    "hidden global": (
        "float gain = 2; y[i] = scaled(x, i) * gain;",
        "const float gain = 5;\n__device__ float scaled(const float *p, int k) { return p[k] * gain; }",
    ),
    "default argument": (
        "y[i] = f(x[i]) + f(x[i], 1);",
        "__device__ float f(float v, float s = 3) { return v * s; }",
    ),
    "template helper": (
        "y[i] = sq(x[i]) + sq<float>(2);",
        "template <class T> __device__ T sq(T v) { return v * v; }",
    ),
    "helper declared first": (
        "y[i] = f(x[i]);",
        "__device__ float g(float);\n__device__ float f(float v) { return g(v); }\n"
        "__device__ float g(float v) { return v + 1; }",
    ),
    "helper with coordinates": (
        "y[me()] = x[i];",
        "__device__ int me() { return blockIdx.x * blockDim.x + threadIdx.x; }",
    ),
    "helper that stores": (
        "y[i] = 1; float v = bump(y, i) + bump(y, i); y[i] += v * x[i];",
        "__device__ float bump(float *p, int k) { p[k] += 1; return p[k]; }",
    ),
    "argument changed by the callee": (
        "float v = x[i]; twice(v, v); y[i] = v;",
        "__device__ void twice(float &to, float by) { to += by; to += by; }",
    ),
    "loose macro": ("y[i] = x[i] * 2 * M + (i < M);", "#define N 4\n#define M N+1"),
    "operator in a macro": ("y[i] = TWICE -x[i] PLUS1;", "#define TWICE 2 *\n#define PLUS1 + 1"),
    "statement macro": ("SET(y[i], x[i] + 1);", "#define SET(to, from) do { to = (from); } while (0)"),
    "loop macro": ("EACH(k, 3) y[i] += x[i] * k;", "#define EACH(k, n) for (int k = 0; k < (n); ++k)"),
    "macro that is undefined": ("\n#define S 3\ny[i] = x[i] * S;\n#undef S\n", ""),
    "min and max macros": (
        "y[i] = max(min(x[i], 0.5f), 0.0f);",
        "#define min(a, b) ((a) < (b) ? (a) : (b))\n#define max(a, b) ((a) > (b) ? (a) : (b))",
    ),
    "own half": ("y[i] = half(x[i]);", "__device__ float half(float v) { return v / 2; }"),
    "typedefs": (
        "real v = x[i]; pointer p = y; p[(wide)i] = v;",
        "typedef float real, *pointer;\nusing wide = long;",
    ),
    "atomic": ("atomicAdd(&y[i % 4], fabsf(x[i]));", ""),
    "return in a loop": (
        "for (int k = 0; k < 4; ++k) { if (x[i] * k > 1) return; y[i] = k; } y[i] = -1;",
        "",
    ),
    "loop without a test": ("for (int k = 0;; ++k) { if (k > i % 3) break; y[i] += x[i]; }", ""),
}


@pytest.mark.sampled
@pytest.mark.parametrize("arith", ["auto", "half"])
@pytest.mark.parametrize("case", BODIES)
def test_converted_code_computes_the_same(case, arith):
    body, above = BODIES[case]
    result = convert(elementwise(body, above=above), pack="always", arith=arith)
    assert entry(result)["status"] == "converted", entry(result)["reason"]
    n = 203
    arguments = blocks(n, 64), 64, uniform(n), uniform(n, seed=1), n
    (_, expected), (_, actual) = run(original(result), *arguments), run(result, *arguments)
    assert relative_l2(actual, expected) < 2e-3
    np.testing.assert_allclose(actual, expected, atol=4e-3 * np.abs(expected).max())


REFUSALS = {
    "choose one with --arch": (
        "\n#if __CUDA_ARCH__ >= 900\ny[i] = x[i];\n#endif\n",
        "",
        "unsupported",
    ),
    "only nvcc can decide": (
        "\n#if __GNUC__ >= 5\ny[i] = x[i];\n#else\ny[i] = 1;\n#endif\n",
        "",
        "unsupported",
    ),
    "assert with side effects": ("assert((y[i] = x[i]) > 0);", "#include <cassert>", "unsupported"),
    "static": ("static float v; v = x[i]; y[i] = v;", "", "unsupported"),
    "nested more than": ("y[i] = x[i]" + " + x[i]" * 500 + ";", "", "unsupported"),
    "undeclared identifier 'LIMIT'": (
        "for (int k = 0; k < LIMIT; ++k) y[i] += x[k];",
        "",
        "does-not-compile",
    ),
    "unknown type name": (
        "y[i] = 1; y[i] += f(x[i]);",
        "__device__ float f(real v) { return v; }",
        "does-not-compile",
    ),
    "expected expression": ("y[i] = x[i] +;", "", "does-not-compile"),
    "no float buffer": ("", "", "nothing-to-narrow"),
    "k_half is taken": ("y[i] = x[i];", "int k_half;", "name-taken"),
    "macro load": ("y[i] = x[i];", "#define load(p) (*(p))", "name-taken"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_kept_kernel_says_why_and_its_neighbour_converts(cause):
    body, above, name = REFUSALS[cause]
    neighbour = "__global__ void good(float *y) { y[threadIdx.x] = 1; }\n"
    result = convert(elementwise(body, above=above) + neighbour)
    assert entry(result, "k")["status"] == "kept"
    assert cause in entry(result, "k")["reason"]
    assert name in names(result)
    assert entry(result, "good")["status"] == "converted"
    assert "void k_half" not in result.source


def test_namespaces_linkage_and_bounds_carry_over():
    source = f"""
        namespace outer {{ namespace {{
          static __global__ void inner(float *y, int n) {{ {INDEX} if (i < n) y[i] *= 2; }}
        }} }}
        extern "C" __global__ void __launch_bounds__(128) plain(float *__restrict__ y, int) {{
          {INDEX} y[i] = 1;
        }}
    """
    result = convert(source, check=True)
    assert [kernel["validation"]["status"] for kernel in result.report["kernels"]] == ["passed", "passed"]
    assert "static __global__ void inner_half(" in result.source
    assert (
        'extern "C" __global__ void __launch_bounds__(128) plain_half(__half *__restrict__ y' in result.source
    )


def test_constant_memory_is_filled_for_validation():
    above = "__constant__ float weights[3];\n__constant__ int taps;"
    result = convert(
        elementwise("for (int k = 0; k < min(taps, 3); ++k) y[i] += weights[k] * x[i];", above=above),
        check=True,
    )
    assert entry(result)["validation"]["status"] == "passed"
    assert entry(result)["validation"]["error"] > 1e-5  # Zero weights would give none.


def test_launches_that_only_nvcc_reads_do_not_stop_the_file():
    result = convert(SAXPY + "void host(float *x) { saxpy << <1, 1 >> > (1, 2, x, x); }\n")
    assert entry(result)["status"] == "converted"


def test_the_language_standard_reaches_validation():
    source = elementwise("y[i] = x[i] * gain();", above="__device__ consteval float gain() { return 2; }")
    assert entry(convert(source, check=True, extra_args=["-std=c++20"]))["validation"]["status"] == "passed"


def test_linkage_and_bounds_may_come_from_macros():
    above = '#define API extern "C"\n#define BOUNDS(n) __launch_bounds__(n)\nAPI '
    source = above + SAXPY.replace("void", "void BOUNDS(256)")
    assert 'extern "C" __global__ void BOUNDS(256) saxpy_half(' in convert(source).source


def test_a_definition_that_would_change_a_helper_keeps_the_kernel():
    assert "the macro Width" in entry(convert(SAXPY, defines={"Width": 2}))["reason"]
    assert entry(convert("#define Width 2\n" + SAXPY, check=True))["validation"]["status"] == "passed"


def test_a_kernel_that_reads_a_managed_variable_is_validated():
    source = "__managed__ float gain;\n__global__ void scale(float *x) { x[threadIdx.x] *= gain; }\n"
    (kernel,) = halfconv.convert(source, device="cpu").report["kernels"]
    assert kernel["validation"]["status"] == "passed"
