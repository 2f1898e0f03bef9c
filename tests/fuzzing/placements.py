"""Chooses sizes and a launch for a loop nest, and lays out its buffers: apart, adjacent or overlapping."""

from dataclasses import dataclass, field, replace

import numpy as np

# By dimensions: the usual blocks, and the odd ones.
BLOCKS = {
    1: ([(32,), (64,), (128,), (256,)], [(1,), (7,), (24,), (33,), (100,)]),
    2: ([(16, 16), (32, 8), (8, 8), (32, 1)], [(1, 1), (5, 3), (1, 32), (12, 7), (64, 2)]),
    3: ([(16, 16, 1), (8, 8, 2)], [(3, 5, 2), (1, 1, 1)]),
}
SIZES = (33, 32, 40, 64, 17, 5, 65, 31, 48)
SMALL_SIZES = (1, 0, 2)
SPECIAL_VALUES = (np.inf, -0.0, np.nan, -np.inf)


@dataclass(frozen=True)
class Placement:
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    sizes: tuple[tuple[str, int], ...]
    lengths: tuple[tuple[str, int], ...] = field(repr=False)  # Of each buffer, in scalars.
    misaligned: tuple[str, int] | None = None  # A buffer, and how many elements it starts after alignment.
    guest: tuple[str, str, int] | None = None  # A buffer, the one that it starts in, and by how many scalars.
    has_special_values: bool = False
    is_contrary: bool = False
    data_seed: int = 0
    shared_bytes = 0
    global_offset = 0

    def scalars(self, is_exact):
        return {"alpha": np.float32(2 if is_exact else 1.7)} | {name: np.int32(n) for name, n in self.sizes}

    def memory(self, members, is_exact, may_share):
        """The arrays, none longer than is needed; and for each parameter its array, and its start in it."""
        places, lengths = {name: (name, 0) for name in members}, {}
        if self.misaligned:
            name, offset = self.misaligned
            places[name] = name, offset * members[name]
        if self.guest and may_share(*self.guest[:2]):
            guest, host, shift = self.guest
            places[guest] = host, places[host][1] + shift
        for name, (array, start) in places.items():
            lengths[array] = max(lengths.get(array, 0), start + max(dict(self.lengths)[name], members[name]))
        return {name: self._values(name, length, is_exact) for name, length in lengths.items()}, places

    def _values(self, name, length, is_exact):
        """Floats with all their digits show a sum whose order has changed."""
        random = np.random.default_rng([self.data_seed, *name.encode()])
        if is_exact:
            largest = 2 if dict(self.sizes)["l"] < 40 else 1
            return random.integers(-largest, largest + 1, length).astype(np.float32)
        values = random.uniform(-2, 2, length).astype(np.float32)
        if self.has_special_values:  # Zeros that pad a tile turn these into others.
            values[random.integers(0, length, 2)] = random.choice(SPECIAL_VALUES, 2)
            values[:] = -0.0 if random.integers(8) == 0 else values
        return values


@dataclass(frozen=True)
class Nest:
    accesses: tuple
    starts: dict[str, str]  # By the variable of each axis of the grid.
    is_strided: bool
    is_guarded: bool
    fixed: dict[str, int]  # The sizes that are macros.
    plain: tuple[str, ...]  # The buffers of scalars that are not `restrict`.

    def touched(self, sizes, threads):
        """For each access: it, its elements, and the thread that touches each."""
        top = max(sizes[name] for name in "nml") + 2
        counts = dict(zip(self.starts, threads, strict=False))
        firsts = {name: eval(start, {}, sizes) for name, start in self.starts.items()}
        ranges = {
            name: firsts[name] + np.arange(top if self.is_strided else min(count, top))
            for name, count in counts.items()
        }
        ranges |= {"k": np.arange(top), "e": np.arange(2)}
        values = sizes | dict(zip(ranges, np.ix_(*ranges.values()), strict=True))
        thread = 0
        for name, count in counts.items():
            thread = thread * count + (values[name] - firsts[name]) % count
        for access in dict.fromkeys(self.accesses):
            happens = True
            for test in access.tests:
                happens = happens & eval(test, {}, values)
            happens, index, owner = np.broadcast_arrays(
                happens, eval(access.index, {"min": np.minimum}, values), thread
            )
            yield access, index[happens], owner[happens]


def _has_race(touched, guest):
    """Whether one thread writes what another uses, where `guest` lies in its host."""
    guest, host, shift = guest
    parts = [
        (index + shift * (access.buffer == guest), owner, access.is_store)
        for access, index, owner in touched
        if access.buffer in (guest, host)
    ]
    writer = np.full(max(index.max(initial=0) for index, _, _ in parts) + 1, -1)
    for index, owner, is_store in parts:
        if is_store:
            writer[index] = owner
    return any(((writer[index] >= 0) & (writer[index] != owner)).any() for index, owner, _ in parts)


def _lengths(touched):
    lengths = {access.buffer: 0 for access, _, _ in touched}
    for access, index, _ in touched:
        assert index.min(initial=0) >= 0, access
        lengths[access.buffer] = max(lengths[access.buffer], int(index.max(initial=-1)) + 1)
    return tuple(lengths.items())


def placement_for(chooser, nest, is_awkward):
    """An awkward one may have buffers that overlap, but never so that threads race."""
    usual, odd = BLOCKS[len(nest.starts)]
    block = (*chooser.choose(*usual, *odd * is_awkward), 1, 1)[:3]
    long = (130, 96, 257) * (len(nest.starts) == 1)
    sizes = {
        name: chooser.choose(*SIZES, *long, *SMALL_SIZES * 2 * is_awkward) for name in "nml"
    } | nest.fixed
    sizes |= {"lo": chooser.choose(0, 1, 3, 4), "s": chooser.choose(1, 2, 5)}
    extents = [{"i": sizes["n"], "j": sizes["m"], "h": 2}[name] for name in nest.starts] + [1, 1]
    grid = [max(-(-extent // size), 1) for extent, size in zip(extents, block, strict=False)]
    if nest.is_guarded:  # There may be more threads than elements, or fewer.
        axis = chooser.below(min(len(nest.starts), 2))
        grid[axis] = max(grid[axis] + chooser.choose(0, 0, 1, -1), 1)
    else:
        covered = dict(zip(nest.starts, np.multiply(grid, block).tolist(), strict=False))
        sizes |= {"n": covered["i"], "m": covered.get("j", sizes["m"])}
    sizes["ld"] = (max(*(sizes[name] for name in "nml"), 8) + 8) // 8 * 8 + chooser.choose(8, 8, 5)
    touched = list(nest.touched(sizes, np.multiply(grid, block)))
    lengths = _lengths(touched)
    assert not any(_has_race(touched, (name, name, 0)) for name, _ in lengths)
    placement = Placement(
        tuple(grid),
        block,
        tuple(sizes.items()),
        lengths,
        is_contrary=chooser.one_in(2),
        data_seed=chooser.below(100),
    )
    return _disturbed(chooser, nest, placement, touched) if is_awkward else placement


def _disturbed(chooser, nest, placement, touched):
    lengths = dict(placement.lengths)
    misaligned = (chooser.choose(*lengths), chooser.choose(1, 2, 3, 4)) if chooser.one_in(3) else None
    placement = replace(placement, misaligned=misaligned, has_special_values=chooser.one_in(2))
    if len(nest.plain) < 2 or chooser.one_in(3):
        return placement
    guest = chooser.choose(*nest.plain, *{"y"} & set(nest.plain))
    host = chooser.choose(*(name for name in nest.plain if name != guest))
    guest = guest, host, max(chooser.choose(0, 0, 1, 2, 4, lengths[host], lengths[host] - 1), 0)
    placement = replace(placement, guest=guest)
    if not _has_race(touched, guest):
        return placement
    # One thread cannot race, and must still see what it has stored. A mapping wants a launch that covers n.
    sizes = dict(placement.sizes) | dict.fromkeys("nm"[: len(nest.starts)], 1)
    if nest.is_guarded and not nest.fixed:
        touched = list(nest.touched(sizes, np.multiply(placement.grid, placement.block)))
        if not _has_race(touched, guest):
            return replace(placement, sizes=tuple(sizes.items()), lengths=_lengths(touched))
    return replace(placement, grid=(1, 1, 1), block=(1, 1, 1))
