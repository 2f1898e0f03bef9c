"""The code that takes a grid through its threads: one block at a time, in order, on one core.

Threads that never pause run to their end one after another. Otherwise a block goes in rounds. In each,
every warp runs its ready lanes until they pause, then releases the earliest group of lanes that is
complete. When no warp can release any, the threads that remain are all at the barrier, or deadlocked.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from halfconv.devices.cpu.builder import Cell, Code, Unit, Value, lowest_bit
from halfconv.devices.cpu.counting import count_access
from halfconv.devices.cpu.layout import (
    COUNTS_ACCESS,
    RECORD_BYTES,
    WARP,
    WRITES,
    Context,
    Fault,
    Record,
    Shape,
    Status,
    check_deadline,
    fail,
    field,
    setting,
    undefined_bits,
)

# Lanes that spin on a lock are earlier than the lane that holds it. So in a kernel that may poll,
# one round in this many prefers the latest group.
_ROUNDS_OF_PATIENCE = 1024
_COST_OF_A_PAUSE = 16  # In instructions. A loop that does little but pause is runaway that much sooner.
_MASKS = ("ready", "waiting", "alive")  # Of lanes; one of each for every warp.


def define_launch(unit: Unit, shape: Shape, counting: bool, polls: bool) -> None:
    def grid(context: Value) -> None:
        scheduler = _Scheduler(context, shape, counting, polls)
        if shape.cooperative:
            scheduler.number_threads()
        with _each_point(context, "taken") as point:
            for axis, index in point.items():
                field(context, Context, f"ctaid_{axis}").set(index + setting(context, f"first_{axis}"))
            scheduler.block()

    code = Code(unit, "ptr")
    (context,) = code.parameters
    escape = field(context, Context, "escape").pointer
    with code.when(code.external("_setjmp", "i32", escape, attributes="returns_twice").test("eq", 0)):
        code.helper("grid", grid, context, attributes="noinline")
    code.emit("ret void")
    code.define("launch", "void", exported=True)


@contextmanager
def _each_point(context: Value, sizes: str) -> Iterator[dict[str, Value]]:
    each = context.code.each
    width, height, depth = (setting(context, f"{sizes}_{axis}") for axis in "xyz")
    with each(depth) as z, each(height) as y, each(width) as x:
        yield {
            "x": _in_turn(context, x, width),
            "y": _in_turn(context, y, height),
            "z": _in_turn(context, z, depth),
        }


def _in_turn(context: Value, turn: Value, count: Value) -> Value:
    """Which of `count` things has this turn."""
    return setting(context, "contrary").test("ne", 0).select(count - turn - 1, turn)


class _Scheduler:
    def __init__(self, context: Value, shape: Shape, counting: bool, polls: bool) -> None:
        self.code = context.code
        self.context = context
        self.shape = shape
        self.counting = counting
        self.polls = polls
        self.zero = self.code.constant("i64", 0)
        self.masks = {name: self.code.reserve(f"[{WARP} x i64]").pointer for name in _MASKS}

    def block(self) -> None:
        code, context = self.code, self.context
        if any(window.area in ("shared", "dynamic") for window in self.shape.windows):
            area, size = setting(context, "shared", "ptr"), setting(context, "shared_size")
            unwritten = undefined_bits(context).resize(8)
            code.external("llvm.memset.p0.i64", "void", area, unwritten, size, code.constant("i1", 0))
        if self.shape.cooperative:
            with self._allowance():
                self._rounds()
            return
        record = code.reserve(f"[{RECORD_BYTES // 8} x i64]").pointer
        with self._each_thread() as (index, point):
            self._number(record, index, point)
            with self._allowance():
                self._run(index, record, setting(context, "frames", "ptr"))

    def number_threads(self) -> None:
        with self._each_thread() as (index, point):
            self._number(self._record(index), index, point)

    @contextmanager
    def _each_thread(self) -> Iterator[tuple[Value, dict[str, Value]]]:
        counter = self.code.cell(self.zero)
        with _each_point(self.context, "ntid") as point:
            yield _in_turn(self.context, counter.get(), setting(self.context, "threads")), point
            counter.add(1)

    def _number(self, record: Value, index: Value, point: dict[str, Value]) -> None:
        field(record, Record, "index").set(index)
        for axis, coordinate in point.items():
            field(record, Record, f"tid_{axis}").set(coordinate)

    @contextmanager
    def _allowance(self) -> Iterator[None]:
        deadline = self._shared("instructions").get() + setting(self.context, "allowance")
        self._shared("deadline").set(deadline.intrinsic("umin", setting(self.context, "limit")))
        yield
        check_deadline(self.context)

    def _run(self, index: Value, record: Value, frame: Value) -> Value:
        self._shared("thread").set(index)
        return self.code.call("thread", self.context, record, frame)

    def _shared(self, name: str) -> Cell:
        return field(self.context, Context, name)

    def _record(self, index: Value) -> Value:
        return setting(self.context, "records", "ptr").at(index * self.shape.record_size)

    def _lane(self, warp: Value, lane: Value, name: str) -> Cell:
        return field(self._record(warp * WARP + lane), Record, name)

    def _mask(self, warp: Value, name: str) -> Cell:
        return Cell(self.masks[name].at(warp * 8), "i64")

    def _rounds(self) -> None:
        code = self.code
        threads = setting(self.context, "threads")
        warps = (threads + (WARP - 1)) >> 5
        with code.each(threads) as index:
            field(self._record(index), Record, "site").set(0)
        with code.each(warps) as warp:
            lanes = (self.zero.like(1) << (threads - warp * WARP).intrinsic("umin", WARP)) - 1
            self._mask(warp, "ready").set(lanes)
            self._mask(warp, "alive").set(lanes)
            self._mask(warp, "waiting").set(0)
        rounds, turns = code.cell(self.zero), code.cell(self.zero)
        with code.loop() as done:
            rounds.add(1)
            impatient = (rounds.get() & (_ROUNDS_OF_PATIENCE - 1)).test("eq", 0) & int(self.polls)
            released = code.cell(self.zero)
            with code.each(warps) as turn:
                warp = _in_turn(self.context, turn, warps)
                with code.when(self._mask(warp, "ready").get().test("ne", 0)):
                    turns.add(self._mask(warp, "ready").get().intrinsic("ctpop"))
                    self._run_warp(warp)
                    self._release_group(warp, impatient)
                released.add(self._mask(warp, "ready").get())
            spent = turns.get() * _COST_OF_A_PAUSE
            with code.when(spent.test("ugt", setting(self.context, "allowance")), rare=True):
                fail(self.context, Fault.RUNAWAY)
            with code.when(released.get().test("eq", 0)):
                self._release_barrier(warps)
                code.jump_if(self._shared("barrier_threads").get().test("eq", 0), done)

    def _run_warp(self, warp: Value) -> None:
        code = self.code
        exited, waiting = code.cell(self.zero), code.cell(self._mask(warp, "waiting").get())
        ready = self._mask(warp, "ready").get()
        turns = setting(self.context, "contrary").test("ne", 0).select(ready.intrinsic("bitreverse"), ready)
        with code.each_bit(turns) as turn:
            lane = _in_turn(self.context, turn, turn.like(turn.bits))
            index = warp * WARP + lane
            frame = setting(self.context, "frames", "ptr").at(index * self.shape.frame_size)
            status = self._run(index, self._record(index), frame)
            exited.add(status.test("eq", Status.EXITED).resize(64) << lane)
            waiting.add(status.test("eq", Status.IN_WARP).resize(64) << lane)
        self._mask(warp, "alive").add(-exited.get())
        self._mask(warp, "waiting").set(waiting.get())

    def _release_group(self, warp: Value, impatient: Value) -> None:
        code = self.code
        chosen = self._choose_group(warp, impatient)
        self._mask(warp, "ready").set(chosen)
        self._mask(warp, "waiting").add(-chosen)
        with code.when(chosen.test("ne", 0)):
            ballot = code.cell(self.zero)
            with code.each_bit(chosen) as lane:
                posted = self._lane(warp, lane, "posted").get()
                self._lane(warp, lane, "published").set(posted)
                ballot.add(posted.test("ne", 0).resize(64) << lane)
            with code.each_bit(chosen) as lane:
                self._lane(warp, lane, "members").set(chosen)
                self._lane(warp, lane, "ballot").set(ballot.get())
            if self.counting:
                key = self._lane(warp, lowest_bit(chosen), "key").get()
                with code.when((key & COUNTS_ACCESS).test("ne", 0)):
                    writes = (key & WRITES).test("ne", 0)
                    count_access(self.context, self._record(warp * WARP), ballot.get(), writes)

    def _choose_group(self, warp: Value, impatient: Value) -> Value:
        """Lanes with the same key are a group. It is complete if no living lane of its mask is missing."""
        code = self.code
        chosen, earliest = code.cell(self.zero), code.cell(self.zero.like(-1))
        pending = code.cell(self._mask(warp, "waiting").get())
        with code.loop() as done:
            code.jump_if(pending.get().test("eq", 0), done)
            leader = lowest_bit(pending.get())
            key = self._lane(warp, leader, "key").get()
            group = code.cell(self.zero)
            with code.each_bit(pending.get()) as lane:
                group.add(self._lane(warp, lane, "key").get().test("eq", key).resize(64) << lane)
            pending.add(-group.get())
            site = self._lane(warp, leader, "site").get()
            rank = impatient.select(~site, site)
            complete = (key & self._mask(warp, "alive").get() & ~group.get()).test("eq", 0)
            with code.when(complete & rank.test("ult", earliest.get())):
                earliest.set(rank)
                chosen.set(group.get())
        return chosen.get()

    def _release_barrier(self, warps: Value) -> None:
        code = self.code
        votes, threads = code.cell(self.zero), code.cell(self.zero)
        with code.each(warps) as warp:
            stuck, alive = self._mask(warp, "waiting").get(), self._mask(warp, "alive").get()
            with code.when(stuck.test("ne", 0), rare=True):
                self._shared("thread").set(warp * WARP + lowest_bit(stuck))
                fail(self.context, Fault.DEADLOCK)
            self._mask(warp, "ready").set(alive)
            threads.add(alive.intrinsic("ctpop"))
            with code.each_bit(alive) as lane:
                votes.add(self._lane(warp, lane, "posted").get())
        self._shared("barrier_votes").set(votes.get())
        self._shared("barrier_threads").set(threads.get())
