"""Gives each thread of a stencil one pack of each of several rows, so that every element is loaded once.

    if (inside) b[y * w + x] =             const auto a_loaded = load_window<-1, 9, 2>(a, own, -w, 1);
      a[(y - 1) * w + x] +         ->      for (skew = -3; skew <= 4; ++skew) if (skew == own.row_skew) {
      a[y * w + x + 1];                      const auto a_window = with_sides(a_loaded, own, ...);
                                             for (line = 0; line < 8; ++line) b_strip[line] =
                                               pack_at(a_window, line, -skew) +
                                               pack_at(a_window, line + 1, 1);
                                           }
                                           store_strip(b, own, b_strip);

Rows above and below come from registers, and side neighbours by shuffle. The array is taken as lines of whole
packs, `skew` shorter than its rows. So every access is aligned at any length, and a neighbour is a constant
shift once the loop over `skew` is unrolled. Every lane computes, and only elements of the box are stored. No
load goes beyond the first or the last element that the original reads. No operation changes, and so no bit.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

from halfconv.analysis.cost import Cost, cost_of
from halfconv.analysis.evaluation import at_launch
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.analysis.polynomial import Polynomial, variable_atom
from halfconv.analysis.relations import SECTOR_BYTES, Setting
from halfconv.analysis.shares import Share
from halfconv.analysis.streams import Transfer, transfers_in, written_out
from halfconv.analysis.traffic.instructions import instructions_in
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol, binary, number, read
from halfconv.ir.traverse import copied, find, map_bodies, map_operands, reads, walk
from halfconv.ir.types import INT, LONG, VOID, Array, Opaque, Pack, bits_of, element_of
from halfconv.models.work import Work
from halfconv.passes.broadcasts import hoisted
from halfconv.passes.memory.geometry import (
    MOST_BLOCKS,
    MOST_POSITIONS,
    WIDE,
    Declined,
    Geometry,
    Mapped,
    blocks_of,
    threads_along,
    wide,
)
from halfconv.passes.memory.positions import Positions
from halfconv.passes.memory.stencils import ONE, Stencil, Tap, stencil_of
from halfconv.passes.memory.tiles.forms import all_of
from halfconv.passes.packing import packed_statements
from halfconv.passes.versions import without_newly_unread
from halfconv.passes.widen import over_lanes
from halfconv.plan import Plan

BLOCK = 128
LEAST_THREADS = 8192  # Two warps for each multiprocessor of a large GPU.
MOST_WORDS = 100  # Of the registers that hold windows and results.
MOST_NODES = 1600  # In the rows of one strip. Each skew repeats them.
SPARE_ROWS = 64  # Surplus threads may start so far past the box.
_OWN_INSTRUCTIONS, _LINE_INSTRUCTIONS = 60, 8


@dataclass(frozen=True)
class _Window:
    """All that is read of one array."""

    taps: tuple[Tap, ...]

    @property
    def top(self) -> int:
        return min(tap.down for tap in self.taps)

    def lines(self, rows: int) -> int:
        return max(tap.down for tap in self.taps) - self.top + rows

    def reach(self, skew: int) -> int:
        return max(abs(tap.down * skew + tap.along) for tap in self.taps)

    def side(self, skews: range, width: int) -> int:
        """In words, which one access must move."""
        words = -(-max(map(self.reach, skews)) * 4 // width)
        return 4 if words == 3 else words


def strips(positions: Positions, plan: Plan) -> Mapped:
    if plan.language != "cuda":
        raise Declined("it needs the shuffles of a warp")
    return _Strips(positions, stencil_of(positions), plan).mapped()


class _Strips:
    def __init__(self, positions: Positions, stencil: Stencil, plan: Plan) -> None:
        self.positions, self.stencil, self.plan = positions, stencil, plan
        self.width = width = ACCESS_BYTES * 8 // plan.stored.bits
        self.accesses = [
            (one, stencil.taps[id(one)]) for one, _ in transfers_in(stencil.body) if id(one) in stencil.taps
        ]
        if any(bits_of(element_of(tap.buffer.type)) != plan.stored.bits for _, tap in self.accesses):
            raise Declined("its arrays differ in the size of their elements")
        arrays = defaultdict[tuple[Symbol, Polynomial], dict[Tap, None]](dict)
        for one, tap in self.accesses:
            if isinstance(one, ir.Load):
                arrays[tap.buffer, tap.origin][tap] = None
        self.windows = [_Window(tuple(taps)) for taps in arrays.values()]
        self.stores = [tap for one, tap in self.accesses if isinstance(one, ir.Store)]
        if all(len(window.taps) == 1 for window in self.windows):
            raise Declined("its threads read no element in common")
        if max(window.reach(0) for window in self.windows) > width:
            raise Declined("a neighbour lies more than a pack away")
        self.skews = range(1 - width // 2, width // 2 + 1)
        self.is_skewed = any(tap.down for _, tap in self.accesses)  # Whether the skew moves a neighbour.
        if max(window.reach(skew) for window in self.windows for skew in self.skews) > width:
            self.skews, self.is_skewed = range(1), False
        self.work = self._without_addresses({}, {})
        self.rows = self._rows()
        self.own = Symbol("own", Opaque("halfconv::strip"), const=True)

    def _rows(self) -> int:
        size = sum(1 for _ in walk(self.work))
        for rows in (8, 4, 2):
            held = sum(one.lines(rows) * (4 + one.side(self.skews, self.width)) for one in self.windows)
            if held + 4 * rows * len(self.stores) <= MOST_WORDS and rows * size <= MOST_NODES:
                return rows
        raise Declined("its rows would not fit in registers")

    def _without_addresses(
        self, taps: Mapping[Tap, Symbol], places: Mapping[Symbol, tuple[Expr, Expr]]
    ) -> Body:
        """Each load becomes its variable, and each store goes to the place that stands for its buffer."""
        stencil = self.stencil

        def expression(expr: Expr) -> Expr:
            if tap := stencil.taps.get(id(expr)):
                return read(taps.get(tap) or Symbol("tap", expr.type))
            return map_operands(expr, expression)

        def statement(stmt: Stmt) -> Stmt:
            if isinstance(stmt, ir.Store):
                buffer = stencil.taps[id(stmt)].buffer
                return ir.Store(
                    *places.get(buffer, (read(buffer), number(0))), expression(stmt.value), span=stmt.span
                )
            return map_bodies(map_operands(stmt, expression), lambda body: tuple(map(statement, body)))

        body = without_newly_unread(tuple(map(statement, stencil.body)), ())
        if any(self.positions.at[axis] in reads(body) for axis in stencil.axes):
            raise Declined("it uses its position for more than addresses")
        return body

    def mapped(self) -> Mapped:
        function, stencil, at = self.positions.function, self.stencil, self.positions.at
        box = (self.value(one) for one in (stencil.length, *stencil.rows, *stencil.columns))
        strip = ir.Helper("strip_of", (_constants(self.width, self.rows), *box), type=self.own.type)
        loaded = [Symbol(f"{one.taps[0].buffer.name}_loaded", _AUTO, const=True) for one in self.windows]
        results = {
            tap.buffer: Symbol(f"{tap.buffer.name}_strip", Array(self.pack_of(tap), self.rows))
            for tap in self.stores
        }
        stores = (
            ir.Helper("store_strip", (self.start(tap), read(self.own), read(results[tap.buffer])), type=VOID)
            for tap in self.stores
        )
        inside = all_of(stencil.guards)
        body: Body = (
            *([ir.If(ir.negation(inside), (ir.Return(),))] if stencil.guards else []),
            ir.Declare(self.own, strip),
            *(ir.Declare(symbol, self.load(one)) for symbol, one in zip(loaded, self.windows, strict=True)),
            *map(ir.Declare, results.values()),
            *self.at_each_skew(loaded, results),
            *map(ir.Evaluate, stores),
        )
        if "z" in at and at["z"] in reads(body):
            body = ir.Declare(at["z"], ir.coordinate("blockIdx", "y")), *body
        return Mapped(
            replace(function, body=body),
            self.geometry(),
            f"{self.rows} rows to a thread and their neighbours in registers",
            is_packed=True,
            aligned=tuple(dict.fromkeys(tap.buffer for _, tap in self.accesses)),
            cost=self.cost,
        )

    def pack_of(self, tap: Tap) -> Pack:
        return Pack(element_of(tap.buffer.type), self.width)

    def value(self, value: Polynomial) -> Expr:
        return self.stencil.streams.expression(value, INT)

    def start(self, tap: Tap) -> Expr:
        origin = self.stencil.streams.expression(tap.origin, LONG)
        return ir.address(read(tap.buffer), origin) if tap.origin.terms else read(tap.buffer)

    def load(self, window: _Window) -> Expr:
        ends = (choose((tap.down, tap.along) for tap in window.taps) for choose in (min, max))
        distances = (
            self.value(self.stencil.length * Polynomial.of(down) + Polynomial.of(along))
            for down, along in ends
        )
        shape = _constants(window.top, window.lines(self.rows), window.side(self.skews, self.width))
        return ir.Helper(
            "load_window", (shape, self.start(window.taps[0]), read(self.own), *distances), type=_AUTO
        )

    def at_each_skew(self, loaded: list[Symbol], results: dict[Symbol, Symbol]) -> Body:
        skew, line = Symbol("skew", INT), Symbol("line", INT)
        sides, packs, variables = list[Stmt](), list[Stmt](), dict[Tap, Symbol]()
        held: dict[Symbol, Symbol] = {}
        for window, symbol in zip(self.windows, loaded, strict=True):
            name = window.taps[0].buffer.name
            if window.side(self.skews, self.width):
                filled = ir.Helper(
                    "with_sides", (read(symbol), read(self.own), self.reach(window, skew)), type=_AUTO
                )
                sides.append(ir.Declare(symbol := Symbol(f"{name}_window", _AUTO, const=True), filled))
            for tap in window.taps:
                place = _sum(1, line, tap.down - window.top), _sum(tap.down * self.is_skewed, skew, tap.along)
                pack = Symbol(_name_of(tap), self.pack_of(tap), const=True)
                packs.append(ir.Declare(pack, ir.Helper("pack_at", (read(symbol), *place), type=pack.type)))
                variables[tap] = Symbol(pack.name, element_of(pack.type), const=True)
                held[variables[tap]] = pack
        places = {buffer: (read(strip), read(line)) for buffer, strip in results.items()}
        work = self._without_addresses(variables, places)
        work = packed_statements(replace(self.positions.function, body=work), self.plan, self.width, held)
        ahead, work = hoisted(work, {*held.values(), line})
        body = (*sides, over_lanes(line, self.rows, (*packs, *work)))
        if not self.is_skewed:
            return (*ahead, *body)
        is_it = binary(
            "==", read(skew), ir.Foreign("{0:operand}.row_skew", (read(self.own),), "none", type=INT)
        )
        loop = over_lanes(skew, self.skews.stop, (ir.If(is_it, body),))
        why = ir.Comment("// A copy for each remainder of a row's length, so that every shift is a constant.")
        return *ahead, why, replace(loop, start=(ir.Declare(skew, number(self.skews.start)),))

    def reach(self, window: _Window, skew: Symbol) -> Expr:
        """As a table by the skew, from the middle outwards."""
        result: Expr = number(max(map(window.reach, self.skews)))
        per_word = self.width // 4
        for limit in reversed(range(0, int(getattr(result, "value", 0)), per_word) if self.is_skewed else ()):
            within = [one for one in self.skews if window.reach(one) <= limit]
            if within:  # The reach is convex in the skew, so these are a run.
                low, high = (
                    binary(">=", read(skew), number(within[0])),
                    binary("<=", read(skew), number(within[-1])),
                )
                result = ir.Select(binary("&&", low, high), number(limit), result, type=INT)
        return result

    def launched(self, value: Polynomial) -> Expr:
        """As a launcher works it out."""
        positions, leaves = self.positions, self.stencil.streams.leaves
        added = positions.function.parameters[len(positions.function.parameters) - len(positions.arguments) :]
        given: dict[Expr, Expr] = dict(zip(map(read, added), positions.arguments, strict=True))
        return written_out(value, {atom: given.get(leaf, leaf) for atom, leaf in leaves.items()}, WIDE)

    def is_natural(self, value: Polynomial) -> Expr:
        gains = Polynomial.summing(term for term in value.terms if term[1] > 0)
        return binary(">=", self.launched(gains), self.launched(gains - value))

    def geometry(self) -> Geometry:
        stencil, width, positions = self.stencil, self.width, self.positions
        length, (top, bottom), (left, right) = stencil.length, stencil.rows, stencil.columns
        most = wide(MOST_POSITIONS)
        bounded = [one for one in (length, bottom, *stencil.bounded) if one.constant is None]
        naturals = [length - Polynomial.of(2 * width), top, bottom - top - ONE, left, length - right]
        naturals += [right - left - ONE, *stencil.naturals]
        tests = list(map(self.is_natural, _strictest(naturals)))
        tests += [binary("<=", self.launched(-one), most) for one in _strictest([-one for one in bounded])]
        spanned = binary("*", self.launched(bottom + Polynomial.of(SPARE_ROWS)), self.launched(length))
        tests.append(binary("<=", spanned, most))
        tests += [binary("==", wide(copied(one)), wide(int(one.value))) for one in stencil.macros]
        moving = set(map(variable_atom, positions.at.values()))
        multiples = [length] * (len(self.skews) == 1)
        for tap in stencil.taps.values():
            for monomial, coefficient in tap.origin.terms:
                fixed = tuple(atom for atom in monomial if atom not in moving)
                multiples += [Polynomial.summing([(fixed, abs(coefficient))])] * bool(coefficient % width)
        tests += [
            binary("==", binary("%", self.launched(one), wide(width)), wide(0))
            for one in dict.fromkeys(multiples)
        ]
        planes = threads_along("z") if "z" in positions.at else wide(1)
        tests.append(binary("<=", planes, wide(MOST_BLOCKS)))
        packs = binary("/", self.launched(length + Polynomial.of(width // 2 - 1)), wide(width))
        elements = self.launched((bottom - top) * length + Polynomial.of(width - 2))
        down = binary("+", binary("/", elements, binary("*", packs, wide(width * self.rows))), wide(1))
        across = binary("*", blocks_of(packs, 2), wide(2))
        grid = blocks_of(binary("*", down, across), BLOCK), planes, wide(1)
        # With fewer than half of the columns, most of what is loaded would be of no use.
        gains = [self.is_natural((right - left) * Polynomial.of(2) - length)]
        if not self.plan.keeps_bits:  # As under `--pack always`, which asks for no size.
            size = self.launched((bottom - top) * length)
            size = binary("*", size, planes) if "z" in positions.at else size
            gains.append(binary(">=", size, wide(LEAST_THREADS * width * self.rows)))
        return Geometry(
            grid, (BLOCK, 1, 1), positions.arguments, (*positions.tests, *tests), gains=tuple(gains)
        )

    def cost(self, launch: Setting) -> Cost:
        stencil, blocks, line_bytes = self.stencil, prod(launch.grid or ()), ir.WARP * ACCESS_BYTES
        length, left, right = (
            at_launch(self.value(one), (1, 1, 1), (1, 1, 1), launch.values)
            for one in (stencil.length, *stencil.columns)
        )
        # A box that is much narrower than its rows comes of a guessed size, and the launcher would refuse it.
        warps = blocks * BLOCK / ir.WARP * (1 if 2 * (right - left) > length else (right - left) / length)
        # A line that starts in the middle of a sector touches one more.
        sectors = line_bytes / SECTOR_BYTES + 0.5 * bool((length + self.width // 2 - 1) // self.width % 2)
        extent = 0, round(warps * self.rows * line_bytes)

        def share(tap: Tap, writes: bool, lines: int, more: float) -> Share:
            node: Transfer = next(
                one for one, its in self.accesses if its == tap and isinstance(one, ir.Store) == writes
            )
            requests = warps * lines
            return Share(
                node,
                tap.buffer.name,
                "global",
                writes,
                warps,
                requests,
                requests * (sectors + more),
                0,
                extent,
            )

        edges = (
            2 * ir.WARP * self.width * (self.width - 1) / length
        )  # A row's two ends are stored lane by lane.
        shares = [share(tap, True, self.rows, edges) for tap in self.stores]
        for one in self.windows:
            shares.append(
                share(one.taps[0], False, one.lines(self.rows), 2 * bool(one.side(self.skews, self.width)))
            )
        mix = defaultdict[str, float](float)
        for stmt in find(self.work, ir.Stmt):
            for kind, count in instructions_in(stmt, self.width).items():
                mix[kind] += warps * self.rows * count
        mix["instructions"] += warps * _OWN_INSTRUCTIONS + _LINE_INSTRUCTIONS * sum(
            one.requests for one in shares
        )
        return cost_of(tuple(shares), mix, Work(blocks, BLOCK, 0), self.plan.hardware)


_AUTO = Opaque("auto")


def _strictest(values: list[Polynomial]) -> list[Polynomial]:
    """Of those that differ by a constant, the least."""
    least: dict[Polynomial, int] = {}
    for value in values:
        shape = value - Polynomial.of(value.offset)
        least[shape] = min(value.offset, least.get(shape, value.offset))
    return [shape + Polynomial.of(offset) for shape, offset in least.items()]


def _constants(*values: int) -> Expr:
    """A helper's template arguments."""
    return ir.Literal(0, text=", ".join(map(str, values)), type=Opaque("constants"))


def _sum(scale: int, symbol: Symbol, offset: int) -> Expr:
    if not scale:
        return number(offset)
    term: Expr = read(symbol) if abs(scale) == 1 else binary("*", number(abs(scale)), read(symbol))
    term = ir.Unary("-", term, type=INT) if scale < 0 else term
    return binary("+" if offset > 0 else "-", term, number(abs(offset))) if offset else term


def _name_of(tap: Tap) -> str:
    moves = ((tap.down, "up", "down"), (tap.along, "left", "right"))
    words = [
        (back if steps < 0 else on) + str(abs(steps)) * (abs(steps) > 1) for steps, back, on in moves if steps
    ]
    return "_".join([tap.buffer.name, *(words or ["here"])])
