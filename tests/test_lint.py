import json
import re
import shutil
from pathlib import Path

import pytest

from halfconv.cli.main import main
from halfconv.lint.rules import RULES

TESTS = Path(__file__).parent
STRIDED = "__global__ void k(float *x, int n) { x[(blockIdx.x * blockDim.x + threadIdx.x) * n] = 0; }"


@pytest.fixture
def lint(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main(["lint", *map(str, words)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", ["hazards.cu", "hazards.cl"])
def test_it_finds_the_marked_lines_and_no_others(lint, name):
    lines = enumerate((TESTS / "lint" / name).read_text().splitlines(), 1)
    marked = {(at, rule) for at, line in lines for rule in RULES if line.endswith(f"// {rule}")}
    status, _, said = lint(TESTS / "lint" / name)
    found = [re.fullmatch(r".*:(\d+):\d+: warning: .*; .* \[(.*)\]", line) for line in said.splitlines()]
    assert status == 1 and sorted((int(one[1]), one[2]) for one in found) == sorted(marked)


def test_it_is_quiet_on_good_code_and_on_its_own_output(lint):
    outputs = "saxpy_half.cu", "saxpy_half.cl", "diffuse_half.cu", "product_tiled.cu", "earlier_release.cu"
    assert lint(TESTS / "lint/good.cu", *(TESTS / "golden" / name for name in outputs)) == (0, "", "")


def test_a_silencer_holds_for_its_own_line_and_rules_alone(lint):
    Path("k.cu").write_text(f'// NOLINT\n{STRIDED} const char *s = "NOLINT"; // NOLINT(scalar-half)\n')
    assert lint("k.cu")[0] == 1
    assert lint("k.cu", "--ignore", "uncoalesced-access") == (0, "", "")
    assert "there is no rule uncoalesced" in lint("k.cu", "--ignore", "uncoalesced")[2]


def test_sarif_has_places_as_editors_count_them(lint):
    Path("a b.cu").write_bytes(f"\ufeff/* é */ {STRIDED}\r\n".encode())
    status, printed, said = lint("a b.cu", "--format", "sarif")
    (run,) = json.loads(printed)["runs"]
    (result,) = run["results"]
    assert (status, said) == (1, "") and run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result[
        "ruleId"
    ]
    place = result["locations"][0]["physicalLocation"]
    column = len("/* é */ ") + STRIDED.index("x[") + 1
    assert place == {
        "artifactLocation": {"uri": "a%20b.cu"},
        "region": {"startLine": 1, "startColumn": column},
    }
    assert lint("a b.cu", "-o", "out.sarif", "--report", "r.json") == (1, "", "")
    assert Path("out.sarif").read_text() == printed
    assert json.loads(Path("r.json").read_text())["diagnostics"][0]["name"] == "uncoalesced-access"


def test_a_file_that_cannot_be_used_does_not_hide_the_others(lint):
    Path("k.cu").write_text(STRIDED)
    Path("broken.cu").write_text("int f( {")
    status, printed, said = lint("broken.cu", "gone.cu", "k.cu", "--format", "sarif")
    (run,) = json.loads(printed)["runs"]
    assert status == 2 and "[ill-formed-input]" in said and "[unreadable-input]" in said
    assert len(run["results"]) == 1 and not run["invocations"][0]["executionSuccessful"]
    assert lint("k.cu", "-o", "k.cu")[0] == 2 and Path("k.cu").read_text() == STRIDED


def test_headers_are_found_in_the_repository_and_reported_once(lint):
    for folder in (".git", "include", "src"):
        Path(folder).mkdir()
    Path("include/k.cu").write_text(STRIDED.replace("float", "real"))
    Path("src/a.cu").write_text('typedef float real;\n#include "k.cu"\n')
    shutil.copy("src/a.cu", "src/b.cu")
    for words in (["src/a.cu", "src/b.cu", "include/k.cu"], ["."]):
        status, _, said = lint(*words)
        assert status == 1 and said.count("[uncoalesced-access]") == 1 and said.count("[not-linted]") == 1
