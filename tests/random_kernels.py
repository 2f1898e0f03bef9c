"""Writes random race-free kernels.

Each thread stores only to its own elements of `y` and `z`. In an exact kernel every value is a small
integer, so that every format and every order of rounding must give the original's bits.
"""

import random

MARGIN = 16  # Elements of `x` before index 0 and after index n.

PRELUDE = """\
#define AT(k) ((k) + 16)
#define ROW 24
__device__ float limit(float v) { return fminf(fmaxf(v, -20.0f), 20.0f); }
__device__ float fold(float v, int k) {
  if (v > 9) return v - 9;
  for (int j = 0; j < k % 3; ++j) {
    if (v < -5) return -v;
    v -= 1;
  }
  return v;
}
__device__ int wrap(int k, int n) { return (k % n + n) % n; }
__device__ float peek(const float *from, int k, int n) {
  if (k < 0 || k >= n) return 0;
  return from[AT(k)];
}
__device__ void order(float &low, float *high) {
  if (low <= *high) return;
  float spare = low;
  low = *high;
  *high = spare;
}
"""


class Writer:
    def __init__(self, seed, exact):
        self.random, self.exact = random.Random(seed), exact
        self.floats, self.integers, self.counters, self.serial = ["u", "v"], ["p"], [], 0

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def small(self):
        return self.random.randint(0, 9)

    def integer(self, depth=1):
        leaves = ("(int)i", "(int)i", "m", "n", str(self.small()), "keys[i]", *self.integers, *self.counters)
        if depth == 0:
            return self.pick(*leaves)
        inner = self.integer(depth - 1)
        return self.pick(
            inner,
            inner,
            f"({inner} {self.pick('+', '-')} {self.integer(0)})",
            f"({inner} {self.pick('%', '/', '&', '*')} {self.small() + 1})",
            f"min({inner}, {self.integer(0)})",
            "(int)threadIdx.x" if self.random.random() < 0.2 else inner,
        )

    def element(self):
        return self.pick(
            "x[AT(i)]",
            "x[AT(i)]",
            f"x[AT(i) {self.pick('+', '-')} {self.small()}]",
            f"x[AT(i) + {self.pick('m', *self.counters)}]",
            f"x[AT(wrap({self.integer()}, n))]",
            "x[AT(n - 1 - i)]",
            f"x[{self.pick('m', '3', *self.counters)}]",
            f"peek(x, (int)i + {self.integer(0)} - 4, n)",
            f"(i >= {self.small()} ? x[AT(i) - 1] : 2.0f)",
            "(i + (m - 3) * 1u < n ? x[i + (m - 3) * 1u] : 1.0f)",
            "y[i]",
            "z[i]",
            "*mine",
        )

    def leaf(self):
        constant = f"{self.small()}.0f" if self.exact else f"{self.random.uniform(0, 3):.3f}f"
        return self.pick(self.element, self.element, *self.floats, constant, "a")

    def value(self):
        a, b, c = self.leaf(), self.leaf(), self.leaf()
        choices = [a, f"{a} + {b}", f"{a} - {b}", f"{a} * {b} + {c}", f"{c} - {a} * {b}", f"-{a} * 2.0"]
        choices += [f"fmaxf({a}, {b})", f"fabsf({a})", f"({self.condition(0)} ? {a} : {b} + {c})"]
        choices += [f"fold({a}, m + 4)", f"{a} + ({self.integer()} & 7)"]
        if not self.exact:
            function = self.pick("expf", "sinf", "cosf", "exp2f", "floorf", "tanhf", "rintf")
            choices += [f"{function}({a})", f"{a} / ({b} + 0.3f)", f"sqrtf({a})", f"logf({a}) * {b}"] * 2
        value = self.pick(*choices)
        if value == a:
            return value
        return self.pick(f"limit({value})", f"fminf(fmaxf({value}, -20.0f), 20.0f)")

    def condition(self, depth=1):
        compare = self.pick("<", "<=", ">", ">=", "==", "!=")
        simple = self.pick(
            lambda: f"{self.leaf()} {self.pick('<', '>=', '!=')} {self.pick('0.0f', '3.0f', self.element)}",
            f"i {compare} {self.pick('m', 'n - 9', '40', 'n / 2')}",
            f"i - {self.small()} {compare} {self.pick('50', 'n - 20')}",
            f"{self.integer()} {compare} {self.integer(0)}",
            f"i + (m - 3) * 2u {compare} {self.pick('7', 'n')}",
            f"m {compare} 2",
        )
        if depth == 0 or self.random.random() < 0.6:
            return simple
        return self.pick(f"!({simple})", f"({simple} {self.pick('&&', '||')} {self.condition(0)})")

    def block(self, depth, in_loop):
        floats = list(self.floats)
        lines = [self.statement(depth, in_loop) for _ in range(self.random.randint(1, 3))]
        self.floats = floats
        return "{\n" + "\n".join(lines) + "\n}"

    def statement(self, depth, in_loop):
        variable, cell = self.pick(*self.floats), self.pick("y[i]", "z[i]", "*mine")
        choices = [
            lambda: f"{variable} = {self.value()};",
            lambda: f"{cell} = {self.value()};",
            lambda: f"{cell} = {self.value()};",
            lambda: f"{cell} = limit({cell} + {self.leaf()});",
            lambda: f"p = {self.integer()} % 50;",
            lambda: f"p{self.pick('++', '--')};",
            self.declaration,
            lambda: "order(u, &v);",
            lambda: f"if ({self.condition()}) {self.pick('return', *['break', 'continue'] * 2 * in_loop)};",
        ]
        if depth:
            choices += [lambda: self.branch(depth - 1, in_loop)] * 3 + [lambda: self.loop(depth - 1)] * 2
        return self.pick(*choices)

    def declaration(self):
        self.serial += 1
        text = f"float t{self.serial} = {self.value()};"
        self.floats.append(f"t{self.serial}")
        return text

    def branch(self, depth, in_loop):
        text = f"if ({self.condition()}) {self.block(depth, in_loop)}"
        return text + f" else {self.block(depth, in_loop)}" if self.random.random() < 0.5 else text

    def loop(self, depth):
        self.serial += 1
        k, bound = f"k{self.serial}", self.pick("3", "m", "m", "keys[i]", "(int)i % 4", "min(n - (int)i, 3)")
        self.counters.append(k)
        body = self.block(depth, True)
        self.counters.pop()
        return self.pick(
            f"for (int {k} = 0; {k} < {bound}; ++{k}) {body}",
            f"for (int {k} = 0; {k} < {bound}; ++{k}) {body}",
            f"{{ int {k}; for ({k} = {bound}; {k} > 0; {k} -= 2) {body} p += {k}; }}",
            f"{{ int {k} = 0; while ({k}++ < {bound}) {body} }}",
            f"{{ int {k} = 0; do {{ ++{k}; {body} }} while ({k} < {bound}); }}",
        )

    def kernel(self):
        type_ = self.pick("int", "int", "unsigned", "size_t")
        position = self.pick("blockIdx.x * blockDim.x + threadIdx.x", "threadIdx.x + blockDim.x * blockIdx.x")
        work = "\n".join(self.statement(2, False) for _ in range(self.random.randint(2, 4)))
        work = (
            f"float u = a - 1, v = x[AT(i)], *mine = z + i;\nint p = 0;\n{work}\n"
            f"y[i] = limit(u + v + (p & 3));"
        )
        body = self.pick(
            f"{type_} i = {position};\nif (i >= n) return;\n{work}",
            f"{type_} i = {position};\nif (i < n) {{\n{work}\n}}",
            f"for ({type_} i = {position}; i < n; i += gridDim.x * blockDim.x) {{\n{work}\n}}",
            f"{type_} i = {position};\nwhile (i < n) {{\n{work}\ni += blockDim.x * gridDim.x;\n}}",
            f"int j = {position}, i = blockIdx.y * ROW + j;\nif (j < ROW && i < n) {{\n{work}\n}}",
        )
        width = self.pick(2, 4, 8, 8)
        signature = "k(const float *x, float *y, float *z, const int *keys, float a, int m, int n)"
        return f"{PRELUDE}#pragma halfconv width({width})\n__global__ void {signature} {{\n{body}\n}}\n"


def random_kernel(seed, exact):
    return Writer(seed, exact).kernel()
