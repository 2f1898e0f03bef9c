"""The README's first commands work, and the links of every page lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from halfconv.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_first_screen_converts_as_it_shows_and_passes_its_check(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    screen = PAGES[0].read_text().partition("\n## ")[0]
    commands = [shlex.split(line, comments=True) for line in re.findall(r"(?m)^halfconv .*#.*", screen)]
    assert [main([*words[1:], "--device", "cpu"]) for words in commands] == [0, 0]
    assert "warning" not in capfd.readouterr().err
    after = re.search(r"// after.*?\n(.*?)\n}", screen, re.DOTALL)[1]
    assert " ".join(after.split()) in " ".join(Path("out.cu").read_text().split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert anchor in {"", *(re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings)}
