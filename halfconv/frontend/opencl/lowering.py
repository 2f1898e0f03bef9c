"""Lowers a function of OpenCL C: its address spaces, its attributes, and where C differs from C++."""

import math
import re
from dataclasses import replace

from halfconv.diagnostics import Error, Unsupported
from halfconv.frontend.clang import Cursor
from halfconv.frontend.components import short_name
from halfconv.frontend.formula import Formula
from halfconv.frontend.lowering import refusal, symbol_for
from halfconv.frontend.opencl.exchanges import with_floats_exchanged
from halfconv.frontend.opencl.unions import Unions
from halfconv.frontend.shapes import shape_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Node, Symbol
from halfconv.ir.traverse import operands, rewrite_body, walk
from halfconv.ir.types import FLOAT, HALF, VOID, Array, Opaque, Pointer, Scalar, bits_of

_REQUIRED = re.compile(r"\breqd_work_group_size\((.*?), (.*?), (.*?)\)\)\)(?: |$)")
_DEFINED = re.compile(rb"#[ \t]*define[ \t]+(\w+)[ \t]+")
_MOVES = ir.Convert, ir.Declare, ir.Assign, ir.Store


class OpenCL(Unions):
    def function(self) -> ir.Function:
        function = super().function()
        if self.unit.is_converted:
            _check_no_half_arithmetic(function)
        function = replace(function, body=with_floats_exchanged(rewrite_body(function.body, _respelled)))
        if not self.is_kernel:
            return function
        return replace(function, required_block=self._required_block())

    def _function(self) -> ir.Function:
        for attribute in (one for one in self.definition.children if one.kind == "UNEXPOSED_ATTR"):
            self.assume(attribute)
        return super()._function()

    def _required_block(self) -> tuple[int, ...]:
        """It may be stated on a prototype alone."""
        if not self.definition.has("UNEXPOSED_ATTR"):
            return ()
        name = self.definition.name
        prototypes = (
            one for one in self.unit.declarations if one.kind == "FUNCTION_DECL" and one.name == name
        )
        heads = (one.printed.partition("{")[0] for one in (self.definition, *prototypes))
        head = next((one for one in heads if "reqd_work_group_size" in one), None)
        if head is None:
            return ()
        written = _REQUIRED.search(head)

        def unknown(name: str) -> int:
            raise ValueError(name)

        try:
            sizes = (
                [Formula(one, self.definition.span).evaluate(unknown) for one in written.groups()]
                if written
                else []
            )
        except Error:
            sizes = []
        if not sizes:
            raise refusal(self.definition, "a reqd_work_group_size that is more than arithmetic on numbers")
        return tuple(map(int, sizes))

    def _parameter(self, declaration: Cursor) -> list[Symbol]:
        type_ = declaration.type
        if not self.is_kernel or not isinstance(type_, Pointer) or type_.space != "local":
            return super()._parameter(declaration)
        pointer = symbol_for(declaration, self.unit.macros, True)
        array = Array(type_.element, -1)
        symbol = replace(pointer, type=array, space="shared", const=type_.const, volatile=type_.volatile)
        self.symbols[declaration] = symbol
        if _uses(declaration, self.definition) - {"UNEXPOSED_EXPR"}:  # It is not only read.
            moving = Symbol(f"{pointer.name}_at", type_, spelling=pointer.spelling, span=pointer.span)
            self.symbols[declaration], self.context.origins[moving] = moving, declaration
            self._keeps_scope = False
            if declaration in self.context.in_memory:
                self.aliases[declaration] = self.in_memory(moving, ir.read(symbol))
            else:
                self.pending.append(ir.Declare(moving, ir.read(symbol), span=declaration.span))
        return [symbol]

    def declare(self, declaration: Cursor) -> None:
        space = declaration.space if declaration.kind == "VAR_DECL" else ""
        if space == "private" and not declaration.initialiser and (shape := shape_of(declaration)):
            self.aliases[declaration] = self.new_struct(shape, declaration.name, declaration)
            return
        if space == "constant" and not _is_only_read(declaration, self.definition):
            raise refusal(
                declaration, f"a pointer into {declaration.name}, a __constant variable in a kernel"
            )
        super().declare(declaration)

    def value(self, cursor: Cursor, macro: str | None = None) -> Expr:
        type_ = cursor.type
        if isinstance(type_, Opaque) and type_.name == "sampler_t" and cursor.kind == "UNEXPOSED_EXPR":
            # Clang puts the value of a sampler from outside in place of its name.
            for one in self.unit.declarations:
                if one.kind == "VAR_DECL" and cursor.expressions[0].place in one.place:
                    return replace(ir.read(self.unit.module_variable(one)), span=cursor.span)
        value = super().value(cursor, macro)
        return self.whole(value, cursor) if self._in_report and cursor.kind == "UNEXPOSED_EXPR" else value

    def _explicit(self, cursor: Cursor) -> Expr:
        if cursor.kind == "AS_TYPE_EXPR":
            return self.reinterpreted(cursor)
        if cursor.kind == "UNEXPOSED_EXPR" and cursor.type == VOID and len(cursor.expressions) > 1:
            raise refusal(cursor, "a designator in an array's initialiser")
        value = super()._explicit(cursor)
        if cursor.kind == "COMPOUND_LITERAL_EXPR" and isinstance(value, ir.Aggregate):
            listed = Symbol("listed", value.type, span=cursor.span)
            self.pending.append(ir.Declare(listed, replace(value, parenthesised=False), span=cursor.span))
            return ir.read(listed)
        if isinstance(value, ir.Literal) and not value.text and cursor.kind.endswith("LITERAL"):
            return replace(value, text=self._standard_name(cursor))
        return value

    def _standard_name(self, literal: Cursor) -> str | None:
        """Such as `CLK_FILTER_LINEAR`, whose value differs from one vendor to the next."""
        at = literal.spelled_at
        if not at.file.endswith("opencl-c-base.h"):
            return None
        code = self.unit.text_of(at.file).code
        start, end = code.rfind(b"\n", 0, at.start) + 1, code.find(b"\n", at.start)
        defined = _DEFINED.fullmatch(code, start, at.start)
        return defined[1].decode() if defined and len(code[at.start : end].split()) == 1 else None


def _uses(variable: Cursor, function: Cursor) -> set[str]:
    """The kinds of the expressions whose operand it is."""
    return {
        parent.kind
        for parent in function.walk()
        for child in parent.children
        if child.kind == "DECL_REF_EXPR" and child.referenced == variable
    }


def _is_only_read(variable: Cursor, function: Cursor) -> bool:
    """Then a private copy will do, since no pointer to constant memory is made from it."""
    for parent in function.walk():
        for child in parent.expressions:
            is_pointer = isinstance(child.type, Pointer) and child.type.space == "constant"
            if is_pointer and parent.kind != "ARRAY_SUBSCRIPT_EXPR":
                inner = [one for one in child.walk() if one.kind == "DECL_REF_EXPR"][:1]
                if any(one.referenced == variable for one in inner):
                    return False
    return True


def _check_no_half_arithmetic(function: ir.Function) -> None:
    """Converted code must build with no `cl_khr_fp16`, so it only moves and converts the author's halves."""
    others = (node for node in walk(function.body) if not isinstance(node, _MOVES))
    users = [node for node in others if any(one.type == HALF for one in operands(node))]
    if users or any(one.type == HALF for one in function.parameters):
        raise Unsupported("it computes in half already", users[0].span if users else function.span)


def _respelled(node: Node) -> Node:
    """The shared lowering takes these as CUDA does."""
    match node:
        case ir.Binary("<<" | ">>", left, ir.Literal(int(places), None) as count) if places >= bits_of(
            left.type
        ):
            return replace(node, right=ir.number(places % bits_of(left.type), count.type))
        case ir.Convert(ir.Convert(ir.Literal(0) as zero, type=Pointer()), type=Pointer()):  # C's `NULL`.
            return ir.Convert(zero, type=node.type, span=node.span)
        case ir.Call(name, _, "bits", type=Scalar() as type_) if "_as_" in name:
            return replace(node, name=f"as_{short_name(type_)}")
        case ir.Literal(value, None, None) if node.type == FLOAT and not math.isfinite(value):
            return replace(node, text="NAN" if math.isnan(value) else "-INFINITY"[value > 0 :])
    return node
