"""Moves what is the same in every round out of a packed loop that is sure to run and stores to no memory.

    for (line...) y[line] = hmul(broadcast(half(a)), x[line]);        ->        a_lanes = broadcast(half(a));
                                                                                for (line...) ...

A conversion to half is assembly, which the compiler repeats in each unrolled round.
"""

from collections import Counter

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, read
from halfconv.ir.traverse import defined, map_operands, reads, walk
from halfconv.ir.types import Pack


def hoisted(work: Body, moving: set[Symbol]) -> tuple[Body, Body]:
    """What does not depend on `moving`, and the rest."""
    settings = Counter(
        stmt.symbol for stmt in walk(work) if isinstance(stmt, ir.Assign | ir.Declare) and stmt.value
    )
    moving, ahead, rest = moving | defined(work), list[Stmt](), list[Stmt]()
    shared: dict[tuple[Expr, str], Symbol] = {}  # Zeros of either sign are equal, and their text is not.

    def expression(expr: Expr) -> Expr:
        if not isinstance(expr, ir.Helper) or expr.name != "broadcast" or reads(expr) & moving:
            return map_operands(expr, expression)
        if (key := (expr, repr(expr))) not in shared:
            names = [symbol.name for symbol in reads(expr)]
            shared[key] = Symbol(f"{min(names)}_lanes" if names else "constant", expr.type, const=True)
            ahead.append(ir.Declare(shared[key], expr))
        return read(shared[key])

    for stmt in work:
        match stmt:
            case ir.Assign(symbol, Expr() as value) | ir.Declare(symbol, Expr() as value) if (
                settings[symbol] == 1 and not isinstance(symbol.type, Pack) and not reads(value) & moving
            ):
                rest = [one for one in rest if not (isinstance(one, ir.Declare) and one.symbol is symbol)]
                ahead.append(stmt if isinstance(stmt, ir.Declare) else ir.Declare(symbol, value))
                moving.discard(symbol)
            case _:
                rest.append(map_operands(stmt, expression))
    return tuple(ahead), tuple(rest)
