"""Inputs past a limit get a refusal or a kept kernel. Where one is slow to reach, the test lowers it."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import SAXPY, convert, elementwise, entry, mostly_slow, names

import halfconv
from halfconv import limits
from halfconv.cli.main import main

COPY = "y[i] = x[i];"


def chain(first, later, count):
    """`later` has `{0}` for one link's number, and `{1}` for that of the link before."""
    return "\n".join([first, *(later.format(k + 1, k) for k in range(count))])


def doubling_macros(first, count):
    return elementwise(f"M{count}", above=chain(f"#define M0 {first}", "#define M{0} M{1} M{1}", count))


def refusal(source, **options):
    with pytest.raises(halfconv.Error) as caught:
        convert(source, **options)
    assert caught.value.diagnostic.name == "limit-exceeded"
    return caught.value.diagnostic.message


def reason_kept(source):
    """The kernel beside it is converted all the same."""
    result = convert(source + SAXPY, pack="always")
    assert (entry(result, "k")["status"], entry(result, "saxpy")["status"]) == ("kept", "converted")
    assert "limit-exceeded" in names(result)
    return entry(result, "k")["reason"]


def test_a_huge_file_is_refused_with_status_2(tmp_path, capsys):
    source, output = tmp_path / "huge.cu", tmp_path / "out.cu"
    with source.open("wb") as file:
        file.write(SAXPY.encode() + b" " * limits.MAX_FILE_BYTES)
        file.truncate(200 * limits.MEGABYTE)
    assert main([str(source), "-o", str(output), "--no-check"]) == 2
    assert re.fullmatch(r".*huge.cu:1:1: error: .* 4 MB .*\[limit-exceeded\]\n", capsys.readouterr().err)
    assert not output.exists()


def test_a_huge_header_is_refused(tmp_path):
    (tmp_path / "huge.h").write_text("#define ONE 1\n" + " " * limits.MAX_FILE_BYTES)
    assert "4 MB" in refusal(f'#include "huge.h"\n{SAXPY}', include_dirs=[tmp_path])


REFUSED = {
    "braces": (elementwise("if (n) {" * 5000 + COPY + "}" * 5000), "nest"),
    "parentheses": (elementwise(f"y[i] = {'(' * 5000}x[i]{')' * 5000};"), "nest"),
    "operators": (elementwise(f"y[i] = {'!' * 200_000}n;"), "stack"),
    "kernels": ("".join(SAXPY.replace("saxpy", f"saxpy{k}") for k in range(2000)), "2,000 kernels"),
    "errors": (SAXPY + "void f() {" + "unknown;\n" * 30_000 + "}", "errors"),
    "tree": (doubling_macros("y[i] += x[i];", 17), "syntax tree"),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", REFUSED)
def test_a_file_past_a_limit_is_refused(name):
    source, cause = REFUSED[name]
    assert cause in refusal(source)


def test_a_macro_that_would_fill_memory_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "PARSE_BYTES", 100 * limits.MEGABYTE)
    source = elementwise(f"y[i] = {'D(' * 35}x[i]{')' * 35};", above="#define D(a) ((a) + (a))")
    assert "100 MB of memory" in refusal(source)


def test_a_template_that_never_ends_is_stopped_off_the_main_thread(monkeypatch):
    monkeypatch.setattr(limits, "PARSE_SECONDS", 1)
    above = """
    template <int N, long M> struct T { static const int v = T<N - 1, 2 * M>::v ^ T<N - 1, 2 * M + 1>::v; };
    template <long M> struct T<0, M> { static const int v = 1; };"""
    with ThreadPoolExecutor(1) as pool:
        message = pool.submit(refusal, elementwise("y[i] = T<40, 0>::v;", above=above)).result()
    assert "1 seconds" in message


def calls(first, later, count):
    return chain(f"__device__ float f0{first}", "__device__ float f{0}" + later, count)


KEPT = {
    "nesting": (elementwise("if (n) " * 1000 + COPY), "nested more than 200 deep"),
    "statements": (elementwise("y[i] += 1;\n" * 20_000), "more than 50,000 nodes"),
    "calls": (
        elementwise(
            "y[i] = f150(x[i]);",
            above=calls("(float v) { return v; }", "(float v) {{ return f{1}(v); }}", 150),
        ),
        "nested more than 100 deep",
    ),
    "calls of numbers": (
        elementwise(
            "y[i] = f40(x[i]);",
            above=calls("(float v) { return v * v; }", "(float v) {{ return f{1}(v) + f{1}(v + 1); }}", 40),
        ),
        "more than 200,000 nodes",
    ),
    "inlining": (
        elementwise(
            "f40(y + i);",
            above=calls("(float *p) { return *p += 1; }", "(float *p) {{ f{1}(p); return f{1}(p); }}", 40),
        ),
        "inlin",
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", KEPT)
def test_a_kernel_past_a_limit_is_kept(name):
    source, reason = KEPT[name]
    assert reason in reason_kept(source)


def test_steps_are_counted_for_each_kernel(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 50_000)
    assert "more than 50,000 steps" in reason_kept(elementwise("y[i] = y[i] * x[i] + 1;\n" * 40))


def test_the_clock_backs_up_the_count_off_the_main_thread(monkeypatch):
    monkeypatch.setattr(limits, "KERNEL_SECONDS", -1)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(convert, SAXPY).result()
    assert "seconds" in entry(result)["reason"]
    assert "limit-exceeded" in names(result)


def test_a_struct_of_a_billion_members_is_not_taken_apart():
    above = chain("struct S0 { float a; };", "struct S{0} {{ S{1} a, b; }};", 28)
    result = convert(elementwise(COPY, "const float *x, float *y, int n, S28 s", above) + SAXPY)
    assert entry(result, "saxpy")["status"] == "converted"


def test_host_code_that_is_too_deep_is_left_whole(capfd):
    main_text = f"int main(int n, char **) {{ float *d; cudaMalloc(&d, 4); n = n{' + n' * 12_000}; }}"
    result = convert(SAXPY + main_text)
    assert "host-code-kept" in names(result)
    assert main_text in result.source
    assert not capfd.readouterr().err


# Packing writes a branch or a loop twice, for whole packs and for ragged ones. That must not compound.
NESTS = {
    "branches": ("if (i < n - {0}) {{ y[i] += x[i];", "} else y[i] = x[i];"),
    "loops": ("for (int j{0} = i; j{0} < n; j{0} += n) {{ y[j{0}] += x[j{0}];", "}"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", mostly_slow(NESTS, NESTS.keys() - {"branches"}))
def test_thirty_divergent_levels_are_packed(name):
    opening, closing = NESTS[name]
    source = elementwise("\n".join(map(opening.format, range(30))) + closing * 30)
    result = convert(source, pack="always", storage="float", arith="float")
    assert entry(result)["width"] > 1
    assert len(result.source) < 500 * len(source)


def test_indices_that_are_hard_for_isl_do_not_stop_conversion():
    steps = (
        f"j = (j * {7 + 2 * k} + i / {3 + k}) % {101 + k} + j * j / n; y[j] = x[j + 1];" for k in range(20)
    )
    assert entry(convert(elementwise("int j = i;" + "\n".join(steps))))["status"] == "converted"


def test_the_manual_gives_every_limit():
    manual = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
    for name, value in vars(limits).items():
        if re.fullmatch(r"MAX_\w+|\w+_(SECONDS|BYTES)", name):
            figure = f"{value // limits.MEGABYTE} MB" if name.endswith("BYTES") else f"{value:,}"
            assert re.search(rf"^\|.*\| {figure}\b.*`{name}`", manual, re.MULTILINE), name
