"""Runs 2, 4 or 8 neighbouring threads as the lanes of one.

    if (i < n)                    if (i + 7 < n) {
      y[i] = x[i];        ->        store(&y[i], load<8>(&x[i]));
                                  } else {
                                    for (lane = 0; lane < 8; ++lane)
                                      if (i + lane < n) y[i + lane] = x[i + lane];
                                  }

Between barriers, threads may be interleaved in any way that keeps each one's own order, so any statement
can be repeated lane by lane. That is the fallback. Where lanes agree about an index test they go on
together; where they differ about data, both sides run under masks. A statement that holds a barrier or a
warp operation is never repeated: it stands once, and runs for all the lanes that reach it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from halfconv.analysis.aliasing import alias_flags, needs_flag
from halfconv.analysis.lanes import VARYING, Lanes, Premise, Shape
from halfconv.analysis.overlap import deciding_variables, simplified
from halfconv.diagnostics import Diagnostic
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Function, Node, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    find,
    map_operands,
    meets,
    reads,
    rewrite,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import (
    BOOL,
    FLOAT,
    VOID,
    Array,
    Pack,
    Pointer,
    is_floating,
    is_narrow,
)
from halfconv.passes.branches import expose_accesses
from halfconv.passes.collectives import Collectives
from halfconv.passes.coordinates import Mapping, Shrunk, map_coordinates
from halfconv.passes.elementwise import only_selects
from halfconv.passes.fusion import fused
from halfconv.passes.interiors import is_interior
from halfconv.passes.memory.geometry import Mapped
from halfconv.passes.peeling import PeeledLanes, contiguous_in, peeled
from halfconv.passes.structure import structured
from halfconv.passes.throughout import surroundings_of
from halfconv.passes.vectors import row_of, stores_of_vector
from halfconv.passes.versions import without_newly_unread
from halfconv.passes.widen import can_be_wide
from halfconv.plan import Plan


@dataclass(frozen=True)
class Packed:
    function: Function
    shrinks: Shrunk
    block_multiple: int = 1
    premises: frozenset[Premise] = frozenset()
    remarks: tuple[Diagnostic, ...] = ()
    mapped: Mapped | None = None  # What was packed, if not the author's own threads.
    is_peeled: bool = False  # Whether each row takes one more packed thread.


def pack_threads(function: Function, plan: Plan) -> Packed:
    mapping, lanes = lanes_of(expose_accesses(structured(function)), plan)
    packer = _Packer(mapping.function, lanes, plan)
    loads = (one for one, _ in contiguous_in(mapping.function, lanes) if isinstance(one, ir.Load))
    if plan.language == "cuda" and not all(
        lanes.is_aligned(lanes.address(one.base, one.index)) for one in loads
    ):
        packer.around = surroundings_of(mapping, plan.width)
        packer.is_inner = packer.around.exist if packer.around else None
    body = fused(packer.body(mapping.function.body, None), packer.lane)
    body = without_newly_unread(body, mapping.function.body)  # The index of a pack that another served.
    packed = replace(mapping.function, body=mapping.prologue + body)
    premises = frozenset(packer.premises | lanes.required)
    result = Packed(packed, mapping.shrinks, mapping.block_multiple, premises, tuple(packer.remarks))
    return replace(result, is_peeled=isinstance(lanes, PeeledLanes))


def lanes_of(function: Function, plan: Plan) -> tuple[Mapping, Lanes]:
    """`function` is structured. OpenCL loads a misaligned vector as it is, so its rows are not peeled."""
    mapping = map_coordinates(function, plan.width)
    mapping = replace(mapping, shapes=mapping.shapes | multiples_of(function, plan))
    lanes = Lanes(mapping.function, plan.width, mapping.shapes)
    return (peeled(mapping, lanes) if plan.language == "cuda" else None) or (mapping, lanes)


def packed_statements(function: Function, plan: Plan, width: int, packs: dict[Symbol, Symbol]) -> Body:
    """For a mapping that moves its own packs: it has `packs` for variables, and stores to arrays of them."""
    lanes = Lanes(function, width, dict.fromkeys(packs, VARYING))
    packer = _Packer(function, lanes, plan)
    packer.packs |= packs
    return fused(packer.body(function.body, None), packer.lane)


def multiples_of(function: Function, plan: Plan) -> dict[Symbol | ir.Coordinate, Shape]:
    return {symbol: Shape(0, plan.width) for symbol in function.parameters if symbol.name in plan.multiples}


def _sets_float(node: Node) -> bool:
    return isinstance(node, ir.Assign) and is_floating(node.symbol.type) and not contains(node, ir.Load)


class _Packer(Collectives):
    def __init__(self, function: Function, lanes: Lanes, plan: Plan) -> None:
        super().__init__(function, lanes, plan)
        self.remarks: dict[Diagnostic, None] = {}
        self.flags = alias_flags(function.body)
        self.declared_under: dict[Symbol, Symbol | None] = {}
        # A kernel along x alone has one ragged pack in the launch, and any other has some in every row.
        has_rows = any(one.axis != "x" for one in find(function.body, ir.Coordinate))
        self.has_many_edges = has_rows and not self.has_vectors

    def body(self, body: Body, mask: Symbol | None, entered: Expr | None = ir.TRUE) -> Body:
        """`entered` is the condition on which a thread runs it, if that is known."""
        with self.scope(mask) as output:
            self.enter(None if mask else entered)
            position = 0
            while position < len(body):
                stores, self.rest = stores_of_vector(body, position), body[position:]
                self.store_vector(stores) if stores else self.statement(body[position])
                position += len(stores) or 1
        return tuple(output)

    def store_vector(self, stores: list[ir.Store]) -> None:
        first = stores[0]
        for store in stores:
            self.fetch(store)
        shape = self.lanes.vector(first)
        if shape and shape.stride == 1 and self.mask is None and can_be_wide(first, self.buffers):
            members = ir.Aggregate(
                tuple(self.as_pack(store.value) for store in stores),
                type=Pack(self.pack_of(first.value.type), len(stores)),
            )
            self.output.append(
                ir.Evaluate(self.helper("store_members", VOID, first.base, members), span=first.span)
            )
        else:
            self.for_each_lane(tuple([map_operands(store, self.in_lane) for store in stores]))
        self.forget(stores)

    def remark(self, stmt: Stmt, reason: str) -> None:
        self.remarks[Diagnostic("note", "lane-by-lane", stmt.span, f"this runs lane by lane: {reason}")] = (
            None
        )

    def statement(self, stmt: Stmt) -> None:
        if not isinstance(stmt, ir.Loop | ir.Atomic | ir.Report | ir.Evaluate):
            self.fetch(stmt)
        match stmt:
            case ir.Evaluate(ir.Collective() as call):
                self.output.append(replace(stmt, call=self.collective(call)))
            case ir.Declare(symbol, ir.Collective() as call) | ir.Assign(symbol, ir.Collective() as call) if (
                call.op in ir.VOTES
            ):
                self.statement(replace(stmt, value=self.vote(call)))
            case ir.Declare(Symbol(type=Array()) as symbol) if not self.lanes.is_uniform(ir.read(symbol)):
                self.array(stmt)
            case ir.Declare(symbol, ir.Helper("whenever", (test,))):
                self.output.append(replace(stmt, value=self.helper("whenever", BOOL, self.in_any_lane(test))))
            case ir.Declare(symbol) | ir.Assign(symbol) if self.lanes.of_variable(symbol).stride is None:
                self.assignment(stmt)
            case ir.Store(ir.Read(Symbol(type=Array(Pack()))), _, value):
                self.output.append(replace(stmt, value=self.as_pack(value)))
            case ir.Store(_, _, value) if self.is_contiguous(stmt):
                self.output.append(
                    ir.Evaluate(self.transfer("store", stmt, VOID, self.as_pack(value)), span=stmt.span)
                )
            case ir.Store():
                self.remark(stmt, "neighbouring threads do not store to neighbouring elements")
                self.for_each_lane((map_operands(stmt, self.in_lane),))
            case ir.Atomic() | ir.Report() | ir.Evaluate():
                self.lane_by_lane(stmt)
            case ir.If():
                self.branch(stmt)
            case ir.Loop():
                self.loop(stmt)
            case ir.Block(inner):
                self.output.append(ir.Block(self.body(inner, self.mask)))
            case _:
                self.output.append(stmt)
        self.forget(stmt)

    def in_any_lane(self, test: Expr) -> Expr:
        """Addresses that are equally far apart in every lane overlap in all lanes or in none."""
        if self.lanes.is_uniform(test):
            return test
        deciding = None if self.mask else deciding_variables(test)
        if deciding is None or not all(self.lanes.is_uniform(ir.read(symbol)) for symbol in deciding):
            return self.helper("any", BOOL, self.as_pack(test))
        return simplified(rewrite(self.in_lane(test), substitution({self.lane: ir.number(0)})))

    def assignment(self, stmt: ir.Declare | ir.Assign) -> None:
        symbol, value = stmt.symbol, stmt.value
        # C++ converts one pointer to another's type, but not a pack of them.
        is_number = not isinstance(symbol.type, Pointer)
        as_whole = is_number and value is not None and (self.is_whole(value) or self.lanes.is_uniform(value))
        if isinstance(stmt, ir.Declare):
            whole = self.as_pack(value) if value and as_whole else None
            single = self.in_lane(value) if value and not as_whole else None
            pack = replace(
                symbol, type=self.pack_of(symbol.type), const=symbol.const and as_whole, restrict=False
            )
            self.packs[symbol], self.declared_under[symbol] = pack, self.mask
            if isinstance(whole, ir.Read) and whole.symbol.const and pack.const and not symbol.authored:
                self.packs[symbol] = whole.symbol  # A second name would add nothing.
            elif whole:
                self.output.append(ir.Declare(pack, whole, span=stmt.span))
            else:
                self.declare(pack, cleared=value is None)
            if single:
                self.for_each_lane((self.set_element(pack, single, stmt),))
            return
        pack = self.packs[symbol]
        if as_whole and self.declared_under[symbol] is self.mask:
            self.output.append(ir.Assign(pack, self.as_pack(stmt.value), span=stmt.span))
        elif as_whole and self.has_vectors and self.mask and symbol.type in (FLOAT, self.narrow):
            parts = ir.read(self.mask), self.as_pack(stmt.value), ir.read(pack)
            self.output.append(ir.Assign(pack, self.helper("select", pack.type, *parts), span=stmt.span))
        else:
            self.for_each_lane((self.set_element(pack, self.in_lane(stmt.value), stmt),))

    def array(self, stmt: ir.Declare) -> None:
        """Each lane gets a row of it."""
        symbol = stmt.symbol
        assert isinstance(symbol.type, Array)
        type_ = Array(replace(symbol.type, is_bare=False), self.width)
        self.packs[symbol] = rows = replace(symbol, type=type_, const=False)
        self.output.append(replace(stmt, symbol=rows, value=stmt.value and ir.Aggregate((), type=type_)))

        def stores(base: Expr, value: Expr) -> Iterator[Stmt]:
            for position, item in enumerate(value.items if isinstance(value, ir.Aggregate) else [value]):
                if isinstance(item.type, Array) and item.type.is_bare:  # The value of its one element.
                    item = replace(item, type=item.type.element)
                if isinstance(item.type, Array):
                    yield from stores(row_of(base, ir.number(position)), item)
                else:
                    yield ir.Store(base, ir.number(position), self.in_lane(item), span=stmt.span)

        if stmt.value and (filling := tuple(stores(self.element(rows), stmt.value))):
            self.for_each_lane(filling)

    def branch(self, stmt: ir.If) -> None:
        condition, mask = stmt.condition, self.mask
        if self.lanes.is_uniform(condition):
            remarks, then = dict(self.remarks), self.body(stmt.then, mask, condition)
            if needs_flag(condition, self.flags):  # Nobody need hear of the path for overlapping arguments.
                self.remarks = remarks
            self.output.append(
                replace(stmt, then=then, otherwise=self.body(stmt.otherwise, mask, ir.negation(condition)))
            )
            return
        if is_interior(stmt):
            always, border = (
                None if mask else self.in_all_lanes(condition),
                self.body(stmt.otherwise, mask, None),
            )
            self.output.append(
                ir.If(always, self.body(stmt.then, None, condition), border) if always else ir.Block(border)
            )
            return
        if meets(stmt):
            return self.masked(stmt)
        gains = any(self.gains(branch) for branch in (stmt.then, stmt.otherwise))
        always = None if mask else self.in_all_lanes(condition)
        if always is None or not gains:
            return self.masked(stmt) if gains else self.lane_by_lane(stmt, self.in_lane(condition))
        with self.scope(None) as ragged:
            self.edge(stmt)
        result = tuple(ragged)
        never = self.in_all_lanes(ir.negation(condition)) if code_of(stmt.otherwise) else None
        for test, branch, own in (
            (never, stmt.otherwise, ir.negation(condition)),
            (always, stmt.then, condition),
        ):
            if test is not None and test != ir.FALSE:
                result = (ir.If(test, self.body(branch, None, own), result, span=stmt.span),)
        self.output += result

    def edge(self, stmt: ir.If) -> None:
        """For lanes that disagree about an index. One after another, they would hold up the whole warp."""
        if not self.has_many_edges:
            return self.masked(stmt) if contains(stmt, ir.Loop) else self.lane_by_lane(stmt)
        never = None if code_of(stmt.otherwise) else self.in_all_lanes(ir.negation(stmt.condition))
        self.is_at_edge = True
        with self.scope(None) as body:
            self.masked(stmt)
        self.is_at_edge = False
        self.output += [ir.If(ir.negation(never), tuple(body))] if never and never != ir.FALSE else body

    def gains(self, body: Body) -> bool:
        """Whether anything in `body` is better done for all lanes at once."""
        return any(
            (
                isinstance(node, ir.Load | ir.Store)
                and self.lanes.stride_of(node) == 1
                and can_be_wide(node, self.buffers)
            )
            or (isinstance(node, ir.Call) and is_narrow(node.type))
            or (self.has_vectors and _sets_float(node))
            for node in walk(body)
        )

    def masked(self, stmt: ir.If) -> None:
        masks = self.masks(stmt.condition, ("taken", "not_taken")[: 1 + bool(code_of(stmt.otherwise))])
        for mask, branch in zip(masks, (stmt.then, stmt.otherwise), strict=False):
            body = self.body(branch, mask)
            if self.has_vectors and only_selects(body):
                self.output += body
            else:
                self.output.append(ir.If(self.helper("any", BOOL, ir.read(mask)), body, span=stmt.span))
            self.forget(branch)

    def loop(self, loop: ir.Loop) -> None:
        diverges = self.lanes.diverges(loop)
        if diverges and meets(loop):
            return self.masked_loop(loop)
        test: Expr | None = loop.condition
        if diverges:
            together = self.mask is None and loop.tests_first and self.gains(loop.body)
            breaks = contains(loop.body, ir.Break, into_loops=False)
            test = self.in_all_lanes(loop.condition) if together and not breaks else None
        if test is None or test == ir.FALSE:
            self.remark(loop, "threads leave the loop at different times")
            return self.lane_by_lane(loop)
        with self.scope(self.mask) as output:
            for stmt in loop.start:
                self.statement(stmt)
            start = tuple(output)
            output.clear()
            self.forget(loop)
            alike = ir.TRUE if self.around and not self.around.lanes.diverges(loop) else None
            body, step = self.body(loop.body, self.mask, alike), self.body(loop.step, self.mask, alike)
            if not ir.fits_loop_header(step):
                hides = {symbol.name for symbol in declared(body)} & {symbol.name for symbol in reads(step)}
                body, step = ((ir.Block(body),) if hides else body) + step, ()
            in_header = ir.fits_loop_header(start) and not diverges
            output.append(
                replace(loop, start=start if in_header else (), condition=test, body=body, step=step)
            )
            if diverges:  # The lanes that have more to do finish one by one.
                self.lane_by_lane(replace(loop, start=()))
        result = (*(() if in_header else start), *output)
        self.output += [ir.Block(result)] if declared(loop.start) and not in_header else result

    def masked_loop(self, loop: ir.Loop) -> None:
        """It goes on while any lane does."""
        active, outer = Symbol("active", self.pack_of(BOOL)), self.mask
        with self.scope(outer) as output:
            for stmt in loop.start:
                self.statement(stmt)
            enters = self.in_lane(loop.condition) if loop.tests_first else ir.TRUE
            output.append(ir.Declare(active))
            enters = ir.conjunction(self.element(outer), enters) if outer else enters
            self.for_each_lane((self.set_element(active, enters),), masked=False)
            self.forget(loop)
            body = self.body(loop.body, active)
            with self.scope(active) as again:
                for stmt in loop.step:
                    self.statement(stmt)
                self.for_each_lane((self.set_element(active, self.in_lane(loop.condition)),))
            test = self.helper("any", BOOL, ir.read(active))
            output.append(ir.Loop((), test, (ir.Block(body), *again), span=loop.span))
        self.output.append(ir.Block(tuple(output)))

    def lane_by_lane(self, stmt: Stmt, condition: Expr | None = None) -> None:
        """`condition` is that of an `if`, already worked out for the lane."""
        outer = sorted((reads(stmt) | assigned(stmt)) - set(declared(stmt)), key=lambda symbol: symbol.name)
        changing, live = assigned(stmt), self.lanes.live.before.get(id(stmt), set(outer))
        values: dict[Symbol, Expr | Symbol] = {}
        copies: list[Stmt] = []
        for symbol in outer:
            if symbol in self.packs or symbol not in changing:
                values[symbol] = self.variable_in_lane(symbol)
            elif symbol in live:  # Each lane starts from the value that it had.
                values[symbol] = copy = replace(
                    symbol, name=f"{symbol.name}_lane", space="local", authored=False
                )
                copies.append(ir.Declare(copy, self.variable_in_lane(symbol)))
        rename = substitution({symbol: value for symbol, value in values.items() if value != ir.read(symbol)})

        def rule(node: Node) -> Node:
            if isinstance(node, ir.If) and is_interior(node):
                return ir.Block(node.otherwise)
            if isinstance(node, ir.Assign) and node.symbol in outer and node.symbol in self.packs:
                return self.set_element(self.packs[node.symbol], node.value, node)
            if isinstance(node, ir.Loop) and self.lane in reads(node.condition) and not node.pragma:
                # NVRTC 13.0 unrolls `k <= i + lane` by four, and gives the last iterations a wrong address.
                return node if contains(node.condition, ir.Load) else replace(node, pragma="unroll 1")
            return rename(node)

        (single,) = rewrite_body((stmt,), rule)
        if isinstance(single, ir.If) and condition:
            single = replace(single, condition=condition)
        uses_packs = self.mask is not None or not reads(single).isdisjoint(self.packs.values())
        uses_packs = uses_packs or any(isinstance(symbol.type, Pack) for symbol in reads(single))
        self.for_each_lane((*copies, single), unrolled=uses_packs)
