"""The ranks and sizes of cooperative groups, as the arithmetic on coordinates that CUDA's header does."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from halfconv.diagnostics import Unsupported
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import ALL_AXES, Body, Expr, Symbol, binary, coordinate
from halfconv.ir.traverse import assigned, contains, find, rewrite_body
from halfconv.ir.types import UNSIGNED, Opaque, Scalar

NAMESPACE = "cooperative_groups"

_GROUP = re.compile(
    rf"""{NAMESPACE}::(?: (thread_block|(?:grid|cluster|coalesced|thread)_group)
                        | (thread_block_tile)<(\d+)U?(?:,\s*(.*))?> )""",
    re.VERBOSE,
)
_WIDE = Scalar("unsigned long long", "unsigned", 64)


class Group(NamedTuple):
    kind: str
    size: int = 0  # Of a tile.
    parent: "Group | None" = None  # Of a tile, where its type tells.

    @property
    def is_in_warp(self) -> bool:
        return 0 < self.size <= ir.WARP


@dataclass(frozen=True)
class _AmongTiles(Expr):
    """A tile's rank or count within a parent that only the callers know."""

    method: str
    size: int
    tile: Expr
    rank: Expr  # Shows that the function around it sees coordinates.


def plain_name(spelling: str) -> str:
    return re.sub(r"\b(const |class |struct |__v\d+::)|(?<=\d)U\b|, void(?=>)", "", spelling)


def group_named(spelling: str) -> Group | None:
    match = _GROUP.fullmatch(plain_name(spelling))
    if not match:
        return None
    return Group(match[1] or match[2], int(match[3] or 0), group_named(match[4] or ""))


def count(group: Group, method: str) -> Expr | None:
    """What a member function that gives one number works out."""
    rank, size = coordinate("threadIdx", ALL_AXES), coordinate("blockDim", ALL_AXES)
    match group.kind, "size" if method == "num_threads" else method:
        case "thread_block", "thread_rank":
            return rank
        case "thread_block", "size":
            return size
        case "thread_block_tile", "thread_rank":
            return binary("%", rank, _unsigned(group.size))
        case "thread_block_tile", "size":
            return _unsigned(group.size)
        case "grid_group", "num_blocks":
            return binary("*", _wide(coordinate("gridDim")), _wide(binary("*", *_across("gridDim"))))
        case "grid_group", "block_rank":
            (y, z), (height, _) = _across("blockIdx"), _across("gridDim")
            row = binary("+", _wide(y), binary("*", _wide(z), _wide(height)))
            return binary("+", _wide(coordinate("blockIdx")), binary("*", row, _wide(coordinate("gridDim"))))
        case "grid_group", "size" if blocks := count(group, "num_blocks"):
            return binary("*", blocks, _wide(size))
        case "grid_group", "thread_rank" if block := count(group, "block_rank"):
            return binary("+", binary("*", block, _wide(size)), _wide(rank))
    return None


def position(group: Group, method: str, axis: str) -> Expr | None:
    """One member of what a member function that gives a `dim3` works out."""
    match group.kind, method:
        case "thread_block", "thread_index":
            return coordinate("threadIdx", axis)
        case "thread_block", "group_dim" | "dim_threads":
            return coordinate("blockDim", axis)
        case ("thread_block", "group_index") | ("grid_group", "block_index"):
            return coordinate("blockIdx", axis)
        case "grid_group", "group_dim" | "dim_blocks":
            return coordinate("gridDim", axis)
        case "grid_group", "dim_threads":
            return binary("*", coordinate("gridDim", axis), coordinate("blockDim", axis))
        case "grid_group", "thread_index":
            start = binary("*", coordinate("blockIdx", axis), coordinate("blockDim", axis))
            return binary("+", start, coordinate("threadIdx", axis))
    return None


def among_tiles(tile: Expr, group: Group, method: str) -> Expr:
    """`meta_group_rank` or `meta_group_size`."""
    if group.parent and (value := _within(group.parent, group.size, method)):
        return value
    return _AmongTiles(method, group.size, tile, coordinate("threadIdx", ALL_AXES), type=UNSIGNED)


def with_parents_known(body: Body) -> Body:
    """In a kernel, where every tile can be followed back to the partition that made it."""
    if not contains(body, _AmongTiles):
        return body
    changing = assigned(body)
    values: dict[Symbol, Expr | None] = {one.symbol: one.value for one in find(body, ir.Declare)}

    def parent_of(tile: Expr | None) -> Group | None:
        group = group_named(tile.type.name) if tile and isinstance(tile.type, Opaque) else None
        if group and group.parent:
            return group.parent
        match tile:
            case ir.Read(symbol) if symbol not in changing:
                return parent_of(values.get(symbol))
            case ir.Foreign(_, (source,), "none") if group:  # A conversion.
                return parent_of(source)
        return None

    def rule(node: ir.Node) -> ir.Node:
        if not isinstance(node, _AmongTiles):
            return node
        parent = parent_of(node.tile)
        if parent is None or (value := _within(parent, node.size, node.method)) is None:
            raise Unsupported(f"it uses {node.method} of a tile whose parent is not known", node.span)
        return replace(value, macro=None if isinstance(value, ir.Literal) else node.macro, span=node.span)

    return rewrite_body(body, rule)


def _within(parent: Group, size: int, method: str) -> Expr | None:
    if method == "meta_group_rank":
        whole = count(parent, "thread_rank")
    elif parent.size:
        return _unsigned(parent.size // size)
    elif whole := count(parent, "size"):
        whole = binary("+", whole, _unsigned(size - 1))
    return binary("/", whole, _unsigned(size)) if whole and whole.type == UNSIGNED else None


def _unsigned(value: int) -> Expr:
    return ir.Literal(value, type=UNSIGNED)


def _wide(value: Expr) -> Expr:
    return ir.Convert(value, "", type=_WIDE)


def _across(name: str) -> tuple[Expr, Expr]:
    return coordinate(name, "y"), coordinate(name, "z")  # type: ignore[arg-type]
