"""Where a contiguous access starts, as a polynomial over what a thread knows before it does anything."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import reduce

from halfconv.analysis.polynomial import Atom, Polynomial, expand, local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Symbol
from halfconv.ir.traverse import (
    assigned,
    children,
    contains,
    copied,
    declared,
    find,
    map_operands,
    operands,
    reads,
    walk,
)
from halfconv.ir.types import Pointer, Scalar, Type, bits_of, element_of, is_enumeration, is_index, is_integer

Transfer = ir.Load | ir.Store
MOST_NODES = 60


class Streams:
    """Indices are multiplied out through the variables that never change. Nothing is taken to wrap."""

    def __init__(self, function: Function) -> None:
        self.changing = assigned(function.body)
        self.values = dict(_set_once(function.body))
        self._scopes = dict(_scopes(function.body))
        self._spelt: dict[Symbol, Expr] = {}
        self._forms: dict[Symbol, Polynomial] = {}
        self.leaves: dict[Atom, Expr] = {}  # For the atoms that mean the same throughout a thread.

    def form(self, expr: Expr) -> Polynomial:
        for leaf in walk(expr):
            is_named = isinstance(leaf, ir.Literal) and leaf.name and _is_number(leaf.type)
            if isinstance(leaf, ir.Coordinate | ir.Literal) and (is_named or isinstance(leaf, ir.Coordinate)):
                self.leaves |= dict.fromkeys(local_form(leaf).atoms, leaf)
        return expand(expr, self._leaf)

    def _leaf(self, expr: Expr) -> Polynomial:
        if not isinstance(expr, ir.Read) or not _is_number(expr.type):
            return local_form(expr)
        symbol = expr.symbol
        if symbol in self.values and bits_of(symbol.type) >= 32:
            if symbol not in self._forms:
                form = self.form(self.values[symbol])
                # What it was made from may have changed since.
                self._forms[symbol] = form if form.atoms <= self.leaves.keys() else local_form(expr)
            return self._forms[symbol]
        form = local_form(expr)
        if symbol.space == "parameter" and symbol not in self.changing:
            self.leaves |= dict.fromkeys(form.atoms, expr)
        return form

    def know(self, symbol: Symbol) -> Atom:
        """Takes it for given, like a parameter."""
        (atom,) = local_form(ir.read(symbol)).atoms
        self.leaves[atom] = ir.read(symbol)
        return atom

    def place(self, base: Expr, index: Expr) -> tuple[Symbol, Polynomial] | None:
        """A parameter that points to scalars, and the element of it; None unless all of that is known."""
        offset = self.form(index)
        while isinstance(base.type, Pointer) and isinstance(element_of(base.type), Scalar):
            match base:
                case ir.Read(symbol) if symbol in self.values:
                    base = self.values[symbol]
                case ir.Read(symbol) if symbol.space == "parameter" and symbol not in self.changing:
                    return (symbol, offset) if offset.atoms <= self.leaves.keys() else None
                case ir.Binary("+" | "-" as op, start, step):
                    base, offset = start, offset + (self.form(step) if op == "+" else -self.form(step))
                case ir.Convert(start) if getattr(start.type, "element", None) == element_of(base.type):
                    base = start
                case _:
                    break
        return None

    def spelt_out(self, expr: Expr) -> Expr:
        """With the values of its integer and pointer variables, as far as they are set once."""
        if isinstance(expr, ir.Read) and expr.symbol in self.values:
            return self.spelt_out(self.values[expr.symbol])
        return map_operands(expr, self.spelt_out)

    def settled_form(self, expr: Expr) -> Polynomial:
        """Like `local_form`, but equal for variables that were given the same value and never change."""
        return local_form(self._settled(expr))

    def _settled(self, expr: Expr) -> Expr:
        if not isinstance(expr, ir.Read) or expr.symbol not in self.values or expr.symbol in self.changing:
            return map_operands(expr, self._settled)
        if expr.symbol not in self._spelt:
            value = self._settled(self.values[expr.symbol])
            changing = assigned(self._scopes[expr.symbol])
            is_steady = not any(one in changing or one.space == "module" for one in reads(value))
            is_plain = not contains(value, ir.Load, ir.Foreign) and sum(1 for _ in walk(value)) <= MOST_NODES
            self._spelt[expr.symbol] = value if is_steady and is_plain else expr
        return self._spelt[expr.symbol]

    def expression(self, value: Polynomial, type_: Type) -> Expr:
        return written_out(value, self.leaves, type_)


def _is_number(type_: Type) -> bool:
    return is_integer(type_) and not is_enumeration(type_)


def _scopes(body: Body) -> Iterator[tuple[Symbol, Body]]:
    """Each variable, with statements that include all that can see it."""
    for stmt in body:
        if isinstance(stmt, ir.Declare):
            yield stmt.symbol, body
        elif isinstance(stmt, ir.Loop):
            yield from ((symbol, (stmt,)) for symbol in declared((*stmt.start, *stmt.step)))
            yield from _scopes(stmt.body)
        else:
            yield from _scopes(tuple(child for child in children(stmt) if isinstance(child, ir.Stmt)))


def _set_once(body: Body) -> Iterator[tuple[Symbol, Expr]]:
    """The indices that get one value, which does not rest on a later one."""
    setting = [
        stmt
        for stmt in find(body, ir.Stmt)
        if isinstance(stmt, ir.Assign | ir.Atomic) or (isinstance(stmt, ir.Declare) and stmt.value)
    ]
    pending = Counter(stmt.symbol for stmt in setting)
    for stmt in setting:
        if isinstance(stmt, ir.Atomic) or not stmt.value or ir.has_effects(stmt.value):
            continue
        is_plain = stmt.symbol.space == "local" and is_index(stmt.symbol.type) and pending[stmt.symbol] == 1
        if is_plain and not any(pending[one] == 1 for one in reads(stmt)):
            yield stmt.symbol, stmt.value
        pending[stmt.symbol] -= pending[stmt.symbol] == 1


def written_out(value: Polynomial, leaves: Mapping[Atom, Expr], type_: Type) -> Expr:
    result: Expr | None = None
    for monomial, coefficient in sorted(value.terms, key=lambda term: (term[1] < 0, -len(term[0]))):
        scale = coefficient if result is None else abs(coefficient)
        factors = [ir.converted(copied(leaves[atom]), type_) for atom in monomial]
        factors += [ir.number(scale, type_)] * (scale != 1 or not monomial)
        if scale == -1 and monomial:
            factors = [ir.Unary("-", factors[0], type=type_), *factors[1:-1]]
        term = reduce(lambda a, b: ir.binary("*", a, b), factors)
        result = term if result is None else ir.binary("+" if coefficient > 0 else "-", result, term)
    return result or ir.number(0, type_)


def transfers_in(body: Body, depth: int = 0) -> Iterator[tuple[Transfer, int]]:
    """Each load and store, with the number of loops around it."""
    for stmt in body:
        yield from ((load, depth) for load in find(operands(stmt), ir.Load))
        if isinstance(stmt, ir.Store):
            yield stmt, depth
        inner = tuple(child for child in children(stmt) if isinstance(child, ir.Stmt))
        yield from transfers_in(inner, depth + isinstance(stmt, ir.Loop))
