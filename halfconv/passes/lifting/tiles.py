"""Undoes an author's tiles."""

from halfconv.ir.nodes import Function
from halfconv.passes.lifting.lifted import Lifted
from halfconv.passes.memory.geometry import Declined


def without_tiles(function: Function) -> Lifted:
    raise Declined("its threads already work together")
