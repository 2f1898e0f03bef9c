"""Writes indices over a thread's position and one counter, where the author had blocks, rounds and steps.

A[n * 16 * by + first + n * ty + i]        ->        A[row * n + i]
"""

from dataclasses import dataclass

from halfconv.analysis.buffers import is_address
from halfconv.analysis.conditions import ONE
from halfconv.analysis.polynomial import Atom, Polynomial
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, converted, coordinate, read
from halfconv.ir.traverse import changed, copied, defined, find, map_operands, rewrite, substitution
from halfconv.ir.types import BOOL, INT, UNSIGNED, Pointer, bits_of, element_of, is_index
from halfconv.passes.lifting.untiling.cells import Cells
from halfconv.passes.lifting.untiling.quantities import LARGEST_INT, Quantities, quotient, spelt, terms_of
from halfconv.passes.lifting.untiling.values import Copies
from halfconv.passes.memory.geometry import MOST_THREADS, WIDE, Declined
from halfconv.passes.memory.tiles.forms import Values, is_wide, without
from halfconv.passes.memory.tiles.needs import is_unsigned


@dataclass(frozen=True)
class Fusion:
    """`counter` is `turn * length + step`."""

    turn: Symbol
    step: Symbol
    length: Polynomial
    counter: Symbol
    cells: Cells


class Speller:
    def __init__(self, forms: Copies, quantities: Quantities) -> None:
        self.forms, self.quantities = forms, quantities
        self.positions: dict[Polynomial, Symbol] = {}
        self.names: dict[Polynomial, str] = {}  # The author's, for what may turn out to be a position.
        self.fusion: Fusion | None = None

    def declarations(self) -> Body:
        values = ((symbol, self.quantities.spelt(form, UNSIGNED)) for form, symbol in self.positions.items())
        return tuple(ir.Declare(symbol, converted(value, INT)) for symbol, value in values)

    def body(self, body: Body, values: Values) -> Body:
        result = []
        for stmt in body:
            result.append(self._statement(stmt, values))
            values = self.forms.after(stmt, values)
        return tuple(result)

    def _statement(self, stmt: Stmt, values: Values) -> Stmt:
        if isinstance(stmt, ir.Loop):
            inside = without(self.forms.after_all(stmt.start, values), defined(stmt.body + stmt.step))
            body, step = self.body(stmt.body, inside), self.body(stmt.step, inside)
            test = self.expression(_with(stmt.condition, inside))
            return changed(stmt, start=self.body(stmt.start, values), condition=test, body=body, step=step)
        stmt = map_operands(stmt, lambda operand: _with(operand, values))
        match stmt:
            case ir.Store(base, index, value):
                base, index = self._element(base, index)
                return changed(stmt, base=base, index=index, value=self.expression(value))
            case ir.If(_, then, otherwise):
                stmt = changed(stmt, then=self.body(then, values), otherwise=self.body(otherwise, values))
            case ir.Block(inner):
                return changed(stmt, body=self.body(inner, values))
            case ir.Declare(symbol, Expr() as value) if is_wide(value):
                self.names.setdefault(self.quantities.form(value), symbol.name)
        return map_operands(stmt, self.expression)

    def expression(self, expr: Expr) -> Expr:
        """Its variables have already given way to their values."""
        if isinstance(expr, ir.Load | ir.Row):
            is_cell = any(one.space == "shared" for one in self.forms.buffers.of(expr.base))
            if isinstance(expr, ir.Load) and is_cell and self.fusion:
                return self.expression(self.fusion.cells.value(expr))
            base, index = self._element(expr.base, expr.index)
            return changed(expr, base=base, index=index)
        if (gap := self.quantities.gap(expr)) is not None and (test := self._test(expr, gap)):
            return test
        # Sums and products of 32 bits wrap alike in any order.
        if is_wide(expr) and bits_of(expr.type) == 32 and not isinstance(expr, ir.Read | ir.Literal):
            form = self.quantities.form(expr)
            if (plain := self._plain(form)) != form and _fits(plain):
                may_wrap = any(is_unsigned(one) for one in find(expr, ir.Binary))
                is_alone = plain in map(Polynomial.of, plain.atoms)
                type_ = UNSIGNED if may_wrap and not is_alone else expr.type
                return converted(spelt(plain, type_, self._factor), expr.type)
        return map_operands(expr, self.expression)

    def _element(self, base: Expr, index: Expr) -> tuple[Expr, Expr]:
        root, parts = base, [index]
        while True:
            if isinstance(root, ir.Binary) and root.op == "+" and isinstance(root.type, Pointer):
                parts.append(root.right)
                root = root.left
            elif isinstance(root, ir.Convert) and _keeps_elements(root):
                root = root.operand
            else:
                break
        form = sum(map(self.quantities.form, parts), Polynomial())
        if (plain := self._plain(form)) == form or not _fits(plain) or not all(map(is_wide, parts)):
            return self.expression(base), self.expression(index)
        if len(parts) == 1 and bits_of(index.type) == 32:
            return self.expression(root), spelt(plain, index.type, self._factor)
        for part in parts:
            self.quantities.whole_form(part)
        return self.expression(root), spelt(plain, WIDE, self._factor)

    def _test(self, test: Expr, gap: Polynomial) -> Expr | None:
        """Tests that mean the same get one spelling, `i < n` or `i >= n`."""
        quantities, plain = self.quantities, self._plain(gap)
        varying = quantities.varying(plain)
        slope = plain.slope(varying[0]) if len(varying) == 1 else None
        if not slope or slope.constant not in (1, -1):
            return None
        own, moving = [*self.positions.values()], quantities.exprs[varying[0]]
        rest = plain - slope * Polynomial.of(varying[0])
        end = rest + ONE if slope.constant == -1 else -rest
        try:
            if self.fusion and moving == read(self.fusion.step) and end == self.fusion.length:
                quantities.check_sides(test)
                return ir.TRUE if slope.constant == -1 else ir.FALSE
            if moving not in [read(one) for one in own + ([self.fusion.counter] if self.fusion else [])]:
                return None
            quantities.check_sides(test)
            quantities.require(LARGEST_INT - end)
            quantities.require(LARGEST_INT + end)
        except Declined:
            return None
        return binary("<" if slope.constant == -1 else ">=", copied(moving), spelt(end, INT, self._factor))

    def _factor(self, atom: Atom) -> Expr:
        expr = self.quantities.exprs[atom]
        return self.expression(expr) if isinstance(expr, ir.Load) else map_operands(expr, self.expression)

    def _plain(self, form: Polynomial) -> Polynomial:
        atom = self.quantities.atom
        if fusion := self.fusion:
            turn, step = atom(read(fusion.turn)), atom(read(fusion.step))
            form = _joined(form, turn, step, fusion.length, atom(read(fusion.counter))) or form
        for axis in "xyz":
            block, thread = atom(coordinate("blockIdx", axis)), atom(coordinate("threadIdx", axis))
            across, within = form.slope(block), form.slope(thread)
            if not across or not within or not within.terms:
                continue
            for size in filter(None, (quotient(term, terms_of(within)[0]) for term in terms_of(across))):
                if across == within * size and self.quantities.is_fixed(size) and size.terms[0][1] > 0:
                    position = self._position(size * Polynomial.of(block) + Polynomial.of(thread), axis)
                    form = _joined(form, block, thread, size, atom(read(position))) or form
        return form

    def _position(self, form: Polynomial, axis: str) -> Symbol:
        if form not in self.positions:
            self.quantities.require(LARGEST_INT - self.quantities.greatest(form))
            self.positions[form] = Symbol(self.names.get(form, f"position_{axis}"), INT, const=True)
        return self.positions[form]


def _joined(form: Polynomial, high: Atom, low: Atom, size: Polynomial, whole: Atom) -> Polynomial | None:
    """With `whole` for `high * size + low`, if the two occur in no other way."""
    slope = form.slope(low)
    if not slope or not slope.terms or high in slope.atoms or form.slope(high) != slope * size:
        return None
    return form + slope * (Polynomial.of(whole) - size * Polynomial.of(high) - Polynomial.of(low))


def _fits(form: Polynomial) -> bool:
    return all(abs(scale) <= MOST_THREADS for _, scale in form.terms)


def _keeps_elements(cast: ir.Convert) -> bool:
    return is_address(cast.operand) and element_of(cast.type) == element_of(cast.operand.type)


def _with(expr: Expr, values: Values) -> Expr:
    """Floats stay in their variables."""

    def rule(node: ir.Node) -> ir.Node:
        is_known = isinstance(node, ir.Read) and (is_index(node.type) or node.type == BOOL)
        return substitution(values)(node) if is_known else node

    return rewrite(expr, rule)
