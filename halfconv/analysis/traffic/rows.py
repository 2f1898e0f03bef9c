"""The helpers of emit/kernel_helpers/6_rows.cuh, as plain code whose addresses can be worked out."""

from halfconv.analysis.accesses import element_bytes
from halfconv.analysis.traffic.redundancy import lanes_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, binary, converted, number
from halfconv.ir.traverse import copied
from halfconv.ir.types import LONG


def spelt_out(expr: Expr) -> Expr:
    """Any other expression comes back as it is."""
    match expr:
        case ir.Helper("past_aligned" | "until_aligned" as name, (address, ir.Literal(int(width)))):
            size = number(element_bytes(address.type), LONG)
            element = binary("/", ir.Helper("trusted", (address,), type=LONG), size)
            element = element if name == "past_aligned" else binary("-", number(0, LONG), element)
            return converted(binary("&", element, number(width - 1, LONG)), expr.type)
        case ir.Helper("load_across", (start, shift)):
            low, high = (
                ir.Load(copied(start), number(at), type=expr.type, span=expr.span)
                for at in (0, lanes_of(expr.type))
            )
            nothing = ir.Aggregate((), type=expr.type)
            second = ir.Select(binary("!=", shift, number(0)), high, nothing, type=expr.type)
            return ir.Aggregate((low, second), type=expr.type)
    return expr
