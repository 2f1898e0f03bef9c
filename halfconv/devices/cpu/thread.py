"""One thread's state, as its translation sees it: registers, variables, and the points where it pauses.

A thread is a function `(context, record, frame) -> Status` that jumps to the site in its record.
Registers that are live across a pause stay in the record; the rest are the function's own.
"""

import struct
from collections import defaultdict
from dataclasses import dataclass

from halfconv.devices.cpu import layout
from halfconv.devices.cpu.builder import Cell, Code, Unit, Value, join, lowest_bit, split
from halfconv.devices.cpu.flow import Names, live_on_entry
from halfconv.devices.cpu.layout import Context, Record, Shape, Slot, Status, Window, field, setting
from halfconv.devices.cpu.special_registers import special_register
from halfconv.devices.interface import DeviceError
from halfconv.devices.ptx_module import PtxModule
from halfconv.devices.ptx_syntax import TYPE_BITS, FloatBits, Function, Group, Name, Operand, Variable

_SINK = Name("_")
# Where cooperative groups keep what the warps of a wide tile exchange.
_RESERVED = Variable("reserved by CUDA", "shared", "b8", 1024, 16, None, (), False)


@dataclass(frozen=True)
class Register:
    pointer: str
    type: str
    bit: int  # Its bit in a set of registers.


def literal_bits(literal: int | float | FloatBits, type: str) -> int:
    """A floating-point literal is converted to the width of its use."""
    if isinstance(literal, FloatBits):
        if type not in ("f32", "f64") or literal.bits == TYPE_BITS[type]:
            return literal.value
        packed = literal.value.to_bytes(literal.bits // 8, "little")
        literal = struct.unpack("<f" if literal.bits == 32 else "<d", packed)[0]
    if isinstance(literal, float) or type in ("f32", "f64"):
        return int.from_bytes(struct.pack("<d" if TYPE_BITS[type] == 64 else "<f", literal), "little")
    return int(literal)


class Thread:
    def __init__(self, unit: Unit, module: PtxModule, entry: Function, counting: layout.Counting) -> None:
        self.code = Code(unit, "ptr", "ptr", "ptr")
        self.context, self.record, self._frame = self.code.parameters
        self.counting = counting
        self.names = Names(None)  # The scope of the instruction being translated.
        self._module = module
        self._entry = entry
        self._registers: dict[object, Register] = {}
        self._resolved: dict[tuple[Names, str], Register | Variable | None] = {}
        self._reads: dict[str, int] = defaultdict(int)
        self._writes: dict[str, int] = defaultdict(int)
        self._sites: dict[int, str] = {}
        self._sizes = {"parameters": 0, "frame": 0, "shared": 0, "dynamic": 0}
        self._offsets: dict[Variable, int] = {}
        self._windows: dict[Variable | None, Window] = {}
        self._variables: list[str] = []
        self._opcodes: list[list[str]] = []
        self._parameter_offsets = [self._offset(parameter) for parameter in entry.parameters]

    # Registers and operands.

    def register(self, key: object, bits: int) -> Register:
        if key not in self._registers:
            index = len(self._registers)
            self._registers[key] = Register(f"%r{index}", f"i{bits}", 1 << index)
        return self._registers[key]

    def get(self, register: Register) -> Value:
        label = self.code.label
        self._reads[label] |= register.bit & ~self._writes[label]
        return self.code.value(register.type, f"load {register.type}, ptr {register.pointer}")

    def set(self, register: Register, value: Value) -> None:
        self._writes[self.code.label] |= register.bit
        self.code.emit(f"store {value}, ptr {register.pointer}")

    def resolve(self, name: str) -> Register | Variable | None:
        key = self.names, name
        if key not in self._resolved:
            found = self.names.find(name)
            if found is None and name in self._module.variables:
                found = self._module.variable(name)
            if not isinstance(found, Variable):
                return None
            is_register = found.space == "reg"
            self._resolved[key] = (
                self.register((found, name), TYPE_BITS[found.type]) if is_register else found
            )
        return self._resolved[key]

    def read(self, operand: Operand, type: str) -> Value:
        bits = TYPE_BITS[type]
        if isinstance(operand, Name):
            value = self._named(operand.text).resize(bits)
            value = value + operand.offset if operand.offset else value
            return ~value if operand.negated else value
        if isinstance(operand, Group):
            return join([self.read(item, f"b{bits // len(operand.items)}") for item in operand.items])
        if isinstance(operand, int | float | FloatBits):
            return self.code.constant(f"i{bits}", literal_bits(operand, type))
        raise DeviceError("the PTX has an address where a value belongs")

    def write(self, operand: Operand, value: Value, signed: bool = False) -> None:
        """A register wider than the value gets it extended."""
        if isinstance(operand, Group):
            for item, part in zip(operand.items, split(value, len(operand.items)), strict=True):
                self.write(item, part, signed)
        elif operand != _SINK:
            register = self.resolve(operand.text) if isinstance(operand, Name) else None
            if not isinstance(register, Register):
                raise DeviceError(f"the PTX writes to {operand}, which is not a declared register")
            self.set(register, value.resize(int(register.type[1:]), signed))

    def _named(self, name: str) -> Value:
        found = self.resolve(name)
        if isinstance(found, Register):
            return self.get(found)
        if found is not None:
            return self._address(found)
        if name == "%reserved_smem_offset_1":
            return self._address(_RESERVED)
        if name in self._module.functions:
            raise DeviceError(f"the CPU device does not support pointers to functions, such as {name}")
        return special_register(name, self.context, self.record)

    # Variables.

    def host_pointer(self, variable: Variable) -> Value:
        """Where a parameter or local variable is."""
        in_frame = self._area(variable) == "frame"
        area = self._frame if in_frame else setting(self.context, "parameters", "ptr")
        return area.at(self._offset(variable))

    def _address(self, variable: Variable) -> Value:
        """Its address in its own state space, which is the generic one for all but shared memory."""
        if variable.space in ("global", "const"):
            if variable.name not in self._variables:
                self._variables.append(variable.name)
            addresses = setting(self.context, "variables", "ptr")
            return addresses.at(8 * self._variables.index(variable.name)).load("i64", constant=True)
        place = layout.shared_address if variable.space == "shared" else layout.generic_address
        return self.code.constant("i64", place(self._window(variable).slot))

    def _area(self, variable: Variable) -> str:
        if variable.space == "shared":
            return "dynamic" if variable.external else "shared"
        return "parameters" if variable in self._entry.parameters else "frame"

    def _offset(self, variable: Variable) -> int:
        if variable not in self._offsets:
            area = self._area(variable)
            self._offsets[variable] = self._sizes[area] + -self._sizes[area] % variable.alignment
            self._sizes[area] = self._offsets[variable] + variable.size
        return self._offsets[variable]

    def _window(self, variable: Variable) -> Window:
        area = self._area(variable)
        key = None if area == "dynamic" else variable  # All `extern __shared__` arrays are the same one.
        if key not in self._windows:
            slots = layout.SHARED_SLOTS if variable.space == "shared" else layout.PRIVATE_SLOTS
            slot = slots.start + sum(window.slot in slots for window in self._windows.values())
            if slot not in slots:
                raise DeviceError(f"the CPU device allows a kernel {len(slots)} {variable.space} variables")
            self._windows[key] = Window(variable.name, area, slot, self._offset(variable), variable.size)
        return self._windows[key]

    # Pausing.

    def own(self, name: str) -> Cell:
        return field(self.record, Record, name)

    def count(self, counter: str, amount: Value | int) -> None:
        field(self.context, Context, counter).add(amount)

    def tally(self, opcodes: list[str]) -> None:
        """Counts a basic block for this thread, and once for the lanes that come to it together."""
        self.converge()
        counts = setting(self.context, "tallies", "ptr").at(16 * len(self._opcodes))
        is_first = lowest_bit(self.own("members").get()).test(
            "eq", self.own("index").get() & (layout.WARP - 1)
        )
        Cell(counts, "i64").add(1)
        Cell(counts.at(8), "i64").add(is_first.resize(64))
        self._opcodes.append(opcodes)

    def pause(self, status: Status, key: Value | int, posted: Value | int) -> None:
        """Returns to the scheduler. No Value made before this may be used after it."""

        def body(record: Value, *values: Value) -> None:
            for name, value in zip(("site", "key", "posted"), values, strict=True):
                field(record, Record, name).set(value)

        code = self.code
        site = code.constant("i64", len(self._sites) + 1)
        label = self._sites[len(self._sites) + 1] = code.new_label()
        code.helper("pause", body, self.record, site, site.like(key), site.like(posted))
        code.emit(f"ret i64 {status.value}")
        code.successors[code.label] = [label]
        code.start(label)

    def converge(self, flags: int = 0, posted: Value | int = 0) -> None:
        """Waits for the lanes of the warp that are on their way here."""
        self.pause(Status.IN_WARP, (len(self._sites) + 1) << 32 | flags, posted)

    def finish(self, first: str) -> Shape:
        """Gives the registers their places, and defines the function, which starts at `first`."""
        code = self.code
        live = live_on_entry(code.successors, self._reads, self._writes)
        kept = 0
        for label in self._sites.values():
            kept |= live[label]
        record_size = self._place_registers(kept)
        code.start("dispatch")
        for window in self._windows.values():
            if window.area == "frame":
                slot = setting(self.context, "slots", "ptr").at(window.slot * layout.SLOT_BYTES)
                field(slot, Slot, "host").pointer.store(self._frame.at(window.offset))
        if self._sites:
            code.switch(self.own("site").get(), self._sites, "fresh")
        else:
            code.jump("fresh")
        code.start("fresh")
        for register in self._registers.values():
            if register.bit & live[first]:  # LLVM may do anything with a value that was never set.
                self.set(register, code.constant(register.type, 0))
        code.jump(first)
        code.prologue.append("br label %dispatch")
        code.parameters = [Value(code, "ptr noalias", parameter.text) for parameter in code.parameters]
        code.define("thread", "i64")
        return Shape(
            cooperative=bool(self._sites),
            record_size=record_size,
            frame_size=self._sizes["frame"],
            shared_size=self._sizes["shared"],
            parameter_offsets=self._parameter_offsets,
            variables=self._variables,
            windows=list(self._windows.values()),
            opcodes=self._opcodes,
        )

    def _place_registers(self, kept: int) -> int:
        size = layout.RECORD_BYTES
        for register in self._registers.values():
            if register.bit & kept:
                width = max(int(register.type[1:]) // 8, 1)
                size += -size % width
                place = f"getelementptr i8, {self.record}, i64 {size}"
                size += width
            else:
                place = f"alloca {register.type}"
            self.code.prologue.append(f"{register.pointer} = {place}")
        return size + -size % 16
