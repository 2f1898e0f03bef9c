"""Takes shared memory out of the loops and branches in which a thread works alone on global memory.

    for (c = tid; c < n; c += 256)              float value = partial[tid];
      partial[tid] += x[c];             ->      for (c = tid; c < n; c += 256) value += x[c];
                                                partial[tid] = value;

With no barrier in between, no other thread may touch a cell that this one writes, or write one that it reads.
"""

from halfconv.analysis.buffers import Buffers
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Node, Stmt, Symbol, read
from halfconv.ir.traverse import contains, defined, map_bodies, meets, reads, rewrite, walk


def with_cells_in_variables(body: Body, buffers: Buffers) -> Body:
    return tuple(part for stmt in body for part in _statement(stmt, buffers))


def _statement(stmt: Stmt, buffers: Buffers) -> Body:
    accesses = [one for one in walk(stmt) if isinstance(one, ir.Load | ir.Store | ir.Atomic)]
    shared = [one for one in accesses if any(buffer.space == "shared" for buffer in buffers.of(one.base))]
    cells = list(dict.fromkeys(ir.load(one.base, one.index) for one in shared))
    writes = any(not isinstance(one, ir.Load) for one in shared)
    is_alone = isinstance(stmt, ir.If | ir.Loop) and not meets(stmt) and len(shared) < len(accesses)
    is_gathering = isinstance(stmt, ir.Loop) and len(cells) == 1 and not contains(stmt, ir.Atomic)
    if not is_alone or reads(cells) & defined(stmt) or (writes and not is_gathering):
        return (map_bodies(stmt, lambda inner: with_cells_in_variables(inner, buffers)),)
    names = {cell: Symbol("value", cell.type, const=not writes) for cell in cells}

    def rule(node: Node) -> Node:
        if not isinstance(node, ir.Load | ir.Store) or not (
            name := names.get(ir.load(node.base, node.index))
        ):
            return node
        return read(name) if isinstance(node, ir.Load) else ir.Assign(name, node.value, sugar=node.sugar)

    before = (ir.Declare(name, cell) for cell, name in names.items())
    after = (ir.Store(cell.base, cell.index, read(name)) for cell, name in names.items() if writes)
    return *before, rewrite(stmt, rule), *after
