"""Lowers barriers, fences and the operations of warps."""

import re
from typing import Any

from halfconv.frontend.clang import Cursor
from halfconv.frontend.shared import Shared
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr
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
            return self.performed(
                ir.Foreign(text, tuple(arguments), type=cursor.type, span=span), wanted, name
            )
        return super().call(cursor, wanted)

    def given(self, call: Cursor) -> list[Expr]:
        """Its arguments, less those left to their defaults."""
        return [self.value(argument) for argument in call.arguments if argument.place.file]

    def performed(self, operation: ir.Collective | ir.Foreign, wanted: bool, name: str = "") -> Expr:
        if not wanted or operation.type == VOID:
            self.pending.append(ir.Evaluate(operation, span=operation.span))
            return ir.FALSE
        if isinstance(operation, ir.Foreign):
            return self.held(operation, f"{name.strip('_')}_result")
        op = operation.op
        return self.held(
            operation, "vote" if op in ir.VOTES else "reduced" if op in ir.REDUCTIONS else "shuffled"
        )


def holes(count: int, first: int = 0) -> str:
    """For a list of arguments in the text of a `Foreign`."""
    return ", ".join(f"{{{position}}}" for position in range(first, first + count))
