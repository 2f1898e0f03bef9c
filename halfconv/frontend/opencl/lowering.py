"""Lowers a function of OpenCL C: its address spaces, its attributes, and where C differs from C++."""

from dataclasses import replace

from halfconv.frontend.clang import Cursor
from halfconv.frontend.components import short_name
from halfconv.frontend.lowering import symbol_for
from halfconv.frontend.opencl.built_ins import BuiltIns
from halfconv.frontend.shapes import shape_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Node, Symbol
from halfconv.ir.traverse import rewrite_body
from halfconv.ir.types import Array, Pointer, Scalar


class OpenCL(BuiltIns):
    def function(self) -> ir.Function:
        function = super().function()
        return replace(function, body=rewrite_body(function.body, _respelled))

    def _parameter(self, declaration: Cursor) -> list[Symbol]:
        type_ = declaration.type
        if not self.is_kernel or not isinstance(type_, Pointer) or type_.space != "local":
            return super()._parameter(declaration)
        pointer = symbol_for(declaration, self.unit.macros, True)
        array = Array(type_.element, -1)
        symbol = replace(pointer, type=array, space="shared", const=type_.const, volatile=type_.volatile)
        self.symbols[declaration] = symbol
        if _may_change(declaration, self.definition):
            moving = replace(
                pointer, name=f"{pointer.name}_at", space="local", authored=False, restrict=False
            )
            self.symbols[declaration], self.context.origins[moving], self._keeps_scope = (
                moving,
                declaration,
                False,
            )
            if declaration in self.context.in_memory:
                self.aliases[declaration] = self.in_memory(moving, ir.read(symbol))
            else:
                self.pending.append(ir.Declare(moving, ir.read(symbol), span=declaration.span))
        return [symbol]

    def declare(self, declaration: Cursor) -> None:
        is_private = declaration.kind == "VAR_DECL" and declaration.space == "private"
        if is_private and not declaration.initialiser and (shape := shape_of(declaration)):
            self.aliases[declaration] = self.new_struct(shape, declaration.name, declaration)
        else:
            super().declare(declaration)

    def _explicit(self, cursor: Cursor) -> Expr:
        if cursor.kind == "AS_TYPE_EXPR":
            return self.reinterpreted(cursor)
        return super()._explicit(cursor)


def _may_change(parameter: Cursor, function: Cursor) -> bool:
    """Whether anything is done with it but read its value."""
    return any(
        parent.kind != "UNEXPOSED_EXPR" and child.kind == "DECL_REF_EXPR" and child.referenced == parameter
        for parent in function.walk()
        for child in parent.children
    )


def _respelled(node: Node) -> Node:
    """The shared lowering names a cast of bits as CUDA does."""
    if (
        isinstance(node, ir.Call)
        and node.op == "bits"
        and "_as_" in node.name
        and isinstance(node.type, Scalar)
    ):
        return replace(node, name=f"as_{short_name(node.type)}")
    return node
