"""Finds the author's row and column in a flat index, and proves that the column stays in its row.

    int at = i * n + j;                      row i - 1, column j
    if (j < n) x = a[at - n];      ->        and 0 <= j < n there

The parts always add up to the index, so only a use of them as quotient and remainder needs the proof.
"""

from collections.abc import Iterable, Mapping

from halfconv.analysis.accesses import Access
from halfconv.analysis.conditions import ONE
from halfconv.analysis.polynomial import Atom, Polynomial, constant_value, expand, local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol, binary, converted, number
from halfconv.ir.traverse import copied, reads
from halfconv.ir.types import INT, Scalar, bits_of, common_type, is_integer
from halfconv.passes.memory.layouts import Length

Parts = tuple[Expr | None, Expr | None]  # The row and the column. None stands for zero.
Premise = Atom | Polynomial  # A constant that keeps its value, or a sum of them that is not negative.
Proof = set[Premise] | None  # None if there is none.


def combined(op: str, left: Expr, right: Expr) -> Expr:
    """With C's usual conversions."""
    assert isinstance(left.type, Scalar) and isinstance(right.type, Scalar)
    type_ = common_type(left.type, right.type)
    return binary(op, converted(left, type_), converted(right, type_))


def assertions(premises: Iterable[Premise]) -> list[str]:
    found, least = set[str](), dict[Polynomial, int]()
    for one in premises:
        if isinstance(one, Atom) and one.kind == "constant":
            found.add(f"(long long)({one.name}) == {one.detail}")
        elif isinstance(one, Polynomial) and one.atoms:
            named = one - Polynomial.of(one.offset)
            least[named] = max(least.get(named, -one.offset), -one.offset)
    found |= {f"{one.text(lambda atom: f'(long long)({atom.name})')} >= {end}" for one, end in least.items()}
    return sorted(found)


def _is_number(expr: Expr | None, value: int) -> bool:
    inner = expr.operand if isinstance(expr, ir.Convert) else expr
    return isinstance(inner, ir.Literal) and inner.value == value and not inner.name and not inner.assumes


def plus(left: Expr | None, right: Expr | None, op: str = "+") -> Expr | None:
    if right is None or _is_number(right, 0):
        return left
    if left is None or _is_number(left, 0):
        return right if op == "+" else ir.Unary("-", right, type=right.type)
    return combined(op, left, right)


def times(left: Expr, right: Expr) -> Expr:
    product = combined("*", left, right)
    others = [other for one, other in ((left, right), (right, left)) if _is_number(one, 1)]
    return converted(others[0], product.type) if others else product


class Splitter:
    def __init__(self, length: Length, known: Mapping[Symbol, Expr]) -> None:
        """`known` has the variables whose defining expressions still have the values that they had."""
        self.length, self.known = length, known
        self.constants: set[Atom] = set()  # Those whose values the parts rest on.

    def parts(self, expr: Expr) -> Parts:
        """`expr` is `row * length + column`. Both have its type."""
        row, column = self._parts(expr)
        if row is None:
            return None, expr
        return converted(row, expr.type), column and converted(column, expr.type)

    def _parts(self, expr: Expr) -> Parts:
        if expr == self.length:
            return number(1), None
        form = local_form(expr)
        value = form.substituted(constant_value).constant
        if isinstance(self.length, ir.Literal) and not self.length.name and value is not None:
            rows, rest = divmod(value, int(self.length.value))
            if rows > 0 and value <= INT.limits[1] and (not rest or _is_number(expr, value)):
                self.constants |= form.atoms
                return number(rows), number(rest) if rest else None
        match expr:
            case ir.Read(symbol) if symbol in self.known:
                return self.parts(copied(self.known[symbol]))
            case ir.Binary("+" | "-" as op, left, right):
                (a, b), (c, d) = self.parts(left), self.parts(right)
                return plus(a, c, op), plus(b, d, op)
            case ir.Binary("*", left, right) | ir.Call(_, (left, right), "mul"):
                for factor, other in ((left, right), (right, left)):
                    row, column = self.parts(factor)
                    if row is not None:
                        return times(row, other), column and times(column, copied(other))
                return self._scaled(left, right) or self._scaled(right, left) or (None, expr)
            case ir.Binary("<<", left, ir.Literal(int(places), None)) if 0 <= places < 31:
                return self.parts(combined("*", left, number(1 << places)))
            case ir.Convert(operand) if is_integer(operand.type) and isinstance(operand.type, Scalar):
                row, column = (
                    self.parts(operand) if min(operand.type.bits, bits_of(expr.type)) >= 32 else (None, None)
                )
                # A part may be below zero where the whole is not.
                if (
                    row
                    and column
                    and operand.type.kind == "unsigned"
                    and operand.type.bits < bits_of(expr.type)
                ):
                    return _signed(row), _signed(column)
                return row, column
        return None, expr

    def _scaled(self, factor: Expr, scale: Expr) -> Parts | None:
        """In rows of 12, `(3 * i + k) * 4` is in row `i`."""
        form, length = local_form(scale), self.length
        value = form.substituted(constant_value).constant or 0
        if isinstance(length, ir.Read) or length.name or value < 2 or length.value % value:
            return None
        inner = Splitter(number(int(length.value) // value), self.known)
        row, column = inner.parts(factor)
        self.constants |= inner.constants | form.atoms if row else set()
        return (row, column and times(column, scale)) if row else None


def _signed(part: Expr) -> Expr:
    inner = part.operand if isinstance(part, ir.Convert) else part
    return inner if inner.type == INT else ir.Convert(part, "int", type=INT)


def bounds_of_column(column: Access, length: Length) -> tuple[Proof, Proof]:
    """`column.index` is at least 0, and it is below the length."""
    limit = expand(length, lambda read: Polynomial.of(Atom(reads(read).pop().name, "parameter")))
    facts = [fact for condition in column.conditions for fact in condition.facts]
    for atom in column.index.atoms:
        if atom.kind == "operation" and atom.detail.op == "%" and all(map(_is_natural, atom.detail.operands)):
            facts.append(atom.detail.operands[1] - ONE - Polynomial.of(atom))
    if _may_wrap(column.index):
        return None, None
    facts = [fact for fact in facts if not _may_wrap(fact)]
    return _proof(column.index, facts), _proof(limit - ONE - column.index, facts)


def _may_wrap(value: Polynomial) -> bool:
    """An unsigned number this large may stand for a negative one."""
    return any(abs(factor) > INT.limits[1] for _, factor in value.substituted(constant_value).terms)


def _proof(value: Polynomial, facts: list[Polynomial]) -> Proof:
    """That it is not negative, because it is at least one of the facts."""
    gaps = [value, *(value - fact for fact in facts)]
    if any(map(_is_natural, gaps)):
        return set()
    for gap in gaps:
        if _is_natural(gap.substituted(constant_value)):
            fixed = Polynomial.summing(term for term in gap.terms if all(map(constant_value, term[0])))
            return {fixed, *(gap - fixed).atoms}
    return None


def _is_natural(value: Polynomial) -> bool:
    def is_natural(atom: Atom) -> bool:
        if atom.kind == "operation" and atom.detail.op in ("/", "%", ">>"):
            return all(map(_is_natural, atom.detail.operands))
        return atom.kind in ("coordinate", "counter")

    return all(factor > 0 and all(map(is_natural, atoms)) for atoms, factor in value.terms)
