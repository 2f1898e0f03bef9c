"""Statements that the IR has no node for must do what the original does, bit for bit."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from harness import blocks, convert, elementwise, entry, original, run, uniform

from halfconv.frontend.program import Program
from halfconv.ir import nodes as ir
from halfconv.ir.exits import without_breaks
from halfconv.ir.traverse import contains, find

COUNT = 203
HELPERS = """
#define STEPS 3
#define UNTIL(test) for (;;) if (test) break; else
#define CLAMP(v) do { if (v < 0) { v = 0; break; } if (v < 0.5f) continue; v = 1; } while (0)
#define ADD(sum, a, b) asm("add.rn.f32 %0, %1, %2;" : "=f"(sum) : "f"(a), "f"(b))
enum Mode { Plain, Doubled, Negated };
enum class Side : char { Left, Right };
__constant__ float weights[STEPS] = {0.5f, 0.25f, 2};
__device__ float by_mode(Mode mode, const float *x) {
  switch (mode) {
    case Doubled: return 2 * *x;
    case Negated: return -*x;
    default: break;
  }
  return *x;
}
template <int N> __device__ float power(const float *x) {
  if constexpr (N == 0) return 1;
  else return *x * power<N - 1>(x);
}
template <int N> __device__ float first_positive(const float *x) {
  int k = 0;
#pragma unroll N
  for (; k < N; k++) if (x[k] > 0) goto found;
  return 0;
found:
  return x[k];
}
__device__ float unrolled(const float *x) {
  float sum = 0;
#pragma unroll 2
  for (int k = 0; k < 4; k++) sum += x[k];
  return sum;
}
"""
BODIES = {
    "switch": "switch (i % 5) { case 0: v = 1; break; case 1: case 3: { v += 2; break; } default: v = -v; }",
    "fall_through": "switch (i % 6) { case 0: v += 1; case 1: v += 2; if (i & 8) break; case 2: v += 4;"
    " break; case 4: v += 8; [[fallthrough]]; case 5: v += 16; }",
    "default_between": "switch (i % 7) { case 0: v += 1; default: v += 2; case 1: v += 4; break;"
    " case 2: v = 0; }",
    "default_first": "switch (i % 4) { default: v = 3; break; case 0: break; case 1: return; }",
    "no_case": "switch (i) {} switch (i) default: v += 1; switch (i % 3) { v = 9; case 1: v += 1; }",
    "switch_in_loop": "for (int k = 0; k < 5; k++) { switch ((i + k) % 4) { case 0: continue; case 1: break;"
    " case 2: for (;;) { v += 1; break; } default: v += k; } v += 0.5f; }",
    "changing_selector": "int k = i % 3; switch (k) { case 0: k = 2; case 1: v += 1; k = 0; case 2: v += k; }"
    " switch (k++) { case 0: v += k; }",
    "declared_in_case": "switch (int k = i % 3) { float t; case 0: int u; t = 1; u = 2; v += t + u; break;"
    " default: t = k; u = 5; float w = t * u; v += w; }",
    "nested_switch": "switch (i & 1) { case 0: switch (i & 6) { case 2: v = 1; break; default: v = 2; }"
    " v += 4; break; case 1: v = 7; }",
    "enumerations": "v = by_mode(Mode(i % 3), x + i); switch (Side(i & 1)) { case Side::Left: v += 1; }"
    " switch (char(i)) { case 'a': v += 2; }",
    "forward": "if (i % 3 == 0) goto second; if (i % 3 == 1) goto third; v += 1; second: v += 2;"
    " third: v += 4;",
    "out_of_loops": "for (int a = 0; a < 4; a++) for (int b = 0; b < 4; b++) { if (a * b > i % 11) goto out;"
    " v += 1; } v = -v; out:;",
    "backward": "int k = 0; again: const float t = v + 1; v = t; if (++k < i % 5) goto again; v += t;",
    "rotated": "int k = i % 4; goto test; top: v += k; k--; test: if (k > 0) goto top;",
    "backward_in_loop": "for (int a = 0; a < 4; a++) { int k = 0; retry: k++; if (a + k == i % 7) break;"
    " if (k == i % 5) continue; while (k < 3) { v += 1; goto retry; } v += 8; }",
    "declared_between": "if (i & 1) goto set; float t; v += 1; set: t = 2; v *= t;",
    "goto_in_helper": "v = first_positive<3>(x + i) + first_positive<2>(x + i + 1);",
    "goto_out_of_switch": "switch (i % 3) { case 0: goto skip; case 1: v += 1; } v += 2; skip: v += 4;",
    "if_headers": "if (int k = i % 3) v += k; else v -= k + 1; if (float t = v * 2; t > 1) v = t;"
    " int k = i; if (k++; k % 2) v += k; if (k += 2; int r = k % 3) v += r; if (; k > 9) v += 1;",
    "if_constexpr": "v = power<3>(x + i); if constexpr (STEPS > 2) v += 1; else v = 0;",
    "range_for": "float t[STEPS] = {v, 1, 2}; for (auto &e : t) e *= 2; for (float e : t) { e += 1; v += e; }"
    " for (const float &w : weights) { if (w > 1) break; v += w; }",
    "range_for_rows": "float t[2][2] = {{v, 1}, {2, 3}}; for (int e : t[i & 1]) v += e;",
    "range_for_structs": "float2 t[2] = {{v, 1}, {2, 3}}; for (auto &e : t) e.x += e.y;"
    " float u[2][2] = {{v, 1}, {2, 3}}; for (auto &row : u) for (float e : row) v += e;"
    " for (auto [a, b] : t) v += a * b;",
    "loop_declarations": "int k = i % 5; while (int left = k--) { if (left == 2) continue; v += left; }"
    " for (int a = 0; int d = i % 4 - a; a += d > 0) { if (d == 1) continue; v += d; }",
    "continue_with_effects": "int k = 0; do { if (k == 1) continue; v += 1; } while (k++ < i % 4);"
    " for (int a = 0; a < 4; v += by_mode(Doubled, x + a++)) { if (a == i % 4) continue; v += 1; }",
    "macros": "UNTIL(v > 2) v += 1; v -= 2.5f; CLAMP(v); v += unrolled(x + i);",
    "assembly": 'ADD(v, v, x[i + 1]); ADD(y[i], v, 1.f); v = y[i]; int k = i; asm("{ .reg .u32 t;\\n\\t"'
    ' "shl.b32 t, %0, %1; add.u32 %0, %0, t; }" : "+r"(k) : "n"(STEPS)); v += k;',
    "special_register": 'unsigned lane; asm("mov.u32 %0, %%laneid;" : "=r"(lane)); v += lane;'
    ' asm volatile("" ::: "memory");',
    "clang_is_stricter": 'unsigned lane; asm("mov.u32 %0, %laneid;" : "=r"(lane));\n#pragma unroll\n'
    "switch (lane & 1) { case 0: int k = 2; v += k; break; case 1: v += lane; }",
}


def named(name, body):
    return elementwise(f"float v = x[i];\n  {body}\n  y[i] = v;").replace("void k(", f"void {name}_kernel(")


def unchanged(source):
    return convert(source, storage="float", arith="float", pack="never")


def assert_same(result, name):
    assert entry(result, name)["status"] == "converted", entry(result, name)["reason"]
    arguments = (blocks(COUNT, 48), 48, uniform(COUNT + 8), np.full(COUNT, 99, np.float32), COUNT)
    expected, actual = (run(one, *arguments, name=name)[1] for one in (original(result), result))
    assert actual.tobytes() == expected.tobytes()


@cache
def statements():
    return unchanged(HELPERS + "".join(named(*case) for case in BODIES.items()))


def lowered(source):
    (kernel,) = Program("k.cu", source.encode(), "sm_80").kernels
    return kernel.function


@pytest.mark.parametrize("name", BODIES)
def test_it_does_what_the_original_does(name):
    assert_same(statements(), f"{name}_kernel")


def test_it_reads_as_structured_code():
    added = statements().source.split("void switch_kernel_half")[1]
    assert "} else if (selector == 1 || selector == 3) {" in added
    assert "position < STEPS" in added
    assert "#pragma unroll 2" in added
    assert "#pragma unroll N" not in added


def test_statement_expressions():
    """NVRTC does not read the original, so the converted kernel runs alone."""
    above = "#define SQUARE(value) ({ float once = (value); once * once; })"
    body = "float v = x[i]; ({ v += 1; }); y[i] = i & 1 ? SQUARE(v++) : SQUARE(SQUARE(v)); y[i] += v;"
    x = np.arange(8, dtype=np.float32)
    added = unchanged(elementwise(body, above=above)).source.split("void k_half")[1].split("\n}\n")[0]
    _, y = run(original(unchanged(f"__global__ void k{added}}}")), 1, 8, x, np.zeros(8, np.float32), 8)
    assert (y == np.where(x % 2, (x + 1) ** 2 + x + 2, (x + 1) ** 4 + x + 1)).all()


class Tangle:
    """Random jumps. Each spends fuel, so the kernel ends, and `h` records the path that it took."""

    def __init__(self, seed):
        self.random, self.labels = random.Random(seed), 0

    def test(self):
        return f"(h >> {self.random.randrange(8)}) % {self.random.randint(2, 3)} == 0"

    def block(self, depth, labels, exits):
        own = [f"label{self.labels + count}" for count in range(self.random.randint(0, 3))]
        self.labels += len(own)
        parts = [self.statement(depth, labels + own, exits) for _ in range(self.random.randint(2, 5))]
        for label in own:
            parts.insert(self.random.randint(0, len(parts)), f"{label}:;")
        return "{ " + " ".join(parts) + " }"

    def statement(self, depth, labels, exits):
        step = f"h = h * 31 + {self.random.randrange(100)};"
        jumps = [f"goto {label};" for label in labels] + exits
        match self.random.randrange(8 if depth else 4):
            case 0 | 1 if jumps:
                return f"if (fuel-- > 0 && {self.test()}) {self.random.choice(jumps)} {step}"
            case 2 if jumps:
                return f"if (fuel-- > 0) {self.random.choice(jumps)}"
            case 4:
                return f"if ({self.test()}) {self.block(depth - 1, labels, exits)} else {step}"
            case 5:
                return f"for (int k = 0; k < 2; k++) {self.block(depth - 1, labels, ['break;', 'continue;'])}"
            case 6:
                cases = self.random.sample(["case 0:", "case 1:", "case 2: case 3:", "default:"], 3)
                bodies = (self.statement(depth - 1, labels, [*exits, "break;"]) for _ in cases)
                ends = (self.random.choice(["", "break;"]) for _ in cases)
                return (
                    f"switch (h % 5) {{ {' '.join(map(' '.join, zip(cases, bodies, ends, strict=True)))} }}"
                )
        return step


@pytest.mark.slow
def test_random_jumps():
    seeds = range(24)
    bodies = (
        f"unsigned h = i; int fuel = 12; {Tangle(seed).block(2, [], [])} v = h % 65521;" for seed in seeds
    )
    result = unchanged(
        "".join(named(f"tangle{seed}", body) for seed, body in zip(seeds, bodies, strict=True))
    )
    for seed in seeds:
        assert_same(result, f"tangle{seed}_kernel")


REFUSALS = {
    "goto inside jumps into a block": "if (i & 1) goto inside; if (i & 2) { inside: v = 1; }",
    "goto same jumps into a block": "[&] { goto same; { same: v = 1; } }(); same:;",
    "switch jumps into a block": "switch (i & 1) { case 0: if (v > 0) { case 1: v = 1; } }",
    "a switch with an initialiser": "switch (v += 1; i) { case 0: v = 0; }",
    "across the declaration of t": "again: float t[2] = {v, 1}; if (v++ < 2) goto again; v = t[i & 1];",
    "a jump in a loop's header": "for (v = 0; true; ({ if (v > 1) goto out; })) v += 1; out:;",
}


def test_refusals():
    result = unchanged(
        "".join(named(f"refused{count}", body) for count, body in enumerate(REFUSALS.values()))
    )
    for reason, kernel in zip(REFUSALS, result.report["kernels"], strict=True):
        assert kernel["status"] == "kept"
        assert reason in kernel["reason"]


def test_only_plain_arithmetic_may_run_in_another_thread():
    cases = {
        'asm("rcp.approx.f32 %0, %1;" : "=f"(v) : "f"(v));': "own",
        'asm("{ .reg .pred p; setp.gt.f32 p, %0, 0f00000000; @p neg.f32 %0, %0; }" : "+f"(v));': "own",
        'asm volatile("rcp.approx.f32 %0, %1;" : "=f"(v) : "f"(v));': "any",
        'asm("mov.u32 %0, %%laneid;" : "=r"(i));': "any",
        'asm("ld.global.f32 %0, [%1];" : "=f"(v) : "l"(x));': "any",
        'asm("add.cc.u32 %0, %0, 1;" : "+r"(i));': "any",
        'asm("mov.u32 %0, declared_elsewhere;" : "=r"(i));': "any",
        'asm("shfl.sync.bfly.b32 %0, %0, 1, 31, -1;" : "+r"(i));': "any",
    }
    function = lowered(named("k", "\n".join(cases)))
    assert [node.effects for node in find(function.body, ir.Foreign)] == list(cases.values())


@pytest.mark.parametrize(
    "loop",
    [
        "int k; for (k = 0; k < 6; k++) { if (k == i % 9) break; if (k & 1) continue; v += 1; } v += 8 * k;",
        "for (int k = 0; k < 6; k++) { for (int j = 0; ; j++) if (j == k) break;"
        " if (k == i % 9) break; v += k; }",
        "int k = 0; do { if (k == i % 4) break; k++; v += 1; } while (k < 3);",
    ],
)
def test_a_flag_can_stand_for_breaks(loop, monkeypatch):
    lower = Program.function

    def flagged(program, definition):
        function = lower(program, definition)
        parts = (without_breaks(one) if isinstance(one, ir.Loop) else (one,) for one in function.body)
        body = tuple(stmt for part in parts for stmt in part)
        (outer,) = (stmt for stmt in body if isinstance(stmt, ir.Loop))
        assert not contains(outer.body, ir.Break, ir.Continue, into_loops=False)
        return replace(function, body=body)

    monkeypatch.setattr(Program, "function", flagged)
    result = unchanged(named("k", loop))
    assert "stopped" in result.source
    assert_same(result, "k_kernel")
