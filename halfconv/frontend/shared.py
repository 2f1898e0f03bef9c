"""Lowers `__shared__` variables.

A block has one of each, however often the function that declares it is called. So one from outside the
kernel's own text is a single symbol, and is declared at the top of each kernel that uses it.
"""

import re
from dataclasses import replace
from weakref import WeakKeyDictionary

from halfconv.frontend.assumptions import assumed_in
from halfconv.frontend.clang import Cursor
from halfconv.frontend.declarations import Declarations
from halfconv.frontend.lowering import Unit, checked_type, refusal, symbol_for
from halfconv.frontend.text import identifiers
from halfconv.frontend.values import element_at
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Symbol
from halfconv.ir.traverse import changed, contains, declared, find, reads, rewrite_body
from halfconv.ir.types import (
    INT,
    VOID,
    Array,
    Opaque,
    Pointer,
    Scalar,
    Type,
    element_of,
    innermost,
    is_integer,
)

WIDEST_ACCESS = 16  # In bytes.

_SCOPES = ("TRANSLATION_UNIT", "NAMESPACE", "LINKAGE_SPEC")
_VARIABLES: WeakKeyDictionary[Unit, dict[Cursor, Symbol]] = WeakKeyDictionary()


class Shared(Declarations):
    def function(self) -> ir.Function:
        function = super().function()
        return (
            replace(function, body=_as_they_are_used(self._with_outer_variables(function.body)))
            if self.is_kernel
            else function
        )

    def declare(self, declaration: Cursor) -> None:
        if not _is_shared(declaration):
            return super().declare(declaration)
        if self.is_kernel and declaration.lexical_parent == self.definition:
            self._variables[declaration] = self._symbol(declaration, is_own=True)
            self.pending.append(self._declared(declaration))

    def _reference(self, cursor: Cursor) -> Expr:
        declaration = cursor.referenced
        if declaration is None or not _is_shared(declaration):
            return super()._reference(cursor)
        if declaration not in self._variables:
            self._variables[declaration] = self._symbol(declaration, is_own=False)
        variable = replace(ir.read(self._variables[declaration]), span=cursor.span)
        is_bare = isinstance(variable.type, Array) and variable.type.is_bare
        return element_at(variable, ir.number(0), cursor) if is_bare else variable

    @property
    def _variables(self) -> dict[Cursor, Symbol]:
        return _VARIABLES.setdefault(self.unit, {})

    def _symbol(self, declaration: Cursor, is_own: bool) -> Symbol:
        type_, initialiser = declaration.unqualified_type, declaration.initialiser
        if initialiser and (
            declaration.layers.base != "record" or initialiser.kind != "CALL_EXPR" or initialiser.arguments
        ):
            raise refusal(declaration, "an initialiser for a shared variable")
        if not isinstance(innermost(type_), Scalar):
            checked_type(declaration)
        if not isinstance(type_, Array) or type_.vector:
            if declaration.storage == "EXTERN":
                raise refusal(declaration, "an extern __shared__ variable that is not an array")
            type_ = Array(declaration.element_type, 1, is_bare=True)
        name, spelling = declaration.name, symbol_for(declaration, self.unit.macros, is_own).spelling
        if type_.length < 0 and not is_own:  # All the extern arrays of one name must have one type.
            name = _typed_name(name, type_)
        return Symbol(
            name,
            type_,
            "shared",
            const=declaration.holds_const,
            spelling=spelling if is_own and "volatile" not in identifiers(spelling or "") else None,
            authored=is_own,
            span=declaration.span,
            volatile=declaration.holds_volatile,
            alignment=_alignment(declaration),
        )

    def _declared(self, declaration: Cursor) -> ir.Declare:
        """In the kernel, whose template parameters may give the extents their names."""
        symbol, lengths = self._variables[declaration], []
        type_ = symbol.type
        while isinstance(type_, Array) and not type_.is_bare and not type_.vector:
            lengths += [type_.length] * (type_.length >= 0)
            type_ = type_.element
        written = [part for part in reversed(declaration.expressions) if part != declaration.initialiser]
        assumes = assumed_in(declaration, self.unit.macros)
        extents: list[Expr] = [ir.Literal(length, assumes=assumes, type=INT) for length in lengths]
        if [part.constant for part in written] == lengths:  # Or else a typedef gives some of them.
            extents = [
                self._extent(part, symbol.authored) or folded
                for part, folded in zip(written, extents, strict=True)
            ]
        return ir.Declare(symbol, None, tuple(extents), span=declaration.span)

    def _extent(self, written: Cursor, is_own: bool) -> Expr | None:
        """None if the kernel cannot say what the author did."""
        named = (one.referenced for one in written.walk() if one.kind == "DECL_REF_EXPR")
        visible = self.symbols if is_own else {}
        if any(one and _is_local(one) and one not in visible for one in named):
            return None
        work, extent = self.apart(self.value, written)
        return None if work or contains(extent, ir.Call, ir.Foreign) else extent

    def _with_outer_variables(self, body: Body) -> Body:
        outer = {symbol for symbol in reads(body) if symbol.space == "shared"} - set(declared(body))
        hoisted = {
            one: self._declared(one) for one, symbol in list(self._variables.items()) if symbol in outer
        }
        if not hoisted:
            return body
        _check_unseen({one for one in hoisted if one.storage != "EXTERN"}, self.definition, body)

        def unnamed(node: ir.Node) -> ir.Node:
            """A macro's text would name the original variable."""
            is_stale = isinstance(node, Expr) and node.macro and reads(node) & outer
            return replace(node, macro=None) if is_stale and isinstance(node, Expr) else node

        return (*hoisted.values(), *rewrite_body(body, unnamed))


def _is_shared(declaration: Cursor) -> bool:
    """One that has a constructor is only marked; see `constructed_shared.h`."""
    if declaration.kind != "VAR_DECL":
        return False
    return declaration.space == "local" or any(
        child.kind == "CUDASHARED_ATTR" or (child.kind == "ANNOTATE_ATTR" and child.name == "__shared__")
        for child in declaration.children
    )


def _as_they_are_used(body: Body) -> Body:
    """Templates declare dynamic memory as words or bytes. With the type of its casts it can be narrowed."""
    for old in declared(body):
        if not isinstance(old.type, Array) or old.type.length >= 0 or not is_integer(old.type.element):
            continue
        casts = [node for node in find(body, ir.Convert) if node.operand == ir.read(old)]
        types = {cast.type.element if isinstance(cast.type, Pointer) else VOID for cast in casts}
        is_only_cast = len(casts) == sum(node.symbol is old for node in find(body, ir.Read))
        if is_only_cast and len(types) == 1 and isinstance(element := types.pop(), Scalar):
            type_ = Array(element, old.type.length)
            name = _typed_name(old.name.removesuffix(_typed_name("x", old.type)[1:]), type_)
            body = _retyped(body, old, replace(old, name=name, type=type_, spelling=None, authored=False))
    return body


def _retyped(body: Body, old: Symbol, new: Symbol) -> Body:
    def rule(node: ir.Node) -> ir.Node:
        if isinstance(node, ir.Convert) and node.operand == ir.read(old):
            is_plain = node.type == Pointer(element_of(new.type))
            return replace(ir.read(new), span=node.span) if is_plain else changed(node, operand=ir.read(new))
        return replace(node, symbol=new) if isinstance(node, ir.Declare) and node.symbol is old else node

    return rewrite_body(body, rule)


def _typed_name(name: str, type_: Type) -> str:
    return re.sub(r"\W+", "_", f"{name}_{_name_of(type_)}").strip("_")


def _is_local(named: Cursor) -> bool:
    return named.kind in ("VAR_DECL", "PARM_DECL") and named.lexical_parent.kind not in _SCOPES


def _name_of(type_: Type) -> str:
    if isinstance(type_, Scalar | Opaque):
        return type_.name
    if isinstance(type_, Array) and type_.vector:
        return type_.vector.name
    return _name_of(type_.element) + (
        f"_{type_.length}" if isinstance(type_, Array) and type_.length > 0 else ""
    )


def _alignment(declaration: Cursor) -> int:
    if not declaration.has("ALIGNED_ATTR"):
        return 0
    asked = [0]
    for argument in re.findall(r"\b(?:aligned|alignas|_Alignas)\b(?:\(+(\w+)(.))?", declaration.printed):
        word, following = argument
        if following == ")" and (number := re.fullmatch(r"(\d+)[UL]*", word)):
            asked.append(int(number[1]))
        elif word in ("", "sizeof", "alignof", "__alignof", "float", "double", "float4", "int4", "uint4"):
            asked.append(WIDEST_ACCESS)
        else:
            raise refusal(declaration, "an alignment that is neither a number nor a size")
    return max(asked)


def _check_unseen(variables: set[Cursor], kernel: Cursor, body: Body) -> None:
    """A function that is called and not inlined would go on using the original variable."""
    carried = {word for node in find(body, ir.Foreign) for word in re.findall(r"\w+", node.text)}
    if not variables or not carried:
        return
    for named in _reached(kernel):
        if named.name in carried and not _is_local(named) and (seen := variables & {named, *_reached(named)}):
            name = min(variable.name for variable in seen)
            raise refusal(named, f"the shared variable {name} through {named.name}, which cannot be inlined")


def _reached(function: Cursor) -> set[Cursor]:
    """The user's declarations that it names, at any depth."""
    found, pending = set[Cursor](), [function]
    while pending:
        named = (
            one.referenced for one in pending.pop().walk() if one.kind.endswith(("REF_EXPR", "CALL_EXPR"))
        )
        fresh = {one for one in named if one and one.is_users} - found
        found |= fresh
        pending += fresh
    return found
