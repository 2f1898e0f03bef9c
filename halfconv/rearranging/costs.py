"""What a program's launches and copies would cost under a set of layouts."""

from collections.abc import Mapping, Sequence

from halfconv.analysis.cost import Cost, cost_of
from halfconv.analysis.relations import SECTOR_BYTES
from halfconv.analysis.shares import Share
from halfconv.host.facts import Allocation, Copy
from halfconv.host.formats import Formats
from halfconv.host.layouts import Arrangement
from halfconv.host.likely import Likely
from halfconv.ir import nodes as ir
from halfconv.models.hardware import Hardware
from halfconv.models.work import Work
from halfconv.passes.memory.layouts import Places
from halfconv.plan import Options
from halfconv.rearranging.variants import Layouts, Variants, total

_OTHER_CALLS = 2  # An allocation and a wait, each taken to cost what a launch does.
_BLOCK = 256  # Of the kernel that rearranges.


def keys_of(*arrangements: Arrangement) -> list[str]:
    """Of the kernels that take their buffers."""
    return list(dict.fromkeys(key for one in arrangements for key, _ in one.layouts))


def layouts_in(key: str, chosen: Sequence[Arrangement]) -> Layouts:
    pairs = (pair for one in chosen for pair in one.layouts.items())
    return frozenset((path, layout) for (own, path), layout in pairs if own == key)


class Costs:
    """Its methods raise Declined."""

    def __init__(
        self, kernels: Mapping[str, Variants], formats: Formats, likely: Likely, options: Options
    ) -> None:
        self.kernels, self.formats, self.likely, self.options = kernels, formats, likely, options

    def launches(
        self, judged: Sequence[Arrangement], chosen: Sequence[Arrangement], is_planned: bool = True
    ) -> Cost:
        """Of every launch that takes one of the judged buffers, under the chosen layouts."""
        return total(
            (1, self.kernels[key].cost(layouts_in(key, chosen), is_planned)) for key in keys_of(*judged)
        )

    def rearranging(self, one: Arrangement) -> Cost:
        """At every upload and download. A kernel reads one order and writes the other."""
        allocated, length = self._allocated(one), self._places(one).length
        spans = (self.kernels[key].elements(path) for key, path in one.layouts)
        whole = allocated if allocated and self._has_known_sizes(one) else max(spans)
        size = self.options.stored.bits // 8 if any(map(self.formats.is_narrow, one.group.cells)) else 4
        in_order, costs = size * ir.WARP / SECTOR_BYTES, []
        scattered = min(length * in_order, ir.WARP) if one.kind == "panels" else in_order + 1
        for copy in (site for site in one.group.sites if isinstance(site, Copy)):
            if (direction := self.formats.direction(copy)) != "device":
                count = whole * min((self._count(copy) or allocated) / allocated, 1) if allocated else whole
                read, written = (scattered, in_order) if direction == "upload" else (in_order, scattered)
                cost = _moving(count, size, read, written, self.options.profile.hardware)
                costs.append((self.likely.times(copy), cost))
        return total(costs)

    def growth(self, one: Arrangement) -> float:
        """Of its largest allocation, by rounding up. It is 1 where the sizes are not known."""
        count = self._allocated(one)
        return self._places(one).room(count) / count if count and self._has_known_sizes(one) else 1

    def _has_known_sizes(self, one: Arrangement) -> bool:
        return all(self.kernels[key].has_known_sizes for key in keys_of(one))

    def _places(self, one: Arrangement) -> Places:
        (key, _), layout = next(iter(one.layouts.items()))
        return layout.places(self.kernels[key].settings[0].values)

    def _count(self, site: Allocation | Copy) -> int:
        """The elements that it allocates or copies, or 0."""
        size = self.likely.value(
            site.cursor.arguments[1 if isinstance(site, Allocation) else 2], site.instance
        )
        return max(int(size or 0) // 4, 0)

    def _allocated(self, one: Arrangement) -> int:
        return max(self._count(site) for site in one.group.sites if isinstance(site, Allocation))


def _moving(count: float, size: int, read: float, written: float, gpu: Hardware) -> Cost:
    """Of a kernel that copies `count` elements, and touches so many sectors for each warp's."""
    warps, extent = count / ir.WARP, (0, round(count * size))
    shares = tuple(
        Share(ir.Node(), "", "global", writes, warps, warps, warps * each, extent=extent)
        for writes, each in ((False, read), (True, written))
    )
    cost = cost_of(shares, {}, Work(int(count) // _BLOCK + 1, _BLOCK, 0), gpu)
    return Cost(cost.sectors, cost.seconds + _OTHER_CALLS * gpu.launch_seconds, False)
