"""Lowers loops. A header has no effects in the IR beyond assignments, so others move into the body."""

import re
from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple

from halfconv.frontend.assembly import Assembly
from halfconv.frontend.clang import Cursor
from halfconv.frontend.jumps import Jump
from halfconv.frontend.lowering import Unit, refusal
from halfconv.frontend.text import identifiers
from halfconv.ir import nodes as ir
from halfconv.ir.exits import without_exits
from halfconv.ir.nodes import Body, Expr, Symbol
from halfconv.ir.traverse import contains, copied, declared, walk
from halfconv.ir.types import BOOL, INT, Array

_OPENING = re.compile(rb"\w+[\s\\]*(constexpr)?[\s\\]*(?=\()")
_PUNCTUATION = re.compile(rb"""'(?:\\.|[^'\\]){1,4}'|"(?:\\.|[^"\\])*"|[;(){}]""")


class Header(NamedTuple):
    """What libclang does not tell of the brackets after `if`, `switch` or `for`."""

    is_constexpr: bool
    has_initialiser: bool


class Loops(Assembly):
    def __init__(self, unit: Unit, definition: Cursor) -> None:
        super().__init__(unit, definition)
        self._iterators: dict[Cursor, Expr] = {}  # The hidden variables of range-based loops.
        self._positions: set[Symbol] = set()

    @abstractmethod
    def simple(self, cursor: Cursor) -> None:
        """Lowers a statement that holds no other."""

    @abstractmethod
    def comments(self, end: int) -> None: ...

    def header(self, cursor: Cursor) -> Header:
        code = self.unit.text_of(cursor.spelled_at.file).code
        opening, depth = _OPENING.match(code, cursor.spelled_at.start), 0
        if not opening:
            raise refusal(cursor, "a macro for the keyword of a statement alone")
        for token in _PUNCTUATION.finditer(code, opening.end()):
            depth += (token[0] in b"({") - (token[0] in b")}")
            if depth == 0 or (depth, token[0]) == (1, b";"):
                break
        return Header(bool(opening[1]), depth == 1)

    def reusable_pragma(self, pragma: str | None) -> str | None:
        """Inlining moves a loop away from the names that its pragma may use."""
        macros = self.unit.macros
        if pragma and macros.is_stable(pragma):
            return pragma if self.is_kernel or all(map(macros.is_constant, identifiers(pragma)[1:])) else None
        return None

    def loop(self, cursor: Cursor, pragma: str | None) -> None:
        first, test, step, inner = self._parts(cursor)
        with self.collecting() as start:
            if first:
                self.simple(first)
        with self.collecting() as testing:
            for variable in (child for child in cursor.children if child.kind == "VAR_DECL"):
                self.declare(variable)
            condition = self.condition(test) if test else ir.TRUE
        with self.collecting() as steps:
            if step:
                self.effect(step)
        if contains((*testing, *steps), ir.Break, ir.Continue, Jump, into_loops=False):
            raise refusal(cursor, "a jump in a loop's header")
        self.comments(inner.place.start)
        body, is_do = self.body(inner), cursor.kind == "DO_STMT"
        is_plain = all(isinstance(stmt, ir.Assign | ir.Store) for stmt in steps)
        if cursor.has("VAR_DECL") or not is_plain or any(map(ir.has_effects, walk(steps))):
            body, steps = (*_finishing(body), *steps), []
        if testing:
            leave: Body = (*testing, ir.If(ir.negation(condition), (ir.Break(),)))
            body, condition = (*_finishing(body), *leave) if is_do else (*leave, *body), ir.TRUE
        if is_do and condition in (ir.FALSE, ir.converted(ir.number(0), BOOL)):  # As around a macro.
            once = without_exits(without_exits(body, ir.Continue), ir.Break)
            self.pending.append(ir.Block(once, span=cursor.span))
            return
        loop = ir.Loop(tuple(start), condition, body, tuple(steps), not is_do, pragma, span=cursor.span)
        fits = ir.fits_loop_header(start) and not any(map(ir.has_effects, walk(start)))
        self.pending.append(loop if fits else ir.Block((*start, replace(loop, start=()))))

    def range_loop(self, cursor: Cursor, pragma: str | None) -> None:
        variable, over, inner = cursor.children
        if self.header(cursor).has_initialiser or not isinstance(over.type, Array) or over.type.vector:
            raise refusal(cursor, "a range-based for over something other than an array")
        array = self.value(over)
        if not isinstance(array, ir.Read):
            array = self.held(array, "elements")
        position = ir.read(Symbol("position", INT))
        self._positions.add(position.symbol)
        for named in (one.referenced for one in variable.walk() if one.name.startswith("__begin")):
            if named:
                self._iterators[named] = ir.address(array, position)
        with self.collecting() as binding:
            self.declare(variable)
        self.comments(inner.place.start)
        loop = ir.Loop(
            (ir.Declare(position.symbol, ir.number(0)),),
            ir.binary("<", copied(position), self._length(over, over.type.length)),
            (*binding, *self.body(inner)),
            (ir.Assign(position.symbol, ir.binary("+", copied(position), ir.number(1)), sugar="x++"),),
            pragma=pragma,
            span=cursor.span,
        )
        self.pending.append(loop)

    def _length(self, array: Cursor, length: int) -> Expr:
        """As its declaration has it, since `-D` may change that."""
        declaration = array.referenced if array.kind == "DECL_REF_EXPR" else None
        extents = (
            [one for one in declaration.expressions if one != declaration.initialiser] if declaration else []
        )
        if extents and extents[-1].constant == length and not self._names_variable(extents[-1]):
            return ir.converted(self.value(extents[-1]), INT)
        self.assume_all(array)
        return ir.number(length)

    def _names_variable(self, cursor: Cursor) -> bool:
        return any(one.kind == "CALL_EXPR" or one.referenced in self.symbols for one in cursor.walk())

    def held(self, value: Expr, name: str, const: bool = False) -> ir.Read:
        """Only its own loop's step changes a position, so a reference to an element needs no copy of it."""
        if isinstance(value, ir.Read) and value.symbol in self._positions:
            return value
        return super().held(value, name, const)

    def _reference(self, cursor: Cursor) -> Expr:
        if cursor.referenced in self._iterators:
            return copied(self._iterators[cursor.referenced])
        return super()._reference(cursor)

    def _parts(self, cursor: Cursor) -> tuple[Cursor | None, Cursor | None, Cursor | None, Cursor]:
        parts = [child for child in cursor.children if child.kind != "VAR_DECL"]
        if cursor.kind != "FOR_STMT":
            test, body = parts if cursor.kind == "WHILE_STMT" else reversed(parts)
            return None, test, None, body
        if len(parts) == 4:
            return parts[0], parts[1], parts[2], parts[3]
        # Clang leaves out the missing parts, so the semicolons tell which are there.
        header = self.unit.text_of(cursor.place.file).code[cursor.place.start : parts[-1].place.start]
        if header.count(b";") != 2 and len(parts) > 1:
            raise refusal(cursor, "a macro for an incomplete loop header")
        slots = {header[: part.place.start - cursor.place.start].count(b";"): part for part in parts[:-1]}
        return slots.get(0), slots.get(1), slots.get(2), parts[-1]


def _finishing(body: Body) -> Body:
    """A loop's body, made so that what is put after it runs after a `continue` too."""
    body = without_exits(body, ir.Continue)
    return (ir.Block(body),) if declared(body) else body
