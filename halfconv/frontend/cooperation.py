"""Lowers barriers, fences and the operations of warps."""

import re
from dataclasses import replace
from typing import Any

from halfconv.frontend.clang import Cursor
from halfconv.frontend.expressions import Unit
from halfconv.frontend.shared import Shared
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol
from halfconv.ir.traverse import map_bodies, reads
from halfconv.ir.types import INT, UNSIGNED, VOID, Scalar

WHOLE_WARP = ir.Literal(0xFFFFFFFF, text="0xffffffff", type=UNSIGNED)

_COLLECTIVE = re.compile(r"__(shfl|shfl_xor|shfl_up|shfl_down|ballot|any|all)_sync")
_FOREIGN = re.compile(
    r"""__(syncthreads_(count|and|or) | activemask | match_(any|all)_sync | reduce_[a-z]+_sync | uni_sync
          | threadfence(_[a-z]+)? | shfl(_xor|_up|_down)?(_sync)? | ballot | any | all
          | barrier_sync(_count)?)""",
    re.VERBOSE,
)


class Cooperation(Shared):
    def __init__(self, unit: Unit, definition: Cursor) -> None:
        super().__init__(unit, definition)
        self._results: set[Symbol] = set()

    def function(self) -> ir.Function:
        function = super().function()
        return replace(function, body=self._folded(function.body)) if self._results else function

    def _reference(self, cursor: Cursor) -> Expr:
        if cursor.name == "warpSize" and cursor.referenced and not cursor.referenced.is_users:
            return ir.Literal(ir.WARP, text="warpSize", type=INT, span=cursor.span)
        return super()._reference(cursor)

    def call(self, cursor: Cursor, wanted: bool) -> Expr:
        callee, span = cursor.referenced, cursor.span
        if callee is None or callee.kind != "FUNCTION_DECL" or (callee.is_users and callee.is_definition):
            return super().call(cursor, wanted)
        name = callee.name
        if name == "__syncthreads":
            self.pending.append(ir.Barrier(span=span))
            return ir.FALSE
        if name == "__syncwarp":
            (mask,) = self.given(cursor) or [WHOLE_WARP]
            return self.performed(
                ir.Collective("sync", mask, ir.number(ir.WARP), type=VOID, span=span), False
            )
        if (match := _COLLECTIVE.fullmatch(name)) and isinstance(cursor.type, Scalar):
            op: Any = match[1]
            mask, *arguments = self.given(cursor)
            width = arguments.pop() if len(arguments) == 3 else ir.number(ir.WARP)
            collective = ir.Collective(op, mask, width, tuple(arguments), type=cursor.type, span=span)
            return self.performed(collective, wanted)
        if _FOREIGN.fullmatch(name):
            arguments = self.given(cursor)
            text = f"{name}({holes(len(arguments))})"
            return self.performed(ir.Foreign(text, tuple(arguments), type=cursor.type, span=span), wanted)
        return super().call(cursor, wanted)

    def given(self, call: Cursor) -> list[Expr]:
        """Its arguments, less those left to their defaults."""
        return [self.value(argument) for argument in call.arguments if argument.place.file]

    def performed(self, operation: ir.Collective | ir.Foreign, wanted: bool) -> Expr:
        if not wanted or operation.type == VOID:
            self.pending.append(ir.Evaluate(operation, span=operation.span))
            return ir.FALSE
        op = operation.op if isinstance(operation, ir.Collective) else ""
        name = (
            "vote" if op in ir.VOTES else "reduced" if op in ir.REDUCTIONS else "shuffled" if op else "agreed"
        )
        result = self.held(operation, name)
        self._results.add(result.symbol)
        return result

    def _folded(self, body: Body) -> Body:
        """`t = shuffle; x = t;` is `x = shuffle;`, as the author wrote it."""
        result: list[Stmt] = []
        for position, stmt in enumerate(body):
            match result[-1:], stmt:
                case [ir.Declare(held, Expr() as operation)], ir.Declare(_, ir.Read(copied)) | ir.Assign(
                    _, ir.Read(copied)
                ) if copied is held and held in self._results and held not in reads(body[position + 1 :]):
                    result[-1] = replace(stmt, value=operation)
                case _:
                    result.append(map_bodies(stmt, self._folded))
        return tuple(result)


def holes(count: int, first: int = 0) -> str:
    """For a list of arguments in the text of a `Foreign`."""
    return ", ".join(f"{{{position}}}" for position in range(first, first + count))
