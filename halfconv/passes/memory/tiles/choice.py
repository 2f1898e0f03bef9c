"""Which accesses of a loop, or of a kernel with none, go through tiles."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from math import prod

from halfconv.analysis.aliasing import COHERENT
from halfconv.analysis.polynomial import variable_atom
from halfconv.analysis.relations import SECTOR_BYTES, WARP
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Symbol
from halfconv.ir.traverse import reads
from halfconv.ir.types import Pointer, Scalar, bits_of
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.tiles.counts import Count
from halfconv.passes.memory.tiles.forms import Forms, Path, Site, Unknown, offset_form
from halfconv.passes.memory.tiles.layouts import Layout
from halfconv.passes.memory.tiles.needs import MOST_ALTERNATIVES, Needs
from halfconv.passes.memory.tiles.windows import Window, window_of


@dataclass(frozen=True, eq=False)
class Tile:
    buffer: Symbol
    element: ir.Load  # In closed form.
    axes: tuple[Symbol, ...]  # The positions and the count that choose it. The last is nearest in memory.
    sites: tuple[Site, ...]
    loaded: tuple[Path, ...]  # The alternatives under which an element is copied in,
    stored: tuple[Path, ...]  # and out.
    window: Window | None


def sectors_per_element(element: ir.Load | None, along: Symbol) -> float:
    """Where neighbouring threads step along one axis. Only choices rest on this."""
    slope = offset_form(element).slope(variable_atom(along)) if element else None
    step = slope.substituted(lambda atom: atom.detail if atom.kind == "constant" else None) if slope else None
    if element is None or step is None or step.constant is None:
        return 1
    return min(max(abs(step.constant) * bits_of(element.type) / 8 / SECTOR_BYTES, 1 / WARP), 1)


class Chooser:
    def __init__(self, forms: Forms, needs: Needs, layout: Layout) -> None:
        self.forms, self.needs, self.layout = forms, needs, layout
        self.across = next(iter(layout.ranges))
        self.reasons: list[str] = []  # Why an access that would gain is left as it is.

    def tiles(self, sites: Sequence[Site], written: Set[Symbol], count: Count | None) -> list[Tile]:
        """`written` are the buffers that change while a tile is held."""
        now = count.now if count else None
        groups: dict[ir.Load, list[Site]] = {}
        for site in sites:
            if site.element and (now is None or now in reads(site.element)) and self._is_movable(site):
                groups.setdefault(site.element, []).append(site)
        tiles = []
        for element, group in groups.items():
            window = window_of(element, group[0].path, count, self.needs) if count else None
            axes = [at for at in self.layout.ranges if at in reads(element)] + (
                [now] if now and not window else []
            )
            axes.sort(key=lambda axis: (-sectors_per_element(element, axis), axis is self.across))
            if not self._gains(element, axes, now, window):
                continue
            try:
                (buffer,) = self.forms.buffers.of(group[0].node.base)
                tile = self._filled(Tile(buffer, element, tuple(axes), (), (), (), window), group, count)
                self._check_unchanged(tile, sites, written, now)
                tiles.append(tile)
            except Declined as reason:
                self.reasons.append(str(reason))
        is_worth = any(len(tile.axes) == 2 for tile in tiles) or (now and not self.layout.has_helpers)
        return tiles if is_worth else []

    def _is_movable(self, site: Site) -> bool:
        node, buffers = site.node, self.forms.buffers
        if isinstance(node, ir.Atomic) or node.intrinsic in COHERENT or site.element is None:
            return False
        (buffer, *others) = buffers.of(node.base) or (None,)
        if (
            others
            or not buffer
            or buffer in buffers.reinterpreted
            or not isinstance(site.element.type, Scalar)
        ):
            return False
        return isinstance(buffer.type, Pointer) and buffer.type.space != "constant"

    def _gains(
        self, element: ir.Load, axes: Sequence[Symbol], now: Symbol | None, window: Window | None
    ) -> bool:
        if not 0 < len(axes) <= 2 or (len(axes) == 2 and self.layout.shape.block[1] == 1):
            return False
        is_reused = window is not None or any(at not in axes for at in self.layout.ranges)
        is_turned = sectors_per_element(element, axes[-1]) < sectors_per_element(element, self.across)
        return (is_reused and now is not None) or (len(axes) == 2 and is_turned)

    def _filled(self, tile: Tile, group: list[Site], count: Count | None) -> Tile:
        """With the sites that it serves, and the tests for copying it."""
        others = [at for at in self.layout.ranges if at not in tile.axes]

        def for_any(path: Path) -> list[Path] | None:
            if tile.window and count:
                if not tile.window.takes(path, count, self.needs):
                    return None
                path = tuple(test for test in path if test not in count.tests)
            return self.needs.for_any(path, others)

        stored = _fewest(site.path for site in group if site.writes)
        held = []  # With those that read back what their thread has just stored.
        for position, site in enumerate(group):
            before = stored if site.writes else _fewest(one.path for one in group[:position] if one.writes)
            held += [site] * _covers(before, site)
        fresh = _fewest(site.path for site in group if not site.writes and site not in held)
        found = {path: alternatives for path in fresh if (alternatives := for_any(path))}
        sites = tuple(site for site in group if site in held or (not site.writes and _covers(found, site)))
        loaded = _fewest(path for alternatives in found.values() for path in alternatives)
        if (
            not sites
            or (stored and (others or tile.window))
            or max(len(loaded), len(stored)) > MOST_ALTERNATIVES
        ):
            raise Declined(f"which elements of {tile.buffer.name} a block uses cannot be told beforehand")
        return replace(tile, sites=sites, loaded=tuple(loaded), stored=tuple(stored))

    def _check_unchanged(
        self, tile: Tile, sites: Sequence[Site], written: Set[Symbol], now: Symbol | None
    ) -> None:
        """Another thread's store would be a race in the original, so only a thread's own can come between."""
        buffer, buffers = tile.buffer, self.forms.buffers
        if not tile.stored:
            if self.forms.may_overlap({buffer}, written):
                raise Declined(f"{buffer.name} may be written while a tile of it is held")
            return
        touched = set[Symbol]().union(
            *(buffers.of(site.node.base) for site in sites if site not in tile.sites)
        )
        step = offset_form(tile.element).slope(variable_atom(now)) if now else None
        is_revisited = now is not None and not (step and step.constant)
        if is_revisited or self.forms.may_overlap(touched | buffers.escaped.keys(), {buffer}):
            raise Declined(f"an element of {buffer.name} may be used again before its tile is written back")

    def sectors(self, tile: Tile) -> float:
        """For one position and iteration."""
        sharing = prod(span.count for at, span in self.layout.ranges.items() if at not in tile.axes)
        sharing *= self.layout.shape.depth // 2 if tile.window else 1
        copies = bool(tile.loaded) + bool(tile.stored)
        return copies * sectors_per_element(tile.element, tile.axes[-1]) / sharing


def _fewest(paths: Iterable[Path]) -> list[Path]:
    """The known paths that cover what `paths` do. The two sides of a test make one."""
    found = dict.fromkeys(paths)
    for length in range(max(map(len, found), default=0), 0, -1):
        for *before, last in [path for path in found if len(path) == length]:
            opposite = replace(last, holds=not last.holds) if isinstance(last, Unknown) else ir.negation(last)
            if (*before, opposite) in found:
                found[tuple(before)] = None
    known = [path for path in found if not any(isinstance(test, Unknown) for test in path)]
    return [path for path in known if not any(set(other) < set(path) for other in known)]


def _covers(paths: Iterable[Path], site: Site) -> bool:
    return any(set(path) <= set(site.path) for path in paths)
