"""Undoes an author's reductions: one serial thread takes the place of each block or warp.

    for (c = threadIdx.x; c < n; c += blockDim.x)
      sum += x[c];                                            for (c = 0; c < n; c++)
    partial[threadIdx.x] = sum;                       ->        sum += x[c];
    ... a tree, or shuffles ...                               y[row] = sum;
    if (threadIdx.x == 0) y[row] = partial[0];

No spelling of a tree is known here. `lockstep.py` runs the team for each size that it may have, following
which threads' results every variable and cell holds, and the launcher tests for the sizes that were proved.
A float sum adds its terms in another order.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from itertools import product

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.liveness import Liveness
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of, without_continues, without_returns
from halfconv.ir.nodes import Body, Expr, Function, Symbol, binary, coordinate
from halfconv.ir.traverse import (
    assigned,
    copied_body,
    declared,
    find,
    map_bodies,
    reads,
    rewrite_body,
    substitution,
    without_variables,
)
from halfconv.passes.inline import inline_calls
from halfconv.passes.lifting.cells import with_cells_in_variables
from halfconv.passes.lifting.folds import MemberLoops
from halfconv.passes.lifting.lifted import Lifted
from halfconv.passes.lifting.lockstep import Lockstep
from halfconv.passes.lifting.members import as_threads, trimmed
from halfconv.passes.lifting.shares import Share
from halfconv.passes.lifting.teams import Team, keeps_value, teams_of
from halfconv.passes.lifting.values import NOT_A_REDUCTION
from halfconv.passes.memory.geometry import Declined, wide
from halfconv.passes.memory.positions import position_along
from halfconv.passes.memory.tiles.forms import simpler

USUAL_BLOCK = 256
_BLOCK_SIZE = wide(coordinate("blockDim"))


def without_reductions(function: Function) -> Lifted:
    """Raises Declined."""
    _check(function)
    try:
        return _of_any_team(function)
    except Declined:
        if not any(call.function and len(call.arguments) == 2 for call in find(function.body, ir.Call)):
            raise
    return _of_any_team(inline_calls(function))  # The operator may be a function of the author's.


def _check(function: Function) -> None:
    body, buffers = function.body, Buffers(function)
    if any(one.space == "shared" for one in function.parameters):
        raise Declined("its threads work together in memory that the host provides")
    if any(one.effects != "none" for one in find(body, ir.Foreign)):
        raise Declined("it holds code that may depend on which thread runs it")
    is_watched = any(one.space != "shared" for one in buffers.volatile)
    sets_module = any(one.space == "module" for one in assigned(body))
    if is_watched or sets_module or any(one.symbol for one in find(body, ir.Atomic)):
        raise Declined("its threads may be waiting for each other")
    if any(one.space == "shared" for one in buffers.escaped):
        raise Declined("it keeps more than partial results in shared memory")


def _of_any_team(function: Function) -> Lifted:
    body = with_cells_in_variables(without_continues(without_returns(function.body)), Buffers(function))
    reason = Declined(NOT_A_REDUCTION)
    for team in teams_of(replace(function, body=body)):
        try:
            return _lifted(
                replace(team, function=replace(team.function, body=copied_body(team.function.body)))
            )
        except Declined as cause:
            reason = cause
    raise reason


def _lifted(team: Team) -> Lifted:
    function, loops = team.function, MemberLoops(team.lane, team.size)
    buffers, live = Buffers(function), Liveness(function.body)
    proofs, names, reasons = defaultdict(list), dict[object, Symbol](), []
    proved = set[int]()
    for size in team.sizes:
        if size % 3 == 0 and size > 3 * ir.WARP and size // 2 not in proved:
            continue  # Most trees need a power of two.
        run = Lockstep(team, size, buffers, loops, live)
        try:
            run.run(function.body, run.everyone)
        except Declined as reason:
            reasons.append(reason)
            continue
        if not any(isinstance(source, Share) for source in run.sources.listed):
            raise Declined("its threads meet, and reduce nothing")
        proved.add(size)
        body = _tidied(tuple(run.serial))
        proofs[_canonical(body, names)].append((run, body))
    if not proofs:
        raise reasons[0]

    def merit(runs: list[tuple[Lockstep, Body]]) -> tuple[int, int, bool]:
        """Threads that must take turns were probably not meant for that size."""
        turns = sum(1 for loop in find(runs[0][1], ir.Loop) if loops.counter_of(loop))
        return -turns, len(runs), any(run.size == USUAL_BLOCK for run, _ in runs)

    best = max(proofs.values(), key=merit)
    runs, body = [run for run, _ in best], best[0][1]
    named = sorted({one for run in runs for one in run.rests_on}, key=lambda one: one.name or "")
    tests = (*team.tests, *map(keeps_value, named), *_size_tests([run.size for run in runs]) * team.is_block)
    lifted = Lifted(
        replace(function, body=body),
        f"its {'block' if team.is_block else 'warp'}'s reduction",
        tests,
        team.launch,
        (_BLOCK_SIZE,) * team.is_block,
        any(run.reorders for run in runs),
        _apart({one for run in runs for one in run.reloaded}, buffers, function),
    )
    if team.is_block and (threads := as_threads(lifted, loops)):
        loaded = {buffer for load in find(body, ir.Load) for buffer in buffers.of(load.base)}
        return _finished(replace(threads, apart=_apart(loaded, buffers, function)))
    return _finished(trimmed(_by_position(lifted) if team.is_block else lifted, loops))


def _apart(reloaded: set[Symbol], buffers: Buffers, function: Function) -> tuple[tuple[str, str], ...]:
    """What is read later than it was must not have changed."""
    written = {one for one in buffers.written if one.space not in ("shared", "local")}
    reloaded = {one for one in reloaded if one.space not in ("local", "table") and not one.is_constant}
    pairs = [pair for pair in product(reloaded, written) if not (pair[0].space == "module" and pair[0].const)]
    if any(one is other or not {one, other} <= set(function.parameters) for one, other in pairs):
        raise Declined("it overwrites what its threads hold across a reduction")
    return tuple(sorted((one.name, other.name) for one, other in pairs))


def _size_tests(sizes: list[int]) -> tuple[Expr, ...]:
    least, most, multiple = min(sizes), max(sizes), math.lcm(*sizes)
    between = [size for size in range(least, most + 1, ir.WARP) if multiple % size == 0]
    if len(sizes) < 3 or sorted(sizes) != between:
        choices: list[Expr] = [binary("==", _BLOCK_SIZE, wide(size)) for size in sorted(sizes)]
        return (reduce(lambda one, other: binary("||", one, other), choices),)

    def divides(one: Expr, other: Expr) -> Expr:
        return binary("==", binary("%", other, one), wide(0))

    tests = binary(">=", _BLOCK_SIZE, wide(least)), divides(_BLOCK_SIZE, wide(multiple))
    if multiple & multiple - 1 == 0:
        return tests
    return *tests, binary("<=", _BLOCK_SIZE, wide(most)), divides(wide(ir.WARP), _BLOCK_SIZE)


def _by_position(lifted: Lifted) -> Lifted:
    """In blocks of one, a loop that strides by the grid's blocks strides by its threads."""
    body = lifted.function.body
    if coordinate("gridDim") not in find(body, ir.Coordinate):
        return lifted
    values: dict[ir.Node, Expr] = {
        coordinate("blockIdx"): position_along("x"),
        coordinate("gridDim"): binary("*", coordinate("gridDim"), coordinate("blockDim")),
    }
    body = rewrite_body(body, lambda one: values.get(one, one) if isinstance(one, ir.Coordinate) else one)
    return replace(lifted, function=replace(lifted.function, body=body))


def _finished(lifted: Lifted) -> Lifted:
    function = lifted.function
    body = copied_body(_tidied(rewrite_body(function.body, simpler)))
    if lifted.arguments and function.parameters[-1] not in reads(body):
        function, lifted = (
            replace(function, parameters=function.parameters[:-1]),
            replace(lifted, arguments=()),
        )
    return replace(lifted, function=replace(function, body=body))


def _tidied(body: Body) -> Body:
    """Less the variables that nothing reads, and the branches that this leaves empty."""

    def pruned(body: Body) -> Body:
        inner = (map_bodies(stmt, pruned) for stmt in body)
        return tuple(one for one in inner if not isinstance(one, ir.If) or code_of(one.then + one.otherwise))

    while unread := set(declared(body := pruned(body))) - reads(body):
        body = without_variables(body, unread)
    return body


def _canonical(body: Body, names: dict[object, Symbol]) -> Body:
    """Equal for programs that differ only in the identity of their variables, and in comments."""

    def bare(body: Body) -> Body:
        return tuple(map_bodies(stmt, bare) for stmt in code_of(body))

    renamed = {
        symbol: names.setdefault((position, symbol.type), replace(symbol))
        for position, symbol in enumerate(declared(body))
    }
    return rewrite_body(bare(body), substitution(renamed))
