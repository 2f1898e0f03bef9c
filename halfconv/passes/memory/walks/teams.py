"""The threads that share a row, and how they pool their results."""

from dataclasses import replace

from halfconv.analysis.iterations import Fold
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, coordinate, number, read
from halfconv.ir.traverse import map_operands
from halfconv.ir.types import FLOAT, INT, UNSIGNED, VOID, Array

BLOCK, WORK_GROUP = 256, 64
_EVERY_LANE = ir.Literal(0xFFFFFFFF, text="0xffffffffu", type=UNSIGNED)


class Warp:
    name, size, block = "a warp", ir.WARP, BLOCK

    def __init__(self) -> None:
        self.lane = Symbol("member", INT, const=True)
        self.declarations: dict[object, ir.Declare] = {}

    def place(self) -> tuple[Expr, Expr]:
        """Which team a thread is in, and which member it is."""
        size = number(self.size, UNSIGNED)
        thread, teams = coordinate("threadIdx"), number(self.block // self.size, UNSIGNED)
        first = binary("*", coordinate("blockIdx"), teams)
        return binary("+", first, binary("/", thread, size)), binary("%", thread, size)

    def meeting(self) -> Stmt:
        return ir.Evaluate(ir.Collective("sync", _EVERY_LANE, number(self.size), type=VOID))

    def gathered(self, fold: Fold) -> Body:
        """Gives every member the team's result."""
        gap, other = Symbol("gap", INT), Symbol("other", fold.symbol.type, const=True)
        arguments = read(fold.symbol), read(gap)
        exchange = ir.Collective("shfl_xor", _EVERY_LANE, number(self.size), arguments, type=other.type)
        return (self.halving(gap, (ir.Declare(other, exchange), joined(fold, read(other)))),)

    def halving(self, gap: Symbol, body: Body) -> ir.Loop:
        step = ir.Assign(gap, binary(">>", read(gap), number(1)), sugar="op=")
        start = ir.Declare(gap, number(self.size // 2))
        return ir.Loop((start,), binary(">", read(gap), number(0)), body, (step,), pragma="unroll")


class WorkGroup(Warp):
    name, size, block = "a work-group", WORK_GROUP, WORK_GROUP

    def place(self) -> tuple[Expr, Expr]:
        return coordinate("blockIdx"), coordinate("threadIdx")

    def meeting(self) -> Stmt:
        return ir.Barrier("CLK_GLOBAL_MEM_FENCE")

    def gathered(self, fold: Fold) -> Body:
        type_, lane, gap = fold.symbol.type, read(self.lane), Symbol("gap", INT)
        fresh = ir.Declare(Symbol("parts", Array(type_, self.size), "shared"))
        parts = read(self.declarations.setdefault(type_, fresh).symbol)
        other, put = Symbol("other", type_, const=True), ir.Store(parts, lane, read(fold.symbol))
        step = (
            ir.Declare(other, ir.load(parts, binary("+", lane, read(gap)))),
            joined(fold, read(other)),
            put,
        )
        tree = self.halving(gap, (ir.If(binary("<", lane, read(gap)), step), ir.Barrier()))
        result = ir.Assign(fold.symbol, ir.load(parts, number(0)))
        return replace(put), ir.Barrier(), replace(tree, pragma=None), result, ir.Barrier()


def pooled(fold: Fold) -> Body | None:
    """`Warp.gathered` as one call, where a helper does the same. Packing could not see into it."""
    call = fold.update.value if isinstance(fold.update, ir.Assign) else None
    kind = "sum" if fold.is_sum else call.op if isinstance(call, ir.Call) else None
    if not kind or fold.symbol.type != FLOAT:
        return None
    return (ir.Assign(fold.symbol, ir.Helper(f"warp_{kind}", (read(fold.symbol),), type=FLOAT)),)


def joined(fold: Fold, other: Expr) -> Stmt:
    symbol, update = fold.symbol, fold.update
    if fold.is_sum:
        return ir.Assign(symbol, binary("+", read(symbol), other), sugar="op=")
    if isinstance(update, ir.Assign):
        assert isinstance(update.value, ir.Call)
        return ir.Assign(symbol, replace(update.value, arguments=(read(symbol), other), macro=None))
    test = map_operands(update.condition, lambda side: read(symbol) if side == read(symbol) else other)
    return ir.If(test, (ir.Assign(symbol, replace(other)),))
