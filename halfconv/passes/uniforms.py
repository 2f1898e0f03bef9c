"""Loads the elements that a packed thread's lanes share several at a time, where a loop walks them.

                                                    for (; k >= 0; k -= 8) {
    for (; k >= 0; k--)                                 const auto c_terms = load<8>(&c[k - 7]);
        p = fma(p, t, broadcast<8>(c[k]));    ->        for (int term = 0; term < 8; ++term)
                                                            p = fma(p, t, broadcast<8>(c_terms[7 - term]));
                                                    }

Half2 instructions take either half of a register for both lanes, so the broadcast is free. Each element is
one that its iteration would load, and the loop writes no memory, so no bit changes.
"""

from collections.abc import Iterator
from dataclasses import replace

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.inductions import step_of
from halfconv.analysis.overlap import simplified
from halfconv.analysis.polynomial import Polynomial, launched_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    copied,
    defined,
    find,
    map_bodies,
    operands,
    reads,
    rewrite,
    substitution,
    surely_loaded,
    walk,
)
from halfconv.ir.types import Pack, bits_of, is_narrow
from halfconv.passes.batches import batching_of, term_of
from halfconv.passes.packing import Packed
from halfconv.passes.widen import can_be_wide

COUNT = 8  # Elements in the widest load.
MOST_NODES = 300  # In a loop's body, which is unrolled and written twice.


def with_wide_uniforms(packed: Packed, width: int) -> Packed:
    if not any(_shared_loads(loop.body) for loop in find(packed.function.body, ir.Loop)):
        return packed
    widener = _Widener(packed.function, width)
    function = replace(packed.function, body=widener.body(packed.function.body))
    return replace(packed, function=function, premises=packed.premises | widener.aligned)


def _shared_loads(body: Body) -> list[ir.Load]:
    """The narrow elements that every run of `body` loads and gives to all lanes."""
    if contains(body, ir.Continue, ir.Break, ir.Return):
        return []
    plain = [stmt for stmt in body if isinstance(stmt, ir.Declare | ir.Assign)]
    spread = [one for one in find(plain, ir.Helper) if one.name == "broadcast" and is_narrow(one.type)]
    values = {id(one) for one in walk(spread)}
    held = reads(spread)
    return [
        load
        for stmt in plain
        for load in surely_loaded(stmt)
        if is_narrow(load.type)
        and not isinstance(load.base.type, Pack)
        and (id(load) in values or stmt.symbol in held)
    ]


def _writes_memory(loop: ir.Loop) -> bool:
    stores = (store for store in find(loop, ir.Store) if not isinstance(store.base.type, Pack))
    return (
        any(stores)
        or contains(loop, ir.Atomic, ir.Evaluate, ir.Barrier)
        or any(map(ir.has_effects, walk(loop)))
    )


class _Widener:
    def __init__(self, function: Function, width: int) -> None:
        self.buffers, self.width, self.changing = Buffers(function), width, assigned(function.body)
        self.aligned: set[Symbol] = set()  # The buffers that the launcher must test.

    def body(self, body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if not isinstance(stmt, ir.Loop):
                result.append(map_bodies(stmt, self.body))
            elif any(map(term_of, stmt.body)):
                known = _remainders(result[-1] if result else None, stmt)
                result.append(
                    replace(stmt, body=tuple(new for one in stmt.body for new in self.loaded(one, known)))
                )
            else:
                result += self.batched(stmt) or (map_bodies(stmt, self.body),)
        return tuple(result)

    def batched(self, loop: ir.Loop) -> Body:
        batching = batching_of(loop)
        is_short = batching is None or (batching.trips is not None and batching.trips < COUNT)
        if (
            not batching
            or is_short
            or abs(batching.stride) != 1
            or sum(1 for _ in walk(loop.body)) > MOST_NODES
        ):
            return ()
        counter = batching.counter
        if not any(self.walked(loop, counter.symbol)):
            return ()
        lowest = _plain_constant(counter.ends[0])
        rest_first = not counter.rises and lowest is not None and lowest >= 0

        def around(batch: ir.Loop) -> Body:
            first = (
                None
                if lowest is None or not (counter.rises or rest_first)
                else lowest + (COUNT - 1) * rest_first
            )
            own = reads(batch) - reads(loop) - defined(batch)  # The counter, under its new symbol.
            return self.loaded(batch, {} if first is None else dict.fromkeys(own | {counter.symbol}, first))

        return batching.batched(COUNT, around, rest_first)

    def walked(self, loop: ir.Loop, counter: Symbol) -> Iterator[tuple[ir.Load, int]]:
        """The shared loads that move by one element with `counter`, and which way."""
        others = defined(loop) - {counter}
        for load in () if _writes_memory(loop) else _shared_loads(loop.body):
            slope = launched_form(load.index).slope(variable_atom(counter))
            is_steady = not reads(load) & others and counter not in reads(load.base)
            is_direct = not contains(operands(load), ir.Load) and bits_of(load.index.type) >= 32
            if (
                slope
                and slope.constant in (1, -1)
                and is_steady
                and is_direct
                and can_be_wide(load, self.buffers)
            ):
                yield load, slope.constant

    def loaded(self, batch: Stmt, remainders: dict[Symbol, int]) -> Body:
        """`remainders` has the values of variables modulo `COUNT`."""
        term = term_of(batch)
        if not isinstance(batch, ir.Loop) or term is None:
            return (batch,)
        count = launched_form(operands(batch.condition)[1]).constant or 0
        packs: dict[ir.Load, Expr] = {}
        loads: list[Stmt] = []
        for load, way in self.walked(batch, term) if count in (4, 8, 16) else ():
            if load in packs:
                continue
            end = ir.number(0 if way > 0 else count - 1)
            index = simplified(rewrite(copied(load.index), substitution({term: end})))
            name = min(buffer.name for buffer in self.buffers.of(load.base))
            pack = Symbol(f"{name}_terms", Pack(load.type, count), const=True)
            verb = "load" if self.is_aligned(load.base, index, min(count, COUNT), remainders) else "load_any"
            whole = ir.Helper(verb, (ir.address(copied(load.base), index),), type=pack.type)
            loads.append(ir.Declare(pack, whole, span=load.span))
            packs[load] = ir.load(
                ir.read(pack), ir.read(term) if way > 0 else ir.binary("-", end, ir.read(term))
            )

        def rule(node: Node) -> Node:
            return copied(packs[node]) if isinstance(node, ir.Load) and node in packs else node

        return *loads, rewrite(batch, rule)

    def is_aligned(self, base: Expr, index: Expr, count: int, remainders: dict[Symbol, int]) -> bool:
        known = {variable_atom(symbol): value for symbol, value in remainders.items()}
        offset = launched_form(index).substituted(known.get).constant
        if offset is None or offset % count or not isinstance(base, ir.Read) or base.symbol in self.changing:
            return False
        if base.symbol.space == "shared":
            return base.symbol.alignment >= 2 * count
        if base.symbol.space == "parameter" and self.width >= count:
            self.aligned.add(base.symbol)
            return True
        return False


def _plain_constant(expr: Expr) -> int | None:
    """A macro is none, since another build may change it."""
    return None if any(one.assumes for one in find(expr, ir.Literal)) else launched_form(expr).constant


def _remainders(before: Stmt | None, loop: ir.Loop) -> dict[Symbol, int]:
    """That of the counter of a loop over batches, if the statement before it gives it a constant."""
    match before, loop.start, loop.step:
        case ir.Declare(symbol, Expr() as value) | ir.Assign(symbol, value), (), [ir.Assign() as update]:
            first, step = _plain_constant(value), step_of(update) if update.symbol is symbol else None
            stride = launched_form(step) if step else Polynomial.of(1)
            if (
                first is not None
                and symbol not in assigned(loop.body)
                and (stride.constant or 1) % COUNT == 0
            ):
                return {symbol: first}
    return {}
