"""The GPU device's own logic, in a real worker, with a stand-in for CuPy."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from devices.ptx_harness import BFLOAT, launch_of

from halfconv.devices.interface import DeviceError, KernelFault
from halfconv.devices.select import WorkerDevice, open_device

SOURCE = """__constant__ float bias = 1;
    __global__ void k(float *x, int to, int from, __nv_bfloat16 scale) {
        while (to == 99) atomicAdd(x, 1);
        x[to] = x[from] * float(scale) + bias; }"""


def launch(to=0, source=1, **more):
    return launch_of(SOURCE, np.float32([1, 2]), to, source, BFLOAT.type(3), **more)


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    (folder / "cupy").mkdir()
    (folder / "cupy/__init__.py").touch()
    shutil.copy(Path(__file__).with_name("cupy_stand_in.py"), folder / "cupy/cuda.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with closing(WorkerDevice("auto")) as opened:
            yield opened


def test_auto_finds_it(device):
    assert (device.kind, device.name, device.arch) == ("gpu", "Stand-in", "sm_90")


def test_without_a_card_auto_is_the_cpu_and_gpu_says_what_to_do(device, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with closing(WorkerDevice("auto")) as fallback:
        assert fallback.kind == "cpu"
    with closing(WorkerDevice("gpu")) as absent, pytest.raises(DeviceError, match="extra `gpu`"):
        absent.identify()


def test_symbols_last_for_one_launch(device):
    assert device.run(launch(symbols={"bias": np.float32([10])})).buffers[0].tolist() == [16, 2]
    assert device.run(launch()).buffers[0].tolist() == [7, 2]


def test_timing_is_the_median_after_warm_up_and_leaves_the_results_alone(device):
    outcome = device.run(launch(0, 0, repeats=3))
    assert outcome.buffers[0].tolist() == [4, 2]
    assert outcome.seconds == 0.036  # Of the fifth, sixth and seventh launches.
    assert device.run(launch()).seconds is None


def test_reading_a_guard_gives_nan(device):
    assert np.isnan(device.run(launch(source=2)).buffers[0][0])


@pytest.mark.parametrize(
    ("to", "expected"),
    [(2, "offset 8 of buffer 0"), (-1, "offset -4 of buffer 0"), (10**6, "CUDA error 700"), (99, "runaway")],
)
def test_after_a_fault_it_runs_again(device, to, expected):
    with pytest.raises(KernelFault, match=expected):
        device.run(launch(to))
    assert device.run(launch()).buffers[0].tolist() == [7, 2]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"code": "nonsense"}, "INVALID_IMAGE"),
        ({"arguments": ()}, "takes 4"),
        ({"grid": (0, 1, 1)}, "the grid"),
    ],
)
def test_bad_launches_are_not_faults(device, change, expected):
    with pytest.raises(DeviceError, match=expected):
        device.run(replace(launch(), **change))


def test_an_unknown_kind_is_refused():
    with pytest.raises(DeviceError, match="choose auto, gpu or cpu"):
        open_device("tpu")
