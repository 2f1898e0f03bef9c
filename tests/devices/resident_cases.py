"""Arrays on a GPU that is a stand-in. test_tensors.py runs these in a process of their own."""

import numpy as np
import pytest
from devices import driver_stand_in as gpu
from harness import SAXPY, blocks, convert, uniform

import halfconv

N = 70_003
GEOMETRY = blocks(N, 256), 256
X, Y = uniform(N), uniform(N, seed=1)
EXPECTED = (2 * X + Y).astype(np.float16)


@pytest.fixture(scope="module")
def saxpy(tmp_path_factory):
    gpu.install(tmp_path_factory.mktemp("driver"))
    return halfconv.load(convert(SAXPY), "saxpy", device="cpu")


@pytest.fixture(autouse=True)
def calls():
    gpu.calls.clear()
    yield gpu.calls
    assert gpu.state.depth == 0


def test_half_is_used_where_it_is_in_its_own_stream(saxpy, calls):
    x, y = (gpu.Array(one.astype(np.float16), stream=0x7000) for one in (X, Y))
    saxpy(*GEOMETRY, (N, 2, x, y))
    ((kind, stream, entry),) = calls
    assert (kind, stream) == ("launch", 0x7000) and "saxpy_half_x8" in entry
    np.testing.assert_array_equal(y.get(), EXPECTED)


def test_the_real_address_and_the_registers_choose_the_entry(saxpy, calls, monkeypatch):
    whole, y = gpu.Array(np.zeros(N + 1, np.float16)), gpu.Array(Y.astype(np.float16))
    saxpy(*GEOMETRY, (N, 2, gpu.Array(X.astype(np.float16), address=whole.address + 2), y))
    np.testing.assert_array_equal(y.get(), EXPECTED)
    monkeypatch.setattr(gpu.state, "most_threads", 128)
    saxpy(*GEOMETRY, (N, 2, y, y))
    assert len(calls) == 2 and not any("_x8" in entry for *_, entry in calls)


def test_several_streams_are_joined(saxpy, calls):
    x, y = (gpu.Array(one.astype(np.float16), stream) for one, stream in ((X, 8), (Y, 9)))
    saxpy(*GEOMETRY, (N, 2, x, y))
    assert [one[:2] for one in calls] == [("wait", 9), ("launch", 8), ("wait", 8)]


def test_floats_are_converted_on_the_gpu_and_only_results_come_back(saxpy, calls):
    fine = X * np.float32(1 + 2**-14)
    x, y = gpu.Array(fine), gpu.Array(Y)
    saxpy(*GEOMETRY, (N, 2, x, y))
    np.testing.assert_array_equal(y.get(), EXPECTED)
    np.testing.assert_array_equal(x.get(), fine)
    kinds = [one[0] for one in calls]
    assert kinds.count("allocate") == kinds.count("free") > 0


def test_overflow_warns_each_way(saxpy):
    with pytest.warns(RuntimeWarning) as said:
        saxpy(1, 32, (3, 2, gpu.Array(np.float32([1e6, 4e4, 1])), gpu.Array(np.float32([0, 0, 0]))))
    assert [str(one.message)[:18] for one in said] == ["1 values of x over", "2 values of y came"]


def test_bfloat16(saxpy):
    kernel = halfconv.load(convert(SAXPY, storage="bfloat16"), "saxpy", device="cpu")
    x, y = gpu.Array(np.float32([1e9, 3]).astype("bfloat16")), gpu.Array(np.float32([0, 1]))
    kernel(1, 32, (2, 2, x, y))
    np.testing.assert_allclose(y.get(), [2e9, 7], rtol=2**-8)


def test_what_cannot_be_passed_is_named(saxpy, calls):
    good, strided = gpu.Array(X), gpu.Array(X)
    strided.__cuda_array_interface__ |= {"shape": (5,), "strides": (8,)}
    for x, error, cause in [
        (X, TypeError, "x is on the host"),
        (strided, ValueError, "C-contiguous"),
        (gpu.Array(X.astype(np.int32)), TypeError, "must hold float32 or float16"),
    ]:
        with pytest.raises(error, match=cause):
            saxpy(1, 32, (5, 2, x, good))
    assert not calls
