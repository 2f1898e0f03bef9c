"""`halfconv check`: on the self-checking programs, and on one program that misbehaves in many ways."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from halfconv.check import downloads, recording
from halfconv.check.session import Programs
from halfconv.cli.check import show
from halfconv.cli.main import main
from halfconv.conversion import Conversion
from halfconv.diagnostics import Error
from halfconv.plan import Options
from halfconv.programs.process import scratch
from halfconv.programs.toolchain import find_gpu
from halfconv.project import Source

CASES = Path(__file__).parent / "cases"
SCENARIOS = Path(__file__).parent / "check/scenarios.cu"


def line_of(text, path=SCENARIOS):
    return next(n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line)


def survivors(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [path] * (f"MARK={mark}".encode() in path.read_bytes().split(b"\0"))
    return found


@contextmanager
def piped(content):
    """As our standard input, which stays open as a terminal's shell would keep it."""
    (reading, writing), saved = os.pipe(), os.dup(0)
    os.write(writing, content)
    os.dup2(reading, 0)
    try:
        yield
    finally:
        os.dup2(saved, 0)
        for descriptor in (reading, writing, saved):
            os.close(descriptor)


@pytest.fixture(scope="module")
def built():
    with scratch() as folder:
        programs = Programs([Source(str(SCENARIOS))], Options(device="cpu", check=False), folder)
        assert programs._converted.path.exists()  # Built now, so that no test seems to leave it behind.
        yield programs, folder


@pytest.fixture
def check(built, tmp_path, monkeypatch):
    """Runs a scenario, and gives its report with the buffers by name. Nothing may be left behind."""
    programs, folder = built
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MARK", str(tmp_path))
    before = set(folder.rglob("*"))

    def run(words, timeout=None):
        outcome = programs.check(words.split(), timeout)
        show(outcome, 1e-2, "report.json")
        report = json.loads(Path("report.json").read_text())
        report["buffers"] = {buffer["name"]: buffer for buffer in report["buffers"]}
        report["names"] = [diagnostic.name for diagnostic in outcome.diagnostics]
        return report

    yield run
    assert set(folder.rglob("*")) == before
    assert survivors(tmp_path) == []


def fault(report):
    assert report["status"] == "failed"
    return tuple(report["first_fault"][key] for key in ("cause", "launch", "kernel", "buffer"))


@pytest.mark.slow
def test_an_overflow_is_named_and_the_advice_works(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "it's a föl,der"
    (folder / "temporary").mkdir(parents=True)
    monkeypatch.chdir(folder)
    source = folder / "large values.cu"
    source.write_text((CASES / "large_values.cu").read_text())
    words = ["check", source.name, f"-I{CASES}", "--device", "cpu"]
    environment = os.environ | {"TMPDIR": str(tmp_path), "MARK": str(folder)}
    done = subprocess.run(
        [sys.executable, "-m", "halfconv", *words], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 1
    assert f"{source.name}:{line_of('<<<', source)}:1: error: d_p overflows first in launch 1" in done.stderr
    assert re.search(r"d_p +half +7\.\d+e\+04 to 1\.\d+e\+05 +infinite .* 65536", done.stdout)
    assert list(tmp_path.iterdir()) == [folder] and survivors(folder) == []

    pragma = re.search("`(#pragma .*?)`", done.stderr)[1]
    source.write_text(source.read_text().replace("__global__", f"{pragma}\n__global__"))
    assert main(words) == 0
    assert "the program's own measure of error; shown, not judged" in capsys.readouterr().out


@pytest.mark.slow
def test_a_stencil_that_loses_a_few_updates_passes_and_is_recorded(tmp_path):
    report = tmp_path / "report.json"
    words = ["--storage", "bfloat16", "--device", "cpu", "--report", str(report)]
    assert main(["check", str(CASES / "heat_pingpong.cu"), *words]) == 0
    report, size = json.loads(report.read_text()), 131 * 77 * 4
    front, back = report["buffers"]
    assert (report["format"], report["status"], back["narrowed_to"]) == (1, "passed", "bfloat16")
    assert 1e-3 < back["error"] < 1e-2 and 0 < back["lost_updates"] < back["updates"] / 10
    assert front["bytes"] == size and 0 <= front["range"][0] < 1 < 99 < front["range"][1] <= 100
    assert front["transfers"]["upload"]["bytes"] == back["transfers"]["download"]["bytes"] == size
    assert [(use["parameter"], use["launches"]) for use in front["kernels"]] == [("in", 3), ("out", 2)]
    for run, entry, scale in (("original", "diffuse", 1), ("converted", "diffuse_half", 2)):
        assert [one["bytes"] for one in report[run]["allocations"]] == [size // scale] * 2
        assert [(one["entry"], one["grid"]) for one in report[run]["launches"]] == [(entry, [5, 10, 1])] * 5
        assert all(one["seconds"] > 0 for kind in ("launches", "transfers") for one in report[run][kind])


def test_a_program_without_kernels_does_not_pass_and_one_that_does_not_build_is_unusable(tmp_path, capsys):
    source = tmp_path / "plain.cu"
    source.write_text("int main() {}")
    assert main(["check", str(source), "--device", "cpu"]) == 1
    assert "[nothing-compared]" in capsys.readouterr().err
    source.write_text("int main() { return missing; }")
    assert main(["check", str(source), "--device", "cpu"]) == 2
    assert "[build-failed]" in capsys.readouterr().err


def test_a_conversion_that_does_not_build_fails(tmp_path, monkeypatch, capsys):
    source = tmp_path / "small.cu"
    source.write_text("__global__ void k(float *x) { x[threadIdx.x] *= 2; }\nint main() {}\n")
    tree = Conversion.tree

    def spoiled(conversion):
        made = tree(conversion)
        return replace(made, files=dict.fromkeys(made.files, b"#error spoiled\n"))

    monkeypatch.setattr(Conversion, "tree", spoiled)
    assert main(["check", str(source), "--device", "cpu"]) == 1
    assert re.search(r"does not build.*\[converted-failed\].*#error spoiled", capsys.readouterr().err, re.S)


def test_lost_updates_fail_while_the_error_is_tiny(check):
    report = check("drift 2")
    assert fault(report) == ("lost-updates", 1, "step", "d_y")
    assert report["first_fault"]["line"] == line_of("// STEP")
    assert "keep(y)" in report["first_fault"]["advice"] and "bfloat16" not in report["first_fault"]["advice"]
    assert report["buffers"]["d_y"]["error"] < 3e-4 and report["buffers"]["d_y"]["lost_updates"] == 2 * 1003


def test_updates_are_lost_between_two_buffers_too(check):
    assert fault(check("stencil 0.03")) == ("lost-updates", 1, "relax", "back")


@pytest.mark.parametrize("others", [0, 1])
def test_tiny_updates_to_a_few_elements_pass(check, others):
    report = check(f"few {others}")
    assert (report["status"], report["buffers"]["d_y"]["lost_updates"]) == ("passed", 3 * 21)


def test_a_lost_touch_to_values_that_are_not_built_on_passes(check):
    report = check("touch-up")
    assert report["status"] == "passed" and report["buffers"]["d_out"]["lost_updates"] > 2000


@pytest.mark.parametrize(("scale", "cause"), [("1e-8", "flush-to-zero"), ("50000", "overflow")])
def test_an_input_beyond_half_is_blamed_and_not_the_result(check, scale, cause):
    report = check(f"scaled {scale}")
    assert fault(report) == (cause, 1, "step", "d_x")
    assert re.search(r"keep\(x\).*--storage bfloat16", report["first_fault"]["advice"])


def test_one_element_of_a_large_buffer_behind_an_offset_pointer_in_a_struct(check):
    report = check("spike")
    assert fault(report) == ("overflow", 3, "grow", "d_cells")
    assert "keep(field.cells)" in report["first_fault"]["advice"]
    assert report["buffers"]["d_cells"]["worst"] == {"index": 150010, "expected": 243000, "actual": None}


def test_with_no_budget_a_fault_is_still_found_and_placed_no_more_exactly_than_is_known(check, monkeypatch):
    for module, name in (
        (recording, "SAMPLE_BUDGET"),
        (recording, "SCAN_BUDGET"),
        (downloads, "WHOLE_BUDGET"),
    ):
        monkeypatch.setattr(module, name, 0)
    report = check("spike")
    assert fault(report) == ("overflow", 4, "grow", "d_cells")
    assert any("or before" in diagnostic["message"] for diagnostic in report["diagnostics"])


def test_every_way_back_to_the_host_is_compared(check):
    buffers = check("many-ways 1e5")["buffers"]
    elements = {
        name: buffer["element"] for name, buffer in buffers.items() if buffer["downloads"]["compared"]
    }
    floats = dict.fromkeys(["d_values", "view", "shared_total"], "float32")
    assert elements == floats | {"d_thousandths": "int32", "grand_total": "float64"}
    assert buffers["d_values"]["narrowed_to"] and not buffers["view"]["narrowed_to"]
    assert buffers["view"]["overflowed"] == buffers["d_values"]["overflowed"] > 300
    assert buffers["d_thousandths"]["error"] > 1 and 0 < buffers["grand_total"]["error"] < 1e-3


@pytest.mark.parametrize("way", ["2d", "3d", "polled"])
def test_a_strided_copy_is_judged_without_its_gaps_and_polling_counts_as_waiting(check, way):
    report = check(f"column {way}")
    assert fault(report) == ("rounding", 1, "excess", "above")
    assert report["buffers"]["above"]["error"] == 1


@pytest.mark.parametrize("words", ["probe", "threads", "chatter"])
def test_zero_crossings_the_turns_of_threads_source_lines_and_noise_do_not_fail(check, words):
    report = check(words)
    assert (report["status"], report["names"]) == ("passed", [])


def test_each_instance_of_a_template_has_its_own_buffers(check):
    buffers = check("precisions")["buffers"]
    assert [buffers[f"d_third #{n}"]["element"] for n in (1, 2)] == ["float32", "float64"]


def test_a_binary_file_of_floats_is_judged(check):
    report = check("binary 1001")
    assert (report["status"], report["names"][0]) == ("failed", "changed-output")
    assert "read as floats" in report["outputs"][-1]["changes"][0]["reason"]


@pytest.mark.parametrize(("words", "name"), [("faint", "flush-to-zero"), ("many-ways 2", "changed-integers")])
def test_a_pass_warns_of_what_the_norm_hides(check, words, name):
    report = check(words)
    assert (report["status"], report["names"]) == ("passed", [name])


def test_a_signal_is_named_and_a_folder_is_no_report(tmp_path, monkeypatch, capsys):
    words = ["check", str(SCENARIOS), "--device", "cpu"]
    monkeypatch.setattr("halfconv.cli.check.Programs", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert main([*words, "--report", str(tmp_path)]) == 2
    with pytest.raises(SystemExit, match="143"):
        main(words)
    assert re.findall(r"\[(.*)\]", capsys.readouterr().err) == ["unwritable-output", "interrupted"]


def test_a_reader_that_has_left_does_not_cut_the_check_short(check, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert check("drift 2")["status"] == "failed"


@pytest.mark.slow
def test_a_loop_may_take_more_iterations_but_not_go_on_for_ever(check):
    report = check("converge 40")
    assert (report["status"], report["names"]) == ("passed", ["different-launches"])
    assert report["converted"]["counts"]["launches"] == 120 > report["original"]["counts"]["launches"]
    assert 0 < report["buffers"]["d_guess"]["error"] < 1e-3
    report = check("converge 1e9")
    assert report["status"] == "failed" and "converted-failed" in report["names"]


def test_both_runs_get_the_same_input_files_and_seeds_and_the_originals_files_remain(check):
    Path("state.txt").write_text("2")
    Path("log.txt").write_text("earlier\n")
    with piped(b"3\n"):
        report = check("surroundings")
    files = {path.name: path.read_text() for path in Path().iterdir() if path.name != "report.json"}
    assert files == {"state.txt": "3", "log.txt": "earlier\nresult 5.1000\n", "child.txt": "5.100000\n"}
    changes = {Path(output["name"]).name: output["changes"] for output in report["outputs"]}
    assert (report["status"], changes["log.txt"][0]["after"]) == ("passed", "result 5.1016")


def test_unread_input_is_left_alone_and_the_finite_part_of_a_result_is_compared(check):
    with piped(b"the next command\n"):
        report = check("holes 10")
        os.set_blocking(0, False)
        assert os.read(0, 100) == b"the next command\n"
    assert (report["status"], report["names"]) == ("passed", ["already-non-finite"])
    assert report["buffers"]["d_y"]["already_non_finite"] == 101 and report["buffers"]["d_y"]["error"] > 0


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("holes 1", "nothing-compared"),
        ("no-download", "nothing-compared"),
        ("other-download", "nothing-compared"),
        ("no-launch", "nothing-compared"),
        ("urandom", "different-inputs"),
        ("strict-status 1", "original-failed"),
    ],
)
def test_it_neither_passes_nor_blames_half_when_it_cannot_tell(check, words, name):
    report = check(words)
    assert (report["status"], report["names"], report["first_fault"]) == ("inconclusive", [name], None)


@pytest.mark.parametrize(
    ("words", "name", "said"),
    [
        ("strict-words", "changed-output", "+ Test FAILED"),
        ("strict-status", "changed-status", "exits with 1"),
        ("strict-crash", "converted-failed", "SIGSEGV"),
    ],
)
def test_a_program_that_behaves_differently_fails_though_its_buffers_agree(check, capsys, words, name, said):
    report = check(words)
    assert (report["status"], report["names"][0]) == ("failed", name)
    assert report["buffers"]["d_y"]["error"] < 1e-3 and said in "".join(capsys.readouterr())


def test_a_converted_program_that_hangs_is_stopped_without_a_timeout(check, monkeypatch, capsys):
    monkeypatch.setattr("halfconv.check.session._MORE_SECONDS", 0)
    monkeypatch.setattr("halfconv.check.session._SPARE_SECONDS", 2)
    assert check("strict-hang")["status"] == "failed"
    assert "the converted program timed out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "timeout", "said"), [("strict-crash 1", None, "SIGSEGV"), ("strict-hang 1", 1, "timed out")]
)
def test_an_original_that_crashes_or_hangs_is_unusable(check, words, timeout, said):
    with pytest.raises(Error, match=f"the original fails: .*{said}"):
        check(words, timeout)


@pytest.mark.gpu
@pytest.mark.skipif(find_gpu() is None, reason="there is no GPU")
def test_on_a_gpu(tmp_path):
    assert main(["check", str(CASES / "heat_pingpong.cu"), "--device", "gpu"]) == 0
    report = tmp_path / "report.json"
    assert main(["check", str(CASES / "slow_drift.cu"), "--device", "gpu", "--report", str(report)]) == 1
    assert fault(json.loads(report.read_text())) == ("lost-updates", 1, "warm", "d_temperature")
    words = ["check", str(SCENARIOS), "--device", "gpu", "--report", str(report), "--", "many-ways", "2"]
    assert main(words) == 0
    assert sum(bool(one["downloads"]["compared"]) for one in json.loads(report.read_text())["buffers"]) == 5
