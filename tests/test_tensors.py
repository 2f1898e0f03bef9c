"""`halfconv.load` with the arrays of other libraries."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import SAXPY, blocks, convert, uniform

import halfconv
from halfconv.programs.toolchain import find_gpu

N = 70_003
X, Y = uniform(N), uniform(N, seed=1)
EXPECTED = (2 * X + Y).astype(np.float16)


def saxpy(x, y, **options):
    halfconv.load(convert(SAXPY, **options), "saxpy", device="cpu")(blocks(N, 256), 256, (N, 2, x, y))


def test_an_array_on_the_host_is_taken_through_dlpack():
    class Foreign:
        def __init__(self, values):
            self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    y = Y.astype(np.float16)
    saxpy(Foreign(X), Foreign(y))
    np.testing.assert_array_equal(y, EXPECTED)


def test_arrays_on_a_gpu_that_is_a_stand_in():
    cases = Path(__file__).with_name("devices") / "resident_cases.py"
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "storage"), [("half", "half"), ("float", "half"), ("bfloat16",) * 2])
def test_pytorch(device, dtype, storage):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    x, y = (
        torch.tensor(one, dtype=getattr(torch, dtype), device=device, requires_grad=True) for one in (X, Y)
    )
    expected, address = (2 * x.float() + y.float()).to(getattr(torch, storage)), y.data_ptr()
    saxpy(x, y, storage=storage)
    assert y.data_ptr() == address and torch.equal(y.float(), expected.float())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_cupy(dtype):
    cupy = pytest.importorskip("cupy")
    if not find_gpu():
        pytest.skip("there is no GPU")
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.asarray(X, dtype), cupy.asarray(Y, dtype)
        saxpy(x, y)
        np.testing.assert_array_equal(y.get(), EXPECTED)
