"""Kernels with tiles of their author's own, as different people write them, and near misses."""

PRODUCT = "int m, int n, int k, const float *A, const float *B, float *C"
PLACE = """
  int tx = threadIdx.x, ty = threadIdx.y;
  int row = blockIdx.y * TILE + ty, col = blockIdx.x * TILE + tx;
  float sum = 0;
"""
TEXTBOOK = f"""
  __shared__ float a[TILE][TILE], b[TILE][TILE];
  {PLACE}
  for (int t = 0; t < (k + TILE - 1) / TILE; t++) {{
    a[ty][tx] = row < m && t * TILE + tx < k ? A[row * k + t * TILE + tx] : 0.0f;
    b[ty][tx] = col < n && t * TILE + ty < k ? B[(t * TILE + ty) * n + col] : 0.0f;
    __syncthreads();
    for (int i = 0; i < TILE; i++) sum += a[ty][i] * b[i][tx];
    __syncthreads();  // Last.
  }}
  if (row < m && col < n) C[row * n + col] = sum;
"""

# Each is right at any size, in blocks of 16 by 16.
GUARDED = {
    "textbook": TEXTBOOK,
    "branches": f"""
  __shared__ float a[TILE][TILE + 1], b[TILE][TILE + 1];
  {PLACE}
  for (int t = 0; t < ceil(k / (float)TILE); ++t) {{
    if (row < m && (t * TILE + tx) < k) a[tx][ty] = A[row * k + t * TILE + tx];
    else a[tx][ty] = 0.0;
    b[ty][tx] = 0;
    if (k > t * TILE + threadIdx.y && col < n) b[ty][tx] = B[(t * TILE + threadIdx.y) * n + col];
    __syncthreads();
    for (int i = 0; i < TILE; ++i) {{ float left = a[i][ty]; sum = fmaf(left, b[i][tx], sum); }}
    __syncthreads();
  }}
  if (row >= m || col >= n) return;
  C[row * n + col] = sum;
""",
    "dynamic": """
  extern __shared__ float room[];
  const int side = blockDim.x;
  float *a = room, *b = room + side * side;
  unsigned row = blockIdx.y * blockDim.y + threadIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0;
  for (int first = 0; first < k; first += side) {
    __syncthreads();
    int mine = threadIdx.y * side + threadIdx.x;
    if (row < m && first + threadIdx.x < k) a[mine] = A[row * k + first + threadIdx.x];
    if (col < n && first + threadIdx.y < k) b[mine] = B[(first + threadIdx.y) * n + col];
    __syncthreads();
    int left = min(side, k - first);
    for (int i = 0; i < left; i++) sum += a[threadIdx.y * side + i] * b[i * side + threadIdx.x];
  }
  if (row < m && col < n) C[row * n + col] = sum;
""",
    "mixed_sizes": TEXTBOOK.replace("blockIdx.y * TILE", "blockIdx.y * blockDim.y")
    .replace("t * TILE", "t * blockDim.x")
    .replace("< (k + TILE - 1) / TILE", "< k / TILE + (k % TILE != 0)")
    .replace("0.0f", "0.0"),
    "stops_early": TEXTBOOK.replace(" : 0.0f", " : 7.0f").replace(
        "sum += a[ty][i] * b[i][tx];", "{ if (t * TILE + i >= k) break; sum += a[ty][i] * b[i][tx]; }"
    ),
    # These keep their padding, which is not idle.
    "padded_with_ones": TEXTBOOK.replace(" : 0.0f", " : 1.0f"),
    "counts_steps": TEXTBOOK.replace("* b[i][tx];", "* b[i][tx] + 1;"),
}

# Each is right where 16 divides every size.
UNGUARDED = {
    "stepping_indices": """
  int bx = blockIdx.x, by = blockIdx.y, tx = threadIdx.x, ty = threadIdx.y;
  int begin = k * TILE * by, last = begin + k - 1;
  float sum = 0;
  for (int p = begin, q = TILE * bx; p <= last; p += TILE, q += TILE * n) {
    __shared__ float a[TILE][TILE];
    __shared__ float b[TILE][TILE];
    a[ty][tx] = A[p + k * ty + tx];
    b[ty][tx] = B[q + n * ty + tx];
    __syncthreads();
    for (int i = 0; i < TILE; ++i) sum += a[ty][i] * b[i][tx];
    __syncthreads();
  }
  int corner = n * TILE * by + TILE * bx;
  C[corner + n * ty + tx] = sum;
""",
    "flat_block": """
  __shared__ float a[TILE * TILE], b[TILE * TILE];
  const unsigned tid = threadIdx.x, tx = tid % TILE, ty = tid / TILE;
  A += blockIdx.x * TILE * k;
  B += blockIdx.y * TILE;
  C += blockIdx.x * TILE * n + blockIdx.y * TILE;
  float sum = 0;
  for (int t = 0; t < k / TILE; t++) {
    a[tid] = A[ty * k + tx];
    b[ty * TILE + tx] = B[ty * n + tx];
    __syncthreads();
    A += TILE;
    B += TILE * n;
    for (int i = 0; i < TILE; ++i) sum += a[ty * TILE + i] * b[i * TILE + tx];
    __syncthreads();
  }
  C[ty * n + tx] = 2 * sum + C[ty * n + tx];
""",
}

# Each takes blocks of 64, and gives C[0 .. m) from a matrix of m by k, or from vectors.
LINES = {
    "matvec": """
  __shared__ float part[64];
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0;
  for (int first = 0; first < k; first += 64) {
    for (int i = threadIdx.x; i < 64; i += blockDim.x)
      if (first + i < k) part[i] = B[first + i];
    __syncthreads();
    if (row < m)
      for (int i = 0; i < 64 && first + i < k; i++) sum += A[row * k + first + i] * part[i];
    __syncthreads();
  }
  if (row < m) C[row] = sum;
""",
    "pairs": """
  extern __shared__ float2 others[];
  int own = blockIdx.x * blockDim.x + threadIdx.x;
  float x = own < m ? A[own] : 0, sum = 0;
  for (int tile = 0; tile * blockDim.x < k; tile++) {
    int j = tile * blockDim.x + threadIdx.x;
    others[threadIdx.x] = j < k ? make_float2(A[j], B[j]) : make_float2(0, 0);
    __syncthreads();
    int count = k - tile * blockDim.x < blockDim.x ? k - tile * blockDim.x : blockDim.x;
    for (int i = 0; i < count; i++) sum += others[i].y * (others[i].x - x);
    __syncthreads();
  }
  if (own < m) C[own] = sum;
""",
}


def _missing(old, new):
    assert old in TEXTBOOK
    return TEXTBOOK.replace(old, new)


_FILL = "a[ty][tx] = row < m && t * TILE + tx < k ? A[row * k + t * TILE + tx] : 0.0f;"
_WALK = "for (int i = 0; i < TILE; i++)"
_LAST = "__syncthreads();  // Last."

# With words from the reason.
NEAR_MISSES = {
    "no_last_barrier": (_missing(_LAST, ""), "just one barrier"),
    "barrier_in_branch": (_missing(_LAST, "if (row < m) __syncthreads();"), "sure to reach"),
    "stale": (
        _missing(_FILL, "if (t * TILE + tx < k) a[ty][tx] = A[row * k + t * TILE + tx];"),
        "not filled",
    ),
    "filled_once": (_missing(_FILL, f"if (t == 0) {_FILL}"), "not filled"),
    "accumulates": (_missing("a[ty][tx] =", "a[ty][tx] +="), "more than copies"),
    "modified": (_missing("sum += a[ty][i] * b[i][tx];", "sum += a[ty][tx] *= b[i][tx];"), "other than"),
    "holds_sum": (_missing(": 0.0f;\n    b", ": sum;\n    b"), "more than copies"),
    "returns_early": (_missing("float sum", "if (row >= m) return; float sum"), "may return"),
    "leaves_early": (_missing(_LAST, f"{_LAST}\nif (sum > 3) break;"), "count its tiles"),
    "uneven_rounds": (_missing("t < (k + TILE", "t < (row + TILE"), "count its tiles"),
    "ceiling_of_a_floor": (_missing("(k + TILE - 1) / TILE", "ceilf(k / TILE)"), "count its tiles"),
    "in_place": (_missing("C[row * n + col] = sum", "((float *)A)[row * n + col] = sum"), "order more"),
    "stores_first": (_missing("float sum = 0;", "C[row] = 1; float sum = 0;"), "order more"),
    "before_its_row": (_missing("a[ty][i]", "a[ty][i - 1]"), "no launch"),
    "beyond_its_row": (_missing("i < TILE", "i <= TILE"), "other than"),
    "half_of_it": (_missing("i < TILE", "i < TILE / 2"), "other than"),
    "backwards": (_missing(_WALK, "for (int i = TILE - 1; i >= 0; i--)"), "other than"),
    "data_picks_cell": (_missing("a[ty][i]", "a[ty][(int)B[i]]"), "cannot be told"),
    "read_afterwards": (_missing("] = sum;", "] = sum + a[0][0];"), "other than"),
    "restarts": (_missing(_WALK, f"sum = 0; {_WALK}"), "afresh"),
    "scales_each_round": (_missing(_LAST, f"{_LAST}\nsum *= 2;"), "afresh"),
    "counter_outlives": (
        _missing("for (int t = 0", "int t; for (t = 0").replace("] = sum;", "] = sum + t;"),
        "used afterwards",
    ),
}


def kernel(body, name="product"):
    return f"__global__ void {name}({PRODUCT}) {{{body}}}\n"


def source(bodies):
    return "#define TILE 16\n" + "".join(kernel(body, name) for name, body in bodies.items())
