"""A kernel's printf."""

import re
import struct

from halfconv.devices.cpu.memory import Memory

_CONVERSION = re.compile(rb"%([-+ #0]*)(\*|\d*)(?:\.(\*|\d*))?(hh|h|ll|l|z|j|t|L)?([diuoxXcspfFeEgGaA%])")
_INTEGER_BITS = {b"hh": 8, b"h": 16, None: 32}


def formatted(memory: Memory, template: int, arguments: int) -> tuple[bytes, int]:
    """The text, and how many arguments it took. They lie at `arguments`, each aligned to its size."""
    position = arguments
    taken = 0

    def take(size: int) -> bytes:
        nonlocal position, taken
        position += -position % size + size
        taken += 1
        return memory.view(position - size, size).tobytes()

    def integer(size: int, signed: bool = False) -> int:
        return int.from_bytes(take(size), "little", signed=signed)

    def convert(found: re.Match[bytes]) -> bytes:
        flags, width, precision, length, kind = found.groups()
        if kind == b"%":
            return kind
        width = b"%d" % integer(4, signed=True) if width == b"*" else width
        if precision == b"*":
            digits = integer(4, signed=True)
            precision = b"%d" % digits if digits >= 0 else None
        head = b"%" + flags + width + (b"" if precision is None else b"." + precision)
        value: object
        if kind in b"diuoxXc":
            bits = 8 if kind == b"c" else _INTEGER_BITS.get(length, 64)
            value = int.from_bytes(take(max(bits // 8, 4))[: bits // 8], "little", signed=kind in b"di")
        elif kind == b"s":
            address = integer(8)
            value = memory.string(address) if address else b"(null)"
        elif kind == b"p":
            value, kind = b"%#x" % integer(8), b"s"
        elif kind in b"aA":
            text = re.sub(r"\.?0*p", "p", struct.unpack("<d", take(8))[0].hex()).encode()
            value, head, kind = text if kind == b"a" else text.upper(), b"%" + flags + width, b"s"
        else:
            (value,) = struct.unpack("<d", take(8))
        return bytes((head + kind) % value)

    return _CONVERSION.sub(convert, memory.string(template)), taken
