"""The launch that a file makes of each of its kernels, as far as its constants tell."""

from collections.abc import Sequence
from dataclasses import replace

from halfconv.analysis.launches import Launched
from halfconv.analysis.relations import Setting
from halfconv.analysis.typical import typical_launch
from halfconv.frontend.program import Kernel, Program
from halfconv.frontend.units import Unit
from halfconv.host.facts import Launch
from halfconv.host.likely import Likely
from halfconv.host.program import HostCode
from halfconv.ir.types import is_integer
from halfconv.plan import Options


class OwnLaunches:
    def __init__(
        self, program: Program, folders: tuple[str, ...], kernels: Sequence[Kernel], options: Options
    ) -> None:
        self._host = HostCode([Unit(program.text, program.unit, folders, program)], kernels, options)
        self._likely = Likely(self._host.integers)

    def of(self, kernel: Kernel) -> tuple[Launch, Setting] | None:
        """Its commonest. Hints come first, and what neither tells is guessed."""
        facts, likely = self._host.facts, self._likely
        sites = [one for one in facts.sites if isinstance(one, Launch) and one.kernel == facts.key_of(kernel)]
        if not sites or not kernel.function:
            return None
        site = max(sites, key=likely.times)
        given = zip(kernel.parameters, site.cursor.arguments, strict=False)
        values = {one.name: likely.value(at, site.instance) for one, at in given if is_integer(one.type)}
        known = tuple((name, int(value)) for name, value in values.items() if value is not None)
        grid, block = likely.geometry(site)
        setting = typical_launch(kernel.function, kernel.hints, Launched((block,) if block else (), known))
        # A `dim3` whose members are set one by one looks like a single block.
        is_known = grid not in (None, (1, 1, 1)) and block == setting.block
        is_stated = kernel.hints.geometry or kernel.hints.values
        return site, replace(setting, grid=grid) if is_known and not is_stated else setting
