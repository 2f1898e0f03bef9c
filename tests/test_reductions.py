"""An author's reductions, undone and laid out afresh: rows of a block or a warp, and sums over a grid."""

import numpy as np
import pytest
from harness import INDEX, blocks, convert, launch, original, relative_l2, run, uniform

import halfconv
from halfconv.analysis.evaluation import at_launch
from halfconv.frontend.program import Program
from halfconv.passes.lifting.reductions import without_reductions
from halfconv.passes.memory import mappings
from halfconv.passes.memory.geometry import Declined
from halfconv.remapping import Remapper

HEAD = "__global__ void k(const float *x, float *y, int rows, int n)"
ROW = "__shared__ float s[256]; int t = threadIdx.x, r = blockIdx.x; const float *a = x + r * n;"
STRIDE = "for (int c = t; c < n; c += blockDim.x)"
SUM = f"float v = 0; {STRIDE} v += a[c];"
PUT = "s[t] = v; __syncthreads();"
TREE = "for (int h = blockDim.x / 2; h > 0; h >>= 1) { if (t < h) s[t] += s[t + h]; __syncthreads(); }"
DOWN = "for (int d = 16; d > 0; d /= 2) v += __shfl_down_sync(0xffffffff, v, d);"
STAGES = (
    f"{DOWN} if (t % 32 == 0) s[t / 32] = v; __syncthreads();"
    f" if (t < 32) {{ v = t < blockDim.x / 32 ? s[t] : 0; {DOWN} }}"
)
FIRST = "if (t == 0) y[r] = s[0];"

BY_BLOCKS = {
    "two at once, by way of a shared scalar": f"""{ROW} __shared__ float q[256], mean;
        float v = 0, w = 0; {STRIDE} {{ v += a[c]; w = fmaf(a[c], a[c], w); }} q[t] = w; {PUT}
        for (int h = 1; h < blockDim.x; h *= 2) {{
          if (t % (2 * h) == 0) {{ s[t] += s[t + h]; q[t] += q[t + h]; }} __syncthreads(); }}
        if (t == 0) mean = s[0] - q[0]; __syncthreads(); {STRIDE} y[r * n + c] = a[c] - mean;""",
    "a loop over rows, and one variable for two reductions": f"""
        __shared__ float s[256]; int t = threadIdx.x;
        for (int r = blockIdx.x; r < rows; r += gridDim.x) {{ const float *a = x + r * n;
          float v = -9; {STRIDE} if (a[c] > v) v = a[c]; {PUT}
          for (int h = blockDim.x / 2; h; h /= 2) {{
            if (t < h && s[t + h] > s[t]) s[t] = s[t + h]; __syncthreads(); }}
          float most = s[0]; __syncthreads();
          v = 0; int c = t; while (c < n) {{ v += a[c] - most; c += blockDim.x; }}
          {STAGES} if (t == 0) y[r] = v * most; __syncthreads(); }}""",
    "one element a thread": f"""{ROW} float e = -INFINITY; if (t < n) e = a[t]; s[t] = e; __syncthreads();
        {TREE.replace("+= s[t + h]", "= fmaxf(s[t], s[t + h])")} e -= s[0]; __syncthreads();
        float v = t < n ? e * e : 0; {PUT} {TREE} if (t < n) y[r * n + t] = e + s[0];""",
}
BY_WARPS = """int r = blockIdx.x * (blockDim.x / 16) + threadIdx.x / 16, t = threadIdx.x & 15; float v = 0;
    if (r < rows) for (int c = t; c < n; c += 16) v += x[r * n + c];
    for (int d = 8; d; d >>= 1) v += __shfl_xor_sync(~0u, v, d);
    if (t == 0 && r < rows) y[r] = v;"""

# With the sizes of block for which each is a whole reduction.
PROVED = {
    "one thread adds them up": (
        f"{SUM} {PUT} if (t == 0) {{ float u = 0;"
        " for (int j = 0; j < blockDim.x; j++) u += s[j]; y[r] = u; }",
        [32, 64, 96, 128, 192, 256],
    ),
    "atomics in shared memory": (
        f"{SUM} if (t == 0) s[0] = 0; __syncthreads(); {DOWN} if (t % 32 == 0) atomicAdd(s, v);"
        f" __syncthreads(); {FIRST}",
        [32, 64, 96, 128, 192, 256, 384, 512, 768, 1024],
    ),
    "a tree for one size": (f"{SUM} {PUT} {TREE.replace('blockDim.x / 2', '64')} {FIRST}", [128]),
    "a volatile last warp": (
        f"{SUM} {PUT} {TREE.replace('h > 0', 'h > 32')} if (t < 32) {{ volatile float *w = s;"
        f" for (int h = 32; h; h /= 2) {{ w[t] += w[t + h]; __syncwarp(); }} }} {FIRST}",
        [64, 128, 256],
    ),
    "a sum that is gathered in shared memory": (
        f"s[t] = 0; {STRIDE} s[t] += a[c]; __syncthreads(); {TREE} {FIRST}",
        [32, 64, 128, 256],
    ),
    "shuffles alone": (f"{SUM} {DOWN} if (t == 0) y[r] = v;", [32]),
    "a stride for one size": (f"{SUM.replace('blockDim.x', '64')} {PUT} {TREE} {FIRST}", [64]),
}
NEAR_MISSES = {
    "a tree that stops early": f"{SUM} {PUT} {TREE.replace('h > 0', 'h > 1')} {FIRST}",
    "a term added twice": f"{SUM} {PUT} {TREE} if (t == 0) y[r] = s[0] + s[1];",
    "all use what one lane has": f"{SUM} {DOWN} {STRIDE} y[r * n + c] = a[c] / v;",
    "the wrong lane stores": f"{SUM} {DOWN} if (t == 1) y[r] = v;",
    "every lane stores": f"{SUM} {DOWN} y[r] = v;",
    "a start for each thread": f"{SUM.replace('v = 0', 'v = 1')} {PUT} {TREE} {FIRST}",
    "a maximum of sums": f"{SUM} {PUT} {TREE.replace('+= s[t + h]', '= fmaxf(s[t], s[t + h])')} {FIRST}",
    "a sum of squared sums": f"{SUM} v *= v; {PUT} {TREE} {FIRST}",
    "a recurrence": f"{SUM.replace('v += ', 'v = v * 2 + ')} {PUT} {TREE} {FIRST}",
    "padding above the start": f"float v = -9; {STRIDE} v = fmaxf(v, a[c]); {PUT} if (t == 0) s[1] = 0;"
    f" __syncthreads(); {TREE.replace('+= s[t + h]', '= fmaxf(s[t], s[t + h])')} {FIRST}",
    "no reduction at all": "s[t] = a[t]; __syncthreads(); y[r * n + t] = s[t];",
    "half a warp in the mask": f"{SUM} {DOWN.replace('0xffffffff', '0xffff')} if (t == 0) y[r] = v;",
    "a thread that leaves early": f"if (t >= n) return; {SUM} {PUT} {TREE} {FIRST}",
    "a sum that runs on into the next row": f"float v = 0; for (int j = 0; j < rows; j++) {{"
    f" {STRIDE} v += a[c]; {STAGES} if (t == 0) y[j] = v; __syncthreads(); }}",
    "a held value that is overwritten": f"float v = y[r * n + t]; {PUT} {TREE}"
    " y[r * n + n - 1 - t] = v - s[0];",
}

EACH = "for (int i = blockIdx.x * blockDim.x + t; i < n; i += gridDim.x * blockDim.x)"
BLOCK = "__shared__ float s[256]; int t = threadIdx.x;"
OVER_GRIDS = {
    "a tree": f"{BLOCK} {INDEX} if (i < n) s[t] = x[i]; else s[t] = 0; __syncthreads(); {TREE}"
    " if (t == 0) atomicAdd(y, s[0]);",
    "a mean, by strides": f"{BLOCK} float v = 0; {EACH} v += x[i] * (i & 3); {STAGES}"
    " if (t == 0) atomicAdd(y + 1, v / rows);",
    "an atomic for each warp": f"int t = threadIdx.x; float v = 0; {EACH} v += x[i] * x[i]; {DOWN}"
    " if ((t & 31) == 0) atomicAdd(y, v * 0.5f);",
    "atomics in every thread": f"{INDEX} if (i >= n) return;"
    " if (x[i] > 0) atomicAdd(y, x[i]); else atomicAdd(&y[1], x[n - 1 - i]);",
}
NOT_SUMS = {
    "different elements": f"{INDEX} if (i < n) atomicAdd(&y[i / 2], x[i]);",
    "among its terms": f"{INDEX} if (i < n) atomicAdd(y, y[i + 1] + x[i]);",
    "a loop of its own": f"int t = threadIdx.x; float v = 1; {EACH} v += x[i]; atomicAdd(y, v);",
}


@pytest.fixture
def forced(monkeypatch):
    """Converts in float, with one mapping whatever it costs."""

    def converted(body, mapping):
        for other in set(mappings.MAPPINGS) - {mapping}:
            monkeypatch.delitem(mappings.MAPPINGS, other)
        monkeypatch.setattr(Remapper, "_against", lambda *_: None)
        return convert(
            f"#define SIZE 256\n{HEAD} {{ {body} }}", storage="float", arith="float", memory="always"
        )

    return converted


def lifted(source):
    (kernel,) = Program("k.cu", source.encode(), "sm_80").kernels
    return without_reductions(kernel.function)


def compare(result, grid, block, rows, n, mapping):
    """On whole numbers, whose sums are exact in any order."""
    x = np.random.default_rng(abs(n)).integers(-3, 4, max(rows * n if mapping == "spread" else n, 1))
    arguments = x.astype(np.float32), np.ones(max(len(x), rows, 2), np.float32), rows, n
    expected = run(original(result), grid, block, *arguments)[1]
    name = entry_taken(result, grid, block, *arguments)
    assert np.array_equal(arguments[1], expected)
    return mapping in name


def entry_taken(result, grid, block, *arguments):
    launch(result, grid, block, *arguments)
    return halfconv.load(result, "k", device="cpu")._launch(grid, block, arguments, {})[0].entry


@pytest.mark.parametrize("body", BY_BLOCKS.values(), ids=BY_BLOCKS)
def test_a_block_for_each_row(forced, body):
    result = forced(body, "spread")
    assert compare(result, 5, 256, 5, 203, "spread")
    assert compare(result, 5, 64, 5, 64, "spread")
    assert compare(result, 3, 32, 5, 101, "spread") == ("t < n" not in body)


def test_a_partial_sum_for_each_block(forced):
    body = f"""{BLOCK} {INDEX} s[t] = i < n ? x[i] : 0; __syncthreads(); {TREE}
        if (!t) y[blockIdx.x] = s[0];"""
    assert compare(forced(body, "spread"), 9, 128, 1, 901, "spread")


def test_half_a_warp_for_each_row(forced):
    result = forced(BY_WARPS, "spread")
    assert compare(result, 2, 96, 11, 75, "spread")


@pytest.mark.parametrize(("body", "sizes"), PROVED.values(), ids=PROVED)
def test_the_launcher_takes_only_the_sizes_that_were_proved(body, sizes):
    tests = lifted(f"{HEAD} {{ {ROW} {body} }}").tests

    def takes(*block):
        return all(at_launch(test, (4, 1, 1), block, {}) for test in tests)

    assert [size for size in range(1, 1025) if takes(size, 1, 1)] == sizes
    assert not takes(sizes[0], 2, 1)


def test_a_macro_that_shaped_the_tree_is_tested(forced):
    result = forced(f"{ROW} {SUM} {PUT} {TREE.replace('blockDim.x', 'SIZE')} {FIRST}", "spread")
    assert "SIZE == 256" in result.source.partition("inline void halfconv_launch_k")[2]


@pytest.mark.parametrize("body", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_is_declined(body):
    with pytest.raises(Declined):
        lifted(f"{HEAD} {{ {ROW} {body} }}")


@pytest.mark.parametrize("body", OVER_GRIDS.values(), ids=OVER_GRIDS)
def test_a_sum_over_the_grid(forced, body):
    result = forced(body, "summed")
    for n, grid in ((20_003, blocks(20_003, 128)), (5, 3)):
        assert compare(result, grid, 128, 4, n, "summed")
    assert compare(result, 70, 128, 4, 20_003, "summed") == ("return" not in body)
    assert not compare(result, 1, 128, 4, -1, "summed")


@pytest.mark.parametrize(("reason", "body"), NOT_SUMS.items(), ids=NOT_SUMS)
def test_what_is_no_sum_over_the_grid(forced, reason, body):
    (attempt,) = forced(body, "summed")._conversion.attempts
    assert any(reason in change.text for change in attempt.planner.changes if change.kind == "summed")


def test_pairs_that_overflow_are_added_again_in_float():
    result = convert(f"{HEAD} {{ {OVER_GRIDS['a tree']} }}", fast_math=True)
    assert "sum_of(" in result.source
    for x in (uniform(70_001, 0, 1), uniform(70_001, 3e4, 6e4)):
        y = np.zeros(1, np.float32)
        assert "summed" in entry_taken(result, blocks(len(x), 256), 256, x, y, 1, len(x))
        assert relative_l2(y, [x.sum(dtype=np.float64)]) < 1e-4


def test_no_sum_is_reordered_where_bits_are_kept():
    result = convert(f"{HEAD} {{ {OVER_GRIDS['a tree']} }}", pack="always")
    assert "k_half_summed" not in result.source
