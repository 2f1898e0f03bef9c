"""Works out an expression in all the threads of a team at once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from halfconv.analysis.buffers import Buffers, is_dynamic
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Stmt, Symbol, binary, number, read
from halfconv.ir.traverse import Tree, map_operands, operands, reads, rewrite, substitution, walk
from halfconv.ir.types import Scalar, count_of, element_of, innermost, is_floating
from halfconv.passes.lifting.folds import MemberLoops, combination, updated, zero_of
from halfconv.passes.lifting.numbers import Flags, Integers, Known, Variable, known
from halfconv.passes.lifting.shares import (
    UNKNOWN,
    Own,
    Same,
    Share,
    Sources,
    State,
    Values,
    groups,
    is_absorbed,
    is_constant,
)
from halfconv.passes.lifting.teams import Team
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.tiles.forms import MOST_NODES, simplified

MOST_CELLS = 4096  # Of one shared array.
NOT_A_REDUCTION = "its threads share more than a sum, a maximum or a minimum that each reader has in full"
_REDUCED = {"plus": "+", "greater": "max", "less": "min"}


class Evaluator:
    def __init__(self, team: Team, size: int, buffers: Buffers, loops: MemberLoops) -> None:
        self.team, self.size, self.buffers, self.loops = team, size, buffers, loops
        self.everyone: Integers = np.arange(size)
        self.bits = np.array([1 << thread for thread in range(size)], object)
        self.whole = (1 << size) - 1
        self.sources, self.state = Sources(), State()
        self.serial: list[Stmt] = []  # The serial thread's statements so far.
        self.rests_on: set[ir.Literal] = set()
        self.reorders = False
        self.is_combining = False  # In a loop that is run here, and leaves no trace.
        self.pointers: dict[Symbol, tuple[Symbol, Integers]] = {}  # Into shared memory.
        self.dynamic = min(buffers.dynamic, key=lambda one: one.name, default=None)
        is_set = np.ones(size, bool)
        self.state.numbers[team.lane] = Variable(Known(self.everyone), is_set)
        self.state.values[team.lane] = self.own(Own(read(team.lane)), self.everyone)
        for symbol in (*reads(team.size), *team.restated):
            self.state.numbers[symbol] = Variable(Known(np.full(size, size)), is_set)
        for symbol in team.function.parameters:
            self.state.values[symbol] = self.same(read(symbol), self.everyone)

    def same(self, expr: Expr, threads: Integers) -> Values:
        return Values.of(self.sources.code(Same(expr)), len(threads))

    def own(self, source: Own | Share, threads: Integers) -> Values:
        return Values(np.full(len(threads), self.sources.code(source)), self.bits[threads])

    def numbers(self, expr: Expr, threads: Integers) -> Integers | None:
        """The proof comes to rest on them."""
        found = known(expr, threads, self.state.numbers)
        self.rests_on |= found.rests_on if found else set()
        return found.numbers if found else None

    def is_shared(self, pointer: Expr) -> bool:
        return any(one.space == "shared" for one in self.buffers.of(pointer))

    def cooperates(self, tree: Tree) -> bool:
        return any(
            isinstance(node, ir.Barrier | ir.Collective)
            or (isinstance(node, ir.Read) and self.is_shared(node))
            for node in walk(tree)
        )

    def global_accesses(self, tree: Tree) -> list[ir.Load | ir.Store | ir.Atomic]:
        accesses = (node for node in walk(tree) if isinstance(node, ir.Load | ir.Store | ir.Atomic))
        return [node for node in accesses if not self.is_shared(node.base)]

    def cells(self, pointer: Expr, threads: Integers) -> tuple[Symbol, Integers]:
        """The shared array that it points into, and where."""
        match pointer:
            case ir.Read(symbol) if symbol in self.pointers:
                array, places = self.pointers[symbol]
                return array, places[threads]
            case ir.Read(symbol) if symbol.space == "shared":
                array = self.dynamic if self.dynamic and is_dynamic(symbol) else symbol
                if innermost(array.type) == innermost(symbol.type):
                    return array, np.zeros(len(threads), np.int64)
            case ir.Convert(operand) if innermost(operand.type) == innermost(pointer.type):
                return self.cells(operand, threads)
            case ir.Row(base, index) | ir.Binary("+", base, index):
                array, places = self.cells(base, threads)
                if (steps := self.numbers(index, threads)) is not None:
                    return array, places + steps * count_of(element_of(base.type))
        raise Declined("it keeps more than partial results in shared memory")

    def contents(self, array: Symbol) -> Values:
        length = min(count_of(array.type) or MOST_CELLS, MOST_CELLS)
        return self.state.values.get(array) or Values.of(UNKNOWN, length)

    def value(self, expr: Expr, threads: Integers) -> Values:
        unknown = Values.of(UNKNOWN, len(threads))
        if not len(threads):
            return unknown
        match expr:
            case ir.Read(symbol) if symbol.space == "shared" or symbol in self.pointers:
                return unknown
            case ir.Read(symbol) if symbol.space in ("local", "parameter"):
                held = self.state.values.get(symbol)
                return held.at(threads) if held else unknown
            case ir.Load(base, index) if self.is_shared(base):
                array, places = self.cells(ir.Row(base, index, type=base.type), threads)
                contents = self.contents(array)
                is_inside = (places >= 0) & (places < len(contents.codes))
                return unknown.having(is_inside, contents.at(places[is_inside]))
            case ir.Select(condition, chosen, other) if self.is_decided(expr, threads):
                numbers = self.numbers(condition, threads)
                assert numbers is not None
                holds = numbers != 0
                result = unknown.having(holds, self.value(chosen, threads[holds]))
                return result.having(~holds, self.value(other, threads[~holds]))
            case ir.Collective():
                return self.exchanged(expr, threads)
        if is_constant(expr) or not operands(expr):
            return self.same(expr, threads)
        if not (form := combination(expr)):
            return self.computed(expr, [self.value(one, threads) for one in operands(expr)], threads)
        left, right = self.value(form.left, threads), self.value(form.right, threads)
        needs_numbers = form.compares and is_floating(expr.type)
        result = self.combined(form.op, left, right, needs_numbers)
        if (rest := result.codes == UNKNOWN).any():
            if form.compares:
                parts = [self.value(one, threads[rest]) for one in operands(expr)]
            else:
                parts = [left.at(rest), right.at(rest)]
            result = result.having(rest, self.computed(expr, parts, threads[rest]))
        return result

    def is_decided(self, choice: ir.Select, threads: Integers) -> bool:
        """Whether it picks among partial results by a thread's place."""
        if self.global_accesses(choice) or not known(choice.condition, threads, self.state.numbers):
            return False
        held = (self.state.values.get(symbol) for symbol in reads([choice.chosen, choice.other]))
        codes = {code for one in held if one for code in one.codes.tolist()}
        return self.cooperates(choice) or any(self.is_partial(code) for code in codes)

    def is_partial(self, code: int) -> bool:
        source = self.sources.listed[code]
        return isinstance(source, Share) or (isinstance(source, Own) and source.op is not None)

    def spelt(self, code: int, members: Values, threads: Integers) -> tuple[Expr | None, Flags]:
        """How the serial thread writes values of one source, and in which threads that is right."""
        match self.sources.listed[code]:
            case Same(expr):
                return expr, np.ones(len(threads), bool)
            case Share(symbol):
                return read(symbol), members.members == self.whole
            case Own(expr, None):
                return expr, members.members == self.bits[threads]
        return None, np.zeros(len(threads), bool)

    def computed(self, expr: Expr, parts: Sequence[Values], threads: Integers) -> Values:
        result = Values.of(UNKNOWN, len(threads))
        for codes, where in groups(*(part.codes for part in parts)):
            spelt = [self.spelt(code, part, threads) for code, part in zip(codes, parts, strict=True)]
            where = np.logical_and.reduce([where, *(is_right for _, is_right in spelt)])
            if not where.any():
                continue
            rebuilt = _with_operands(expr, [one for one, _ in spelt if one])
            if not any(isinstance(self.sources.listed[code], Own) for code in codes):
                result = result.having(where, self.same(rebuilt, threads[where]))
            elif isinstance(expr, ir.Load) and 1 < len(threads) < self.size:
                raise Declined(NOT_A_REDUCTION)  # The test that picks these threads belongs in their term.
            elif sum(1 for _ in walk(rebuilt)) <= MOST_NODES:
                result = result.having(where, self.own(Own(rebuilt), threads[where]))
        return result

    def combined(self, op: str, left: Values, right: Values, needs_numbers: bool = False) -> Values:
        """Unknown where it is not a step of a reduction. A comparison `needs_numbers` that are not NaN."""
        codes, members = np.full(len(left.codes), UNKNOWN), left.members | right.members
        for (one, other), where in groups(left.codes, right.codes):
            code = self.step(op, one, other, needs_numbers)
            if op == "+":
                where = where & ((left.members & right.members) == 0)
            codes[where] = code
        for (code,), where in groups(codes):
            source = self.sources.listed[code]
            if isinstance(source, Own) and source.op and (members[where] == self.whole).any():
                total = Symbol("sum" if op == "+" else f"{op}imum", source.expr.type)
                start, loop = self.gathering(total, op, source.expr)
                self.serial += ir.Declare(total, start), loop
                codes[where] = self.sources.code(Share(total, op))
                self.state.recode({code: self.sources.code(Share(total, op))}, self.sources)
        return Values(codes, np.where(codes == UNKNOWN, 0, members))

    def step(self, op: str, left: int, right: int, needs_numbers: bool) -> int:
        one, other = self.sources.listed[left], self.sources.listed[right]
        for constant, source, code in ((one, other, right), (other, one, left)):
            takes = self.is_combining or self.is_partial(code) or left == right
            is_fixed = isinstance(constant, Same) and is_constant(constant.expr)
            if takes and isinstance(constant, Same) and is_fixed and is_absorbed(constant.expr, source, op):
                return code
        if isinstance(one, Share) and one == other and one.op == op:
            self.reorders |= needs_numbers  # Zeros of either sign compare equal.
            return UNKNOWN if needs_numbers and not one.start else left
        if isinstance(one, Own) and isinstance(other, Own) and one.expr == other.expr and not needs_numbers:
            return self.sources.code(Own(one.expr, op)) if {one.op, other.op} <= {None, op} else UNKNOWN
        return UNKNOWN

    def gathering(self, total: Symbol, op: str, term: Expr) -> tuple[Expr, Stmt]:
        """A first value for `total`, and a loop that puts each thread's term into it."""
        self.reorders |= op == "+" and is_floating(total.type)
        last = simplified(binary("-", self.team.size, number(1, self.team.size.type)))
        start = zero_of(total) if op == "+" else rewrite(term, substitution({self.team.lane: last}))
        return start, self.loops.over([updated(total, op, term)])

    def reduced(self, op: str, values: Values, needs_numbers: bool = False) -> Values:
        """All of them in one."""
        while (count := len(values.codes)) > 1:
            half = np.arange(count // 2)
            pairs = self.combined(op, values.at(half), values.at(count - 1 - half), needs_numbers)
            values = values.at(np.arange(count - count // 2)).having(half, pairs)
        return values

    def exchanged(self, call: ir.Collective, threads: Integers) -> Values:
        unknown, widths = Values.of(UNKNOWN, len(threads)), self.numbers(call.width, threads)
        if call.op in (*ir.VOTES, "sync") or widths is None or len(set(widths.tolist())) > 1:
            return unknown
        if (width := int(widths[0])) not in (2, 4, 8, 16, 32):
            return unknown
        given = Values.of(UNKNOWN, self.size).having(threads, self.value(call.arguments[0], threads))
        if call.op in _REDUCED:
            if width > self.size:
                return unknown
            needs_numbers = call.op != "plus" and is_floating(call.type)
            for gap in (1 << power for power in range(width.bit_length() - 1)):
                given = self.combined(_REDUCED[call.op], given, given.at(self.everyone ^ gap), needs_numbers)
            return given.at(threads)
        selectors = self.numbers(call.arguments[1], threads)
        if selectors is None or selectors.min() < 0 or selectors.max() >= ir.WARP:
            return unknown
        places = _shuffled(call.op, threads, selectors, width, width > self.size)
        is_sure = (places >= 0) & (places < self.size)
        if isinstance(call.members.type, Scalar):
            masks = self.numbers(call.members, threads)
            if masks is None or (self.size < ir.WARP and (masks != 0xFFFFFFFF).any()):
                return unknown
            is_sure &= (masks >> places % ir.WARP & masks >> threads % ir.WARP & 1) != 0
        return unknown.having(is_sure, given.at(places[is_sure]))

    def single(self, values: Values, threads: Integers) -> Same | Own | None:
        """One expression for all of them."""
        found = set[Same | Own]()
        for (code,), where in groups(values.codes):
            expr, is_right = self.spelt(code, values, threads)
            if expr is None or not is_right[where].all():
                return None
            found.add(Own(expr) if isinstance(self.sources.listed[code], Own) else Same(expr))
        return found.pop() if len(found) == 1 else None

    def source(self, expr: Expr, threads: Integers) -> Same | Own | None:
        """A lone thread has nothing of its own."""
        found = self.single(self.value(expr, threads), threads)
        if isinstance(found, Own) and len(threads) == 1:
            lane = number(int(threads[0]), self.team.lane.type)
            return Same(simplified(rewrite(found.expr, substitution({self.team.lane: lane}))))
        return replace(found, expr=expr) if found and found.expr == expr else found

    def uniform(self, expr: Expr, threads: Integers) -> Expr:
        if not isinstance(found := self.source(expr, threads), Same):
            raise Declined(NOT_A_REDUCTION)
        return found.expr


def _shuffled(op: str, threads: Integers, selectors: Integers, width: int, is_wider: bool) -> Integers:
    """The thread that each takes from. In a segment that `is_wider` than the team, that may be another's."""
    if op == "shfl":
        return np.full(len(threads), -1) if is_wider else (threads & -width) | (selectors & width - 1)
    places = {"shfl_up": threads - selectors, "shfl_down": threads + selectors}.get(op, threads ^ selectors)
    is_inside = places >= threads & -width if op == "shfl_up" else places <= threads | width - 1
    return places if is_wider else np.where(is_inside, places, threads)


def _with_operands(expr: Expr, parts: list[Expr]) -> Expr:
    remaining = iter(parts)
    return map_operands(expr, lambda old: old if (new := next(remaining)) == old else new)
