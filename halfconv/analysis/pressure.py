"""How many registers a packed thread needs. The figures are fitted to what ptxas allots."""

from dataclasses import dataclass

from halfconv.analysis.lanes import Lanes
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import declared, find, surely_loaded, walk
from halfconv.ir.types import DOUBLE, FLOAT, Array, Pack, Type, bits_of

LIGHT = 32  # Registers in variables. The largest block leaves each thread twice as many.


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


@dataclass(frozen=True)
class Pressure:
    """At the statement where most is live."""

    shared: float  # By all lanes.
    each: float  # For one lane.


def pressure_of(function: Function, lanes: Lanes, stored_bits: int) -> Pressure:
    """`function` is in the author's formats, so a variable that will be a half is overrated."""
    shared = each = 0.0
    for stmt in find(function.body, ir.Stmt):
        live = [one for one in lanes.live.before.get(id(stmt), ()) if one.space == "local"]
        own = [one for one in live if lanes.of_variable(one).stride is None]
        loads = {load for load in surely_loaded(stmt) if not lanes.is_uniform(load)}
        loaded = sum(stored_bits / 32 if load.type == FLOAT else registers_of(load.type) for load in loads)
        each = max(each, sum(registers_of(one.type) for one in own) + loaded)
        shared = max(shared, sum(registers_of(one.type) for one in live if one not in own))
    return Pressure(shared, each)
