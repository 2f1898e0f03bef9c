"""`wmma` on matrices of 16 by 16, with 16-bit factors and float sums.

Which lane holds which element is CUDA's secret. Here a lane holds half a line of a factor, as `ldmatrix`
would fetch it, and the elements of a sum that `mma` would give it, so that bank conflicts are counted alike.
"""

from halfconv.devices.cpu.accesses import generic, touch
from halfconv.devices.cpu.builder import Value, join, split
from halfconv.devices.cpu.layout import WARP, Fault, Record, Status, fail, field, setting
from halfconv.devices.cpu.opcodes import Opcode, words
from halfconv.devices.cpu.rounding import FLOAT, Format, double, format_of, number, rounded
from halfconv.devices.cpu.special_registers import lane_of
from halfconv.devices.cpu.thread import Thread
from halfconv.devices.ptx_syntax import Brackets, Group, Operand

SIDE = 16
_EVERY_LANE = (1 << WARP) - 1


def wmma(thread: Thread, opcode: Opcode, *operands: Operand) -> None:
    opcode.allow(words("load store mma a b c d sync aligned row col m16n16k16 global shared"))
    match opcode.choice("a", "b", "c", "d"), opcode.types, operands:
        case "a" | "b", ("f16" | "bf16",), (Group(items), Brackets(address), *stride):
            _load_factor(thread, opcode, items, address, *stride)
        case "c", ("f32",), (Group(items), Brackets(address), *stride):
            _move_sum(thread, opcode, items, address, *stride)
        case "d", ("f32",), (Brackets(address), Group(items), *stride):
            _move_sum(thread, opcode, items, address, *stride)
        case None, ("f32", "f32") | ("f32", "bf16", "bf16", "f32"), (Group(d), Group(a), Group(b), Group(c)):
            _multiply(thread, opcode, d, a, b, c)
        case _:
            raise opcode.unsupported()


def _load_factor(
    thread: Thread, opcode: Opcode, items: tuple[Operand, ...], address: Operand, stride: Operand = SIDE
) -> None:
    def place() -> Value:
        lane = lane_of(thread.record)
        return _element(thread, opcode, address, stride, lane & (SIDE - 1), (lane >> 4) * 8)

    _meet_at(thread, opcode, address, stride)
    parts = split(touch(thread, place, 16, Fault.READ).load("i128"), 4)
    for at, item in enumerate(items):  # A fragment of halves has each element twice.
        thread.write(item, parts[at % 4])


def _move_sum(
    thread: Thread, opcode: Opcode, items: tuple[Operand, ...], address: Operand, stride: Operand = SIDE
) -> None:
    _meet_at(thread, opcode, address, stride)
    count, kind = 2 if "row" in opcode else 1, Fault.READ if "load" in opcode else Fault.WRITE
    for at in range(0, len(items), count):

        def place(at: int = at) -> Value:
            row, column = _place_in_sum(thread.record, at)
            line, along = (row, column) if "row" in opcode else (column, row)
            return _element(thread, opcode, address, stride, line, along)

        pointer, part = touch(thread, place, 4 * count, kind), Group(items[at : at + count])
        if kind == Fault.READ:
            thread.write(part, pointer.load(f"i{32 * count}"))
        else:
            pointer.store(thread.read(part, f"b{32 * count}"))


def _place_in_sum(record: Value, at: int) -> tuple[Value, Value]:
    lane = lane_of(record)
    return (lane >> 2) + 8 * (at >> 1 & 1), (lane & 3) * 2 + (at & 1) + 8 * (at >> 2)


def _element(
    thread: Thread, opcode: Opcode, address: Operand, stride: Operand, line: Value, along: Value
) -> Value:
    offset = line * thread.read(stride, "u32").resize(64) + along
    return generic(thread, opcode.choice("global", "shared"), address) + offset * (opcode.bits // 8)


def _meet_at(thread: Thread, opcode: Opcode, address: Operand, stride: Operand) -> None:
    """CUDA wants one matrix for the whole warp, on 32 bytes, with each line on 16."""
    space = opcode.choice("global", "shared")
    _meet(thread, generic(thread, space, address))
    start, line = generic(thread, space, address), thread.read(stride, "u32").resize(64) * (opcode.bits // 8)
    first = field(_record_of(thread.context, thread.record, 0), Record, "published").get()
    with thread.code.when(((start & 31) | (line & 15) | (start ^ first)).test("ne", 0), rare=True):
        fail(thread.context, Fault.MATRIX)


def _meet(thread: Thread, posted: Value | int = 0) -> None:
    thread.pause(Status.IN_WARP, _EVERY_LANE, posted)
    with thread.code.when(thread.own("members").get().test("ne", _EVERY_LANE), rare=True):
        fail(thread.context, Fault.MATRIX)


def _record_of(context: Value, record: Value, lane: Value | int) -> Value:
    own = lane_of(record)
    return record.at((own.like(lane) - own) * setting(context, "record_size"))


def _multiply(thread: Thread, opcode: Opcode, *fragments: tuple[Operand, ...]) -> None:
    """Tensor cores multiply exactly, and cut their sums short where other instructions round."""
    targets, *factors, sums = fragments
    orders = [word for word in opcode.text.split(".") if word in ("row", "col")]
    kind = "bf16" if "bf16" in opcode.types else "f16"

    def dot(context: Value, record: Value, row: Value, column: Value, start: Value) -> Value:
        total = context.code.cell(double(number(start, FLOAT)))
        with context.code.each(row.like(SIDE)) as step:
            left, right = (
                _factor(context, record, which, format_of(kind), *(place if order == "row" else place[::-1]))
                for which, (order, place) in enumerate(
                    zip(orders, ((row, step), (step, column)), strict=True)
                )
            )
            total.add(left * right)
        return rounded(total.get(), FLOAT, "rz")

    held = join([thread.read(item, "b32") for factor in factors for item in factor[:4]])
    thread.own("factors").pointer.store(held)
    _meet(thread)
    given, name = (thread.context, thread.record), ".".join(["dot", kind, *orders])
    results = [
        thread.code.helper(
            name, dot, *given, *_place_in_sum(thread.record, at), thread.read(item, "b32"), attributes=""
        )
        for at, item in enumerate(sums)
    ]
    for target, result in zip(targets, results, strict=True):
        thread.write(target, result)
    _meet(thread)  # No lane may offer its next factors before all have read these.


def _factor(context: Value, record: Value, which: int, format: Format, line: Value, along: Value) -> Value:
    holder = field(_record_of(context, record, line + (along >> 3) * SIDE), Record, "factors")
    return double(number(holder.pointer.at((along & 7) * 2 + 16 * which).load("i16"), format))
