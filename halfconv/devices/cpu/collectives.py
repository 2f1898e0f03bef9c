"""Barriers and warp operations: post a value, pause, then read what the other threads posted."""

from halfconv.devices.cpu.builder import Value
from halfconv.devices.cpu.layout import (
    WARP,
    Context,
    Fault,
    Record,
    Status,
    fail,
    field,
    setting,
    undefined_bits,
)
from halfconv.devices.cpu.opcodes import Opcode, compute, decode, words
from halfconv.devices.cpu.special_registers import lane_of
from halfconv.devices.cpu.thread import Thread
from halfconv.devices.interface import DeviceError
from halfconv.devices.ptx_syntax import Group, Operand


def barrier(thread: Thread, opcode: Opcode, *operands: Operand) -> None:
    opcode.allow(words("sync red cta aligned warp popc and or"))
    if "warp" in opcode:
        _meet(thread, operands[0], 0)
        return
    if len(operands) != (3 if "red" in opcode else 1):
        raise DeviceError(f"the CPU device does not support {opcode.text} for part of a block")
    if "red" not in opcode:
        thread.pause(Status.AT_BARRIER, 0, 0)
        return
    thread.pause(Status.AT_BARRIER, 0, thread.read(operands[2], "pred").resize(64))
    votes = field(thread.context, Context, "barrier_votes").get()
    voters = field(thread.context, Context, "barrier_threads").get()
    results = {"popc": votes, "and": votes.test("eq", voters), "or": votes.test("ne", 0)}
    thread.write(operands[0], results[opcode.required(*results)])


def active_mask(thread: Thread, opcode: Opcode, target: Operand) -> None:
    thread.converge()
    thread.write(target, thread.own("members").get())


def vote(thread: Thread, opcode: Opcode, target: Operand, source: Operand, mask: Operand) -> None:
    _meet(thread, mask, thread.read(source, "pred"))
    members, ballot = thread.own("members").get(), thread.own("ballot").get()
    everyone, anyone = ballot.test("eq", members), ballot.test("ne", 0)
    results = {"ballot": ballot, "all": everyone, "any": anyone, "uni": everyone | ~anyone}
    thread.write(target, results[opcode.required(*results)])


def shuffle(
    thread: Thread, opcode: Opcode, target: Operand, source: Operand, b: Operand, c: Operand, mask: Operand
) -> None:
    mode = opcode.required("up", "down", "bfly", "idx")

    def source_lane(record: Value, distance: Value, packed: Value) -> Value:
        """Negative if it is out of range."""
        lane, distance = lane_of(record), distance & (WARP - 1)
        segment = (packed >> 8) & (WARP - 1)
        bound = (lane & segment) | (packed & (WARP - 1) & ~segment)
        other = {
            "up": lane - distance,
            "down": lane + distance,
            "bfly": lane ^ distance,
            "idx": (lane & segment) | (distance & ~segment),
        }[mode]
        return other.test("sge" if mode == "up" else "sle", bound).select(other, -1)

    def fetch(context: Value, record: Value, other: Value) -> Value:
        other = other.test("slt", 0).select(lane_of(record), other)
        _check_is_in_mask(context, field(record, Record, "key").get(), other)
        present = (field(record, Record, "members").get() >> other).resize(1)
        value = _published(context, record, present.select(other, lane_of(record)))
        return present.select(value, undefined_bits(context))

    _meet(thread, mask, thread.read(source, "b32"))
    code = thread.code
    other = code.helper(
        f"lane.{mode}", source_lane, thread.record, thread.read(b, "u64"), thread.read(c, "u64")
    )
    value = code.helper("fetch", fetch, thread.context, thread.record, other)
    _write_results(thread, target, value, other.test("sge", 0))


def match(thread: Thread, opcode: Opcode, target: Operand, source: Operand, mask: Operand) -> None:
    _meet(thread, mask, thread.read(source, opcode.type))
    members, own = thread.own("members").get(), thread.own("published").get()
    same = thread.code.cell(members.like(0))
    with thread.code.each_bit(members) as lane:
        same.add(_published(thread.context, thread.record, lane).test("eq", own).resize(64) << lane)
    everyone = same.get().test("eq", members)
    lanes = same.get() if opcode.required("any", "all") == "any" else everyone.select(members, 0)
    _write_results(thread, target, lanes, everyone)


def reduce(thread: Thread, opcode: Opcode, target: Operand, source: Operand, mask: Operand) -> None:
    operations = ("add", "min", "max", "and", "or", "xor")
    opcode.allow(frozenset({"sync", *operations}))
    step = decode(f"{opcode.required(*operations)}.{opcode.type}")
    _meet(thread, mask, thread.read(source, opcode.type))
    members = thread.own("members").get()
    total = thread.code.cell(thread.own("published").get().resize(32))
    with thread.code.each_bit(members & ~(members.like(1) << lane_of(thread.record))) as lane:
        total.set(compute(step, [total.get(), _published(thread.context, thread.record, lane).resize(32)]))
    thread.write(target, total.get())


def _meet(thread: Thread, mask: Operand, posted: Value | int) -> None:
    posted = posted.resize(64) if isinstance(posted, Value) else posted
    key = thread.read(mask, "b32").resize(64)
    _check_is_in_mask(thread.context, key, lane_of(thread.record))
    thread.pause(Status.IN_WARP, key, posted)


def _check_is_in_mask(context: Value, mask: Value, lane: Value) -> None:
    def body(context: Value, mask: Value, lane: Value) -> None:
        with context.code.when((setting(context, "strict_masks") & ~(mask >> lane)).test("ne", 0), rare=True):
            fail(context, Fault.MASK, mask, lane)

    context.code.helper("check_mask", body, context, mask, lane)


def _published(context: Value, record: Value, lane: Value) -> Value:
    other = record.at((lane - lane_of(record)) * setting(context, "record_size"))
    return field(other, Record, "published").get()


def _write_results(thread: Thread, target: Operand, value: Value, predicate: Value) -> None:
    if isinstance(target, Group):
        thread.write(target.items[1], predicate)
        target = target.items[0]
    thread.write(target, value)
