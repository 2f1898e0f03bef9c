"""The C expressions that users write in hints, such as `(n + 255) / 256`."""

import math
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from halfconv.diagnostics import Error, Span
from halfconv.ir.nodes import COMPARE

Number = int | float


def divide(a: Number, b: Number) -> Number:
    if isinstance(a, float) or isinstance(b, float):
        return a / b
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_BINARY: dict[str, Callable[[Any, Any], Number]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": divide},
    **{"%": lambda a, b: a - b * divide(a, b), ">>": operator.rshift, "<<": lambda a, b: a << min(b, 64)},
    **COMPARE,
    **{"&": operator.and_, "|": operator.or_},
}
_FUNCTIONS: dict[str, Callable[..., Number]] = {"min": min, "max": max, "sqrt": math.sqrt}


@dataclass(frozen=True)
class Formula:
    text: str
    span: Span

    @property
    def names(self) -> set[str]:
        paths = re.findall(r"(?<![\w.])[A-Za-z_]\w*(?:\s*\.\s*[A-Za-z_]\w*)*", self.text)
        return {"".join(path.split()) for path in paths} - _FUNCTIONS.keys()

    def check(self) -> None:
        with self._reporting():
            _parse(self.text)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (ArithmeticError, TypeError, ValueError) as error:
            raise Error("bad-hint", self.span, f"cannot work out `{self.text}`: {error}") from None

    def evaluate(self, value_of: Callable[[str], Number]) -> Number:
        def value(node: Any) -> Number:
            match type(node).__name__:
                case "Constant" if "int" in node.type:
                    return int(re.sub(r"^0(?=\d)", "0o", node.value.rstrip("uUlL")), 0)
                case "Constant":
                    return float(node.value.rstrip("fFlL"))
                case "ID" | "StructRef":
                    return value_of(_path(node))
                case "UnaryOp" if node.op in "+-":
                    return value(node.expr) * (-1 if node.op == "-" else 1)
                case "BinaryOp" if node.op in _BINARY:
                    return _BINARY[node.op](value(node.left), value(node.right))
                case "TernaryOp":
                    return value(node.iftrue if value(node.cond) else node.iffalse)
                case "FuncCall" if node.args and getattr(node.name, "name", None) in _FUNCTIONS:
                    return _FUNCTIONS[node.name.name](*map(value, node.args.exprs))
            raise ValueError("only arithmetic, ?:, min, max and sqrt are allowed")

        with self._reporting():
            return value(_parse(self.text))


def _path(node: Any) -> str:
    if type(node).__name__ == "ID":
        return str(node.name)
    if type(node).__name__ != "StructRef" or node.type != ".":
        raise ValueError("a member is written as `parameter.member`")
    return f"{_path(node.name)}.{node.field.name}"


@cache
def _parse(text: str) -> Any:
    from pycparser import c_parser  # Most files have no hints, and should not wait for this.

    try:
        (declaration,) = c_parser.CParser().parse(f"int value = ({text});").ext
    except (c_parser.ParseError, ValueError):
        raise ValueError("it is not a C expression") from None
    return declaration.init
