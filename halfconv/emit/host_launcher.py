"""A kernel's launcher for an OpenCL host, in C."""

import re
from collections.abc import Iterator
from dataclasses import replace

from halfconv.analysis.accesses import element_bytes
from halfconv.analysis.evaluation import at_launch
from halfconv.diagnostics import listed
from halfconv.emit.expressions import CONDITIONAL, PREFIX, ExpressionPrinter
from halfconv.emit.geometry import LaunchNames
from halfconv.emit.kernel import Emitted, launcher_name
from halfconv.emit.launcher import Launcher, size_tests
from halfconv.emit.layout import comment, wrapped
from halfconv.frontend.parameters import leaves
from halfconv.frontend.program import Kernel
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Function, Symbol, coordinate
from halfconv.ir.traverse import contains, declared, meets, rewrite, rewrite_body
from halfconv.ir.types import HALF, INT, Array, Pointer, Scalar, Type, innermost
from halfconv.passes.memory.geometry import Extent, Geometry, threads_along
from halfconv.passes.memory.positions import position_along
from halfconv.passes.memory.readonly import CONSTANT_BYTES

_GEOMETRY = (
    "cl_command_queue queue, cl_program program, cl_uint work_dim, const size_t *offset, "
    "const size_t *global_size, const size_t *local_size"
)
_EVENTS = "cl_uint event_count, const cl_event *wait_list, cl_event *event"
_NAMES = LaunchNames(
    {threads_along(axis): f"threads_{axis}" for axis in "xyz"}, {"gridDim": "grid", "blockDim": "block"}
)
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_HANDLES = {
    r"\b(image[123]d\w*_t|pipe)\b": "cl_mem",
    r"\bsampler_t\b": "cl_sampler",
    r"\bqueue_t\b": "cl_command_queue",
}
_VECTOR = re.compile(r"(u?(char|short|int|long)|float|double|half)(2|3|4|8|16)")


class HostLauncher:
    """Its parameters are `arg_NAME`: a host may have a macro `N`, and C++ has keywords that OpenCL lacks."""

    def __init__(self, kernel: Kernel, emitted: Emitted) -> None:
        self.kernel, self.emitted = kernel, emitted
        before = {symbol.name: innermost(symbol.type) for symbol in kernel.inputs}
        self.narrowed = {
            symbol.name: (before[symbol.name], stored)
            for symbol in emitted.inputs
            if isinstance(symbol.type, Pointer)
            and isinstance(stored := innermost(symbol.type), Scalar)
            and stored != before[symbol.name]
        }
        self._members: dict[str, str] = {}  # The statements that copy those that a test reads.
        self._printer = ExpressionPrinter(lambda symbol: symbol.name, set(), HALF)

    def text(self) -> str:
        emitted, parameters = self.emitted, self.kernel.parameters
        declared, passed = zip(*map(self._parameter, parameters), strict=True) if parameters else ((), ())
        launcher = emitted.launcher
        packed = list(self._packed(launcher)) if launcher else []
        added = range(len(self._added(launcher)) if launcher else 0)
        arguments = [*passed, *(f"{{sizeof(cl_uint), &added[{index}]}}" for index in added)]
        body = [
            *[f"cl_uint added[{len(added)}];"] * bool(added),
            f"const halfconv_argument arguments[] = {{{', '.join(arguments) or '{0, NULL}'}}};",
            "const halfconv_call call = {queue, program, arguments, event_count, wait_list, event};",
            *"".join(self._members.values()).splitlines(),
            *packed,
            f'return halfconv_enqueue(&call, "{emitted.scalar_name}", {len(parameters)}, work_dim, offset, '
            "global_size, local_size);",
        ]
        signature = ", ".join([_GEOMETRY, *declared, _EVENTS])
        head = f"static inline cl_int {launcher_name(self.kernel)}({signature}) {{"
        lines = [head, *(f"  {line}" for line in body), "}"]
        return "\n".join([comment(self._purpose()), *(part for line in lines for part in wrapped(line))])

    def _purpose(self) -> str:
        formats = {stored.name for _, stored in self.narrowed.values()}
        notes = [
            f"Stands for setting the arguments of {self.kernel.name}, and enqueuing it.",
            f"It takes {listed(list(self.narrowed))} in {min(formats)}."
            if formats
            else "No buffer is narrowed.",
        ]
        for symbol in self.kernel.parameters:
            if symbol.space == "shared":
                notes.append(f"arg_{symbol.name} is the original's size of local memory, in bytes.")
            elif self._is_by_address(symbol):
                notes.append(f"arg_{symbol.name} points to the {self._size_of(symbol)} bytes of that struct.")
        return " ".join(notes)

    def _parameter(self, symbol: Symbol) -> tuple[str, str]:
        """Its declaration, and what clSetKernelArg is given."""
        name = self._name(symbol)
        if symbol.space == "shared":
            return f"size_t {name}", f"{{{name}, NULL}}"
        if symbol.name in self.narrowed:
            return (
                f"halfconv_{self.narrowed[symbol.name][1].name}_mem {name}",
                f"{{sizeof(cl_mem), &{name}.mem}}",
            )
        if self._is_by_address(symbol):
            return f"const void *{name}", f"{{{self._size_of(symbol)}, {name}}}"
        return f"{_host_type(symbol.type)} {name}", f"{{sizeof {name}, &{name}}}"

    def _name(self, symbol: Symbol) -> str:
        return f"arg_{symbol.name or self.kernel.parameters.index(symbol)}"

    def _is_by_address(self, symbol: Symbol) -> bool:
        """The host has its own definition of a struct, which this header cannot name."""
        return _host_type(symbol.type) is None

    def _size_of(self, symbol: Symbol) -> int:
        return self.kernel.cursor.arguments[self.kernel.parameters.index(symbol)].size

    def _added(self, launcher: Launcher) -> list[str]:
        if launcher.geometry:
            return [f"(cl_uint){self._value(one, is_operand=True)}" for one in launcher.geometry.arguments]
        return ["(cl_uint)threads_x"] * (launcher.shrinks == "grid")

    def _packed(self, launcher: Launcher) -> Iterator[str]:
        """What `Launcher.accepts` and `Launcher.packed` do."""
        width, geometry, added = launcher.width, launcher.geometry, self._added(launcher)
        assert self.kernel.function
        multiple = launcher.block_multiple * _suits_any_group(self.kernel.function)
        steps = [f"added[{index}] = {value};" for index, value in enumerate(added)]
        shape = "work_dim, grid, block"
        if geometry:
            sizes = ", ".join(map(self._value, geometry.grid))
            steps.append(f"const halfconv_dim3 groups = {{{sizes}}};")
            steps.append(f"const halfconv_dim3 group = {{{', '.join(map(str, geometry.block))}}};")
            shape = "3, groups, group"
        elif launcher.shrinks == "grid":
            steps.append(f"grid.x = (grid.x + {width - 1}) / {width};")
        elif launcher.shrinks == "block":
            steps.append(f"block.x /= {width};")
        count = len(self.kernel.parameters) + len(added)
        attempt = f'halfconv_try_packed(&call, "{self.emitted.packed_name}", {count}, {shape})'
        steps.append(f"if ({attempt}) return CL_SUCCESS;")
        tests = ["is_whole", *self._tests(launcher)]
        yield "halfconv_dim3 grid = {1, 1, 1}, block = {1, 1, 1};"
        yield (
            "const cl_bool is_whole = "
            f"halfconv_split(work_dim, offset, global_size, local_size, {multiple}, &grid, &block);"
        )
        for name in sorted(set(re.findall(r"\bthreads_[xyz]\b", " ".join([*tests, *steps])))):
            yield f"const long long {name} = grid.{name[-1]} * block.{name[-1]};"
        yield f"if ({' && '.join(tests)}) {{"
        yield from (f"  {step}" for step in steps)
        yield "}"

    def _tests(self, launcher: Launcher) -> Iterator[str]:
        assert self.kernel.function
        for axis, size in zip("xyz", self.kernel.function.required_block, strict=False):
            yield f"block.{axis} == {size}"
        yield from size_tests(launcher, "grid", "block", "threads_x")
        for divisor in launcher.divisors:
            yield f"{self._value(ir.read(divisor))} % {launcher.width} == 0"
        if launcher.geometry:
            yield from self._geometry_tests(launcher.geometry)
        for buffer in launcher.aligned:
            yield f"halfconv_aligned({self._memory(buffer)}, {launcher.alignment(buffer)})"
        for buffer in launcher.constants:
            yield f"halfconv_size_of({self._memory(buffer)}) <= {CONSTANT_BYTES}"
            for other in launcher.written:
                yield f"halfconv_are_separate({self._memory(buffer)}, {self._memory(other)})"
        yield from (f"halfconv_fits({self._value(guard)})" for guard in launcher.guards)

    def _geometry_tests(self, geometry: Geometry) -> Iterator[str]:
        for test in geometry.tests:
            if contains(test, ir.Read, ir.Coordinate) or not at_launch(test, (1, 1, 1), (1, 1, 1), {}):
                yield self._value(test, is_operand=_is_loose(test))
        for pair in geometry.apart:
            yield f"halfconv_apart({', '.join(map(self._range, pair))})"

    def _range(self, extent: Extent) -> str:
        buffer, ends = extent.buffer, f"{self._value(extent.first)}, {self._value(extent.end)}"
        return f"halfconv_range_of({self._memory(buffer)}, {element_bytes(buffer.type)}, {ends})"

    def _memory(self, buffer: Symbol) -> str:
        return f"arg_{buffer.name}{'.mem' * (buffer.name in self.narrowed)}"

    def _value(self, expr: Expr, is_operand: bool = False) -> str:
        spelt, _ = _NAMES.spelt(rewrite(expr, self._on_host))
        return self._printer.text(spelt, PREFIX if is_operand else CONDITIONAL)

    def _on_host(self, expr: Expr) -> Expr:
        """The host lacks the kernel's macros and names for types, and may warn of a missing cast."""
        type_ = _c_type(expr.type)
        match expr:
            case ir.Literal(value):
                return ir.number(value, type_)
            case ir.Read(symbol):
                return ir.read(Symbol(self._variable(symbol), type_))
            case ir.Convert(operand):
                return ir.Convert(operand, cast=type_.name, type=type_)
            case ir.Binary("<<" | ">>" | "&" | "|" | "^" as op, left, right):
                left, right = (replace(side, parenthesised=True) for side in (left, right))
                return ir.Binary(op, left, right, type=type_, parenthesised=True)
        return replace(expr, type=type_, macro=None)

    def _variable(self, symbol: Symbol) -> str:
        whole, _, path = symbol.name.partition(".")
        if not path:
            return f"arg_{whole}"
        if symbol.name not in self._members:
            (parameter,) = (one for one in self.kernel.parameters if one.name == whole)
            start = f"(const char *){'&' * (not self._is_by_address(parameter))}arg_{whole}"
            (offset,) = (leaf.offset for leaf in leaves(self.kernel.records[parameter]) if leaf.path == path)
            name = f"member{len(self._members)}"
            self._members[symbol.name] = (
                f"{_host_type(symbol.type)} {name};  // {symbol.name}\n"
                f"memcpy(&{name}, {start} + {offset}, sizeof {name});\n"
            )
        return f"member{list(self._members).index(symbol.name)}"


def _suits_any_group(function: Function) -> bool:
    """Whether it asks only for global ids and sizes, so that the launcher may choose the work-group."""
    sizes = (ir.binary("*", coordinate("gridDim", axis), coordinate("blockDim", axis)) for axis in "xyz")
    wholes = (*sizes, *map(position_along, "xyz"))
    rest = rewrite_body(function.body, lambda node: ir.number(0) if node in wholes else node)
    shares = any(one.space == "shared" for one in (*function.parameters, *declared(rest)))
    return not (function.required_block or shares or meets(rest) or contains(rest, ir.Coordinate))


def _is_loose(test: Expr) -> bool:
    """Whether it needs brackets beside `&&`."""
    return isinstance(test, ir.Select) or getattr(test, "op", None) == "||"


def _host_type(type_: Type) -> str | None:
    """None for a struct."""
    if isinstance(type_, Pointer):
        return "cl_mem"
    if isinstance(type_, Scalar):
        return (
            f"cl_{type_.name}"
            if type_.kind == "float"
            else f"cl_{'u' * (type_.kind != 'signed')}{_INTEGERS[type_.bits]}"
        )
    name = type_.vector.name if isinstance(type_, Array) and type_.vector else getattr(type_, "name", "")
    if _VECTOR.fullmatch(name):
        return f"cl_{name}"
    return next((handle for pattern, handle in _HANDLES.items() if re.search(pattern, name)), None)


def _c_type(type_: Type) -> Scalar:
    """OpenCL's `long` has 64 bits everywhere, and C99 has no `true`."""
    assert isinstance(type_, Scalar)
    if type_.kind == "float":
        return type_
    if type_.kind == "bool":
        return INT
    name = {8: "char", 16: "short", 32: "", 64: "long long"}[type_.bits]
    if type_.kind == "unsigned":
        return replace(type_, name=f"unsigned {name}".strip())
    return replace(type_, name={8: "signed char", 32: "int"}.get(type_.bits, name))
