"""The CPU device as its callers see it, and the life of its worker."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from devices.ptx_harness import BFLOAT, launch_of

from halfconv.devices.interface import Address, DeviceError, KernelFault
from halfconv.devices.select import WorkerDevice, open_device


@pytest.fixture
def device():
    return open_device("cpu")


@pytest.fixture
def increment():
    source = """__constant__ int step[2] = {1, 1}; __device__ int calls;
        __global__ void __launch_bounds__(64) k(int *x) {
            x[threadIdx.x] += step[0] + calls++; printf("x"); }"""
    return launch_of(source, np.int32([5, 6]))


@pytest.fixture
def endless():
    return launch_of("__global__ void k(int *x) { while (x[0] == 0) x[1]++; }", np.zeros(2, "i4"), block=64)


def works(device, increment):
    return device.run(increment).buffers[0].tolist() == [6, 6]


def state_of(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "gone"


def wait_for(process_id, *states):
    for _ in range(3000):
        if state_of(process_id) in states:
            return
        time.sleep(0.02)
    pytest.fail(f"the worker never became {states}")


def test_identity(device):
    assert (device.kind, device.name, device.arch) == ("cpu", "cpu", None)
    assert open_device("cpu") is device


def test_buffers_keep_their_types_and_shapes(device):
    source = """__global__ void k(__nv_bfloat16 *x, char *, bool *b, short *, __nv_bfloat16 s) {
        x[1] = s; *b = (size_t)x % 256 == 0; }"""
    x = np.arange(6).astype(BFLOAT).reshape(2, 3).T
    launch = launch_of(
        source, x, np.zeros((0, 3), "i1"), np.zeros(1, bool), np.array(7, "i2"), BFLOAT.type(9)
    )
    outcome = device.run(launch)
    assert [(b.dtype, b.shape) for b in outcome.buffers] == [(b.dtype, b.shape) for b in launch.buffers]
    assert outcome.buffers[0].astype(int).tolist() == [[0, 9], [1, 4], [2, 5]]
    assert outcome.buffers[2][0] and outcome.buffers[3] == 7 and x[0, 1] == 3
    assert outcome.counts is None and outcome.buffers[0].flags.writeable


def test_offsets_symbols_and_fresh_variables(device, increment):
    launch = replace(increment, arguments=(Address(0, 4),), symbols={"step": np.int32([10])}, count=True)
    outcome = device.run(launch)
    assert outcome.buffers[0].tolist() == [5, 16]
    assert outcome.counts.threads == 1
    assert works(device, increment)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"entry": "absent"}, "no entry called absent"),
        ({"grid": (0, 1, 1)}, "the grid"),
        ({"grid": (1, 65536, 1)}, "the grid"),
        ({"block": (1, 1, 65)}, "the block .* is not between"),
        ({"block": (8, 9, 1)}, "more than the 64 threads"),
        ({"arguments": ()}, "takes 1 arguments, not 0"),
        ({"arguments": (np.int32(0),)}, "argument 0 .* takes 8 bytes, not 4"),
        ({"arguments": (0,)}, "neither a NumPy scalar"),
        ({"arguments": (Address(1),)}, "points to buffer 1"),
        ({"symbols": {"absent": np.int32([1])}}, "no variable called absent"),
        ({"symbols": {"step": np.int32([1, 2, 3])}}, "holds 8 bytes, not 12"),
        ({"shared_bytes": -1}, "shared memory"),
        ({"code": ".entry k() {"}, "ends in the middle"),
    ],
)
def test_bad_launches_are_refused(device, increment, change, expected):
    with pytest.raises(DeviceError, match=expected):
        device.run(replace(increment, **change))
    assert works(device, increment)


def test_faults_and_the_default_limit_leave_the_device_usable(device, increment, endless):
    with pytest.raises(KernelFault, match="buffer 0, which has 0 bytes"):
        device.run(replace(increment, buffers=(np.zeros(0, "i4"),)))
    with pytest.raises(KernelFault, match="runaway loop"):
        device.run(endless)
    assert works(device, increment)


def test_a_dead_worker_is_replaced(increment, endless):
    with closing(WorkerDevice("cpu")) as device:
        idle = device.process_id
        os.kill(idle, signal.SIGKILL)
        os.waitid(os.P_PID, idle, os.WEXITED | os.WNOWAIT)  # It is a zombie before its threads have ended.
        assert works(device, increment)
        for number, error in ((signal.SIGSEGV, KernelFault), (signal.SIGABRT, DeviceError)):
            busy = device.process_id
            wait_for(busy, "S")
            killer = threading.Thread(target=lambda p=busy, n=number: (wait_for(p, "R"), os.kill(p, n)))
            killer.start()
            with pytest.raises(error, match=signal.strsignal(number)):
                device.run(replace(endless, instruction_limit=2**60))
            killer.join()
        assert works(device, increment)


CALLER = """
import pickle, sys
from halfconv.devices.select import open_device
short, endless = pickle.load(sys.stdin.buffer)
open("lark.py", "w").write("raise SystemExit('imported from the working folder')")
device = open_device("cpu")
device.run(short)
print(device.process_id, flush=True)
try:
    sys.stdin.buffer.read()
    device.run(endless)
except KeyboardInterrupt:
    print(device.run(short).buffers[0], device.process_id)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_the_worker_is_silent_and_ends_with_its_caller(tmp_path, increment, endless, number):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + CALLER
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, start_new_session=True, **pipes
    ) as caller:
        pickle.dump((increment, replace(endless, instruction_limit=2**60)), caller.stdin)
        caller.stdin.flush()
        workers = [int(caller.stdout.readline())]
        wait_for(workers[0], "S")
        caller.stdin.close()
        wait_for(workers[0], "R")
        os.killpg(caller.pid, number)
        output, errors = caller.stdout.read(), caller.stderr.read()
    if number == signal.SIGINT:
        assert output.startswith(b"[6 6] ")
        workers.append(int(output.split()[-1]))
    for worker in workers:
        wait_for(worker, "gone", "Z")
    assert errors == b""
    assert os.listdir(tmp_path) == ["lark.py"]
