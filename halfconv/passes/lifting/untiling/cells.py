"""What each cell of a tile holds after a round's fill, and which thread put it there.

    tile[ty][tx] = a[row * n + first + tx];   ...   tile[ty][i]        ->        a[row * n + first + i]

A cell's place is a sum of strides times coordinates. If each stride exceeds all that the smaller ones can
reach, no two threads share a cell, and the place of a read can be taken apart into the coordinates of the
one that filled it. That thread must lie in the block.
"""

from dataclasses import dataclass
from itertools import combinations
from math import gcd

from halfconv.analysis.buffers import is_address, is_dynamic
from halfconv.analysis.conditions import ONE
from halfconv.analysis.inductions import steps_of
from halfconv.analysis.polynomial import Atom, Polynomial
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol, converted, coordinate, number, read
from halfconv.ir.traverse import copied, defined, reads, rewrite, walk
from halfconv.ir.types import INT, count_of, element_of, innermost
from halfconv.passes.lifting.untiling.quantities import ZERO, Quantities, quotient, terms_of
from halfconv.passes.lifting.untiling.values import Copies
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.tiles.forms import Values, is_wide, unconverted, without

STALE = "stale"  # The name of what a cell holds if this round leaves it alone.
_NO_COPY = "its shared memory holds more than copies of what the kernel only reads"
_UNTOLD = "which thread fills a cell of its tiles cannot be told"

Place = tuple[Symbol, Polynomial]


@dataclass(frozen=True)
class _Fill:
    tile: Symbol
    place: Polynomial
    origin: Polynomial
    strides: dict[Atom, Polynomial]  # The largest first.
    value: Expr


class Cells:
    def __init__(self, forms: Copies, quantities: Quantities) -> None:
        self.forms, self.quantities = forms, quantities
        self._shared_counters: dict[Symbol, str] = {}  # With the axis whose threads take turns at each.
        self._fills: list[_Fill] = []

    def fill(self, body: Body, values: Values) -> Values:
        """Runs the statements before the barrier."""
        held: dict[Place, Expr] = {}
        values = self._run(body, values, held)
        self._fills = [self._fill(*place, value) for place, value in held.items()]
        for one, other in combinations(self._fills, 2):
            if _share_memory(one.tile, other.tile):
                self._require_apart(one, other)
        return values

    def _run(self, body: Body, values: Values, held: dict[Place, Expr]) -> Values:
        for stmt in body:
            self._note(stmt, values, held)
            values = self.forms.after(stmt, values)
        return values

    def _note(self, stmt: Stmt, values: Values, held: dict[Place, Expr]) -> None:
        match stmt:
            case ir.Store():
                base, index, value = (
                    self._closed(one, values) for one in (stmt.base, stmt.index, stmt.value)
                )
                held[self._place(ir.load(base, index))] = value
            case ir.Block(inner):
                self._run(inner, values, held)
            case ir.If(condition, then, otherwise):
                test, sides = self._closed(condition, values), (dict(held), dict(held))
                self._run(then, values, sides[0])
                self._run(otherwise, values, sides[1])
                for place, value in (sides[0] | sides[1]).items():
                    chosen, other = (side.get(place, read(Symbol(STALE, value.type))) for side in sides)
                    held[place] = (
                        value if chosen is other else ir.Select(test, chosen, other, type=value.type)
                    )
            case ir.Loop():
                self._note_turns(stmt, values, held)
            case _ if not isinstance(stmt, ir.Declare | ir.Assign | ir.Comment):
                raise Declined(_NO_COPY)

    def _note_turns(self, loop: ir.Loop, values: Values, held: dict[Place, Expr]) -> None:
        """`for (i = threadIdx.x; i < n; i += blockDim.x)` gives each `i` below `n` to one thread."""
        form, entry = self.quantities.form, self.forms.after_all(loop.start, values)
        steady, test = without(entry, defined(loop.body + loop.step)), loop.condition
        left = unconverted(test.left) if isinstance(test, ir.Binary) and test.op == "<" else None
        counter = left.symbol if isinstance(left, ir.Read) and is_wide(left) else None
        step = steps_of(loop).get(counter) if counter else None
        if not counter or not step or counter not in entry or defined(loop.step) != {counter}:
            raise Declined(_UNTOLD)
        assert isinstance(test, ir.Binary)
        stride, end = (form(self._closed(one, steady)) for one in (step, test.right))
        axes = [axis for axis in "xyz" if form(entry[counter]) == form(coordinate("threadIdx", axis))]
        if not axes or not loop.tests_first:
            raise Declined(_UNTOLD)
        gap = stride - form(coordinate("blockDim", axes[0]))
        for needed in (gap, -gap, end - ONE):
            self.quantities.require(needed)
        own, inside = Symbol(counter.name, counter.type), dict[Place, Expr]()
        self.quantities.variable(own, end)
        self._shared_counters[own] = axes[0]
        self._run(loop.body, {**steady, counter: read(own)}, inside)
        if any(self.quantities.atom(read(own)) not in place.atoms for _, place in inside):
            raise Declined(_UNTOLD)
        held |= inside

    def _closed(self, expr: Expr, values: Values) -> Expr:
        if (closed := self.forms.closed(expr, values)) is None:
            raise Declined(_NO_COPY)
        return closed

    def _place(self, address: Expr) -> Place:
        match address:
            case ir.Read(symbol) if symbol.space == "shared":
                return symbol, ZERO
            case ir.Convert(operand) if is_address(operand):
                if innermost(operand.type) == innermost(address.type):
                    return self._place(operand)
            case ir.Load(base, index) | ir.Row(base, index) | ir.Binary("+" | "-", base, index):
                if not isinstance(base, ir.Load):
                    size = count_of(element_of(base.type)) * (-1 if getattr(address, "op", "") == "-" else 1)
                    tile, start = self._place(base)
                    return tile, start + self.quantities.whole_form(index) * Polynomial.of(size)
        raise Declined(_NO_COPY)

    def _fill(self, tile: Symbol, place: Polynomial, value: Expr) -> _Fill:
        quantities, strides = self.quantities, dict[Atom, Polynomial]()
        counters = {quantities.atom(read(one)): axis for one, axis in self._shared_counters.items()}
        threads = {quantities.atom(coordinate("threadIdx", axis)): axis for axis in "xyz"}
        for atom in quantities.varying(place):
            stride = place.slope(atom)
            is_plain = stride and len(stride.terms) == 1 and stride.terms[0][1] > 0
            if (
                not stride
                or not is_plain
                or not quantities.is_fixed(stride)
                or atom not in counters | threads
            ):
                raise Declined(_UNTOLD)
            strides[atom] = stride
        strides = dict(sorted(strides.items(), key=lambda one: _size(one[1]), reverse=True))
        axes = [(counters | threads)[atom] for atom in strides]
        if len(set(axes)) < len(axes):
            raise Declined(_UNTOLD)
        reach = ZERO
        for atom, stride in reversed(strides.items()):
            quantities.require(stride - quantities.greatest(reach) - ONE)
            reach += stride * Polynomial.of(atom)
        used = set(walk(value))
        for atom in (atom for atom in threads if atom not in strides and quantities.exprs[atom] in used):
            quantities.require(ONE - quantities.extents[atom])  # Or threads would put different values there.
        return _Fill(tile, place, place - reach, strides, value)

    def _require_apart(self, one: _Fill, other: _Fill) -> None:
        if one.value.type != other.value.type:
            raise Declined(_NO_COPY)
        gap = other.origin - one.origin
        steps = (*one.strides.values(), *other.strides.values(), gap - Polynomial.of(gap.offset))
        period = gcd(*(scale for step in steps for _, scale in step.terms))
        if not period or gap.offset % period == 0:  # Or else they take turns, as the members of a struct do.
            first, second = (other, one) if any(scale < 0 for _, scale in gap.terms) else (one, other)
            end = self.quantities.greatest(first.place) + ONE
            self.quantities.require(self.quantities.least(second.place) - end)

    def value(self, element: ir.Load) -> Expr:
        """Of a cell that is read after the barrier."""
        tile, place = self._place(element)
        fills = (
            one for one in self._fills if _share_memory(one.tile, tile) and one.value.type == element.type
        )
        found = [(fill, filler) for fill in fills if (filler := _filler(fill, place)) is not None]
        if not found:
            raise Declined(_UNTOLD)
        # Whichever is taken, the tests make sure of it.
        fill, filler = min(found, key=lambda one: len((place - one[0].origin).terms))
        quantities = self.quantities
        own = {quantities.exprs[atom]: quantities.spelt(form, INT) for atom, form in filler.items()}
        for atom, form in filler.items():
            quantities.require(quantities.least(form))
            quantities.require(quantities.extents[atom] - ONE - quantities.greatest(form))

        def rule(node: Node) -> Node:
            is_thread = isinstance(node, ir.Coordinate) and node.name == "threadIdx"
            if isinstance(node, ir.Coordinate | ir.Read) and (is_thread or node in own):
                return converted(copied(own.get(node, number(0))), node.type)
            return node

        value = rewrite(fill.value, rule)
        if reads(value) & self._shared_counters.keys():
            raise Declined(_UNTOLD)
        return value


def _filler(fill: _Fill, place: Polynomial) -> dict[Atom, Polynomial] | None:
    filler = dict.fromkeys(fill.strides, ZERO)
    for term in terms_of(place - fill.origin):
        for atom, stride in fill.strides.items():
            if part := quotient(term, stride):
                filler[atom] += part
                break
        else:
            return None
    return filler


def _size(stride: Polynomial) -> tuple[int, int]:
    ((atoms, scale),) = stride.terms
    return len(atoms), scale


def _share_memory(one: Symbol, other: Symbol) -> bool:
    return one is other or (is_dynamic(one) and is_dynamic(other))
