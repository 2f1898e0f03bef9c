"""The operations that OpenCL does on whole vectors, with the bits that each lane would get alone.

    for (lane = 0; lane < 8; ++lane)
      y_lanes[lane] = a * x_lanes[lane] + 1;        ->        y_lanes = a * x_lanes + 1;

Functions such as `exp` are not among them: runtimes use another approximation for vectors than for scalars.
Nor is anything in double, which a device may lack although the kernel has a literal such as 0.5.
"""

from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr
from halfconv.ir.traverse import Tree, find, operands, walk
from halfconv.ir.types import BOOL, FLOAT, Array, Pack, Pointer, is_integer, is_narrow

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div"}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_EXACT = ("fabs", "fmin", "fmax", "min", "max", "fma", "sqrt", "floor", "ceil", "trunc", "rint", "copysign")
EXACT_IF_NARROW = (*_ARITHMETIC.values(), *_COMPARISONS.values(), *_EXACT, "neg", "abs")


def vector_operation(expr: Expr) -> str | None:
    """Its helper, or for a call its function."""
    takes_floats = all(one.type == FLOAT for one in operands(expr))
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
        case ir.Select() if expr.type == FLOAT:
            return "select"
        case ir.Call(name, arguments, _, None) if takes_floats and name in _EXACT:
            return name if all(one.type == expr.type for one in arguments) else None
    return None


def is_product(expr: Expr) -> bool:
    """Whether a compiler may fuse it with the sum that it is a term of."""
    name = vector_operation(expr)
    return name == "mul" or (name == "neg" and is_product(operands(expr)[0]))


def only_selects(body: Body) -> bool:
    """Whether a packed branch is harmless with no lane active, and cheaper than the test for that."""
    is_costly = any(
        isinstance(node, ir.Load | ir.Foreign)
        or (isinstance(node, ir.Call) and node.name not in EXACT_IF_NARROW)
        or (
            isinstance(node, ir.Helper)
            and any(isinstance(one.type, Pointer | Array) for one in node.arguments)
        )
        for node in walk(body)
    )
    sets_packs = all(
        isinstance(stmt, ir.Assign | ir.Declare)
        and isinstance(stmt.symbol.type, Pack)
        and (isinstance(stmt, ir.Assign) or not stmt.symbol.authored)
        for stmt in code_of(body)
    )
    return sets_packs and not is_costly and not divides_integers(body)


def divides_integers(tree: Tree) -> bool:
    """A CPU may stop at that, in a lane that would not have done it."""
    return any(node.op in ("/", "%") and is_integer(node.type) for node in find(tree, ir.Binary))
