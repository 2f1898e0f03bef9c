"""Converts a kernel whose `#if __CUDA_ARCH__` branches differ once for each of them, with one plan."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from halfconv.analysis.launches import launches_of
from halfconv.diagnostics import Error, Span, Unsupported
from halfconv.emit.checks import by_gpu
from halfconv.emit.kernel import Emitted, emit_kernel
from halfconv.frontend.conditionals import Conditional
from halfconv.frontend.program import Kernel, Program
from halfconv.ir.nodes import COMPARE
from halfconv.passes.pipeline import run_passes
from halfconv.plan import ARCHITECTURES, Options, Plan
from halfconv.planner import Planner

_COMPARISON = re.compile(r"__CUDA_ARCH__\s*(<=|>=|==|!=|<|>)\s*(\d+)")


@dataclass(frozen=True)
class Alternative:
    """The kernel as other GPUs have it."""

    program: Program
    kernel: Kernel
    planner: Planner
    plan: Plan | None  # Its own. None if it touches no buffer that could be narrowed.


def gpu_tests(program: Program, kernel: Kernel) -> list[Conditional]:
    return [test for test in program.conditionals(kernel) if test.tells_gpus_apart]


def alternatives_of(program: Program, kernel: Kernel, options: Options) -> list[Alternative]:
    """A GPU whose branches this misses meets an `#error`, so the search need not be complete."""
    found, read = list[Alternative](), {program.arch: gpu_tests(program, kernel)}
    for arch in ARCHITECTURES if read[program.arch] else ():
        if any(_decide_alike(tests, arch, other) for other, tests in read.items()):
            continue
        try:
            other = _alternative(program.for_arch(arch), kernel, options)
        except (Unsupported, Error) as cause:
            reason = cause.reason if isinstance(cause, Unsupported) else cause.diagnostic.message
            raise _refusal(f"for {arch} {reason}", read[program.arch][0].span) from None
        tests = gpu_tests(other.program, other.kernel)
        found += [other] * (_branches(tests) not in map(_branches, read.values()))
        read[arch] = tests
    return found


def _refusal(cause: str, span: Span) -> Unsupported:
    return Unsupported(f"its code differs between GPUs, and {cause}; choose one with --arch", span)


def _branches(tests: Iterable[Conditional]) -> set[tuple[Span, bool]]:
    return {(test.span, test.held) for test in tests}


def _decide_alike(tests: Iterable[Conditional], *archs: str) -> bool:
    first, second = (int(re.sub(r"\D", "", arch)) * 10 for arch in archs)
    for test in tests:
        if "__CUDA_ARCH__" in re.sub(r"defined\W*\w+", "", _COMPARISON.sub("", test.condition)):
            return first // 100 == second // 100  # Each generation is tried.
        for op, number in _COMPARISON.findall(test.condition):
            compare = COMPARE.get(op, COMPARE["=="])
            if compare(first, int(number)) != compare(second, int(number)):
                return False
    return True


def _alternative(program: Program, kernel: Kernel, options: Options) -> Alternative:
    alike = (one for one in program.kernels if one.home == kernel.home)
    other = next((one for one in alike if one.explicit_arguments() == kernel.explicit_arguments()), None)
    if other and other.refusal:
        raise other.refusal
    if not other or not other.function or other.types != kernel.types:
        raise Unsupported("it has other parameters", kernel.span)
    if kernel.template and other.template:
        if not all(map(other.template.includes, kernel.template.cases)):
            raise Unsupported("it depends on its template arguments in other ways", kernel.span)
        other.template = replace(
            other.template, cases=kernel.template.cases, excluded=kernel.template.excluded
        )
        other.template.has_rivals = kernel.template.has_rivals
    for test in program.conditionals(other):
        if test.is_beyond_clang:
            raise Unsupported(f"it depends on `{test.condition}`, which only nvcc can decide", test.span)
    planner = Planner(other.function, other.hints, options, lambda: launches_of(program, other))
    return Alternative(program, other, planner, planner.plan() if planner.used else None)


def narrowable(plan: Plan, planner: Planner, alternatives: list[Alternative]) -> Plan:
    """With only the buffers that every GPU's code can narrow."""
    narrowed, everything = plan.narrowed, {buffer.name for buffer in planner.function.buffers}
    for _ in everything if alternatives else ():  # Each buffer that widens may take others with it.
        for other in alternatives:
            allowed = set(narrowed) & set(other.plan.narrowed if other.plan else narrowed)
            narrowed = other.planner.without(narrowed, everything - allowed)
        narrowed = planner.without(narrowed, set(plan.narrowed) - set(narrowed))
    if plan.narrowed and not narrowed:
        raise _refusal("no buffer can be narrowed for them all", planner.function.span)
    return replace(plan, narrowed=narrowed)


def for_every_gpu(
    program: Program,
    kernel: Kernel,
    plan: Plan,
    emitted: Emitted,
    alternatives: list[Alternative],
    exported: bool,
) -> Emitted | None:
    """None if they would need different launchers."""
    texts = [(gpu_tests(program, kernel), emitted)]
    for other in alternatives:
        own = other.plan and replace(other.plan, narrowed=plan.narrowed, arith=plan.arith)
        if plan.has_second_entry and own != plan:
            return None
        entries = run_passes(other.planner.function, plan, other.planner.stated)
        text = emit_kernel(other.program, other.kernel, plan, entries, exported=exported)
        if (text.parts.launcher, text.types) != (emitted.parts.launcher, emitted.types):
            if plan.has_second_entry:
                return None
            raise _refusal("their parameters would differ", kernel.span)
        texts.append((gpu_tests(other.program, other.kernel), text))
    each = [one for _, one in texts]
    branches = by_gpu(kernel, [(tests, one.parts.entries) for tests, one in texts])
    return replace(
        emitted,
        text=f"{branches}\n\n{emitted.parts.launcher}",
        helpers=emitted.helpers.union(*(one.helpers for one in each)),
        vectors=emitted.vectors.union(*(one.vectors for one in each)),
        has_narrow_arithmetic=any(one.has_narrow_arithmetic for one in each),
    )
