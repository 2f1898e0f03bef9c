"""When the packed entry may be launched: as generated C++, and as the same test in Python."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from halfconv.analysis.accesses import element_bytes
from halfconv.analysis.evaluation import at_launch
from halfconv.analysis.formats import LIMITS
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.analysis.pressure import is_light
from halfconv.analysis.relations import Dim3
from halfconv.emit.geometry import GeometryText
from halfconv.emit.layout import wrapped
from halfconv.emit.statements import Printer
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import find
from halfconv.ir.types import HALF, Scalar, bits_of, innermost, is_enumeration
from halfconv.passes.clamping import MOST_CLAMPED, Clamped
from halfconv.passes.coordinates import Shrunk
from halfconv.passes.jamming import Jammed
from halfconv.passes.memory.geometry import MOST_THREADS, Extent, Geometry, wide
from halfconv.passes.memory.readonly import CONSTANT_BYTES, written_by
from halfconv.passes.pipeline import Entries
from halfconv.plan import Plan

MOST_IN_BLOCK, ALWAYS_FITS = 1024, 256  # So many threads have registers enough, however many each takes.


@dataclass(frozen=True)
class Launcher:
    width: int
    block_multiple: int  # Of `block.x`. With 1, only the threads along x need be a multiple of the width.
    shrinks: Shrunk
    least_threads: int
    aligned: tuple[Symbol, ...]
    multiples: tuple[ir.Literal, ...]  # Macros that rows are aligned by. They hold in this build.
    guards: tuple[Expr, ...]
    divisors: tuple[Symbol, ...]  # Parameters that must be multiples of the width.
    geometry: Geometry | None = None  # It says the whole of the launch, and `shrinks` is "nothing".
    constants: tuple[Symbol, ...] = ()  # Each must be small, and share no byte with any of `written`.
    written: tuple[Symbol, ...] = ()
    bound: Expr | None = None  # Of the entry's one guard. It must be positive.
    takes_any_block: bool = False  # Whether the entry is built with few enough registers for every block.
    is_peeled: bool = False  # Whether each row takes one more packed thread.
    packs: int = 1  # That a thread takes.
    least_for_packs: int = 0  # Fewer threads than this take one pack each, if they are packed at all.
    lowered: Symbol | None = None  # The bound, if it is a parameter that tells the entry of the threads too.

    @property
    def most_threads(self) -> int:
        return MOST_CLAMPED if self.bound else MOST_THREADS

    @property
    def least_block(self) -> int:
        """A shrunk block should still fill a warp."""
        return ir.WARP * self.width if self.shrinks == "block" and self.least_threads else 0

    def alignment(self, buffer: Symbol) -> int:
        """In bytes, for one of `aligned`."""
        return min(16, self.width * bits_of(innermost(buffer.type)) // 8)

    def accepts(
        self, grid: Dim3, block: Dim3, arguments: Mapping[str, float], any_size: bool = False
    ) -> bool:
        """`arguments` has each scalar's value, and each pointer's address. Registers are not looked at."""
        geometry = self.geometry and (self.geometry if any_size else self.geometry.when_it_gains)
        if geometry and not _suits(geometry, grid, block, arguments):
            return False
        if not all(_is_constant(buffer, self.written, arguments) for buffer in self.constants):
            return False
        threads = grid[0] * block[0]
        enough = any_size or (
            prod(grid) * prod(block) >= self.least_threads and prod(block) >= self.least_block
        )
        if self.bound and not _is_positive(self.bound, arguments):
            return False
        whole = bool(self.bound) or threads % self.width == 0
        whole = whole and block[0] % self.block_multiple == 0 and threads <= self.most_threads
        whole = (whole or self.shrinks == "nothing") and all(
            arguments[divisor.name] % self.width == 0 for divisor in self.divisors
        )
        aligned = all(arguments[buffer.name] % self.alignment(buffer) == 0 for buffer in self.aligned)
        return enough and whole and aligned and all(_fits(guard, arguments) for guard in self.guards)

    def packed(
        self, grid: Dim3, block: Dim3, arguments: Mapping[str, float]
    ) -> tuple[Dim3, Dim3, tuple[int, ...]]:
        """The packed entry's grid and block, and the unsigned arguments that it adds."""
        if self.geometry:
            return self.geometry.launch(grid, block, arguments)
        if self.shrinks == "nothing":
            return grid, block, ()
        if self.shrinks == "block":
            return grid, (block[0] // self.width, block[1], block[2]), ()
        threads = grid[0] * block[0]
        added = () if self.lowered else (threads,)
        share = self.width * (1 if self.least_threads <= threads < self.least_for_packs else self.packs)
        return ((grid[0] + share - (not self.is_peeled)) // share, grid[1], grid[2]), block, added


class Choice(NamedTuple):
    """An entry that a launcher prefers to the scalar one."""

    name: str
    launcher: Launcher


def launcher_for(plan: Plan, entries: Entries) -> Launcher:
    packed = entries.packed
    assert packed
    # A mapped entry has symbols of its own for the buffers that it marks `restrict`.
    names = {one.name for one in packed.premises if isinstance(one, Symbol)}
    aligned = tuple(buffer for buffer in entries.scalar.buffers if buffer.name in names)
    macros = sorted((one for one in packed.premises if isinstance(one, ir.Literal)), key=repr)
    divisors = tuple(symbol for symbol in entries.scalar.parameters if symbol.name in plan.multiples)
    written = written_by(entries.scalar) if plan.constants else set()
    return Launcher(
        plan.width,
        packed.block_multiple,
        packed.shrinks,
        plan.least_threads,
        aligned,
        tuple(macros),
        entries.guards,
        divisors,
        packed.mapped.geometry if packed.mapped else None,
        tuple(buffer for buffer in entries.scalar.buffers if buffer.name in plan.constants),
        tuple(buffer for buffer in entries.scalar.buffers if buffer in written),
        packed.bound if isinstance(packed, Clamped) else None,
        plan.language == "cuda" and packed.shrinks != "nothing" and is_light(packed.function),
        packed.is_peeled,
        packed.packs if isinstance(packed, Jammed) else 1,
        packed.packs * plan.least_threads if isinstance(packed, Jammed) and packed.may_idle else 0,
        packed.lowered if isinstance(packed, Clamped) else None,
    )


def size_key(name: str) -> str:
    """Where a launch's arguments have the bytes of that buffer, if they are known."""
    return f"sizeof {name}"


def _is_constant(buffer: Symbol, written: Sequence[Symbol], arguments: Mapping[str, float]) -> bool:
    starts = ((arguments[one.name], arguments.get(size_key(one.name), 0)) for one in (buffer, *written))
    (start, size), *others = starts
    return size <= CONSTANT_BYTES and all(start + size <= at or at + count <= start for at, count in others)


def _suits(geometry: Geometry, grid: Dim3, block: Dim3, arguments: Mapping[str, float]) -> bool:
    def bytes_of(extent: Extent) -> range:
        size, start = element_bytes(extent.buffer.type), int(arguments[extent.buffer.name])
        return range(
            *(start + size * at_launch(end, grid, block, arguments) for end in (extent.first, extent.end))
        )

    def coincide(one: Extent, other: Extent) -> bool:
        return one.may_coincide and arguments[one.buffer.name] == arguments[other.buffer.name]

    pairs = (map(bytes_of, pair) for pair in geometry.apart if not coincide(*pair))
    return all(at_launch(test, grid, block, arguments) for test in geometry.tests) and all(
        one.stop <= other.start or other.stop <= one.start for one, other in pairs
    )


def _is_positive(bound: Expr, arguments: Mapping[str, float]) -> bool:
    """And worked out with no overflow, so that Python and C++ agree on it."""
    values = [(one.type, at_launch(one, (1, 1, 1), (1, 1, 1), arguments)) for one in find(bound, Expr)]
    limits = ((*type_.limits, value) for type_, value in values if isinstance(type_, Scalar))
    return values[0][1] > 0 and all(least <= value <= greatest for least, greatest, value in limits)


def _fits(guard: Expr, arguments: Mapping[str, float]) -> bool:
    try:
        magnitude: float = abs(at_launch(guard, (1, 1, 1), (1, 1, 1), arguments))
    except ZeroDivisionError:
        return False
    return magnitude == 0 or LIMITS[HALF].least <= magnitude <= LIMITS[HALF].greatest


def prototype_text(head: str, types: Sequence[str]) -> str:
    """Its parameters have no names, which a macro could replace."""
    return "\n".join(wrapped(f"{head}({', '.join(['dim3', 'dim3', 'size_t', 'cudaStream_t', *types])});"))


def launcher_text(head: str, printer: Printer, scalar: str, choices: Sequence[tuple[Choice, str]]) -> str:
    """`printer` is a fresh one for the scalar entry, whose parameters the launcher shares.

    Names come with any template arguments, and each choice with its address, as its name may be ambiguous.
    """
    grid, block, shared, stream, threads, least = map(
        printer.fresh, ("grid", "block", "shared", "stream", "threads", "least_threads")
    )
    geometry = f"dim3 {grid}, dim3 {block}, size_t {shared}, cudaStream_t {stream}"
    arguments = [printer.name_of(symbol) for symbol in printer.signature]
    one, two = printer.indent, printer.indent * 2

    def launch(
        entry: str,
        *more: str,
        shape: tuple[str, ...] = (grid, block, shared),
        given: Sequence[str] = arguments,
    ) -> str:
        return f"{entry}<<<{', '.join(shape)}, {stream}>>>({', '.join([*given, *more])});"

    declarations, branches = list[str](), list[str]()
    for (name, launcher), address in choices:
        width = launcher.width
        if launcher.geometry:
            text = GeometryText(launcher.geometry.when_it_gains, printer, grid, block)
            declarations += text.declarations
            tests = [*text.tests(), *_premises(launcher, printer)]
            statements = [*text.choices, launch(name, *text.arguments(), shape=(*text.shape(), "0"))]
        else:
            if launcher.shrinks != "nothing":
                declarations.append(f"const size_t {threads} = size_t({grid}.x) * {block}.x;")
            if launcher.least_threads:
                why = "Once packed, fewer would leave a GPU idle."
                declarations.append(f"const size_t {least} = {launcher.least_threads};  // {why}")
            tests = [*size_tests(launcher, grid, block, threads, least), *_premises(launcher, printer)]
            tests += _register_tests(launcher, printer, block, address)
            shrunk = launch(name, f"unsigned({threads})")
            if lowered := launcher.lowered:
                n, cast = printer.name_of(lowered), printer.expressions.type(lowered.type)
                lesser = f"size_t({n}) < {threads} ? {n} : static_cast<{cast}>({threads})"
                shrunk = launch(name, given=[lesser if one == n else one for one in arguments])
            statements = {
                "grid": [
                    f"{grid}.x = {_shrunk_grid(launcher, grid, threads, least)};",
                    shrunk,
                ],
                "block": [f"{block}.x /= {width};", launch(name)],
                "nothing": [launch(name)],
            }[launcher.shrinks]
        branches.append(f"{one}{'} else ' * bool(branches)}if ({' && '.join(tests)}) {{")
        branches += [two + line for line in statements]
    last = [f"{one}}} else {{", two + launch(scalar), f"{one}}}"] if branches else [one + launch(scalar)]
    opening = wrapped(f"{head}({', '.join([geometry, *printer.parameters])}) {{")
    rest = (part for line in (*branches, *last) for part in wrapped(line))
    return "\n".join([*opening, *(one + line for line in declarations), *rest, "}"])


def _shrunk_grid(launcher: Launcher, grid: str, threads: str, least: str) -> str:
    shares = launcher.width, launcher.width * launcher.packs
    one, all_packs = (f"({grid}.x + {share - (not launcher.is_peeled)}) / {share}" for share in shares)
    is_small = f"{threads} >= {least} && {threads} < {launcher.packs} * {least}"
    return f"{is_small} ? {one} : {all_packs}" if launcher.least_for_packs else all_packs


def _register_tests(launcher: Launcher, printer: Printer, block: str, entry: str) -> Iterator[str]:
    width = launcher.width
    if launcher.takes_any_block:
        return
    if launcher.shrinks != "block" or MOST_IN_BLOCK // width > ALWAYS_FITS:
        printer.expressions.helpers.add("takes_block")
        shrunk = f"dim3({block}.x / {width}, {block}.y, {block}.z)" if launcher.shrinks == "block" else block
        yield f"halfconv::takes_block({entry}, {shrunk})"


def size_tests(launcher: Launcher, grid: str, block: str, threads: str, least: str = "") -> Iterator[str]:
    """As C, where `threads` names the count along x, and `least` may name `Launcher.least_threads`."""
    if launcher.shrinks != "nothing":
        multiple = launcher.block_multiple
        if multiple > 1 or not launcher.bound:
            yield f"{block}.x % {multiple} == 0" if multiple > 1 else f"{threads} % {launcher.width} == 0"
        yield f"{threads} <= {launcher.most_threads:#x}"
    if launcher.least_threads:
        yield f"{threads} * {grid}.y * {block}.y * {grid}.z * {block}.z >= {least or launcher.least_threads}"
    if launcher.least_block:
        yield f"{block}.x * {block}.y * {block}.z >= {launcher.least_block}"


def _premises(launcher: Launcher, printer: Printer) -> Iterator[str]:
    """What an entry takes for granted of its arguments."""
    width, expressions = launcher.width, printer.expressions
    for value in (*launcher.multiples, *map(ir.read, launcher.divisors)):
        count = wide(value) if is_enumeration(value.type) else value
        yield f"{expressions.text(ir.binary('%', count, ir.number(width)))} == 0"
    if launcher.bound:
        yield expressions.text(ir.binary(">", launcher.bound, ir.number(0)))
    for buffer in launcher.aligned:
        if launcher.alignment(buffer) == ACCESS_BYTES:  # Enough whatever a typedef makes of its elements.
            yield f"size_t({buffer.name}) % {ACCESS_BYTES} == 0"
        else:
            expressions.helpers.add("aligned")
            yield f"halfconv::aligned<{width}>({buffer.name})"
    yield from (f"halfconv::fits({expressions.text(guard)})" for guard in launcher.guards)
