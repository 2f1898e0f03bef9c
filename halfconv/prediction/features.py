"""What one launch of a kernel demands, as it is and converted."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from halfconv.analysis.cost import Cost, estimate
from halfconv.analysis.relations import Setting
from halfconv.attempt import Attempt
from halfconv.devices.interface import CompileError, DeviceError, KernelFault, Launch
from halfconv.devices.nvrtc import Compiled, registers_of
from halfconv.emit.kernel import Emitted
from halfconv.estimates import converted_cost
from halfconv.ir.traverse import declared
from halfconv.ir.types import HALF
from halfconv.models.work import Work
from halfconv.passes.inline import inline_calls
from halfconv.plan import DEFAULT_ARCH
from halfconv.prediction.launches import Sized
from halfconv.prediction.sampling import sampled
from halfconv.validate.module import (
    ModuleSource,
    best_entry,
    grouped,
    module_source,
    qualified,
    uninitialised_variables,
)
from halfconv.validate.sizing import MOST_SHARED_BYTES, Sizer, Sizes, is_dynamic
from halfconv.validate.workloads import POSITIVE, Generator, Workload

ELEMENTS = 1 << 16  # Of each buffer, which then repeats.
GUESSED_TRIPS, GUESSED_REACH = 16, 4096  # Where data decides. They are those of the static estimate.


@dataclass(frozen=True)
class Features:
    work: Work
    entry: str | None  # Where the PTX was run.
    method: str  # "counted", "sampled", "extrapolated" or "estimated".
    is_exact: bool  # Whether no address, branch or trip count depends on data.
    reason: str = ""  # Why it is only estimated.


class KernelFeatures:
    """Its properties raise Unsupported if the kernel is beyond even an estimate."""

    def __init__(self, attempt: Attempt, sized: Sized) -> None:
        assert attempt.planner
        self.attempt, self.sized, self.planner = attempt, sized, attempt.planner
        self.version = attempt.rearranged or attempt  # What the converted program launches.

    @cached_property
    def original(self) -> Features:
        return self._features(estimate(self.planner.function, self.sized.setting), None)

    @cached_property
    def converted(self) -> Features:
        one = self.version
        if not (one.emitted and one.planner and one.plan and one.entries):
            return self.original
        return self._features(
            converted_cost(one.planner, one.plan, one.entries, self.sized.setting), one.emitted
        )

    def _features(self, cost: Cost, emitted: Emitted | None) -> Features:
        if self.attempt.program.language != "cuda":
            return Features(cost.work, None, "estimated", cost.exact, "OpenCL has no PTX to run")
        try:
            launch, entry = self._launch(emitted)
            work, blocks, is_whole = sampled(launch, cost.work)
            source = self._source
            registers = registers_of(
                source.text, launch.entry, self._arch, [*source.names.values()], source.options
            )
        except (KernelFault, DeviceError, CompileError) as cause:
            reason = cause.first_error if isinstance(cause, CompileError) else str(cause)
            return Features(cost.work, None, "estimated", cost.exact, reason)
        held = work.block_shared_bytes - launch.shared_bytes + (self.sized.shared_bytes or 0)
        method = "extrapolated" if not is_whole else "counted" if blocks == work.blocks else "sampled"
        return Features(
            replace(work, registers=registers, block_shared_bytes=held), entry, method, cost.exact
        )

    def _launch(self, emitted: Emitted | None) -> tuple[Launch, str]:
        kernel, module = self.attempt.kernel, self._module
        name = qualified(kernel, emitted.scalar_name if emitted else kernel.name)
        launch = self._workload.launch(module.ptx, module.names, name, (emitted or kernel).inputs)
        launch = best_entry(launch, module, kernel, emitted)
        # A struct's size need not be a power of two.
        buffers = tuple(one.view(np.uint8)[: 1 << one.nbytes.bit_length() - 1] for one in launch.buffers)
        entry = next(name for name, mangled in module.names.items() if mangled == launch.entry)
        return grouped(replace(launch, buffers=buffers), kernel), entry

    @property
    def _arch(self) -> str:
        return self.planner.options.arch or DEFAULT_ARCH

    @cached_property
    def _source(self) -> ModuleSource:
        attempt, plan = self.attempt, self.version.plan
        source = module_source(
            attempt.program, [(attempt.kernel, self.version.emitted)], plan.narrow if plan else HALF
        )
        return replace(source, options=(*source.options, "-DHALFCONV_GENERATED_TEXTURES"))

    @cached_property
    def _module(self) -> Compiled:
        return self._source.compile(self._arch)

    @cached_property
    def _workload(self) -> Workload:
        function, kernel, shared = self.planner.function, self.attempt.kernel, self.sized.shared_bytes
        sizer = Sizer(function, kernel.hints)
        generator = Generator(
            sizer, inline_calls(function), uninitialised_variables(self.attempt.program, kernel)
        )
        setting = self._with_contents(sizer)
        assert setting.grid
        shared = (
            MOST_SHARED_BYTES * any(map(is_dynamic, declared(function.body))) if shared is None else shared
        )
        elements = {buffer.name: (0, ELEMENTS) for buffer in function.buffers}
        return generator.generate(Sizes(setting, setting.grid, 0, False, elements, shared), POSITIVE)

    def _with_contents(self, sizer: Sizer) -> Setting:
        setting, usage, contents = self.sized.setting, sizer.usage, {}
        for buffer in sizer.function.buffers:
            if usage.holds_loop_bounds(buffer):
                contents[buffer.name] = 0, GUESSED_TRIPS * ELEMENTS
            elif usage.holds_indices(buffer):
                contents[buffer.name] = setting.contents.get(buffer.name, (0, GUESSED_REACH - 1))
        return replace(setting, contents={**setting.contents, **contents})
