"""Undoes an author's tiles.

    for (t = 0; t < (k + 15) / 16; t++) {
      a_tile[ty][tx] = row < m && t * 16 + tx < k ? a[row * k + t * 16 + tx] : 0;
      b_tile[ty][tx] = ...;                                        if (row >= m || col >= n) return;
      __syncthreads();                                             for (i = 0; i < k; i++)
      for (i = 0; i < 16; i++)                               ->      sum += a[row * k + i] * b[i * n + col];
        sum += a_tile[ty][i] * b_tile[i][tx];                      c[row * n + col] = sum;
      __syncthreads();
    }
    if (row < m && col < n) c[row * n + col] = sum;

Every thread reaches both barriers of each round, so a cell that is read holds what its one filler put there
in that round. That is a copy of memory which nothing writes, so the reader may fetch it instead. No thread
has an effect before the last barrier, and none reads before it what any writes, so the barriers order
nothing else. What all this needs of the block, the macros and the arguments, the launcher tests.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from halfconv.analysis.buffers import Buffers, holds_pointers
from halfconv.analysis.liveness import Liveness
from halfconv.analysis.polynomial import constant_value, local_form
from halfconv.diagnostics import listed
from halfconv.ir import nodes as ir
from halfconv.ir.exits import without_continues, without_returns
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol, binary, converted, coordinate, number, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    copied_body,
    declared,
    find,
    reads,
    rewrite_body,
    substitution,
    walk,
    without_variables,
)
from halfconv.ir.types import INT, Array, is_integer
from halfconv.passes.lifting.lifted import Lifted
from halfconv.passes.lifting.untiling.cells import STALE
from halfconv.passes.lifting.untiling.frames import frames_of
from halfconv.passes.lifting.untiling.padding import Facts, adds_only_zero, is_effect
from halfconv.passes.lifting.untiling.quantities import Quantities
from halfconv.passes.lifting.untiling.rounds import Fused, Rounds, flattened
from halfconv.passes.lifting.untiling.spelling import Speller
from halfconv.passes.lifting.untiling.values import Copies
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.positions import added_symbol
from halfconv.passes.memory.tiles.forms import Values, all_of
from halfconv.passes.memory.tiles.guards import tidied
from halfconv.passes.memory.tiles.layouts import counting

_TOGETHER = "its threads already work together"


def without_tiles(function: Function) -> Lifted:
    """Raises Declined."""
    tiles = [stmt for stmt in find(function.body, ir.Declare) if stmt.symbol.space == "shared"]
    function = _prepared(function)
    apart = _check_effects(function, tiles)
    found, reasons = list[Lifted](), list[Declined]()
    for frame in frames_of(function):
        for pins in _pinnings(frame.function, tiles):
            try:
                found.append(
                    frame.authors(_Untiler(frame.function, [one.symbol for one in tiles], pins).lifted())
                )
                break
            except Declined as reason:
                reasons.append(reason)
        if found and _coordinates_in(found[-1]) <= 4:  # Just those of a row and a column.
            break
    if not found:
        raise reasons[0]
    return replace(min(found, key=_coordinates_in), apart=apart)


def _coordinates_in(lifted: Lifted) -> int:
    return sum(one.name in ("threadIdx", "blockIdx") for one in find(lifted.function.body, ir.Coordinate))


def _prepared(function: Function) -> Function:
    """Its parameters never change, and it has no `continue`."""
    body = flattened(function.body)
    staged = [stmt for stmt in body if contains(stmt, ir.Barrier) and not isinstance(stmt, ir.Barrier)]
    if not staged or not all(isinstance(stmt, ir.Loop) and contains(stmt.body, ir.Loop) for stmt in staged):
        raise Declined(_TOGETHER)
    changing = assigned(body)
    own = {one: replace(one, space="local", restrict=False) for one in function.parameters if one in changing}
    start = (ir.Declare(local, read(parameter)) for parameter, local in own.items())
    return replace(
        function, body=copied_body((*start, *without_continues(rewrite_body(body, substitution(own)))))
    )


def _end_of_barriers(body: Body) -> int:
    return 1 + max(place for place, stmt in enumerate(body) if contains(stmt, ir.Barrier))


def _private_arrays(function: Function) -> set[Symbol]:
    return {one for one in declared(function.body) if one.space == "local" and isinstance(one.type, Array)}


def _check_effects(function: Function, tiles: Sequence[ir.Declare]) -> tuple[tuple[str, str], ...]:
    """Returns the pairs of buffers that must not overlap."""
    body, buffers = function.body, Buffers(function)
    is_foreign = any(map(ir.has_effects, walk(body))) or any(one.space == "module" for one in assigned(body))
    has_ranks = any(one.axis == ir.ALL_AXES for one in find(body, ir.Coordinate))
    is_given = any(one.space == "shared" for one in function.parameters)
    if not tiles or is_foreign or has_ranks or is_given or buffers.volatile or buffers.escaped:
        raise Declined(_TOGETHER)
    early = body[: _end_of_barriers(body)]
    if contains(early, ir.Return):
        raise Declined("a thread may return before it has filled its part of a tile")
    written = [one for one in buffers.written if one.space not in ("local", "shared")]
    for node in walk(early):
        is_access = isinstance(node, ir.Load | ir.Store)
        reached = buffers.of(node.base) if isinstance(node, ir.Load | ir.Store) else set()
        is_other = is_effect(node, set()) and not is_access
        if is_other or (is_access and not reached) or reached.intersection(written):
            raise Declined("its barriers may order more than its tiles")
    sources = [
        one for one in buffers.read - buffers.written if one.space != "local" and not _is_constant(one)
    ]
    if any(holds_pointers(one.type) for one in (*buffers.read, *written)):
        raise Declined("its barriers may order more than its tiles")
    return tuple(sorted((source.name, target.name) for source in sources for target in written))


def _is_constant(buffer: Symbol) -> bool:
    return buffer.space == "table" or (buffer.space == "module" and (buffer.const or buffer.is_constant))


def _pinnings(function: Function, tiles: Sequence[ir.Declare]) -> Iterator[Mapping[Expr, int]]:
    """A tile's type holds the constants in its sides. Its author may also mix those with `blockDim`."""
    sides = [side for tile in tiles for side in tile.extents]
    pins: dict[Expr, int] = {
        one: int(one.value) for one in find(sides, ir.Literal) if one.name and is_integer(one.type)
    }
    yield pins
    ends = (
        loop.condition.right for loop in find(function.body, ir.Loop) if isinstance(loop.condition, ir.Binary)
    )
    sizes = [local_form(one).substituted(constant_value).constant for one in (*ends, *sides)]
    asked = [one for axis in "xy" if (one := coordinate("blockDim", axis)) in set(walk(function.body))]
    if asked and (size := next(filter(None, sizes), None)):
        yield pins | dict.fromkeys(asked, size)


class _Untiler:
    def __init__(self, function: Function, tiles: Sequence[Symbol], pins: Mapping[Expr, int]) -> None:
        self.function, self.tiles = function, tiles
        self.forms, self.quantities = Copies(function), Quantities(function, pins)
        self.speller = Speller(self.forms, self.quantities)
        self.added: dict[Symbol, Expr] = {}
        self.drops_zeros = False

    def lifted(self) -> Lifted:
        function = self.function
        *early, tail = self.parts()
        counters = {part.counter for part in early if isinstance(part, Fused)}
        facts = Facts({*function.parameters, *self.speller.positions.values(), *counters})
        assert isinstance(tail, tuple)
        needed = facts.before_effects(tail, _private_arrays(function))
        body: Body = self.speller.declarations()
        body += (ir.If(ir.negation(all_of(needed)), (ir.Return(),)),) if needed else ()
        for part in (*early, tail):
            body += (
                (self.loop(part, facts, needed),) if isinstance(part, Fused) else facts.body(part, {*needed})
            )
        function = replace(
            function, parameters=(*function.parameters, *self.added), body=copied_body(tidied(body))
        )
        self.check_whole(function)
        return Lifted(
            function,
            f"its own {listed([tile.name for tile in self.tiles])}",
            self.quantities.tests,
            arguments=tuple(self.added.values()),
            reorders=self.drops_zeros,  # A sum of -0 would have become +0.
        )

    def parts(self) -> list[Body | Fused]:
        """The last is what follows the barriers."""
        body = without_variables(self.function.body, set(self.tiles))
        values: Values = {one: read(one) for one in (*self.function.parameters, *self.tiles)}
        live, end, parts = Liveness(body), _end_of_barriers(body), list[Body | Fused]()
        for stmt in body[:end]:
            if isinstance(stmt, ir.Loop) and contains(stmt, ir.Barrier):
                parts.append(fused := Rounds(self.speller).fused(stmt, values))
                if lost := sorted(one.name for one in fused.lost & live.after[id(stmt)]):
                    raise Declined(f"{lost[0]} changes once for each tile, and is used afterwards")
            elif not isinstance(stmt, ir.Barrier | ir.Comment):  # Hers speak of the tiles.
                parts.append(self.speller.body((stmt,), values))
            values = self.forms.after(stmt, values)
        return [*parts, self.speller.body(without_returns(body[end:]), values)]

    def loop(self, fused: Fused, facts: Facts, needed: Sequence[Expr]) -> Stmt:
        body, end = facts.body(fused.body, {*needed}), None
        bounds = (
            one for one in find(body, ir.Binary) if one.op in ("<", ">=") and one.left == read(fused.counter)
        )
        for test in dict.fromkeys(binary("<", one.left, one.right) for one in bounds):
            limit = self.quantities.form(test.right)
            if self.quantities.is_fixed(limit) and adds_only_zero(
                beyond := facts.body(body, {ir.negation(test)})
            ):
                self.quantities.require(fused.end - limit)
                self.drops_zeros |= contains(beyond, ir.Assign)
                body, end = facts.body(body, {test}), test.right
                break
        if end is None and fused.end.constant is not None:
            end = number(fused.end.constant)
        if end is None:
            length = added_symbol(self.function, "length" + "_new" * len(self.added), is_parameter=True)
            self.added[length], end = self.quantities.at_launcher(fused.end), converted(read(length), INT)
        if reads(body) & fused.lost:
            raise Declined("its walk along a tile uses what the round has worked out")
        return replace(counting(fused.counter, number(0), end, 1, body), span=fused.source.span)

    def check_whole(self, function: Function) -> None:
        """Nothing may be left that only the tiles, or the loops over them, gave a meaning."""
        used = reads(function.body) | assigned(function.body)
        missing = {one for one in used if one.space != "module"} - {
            *function.parameters,
            *declared(function.body),
        }
        if any(one.name == STALE for one in missing):
            raise Declined("it may read a cell of a tile that the round has not filled")
        if missing:
            raise Declined("it uses its tiles other than to walk along a copy")
