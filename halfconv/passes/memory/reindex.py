"""Makes a kernel find a buffer's elements where a layout puts them.

                                             const long long a_i = (long long)(i / 32) * 32 * n + i % 32;
    for (int j = 0; j < n; ++j)      ->      for (int j = 0; j < n; ++j)
      sum += a[i * n + j];                     sum += a[a_i + j * 32ll];

The row and column of an index are its quotient and remainder by the row's length. The author's own stand in
for those only where the guards prove the column to lie in its row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from halfconv.analysis.accesses import find_accesses
from halfconv.analysis.buffers import Buffers
from halfconv.analysis.polynomial import local_form
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol, number
from halfconv.ir.traverse import (
    assigned,
    changed,
    contains,
    copied,
    declared,
    defined,
    find,
    map_bodies,
    map_operands,
    reads,
    rewrite_body,
    walk,
    without_variables,
)
from halfconv.ir.types import FLOAT, INT, Pointer, bits_of, is_integer
from halfconv.ir.verify import verify
from halfconv.passes.memory.geometry import WIDE, Declined
from halfconv.passes.memory.layouts import PANEL_ROWS, PITCH_MULTIPLE, Layout, Places
from halfconv.passes.memory.offsets import Touch, with_offsets
from halfconv.passes.memory.rows import (
    Premise,
    Proof,
    Splitter,
    assertions,
    bounds_of_column,
    combined,
    plus,
    times,
)

Known = Mapping[Symbol, Expr]


def reindexed(function: Function, layouts: Mapping[str, Layout]) -> Function:
    """`layouts` are by the names of parameters. Raises Declined."""
    idle = set(declared(function.body)) - reads(function.body)
    for buffer in (one for one in function.buffers if one.name in layouts):
        function, scalars = with_offsets(function, buffer)
        function = _Reindexer(function, scalars, layouts[buffer.name]).result()
    return verify(_without_unread(function, idle), "re-indexing")


@dataclass
class _Index:
    whole: Expr
    row: Expr | None
    column: Expr
    premises: set[Premise]


class _Reindexer:
    def __init__(self, function: Function, buffer: Symbol, layout: Layout) -> None:
        self.function, self.buffer, self.layout = function, buffer, layout
        self.buffers = Buffers(function)
        self.indices: dict[Symbol, _Index] = {}  # By the stand-in for the buffer that each access gets.
        self.opening: dict[str, ir.Declare] = {}
        self.premises: set[Premise] = set()
        self.stem = buffer.name.replace(".", "_").removesuffix("_scalars")
        in_headers = (one for loop in find(function.body, ir.Loop) for one in declared(loop.start))
        valued = {one.symbol for one in find(function.body, ir.Declare) if one.value}
        self.fixed = valued - assigned(function.body) - set(in_headers)
        self.starts: dict[Symbol, ir.Declare] = {}

    def result(self) -> Function:
        # Tracing a kernel that subscripts by its columns gives each of them, with the guards around it.
        marked = self.marked(self.function.body, {})
        probe = replace(self.function, parameters=(*self.function.parameters, *self.indices), body=marked)
        proofs: dict[Symbol, list[tuple[Proof, Proof]]] = {}
        for access in (access for access in find_accesses(probe) if access.buffer in self.indices):
            proofs.setdefault(access.buffer, []).append(bounds_of_column(access, self.layout.length))
        parts = {
            one: self.row_and_column(
                index, *(proofs[one][0] if len(proofs.get(one, ())) == 1 else (None, None))
            )
            for one, index in self.indices.items()
        }

        def placed(node: Any) -> Any:
            if not (isinstance(node, Touch) and isinstance(node.base, ir.Read) and node.base.symbol in parts):
                return node
            return changed(node, base=ir.read(self.buffer), index=self.place(*parts[node.base.symbol]))

        body = self.with_starts(rewrite_body(marked, placed))
        assumes = tuple(dict.fromkeys((*self.function.assumes, *assertions(self.premises))))
        return replace(self.function, body=(*self.opening.values(), *body), assumes=assumes)

    def marked(self, body: Body, outer: Known) -> Body:
        known, result = dict(outer), list[Stmt]()
        for stmt in body:
            stale = defined(stmt)
            after = {one: value for one, value in known.items() if not stale & {one, *reads(value)}}
            inside = after if isinstance(stmt, ir.Loop) else known
            result.append(map_bodies(self.mark(stmt, inside), partial(self.marked, outer=inside)))
            known = after
            if isinstance(stmt, ir.Declare | ir.Assign) and stmt.value and _defines(stmt.symbol, stmt.value):
                known[stmt.symbol] = stmt.value
        return tuple(result)

    def mark(self, node: Any, known: Known) -> Any:
        if not isinstance(node, Touch) or node.base != ir.read(self.buffer):
            return map_operands(node, partial(self.mark, known=known))
        # The index is about to be worked out twice.
        if any(self.buffers.of(one.base) & self.buffers.volatile.keys() for one in find(node.index, ir.Load)):
            raise Declined(f"in {self.function.name}, volatile memory indexes {self.buffer.name}")
        if self.buffer in reads(node.index):
            raise Declined(f"in {self.function.name}, the elements of {self.buffer.name} index it")
        splitter, stand_in = Splitter(self.layout.length, known), Symbol("", Pointer(FLOAT), "parameter")
        row, column = splitter.parts(node.index)
        index = self.indices[stand_in] = _Index(node.index, row, column or number(0), {*splitter.constants})
        rest = map_operands(changed(node, index=number(0)), partial(self.mark, known=known))
        return changed(rest, base=ir.read(stand_in), index=index.column)

    def row_and_column(self, index: _Index, is_natural: Proof, is_within: Proof) -> tuple[Expr, Expr]:
        length = self.layout.length
        if is_natural is not None and is_within is not None:
            self.premises |= index.premises | is_natural | is_within
            return index.row or number(0), index.column
        if isinstance(length, ir.Read):  # As on the host, a length below one counts as one.
            is_positive = combined(">", copied(length), number(0))
            least = ir.Select(is_positive, copied(length), number(1, length.type), type=length.type)
            row, rest, divisor = None, index.whole, self.variable("length", least)
        elif is_natural is not None:
            self.premises |= index.premises | is_natural
            row, rest, divisor = index.row, index.column, copied(length)
        else:
            row, rest, divisor = None, index.whole, copied(length)
        more = combined("/", rest, divisor)
        return plus(row, more) or more, combined("%", copied(rest), copied(divisor))

    def place(self, row: Expr, column: Expr) -> Expr:
        """In 64 bits, since the places reach further than the indices did."""
        row, column = _unwidened(row), _unwidened(column)
        start, step = self.start_of(row), number(Places.of(self.layout.kind, 1).height, WIDE)
        if isinstance(row, ir.Read) and row.symbol in self.fixed:
            name = f"{self.stem}_{row.symbol.name.replace('.', '_')}"
            declaration = ir.Declare(Symbol(name, WIDE, const=True), start)
            start = ir.read(self.starts.setdefault(row.symbol, declaration).symbol)
        if (constant := local_form(column).constant) is not None:
            return plus(start, number(constant * step.value, WIDE if constant >> 20 else INT)) or start
        return plus(start, column if step.value == 1 else times(column, step)) or start

    def start_of(self, row: Expr) -> Expr:
        if self.layout.kind == "padded":
            return times(_widened(row), self.pitch())
        length, height = self.layout.length, number(PANEL_ROWS)
        if isinstance(length, ir.Literal) and not length.name:
            first = times(_widened(combined("/", row, height)), number(length.value * PANEL_ROWS, WIDE))
        else:
            known = ir.read(self.opening["length"].symbol) if "length" in self.opening else copied(length)
            first = times(times(_widened(combined("/", row, height)), height), known)
        return combined("+", first, combined("%", copied(row), height))

    def with_starts(self, body: Body) -> Body:
        """Each row's start follows the declaration of that row."""
        result: list[Stmt] = []
        for stmt in body:
            result.append(map_bodies(stmt, self.with_starts))
            if isinstance(stmt, ir.Declare) and stmt.symbol in self.starts:
                result.append(self.starts[stmt.symbol])
        return tuple(result)

    def pitch(self) -> Expr:
        length, multiple = self.layout.length, number(PITCH_MULTIPLE)
        if isinstance(length, ir.Literal) and not length.name:
            return number(Places.of("padded", int(length.value)).pitch, WIDE)
        known = ir.read(self.opening["length"].symbol) if "length" in self.opening else copied(length)
        rounded = combined("/", combined("+", known, number(PITCH_MULTIPLE - 1)), multiple)
        return self.variable("pitch", combined("*", rounded, multiple))

    def variable(self, role: str, value: Expr) -> Expr:
        if role not in self.opening:
            self.opening[role] = ir.Declare(Symbol(f"{self.stem}_{role}", value.type, const=True), value)
        return ir.read(self.opening[role].symbol)


def _unwidened(value: Expr) -> Expr:
    """For one that is not negative."""
    match value:
        case ir.Convert(operand) if is_integer(operand.type) and bits_of(operand.type) < bits_of(value.type):
            return _unwidened(operand)
    return value


def _widened(value: Expr) -> Expr:
    return value if value.type == WIDE else ir.Convert(value, WIDE.name, type=WIDE, span=value.span)


def _defines(symbol: Symbol, value: Expr) -> bool:
    """Whether the value can stand for the variable until one of its own variables changes."""
    if not is_integer(symbol.type):
        return False
    changing = any(one is symbol or one.space == "module" or one.volatile for one in reads(value))
    return not changing and not contains(value, ir.Load, ir.Foreign, ir.Collective, ir.Aggregate)


def _without_unread(function: Function, idle: set[Symbol]) -> Function:
    """Less the variables that only led to an index. nvcc would warn of them."""
    while True:
        body = function.body
        unread = set(declared(body)) - reads(body) - idle
        for node in walk(body):
            if isinstance(node, ir.Atomic):
                unread -= assigned(node)
            elif isinstance(node, ir.Declare | ir.Assign) and node.value and ir.has_effects(node.value):
                unread.discard(node.symbol)
        if not unread:
            return function
        function = replace(function, body=without_variables(body, unread))
