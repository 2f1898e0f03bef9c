"""Keeps in registers what one loop over a row leaves for another.

    for (j...) total += expf(x[j] - most);               for (j...) total += held = expf(x_value - most);
    for (j...) y[j] = expf(x[j] - most) / total;    ->   for (j...) y_value = held / total;

The loops have one range, and a member takes the same iterations of each. An element is loaded once if all
that may change it goes through its variable, and a value is worked out once if all that it reads is the same.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from halfconv.analysis.buffers import Buffers, is_address
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    defined,
    map_bodies,
    map_operands,
    operands,
    reads,
    rewrite,
    substitution,
    walk,
)
from halfconv.ir.types import bits_of, is_floating
from halfconv.passes.elementwise import is_product
from halfconv.passes.memory.walks.pairs import Pairs
from halfconv.passes.memory.walks.rows import Place, Row, Step, Walk, step_of
from halfconv.passes.streams import without_unread
from halfconv.plan import Plan

SHORT, LONG = 1024, 2048  # Elements of a row.
MOST_REGISTERS, MOST_TURNS = 64, 8


@dataclass(frozen=True)
class Held:
    steps: Mapping[int, Step]  # By the `id` of each loop.
    variables: tuple[Symbol, ...]  # Those that several steps use.
    length: int  # Of the longest row that it takes.


def held(span: Body, walks: Sequence[Walk], buffers: Buffers, plan: Plan) -> list[Held]:
    """What to keep of short rows, and of longer ones. `span` has the loops, and no jump."""
    steps = _sharing_rows(span, walks, buffers)
    short = _fitting(_Values(steps, plan).reused(span), SHORT) or _fitting(steps, SHORT)
    long = _fitting(steps, LONG) if walks[0].width * ir.WARP * MOST_TURNS >= LONG else None
    return [one for one in (short, long) if one]


def _fitting(steps: Sequence[Step], length: int) -> Held | None:
    uses = [{*step.loads, *step.stores} | reads(step.body) | assigned(step.body) for step in steps]
    own = {one for step in steps for one in (*step.elements, *assigned(step.body) - defined(step.walk.loop))}
    between = [set().union(*uses[:at]) & set().union(*uses[at:]) & own for at in range(1, len(uses))]
    bits = max(sum(bits_of(one.type) for one in live) for live in between)
    if not 0 < bits * length <= MOST_REGISTERS * 32 * ir.WARP:
        return None
    kept, named = set().union(*between), (node for step in steps for node in walk(step.body))
    order = (node.symbol for node in named if isinstance(node, ir.Read | ir.Assign))
    variables = tuple(dict.fromkeys(one for one in order if one in kept))
    return Held({id(step.walk.loop): step for step in steps}, variables, length)


def _sharing_rows(span: Body, walks: Sequence[Walk], buffers: Buffers) -> list[Step]:
    rows = [row for one in walks for row in one.rows]
    alike = {row.place: [other for other in rows if other.place == row.place] for row in rows}
    alike = {place: same for place, same in alike.items() if _is_undisturbed(same, span, buffers)}
    variables: dict[Place, Symbol] = {place: same[0].variable() for place, same in alike.items()}

    def is_first(row: Row) -> bool:
        return row is alike.get(row.place, [row])[0]

    def is_last(row: Row) -> bool:
        return row is [one for one in alike.get(row.place, [row]) if one.is_stored][-1]

    steps = [
        step_of(one, {row: variables.get(row.place) or row.variable() for row in one.rows}) for one in walks
    ]
    return [
        replace(
            step,
            loads={symbol: row for symbol, row in step.loads.items() if is_first(row)},
            stores={symbol: row for symbol, row in step.stores.items() if is_last(row)},
        )
        for step in steps
    ]


def _is_undisturbed(rows: Sequence[Row], span: Body, buffers: Buffers) -> bool:
    """Whether no other access could tell that these are made early, or late."""
    own, buffer = {id(node) for row in rows for node in row.nodes}, rows[0].buffer
    is_stored = any(row.is_stored for row in rows)
    for node in walk(span):
        if isinstance(node, ir.Load | ir.Store | ir.Atomic | ir.Foreign) and id(node) not in own:
            others = (other for other in buffers.reached_by(node) if other.space != "local")
            meets = any(other is buffer or not (other.restrict or buffer.restrict) for other in others)
            if meets and (is_stored or isinstance(node, ir.Store | ir.Atomic)):
                return False
    return True


class _Values:
    """Finds the values that a step works out although an earlier one has."""

    def __init__(self, steps: Sequence[Step], plan: Plan) -> None:
        self.steps, self.plan = steps, plan
        self.elements = {one for step in steps for one in step.elements}
        self.available: dict[Expr, Expr] = {}  # By what it is in terms of elements, where it is first found.
        self.sources: dict[int, Symbol] = {}  # By `id`, like `copies`.
        self.copies: dict[int, Symbol] = {}
        self.twins: dict[int, int] = {}  # Where the same step has it earlier.

    def reused(self, span: Body) -> list[Step]:
        of_loop = {id(step.walk.loop): step for step in self.steps}
        for stmt in span:
            self.forget(defined(stmt))
            if id(stmt) in of_loop:
                self.visit(of_loop[id(stmt)])
        return [replace(step, body=without_unread(tuple(self.rewritten(step.body)))) for step in self.steps]

    def forget(self, symbols: set[Symbol]) -> None:
        self.available = {key: node for key, node in self.available.items() if not reads(key) & symbols}

    def visit(self, step: Step) -> None:
        known: dict[Symbol, Expr] = {}
        own, changing, earlier = (
            defined(step.walk.loop) | defined(step.body),
            assigned(step.body),
            self.available,
        )
        own -= self.elements
        found: dict[Expr, Expr] = {}

        def look(expr: Expr, is_sure: bool) -> None:
            key = rewrite(expr, substitution(known))
            if (
                _is_worth_holding(expr)
                and _is_pure(key)
                and not reads(key) & own
                and reads(key) & self.elements
            ):
                if source := earlier.get(key):
                    name = min(one.name for one in reads(key) & self.elements).removesuffix("_value")
                    name += "_float" if isinstance(source, ir.Convert) else "_term"
                    self.copies[id(expr)] = self.sources.setdefault(id(source), Symbol(name, expr.type))
                    return
                if key in found:
                    self.twins[id(expr)] = id(found[key])
                elif is_sure:
                    found[key] = expr
            for position, operand in enumerate(operands(expr)):
                look(operand, is_sure and not (position and ir.short_circuits(expr)))

        pairs = Pairs(step.walk.folds, step.walk.width, self.plan)
        for stmt in step.body:
            if paired := pairs.of(stmt):  # Its conversions to float are never made.
                for operand in paired.operands:
                    look(operand, True)
                continue
            for operand in operands(stmt):
                look(operand, True)
            stale = assigned(stmt)
            earlier, found = (
                {k: v for k, v in one.items() if not reads(k) & stale} for one in (earlier, found)
            )
            known = {symbol: value for symbol, value in known.items() if not reads(value) & stale}
            for inner in list(walk(stmt))[1:]:
                for operand in operands(inner) if isinstance(inner, Stmt) else ():
                    look(operand, False)
            if isinstance(stmt, ir.Declare) and stmt.value and stmt.symbol not in changing:
                known[stmt.symbol] = rewrite(stmt.value, substitution(known))
        self.available = found | earlier

    def rewritten(self, body: Body) -> Iterator[Stmt]:
        before: list[Stmt] = []

        def expression(expr: Expr) -> Expr:
            if variable := self.copies.get(id(expr)) or self.sources.get(self.twins.get(id(expr), 0)):
                return ir.read(variable)
            new = map_operands(expr, expression)
            if id(expr) not in self.sources:
                return new
            before.append(ir.Assign(self.sources[id(expr)], new))
            return ir.read(self.sources[id(expr)])

        for stmt in body:
            new = map_bodies(map_operands(stmt, expression), lambda inner: tuple(self.rewritten(inner)))
            yield from (*before, new)
            before.clear()


def _is_worth_holding(expr: Expr) -> bool:
    """A product is not: a compiler may fuse it with the sum that it stands in."""
    is_work = bool(operands(expr)) and not is_product(expr)
    return is_work and is_floating(expr.type) and bits_of(expr.type) <= 32


def _is_pure(expr: Expr) -> bool:
    return not any(
        isinstance(node, ir.Load) or (isinstance(node, Expr) and is_address(node)) for node in walk(expr)
    )
