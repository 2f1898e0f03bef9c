"""What a variable holds, over coordinates, parameters, counters and buffers that nothing writes."""

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Node
from halfconv.ir.types import is_floating
from halfconv.passes.memory.tiles.forms import Forms, Values


class Copies(Forms):
    """It takes buffers with different names to be apart, which the launcher must then test."""

    def _is_closed(self, node: Node, values: Values) -> bool:
        match node:
            case ir.Load(base):
                sources = self.buffers.of(base)
                return bool(sources) and all(
                    one.space in ("parameter", "module") and one not in self.buffers.written
                    for one in sources
                )
            case ir.Coordinate() | ir.Select():
                return True
            # A count of rounds is often `ceil(n / 16.0)`. No compiler can contract these.
            case ir.Binary("/") | ir.Call(_, _, "ceil", None) if is_floating(node.type):
                return True
        return super()._is_closed(node, values)
