"""Shared memory, barriers, warp operations and cooperative groups, against the original bit for bit."""

import subprocess
from functools import cache

import numpy as np
import pytest
from harness import convert, entry, launch, original, uniform

from halfconv.files import cuda_root
from halfconv.frontend.program import Program
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import contains, declared, find

GRID, BLOCK, COUNT = (3, 2, 1), (16, 3, 2), 6 * 96
HELPERS = """
#define THREADS 96
#define FIRST_OF_FILE of_file[0]
__shared__ float of_file[THREADS];
__device__ int rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
__device__ float warp_sum(float v) {
  for (int distance = warpSize / 2; distance > 0; distance /= 2) v += __shfl_xor_sync(~0u, v, distance);
  return v;
}
// What one call leaves, the next finds.
template <int N> __device__ float exchanged(float v, bool is_first) {
  __shared__ float slots[N];
  const float before = is_first ? 0 : slots[(rank() + 1) % N];
  __syncthreads();
  slots[rank()] = v;
  __syncthreads();
  return before;
}
__device__ float from_file(int position) { return of_file[position]; }
__device__ float waited(float v) { __syncthreads(); return v; }
namespace first { __device__ float *floats() { extern __shared__ float memory[]; return memory; } }
namespace second { __device__ int *integers() { extern __shared__ int memory[]; return memory; } }
struct Counted { float value = 1; int count = 0; };
template <class T> struct SharedMemory {
  __device__ operator T *() { extern __shared__ int words[]; return (T *)words; }
};
"""
PLAIN = {
    "tile": "__shared__ float s[THREADS / 16][16 + 1]; s[t / 16][t % 16] = v; __syncthreads();"
    " v = s[t % 6][t / 6];",
    "scalars": "__shared__ float one; static __shared__ int count; if (t == 5) { one = v; count = 0; }"
    " __syncthreads(); atomicAdd(&count, 1); __syncthreads(); v += one * count;",
    "dynamic": "extern __shared__ __align__(16) float s[]; extern __shared__ float same[];"
    " s[t] = v; __syncthreads(); v = same[95 - t];",
    "volatile": "__shared__ volatile float s[THREADS]; s[t] = v; __syncwarp(); volatile float *p = s"
    " + (t ^ 1); v = *p;",
    "typedef": "typedef float Row[8]; const int rows = 12; __shared__ Row s[rows];"
    " __shared__ float u[rows * 8];"
    " s[t / 8][t % 8] = u[t] = v; __syncthreads(); v = s[t % rows][t / rows] + u[95 - t];",
    "structs": "__shared__ float2 s[THREADS], one; s[t] = make_float2(v, 1); if (t == 0) one = s[0];"
    " __syncthreads(); v = s[95 - t].x + one.x;",
    "constructed": "__shared__ Counted s[THREADS]; s[t].value = v; __syncthreads(); v = s[95 - t].value;",
    "in_helper": "exchanged<THREADS>(v, true); v = exchanged<THREADS>(2 * v, false)"
    " + exchanged<THREADS>(v, false);",
    "at_file_scope": "of_file[t] = v; waited(0); v = from_file(95 - t) + FIRST_OF_FILE;",
    "two_externs": "first::floats()[t] = v; __syncthreads(); v = second::integers()[95 - t] >> 20;",
    "idiom": "float *s = SharedMemory<float>(); s[t] = v; __syncthreads(); v = s[95 - t];",
    "shuffles": "v = warp_sum(v) + __shfl_sync(~0u, v, 3, 8) - __shfl_up_sync(~0u, t, 2);"
    " float w = __shfl_down_sync(0xffffffff, v, 1, 16); v = t % 32 < 16 ? __shfl_sync(0xffff, w, 2) : w;",
    "votes": "v = __popc(__ballot_sync(~0u, v > 0)) + 64 * __any_sync(~0u, v > 0.95f)"
    " + __all_sync(~0u, t < 70);",
    "in_headers": "for (int k = __shfl_sync(~0u, t, 1) % 3; __any_sync(~0u, k < 4);"
    " k = __shfl_xor_sync(~0u, k + 1, 1))"
    " { if (k == 2) continue; v += 1; }",
    "foreign": "v += __syncthreads_count(v > 0) + __syncthreads_or(t == 3) + __reduce_add_sync(~0u, t);"
    " __threadfence(); v += __popc(__match_any_sync(__activemask(), t / 4)); int same;"
    " __match_all_sync(~0u, t / 48, &same); v += same;",
}
GROUP_HELPERS = """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
__device__ unsigned which(const cg::thread_block_tile<8> &tile) { return tile.meta_group_rank(); }
template <class Tile> __device__ float largest(Tile tile, float v) {
  return cg::reduce(tile, v, cg::greater<float>());
}
__device__ void wait_for(cg::thread_block block) { cg::sync(block); }
__device__ unsigned any_rank(cg::thread_group group) { return group.thread_rank(); }
__device__ unsigned own_warp() { return cg::tiled_partition<32>(cg::this_thread_block()).meta_group_rank(); }
"""
BLOCK_GROUP = "cg::thread_block block = cg::this_thread_block(); "
WARP_GROUP = BLOCK_GROUP + "cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block); "
GROUPS = {
    "barriers": BLOCK_GROUP
    + "__shared__ float s[96]; s[t] = v; block.sync(); v = s[95 - t]; cg::sync(block);"
    " s[t] = v + t; wait_for(block); v = s[t / 2];",
    "block": BLOCK_GROUP
    + "v = block.thread_rank() + 100 * block.size() + block.num_threads() + block.group_index().y"
    " * 7 + block.thread_index().z * 1000 + block.group_dim().y + block.dim_threads().x;",
    "whole_index": BLOCK_GROUP + "dim3 at = block.thread_index(); v = at.x + 100 * at.y + 1000 * at.z;",
    "grid": "auto grid = cg::this_grid(); v = grid.thread_rank() + 1000 * grid.block_rank() + grid.size()"
    " + grid.num_blocks() + grid.thread_index().y * 10000;",
    "tiles": WARP_GROUP
    + "v = warp.thread_rank() + 100 * warp.meta_group_rank() + 1000 * warp.meta_group_size()"
    " + warp.size() + 10000 * own_warp();",
    "parents": WARP_GROUP + "cg::thread_block_tile<8> of_warp = cg::tiled_partition<8>(warp);"
    " auto of_block = cg::tiled_partition<8>(block); v = which(of_warp) + 10 * which(of_block)"
    " + 1000 * of_warp.meta_group_size() + 10000 * of_block.meta_group_size();",
    "collectives": WARP_GROUP
    + "auto four = cg::tiled_partition<4>(warp); v = cg::reduce(warp, v, cg::plus<float>{})"
    " + largest(four, v) + four.shfl(v, 1) + warp.shfl_down(v, 3) + four.shfl_up(t, 1) + warp.shfl_xor(v, 5);"
    " four.sync(); v += four.ballot(t % 3 == 0) + warp.any(t == 40) + four.all(t < 6)"
    " + cg::reduce(four, t, cg::less<int>());",
    "others": WARP_GROUP + "v = cg::inclusive_scan(warp, v) + cg::reduce(warp, t, cg::bit_xor<int>());"
    " cg::coalesced_group active = cg::coalesced_threads(); v += active.size() + active.any(t == 3);"
    " cg::thread_group part = cg::tiled_partition(block, 16); part.sync(); v += any_rank(part)"
    " + any_rank(block);",
}


def kernel(name, body):
    return f"""
__global__ void {name}_kernel(const float *x, float *y) {{
  const int t = rank(), i = (blockIdx.y * gridDim.x + blockIdx.x) * THREADS + t;
  float v = x[i];
  {body}
  y[i] = v;
}}
"""


@cache
def converted(with_groups):
    above, bodies = (GROUP_HELPERS + HELPERS, GROUPS) if with_groups else (HELPERS, PLAIN)
    source = above + "".join(kernel(*case) for case in bodies.items())
    return convert(source, storage="float", arith="float", pack="never")


def lowered(name):
    program = converted(name in GROUPS)._conversion.attempts[0].program
    return next(one.function for one in program.kernels if one.name == f"{name}_kernel")


def text_of(name):
    return converted(name in GROUPS).source.split(f"void {name}_kernel_half(")[1].split("\n}\n")[0]


@pytest.mark.sampled
@pytest.mark.parametrize("name", [*PLAIN, *GROUPS])
def test_it_does_what_the_original_does(name):
    result, name = converted(name in GROUPS), f"{name}_kernel"
    assert entry(result, name)["status"] == "converted", entry(result, name)["reason"]
    expected, actual = np.zeros((2, COUNT), np.float32)
    launch(original(result), GRID, BLOCK, uniform(COUNT), expected, name=name, shared_bytes=4 * 96)
    launch(result, GRID, BLOCK, uniform(COUNT), actual, name=name, shared_bytes=4 * 96)
    assert expected.any()
    assert actual.tobytes() == expected.tobytes()


def test_declarations_stay_as_written():
    assert "__shared__ float s[THREADS / 16][16 + 1];" in text_of("tile")
    assert "__shared__ float one;" in text_of("scalars")
    assert "extern __shared__ __align__(16) float s[];" in text_of("dynamic")
    assert "extern __shared__ float words_float[];" in text_of("idiom")
    assert "__shared__ volatile float s[THREADS];" in text_of("volatile")
    assert "float w = __shfl_down_sync(0xffffffff, v, 1, 16);" in text_of("shuffles")


def test_a_helper_has_one_variable_for_all_its_calls():
    assert [one.name for one in declared(lowered("in_helper").body) if one.space == "shared"] == ["slots"]


@pytest.mark.parametrize(
    "name", ["barriers", "block", "whole_index", "grid", "tiles", "parents", "collectives"]
)
def test_known_operations_of_groups_are_not_foreign(name):
    assert all(node.effects == "none" for node in find(lowered(name).body, ir.Foreign))


def test_groups_stay_only_where_they_are_named():
    assert not contains(lowered("barriers").body, ir.Foreign)
    assert "warp.meta_group_rank()" in text_of("tiles")
    assert "cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);" in text_of("tiles")


@pytest.mark.slow
def test_a_library_barrier_in_shared_memory_builds(tmp_path):
    body = (
        "__shared__ cuda::barrier<cuda::thread_scope_block> gate; if (t == 0) init(&gate, THREADS);"
        " __syncthreads(); auto token = gate.arrive(); gate.wait(cuda::std::move(token));"
        " gate.wait(gate.arrive());"
    )
    result = convert("#include <cuda/barrier>\n" + HELPERS + kernel("k", body))
    assert entry(result)["status"] == "converted", entry(result)["reason"]
    (tmp_path / "k.cu").write_text(result.source)
    command = [cuda_root() / "bin" / "nvcc", "-arch=sm_80", "-ptx", "k.cu"]
    build = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr


def test_a_function_that_stays_a_call_may_not_share_a_variable():
    above = "__device__ float down(int k) { return k ? down(k - 1) : of_file[0]; }"
    source = HELPERS + above + kernel("k", "of_file[t] = v; __syncthreads(); v = down(t % 3);")
    (only,) = Program("k.cu", source.encode(), "sm_80").kernels
    assert "down" in str(only.refusal)
