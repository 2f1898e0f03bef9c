"""Counts the sectors and the bank conflicts of one access by a warp."""

from collections.abc import Callable

from halfconv.devices.cpu.builder import Value, lowest_bit
from halfconv.devices.cpu.layout import (
    GLOBAL_SLOTS,
    SIZE_SHIFT,
    SLOT_SHIFT,
    WARP,
    Context,
    Record,
    field,
    setting,
)

_ADDRESS = (1 << SIZE_SHIFT) - 1
_SECTOR_SHIFT, _BANK_BYTES = 5, 4


def count_access(context: Value, first_record: Value, lanes: Value, writes: Value) -> None:
    def posted(lane: Value) -> Value:
        return field(first_record.at(lane * setting(context, "record_size")), Record, "posted").get()

    code = context.code
    shared = code.cell(lanes.like(0))
    with code.each_bit(lanes) as lane:
        shared.add(
            ((posted(lane) & _ADDRESS) >> SLOT_SHIFT).test("ult", GLOBAL_SLOTS.start).resize(64) << lane
        )
    earlier = field(context, Context, "global_sectors").get()
    _count_sectors(context, posted, lanes - shared.get())
    sectors = field(context, Context, "global_sectors").get() - earlier
    for kind, counted in (("global", sectors), ("stored", writes.select(sectors, 0))):
        field(context, Context, f"{kind}_requests").add(counted.test("ne", 0).resize(64))
    field(context, Context, "stored_sectors").add(writes.select(sectors, 0))
    with code.when(shared.get().test("ne", 0)):
        field(context, Context, "shared_requests").add(1)
        _count_conflicts(context, posted, shared.get())


def _count_sectors(context: Value, posted: Callable[[Value], Value], lanes: Value) -> None:
    code = context.code
    highest = code.cell(lanes.like(0))
    with code.each_bit(lanes) as lane:
        sector = posted(lane) >> _SECTOR_SHIFT
        field(context, Context, "global_accesses").add(1)
        field(context, Context, "global_bytes").add(posted(lane) >> SIZE_SHIFT)
        new = code.cell(sector.test("ne", highest.get()))
        # Addresses mostly rise with the lane, and then there is nothing to search.
        doubtful = sector.test("ult", highest.get()).select(lanes & ((lanes.like(1) << lane) - 1), 0)
        with code.each_bit(doubtful) as earlier:
            new.set(new.get() & (posted(earlier) >> _SECTOR_SHIFT).test("ne", sector))
        highest.set(highest.get().intrinsic("umax", sector))
        field(context, Context, "global_sectors").add(new.get().resize(64))


def _count_conflicts(context: Value, posted: Callable[[Value], Value], lanes: Value) -> None:
    """A pass serves 128 bytes' worth of lanes, and one address in each bank."""
    code, one = context.code, lanes.like(1)
    shift = lowest_bit((posted(lowest_bit(lanes)) >> SIZE_SHIFT).intrinsic("umax", _BANK_BYTES))
    together = one.like(WARP * _BANK_BYTES) >> shift
    with code.each((one << shift) >> 2) as turn:
        firsts, banks, worst = (code.cell(one.like(0)) for _ in range(3))
        with code.each_bit(lanes & (((one << together) - 1) << (turn * together))) as lane:
            word = posted(lane) >> shift
            bank = one << (word & (together - 1))
            rivals, new = code.cell(one.like(0)), code.cell(one)
            with code.each_bit((banks.get() & bank).test("ne", 0).select(firsts.get(), 0)) as earlier:
                apart = word ^ (posted(earlier) >> shift)
                new.set(apart.test("eq", 0).select(0, new.get()))
                rivals.add((apart & (together - 1)).test("eq", 0).resize(64))
            banks.set(banks.get() | bank)
            firsts.add(new.get() << lane)
            worst.set(worst.get().intrinsic("umax", rivals.get() * new.get()))
        field(context, Context, "bank_conflicts").add(worst.get())
        field(context, Context, "shared_passes").add(worst.get() + banks.get().test("ne", 0).resize(64))
