"""How `halfconv check` judges printed text and recorded values."""

import math

import numpy as np
import pytest

from halfconv.check import store
from halfconv.check.measure import FLOAT, difference, error_of_floats_in
from halfconv.check.printed import compare_text

POLYBENCH = "Non-Matching CPU-GPU Outputs Beyond Error Threshold of 0.05 Percent: "


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("rel_l2=1.0e-08 worst=2.0e-08", "rel_l2=3.0e-04 worst=5.0e-04"),
        (POLYBENCH + "0", POLYBENCH + "3817"),
        ("0 of 1000 values are wrong", "12 of 1000 values are wrong"),
        ("maxError: 0.000000", "maxError: 0.001953"),
        ("L1 norm: 1.7E-07", "L1 norm: 4.1E-04"),
        ("GPU Time in seconds:\n0.001320", "GPU Time in seconds:\n0.000710"),
        ("kernel 1.2 ms, 310.5 GB/s", "kernel 700 us, 540.1 GB/s"),
        ("at 0x7f001200", "at 0x7f3ab000"),
        ("sum =  1000.25", "sum =   999.75"),
        ("mean 0.12", "mean 0.13"),
        ("checksum: 62fabba0", "checksum: 2b558000"),
        ("done at line 47", "done at line 432"),
        ("size  time (ms)  sum\n64  0.50  9.000", "size  time (ms)  sum\n64  0.31  9.001"),
        ("y[0] = 4.000\ny[1] = 9.000", "y[1] = 9.001\ny[0] = 4.000"),
        ("y: 1.5000 -2.2500 0.0010 3.0000", "y: 1.5000 -2.2500 0.0014 3.0010"),
        ("y[0] = 4.0000\ny[1] = 0.0010", "y[0] = 4.0010\ny[1] = -0.0010"),
    ],
)
def test_shown_and_not_failed(before, after):
    changes = compare_text(before, after, 1e-2, in_step=True)
    assert changes and not any(change.fails for change in changes)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("PASS", "FAIL"),
        ("passed in 3 ms", "failed in 3 ms"),
        ("ok\nok\nbad", "ok\nbad\nbad"),
        ("done", "done\nmismatch at 4"),
        ("sum = 1000.25", "sum = 1020.25"),
        ("sum = 1000.25", "sum = -nan"),
        ("mean = 5.0e-04", "mean = 0.0e+00"),
        ("time 3 ms, energy 5.000", "time 3 ms, energy 6.000"),
        ("checksum=1200 errors=0", "checksum=1500 errors=0"),
        ("err=1e-8 total=5.000", "err=1e-4 total=6.000"),
        ("time,value\n1,0.249\n2,0.500", "time,value\n1,0.000\n2,0.500"),
        ("Time: 3 ms\n2.500", "Time: 3 ms\n2.700"),
        ("u at time 0.5:\n1.000 2.000", "u at time 0.5:\n1.000 3.000"),
        ("time step 10: 3.000", "time step 10: 4.000"),
        ("4\n7", "7\n4"),
        ("L2 norm = 12.50", "L2 norm = 14.00"),
        ("speed 3.000 m/s", "speed 4.000 m/s"),
        ("Time:\n0.10\nResult:\n2.500", "Time:\n0.10\nResult:\n2.700"),
        ("step 100000 value 0.5000", "step 100000 value 0.6000"),
    ],
)
def test_failed(before, after):
    assert any(change.fails for change in compare_text(before, after, 1e-2, in_step=True))


def test_loops_of_different_lengths_are_judged_by_their_last_lines():
    def fails(last):
        after = f"step 1: x 1.000\nstep 2: x 1.500\nstep 3: x {last}"
        changes = compare_text("step 1: x 1.000\nstep 2: x 2.000", after, 1e-2, in_step=False)
        return any(change.fails for change in changes)

    assert (fails("2.004"), fails("2.400")) == (False, True)


def test_only_a_number_that_the_original_does_not_repeat_is_excused():
    def fails(after, again):
        return any(one.fails for one in compare_text("a 500 b 2.000000", after, 1e-2, True, again))

    assert not fails("a 300 b 2.001000", "a 503 b 2.000000")
    assert fails("a 300 b 2.500000", "a 503 b 2.000004")


@pytest.mark.parametrize("element", ["f4", "f8"])
@pytest.mark.parametrize("header", [b"", b"P 1 7\n"])
@pytest.mark.parametrize("factor", [1.001, 1.25])
def test_floats_are_found_in_a_binary_file(element, header, factor):
    values = np.random.default_rng(0).normal(size=501).astype("f4").astype(element)
    error = error_of_floats_in(header + values.tobytes(), header + (values * factor).tobytes())
    assert (factor - 1) / 2 < error < (factor - 1) * 2


@pytest.mark.parametrize(("element", "low", "high"), [("u1", 60, 70), ("u1", 0, 255), ("i4", 0, 10**6)])
def test_pixels_and_integers_are_not_taken_for_floats(element, low, high):
    values = np.random.default_rng(0).integers(low, high, 4001).astype(element)
    assert error_of_floats_in(values.tobytes(), (values + 1).tobytes()) is None


def test_a_marker_that_came_through_does_not_hide_an_error():
    want, got = np.float32([3e38, 3, 4, np.nan]), np.float32([3e38, 3, 0, 7])
    found = difference(want.tobytes(), got.tobytes(), FLOAT)
    assert (found.relative_l2, found.flushed, found.already_non_finite, found.worst.index) == (0.8, 1, 1, 2)


def test_in_a_struct_of_unknown_type_floats_may_round_and_integers_may_not_change():
    want = np.array([(1.5, 7), (2.5, -1)], "f4,i4")
    rounded, relabelled = np.array([(1.501, 7), (2.5, -1)], "f4,i4"), np.array([(1.5, 8), (2.5, -2)], "f4,i4")
    assert 0 < difference(want.tobytes(), rounded.tobytes(), None).relative_l2 < 1e-3
    assert difference(want.tobytes(), relabelled.tobytes(), None).relative_l2 == math.sqrt(0.5)


@pytest.mark.parametrize("size", [store.SAMPLE + 4, 4 * 300007, 1 << 32])
def test_a_sample_is_bounded_aligned_and_spread_over_its_buffer(size):
    windows = store.windows(size)
    assert sum(length for _, length in windows) == store.SAMPLE
    assert all(start % 8 == 0 and start + length <= size for start, length in windows)
    assert (
        windows[0][0] == 0
        and sum(windows[-1]) > size - 8
        and len({start % 16384 for start, _ in windows}) > 8
    )
