"""Sums in which every thread meets every element."""

from functools import cache

import numpy as np
import pytest
from harness import INDEX, blocks, convert, entry, launch, original, relative_l2, run, uniform

from halfconv.passes.memory import mappings

PULL = "float d = x[j] - own, r = rsqrtf(d * d + 0.25f); sum += w[j] * r * d; other -= r * w[j];"


def kernel(step=PULL, header="int j = 0; j < n; j++", guard="i < m", before=""):
    return f"""
#pragma halfconv range(x, -1, 1) range(w, 0.1, 1)
__global__ void k(int m, int n, const float *x, const float *w, float *y) {{
  {INDEX}
  if ({guard}) {{
    float own = x[i], sum = 1, other = 0;
    {before}
    for ({header}) {{ {step} }}
    y[i] = sum + other / 4;
  }}
}}
"""


SOURCES = {
    "plain": kernel(),
    # A thread's own term is a NaN, and must not reach its sum.
    "skips_itself": kernel(
        "if (j == i) continue; d = x[j] - x[i]; sum += w[j] * d / fabsf(j - i);if (d > 0) other += d * w[j];",
        "unsigned j = 3; j < n; ++j",
        before="float d;",
    ),
    "summed_in_half": kernel(PULL.partition(" other")[0])
    .replace("sum = 1, other = 0", "sum = 0")
    .replace(" + other / 4", ""),
    "masked": kernel(f"if (j != i) {{ {PULL} }}"),
    "handed_on": kernel("float given = sum; given += w[j] * (x[j] - own); float back = given; sum = back;"),
}


@cache
def converted(name):
    return convert(SOURCES[name])


def compare(name, m, n, threads=None):
    arguments = m, n, uniform(max(m, n)), uniform(n, 0.1, 1, seed=1), np.zeros(m, np.float32)
    geometry = (blocks(threads or m, 96),), (96,)
    expected = run(original(converted(name)), *geometry, *arguments)
    launch(converted(name), *geometry, *arguments)
    assert relative_l2(arguments[-1], expected[-1]) < 2e-3


@pytest.mark.sampled
@pytest.mark.parametrize("name", SOURCES)
def test_every_thread_meets_every_element_once(name):
    assert entry(converted(name))["entry"] == "k_half_pairwise"
    assert "word_plus_products" in converted(name).source or name != "summed_in_half"
    for m, n in (130, 35), (33, 1031), (257, 2048), (128, 199), (5, 7):
        compare(name, m, n)


def test_a_launch_that_leaves_threads_out_still_does():
    compare("plain", 300, 100, threads=96)


def test_threads_that_skip_the_loop_still_do_the_rest():
    result = convert(kernel("sum += x[j] * own;").replace("/ 4;\n  }", "/ 4;\n  } else y[i] = 5;"))
    y = run(result, 3, 96, 40, 40, uniform(40), uniform(40), np.zeros(300, np.float32))[-1]
    assert entry(result)["entry"] == "k_half_pairwise" and (y[40:288] == 5).all() and not y[288:].any()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (kernel(header="int j = 0; j < i; j++"), "alike in all threads"),
        (kernel(header="int j = 0; j < n; j += 2"), "by one"),
        (kernel("sum += x[j] * own + sum;"), "a few float sums"),
        (kernel("float old = sum; sum += x[j] * own; sum = old;"), "a few float sums"),
        (kernel("sum = fmaxf(sum, x[j] * own);"), "a few float sums"),
        (kernel("sum += x[j] * w[i + j] * own;"), "not the same for all"),
        (kernel("if (own > 0) sum += x[j] * own;"), "may skip"),
        (kernel(guard="i < m && i % 2"), "first so many"),
        (kernel(before="y[i + m] = 0;"), "effects before"),
    ],
)
def test_what_is_declined(source, reason, monkeypatch):
    for name in set(mappings.MAPPINGS) - {"pairwise"}:
        monkeypatch.delitem(mappings.MAPPINGS, name)
    result = convert(source)
    assert "pairwise" not in result.source and reason in str(entry(result))
