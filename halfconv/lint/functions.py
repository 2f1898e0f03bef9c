"""The user's functions as clang's trees, with the questions that several rules ask of them.

Rules about half code read the tree and not the IR, so that they also hold for device functions that no kernel
here calls, for host code, and for kernels that cannot be lowered.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from halfconv.emit.kernel import is_generated
from halfconv.frontend.clang import Cursor
from halfconv.frontend.problems import is_declared_by_user
from halfconv.frontend.program import Program
from halfconv.frontend.text import decode
from halfconv.frontend.values import stripped
from halfconv.ir.types import Array, Opaque, Pointer, Scalar, Type, is_narrow

CASTS = tuple(f"{kind}_CAST_EXPR" for kind in ("CSTYLE", "CXX_STATIC", "CXX_REINTERPRET", "CXX_FUNCTIONAL"))
LOOPS = ("FOR_STMT", "WHILE_STMT", "DO_STMT", "CXX_FOR_RANGE_STMT")
_CALLABLES = ("FUNCTION_DECL", "FUNCTION_TEMPLATE", "CXX_METHOD", "CONSTRUCTOR", "CONVERSION_FUNCTION")
_CLASSES = ("STRUCT_DECL", "CLASS_DECL", "CLASS_TEMPLATE")
_VECTOR = re.compile(r"(__half|__nv_bfloat16)2|(half)(?:2|3|4|8|16)")
_WIDE = re.compile(r"(__half2|__nv_bfloat162|half\d+|(float|u?int)[24])")


def format_of(type_: Type) -> str | None:
    """Either "half" or "bfloat16", for one such number or a vector of them."""
    if isinstance(type_, Scalar):
        return type_.name if is_narrow(type_) else None
    found = _VECTOR.fullmatch(_name_of(type_))
    return found and ("bfloat16" if "bfloat" in found[0] else "half")


def is_pair(type_: Type) -> bool:
    return not isinstance(type_, Scalar) and format_of(type_) is not None


def _name_of(type_: Type) -> str:
    if isinstance(type_, Array) and type_.vector:
        return type_.vector.name
    return type_.name if isinstance(type_, Opaque) else ""


def pointee(type_: Type) -> Type | None:
    return type_.element if isinstance(type_, Pointer | Array) else None


def operation(cursor: Cursor) -> tuple[str, list[Cursor]]:
    """An operator's symbol or a function's name, with its operands. An overloaded operator is an operator."""
    if cursor.kind in ("BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR"):
        return cursor.name, cursor.expressions
    if cursor.kind == "UNARY_OPERATOR":
        return cursor.unary_operator, cursor.expressions
    if cursor.kind == "CALL_EXPR":
        return re.sub(r"^operator(?=[^\w\s])", "", cursor.name), cursor.arguments
    return "", []


def variable(cursor: Cursor) -> Cursor | None:
    """The declaration of the variable that an expression names."""
    inner = stripped(cursor)
    found = inner.referenced if inner.kind == "DECL_REF_EXPR" else None
    return found if found and found.kind in ("VAR_DECL", "PARM_DECL") else None


def variables_in(cursor: Cursor) -> set[Cursor]:
    return {found for one in cursor.walk() if one.kind == "DECL_REF_EXPR" and (found := variable(one))}


def callee_of(call: Cursor) -> Cursor | None:
    """If it is one of the user's functions, with a parameter for each argument."""
    callee = call.referenced if call.kind == "CALL_EXPR" else None
    is_own = callee and callee.kind in _CALLABLES and callee.is_users and callee.is_definition
    return callee if callee and is_own and len(callee.arguments) == len(call.arguments) else None


def results_of(function: Cursor) -> list[Cursor]:
    return [value for one in function.walk() if one.kind == "RETURN_STMT" for value in one.expressions]


def is_assignment(op: str) -> bool:
    return re.fullmatch(r"([-+*/%&|^]|<<|>>)?=|x?(\+\+|--)x?", op) is not None


class Function:
    """A definition. A variable at namespace scope counts as one too."""

    def __init__(self, cursor: Cursor, program: Program) -> None:
        self.cursor, self.program = cursor, program
        self.nodes = list(cursor.walk())

    @cached_property
    def parents(self) -> dict[int, Cursor]:
        """By the `id` of each of `nodes`."""
        return {id(child): node for node in self.nodes for child in node.children}

    def around(self, node: Cursor) -> Iterator[Cursor]:
        while parent := self.parents.get(id(node)):
            yield (node := parent)

    @cached_property
    def updates(self) -> dict[Cursor, list[Cursor]]:
        """The assignments to each variable."""
        found = defaultdict(list)
        for node in self.nodes:
            op, operands = operation(node)
            if operands and is_assignment(op) and (target := variable(operands[0])):
                found[target].append(node)
        return dict(found)

    def value_of(self, cursor: Cursor) -> Cursor:
        """Follows variables that are set once."""
        for _ in range(16):
            named = variable(cursor)
            if not named or named in self.updates or named.kind != "VAR_DECL" or not named.initialiser:
                break
            cursor = named.initialiser
        return stripped(cursor)

    def text(self, cursor: Cursor) -> str:
        at = cursor.place
        code = self.program.text_of(at.file).code[at.start : at.end] if at.file else b""
        return " ".join(decode(code).split()) or cursor.name

    @property
    def is_on_device(self) -> bool:
        return self.cursor.is_in_opencl or self.cursor.is_kernel or self.cursor.has("CUDADEVICE_ATTR")

    @cached_property
    def has_wide_pointers(self) -> bool:
        pointees = (pointee(node.type) for node in self.nodes if node.kind in (*CASTS, "PARM_DECL"))
        return any(one and _WIDE.fullmatch(_name_of(one)) for one in pointees)


class Functions:
    """Those of a file and its headers, and their instantiations, but none that halfconv wrote."""

    def __init__(self, program: Program) -> None:
        written = (kernel for kernel in program.kernels if is_generated(program, kernel))
        generated = {cursor for kernel in written for cursor in (kernel.declaration, *kernel.cursors)}
        pending = [*(one for kernel in program.kernels for one in kernel.cursors), *program.declarations]
        pending += (one for one in program.unit.cursors if one.is_implicit_instantiation)
        self._found: dict[Cursor, Function] = {}
        self._callees: dict[Cursor, set[Cursor]] = defaultdict(set)
        while pending:
            cursor = pending.pop()
            if cursor in self._found or cursor in generated or cursor.qualified_name.startswith("halfconv"):
                continue
            if cursor.kind in _CLASSES:
                pending += cursor.children
            elif cursor.kind in (*_CALLABLES, "VAR_DECL", "FIELD_DECL") and cursor.is_definition:
                self._found[cursor] = function = Function(cursor, program)
                named = (node.referenced for node in function.nodes if "REF_EXPR" in node.kind)
                called = {one for one in named if one and one.kind in _CALLABLES and is_declared_by_user(one)}
                self._callees[cursor] = called
                pending += called

    @property
    def all(self) -> list[Function]:
        """A template that is instantiated is judged by its instantiations, whose constants are known."""
        instantiated = {one.template for one in self._found if one.kind in _CALLABLES}
        return [function for cursor, function in self._found.items() if cursor not in instantiated]

    def callees(self, function: Function) -> list[Function]:
        return [self._found[one] for one in self._callees[function.cursor] if one in self._found]

    def callers(self, cursor: Cursor) -> list[Function]:
        """At any depth. A template has those of its instantiations."""
        reached = {cursor, *(one for one in self._found if one.kind in _CALLABLES and one.template == cursor)}
        start = set(reached)
        while more := {one for one, called in self._callees.items() if called & reached} - reached:
            reached |= more
        return [self._found[one] for one in reached - start]
