"""Packed kernels whose threads cooperate: the same bits as the scalar entry and the original."""

import numpy as np
import pytest
from harness import blocks, convert, entry, launch, names, original, run, uniform

EXACT = {"storage": "float", "arith": "float"}

TILES = """
#define TILE 16
__global__ void k(const float *A, const float *B, float *C, int M, int N, int K) {
  __shared__ float a[TILE][TILE], b[TILE][TILE];
  int tx = threadIdx.x, ty = threadIdx.y;
  int row = blockIdx.y * TILE + ty, col = blockIdx.x * TILE + tx;
  float sum = 0;
  for (int k0 = 0; k0 < K; k0 += TILE) {
    a[ty][tx] = row < M && k0 + tx < K ? A[row * K + k0 + tx] : 0.f;
    b[ty][tx] = col < N && k0 + ty < K ? B[(k0 + ty) * N + col] : 0.f;
    __syncthreads();
    for (int k = 0; k < TILE; k++) sum = fmaf(a[ty][k], b[k][tx], sum);
    __syncthreads();
  }
  if (row < M && col < N) C[row * N + col] = sum;
}
"""
SOFTMAX = """
__global__ void k(const float *in, float *out, int rows, int cols) {
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / warpSize, lane = threadIdx.x % warpSize;
  if (row >= rows) return;
  const float *x = in + row * cols;
  float top = -1e30f, sum = 0.0f;
  for (int c = lane; c < cols; c += warpSize) top = fmaxf(top, x[c]);
  for (int d = 16; d; d /= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, d));
  for (int c = lane; c < cols; c += warpSize) sum += __expf(x[c] - top);
  for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(0xffffffff, sum, d);
  for (int c = lane; c < cols; c += warpSize) out[row * cols + c] = __expf(x[c] - top) / sum;
}
"""

# Each has `t`, `i`, `v = x[i]` and shared `s` to hand, and leaves its result in `v`.
IN_BLOCKS = {
    "tree": """s[t] = v; __syncthreads();
      for (int step = 128; step > 0; step >>= 1) {
        if (t < step && t + step < blockDim.x) s[t] += s[t + step];
        __syncthreads();
      }
      v = s[0];""",
    "scan": """s[t] = v; __syncthreads();
      for (int d = 1; d < blockDim.x; d *= 2) {
        float left = t >= d ? s[t - d] : 0.0f;
        __syncthreads(); s[t] += left; __syncthreads();
      }
      v = s[t];""",
    "volatile": """volatile float *w = s; s[t] = v; __syncthreads();
      for (int step = 8; step > 0; step >>= 1) { if (t < step) w[t] += w[t + step]; __syncthreads(); }
      v = w[0];""",
    "reversal": "s[t] = v; __syncthreads(); v = s[blockDim.x - 1 - t];",
    "early_return": "if (t >= 13) return; s[t] = v; __syncthreads(); v = s[12 - t];",
    "return_in_loop": """for (int k = 0; k < 5; ++k) {
        if (t >= 21 - 3 * k) { y[i] = v; return; }
        s[t] = v; __syncthreads(); v += s[t / 2]; __syncthreads();
      }""",
    "break_on_shared_data": """for (int k = 0; k < 9; ++k) {
        s[t] = v; __syncthreads();
        float first = s[t * 0]; __syncthreads();
        if (first > 2.0f) break;
        v += 0.5f;
      }""",
    "do_while": """int k = t * 0;
      do { s[t] = v; __syncthreads(); v += s[t ^ 1]; __syncthreads(); } while (++k < 3);""",
    "shared_scalar": "__shared__ float last; if (t == 5) last = v; __syncthreads(); v -= last;",
    "own_array": """float w[3] = {v, 2.0f}; w[t % 3] += 1; float *p = w + (t & 1);
      __syncthreads(); v = p[0] + p[1];""",
}
IN_WARPS = {
    **{
        f"{kind}_{segment}": f"""for (int d = 0; d < 35; d += 1 + d / 6)
          v += 0.25f * __shfl{kind}_sync(0xffffffff, v, d, {segment}) - v * 0.125f;"""
        for kind in ("", "_up", "_down", "_xor")
        for segment in (32, 8)
    },
    "own_selector": "v = __shfl_sync(0xffffffff, v, t * 7 + 3);",
    "selector_of_a_pack": "v = __shfl_down_sync(0xffffffff, v, t / 8);",
    "selector_by_branch": "int d = 1; if (t % 32 >= 16) d = 3; v = __shfl_xor_sync(0xffffffff, v, d);",
    "part_of_a_warp": "if (t % 32 < 12) v = __shfl_xor_sync(0xfff, v, 3);",
    "ballot": "v = __popc(__ballot_sync(0xffffffff, v > 0) & (0xffffffffu >> t % 32));",
    "votes": "if (t % 32 < 5) v = __all_sync(0x1f, v > -0.8f) + 2 * __any_sync(0x1f, v > 0.8f);",
    "loop_on_a_vote": "while (__any_sync(0xffffffff, v < 2.0f)) v += 0.375f;",
    "integers": "v = __shfl_up_sync(0xffffffff, (long long)i << 33, 5) >> 33;",
    "warps_part": """if (t / 32 == 1) return;
      for (int k = 0; k <= t / 32; ++k) v += __shfl_down_sync(~0u, v, 9);""",
    "through_shared": "s[t] = v; __syncwarp(); v = s[t ^ 1]; __syncwarp(); v = __shfl_sync(~0u, v, 4);",
}


def source_of(bodies):
    return "".join(
        f"""__global__ void k{name}(const float *x, float *y) {{
          {"extern __shared__ float s[];" * ("s[" in body or "= s;" in body)}
          int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
          float v = x[i];
          {body}
          y[i] = v;
        }}
        """
        for name, body in bodies.items()
    )


def after(result, name, block):
    x, y = uniform(3 * block, seed=block), np.zeros(3 * block, np.float32)
    outcome = launch(result, 3, block, x, y, name=f"k{name}", shared_bytes=4 * block, count=True)
    return y.tobytes(), outcome.counts.threads


@pytest.fixture(scope="module")
def versions():
    source = source_of(IN_BLOCKS | IN_WARPS)
    return {
        storage: (convert(source, pack="always", **options), convert(source, pack="never", **options))
        for storage, options in (("float", EXACT), ("half", {}))
    }


@pytest.mark.sampled
@pytest.mark.parametrize("name", [*IN_BLOCKS, *IN_WARPS])
def test_packed_and_scalar_agree(versions, name):
    for block in (24, 104) if name in IN_BLOCKS else (96,):
        for storage, (packed, scalar) in versions.items():
            (bits, threads), width = after(packed, name, block), entry(packed, f"k{name}")["width"]
            assert width > 1 and threads < 3 * block / 2
            assert bits == after(original(scalar) if storage == "float" else scalar, name, block)[0]


def test_a_block_that_is_not_whole_packs_takes_the_scalar_entry(versions):
    packed, scalar = versions["half"]
    assert after(packed, "reversal", 21) == (after(scalar, "reversal", 21)[0], 63)


@pytest.mark.sampled
@pytest.mark.parametrize(("m", "n", "k"), [(19, 37, 45), (32, 48, 64)])
def test_a_tiled_product_is_packed_by_shrinking_its_block(m, n, k):
    packed, scalar = convert(TILES, pack="always"), convert(TILES, pack="never")
    arrays = uniform(m * k), uniform(k * n, seed=1), np.zeros(m * n, np.float32)
    arguments = (blocks(n, 16), blocks(m, 16)), (16, 16), *arrays, m, n, k
    assert run(packed, *arguments)[2].tobytes() == run(scalar, *arguments)[2].tobytes()
    counts = launch(packed, *arguments, count=True).counts
    assert counts.threads == blocks(n, 16) * blocks(m, 16) * 32
    np.testing.assert_allclose(
        arrays[2].reshape(m, n), arrays[0].reshape(m, k) @ arrays[1].reshape(k, n), atol=1e-2
    )
    assert n % 16 or counts.global_bytes == 16 * counts.global_accesses


@pytest.mark.sampled
@pytest.mark.parametrize("cols", [203, 256])
def test_a_softmax_of_one_warp_a_row_uses_wide_accesses(cols):
    packed, scalar = convert(SOFTMAX, pack="always"), convert(SOFTMAX, pack="never")
    arguments = 12, 128, uniform(45 * cols, -3, 3), np.zeros(45 * cols, np.float32), 45, cols
    assert run(packed, *arguments)[1].tobytes() == run(scalar, *arguments)[1].tobytes()
    counts = launch(packed, *arguments, count=True).counts
    assert cols % 8 or counts.global_bytes == 16 * counts.global_accesses


@pytest.mark.slow
def test_tiles_of_cooperative_groups_reduce_in_their_own_order():
    bodies = {
        "sum": "v = cg::reduce(cg::tiled_partition<32>(block), v, cg::plus<float>());",
        "extremes": """auto tile = cg::tiled_partition<16>(block);
          v = cg::reduce(tile, v, cg::greater<float>()) - cg::reduce(tile, v, cg::less<float>());
          v += tile.size() + tile.thread_rank() + tile.meta_group_rank();""",
        "small_tile": """auto tile = cg::tiled_partition<4>(block);
          v = tile.shfl_down(v, 1) + tile.ballot(v > 0) + tile.any(v > 0.5f);""",
    }
    bodies = {
        name: f"cg::thread_block block = cg::this_thread_block(); {body}" for name, body in bodies.items()
    }
    above = """#include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    namespace cg = cooperative_groups;
    """
    packed = convert(above + source_of(bodies), pack="always", **EXACT)
    for name in bodies:
        bits, threads = after(packed, name, 96)
        assert (bits, threads) == (after(original(packed), name, 96)[0], 96)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("volatile float *w = s; w[t] = v; w[t] += w[t ^ 1]; v = w[t];", "volatile"),
        (
            "volatile float *w = s; s[t] = v; __syncwarp(); for (int d = 16; d; d /= 2) w[t] += w[t + d];",
            "volatile",
        ),
        ("s[t] = v; v = s[t + 1];", "its neighbour writes"),
        ("v = __shfl_sync(__activemask(), v, 0);", "__activemask"),
        ("v = __shfl_xor_sync(3u << (t & 30), v, 1);", "different warp operations"),
        ("if (t & 1) v = __shfl_sync(~0u, v, 0); else v = __shfl_sync(~0u, -v, 1);", "two sides"),
    ],
)
def test_what_cannot_be_packed_is_still_narrowed(body, cause):
    result = convert(source_of({"": body}), pack="always")
    assert (entry(result)["narrowed"], entry(result)["width"]) == (["x", "y"], 1)
    assert cause in result.diagnostics[names(result).index("not-packed")].message


@pytest.mark.parametrize(("columns", "threads"), [(24, 8192), (21, 65536)])
def test_an_index_that_is_taken_apart_is_packed_where_its_divisor_allows(columns, threads):
    source = """__global__ void k(const float *x, const float *bias, float *y, int columns, int pitch) {
      int i = blockIdx.x * blockDim.x + threadIdx.x, row = i / columns, column = i % columns;
      y[row * pitch + column] = x[row * pitch + column] + bias[column];
    }"""
    result, size = convert(source), 65536 // columns * 32 + 32
    arguments = 256, 256, uniform(size), uniform(columns), np.zeros(size, np.float32), columns, 32
    np.testing.assert_allclose(run(result, *arguments)[2], run(original(result), *arguments)[2], atol=1e-3)
    assert launch(result, *arguments, count=True).counts.threads == threads


@pytest.mark.parametrize(("kind", "members"), [("float2", "xy"), ("float3", "xyz"), ("float4", "xyzw")])
def test_vectors_move_in_wide_accesses(kind, members):
    source = f"""__global__ void k(const {kind} *x, {kind} *y, int n) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i >= n) return;
      {kind} v = x[i];
      y[i] = make_{kind}({", ".join(f"v.{member} * v.x" for member in members[::-1])});
    }}"""
    packed, scalar = convert(source, pack="always"), convert(source, pack="never")
    for n in (45, 64):
        arguments = 2, 32, uniform(n * len(members)), np.zeros(n * len(members), np.float32), n
        assert run(packed, *arguments)[1].tobytes() == run(scalar, *arguments)[1].tobytes()
    wide, single = (launch(version, *arguments, count=True).counts for version in (packed, scalar))
    assert wide.global_bytes == 4 * n * len(members) == 16 * wide.global_accesses
    assert kind == "float3" or single.global_accesses == 2 * n
