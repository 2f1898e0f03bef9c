"""Gives each thread's work to a team, whose members take turns along its rows.

    float sum = 0;                          float sum = 0;
    for (j = 0; j < n; j++)                 for (j = lane; j < n; j += 32)
      sum += a[i * n + j];        ->          sum += a[i * n + j];
    y[i] = sum;                             for (gap = 16; gap > 0; gap >>= 1)
                                              sum += __shfl_xor_sync(0xffffffff, sum, gap);
                                            if (lane == 0) y[i] = sum;

Outside those loops every member works out the same values, so all take the same branches, and the first
has the effects. The team is a warp in CUDA, and a work-group in OpenCL, which has no shuffles. A sum adds
its terms in another order.

A warp takes a loop in packs of 16 bytes where it can, as `walks/` describes.
"""

from collections.abc import Iterator
from dataclasses import replace

from halfconv.analysis.accesses import Access
from halfconv.analysis.bounds import Unbounded
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.conditions import ONE
from halfconv.analysis.iterations import Dependent, Fold, Independent, counter_at, independent
from halfconv.analysis.liveness import Liveness
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.analysis.polynomial import Polynomial
from halfconv.diagnostics import listed
from halfconv.ir import nodes as ir
from halfconv.ir.exits import without_returns
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, converted, coordinate, number, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    defined,
    map_bodies,
    operands,
    rewrite,
    substitution,
    walk,
)
from halfconv.ir.types import INT, is_floating, is_narrow
from halfconv.passes.memory.extents import Reach
from halfconv.passes.memory.geometry import MOST_POSITIONS, Declined, Mapped, wide
from halfconv.passes.memory.positions import Positions
from halfconv.passes.memory.walks.bundles import bundled
from halfconv.passes.memory.walks.in_place import in_place
from halfconv.passes.memory.walks.ranges import Sweeper
from halfconv.passes.memory.walks.rows import Walk, walk_of
from halfconv.passes.memory.walks.teams import Warp, WorkGroup, pooled
from halfconv.plan import Plan

Touch = tuple[Symbol, bool]  # A buffer, and whether it is written.


def spread(positions: Positions, plan: Plan) -> Mapped:
    function = positions.function
    if "x" not in positions.at or not contains(function.body, ir.Loop):
        raise Declined("no thread walks along a row")
    if any(map(ir.has_effects, walk(function.body))):
        raise Declined("it holds code that must run once for each thread")
    if any(one.space == "module" for one in assigned(function.body)):
        raise Declined("it sets a variable that all threads share")
    positions = replace(positions, function=replace(function, body=without_returns(function.body)))
    return _Spreader(positions, plan).mapped()


class _Spreader:
    def __init__(self, positions: Positions, plan: Plan) -> None:
        self.positions, self.plan, self.body = positions, plan, positions.function.body
        self.team = WorkGroup() if plan.language == "opencl" else Warp()
        own = positions.function.parameters[: len(positions.function.parameters) - len(positions.arguments)]
        self.fixed = frozenset(own) - assigned(self.body)
        self.walks: dict[int, Walk] = {}  # The loops that are taken in packs.
        self.reach, self.buffers = Reach(positions), Buffers(positions.function)
        self.liveness = Liveness(self.body)
        self.loops: dict[int, Independent] = {}
        self.rows: dict[str, None] = {}
        self.tests: dict[Expr, None] = {}
        self.longest: Expr | None = None  # The trips of the first loop that is spread.
        self.reason = "no thread walks along a row"

    def mapped(self) -> Mapped:
        positions, team = self.positions, self.team
        self.choose(self.body, 0)
        if not self.loops:
            raise Declined(self.reason)
        body = self.statements(self.body, set())
        sweeper = Sweeper(self.walks, team.lane, self.reach.at["x"], self.buffers, self.plan)
        body = sweeper.swept(body)
        which, member = team.place()
        places = {axis: which if axis == "x" else coordinate("blockIdx", axis) for axis in positions.at}
        body = (*positions.stopping_surplus("x" * (team.block > team.size)), *body)
        rows = team.block // team.size
        if not sweeper.holds and (together := bundled(body, positions, sweeper.cuts, self.reach)):
            body, places["x"], rows = together.body, together.first, rows * together.rows
        start: list[Stmt] = [*team.declarations.values(), ir.Declare(team.lane, converted(member, INT))]
        start += (ir.Declare(positions.at[axis], place) for axis, place in places.items())
        covers = {axis: (axis, rows if axis == "x" else 1) for axis in positions.at}
        geometry = positions.geometry((team.block, 1, 1), covers)
        folds = (fold for loop in self.loops.values() for fold in loop.folds)
        return Mapped(
            replace(positions.function, body=(*start, *body)),
            replace(geometry, tests=(*geometry.tests, *self.reach.tests, *self.tests)),
            f"each row of {listed(list(self.rows))} spread over {team.name}",
            reorders=any(fold.is_sum and is_floating(fold.symbol.type) for fold in folds),
            is_packed=bool(self.walks),
            aligned=tuple(sweeper.aligned),
            in_place=tuple(in_place(sweeper.cuts, self.reach.accesses)),
            longest_row=self.longest,
        )

    def choose(self, body: Body, depth: int) -> None:
        for stmt in body:
            if not (isinstance(stmt, ir.Loop) and self.is_chosen(stmt, depth)):
                inner = (stmt.then + stmt.otherwise) if isinstance(stmt, ir.If) else getattr(stmt, "body", ())
                self.choose(inner, depth + isinstance(stmt, ir.Loop))

    def is_chosen(self, loop: ir.Loop, depth: int) -> bool:
        inside = set(map(id, walk(loop.body)))
        accesses = [access for access in self.reach.every_access if id(access.node) in inside]
        walks = [
            (access, counter)
            for access in accesses
            if (counter := counter_at(access, depth))
            and access.buffer.space == "parameter"
            and (slope := access.index.slope(counter))
            and abs(slope.constant or 0) == 1
            and self.reach.at["x"] in access.index.all_atoms
        ]
        if not walks or not loop.start:
            return False
        try:
            after = self.liveness.after[id(loop)]
            found = independent(loop, after | self.liveness.into(loop.body), accesses, depth)
            if self.plan.language == "opencl" and any(is_narrow(fold.symbol.type) for fold in found.folds):
                raise Dependent("its members would have to pool a value in half")
            if found.counter in after:
                raise Dependent(f"{found.counter.name} is read after its loop")
            trips = self.reach.greatest((Polynomial.of(counter) + ONE, access) for access, counter in walks)
        except (Dependent, Unbounded) as cause:
            self.reason = str(cause) or "the launch does not tell how long its rows are"
            return False
        # Shorter rows would leave most of the team idle.
        self.tests[binary(">=", trips, wide(self.team.size // 2))] = None
        self.loops[id(loop)], self.longest = found, self.longest or trips
        if self.plan.language != "opencl" and self.plan.may_pack:
            self.choose_packs(loop, accesses, depth, trips)
        self.rows |= dict.fromkeys(access.buffer.name for access, _ in walks)
        return True

    def choose_packs(self, loop: ir.Loop, accesses: list[Access], depth: int, trips: Expr) -> None:
        widest = ACCESS_BYTES * 8 // self.plan.stored.bits
        found = walk_of(loop, self.loops[id(loop)], accesses, depth, self.buffers, widest, self.fixed)
        if found:
            self.walks[id(loop)] = found
            if length := found.fixed_length:
                self.tests[binary(">=", trips := wide(length), wide(self.team.size // 2))] = None
            self.tests[binary("<=", trips, wide(MOST_POSITIONS))] = None

    def statements(self, body: Body, pending: set[Touch]) -> Body:
        """`pending` has what members may have done since they last met, and is kept up to date."""
        result: list[Stmt] = []
        for stmt in body:
            is_whole = id(stmt) in self.loops or not isinstance(stmt, ir.If | ir.Loop | ir.Block)
            touches = self.touches([stmt] if is_whole else [*operands(stmt), *getattr(stmt, "start", ())])
            if _conflict(touches, pending):
                result.append(self.team.meeting())
                pending.clear()
            pending |= touches
            result += self.statement(stmt) if is_whole else [self.compound(stmt, pending)]
        return tuple(result)

    def compound(self, stmt: Stmt, pending: set[Touch]) -> Stmt:
        if isinstance(stmt, ir.Loop):
            header = self.touches([*stmt.start, stmt.condition, *stmt.step])
            if _conflict(header, self.touches([stmt])):
                raise Declined("a loop's own test reads memory that the loop writes")
            pending |= self.touches([stmt])  # The iteration before.
            body = self.statements(stmt.body, set(pending))
            return replace(stmt, body=body)
        before = set(pending)
        pending |= self.touches([stmt])
        return map_bodies(stmt, lambda body: self.statements(body, set(before)))

    def touches(self, nodes: list[ir.Node]) -> set[Touch]:
        return {
            (buffer, not isinstance(node, ir.Load))
            for node in walk(nodes)
            if isinstance(node, ir.Load | ir.Store | ir.Atomic)
            for buffer in self.buffers.of(node.base)
            if buffer.space != "local"
        }

    def statement(self, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, ir.Loop):
            yield from self.dealt_out(stmt, self.loops[id(stmt)])
            return
        spaces = {one.space for one in self.buffers.of(stmt.base)} if isinstance(stmt, ir.Store) else set()
        if "local" in spaces and len(spaces) > 1:
            raise Declined("one pointer stands for a thread's own array and for a buffer")
        is_effect = isinstance(stmt, ir.Store | ir.Atomic | ir.Report) and "local" not in spaces
        yield ir.If(binary("==", read(self.team.lane), number(0)), (stmt,)) if is_effect else stmt

    def dealt_out(self, loop: ir.Loop, found: Independent) -> Iterator[Stmt]:
        counter, lane, (start,) = found.counter, read(self.team.lane), loop.start
        assert isinstance(start, ir.Declare | ir.Assign) and start.value
        for symbol in (fold.symbol for fold in found.folds if fold.is_sum and not self.is_zero(fold, loop)):
            zero = ir.Assign(symbol, ir.Literal(0.0 if is_floating(symbol.type) else 0, type=symbol.type))
            yield ir.If(binary("!=", replace(lane), number(0)), (zero,))
        first = converted(lane, counter.type)
        step = binary("+", read(counter), converted(number(self.team.size), counter.type))
        own = replace(start, value=first if _is_zero(start.value) else binary("+", start.value, first))
        dealt = replace(loop, start=(own,), step=(ir.Assign(counter, step, sugar="op="),))
        is_unsigned = any(getattr(side.type, "kind", "") == "unsigned" for side in operands(loop.condition))
        if id(loop) in self.walks:
            yield loop
        elif is_unsigned and not _is_zero(
            start.value
        ):  # From below zero, a later member would wrap into range.
            yield ir.If(rewrite(loop.condition, substitution({counter: start.value})), (dealt,))
        else:
            yield dealt
        for fold in found.folds:
            yield from (pooled(fold) if self.walks else None) or self.team.gathered(fold)

    def is_zero(self, fold: Fold, loop: ir.Loop) -> bool:
        """Whether the sum is set to zero in the statements that lead straight to the loop."""
        bodies = (
            getattr(node, part, ()) for node in walk(self.body) for part in ("then", "otherwise", "body")
        )
        body = next(body for body in (self.body, *bodies) if any(stmt is loop for stmt in body))
        earlier = body[: next(at for at, stmt in enumerate(body) if stmt is loop)]
        for stmt in reversed(earlier):
            if fold.symbol in defined(stmt):
                return isinstance(stmt, ir.Declare | ir.Assign) and bool(stmt.value and _is_zero(stmt.value))
        return False


def _is_zero(value: Expr) -> bool:
    value = value.operand if isinstance(value, ir.Convert) else value
    return isinstance(value, ir.Literal) and value.value == 0 and not value.name


def _conflict(ours: set[Touch], theirs: set[Touch]) -> bool:
    return any(
        (writes or other_writes) and (one is other or not (one.restrict or other.restrict))
        for one, writes in ours
        for other, other_writes in theirs
    )
