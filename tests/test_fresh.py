"""`halfconv fresh`, and both hooks under the real pre-commit, from a wheel that it builds."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import SAXPY

from halfconv.choices import BufferChoice, Choices, KernelChoice
from halfconv.cli.main import main
from halfconv.conversion import convert_sources
from halfconv.plan import Options
from halfconv.plan_file import plan_of
from halfconv.project import Source

ROOT = Path(__file__).parents[1]
DECLARED = '[[outputs]]\nsource = "k.cu"\noutput = "made/k.cu"\noptions = ["--no-check"]\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/lib/made").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    Path("lib/k.cu").write_text(SAXPY)
    Path("lib/halfconv.toml").write_text(DECLARED)


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_it_finds_a_missing_an_outdated_and_an_edited_output(capsys):
    assert main(["fresh"]) == 1
    assert "lib/made/k.cu:1:1: error: it is missing" in capsys.readouterr().err
    for path, old, new in [("lib/k.cu", "+ y[i]", "- y[i]"), ("lib/made/k.cu", "65536", "1")]:
        assert main(["fresh", "--update"]) == 0 and "[updated]" in capsys.readouterr().err
        assert main(["fresh"]) == 0 and not capsys.readouterr().err
        edit(path, old, new)
        before = Path("lib/made/k.cu").read_bytes()
        assert main(["fresh"]) == 1 and "[stale-output]" in capsys.readouterr().err
        assert Path("lib/made/k.cu").read_bytes() == before


def test_it_takes_the_arguments_of_a_conversion_and_any_line_endings():
    words = ["lib/k.cu", "-o", "out.cu", "--no-check"]
    assert main(words) == 0
    Path("out.cu").write_bytes(Path("out.cu").read_bytes().replace(b"\n", b"\r\n"))
    assert main(["fresh", *words]) == 0
    assert main(["fresh", *words, "--storage", "bfloat16"]) == 1


def test_it_follows_the_plan_and_finds_it_stale(capsys):
    buffers = tuple(BufferChoice((name,), (f"saxpy.{name}",), "float", "half") for name in "xy")
    options, sources = (
        Options(choices=Choices("half", buffers, (KernelChoice("saxpy"),))),
        [Source("lib/k.cu")],
    )
    Path("lib/plan.json").write_bytes(
        plan_of(options, sources, convert_sources(sources, options).units).as_json()
    )
    edit("lib/halfconv.toml", '["--no-check"]', '["-DNDEBUG"]\nplan = "plan.json"')
    assert main(["fresh", "--update"]) == main(["fresh"]) == 0
    edit("lib/plan.json", '{"name": "saxpy"}', '{"name": "saxpy", "width": 2}')
    assert main(["fresh"]) == 1 and "source and plan" in capsys.readouterr().err
    edit("lib/k.cu", "+ y[i]", "- y[i]")
    assert main(["fresh", "--update"]) == 1
    assert (
        "lib/plan.json:1:1: error: the plan is stale: the kernel saxpy has changed" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "[no-outputs]"),
        (DECLARED.replace("--no-check", "--fast"), "lib/halfconv.toml:3:1: error: unrecognized arguments"),
        (DECLARED.replace('"k.cu"', '"gone.cu"'), "lib/gone.cu:1:1: error: cannot read it"),
        (DECLARED.replace("made/", ""), "converted in place"),
    ],
)
def test_what_cannot_be_compared_is_an_error(capsys, text, said):
    Path("lib/halfconv.toml").write_text(text)
    assert main(["fresh"]) == 2 and said in capsys.readouterr().err


def committed(folder):
    author = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Start"]):
        subprocess.run(["git", *words], cwd=folder, check=True)


def test_pre_commit_installs_and_runs_both_hooks(tmp_path):
    """Its environment gets halfconv alone. The dependencies are those that are installed here."""
    hooks, unwanted = tmp_path / "hooks", shutil.ignore_patterns("__pycache__")
    for name in ("halfconv", "grammars"):
        shutil.copytree(ROOT / name, hooks / name, ignore=unwanted)
    for name in (".pre-commit-hooks.yaml", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, hooks)
    (packages := tmp_path / "packages").mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "halfconv" not in path.name and not path.name.startswith("pip"):
            (packages / path.name).symlink_to(path)
    environment = os.environ | {"PYTHONPATH": str(packages), "PRE_COMMIT_HOME": str(tmp_path / "home")}
    environment |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_COMPILE": "0"}

    def tried():
        words = [sys.executable, "-m", "pre_commit", "try-repo", hooks, "--all-files", "--color=never"]
        done = subprocess.run(words, env=environment, capture_output=True, text=True)
        verdicts = [
            line.rpartition(".")[2] for line in done.stdout.splitlines() if line.startswith("halfconv ")
        ]
        return verdicts, done.stdout + done.stderr

    assert main(["fresh", "--update"]) == 0
    for folder in (hooks, os.curdir):
        committed(folder)
    verdicts, said = tried()
    assert verdicts == ["Passed", "Passed"], said
    edit("lib/k.cu", "x[i]", "x[i * n]")
    verdicts, said = tried()
    assert verdicts == ["Failed", "Failed"] and "[uncoalesced-access]" in said and "[stale-output]" in said
