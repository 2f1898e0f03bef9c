"""Sorts executed PTX into the classes of Braun et al., with those that half precision needs."""

from collections import defaultdict
from collections.abc import Mapping

from halfconv.devices.cpu.opcodes import Opcode, decode, is_float
from halfconv.devices.interface import Tally
from halfconv.devices.ptx_syntax import TYPE_BITS
from halfconv.models.work import Work

_CLASSES = {
    "special": "sqrt rsqrt rcp sin cos lg2 ex2 tanh",
    "compare": "set setp selp slct testp",
    "logic": "and or xor not cnot lop3 shf shl shr prmt",
    "move": "mov cvta",
    "control": "bra brx call ret exit",
    "arithmetic": "add sub mul mad fma mul24 mad24 sad div rem abs neg min max popc clz bfind brev bfe bfi "
    "dp4a dp2a copysign addc subc madc",
}
_CLASS_OF = {base: name for name, bases in _CLASSES.items() for base in bases.split()}
_FORMATS = {"f32": "single", "f64": "double", "f16": "half", "bf16": "half"}
_ACCESSES = ("ld", "ldu", "st", "atom", "red")

# One line of PTX for which ptxas writes a routine. These are the lengths of its usual path, roughly.
_FLOAT_ROUTINE = {"special": 1, "single": 6, "control": 2}
_DOUBLE_ROUTINE = {"special": 1, "double": 8, "integer": 4, "control": 2}
_INTEGER_ROUTINE = {"special": 1, "conversions": 2, "integer": 15}


def work_of(tally: Tally, threads: int) -> Work:
    """Of one block."""
    counts = defaultdict[str, float](float)
    for text, (by_threads, by_warps) in tally.opcodes.items():
        opcode = decode(text)
        space = opcode.choice("param", "shared", "local", "const") if opcode.base in _ACCESSES else None
        if space:
            name = {"param": "parameter", "const": "constant"}.get(space, space)
            counts[f"{name}_bytes"] += by_threads * _bytes(opcode)
            if space in ("local", "const"):
                counts[f"{name}_requests"] += by_warps
        for name, each in _issued(opcode).items():
            counts[name] += each * by_warps
    shuffles = sum(warps for text, (_, warps) in tally.opcodes.items() if text.startswith("shfl"))
    return Work(
        1,
        threads,
        0,
        block_shared_bytes=tally.shared_size,
        global_loads=tally.global_requests - tally.stored_requests,
        global_stores=tally.stored_requests,
        global_bytes=tally.global_bytes,
        shared_requests=tally.shared_requests,
        shared_passes=tally.shared_passes + shuffles,
        loaded_sectors=tally.global_sectors - tally.stored_sectors,
        stored_sectors=tally.stored_sectors,
    ).with_counts(counts)


def _bytes(opcode: Opcode) -> int:
    return TYPE_BITS[opcode.type] // 8 * int((opcode.choice("v2", "v4", "v8") or "v1")[1:])


def _issued(opcode: Opcode) -> Mapping[str, int]:
    """What a warp issues for it, by class and in all."""
    if opcode.base == "wmma" and "mma" in opcode:
        return {"mma": 2, "instructions": 2}
    if opcode.base in ("div", "rem") and not is_float(opcode.type):
        classes = _INTEGER_ROUTINE
    elif opcode.base in ("div", "sqrt", "rcp") and not opcode.choice("approx", "full"):
        classes = _DOUBLE_ROUTINE if opcode.type == "f64" else _FLOAT_ROUTINE
    elif opcode.base == "div":
        classes = {"special": 1, "single": 1}
    elif name := _class_of(opcode):
        classes = {name: opcode.lanes if name == "special" else 1}
    else:
        return {"instructions": 1}
    return {**classes, "instructions": sum(classes.values())}


def _class_of(opcode: Opcode) -> str | None:
    if opcode.base in ("bar", "barrier"):
        return None if "warp" in opcode else "barriers"
    if opcode.base == "cvt":
        return "conversions" if any(map(is_float, opcode.types)) else "move"
    name = _CLASS_OF.get(opcode.base)
    if name != "arithmetic":
        return name
    return "half2" if opcode.lanes == 2 and is_float(opcode.type) else _FORMATS.get(opcode.type, "integer")
