"""Loads, stores and atomics, each checked for bounds and alignment."""

from collections.abc import Callable

from halfconv.devices.cpu import layout
from halfconv.devices.cpu.builder import Value
from halfconv.devices.cpu.layout import Fault, Slot, fail, field, setting
from halfconv.devices.cpu.opcodes import Opcode, compute, decode, words
from halfconv.devices.cpu.thread import Thread
from halfconv.devices.ptx_syntax import Brackets, Group, Name, Operand, Variable

_SPACES = ("global", "shared", "local", "const", "param")
_VECTORS = {"v2": 2, "v4": 4, "v8": 8}
_ATOMICS = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas")
# Threads take turns on one core, so every access is already ordered, coherent and as cached as it can be.
_HINTS = words("weak volatile relaxed acquire release acq_rel cta cluster gpu sys nc ca cg cs lu cv wb wt")
_MODIFIERS = _HINTS | {*_SPACES, *_VECTORS}


def load(thread: Thread, opcode: Opcode, target: Operand, address: Operand, *hints: Operand) -> None:
    _allow(opcode, _MODIFIERS)
    pointers = _elements(thread, opcode, address, Fault.READ)
    for item, pointer in zip(_items(opcode, target), pointers, strict=True):
        thread.write(item, pointer.load(f"i{opcode.bits}"), opcode.signed)


def store(thread: Thread, opcode: Opcode, address: Operand, source: Operand, *hints: Operand) -> None:
    _allow(opcode, _MODIFIERS)
    pointers = _elements(thread, opcode, address, Fault.WRITE)
    for item, pointer in zip(_items(opcode, source), pointers, strict=True):
        pointer.store(thread.read(item, opcode.type))


def atomic(thread: Thread, opcode: Opcode, *operands: Operand) -> None:
    _allow(opcode, _MODIFIERS | {*_ATOMICS, "noftz"})
    targets = _items(opcode, operands[0]) if opcode.base == "atom" else None
    address, *sources = operands[targets is not None :]
    for index, pointer in enumerate(_elements(thread, opcode, address, Fault.ATOMIC)):
        values = [
            thread.read(_items(opcode, source)[index], opcode.type)
            for source in sources[: 1 + ("cas" in opcode)]
        ]
        old = pointer.load(f"i{opcode.bits}")
        pointer.store(_updated(opcode, old, *values))
        if targets:
            thread.write(targets[index], old)


def _updated(opcode: Opcode, old: Value, value: Value, *replacement: Value) -> Value:
    match opcode.required(*_ATOMICS):
        case "exch":
            return value
        case "cas":
            return old.test("eq", value).select(replacement[0], old)
        case "inc":
            return old.test("uge", value).select(0, old + 1)
        case "dec":
            return (old.test("eq", 0) | old.test("ugt", value)).select(value, old - 1)
        case "add" if opcode.type == "f32" and "shared" not in opcode:  # Global memory flushes subnormals.
            return compute(decode("add.ftz.f32"), [old, value])
        case operation:
            return compute(decode(f"{operation}.{opcode.type}"), [old, value])


def copy(thread: Thread, opcode: Opcode, *operands: Operand) -> None:
    """cp.async, done at once, which leaves nothing to commit or wait for."""
    _allow(opcode, words("async ca cg shared global commit_group wait_group wait_all"))
    if "shared" not in opcode:
        return
    target, source, size, *rest = operands[: -1 if "L2::cache_hint" in opcode else None]
    if not (isinstance(size, int) and isinstance(target, Brackets) and isinstance(source, Brackets)):
        raise opcode.unsupported()
    code = thread.code

    def length() -> Value:  # The rest is filled with zeros.
        if not rest:
            return code.constant("i64", size)
        register = thread.resolve(rest[0].text) if isinstance(rest[0], Name) else None
        if register is not None and register.type == "i1":
            return thread.read(rest[0], "pred").select(0, code.constant("i64", size))
        return thread.read(rest[0], "u64").intrinsic("umin", size)

    if thread.counting:
        with code.when(length().test("ne", 0)):
            _count(thread, generic(thread, "global", source.inside), size, Fault.READ)
        _count(thread, generic(thread, "shared", target.inside), size, Fault.WRITE)
    into = checked(thread, "shared", target.inside, size, Fault.WRITE)
    into.store(code.constant(f"i{8 * size}", 0))
    with code.each(length()) as index:
        byte = _host_pointer(thread, generic(thread, "global", source.inside), index, 1, Fault.READ)
        into.at(index).store(byte.load("i8"))


def convert_address(thread: Thread, opcode: Opcode, target: Operand, source: Operand) -> None:
    opcode.allow(frozenset({"to", *_SPACES}))
    address = thread.read(source, "u64")
    if "shared" in opcode:
        address = address & 0xFFFFFFFF if "to" in opcode else _from_shared(address)
    thread.write(target, address)


def is_in_space(thread: Thread, opcode: Opcode, target: Operand, source: Operand) -> None:
    ranges = {"global": layout.GLOBAL_SLOTS, "shared": layout.SHARED_SLOTS, "local": layout.PRIVATE_SLOTS}
    thread.write(target, _is_in(thread.read(source, "u64"), ranges[opcode.required(*ranges)]))


def _is_in(address: Value, slots: range) -> Value:
    return ((address >> layout.SLOT_SHIFT) - slots.start).test("ult", len(slots))


def _allow(opcode: Opcode, modifiers: frozenset[str]) -> None:
    opcode.allow(modifiers | {word for word in opcode.modifiers if word.startswith(("L1::", "L2::"))})


def _items(opcode: Opcode, operand: Operand) -> tuple[Operand, ...]:
    return operand.items if opcode.choice(*_VECTORS) and isinstance(operand, Group) else (operand,)


def _elements(thread: Thread, opcode: Opcode, address: Operand, kind: Fault) -> list[Value]:
    """The host's pointer to each element that the instruction touches."""
    if not isinstance(address, Brackets) or not opcode.types:
        raise opcode.unsupported()
    width = opcode.bits // 8
    size = width * _VECTORS.get(opcode.choice(*_VECTORS) or "", 1)
    space = opcode.choice(*_SPACES)
    first = _known_place(thread, address.inside, size)
    if first is None:
        if thread.counting and space in ("global", "shared", None):
            _count(thread, generic(thread, space, address.inside), size, kind)
        elif "volatile" in opcode or (
            opcode.base == "ld" and opcode.choice("acquire", "relaxed")
        ):  # Code that predates __syncwarp relies on a warp's moving in step.
            thread.converge()
        first = checked(thread, space, address.inside, size, kind)
    return [first.at(offset) if offset else first for offset in range(0, size, width)]


def _known_place(thread: Thread, address: Operand, size: int) -> Value | None:
    """Part of a parameter or local variable needs no check when its offset is a constant."""
    if isinstance(address, Name):
        variable = thread.resolve(address.text)
        if (
            isinstance(variable, Variable)
            and variable.space in ("param", "local")
            and 0 <= address.offset <= variable.size - size
        ):
            return thread.host_pointer(variable).at(address.offset)
    return None


def _count(thread: Thread, address: Value, size: int, kind: Fault) -> None:
    """The scheduler counts the access once the warp has gathered. The size rides in the top byte."""

    def posting(address: Value, size: Value) -> Value:
        is_counted = _is_in(address, layout.GLOBAL_SLOTS) | _is_in(address, layout.SHARED_SLOTS)
        return is_counted.select(address | (size << layout.SIZE_SHIFT), 0)

    posted = thread.code.helper("posting", posting, address, address.like(size))
    thread.converge(layout.COUNTS_ACCESS | layout.WRITES * (kind != Fault.READ), posted)


def touch(thread: Thread, address: Callable[[], Value], size: int, kind: Fault) -> Value:
    """The host's pointer for a generic address, which is worked out anew after counting has paused."""
    if thread.counting:
        _count(thread, address(), size, kind)
    return _host_pointer(thread, address(), thread.code.constant("i64", 0), size, kind)


def generic(thread: Thread, space: str | None, operand: Operand) -> Value:
    named = thread.resolve(operand.text) if isinstance(operand, Name) else None
    address = thread.read(operand, "u64")
    if space == "shared" or (isinstance(named, Variable) and named.space == "shared"):
        return _from_shared(address)
    return address


def _from_shared(address: Value) -> Value:
    def body(address: Value) -> Value:
        short = address & 0xFFFFFFFF
        return ((short >> layout.SHARED_SHIFT) << layout.SLOT_SHIFT) | short

    return address.code.helper("from_shared", body, address)


def checked(thread: Thread, space: str | None, operand: Operand, size: int, kind: Fault) -> Value:
    """The slot is found from the base of `[base+8]`, so that neighbouring accesses share the look-up."""
    displacement = operand.offset if isinstance(operand, Name) else 0
    base = generic(thread, space, Name(operand.text) if isinstance(operand, Name) else operand)
    return _host_pointer(thread, base, base.like(displacement), size, kind)


def _host_pointer(thread: Thread, base: Value, displacement: Value, size: int, kind: Fault) -> Value:
    def body(context: Value, base: Value, displacement: Value) -> Value:
        index = (base >> layout.SLOT_SHIFT) & (layout.SLOTS - 1)
        slot = setting(context, "slots", "ptr").at(index * layout.SLOT_BYTES)
        start, length = (
            field(slot, Slot, name).pointer.load("i64", constant=True) for name in ("start", "size")
        )
        offset = base - start + displacement
        if thread.counting == layout.Counting.SAMPLES:
            offset &= ~field(slot, Slot, "ignored").get()
        last_byte = offset | (size - 1)  # True if it is aligned, and unlike a sum this cannot wrap.
        with context.code.when(
            last_byte.test("uge", length) | (offset & (size - 1)).test("ne", 0), rare=True
        ):
            fail(context, kind, base + displacement, size)
        return field(slot, Slot, "host").pointer.load("ptr").at(offset)

    return thread.code.helper(f"checked.{kind.name}.{size}", body, thread.context, base, displacement)
