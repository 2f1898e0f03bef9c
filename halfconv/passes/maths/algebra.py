"""Under --fast-math, rewrites float expressions to equal ones that take fewer instructions.

    u = A * (x + B * x * x * x);                u = x * (A * B * (x * x) + A);
    y = 0.5f * x * (1 + tanhf(u));      ->      y = x * (0.5f * tanhf(u) + 0.5f);
    z = 0.5f * erfcf(-x / sqrtf(t));            z = normcdff(1.4142135f * x * rsqrtf(t));

The results differ in float's last digits, so only values that `Leeway` allows are touched. Named
constants keep their names, and the compiler multiplies them.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import reduce

from halfconv.analysis.leeway import Leeway
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    copied_body,
    find,
    map_operands,
    operands,
    reads,
    walk,
    without_variables,
)
from halfconv.ir.types import FLOAT
from halfconv.passes.maths.reciprocals import across_lanes
from halfconv.passes.maths.terms import (
    MODERATE,
    ROOT_2,
    Product,
    is_constant,
    is_moderate,
    library,
    multiplied,
    number,
    plain_value,
    product_of,
    with_expressions,
)

_MOST_FACTORS = 4  # Of a power that is multiplied out.


def simplify(leeway: Leeway) -> Function:
    function = leeway.flow.function
    result = with_expressions(function, _Algebra(leeway).visit)
    if result is function:
        return function
    unused = {one for one in reads(function.body) - reads(result.body) if one.space == "local"}
    return replace(result, body=copied_body(without_variables(result.body, unused)))


class _Algebra:
    def __init__(self, leeway: Leeway) -> None:
        self.leeway, self.flow, body = leeway, leeway.flow, leeway.flow.function.body
        self.changing, self.varying = assigned(body), across_lanes(self.flow)
        uses = Counter(one.symbol for one in find(body, ir.Read))
        self.named: dict[Symbol, Expr] = {
            one.symbol: one.value for one in find(body, ir.Declare) if one.value and self._names_product(one)
        }
        self.used_once = {symbol: value for symbol, value in self.named.items() if uses[symbol] == 1}
        quotients = (one for one in find(body, ir.Binary) if one.op == "/" and one.type == FLOAT)
        roots = (self._root_in(one.right) for one in quotients if leeway.allows(one))
        self.inverted = {root[0] for root in roots if root}  # The values whose inverse root is taken.

    def _names_product(self, stmt: ir.Declare) -> bool:
        """Whether its value, a product or a root, could be worked out wherever it is read."""
        if stmt.symbol.type != FLOAT or getattr(stmt.value, "op", None) not in ("*", "sqrt"):
            return False
        is_pure = not contains(stmt, ir.Load, ir.Foreign, ir.Helper, ir.Collective)
        is_local = all(one.space != "module" for one in reads(stmt))
        return is_pure and is_local and not ({stmt.symbol} | reads(stmt)) & self.changing

    def _root_in(self, divisor: Expr) -> tuple[Expr, Product] | None:
        """`y` and `u` in `u * sqrtf(y)`, where `u` is a moderate value that lanes share."""
        value = self.named.get(divisor.symbol, divisor) if isinstance(divisor, ir.Read) else divisor
        if is_constant(value) or not is_moderate(self.flow, value):
            return None
        whole = product_of(value)
        root = next((one for one in whole.factors if isinstance(one, ir.Call) and one.op == "sqrt"), None)
        others = tuple(one for one in whole.factors if one is not root)
        is_shared = all(
            id(one) not in self.varying and self.flow.range(one).magnitude in MODERATE for one in others
        )
        if root is None or not is_shared or root.arguments[0].type != FLOAT:
            return None
        # Through a variable the root is taken a second time, which pays only if the first then goes.
        is_gain = value is divisor or self.leeway.has_fixed_range(root.arguments[0], MODERATE)
        return (root.arguments[0], whole._replace(factors=others)) if is_gain else None

    def visit(self, expr: Expr) -> Expr:
        if expr.type != FLOAT or not self.leeway.allows(expr):
            return map_operands(expr, self.visit)
        if not operands(expr) or is_constant(expr):
            return expr
        if is_moderate(self.flow, expr) and (polynomial := self._by_horner(expr)):
            return polynomial
        if chain := self._as_chain(expr):
            return chain
        product, is_better = self._product(expr)
        return product.expr if is_better else map_operands(expr, self.visit)

    def _as_chain(self, expr: Expr) -> Expr | None:
        """`a * a + b * b + c` fuses both products once it starts from `c`. No term may cancel another."""
        terms = _written(expr, "+")
        plain = [term for term in terms if len(_written(term, "*")) == 1 or is_constant(term)]
        if len(terms) < 3 or not plain or any(plain[0] is term for term in terms[:2]):
            return None
        if any(self.flow.range(term).low < 0 for term in terms):
            return None
        ordered = [plain[0], *(term for term in terms if term is not plain[0])]
        return reduce(lambda left, right: ir.binary("+", left, right), map(self.visit, ordered))

    def _product(self, expr: Expr) -> tuple[Product, bool]:
        """With its factors rewritten, and whether that is worth departing from the author's form."""
        if not is_moderate(self.flow, expr):
            return Product(), False
        whole = product_of(expr)
        parts = [self._factor(factor) for factor in whole.factors]
        constants = len(whole.constants) + (abs(whole.scale) != 1)
        has_tanh = any(map(_tanh_of, whole.factors)) and constants > 0
        gathered = sum(is_constant(part) for part in _written(expr, "*")) > 1
        if not (any(parts) or has_tanh or (gathered and not _leads_with_constants(expr))):
            return whole, False
        product = whole.coefficient
        for factor, part in zip(whole.factors, parts, strict=True):
            product = product.times(part or Product(1, (), (self.visit(factor),)))
        return _with_tanh_scaled(product), True

    def _factor(self, expr: Expr) -> Product | None:
        """None if no rule applies to it."""
        match expr:
            case ir.Binary("/", left, right) if is_constant(right) and is_moderate(self.flow, right):
                value = plain_value(right)
                inverse = Product(1 / value) if value else Product(1, (ir.binary("/", number(1), right),))
                return self._rewritten(left).times(inverse)
            case ir.Binary("/", left, right) if root := self._root_in(right):
                square, rest = root
                inverses = [library("rsqrt", self.visit(square))]
                inverses += [ir.binary("/", number(1), rest.expr)] if rest != Product() else []
                return self._rewritten(left).times(Product(1, (), (multiplied(inverses),)))
            case ir.Call(_, (square,), "sqrt") if square in self.inverted:
                if self.leeway.has_fixed_range(square, MODERATE):
                    return Product(1, (), (self.visit(square), library("rsqrt", self.visit(square))))
            case ir.Call(_, (base, exponent), "pow") if base.type == FLOAT:
                return self._power(base, plain_value(exponent))
            case ir.Call(_, (argument,), "erfc"):
                return self._distribution(argument, -1)
            case ir.Binary("+" | "-" as op, one, ir.Call(_, (argument,), "erf")) if plain_value(one) == 1:
                return self._distribution(argument, 1 if op == "+" else -1)
            case ir.Binary("+", ir.Call(_, (argument,), "erf"), one) if plain_value(one) == 1:
                return self._distribution(argument, 1)
        return None

    def _rewritten(self, expr: Expr) -> Product:
        result = self.visit(expr)
        return product_of(result) if is_moderate(self.flow, expr) else Product(1, (), (result,))

    def _distribution(self, argument: Expr, sign: int) -> Product:
        """`1 + erf(sign * argument)`."""
        scaled = self._rewritten(argument).times(Product(sign * ROOT_2))
        return Product(2, (), (library("normcdf", scaled.expr),))

    def _power(self, base: Expr, exponent: float | None) -> Product | None:
        if exponent in (0.5, -0.5):
            return Product(1, (), (library("sqrt" if exponent == 0.5 else "rsqrt", self.visit(base)),))
        if exponent is None or not exponent.is_integer() or not 1 <= abs(exponent) <= _MOST_FACTORS:
            return None
        power = multiplied([self.visit(base)] * int(abs(exponent)))
        return Product(1, (), (power if exponent > 0 else ir.binary("/", number(1), power),))

    def _by_horner(self, expr: Expr) -> Expr | None:
        """For a constant times a sum of powers of one value, where that saves products."""
        whole = product_of(expr)
        if len(whole.factors) != 1 or not _is_sum(whole.factors[0]):
            return None
        terms = self._terms(whole.factors[0], whole.coefficient)
        atoms = {factor for term in terms or () for factor in term.factors}
        powers = {len(term.factors): term.coefficient for term in terms or ()}
        if not terms or len(atoms) != 1 or len(powers) < len(terms) or max(powers) < 3:
            return None
        atom, least = self.visit(atoms.pop()), min(powers)
        step = math.gcd(*(power - least for power in powers))
        rising = multiplied([atom] * step)
        result = powers[max(powers)].expr
        for power in range(max(powers) - step, least - 1, -step):
            result = ir.binary("*", result, rising)
            result = ir.binary("+", result, powers[power].expr) if power in powers else result
        return multiplied([*[atom] * least, result])

    def _terms(self, expr: Expr, coefficient: Product) -> list[Product] | None:
        if isinstance(expr, ir.Binary) and _is_sum(expr):
            left = self._terms(expr.left, coefficient)
            right = self._terms(expr.right, coefficient.times(Product(-1 if expr.op == "-" else 1)))
            return left + right if left and right else None
        term = self._multiplied_out(expr)
        return term and [coefficient.times(term)]

    def _multiplied_out(self, expr: Expr) -> Product | None:
        """It looks into powers, and into variables that only name a product."""
        if not is_moderate(self.flow, expr):
            return None
        whole = product_of(expr)
        result = whole.coefficient
        for factor in whole.factors:
            part: Product | None = Product(1, (), (factor,))
            match factor:
                case ir.Read(symbol) if (
                    symbol in self.used_once and _written(self.used_once[symbol], "*")[1:]
                ):
                    part = self._multiplied_out(self.used_once[symbol])
                case ir.Call(_, (base, exponent), "pow") if base.type == FLOAT:
                    count = plain_value(exponent) or 0
                    if count in range(1, _MOST_FACTORS + 1):
                        part = Product(1, (), (base,) * int(count))
            if part is None:
                return None
            result = result.times(part)
        return result


def _is_sum(expr: Expr) -> bool:
    return isinstance(expr, ir.Binary) and expr.op in ("+", "-")


def _written(expr: Expr, op: str) -> list[Expr]:
    """Its terms or its factors."""
    if isinstance(expr, ir.Binary) and expr.op == op:
        return _written(expr.left, op) + _written(expr.right, op)
    return [expr]


def _leads_with_constants(expr: Expr) -> bool:
    """Whether one subtree has them all, so that the compiler multiplies them as they stand."""
    count = sum(map(is_constant, _written(expr, "*")))
    subtrees = (one for one in walk(expr) if isinstance(one, ir.Binary) and is_constant(one))
    return any(len(_written(one, "*")) == count for one in subtrees)


def _tanh_of(factor: Expr) -> Expr | None:
    """The call in `1 + tanh(u)`."""
    match factor:
        case ir.Binary("+", one, ir.Call(op="tanh") as call) if plain_value(one) == 1:
            return call
        case ir.Binary("+", ir.Call(op="tanh") as call, one) if plain_value(one) == 1:
            return call
    return None


def _with_tanh_scaled(product: Product) -> Product:
    """`c * (1 + tanh(u))` is one fused operation once the constant is inside."""
    for position, factor in enumerate(product.factors):
        if (call := _tanh_of(factor)) and product.coefficient != Product():
            constant = product.coefficient.expr
            inside = ir.binary("+", ir.binary("*", constant, call), constant)
            return Product(1, (), (*product.factors[:position], inside, *product.factors[position + 1 :]))
    return product
