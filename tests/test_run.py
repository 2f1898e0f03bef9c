"""`halfconv run` as a user meets it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from halfconv.cli.main import main
from halfconv.diagnostics import Error
from halfconv.programs import toolchain
from halfconv.programs.build import build
from halfconv.project import Source

ENDINGS = str(Path(__file__).parent / "run/endings.cu")
RUN = [sys.executable, "-m", "halfconv", "run"]


def survivors(setting):
    """The living processes that have this in their environment."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if setting.encode() in path.read_bytes().split(b"\0"):
                found.append(path.with_name("cmdline").read_bytes())
    return found


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Every test must leave no file and no process."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("MARK", str(folder))
    yield folder
    assert list(folder.iterdir()) == []
    assert survivors(f"MARK={folder}") == []


@pytest.fixture
def no_toolkit(tmp_path, monkeypatch):
    """A PATH with the host's compiler, and nothing of CUDA."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("gcc", "g++", "as", "ld", "nm", "sh", "rm"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    return folder


def command(*words, **settings):
    return subprocess.run([*RUN, *words], capture_output=True, text=True, **settings)


def test_awkward_files_in_three_languages_with_only_the_wheels(no_toolkit):
    folder = Path('it\'s a "föl,der" $HOME')
    (folder / "in,c").mkdir(parents=True)
    (folder / "in,c/far.h").write_text("#define FAR 4\n")
    (folder / "near.h").write_text("#define NEAR 3\n")
    (folder / "ma in`.cu").write_text(
        """#include <cstdio>
        #include "near.h"
        #include "far.h"
        extern "C" int from_c(int);
        int from_cpp();
        __global__ void scale(int *x) { *x *= NEAR; }
        int main(int count, char **words) {
          int *x;
          cudaMallocManaged(&x, 4);
          if (scanf("%d", x) != 1) return 1;
          scale<<<1, 1>>>(x);
          cudaDeviceSynchronize();
          printf("%d %s %s %d %d\\n", *x, TEXT, words[1], from_c(FAR), from_cpp());
          fputs("aside\\n", stderr);
          return 7;
        }"""
    )
    (folder / "b.c").write_text("#include <math.h>\nint from_c(int new) { return sqrt(new); }\n")
    Path("c.cpp").write_text(
        "int lacks_return(int *x) { *x = 5; }\nint from_cpp() { int x; lacks_return(&x); return x; }\n"
    )
    files = str(folder / "ma in`.cu"), str(folder / "b.c"), "c.cpp"
    options = "-I", str(folder / "in,c"), '-DTEXT="a, $b"', "--extra-arg", "-lm", "--extra-arg", "-arch=sm_90"
    outputs = "--profile", "profile.json", "--report", "report.json"
    done = command(*files, *options, *outputs, "--", "--x y", input="14")
    assert (done.returncode, done.stdout, done.stderr) == (7, "42 a, $b --x y 2 5\n", "aside\n")
    profile, report = (json.loads(Path(name).read_text()) for name in outputs[1::2])
    assert profile["format"] == 1 and [launch["kernel"] for launch in profile["launches"]] == ["scale"]
    assert (report["format"], report["status"], report["device"]) == (1, 7, "cpu") and report["seconds"] > 0


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("int main() { return missing; }", 2, ["[build-failed]", "a b.cpp:1", "missing"]),
        ("int absent(); int main() { return absent(); }", 2, ["[build-failed]", "absent()"]),
        ("#include <cstdlib>\nint main() { abort(); }", 134, ["[program-crashed]", "SIGABRT"]),
        ("#include <unistd.h>\nint main() { fork(); pause(); }", 124, ["[timeout]"]),
    ],
)
def test_a_failure_is_explained(text, status, words):
    Path("a b.cpp").write_text(text)
    done = command("a b.cpp", "--timeout", "2", "--device", "cpu")
    assert done.returncode == status and "Traceback" not in done.stderr
    assert all(word in done.stderr for word in words)


@pytest.mark.parametrize(("number", "building"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_an_interruption_stops_everything(temporary, number, building):
    words = [*RUN, ENDINGS, "--device", "cpu", "--", "hang"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as running:
        if building:
            while running.poll() is None and not any(
                b"endings.cu" in line and b"nvcc" in line for line in survivors(f"MARK={temporary}")
            ):
                time.sleep(0.02)
        else:
            assert running.stdout.readline() == "started\n"
        running.send_signal(number)
        _, err = running.communicate(timeout=60)
    assert running.returncode == 128 + number
    assert number.name in err and "[interrupted]" in err


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["absent.cu"], "unreadable-input"),
        ([ENDINGS, "--device", "gpu", "--profile", "p.json"], "bad-option"),
        ([ENDINGS, "--profile", "p.json", "--report", "p.json"], "bad-option"),
        ([ENDINGS, "--profile", "absent/p.json"], "unwritable-output"),
        ([ENDINGS, "--device", "gpu"], "no-device"),
    ],
)
def test_unusable_requests(words, name, capsys, monkeypatch):
    monkeypatch.setattr(toolchain, "find_gpu", lambda: None)
    assert main(["run", *words]) == 2
    assert f"[{name}]" in capsys.readouterr().err


def test_an_old_nvcc_serves_only_an_old_driver(no_toolkit, monkeypatch):
    old = no_toolkit / "nvcc"
    old.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.4, V12.4.131'\n")
    old.chmod(0o755)
    assert toolchain.find_nvcc("cpu").is_wheel
    monkeypatch.setattr(toolchain, "find_gpu", lambda: toolchain.Gpu(90, 12))
    assert toolchain.find_nvcc("gpu").path == old
    old.unlink()
    with pytest.raises(Error, match="needs an nvcc of CUDA 12"):
        toolchain.find_nvcc("gpu")


@pytest.mark.parametrize("toolkit", ["any", "wheel"])
def test_a_build_for_a_gpu_finds_the_real_runtime(toolkit, request, tmp_path):
    if toolkit == "wheel":
        request.getfixturevalue("no_toolkit")
    Path("a.cpp").write_text(
        """#include <cuda_runtime_api.h>
        #include <cstdio>
        int main() { cudaGraph_t graph; puts(cudaGetErrorName(cudaGraphCreate(&graph, 0))); }"""
    )
    executable = build([Source("a.cpp")], Path(os.path.realpath(tmp_path / "out")), "gpu")
    done = subprocess.run([executable.path], capture_output=True, text=True, env={})
    assert done.returncode == 0 and done.stdout.startswith("cuda")
