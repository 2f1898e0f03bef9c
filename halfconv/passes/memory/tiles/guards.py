"""Takes statements out of a branch, so that barriers can stand between them.

if (i < n) {                     float sum = 0;
  float sum = 0, a = x[i];       float a = 0;
  ...                       ->   if (active) a = x[i];
}                                ...
"""

from collections.abc import Set
from dataclasses import replace

from halfconv.analysis.liveness import Liveness
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, converted, number
from halfconv.ir.traverse import (
    changed,
    copied,
    defined,
    find,
    map_bodies,
    operands,
    reads,
    rewrite,
    substitution,
    without_variables,
)
from halfconv.ir.types import BOOL, FLOAT, Pointer, Scalar, is_index, is_narrow
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.tiles.forms import is_total
from halfconv.passes.memory.tiles.layouts import when


def guarded(run: Body, guard: Expr, used_later: Set[Symbol], mutable: dict[Symbol, Symbol]) -> Body:
    """A variable that is `used_later` is declared outside the guard. `mutable` gains it, less `const`."""
    if guard == ir.TRUE:
        return run
    ahead: list[Stmt] = []
    inside: list[Stmt] = []
    needed = set(used_later)
    for stmt in reversed(run):
        if isinstance(stmt, ir.Declare) and stmt.symbol in needed and is_total(operands(stmt)):
            needed |= reads(stmt)
    last = ahead
    for stmt in run:
        if isinstance(stmt, ir.Comment):
            (last if stmt.trailing or not inside else inside).append(stmt)
        elif isinstance(stmt, ir.Declare) and is_total(operands(stmt)) and not reads(stmt) & defined(inside):
            last = ahead if stmt.symbol in needed or not inside else inside
            last.append(stmt if stmt.value or stmt.symbol not in needed else _cleared(stmt))
        elif isinstance(stmt, ir.Declare) and stmt.symbol in used_later:
            ahead.append(_without_value(stmt, mutable))
            (last := inside).append(ir.Assign(stmt.symbol, _unhinted(stmt.value), span=stmt.span))
        else:
            (last := inside).append(stmt)
    end = len(inside)
    while end and isinstance(remark := inside[end - 1], ir.Comment) and not remark.trailing:
        end -= 1  # It speaks of what comes next.
    return *ahead, *when(copied(guard), tuple(inside[:end])), *inside[end:]


def _without_value(stmt: ir.Declare, mutable: dict[Symbol, Symbol]) -> ir.Declare:
    symbol = stmt.symbol
    if not isinstance(symbol.type, Scalar | Pointer):
        raise Declined(f"{symbol.name} would have to be declared before its value is known")
    mutable[symbol] = replace(symbol, const=False)
    return _cleared(stmt)


def _cleared(stmt: ir.Declare) -> ir.Declare:
    """Threads outside the guard may come to read it."""
    type_ = stmt.symbol.type
    zero = converted(number(0.0, FLOAT), type_) if is_narrow(type_) else converted(number(0), type_)
    return replace(stmt, value=zero if isinstance(type_, Scalar) else None)


def _unhinted(value: Expr | None) -> Expr:
    """Packing reads `whenever` only in a declaration."""
    assert value
    return value.arguments[0] if isinstance(value, ir.Helper) and value.name == "whenever" else value


def with_own_counters(body: Body) -> Body:
    """Declares a counter in its loop, unless its value outlives that."""
    live = Liveness(body)

    def in_body(statements: Body) -> Body:
        return tuple(map(in_statement, statements))

    def in_statement(original: Stmt) -> Stmt:
        stmt = map_bodies(original, in_body)
        match stmt:
            case ir.Loop([ir.Assign(symbol, value) as start]) if _is_own_index(symbol):
                if symbol not in live.after[id(original)] | reads(value):
                    own = replace(symbol)
                    loop = rewrite(stmt, substitution({symbol: own}))
                    return changed(loop, start=(ir.Declare(own, value, span=start.span),))
        return stmt

    return in_body(body)


def _is_own_index(symbol: Symbol) -> bool:
    return symbol.space == "local" and (is_index(symbol.type) or symbol.type == BOOL)


def tidied(body: Body) -> Body:
    body = _without_idle_statements(_without_idle_indices(body))
    return body[:-1] if isinstance(body[-1], ir.Barrier) else body


def _without_idle_indices(body: Body) -> Body:
    """Less the indices and pointers that only staged accesses used. Compilers warn of those."""
    updates: dict[Symbol, set[Symbol]] = {}
    needed = set[Symbol]()
    for stmt in find(body, Stmt):
        uses = reads(operands(stmt))
        has_effects = any(map(ir.has_effects, operands(stmt)))
        if isinstance(stmt, ir.Declare | ir.Assign) and _is_own_index(stmt.symbol) and not has_effects:
            updates.setdefault(stmt.symbol, set()).update(uses)
        else:
            needed |= uses | (defined(stmt) if not isinstance(stmt, ir.If | ir.Loop | ir.Block) else set())
    while more := set[Symbol]().union(*(updates.get(symbol, ()) for symbol in needed)) - needed:
        needed |= more
    return without_variables(body, updates.keys() - needed)


def _without_idle_statements(body: Body) -> Body:
    result: list[Stmt] = []
    for stmt in (map_bodies(stmt, _without_idle_statements) for stmt in body):
        if isinstance(stmt, ir.If) and not code_of(stmt.then + stmt.otherwise):
            result += stmt.then + stmt.otherwise
        elif not (isinstance(stmt, ir.Barrier) and code_of(tuple(result))[-1:] == (stmt,)):
            result.append(stmt)
    return tuple(result)
