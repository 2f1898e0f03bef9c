"""A kernel of independent threads that stands for one whose threads work together."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Node, converted
from halfconv.ir.traverse import copied
from halfconv.passes.memory.geometry import Declined, Geometry, wide


@dataclass(frozen=True)
class Lifted:
    """Its expressions are those of a `Geometry`: in terms of the author's launch."""

    function: Function  # It has the author's parameters, and then an unsigned one for each of `arguments`.
    summary: str  # What was undone, such as "the tree in partial".
    tests: tuple[Expr, ...] = ()  # Under which it does what the original does.
    launch: Mapping[ir.Coordinate, Expr] = field(default_factory=dict)  # Its sizes, where they differ.
    arguments: tuple[Expr, ...] = ()
    reorders: bool = False  # Whether a sum adds its terms in another order.
    apart: tuple[tuple[str, str], ...] = ()  # Pairs of buffers that it takes to share no memory.
    is_reduction: bool = False  # Whether one thread's loop now stands for the work of many.

    def check_apart(self, function: Function) -> None:
        """`function` has the marks that a launcher's tests have earned. Raises Declined."""
        marked = {one.name for one in function.parameters if one.restrict}
        for one, other in self.apart:
            if not marked & {one, other}:
                raise Declined(f"{one} may overlap {other}")

    def geometry(self, geometry: Geometry) -> Geometry:
        """One for a mapping of `function`, in terms of the author's launch."""
        added = self.function.parameters[len(self.function.parameters) - len(self.arguments) :]
        values = {symbol.name: value for symbol, value in zip(added, self.arguments, strict=True)}

        def rule(node: Node) -> Node:
            if isinstance(node, ir.Convert):
                if isinstance(node.operand, ir.Convert) and node.operand.operand.type == node.type:
                    return node.operand.operand if id(node.operand) in placed else node
                return node
            if isinstance(node, ir.Binary) and node.op == "*" and node.right == wide(1):
                return node.left
            if isinstance(node, ir.Coordinate) and node in self.launch:
                value = self.launch[node]
            elif isinstance(node, ir.Read) and node.symbol.name in values:
                value = values[node.symbol.name]
            else:
                return node
            result = converted(copied(value), node.type)
            placed[id(result)] = result
            return result

        placed: dict[int, Expr] = {}  # A launcher keeps these wide.
        moved = geometry.rewritten(rule)
        moved = replace(moved, arguments=(*self.arguments, *moved.arguments))
        return moved.requiring(self.tests, moved.apart, self.function.parameters + tuple(_buffers(geometry)))


def _buffers(geometry: Geometry) -> list[ir.Symbol]:
    return [extent.buffer for pair in geometry.apart for extent in pair]
