"""Lowers cooperative groups, which are told apart by their types.

    block.sync();                       ->        __syncthreads();
    warp.thread_rank()                  ->        halfconv::thread_rank() % 32
    cg::reduce(warp, x, cg::plus<T>())  ->        a Collective

A group itself stays an opaque variable, for as long as anything names it.
"""

import re
from dataclasses import replace
from typing import Any

from halfconv.frontend import ranks
from halfconv.frontend.assumptions import assumed_in
from halfconv.frontend.clang import Cursor
from halfconv.frontend.cooperation import Cooperation, holes
from halfconv.frontend.lowering import symbol_for
from halfconv.frontend.macros import Macros
from halfconv.frontend.ranks import NAMESPACE, Group, group_named, plain_name
from halfconv.frontend.shapes import shape_of
from halfconv.frontend.text import identifiers
from halfconv.frontend.values import Parts, stripped
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Symbol
from halfconv.ir.traverse import assigned, find, map_bodies, reads
from halfconv.ir.types import INT, VOID, Opaque, Pointer, Scalar

_TILE_OPERATIONS = ("shfl", "shfl_xor", "shfl_up", "shfl_down", "ballot", "any", "all", "sync")
_AS_METHODS = {"sync": "sync", "thread_rank": "thread_rank", "group_size": "size"}
_FUNCTOR = re.compile(rf"{NAMESPACE}::(plus|less|greater|bit_and|bit_or|bit_xor)<[\w ]+>")
_WRAPPERS = ("UNEXPOSED_EXPR", "PAREN_EXPR")


class Groups(Cooperation):
    def function(self) -> ir.Function:
        function = super().function()
        if not self.is_kernel:
            return function
        return replace(
            function, body=_without_unused(ranks.with_parents_known(function.body), self.unit.macros)
        )

    def declare(self, declaration: Cursor) -> None:
        initialiser = declaration.initialiser if declaration.kind == "VAR_DECL" else None
        is_plain = initialiser and not declaration.is_reference and declaration not in self.context.in_memory
        if not initialiser or not is_plain or not _group_of(declaration):
            return super().declare(declaration)
        value, name = self.value(initialiser), _name_of(declaration)
        symbol = replace(
            symbol_for(declaration, None, self.is_kernel), spelling=self._shortened(name, declaration)
        )
        self.symbols[declaration], self.context.origins[symbol] = symbol, declaration
        if isinstance(value, ir.Foreign) and value.text == f"{name}({{0}})":
            value = replace(value, text="{0}")  # The declaration converts by itself.
        self.pending.append(ir.Declare(symbol, value, span=declaration.span))

    def _shortened(self, name: str, cursor: Cursor) -> str:
        """With the author's alias for the namespace, if the kernel can see that from anywhere."""
        alias = next((one.declaration for one in cursor.walk() if one.kind == "NAMESPACE_REF"), None)
        if (
            not self.is_kernel
            or not alias
            or alias.kind != "NAMESPACE_ALIAS"
            or alias.place in self.definition.place
        ):
            return name
        is_of_groups = [one.name for one in alias.children] == [NAMESPACE]
        return name.replace(f"{NAMESPACE}::", f"{alias.qualified_name}::") if is_of_groups else name

    def value(self, cursor: Cursor, macro: str | None = None) -> Expr:
        if cursor.kind in _WRAPPERS and len(cursor.children) == 1 and _group_of(cursor.children[0]):
            return self.value(cursor.children[0])
        return super().value(cursor, macro)

    def call(self, cursor: Cursor, wanted: bool) -> Expr:
        callee = cursor.referenced
        if not _is_of_groups(cursor) or callee is None:
            return super().call(cursor, wanted)
        name, owner, arguments = callee.name, _owner(cursor), cursor.arguments
        if callee.kind in ("CONSTRUCTOR", "CONVERSION_FUNCTION") and _group_of(cursor):
            sources = [owner] if owner else cursor.expressions
            if len(sources) == 1 and _group_of(sources[0]):
                return self._as_group(self.value(sources[0]), cursor)
        if callee.kind not in ("FUNCTION_DECL", "CXX_METHOD") or name.startswith("operator"):
            return super().call(cursor, wanted)
        method = name
        if callee.kind == "FUNCTION_DECL":
            method = _AS_METHODS.get(name, name if name == "reduce" else "")
            owner, arguments = (arguments[0], arguments[1:]) if method else (None, arguments)
        group = _group_of(owner) if owner else group_named(callee.scopes[-1].qualified_name)
        known = self._known(cursor, group, method, owner, arguments, wanted) if group else None
        return known or self._foreign(cursor, callee, wanted)

    def _as_group(self, source: Expr, cursor: Cursor) -> Expr:
        if source.type == cursor.type:
            return source
        return ir.Foreign(f"{_name_of(cursor)}({{0}})", (source,), "none", type=cursor.type)

    def _known(
        self,
        cursor: Cursor,
        group: Group,
        method: str,
        owner: Cursor | None,
        rest: list[Cursor],
        wanted: bool,
    ) -> Expr | None:
        if (group.kind, method) == ("thread_block", "sync"):
            if owner:
                self.value(owner)
            self.pending.append(ir.Barrier(span=cursor.span))
            return ir.FALSE
        if count := ranks.count(group, method):
            count = ir.converted(count, cursor.type)
            return self._spelled(count, self.value(owner), f"{method}()", cursor) if owner else count
        if (shape := shape_of(cursor)) and ranks.position(group, method, "x"):
            named = self.value(owner) if owner else ir.NULL
            axes = ((axis, ranks.position(group, method, axis)) for axis in "xyz")
            parts = (self._spelled(one, named, f"{method}().{axis}", cursor) for axis, one in axes if one)
            return Parts(shape, tuple(parts), type=shape.type, span=cursor.span)
        if not owner or not group.is_in_warp:
            return None
        if method in ("meta_group_rank", "meta_group_size"):
            tile = self.value(owner)
            return self._spelled(ranks.among_tiles(tile, group, method), tile, f"{method}()", cursor)
        op: Any = method if method in _TILE_OPERATIONS else None
        if method == "reduce" and isinstance(cursor.type, Scalar):
            functor = _FUNCTOR.fullmatch(_name_of(rest[1]))
            op, rest = functor[1] if functor and functor[1] in ir.REDUCTIONS else None, rest[:1]
        if not op or not (isinstance(cursor.type, Scalar) or cursor.type == VOID):
            return None
        members, arguments = self.value(owner), tuple(self.value(argument) for argument in rest)
        width = ir.number(group.size)
        return self.performed(
            ir.Collective(op, members, width, arguments, type=cursor.type, span=cursor.span), wanted
        )

    def _spelled(self, value: Expr, group: Expr, suffix: str, cursor: Cursor) -> Expr:
        is_named = isinstance(group, ir.Read) and group.symbol.authored and not isinstance(value, ir.Literal)
        macro = f"{group.symbol.name}.{suffix}" if is_named and isinstance(group, ir.Read) else None
        return replace(value, macro=macro, span=cursor.span)

    def _foreign(self, cursor: Cursor, callee: Cursor, wanted: bool) -> Expr:
        owner, made = _owner(cursor), _group_of(cursor)
        given = [argument for argument in cursor.arguments if argument.place.file]
        is_plain = all(
            isinstance(one.type, Scalar | Pointer) or _group_of(one) or _FUNCTOR.fullmatch(_name_of(one))
            for one in given
        )
        gives_plain = made or isinstance(cursor.type, Scalar | Pointer) or cursor.type == VOID
        lacks_owner = callee.kind == "CXX_METHOD" and not owner
        if (
            not is_plain or not gives_plain or lacks_owner or callee.name == "match_all"
        ):  # It writes an argument.
            return super().call(cursor, wanted)
        operands, texts = [self.value(owner)] if owner else [], list[str]()
        for argument in given:
            if _FUNCTOR.fullmatch(name := _name_of(argument)):
                texts.append(f"{name}()")
            else:
                texts.append(holes(1, len(operands)))
                operands.append(self.value(argument))
        name = f"{{0:operand}}.{callee.name}" if owner else f"{NAMESPACE}::{callee.name}"
        if number := next((one for one in callee.template_arguments[:1] if one and one[-1].isdigit()), None):
            name += f"<{holes(1, len(operands))}>"
            size = int(number.rpartition(")")[2])
            operands.append(
                ir.Literal(size, assumes=assumed_in(cursor.children[0], self.unit.macros), type=INT)
            )
        is_static = made and (made.kind == "thread_block" or made.kind == "grid_group" or made.is_in_warp)
        is_inert = is_static and len(cursor.arguments) == (callee.name == "tiled_partition")
        call = ir.Foreign(
            self._shortened(f"{name}({', '.join(texts)})", cursor),
            tuple(operands),
            "none" if is_inert else "any",
            type=cursor.type,
            span=cursor.span,
        )
        return call if is_inert else self.performed(call, wanted, callee.name)


def _name_of(cursor: Cursor) -> str:
    """Of its type."""
    return plain_name(cursor.resolved_spelling)


def _group_of(cursor: Cursor) -> Group | None:
    is_whole = cursor.layers.base == "record" and not cursor.layers.around
    return group_named(cursor.resolved_spelling) if is_whole else None


def _is_of_groups(call: Cursor) -> bool:
    callee = call.referenced if call.kind == "CALL_EXPR" else None
    return bool(callee and not callee.is_users and callee.qualified_name.startswith(f"{NAMESPACE}::"))


def _owner(call: Cursor) -> Cursor | None:
    """The object of a call to a member function, with its own type and not its base's."""
    method = stripped(call.children[0]) if call.children else call
    if method.kind != "MEMBER_REF_EXPR" or not method.expressions or method.referenced != call.referenced:
        return None
    return stripped(method.expressions[0])


def _without_unused(body: Body, macros: Macros) -> Body:
    """Compilers warn of groups that nothing names."""

    def without(body: Body, unused: set[Symbol]) -> Body:
        kept = (stmt for stmt in body if not (isinstance(stmt, ir.Declare) and stmt.symbol in unused))
        return tuple(map_bodies(stmt, lambda inner: without(inner, unused)) for stmt in kept)

    while True:
        inert = {
            stmt.symbol
            for stmt in find(body, ir.Declare)
            if isinstance(stmt.symbol.type, Opaque) and group_named(stmt.symbol.type.name)
            if stmt.value and not ir.has_effects(stmt.value)
        }
        if not inert:
            return body
        code = " ".join(expr.macro for expr in find(body, Expr) if expr.macro)
        spelled = set(identifiers(" ".join([code, *(macro.body for macro in macros.used_by(code))])))
        unused = {
            one for one in inert - reads(body) - assigned(body) if not one.authored or one.name not in spelled
        }
        if not unused:
            return body
        body = without(body, unused)
