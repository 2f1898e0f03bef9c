"""`halfconv DIR --report` and `halfconv DIR -o OUTDIR`."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from halfconv.cli.main import main

SCALE = """__global__ void NAME(int n, const float *x, float *y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = FACTOR * x[i];
}
"""
COUNT = "__global__ void count(int *x) { x[threadIdx.x] += 1; }\n"
PINNED = "#pragma halfconv keep(x)\n__global__ void pinned(float *x) { x[threadIdx.x] += 1; }\n"
COMMAND = [sys.executable, "-m", "halfconv"]


def scale(name, factor="2.0f"):
    return SCALE.replace("NAME", name).replace("FACTOR", factor)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def swept(*words, status=0):
    assert main([*words, "--report", "report.json"]) == status
    return json.loads(Path("report.json").read_text())


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_tree_is_counted_the_same_by_any_number_of_workers(capsys):
    write(
        {
            "my src/a.cu": '#define GAIN 3.0f\n#include "part.cu"\n#include <lib/shared.cuh>\n' + COUNT,
            "my src/b.cu": "#include <lib/shared.cuh>\n" + PINNED,
            "my src/part.cu": scale("fragment", "GAIN"),
            "my src/include/lib/shared.cuh": scale("shared"),
            "my src/alone.h": scale("alone"),
            "my src/broken.cu": "int main( {\n",
            "my src/.git/hidden.cu": scale("hidden"),
            "my src/release/CMakeCache.txt": "",
            "my src/release/probe.cu": scale("probe"),
        }
    )
    os.symlink("..", "my src/include/loop")
    os.symlink("b.cu", "my src/again.cu")
    os.symlink("nowhere.cu", "my src/dangling.cu")
    os.mkfifo("my src/pipe.cu")
    assert main(["my src/alone.h", "-o", "my src/earlier.cu", "--no-check", "--report", "one.json"]) == 0
    capsys.readouterr()
    report, printed = swept("my src", "--no-check", "--jobs", "3"), capsys.readouterr()
    assert (swept("my src", "--no-check", "--jobs", "1"), capsys.readouterr()) == (report, printed)
    assert report["format"] == 1 and printed.err == ""
    assert report["totals"] == {"kernels": 5, "float_kernels": 4, "converted": 3, "packed": 3, "validated": 0}
    rows = {row["name"]: row for row in report["kernels"]}
    assert sorted(rows) == ["alone", "count", "fragment", "pinned", "shared"]
    assert [rows["alone"]] == json.loads(Path("one.json").read_text())["kernels"]
    unusable = {Path(one["path"]).name: one["name"] for one in report["unusable"]}
    assert unusable == {
        "broken.cu": "ill-formed-input",
        "dangling.cu": "unreadable-input",
        "pipe.cu": "unreadable-input",
    }
    assert [one["path"] for one in report["skipped"]] == ["my src/earlier.cu", "my src/release"]
    assert "its buffers must stay float (1)\n  my src/b.cu:3  pinned" in printed.out
    assert "it takes no float buffer (1)\n  my src/a.cu:4  count" in printed.out


@pytest.mark.slow
def test_options_reach_each_file(capsys):
    write({"src/a.cu": '#include "gain.h"\n' + scale("a", "GAIN"), "inc/gain.h": "#define GAIN 2.0f\n"})
    write({"src/b.cu": scale("b", "BIAS")})
    entry = {"directory": os.getcwd(), "file": "src/b.cu", "command": "nvcc -DBIAS=3.0f -c src/b.cu"}
    write({"compile_commands.json": json.dumps([entry])})
    assert swept("src", "-I", "inc", "-p", ".", "--strict", "--device", "cpu")["totals"]["validated"] == 2
    assert len(swept("src", "-I", "inc", "--strict", "--device", "cpu", status=1)["unusable"]) == 1
    only = swept("src", "-I", "inc", "-p", ".", "--kernel", "b", "--no-check")
    assert [row["name"] for row in only["kernels"]] == ["b"] and not only["unusable"]
    assert main(["--report", "src", "-p", ".", "--kernel", "c"]) == 2


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["empty", "--report"], "empty-input"),
        (["src", "missing", "--report"], "unreadable-input"),
        (["src", "--report", "src/a.cu"], "bad-option"),
        (["src", "--report", "--kernel", "b"], "unknown-kernel"),
        (["src", "--report", "--no-check", "-D", "1x"], "bad-option"),
        (["src", "-o", "src"], "unwritable-output"),
        (["src", "-o", "src/a.cu"], "bad-option"),
    ],
)
def test_what_cannot_be_swept_is_refused(words, name, capsys):
    write({"src/a.cu": scale("a"), "empty/notes.txt": ""})
    assert main(words) == 2
    assert f"[{name}]" in capsys.readouterr().err
    assert Path("src/a.cu").read_text() == scale("a")


def stuck_tree():
    """Clang waits for ever on a header that is a pipe."""
    write({"src/a.cu": '#include "pipe.h"\n', "src/b.cu": scale("b")})
    os.mkfifo("src/pipe.h")


def stuck_worker(command):
    """Its process id, and the end of the pipe that keeps it waiting."""
    while command.poll() is None:
        with suppress(OSError):
            pipe = os.fdopen(os.open("src/pipe.h", os.O_WRONLY | os.O_NONBLOCK), "w")
            return int(Path(f"/proc/{command.pid}/task/{command.pid}/children").read_text().split()[0]), pipe
        time.sleep(0.02)
    raise AssertionError("the sweep ended")


def test_a_worker_that_dies_costs_only_its_file():
    stuck_tree()
    with subprocess.Popen([*COMMAND, "src", "--no-check", "-j1", "--report", "report.json"]) as command:
        worker, pipe = stuck_worker(command)
        with pipe:
            os.kill(worker, signal.SIGKILL)
            assert command.wait() == 0
    report = json.loads(Path("report.json").read_text())
    assert [(one["path"], one["name"]) for one in report["unusable"]] == [("src/a.cu", "worker-died")]
    assert report["totals"]["converted"] == 1


def test_a_file_that_takes_too_long_is_given_up(capsys):
    stuck_tree()
    os.remove("src/b.cu")
    assert main(["src", "--report", "--no-check", "--timeout", "0.5"]) == 2
    assert "src/a.cu:1:1: error: converting it took over 0.5 s" in capsys.readouterr().err


def test_an_interrupt_leaves_nothing_behind(tmp_path):
    stuck_tree()
    os.mkdir("tmp")
    screen, terminal = pty.openpty()
    words = [*COMMAND, "src", "--no-check", "-j1", "--report", "report.json"]
    environment = {**os.environ, "TMPDIR": str(tmp_path / "tmp"), "TERM": "xterm"}
    with subprocess.Popen(words, stderr=terminal, env=environment) as command:
        os.close(terminal)
        shown = b""
        while b"0/2" not in shown:
            shown += os.read(screen, 4096)
        worker, pipe = stuck_worker(command)
        with pipe:
            command.send_signal(signal.SIGINT)
            with suppress(OSError):
                while more := os.read(screen, 4096):
                    shown += more
            assert command.wait() == 130
    os.close(screen)
    assert b"Traceback" not in shown and not os.path.exists(f"/proc/{worker}")
    assert sorted(os.listdir()) == ["src", "tmp"] and not os.listdir("tmp")


def test_a_tree_is_converted_into_a_mirror_of_it(capsys):
    program = """#include "kernels.cuh"
int main() {
  float h[64] = {}, *x;
  cudaMalloc(&x, sizeof h);
  cudaMemcpy(x, h, sizeof h, cudaMemcpyHostToDevice);
  twice<<<1, 64>>>(64, x, x);
}
"""
    files = {"app/src/main.cu": program, "app/include/kernels.cuh": scale("twice"), "app/Makefile": "all:\n"}
    write(files | {"app/src/broken.cu": "int main( {\n"})
    for _ in range(2):  # The second time, the output is in the tree.
        assert main(["app", "-o", "app/half", "--no-check"]) == 0
        made = {str(path.relative_to("app/half")) for path in Path("app/half").rglob("*") if path.is_file()}
        assert made == {"src/main.cu", "src/broken.cu", "include/kernels.cuh", "Makefile"}
    assert "halfconv_launch_twice(1, 64, 0, 0, 64, x, x)" in Path("app/half/src/main.cu").read_text()
    assert "twice_half" in Path("app/half/include/kernels.cuh").read_text()
    assert "files that could not be used (1)\n  app/src/broken.cu:1" in capsys.readouterr().out
    assert all(Path(name).read_text() == content for name, content in files.items())
