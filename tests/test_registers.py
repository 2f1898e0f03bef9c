"""Changes to a thread's own accesses keep every bit, however the arguments overlap, and touch less memory."""

import re
from functools import cache

import numpy as np
import pytest
from harness import INDEX, convert, entry, launch, original

import halfconv

PARAMETERS = "float *a, float *b, float *c, int n, int m"
ROW = 24  # Elements that one thread may touch.
SPACING = 40 * ROW  # Between buffers that do not overlap.

# Each with what the report must say was done, and the least factor by which the sectors fall.
GAINS = {
    "sum": ("c[r] *= 2; for (int j = 0; j < m; j++) c[r] += a[r + j] - b[r + j];", "c updated", 1.3),
    "two_sums": (
        "for (int j = 0; j < m; j++) { b[r] += a[r + j]; c[r] -= a[r + j + 1]; } c[r] += b[r];",
        "b and c updated",
        2,
    ),
    "nested": (
        "c[r] = 0; for (int j = 0; j < m / 3; j++) for (int k = 0; k <= j; k++) c[r] += a[r + 3 * j + k];",
        "c updated",
        1.5,
    ),
    "invariant": ("for (int j = m; j > 0; j--) c[r + j] = a[r + j] - b[r + 1];", "b loaded once", 1.3),
    "recurrences": (
        "for (int j = 1; j < m; j++) { b[r + j] -= b[r + j - 1] + c[r + j - 1]; c[r + j] -= c[r + j - 1]; }",
        "b and c carried",
        1.3,
    ),
    "window": ("for (int j = 1; j < m; j++) c[r + j] = a[r + j + 1] - a[r + j - 1];", "a carried", 1.3),
    "read_again": ("b[r] = a[r] + 1; c[r] = a[r] - b[r];", "a kept", 1.2),
    "pairs": (
        "c[2 * i] = a[2 * i] - b[2 * i + 1]; c[2 * i + 1] = a[2 * i + 1] + b[2 * i];",
        "a, b and c moved as vectors",
        1.9,
    ),
    "short_loop": (
        "for (int k = 0; k < 4; k++) { float v = a[4 * i + k]; c[4 * i + k] = v + k; }",
        "a and c moved as vectors",
        3.5,
    ),
    "unrolled": (
        "float s = 0; for (int k = 0; k + 1 < m; k += 2) s += a[r + k] - a[r + k + 1]; c[r] = s;",
        "a moved as vectors",
        1.7,
    ),
}
# Where a change is tempting, and would be wrong.
TRAPS = {
    "read_after_no_trips": "for (int j = 0; j < m; j++) c[r] += a[r + j]; b[r] = b[r] > 0 ? c[r] : 1;",
    "read_in_header": "for (int j = 0; j < 3 - c[r] && j < m; j++) c[r] += a[r + j] * a[r + j];",
    "wrapping_counter": "for (unsigned j = m - 1; j < m; j--) c[r] += a[r + j];",
    "step_of_nothing": "for (int j = 1; j < 5; j++) { c[r + j * (m % 3)] += 1;"
    "b[r + j] = c[r + (j + 1) * (m % 3)]; }",
    "shifted_along": "c[4 * i + 1] = a[4 * i]; c[4 * i] = a[4 * i + 1];"
    "c[4 * i + 2] = c[4 * i] + a[4 * i + 2]; c[4 * i + 3] = a[4 * i + 3];",
    "store_past_load": "c[2 * i] = 1; float s = a[2 * i]; c[2 * i + 1] = s; b[2 * i] = a[2 * i + 1];",
    "three_of_four": "c[4 * i] = a[4 * i]; c[4 * i + 1] = a[4 * i + 1];"
    "if (m > 3) c[4 * i + 2] = a[4 * i + 2];",
}
BODIES = {name: body for name, (body, _, _) in GAINS.items()} | TRAPS


def source_of(bodies, language="cuda", parameters=PARAMETERS):
    head, index, row = "__global__", INDEX, f"const int r = {ROW} * i;"
    if language == "opencl":
        head, index = "__kernel", "int i = get_global_id(0);"
        parameters = re.sub(r"((const )?\w+ \*)", r"__global \1", parameters)
    return "".join(
        f"{head} void {name}({parameters}) {{\n  {index}\n  if (i >= n) return;\n"
        f"  {row * ('[r' in body)}\n  {body}\n}}\n"
        for name, body in bodies.items()
    )


def exactly(source, **options):
    return convert(source, **{"storage": "float", "arith": "float", "pack": "never", **options})


@cache
def converted():
    result = exactly(source_of(BODIES))
    return result, original(result)


def changes(result, name=None, made=True):
    return " ".join(change["text"] for change in entry(result, name)["memory"] if change["made"] == made)


def memory_after(kernel, starts, n, m):
    memory = np.random.default_rng(m).integers(-3, 4, 3 * SPACING).astype(np.float32)
    kernel.run(1, 32, (*(memory[start:] for start in starts), n, m))
    return memory.tobytes()


def assert_same_bits(ours, theirs, name):
    """One thread's buffers may overlap in any way. Those of many may only coincide."""
    kernels = [halfconv.load(result, name, device="cpu") for result in (ours, theirs)]
    lone = [
        ((0, 0, 0), 9),
        ((0, 1, 2), 6),
        ((2, 1, 0), 9),
        ((0, 40, 5), 7),
        ((3, 0, 40), 4),
        ((0, 40, 80), 0),
    ]
    many = [((0, 0, 0), 5), ((0, SPACING, 2 * SPACING), 12), ((1, SPACING + 2, 2 * SPACING + 3), 2)]
    for n, cases in ((1, lone), (27, many)):
        for starts, m in cases:
            first, second = (memory_after(kernel, starts, n, m) for kernel in kernels)
            assert first == second, (name, starts, n, m)


def counts(result, name, *scalars):
    buffers = (np.zeros(64 * ROW, np.float32) for _ in "abc")
    return launch(result, 2, 32, *buffers, 64, *scalars, name=name, count=True).counts


@pytest.mark.parametrize("name", BODIES)
def test_no_bit_changes(name):
    assert_same_bits(*converted(), name)


@pytest.mark.parametrize("name", GAINS)
def test_a_change_is_reported_and_touches_fewer_sectors(name):
    _, said, factor = GAINS[name]
    after, before = (counts(result, name, 18).global_sectors for result in converted())
    assert said in changes(converted()[0], name)
    assert before >= factor * after
    made = [change for change in entry(converted()[0], name)["memory"] if change["made"]]
    assert all(change["after"]["sectors"] < change["before"]["sectors"] for change in made)


def test_no_element_is_touched_that_the_original_leaves_alone():
    for name, m in (("window", 2), ("window", 0), ("two_sums", 0), ("three_of_four", 0)):
        after, before = (counts(result, name, m).global_bytes for result in converted())
        assert after <= before


def test_opencl_gets_the_same_changes(opencl):
    names = ("two_sums", "recurrences", "pairs")
    result = exactly(source_of({name: BODIES[name] for name in names}, "opencl"), language="opencl")
    for name in names:
        assert GAINS[name][1] in changes(result, name)
        assert_same_bits(result, original(result), name)


def test_restrict_buffers_need_no_tests_and_the_rest_is_left_to_the_compiler():
    bodies = {name: BODIES[name] for name in ("pairs", "read_again", "invariant")}
    result = exactly(source_of(bodies, parameters=PARAMETERS.replace("*", "*__restrict__ ")))
    assert "is_aliased" not in result.source and "_value" not in result.source
    assert "moved as vectors" in changes(result, "pairs")


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("for (int j = 0; j < m; j++) c[r] += a[(int)b[r + j]];", "no test before the loop can show"),
        ("for (int j = 0; j < m; j++) if (a[r + j] > 0) c[r] = j;", "the original may leave it alone"),
        ("for (int j = 1; j < m; j++) c[(int)b[j]] = a[r + j] - a[r + j - 1];", "a is not carried"),
    ],
)
def test_what_is_declined_says_why(body, reason):
    assert reason in changes(exactly(source_of({"k": body})), made=False)


def test_never_leaves_the_accesses_alone():
    result = exactly(source_of({name: BODIES[name] for name in ("sum", "pairs")}), memory="never")
    assert "_value" not in result.source and "load_any" not in result.source


def test_a_packed_thread_moves_the_interleaved_elements_of_all_its_lanes():
    body = "const float *p = a + 3 * i; for (int k = 0; k < 3; k++) c[3 * i + k] = p[k] + b[i];"
    source = source_of({"k": body})
    tuned, plain = (convert(source, arith="float", pack="always", memory=how) for how in ("auto", "never"))
    assert "interleaved elements of a and c" in changes(tuned)
    assert counts(plain, "k", 0).global_sectors >= 2 * counts(tuned, "k", 0).global_sectors
    kernels = [halfconv.load(result, "k", device="cpu") for result in (tuned, plain)]
    for starts in ((0, SPACING, 0), (1, SPACING, 2 * SPACING + 2), (0, SPACING, 2 * SPACING)):
        assert len({memory_after(kernel, starts, 27, 0) for kernel in kernels}) == 1


def test_a_loop_whose_length_is_a_macro_is_right_for_another_value():
    body = "for (int k = 0; k < COUNT; k++) c[COUNT * i + k] = a[COUNT * i + k] + k;"
    source = "#ifndef COUNT\n#define COUNT 4\n#endif\n" + source_of({"k": body})
    result = exactly(source)
    assert "moved as vectors" in changes(result)
    as_users = re.sub(r"//.*", "", result.source).replace("k_half", "grouped")
    rebuilt = exactly(as_users, defines=("COUNT=3",), memory="never")
    kernels = [halfconv.load(original(rebuilt), name, device="cpu") for name in ("k", "grouped")]
    assert len({memory_after(kernel, (0, SPACING, 2 * SPACING), 27, 0) for kernel in kernels}) == 1


def test_a_uniform_read_takes_the_read_only_path_only_if_nothing_can_write_it():
    bodies = {"apart": "atomicAdd(c, a[i] * b[m]);", "unknown": "c[i] = a[i] * b[m];"}
    result = convert(source_of(bodies), pack="never")
    assert "b marked `restrict`" in changes(result, "apart")
    assert "c may overlap it" in changes(result, "unknown", made=False)
    assert re.findall(r"void (\w+_half)\([^)]*__restrict__", result.source) == ["apart_half"]
    assert "ld.global.nc" in halfconv.load(result, "apart", device="cpu").module.code


def test_a_small_table_is_constant_unless_the_launcher_finds_it_large_or_written(opencl):
    bodies = {"small": "c[i] = a[i] + b[0] - b[2] + b[4] - b[6] + b[8];", "unbounded": "c[i] = a[i] * b[m];"}
    result = convert(source_of(bodies, "opencl"), language="opencl", arith="float", pack="always")
    assert re.findall(r"void (\w+)\([^)]*__constant", result.source) == ["small_half_x8"]
    assert "may be larger" in changes(result, "unbounded", made=False)
    kernel = halfconv.load(result, "small", device="cpu")
    a, table = np.arange(64, dtype=np.float32), np.arange(600, dtype=np.float32)
    for b, is_packed in ((table[:9].copy(), True), (table, False)):
        c = np.zeros(64, np.float32)
        assert kernel._launch(2, 32, (a, b, c, 61, 0), {})[0].entry.endswith("_x8") == is_packed
        kernel.run(2, 32, (a, b, c, 61, 0))
        assert np.array_equal(c, np.where(a < 61, a + 4, 0))
    whole = np.zeros(80, np.float32)
    assert not kernel._launch(2, 32, (a, whole[64:], whole, 61, 0), {})[0].entry.endswith("_x8")
