"""The adapter over libclang's tree. Only this, its parts and `translation_unit` import libclang."""

import ctypes
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from clang import cindex

from halfconv.frontend.components import exposed_kind
from halfconv.frontend.located import OWN_HEADERS, Located, Place, bound, is_opencl, span_of
from halfconv.frontend.typed import Typed
from halfconv.frontend.typemap import as_struct, kind_of, type_of
from halfconv.ir.types import BOOL, INT, Opaque, Scalar
from halfconv.limits import STEPS_TO_READ, spend

__all__ = ["OWN_HEADERS", "Cursor", "Layers", "Place", "bound", "span_of"]

_BASES = {
    "FLOAT": "float",
    "DOUBLE": "double",
    "VOID": "void",
    "RECORD": "record",
    "FUNCTIONPROTO": "function",
}
_FUNCTIONS = ("FUNCTION_DECL", "CXX_METHOD", "CONSTRUCTOR", "CONVERSION_FUNCTION")
_TYPE_ARGUMENT, _INTEGER_ARGUMENT = 1, 4
_UNARY_OPERATORS = ("", "x++", "x--", "++x", "--x", "&", "*", "+", "-", "~", "!")


@dataclass(frozen=True)
class Layers:
    """A type, under any reference, as the pointers and arrays around what is innermost."""

    around: str  # Outermost first: "[*" for an array of pointers.
    base: str  # "float", "double", "void", "record", "function" or "other".
    is_const: bool  # Whether the base is.
    record: "Cursor | None"


class Cursor(Located, Typed):
    """A node of clang's tree."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.kind, self.is_expression = _cursor_kind(raw._kind_id)
        if self.kind == "UNEXPOSED_EXPR" and is_opencl(raw):
            self.kind = exposed_kind(raw)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Cursor) and bool(self._raw == other._raw))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return int(self._raw.hash)

    @cached_property
    def children(self) -> list["Cursor"]:
        _check_stack()
        spend(STEPS_TO_READ)
        return [Cursor(child) for child in self._raw.get_children()]

    @property
    def expressions(self) -> list["Cursor"]:
        return [child for child in self.children if child.is_expression]

    @cached_property
    def arguments(self) -> list["Cursor"]:
        """A function's parameters, or a call's arguments."""
        return [Cursor(argument) for argument in self._raw.get_arguments()]

    def walk(self) -> Iterator["Cursor"]:
        stack = [self]
        while stack:
            yield (cursor := stack.pop())
            stack += reversed(cursor.children)

    def has(self, kind: str) -> bool:
        return any(child.kind == kind for child in self.children)

    @property
    def is_kernel(self) -> bool:
        if self.is_in_opencl:
            return self.kind == "FUNCTION_DECL" and "((device_kernel))" in self._raw.type.spelling
        return self.has("CUDAGLOBAL_ATTR")

    @cached_property
    def name(self) -> str:
        return str(self._raw.spelling)

    @property
    def link_name(self) -> str:
        return str(self._raw.mangled_name)

    @property
    def scopes(self) -> list["Cursor"]:
        """The namespaces, classes and functions around a declaration, outermost first."""
        parent = self._raw.semantic_parent
        if parent is None or (scope := Cursor(parent)).kind == "TRANSLATION_UNIT":
            return []
        return scope.scopes if scope.kind == "LINKAGE_SPEC" else [*scope.scopes, scope]

    @property
    def qualified_name(self) -> str:
        if self.is_in_opencl:  # C has no scopes that a name could be qualified with.
            return self.name
        return "::".join([*(scope.name for scope in self.scopes if not scope._raw.is_anonymous()), self.name])

    @property
    def is_out_of_line(self) -> bool:
        return bool(self._raw.semantic_parent != self._raw.lexical_parent)

    @property
    def is_definition(self) -> bool:
        return bool(self._raw.is_definition())

    @property
    def is_invalid(self) -> bool:
        return bool(bound("isInvalidDeclaration", ctypes.c_uint, cindex.Cursor)(self._raw))

    @property
    def is_instantiation(self) -> bool:
        return self._raw.get_num_template_arguments() > 0 or self._raw.specialized_template is not None

    @property
    def is_implicit_instantiation(self) -> bool:
        template = self._raw.specialized_template if self.kind == "FUNCTION_DECL" else None
        return template is not None and Cursor(template.get_definition() or template).span == self.span

    @property
    def is_internal(self) -> bool:
        """Whether other files cannot see it."""
        return str(self._raw.linkage.name) != "EXTERNAL"

    @property
    def storage(self) -> str:
        return str(self._raw.storage_class.name)

    @cached_property
    def referenced(self) -> "Cursor | None":
        """The declaration that this names; the definition, where there is one."""
        target = self._raw.referenced
        if target is None:
            return None
        found = Cursor(target.get_definition() or target)
        # One cursor for all the calls to a function, so that its tree is read once.
        return self.memo("functions").setdefault(found, found) if found.kind in _FUNCTIONS else found

    @property
    def declaration(self) -> "Cursor | None":
        """The latest declaration of what this names, of those that come before it."""
        target = self._raw.referenced
        return None if target is None else Cursor(target)

    @cached_property
    def identity(self) -> str:
        """The same for every declaration of one thing, in every file."""
        return str(self._raw.get_usr())

    @property
    def unit(self) -> str:
        """The file whose parse this is a part of."""
        return str(self._raw.translation_unit.spelling)

    @property
    def is_closure(self) -> bool:
        """Whether it is the class of a lambda."""
        return self.kind == "CLASS_DECL" and self.name.startswith("(lambda")

    @property
    def template(self) -> "Cursor | None":
        """What it is an instantiation or a specialisation of."""
        template = self._raw.specialized_template
        return None if template is None else Cursor(template.get_definition() or template)

    @property
    def template_arguments(self) -> list[str | None]:
        """None for one that cannot be written out."""

        ask = bound("Cursor_getTemplateArgumentKind", ctypes.c_int, cindex.Cursor, ctypes.c_uint)
        parameters = (
            [one for one in self.template.children if "TEMPLATE_" in one.kind] if self.template else []
        )
        spellings: list[str | None] = []
        for position in range(self._raw.get_num_template_arguments()):
            kind, spelling = ask(self._raw, position), None
            type_ = parameters[position].type if position < len(parameters) else None
            if kind == _TYPE_ARGUMENT:
                spelling = str(self._raw.get_template_argument_type(position).spelling)
            elif kind == _INTEGER_ARGUMENT and isinstance(type_, Scalar):
                value = self._raw.get_template_argument_value(position)
                spelling = (
                    str(bool(value)).lower()
                    if type_ == BOOL
                    else f"({type_.name})" * (type_ != INT) + str(value)
                )
            spellings.append(None if re.search(r"\((lambda|unnamed|anonymous)", spelling or "") else spelling)
        return spellings

    @property
    def template_values(self) -> list[int | str | None]:
        """Its template arguments: a number, a type that any function can name, or else None."""
        ask = bound("Cursor_getTemplateArgumentKind", ctypes.c_int, cindex.Cursor, ctypes.c_uint)
        values: list[int | str | None] = []
        for position in range(self._raw.get_num_template_arguments()):
            kind, value = ask(self._raw, position), None
            if kind == _INTEGER_ARGUMENT:
                value = self._raw.get_template_argument_value(position)
            elif kind == _TYPE_ARGUMENT:
                type_ = self._raw.get_template_argument_type(position)
                declaration = Cursor(type_.get_declaration())
                scopes = declaration.scopes if declaration.kind != "NO_DECL_FOUND" else []
                if not any(scope.kind in ("FUNCTION_DECL", "CXX_METHOD") for scope in scopes):
                    value = type_.spelling.replace("(anonymous namespace)::", "")
            values.append(value)
        return values

    @property
    def is_virtual(self) -> bool:
        return self.kind == "CXX_METHOD" and bool(self._raw.is_virtual_method())

    @property
    def is_defaulted(self) -> bool:
        return bool(self._raw.is_default_method())

    @cached_property
    def layers(self) -> Layers:
        """Of its type; for a function, of its result."""
        is_function = self.kind in ("FUNCTION_DECL", "CXX_METHOD", "CONVERSION_FUNCTION")
        type_, around = (self._raw.result_type if is_function else self._raw.type).get_canonical(), ""
        is_const = False
        while (kind := kind_of(type_)) == "POINTER" or kind.endswith(("REFERENCE", "ARRAY")):
            is_const = "ARRAY" in kind and type_.is_const_qualified()
            around += "*" if kind == "POINTER" else "[" * ("ARRAY" in kind)
            type_ = type_.get_array_element_type() if "ARRAY" in kind else type_.get_pointee()
        type_ = as_struct(type_)
        base = _BASES.get(kind_of(type_), "other")
        record = Cursor(type_.get_declaration()) if base == "record" else None
        return Layers(around, base, is_const or (bool(around) and type_.is_const_qualified()), record)

    @cached_property
    def initialiser(self) -> "Cursor | None":
        raw = bound("Cursor_getVarDeclInitializer", cindex.Cursor, cindex.Cursor)(self._raw)
        raw._tu = self._raw._tu
        if raw.is_null():
            return None
        # Macro invocations are noted by the `id` of a child.
        found, last = Cursor(raw), self.expressions[-1:]
        return last[0] if last and (last[0].kind, last[0].place) == (found.kind, found.place) else found

    @property
    def unary_operator(self) -> str:
        kind = bound("getCursorUnaryOperatorKind", ctypes.c_int, cindex.Cursor)(self._raw)
        return _UNARY_OPERATORS[kind] if kind < len(_UNARY_OPERATORS) else ""

    @property
    def constant(self) -> int | float | None:
        """The value, if the compiler can work it out."""
        if self.kind == "ENUM_CONSTANT_DECL":
            return int(self._raw.enum_value)
        result = bound("Cursor_Evaluate", ctypes.c_void_p, cindex.Cursor)(self._raw)
        if not result:
            return None

        def ask(question: str, answer: Any) -> Any:
            return bound(f"EvalResult_{question}", answer, ctypes.c_void_p)(result)

        kind, value = ask("getKind", ctypes.c_int), None
        if kind == 1 and ask("isUnsignedInt", ctypes.c_uint):
            value = ask("getAsUnsigned", ctypes.c_ulonglong)
        elif kind == 1:
            value = ask("getAsLongLong", ctypes.c_longlong)
        elif kind == 2:
            value = ask("getAsDouble", ctypes.c_double)
        ask("dispose", None)
        return value

    @property
    def names_scalar_globally(self) -> bool:
        """Whether `type_spelling` is a scalar's name that code outside this function can use."""
        scopes = Cursor(self._written_type.get_declaration())
        is_local = scopes.kind != "NO_DECL_FOUND" and any(
            scope.kind != "NAMESPACE" for scope in scopes.scopes
        )
        return isinstance(type_of(self._written_type), Scalar) and not is_local

    @property
    def printed(self) -> str:
        """A declaration as clang writes it out, with macros expanded."""
        return str(self._raw.pretty_printed(cindex.PrintingPolicy.create(self._raw)))

    @property
    def lexical_parent(self) -> "Cursor":
        return Cursor(self._raw.lexical_parent)

    @property
    def struct(self) -> "Cursor | None":
        """The declaration of the struct that is its type, under any reference and arrays."""
        type_ = self._raw.type.get_canonical()
        while kind_of(type_) in ("LVALUEREFERENCE", "CONSTANTARRAY"):
            type_ = type_.element_type if "ARRAY" in kind_of(type_) else type_.get_pointee()
        is_struct = kind_of(as_struct(type_)) == "RECORD" and not type_.is_volatile_qualified()
        return Cursor(as_struct(type_).get_declaration()) if is_struct else None

    @property
    def field_offset(self) -> int | None:
        """In bytes. None for a bit-field or a member that is not public."""
        is_plain = not self._raw.is_bitfield() and self.is_public
        return int(self._raw.get_field_offsetof()) // 8 if is_plain else None

    @property
    def outside_name(self) -> str:
        """How code at file scope names a function or a variable."""
        scopes = self.scopes
        if scopes and scopes[-1].kind != "NAMESPACE":
            owner = scopes[-1].type
            return f"{owner.name if isinstance(owner, Opaque) else '(local)'}::{self.name}"
        names = [one.name for one in scopes if not one._raw.is_anonymous() and not one.is_inline]
        return "::".join([*names, self.name])

    @property
    def is_inline(self) -> bool:
        """Of a namespace."""
        return bool(bound("Cursor_isInlineNamespace", ctypes.c_uint, cindex.Cursor)(self._raw))

    # Unlike `children`, these three also see into the instantiation of a class template.
    @cached_property
    def fields(self) -> list["Cursor"]:
        return [Cursor(raw) for raw in self._raw.type.get_fields()]

    @cached_property
    def bases(self) -> list["Cursor"]:
        return [Cursor(raw) for raw in self._raw.type.get_bases()]

    @cached_property
    def methods(self) -> list["Cursor"]:
        return [Cursor(raw) for raw in self._raw.type.get_methods()]

    def offset_in(self, record: "Cursor") -> int | None:
        """Of a field or a base, in bytes. None for a bit-field or a virtual base."""
        if self.kind == "FIELD_DECL":
            return None if self._raw.is_bitfield() else max(int(self._raw.get_field_offsetof()), 0) // 8
        return None if self._raw.is_virtual_base() else int(self._raw.get_base_offsetof(record._raw)) // 8

    @property
    def is_public(self) -> bool:
        return self._raw.access_specifier.name not in ("PRIVATE", "PROTECTED")

    @property
    def is_static_member(self) -> bool:
        return bool(self._raw.is_static_method())

    @property
    def is_const_member(self) -> bool:
        return bool(self._raw.is_const_method())

    @property
    def is_virtual_member(self) -> bool:
        return bool(self._raw.is_virtual_method())

    @property
    def is_default_constructor(self) -> bool:
        return bool(self._raw.is_default_constructor())

    @property
    def is_copying(self) -> bool:
        """Whether it is a constructor or an `operator=` that copies or moves."""
        raw = self._raw
        assigns = raw.is_copy_assignment_operator_method() or raw.is_move_assignment_operator_method()
        return bool(assigns or raw.is_copy_constructor() or raw.is_move_constructor())

    def is_at(self, other: "Cursor") -> bool:
        """Whether both stand at one token, even within a macro."""
        return bool(self._raw.location == other._raw.location)

    def memo(self, topic: str) -> dict["Cursor", Any]:
        """A cache that lasts as long as the parse."""
        cache_: dict[Cursor, Any] = vars(self._raw.translation_unit).setdefault(f"_{topic}", {})
        return cache_


def _check_stack(frames: int = 8) -> None:
    """A RecursionError in one of libclang's callbacks would be swallowed, and children would go missing."""
    if frames:
        _check_stack(frames - 1)


@cache
def _cursor_kind(number: int) -> tuple[str, bool]:
    """Its name, and whether it is an expression."""
    try:
        kind = cindex.CursorKind.from_id(number)
    except ValueError:  # The bindings do not name every kind that the library has.
        return "UNKNOWN", False
    return kind.name, bool(kind.is_expression())
