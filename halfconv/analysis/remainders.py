"""Where in an aligned vector an access is likely to fall.

Buffers are taken to be aligned, and integer arguments to be multiples of the width, as rows usually are.
So this is a guess, which chooses among vectors. The access itself must test its address.
"""

from collections import defaultdict
from math import prod

from halfconv.analysis.aliasing import Place
from halfconv.analysis.polynomial import Atom, Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import walk
from halfconv.ir.types import Array, Pointer, is_index


class Remainders:
    def __init__(self, function: Function) -> None:
        self._values = defaultdict[Symbol, list[Expr | None]](list)
        for node in walk(function.body):
            if isinstance(node, ir.Declare | ir.Assign) and node.value and is_index(node.symbol.type):
                self._values[node.symbol].append(node.value)
            elif isinstance(node, ir.Atomic) and node.symbol:
                self._values[node.symbol].append(None)
        self._symbols = {variable_atom(one): one for one in (*function.parameters, *self._values)}
        self._known: dict[tuple[Symbol, int], int | None] = {}

    def of(self, place: Place, width: int) -> int | None:
        """In elements. None if it differs from thread to thread, or from one iteration to the next."""
        start = self._variable(place.root.symbol, width) if isinstance(place.root, ir.Read) else None
        offset = self._form(place.offset, width)
        return None if start is None or offset is None else (start + offset) % width

    def _form(self, form: Polynomial, width: int) -> int | None:
        total = 0
        for monomial, coefficient in form.terms:
            factors = [self._atom(atom, width) for atom in monomial] if coefficient % width else []
            known = coefficient * prod(factor for factor in factors if factor is not None)
            if known % width and None in factors:
                return None
            total += known
        return total % width

    def _atom(self, atom: Atom, width: int) -> int | None:
        if atom.kind == "constant":
            return int(atom.detail)
        if atom in self._symbols:
            return self._variable(self._symbols[atom], width)
        return 0 if atom.name == "blockDim.x" else None

    def _variable(self, symbol: Symbol, width: int) -> int | None:
        key = symbol, width
        if key not in self._known:
            values = self._values.get(symbol, [])
            is_given = symbol.space != "local" or isinstance(symbol.type, Array)
            self._known[key] = None  # For a first value that reads the variable itself.
            self._known[key] = first = 0 if is_given else self._value(values[0], width) if values else None
            if first is not None and any(self._value(value, width) != first for value in values):
                self._known[key] = None
        return self._known[key]

    def _value(self, value: Expr | None, width: int) -> int | None:
        if value is not None and isinstance(value.type, Pointer | Array):
            return self.of(Place.at(value, ir.number(0)), width)
        return None if value is None else self._form(local_form(value), width)
