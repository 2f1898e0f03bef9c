"""Prints a function."""

import re
from collections.abc import Iterator, Sequence

from halfconv.emit.expressions import ExpressionPrinter, compound_operand, is_one, lengths_of
from halfconv.emit.layout import LINE_LENGTH, wrapped
from halfconv.emit.names import spellings, unshadowed
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import declared, find, module_variables
from halfconv.ir.types import Pack, Pointer, Scalar, Type

_KEYWORDS = {ir.Break: "break", ir.Continue: "continue", ir.Return: "return", ir.Barrier: "__syncthreads()"}
_NESTING = (ir.If, ir.Loop, ir.Block, ir.Comment, ir.Declare)


class Printer:
    """The author's names stay. Other names take a number if they are `reserved` or already in scope."""

    def __init__(
        self,
        function: Function,
        signature: Sequence[Symbol],
        reserved: set[str],
        hidden: set[str],
        narrow: Scalar,
        indent: str,
    ) -> None:
        """`signature` has a whole struct where the function has its members. Namespaces hide `hidden`."""
        function = unshadowed(function)
        self.function, self.signature, self.indent = function, signature, indent
        authored = {symbol.name for symbol in (*signature, *declared(function.body)) if symbol.authored}
        outside = {node.name for node in find(function.body, ir.Call)}
        outside |= {node.name for node in find(function.body, ir.Literal) if node.name}
        outside |= {
            word for node in find(function.body, ir.Foreign) for word in re.findall(r"\w+", node.text)
        }
        self._taken = reserved | authored | outside | {symbol.name for symbol in module_variables(function)}
        self._names = {member: member.name for member in function.parameters if member not in signature}
        self.expressions = self.expression_printer(authored | hidden, narrow)
        self.expressions.assumptions |= dict.fromkeys(function.assumes)
        self.parameters = [self.declarator(symbol) for symbol in signature]

    def expression_printer(self, hidden: set[str], narrow: Scalar) -> ExpressionPrinter:
        return ExpressionPrinter(self.name_of, hidden, narrow)

    def type_of(self, symbol: Symbol) -> Type:
        """As it is declared."""
        return symbol.type

    def name_of(self, symbol: Symbol) -> str:
        return self._names[symbol]

    def fresh(self, name: str) -> str:
        self._taken.add(result := next(one for one in spellings(name) if one not in self._taken))
        return result

    def definition(self, head: str) -> str:
        *above, last = head.split("\n")
        lines = [
            *above,
            *wrapped(f"{last}({', '.join(self.parameters)}) {{"),
            *self.body(self.function.body, 1),
            "}",
        ]
        return "\n".join(lines)

    def declarator(self, symbol: Symbol, extents: tuple[Expr, ...] = (), inferred: bool = False) -> str:
        name = symbol.name if symbol.authored else self.fresh(symbol.name.replace(".", "_") or "unused")
        self._names[symbol] = name
        return self.declaration(symbol, name, extents, inferred)

    def declaration(self, symbol: Symbol, name: str, extents: tuple[Expr, ...], inferred: bool) -> str:
        target = self.expressions.target
        type_ = "auto" if inferred else self.expressions.type(symbol.type, symbol.spelling)
        if isinstance(symbol.type, Pointer):
            named = " ".join([*["const"] * symbol.const, *[target.restrict] * symbol.restrict, name])
            return type_.replace("(*)", f"(*{named})") if "(*)" in type_ else type_ + named
        lengths = lengths_of(symbol.type)
        lengths[len(lengths) - len(extents) :] = map(self.expressions.assigned, extents)
        words = ["extern"] * ("" in lengths) + [target.shared] * (symbol.space == "shared")
        words += [target.alignment.format(symbol.alignment)] * bool(symbol.alignment)
        qualifiers = ["const"] * symbol.const + ["volatile"] * symbol.volatile
        words += [type_, *qualifiers] if type_.endswith("*") else [*qualifiers, type_]
        return " ".join([*words, name]) + "".join(f"[{length}]" for length in lengths)

    def body(self, body: Body, depth: int) -> list[str]:
        taken, lines, margin = set(self._taken), list[str](), self.indent * depth
        for stmt in body:
            if not isinstance(stmt, ir.Comment):
                lines += self.statement(stmt, depth)
            elif stmt.trailing and lines and not any(mark in lines[-1] for mark in ("//", "#")):
                lines[-1] += f"  {stmt.text}"
            elif stmt.text or (lines and lines[-1]):
                lines.append(margin + stmt.text if stmt.text else "")
        self._taken = taken
        return lines[:-1] if lines and not lines[-1] else lines

    def statement(self, stmt: Stmt, depth: int) -> Iterator[str]:
        margin = self.indent * depth
        match stmt:
            case ir.If():
                yield from self.branch(stmt, depth, "")
            case ir.Loop():
                taken = set(self._taken)
                yield from self.loop(stmt, depth)
                self._taken = taken
            case ir.Block(inner):
                yield from (margin + "{", *self.body(inner, depth + 1), margin + "}")
            case _:
                yield from wrapped(f"{margin}{self.simple(stmt)};")

    def controlled(self, head: str, body: Body, depth: int) -> list[str]:
        if len(body) == 1 and not isinstance(body[0], _NESTING):
            line = f"{head} {self.simple(body[0])};"
            if len(line.expandtabs(4)) <= LINE_LENGTH - 4:
                return [line]
        return [*wrapped(head + " {"), *self.body(body, depth + 1), self.indent * depth + "}"]

    def branch(self, stmt: ir.If, depth: int, opening: str) -> Iterator[str]:
        margin = self.indent * depth
        head = f"{margin}{opening}if ({self.expressions.assigned(stmt.condition)})"
        if not stmt.otherwise and not opening:
            yield from self.controlled(head, stmt.then, depth)
            return
        yield from (*wrapped(head + " {"), *self.body(stmt.then, depth + 1))
        match stmt.otherwise:
            case []:
                yield margin + "}"
            case [ir.If() as chained]:
                yield from self.branch(chained, depth, "} else ")
            case otherwise:
                yield from (margin + "} else {", *self.body(otherwise, depth + 1), margin + "}")

    def loop(self, loop: ir.Loop, depth: int) -> Iterator[str]:
        margin = self.indent * depth
        if loop.pragma:
            yield f"{margin}#pragma {loop.pragma}"
        start = ", ".join(map(self.simple, loop.start))
        test = self.expressions.assigned(loop.condition)
        if not loop.tests_first:
            yield from (
                margin + "do {",
                *self.body(loop.body, depth + 1),
                *wrapped(f"{margin}}} while ({test});"),
            )
        elif loop.start or loop.step:
            step = ", ".join(map(self.simple, loop.step))
            yield from self.controlled(f"{margin}for ({start}; {test}; {step})", loop.body, depth)
        else:
            yield from self.controlled(f"{margin}while ({test})", loop.body, depth)

    def simple(self, stmt: Stmt) -> str:
        printer = self.expressions
        match stmt:
            case ir.Declare(symbol, value, extents):
                inferred = isinstance(symbol.type, Pack) and symbol.const and isinstance(value, ir.Helper)
                initialiser = f" = {printer.assigned(value)}" if value else ""
                return self.declarator(symbol, extents, inferred) + initialiser
            case ir.Assign(symbol, value):
                return self.assignment(ir.read(symbol), value, stmt.sugar)
            case ir.Store(base, index, value, str(intrinsic)):
                return f"{intrinsic}(&{printer.element(base, index)}, {printer.text(value)})"
            case ir.Store(base, index, value):
                return self.assignment(ir.load(base, index), value, stmt.sugar)
            case ir.Atomic(name, base, index, arguments, symbol):
                parts = [printer.address(ir.address(base, index)), *map(printer.text, arguments)]
                return f"{self.name_of(symbol) + ' = ' if symbol else ''}{name}({', '.join(parts)})"
            case ir.Report(name, arguments):
                return f"{name}({', '.join(map(printer.assigned, arguments))})"
            case ir.Evaluate(call):
                return printer.text(call)
        return _KEYWORDS[type(stmt)]

    def assignment(self, target: Expr, value: Expr, sugar: str | None) -> str:
        printer = self.expressions
        place, compound = printer.text(target), compound_operand(target, value) if sugar else None
        if compound is None or sugar is None:
            return f"{place} = {printer.assigned(value)}"
        op, operand = compound
        return (
            sugar.replace("x", place)
            if "x" in sugar and is_one(operand)
            else f"{place} {op}= {printer.text(operand)}"
        )
