"""Which variables hold a value that may yet be read."""

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Stmt, Symbol
from halfconv.ir.traverse import operands, reads


class Liveness:
    """By the `id` of each statement, which must stand in the body once. There must be no `return`."""

    def __init__(self, body: Body) -> None:
        self.before: dict[int, set[Symbol]] = {}
        self.after: dict[int, set[Symbol]] = {}
        self._body(body, set(), set())

    def into(self, body: Body) -> set[Symbol]:
        return self.before[id(body[0])] if body else set()

    def _body(self, body: Body, live: set[Symbol], on_jump: set[Symbol], record: bool = True) -> set[Symbol]:
        for stmt in reversed(body):
            before = self._statement(stmt, live, on_jump, record)
            if record:
                self.before[id(stmt)], self.after[id(stmt)] = before, live
            live = before
        return live

    def _statement(self, stmt: Stmt, live: set[Symbol], on_jump: set[Symbol], record: bool) -> set[Symbol]:
        used = reads(operands(stmt))
        match stmt:
            case ir.Declare(symbol) | ir.Assign(symbol):
                return live - {symbol} | used
            case ir.If(_, then, otherwise):
                return used.union(
                    *(self._body(branch, live, on_jump, record) for branch in (then, otherwise))
                )
            case ir.Block(body):
                return self._body(body, live, on_jump, record)
            case ir.Break() | ir.Continue():
                return on_jump
            case ir.Loop(start, _, body, step):
                # What one pass reads before writing it, together with what outlives the loop.
                each = live | used | self._body(body + step, set(), reads(step), record=False)
                if record:
                    self._body(body + step, each, each)
                return self._body(start, each, on_jump, record)
        return live | used
