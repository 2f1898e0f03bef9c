"""Tensor cores and bank conflicts on the CPU device."""

import ml_dtypes
import numpy as np
import pytest

from halfconv.devices.interface import Address, KernelFault, Launch
from halfconv.devices.nvrtc import compile_ptx
from halfconv.devices.select import open_device

SOURCE = """
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda::wmma;
template <class Element, class Left, class Right, layout_t Order>
__global__ void product(const Element *a, const Element *b, float *c, int line) {
  __shared__ __align__(32) Element tile[16 * 24];
  for (int at = threadIdx.x; at < 16 * 24; at += 32) tile[at] = b[at];
  __syncwarp();
  fragment<matrix_a, 16, 16, 16, Element, Left> left;
  fragment<matrix_b, 16, 16, 16, Element, Right> right;
  fragment<accumulator, 16, 16, 16, float> sum;
  load_matrix_sync(sum, c, 24, Order);
  load_matrix_sync(left, a, line);
  load_matrix_sync(right, tile, 24);
  mma_sync(sum, left, right, sum);
  store_matrix_sync(c, sum, 24, mem_row_major);
}
template <class Word> __global__ void strided(Word *out, int stride) {
  __shared__ Word cells[1024];
  cells[threadIdx.x * stride] = out[0];
  __syncthreads();
  out[threadIdx.x] = cells[out[1] == out[2] ? threadIdx.x : 0];
}
__device__ bool operator==(uint4 one, uint4 other) { return one.x == other.x; }
"""
PRODUCTS = {
    "product<__half, row_major, col_major, mem_col_major>": (np.float16, False, True, True),
    "product<__nv_bfloat16, col_major, row_major, mem_row_major>": (ml_dtypes.bfloat16, True, False, False),
}


def run(name, *arguments, threads=32):
    module = compile_ptx(SOURCE, names=[*PRODUCTS, "strided<short>", "strided<int>", "strided<uint4>"])
    *buffers, number = arguments
    values = (*map(Address, range(len(buffers))), np.int32(number))
    launch = Launch(module.ptx, module.names[name], (1, 1, 1), (threads, 1, 1), values, buffers, count=True)
    return open_device("cpu").run(launch)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_warp_multiplies_matrices(name):
    element, *transposed = PRODUCTS[name]
    given = np.random.default_rng(0).integers(-9, 9, (3, 16, 24)).astype(np.float32)
    a, b, c = (one[:, :16].T if flips else one[:, :16] for one, flips in zip(given, transposed, strict=True))
    result = run(name, given[0].astype(element), given[1].astype(element), given[2], 24).buffers[2]
    assert np.array_equal(result[:, :16], a @ b + c)
    assert np.array_equal(result[:, 16:], given[2][:, 16:])


@pytest.mark.parametrize(("line", "threads"), [(20, 32), (24, 31)])
def test_a_matrix_needs_aligned_lines_and_a_whole_warp(line, threads):
    factor = np.zeros(16 * 24, np.float16)
    with pytest.raises(KernelFault, match="matrix"):
        run(next(iter(PRODUCTS)), factor, factor, factor.astype(np.float32), line, threads=threads)


@pytest.mark.parametrize(
    ("word", "stride", "conflicts"),
    [
        *[("int", 0, 0), ("int", 1, 0), ("int", 2, 1), ("int", 3, 0), ("int", 32, 31)],
        *[("short", 1, 0), ("short", 2, 0), ("short", 4, 1), ("uint4", 1, 0), ("uint4", 2, 4)],
    ],
)
def test_bank_conflicts_are_counted(word, stride, conflicts):
    assert run(f"strided<{word}>", np.zeros(128, np.int32), stride).counts.bank_conflicts == conflicts
