"""The ways to free a kernel of its author's cooperation."""

from dataclasses import replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import contains, meets
from halfconv.ir.verify import verify
from halfconv.passes.lifting.lifted import Lifted
from halfconv.passes.lifting.reductions import without_reductions
from halfconv.passes.lifting.tiles import without_tiles
from halfconv.passes.memory.geometry import Declined


def lifted(function: Function) -> Lifted | None:
    """None if its threads never meet. Raises Declined if they cannot be parted."""
    if not meets(function.body):
        return None
    try:
        result = replace(without_reductions(function), is_reduction=True)
    except Declined:
        if contains(function.body, ir.Collective):
            raise
        result = without_tiles(function)
    verify(result.function, "lifting")
    return result
