"""Runs 2, 4 or 8 neighbouring threads as the lanes of one.

    if (i < n)                    if (i + 7 < n) {
      y[i] = x[i];        ->        store(&y[i], load<8>(&x[i]));
                                  } else {
                                    for (lane = 0; lane < 8; ++lane)
                                      if (i + lane < n) y[i + lane] = x[i + lane];
                                  }

Independent threads may be interleaved in any way that keeps each one's own order, so any statement can
be repeated lane by lane. That is the fallback. Where lanes agree about an index test they go on
together; where they differ about data, both sides run under masks.
"""

from dataclasses import dataclass, replace

from halfconv.analysis.lanes import Lanes, Premise
from halfconv.diagnostics import Diagnostic
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of, without_continues, without_returns
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    find,
    map_bodies,
    map_operands,
    operands,
    reads,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import BOOL, VOID, Pack, Pointer, is_narrow
from halfconv.passes.branches import expose_accesses
from halfconv.passes.coordinates import map_coordinates
from halfconv.passes.widen import Widener


@dataclass(frozen=True)
class Packed:
    function: Function
    whole_blocks: bool
    premises: frozenset[Premise]
    remarks: tuple[Diagnostic, ...]


def pack_threads(function: Function, width: int) -> Packed:
    function = expose_accesses(replace(function, body=without_continues(without_returns(function.body))))
    mapping = map_coordinates(_copy_changing_parameters(function), width)
    packer = _Packer(mapping.function, Lanes(mapping.function, width, mapping.shapes))
    body = _fused(packer.body(mapping.function.body, None), packer.lane)
    packed = replace(mapping.function, body=mapping.prologue + body)
    return Packed(packed, mapping.whole_blocks, frozenset(packer.premises), tuple(packer.remarks))


def _copy_changing_parameters(function: Function) -> Function:
    """A parameter is one value for all lanes, so one that changes becomes a variable."""
    changing = [symbol for symbol in function.parameters if symbol in assigned(function.body)]
    copies = {
        symbol: replace(symbol, name=f"{symbol.name}_now", space="local", authored=False)
        for symbol in changing
    }
    setup = tuple(ir.Declare(copy, ir.read(symbol)) for symbol, copy in copies.items())
    return replace(function, body=setup + rewrite_body(function.body, substitution(copies)))


class _Packer(Widener):
    def __init__(self, function: Function, lanes: Lanes) -> None:
        super().__init__(function, lanes)
        self.remarks: dict[Diagnostic, None] = {}
        self.declared_under: dict[Symbol, Symbol | None] = {}

    def body(self, body: Body, mask: Symbol | None) -> Body:
        with self.scope(mask) as output:
            for stmt in body:
                self.statement(stmt)
        return tuple(output)

    def remark(self, stmt: Stmt, reason: str) -> None:
        self.remarks[Diagnostic("note", "lane-by-lane", stmt.span, f"this runs lane by lane: {reason}")] = (
            None
        )

    def statement(self, stmt: Stmt) -> None:
        if not isinstance(stmt, ir.Loop | ir.Atomic | ir.Report):
            self.fetch(operands(stmt))
        match stmt:
            case ir.Declare(symbol, ir.Helper("whenever", (test,))):
                agreed = test if self.lanes.is_uniform(test) else self.helper("any", BOOL, self.as_pack(test))
                self.output.append(replace(stmt, value=agreed))
            case ir.Declare(symbol) | ir.Assign(symbol) if self.lanes.of_variable(symbol).stride is None:
                self.assignment(stmt)
            case ir.Store(_, _, value) if self.is_contiguous(stmt):
                self.output.append(
                    ir.Evaluate(self.transfer("store", stmt, VOID, self.as_pack(value)), span=stmt.span)
                )
            case ir.Store():
                self.remark(stmt, "neighbouring threads do not store to neighbouring elements")
                self.for_each_lane((map_operands(stmt, self.in_lane),))
            case ir.Atomic() | ir.Report():
                self.lane_by_lane(stmt)
            case ir.If():
                self.branch(stmt)
            case ir.Loop():
                self.loop(stmt)
            case ir.Block(inner):
                self.output.append(ir.Block(self.body(inner, self.mask)))
            case _:
                self.output.append(stmt)
        self.forget(stmt)

    def assignment(self, stmt: ir.Declare | ir.Assign) -> None:
        symbol, value = stmt.symbol, stmt.value
        # C++ converts one pointer to another's type, but not a pack of them.
        is_number = not isinstance(symbol.type, Pointer)
        as_whole = is_number and value is not None and (self.is_wide(value) or self.lanes.is_uniform(value))
        if isinstance(stmt, ir.Declare):
            whole = self.as_pack(value) if value and as_whole else None
            single = self.in_lane(value) if value and not as_whole else None
            pack = replace(
                symbol, type=self.pack_of(symbol.type), const=symbol.const and as_whole, restrict=False
            )
            self.packs[symbol], self.declared_under[symbol] = pack, self.mask
            if whole:
                self.output.append(ir.Declare(pack, whole, span=stmt.span))
            else:
                self.declare(pack, cleared=value is None)
            if single:
                self.for_each_lane((self.set_element(pack, single, stmt),))
            return
        pack = self.packs[symbol]
        if as_whole and self.declared_under[symbol] is self.mask:
            self.output.append(ir.Assign(pack, self.as_pack(stmt.value), span=stmt.span))
        else:
            self.for_each_lane((self.set_element(pack, self.in_lane(stmt.value), stmt),))

    def branch(self, stmt: ir.If) -> None:
        condition, mask = stmt.condition, self.mask
        if self.lanes.is_uniform(condition):
            self.output.append(map_bodies(stmt, lambda branch: self.body(branch, mask)))
            return
        gains = any(self.gains(branch) for branch in (stmt.then, stmt.otherwise))
        always = None if mask else self.in_all_lanes(condition)
        if always is None or not gains:
            return self.masked(stmt) if gains else self.lane_by_lane(stmt, self.in_lane(condition))
        with self.scope(None) as ragged:
            # Eight copies of a loop, one after another, would hold up the whole warp.
            self.masked(stmt) if contains(stmt, ir.Loop) else self.lane_by_lane(stmt)
        result = tuple(ragged)
        never = self.in_all_lanes(ir.negation(condition)) if code_of(stmt.otherwise) else None
        for test, branch in ((never, stmt.otherwise), (always, stmt.then)):
            if test is not None and test != ir.FALSE:
                result = (ir.If(test, self.body(branch, None), result, span=stmt.span),)
        self.output += result

    def gains(self, body: Body) -> bool:
        """Whether anything in `body` is better done for all lanes at once."""
        return any(
            (isinstance(node, ir.Load | ir.Store) and self.is_contiguous(node))
            or (isinstance(node, ir.Call) and is_narrow(node.type))
            for node in walk(body)
        )

    def masked(self, stmt: ir.If) -> None:
        taken = self.in_lane(stmt.condition)
        masks, updates = [], []
        for name, branch in (("taken", stmt.then), ("not_taken", stmt.otherwise)):
            if name == "taken" or code_of(branch):
                mask = Symbol(name, self.pack_of(BOOL))
                self.output.append(ir.Declare(mask))
                updates.append(
                    self.set_element(
                        mask, ir.conjunction(self.element(self.mask), taken) if self.mask else taken
                    )
                )
                masks.append((mask, branch))
                taken = ir.negation(self.element(mask))
        self.for_each_lane(tuple(updates), masked=False)
        for mask, branch in masks:
            self.output.append(
                ir.If(self.helper("any", BOOL, ir.read(mask)), self.body(branch, mask), span=stmt.span)
            )
            self.forget(branch)

    def loop(self, loop: ir.Loop) -> None:
        diverges = self.lanes.diverges(loop)
        test: Expr | None = loop.condition
        if diverges:
            together = self.mask is None and loop.tests_first and self.gains(loop.body)
            breaks = contains(loop.body, ir.Break, into_loops=False)
            test = self.in_all_lanes(loop.condition) if together and not breaks else None
        if test is None or test == ir.FALSE:
            self.remark(loop, "threads leave the loop at different times")
            return self.lane_by_lane(loop)
        with self.scope(self.mask) as output:
            for stmt in loop.start:
                self.statement(stmt)
            start = tuple(output)
            output.clear()
            self.forget(loop)
            body, step = self.body(loop.body, self.mask), self.body(loop.step, self.mask)
            if not ir.fits_loop_header(step):
                hides = {symbol.name for symbol in declared(body)} & {symbol.name for symbol in reads(step)}
                body, step = ((ir.Block(body),) if hides else body) + step, ()
            in_header = ir.fits_loop_header(start) and not diverges
            output.append(
                replace(loop, start=start if in_header else (), condition=test, body=body, step=step)
            )
            if diverges:  # The lanes that have more to do finish one by one.
                self.lane_by_lane(replace(loop, start=()))
        result = (*(() if in_header else start), *output)
        self.output += [ir.Block(result)] if declared(loop.start) and not in_header else result

    def lane_by_lane(self, stmt: Stmt, condition: Expr | None = None) -> None:
        """`condition` is that of an `if`, already worked out for the lane."""
        outer = sorted((reads(stmt) | assigned(stmt)) - set(declared(stmt)), key=lambda symbol: symbol.name)
        changing, live = assigned(stmt), self.lanes.live.before.get(id(stmt), set(outer))
        values: dict[Symbol, Expr | Symbol] = {}
        copies: list[Stmt] = []
        for symbol in outer:
            if symbol in self.packs or symbol not in changing:
                values[symbol] = self.variable_in_lane(symbol)
            elif symbol in live:  # Each lane starts from the value that it had.
                values[symbol] = copy = replace(
                    symbol, name=f"{symbol.name}_lane", space="local", authored=False
                )
                copies.append(ir.Declare(copy, self.variable_in_lane(symbol)))
        rename = substitution({symbol: value for symbol, value in values.items() if value != ir.read(symbol)})

        def rule(node: Node) -> Node:
            if isinstance(node, ir.Assign) and node.symbol in outer and node.symbol in self.packs:
                return self.set_element(self.packs[node.symbol], node.value, node)
            return rename(node)

        (single,) = rewrite_body((stmt,), rule)
        if isinstance(single, ir.If) and condition:
            single = replace(single, condition=condition)
        uses_packs = self.mask is not None or any(isinstance(symbol.type, Pack) for symbol in reads(single))
        self.for_each_lane((*copies, single), unrolled=uses_packs)


def _fused(body: Body, lane: Symbol) -> Body:
    """Joins loops over the lanes that have only comments and bare declarations between them."""

    def is_over_lanes(stmt: Stmt) -> bool:
        return isinstance(stmt, ir.Loop) and declared(stmt.start) == [lane] and stmt.pragma == "unroll"

    def is_inert(stmt: Stmt) -> bool:
        is_bare = isinstance(stmt, ir.Declare) and isinstance(stmt.symbol.type, Pack) and not reads(stmt)
        return isinstance(stmt, ir.Comment) or is_bare

    result: list[Stmt] = []
    for stmt in (map_bodies(stmt, lambda inner: _fused(inner, lane)) for stmt in body):
        last = next((k for k in reversed(range(len(result))) if not is_inert(result[k])), None)
        previous = result[last] if last is not None else stmt
        if last is not None and isinstance(previous, ir.Loop) and is_over_lanes(previous):
            between = result[last + 1 :]
            captures = {symbol.name for symbol in declared(between)} & {
                symbol.name for symbol in reads(previous)
            }
            if (
                isinstance(stmt, ir.Loop)
                and is_over_lanes(stmt)
                and not captures
                and not declared(previous.body)
            ):
                comments = tuple(find(between, ir.Comment))
                result[last:] = [
                    *code_of(tuple(between)),
                    replace(stmt, body=_merged(previous.body, comments, stmt.body)),
                ]
                continue
            if isinstance(stmt, ir.Comment) and stmt.trailing and not between:
                result[last] = replace(previous, body=(*previous.body, stmt))
                continue
        result.append(stmt)
    return tuple(result)


def _merged(first: Body, comments: Body, second: Body) -> Body:
    """Two statements under one mask share its test."""
    match first, second:
        case [ir.If(ir.Load(ir.Read(mask)) as test, then, ())], [ir.If(other, more, ())] if test == other:
            is_set = any(store.base == ir.read(mask) for store in find(then, ir.Store))
            if isinstance(mask.type, Pack) and not is_set and not declared(then):
                return (ir.If(test, then + comments + more),)
    return first + comments + second
