"""The expressions of a packed thread: as a whole pack, or as the value in one lane."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from halfconv.analysis.buffers import Buffers
from halfconv.analysis.lanes import Lanes, Premise
from halfconv.analysis.polynomial import Polynomial
from halfconv.analysis.streams import Streams
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import (
    Tree,
    changed,
    contains,
    find,
    map_operands,
    operands,
    surely_loaded,
)
from halfconv.ir.types import (
    BOOL,
    FLOAT,
    INT,
    Array,
    Pack,
    Pointer,
    Scalar,
    Type,
    bits_of,
    element_of,
    is_narrow,
)
from halfconv.passes.centres import centres_between, loads_ahead
from halfconv.passes.elementwise import EXACT_IF_NARROW, divides_integers, is_product, vector_operation
from halfconv.passes.throughout import Surroundings, stepped, throughout
from halfconv.passes.vectors import PAST_CACHE, Changes, member_loads, row_of, vector_members
from halfconv.plan import Plan

Place = tuple[Expr, Polynomial]
MOST_AHEAD = 24  # Statements.


class Widener:
    """Statements that must run first, such as wide loads, go to `output`."""

    def __init__(self, function: Function, lanes: Lanes, plan: Plan) -> None:
        self.lanes, self.width, self.buffers, self.narrow = lanes, lanes.width, Buffers(function), plan.narrow
        self.has_vectors = plan.language == "opencl"  # Whether packs of floats have arithmetic too.
        self.lane = Symbol("lane", INT)
        self.packs: dict[Symbol, Symbol] = {}  # For each varying variable.
        self.mask: Symbol | None = None  # None while all lanes are active.
        self.form_of = Streams(function).settled_form
        self.rest: Body = ()  # The statement in hand, and those after it.
        self.around: Surroundings | None = None
        self.is_inner: Expr | None = None  # Shows that the threads around the pack come here too.
        self.is_at_edge = False  # Whether some lane is sure to be inactive.
        self.output: list[Stmt] = []
        self.premises: set[Premise] = set()
        self._loaded: dict[Place, tuple[Symbol, ir.Load]] = {}
        self._vectors: dict[ir.Load, Symbol] = {}  # For a member, the packs that came with it.

    @contextmanager
    def scope(self, mask: Symbol | None) -> Iterator[list[Stmt]]:
        saved = self.output, self.mask, self._loaded, self._vectors, self.is_inner
        self.output, self.mask, self._loaded, self._vectors = (
            [],
            mask,
            dict(self._loaded),
            dict(self._vectors),
        )
        yield self.output
        self.output, self.mask, self._loaded, self._vectors, self.is_inner = saved

    def enter(self, condition: Expr | None) -> None:
        """Narrows `is_inner` for a new scope."""
        test = self.around.agree(condition) if self.around and self.is_inner and condition else None
        if not test or not self.is_inner:
            self.is_inner = None
        elif test != ir.TRUE:
            flag = Symbol("is_inner", BOOL, const=True)
            self.output.append(ir.Declare(flag, ir.conjunction(self.is_inner, test)))
            self.is_inner = ir.read(flag)

    def forget(self, tree: Tree) -> None:
        """Drops the loaded packs that `tree` may outdate."""
        changes = Changes(tree)
        self._loaded = {at: held for at, held in self._loaded.items() if not changes.outdate(held[1])}
        self._vectors = {load: packs for load, packs in self._vectors.items() if not changes.outdate(load)}

    def helper(self, name: str, type_: Type, *arguments: Expr) -> ir.Helper:
        return ir.Helper(name, arguments, type=type_)

    def pack_of(self, type_: Type) -> Pack:
        return Pack(type_, self.width)

    def element(self, pack: Symbol) -> Expr:
        if isinstance(pack.type, Array):  # Each lane has its own row.
            return row_of(ir.read(pack), ir.read(self.lane))
        return ir.load(ir.read(pack), ir.read(self.lane))

    def set_element(self, pack: Symbol, value: Expr, like: Stmt | None = None) -> Stmt:
        store = ir.Store(ir.read(pack), ir.read(self.lane), value)
        return replace(store, sugar=like.sugar, span=like.span) if like else store

    def declare(self, symbol: Symbol, cleared: bool = False) -> None:
        """Inactive lanes pass through wide operations too, so they must hold something."""
        zeros = ir.Aggregate((), type=symbol.type) if cleared or self.mask else None
        self.output.append(ir.Declare(symbol, zeros))

    def for_each_lane(self, body: Body, masked: bool = True, unrolled: bool = True) -> None:
        """A pack stays in registers only if the loops that index it are unrolled."""
        if masked and self.mask:
            body = (ir.If(self.element(self.mask), body),)
        self.output.append(over_lanes(self.lane, self.width, body, unrolled))

    def variable_in_lane(self, symbol: Symbol) -> Expr:
        stride = self.lanes.of_variable(symbol).stride
        if stride is None:
            return self.element(self.packs[symbol])
        return stepped(ir.read(symbol), stride, ir.read(self.lane)) if stride else ir.read(symbol)

    def is_contiguous(self, access: ir.Load | ir.Store) -> bool:
        if not can_be_wide(access, self.buffers):
            return False
        if vector := self.lanes.vector(access):  # Only a whole vector's store is wide.
            return vector.stride == 1 and self.mask is None and isinstance(access, ir.Load)
        risky = self.mask is not None and self.lanes.may_wrap(access.index)
        return not risky and self.lanes.address(access.base, access.index).stride == 1

    def transfer(self, verb: str, access: ir.Load | ir.Store, type_: Type, *value: Expr) -> ir.Helper:
        """The wide load or store that fits what is known of the mask and the alignment."""
        address, shape = ir.address(access.base, access.index), self.lanes.address(access.base, access.index)
        if self.mask:
            name = f"{verb}_lanes" if self.is_at_edge else f"{verb}_masked"
            return self.helper(name, type_, address, *value, ir.read(self.mask))
        if not self.lanes.is_aligned(shape):
            may_cross = isinstance(access, ir.Load) and self.around and self.around.may_cross(access)
            if may_cross and self.is_inner and bits_of(element_of(type_)) * self.width in (64, 128):
                return self.helper("load_inner", type_, address, self.is_inner)
            return self.helper(f"{verb}_any", type_, address, *value)
        self.premises |= shape.premises
        return self.helper(verb, type_, address, *value)

    def _place(self, load: ir.Load) -> Place:
        return load.base, self.form_of(load.index)

    def fetch(self, stmt: Stmt) -> None:
        """Loads what `stmt` surely reads, a stencil's centres before their neighbours."""

        def distance(load: ir.Load) -> tuple[bool, int]:
            offset = self.form_of(load.index).offset % self.width
            offset = min(offset, self.width - offset)
            return not self.lanes.is_aligned(self.lanes.address(load.base, load.index)), offset

        loads = list(filter(self.is_contiguous, surely_loaded(stmt)))
        is_next = loads and self.rest and self.rest[0] is stmt
        later = list(loads_ahead(self.rest[:MOST_AHEAD])) if is_next else []
        between = () if self.mask else centres_between(loads, later, self.width, self.form_of)
        centres = list(filter(self.is_contiguous, between))
        for load in sorted(loads + centres, key=distance):
            self._load(load)

    def _load(self, load: ir.Load) -> Symbol:
        place = self._place(load)
        if place not in self._loaded:
            name = min(buffer.name for buffer in self.buffers.of(load.base))
            pack = Symbol(f"{name}_lanes", self.pack_of(load.type), const=True)
            if isinstance(row := load.base, ir.Row) and self.lanes.vector(load):
                members, position = vector_members(row), int(getattr(load.index, "value", 0))
                pack = replace(pack, name=f"{name}_{members[position]}")
                value: Expr = ir.load(ir.read(self._load_vectors(row, position, name)), load.index)
            else:
                value = self._from_neighbour(load) or self.transfer("load", load, pack.type)
            self.output.append(ir.Declare(pack, value, span=load.span))
            self._loaded[place] = pack, load
        return self._loaded[place][0]

    def _load_vectors(self, row: ir.Row, position: int, name: str) -> Symbol:
        """A pack for each member. The one at `position` is up to date."""
        members = member_loads(row)
        if members[position] not in self._vectors:
            type_ = Pack(self.pack_of(element_of(row.type)), len(members))
            packs = Symbol(f"{name}_members", type_, const=True)
            self.output.append(ir.Declare(packs, self.helper("load_members", type_, row), span=row.span))
            self._vectors |= dict.fromkeys(members, packs)
        return self._vectors[members[position]]

    def _from_neighbour(self, load: ir.Load) -> Expr | None:
        """Most lanes of `x[i + 1]` are lanes of `x[i]`, and only the rest come from memory."""
        base, index = self._place(load)
        if self.mask or self.lanes.is_aligned(self.lanes.address(load.base, load.index)):
            return None
        gaps = ((index - at).constant or 0 for other, at in self._loaded if other == base)
        gap = min((gap for gap in gaps if 0 < abs(gap) < self.width), key=abs, default=None)
        if gap is None:
            return None
        pack = self._loaded[base, index - Polynomial.of(gap)][0]
        return self.helper(
            "shifted", pack.type, ir.number(gap), ir.read(pack), ir.address(load.base, load.index)
        )

    def _can_speculate(self, expr: Expr) -> bool:
        """Whether lanes that would not evaluate `expr` may do so."""
        calls_users = any(call.function for call in find(expr, ir.Call)) or contains(expr, ir.Foreign)
        if self.has_vectors and divides_integers(expr):
            return False
        return not calls_users and all(self._place(load) in self._loaded for load in find(expr, ir.Load))

    def is_wide(self, expr: Expr) -> bool:
        """Whether one operation on packs gives `expr` in all lanes."""
        match expr:
            case ir.Load():
                return self.is_contiguous(expr)
            case ir.Call(name, arguments, _, None):
                is_exact = name in EXACT_IF_NARROW or not self.has_vectors
                return is_exact and any(is_narrow(argument.type) for argument in arguments)
            case ir.Convert(operand):
                return expr.type == self.narrow and operand.type == FLOAT
            case ir.Select(_, chosen, other):
                return is_narrow(expr.type) and self._can_speculate(chosen) and self._can_speculate(other)
        return False

    def is_elementwise(self, expr: Expr) -> bool:
        """Whether OpenCL does it on vectors. Unlike a wide operation, `in_lane` leaves it in place."""
        if not self.has_vectors:
            return False
        if isinstance(expr, ir.Read):
            return expr.symbol in self.packs and isinstance(expr.type, Scalar)
        name, parts = vector_operation(expr), operands(expr)
        if name in ("and", "or", "not") and not any(map(self.is_whole, parts)):
            return False
        return bool(name) and (not ir.short_circuits(expr) or all(map(self._can_speculate, parts[1:])))

    def is_whole(self, expr: Expr) -> bool:
        return self.is_wide(expr) or self.is_elementwise(expr)

    def _on_vectors(self, expr: Expr) -> Expr:
        name, type_ = vector_operation(expr) or "", self.pack_of(expr.type)
        # A product that all lanes share must still be one that the compiler can fuse, as it does in a lane.
        keeps_products = name in ("add", "sub", "neg")
        packs = tuple(
            self._on_vectors(part) if keeps_products and is_product(part) else self.as_pack(part)
            for part in operands(expr)
        )
        if isinstance(expr, ir.Call):
            return changed(expr, arguments=packs, type=type_)
        return self.helper(name, type_, *packs)

    def as_pack(self, expr: Expr) -> Expr:
        type_ = self.pack_of(expr.type)
        if self.lanes.is_uniform(expr):
            return self.helper("broadcast", type_, expr)
        if isinstance(expr, ir.Read) and expr.symbol in self.packs:
            return ir.read(self.packs[expr.symbol])
        if not self.is_wide(expr):
            if self.is_elementwise(expr):
                return self._on_vectors(expr)
            value, pack = self.in_lane(expr), Symbol("condition" if expr.type == BOOL else "result", type_)
            self.declare(pack)
            self.for_each_lane((self.set_element(pack, value),))
            return ir.read(pack)
        if isinstance(expr, ir.Load):
            return ir.read(self._load(expr))
        name = (
            expr.name if isinstance(expr, ir.Call) else "select" if isinstance(expr, ir.Select) else "rounded"
        )
        return self.helper(name, type_, *map(self.as_pack, operands(expr)))

    def in_lane(self, expr: Expr, certain: bool = True) -> Expr:
        """`certain` says that every active lane evaluates `expr`."""
        if self.lanes.is_uniform(expr):
            return expr
        if isinstance(expr, ir.Read):
            return replace(self.variable_in_lane(expr.symbol), span=expr.span)
        if self.is_wide(expr) and (certain or self._can_speculate(expr)):
            pack = self.as_pack(expr)
            if not isinstance(pack, ir.Read):
                held = Symbol(
                    "condition" if element_of(pack.type) == BOOL else "result", pack.type, const=True
                )
                self.output.append(ir.Declare(held, pack))
                return self.element(held)
            return self.element(pack.symbol)
        if isinstance(expr, ir.Select):
            test = self.in_lane(expr.condition, certain)
            return changed(
                expr,
                condition=test,
                chosen=self.in_lane(expr.chosen, False),
                other=self.in_lane(expr.other, False),
            )
        if isinstance(expr, ir.Binary) and ir.short_circuits(expr):
            return changed(expr, left=self.in_lane(expr.left, certain), right=self.in_lane(expr.right, False))
        return map_operands(expr, lambda operand: self.in_lane(operand, certain))

    def masks(self, condition: Expr, names: tuple[str, ...]) -> list[Symbol]:
        """The active lanes in which it holds; and, given a second name, the other active ones."""
        masks, type_ = [Symbol(name, self.pack_of(BOOL)) for name in names], self.pack_of(BOOL)
        if self.has_vectors and self.is_whole(condition):
            taken = self.as_pack(condition)
            for mask in masks:
                value = self.helper("and", type_, ir.read(self.mask), taken) if self.mask else taken
                self.output.append(ir.Declare(mask, value))
                taken = self.helper("not", type_, ir.read(mask))
            return masks
        taken, updates = self.in_lane(condition), []
        for mask in masks:
            self.output.append(ir.Declare(mask))
            value = ir.conjunction(self.element(self.mask), taken) if self.mask else taken
            updates.append(self.set_element(mask, value))
            taken = ir.negation(self.element(mask))
        self.for_each_lane(tuple(updates), masked=False)
        return masks

    def in_all_lanes(self, condition: Expr) -> Expr | None:
        """A cheap test that shows `condition` true in every lane; None if it depends on data."""
        return throughout(condition, self.lanes)


def over_lanes(lane: Symbol, width: int, body: Body, unrolled: bool = True) -> ir.Loop:
    step = ir.Assign(lane, ir.binary("+", ir.read(lane), ir.number(1)), sugar="++x")
    start, test = ir.Declare(lane, ir.number(0)), ir.binary("<", ir.read(lane), ir.number(width))
    return ir.Loop((start,), test, body, (step,), pragma="unroll" if unrolled else "unroll 1")


def can_be_wide(access: ir.Load | ir.Store, buffers: Buffers) -> bool:
    """Whether its memory, its type and its spelling allow that, whatever its address."""
    in_memory = buffers.of(access.base) and all(
        buffer.space in ("parameter", "shared") and not buffer.volatile for buffer in buffers.of(access.base)
    )
    pointer = access.base.type
    is_coherent = access.intrinsic in PAST_CACHE or (isinstance(pointer, Pointer) and pointer.volatile)
    return bool(in_memory) and not is_coherent and isinstance(element_of(pointer), Scalar)
