"""`--report FILE.html`."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from harness import OPENCL_SAXPY, SAXPY, elementwise

from halfconv.cli.main import main
from halfconv.validate.histogram import BINS, histogram

CASES = Path(__file__).with_name("cases")
HOSTILE = "</td><script>alert(1)</script><img src=x>"
SOURCE = f"""\ufeff// é {HOSTILE}
{SAXPY}
__global__ void row_norms(const float *a, const float *position, float *norms, int n) {{
  int row = blockIdx.x * blockDim.x + threadIdx.x;  // {HOSTILE}
  if (row >= n) return;
  float sum = 0;
  for (int k = 0; k < n; ++k) sum += a[row * n + k] * a[row * n + k];
  norms[row] = sqrtf(sum) + a[(int)position[row] & 1];
}}
__global__ void count(int *x) {{ x[threadIdx.x] += 1; }}
""".replace("\n", "\r\n")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.rows, self.text, self._open = [], [], "", []
        self.feed(Path(path).read_text())
        assert not self._open and "halfconv has a bug" not in self.text

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._open += [tag] * (tag != "meta")
        self.rows += [[]] * (tag == "tr")
        if tag == "td":
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.text += data
        if "td" in self._open:
            self.rows[-1][-1] = " ".join(f"{self.rows[-1][-1]}{data}$".split())[:-1].lstrip()

    def row(self, *cells):
        return " | ".join(next(row for row in self.rows if set(cells) <= {one.strip() for one in row}))

    def marks(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "a <b>.cu"
    path.write_bytes(SOURCE.encode())
    assert main([str(path), "--device", "cpu", "--report", str(path.with_name("r.html"))]) == 0
    return Page(path.with_name("r.html"))


def test_it_needs_no_network_and_the_users_text_stays_text(page):
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe", "b"}
    assert all(one.get("href", "#").startswith("#") and "src" not in one for _, one in page.tags)
    assert HOSTILE in page.text and "a <b>.cu" in page.text and not re.search(r"url\(|@import", page.text)


def test_the_original_stands_beside_its_conversion(page):
    assert "saxpy_half(int n, float a, const __half *x" in page.row("2").split(" | ")[3] + page.text
    assert page.row("3", "int i = blockIdx.x * blockDim.x + threadIdx.x;").count("blockIdx") == 2
    assert "halfconv::load<8>" in page.text and "it reads and writes no float buffer" in page.text


def test_each_value_has_its_format_and_a_reason(page):
    assert "half" in page.row("x", "buffer") and "fits" in page.row("a", "argument")
    assert "become an index" in page.row("position", "float")
    assert "carried round a loop" in page.row("sum", "float")
    assert "safe" in page.row("the value for y", "half")


def test_patterns_histograms_and_the_roofline(page):
    assert "uncoalesced (stride n)" in page.text and "coalesced (stride 1)" in page.text
    assert len(page.marks("rect")) == 2 * BINS and any(
        float(one["height"]) == 100 for one in page.marks("rect")
    )
    original, converted, *_ = page.marks("circle")
    assert (original["class"], converted["class"]) == ("original", "converted")
    assert float(converted["cx"]) > float(original["cx"]) and float(converted["cy"]) < float(original["cy"])


def test_a_histogram_counts_each_element_once():
    expected = np.array([1, 1, 1, 1, 0, 0, 1, np.inf, 1])
    actual = np.array([1, 1 + 1e-7, 1.002, 1.005, 0, 1e-9, np.nan, np.inf, 3])
    counts = histogram(expected, actual, equal=2)
    assert {at: one for at, one in enumerate(counts) if one} == {0: 5, 1: 1, 8: 1, 9: 1, BINS - 1: 3}


@pytest.mark.parametrize(
    ("name", "source"), [("k.cl", OPENCL_SAXPY), ("k.cu", elementwise("y[i] = x[i];")), ("k.cu", "int x;")]
)
def test_a_page_says_what_it_lacks(name, source):
    Path(name).write_text(source)
    assert main([name, "--no-check", "--report", "r.HTML"]) == 0
    text = Page("r.HTML").text
    assert ("no roofline" in text) == (name == "k.cu") and ("no error histogram" in text) == (
        "x[i]" in source
    )


def test_a_tuning_shows_its_trade_off_and_its_errors():
    Path("k.cu").write_text(SAXPY)
    np.save("x.npy", np.linspace(1e5, 1e6, 1 << 18, dtype=np.float32))
    inputs = [f"--input={one}" for one in (f"n={1 << 18}", "a=2", "x=x.npy", "y=x.npy")]
    for report in ("r.json", "r.html"):
        assert main(["tune", "k.cu", "-o", "out.cu", "--device", "cpu", *inputs, "--report", report]) == 0
    page, tuning = Page("r.html"), json.loads(Path("r.json").read_text())["tuning"]
    assert tuning["winner"]["summary"] in page.row("chosen") and "half over 2^" in page.row("x")
    assert sum(tuning["winner"]["histograms"]["y"]) == 1 << 18 and "262,144 elements" in page.text
    assert len(page.marks("circle")) == 2 + 1 + len(tuning["trials"])


@pytest.mark.slow
def test_a_check_shows_what_failed():
    assert main(["check", str(CASES / "large_values.cu"), "--device", "cpu", "--report", "r.html"]) == 1
    assert "check failed" in (page := Page("r.html")).text and page.marks("rect")


@pytest.mark.parametrize("words", [["analyze", "k.cu"], ["predict", "k.cu"], ["."]])
def test_a_command_with_no_page_does_not_write_json_in_its_place(words):
    Path("k.cu").write_text(SAXPY)
    with pytest.raises(SystemExit, match="2"):
        main([*words, "--report", "r.html"])
    assert not Path("r.html").exists()
