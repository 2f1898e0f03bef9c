"""Loops whose iterations may be dealt out to several threads."""

from collections.abc import Sequence
from dataclasses import dataclass

from halfconv.analysis.accesses import Access
from halfconv.analysis.inductions import steps_of
from halfconv.analysis.polynomial import Atom, Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import assigned, contains, declared, defined, find, reads, walk
from halfconv.ir.types import Scalar, bits_of, is_integer, is_narrow


@dataclass(frozen=True)
class Fold:
    """A variable into which each iteration puts something, and whose value none looks at."""

    symbol: Symbol
    update: ir.Assign | ir.If  # One of its updates. All are of one kind.
    is_sum: bool


@dataclass(frozen=True)
class Independent:
    counter: Symbol
    folds: tuple[Fold, ...]


class Dependent(Exception):
    """Why a loop's iterations must run in order."""


def independent(loop: ir.Loop, live: set[Symbol], accesses: Sequence[Access], depth: int) -> Independent:
    """`live` has what is read before it is written, in an iteration or after the loop.

    `accesses` are the loop's, and `depth` is the number of loops around it. Raises Dependent.
    """
    counter = _counter(loop)
    if contains(loop.body, ir.Break, into_loops=False) or contains(loop.body, ir.Return):
        raise Dependent("its loop may end early")
    if contains(loop.body, ir.Report) or any(map(ir.has_effects, walk(loop.body))):
        raise Dependent("its loop has effects that must come in order")
    _check_memory(loop, accesses, depth)
    carried = (assigned(loop.body) - set(declared(loop.body))) & live
    if carried & reads(loop.start):
        raise Dependent("its loop starts from a value that it goes on to change")
    return Independent(counter, tuple(_fold(one, loop) for one in sorted(carried, key=lambda one: one.name)))


def counter_at(access: Access, depth: int) -> Atom | None:
    """None for an access in the loop's start."""
    return access.counters[depth] if depth < len(access.counters) else None


def _counter(loop: ir.Loop) -> Symbol:
    match loop.start, loop.condition, loop.step:
        case (
            [ir.Declare(symbol, Expr()) | ir.Assign(symbol)],
            ir.Binary("<" | "<=", left, bound),
            [ir.Assign(stepped)],
        ) if stepped is symbol and is_integer(symbol.type) and bits_of(symbol.type) >= 32:
            step = steps_of(loop).get(symbol)
            is_by_one = step is not None and local_form(step) == Polynomial.of(1)
            is_fixed = not reads(bound) & defined(loop) and not contains(bound, ir.Load)
            if is_by_one and is_fixed and local_form(left) == Polynomial.of(variable_atom(symbol)):
                return symbol
    raise Dependent("its loop does not count up by one to a fixed end")


def _check_memory(loop: ir.Loop, accesses: Sequence[Access], depth: int) -> None:
    private = set(declared(loop.body))
    outside = [access for access in accesses if access.buffer not in private]
    for store in (access for access in outside if access.writes):
        name, counter = store.buffer.name, counter_at(store, depth)
        if store.buffer.space == "local":
            raise Dependent(f"its loop fills the thread's own array {name}")
        slope = store.index.slope(counter) if counter else None
        is_plain = not store.index.all_atoms & set(store.counters[depth + 1 :]) and not any(
            atom.kind == "unknown" for atom in store.index.all_atoms
        )
        if not slope or not slope.constant or not is_plain or store.reach > 1:
            raise Dependent(f"two iterations may write one element of {name}")
        for other in (access for access in outside if access.buffer.space != "local"):
            if other.buffer is not store.buffer and not (other.buffer.restrict or store.buffer.restrict):
                raise Dependent(f"{name} may overlap {other.buffer.name}")
            if other.buffer is store.buffer and (other.index != store.index or other.reach > 1):
                raise Dependent(f"an iteration may touch an element of {name} that another writes")


def _fold(symbol: Symbol, loop: ir.Loop) -> Fold:
    found: list[Fold] = []
    expected = 0  # The reads that its updates account for.
    tested = {id(one.then[0]): one for one in find(loop.body, ir.If) if _is_extreme_test(one, symbol)}
    for stmt in (one for one in find(loop.body, ir.Assign) if one.symbol is symbol):
        if id(stmt) in tested:
            found.append(Fold(symbol, tested[id(stmt)], False))
        elif _is_summand(stmt.value, symbol) or _is_extreme(stmt.value, symbol):
            found.append(Fold(symbol, stmt, not _is_extreme(stmt.value, symbol)))
        else:
            expected = -1
            break
        expected += 1
    is_exact = is_narrow(symbol.type) and not any(one.is_sum for one in found)
    is_number = isinstance(symbol.type, Scalar) and (symbol.type.bits >= 32 or is_exact)
    is_unseen = expected == sum(one.symbol is symbol for one in find(loop.body, ir.Read))
    if not is_number or not is_unseen or not (all(one.is_sum for one in found) or len(found) == 1):
        raise Dependent(f"each iteration needs {symbol.name} from the one before")
    return found[0]


def _is_summand(value: Expr, symbol: Symbol) -> bool:
    match value:
        case ir.Read():
            return value.symbol is symbol
        case ir.Binary("+", left, right):
            return _is_summand(left, symbol) or _is_summand(right, symbol)
        case ir.Binary("-", left) | ir.Call(_, (_, _, left), "fma"):
            return _is_summand(left, symbol)
    return False


def _is_extreme(value: Expr, symbol: Symbol) -> bool:
    return isinstance(value, ir.Call) and value.op in ("min", "max") and ir.read(symbol) in value.arguments


def _is_extreme_test(stmt: ir.If, symbol: Symbol) -> bool:
    """As in `if (x > most) most = x;`."""
    match stmt:
        case ir.If(
            ir.Binary("<" | ">" | "<=" | ">=", left, right)
            | ir.Call(_, (left, right), "lt" | "gt" | "le" | "ge"),
            [ir.Assign(target, value)],
            (),
        ):
            return target is symbol and (left, right) in ((value, ir.read(symbol)), (ir.read(symbol), value))
    return False
