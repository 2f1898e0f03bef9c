"""Writes out a short loop that slides along a row, so that packing can take each neighbour from the last.

for (k = -1; k <= 1; k++) s += x[i + k];        ->        s += x[i - 1]; s += x[i]; s += x[i + 1];

If a macro gives its length, the loop stays for other values.
"""

from dataclasses import replace
from functools import reduce

from halfconv.analysis.lanes import Lanes
from halfconv.analysis.polynomial import local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Function, Stmt
from halfconv.ir.traverse import assigned, contains, find, map_bodies, meets
from halfconv.ir.types import is_integer
from halfconv.passes.coordinates import coordinate_shapes, shares_a_block
from halfconv.passes.memory.unrolling import differs, unrolled


def without_sliding(function: Function) -> Function:
    """It must have no `return` or `continue`."""
    loops = (loop for loop in find(function.body, ir.Loop) if not contains(loop.body, ir.Loop, ir.Store))
    short = {
        id(loop): found for loop in loops if not meets(loop) and (found := unrolled(loop, below_zero=True))
    }
    if not short or shares_a_block(function):
        return function
    lanes = Lanes(function, 2, coordinate_shapes(2))

    def slides(loop: ir.Loop) -> bool:
        counters = list(map(variable_atom, assigned(loop.step)))
        sums = (one for one in find(loop.body, ir.Binary) if one.op in ("+", "-") and is_integer(one.type))
        slopes = (local_form(one).slope(counters[0]) for one in sums if lanes.shape(one).stride == 1)
        return contains(loop.body, ir.Load) and any(slope and slope.constant in (1, -1) for slope in slopes)

    def opened(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, ir.Loop) and id(stmt) in short and slides(stmt):
                inner, macros = short[id(stmt)]
                tests = list(map(differs, macros))
                other = reduce(lambda a, b: ir.binary("||", a, b), tests) if tests else None
                result += [ir.If(other, (stmt,), inner)] if other else inner
            else:
                result.append(map_bodies(stmt, opened))
        return tuple(result)

    return replace(function, body=opened(function.body))
