"""Undoes an author's reductions."""

from halfconv.ir.nodes import Function
from halfconv.passes.lifting.lifted import Lifted
from halfconv.passes.memory.geometry import Declined


def without_reductions(function: Function) -> Lifted:
    raise Declined("its threads already work together")
