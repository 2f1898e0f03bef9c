"""Prints types and expressions, with a cast only where C would not convert by itself."""

import math
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

from halfconv.analysis.formats import GENERATED
from halfconv.emit.helpers import helper_name
from halfconv.emit.target import CUDA, Target
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.types import (
    BOOL,
    FLOAT,
    INT,
    Array,
    Opaque,
    Pack,
    Pointer,
    Scalar,
    Type,
    Vector,
    common_type,
    element_of,
    is_floating,
    is_integer,
    is_narrow,
    vector_of,
)

_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
PRECEDENCE = {op: level + 1 for level, ops in enumerate(_LEVELS) for op in ops.split()}
CONDITIONAL, PREFIX, POSTFIX = 0, 11, 12
_SUFFIXES = {
    "unsigned": "u",
    "long": "l",
    "unsigned long": "ul",
    "long long": "ll",
    "unsigned long long": "ull",
}
_FIRST_WORD = re.compile(r"(?<![\w:])[A-Za-z_]\w*")
_CALLEE = re.compile(r"\A(\(&|)(\w+)(?=[(<{:])")  # Or the type, that the text of a `Foreign` opens with.
_TAKE_CONSTANT = (
    "strip_of",
    "load_window",
    "shifted",
    "threads_of",
    "shuffled",
    "gathered",
    "apart",
    "apart_or_same",
)
_TAKE_WIDTH = ("load", "load_any", "load_inner", "load_masked", "load_members")


class ExpressionPrinter:
    def __init__(
        self, name_of: Callable[[Symbol], str], hidden: set[str], narrow: Scalar, target: Target = CUDA
    ) -> None:
        """`hidden` holds the names of locals and of members of namespaces, which hide global ones."""
        self.name_of, self.hidden, self.narrow, self.target = name_of, hidden, narrow, target
        self.helpers: set[str] = set()
        self.definitions: dict[str, str] = {}  # The text of each helper, where that is made to measure.
        self.assumptions: dict[str, None] = {}

    def type(self, type_: Type, spelling: str | None = None) -> str:
        match type_:
            case Pointer(element, const, volatile):
                inner = self.type(element, spelling)
                qualifiers = "const " * const + "volatile " * volatile
                if lengths := "".join(f"[{length}]" for length in lengths_of(element)):
                    return f"{qualifiers}{inner} (*){lengths}"
                return f"{inner}{qualifiers}*" if inner.endswith("*") else f"{qualifiers}{inner} *"
            case Array(vector=Vector(name)):
                return spelling or self._global(name)
            case Array(element):
                return self.type(element, spelling)
            case Pack(Pack(element, width), count):
                self.helpers.add("members")
                return f"halfconv::members<{self.type(element)}, {count}, {width}>"
            case Pack(element, width, in_words):
                self.helpers.add(name := "held" if in_words else "pack")
                return f"halfconv::{name}<{self.type(element)}, {width}>"
            case Scalar() if type_ in self.target.formats:
                return self.target.formats[type_].scalar
            case Scalar(name) | Opaque(name):
                return spelling or self._global(name)

    def assigned(self, expr: Expr) -> str:
        """Where the context converts to the expression's type by itself."""
        return self.text(_unconverted(expr), CONDITIONAL)

    def text(self, expr: Expr, context: int = CONDITIONAL) -> str:
        """`context` is the least precedence that needs no parentheses."""
        if expr.macro and not (isinstance(expr, ir.Literal) and expr.name):
            return f"({expr.macro})" if expr.parenthesised else expr.macro
        text, precedence = self._printed(expr)
        keeps = expr.parenthesised and context > CONDITIONAL and precedence < PREFIX
        return f"({text})" if precedence < context or keeps else text

    def _global(self, name: str) -> str:
        """`name` is as code at file scope spells it."""
        return _FIRST_WORD.sub(lambda word: "::" * (word[0] in self.hidden) + word[0], name)

    def _printed(self, expr: Expr) -> tuple[str, int]:
        match expr:
            case ir.Literal():
                return self._literal(expr)
            case ir.Read(symbol):
                name = self._global(symbol.name) if symbol.space == "module" else self.name_of(symbol)
                return (f"&{name}", PREFIX) if is_whole(symbol.type) else (name, POSTFIX)
            case ir.Coordinate(name, ir.ALL_AXES):
                self.helpers.add(helper := "thread_rank" if name == "threadIdx" else "block_size")
                return f"halfconv::{helper}()", POSTFIX
            case ir.Coordinate(name, axis):
                return f"{name}.{axis}", POSTFIX
            case ir.Unary(op, operand):
                inner = self.text(_unconverted(operand) if op == "!" else operand, PREFIX)
                return f"{op}({inner})" if inner.startswith(op) else op + inner, PREFIX
            case ir.Binary():
                return self._binary(expr)
            case ir.Select(condition, chosen, other):
                a, b = (self.text(side, CONDITIONAL + 1) for side in _balanced(chosen, other))
                return f"{self.text(_unconverted(condition), CONDITIONAL + 1)} ? {a} : {b}", CONDITIONAL
            case ir.Convert():
                return self._conversion(expr)
            case ir.Call(name, arguments):
                if name.startswith(GENERATED):
                    self.helpers.add(name.removeprefix(GENERATED))
                if any(is_narrow(argument.type) for argument in arguments):
                    self.helpers.update(filter(None, [self.target.emulated.get((self.narrow, name))]))
                    name = self.target.operation(name, self.narrow).scalar
                return f"{self._global(name)}({', '.join(map(self.text, arguments))})", POSTFIX
            # CUDA's 16-bit overloads are assembly that the compiler may move past a test or a store.
            case ir.Load(base, index, str(intrinsic)) if isinstance(expr.type, Scalar) and is_narrow(
                expr.type
            ):
                bits = f"{intrinsic}(reinterpret_cast<const unsigned short *>(&{self.element(base, index)}))"
                return f"{self.target.formats[expr.type].from_bits}({bits})", POSTFIX
            case ir.Load(base, index, intrinsic):
                element = self.element(base, index)
                return f"{intrinsic}(&{element})" if intrinsic else element, POSTFIX
            case ir.Row(base, index) if is_whole(element_of(base.type)):
                return f"reinterpret_cast<{self.type(expr.type)}>(&{self.element(base, index)})", POSTFIX
            case ir.Row(base, index):
                return self.element(base, index), POSTFIX
            case ir.Member(base, index, path, _, is_array):
                member = f"{self.element(base, index)}.{path}"
                return (member, POSTFIX) if is_array else (f"&{member}", PREFIX)
            case ir.Aggregate(items):
                name = (
                    self.type(expr.type)
                    if isinstance(expr.type, Opaque) or (items and isinstance(expr.type, Pack))
                    else ""
                )
                return name + "{" + ", ".join(map(self.assigned, items)) + "}", POSTFIX
            case ir.Foreign(text, arguments):
                text = _CALLEE.sub(lambda found: found[1] + self._global(found[2]), text)
                return text.format(*(_Operand(self, argument) for argument in arguments)), POSTFIX
            case ir.Collective():
                return self._collective(expr), POSTFIX
            case ir.Helper("whenever", (test,)):
                return self._printed(test)
            case ir.Helper():
                return self._helper(expr), POSTFIX
        raise AssertionError(f"cannot print {expr}")

    def element(self, base: Expr, index: Expr) -> str:
        position = index.value if isinstance(index, ir.Literal) and not index.name else None
        match base:
            case ir.Read(Symbol(type=Array(is_bare=True))) | ir.Member(is_array=False) if position == 0:
                return self._printed(base)[0].removeprefix("&")
            case ir.Row(rows, row) if isinstance(position, int) and (vector := vector_of(rows.type)):
                if 0 <= position < len(vector.members):
                    return f"{self.element(rows, row)}.{vector.members[position]}"
        return f"{self.text(base, POSTFIX)}[{self.text(index)}]"

    def _collective(self, call: ir.Collective) -> str:
        arguments = [self.assigned(argument) for argument in call.arguments]
        if call.arguments and call.op not in ir.VOTES:  # The value's type chooses the overload.
            arguments[0] = self.text(call.arguments[0])
        if isinstance(call.members.type, Opaque):
            tile, groups = self.text(call.members, POSTFIX), "cooperative_groups"
            if call.op in ("plus", "less", "greater"):
                return (
                    f"{groups}::reduce({tile}, {arguments[0]}, {groups}::{call.op}<{self.type(call.type)}>())"
                )
            return f"{tile}.{call.op}({', '.join(arguments)})"
        if call.op.startswith("shfl") and call.width != ir.number(ir.WARP):
            arguments.append(self.assigned(call.width))
        name = "__syncwarp" if call.op == "sync" else f"__{call.op}_sync"
        return f"{name}({', '.join([self.assigned(call.members), *arguments])})"

    def address(self, pointer: Expr) -> str:
        base, index = ir.subscript(pointer)
        if isinstance(pointer, ir.Row) and vector_of(pointer.base.type):
            return f"&{self.element(pointer, index)}"
        return self.text(pointer) if base is pointer else f"&{self.element(base, index)}"

    def _literal(self, literal: ir.Literal) -> tuple[str, int]:
        if literal.name:
            is_path = re.fullmatch(r"[\w:]+", literal.name)  # Or else it is text of the kernel's own.
            name = self._global(literal.name) if is_path else literal.name
            return name, CONDITIONAL if literal.loose else POSTFIX
        if literal.assumes:
            self.assumptions[literal.assumes] = None
        text = literal.text or number_text(literal.value, literal.type)
        return text, PREFIX if text.startswith(("-", "(")) else POSTFIX

    def _binary(self, expr: ir.Binary) -> tuple[str, int]:
        op, level = expr.op, PRECEDENCE[expr.op]
        if op in ("&&", "||"):
            left, right = _unconverted(expr.left), _unconverted(expr.right)
        elif op in ("<<", ">>"):
            left, right = expr.left, expr.right
        else:
            left, right = _balanced(expr.left, expr.right)
        # Compilers warn of `&&` inside `||` unless it is bracketed.
        first, second = (
            self.text(side, PREFIX if op == "||" and getattr(side, "op", None) == "&&" else least)
            for side, least in ((left, level), (right, level + (op not in ("&&", "||"))))
        )
        return f"{first} {op} {second}", level

    def _conversion(self, expr: ir.Convert) -> tuple[str, int]:
        operand, formats = expr.operand, self.target.formats
        if isinstance(operand.type, Scalar) and operand.type in formats:
            return f"{formats[operand.type].to_float}({self.text(operand)})", POSTFIX
        if isinstance(expr.type, Scalar) and expr.type in formats:
            return f"{formats[expr.type].from_float}({self.assigned(operand)})", POSTFIX
        is_plain = (
            isinstance(operand, ir.Literal) and not operand.name and not operand.assumes and not operand.macro
        )
        if (
            isinstance(operand, ir.Literal)
            and is_plain
            and is_floating(expr.type)
            and abs(operand.value) < 1 << 24
        ):
            return self._literal(ir.number(float(operand.value), expr.type))
        return f"({expr.cast or self.type(expr.type)}){self.text(operand, PREFIX)}", PREFIX

    def _helper(self, call: ir.Helper) -> str:
        self.helpers.add(call.name)
        arguments = [
            self.address(part) if isinstance(part.type, Pointer) else self.text(part)
            for part in call.arguments
        ]
        chosen = []
        if isinstance(call.type, Pack) and call.name in (*_TAKE_WIDTH, "broadcast"):
            chosen = [str(pack.width) for pack in (call.type, call.type.element) if isinstance(pack, Pack)]
            if call.name == "broadcast" and not is_narrow(call.type):
                chosen, arguments = (
                    [*chosen, self.type(call.type.element)],
                    [self.assigned(call.arguments[0])],
                )
        elif call.name in _TAKE_CONSTANT:
            chosen = [arguments.pop(0)]
        template = f"<{', '.join(chosen)}>" if chosen else ""
        return f"halfconv::{helper_name(call.name, self.narrow)}{template}({', '.join(arguments)})"


class _Operand(NamedTuple):
    """Fills a hole in the text of a `Foreign`."""

    printer: ExpressionPrinter
    expr: Expr

    def __format__(self, style: str) -> str:
        if style == "place":
            return self.printer.element(*ir.subscript(self.expr))
        return self.printer.text(self.expr, POSTFIX if style == "operand" else CONDITIONAL)


def is_whole(type_: Type) -> bool:
    """Whether it is an array in the IR alone, so that C does not take its name for a pointer."""
    return isinstance(type_, Array) and (type_.is_bare or type_.vector is not None)


def lengths_of(type_: Type) -> list[str]:
    """What stands in the brackets of its declarator."""
    if not isinstance(type_, Array) or is_whole(type_):
        return []
    return [str(type_.length) if type_.length >= 0 else "", *lengths_of(type_.element)]


def number_text(value: int | float, type_: Type) -> str:
    assert isinstance(type_, Scalar)
    if type_ == BOOL:
        return "true" if value else "false"
    if is_integer(type_):
        least = value == type_.limits[0] < 0
        digits = (
            f"({value + 1}{_SUFFIXES.get(type_.name, '')} - 1)"
            if least
            else f"{value}{_SUFFIXES.get(type_.name, '')}"
        )
        return f"({type_.name}){digits}" if type_ != INT and type_.name not in _SUFFIXES else digits
    if not math.isfinite(value):
        bits = f"__uint_as_float(0x{struct.unpack('I', struct.pack('f', value))[0]:08x})"
        return bits if type_ == FLOAT else f"(double){bits}"
    if type_ != FLOAT:
        return repr(float(value))
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    same = (
        short
        for short in candidates
        if abs(short) < 3.4028235678e38 and struct.pack("f", short) == struct.pack("f", value)
    )
    return f"{next(same, value)!r}f"


def _unconverted(expr: Expr) -> Expr:
    """Without its outermost conversion, if that is one that the author left to the compiler."""
    if not isinstance(expr, ir.Convert) or expr.cast is not None or expr.macro:
        return expr
    is_plain_c = (
        isinstance(expr.type, Scalar) and not is_narrow(expr.type) and not is_narrow(expr.operand.type)
    )
    return expr.operand if is_plain_c else expr


def _balanced(left: Expr, right: Expr) -> tuple[Expr, Expr]:
    """The operands, less whatever C's usual arithmetic conversions would put back."""
    for a, b in (
        (_unconverted(left), _unconverted(right)),
        (_unconverted(left), right),
        (left, _unconverted(right)),
    ):
        if (
            isinstance(a.type, Scalar)
            and isinstance(b.type, Scalar)
            and common_type(a.type, b.type) == left.type
        ):
            return a, b
    return left, right


def compound_operand(target: Expr, value: Expr) -> tuple[str, Expr] | None:
    """The `op` and `x` for which `target op= x` assigns `value`."""
    inner = _unconverted(value)
    if not isinstance(inner, ir.Binary) or inner.op in (*ir.COMPARISONS, "&&", "||"):
        return None
    if _unconverted(inner.left) != target and inner.left != target:
        return None
    operand = _unconverted(inner.right)
    if isinstance(target.type, Scalar) and isinstance(operand.type, Scalar):
        return inner.op, operand if common_type(target.type, operand.type) == inner.type else inner.right
    return inner.op, inner.right


def is_one(expr: Expr) -> bool:
    return expr == ir.number(1, INT)
