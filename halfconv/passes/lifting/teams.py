"""Finds the threads that may form a team, and tells a thread's lane in it from which team it is.

    row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;        row = blockIdx.x * blockDim.x + threadIdx.x;
    first = threadIdx.x % 32;                             ->   first = lane;

Coordinates are then those of a launch with one thread for each team.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

from halfconv.analysis.inductions import steps_of
from halfconv.analysis.polynomial import constant_value, local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Node, Symbol, binary, converted, coordinate, number, read
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    find,
    map_bodies,
    map_operands,
    rewrite_body,
    walk,
)
from halfconv.ir.types import UNSIGNED
from halfconv.passes.memory.geometry import MOST_THREADS, Declined, threads_along, wide
from halfconv.passes.memory.positions import added_symbol
from halfconv.passes.memory.tiles.forms import MOST_NODES, bound, is_wide, unconverted
from halfconv.passes.versions import without_newly_unread

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 96, 192, 384, 768)
_IN_WARP = (32, 16, 8, 4)
_THREAD, _BLOCK_SIZE = coordinate("threadIdx"), coordinate("blockDim")
_MULTIPLES = {  # The terms that count whole teams, in the order in which they are written.
    ("blockDim.x", "gridDim.x"): (coordinate("gridDim"), _BLOCK_SIZE),
    ("blockDim.x", "blockIdx.x"): (coordinate("blockIdx"), _BLOCK_SIZE),
    ("blockDim.x",): (_BLOCK_SIZE,),
    ("threadIdx.x",): (_THREAD,),
}


@dataclass(frozen=True)
class Team:
    function: Function  # It reads `lane` without declaring it.
    lane: Symbol
    size: Expr  # A number, or the function's last parameter.
    sizes: tuple[int, ...]  # Those that are worth trying.
    tests: tuple[Expr, ...]
    launch: Mapping[ir.Coordinate, Expr]
    restated: tuple[Symbol, ...] = field(default=())  # The author's parameters that are taken for its size.

    @property
    def is_block(self) -> bool:
        return isinstance(self.size, ir.Read)


def teams_of(function: Function) -> Iterator[Team]:
    """The likelier first. Raises Declined."""
    body = function.body
    asked = set(find(body, ir.Coordinate))
    if any(one.has_offset for one in find(body, ir.Coordinate)):
        raise Declined("its threads work together, and count from the launch's offset")
    is_stacked = any(one.name == "threadIdx" and one.axis in "yz" for one in asked)
    spans_block = contains(body, ir.Barrier) or any(one.space == "shared" for one in declared(body))
    if is_stacked and (spans_block or any(one.axis == ir.ALL_AXES for one in asked)):
        raise Declined("its threads work together along more than one axis")
    flat = tuple(binary("==", wide(coordinate("blockDim", axis)), wide(1)) for axis in "yz" if not is_stacked)

    def along_x(node: Node) -> Node:  # Made anew, since the author may have spelt it by way of a group.
        if not isinstance(node, ir.Coordinate):
            return node
        return converted(coordinate(node.name, "x" if node.axis == ir.ALL_AXES else node.axis), node.type)

    function = replace(function, body=rewrite_body(body, along_x))
    if not spans_block and (team := _Warps(function).team(flat)):
        yield team
    yield _block(function, _IN_WARP if is_stacked else BLOCK_SIZES, flat)


def _block(function: Function, sizes: tuple[int, ...], tests: tuple[Expr, ...]) -> Team:
    lane, size = Symbol("lane", UNSIGNED), added_symbol(function, "block_size", True)
    values: dict[Node, Expr] = {_THREAD: read(lane), _BLOCK_SIZE: read(size)}
    body = rewrite_body(
        function.body, lambda one: values.get(one, one) if isinstance(one, ir.Coordinate) else one
    )
    given = set(function.parameters) - assigned(body)
    loops = (one for one in find(body, ir.Loop) if not contains(one, ir.Barrier, ir.Collective))
    steps = (unconverted(step) for loop in loops for step in steps_of(loop).values())
    strides = dict.fromkeys(step.symbol for step in steps if isinstance(step, ir.Read))
    trees = (one.start for one in find(body, ir.Loop) if contains(one, ir.Barrier, ir.Collective))
    halved = {one.symbol for start in trees for one in find(start, ir.Read)}
    restated = tuple(one for one in strides if one in given & halved and is_wide(read(one)))
    tests += tuple(binary("==", wide(read(one)), wide(_BLOCK_SIZE)) for one in restated)
    function = replace(function, parameters=(*function.parameters, size), body=body)
    return Team(function, lane, read(size), sizes, tests, {_BLOCK_SIZE: wide(1)}, restated)


class _Warps:
    """Takes a team for a warp, or a part of one."""

    def __init__(self, function: Function) -> None:
        self.function, self.lane = function, Symbol("lane", UNSIGNED)
        self.values: dict[Symbol, Expr] = {}  # The variables that hold nothing but coordinates and numbers.
        self.named: dict[ir.Literal, None] = {}
        self.made: dict[int, Expr] = {}  # The new coordinates.
        changing = assigned(function.body)
        for stmt in find(function.body, ir.Declare):
            if stmt.value and stmt.symbol not in changing and (value := self.plain(stmt.value)):
                self.values[stmt.symbol] = value
        splits = filter(None, map(self.split, find(function.body, ir.Binary)))
        self.size = next((size for _, whole, size in splits if _THREAD in walk(whole)), 0)

    def plain(self, expr: Expr) -> Expr | None:
        nodes = list(walk(value := bound(expr, self.values)))
        kinds = ir.Coordinate | ir.Literal | ir.Binary | ir.Convert
        is_plain = all(isinstance(node, kinds) and is_wide(node) for node in nodes)
        return value if is_plain and len(nodes) <= MOST_NODES else None

    def split(self, expr: Expr) -> tuple[bool, Expr, int] | None:
        """Whether it is a quotient or else a remainder, of what, and by which size."""
        if not isinstance(expr, ir.Binary) or expr.op not in ("/", "%", ">>", "&"):
            return None
        whole, right = self.plain(expr.left), self.plain(expr.right)
        value = local_form(right).substituted(constant_value).constant if right else None
        if whole is None or value is None or not 0 < value <= ir.WARP:
            return None
        size = {">>": 1 << value, "&": value + 1}.get(expr.op, value)
        return (expr.op in ("/", ">>"), whole, size) if size in _IN_WARP else None

    def team(self, flat: tuple[Expr, ...]) -> Team | None:
        if not self.size:
            return None
        body = without_newly_unread(self.body(self.function.body), self.function.body)
        if any(one == _THREAD and id(one) not in self.made for one in find(body, ir.Coordinate)):
            return None
        threads, size = wide(_BLOCK_SIZE), wide(self.size)
        tests = (
            *flat,
            *map(keeps_value, self.named),
            binary("==", binary("%", threads, size), wide(0)),
            binary("<=", threads_along("x"), wide(MOST_THREADS)),
        )
        launch = {_BLOCK_SIZE: binary("/", threads, size)}
        function = replace(self.function, body=body)
        return Team(function, self.lane, number(self.size, UNSIGNED), (self.size,), tests, launch)

    def body(self, body: Body) -> Body:
        return tuple(map_bodies(map_operands(stmt, self.expression), self.body) for stmt in body)

    def expression(self, expr: Expr) -> Expr:
        if expr == _BLOCK_SIZE:
            return binary("*", expr, number(self.size, UNSIGNED))
        found = self.split(expr)
        part = self.part(*found[:2]) if found and found[2] == self.size else None
        if part is None:
            return map_operands(expr, self.expression)
        self.named |= dict.fromkeys(one for one in find(bound(expr, self.values), ir.Literal) if one.name)
        return converted(part, expr.type)

    def part(self, is_quotient: bool, whole: Expr) -> Expr | None:
        terms = local_form(whole).substituted(constant_value).terms
        factors = {tuple(atom.name for atom in atoms): factor for atoms, factor in terms}
        spare, has_lane = factors.pop((), 0), ("threadIdx.x",) in factors
        if not factors or not factors.keys() <= _MULTIPLES.keys() or set(factors.values()) != {1}:
            return None
        if not 0 <= spare < (1 if has_lane else self.size) or len(factors) > 1 + has_lane:
            return None
        if not is_quotient:
            return read(self.lane) if has_lane else number(spare, UNSIGNED)
        products = ([replace(one) for one in parts] for name, parts in _MULTIPLES.items() if name in factors)
        result = _chained("+", [_chained("*", list(parts)) for parts in products])
        self.made |= {id(one): one for one in find(result, ir.Coordinate)}
        return result


def _chained(op: str, parts: list[Expr]) -> Expr:
    return reduce(lambda left, right: binary(op, left, right), parts)


def keeps_value(constant: ir.Literal) -> Expr:
    """A launcher's test that no `-D` has changed it."""
    return binary("==", wide(constant), wide(int(constant.value)))
