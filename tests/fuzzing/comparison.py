"""Converts some cases together, and runs the original, scalar and packed entry of each."""

import re
from dataclasses import asdict, dataclass, replace

import ml_dtypes
import numpy as np

import halfconv
from fuzzing.kernels import Case, source_of
from halfconv.devices.interface import Address, CompileError, DeviceError, KernelFault, Launch, Local
from halfconv.devices.select import open_device
from halfconv.ir.types import BFLOAT16, FLOAT, HALF, INT, Pointer, count_of, innermost
from halfconv.passes.memory.tunings import TUNINGS
from halfconv.plan import narrow_format
from halfconv.validate.module import as_packed, by_name, module_source, takes
from halfconv.validate.opencl import program_source

DTYPES = {FLOAT: np.float32, HALF: np.float16, BFLOAT16: ml_dtypes.bfloat16, INT: np.int32}
MOST_INSTRUCTIONS = 300_000_000  # A packed loop that never ends is a finding, and should be a quick one.
LARGEST_EXACT = 128  # A result up to this came through integers that bfloat16 holds.


@dataclass(frozen=True)
class Format:
    storage: str
    arith: str
    pack: str = "always"
    memory: str = "auto"

    def __str__(self):
        return " ".join(f"--{name} {value}" for name, value in asdict(self).items())

    @property
    def is_float(self):
        return self.storage == self.arith == "float"


AS_IT_IS = Format("float", "float")


@dataclass(frozen=True)
class Finding:
    case: Case
    ran_packed: bool = False
    kind: str | None = None  # What went wrong: "kept", "uncompiled", "fault" or "differs".
    detail: str = ""
    exercised: frozenset[str] = frozenset()  # The changes to memory access whose results were compared.


def compare(cases, format_):
    """One finding for each case. Several in one source share the cost of starting the compilers."""
    text, language = source_of(cases), cases[0].language
    if format_.pack == "auto":  # Left to itself, halfconv also packs iterations, and relies on divisors.
        text = re.sub(r"#pragma halfconv width.*", "", text)
    result = halfconv.convert(text, language, **asdict(format_), check=False)
    attempts = result._conversion.attempts
    try:
        modules = _modules(attempts, format_, language)
    except (CompileError, DeviceError) as error:
        if len(cases) == 1:
            return [Finding(cases[0], kind="uncompiled", detail=str(error)[:2000])]
        return compare(cases[: len(cases) // 2], format_) + compare(cases[len(cases) // 2 :], format_)
    findings = []
    for case, attempt, entry in zip(cases, attempts, result.report["kernels"], strict=True):
        if attempt.emitted:
            made = {_name_of(change) for change in entry["memory"] if change["made"]}
            runs = [_run(case, attempt, module, format_, made) for module in modules]
            findings.append(max(runs, key=lambda finding: bool(finding.kind)))
        elif not format_.is_float and "every buffer must stay float" in attempt.refusal.reason:
            findings += compare([case], AS_IT_IS)
        else:
            findings.append(Finding(case, kind="kept", detail=attempt.refusal.reason))
    return findings


def _name_of(change):
    """Several tunings are of one kind."""
    names = (name for name, tuning in TUNINGS.items() if tuning.done.format("") in change["text"])
    return next(names, change["kind"])


def _modules(attempts, format_, language):
    """Contraction is off. OpenCL is built with half arithmetic and without, if the device has both."""
    converted = [(attempt.kernel, attempt.emitted) for attempt in attempts if attempt.emitted]
    given = attempts[0].program, converted, narrow_format(format_.storage)
    if language == "cuda":
        source = module_source(*given)
        return [replace(source, options=(*source.options, "--fmad=false")).compile("sm_80")]
    source = program_source(*given)
    # Intel's optimiser may reorder a sum.
    exact = "-cl-fp32-correctly-rounded-divide-sqrt", "-cl-opt-disable"
    text, options = source.code.text, (*source.code.options, *exact)
    code = replace(source.code, text=f"#pragma OPENCL FP_CONTRACT OFF\n{text}", options=options)
    built = replace(source, code=code).build(open_device("cpu", language), every_branch=True)
    return [built, *filter(None, [built.without_half])]


def _run(case, attempt, module, format_, made):
    kernel, emitted, mapping = attempt.kernel, attempt.emitted, attempt.plan.mapping
    formats = {symbol.name: innermost(symbol.type) for symbol in emitted.inputs}
    # A sum may come in another order only where the options allow it, and then only integers keep their bits.
    may_reorder = format_.memory == "always" or not (format_.is_float or format_.pack == "always")
    reorders, finding = mapping in ("spread", "tensor") and may_reorder, Finding(case)
    for setting in case.settings:
        is_exact = case.is_exact or reorders
        scalar, names = _launch(case, setting, is_exact, module, emitted.scalar_name, emitted.inputs, formats)
        launches = {"scalar": scalar}
        if emitted.fallback and (packed := _packed(emitted, emitted.fallback, scalar, module)):
            launches["fallback"] = replace(packed, contrary=setting.is_contrary)
        if emitted.packed_name and (packed := _packed(emitted, emitted.choices[0], scalar, module)):
            # Building an OpenCL program again, with its work-items backwards, would double the time.
            launches["packed"] = replace(packed, contrary=setting.is_contrary and case.language == "cuda")
            finding = replace(finding, ran_packed=True, exercised=finding.exercised | made | {mapping} - {""})
        if case.is_exact or format_.is_float:
            launches["original"], _ = _launch(
                case, setting, is_exact, module, kernel.name, kernel.inputs, formats
            )
            finding = replace(finding, exercised=finding.exercised | made - {mapping})
        results = {}
        for role, launch in launches.items():
            try:
                outcome = open_device("cpu", case.language).run(launch)
            except (KernelFault, DeviceError) as fault:
                return replace(finding, kind="fault", detail=f"the {role} entry: {fault}, under {setting}")
            results[role] = dict(zip(names, outcome.buffers, strict=True))
            must_be_small = (role == "original" and not format_.is_float) or (role == "packed" and reorders)
            if must_be_small and not _is_small(results[role]):
                continue
            if difference := _difference(results["scalar"], results[role], role == "packed" and reorders):
                detail = f"the scalar and the {role} entry differ: {difference}, under {setting}"
                return replace(finding, kind="differs", detail=detail)
    return finding


def _launch(case, setting, is_exact, module, entry, parameters, formats):
    """Also gives the names of its arrays. One array has one of `formats`."""
    buffers = {symbol.name: symbol.type for symbol in parameters if isinstance(symbol.type, Pointer)}
    members = {name: count_of(type_.element) for name, type_ in buffers.items()}
    arrays, places = setting.memory(members, is_exact, lambda one, other: formats[one] == formats[other])
    arrays = {name: data.astype(DTYPES[innermost(buffers[name])]) for name, data in arrays.items()}
    values = setting.scalars(is_exact) | {"pool": Local(setting.shared_bytes)}
    for name, (array, start) in places.items():
        values[name] = Address(list(arrays).index(array), start * arrays[array].itemsize)
    launch = Launch(
        module.code,
        module.names[entry],
        setting.grid,
        setting.block,
        tuple(values[symbol.name] for symbol in parameters),
        tuple(arrays.values()),
        shared_bytes=setting.shared_bytes * (case.language == "cuda"),
        instruction_limit=MOST_INSTRUCTIONS,
        offset=(setting.global_offset, 0, 0),
    )
    return launch, list(arrays)


def _packed(emitted, choice, launch, module):
    """What the launcher would run in place of `launch`, if anything."""
    arguments = by_name(launch, emitted.inputs)
    if any(launch.offset) or not choice.launcher.accepts(launch.grid, launch.block, arguments, any_size=True):
        return None
    packed = as_packed(launch, module.names[choice.name], emitted, choice.launcher)
    return packed if takes(module, packed) else None


def _is_small(arrays):
    floats = (data.astype(np.float32) for data in arrays.values() if data.dtype != np.int32)
    return not any((np.abs(data) > LARGEST_EXACT).any() for data in floats)


def _difference(first, second, takes_either_zero):
    for name in first:
        a, b = (buffers[name].astype(np.float64) for buffers in (first, second))
        a, b = (a + 0.0, b + 0.0) if takes_either_zero else (a, b)
        # Widening keeps every bit but a NaN's payload, which both languages leave open.
        wrong = np.flatnonzero((a.view(np.uint64) != b.view(np.uint64)) & ~(np.isnan(a) & np.isnan(b)))
        if wrong.size:
            return f"{name}[{wrong[0]}] is {a[wrong[0]]} and {b[wrong[0]]}, with {wrong.size - 1} more"
    return None
