"""Takes a kernel that only adds to totals for a sum of independent terms, one at each position.

float sum = 0;
for (i = at; i < n; i += threads) sum += x[i];        ->        for each `at` below n: sum += x[at];
atomicAdd(total, sum / n);                                      and once: atomicAdd(total, sum / n);
"""

from dataclasses import dataclass, replace

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.inductions import steps_of
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of, without_returns
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol, binary, converted, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    find,
    reads,
    rewrite_body,
    substitution,
    walk,
    without_variables,
)
from halfconv.ir.types import Scalar, is_index, is_narrow
from halfconv.passes.lifting.folds import fold_in, proportional_to, updated
from halfconv.passes.lifting.shares import constant_of
from halfconv.passes.memory.geometry import MOST_POSITIONS, Declined, threads_along, wide
from halfconv.passes.memory.positions import Positions
from halfconv.passes.memory.tiles.counts import at_launcher
from halfconv.passes.memory.tiles.forms import MOST_NODES, bound, is_total, is_wide, unconverted

_NOT_A_SUM = "its threads do more than add to totals"


@dataclass(frozen=True)
class Total:
    sum: Symbol  # It starts at zero.
    update: ir.Atomic  # Over `sum` and parameters.
    is_sure: bool  # Whether every launch makes it.


@dataclass(frozen=True)
class Terms:
    body: Body  # It adds the terms at `at` to the sums.
    at: Symbol
    totals: tuple[Total, ...]
    count: Expr  # Of positions, as a launcher works it out.
    tests: tuple[Expr, ...]
    given: set[Symbol]  # The parameters that keep their values.


def terms_of(positions: Positions) -> Terms:
    """Raises Declined."""
    function = positions.function
    _check(positions)
    at, threads = positions.at["x"], positions.threads["x"]
    given = set(function.parameters)
    body, totals = _with_sums_hoisted(_spelt_out(without_returns(function.body)), given)
    count, tests = threads_along("x"), list[Expr]()
    if contains(body, ir.Loop):
        body, end = _one_iteration(body, at, threads, {one.sum for one in totals})
        launched = at_launcher(end, given - set(function.parameters[-len(positions.arguments) :]))
        if launched is None:
            raise Declined("the launch does not tell how many terms it adds")
        count, tests = (
            launched,
            [binary(">=", launched, wide(0)), binary("<=", launched, wide(MOST_POSITIONS))],
        )
    sums: dict[tuple[Expr, Expr], Total] = {}

    def rule(node: Node) -> Node:
        if not isinstance(node, ir.Atomic):
            return node
        if not _is_fixed((node.base, node.index), given):
            raise Declined("its threads add to different elements")
        (term,) = node.arguments
        fresh = Symbol("sum", term.type)
        total = Total(fresh, replace(node, arguments=(read(fresh),)), False)
        return updated(sums.setdefault((node.base, node.index), total).sum, "+", term)

    body = _spelt_out(rewrite_body(body, rule))
    tests.append(binary("<=", threads_along("x"), wide(MOST_POSITIONS)))
    return Terms(body, at, (*totals, *sums.values()), count, (*positions.tests, *tests), given)


def _check(positions: Positions) -> None:
    function, body = positions.function, positions.function.body
    atomics = list(find(body, ir.Atomic))
    if not atomics or list(positions.at) != ["x"] or any(one.name != "atomicAdd" for one in atomics):
        raise Declined("it is not a sum over a line of threads")
    if contains(body, ir.Store, ir.Report, ir.Foreign) or any(one.space != "local" for one in assigned(body)):
        raise Declined(_NOT_A_SUM)
    types = (one.arguments[0].type for one in atomics)
    if not all(isinstance(one, Scalar) and not is_narrow(one) for one in types):
        raise Declined("its total is not a float or an integer")
    buffers = Buffers(function)
    loaded = {buffer for one in find(body, ir.Load) for buffer in buffers.of(one.base)}
    if any(
        one is other or not (one.restrict or other.restrict) for one in loaded for other in buffers.written
    ):
        raise Declined("its total may be among its terms")


def _spelt_out(body: Body) -> Body:
    """With no variable for an index that never changes."""
    changing, values = assigned(body), dict[Symbol, Expr]()
    for stmt in find(body, ir.Declare):
        if stmt.value and is_index(stmt.symbol.type) and not ({stmt.symbol} | reads(stmt.value)) & changing:
            value = bound(stmt.value, values)
            if is_total(value) and sum(1 for _ in walk(value)) <= MOST_NODES:
                values[stmt.symbol] = value
    return rewrite_body(without_variables(body, set(values)), substitution(values))


def _is_fixed(exprs: tuple[Expr, ...], given: set[Symbol]) -> bool:
    return not contains(exprs, ir.Load) and all(one in given or one.space == "module" for one in reads(exprs))


def _with_sums_hoisted(body: Body, given: set[Symbol]) -> tuple[Body, list[Total]]:
    """Less each variable that starts at zero, gathers terms, and is added to a total in the end."""
    totals = []
    for stmt in code_of(body):
        if not isinstance(stmt, ir.Atomic) or not (symbol := proportional_to(stmt.arguments[0])):
            continue
        starts = [one for one in body if isinstance(one, ir.Declare) and one.symbol is symbol]
        if not starts or constant_of(starts[0].value) != 0:
            continue
        place = next(place for place, one in enumerate(body) if one is stmt)
        fold, later = fold_in(body[:place], symbol), body[place + 1 :]
        is_last = symbol not in reads(later) | assigned(later) | reads((stmt.base, stmt.index))
        if (
            fold
            and fold.op == "+"
            and is_last
            and _is_fixed((stmt.base, stmt.index, *stmt.arguments), given | {symbol})
        ):
            totals.append(Total(symbol, stmt, True))
            body = tuple(one for one in body if one is not stmt and one is not starts[0])
    return body, totals


def _one_iteration(body: Body, at: Symbol, threads: Symbol, sums: set[Symbol]) -> tuple[Body, Expr]:
    """Of a loop that strides by the grid and is all that a thread does. With its end."""
    *before, loop = code_of(body)
    if not isinstance(loop, ir.Loop) or not loop.tests_first or contains(loop.body, ir.Loop):
        raise Declined("each of its threads has a loop of its own")
    *inner, step = *code_of(loop.body), *loop.step
    match loop.condition, step:
        case ir.Binary("<", left, end), ir.Assign(counter) if unconverted(left) == read(counter):
            stride = steps_of(loop).get(counter)
        case _:
            raise Declined(_NOT_A_SUM)
    setup = (*before, *loop.start)
    starts = [one for one in setup if isinstance(one, ir.Declare | ir.Assign) and one.symbol is counter]
    others: list[Stmt] = [one for one in setup if not any(one is start for start in starts)]
    first = starts[-1].value if starts else None
    strides_by_grid = (
        first and stride and (unconverted(first), unconverted(stride)) == (read(at), read(threads))
    )
    is_carried = assigned(inner) - set(declared(inner)) - sums
    is_plain = all(isinstance(one, ir.Declare) for one in others) and is_wide(read(counter))
    if (
        not strides_by_grid
        or not is_plain
        or is_carried
        or {at, counter} & reads(others)
        or at in reads(inner)
    ):
        raise Declined(_NOT_A_SUM)
    if contains(inner, ir.Break, ir.Continue):
        raise Declined(_NOT_A_SUM)
    own = rewrite_body(tuple(inner), substitution({counter: converted(read(at), counter.type)}))
    return (*others, *own), end
