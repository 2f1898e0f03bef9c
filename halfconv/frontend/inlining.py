"""Lowers one of the user's functions in place of its call, with references bound to the caller's values."""

from abc import abstractmethod
from dataclasses import replace

from halfconv.diagnostics import Unsupported
from halfconv.frontend.clang import Cursor
from halfconv.frontend.islands import Islands, is_given
from halfconv.frontend.lowering import DROPPED, refusal, symbol_for
from halfconv.frontend.shapes import Shape, shape_for, shape_of
from halfconv.frontend.values import Closure, Parts, Pointing, Stored, is_place, stripped
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of, without_returns
from halfconv.ir.inline import with_arguments
from halfconv.ir.nodes import Body, Expr, Symbol
from halfconv.ir.traverse import contains, declared, reads, walk
from halfconv.ir.types import VOID, Pointer, Scalar
from halfconv.limits import MAX_CALL_DEPTH, MAX_EXPANSIONS, MAX_SIZE, NAME


class TooLarge(Unsupported):
    def __init__(self, call: Cursor) -> None:
        super().__init__(f"inlining {call.name} would make it too large", call.span, NAME)


class Recursive(Unsupported):
    def __init__(self, callee: Cursor) -> None:
        super().__init__(f"{callee.name} is recursive", callee.span)
        self.callee = callee


class Inlining(Islands):
    _call: Cursor | None = None  # The call that this function is lowered for.
    _result: Expr | None = None
    _returns_once = False  # At its end, so that the result needs no variable.

    @abstractmethod
    def body(self, cursor: Cursor) -> Body:
        """Of a block, or of one statement."""

    @abstractmethod
    def declare(self, declaration: Cursor) -> None: ...

    def inlined(self, cursor: Cursor, callee: Cursor, this: Expr | None, given: list[Cursor]) -> Expr:
        context = self.context
        if not callee.is_users and isinstance(this, Parts | Stored):  # That of `dim3`.
            self.assign_struct(this, self.from_arguments(this.shape, callee, given), this.shape, cursor)
            return this
        if not callee.has("COMPOUND_STMT") or len(given) > len(callee.arguments):
            raise refusal(cursor, f"{callee.name}, a function with no body here")
        if callee in context.active:
            raise Recursive(callee)
        context.expansions += 1
        if context.expansions > MAX_EXPANSIONS or len(context.active) > MAX_CALL_DEPTH:
            raise TooLarge(cursor)
        inner, arguments = type(self)(self.unit, callee), dict[Symbol, Expr]()
        inner.context, inner._call = context, cursor
        inner.is_kernel = inner._keeps_scope = False  # In OpenCL, one kernel may call another.

        def passed(value: Expr, name: str) -> Expr:
            symbol = self.generated(value, name)
            arguments[symbol] = value
            return ir.read(symbol)

        starts: list[int] = []  # For each of `arguments`, how many statements came before it had its value.

        if isinstance(this, Closure):
            captures = dict(zip(this.names, this.values, strict=True))
            inner.this = captures.pop(None, None)
            inner.aliases = {name: value for name, value in captures.items() if name}
        elif this is not None:
            inner.this = self.referring(this, cursor, True, "self", passed)
        for parameter, argument in zip(callee.arguments, with_defaults(callee, given), strict=True):
            name = parameter.name or "unused"
            starts += [len(self.pending)] * (len(arguments) - len(starts))
            if parameter.is_reference:
                inner.aliases[parameter] = self.referent(argument, name, passed)
                continue
            value = _as_parameter(self.value(argument), parameter)
            if isinstance(value, Parts | Stored | Closure):
                inner.aliases[parameter] = self.copy_of(value, shape_of(parameter), name, parameter, passed)
            elif isinstance(value, Pointing) or self.function_in(value):
                inner.aliases[parameter] = value
            elif parameter in context.in_memory:
                inner.aliases[parameter] = self.in_memory(symbol_for(parameter, None, False), value)
            else:
                inner.symbols[parameter] = symbol = replace(symbol_for(parameter, None, False), space="local")
                context.origins[symbol], arguments[symbol] = parameter, value
        for (symbol, value), start in reversed(list(zip(arguments.items(), starts, strict=False))):
            arguments[symbol] = self.as_it_was(value, start)

        context.active.append(callee)
        try:
            work, result = inner._expanded()
        finally:
            context.active.pop()
        if sum(1 for _ in walk(work)) > MAX_SIZE:
            raise TooLarge(cursor)
        setup, work, result = with_arguments(arguments, work, result)
        self.pending += (*setup, *work) if code_of(work) else setup
        return self._kept(result, cursor, callee, (*setup, *work)) if result else ir.FALSE

    def from_arguments(self, shape: Shape, callee: Cursor, given: list[Cursor]) -> Expr:
        """What one of CUDA's constructors or `make_` functions gives."""
        values = self.values(with_defaults(callee, given))
        values = list(map(_as_parameter, values, callee.arguments))
        if len(values) == 1 and isinstance(values[0], Parts | Stored):
            values = self.leaves(values[0], values[0].shape, callee)
        return Parts(shape, tuple(values), type=shape.type)

    def function_in(self, value: Expr) -> Cursor | None:
        """The function that a pointer is known to point to."""
        return self.context.functions.get(value.text) if isinstance(value, ir.Foreign) else None

    def _kept(self, result: Expr, cursor: Cursor, callee: Cursor, work: Body) -> Expr:
        """A later call in the same expression may write what this one read, so the result is held."""
        name, own = _result_name(callee), set(declared(work))
        if callee.kind == "CONSTRUCTOR" or isinstance(result, Closure | Pointing) or self.function_in(result):
            return result
        if callee.returns_reference:
            return self.referring(result, cursor, True, name, self.held) if code_of(work) else result
        if not isinstance(result, Parts | Stored):
            is_own = (
                isinstance(result, ir.Read) and result.symbol in own and not self._has_address(result, work)
            )
            is_lasting = is_own or not (code_of(work) or contains(result, ir.Load))
            return result if is_lasting or isinstance(result, ir.Literal) else self.held(result, name, True)
        if isinstance(result, Parts):
            is_own = result.origin is not None and reads(result) <= own
            if is_own and all(isinstance(leaf, Parts | ir.Read) for leaf in walk(result)):
                return replace(result, is_temporary=True)
            if not code_of(work) and not contains(result, ir.Load):
                return replace(result, is_temporary=False)
        copy = self.copy_of(result, shape_of(cursor), name, cursor)
        return replace(copy, is_temporary=True) if isinstance(copy, Parts) else copy

    @staticmethod
    def _has_address(variable: ir.Read, work: Body) -> bool:
        return any(isinstance(node, ir.AddressOf) and node.symbol is variable.symbol for node in walk(work))

    def assume_types(self) -> None:
        """Converted code spells a local type, or a class template, with its constants worked out."""
        for one in self.definition.walk():
            if one.kind in DROPPED and one != self.definition:
                self.assume(one)
            elif one.kind == "VAR_DECL" and one.layers.record and one.layers.record.is_instantiation:
                for argument in (part for part in one.expressions if part.place.end <= one.name_offset):
                    self.assume_all(argument)

    def _expanded(self) -> tuple[Body, Expr | None]:
        definition, call = self.definition, self._call
        assert call
        block = definition.children[-1]
        self.assume_types()
        exits = [one for one in _statements_in(block) if one.kind in ("RETURN_STMT", "LABEL_STMT")]
        self._returns_once = len(exits) == 1 and exits[0] is block.children[-1]
        variable, shape, name = None, shape_of(call), _result_name(definition)
        with self.collecting() as work:
            if definition.kind == "CONSTRUCTOR":
                self._construct()
            elif not self._returns_once and call.type != VOID:
                if shape and not definition.returns_reference:
                    self._result = self.new_struct(shape, name, call)
                else:
                    type_ = Pointer(call.element_type, call.holds_const) if self._by_address else call.type
                    variable = self.generated(ir.number(0, type_), name)
                    self.context.origins[variable] = call
                    self.pending.append(ir.Declare(variable))
            work += without_returns(self.body(block), variable)
        if variable and self._by_address:
            return tuple(work), self.element(ir.read(variable), 0, shape, call)
        if variable and definition.returns_reference:
            self.context.stand_ins.add(variable)
        result = self.this if definition.kind == "CONSTRUCTOR" else self._result
        return tuple(work), ir.read(variable) if variable else result

    @property
    def _by_address(self) -> bool:
        """A `const &` to a scalar is returned as the value, until that proves not to do."""
        call = self._call
        is_value = call and call.holds_const and not shape_of(call) and call not in self.context.in_memory
        return self.definition.returns_reference and not is_value

    def returned(self, statement: Cursor) -> None:
        given = statement.children[0] if statement.children else None
        value = None
        if given and self.definition.result_type == VOID:
            self.effect(given)
        elif given:
            value = self.value(given)
        if self._returns_once:
            self._result = value
            return
        if given and value and self._call and self._by_address:
            value = self.address_of(value, given)
        elif given and value and isinstance(self._result, Parts | Stored):
            if any(field.is_bound for field in self._result.shape.fields):
                raise refusal(statement, "several returns of a struct that holds references")
            self.assign_struct(self._result, value, self._result.shape, statement)
            value = None
        self.pending.append(ir.Return(value, span=statement.span))

    def _construct(self) -> None:
        """Runs a constructor's initialisers, in the order of the members."""
        definition = self.definition
        shape = shape_for(definition.scopes[-1])
        assert shape and self.this
        written: dict[Cursor | Shape | None, Cursor] = {}
        for before, child in zip(definition.children, definition.children[1:], strict=False):
            if child.is_expression:
                written[before.referenced if before.kind == "MEMBER_REF" else shape_of(child)] = child
        for base in [shape] if shape in written else shape.bases:
            if base in written:
                self.this = self.initialised(self.this, base.type, base, written[base])
            else:
                self.this = self.defaulted(self.this, base.type, base, definition, zeroed=False)
        for field in () if shape in written else shape.own:
            self.this = self.with_field(self.this, field, written.get(field.cursor), definition)

    def closure(self, cursor: Cursor) -> Expr:
        record = cursor.layers.record
        assert record
        named = [one for one in cursor.walk() if one.kind in ("VARIABLE_REF", "DECL_REF_EXPR")]
        visible = {**{name: ir.read(symbol) for name, symbol in self.symbols.items()}, **self.aliases}
        copies: list[Cursor] = []
        for field in record.fields:
            variable = next((one.referenced for one in named if one.is_at(field)), None)
            if variable is None and isinstance(field.type, Pointer):
                continue  # It is `this`.
            if variable is None:
                raise refusal(cursor, "a lambda that captures *this")
            if variable not in visible:  # It has an initialiser.
                self.declare(variable)
                visible[variable] = self.aliases.get(variable) or ir.read(self.symbols[variable])
            elif not field.is_reference:
                visible[variable] = self.captured(visible[variable], variable)
            copies += [] if field.is_reference else [variable]
        used = {one.referenced for one in named}
        values: dict[Cursor | None, Expr] = {name: value for name, value in visible.items() if name in used}
        values |= {None: self.this} if self.this else {}
        changed = {
            one.referenced for one in cursor.children[-1].walk() if not one.holds_const and one in named
        }
        changing = frozenset(
            position for position, name in enumerate(values) if name in copies and name in changed
        )
        at = cursor.place
        text = self.unit.text_of(at.file).snippet(at.start, at.end)
        is_portable = not values and self._is_portable(cursor) and self.unit.macros.is_stable(text)
        return Closure(
            list(values), tuple(values.values()), changing, text if is_portable else None, type=cursor.type
        )

    def _is_portable(self, cursor: Cursor) -> bool:
        """Whether its text will mean the same in the converted kernel, which lacks the local types."""
        kernel = self.definition
        if not self.is_kernel or kernel.is_instantiation or self.unit.macros.invocation_of(cursor):
            return False
        named = (one.referenced for one in cursor.walk() if "REF" in one.kind)
        is_local = any(one and one.place in kernel.place and one.place not in cursor.place for one in named)
        return not is_local and not any(
            one.kind.startswith(("USING", "NAMESPACE_A")) for one in kernel.walk()
        )

    def object_of(self, call: Cursor, written: Cursor | None, exists: bool) -> Expr:
        """The object of a member function. A temporary gets variables, which the function may change."""
        access = stripped(call.expressions[0])
        value = self.value(written) if written else self.owner(access)
        if exists or not isinstance(value, Parts | Stored):
            return value
        written = written or access.expressions[0]
        return self.referring(value, written, is_place(written), "self", self.held)


def with_defaults(callee: Cursor, given: list[Cursor]) -> list[Cursor]:
    arguments = []
    for position, parameter in enumerate(callee.arguments):
        has_own = position < len(given) and is_given(given[position])
        argument = given[position] if has_own else parameter.initialiser
        if argument is None:
            raise refusal(parameter, f"the default for {parameter.name} in {callee.name}")
        arguments.append(argument)
    return arguments


def _as_parameter(value: Expr, parameter: Cursor) -> Expr:
    """Clang's tree lacks the conversions of what stands between braces."""
    are_numbers = isinstance(value.type, Scalar) and isinstance(parameter.type, Scalar)
    return ir.converted(value, parameter.type) if are_numbers else value


def _result_name(callee: Cursor) -> str:
    return f"{callee.name}_result" if callee.name.isidentifier() else "result"


def _statements_in(block: Cursor) -> list[Cursor]:
    """At any depth, but not those of a lambda or of a local class."""
    found, pending = [], [block]
    while pending:
        found.append(cursor := pending.pop())
        if cursor.kind not in ("LAMBDA_EXPR", "STRUCT_DECL", "CLASS_DECL"):
            pending += cursor.children
    return found
