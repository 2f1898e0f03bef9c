"""`mbarrier`: a barrier in shared memory, at which arriving and waiting are separate steps.

Its word is opaque. Here it holds the phase, the arrivals that a phase expects, and those still pending.
"""

from halfconv.devices.cpu.accesses import checked
from halfconv.devices.cpu.builder import Value
from halfconv.devices.cpu.layout import Fault
from halfconv.devices.cpu.opcodes import Opcode, words
from halfconv.devices.cpu.thread import Thread
from halfconv.devices.ptx_syntax import Brackets, Operand

_COUNT_BITS, _PHASE = 20, 63
_COUNT = (1 << _COUNT_BITS) - 1
_OPERATIONS = ("init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait", "pending_count")
_MODIFIERS = words("shared noComplete parity release acquire relaxed cta")


def mbarrier(thread: Thread, opcode: Opcode, *operands: Operand) -> None:
    opcode.allow(_MODIFIERS | set(_OPERATIONS))
    match opcode.required(*_OPERATIONS), operands:
        case "init", (address, count):
            expected = thread.read(count, "u32").resize(64) & _COUNT
            _word(thread, opcode, address).store((expected << _COUNT_BITS) | expected)
        case "arrive" | "arrive_drop", (target, address, *counts):
            arrivals = thread.read(counts[0] if counts else 1, "u32").resize(64)
            thread.write(target, _arrive(_word(thread, opcode, address), arrivals, "arrive_drop" in opcode))
        case "test_wait" | "try_wait", (target, address, state, *_):
            thread.converge()  # It is polled, so the other threads must get a turn.
            given = (
                thread.read(state, "u32").resize(64)
                if "parity" in opcode
                else thread.read(state, "b64") >> _PHASE
            )
            phase = _word(thread, opcode, address).load("i64") >> _PHASE
            thread.write(target, phase.test("ne", given & 1))
        case "pending_count", (target, state):
            thread.write(target, thread.read(state, "b64") & _COUNT)
        case "inval", _:
            pass
        case _:
            raise opcode.unsupported()


def arrive_after_copies(thread: Thread, opcode: Opcode, address: Operand) -> None:
    """Copies are done at once. Without `.noinc`, this would add the arrival that it then makes."""
    opcode.allow(words("async mbarrier arrive noinc shared"))
    if "noinc" in opcode:
        _arrive(_word(thread, opcode, address), thread.code.constant("i64", 1), drops=False)


def _word(thread: Thread, opcode: Opcode, address: Operand) -> Value:
    if not isinstance(address, Brackets):
        raise opcode.unsupported()
    return checked(thread, opcode.choice("shared"), address.inside, 8, Fault.ATOMIC)


def _arrive(pointer: Value, count: Value, drops: bool) -> Value:
    """Gives the word as it was."""
    old = pointer.load("i64")
    new = old - count - (count << _COUNT_BITS) if drops else old - count
    next_phase = (new ^ (new.like(1) << _PHASE)) | ((new >> _COUNT_BITS) & _COUNT)
    pointer.store((new & _COUNT).test("eq", 0).select(next_phase, new))
    return old
