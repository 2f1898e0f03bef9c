"""Under --fast-math, picks the hardware's approximate instructions, once precision is chosen.

    y[i] = __float2half(expf(u) / v);    ->    y[i] = __float2half(fast_exp2(1.442695f * u) * fast_rcp(v));

`Leeway` says which values may move. Each rule here takes the cheapest form whose weak spot, such as a
flushed subnormal or an error that is absolute, the value cannot reach. docs/fast-math.md lists them.
"""

import math
from dataclasses import replace

from halfconv.analysis.flows import copied
from halfconv.analysis.intervals import Interval
from halfconv.analysis.leeway import LOGARITHMS, Leeway
from halfconv.analysis.magnitudes import NORMAL, operator_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function
from halfconv.ir.traverse import contains, copied_body, find, map_operands, operands
from halfconv.ir.types import FLOAT, HALF, is_narrow
from halfconv.passes.maths.reciprocals import (
    MODEST,
    across_lanes,
    has_normal_reciprocal,
    is_quotient,
    widened,
    widened_source,
    with_shared_operand,
)
from halfconv.passes.maths.terms import (
    LOG2_E,
    Product,
    helper,
    is_constant,
    is_moderate,
    library,
    number,
    plain_value,
    product_of,
    with_expressions,
)

_TO_BASE_2 = {"exp": LOG2_E, "exp2": 1.0, "exp10": math.log2(10)}
_FROM_BASE_2 = {"log": math.log(2), "log2": 1.0, "log10": math.log10(2)}
_FUNCTIONS = ("sqrt", "rsqrt", "pow", "sin", "cos", "tanh", "erf", "erfc", "normcdf")
APPROXIMATED = ("/", *_FUNCTIONS, *_TO_BASE_2, *LOGARITHMS)

_ONLY_APPROXIMATE = ("tanh", "normcdf")  # Half has no other form of these.
_HALF_DIVISORS = Interval(2.0**-14, 2.0**14)  # Their reciprocals are normal halves.
_HALF_SQUARES = Interval(2.0**-30, 2.0**30)
_NEAR_ONE = Interval(1 - 2.0**-7, 1 + 2.0**-7)
_MOST_SHIFT = 128  # Up to here, scaling a difference's sides apart costs the exponential under 1e-5.
_MOST_EXPONENT = 64  # Of a power, which multiplies the logarithm's error.
_MOST_ANGLE = 2.0**24


def approximate(leeway: Leeway, may_narrow: bool) -> Function:
    """`may_narrow` lets it move a last scaling from float to half."""
    function = leeway.flow.function
    result = with_expressions(function, _Approximator(leeway, may_narrow).visit)
    return result if result is function else replace(result, body=copied_body(result.body))


def with_folded_constants(function: Function) -> Function:
    """CUDA's own conversion is assembly, which only the last stage of the compiler folds."""

    def visit(expr: Expr) -> Expr:
        match expr:
            case ir.Convert(operand, None) if expr.type == HALF and operand.type == FLOAT:
                is_finite = all(math.isfinite(one.value) for one in find(operand, ir.Literal))
                if is_finite and is_constant(operand) and not contains(operand, ir.Call):
                    return replace(helper("half_constant", "convert", operand), type=HALF)
        return map_operands(expr, visit)

    return with_expressions(function, visit)


def _note_flushes(leeway: Leeway) -> None:
    """Tells `leeway.magnitudes` of the exponentials that need no subnormal results."""
    for expr in leeway.flow.nodes.values():
        if expr.type == FLOAT and operator_of(expr) in _TO_BASE_2 and leeway.allows(expr):
            (argument,) = operands(expr)
            is_normal = leeway.flow.range(argument).low * _TO_BASE_2[operator_of(expr)] > -126
            if _is_below_maximum(leeway, argument):
                leeway.magnitudes.given[id(expr)] = Interval(NORMAL.low, MODEST)
            elif is_normal or not leeway.is_magnified_if_tiny(expr):
                leeway.magnitudes.given[id(expr)] = Interval(NORMAL.low, math.inf)


def _is_below_maximum(leeway: Leeway, argument: Expr) -> bool:
    """`exp(x - largest)` is weighed against a term that is 1."""
    flow = leeway.flow
    scaled = flow.closure(
        [argument], lambda one: flow.float_inputs(one) if operator_of(one) in ("", "*") else []
    )
    shifts = [operands(one)[1] for one in scaled if operator_of(one) == "-" and len(operands(one)) == 2]
    values = copied(flow, shifts)
    tests = (one for one in flow.nodes.values() if operator_of(one) in ("<", ">", "<=", ">=", "lt", "gt"))
    compared = {side for test in tests for side in operands(test)}
    return any(operator_of(one) == "max" or (isinstance(one, ir.Read) and one in compared) for one in values)


class _Approximator:
    def __init__(self, leeway: Leeway, may_narrow: bool) -> None:
        self.may_narrow = may_narrow
        self.leeway, self.flow, self.magnitudes = leeway, leeway.flow, leeway.magnitudes
        _note_flushes(leeway)
        self.shared = set(map(id, with_shared_operand(leeway, with_products=True)))
        self.varying = across_lanes(self.flow)

    def visit(self, expr: Expr) -> Expr:
        op, found = operator_of(expr), None
        if isinstance(expr, ir.Call) and is_narrow(expr.type) and op in APPROXIMATED:
            found = self._in_half(expr, op) if expr.type == HALF and self.leeway.allows(expr) else None
            if found is None and op in _ONLY_APPROXIMATE:
                found = ir.converted(library(op, self._wide(expr.arguments[0])), expr.type)
        elif isinstance(expr, ir.Convert) and expr.type == HALF and self.may_narrow:
            found = self._normalised(expr.operand) if self.leeway.allows(expr) else None
        elif expr.type == FLOAT and op in (*APPROXIMATED, "+", "-") and not is_constant(expr):
            is_ours = all(part.type == FLOAT for part in operands(expr)) and self.leeway.allows(expr)
            found = self._in_float(expr, op) if is_ours else None
        return found or map_operands(expr, self.visit)

    def _wide(self, expr: Expr) -> Expr:
        """A quotient of halves takes its reciprocal in float anyway, so it stays there."""
        if expr.type == HALF and is_quotient(expr) and self.leeway.allows(expr):
            return self._quotient(expr)
        return widened(self.visit(expr))

    def _in_half(self, call: ir.Call, op: str) -> Expr | None:
        """Roots are one approximate instruction as they stand."""
        first = call.arguments[0]
        if op == "exp2":
            return _half("exp2_approx", "exp2", self.visit(first))
        if op == "exp":
            return _half("exp2_approx", "exp2", self._half_scaled(first, LOG2_E))
        if op == "tanh":
            return _half("tanh_approx", "tanh", self.visit(first))
        if op == "normcdf":  # The compiler shares the odd part between an argument and its negative.
            is_negated = isinstance(first, ir.Call) and first.op == "neg"
            odd = _half("erf_approx", "erf", self.visit(operands(first)[0] if is_negated else first))
            return _half("fma", "fma", odd, _half_number(-0.5 if is_negated else 0.5), _half_number(0.5))
        if op == "/" and self.magnitudes.of(call.arguments[1]) in _HALF_DIVISORS:
            inverse = _half("rcp", "rcp", self.visit(call.arguments[1]))
            return inverse if _is_one(first) else _half("mul", "mul", self.visit(first), inverse)
        found = None if op in ("sqrt", "rsqrt") else self._in_float(call, op)
        return found and ir.converted(found, HALF)

    def _normalised(self, expr: Expr) -> Expr | None:
        """A half times a float that lanes share, such as 1 / total, which half itself may not hold.

        Its root is applied twice. What lies between is the geometric mean of the half and the result.
        """
        if not isinstance(expr, ir.Binary) or expr.op not in ("*", "/") or expr.type != FLOAT:
            return None
        value, shared = expr.left, expr.right
        if expr.op == "*" and not isinstance(shared, ir.Read):
            value, shared = shared, value
        size = self.magnitudes.of(shared)
        is_in_range = size.high <= _HALF_SQUARES.high if expr.op == "*" else size.low >= _HALF_SQUARES.low
        if id(expr) not in self.shared or not is_in_range or not self.magnitudes.is_never_negative(shared):
            return None
        if not any(map(self.leeway.is_total, self.flow.closure([shared], self.flow.float_inputs))):
            return None  # A rate that launches apply again and again would show the root's rounding.
        match value:
            case ir.Convert(operand) if operand.type == HALF:
                narrow = self.visit(operand)
            case ir.Call(_, (ir.Convert(operand),), "exp") if operand.type == HALF:
                if self.flow.range(value) not in _HALF_DIVISORS:
                    return None
                narrow = _half("exp2_approx", "exp2", self._half_scaled(operand, LOG2_E))
            case _:
                return None
        op = "sqrt" if expr.op == "*" else "rsqrt"
        root = ir.converted(helper(f"fast_{op}", op, self.visit(shared)), HALF)
        return _half("mul", "mul", _half("mul", "mul", narrow, root), root)

    def _half_scaled(self, expr: Expr, scale: float) -> Expr:
        """A constant factor takes the scale in, if half still holds it."""
        match expr:
            case ir.Call("neg", (operand,)):
                return self._half_scaled(operand, -scale)
            case ir.Call("mul", (a, b)):
                for factor, other in ((a, b), (b, a)):
                    if self._is_shared_factor(factor, Interval(2.0**-14, 2.0**15)):
                        scaled = product_of(self._wide(factor)).times(Product(scale)).expr
                        return _half("mul", "mul", ir.converted(scaled, HALF), self.visit(other))
        return _half("mul", "mul", self.visit(expr), _half_number(scale))

    def _is_shared_factor(self, expr: Expr, limits: Interval) -> bool:
        is_shared = id(expr) not in self.varying and widened_source(expr).type == FLOAT
        return is_shared and self.flow.range(expr).magnitude in limits

    def _in_float(self, expr: Expr, op: str) -> Expr | None:
        """Its operands may be halves."""
        first, *others = operands(expr)
        if op in ("+", "-"):
            return self._logistic(expr)
        if op == "/":
            return self._quotient(expr) if is_quotient(expr) else None
        if op in _TO_BASE_2:
            return self._exponential(expr, first, _TO_BASE_2[op])
        if op in LOGARITHMS:
            return Product(_FROM_BASE_2[op], (), (self._logarithm(first),)).expr
        is_normal = self.magnitudes.is_never_subnormal(widened_source(first))
        match op:
            case "sqrt":
                return helper("fast_sqrt" if is_normal else "fast_sqrt_full", op, self._wide(first))
            case "rsqrt" if is_normal:
                return helper("fast_rsqrt", op, self._wide(first))
            case "sin" | "cos" if self.flow.range(first).greatest <= _MOST_ANGLE or self.leeway.is_noisy(
                first
            ):
                return helper(f"fast_{op}", op, self._wide(first))
            case "tanh" if self.leeway.allows_short(expr) and not self.leeway.may_cancel_later(expr):
                return helper("fast_tanh", op, self._wide(first))
            case "normcdf" if self._has_plain_tail(expr, first):
                if isinstance(wide := self._wide(first), ir.Unary) and wide.op == "-":
                    return helper("fast_normcdf_above", "normcdf_above", wide.operand)
                return helper("fast_normcdf", op, wide)
            case "pow":
                return self._power(first, others[0])
        return None

    def _has_plain_tail(self, call: Expr, argument: Expr) -> bool:
        """The fit loses its digits where half has underflowed."""
        is_hidden = self.leeway.stored == HALF and not self.leeway.is_magnified_if_tiny(call)
        return self.leeway.allows_short(call) and (is_hidden or self.flow.range(argument).low >= -7)

    def _quotient(self, quotient: Expr) -> Expr:
        dividend, divisor = operands(quotient)
        if not has_normal_reciprocal(self.leeway, quotient):
            name = "divided" if id(quotient) in self.shared else "fast_divide"
            return helper(name, "fdivide", self._wide(dividend), self._wide(divisor))
        wide = self._wide(divisor)
        inverse = ir.binary("/", number(1), wide) if is_constant(wide) else helper("fast_rcp", "rcp", wide)
        return inverse if _is_one(dividend) else ir.binary("*", self._wide(dividend), inverse)

    def _exponential(self, call: Expr, argument: Expr, scale: float) -> Expr:
        name = "fast_exp2" if id(call) in self.magnitudes.given else "fast_exp2_full"
        return helper(name, "exp2", self._scaled(argument, scale))

    def _scaled(self, expr: Expr, scale: float) -> Expr:
        """`scale` times it, in as few instructions for each lane as can be."""
        if scale == 1:
            return self._wide(expr)
        match expr:
            case ir.Binary("-", left, right) if self.magnitudes.of(left).high <= _MOST_SHIFT:
                if isinstance(right, ir.Read) and self.magnitudes.of(right).high <= _MOST_SHIFT:
                    shift = ir.binary("*", number(-scale), right)
                    return library("fma", self.visit(left), number(scale), shift)
            case ir.Binary("*", left, right) if _has_no_constant(expr):
                for factor, other in ((left, right), (right, left)):
                    if self._is_shared_factor(factor, Interval(0, NORMAL.high / 4)):
                        return ir.binary("*", self._scaled(factor, scale), self.visit(other))
        wide = self._wide(expr)
        product = product_of(wide) if is_moderate(self.flow, expr) else Product(1, (), (wide,))
        return product.times(Product(scale)).expr

    def _logarithm(self, argument: Expr) -> Expr:
        """To base 2. The instruction's error near 1 is absolute, which noisy data cannot show."""
        known, source = self.flow.range(argument), widened_source(argument)
        is_far = known.high < _NEAR_ONE.low or known.low > _NEAR_ONE.high
        if not (is_far or self.leeway.is_noisy(source)):
            return helper("fast_log2_near_1", "log2", self._wide(argument))
        if self.magnitudes.is_never_subnormal(source):
            return helper("fast_log2", "log2", self._wide(argument))
        return ir.Call("__log2f", (self._wide(argument),), "log2", type=FLOAT)

    def _power(self, base: Expr, exponent: Expr) -> Expr | None:
        """A negative base has powers only for whole exponents, and 0 * inf must not arise."""
        fixed, constant = plain_value(exponent), plain_value(base)
        if constant is not None and constant > 0 and constant != 1:
            return helper("fast_exp2_full", "exp2", self._scaled(exponent, math.log2(constant)))
        sizes = self.magnitudes.of(exponent)
        is_positive = self.flow.range(base).low > 0 and self.flow.range(base).high < math.inf
        is_fraction = fixed is not None and not fixed.is_integer()
        if sizes.high > _MOST_EXPONENT or not (is_fraction or (is_positive and not is_constant(base))):
            return None
        logarithm = ir.Call("__log2f", (self.visit(base),), "log2", type=FLOAT)
        return helper("fast_exp2_full", "exp2", ir.binary("*", self.visit(exponent), logarithm))

    def _logistic(self, total: Expr) -> Expr | None:
        """`c * tanh(u) + c` is `2c / (1 + exp(-2u))`, which keeps its digits where the sum cancels."""
        if not isinstance(total, ir.Binary):
            return None
        left, right = (
            product_of(total.left),
            product_of(total.right).times(Product(-1 if total.op == "-" else 1)),
        )
        constant, term = (left, right) if right.factors else (right, left)
        match term.factors:
            case [ir.Call(_, (argument,), "tanh")] if argument.type == FLOAT and not constant.factors:
                if term.constants == constant.constants and abs(term.scale) == abs(constant.scale) != 0:
                    power = self._scaled(argument, -2 * LOG2_E * term.scale / constant.scale)
                    divisor = ir.binary("+", number(1), helper("fast_exp2", "exp2", power))
                    return constant.times(Product(2, (), (helper("fast_rcp", "rcp", divisor),))).expr
        return None


def _half(name: str, op: str, *arguments: Expr) -> Expr:
    return ir.Call(name, arguments, op, type=HALF, span=arguments[0].span)


def _half_number(value: float) -> Expr:
    return ir.converted(number(value), HALF)


def _is_one(expr: Expr) -> bool:
    return plain_value(widened_source(expr)) == 1


def _has_no_constant(expr: Expr) -> bool:
    product = product_of(expr)
    return abs(product.scale) == 1 and not product.constants
