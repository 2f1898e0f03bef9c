"""A part of the adapter: the type of a node of clang's tree."""

from functools import cached_property
from typing import Any

from clang import cindex

from halfconv.frontend.located import bound
from halfconv.frontend.typemap import element_type_of, kind_of, space_of, type_of, without_space
from halfconv.ir.types import Array, Opaque, Pointer, Type


class Typed:
    _raw: Any
    kind: str

    @cached_property
    def type(self) -> Type:
        """A reference counts as a pointer, and so does an array that is a parameter."""
        type_ = type_of(self._raw.type)
        if isinstance(type_, Array) and (self.kind == "PARM_DECL" or type_.length < 0):
            return Pointer(type_.element, self.holds_const, self.holds_volatile, self.space)
        return type_

    @property
    def space(self) -> str:
        """The address space that it is in, if this is OpenCL."""
        return space_of(self._raw.type.get_canonical())

    @property
    def result_type(self) -> Type:
        result = self._raw.result_type
        return Opaque(result.spelling) if "REFERENCE" in kind_of(result.get_canonical()) else type_of(result)

    @property
    def _written_type(self) -> Any:
        """The type under any pointers and arrays, with typedefs kept."""
        type_ = self._raw.type
        while kind_of(type_) in ("POINTER", "LVALUEREFERENCE", "CONSTANTARRAY", "INCOMPLETEARRAY"):
            type_ = type_.element_type if "ARRAY" in kind_of(type_) else type_.get_pointee()
        return type_

    @property
    def type_spelling(self) -> str:
        words = without_space(self._written_type.spelling).split()
        return " ".join(word for word in words if word != "const")

    @property
    def parameter_types(self) -> tuple[str, ...]:
        """Those that tell a function from its overloads, with typedefs resolved."""
        function = self._raw.type.get_canonical()
        types = function.argument_types() if kind_of(function) == "FUNCTIONPROTO" else ()
        return tuple(type_.spelling.replace("(anonymous namespace)::", "") for type_ in types)

    @cached_property
    def is_reference(self) -> bool:
        return "REFERENCE" in kind_of(self._raw.type.get_canonical())

    @property
    def is_rvalue_reference(self) -> bool:
        return kind_of(self._raw.type.get_canonical()) == "RVALUEREFERENCE"

    @cached_property
    def holds_const(self) -> bool:
        return bool(self._raw.type.get_canonical().is_const_qualified())

    @cached_property
    def holds_volatile(self) -> bool:
        return bool(self._raw.type.get_canonical().is_volatile_qualified())

    @property
    def unqualified_type(self) -> Type:
        """Unlike `type`, it leaves an array of unknown length an array."""
        raw = bound("getUnqualifiedType", cindex.Type, cindex.Type)(self._raw.type.get_canonical())
        raw._tu = self._raw._tu
        return type_of(raw)

    @property
    def is_restrict(self) -> bool:
        return bool(self._raw.type.get_canonical().is_restrict_qualified())

    @property
    def resolved_spelling(self) -> str:
        """What `type_spelling` stands for once typedefs are resolved, with its qualifiers."""
        return str(self._written_type.get_canonical().spelling)

    @property
    def size(self) -> int:
        """Of its type, in bytes."""
        return int(self._raw.type.get_size())

    @property
    def alignment(self) -> int:
        """Of its type, in bytes."""
        return int(self._raw.type.get_align())

    @property
    def element_type(self) -> Type:
        """Its type, as that is in memory."""
        return element_type_of(self._raw.type)

    @property
    def canonical_spelling(self) -> str:
        """Its type, with no qualifier at the top."""
        if isinstance(self.type, Opaque):
            return self.type.name
        raw = bound("getUnqualifiedType", cindex.Type, cindex.Type)(self._raw.type.get_canonical())
        return str(raw.spelling).replace("(anonymous namespace)::", "")

    @property
    def returns_reference(self) -> bool:
        return "REFERENCE" in kind_of(self._raw.result_type.get_canonical())
