"""Puts the loops over a team's members in the forms that mappings take."""

from dataclasses import replace

from halfconv.analysis.polynomial import local_form
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol, binary, converted, coordinate, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    find,
    map_bodies,
    reads,
    rewrite_body,
    substitution,
)
from halfconv.ir.types import INT
from halfconv.passes.lifting.folds import MemberLoops, combination, fold_in, proportional_to
from halfconv.passes.lifting.lifted import Lifted
from halfconv.passes.lifting.shares import constant_of, is_constant
from halfconv.passes.memory.geometry import MOST_POSITIONS, threads_along, wide
from halfconv.passes.memory.tiles.counts import at_launcher
from halfconv.passes.memory.tiles.forms import lesser, simpler, simplified


def as_threads(lifted: Lifted, loops: MemberLoops) -> Lifted | None:
    """The author's threads again, if a block only adds its sums to totals. Each then adds its own part.

    sum = 0;                                               sum = 0;
    for (thread = 0; thread < size; thread++)      ->      sum += x[first + threadIdx.x];
      sum += x[first + thread];                            atomicAdd(total, sum);
    atomicAdd(total, sum);
    """
    function, sums, body = lifted.function, set[Symbol](), list[Stmt]()
    zeros = set[Symbol]()
    for stmt in function.body:
        match stmt:
            case ir.Comment():
                body.append(stmt)
            case ir.Loop() if counter := loops.counter_of(stmt):
                outputs = assigned(stmt.body) - set(declared(stmt.body))
                folds = [fold_in(stmt, one) for one in outputs]
                if not outputs <= zeros or not all(one and one.op == "+" for one in folds):
                    return None
                if reads(stmt) & sums - outputs or contains(stmt, ir.Store, ir.Atomic, ir.Report):
                    return None
                sums |= outputs
                thread = converted(coordinate("threadIdx"), INT)
                body += rewrite_body(stmt.body, substitution({counter: thread}))
            case ir.Declare(symbol, value) | ir.Assign(symbol, value) if not ({symbol} | reads(stmt)) & sums:
                zeros = zeros | {symbol} if constant_of(value) == 0 else zeros - {symbol}
                body.append(stmt)
            case ir.Atomic("atomicAdd", base, index, (value,)) if not reads((base, index)) & sums:
                if proportional_to(value) not in sums or len(reads(value) & sums) > 1:
                    return None
                body.append(stmt)
            case _:
                return None
    atomics = list(find(body, ir.Atomic))
    if not atomics or any(contains((one.base, one.index), ir.Load) for one in atomics):
        return None
    *parameters, size = function.parameters
    own = rewrite_body(rewrite_body(tuple(body), substitution({size: coordinate("blockDim")})), simpler)
    function = replace(function, parameters=tuple(parameters), body=own)
    return replace(lifted, function=function, launch={}, arguments=())


def trimmed(lifted: Lifted, loops: MemberLoops) -> Lifted:
    """Where a team has a thread for each element of its row, the loop ends with the row.

    for (thread = 0; thread < size; thread++)      ->      for (thread = 0; thread < n; thread++)
      sum += thread < n ? x[thread] : 0;                     sum += x[thread];
    """
    function, tests = lifted.function, dict[Expr, None]()
    given = set(function.parameters) - assigned(function.body) - reads(loops.size)
    size = lifted.arguments[0] if lifted.arguments else wide(loops.size)
    first = binary("*", coordinate("blockIdx"), loops.size)

    def statement(stmt: Stmt) -> Body:
        counter = loops.counter_of(stmt)
        test = _guard(stmt.body) if counter and isinstance(stmt, ir.Loop) else None
        count = at_launcher(test.right, given) if test else None
        if not isinstance(stmt, ir.Loop) or not counter or not test or not count:
            return (map_bodies(stmt, statements),)
        end, before = simplified(converted(test.right, INT)), list[Stmt]()
        start = local_form(test.left) - local_form(read(counter))
        if not start.terms:
            limits = [binary("<=", count, size)]
        elif lifted.arguments and start == local_form(first):  # The row is the block's part of the grid.
            limits = [binary("<=", one, wide(MOST_POSITIONS)) for one in (count, threads_along("x"))]
            left, length = Symbol("left", INT, const=True), Symbol("length", INT, const=True)
            before.append(ir.Declare(left, binary("-", end, converted(first, INT))))
            before.append(ir.Declare(length, lesser(read(left), converted(loops.size, INT))))
            end = read(length)
        else:
            return (stmt,)
        tests.update(dict.fromkeys((binary(">=", count, wide(0)), *limits)))
        return *before, replace(
            stmt, condition=binary("<", read(counter), end), body=_assuming(stmt.body, test)
        )

    def statements(body: Body) -> Body:
        return tuple(part for stmt in body for part in statement(stmt))

    body = statements(function.body)
    return replace(lifted, function=replace(function, body=body), tests=(*lifted.tests, *tests))


def _guard(body: Body) -> ir.Binary | None:
    """The `a < b` without which a member changes nothing."""
    match code_of(body):
        case [ir.If(ir.Binary("<") as test, _, ())]:
            return test
        case [ir.Assign(symbol, value)] if (form := combination(value)) and form.left == read(symbol):
            match form.right:
                # A maximum of the members' own values starts from the last one's, which is then the padding.
                case ir.Select(ir.Binary("<") as test, _, padding) if is_constant(padding):
                    return test if form.op != "+" or constant_of(padding) == 0 else None
    return None


def _assuming(body: Body, test: Expr) -> Body:
    def rule(node: Node) -> Node:
        return node.chosen if isinstance(node, ir.Select) and node.condition == test else node

    (stmt,) = code_of(rewrite_body(body, rule))
    return stmt.then if isinstance(stmt, ir.If) else (stmt,)
