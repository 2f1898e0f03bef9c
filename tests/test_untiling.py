"""An author's own tiles, undone. Small integers make every order of a sum give the same bits."""

from functools import cache

import numpy as np
import pytest
from harness import blocks, convert, entry, launch, original, run
from tiled_kernels import GUARDED, LINES, NEAR_MISSES, TEXTBOOK, UNGUARDED, source

from halfconv.analysis.evaluation import at_launch
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import contains, find
from halfconv.passes.lifting.tiles import without_tiles
from halfconv.passes.memory.geometry import Declined

LIFTED = GUARDED | UNGUARDED | LINES
HALF_PADDED = TEXTBOOK.replace("col] : 0.0f", "col] : B[0]")


@cache
def functions():
    bodies = LIFTED | {name: body for name, (body, _) in NEAR_MISSES.items()} | {"half_padded": HALF_PADDED}
    result = convert(source(bodies), storage="float", arith="float", memory="never", pack="never")
    return {one.kernel.name: one.planner.function for one in result._conversion.attempts}


@cache
def converted(name):
    return convert(source({name: LIFTED[name]}), memory="always")


def compare(name, m, n, k, block):
    """No buffer is longer than it must be."""
    random, result = np.random.default_rng(k), converted(name)
    counts = m * k, k * n, m * n
    arguments = m, n, k, *(random.integers(-2, 3, max(count, 1)).astype(np.float32) for count in counts)
    grid = (blocks(m, block[0]),) if len(block) == 1 else (blocks(n, block[0]), blocks(m, block[1]))
    grid = (m // 16, n // 16) if name == "flat_block" else grid
    settings = {"shared_bytes": 8 * int(np.prod(block))}
    expected = run(original(result), grid, block, *arguments, **settings)
    launch(result, grid, block, *arguments, **settings)
    np.testing.assert_array_equal(arguments[-1], expected[-1])


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["branches", "dynamic"])
def test_a_product_is_right_at_any_size(name):
    assert "in place of its own" in str(entry(converted(name)))
    for m, n, k in (70, 65, 71), (64, 64, 64), (20, 17, 0):
        compare(name, m, n, k, (16, 16))


def test_a_product_with_no_guards_still_drops_a_partial_tile():
    assert entry(converted("flat_block"))["entry"].endswith("_tensor")
    compare("flat_block", 64, 80, 73, (256,))


def test_a_tile_with_one_side():
    assert "in place of its own" in str(entry(converted("matvec")))
    for m, k, threads in (70, 131, 64), (40, 64, 32), (5, 70, 96):
        compare("matvec", m, 1, k, (threads,))


@pytest.mark.parametrize("name", LIFTED)
def test_one_plain_loop_is_left(name):
    body = without_tiles(functions()[name]).function.body
    assert len(list(find(body, ir.Loop))) == 1 and not contains(body, ir.Barrier)


@pytest.mark.parametrize("name", ["textbook", "dynamic", "mixed_sizes"])
def test_the_launcher_turns_away_a_block_that_leaves_cells_stale_or_shares_them(name):
    tests = without_tiles(functions()[name]).tests
    blocks = (16, 16, 1), (8, 16, 1), (16, 8, 1), (32, 8, 1)
    taken = [
        all(at_launch(one, (4, 4, 1), block, dict.fromkeys("mnk", 50)) for one in tests) for block in blocks
    ]
    assert taken == [True, False, False, False]


@pytest.mark.parametrize(
    ("name", "is_kept"), [("mixed_sizes", False), ("padded_with_ones", True), ("half_padded", True)]
)
def test_padding_goes_only_if_it_adds_zero_times_zero(name, is_kept):
    assert contains(without_tiles(functions()[name]).function.body, ir.Select) == is_kept


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_declined(name):
    with pytest.raises(Declined, match=NEAR_MISSES[name][1]):
        without_tiles(functions()[name])
