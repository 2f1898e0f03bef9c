"""How many registers a packed thread needs. The figures are fitted to what ptxas allots."""

from halfconv.analysis.lanes import Lanes
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import declared, find, surely_loaded, walk
from halfconv.ir.types import DOUBLE, Array, Pack, Type, bits_of

LIGHT = 32  # Registers in variables. The largest block leaves each thread twice as many.
_OVERHEAD = 22  # Addresses, and what one operation needs for itself.
_OVERLAP = 0.7  # The compiler finishes with some lanes before it starts on others.


def registers_of(type_: Type) -> float:
    if isinstance(type_, Array | Pack):
        return (type_.length if isinstance(type_, Array) else type_.width) * registers_of(type_.element)
    return max(bits_of(type_), 16) / 32


def is_light(packed: Function) -> bool:
    """Whether it surely has the registers for a block of any size, even with all its variables live."""
    for node in walk(packed.body):
        if isinstance(node, ir.Foreign | ir.Report):
            return False
        if isinstance(node, ir.Call) and (node.function or node.type == DOUBLE):
            return False
    return sum(registers_of(one.type) for one in declared(packed.body) if one.space == "local") <= LIGHT


def registers_needed(function: Function, lanes: Lanes, width: int) -> float:
    """Once it is packed. Its formats are the author's, so values that will be halves are overrated."""
    most = 0.0
    for stmt in find(function.body, ir.Stmt):
        live = [one for one in lanes.live.before.get(id(stmt), ()) if one.space == "local"]
        own = [one for one in live if lanes.of_variable(one).stride is None]
        shared = [one for one in live if one not in own and not isinstance(one.type, Array)]
        loads = {load for load in surely_loaded(stmt) if not lanes.is_uniform(load)}
        each = sum(registers_of(one.type) for one in own) + sum(registers_of(one.type) for one in loads)
        most = max(most, sum(registers_of(one.type) for one in shared) + _OVERLAP * width * each)
    return _OVERHEAD + most
