"""The operations that OpenCL does on whole vectors, with the bits that each lane would get alone.

    for (lane = 0; lane < 8; ++lane)
      y_lanes[lane] = a * x_lanes[lane] + 1;        ->        y_lanes = a * x_lanes + 1;

Functions such as `exp` are not among them: runtimes use another approximation for vectors than for scalars.
"""

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr
from halfconv.ir.traverse import find, operands
from halfconv.ir.types import BOOL, DOUBLE, FLOAT, is_integer, is_narrow

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_EXACT = ("fabs", "fmin", "fmax", "min", "max", "fma", "sqrt", "floor", "ceil", "trunc", "rint", "copysign")
EXACT_IF_NARROW = (*_ARITHMETIC.values(), *_COMPARISONS.values(), *_EXACT, "neg", "abs")


def vector_operation(expr: Expr) -> str | None:
    """Its helper, or for a call its function."""
    takes_floats = all(one.type in (FLOAT, DOUBLE) for one in operands(expr))
    match expr:
        case ir.Binary(op) if takes_floats:
            return (_ARITHMETIC | _COMPARISONS).get(op)
        case ir.Binary("&&" | "||" as op):
            return "and" if op == "&&" else "or"
        case ir.Unary("-") if takes_floats:
            return "neg"
        case ir.Unary("!", operand) if operand.type == BOOL:
            return "not"
        case ir.Convert(operand) if expr.type == FLOAT and is_narrow(operand.type):
            return "widened"
        case ir.Convert() if takes_floats and expr.type in (FLOAT, DOUBLE):
            return "converted"
        case ir.Select() if expr.type in (FLOAT, DOUBLE):
            return "select"
        case ir.Call(name, arguments, _, None) if takes_floats and name in _EXACT:
            return name if all(one.type == expr.type for one in arguments) else None
    return None


def is_product(expr: Expr) -> bool:
    """Whether a compiler may fuse it with the sum that it is a term of."""
    name = vector_operation(expr)
    return name == "mul" or (name == "neg" and is_product(operands(expr)[0]))


def divides_integers(expr: Expr) -> bool:
    """A CPU may stop at that, in a lane that would not have done it."""
    return any(node.op in ("/", "%") and is_integer(node.type) for node in find(expr, ir.Binary))
