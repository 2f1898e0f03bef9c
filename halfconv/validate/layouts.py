"""Validates the entries that take rearranged buffers, on the original's workloads."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from halfconv.devices.interface import Device, Launch
from halfconv.frontend.program import Kernel, Program
from halfconv.ir.types import Pointer
from halfconv.passes.memory.layouts import Layout
from halfconv.planner import Planner
from halfconv.validate.arrays import Array
from halfconv.validate.kernel import Validator
from halfconv.validate.module import by_name
from halfconv.validate.sizing import Underivable
from halfconv.validate.trials import LARGE, Results


class RearrangedValidator(Validator):
    """`planner` is the original's. Buffers are rearranged before each converted launch, and back after it."""

    def __init__(
        self,
        program: Program,
        kernel: Kernel,
        planner: Planner,
        device: Device,
        tolerance: float,
        layouts: Mapping[str, Layout],
    ) -> None:
        super().__init__(program, kernel, planner, device, tolerance)
        self.layouts = layouts

    def _run(self, launch: Launch, device: Device | None = None) -> Results:
        if launch.entry == self.module.names[self._entry(converted=False)]:
            return super()._run(launch, device)
        inputs = self.kernel.inputs
        values = by_name(replace(launch, arguments=launch.arguments[: len(inputs)]), inputs)
        names = [symbol.name for symbol in inputs if isinstance(symbol.type, Pointer)]
        buffers, orders = dict(zip(names, launch.buffers, strict=True)), dict[str, Array]()
        for name, layout in self.layouts.items():
            plain, places = buffers[name], layout.places(values)
            if values[name] % (1 << 48):
                raise Underivable(f"on generated inputs, the original reaches below the start of {name}")
            if places.room(plain.size) > 8 * max(plain.size, LARGE):
                raise Underivable(f"on generated inputs, the rows of {name} are too few and too long")
            orders[name] = places[np.arange(plain.size)]
            buffers[name] = np.full(places.room(plain.size), np.nan, plain.dtype)  # Padding is never used.
            buffers[name][orders[name]] = plain
        results = super()._run(replace(launch, buffers=tuple(buffers.values())), device)
        return results | {name: results[name][order] for name, order in orders.items()}
