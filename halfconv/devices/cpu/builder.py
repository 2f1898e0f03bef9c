"""Writes LLVM IR as text, which is several times quicker than building it with `llvmlite.ir`."""

import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

Number: TypeAlias = "Value | int | float"

FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
_METADATA = '!0 = !{}\n!1 = !{!"branch_weights", i32 1, i32 2000}'


class Value:
    """An SSA value or a constant. Integer operators wrap, and `>>` is logical."""

    __slots__ = ("code", "text", "type")

    def __init__(self, code: "Code", type: str, text: str) -> None:
        self.code = code
        self.type = type
        self.text = text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def bits(self) -> int:
        return FLOAT_BITS.get(self.type) or int(self.type[1:])

    def like(self, number: Number) -> "Value":
        return number if isinstance(number, Value) else self.code.constant(self.type, number)

    def apply(self, operation: str, other: Number) -> "Value":
        prefix = "f" if self.type in FLOAT_BITS else ""
        return self.code.value(self.type, f"{prefix}{operation} {self}, {self.like(other).text}")

    def __add__(self, other: Number) -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: Number) -> "Value":
        return self.apply("sub", other)

    def __mul__(self, other: Number) -> "Value":
        return self.apply("mul", other)

    def __truediv__(self, other: Number) -> "Value":
        return self.apply("div", other)

    def __and__(self, other: Number) -> "Value":
        return self.apply("and", other)

    def __or__(self, other: Number) -> "Value":
        return self.apply("or", other)

    def __xor__(self, other: Number) -> "Value":
        return self.apply("xor", other)

    def __lshift__(self, other: Number) -> "Value":
        return self.apply("shl", other)

    def __rshift__(self, other: Number) -> "Value":
        return self.apply("lshr", other)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return self.code.value(self.type, f"fneg {self}") if self.type in FLOAT_BITS else self.like(0) - self

    def test(self, predicate: str, other: Number) -> "Value":
        kind = "fcmp" if self.type in FLOAT_BITS else "icmp"
        return self.code.value("i1", f"{kind} {predicate} {self}, {self.like(other).text}")

    def select(self, if_true: Number, if_false: Number) -> "Value":
        """At least one of the two must be a Value, which gives the type."""
        model = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(model, Value)
        return self.code.value(model.type, f"select {self}, {model.like(if_true)}, {model.like(if_false)}")

    def cast(self, operation: str, type: str) -> "Value":
        return self if type == self.type else self.code.value(type, f"{operation} {self} to {type}")

    def resize(self, bits: int, signed: bool = False) -> "Value":
        return self.cast("trunc" if bits < self.bits else "sext" if signed else "zext", f"i{bits}")

    def as_bits(self) -> "Value":
        return self.cast("bitcast", f"i{self.bits}")

    def intrinsic(self, name: str, *others: Number) -> "Value":
        """Calls an LLVM intrinsic that is overloaded on this value's type and returns it."""
        suffix = f"f{self.bits}" if self.type in FLOAT_BITS else self.type
        return self.code.external(f"llvm.{name}.{suffix}", self.type, self, *map(self.like, others))

    def at(self, offset: "Value | int") -> "Value":
        """This pointer, moved on by so many bytes."""
        index = offset if isinstance(offset, Value) else f"i64 {offset}"
        return self.code.value("ptr", f"getelementptr i8, {self}, {index}")

    def load(self, type: str, constant: bool = False) -> "Value":
        return self.code.value(type, f"load {type}, {self}, align 1" + ", !invariant.load !0" * constant)

    def store(self, value: "Value") -> None:
        self.code.emit(f"store {value}, {self}, align 1")


class Cell:
    """A place in memory with a type."""

    def __init__(self, pointer: Value, type: str) -> None:
        self.pointer = pointer
        self.type = type

    def get(self) -> Value:
        return self.pointer.load(self.type)

    def set(self, number: Number) -> None:
        self.pointer.store(
            number if isinstance(number, Value) else self.pointer.code.constant(self.type, number)
        )

    def add(self, number: Number) -> None:
        self.set(self.get() + number)


class Unit:
    """An LLVM module."""

    def __init__(self, native_half: bool) -> None:
        self.native_half = native_half  # Whether the CPU converts between half and float itself.
        self.texts: dict[str, str] = {}
        self.result_types: dict[str, str] = {}

    def text(self) -> str:
        return "\n".join([*self.texts.values(), _METADATA])


class Code:
    """An LLVM function under construction."""

    def __init__(self, unit: Unit, *parameter_types: str) -> None:
        self.unit = unit
        self.parameters = [Value(self, type, f"%p{index}") for index, type in enumerate(parameter_types)]
        self.prologue: list[str] = []  # Runs first, however late it was added.
        self.lines: list[str] = []
        self.label = "entry"
        self.successors: dict[str, list[str]] = {"entry": []}
        self._serial = 0

    def define(self, name: str, result_type: str, attributes: str = "", exported: bool = False) -> None:
        """Adds the finished function to the unit."""
        parameters = ", ".join(map(str, self.parameters))
        linkage = "" if exported else "internal"
        head = f'define {linkage} {result_type} @"{name}"({parameters}) nounwind {attributes} {{'
        self.unit.texts[name] = "\n".join([head, "entry:", *self.prologue, *self.lines, "}"])
        self.unit.result_types[name] = result_type

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def value(self, type: str, expression: str) -> Value:
        self._serial += 1
        name = f"%v{self._serial}"
        self.lines.append(expression if type == "void" else f"{name} = {expression}")
        return Value(self, type, name)

    def constant(self, type: str, number: int | float) -> Value:
        if type in FLOAT_BITS:
            return Value(self, type, "0x" + struct.pack(">d", number).hex())
        return Value(self, type, str(int(number) % (1 << int(type[1:]))))

    def reserve(self, type: str) -> Cell:
        self._serial += 1
        self.prologue.append(f"%v{self._serial} = alloca {type}")
        return Cell(Value(self, "ptr", f"%v{self._serial}"), type)

    def cell(self, initial: Value) -> Cell:
        cell = self.reserve(initial.type)
        cell.set(initial)
        return cell

    def call(self, name: str, *arguments: Value) -> Value:
        result_type = self.unit.result_types[name]
        return self.value(result_type, f'call {result_type} @"{name}"({", ".join(map(str, arguments))})')

    def external(self, name: str, result_type: str, *arguments: Value, attributes: str = "") -> Value:
        types = ", ".join(argument.type for argument in arguments)
        self.unit.texts[name] = f'declare {result_type} @"{name}"({types}) {attributes}'
        self.unit.result_types[name] = result_type
        return self.call(name, *arguments)

    def helper(
        self,
        name: str,
        body: Callable[..., Value | None],
        *arguments: Value,
        attributes: str = "alwaysinline",
    ) -> Value:
        """Calls the function `name`, which `body` builds from its parameters the first time."""
        if name not in self.unit.texts:
            code = Code(self.unit, *(argument.type for argument in arguments))
            result = body(*code.parameters)
            code.emit(f"ret {result or 'void'}")
            code.define(name, result.type if result else "void", attributes)
        return self.call(name, *arguments)

    def new_label(self) -> str:
        self._serial += 1
        return f"b{self._serial}"

    def start(self, label: str) -> None:
        self.label = label
        self.successors[label] = []
        self.emit(f"{label}:")

    def jump(self, label: str) -> None:
        self.successors[self.label] = [label]
        self.emit(f"br label %{label}")

    def branch(self, condition: Value, if_true: str, if_false: str, rare: bool = False) -> None:
        self.successors[self.label] = [if_true, if_false]
        self.emit(f"br {condition}, label %{if_true}, label %{if_false}" + ", !prof !1" * rare)

    def switch(self, index: Value, cases: Mapping[int, str], default: str) -> None:
        self.successors[self.label] = [default, *cases.values()]
        table = " ".join(f"{index.like(case)}, label %{label}" for case, label in cases.items())
        self.emit(f"switch {index}, label %{default} [{table}]")

    def jump_if(self, condition: Value, label: str) -> None:
        otherwise = self.new_label()
        self.branch(condition, label, otherwise)
        self.start(otherwise)

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        inside, after = self.new_label(), self.new_label()
        self.branch(condition, inside, after, rare)
        self.start(inside)
        yield
        self.jump(after)
        self.start(after)

    @contextmanager
    def loop(self) -> Iterator[str]:
        """Repeats its body until that jumps to the label yielded."""
        head, after = self.new_label(), self.new_label()
        self.jump(head)
        self.start(head)
        yield after
        self.jump(head)
        self.start(after)

    @contextmanager
    def each(self, count: Value) -> Iterator[Value]:
        counter = self.cell(count.like(0))
        with self.loop() as done:
            index = counter.get()
            self.jump_if(index.test("uge", count), done)
            yield index
            counter.set(index + 1)

    @contextmanager
    def each_bit(self, mask: Value) -> Iterator[Value]:
        """Yields the position of each set bit, lowest first."""
        remaining = self.cell(mask)
        with self.loop() as done:
            bits = remaining.get()
            self.jump_if(bits.test("eq", 0), done)
            remaining.set(bits & (bits - 1))
            yield lowest_bit(bits)


def lowest_bit(mask: Value) -> Value:
    return mask.intrinsic("cttz", mask.code.constant("i1", 0))


def split(packed: Value, count: int) -> list[Value]:
    """The equal parts of an integer, lowest first."""
    bits = packed.bits // count
    return [(packed >> (bits * index) if index else packed).resize(bits) for index in range(count)]


def join(parts: list[Value]) -> Value:
    bits = parts[0].bits
    packed = parts[0].resize(bits * len(parts))
    for index, part in enumerate(parts[1:], 1):
        packed |= part.resize(packed.bits) << (bits * index)
    return packed
