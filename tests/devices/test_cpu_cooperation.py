"""Threads that wait for each other: barriers, shared memory, shuffles and votes."""

import numpy as np
import pytest
from devices.ptx_harness import launch_of, run, run_build

from halfconv.devices.cpu import engine
from halfconv.devices.interface import DeviceError, KernelFault

pytestmark = pytest.mark.parametrize("count", [False, True], ids=["plain", "counting"])
THREADS = np.arange(64)
LANES = THREADS % 32


def test_tiled_matrix_product(count):
    source = """__global__ void k(const float *a, const float *b, float *c, int n) {
        __shared__ float left[8][8];
        extern __shared__ float right[];
        int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 8 + y, column = blockIdx.x * 8 + x;
        float sum = 0;
        for (int tile = 0; tile < n; tile += 8) {
            left[y][x] = a[row * n + tile + x];
            right[y * 8 + x] = b[(tile + y) * n + column];
            __syncthreads();
            for (int i = 0; i < 8; i++) sum += left[y][i] * right[i * 8 + x];
            __syncthreads();
        }
        c[row * n + column] = sum; }"""
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 24, 24)).astype("f4")
    got = run(source, a, b, np.zeros_like(a), 24, grid=(3, 3), block=(8, 8), shared_bytes=256, count=count)
    assert np.array_equal(got[2], a @ b)


def test_a_barrier_in_a_callee_keeps_local_arrays_and_ignores_threads_that_left(count):
    source = """
        __device__ __noinline__ int swap(int value) {
            __shared__ int s[40];
            s[threadIdx.x] = value; __syncthreads();
            value = s[39 - threadIdx.x]; __syncthreads();
            return value; }
        __global__ void k(int *out, int n) {
            int t = threadIdx.x, own[50];
            if (t >= 40) return;
            for (int i = 0; i < n; i++) own[i] = t * i;
            out[t] = swap(t) + 100 * swap(swap(t)) + own[n - 1]; }"""
    t = np.arange(40)
    assert np.array_equal(run(source, np.zeros(40, "i4"), 3, block=70, count=count)[0], 39 - t + 102 * t)


def test_unwritten_shared_memory_is_nan_in_every_block(count):
    source = """__global__ void k(float *out) {
        __shared__ float s[2];
        s[blockIdx.x] = 1; __syncthreads(); out[blockIdx.x] = s[0]; }"""
    first, second = run(source, np.zeros(2, "f4"), grid=2, count=count)[0]
    assert first == 1 and np.isnan(second)


COLLECTIVES = {
    "__shfl_sync(~0u, t, 5)": THREADS - LANES + 5,
    "__shfl_sync(~0u, t, t + 1, 8)": THREADS // 8 * 8 + (THREADS + 1) % 8,
    "__shfl_up_sync(~0u, t, 3, 16)": np.where(THREADS % 16 < 3, THREADS, THREADS - 3),
    "__shfl_down_sync(~0u, t, 3)": np.where(LANES > 28, THREADS, THREADS + 3),
    "__shfl_xor_sync(~0u, (double)t, 9)": THREADS ^ 9,
    "t & 16 ? __shfl_sync(0xffff0000, t, 17) : __shfl_xor_sync(0xffff, t, 1)": np.where(
        THREADS & 16, THREADS - LANES + 17, THREADS ^ 1
    ),
    "__shfl_xor_sync(~0u, t & 16 ? t : __shfl_xor_sync(0xffff, t, 1), 16)": np.where(
        THREADS & 16, THREADS ^ 17, THREADS ^ 16
    ),
    "__ballot_sync(~0u, t % 4 == 0 && t < 40)": np.where(THREADS < 32, 0x11111111, 0x11),
    "__all_sync(~0u, t < 40) + 2 * __any_sync(~0u, t == 40) + 4 * __uni_sync(~0u, t > 40)": np.where(
        THREADS < 32, 5, 2
    ),
    "__match_any_sync(~0u, t / 4)": 15 << (LANES // 4 * 4),
    "__reduce_add_sync(~0u, t)": np.where(THREADS < 32, 496, 1520),
    "__reduce_min_sync(~0u, 50 - t) + 20": np.where(THREADS < 32, 39, 7),
    "t % 2 ? __activemask() : 0": THREADS % 2 * 0xAAAAAAAA,
    "__activemask()": np.full(64, 2**32 - 1),
    "__syncthreads_count(t % 3 == 0)": np.full(64, 22),
    "!!__syncthreads_and(t < 63) + 2 * !!__syncthreads_and(t < 64)": np.full(64, 2),
    "!!__syncthreads_or(t == 63) + 2 * !!__syncthreads_or(t == 64)": np.full(64, 1),
}
COLLECTIVES_SOURCE = "__global__ void k(unsigned *out) {{ int t = threadIdx.x; {} }}".format(
    " ".join(f"out[{row} * 64 + t] = {text};" for row, text in enumerate(COLLECTIVES))
)


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_shuffles_and_votes(count, arch):
    (rows,) = run(
        COLLECTIVES_SOURCE, np.zeros((len(COLLECTIVES), 64), "u4"), block=64, count=count, arch=arch
    )
    for got, (text, expected) in zip(rows, COLLECTIVES.items(), strict=True):
        assert np.array_equal(got, expected), text


def test_a_partial_warp_does_not_wait_for_lanes_it_lacks(count):
    source = "__global__ void k(unsigned *out) { out[threadIdx.x] = __ballot_sync(~0u, 1); }"
    assert run(source, np.zeros(35, "u4"), block=35, count=count)[0][31:].tolist() == [2**32 - 1, 7, 7, 7]


def test_volatile_reductions_see_the_warp_in_step(count):
    source = """__global__ void k(int *out) {
        __shared__ volatile int s[64];
        int t = threadIdx.x;
        s[t] = t; __syncthreads();
        if (t < 32) for (int step = 32; step; step /= 2) s[t] += s[t + step];
        if (t == 0) *out = s[0]; }"""
    assert run(source, np.zeros(1, "i4"), block=64, count=count)[0][0] == 2016


def test_cooperative_groups_and_asynchronous_copies(count):
    source = """#include <cooperative_groups.h>
        #include <cooperative_groups/reduce.h>
        #include <cuda_pipeline.h>
        namespace cg = cooperative_groups;
        __global__ void k(float *x) {
            __shared__ float s[64];
            int t = threadIdx.x;
            __pipeline_memcpy_async(s + t, x + t, 4); __pipeline_commit(); __pipeline_wait_prior(0);
            cg::this_thread_block().sync();
            auto tile = cg::tiled_partition<8>(cg::this_thread_block());
            x[t] = cg::reduce(tile, s[63 - t], cg::plus<float>()); }"""
    (x,) = run(source, THREADS.astype("f4"), block=64, count=count)
    assert np.array_equal(x, THREADS[::-1].reshape(8, 8).sum(axis=1).repeat(8))


def test_a_spin_lock_makes_progress(count):
    source = """__global__ void k(int *lock, volatile int *total) {
        while (atomicCAS(lock, 0, 1)) {}
        *total += 1; __threadfence(); atomicExch(lock, 0); }"""
    assert run(source, np.zeros(1, "i4"), np.zeros(1, "i4"), block=40, count=count)[1][0] == 40


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if (threadIdx.x < 8) __syncthreads(); else __syncwarp();", r"deadlock: thread \(8, 0, 0\)"),
        ("while (n) __syncthreads();", "runaway loop"),
    ],
)
def test_waiting_for_ever_is_a_fault(count, body, expected):
    launch = launch_of(
        f"__global__ void k(int n) {{ {body} }}", 1, block=64, count=count, instruction_limit=10**5
    )
    with pytest.raises(KernelFault, match=expected):
        run_build(launch)


def test_pauses_count_against_the_default_limit(count, monkeypatch):
    monkeypatch.setattr(engine, "BLOCK_ALLOWANCE", 16 * 1000)
    source = "__global__ void k(int n) { for (int i = 0; i < n; i++) __syncthreads(); }"
    run_build(launch_of(source, 400, grid=3, count=count))
    with pytest.raises(KernelFault, match="runaway loop"):
        run_build(launch_of(source, 1000, count=count))


def test_more_shared_memory_than_any_gpu_has_is_refused(count):
    with pytest.raises(DeviceError, match="shared memory"):
        run_build(launch_of("__global__ void k() {}", shared_bytes=1 << 20, count=count))
