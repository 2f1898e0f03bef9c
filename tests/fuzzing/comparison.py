"""Converts some cases together, and runs the original, scalar and packed entry of each."""

import re
from dataclasses import asdict, dataclass, replace

import ml_dtypes
import numpy as np

import halfconv
from fuzzing.kernels import Case, source_of
from halfconv.devices.interface import Address, DeviceError, KernelFault, Launch
from halfconv.devices.nvrtc import CompileError
from halfconv.devices.select import open_device
from halfconv.ir.types import BFLOAT16, FLOAT, HALF, INT, Pointer, count_of, innermost
from halfconv.plan import narrow_format
from halfconv.validate.module import as_packed, by_name, module_source

DTYPES = {FLOAT: np.float32, HALF: np.float16, BFLOAT16: ml_dtypes.bfloat16, INT: np.int32}
MOST_INSTRUCTIONS = 300_000_000  # A packed loop that never ends is a finding, and should be a quick one.


@dataclass(frozen=True)
class Format:
    storage: str
    arith: str
    pack: str = "always"

    def __str__(self):
        return f"--storage {self.storage} --arith {self.arith} --pack {self.pack}"


AS_IT_IS = Format("float", "float")


@dataclass(frozen=True)
class Finding:
    case: Case
    ran_packed: bool = False
    kind: str | None = None  # What went wrong: "kept", "uncompiled", "fault" or "differs".
    detail: str = ""


def compare(cases, format_):
    """One finding for each case. Several in one source share the cost of starting clang and NVRTC."""
    text = source_of(cases)
    if format_.pack == "auto":  # Left to itself, halfconv also packs iterations, and relies on divisors.
        text = re.sub(r"#pragma halfconv width.*", "", text)
    result = halfconv.convert(text, **asdict(format_), check=False)
    attempts = result._conversion.attempts
    converted = [(attempt.kernel, attempt.emitted) for attempt in attempts if attempt.emitted]
    source = module_source(attempts[0].program, converted, narrow_format(format_.storage))
    try:
        module = replace(source, options=(*source.options, "--fmad=false")).compile("sm_80")
    except CompileError as error:
        if len(cases) == 1:
            return [Finding(cases[0], kind="uncompiled", detail=error.log[:2000])]
        return compare(cases[: len(cases) // 2], format_) + compare(cases[len(cases) // 2 :], format_)
    findings = []
    for case, attempt in zip(cases, attempts, strict=True):
        if attempt.emitted:
            findings.append(_run(case, attempt, module, format_))
        elif format_ != AS_IT_IS and "every buffer must stay float" in attempt.refusal.reason:
            findings += compare([case], AS_IT_IS)
        else:
            findings.append(Finding(case, kind="kept", detail=attempt.refusal.reason))
    return findings


def _run(case, attempt, module, format_):
    kernel, emitted, ran_packed = attempt.kernel, attempt.emitted, False
    formats = {symbol.name: innermost(symbol.type) for symbol in emitted.inputs}
    for setting in case.settings:
        if formats.get("z") != formats["y"]:  # One array has one format.
            setting = replace(setting, is_aliased=False)
        scalar, names = _launch(case, setting, module, emitted.scalar_name, emitted.inputs)
        launches = {"scalar": scalar}
        if emitted.packed_name and _takes_packed(emitted, scalar):
            packed = as_packed(scalar, module.names[emitted.packed_name], emitted)
            launches["packed"], ran_packed = replace(packed, contrary=setting.is_contrary), True
        if case.is_exact or format_ == AS_IT_IS:
            launches["original"], _ = _launch(case, setting, module, kernel.name, kernel.inputs)
        results = {}
        for role, launch in launches.items():
            try:
                results[role] = dict(zip(names, open_device("cpu").run(launch).buffers, strict=True))
            except (KernelFault, DeviceError) as fault:
                return Finding(case, ran_packed, "fault", f"the {role} entry: {fault}, under {setting}")
            if difference := _difference(results["scalar"], results[role]):
                detail = f"the scalar and the {role} entry differ: {difference}, under {setting}"
                return Finding(case, ran_packed, "differs", detail)
    return Finding(case, ran_packed)


def _launch(case, setting, module, entry, parameters):
    """Also gives the names of its buffers."""
    values, buffers = setting.scalars(case.is_exact), {}
    for symbol in (symbol for symbol in parameters if isinstance(symbol.type, Pointer)):
        if symbol.name == "z" and setting.is_aliased:
            values["z"] = values["y"]
            continue
        members = count_of(symbol.type.element)
        data = setting.buffer(symbol.name, case.is_exact, members).astype(DTYPES[innermost(symbol.type)])
        skipped = setting.offset * members * (symbol.name == setting.misaligned)
        values[symbol.name] = Address(len(buffers), skipped * data.itemsize)
        buffers[symbol.name] = np.concatenate([np.ones(skipped, data.dtype), data])
    launch = Launch(
        module.ptx,
        module.names[entry],
        setting.grid,
        setting.block,
        tuple(values[symbol.name] for symbol in parameters),
        tuple(buffers.values()),
        shared_bytes=setting.shared_bytes,
        instruction_limit=MOST_INSTRUCTIONS,
    )
    return launch, list(buffers)


def _takes_packed(emitted, launch):
    arguments = by_name(launch, emitted.inputs)
    return emitted.launcher.accepts(launch.grid, launch.block, arguments, any_size=True)


def _difference(first, second):
    for name in first:
        a, b = (buffers[name].astype(np.float64) for buffers in (first, second))
        # Widening keeps every bit but a NaN's payload, which CUDA leaves open.
        wrong = np.flatnonzero((a.view(np.uint64) != b.view(np.uint64)) & ~(np.isnan(a) & np.isnan(b)))
        if wrong.size:
            return f"{name}[{wrong[0]}] is {a[wrong[0]]} and {b[wrong[0]]}, with {wrong.size - 1} more"
    return None
