"""Expressions, statements and functions.

Every conversion is a node, and control flow is structured. An expression has no effects, except for one
that `has_effects` and is the whole value of a `Declare`, an `Assign` or an `Evaluate`. Nodes compare
by structure and symbols by identity; spans and the author's spelling take no part in comparisons.
Thread coordinates are logical: only the packing pass maps them to physical ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import eq, ge, gt, le, lt, ne
from typing import Any
from typing import Literal as Choice

from halfconv.diagnostics import Span
from halfconv.ir.types import BOOL, INT, UNSIGNED, VOID, Pointer, Scalar, Type, element_of


@dataclass(frozen=True, eq=False)
class Symbol:
    name: str  # A member of a struct is named by its path, such as `m.value`.
    type: Type
    # A table is an array in a parameter. What is shared is always an `Array`. It is declared in the kernel,
    # or is one of its parameters, with a negative length, where OpenCL has a `__local` pointer.
    space: Choice["local", "parameter", "module", "table", "shared"] = "local"
    const: bool = False
    restrict: bool = False
    spelling: str | None = None  # The author's name for the scalar in its type, such as `size_t`.
    authored: bool = False  # Declared in the kernel's own text. Other names give way to these.
    span: Span | None = None
    volatile: bool = False  # Of an array's elements.
    alignment: int = 0  # In bytes, where more than its type's is asked for.
    is_constant: bool = False  # A module's variable in constant memory.


@dataclass(frozen=True, kw_only=True)
class Node:
    span: Span | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class Expr(Node):
    type: Type
    macro: str | None = field(default=None, compare=False, repr=False)  # Void once an operand changes.
    parenthesised: bool = field(default=False, compare=False, repr=False)


@dataclass(frozen=True)
class Literal(Expr):
    value: int | float
    name: str | None = None  # The macro or constant that gave the value. Another build may change it.
    text: str | None = field(default=None, compare=False)
    loose: bool = field(default=False, compare=False)  # `name` expands to an unparenthesised operation.
    assumes: str | None = field(default=None, compare=False)  # What must hold for `text` to be right.


@dataclass(frozen=True)
class Read(Expr):
    symbol: Symbol


@dataclass(frozen=True)
class Coordinate(Expr):
    name: Choice["threadIdx", "blockIdx", "blockDim", "gridDim"]
    axis: str  # "x", "y" or "z"; or ALL_AXES, for a thread's rank in its block and the block's size.
    # It is the `threadIdx` within OpenCL's `get_global_id`, which counts the launch's offset too.
    has_offset: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Unary(Expr):
    op: str
    operand: Expr


@dataclass(frozen=True)
class Binary(Expr):
    """`&&` and `||` short-circuit. A pointer operand of `+` or `-` is on the left."""

    op: str
    left: Expr
    right: Expr


@dataclass(frozen=True)
class Select(Expr):
    """Evaluates only the chosen side."""

    condition: Expr
    chosen: Expr
    other: Expr


@dataclass(frozen=True)
class Convert(Expr):
    operand: Expr
    cast: str | None = field(default=None, compare=False)  # The type as the author's cast names it.


@dataclass(frozen=True)
class Call(Expr):
    """A function of its arguments alone."""

    name: str
    arguments: tuple[Expr, ...]
    op: str | None = None  # What a library function computes: "exp" for `exp`, `expf` and `__expf`.
    function: "Function | None" = field(default=None, compare=False, repr=False)  # If it is the user's.


@dataclass(frozen=True)
class Load(Expr):
    """An element of a buffer or an array, or a lane of a pack."""

    base: Expr
    index: Expr
    intrinsic: str | None = field(default=None, compare=False)  # It is written as `__ldg`, or its kin.


@dataclass(frozen=True)
class Row(Expr):
    """`base[index]` where that is itself an array: a pointer to its first element."""

    base: Expr
    index: Expr


@dataclass(frozen=True)
class Member(Expr):
    """A pointer to `base[index].path`, or to its first element, where that struct is `Opaque`."""

    base: Expr
    index: Expr
    path: str
    offset: int  # In bytes.
    is_array: bool = False


@dataclass(frozen=True)
class AddressOf(Expr):
    """A variable passed by pointer or reference. Inlining removes it."""

    symbol: Symbol


@dataclass(frozen=True)
class Aggregate(Expr):
    items: tuple[Expr, ...]


@dataclass(frozen=True)
class Helper(Expr):
    """A call to one of the generated helpers."""

    name: str
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class Foreign(Expr):
    """Code that is carried along and never looked into: a texture fetch, a library call, assembly.

    Its float operands stay float, and so does all that it can reach through a pointer.
    """

    text: str  # A format string. `{0}` is an operand, `{0:operand}` one in brackets if need be, and
    # `{0:place}` what an operand points to.
    arguments: tuple[Expr, ...] = ()
    # "none": it is a function of its operands and of memory that the kernel does not write.
    # "own": it must run once for each logical thread, and any physical thread may run it.
    # "any": it may tell which physical thread runs it, or wait for others.
    effects: Choice["none", "own", "any"] = "any"
    steers: bool = False  # Its float operands may choose an element, as a texture's coordinates do.


@dataclass(frozen=True)
class Collective(Expr):
    """What the threads of a warp, or of a tile within one, do together.

    Shuffles take a value and a selector, votes a condition, reductions a value, and "sync" nothing.
    """

    op: Choice[
        "shfl", "shfl_xor", "shfl_up", "shfl_down", "ballot", "any", "all", "sync", "plus", "less", "greater"
    ]
    members: Expr  # A mask, or an `Opaque` tile of cooperative groups. Only a tile can reduce.
    width: Expr  # How many threads form a segment: a tile's size, or a shuffle's last argument.
    arguments: tuple[Expr, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Stmt(Node):
    sugar: str | None = field(default=None, compare=False, repr=False)  # "op=", "++x" or "x++".


Body = tuple[Stmt, ...]


@dataclass(frozen=True)
class Declare(Stmt):
    symbol: Symbol
    value: Expr | None = None
    extents: tuple[Expr, ...] = ()  # An array's lengths as the author wrote them.


@dataclass(frozen=True)
class Assign(Stmt):
    symbol: Symbol
    value: Expr
    # Where it adds to a float sum: how many terms may be added up in half before they join the sum.
    half_terms: int = field(default=0, compare=False, kw_only=True)
    # A power of two for each factor of such a term, which lifts their product clear of underflow.
    half_scales: tuple[int, ...] = field(default=(), compare=False, kw_only=True)


@dataclass(frozen=True)
class Store(Stmt):
    base: Expr
    index: Expr
    value: Expr
    intrinsic: str | None = field(default=None, compare=False)  # It is written as `__stcs`, or its kin.


@dataclass(frozen=True)
class Atomic(Stmt):
    name: str
    base: Expr
    index: Expr
    arguments: tuple[Expr, ...]
    symbol: Symbol | None = None  # Receives the old value.


@dataclass(frozen=True)
class Report(Stmt):
    """Happens once in each logical thread, and changes nothing that the kernel can see."""

    name: Choice["assert", "printf"]
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class Evaluate(Stmt):
    """Works out an expression for its effect."""

    call: Helper | Foreign | Collective


@dataclass(frozen=True)
class Barrier(Stmt):
    """`__syncthreads()`, or OpenCL's `barrier`."""

    fences: str = "CLK_LOCAL_MEM_FENCE"


@dataclass(frozen=True)
class If(Stmt):
    condition: Expr
    then: Body
    otherwise: Body = ()


@dataclass(frozen=True)
class Loop(Stmt):
    """C's `for`. With `tests_first` off it is a `do`, and has no `start` or `step`."""

    start: Body
    condition: Expr
    body: Body
    step: Body = ()
    tests_first: bool = True
    pragma: str | None = None


@dataclass(frozen=True)
class Block(Stmt):
    body: Body


@dataclass(frozen=True)
class Break(Stmt):
    pass


@dataclass(frozen=True)
class Continue(Stmt):
    pass


@dataclass(frozen=True)
class Return(Stmt):
    value: Expr | None = None


@dataclass(frozen=True)
class Comment(Stmt):
    text: str  # With its markers. Empty for a blank line.
    trailing: bool = False


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    parameters: tuple[Symbol, ...]
    body: Body
    result: Type
    span: Span
    assumes: tuple[str, ...] = ()  # What must hold of macros that were worked into it.
    required_block: tuple[int, ...] = ()  # OpenCL's `reqd_work_group_size`: it runs with no other block.

    @property
    def buffers(self) -> list[Symbol]:
        return [parameter for parameter in self.parameters if isinstance(parameter.type, Pointer)]


ALL_AXES = "all"
WARP = 32
VOTES, REDUCTIONS = ("ballot", "any", "all"), ("plus", "less", "greater")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
COMPARE: dict[str, Callable[[Any, Any], Any]] = dict(zip(COMPARISONS, (lt, le, gt, ge, eq, ne), strict=True))
NULL = Literal(0, text="nullptr", type=Pointer(VOID))
TRUE, FALSE = Literal(1, type=BOOL), Literal(0, type=BOOL)


def number(value: int | float, type_: Type = INT) -> Literal:
    return Literal(value, type=type_)


def read(symbol: Symbol) -> Read:
    return Read(symbol, type=symbol.type)


def coordinate(name: Choice["threadIdx", "blockIdx", "blockDim", "gridDim"], axis: str = "x") -> Coordinate:
    return Coordinate(name, axis, type=UNSIGNED)


def binary(op: str, left: Expr, right: Expr) -> Binary:
    return Binary(
        op, left, right, type=BOOL if op in (*COMPARISONS, "&&", "||") else left.type, span=left.span
    )


def has_effects(node: Node) -> bool:
    """Whether it is an expression that may not be moved, repeated or dropped."""
    return isinstance(node, Collective) or (isinstance(node, Foreign) and node.effects != "none")


def short_circuits(expr: Expr) -> bool:
    """Whether only its first operand is sure to be evaluated."""
    return isinstance(expr, Select) or (isinstance(expr, Binary) and expr.op in ("&&", "||"))


def fits_loop_header(body: Sequence[Stmt]) -> bool:
    """Whether it can be the `start` or `step` of a loop."""
    is_declaration = len(body) == 1 and isinstance(body[0], Declare)
    return is_declaration or all(isinstance(stmt, Assign) for stmt in body)


def conjunction(left: Expr, right: Expr) -> Expr:
    if left == FALSE or right == TRUE:
        return left
    return right if left == TRUE else binary("&&", left, right)


def negation(condition: Expr) -> Expr:
    opposite = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "==", "&&": "||", "||": "&&"}
    match condition:
        case Unary("!", operand):
            return operand
        case Binary("&&" | "||" as op, left, right):
            return binary(opposite[op], negation(left), negation(right))
        # A NaN fails both `<` and `>=`, so only integers have opposite comparisons.
        case Binary(op, left, right) if op in opposite and isinstance(left.type, Scalar):
            if left.type.kind != "float":
                return binary(opposite[op], left, right)
    return Unary("!", condition, type=condition.type, span=condition.span)


def converted(value: Expr, type_: Type) -> Expr:
    return value if value.type == type_ else Convert(value, type=type_, span=value.span)


def load(base: Expr, index: Expr, span: Span | None = None) -> Load:
    return Load(base, index, type=element_of(base.type), span=span)


def address(base: Expr, index: Expr) -> Expr:
    """`&base[index]`."""
    if index == number(0) and isinstance(base.type, Pointer):
        return base
    type_ = base.type if isinstance(base.type, Pointer) else Pointer(element_of(base.type))
    return Binary("+", base, index, type=type_, span=base.span)


def subscript(pointer: Expr) -> tuple[Expr, Expr]:
    """The base and index that `*pointer` stands for."""
    if isinstance(pointer, Binary) and pointer.op == "+":
        return pointer.left, pointer.right
    return pointer, number(0)
