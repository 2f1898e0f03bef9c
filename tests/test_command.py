"""The command as a user meets it: files, messages and exit status."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import SAXPY

from halfconv.cli.main import main

KEPT = "__global__ void count(int *y) { y[0] = 1; }\n"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.cu").write_text(SAXPY)


def command(*words, **environment):
    arguments = [sys.executable, "-m", "halfconv", *words]
    return subprocess.run(arguments, capture_output=True, text=True, env={**os.environ, **environment})


def test_the_main_job_and_its_report():
    done = command("in.cu", "-o", "out.cu", "--device", "cpu", "--report", "report.json", "--strict")
    assert done.returncode == 0
    assert "validated on the CPU" in done.stdout
    assert re.fullmatch(r"in\.cu:1:17: note: .* \[unverified-range\]\n", done.stderr)
    assert SAXPY in Path("out.cu").read_text()
    report = json.loads(Path("report.json").read_text())
    (kernel,) = report["kernels"]
    assert report["format"] == 1
    assert [kernel[key] for key in ("name", "status", "reason", "entry", "width")] == [
        "saxpy",
        "converted",
        None,
        "saxpy_half_x8",
        8,
    ]
    assert [one["type"] for one in kernel["params"]] == ["int", "float", "const __half *", "__half *"]
    assert sorted(os.listdir()) == ["in.cu", "out.cu", "report.json"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"bad\.cu:1:1: error: .*No such file.* \[unreadable-input\]"),
        (b"", r"bad\.cu:1:1: error: .* \[empty-input\]"),
        (b"\xef\xbb\xbf \r\n", r"\[empty-input\]"),
        (b"\x7fELF\x02\x01\x00\x00", r"bad\.cu:1:1: error: .* \[binary-input\]"),
        (SAXPY.encode("utf-16"), r"save it as UTF-8"),
        (bytes(range(128, 256)), r"bad\.cu:1:\d+: error: .* \[ill-formed-input\]"),
        (b"Dear reader,\nthis is a letter.", r"bad\.cu:1:\d+: error: .* \[ill-formed-input\]"),
        (SAXPY.encode()[:-3], r"bad\.cu:3:\d+: error: expected '}'"),
        (SAXPY.replace("y[i];", "y[i]").encode(), r"bad\.cu:3:\d+: error: expected ';'"),
        (SAXPY.replace("i < n", "i < N").encode(), r"bad\.cu:3:11: error: .*'N'.* -D"),
        (SAXPY.encode() + b"int main() { return 0 }", r"bad\.cu:5:\d+: error: expected ';'"),
        (SAXPY.encode() + b"/* open", r"bad\.cu:5:1: error: unterminated"),
        (b'#include "bad.cu"\n', r"bad\.cu:1:\d+: error: .*nested too deeply"),
        (b"#pragma halfconv keep(x)\nint x;\n" + SAXPY.encode(), r"bad\.cu:1:1: error: .*no kernel"),
    ],
)
def test_unusable_input_gets_a_located_message_and_the_output_is_left(content, message, capsys):
    if content is not None:
        Path("bad.cu").write_bytes(content)
    Path("out.cu").write_text("precious")
    assert main(["bad.cu", "-o", "out.cu", "--no-check"]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert Path("out.cu").read_text() == "precious"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-o", "no/such/out.cu"], "no/such/out.cu:1:1: error: cannot write"),
        (["-o", "."], "cannot write"),
        (["-o", "out.cu", "--report", "no/such.json"], "no/such.json:1:1: error: cannot write"),
        (["-o", "out.cu", "--report", "in.cu"], "would overwrite"),
        (["-o", "out.cu", "--kernel", "daxpy"], "no kernel daxpy; the file has saxpy"),
        (["-o", "out.cu", "--arch", "sm_60"], "sm_75 or later"),
        (["-o", "out.cu", "--arch", "sm_999"], "--arch"),
        (["-o", "out.cu", "--tolerance", "nan"], "tolerance"),
        (["-o", "out.cu", "-D", "A=1\nint x;"], "on one line"),
    ],
)
def test_unusable_options_write_nothing(words, cause, capsys):
    assert main(["in.cu", "--no-check", *words]) == 2
    assert cause in capsys.readouterr().err
    assert (os.listdir(), Path("in.cu").read_text()) == (["in.cu"], SAXPY)


@pytest.mark.parametrize(
    ("source", "words", "status"),
    [
        (SAXPY + KEPT, [], 0),
        (SAXPY + KEPT, ["--strict"], 1),
        (SAXPY + KEPT, ["--strict", "--kernel", "saxpy"], 0),
        (SAXPY, ["--strict", "--no-check"], 1),
    ],
)
def test_strict_turns_kept_and_unvalidated_kernels_into_findings(source, words, status):
    Path("in.cu").write_text(source)
    assert main(["in.cu", "-o", "out.cu", "--device", "cpu", *words]) == status
    assert "saxpy_half" in Path("out.cu").read_text()


def test_converting_nothing_is_said_and_copies_the_file(capsys):
    Path("in.cu").write_text(KEPT)
    assert main(["in.cu", "-o", "out.cu", "--no-check"]) == 0
    assert "[nothing-converted]" in capsys.readouterr().err
    assert Path("out.cu").read_text() == KEPT


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("latin-1"),
        lambda text: text.encode(),
    ],
)
def test_files_as_people_save_them_convert_like_clean_ones(save):
    text = "// Größe ÿ\n\n#define TWO \\\n 2\n#pragma halfconv range(x, -TWO, TWO)\n" + SAXPY.replace(
        "  if", "  // déjà vu\n  if"
    )
    folder = Path("my kernels (é)")
    folder.mkdir()
    (folder / "a b.cu").write_bytes(save(text))
    assert main([str(folder / "a b.cu"), "-o", str(folder / "c d.cu"), "--strict", "--device", "cpu"]) == 0
    Path("in.cu").write_text(text)
    main(["in.cu", "-o", "out.cu", "--no-check"])
    assert (folder / "c d.cu").read_bytes() == save(Path("out.cu").read_text())


def test_includes_and_definitions(capsys):
    Path("inc").mkdir()
    Path("inc/util.cuh").write_text(
        "#pragma once\n#include <vector>\ninline std::vector<int> host() { return {}; }\n"
        "__device__ inline real twice(real v) { return v * FACTOR; }\n"
        "__global__ void inside(real *y) { *y = 1; }\n"
    )
    Path("in.cu").write_text(
        '#include <util.cuh>\n#include "absent.h"\n' + SAXPY.replace("x[i]", "twice(x[i])")
    )
    assert (
        main(
            [
                "in.cu",
                "-o",
                "out.cu",
                "-Iinc",
                "-D",
                "FACTOR=2",
                "--extra-arg",
                "-Dreal=float",
                "--device",
                "cpu",
            ]
        )
        == 0
    )
    printed = capsys.readouterr()
    assert "saxpy: x and y in half" in printed.out
    assert "validated on the CPU" in printed.out
    assert "inside: y in half" in printed.out
    assert "[missing-header]" in printed.err


def test_the_diff_applies_to_give_the_output():
    Path("in.cu").write_text(SAXPY.rstrip())
    diff = command("in.cu", "--diff", "--no-check").stdout
    main(["in.cu", "-o", "out.cu", "--no-check"])
    subprocess.run(["git", "apply", "-p0"], input=diff, text=True, check=True)
    assert Path("in.cu").read_text() == Path("out.cu").read_text()


@pytest.mark.slow
def test_output_is_the_same_in_every_process_and_with_no_usable_cache():
    source = Path(__file__).parent / "golden" / "diffuse.cu"
    Path("file").touch()
    for name, seed, cache in (("a.cu", "1", "cache"), ("b.cu", "2", "file/cache")):
        done = command(str(source), "-o", name, "--arith", "half", PYTHONHASHSEED=seed, HALFCONV_CACHE=cache)
        assert done.returncode == 0, done.stderr
    assert Path("a.cu").read_bytes() == Path("b.cu").read_bytes()


@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt():
    command("in.cu", "-o", "a.cu", "--no-check", HALFCONV_CACHE="cache")
    (header,) = Path("cache/headers").iterdir()
    header.write_bytes(header.read_bytes()[:1000])
    assert command("in.cu", "-o", "b.cu", "--no-check", HALFCONV_CACHE="cache").returncode == 0
    assert Path("a.cu").read_bytes() == Path("b.cu").read_bytes()
