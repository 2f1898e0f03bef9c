"""Made-up launches, for the tests of the models."""

import random

from halfconv.models.work import Work


def streaming(elements=1 << 26, size=4, width=1, loads=2, instructions=20):
    """Each thread loads `width` elements of `size` bytes from each of `loads` arrays, and stores as many."""
    threads, sectors = elements // width, elements * size / 32
    warps = threads / 32
    return Work(
        max(threads // 256, 1),
        min(threads, 256),
        warps * instructions,
        global_loads=warps * loads,
        global_stores=warps,
        loaded_sectors=sectors * loads,
        stored_sectors=sectors,
    )


def computing(**classes):
    return Work(13200, 256, sum(classes.values()), **classes)


def mixed(count, seed=0):
    """Launches that are bound by all sorts of things."""
    draw = random.Random(seed)
    for _ in range(count):
        blocks = 800 * draw.choice([1, 4, 16])
        warps, loads = blocks * 8, draw.choice([1, 4, 16, 64])
        single, double, passes = (warps * draw.choice([0, 50, 1000]) for _ in range(3))
        yield Work(
            blocks,
            256,
            warps * (20 + loads) + single + double / 8 + passes / 4,
            single=single,
            double=double / 8,
            shared_passes=passes / 4,
            loaded_sectors=warps * loads * 4,
            stored_sectors=warps * 4,
        )
