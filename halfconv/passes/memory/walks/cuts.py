"""Cuts a row into aligned packs, and the elements at its two ends.

    | head |  pack  |  pack  |  ...  |  pack  | tail |

Members take turns at the packs. The ends together are shorter than a warp, so each member takes one element
of them at most. A row that lies otherwise than the leading one is read through the two aligned packs around
each of its own, and the ends are then made long enough for those to lie within the row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from halfconv.analysis.accesses import element_bytes
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, converted, number, read
from halfconv.ir.traverse import copied, operands, rewrite, substitution
from halfconv.ir.types import INT, LONG, VOID, Pack, element_of
from halfconv.passes.memory.walks.rows import Row, Walk, remainder, without_zero


class Cut:
    """For loops with one range. Its variables count iterations.

    `packed` of them lie in packs. A member's first pack starts at `first`, with `left` from there on.
    """

    def __init__(self, walks: Sequence[Walk], leader: Row, member: Symbol) -> None:
        self.width, self.leader, self.member = walks[0].width, leader, member
        self.rows = rows = [row for walk in walks for row in walk.rows]
        self.shifted = [row for row in rows if row.is_loaded and self._is_shifted(row)]
        self.starts_aligned = bool(self.shifted) and not any(
            remainder(row.index, self.width).terms for row in self.shifted
        )
        known = [*filter(self.is_in_step, rows), *self.shifted * self.starts_aligned]
        self.aligned = [row.buffer for row in known]  # The launcher tests that these start on 16 bytes.
        self.is_unmoved = leader.buffer in walks[0].fixed
        names = "head", "packed", "first", "left", "edge"
        self.head, self.packed, self.first, self.left, self.edge = (
            Symbol(one, INT, const=True) for one in names
        )
        self.shift = Symbol("shift", INT)  # It stands for the head, in code that is made for each value.
        self.fixed_length = walks[0].fixed_length
        own = Symbol("length", INT, const=True)
        length = converted(self.fixed_length, INT) if self.fixed_length else _trips_of(walks[0])
        is_plain = isinstance(length, ir.Read | ir.Literal)
        self.length = length if is_plain else read(own)
        self.has_edge = binary("<", read(member), binary("-", self.length, read(self.packed)))
        self.own = binary("*", read(member), number(self.width))
        self.start: Body = (*[ir.Declare(own, length)] * (not is_plain), *self._declarations())

    def _declarations(self) -> Iterator[Stmt]:
        width, head, packed = number(self.width), read(self.head), read(self.packed)
        until = self._until_aligned()
        room: Expr = binary("-", self.length, head)
        if self.starts_aligned:
            spare = ir.Select(binary("==", head, number(0)), number(0), width, type=INT)
            room = binary("-", self.length, spare)
        elif self.shifted:
            until, room = binary("+", until, width), binary("-", room, width)
        yield ir.Declare(self.head, until)
        whole: Expr = binary("&", replace(room, parenthesised=True), number(-self.width))
        if not self.is_long:
            whole = ir.Call("max", (whole, number(0)), "max", type=INT)
        yield ir.Declare(self.packed, whole)
        yield ir.Declare(self.first, binary("+", head, self.own))
        yield ir.Declare(self.left, binary("-", packed, self.own))

    def place_at_edge(self) -> Stmt:
        member = read(self.member)
        is_in_head, beyond = binary("<", member, read(self.head)), binary("+", member, read(self.packed))
        return ir.Declare(self.edge, ir.Select(is_in_head, member, beyond, type=INT))

    def _until_aligned(self) -> Expr:
        """From the index where it can: a pointer that is made an integer loses the read-only cache."""
        address, buffer = self.leader.address, read(self.leader.buffer)
        if not self.is_unmoved or element_of(buffer.type) != element_of(address.type):
            return ir.Helper("until_aligned", (address, number(self.width)), type=INT)
        base, index = ir.subscript(address)
        index = index if base == buffer else ir.Binary("-", address, buffer, type=LONG)
        back = ir.Unary("-", index if index.type == INT else ir.Convert(index, "int", type=INT), type=INT)
        return binary("&", back, number(self.width - 1))

    @property
    def is_long(self) -> bool:
        """Whether the launcher's least length leaves room for a pack besides both ends."""
        return bool(self.fixed_length) and (self.starts_aligned or not self.shifted)

    def is_in_step(self, row: Row) -> bool:
        return not remainder(row.index - self.leader.index, self.width).terms

    def _is_shifted(self, row: Row) -> bool:
        return not self.is_in_step(row) and element_bytes(row.address.type) * self.width == ACCESS_BYTES

    def first_pack(self, row: Row) -> Expr:
        """Where a member starts to read or write."""
        first: Expr = read(self.first)
        if row in self.shifted:
            first = self.own if self.starts_aligned else binary("-", first, self._shift_of(row))
        return ir.address(row.address, first)

    def _shift_of(self, row: Row) -> Expr:
        if self.starts_aligned:
            return read(self.shift)
        return ir.Helper(
            "past_aligned", (ir.address(row.address, read(self.head)), number(self.width)), type=INT
        )

    def loaded(self, row: Row, address: Expr) -> Expr:
        type_ = Pack(element_of(address.type), self.width)
        if row in self.shifted:
            return ir.Helper("load_across", (address, self._shift_of(row)), type=type_)
        return ir.Helper("load" if self.is_in_step(row) else "load_any", (address,), type=type_)

    def stored(self, row: Row, address: Expr, pack: Expr) -> Stmt:
        name = "store" if self.is_in_step(row) else "store_any"
        return ir.Evaluate(ir.Helper(name, (address, pack), type=VOID))


def _trips_of(walk: Walk) -> Expr:
    """As an int."""
    test = walk.loop.condition
    assert isinstance(test, ir.Binary)
    left, bound = operands(rewrite(test, substitution({walk.counter: walk.start})))
    trips: Expr = rewrite(binary("-", copied(bound), left), without_zero)
    trips = converted(binary("+", trips, number(1, trips.type)) if test.op == "<=" else trips, INT)
    return ir.Select(binary(test.op, copied(left), copied(bound)), trips, number(0), type=INT)
