"""Lowers inline assembly to a `Foreign`, whose outputs go through variables of their own.

    asm("rcp.approx.f32 %0, %1;" : "=f"(y[i]) : "f"(x[i]));    ->    float output;
                                                                     asm(... : "=f"(output) : "f"(x[i]));
                                                                     y[i] = output;

So the buffers can still be narrowed. libclang shows only the operands, and the rest is read from the
function as clang prints it.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from halfconv.frontend.clang import Cursor
from halfconv.frontend.groups import Groups
from halfconv.frontend.lowering import refusal
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import copied, reads
from halfconv.ir.types import VOID, Array, Pointer, Scalar

_TOKEN = re.compile(r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])+' | \w+ | \S """, re.VERBOSE)
_ARITHMETIC = frozenset(
    """abs add and bfe bfi bfind bmsk brev clz cnot copysign cos cvt div dp2a dp4a ex2 fma fns lg2 lop3 mad
    mad24 max min mov mul mul24 neg not or popc prmt rcp rem rsqrt sad selp set setp shf shl shr sin slct sqrt
    sub szext tanh testp vabsdiff vabsdiff2 vabsdiff4 vadd vadd2 vadd4 vavrg2 vavrg4 vmad vmax vmax2 vmax4
    vmin vmin2 vmin4 vset vset2 vset4 vshl vshr vsub vsub2 vsub4 xor
    """.split()  # noqa: SIM905
)


class _Statement(NamedTuple):
    keywords: list[str]
    template: str  # As a string literal, like the others.
    outputs: list[str]  # Their constraints.
    inputs: list[str]
    clobbers: list[str]


class Assembly(Groups):
    @cached_property
    def _assembly(self) -> dict[Cursor, _Statement]:
        cursors = list(dict.fromkeys(one for one in self.definition.walk() if one.kind == "ASM_STMT"))
        statements = list(_statements(self.definition.printed))
        return dict(zip(cursors, statements, strict=True)) if len(cursors) == len(statements) else {}

    def assembly(self, cursor: Cursor) -> None:
        written, parts = self._assembly.get(cursor), cursor.children
        if not written or "goto" in written.keywords or len(written.outputs + written.inputs) != len(parts):
            raise refusal(cursor, "this form of inline assembly")
        targets = [self.target(part) for part in parts[: len(written.outputs)]]
        operands: list[Expr] = []
        for position, constraint in enumerate(written.outputs):
            target = targets[position]
            if not isinstance(target.type, Scalar | Pointer):
                raise refusal(cursor, "a struct as an operand of inline assembly")
            if reads(target) & {one.symbol for one in targets[:position] if isinstance(one, ir.Read)}:
                target = targets[position] = self.bound(target)
            operands.append(variable := ir.read(Symbol("output", Array(target.type, 1, is_bare=True))))
            self.pending.append(ir.Declare(variable.symbol, span=cursor.span))
            if "+" in constraint:
                self.pending.append(
                    ir.Store(copied(variable), ir.number(0), copied(target), span=cursor.span)
                )
        for part, constraint in zip(parts[len(targets) :], written.inputs, strict=True):
            value = self.value(part)
            if constraint.endswith('"n"') and reads(value):  # It must stay a constant expression.
                if (constant := part.constant) is None:
                    raise refusal(cursor, "an immediate operand that is not constant")
                value = ir.Literal(constant, type=value.type, span=part.span)
            operands.append(value)
        call = ir.Foreign(
            _text(written),
            tuple(operands),
            "own" if _is_arithmetic(written) else "any",
            type=VOID,
            span=cursor.span,
        )
        self.pending.append(ir.Evaluate(call, span=cursor.span))
        for target, output in zip(targets, operands, strict=False):
            self.assign(target, ir.load(copied(output), ir.number(0), cursor.span), cursor)


def _statements(code: str) -> Iterator[_Statement]:
    tokens = iter(_TOKEN.findall(code))
    for token in tokens:
        if token != "asm":
            continue
        keywords = [token, *iter(tokens.__next__, "(")]
        sections: list[list[str]] = [[]]
        name = ""
        for token in iter(tokens.__next__, ")"):
            if token == "(":
                _skip_operand(tokens)
            elif token == ":":
                sections.append([])
            elif token == "[":
                name = f"[{''.join(iter(tokens.__next__, ']'))}] "
            elif token.startswith('"'):
                sections[-1].append(name + token)
                name = ""
        sections += [[], [], []]
        template, outputs, inputs, clobbers = sections[:4]
        yield _Statement(keywords, "".join(template), outputs, inputs, clobbers)


def _skip_operand(tokens: Iterator[str]) -> None:
    depth = 1
    while depth:
        depth += {"(": 1, ")": -1}.get(next(tokens), 0)


def _text(statement: _Statement) -> str:
    first = len(statement.outputs)
    sections = [
        statement.template.replace("{", "{{").replace("}", "}}"),
        ", ".join(f"{one}({{{position}:place}})" for position, one in enumerate(statement.outputs)),
        ", ".join(f"{one}({{{position}}})" for position, one in enumerate(statement.inputs, first)),
        ", ".join(statement.clobbers),
    ]
    while not sections[-1]:
        sections.pop()
    if len(sections) == 1 and "%%" in statement.template:  # Only the extended form reads that as one sign.
        sections.append("")
    return f"{' '.join(statement.keywords)}({' : '.join(sections)})"


def _is_arithmetic(statement: _Statement) -> bool:
    """Whether its outputs are plainly a function of its inputs. Special registers and the carry are not."""
    code = re.sub(r'\\[nt]|["{}]', " ", statement.template)
    if "volatile" in statement.keywords or statement.clobbers or not statement.outputs:
        return False
    if re.search(r"%\D|\[|\.cc\b|/[/*]", code):
        return False
    instructions = [re.sub(r"^\s*@\S+", "", one).split() for one in code.split(";")]
    registers = set()
    for opcode, *operands in filter(None, instructions):
        names = set(re.findall(r"(?<![\w.])[A-Za-z_$]\w*", " ".join(operands)))
        if opcode.startswith(".reg"):
            registers |= names
        elif (
            opcode.partition(".")[0] not in _ARITHMETIC or names - registers
        ):  # One may be another's register.
            return False
    return not registers or statement.template.lstrip('" ').removeprefix("\\n").lstrip().startswith("{")
