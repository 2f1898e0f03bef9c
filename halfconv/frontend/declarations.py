"""Lowers the parameters and variables of a function."""

from dataclasses import replace

from halfconv.frontend.calls import Calls
from halfconv.frontend.clang import Cursor
from halfconv.frontend.islands import Holes
from halfconv.frontend.lowering import DROPPED, checked_type, refusal, symbol_for, takes_address
from halfconv.frontend.objects import construction_in, zero_of
from halfconv.frontend.parameters import changed_tables, flattened, record_held
from halfconv.frontend.reach import is_ever_written
from halfconv.frontend.shapes import Shape, runs_destructor, shape_for, shape_of
from halfconv.frontend.tidy import tidied
from halfconv.frontend.typemap import is_nameable
from halfconv.frontend.values import (
    Closure,
    Context,
    NeedsMemory,
    Parts,
    Pointing,
    Stored,
    element_at,
    is_place,
)
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    declared,
    find,
    reads,
    rewrite,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import VOID, Array, Opaque, Scalar, Type, is_integer

WIDEST_ACCESS = 16  # In bytes.


def module_symbol(declaration: Cursor, declarations: list[Cursor]) -> Symbol:
    """A variable from outside any function is in memory if it is a struct, or if device code changes it."""
    name, type_ = declaration.outside_name, checked_type(declaration)
    if not is_nameable(name) or not declaration.is_public:
        raise refusal(declaration, f"{declaration.name}, which converted code could not name")
    may_change = declaration.has("CUDADEVICE_ATTR") and not declaration.holds_const
    may_change = may_change and not declaration.has("CUDACONSTANT_ATTR")
    may_change = may_change or (declaration.space == "global" and not declaration.holds_const)
    if not isinstance(type_, Array) and (
        shape_of(declaration)
        or declaration.holds_volatile
        or (may_change and is_ever_written(declaration, declarations))
    ):
        type_ = Array(declaration.element_type, 1, is_bare=True)
    const, volatile = declaration.holds_const or declaration.space == "constant", declaration.holds_volatile
    is_constant = declaration.has("CUDACONSTANT_ATTR") and not declaration.has("CUDADEVICE_ATTR")
    is_constant = is_constant or declaration.space == "constant"
    return Symbol(
        name, type_, "module", const, span=declaration.span, volatile=volatile, is_constant=is_constant
    )


class Declarations(Calls):
    def function(self) -> ir.Function:
        """Variables stay out of memory until a try shows that one needs an address."""
        lowering = self
        while True:
            try:
                return lowering._function()
            except NeedsMemory as need:
                known = lowering.context.in_memory
                wanted = {origin for origin in need.origins if origin} - known
                if not wanted:
                    raise refusal(
                        self.definition, "a write to a temporary or a constant, or its address"
                    ) from None
                lowering = type(self)(self.unit, self.definition)
                lowering.context = Context(known | wanted)

    def _function(self) -> ir.Function:
        definition = self.definition
        if not definition.has("COMPOUND_STMT"):
            raise refusal(definition, f"{definition.name}, whose body does not compile")
        self.context.active.append(definition)
        self.assume_types()
        with self.collecting() as start:
            parameters = [symbol for one in definition.arguments for symbol in self._parameter(one)]
        body = (*start, *self.body(definition.children[-1]))
        self._check_finished(parameters, body)
        body = tidied(body, self.context.generated)
        result, assumed = definition.result_type, tuple(self.context.assumed)
        return ir.Function(definition.name, tuple(parameters), body, result, definition.span, assumed)

    def _check_finished(self, parameters: list[Symbol], body: Body) -> None:
        origins = self.context.origins
        needed = [origins.get(node.symbol) for node in find(body, ir.AddressOf)]
        needed += [node.struct.origin for node in find(body, Pointing)]
        needed += [origins.get(table) for table in changed_tables(parameters, body)]
        if needed:
            raise NeedsMemory(*needed)
        for node in walk(body):
            if isinstance(node, Parts | Stored | Closure):
                raise refusal(
                    self.definition, "a whole struct or a lambda where only numbers are known to work"
                )
            text = node.text if isinstance(node, ir.Foreign) else ""
            if text in self.context.functions and not is_nameable(text):
                raise refusal(self.definition, "a pointer to a function that converted code could not name")

    def _parameter(self, declaration: Cursor) -> list[Symbol]:
        symbol, shape = symbol_for(declaration, self.unit.macros, self.is_kernel), shape_of(declaration)
        symbols, value = [symbol], ir.read(symbol)
        stands_for: Expr = value
        checked_type(declaration)
        if takes_address(declaration):
            stands_for = element_at(value, ir.number(0), declaration)
        elif shape and declaration.is_reference:
            raise refusal(declaration, "a reference to a struct as a kernel's parameter")
        elif record := record_held(declaration):
            if shape is None:
                raise refusal(declaration, f"the type {declaration.type_spelling}")
            members = flattened(declaration, record, self.is_kernel)
            self.context.origins[declaration.name] = declaration
            symbols, stands_for = list(members.values()), self._from_members(shape, "", members, declaration)
        self.context.origins.update(dict.fromkeys(symbols, declaration))
        if shape:
            stands_for = self.as_struct(stands_for, shape, declaration)
        if declaration in self.context.in_memory and shape:
            stands_for = self.copy_of(stands_for, shape, declaration.name, declaration)
        elif declaration in self.context.in_memory:
            stands_for = self.in_memory(replace(symbol, authored=False, name=f"{symbol.name}_copy"), value)
        if stands_for is value:
            self.symbols[declaration] = symbol
        else:
            self.aliases[declaration] = stands_for
        return symbols

    def _from_members(self, shape: Shape, prefix: str, members: dict[str, Symbol], parameter: Cursor) -> Expr:
        values: list[Expr] = []
        for field in shape.fields:
            path = prefix + field.name
            if path in members:
                values.append(ir.read(members[path]))
            elif field.shape and not isinstance(field.type, Array):
                values.append(self._from_members(field.shape, f"{path}.", members, parameter))
            else:
                whole = ir.Foreign(f"{parameter.name}.{prefix}"[:-1], (), "none", type=shape.type)
                values.append(self.projected(whole, field, parameter))
        return Parts(shape, tuple(values), parameter, type=shape.type)

    def declare(self, declaration: Cursor) -> None:
        if declaration.kind in (*DROPPED, "STATIC_ASSERT"):
            return
        if declaration.kind == "UNEXPOSED_DECL" and declaration.name.startswith("["):
            return self._unpack(declaration)
        if declaration.kind != "VAR_DECL":
            raise refusal(declaration, "this local declaration")
        if declaration.storage in ("STATIC", "EXTERN") and not declaration.holds_const:
            raise refusal(declaration, "a static variable")
        initialiser, record = declaration.initialiser, declaration.layers.record
        if declaration.storage == "EXTERN":
            return
        if initialiser and declaration.is_reference:
            self.aliases[declaration] = referent = self.referent(initialiser, declaration.name)
            copies = reads(referent) & self.context.stand_ins
            if copies and isinstance(referent, ir.Read | Parts) and is_place(initialiser):
                raise NeedsMemory(*(self.context.origins.get(symbol) for symbol in copies))
        elif initialiser and (shape := shape_of(declaration)):
            self.aliases[declaration] = self._struct(declaration, shape, initialiser)
        elif initialiser and record and record.is_closure and not declaration.layers.around:
            self.aliases[declaration] = self.copy_of(self.value(initialiser), None, "", declaration)
        else:
            self._variable(declaration)

    def _struct(self, declaration: Cursor, shape: Shape, initialiser: Cursor) -> Expr:
        inner = construction_in(initialiser)
        callee = inner.referenced if inner.kind == "CALL_EXPR" else None
        is_made = callee and callee.kind == "CONSTRUCTOR" and (callee.is_users or callee.is_defaulted)
        if inner.kind == "INIT_LIST_EXPR" or (
            callee and is_made and not (callee.is_copying and callee.is_defaulted)
        ):
            target = self.aliases[declaration] = self.new_struct(shape, declaration.name, declaration)
            return self.initialised(target, shape.type, shape, initialiser)
        work, struct = self.apart(
            lambda given: self.copy_of(self.value(given), shape, declaration.name, declaration), initialiser
        )
        # It takes over the arrays of a temporary, and they take its name.
        renamed = {
            symbol: replace(symbol, name=f"{declaration.name}.{symbol.name.partition('.')[2]}")
            for symbol in reads(struct) & set(declared(work))
            if isinstance(struct, Parts) and isinstance(symbol.type, Array) and "." in symbol.name
        }
        self.context.generated |= set(renamed.values())
        self.context.origins |= dict.fromkeys(renamed.values(), declaration)
        self.pending += rewrite_body(work, substitution(renamed)) if renamed else work
        return rewrite(struct, substitution(renamed))

    def _unpack(self, declaration: Cursor) -> None:
        """A structured binding."""
        names = [one for one in declaration.children if one.kind == "UNEXPOSED_DECL"]
        shape, given = shape_of(declaration), declaration.expressions
        if shape is None or not given or [one.type for one in names] != [one.type for one in shape.fields]:
            raise refusal(declaration, "a structured binding to something other than a plain struct")
        if any(method.name == "get" for method in shape.declaration.methods):
            raise refusal(declaration, "a structured binding to something like a tuple")
        whole = self.referent(given[-1], "pair") if declaration.is_reference else None
        whole = whole or self.copy_of(self.value(given[-1]), shape, "unpacked", declaration)
        assert isinstance(whole, Parts | Stored)
        for name, field in zip(names, shape.fields, strict=True):
            self.aliases[name] = self.field(whole, field, declaration)

    def _variable(self, declaration: Cursor) -> None:
        type_, initialiser, layers = checked_type(declaration), declaration.initialiser, declaration.layers
        symbol = symbol_for(declaration, None if self._call else self.unit.macros, self.is_kernel)
        symbol = replace(symbol, alignment=WIDEST_ACCESS * declaration.has("ALIGNED_ATTR"))
        record = layers.record if "*" not in layers.around else None
        shape = shape_for(record) if record else None
        if record and (record.is_users or not self.is_kernel) and runs_destructor(record):
            raise refusal(declaration, f"a variable of the class {record.name}, which has a destructor")
        extents = self._written_extents(declaration)
        if shape and initialiser:
            return self._struct_array(declaration, replace(symbol, const=False), extents, shape, initialiser)
        self.symbols[declaration], self.context.origins[symbol], start = (
            symbol,
            declaration,
            len(self.pending),
        )
        value = self._initial(declaration, type_, initialiser) if initialiser else None
        if value and symbol in reads((*self.pending[start:], value)) | assigned(
            (*self.pending[start:], value)
        ):
            raise refusal(declaration, f"{symbol.name} in its own initialiser")
        if not isinstance(type_, Array) and (declaration in self.context.in_memory or symbol.volatile):
            self.aliases[declaration] = self.in_memory(symbol, value)
            return
        if value and self.function_in(value) and declaration.holds_const:
            self.aliases[declaration] = value
            return
        self.pending.append(ir.Declare(symbol, value, extents, span=declaration.span))

    def _initial(self, declaration: Cursor, type_: Type, initialiser: Cursor) -> Expr | None:
        constructor = initialiser.referenced if initialiser.kind == "CALL_EXPR" else None
        if constructor and constructor.kind == "CONSTRUCTOR" and self.is_bare(initialiser):
            if not constructor.is_users or constructor.is_defaulted:
                return None
            if isinstance(type_, Array):
                raise refusal(declaration, f"an array of {constructor.name}, which has a constructor")
        with self.collecting() as work:
            value = self.value(initialiser)
        # It may be the length of an array, or a template's argument.
        is_constant = declaration.holds_const and is_integer(type_) and bool(work)
        is_constant = is_constant and not reads(work) - set(declared(work)) - self._constants
        is_silent = is_constant and not contains(work, ir.Store, ir.Atomic, ir.Report, ir.Evaluate)
        if is_silent and (constant := initialiser.constant) is not None:
            self.assume_all(initialiser)
            return ir.Literal(constant, type=type_, span=initialiser.span)
        self.pending += work
        if isinstance(type_, Opaque) and value.type != type_:
            return ir.Foreign("{0}", (value,), "none", type=type_, span=value.span)
        return value

    @property
    def _constants(self) -> set[Symbol]:
        return {symbol for symbol in self.symbols.values() if symbol.const}

    def _written_extents(self, declaration: Cursor) -> tuple[Expr, ...]:
        """As the author wrote them, where converted code can say the same."""
        type_, lengths = declaration.type, list[int]()
        while isinstance(type_, Array) and not type_.vector:
            lengths.append(type_.length)
            type_ = type_.element
        parts = declaration.expressions[: -1 if declaration.initialiser else None]
        written = list(reversed(parts))[: len(lengths)]
        if len(written) < len(lengths):  # A typedef may give the others.
            for name in (one for one in declaration.children if one.kind == "TYPE_REF"):
                self.assume_all(name)
        if not written or [part.constant for part in written] != lengths[-len(written) :]:
            return ()
        extents: list[Expr] = []
        for part, length in zip(written, lengths[-len(written) :], strict=True):
            work, extent = self.apart(self.value, part)
            is_constant = not work and not contains(extent, ir.Call, ir.Foreign)
            if not is_constant or not all(one.const for one in reads(extent)):
                self.assume_all(part)
                extent = ir.number(length)
            extents.append(extent)
        return tuple(extents)

    def _struct_array(
        self,
        declaration: Cursor,
        symbol: Symbol,
        extents: tuple[Expr, ...],
        shape: Shape,
        initialiser: Cursor,
    ) -> None:
        self.check_declarable(shape, declaration)
        self.symbols[declaration], type_ = symbol, symbol.type
        assert isinstance(type_, Array)
        numbers = [one for one in initialiser.walk() if one.kind not in ("INIT_LIST_EXPR", "UNEXPOSED_EXPR")]
        is_zero = all(one.kind.endswith("LITERAL") and one.constant == 0 for one in numbers)
        if (
            initialiser.kind == "INIT_LIST_EXPR"
            and is_zero
            and shape.starts_undefined
            and not shape.constructors
        ):
            self.pending.append(
                ir.Declare(symbol, ir.Aggregate((), type=type_), extents, span=declaration.span)
            )
            return
        with self.collecting() as work:
            self.initialised(ir.read(symbol), type_, shape, initialiser)
        for part in declaration.expressions[:-1] if work else ():  # Each element has a statement.
            self.assume(part)
        self.pending += [ir.Declare(symbol, None, extents, span=declaration.span), *work]

    def braced(self, cursor: Cursor) -> Expr:
        type_, parts = cursor.type, cursor.expressions
        if shape := shape_of(cursor):
            return self.temporary(shape, cursor)
        if type_ == VOID:
            raise refusal(cursor, "nested braces that call a library's constructor")
        if isinstance(type_, Opaque) and not (len(parts) == 1 and parts[0].type == type_):
            holes = Holes()
            texts = [self.operand(self.value(part), part, holes) for part in parts]
            text = f"{self.type_name(cursor)}{{{{{', '.join(texts)}}}}}"
            return ir.Foreign(text, tuple(holes.operands), "none", type=type_, span=cursor.span)
        if not isinstance(type_, Array):
            return ir.converted(self.value(parts[0]), type_) if parts else zero_of(type_, cursor)
        items: list[Expr] = []
        for part in parts:  # From left to right.
            work, item = self.apart(self.value, part)
            if work:
                items = [self._settled(one) for one in items]
            self.pending += work
            items.append(ir.converted(item, type_.element) if isinstance(type_.element, Scalar) else item)
        return ir.Aggregate(tuple(items), type=type_, span=cursor.span)

    def _settled(self, item: Expr) -> Expr:
        if isinstance(item, ir.Aggregate):
            return replace(item, items=tuple(map(self._settled, item.items)))
        is_settled = all(symbol.const for symbol in reads(item)) and not contains(item, ir.Load)
        return item if is_settled else self.held(item, "item", const=True)
