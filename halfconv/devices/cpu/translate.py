"""Translates one PTX entry, with the functions it calls, to LLVM IR.

All of them go into one LLVM function, once each: a call stores where to return to, and jumps.
A thread can therefore pause anywhere, a callee included, but cannot recurse.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext

from halfconv.devices.cpu import (  # noqa: F401 - four of these are imported for the rules they register.
    accesses,
    arrivals,
    collectives,
    comparisons,
    conversions,
    floats,
    integers,
    matrices,
)
from halfconv.devices.cpu.builder import Unit, Value
from halfconv.devices.cpu.flow import Block, Graph, Repeat, graph_of
from halfconv.devices.cpu.layout import Counting, Fault, Shape, Status, check_deadline, fail, setting
from halfconv.devices.cpu.opcodes import Opcode, compute, decode, rule_for
from halfconv.devices.cpu.scheduler import define_launch
from halfconv.devices.cpu.thread import Thread
from halfconv.devices.interface import DeviceError
from halfconv.devices.ptx_module import PtxModule
from halfconv.devices.ptx_syntax import Function, Group, Instruction, Name, Operand, Variable, parse_function


def _move(thread: Thread, opcode: Opcode, target: Operand, source: Operand) -> None:
    opcode.allow(frozenset())
    thread.write(target, thread.read(source, opcode.type))


def _trap(thread: Thread, opcode: Opcode) -> None:
    fail(thread.context, Fault.TRAP)


def _nothing(thread: Thread, opcode: Opcode, *operands: Operand) -> None:
    """Fences, prefetches and sleeps have no effect when threads take turns."""


def _copy(thread: Thread, opcode: Opcode, *operands: Operand) -> None:
    effect: Callable[..., None] = arrivals.arrive_after_copies if "mbarrier" in opcode else accesses.copy
    effect(thread, opcode, *operands)


def _computation(thread: Thread, opcode: Opcode, *operands: Operand) -> None:
    rule = rule_for(opcode)
    target, *rest = operands
    sources = [thread.read(operand, rule.source_type(opcode, index)) for index, operand in enumerate(rest)]
    if opcode.base in ("addc", "subc", "madc"):
        sources.append(thread.get(thread.register("carry", 1)))
    for index, item in enumerate(target.items if isinstance(target, Group) else [target]):
        thread.write(item, compute(opcode, sources, index), signed=opcode.types[0].startswith("s"))
    if "cc" in opcode:
        thread.set(thread.register("carry", 1), compute(opcode, sources, 1))


# Every other instruction is a branch, a call, or a computation with a rule.
_EFFECTS: dict[str, Callable[..., None]] = {
    "mov": _move,
    "ld": accesses.load,
    "ldu": accesses.load,
    "st": accesses.store,
    "atom": accesses.atomic,
    "red": accesses.atomic,
    "cp": _copy,
    "mbarrier": arrivals.mbarrier,
    "cvta": accesses.convert_address,
    "isspacep": accesses.is_in_space,
    "bar": collectives.barrier,
    "barrier": collectives.barrier,
    "activemask": collectives.active_mask,
    "vote": collectives.vote,
    "shfl": collectives.shuffle,
    "match": collectives.match,
    "redux": collectives.reduce,
    "wmma": matrices.wmma,
    "trap": _trap,
    "brkpt": _trap,
    **dict.fromkeys(("membar", "fence", "prefetch", "prefetchu", "nanosleep", "pmevent"), _nothing),
}
_POLLING = frozenset({"volatile", "acquire", "relaxed", "cas", "exch", "test_wait", "try_wait"})


def translate(module: PtxModule, entry: str, counting: Counting, native_half: bool) -> tuple[str, Shape]:
    """A module that exports `void launch(Context *)`."""
    functions: dict[str, tuple[Function, Graph]] = {}
    _gather(module, entry, functions, ())
    opcodes = {decode(item.opcode) for _, graph in functions.values() for item, _ in graph.instructions()}
    in_step = bool(counting) or any("volatile" in opcode or opcode.base == "activemask" for opcode in opcodes)
    unit = Unit(native_half)
    thread = Thread(unit, module, functions[entry][0], counting)
    shape = _Translator(thread, functions, in_step).translate(entry)
    polls = any(opcode.modifiers & _POLLING for opcode in opcodes)
    define_launch(unit, shape, bool(counting), polls)
    return unit.text(), shape


def _gather(
    module: PtxModule, name: str, functions: dict[str, tuple[Function, Graph]], callers: tuple[str, ...]
) -> None:
    """Callees come first, so that lanes inside a call run before those that wait beyond it."""
    if name in callers:
        raise DeviceError(f"the CPU device does not support recursion, as in {name}")
    if name in functions or name not in module.functions:
        return
    function = parse_function(module.functions[name])
    graph = graph_of(function)
    for instruction, _ in graph.instructions():
        if instruction.opcode.startswith("call"):
            _gather(module, _call_parts(instruction)[1], functions, (*callers, name))
    functions[name] = function, graph


def _call_parts(call: Instruction) -> tuple[tuple[Operand, ...], str, tuple[Operand, ...]]:
    """The results, the callee and the arguments."""
    match call.operands:
        case [Name(callee)]:
            return (), callee, ()
        case [Name(callee), Group(arguments)]:
            return (), callee, arguments
        case [Group(results), Name(callee)]:
            return results, callee, ()
        case [Group(results), Name(callee), Group(arguments)]:
            return results, callee, arguments
    raise DeviceError("the CPU device does not support calls through pointers")


class _Translator:
    def __init__(self, thread: Thread, functions: dict[str, tuple[Function, Graph]], in_step: bool) -> None:
        self.thread = thread
        self.code = thread.code
        self.functions = functions
        self.in_step = in_step  # Whether the lanes of a warp have to go round loops together.
        self.labels: dict[object, str] = defaultdict(self.code.new_label)  # A function's name: its return.
        self.returns: dict[str, list[str]] = defaultdict(list)

    def translate(self, entry: str) -> Shape:
        code, thread = self.code, self.thread
        self.labels[entry] = "exit"
        for name, (_, graph) in self.functions.items():
            for step in graph.order:
                code.start(self.labels[step])
                if isinstance(step, Repeat):
                    check_deadline(thread.context)
                    if self.in_step:
                        thread.converge()
                    code.jump(self.labels[step.header])
                else:
                    self._block(step, graph, name)
        for name, places in self.returns.items():
            code.start(self.labels[name])
            code.switch(thread.get(thread.register(("return", name), 32)), dict(enumerate(places)), places[0])
        code.start("exit")
        code.emit(f"ret i64 {Status.EXITED.value}")
        return thread.finish(self.labels[self.functions[entry][1].entry])

    def _block(self, block: Block, graph: Graph, function: str) -> None:
        code, thread = self.code, self.thread

        def label(target: Block | None) -> str:
            if target is None:
                return self.labels[function]
            return self.labels[Repeat(target) if (block, target) in graph.back_edges else target]

        self._count(block)
        for instruction, thread.names in block.instructions:
            opcode = decode(instruction.opcode)
            guard = thread.read(instruction.guard, "pred") if instruction.guard else None
            if opcode.base == "brx":
                if guard:
                    code.jump_if(~guard, label(block.following))
                targets = [label(target) for target in block.targets]
                code.switch(thread.read(instruction.operands[0], "u32"), dict(enumerate(targets)), targets[0])
                return
            if opcode.base in ("bra", "ret", "exit"):
                target = "exit" if opcode.base == "exit" else label(next(iter(block.targets), None))
                if guard:
                    code.branch(guard, target, label(block.following))
                else:
                    code.jump(target)
                return
            with code.when(guard) if guard else nullcontext():
                self._instruction(instruction, opcode)
        code.jump(label(block.following))

    def _count(self, block: Block) -> None:
        opcodes = [decode(instruction.opcode) for instruction, _ in block.instructions]
        if opcodes and self.thread.counting == Counting.SAMPLES:
            self.thread.tally([opcode.text for opcode in opcodes])
        if opcodes:
            self.thread.count("instructions", len(opcodes))
        if self.thread.counting and (packed := sum(map(_is_half2, opcodes))):
            self.thread.count("half2_instructions", packed)

    def _instruction(self, instruction: Instruction, opcode: Opcode) -> None:
        if opcode.base == "call":
            self._call(*_call_parts(instruction))
            return
        try:
            _EFFECTS.get(opcode.base, _computation)(self.thread, opcode, *instruction.operands)
        except (TypeError, ValueError, IndexError) as error:  # Its operands are not those that we know.
            raise opcode.unsupported() from error

    def _call(self, results: tuple[Operand, ...], name: str, arguments: tuple[Operand, ...]) -> None:
        code, thread = self.code, self.thread
        if name not in self.functions:
            self._system_call([*map(self._parameter, results)], name, [*map(self._parameter, arguments)])
            return
        callee, graph = self.functions[name]
        for formal, actual in zip(callee.parameters, arguments, strict=True):
            self._copy(formal, self._parameter(actual))
        thread.set(thread.register(("return", name), 32), code.constant("i32", len(self.returns[name])))
        code.jump(self.labels[graph.entry])
        self.returns[name].append(code.new_label())
        code.start(self.returns[name][-1])
        for formal, actual in zip(callee.results, results, strict=False):
            self._copy(self._parameter(actual), formal)

    def _system_call(self, results: list[Variable], name: str, arguments: list[Variable]) -> None:
        thread = self.thread

        def argument(index: int, type: str = "i64") -> Value:
            return thread.host_pointer(arguments[index]).load(type)

        if name == "__assertfail":
            fail(thread.context, Fault.ASSERTION, argument(0), argument(2, "i32").resize(64))
        elif name == "vprintf":
            printer = setting(thread.context, "printer", "ptr")
            count = self.code.value("i32", f"call i32 {printer.text}({argument(0)}, {argument(1)})")
            for result in results:
                thread.host_pointer(result).store(count)
        else:
            raise DeviceError(f"the PTX calls {name}, which neither it nor the CPU device defines")

    def _parameter(self, operand: Operand) -> Variable:
        found = self.thread.resolve(operand.text) if isinstance(operand, Name) else None
        if not isinstance(found, Variable):
            raise DeviceError("the CPU device supports only .param variables as a call's arguments")
        return found

    def _copy(self, target: Variable, source: Variable) -> None:
        size = self.code.constant("i64", min(target.size, source.size))
        pointers = self.thread.host_pointer(target), self.thread.host_pointer(source)
        self.code.external("llvm.memcpy.p0.p0.i64", "void", *pointers, size, self.code.constant("i1", 0))


def _is_half2(opcode: Opcode) -> bool:
    return opcode.base != "cvt" and ("f16x2" in opcode.types or "bf16x2" in opcode.types)
