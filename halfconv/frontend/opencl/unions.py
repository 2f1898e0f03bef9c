"""Lowers a union of numbers of one size as one variable, so that its type need not be named.

    union { uint bits; float real; } old;        ->        uint old;
    old.real = x;                                          old = as_uint(x);

That is how OpenCL C adds to a float atomically. A union of vectors and arrays of one type, which is how it
indexes a vector, becomes an array.
"""

from halfconv.frontend.clang import Cursor
from halfconv.frontend.opencl.built_ins import BuiltIns, same_bits
from halfconv.frontend.opencl.vectors import vector, vector_shape
from halfconv.frontend.values import stripped
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.types import Array, Scalar, Type, bits_of, is_narrow


class Unions(BuiltIns):
    def declare(self, declaration: Cursor) -> None:
        type_ = _carrier(declaration) if declaration.kind == "VAR_DECL" else None
        if type_ is None or not self._is_only_used_by_member(declaration):
            return super().declare(declaration)
        value, initialiser = None, declaration.initialiser
        if isinstance(type_, Array):
            self.assume_all(declaration)
        if initialiser:
            (item,) = initialiser.expressions
            value = same_bits(self.value(item.children[-1] if item.has("MEMBER_REF") else item), type_)
        symbol = Symbol(declaration.name, type_, authored=self.is_kernel, span=declaration.span)
        self.symbols[declaration], self._keeps_scope = symbol, False
        self.pending.append(ir.Declare(symbol, value, span=declaration.span))

    def _is_only_used_by_member(self, union: Cursor) -> bool:
        initialiser = union.initialiser
        if initialiser and (initialiser.kind != "INIT_LIST_EXPR" or len(initialiser.expressions) != 1):
            return False
        for parent in self.definition.walk():
            is_address = parent.kind == "UNARY_OPERATOR" and parent.unary_operator == "&"
            for child in parent.expressions:
                named = stripped(child) if is_address else child
                named = named.children[0] if is_address and named.kind == "MEMBER_REF_EXPR" else named
                is_named = named.kind == "DECL_REF_EXPR" and named.referenced == union
                if is_named and parent.kind != "MEMBER_REF_EXPR":
                    return False
        return True

    def _of_opaque(self, owner: Expr, named: Cursor, cursor: Cursor) -> Expr:
        if not isinstance(owner, ir.Read) or not isinstance(owner.type, Scalar | Array):
            return super()._of_opaque(owner, named, cursor)
        if isinstance(owner.type, Scalar):
            return same_bits(owner, cursor.type)
        if shape := vector_shape(cursor):
            places = [self.element(owner, position, None, cursor) for position in range(len(shape.fields))]
            return vector(shape, places, cursor)
        return owner

    def assign(self, target: Expr, value: Expr, cursor: Cursor, sugar: str | None = None) -> None:
        match target:
            case ir.Call(_, (ir.Read() as whole,), "bits") | ir.Convert(ir.Read() as whole):
                super().assign(whole, same_bits(value, whole.type), cursor)
            case _:
                super().assign(target, value, cursor, sugar)


def _carrier(variable: Cursor) -> Type | None:
    """The type of one variable that can stand for all its members."""
    record = variable.layers.record
    if record is None or record.kind != "UNION_DECL" or variable.layers.around or variable.space != "private":
        return None
    types = [field.element_type for field in record.fields if field.field_offset == 0]
    elements = {one.element if isinstance(one, Array) else None for one in types}
    if len(elements) == 1 and isinstance(element := elements.pop(), Scalar) and not variable.initialiser:
        is_plain = not is_narrow(element) and not any(
            one.layers.record and not vector_shape(one) for one in record.fields
        )
        return Array(element, record.size * 8 // element.bits) if is_plain else None
    are_numbers = all(isinstance(one, Scalar) and one.kind != "bool" and not is_narrow(one) for one in types)
    is_even = len(types) == len(record.fields) and len(set(map(bits_of, types))) == 1
    return types[0] if are_numbers and is_even else None
