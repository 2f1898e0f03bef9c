"""Random loop nests, run beside what the memory optimiser makes of them. `make fuzz` runs thousands more."""

from dataclasses import replace

import numpy as np
import pytest
from fuzzing.comparison import Format, compare
from fuzzing.kernels import OPENCL_KINDS, fixed_nest
from fuzzing.rounds import Round
from harness import convert, entry, run

from halfconv.ir import nodes as ir
from halfconv.ir.traverse import rewrite_body
from halfconv.passes.memory.geometry import Geometry
from halfconv.passes.memory.mappings import MAPPINGS

FLOAT, HALF = Format("float", "float", "auto"), Format("half", "auto", "auto")
# Each has seeds by kind, and what they must exercise. An odd seed has small integers for data.
ROUNDS = {
    ("cuda", FLOAT): (
        {"rows": (26, 20), "products": (24,), "moves": (30, 26), "records": (52, 64), "windows": (34,)},
        {"exchanged", "tiled", "spread", "sums", "carried", "grouped", "read-only"},
    ),
    ("cuda", Format("bfloat16", "auto", "auto")): (
        {"rows": (61, 27), "moves": (11,), "records": (59,), "windows": (37, 45)},
        {"exchanged", "tiled", "spread", "invariants", "carried", "grouped"},
    ),
    ("opencl", FLOAT): ({"rows": (26,), "records": (64,)}, {"tiled", "sums", "grouped", "read-only"}),
    ("opencl", HALF): (
        {"rows": (19,), "moves": (31,), "records": (61,), "windows": (43,)},
        {"exchanged", "tiled", "spread", "carried", "grouped"},
    ),
}


def nests(seeds, language):
    return [fixed_nest(kind, seed, language) for kind in seeds for seed in seeds[kind]]


@pytest.mark.sampled
@pytest.mark.parametrize(("language", "format_"), ROUNDS, ids=lambda one: getattr(one, "storage", one))
def test_every_change_to_memory_access_gives_the_same_bits(request, language, format_):
    if language == "opencl":
        request.getfixturevalue("opencl")
    seeds, wanted = ROUNDS[language, format_]
    findings = compare(nests(seeds, language), format_)
    for finding in (finding for finding in findings if finding.kind):
        pytest.fail(f"{finding.case!r}\n// {finding.kind}: {finding.detail}", pytrace=False)
    # Each shape of tile is a mapping, such as "tiled_tall".
    assert wanted <= {name.partition("_")[0] for finding in findings for name in finding.exercised}


def test_opencl_s_entries_give_the_same_bits(opencl):
    round_ = Round(range(800, 804), Format("half", "float"), OPENCL_KINDS, "opencl")
    findings = round_.findings()
    for seed, finding in findings.items():
        if finding.kind:
            pytest.fail(round_.describe(seed, finding), pytrace=False)
    assert any(finding.ran_packed for finding in findings.values())


def is_caught(seeds):
    findings = compare(nests(seeds, "cuda"), FLOAT)
    return any(finding.kind == "differs" and "packed entry" in finding.detail for finding in findings)


def test_tiles_that_are_read_too_early_are_caught(monkeypatch):
    def without_barriers(mapping):
        def planted(positions, plan):
            mapped = mapping(positions, plan)
            body = rewrite_body(
                mapped.function.body, lambda node: ir.Block(()) if isinstance(node, ir.Barrier) else node
            )
            return replace(mapped, function=replace(mapped.function, body=body))

        return planted

    for name, mapping in list(MAPPINGS.items()):
        monkeypatch.setitem(MAPPINGS, name, without_barriers(mapping))
    assert is_caught({"moves": (34,)})


def test_a_launcher_that_takes_overlapping_buffers_is_caught(monkeypatch):
    requiring = Geometry.requiring
    monkeypatch.setattr(Geometry, "requiring", lambda *given: replace(requiring(*given), apart=()))
    assert is_caught({"rows": (126,)})


def test_a_triangular_loop_ends_on_its_own_element_in_every_lane():
    """NVRTC 13.0 gave the last iterations a wrong address when it was free to unroll them."""
    source = """
    __global__ void k(const float *a, float *y, int n, int ld) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i >= n) return;
      for (int k = 0; k <= i; k++) y[i] = fminf(a[(k + 1) * ld + i], 2.0f) * fminf(fabsf(y[i]), 1.0f);
    }"""
    result = convert(source, arith="half", pack="always", memory="always")
    a = np.ones((32, 64), np.float32)
    a[np.arange(1, 32), np.arange(31)] = -0.5
    assert entry(result)["width"] == 8
    assert list(run(result, 1, 64, a, np.ones(31, np.float32), 31, 64)[1]) == [-0.5] * 31
