"""`halfconv.convert` and `halfconv.load`."""

from pathlib import Path

import numpy as np
import pytest
from harness import SAXPY, convert, elementwise

import halfconv


@pytest.fixture(scope="module")
def saxpy():
    return halfconv.load(halfconv.convert(SAXPY, language="cuda"), "saxpy", device="auto")


@pytest.mark.parametrize("n", [0, 1, 1000, 100_003])
def test_float32_arrays_go_in_and_come_out(saxpy, n):
    x, y = np.random.default_rng(0).uniform(0.5, 1, (2, n)).astype(np.float32)
    before, expected = x.copy(), 2.5 * x + y
    saxpy((n // 256 + 1,), (256, 1, 1), (np.int32(n), 2.5, x, y))
    np.testing.assert_allclose(y, expected, rtol=2e-3)
    np.testing.assert_array_equal(x, before)


def test_half_arrays_and_matrices_are_taken_as_they_are(saxpy):
    y = np.ones((3, 5), np.float16)
    saxpy(1, 32, (15, 2, np.ones((3, 5), np.float32), y))
    assert (y == 3).all()


def test_one_array_may_be_passed_twice(saxpy):
    y = np.ones(8, np.float32)
    saxpy(1, 8, (8, 2, y, y))
    assert (y == 3).all()


def test_overflow_is_never_silent(saxpy):
    with pytest.warns(RuntimeWarning, match="8 values of y came back infinite"):
        saxpy(1, 8, (8, 1000, np.full(8, 100, np.float32), np.ones(8, np.float32)))
    with pytest.warns(RuntimeWarning, match="1 values of x overflow"):
        saxpy(1, 8, (0, 1, np.array([1e6], np.float32), np.ones(1, np.float32)))


ONES = np.ones(8, np.float32)


@pytest.mark.parametrize(
    ("grid", "arguments", "error", "cause"),
    [
        (1, (8, 2, ONES), TypeError, "takes 4 arguments"),
        (1, (8, 2, ONES, np.ones(8)), TypeError, "y must hold float32 or float16, not float64"),
        (1, (8, 2, [1.0], ONES), TypeError, "x must be a NumPy array"),
        (1, (8.5, 2, ONES, ONES), TypeError, "n must be"),
        (1, (1 << 40, 2, ONES, ONES), TypeError, "n must be"),
        (1, (4, 2, ONES[::2], ONES), ValueError, "C-contiguous"),
        (0, (8, 2, ONES, ONES), ValueError, "positive sizes"),
        (2, (9, 2, ONES, ONES), halfconv.Error, "out-of-bounds"),
    ],
)
def test_bad_calls_say_what_is_wrong_and_change_nothing(saxpy, grid, arguments, error, cause):
    with pytest.raises(error, match=cause):
        saxpy(grid, 8, arguments)
    assert (ONES == 1).all()


def test_a_kept_kernel_runs_in_float():
    result = convert(
        "__global__ void k(float *y) { __shared__ float s; s = 1e9f; __syncthreads(); y[threadIdx.x] = s; }"
    )
    y = np.zeros(4, np.float32)
    halfconv.load(result, "k", device="cpu")(1, 4, (y,))
    assert (y == np.float32(1e9)).all()


def test_one_array_cannot_be_both_half_and_float():
    kernel = halfconv.load(
        convert(elementwise("y[i] = x[i];", above="#pragma halfconv keep(x)")), "k", device="cpu"
    )
    with pytest.raises(ValueError, match="different formats"):
        kernel(1, 8, (ONES, ONES, 8))


@pytest.mark.parametrize(
    "call",
    [
        lambda: halfconv.convert(""),
        lambda: halfconv.convert(SAXPY, language="fortran"),
        lambda: halfconv.convert(SAXPY, storage="int8"),
        lambda: halfconv.load(convert(SAXPY), "daxpy"),
        lambda: halfconv.load(convert(SAXPY), "saxpy", device="tpu"),
        lambda: halfconv.load(convert(elementwise("y[i] = c;", above="__constant__ float c;")), "k"),
    ],
)
def test_unusable_input_raises_one_kind_of_error(call, capsys):
    with pytest.raises(halfconv.Error) as caught:
        call()
    assert caught.value.diagnostic.severity == "error"
    assert capsys.readouterr() == ("", "")


def test_the_manuals_example_runs():
    manual = (Path(__file__).parent.parent / "docs" / "python.md").read_text()
    names = {}
    exec(manual.split("```python")[1].split("```")[0], names)
    assert names["y"][-1] == 3.5
