"""Puts a fault into words."""

from halfconv.devices.cpu.layout import Context, Fault
from halfconv.devices.cpu.memory import Memory
from halfconv.devices.interface import KernelFault

_ACCESSES = {Fault.READ: "read", Fault.WRITE: "write", Fault.ATOMIC: "atomic"}


def exception(context: Context, memory: Memory, output: bytes) -> KernelFault:
    message = _describe(context, memory)
    fault = KernelFault(message)
    fault.kind, fault.output = message.split()[0].rstrip(":"), output
    return fault


def _describe(context: Context, memory: Memory) -> str:
    rest, x = divmod(context.thread, context.ntid_x)
    z, y = divmod(rest, context.ntid_y)
    who = f"thread {(x, y, z)} of block {(context.ctaid_x, context.ctaid_y, context.ctaid_z)}"
    match Fault(context.fault):
        case Fault.TRAP:
            return f"trap in {who}"
        case Fault.ASSERTION:
            condition = memory.string(context.fault_address).decode(errors="replace")
            return f"assertion `{condition}` on line {context.fault_detail} failed in {who}"
        case Fault.RUNAWAY:
            return f"runaway loop: {who} passed the limit, after {context.instructions:,} instructions in all"
        case Fault.DEADLOCK:
            return f"deadlock: {who} waits for lanes of its warp that wait elsewhere"
        case Fault.MASK:
            lane, mask = context.fault_detail, context.fault_address
            return f"mask {mask:#010x} leaves out lane {lane}, which takes part in a warp operation of {who}"
        case Fault.MATRIX:
            return f"misaligned matrix, or one that is not the whole warp's, in {who}"
        case access:
            return _bad_access(context, memory, _ACCESSES[access], who)


def _bad_access(context: Context, memory: Memory, access: str, who: str) -> str:
    address, size = context.fault_address, context.fault_detail
    what = f"{access} of {size} byte{'s' * (size != 1)} by {who}"
    found = memory.locate(address)
    if found is None:
        return f"out-of-bounds {what} at address {address:#x}, which is in no buffer"
    allocation, offset = found
    length = allocation.content.size
    kind = "misaligned" if 0 <= offset <= length - size else "out-of-bounds"
    return f"{kind} {what} at byte offset {offset} of {allocation.name}, which has {length} bytes"
