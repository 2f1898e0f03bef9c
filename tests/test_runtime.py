"""Programs on the CPU device's replacement runtime, and on a GPU where there is one."""

import re
import subprocess
from pathlib import Path

import pytest
from test_run import survivors

from halfconv.programs import process
from halfconv.programs.build import build
from halfconv.programs.toolchain import find_gpu
from halfconv.project import Source

TESTS = Path(__file__).parent
CASES = sorted(path.name for path in (TESTS / "cases").glob("*.cu"))
AREAS = ["memory", "many_allocations", "boxes", "symbols", "streams", "kernels", "errors", "threads"]


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu" and find_gpu() is None:
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="module")
def folder():
    with process.scratch() as path:
        yield path


@pytest.fixture(scope="module")
def calls(device, folder):
    """The other programs here use the legacy default stream."""
    flags = ("--default-stream", "per-thread", "-lpthread")
    return build([Source(str(TESTS / "run/calls.cu"), extra_args=flags)], folder, device)


@pytest.fixture(scope="module")
def endings(folder):
    return build([Source(str(TESTS / "run/endings.cu"), extra_args=("-lcublas",))], folder, "cpu")


@pytest.fixture
def run(capfd):
    def run(executable, *arguments, timeout=120, **settings):
        ending = process.run(executable, arguments, stdin=subprocess.DEVNULL, timeout=timeout, **settings)
        return ending, *capfd.readouterr()

    return run


@pytest.mark.parametrize("area", AREAS)
def test_runtime_calls(calls, run, area):
    ending, out, _ = run(calls, area)
    assert (ending.status, out) == (0, "passed\n")


def test_every_case_passes_its_own_check(device, folder, run, tmp_path):
    """They are built as one program, since most of a build is the reading of CUDA's headers."""
    names = [Path(name).stem for name in CASES]
    lines = [f'#include "{TESTS}/cases/case.h"', "#include <cstring>", "#include <algorithm>"]
    for name in names:
        path = TESTS / f"cases/{name}.cu"
        lines += [f"namespace case_{name} {{", f'#include "{path}"', "}"]
        lines += [f"#undef {macro}" for macro in re.findall(r"#define (\w+)", path.read_text())]
    choices = "".join(f'if (!strcmp(words[1], "{name}")) return case_{name}::main();' for name in names)
    (tmp_path / "cases.cu").write_text(
        "\n".join([*lines, f"int main(int, char **words) {{ {choices} return 9; }}"])
    )
    executable = build([Source(str(tmp_path / "cases.cu"))], folder, device)
    assert {name: run(executable, name)[0].status for name in names} == dict.fromkeys(names, 0)


@pytest.mark.parametrize("relocatable", [False, True])
def test_files_keep_their_private_names(device, folder, run, tmp_path, relocatable):
    private = """#include <cstdio>
        static __device__ int own = VALUE;
        static __device__ __noinline__ int get() { return own++; }
        """
    (tmp_path / "a.cu").write_text(
        private
        + """#ifdef __CUDACC_RDC__
        extern __device__ int common;
        __device__ int twice(int);
        #else
        static __device__ int common = 30;
        static __device__ int twice(int n) { return 2 * n; }
        #endif
        static __global__ void show() { printf("a %d\\n", twice(common) + get()); }
        void other();
        int main() { show<<<1, 1>>>(); other(); return cudaDeviceSynchronize(); }"""
    )
    (tmp_path / "b.cu").write_text(
        private
        + """__device__ int common = 30;
        __device__ int twice(int n) { return 2 * n; }
        static __global__ void show() { printf("b %d\\n", get()); }
        void other() { show<<<1, 1>>>(); }"""
    )
    flags = ("-rdc=true",) * relocatable
    sources = [
        Source(str(tmp_path / name), (), (f"VALUE={n}",), flags) for name, n in (("a.cu", 1), ("b.cu", 2))
    ]
    ending, out, _ = run(build(sources, folder, device))
    assert (ending.status, out) == (0, "a 61\nb 2\n")


def test_a_kernel_prints_when_the_host_waits(endings, run):
    assert run(endings, "print")[1] == "started\nhost\ndevice 3 2.5 text\n"


def test_threads_that_repeat_each_other_move_in_step(endings, run):
    ending, out, _ = run(endings, "twins")
    assert (out, ending.launches) == ("started\n1\n", ())


def test_a_fault_is_named_and_stays_until_a_reset(endings, run):
    ending, out, err = run(endings, "fault")
    assert out == "started\ndevice 32 2.5 text\n0 700 700 700 0 "
    assert "speak faulted: out-of-bounds write of 4 bytes" in err and "offset 128 of allocation 1" in err
    assert [str(problem) for problem in ending.problems] == err.splitlines()


def test_an_invalid_launch_is_reported(endings, run):
    ending, out, err = run(endings, "invalid")
    assert (ending.status, out) == (0, "started\ncudaErrorInvalidConfiguration\n")
    assert "shapes::fill<1> was not launched" in err and "[invalid-launch]" in err


@pytest.mark.parametrize(
    ("way", "words", "name"),
    [
        ("graph", ["cudaGraphCreate"], "unsupported-call"),
        ("library", ["cublasCreate"], "unsupported-call"),
        ("heap", ["grow", "malloc"], "unsupported-kernel"),
    ],
)
def test_what_is_unsupported_stops_the_program_by_name(endings, run, way, words, name):
    ending, out, err = run(endings, way)
    assert (ending.status, out) == (2, "started\n")
    assert all(word in err for word in words)
    assert [problem.name for problem in ending.problems] == [name]


def test_a_forked_child_cannot_use_the_device(endings, run):
    ending, out, _ = run(endings, "fork")
    assert (ending.status, out) == (0, "started\ncudaErrorInitializationError\n")


def test_a_crash_names_its_signal_and_keeps_the_counts(endings, run):
    ending, _, _ = run(endings, "crash", profile=True)
    assert ending.status in (135, 139) and ending.signal in str(ending.failure)
    (launch,) = ending.launches
    keys = "kernel", "threads", "global_accesses", "global_bytes", "global_sectors"
    assert [launch[key] for key in keys] == ["shapes::fill<0>", 32, 32, 128, 4]


def test_two_programs_run_at_once_and_a_busy_kernel_is_known(endings, run):
    with process.start(endings, ["hang"], timeout=120, stdout=subprocess.DEVNULL) as first:
        assert run(endings, "nothing")[0].status == 0
        while b'"running": "spin"' not in b"".join(
            map(Path.read_bytes, endings.path.parent.glob("journal-*"))
        ):
            assert first.poll(0.1) is None
        assert first.stop().kernel == "spin"


@pytest.mark.parametrize(("way", "timeout", "status"), [("daemon", 120, 0), ("hang", 2, 124)])
def test_no_process_is_left(endings, run, way, timeout, status):
    ending, _, _ = run(endings, way, timeout=timeout, environment={"MARK": str(endings.path)})
    assert ending.status == status and ending.timed_out == (way == "hang")
    assert survivors(f"MARK={endings.path}") == []
