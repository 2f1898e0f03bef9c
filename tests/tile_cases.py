"""Kernels for the tiles, each over buffers A, B and C and sizes m, n and p."""

from typing import NamedTuple

from harness import blocks, uniform

X = "blockIdx.x * blockDim.x + threadIdx.x"
Y = "blockIdx.y * blockDim.y + threadIdx.y"
ROWS = f"int i = {X};\n  if (i >= m) return;"
CELLS = f"int j = {X}, i = {Y};\n  if (i >= m || j >= n) return;"


class Case(NamedTuple):
    body: str
    sizes: str  # Of A, B and C, with not an element to spare.
    threads: str  # Along each axis.
    gain: float = 3  # In sectors, at least.

    @property
    def source(self):
        head = "__global__ void kernel(const float *A, const float *B, float *C, int m, int n, int p)"
        return f"{head} {{\n  {self.body}\n}}\n"

    def launch(self, m, n, p, block=None, cover=1.0):
        sizes, threads = (eval(f"[{text}]", {"m": m, "n": n, "p": p}) for text in (self.sizes, self.threads))
        block = block or [(256,), (32, 8), (16, 8, 2)][len(threads) - 1]
        grid = [max(blocks(int(count * cover), size), 1) for count, size in zip(threads, block, strict=True)]
        arrays = [uniform(max(size, 0), seed=seed) for seed, size in enumerate(sizes)]
        return grid, block, *arrays, m, n, p


def product(a, b, head=CELLS, loop="for (int k = 0; k < p; k++)", threads="n, m", **more):
    body = f"{head}\n  float sum = 0;\n  {loop} sum += A[{a}] * B[{b}];\n  C[i * n + j] = sum;"
    return Case(body, "m * p, p * n, m * n", threads, **more)


def rows(body, sizes="m * n, n, m", head=ROWS, **more):
    return Case(f"{head}\n  {body}", sizes, "m", **more)


CASES = {
    "product": product("i * p + k", "k * n + j"),
    "product_tn": product("k * m + i", "k * n + j"),
    "product_nt": product("i * p + k", "j * p + k"),
    "product_tt": product("k * m + i", "j * p + k"),
    "rows_along_x": product(
        "i * p + k", "k * n + j", f"int i = {X}, j = {Y};\n  if (i >= m || j >= n) return;", threads="m, n"
    ),
    "unsigned_down": product(
        "i * p + k - 1",
        "(k - 1) * n + j",
        CELLS.replace("int", "unsigned"),
        "for (unsigned k = p; k > 0; k--)",
    ),
    "size_t": product(
        "i * p + k", "k * n + j", CELLS.replace("int", "size_t"), "for (size_t k = 0; k != p; ++k)"
    ),
    "upper_triangle": product("i * p + k", "j * p + k", CELLS + "\n  if (j < i) return;"),
    "triangular_sum": product(
        "i * p + k", "k * n + j", loop="for (int k = 0; k < min(i + 1, p); k++)", gain=0
    ),
    "triangular_bound": product(
        "i * p + k", "k * n + j", CELLS + "\n  if (i >= p) return;", "for (int k = 0; k <= i; k++)"
    ),
    "every_other": product("i * p + k", "k * n + j", loop="for (int k = 1; k <= p - 1; k += 2)", gain=2),
    "flat_product": product(
        "i * p + k",
        "k * n + j",
        f"int at = {X};\n  if (at >= m * n) return;\n  int i = at / n, j = at - i * n;",
        threads="m * n",
    ),
    "in_memory": Case(
        f"""int j = {X};
  int i = {Y};
  if ((i < m) && (j < m)) {{
    C[i * m + j] *= 0.5f;  // The old value fades.
    int k;
    // Both factors are rows.
    for (k = 0; k < p; k++) {{
      C[i * m + j] += 2 * A[i * p + k] * B[j * p + k] + B[i * p + k] * A[j * p + k];
    }}
  }}""",
        "m * p, m * p, m * m",
        "m, m",
    ),
    "batched": Case(
        f"""{CELLS}
  int b = blockIdx.z * blockDim.z + threadIdx.z;
  if (b >= 3) return;
  A += b * m * p + i * p;
  const float *column = B + b * p * n + j;
  float sum = 0;
  for (int k = 0; k < p; k++, column += n) sum += *A++ * *column;
  C[(b * m + i) * n + j] = sum;""",
        "3 * m * p, 3 * p * n, 3 * m * n",
        "n, m, 3",
    ),
    "matvec": rows("C[i] = 0;\n  for (int j = 0; j < n; j++) C[i] += A[i * n + j] * B[j];", gain=4),
    "columns": rows("C[i] = 0;\n  for (int j = 0; j < n; j++) C[i] += A[j * m + i] * B[j];", gain=1.2),
    "pointer_ends": rows(
        "const float *row = A + i * n;\n  float sum = 0;\n"
        "  for (const float *at = row; at < row + n; ++at) sum += *at;\n  C[i] = sum;"
    ),
    "while": rows(
        "int j = 0;\n  float sum = 0;\n  while (j < n) { sum += A[i * n + j]; j++; }\n  C[i] = sum + j;"
    ),
    "grid_stride": rows(
        f"for (int i = {X}; i < m; i += gridDim.x * blockDim.x) {{\n    float sum = 0;\n"
        "    for (int j = 0; j < n; j++) sum += A[i * n + j] * B[j];\n    C[i] = sum;\n  }",
        head="",
    ),
    "softmax": rows(
        """const float *in = A + i * n;
  float *out = C + i * n;
  float most = -1e4f, sum = 0;
  for (int j = 0; j < n; j++) if (in[j] > most) most = in[j];
  for (int j = 0; j < n; j++) {
    out[j] = expf(in[j] - most);
    sum += out[j];
  }
  for (int j = 0; j < n; j++) out[j] /= sum;""",
        "m * n, 0, m * n",
    ),
    "both_sides_store": rows(
        "for (int j = 1; j < n; j++) if (A[i * n + j] > 0) C[i * n + j] = B[j]; else C[i * n + j] = 1;",
        "m * n, n, m * n",
    ),
    "nearest": rows(
        """float best = 1e4f;
  int nearest = -1, c, d;
  for (c = 0; c < p; c++) {
    float distance = 0;
    for (d = 0; d < n; d++) distance += (A[i * n + d] - B[c * n + d]) * (A[i * n + d] - B[c * n + d]);
    if (distance < best) { best = distance; nearest = c; }
  }
  C[i] = nearest;""",
        "m * n, p * n, m",
    ),
    "bodies": rows(
        """const float own = A[i];
  float pull = 0;
  for (int j = 0; j < m; j++) {
    if (j == i) continue;
    pull += B[j] * (A[j] - own);
  }
  C[i] = pull;""",
        "m, m, m",
    ),
    "either_loop": rows(
        """float sum = 0;
  if (i < p) for (int j = 0; j < n; j++) sum += A[i * n + j];
  else for (int j = n - 1; j >= 0; j--) sum -= A[i * n + j] * B[j];
  C[i] = sum;"""
    ),
    "divided": rows(
        "if (p > 0 && i > 2) {\n    int each = n / p;\n    float sum = 0;\n"
        "    for (int j = 0; j < n; j++) sum += A[i * n + j] * B[j / p] * each;\n    C[i] = sum;\n  }"
    ),
    "tail": rows(
        "float sum = 0;\n  for (int j = i + 1; j < n; j++) sum += A[i * n + j];\n  C[i] = sum;", gain=2
    ),
    "sliding": rows(
        "float sum = 0;\n  for (int k = 0; k < n; k++) sum += A[i + k] * B[k];\n  C[i] = sum;",
        "(m + n - 1) * (m * n > 0), n, m",
    ),
    "sliding_inside": rows(
        """if (i < p || i >= m - p) return;
  float sum = 0;
  for (int k = -p; k <= p; k++) sum += (A + i)[k] * B[k + p];
  C[i] = sum;""",
        "m, 2 * p + 1, m",
    ),
    "sliding_back": rows(
        """float sum = 0;
  for (int k = -n; k <= n; k++) {
    int at = i - k;
    if (at >= 0 && at < m) sum += A[at] * k;
  }
  C[i] = sum;""",
        "m, 0, m",
    ),
    "around": rows(
        "float s = 0;\n  for (int k = i - p; k <= i + p; k++) if (k >= 0 && k < m) s += A[k];\n  C[i] = s;",
        "m, 0, m",
    ),
    "covariance": rows(
        """for (int j = i; j < m; j++) {
    float sum = 0;
    for (int k = 0; k < n; k++) sum += A[k * m + i] * A[k * m + j];
    C[j * m + i] = sum;
  }""",
        "m * n, 0, m * m",
        gain=1.5,
    ),
    "blur": Case(
        f"""{CELLS}
  float sum = 0;
  for (int dy = 0; dy < 3; dy++)
    for (int dx = p - 1; dx >= 0; dx--) sum += A[min(i + dy, m - 1) * n + max(j - dx, 0)] * B[dy * p + dx];
  C[i * n + j] = sum;""",
        "m * n, 3 * p, m * n",
        "n, m",
    ),
    "transpose": Case(f"{CELLS}\n  C[j * m + i] = A[i * n + j];", "m * n, 0, m * n", "n, m"),
    "add_turned": Case(
        f"{CELLS}\n  float a = A[j * m + i];\n  C[i * n + j] += i == j ? a : a * B[j];",
        "m * n, n, m * n",
        "n, m",
        2,
    ),
    "both_ways": Case(
        f"{CELLS}\n  C[i * n + j] = A[i * n + j];\n  C[m * n + j * m + i] = A[i * n + j];",
        "m * n, 0, 2 * m * n",
        "n, m",
        0,
    ),
    "flat_transpose": Case(
        f"int at = {X};\n  if (at < m * n) C[at % n * m + at / n] = A[at];", "m * n, 0, m * n", "m * n"
    ),
}
