"""Lowers the calls that are carried along as text: CUDA's libraries, and functions that cannot be inlined."""

import re
from collections.abc import Sequence
from dataclasses import replace

from halfconv.frontend import library, reach
from halfconv.frontend.clang import Cursor
from halfconv.frontend.library import Effects
from halfconv.frontend.lowering import checked_name, escaped, refusal, takes_address
from halfconv.frontend.objects import Objects
from halfconv.frontend.shapes import runs_destructor, shape_of
from halfconv.frontend.typemap import is_nameable
from halfconv.frontend.values import Closure, Parts, Stored, element_at, is_place, stripped
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.types import VOID, Array, Opaque, Pointer, is_floating

_TEMPLATE_ARGUMENTS = re.compile(rb"\w+\s*<")
_PUNCTUATION = re.compile(rb"[<>(),;]")


class Holes:
    """Gathers the operands of a `Foreign`."""

    def __init__(self) -> None:
        self.operands: list[Expr] = []

    def __call__(self, value: Expr, style: str = "") -> str:
        self.operands.append(value)
        return f"{{{len(self.operands) - 1}{':' * bool(style)}{style}}}"


class Islands(Objects):
    def island(
        self, cursor: Cursor, callee: Cursor, owner: Expr | None, given: Sequence[Cursor], wanted: bool
    ) -> Expr:
        """`owner` is the object of a member function."""
        holes, name = Holes(), callee.name
        is_method = callee.kind in ("CXX_METHOD", "CONVERSION_FUNCTION") and not callee.is_static_member
        if not callee.is_public or (is_method and _is_qualified(cursor) and callee.is_virtual_member):
            raise refusal(cursor, f"a call to {name} that cannot be written outside its class")
        symbol = name.removeprefix("operator").strip() if re.match(r"operator\s*[^\w\s]", name) else None
        texts = []
        if owner is not None and is_method:
            is_changed = not callee.is_const_member and owner_exists(cursor)
            texts.append(self.operand(owner, cursor, holes, is_changed, "operand", by_reference=True))
        parameters = callee.arguments
        for position, argument in enumerate(filter(is_given, given)):
            parameter = parameters[position] if position < len(parameters) else None
            is_changed = bool(parameter and takes_address(parameter) and is_place(argument))
            style, by_reference = "operand" * bool(symbol), bool(parameter and parameter.is_reference)
            texts.append(self.operand(self.value(argument), argument, holes, is_changed, style, by_reference))
            is_moved = parameter and parameter.is_rvalue_reference  # A temporary may have become a variable.
            if is_moved and is_nameable(type_ := argument.canonical_spelling):
                texts[-1] = f"static_cast<{type_}{' &&' * isinstance(argument.type, Opaque)}>({texts[-1]})"

        if callee.kind == "CONSTRUCTOR":
            text = f"{self.type_name(cursor)}({', '.join(texts)})"
        elif callee.kind == "CONVERSION_FUNCTION":
            text = f"static_cast<{self.type_name(cursor)}{' &' * callee.returns_reference}>({texts[0]})"
        elif symbol:
            text = _with_operator(symbol, texts)
        elif is_method:
            if owner and callee.is_users and not callee.is_virtual_member:
                is_inherited = callee.scopes[-1].type != owner.type  # The derived class may hide it.
                name = checked_name(callee.outside_name, cursor) if is_inherited else name
            text = f"{texts[0]}.{name}{self._template_arguments(cursor, callee)}({', '.join(texts[1:])})"
        else:
            written = self._template_arguments(cursor, callee)
            # A friend that is defined in its class is found only through its arguments.
            is_friend = callee.lexical_parent.kind in ("STRUCT_DECL", "CLASS_DECL", "CLASS_TEMPLATE")
            is_friend = is_friend and callee.kind == "FUNCTION_DECL"
            named = name if is_friend else callee.outside_name
            text = f"{checked_name(named, cursor)}{written}({', '.join(texts)})"
            text = f"({text})" if is_friend else text  # The printer may qualify a name that comes first.

        made = cursor.layers.record if not cursor.layers.around and not callee.returns_reference else None
        if made and made.is_users and runs_destructor(made):
            raise refusal(cursor, f"a variable of the class {made.name}, which has a destructor")
        is_users = callee.is_users and not name.startswith("__builtin_")
        effects = reach.effects_of(callee) if is_users else library.effects_of(callee)
        if effects == "none" and any(isinstance(one.type, Pointer | Array) for one in holes.operands):
            effects = "own"
        steers = library.steers(name) or (is_users and not is_floating(cursor.type))
        if not wanted or not callee.returns_reference:
            return self.carried(text, holes, effects, cursor, wanted, name, steers)
        pointer = Pointer(cursor.element_type, cursor.holds_const, cursor.holds_volatile)
        address = ir.Foreign(
            f"(&{text})", tuple(holes.operands), "any", steers, type=pointer, span=cursor.span
        )
        return element_at(self.held(address, "referent"), ir.number(0), cursor)

    def indirect(self, cursor: Cursor, pointer: Expr, wanted: bool) -> Expr:
        """Nothing is known of the parameters, so whatever could be bound to a reference stays in place."""
        holes = Holes()
        callee = holes(pointer, "operand")
        texts = [
            self.operand(self.value(one), one, holes, one.kind != "UNEXPOSED_EXPR" and is_place(one))
            for one in cursor.arguments
        ]
        if re.search(r"&\s*\(\*\)", pointer.type.name if isinstance(pointer.type, Opaque) else ""):
            raise refusal(cursor, "an indirect call that returns a reference")
        return self.carried(f"{callee}({', '.join(texts)})", holes, "any", cursor, wanted, "call")

    def carried(
        self,
        text: str,
        holes: Holes,
        effects: Effects,
        cursor: Cursor,
        wanted: bool,
        name: str,
        steers: bool = False,
    ) -> Expr:
        call = ir.Foreign(text, tuple(holes.operands), effects, steers, type=cursor.type, span=cursor.span)
        if effects == "none":
            return call
        if not wanted or cursor.type == VOID:
            self.pending.append(ir.Evaluate(replace(call, type=VOID), span=cursor.span))
            return ir.FALSE
        if isinstance(cursor.type, Opaque):
            checked_name(cursor.type.name, cursor)
        return self.held(call, f"{name.strip('_')}_result" if name.isidentifier() else "result")

    def operand(
        self,
        value: Expr,
        cursor: Cursor,
        holes: Holes,
        is_changed: bool = False,
        style: str = "",
        by_reference: bool = False,
    ) -> str:
        """The text that passes `value`, with the type that it had."""
        if isinstance(value, Closure):
            if value.text is None:
                raise refusal(cursor, "a lambda that captures variables, in a call that is not inlined")
            return escaped(value.text)
        is_array = isinstance(stripped(cursor).type, Array) and isinstance(cursor.type, Array)
        is_object = isinstance(value, ir.Load) and isinstance(value.type, Opaque) and value.type.size > 4
        if is_array and isinstance(value.type, Array | Pointer):
            return holes(value, style)
        if is_changed or (by_reference and is_object):
            return holes(self.address_of(value, cursor), "place")
        if not isinstance(value, Parts | Stored):
            return holes(value, style)
        shape = value.shape
        assert isinstance(shape.type, Opaque)
        name = checked_name(shape.type.name, cursor)
        if shape.has_own_copy and not by_reference:
            raise refusal(cursor, f"the copy constructor of {shape.name} in a call that is not inlined")
        is_aggregate = not (shape.constructors or shape.bases) or name == "dim3"
        if is_aggregate and all(one.is_named and not one.is_bound and not one.shape for one in shape.fields):
            members = self.leaves(value, shape, cursor)
            if isinstance(value, Stored):
                members = [self.held(member, "member") for member in members]
            return f"{name}{{{{{', '.join(map(holes, members))}}}}}"
        if isinstance(value, Parts):
            self.check_declarable(shape, cursor)
            symbol = Symbol("whole", Array(shape.declaration.element_type, 1, is_bare=True))
            self.pending.append(ir.Declare(symbol, span=cursor.span))
            stored = Stored(shape, ir.read(symbol), ir.number(0), type=shape.type)
            self.assign_struct(stored, value, shape_of(cursor) or shape, cursor)
            value = stored
        return holes(self.address_of(value, cursor), "place")

    def type_name(self, cursor: Cursor) -> str:
        return checked_name(cursor.canonical_spelling, cursor)

    def _template_arguments(self, call: Cursor, callee: Cursor) -> str:
        """As many as the author wrote: the others may differ between clang's headers and nvcc's."""
        named = stripped(call.expressions[0]) if call.expressions else call
        at = named.spelled_at
        if not callee.is_instantiation or not at.file or named.referenced != callee:
            return "" if not callee.is_instantiation else _spelled(callee.template_arguments, call)
        code = self.unit.text_of(at.file).code
        opening = _TEMPLATE_ARGUMENTS.match(code, at.start)
        if not opening:
            return ""
        depth, brackets, count, end = 1, 0, 1, opening.end()
        for token in _PUNCTUATION.finditer(code, opening.end()):
            brackets += (token[0] == b"(") - (token[0] == b")")
            depth += 0 if brackets else (token[0] == b"<") - (token[0] == b">")
            count += (token[0], depth, brackets) == (b",", 1, 0)
            if depth == 0 or token[0] == b";":
                end = token.start()
                break
        written = self.unit.text_of(at.file).snippet(opening.end(), end)
        known = callee.template_arguments[:count]
        is_own_text = at.start == named.written_at.start and self.is_reusable(written)
        if (
            not written
            or re.fullmatch(r"[\d\s,]+", written)
            or (is_own_text and not self.definition.is_instantiation)
        ):
            return f"<{escaped(written)}>"
        self.assume_all(named)
        return _spelled(known if len(known) == count else [None], call)


def _spelled(arguments: list[str | None], call: Cursor) -> str:
    if None in arguments:
        raise refusal(call, f"template arguments of {call.name} that cannot be written out")
    return f"<{checked_name(', '.join(map(str, arguments)), call)}>" if arguments else ""


def _with_operator(symbol: str, texts: list[str]) -> str:
    if symbol in ("()", "[]"):
        return f"{texts[0]}{symbol[0]}{', '.join(texts[1:])}{symbol[1]}"
    if symbol == "->":
        return f"{texts[0]}.operator->()"
    if len(texts) == 1:
        return f"({symbol}{texts[0]})"
    return f"({texts[0]}{symbol})" if symbol in ("++", "--") else f"({texts[0]} {symbol} {texts[1]})"


def is_given(argument: Cursor) -> bool:
    """Or else it is a default. The 0 that tells `x++` from `++x` has no place in the text either."""
    return bool(argument.place.file) or argument.kind == "INTEGER_LITERAL"


def uses_operator(call: Cursor) -> bool:
    """Whether it is written as `a + b`, and so has any object as its first argument."""
    if not call.name.startswith("operator") or not call.arguments:
        return False
    first = stripped(call.expressions[0])
    return first.kind != "MEMBER_REF_EXPR" or first.referenced != call.referenced


def owner_exists(call: Cursor) -> bool:
    if uses_operator(call):
        return is_place(call.arguments[0])
    written = stripped(call.expressions[0]).expressions[:1]
    return not written or isinstance(written[0].type, Pointer | Array) or is_place(written[0])


def _is_qualified(call: Cursor) -> bool:
    return not uses_operator(call) and stripped(call.expressions[0]).has("TYPE_REF")
