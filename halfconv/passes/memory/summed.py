"""Gives each thread many terms of a sum over the grid, in accesses of 16 bytes, and each block one atomic.

    if (i < n)                              if (blockIdx.x < n / 32768) sum += sixteen packs of x;
      atomicAdd(total, x[i]);      ->       else for (a few of the elements after those) sum += x[at];
                                            sum = the block's sums, by shuffles;
                                            if (threadIdx.x == 0) atomicAdd(total, sum);

Atomics leave the order of the terms open. In a block that takes a whole chunk,
a test such as `i < n` is known to hold.
"""

from collections.abc import Iterator
from dataclasses import replace

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.diagnostics import listed
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Node, Stmt, Symbol, binary, converted, coordinate, number, read
from halfconv.ir.traverse import declared, find, map_bodies, rewrite_body, substitution, surely_loaded
from halfconv.ir.types import FLOAT, HALF, INT, UNSIGNED, Array, Pack, bits_of, element_of, is_floating
from halfconv.passes.lifting.folds import updated, zero_of
from halfconv.passes.memory.geometry import MOST_POSITIONS, Declined, Geometry, Mapped, wide
from halfconv.passes.memory.positions import Positions, added_symbol
from halfconv.passes.memory.terms import Terms, Total, terms_of
from halfconv.passes.memory.tiles.counts import at_launcher
from halfconv.passes.memory.tiles.forms import lesser, simpler, unconverted
from halfconv.passes.widen import can_be_wide, over_lanes
from halfconv.plan import Plan

BLOCK = 256
MOST_IN_FLIGHT = 8  # Packs in a thread, which take four registers each.
ROUNDS = 2  # Of that many, in a thread.
FEW_TERMS = 8  # In a thread that takes them one by one.
LEAST_TOLERANCE_IN_HALF = 5e-3  # A term is rounded five times more, by up to 2 ** -11 each time.
_EVERY_LANE = ir.Literal(0xFFFFFFFF, text="0xffffffffu", type=UNSIGNED)


def summed(positions: Positions, plan: Plan) -> Mapped:
    terms = terms_of(positions)
    if plan.language == "opencl":
        raise Declined("OpenCL has no shuffles")
    return _Summer(positions, terms, plan).mapped()


def _unsigned(value: int) -> Expr:
    return number(value, UNSIGNED)


class _Summer:
    def __init__(self, positions: Positions, terms: Terms, plan: Plan) -> None:
        self.positions, self.terms, self.plan = positions, terms, plan
        function = positions.function
        own = set(function.parameters[: len(function.parameters) - len(positions.arguments)])
        guards = (one for one in find(terms.body, ir.Binary) if one.op == "<" and self.is_position(one.left))
        guard = next((one for one in guards if at_launcher(one.right, own)), None)
        self.end = at_launcher(guard.right, own) if guard else None
        self.inside = _assuming(terms.body, guard)
        buffers = Buffers(function)
        sure = (load for stmt in self.inside for load in surely_loaded(stmt) if can_be_wide(load, buffers))
        self.streams = list(dict.fromkeys(filter(None, map(self.stream_of, sure))))
        sizes = [bits_of(element_of(one.type)) // 8 for one in self.streams]
        self.width = ACCESS_BYTES // max(min(sizes), plan.stored.bits // 8) if sizes else 1
        is_light = not any(call.op not in ("abs", "fma", "mul") for call in find(self.inside, ir.Call))
        packs = sum(max(size * self.width // ACCESS_BYTES, 1) for size in sizes) or 2
        self.depth = max(MOST_IN_FLIGHT // packs, 1) if is_light else 2 if packs <= 4 else 1
        self.chunk = BLOCK * self.width * self.depth * ROUNDS

    def is_position(self, index: Expr) -> bool:
        return unconverted(index) == read(self.terms.at)

    def stream_of(self, node: Node) -> Symbol | None:
        match node:
            case ir.Load(ir.Read(buffer), index) if buffer.space == "parameter" and self.is_position(index):
                return buffer
        return None

    def mapped(self) -> Mapped:
        positions, terms, function = self.positions, self.terms, self.positions.function
        chunks, count = (added_symbol(function, name, True) for name in ("chunks", "terms"))
        block, at = coordinate("blockIdx"), Symbol("at", UNSIGNED)

        def past_chunks(blocks: Expr) -> Expr:
            return binary("*", binary("-", blocks, read(chunks)), _unsigned(BLOCK))

        done = binary("*", read(chunks), _unsigned(self.chunk))
        start = ir.Declare(at, binary("+", binary("+", done, past_chunks(block)), coordinate("threadIdx")))
        step = ir.Assign(at, binary("+", read(at), past_chunks(coordinate("gridDim"))), sugar="op=")
        each = _renewed(terms.body, {terms.at: read(at)})
        rest = ir.Loop((start,), binary("<", read(at), read(count)), each, (step,), pragma="unroll 1")
        body = (
            *(ir.Declare(one.sum, zero_of(one.sum)) for one in terms.totals),
            ir.If(binary("<", block, read(chunks)), self.of_chunk(), (rest,)),
            *_gathered(terms.totals),
        )
        whole = binary("/", lesser(terms.count, self.end) if self.end else terms.count, wide(self.chunk))
        end = self.end
        limits = (binary(">=", end, wide(0)), binary("<=", end, wide(MOST_POSITIONS))) if end else ()
        left = binary("-", terms.count, binary("*", whole, wide(self.chunk)))
        grid = binary("+", binary("+", whole, binary("/", left, wide(BLOCK * FEW_TERMS))), wide(1))
        arguments = *positions.arguments, whole, terms.count
        names = {buffer.name for one in terms.totals for buffer in Buffers(function).of(one.update.base)}
        return Mapped(
            replace(function, parameters=(*function.parameters, chunks, count), body=body),
            Geometry((grid, wide(1), wide(1)), (BLOCK, 1, 1), arguments, (*terms.tests, *limits)),
            f"the terms of {listed(sorted(names))} added up in each thread, with one atomic for each block",
            reorders=any(is_floating(one.sum.type) for one in terms.totals),
            is_packed=True,
            aligned=tuple(self.streams),
        )

    def of_chunk(self) -> Body:
        step, lane, first = Symbol("step", INT), Symbol("lane", INT), Symbol("first", INT, const=True)
        own = binary("*", coordinate("threadIdx"), _unsigned(self.width))
        start = ir.Declare(
            first,
            converted(binary("+", binary("*", coordinate("blockIdx"), _unsigned(self.chunk)), own), INT),
        )
        turn = Symbol("turn", INT)
        total = self.sum_in_half()
        place = binary("+", binary("*", read(turn), number(self.depth)), read(step)) if total else read(step)
        ahead = binary("*", place, number(BLOCK * self.width))

        def loaded(buffer: Symbol) -> Expr:
            address = ir.address(read(buffer), binary("+", read(first), ahead))
            return ir.Helper("load", (address,), type=Pack(element_of(buffer.type), self.width))

        if total:
            pack = loaded(self.streams[0])
            packs = Symbol(f"{self.streams[0].name}_packs", Array(pack.type, self.depth))
            fill = over_lanes(step, self.depth, (ir.Store(read(packs), read(step), pack),))
            add = updated(total, "+", ir.Helper("sum_of", (read(packs),), type=FLOAT))
            return start, over_lanes(turn, ROUNDS, (ir.Declare(packs), fill, add))
        lanes = {one: Symbol(f"{one.name}_lanes", loaded(one).type, const=True) for one in self.streams}

        def rule(node: Node) -> Node:
            buffer = self.stream_of(node)
            return ir.load(read(lanes[buffer]), read(lane), node.span) if buffer in lanes and buffer else node

        offset = binary("+", ahead, read(lane)) if lanes else ahead
        at = converted(binary("+", read(first), offset), UNSIGNED)
        each = _renewed(rewrite_body(self.inside, rule), {self.terms.at: at})
        if lanes:
            each = (
                *(ir.Declare(pack, loaded(one)) for one, pack in lanes.items()),
                over_lanes(lane, self.width, each),
            )
        return start, over_lanes(step, self.depth * ROUNDS, each)

    def sum_in_half(self) -> Symbol | None:
        """The sum, if its terms are the elements of one buffer and a few may first be added as halves."""
        plan = self.plan
        if not plan.fast_math or plan.arith == "float" or plan.tolerance < LEAST_TOLERANCE_IN_HALF:
            return None
        match _inlined(code_of(self.inside)):
            case [ir.Assign(total, ir.Binary("+", left, ir.Convert(term)))] if left == read(total):
                is_plain = total.type == FLOAT and term.type == HALF and self.stream_of(term) in self.streams
                return total if is_plain and len(self.streams) == 1 else None
        return None


def _inlined(body: Body) -> Body:
    """`v = x[i]; sum += v;` is `sum += x[i];`."""
    match body:
        case [ir.Declare(symbol, Expr() as value), ir.Assign() as update] if update.symbol is not symbol:
            return rewrite_body((update,), substitution({symbol: value}))
    return body


def _assuming(body: Body, guard: Expr | None) -> Body:
    def rule(node: Node) -> Node:
        match node:
            case ir.Binary("&&", left, right):
                return ir.conjunction(left, right)
            case ir.Select(ir.TRUE, chosen):
                return chosen
            case ir.Convert(ir.Convert(inner) as middle) if inner.type == node.type and middle.type == FLOAT:
                return inner if inner.type == HALF else node
        return ir.TRUE if isinstance(node, ir.Binary) and node == guard else node

    def opened(body: Body) -> Iterator[Stmt]:
        for stmt in body:
            if isinstance(stmt, ir.If) and stmt.condition == ir.TRUE:
                yield from opened(stmt.then)
            else:
                yield map_bodies(stmt, lambda inner: tuple(opened(inner)))

    return tuple(opened(rewrite_body(body, rule)))


def _renewed(body: Body, values: dict[Symbol, Expr]) -> Body:
    """A copy with variables of its own."""
    renamed = {one: replace(one) for one in declared(body)}
    return rewrite_body(rewrite_body(body, substitution({**values, **renamed})), simpler)


def _gathered(totals: tuple[Total, ...]) -> Iterator[Stmt]:
    thread, warps = coordinate("threadIdx"), BLOCK // ir.WARP
    last: list[Stmt] = []
    for total in totals:
        own, gap, warp = total.sum, Symbol("gap", INT), Symbol("warp", INT)
        parts, other = (
            Symbol("of_warps", Array(own.type, warps), "shared"),
            Symbol("other", own.type, const=True),
        )
        exchange = ir.Collective(
            "shfl_xor", _EVERY_LANE, number(ir.WARP), (read(own), read(gap)), type=own.type
        )
        halved = ir.Assign(gap, binary(">>", read(gap), number(1)), sugar="op=")
        start, test = ir.Declare(gap, number(ir.WARP // 2)), binary(">", read(gap), number(0))
        body = ir.Declare(other, exchange), updated(own, "+", read(other))
        yield ir.Loop((start,), test, body, (halved,), pragma="unroll")
        yield ir.Declare(parts)
        put = ir.Store(read(parts), binary("/", thread, _unsigned(ir.WARP)), read(own))
        yield ir.If(binary("==", binary("%", thread, _unsigned(ir.WARP)), _unsigned(0)), (put,))
        each = over_lanes(warp, warps, (updated(own, "+", ir.load(read(parts), read(warp))),))
        # The original may make no atomic at all, and then its address need not be valid.
        update = (
            total.update if total.is_sure else ir.If(binary("!=", read(own), zero_of(own)), (total.update,))
        )
        last += replace(each, start=(ir.Declare(warp, number(1)),)), update
    yield ir.Barrier()
    yield ir.If(binary("==", thread, _unsigned(0)), tuple(last))
