"""Kernels whose code depends on the GPU, and files that clang cannot read all of."""

import numpy as np
import pytest
from harness import SAXPY, blocks, convert, elementwise, entry, names, uniform

import halfconv
from halfconv.devices.nvrtc import compile_ptx

N = 1003
BY_GPU = """
#define NEWEST 1000
#if __CUDA_ARCH__ >= 900
__device__ float gain(const float *x, int i) { return 4 * x[i]; }
#elif __CUDA_ARCH__ >= 800
__device__ float gain(const float *x, int i) { return 2 * x[i]; }
#else
__device__ float gain(const float *x, int i) { return x[i]; }
#endif
"""


@pytest.fixture(scope="module")
def by_gpu():
    body = "y[i] = gain(x, i);\n#if __CUDA_ARCH__ >= NEWEST\ny[i] = -x[i];\n#endif\n"
    return convert(elementwise(body, above=BY_GPU), check=True)


@pytest.mark.parametrize(("arch", "gain"), [("sm_75", 1), ("sm_86", 2), ("sm_90", 4), ("sm_100", -1)])
def test_each_gpu_gets_its_own_branch(by_gpu, arch, gain):
    assert entry(by_gpu)["validation"]["status"] == "passed"
    assert "other-gpus" in names(by_gpu)
    kernel = halfconv.load(by_gpu, "k", device="cpu")
    kernel.module = compile_ptx(by_gpu.source, arch=arch, names=list(kernel.module.names))
    x, y = uniform(N, 0.5, 1), np.zeros(N, np.float32)
    kernel(blocks(N, 128), 128, (x, y, N))
    np.testing.assert_array_equal(y, gain * x)


def test_a_buffer_that_one_gpu_needs_in_float_stays_float_for_all():
    body = "\n#if __CUDA_ARCH__ >= 900\natomicAdd(y, x[i]);\n#else\ny[i] = x[i];\n#endif\n"
    result = convert(elementwise(body))
    assert entry(result)["narrowed"] == ["x"]
    assert "k_half" in compile_ptx(result.source, arch="sm_90").ptx


def test_launch_bounds_follow_the_gpu_by_themselves():
    bounds = "\n".join(
        [
            "#if __CUDA_ARCH__ >= 900",
            "#define BOUNDS __launch_bounds__(512)",
            "#else",
            "#define BOUNDS __launch_bounds__(256)",
            "#endif\n",
        ]
    )
    output = convert(bounds + SAXPY.replace("void", "void BOUNDS")).source
    assert "#error" not in output
    assert "256, 1, 1" not in compile_ptx(output, arch="sm_90").ptx


def test_what_does_not_depend_on_a_missing_library_converts():
    above = """
        #include <cusparseMissing.h>
        typedef __nv_bfloat16 Stored;
        void check(cusparseStatus_t status);
        struct Gain {
          float value;
          void fetch() { check(cusparseGet(&value)); }
        };"""
    result = convert(
        elementwise("y[i] = x[i * sizeof(Stored)] * g.value;", "float *x, float *y, int n, Gain g", above)
    )
    assert entry(result)["status"] == "converted"
    assert "missing-header" in names(result)
    assert "nothing-converted" in names(convert(above))
