"""Parts of warps, as packed kernels use them, and the settings that expose what CUDA leaves undefined."""

from dataclasses import replace

import numpy as np
import pytest
from devices.ptx_harness import launch_of

from halfconv.devices.interface import KernelFault
from halfconv.devices.select import open_device

GROUPS = """__global__ void k(int *x, int width, int reach) {
    int t = threadIdx.x, group = t / width, value = x[t];
    unsigned mask = ((1u << width) - 1) << (t % 32 / width * width);
    if (group == 1) return;
    for (int round = 0; round <= group % 3; round++)
        for (int step = reach / 2; step; step /= 2) value += __shfl_xor_sync(mask, value, step, reach);
    __syncthreads();
    x[t] = value; }"""


def run(launch, **settings):
    return open_device("cpu").run(replace(launch, **settings)).buffers[0]


@pytest.mark.parametrize("contrary", [False, True])
@pytest.mark.parametrize(("width", "block"), [(4, 4), (4, 12), (8, 24), (4, 64), (8, 40), (16, 96)])
def test_groups_within_a_warp_shuffle_and_leave_apart(width, block, contrary):
    x = np.arange(block, dtype="i4")
    expected = x.reshape(-1, width).copy()
    for group, values in enumerate(expected):
        if group != 1:
            values[:] = values.sum() * width ** (group % 3)
    got = run(launch_of(GROUPS, x, width, width, block=block), strict_masks=True, contrary=contrary)
    assert np.array_equal(got, expected.ravel())


def test_a_shuffle_from_outside_the_mask_is_a_fault_on_request():
    launch = launch_of(GROUPS, np.ones(32, "i4"), 4, 8, block=32)
    assert not np.array_equal(run(launch), run(launch, contrary=True))
    with pytest.raises(KernelFault, match="mask 0x0000000f leaves out lane 4"):
        run(launch, strict_masks=True)


def test_a_lane_must_be_in_its_own_mask():
    source = "__global__ void k(int *x) { x[threadIdx.x] = __ballot_sync(3, 1); }"
    with pytest.raises(KernelFault, match="leaves out lane 2"):
        run(launch_of(source, np.ones(4, "i4"), block=4), strict_masks=True)


@pytest.mark.parametrize("wait", ["", "__syncthreads();"])
def test_a_contrary_launch_runs_every_thread_backwards(wait):
    source = f"""__global__ void k(int *x) {{
        int rank = ((blockIdx.y * 2 + blockIdx.x) * 5 + threadIdx.y) * 8 + threadIdx.x;
        x[1 + rank] = atomicAdd(x, 1); {wait} }}"""
    launch = launch_of(source, np.zeros(241, "i4"), grid=(2, 3), block=(8, 5))
    assert np.array_equal(run(launch)[1:], np.arange(240))
    assert np.array_equal(run(launch, contrary=True)[1:], np.arange(240)[::-1])


WAITING = """#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda/barrier>
namespace cg = cooperative_groups;
#pragma nv_diag_suppress static_var_with_dynamic_init
__global__ void k(int *x) {
    __shared__ int s[128];
    __shared__ cuda::barrier<cuda::thread_scope_block> all;
    auto block = cg::this_thread_block();
    int t = threadIdx.x;
    if (t == 0) init(&all, 128);
    block.sync();
    for (int round = 0; round < 3; round++) {
        cuda::memcpy_async(&s[t], &x[t], cuda::aligned_size_t<4>(4), all);
        all.arrive_and_wait();
        x[t] = s[(t + 33) % 128];
        all.arrive_and_wait();
    }
    x[128 + t] = cg::reduce(cg::tiled_partition<64>(block), x[t], cg::plus<int>()); }"""


@pytest.mark.parametrize("contrary", [False, True])
def test_barriers_in_memory_and_tiles_of_several_warps(contrary):
    got = run(launch_of(WAITING, np.arange(256, dtype="i4"), block=128), contrary=contrary)
    moved = np.roll(np.arange(128), -99)
    assert np.array_equal(got, [*moved, *np.repeat(moved.reshape(2, 64).sum(axis=1), 64)])
