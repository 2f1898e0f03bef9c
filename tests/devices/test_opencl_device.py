"""The OpenCL device: faults, arguments and the choice of a platform."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from halfconv.devices.interface import (
    Address,
    CompileError,
    DeviceError,
    KernelFault,
    Launch,
    Local,
    OpenClSource,
)
from halfconv.devices.opencl.platforms import choose, loader_settings

SOURCE = OpenClSource("""
__kernel void shift(__global const float *x, __global float *y, int by, __local float *held) {
  held[get_local_id(0)] = x[(int)get_global_id(0) + by];
  barrier(CLK_LOCAL_MEM_FENCE);
  y[get_global_id(0)] = held[get_local_id(0)] + 1;
}
__kernel __attribute__((reqd_work_group_size(64, 1, 1))) void last(__global volatile int *x) {
  while (x[1]);
  printf("%d", x[1]);
  x[0] = get_local_id(0);
}
""")
X = np.arange(256, dtype=np.float32)


def shift(by=0, y=X, **settings):
    arguments = Address(0), Address(1), np.int32(by), Local(256)
    return Launch(SOURCE, "shift", (2, 1, 1), (64, 1, 1), arguments, (X, y), **settings)


def test_local_arguments_offsets_and_timing(each_opencl):
    outcome = each_opencl.run(shift(offset=(5, 0, 0), repeats=2))
    assert outcome.buffers[1].tolist() == (X + ((X >= 5) & (X < 133))).tolist()
    assert 0 < outcome.seconds < 60


def test_pointers_into_one_buffer_at_any_distance(each_opencl):
    arguments = Address(0, 4), Address(0, 4 * 128 + 8), np.int32(-1), Local(256)
    values = np.arange(258, dtype=np.float32)
    (after,) = each_opencl.run(replace(shift(), arguments=arguments, buffers=(values,))).buffers
    assert after.tolist() == [*range(130), *range(1, 129)]


def test_stray_accesses_are_noticed_and_the_device_goes_on(each_opencl):
    with pytest.raises(KernelFault, match="write at byte offset 508 of buffer 1, which has 508 bytes"):
        each_opencl.run(shift(y=X[:127]))
    with pytest.raises(KernelFault, match="out-of-bounds"):
        each_opencl.run(shift(by=-(1 << 30)))
    assert np.isnan(each_opencl.run(shift(by=-1)).buffers[1][0])


def test_a_read_just_past_whole_granules_is_a_fault(opencl):
    with pytest.raises(KernelFault, match="out-of-bounds"):
        opencl.run(shift(by=129))


def test_a_race_shows_when_run_backwards_and_a_runaway_is_stopped(opencl):
    launch = Launch(SOURCE, "last", (1, 1, 1), (64, 1, 1), (Address(0),), (np.zeros(2, np.int32),))
    with pytest.raises(KernelFault, match="runaway"):
        opencl.run(replace(launch, buffers=(np.ones(2, np.int32),), time_limit=0.1))
    forwards, backwards = (opencl.run(replace(launch, contrary=way)).buffers[0][0] for way in (False, True))
    assert forwards + backwards == 63
    assert opencl.run(shift(contrary=True)).buffers[1].tolist() == (X + (X < 128)).tolist()


def test_what_a_build_says(opencl):
    entries = opencl.build(SOURCE)
    assert entries["shift"].takes((32, 2, 1)) and not entries["shift"].takes((1 << 20, 1, 1))
    assert entries["last"].takes((64, 1, 1)) and not entries["last"].takes((32, 1, 1))
    with pytest.raises(CompileError) as caught:
        opencl.build(OpenClSource("__kernel void k(__global int *x) { x[0] = missing; }"))
    assert "undeclared identifier 'missing'" in caught.value.first_error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"entry": "absent"}, "no kernel absent"),
        ({"arguments": (Address(0),)}, "takes 4 arguments, not 1"),
        ({"arguments": (Address(0), Address(1), np.int64(0), Local(256))}, "INVALID_ARG_SIZE"),
        ({"arguments": (Address(0), Address(1), np.int32(0), Local(1 << 30))}, "bytes of local memory"),
        ({"block": (1 << 20, 1, 1)}, "INVALID_WORK_(GROUP|ITEM)_SIZE"),
        ({"code": ".entry k() {}"}, "opened for opencl"),
    ],
)
def test_a_bad_launch_is_no_fault(opencl, change, message):
    with pytest.raises(DeviceError, match=message):
        opencl.run(replace(shift(), **change))


def test_a_changed_header_is_built_again(opencl, tmp_path):
    text = '#include "value.h"\n__kernel void k(__global int *x) { x[0] = VALUE; }'
    source = OpenClSource(text, (f"-I{tmp_path}",))
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        opencl.build(source)
        launch = Launch(source, "k", (1, 1, 1), (1, 1, 1), (Address(0),), (np.zeros(1, np.int32),))
        assert opencl.run(launch).buffers[0][0] == value


AS_A_GPU = """
import numpy as np, pytest
from types import SimpleNamespace
from halfconv.devices.interface import DeviceError, KernelFault
from halfconv.devices.opencl.memory import GuardedBuffer
from halfconv.devices.opencl.platforms import choose, import_pyopencl
cl = import_pyopencl()
queue = cl.CommandQueue(context := cl.Context([choose(cl, "cpu")]))
elsewhere = SimpleNamespace(**vars(cl) | {"device_type": SimpleNamespace(CPU=0)})
source = "__kernel void k(__global int *x, int at) { x[at] = 7; }"
kernel = cl.Program(queue.context, source).build().all_kernels()[0]
buffer = GuardedBuffer(elsewhere, queue, bytes(40), 4, 4, 0xFF)
kernel(queue, (1,), None, buffer.at(4), np.int32(2))
assert np.frombuffer(buffer.download(0), np.int32).tolist() == [0, 0, 0, 7, 0, 0, 0, 0, 0, 0]
kernel(queue, (1,), None, buffer.at(4), np.int32(1000))
pytest.raises(KernelFault, buffer.download, 0).match("byte offset 4004")
pytest.raises(DeviceError, buffer.at, 8).match("must start a multiple of")
"""


def test_the_guards_of_a_device_with_memory_of_its_own(opencl):
    done = subprocess.run([sys.executable, "-c", AS_A_GPU], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def fake_pyopencl(*devices):
    platform = SimpleNamespace(name="platform")
    made = [
        SimpleNamespace(
            name=name, type=kind, extensions=extensions, platform=platform, compiler_available=True
        )
        for name, kind, extensions in devices
    ]
    return SimpleNamespace(
        Error=LookupError,
        device_type=SimpleNamespace(CPU=2, GPU=4),
        get_platforms=lambda: [SimpleNamespace(get_devices=lambda: made)],
        choose_devices=lambda interactive, answers: [made[int(answers[0])]],
    )


def test_the_choice_of_a_device(monkeypatch):
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    cpus = ("plain", 2, ""), ("half", 2, "cl_khr_fp16")
    cl = fake_pyopencl(*cpus, ("card", 4, ""))
    assert [choose(cl, kind).name for kind in ("auto", "gpu", "cpu")] == ["card", "card", "half"]
    with pytest.raises(DeviceError, match="no OpenCL platform has a GPU, only plain"):
        choose(fake_pyopencl(*cpus), "gpu")
    monkeypatch.setenv("PYOPENCL_CTX", "0")
    assert [choose(cl, kind).name for kind in ("auto", "gpu", "cpu")] == ["plain", "card", "plain"]
    monkeypatch.setenv("PYOPENCL_CTX", "7")
    with pytest.raises(DeviceError, match="PYOPENCL_CTX=7 names no OpenCL device"):
        choose(cl, "auto")


def test_the_users_own_list_of_runtimes_is_left_alone():
    assert (
        loader_settings({"OCL_ICD_VENDORS": "mine"}) == loader_settings({"OCL_ICD_FILENAMES": "mine"}) == {}
    )
    assert all(map(os.path.isfile, loader_settings({}).values()))
