"""Prints OpenCL's types, and the expressions of one work-item."""

import re
from collections.abc import Callable
from dataclasses import replace

from halfconv.analysis.formats import GENERATED, LIMITS
from halfconv.diagnostics import Unsupported
from halfconv.emit.expressions import (
    POSTFIX,
    PRECEDENCE,
    PREFIX,
    ExpressionPrinter,
    is_whole,
    lengths_of,
)
from halfconv.emit.opencl.formats import Formats, stored_name
from halfconv.emit.opencl.spaces import Spaces
from halfconv.emit.target import OPENCL
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol
from halfconv.ir.traverse import declared, find, operands, walk
from halfconv.ir.types import (
    DOUBLE,
    FLOAT,
    HALF,
    Array,
    Opaque,
    Pack,
    Pointer,
    Scalar,
    Type,
    Vector,
    element_of,
    innermost,
    is_narrow,
    lane_type,
    vector_of,
)

Printed = tuple[str, int]  # With its precedence.

_SIZE = Scalar("unsigned long", "unsigned", 64)
_SHORTER = {"unsigned": "uint", "unsigned long": "ulong", "unsigned long long": "ulong", "long long": "long"}
_QUERIES = {
    "threadIdx": "get_local_id",
    "blockIdx": "get_group_id",
    "blockDim": "get_local_size",
    "gridDim": "get_num_groups",
}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_OPERATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_FUNCTIONS = {"abs": "fabs", "min": "fmin", "max": "fmax"}
_MOVES = ("rounded", "widened", "select", "broadcast", "shifted", "refreshed", "load", "store")


def qualifier(space: str) -> str:
    return f"__{space} " if space not in ("", "private") else ""


def within(printed: Printed, context: int) -> str:
    return f"({printed[0]})" if printed[1] < context else printed[0]


def computes_in_half(function: Function) -> bool:
    """Whether it does more with a half than move it."""
    kinds = ir.Call | ir.Binary | ir.Unary | ir.Foreign | ir.Helper
    users = (node for node in walk(function.body) if isinstance(node, kinds))
    return any(
        lane_type(operand.type) == HALF
        for user in users
        if not (isinstance(user, ir.Helper) and user.name.partition("_")[0] in _MOVES)
        for operand in operands(user)
    ) or any(symbol.type == HALF for symbol in function.parameters)


def names_double(function: Function) -> bool:
    """Whether its doubles come from more than literals."""
    symbols = (*function.parameters, *(one for one in declared(function.body) if one.authored))
    return any(innermost(symbol.type) == DOUBLE for symbol in symbols)


def _plain_value(expr: Expr) -> float | None:
    """Of a number that no other build changes."""
    match expr:
        case ir.Convert(operand, macro=None) if expr.type == FLOAT:
            return _plain_value(operand)
        case ir.Literal(value, None, assumes=None, macro=None):
            return float(value)
    return None


class ScalarPrinter(ExpressionPrinter):
    def __init__(
        self, name_of: Callable[[Symbol], str], narrow: Scalar, function: Function | None = None
    ) -> None:
        super().__init__(name_of, set(), narrow, OPENCL)
        body = function.body if function else ()
        self.spaces = Spaces(body)
        self.formats = (
            Formats(computes_in_half(function), names_double(function)) if function else Formats(False, True)
        )
        self.definitions = self.formats.helpers.definitions
        self.reads_halves = any(innermost(one.type) == HALF for one in (function.buffers if function else ()))
        self.may_have_offset = any(one.has_offset for one in find(body, ir.Coordinate))

    def type(self, type_: Type, spelling: str | None = None) -> str:
        match type_:
            case Pointer(element, const, volatile, space):
                inner = stored_name(element) if is_narrow(element) else self.type(element, spelling)
                qualifiers = qualifier(space) + "const " * const + "volatile " * volatile
                if lengths := "".join(f"[{length}]" for length in lengths_of(element)):
                    return f"{qualifiers}{inner} (*){lengths}"
                return f"{inner}{qualifiers}*" if inner.endswith("*") else f"{qualifiers}{inner} *"
            case Array(vector=Vector(name)):
                return self.formats.helpers.vector(type_) if name.startswith(GENERATED) else spelling or name
            case Array(element):
                return "ushort" if is_narrow(element) else self.type(element, spelling)
            case Scalar() if is_narrow(type_):
                return self.formats.name(type_)
            case Scalar() if type_ == DOUBLE:
                return spelling or self.formats.name(type_)
            case Pack():
                return self.formats.name(type_)
            case Scalar(name) | Opaque(name):
                return spelling or _SHORTER.get(name, name)

    def _printed(self, expr: Expr) -> Printed:
        match expr:
            case ir.Literal(text="nullptr") | ir.Convert(ir.Literal(value=0), None, type=Pointer()):
                return "0", POSTFIX
            case ir.Literal(name=None, text=None):
                text, precedence = self._literal(expr)
                text = text.replace("__uint_as_float", "as_float")
                return re.sub(r"(?<=\d)(u?)ll\b", r"\1l", text), precedence
            case ir.Read(Symbol(type=Array(element))) | ir.Row(type=Pointer(element)) if element == HALF:
                inner = within(self._whole(expr), PREFIX)  # Arrays hold their bits.
                return f"({self._pointer_to(expr)}){inner}", PREFIX
            case ir.Read(Symbol(type=Array(vector=Vector()))):
                return f"({self._pointer_to(expr)}){super()._printed(expr)[0]}", PREFIX
            case ir.Row(base) if is_whole(element_of(base.type)):
                return f"({self._pointer_to(expr)}){self._whole(expr)[0]}", PREFIX
            case ir.Coordinate() | ir.Binary() if query := self._query(expr):
                return (query, POSTFIX) if "halfconv" in query else (f"(uint){query}", PREFIX)
            case ir.Load(base, index) if is_narrow(expr.type) and not isinstance(base.type, Pack):
                return self.held(expr.type, self._loaded(expr.type, base, index))
            case ir.Load(base, index):
                return self.element(base, index), POSTFIX
            case ir.Call(name, arguments, _, None) if arguments and is_narrow(arguments[0].type):
                return self.operation(name, arguments)
            case ir.Aggregate(items):
                name = f"({self.type(expr.type)})" if isinstance(expr.type, Opaque) else ""
                return name + "{" + (", ".join(map(self.assigned, items)) or "0") + "}", POSTFIX
            case ir.Collective():
                raise Unsupported("OpenCL C 1.2 has no warp operations", expr.span)
        return super()._printed(expr)

    def _whole(self, array: Expr) -> Printed:
        """Its address, in the type that it is declared with."""
        if isinstance(array, ir.Row):
            element = self.element(array.base, array.index)
            return (f"&{element}", PREFIX) if is_whole(element_of(array.base.type)) else (element, POSTFIX)
        return super()._printed(array)

    def _pointer_to(self, array: Expr) -> str:
        return self.type(Pointer(element_of(array.type), *self._qualities(array), self.spaces.of(array)))

    def _qualities(self, array: Expr) -> tuple[bool, bool]:
        """Whether its elements are const, and whether volatile."""
        if isinstance(array, ir.Read) and isinstance(array.type, Array):
            return array.symbol.const, array.symbol.volatile
        if isinstance(array, ir.Row):
            return self._qualities(array.base)
        return getattr(array.type, "const", False), getattr(array.type, "volatile", False)

    def _query(self, expr: Expr) -> str | None:
        """The built-in call that gives it."""
        match expr:
            case ir.Coordinate(name, ir.ALL_AXES):
                return f"{self.formats.helpers.use('thread_rank' if name == 'threadIdx' else 'block_size')}()"
            case ir.Coordinate(name, axis, has_offset):
                call, offset = (
                    f"{one}({'xyz'.index(axis)})" for one in (_QUERIES[name], "get_global_offset")
                )
                return f"({call} + {offset})" if has_offset and self.may_have_offset else call
            case ir.Binary("+", start, ir.Coordinate("threadIdx", "x" | "y" | "z" as axis, has_offset)):
                if start == ir.binary("*", ir.coordinate("blockIdx", axis), ir.coordinate("blockDim", axis)):
                    is_global = has_offset or not self.may_have_offset
                    return f"get_global_id({'xyz'.index(axis)})" if is_global else None
            case ir.Binary("*", ir.Coordinate("gridDim", axis), size) if axis != ir.ALL_AXES:
                if size == ir.coordinate("blockDim", axis):
                    return f"get_global_size({'xyz'.index(axis)})"
        return None

    def _loaded(self, type_: Type, base: Expr, index: Expr) -> Printed:
        return self.formats.load(type_, self.text(base), self.text(index)), POSTFIX

    def held(self, type_: Type, loaded: Printed) -> Printed:
        """What came from memory, as a value of its type."""
        if not self.formats.is_real(type_):
            return loaded
        if isinstance(type_, Pack):
            return f"{self.formats.as_real(type_)}({loaded[0]})", POSTFIX
        return f"({self.formats.name(type_)}){within(loaded, PREFIX)}", PREFIX

    def widened(self, value: Expr) -> Printed:
        """A narrow value as float."""
        if isinstance(value, ir.Load) and not isinstance(value.base.type, Pack):
            return self._loaded(value.type, value.base, value.index)
        if not self.formats.is_real(value.type):
            return self._printed(value)
        if isinstance(value.type, Pack):
            return f"convert_float{value.type.width}({self.text(value)})", POSTFIX
        return f"(float){self.text(value, PREFIX)}", PREFIX

    def stored(self, value: Expr) -> str:
        """For a store, which does the rounding."""
        if not is_narrow(value.type):
            return self.text(value)
        if isinstance(value, ir.Convert) or (isinstance(value, ir.Helper) and value.name == "rounded"):
            (operand,) = operands(value)
            return self.text(operand if lane_type(operand.type) == FLOAT else ir.converted(operand, FLOAT))
        return self.widened(value)[0]

    def operation(self, name: str, arguments: tuple[Expr, ...]) -> Printed:
        """On narrow values, or on vectors."""
        if name in ("neg", "not"):
            inner, sign = self.text(arguments[0], PREFIX), "-" if name == "neg" else "~"
            return f"{sign}({inner})" if inner.startswith(sign) else sign + inner, PREFIX
        if name not in _OPERATORS:
            is_fused = name == "fma" and is_narrow(arguments[0].type)
            function = self.formats.fma(arguments[0].type) if is_fused else _FUNCTIONS.get(name, name)
            return f"{function}({', '.join(map(self.text, arguments))})", POSTFIX
        level = PRECEDENCE[_OPERATORS[name]]
        left, right = (self._unfused(one) if name in ("add", "sub") else one for one in arguments)
        left, right = self.mixed(left, right)
        level_inside = PREFIX if name in ("and", "or") else level
        return (
            f"{self.text(left, level_inside)} {_OPERATORS[name]} {self.text(right, level_inside + 1)}",
            level,
        )

    def mixed(self, left: Expr, right: Expr) -> tuple[Expr, Expr]:
        return left, right

    def _unfused(self, term: Expr) -> Expr:
        """The IR says where a narrow product and a sum are one operation. The compiler must not choose."""
        if not isinstance(term, ir.Call | ir.Helper) or not is_narrow(term.type):
            return term
        if term.name in ("neg", "broadcast"):
            return replace(term, arguments=(self._unfused(term.arguments[0]),))
        return ir.Helper("product", term.arguments, type=term.type) if term.name == "mul" else term

    def address(self, pointer: Expr) -> str:
        """A member of a vector has no address, and a half cannot be named."""
        base = ir.subscript(pointer)[0]
        is_member = isinstance(base, ir.Row) and vector_of(base.base.type)
        return (
            self.text(pointer) if is_member or is_narrow(element_of(base.type)) else super().address(pointer)
        )

    def _conversion(self, expr: ir.Convert) -> Printed:
        operand = expr.operand
        if is_narrow(operand.type):
            value = self.widened(operand)
            if is_narrow(expr.type):
                return self.formats.rounded(expr.type, value[0]), POSTFIX
            return (
                value if expr.type == FLOAT else (f"({self.type(expr.type)}){within(value, PREFIX)}", PREFIX)
            )
        if isinstance(expr.type, Scalar) and is_narrow(expr.type):
            if (plain := _plain_value(operand)) is not None and LIMITS[expr.type].holds_exactly(plain):
                return self.held(expr.type, self._printed(ir.number(plain, FLOAT)))
            return self.formats.rounded(expr.type, self.assigned(operand)), POSTFIX
        if isinstance(expr.type, Pointer) and not expr.cast:
            return super()._conversion(replace(expr, type=self.spaces.placed(expr)))
        if expr.type == _SIZE and (query := self._query(operand) or "").startswith("get_"):
            return query, POSTFIX
        return super()._conversion(expr)

    def _helper(self, call: ir.Helper) -> str:
        helpers, arguments = self.formats.helpers, call.arguments
        match call.name:
            case "fits":
                return f"{helpers.use('fits')}({self.assigned(arguments[0])})"
            case "compared":
                return f"{self.formats.compared(call.type)}({self.text(arguments[0])})"
            case "product":
                type_ = self.type(call.type)
                name = helpers.use(call.name, type_.removeprefix("halfconv_"), pack=type_)
                return f"{name}({', '.join(map(self.text, arguments))})"
            case "refreshed":
                held, stored = arguments
                assert isinstance(stored.type, Scalar)
                rounded = self.formats.rounded_float(stored.type, "held")
                name = helpers.use("refreshed", stored.type.name, rounded=rounded)
                return f"{name}({self.text(held)}, {self.widened(stored)[0]})"
            case "between":
                if len(set(map(self.spaces.of, arguments))) > 1:
                    return "false"
                return f"{helpers.use('between')}({', '.join(map(self._number_of, arguments))})"
            case "overlap":
                if len(set(map(self.spaces.of, arguments))) > 1:
                    return "false"
                runs = (
                    f"{self._number_of(one)}, {self._number_of(other)}, {self._bytes(one, ir.number(1))}"
                    for one, other in (arguments[:2], arguments[2:])
                )
                return f"{helpers.use('overlap')}({', '.join(runs)})"
            case "apart" | "apart_or_same":
                width, *pointers = arguments
                if len(set(map(self.spaces.of, pointers))) > 1:
                    return "true"
                runs = (f"{self._number_of(one)}, {self._bytes(one, width)}" for one in pointers)
                return f"{helpers.use(call.name, apart=helpers.use('apart'))}({', '.join(runs)})"
        raise AssertionError(f"OpenCL has no helper {call.name}")

    def _number_of(self, pointer: Expr) -> str:
        return f"(uintptr_t){self.text(pointer, PREFIX)}"

    def _bytes(self, pointer: Expr, count: Expr) -> str:
        element = element_of(pointer.type)
        if isinstance(count, ir.Literal) and isinstance(element, Scalar):
            return str(int(count.value) * element.bits // 8)
        return f"{self.text(count, PREFIX)} * sizeof({self.type(Array(element, 1))})"
