"""Gives a packed thread several packs, a grid apart, which it works on side by side.

                                                for (k = 0; k < m; k++)
    for (k = 0; k < m; k++)             ->          for (turn = 0; turn < 4; ++turn)
        p = fma(p, t, broadcast(c[k]));                 p[turn] = fma(p[turn], t[turn], broadcast(c[k]));

The packs share the loads and the loop that their lanes shared, and more loads are in flight. They stand for
independent threads, and each keeps its own order, so no bit changes. A thread whose last pack is not whole
takes its packs one by one, which is right under any grid that has enough of them.
"""

from dataclasses import dataclass, replace

from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.analysis.pressure import registers_of
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    Tree,
    assigned,
    contains,
    copied,
    copied_body,
    declared,
    defined,
    find,
    reads,
    rewrite,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import INT, Array, Pack, Scalar, is_narrow
from halfconv.passes.batches import term_of
from halfconv.passes.clamping import Clamped
from halfconv.passes.coordinates import POSITION
from halfconv.passes.packing import Packed
from halfconv.passes.widen import over_lanes

MOST_REGISTERS = 48  # In the variables that each pack has its own of.
LEAST_OPERATIONS = (
    4  # With fewer between its load and its store, a thread has a load in flight most of the time.
)


@dataclass(frozen=True, kw_only=True)
class Jammed(Clamped):
    packs: int
    may_idle: bool  # Whether a thread is still fast with one pack, which a small launch then gives it.


def jammed(packed: Packed, width: int) -> Packed:
    found = _guarded(packed, width) if isinstance(packed, Clamped) else None
    if found is None:
        return packed
    start, guard = found
    shares = any(map(term_of, find(guard.then, ir.Loop)))
    for packs in (4, 2) if shares else (2,) if _waits_on_one_load(guard.then) else ():
        if body := _Jammer(start, packs, width).entry(packed.function.body, guard, shares):
            function = replace(packed.function, body=copied_body(body))
            return Jammed(**{**vars(packed), "function": function}, packs=packs, may_idle=shares)
    return packed


def _guarded(packed: Packed, width: int) -> tuple[ir.Declare, ir.If] | None:
    """The position of a pack, and the test that it is whole, if the entry is no more than that."""
    body, active = packed.function.body, packed.function.parameters[-1]
    match code_of(body):
        case [
            ir.Declare(index, Expr() as position) as start,
            *others,
            ir.If(ir.Binary("<", last, end)) as guard,
        ]:
            is_position = local_form(position) == local_form(POSITION) * Polynomial.of(width)
            is_whole = local_form(last) == Polynomial.of(variable_atom(index)) + Polynomial.of(width - 1)
            is_plain = all(isinstance(one, ir.Declare) for one in others) and end == ir.read(active)
            is_fixed = not assigned(body) & {index, *packed.function.parameters, *declared(others)}
            hides = contains((*others, guard), ir.Coordinate, ir.Return, ir.Foreign, ir.Atomic, ir.Report)
            if is_position and is_whole and is_plain and is_fixed and guard.otherwise and not hides:
                return start, guard
    return None


def _is_wide_load(node: Node) -> bool:
    return isinstance(node, ir.Helper) and node.name.startswith("load")


def _waits_on_one_load(body: Body) -> bool:
    operations = [one for one in find(body, ir.Helper) if is_narrow(one.type) and one.name != "broadcast"]
    loads = sum(map(_is_wide_load, operations))
    return loads == 1 and len(operations) - loads >= LEAST_OPERATIONS and not contains(body, ir.Loop)


def _set_in(tree: Tree) -> set[Symbol]:
    stores = (store.base for store in find(tree, ir.Store) if isinstance(store.base.type, Pack | Array))
    return defined(tree).union(*(reads(base) for base in stores))


class _Jammer:
    def __init__(self, start: ir.Declare, packs: int, width: int) -> None:
        self.start, self.packs, self.width = start, packs, width
        self.first = replace(start.symbol, name="first", authored=False, const=True)
        self.stride, self.turn = replace(self.first, name="stride"), Symbol("turn", INT)
        self.own = {start.symbol}  # The variables that differ between packs.
        self.runs: list[Body] = []  # The statements in each loop over packs.

    def entry(self, body: Body, guard: ir.If, keeps_whole: bool) -> Body | None:
        before = tuple(stmt for stmt in body if stmt is not guard and stmt is not self.start)
        whole = (*code_of(before), *guard.then)
        known = 0
        while known < len(self.own):
            known, self.runs = len(self.own), []
            self._split(whole)
        outside = (one for run in self.runs for one in (reads(run) | _set_in(run)) - set(declared(run)))
        held = self.own.intersection(outside) - {self.start.symbol}
        inner = {one for run in self.runs for one in declared(run)}
        headers = [stmt for loop in find(whole, ir.Loop) for stmt in (*loop.start, *loop.step)]
        if sum(registers_of(one.type) for one in held) * self.packs > MOST_REGISTERS or held & _set_in(
            headers
        ):
            return None
        is_listed = any(
            isinstance(one.value, ir.Aggregate) and one.symbol in held for one in find(whole, ir.Declare)
        )
        if is_listed or not all(map(_has_plain_type, held)) or not self.own - {self.start.symbol} <= inner:
            return None
        arrays = {
            one: replace(one, type=Array(one.type, self.packs), const=False, spelling=None) for one in held
        }
        is_whole = rewrite(guard.condition, substitution({self.start.symbol: self._position(self.packs - 1)}))
        one_by_one = self._each(before + ((guard,) if keeps_whole else guard.otherwise), unrolled=False)
        return *self._opening(), ir.If(is_whole, self._jammed(whole, arrays), (one_by_one,))

    def _opening(self) -> Body:
        threads = ir.binary("*", ir.coordinate("gridDim"), ir.coordinate("blockDim"))
        stride = ir.converted(ir.binary("*", threads, ir.number(self.width, threads.type)), self.stride.type)
        return replace(self.start, symbol=self.first), ir.Declare(self.stride, stride)

    def _position(self, turn: int | Symbol) -> Expr:
        times = ir.read(turn) if isinstance(turn, Symbol) else ir.number(turn)
        offset: Expr = ir.read(self.stride)
        offset = offset if turn == 1 else ir.binary("*", ir.converted(times, offset.type), offset)
        return ir.binary("+", ir.read(self.first), offset)

    def _each(self, body: Body, unrolled: bool = True) -> Stmt:
        index = self.start.symbol
        position = (ir.Declare(index, self._position(self.turn)),) if index in reads(body) else ()
        return over_lanes(self.turn, self.packs, position + body, unrolled)

    def _is_shared_loop(self, stmt: Stmt) -> bool:
        """Whether all packs take its trips together. A loop over lanes is one operation."""
        if not isinstance(stmt, ir.Loop) or _is_over_lanes(stmt):
            return False
        header = (*stmt.start, stmt.condition, *stmt.step)
        jumps = contains(stmt.body, ir.Break, ir.Continue, into_loops=False)
        return not jumps and self.own.isdisjoint(reads(header) | _set_in(header))

    def _is_own(self, stmt: Stmt) -> bool:
        has_effects = contains(stmt, ir.Store, ir.Evaluate)
        return has_effects or not self.own.isdisjoint(reads(stmt) | _set_in(stmt))

    def _split(self, body: Body) -> list[Stmt | Body]:
        """Into what is done once, and runs of what is done for each pack. A wide load ends its run."""
        parts: list[Stmt | Body] = []
        is_open = False
        for stmt in body:
            if isinstance(stmt, ir.Loop) and self._is_shared_loop(stmt):
                self._split(stmt.body)
                parts.append(stmt)
                is_open = False
            elif self._is_own(stmt) or (is_open and isinstance(stmt, ir.Comment)):
                self.own |= _set_in(stmt)
                last = parts.pop() if is_open else ()
                assert isinstance(last, tuple)
                parts.append((*last, stmt))
                is_open = not any(map(_is_wide_load, walk(stmt)))
            else:
                parts.append(stmt)
                is_open = False
        self.runs += (part for part in parts if isinstance(part, tuple))
        return parts

    def _jammed(self, body: Body, arrays: dict[Symbol, Symbol]) -> Body:
        turn = ir.read(self.turn)

        def rule(node: Node) -> Node:
            match node:
                case ir.Read(symbol) if symbol in arrays:
                    return ir.load(ir.read(arrays[symbol]), copied(turn))
                case ir.Declare(symbol, Expr() as value) | ir.Assign(symbol, value) if symbol in arrays:
                    return ir.Store(ir.read(arrays[symbol]), copied(turn), value, span=node.span)
            return node

        result: list[Stmt] = []
        for part in self._split(body):
            if isinstance(part, tuple):
                result += (ir.Declare(arrays[one]) for one in dict.fromkeys(declared(part)) if one in arrays)
                run = tuple(one for one in part if not _is_bare(one, arrays))
                result += [self._each(rewrite_body(run, rule))] if code_of(run) else run
            elif isinstance(part, ir.Loop) and self._is_shared_loop(part):
                result.append(replace(part, body=self._jammed(part.body, arrays)))
            else:
                result.append(part)
        return tuple(result)


def _is_over_lanes(loop: ir.Loop) -> bool:
    return (
        loop.pragma is not None
        and not term_of(loop)
        and any(not one.authored for one in declared(loop.start))
    )


def _is_bare(stmt: Stmt, arrays: dict[Symbol, Symbol]) -> bool:
    return isinstance(stmt, ir.Declare) and stmt.value is None and stmt.symbol in arrays


def _has_plain_type(symbol: Symbol) -> bool:
    return isinstance(symbol.type.element if isinstance(symbol.type, Pack) else symbol.type, Scalar)
