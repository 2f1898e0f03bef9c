"""Makes one access of those that fall in one vector. No bit changes.

    y[2 * i] = x[2 * i] * a;                    const auto x_members = load_any<2>(&x[2 * i]);
    y[2 * i + 1] = x[2 * i + 1] * b;     ->     y_members[0] = x_members[0] * a;
                                                y_members[1] = x_members[1] * b;
                                                store_any(&y[2 * i], y_members);

`colours.py` says which may. If that depends on what the arguments alias, the thread tests for it and keeps
the original statements for the other case. `load_any` and `store_any` test for alignment. The author's own
vectors are joined again in the same way: NVIDIA's compiler does that for floats, but not for 16-bit ones.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from halfconv.analysis.aliasing import (
    Aliases,
    Site,
    alias_flags,
    aligned_count,
    hides_accesses,
    needs_flag,
    sites_of,
)
from halfconv.analysis.overlap import any_of
from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.analysis.remainders import Remainders
from halfconv.ir import nodes as ir
from halfconv.ir.exits import code_of
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import contains, copied_body, find, map_bodies, map_operands, reads, walk
from halfconv.ir.types import VOID, Pack, Scalar, bits_of, element_of, is_narrow
from halfconv.passes.holding import alias_flag
from halfconv.passes.memory.changes import Offers
from halfconv.passes.memory.colours import WIDTHS, Colouring, Group, Member, variables_set_by
from halfconv.passes.memory.registers import MOST_TESTS, is_movable
from halfconv.passes.memory.unrolling import differs, unrolled
from halfconv.passes.memory.unswitch import can_be_doubled

LEAST_BYTES = 4
MOST_VERSIONS = 4  # Each doubles some statements.
LONGEST_RUN = 96  # In accesses. The work grows with its cube.


def merge_members(function: Function) -> Function:
    """Only the narrowed vectors that the author declared."""
    rows = (row for row in find(function.body, ir.Row) if is_narrow(element_of(row.type)))
    return (
        _Vectors(function, Offers(), takes_any=False).function()
        if any(map(aligned_count, rows))
        else function
    )


def group_accesses(function: Function, offers: Offers) -> Function:
    return _Vectors(function, offers, takes_any=True).function()


class Grouper(ABC):
    def __init__(self, function: Function, offers: Offers, takes_any: bool = True) -> None:
        self.original, self.offers, self.takes_any = function, offers, takes_any
        self.aliases, self.flags = Aliases(function), alias_flags(function.body)
        self.versions = 0

    @abstractmethod
    def member_of(self, site: Site, width: int) -> Member | None: ...

    @abstractmethod
    def loaded(self, group: Group) -> tuple[Body, list[Expr]]:
        """The statements that load it, and what then stands for each member."""

    @abstractmethod
    def stored(self, group: Group, stores: list[ir.Store], are_adjacent: bool) -> list[Body]:
        """What takes the place of each store."""

    def wants(self, group: Group) -> bool:
        return True

    def macros_of(self, group: Group) -> list[ir.Literal]:
        """Those whose values it rests on."""
        return []

    def function(self) -> Function:
        body = self.body(self.original.body)
        return replace(self.original, body=body) if self.offers.made else self.original

    def body(self, body: Body) -> Body:
        body = tuple(new for stmt in body for new in self.opened(stmt))
        result, start = list[Stmt](), 0
        for first, end in self.runs(body):
            if first >= start and (found := self.grouped(body[first:], end - first)):
                result += (*map(self.nested, body[start:first]), *found[0])
                start = first + found[1]
                if start > end:  # It took statements from the next run.
                    return *result, *self.body(body[start:])
                result += map(self.nested, body[start:end])
                start = end
        return *result, *map(self.nested, body[start:])

    def nested(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, ir.Loop):  # Its header takes no more statements.
            return replace(stmt, body=self.body(stmt.body))
        if isinstance(stmt, ir.If) and self.takes_any and needs_flag(stmt.condition, self.flags):
            return replace(stmt, otherwise=self.body(stmt.otherwise))
        return map_bodies(stmt, self.body)

    def opened(self, stmt: Stmt) -> Body:
        """A short loop is unrolled if its iterations then form a group."""
        found = (
            unrolled(stmt) if self.takes_any and isinstance(stmt, ir.Loop) and not _ends_run(stmt) else None
        )
        if found is None or not self.colouring(found[0], may_test=True)[1]:
            return (stmt,)
        body, macros = found
        if not macros:
            return body
        flag = alias_flag("length", any_of(map(differs, macros)), "differs")
        self.flags.add(flag.symbol)
        return flag, ir.If(ir.read(flag.symbol), (stmt,), body, span=stmt.span)

    def runs(self, body: Body) -> Iterator[tuple[int, int]]:
        """The start and the end of each, from its first access that could be a member."""
        sites = sites_of(body, self.flags)
        counts = defaultdict[int, int](int)
        last_use = {
            symbol: site.position
            for site in sites
            for symbol in reads((site.address, site.node.base, site.node.index))
        }
        for site in sites:
            counts[site.position] += 1
        sure = (site for site in sites if not site.loops and not site.choices)
        starts = {site.position for site in sure if any(self.member_of(site, width) for width in WIDTHS)}
        first, size = None, 0
        for position, stmt in enumerate(body if starts else ()):
            is_closed = _ends_run(stmt) or counts[position] > LONGEST_RUN
            if first is not None and (is_closed or size + counts[position] > LONGEST_RUN):
                yield first, position
                first = None
            if first is None and position in starts and not is_closed:
                first, size = position, 0
            size += counts[position]
            is_last = any(last_use.get(symbol, -1) > position for symbol in variables_set_by(stmt))
            if first is not None and (is_last or position + 1 == len(body)):
                yield first, position + 1
                first = None

    def colouring(self, run: Body, may_test: bool) -> tuple[Colouring, list[Group]]:
        colouring = Colouring(run, sites_of(run, self.flags), self.aliases, may_test)
        return colouring, colouring.groups(self.member_of, self.wants)

    def grouped(self, rest: Body, length: int) -> tuple[Body, int] | None:
        """New statements for a run of that length, and how many of `rest` they stand for."""
        run, refused = rest[:length], None
        for may_test in (True, False) if self.takes_any and self.versions < MOST_VERSIONS else (False,):
            colouring, groups = self.colouring(run, may_test)
            if not groups:
                refused = refused or (colouring.is_refused and "a store between its accesses may reach them")
                break
            used = 1 + max(site.position for group in groups for site in group.members)
            macros = dict.fromkeys(macro for group in groups for macro in self.macros_of(group))
            tests = [*map(differs, macros), *colouring.tests(groups)]
            taken = _with_users(rest, used) if tests else used
            if len(tests) > MOST_TESTS or (tests and not can_be_doubled(rest[:taken])):
                refused = "other buffers may overlap it, and testing for that would take too much code"
                continue
            for group in groups:
                self.offers.note(self.aliases.name_of(group.first.node), group.first.node.span)
            new = self.rewritten(run[:used], groups)
            if not tests:
                return tuple(map(self.nested, new)), used
            flag = alias_flag(self.aliases.name_of(groups[0].first.node), any_of(tests))
            self.flags.add(flag.symbol)
            self.versions += 1
            usual = (*map(self.nested, new), *self.body(rest[used:taken]))
            return (
                flag,
                ir.If(ir.read(flag.symbol), copied_body(rest[:taken]), usual, span=run[0].span),
            ), taken
        if refused:
            site = next(
                site for site in colouring.sites if any(self.member_of(site, width) for width in WIDTHS)
            )
            self.offers.note(self.aliases.name_of(site.node), site.node.span, refused)
        return None

    def rewritten(self, run: Body, groups: list[Group]) -> Body:
        values, before = dict[int, Expr](), defaultdict[int, list[Stmt]](list)

        def expression(expr: Expr) -> Expr:
            return (
                replace(values[id(expr)], span=expr.span)
                if id(expr) in values
                else map_operands(expr, expression)
            )

        def statement(stmt: Stmt) -> Stmt:
            return map_bodies(map_operands(stmt, expression), lambda inner: tuple(map(statement, inner)))

        for group in (group for group in groups if not group.first.writes):
            loads, members = self.loaded(group)
            before[group.position] += loads
            values |= {id(site.node): members[member.number] for site, member in group.members.items()}
        new: list[Body] = [(statement(stmt),) for stmt in run]
        for group in (group for group in groups if group.first.writes):
            positions = [site.position for site in group.members]
            stores = [store for k in positions for store in new[k] if isinstance(store, ir.Store)]
            is_split = any(before[k] for k in range(positions[0] + 1, positions[-1] + 1))
            are_adjacent = len(code_of(run[positions[0] : positions[-1] + 1])) == group.width and not is_split
            for position, statements in zip(positions, self.stored(group, stores, are_adjacent), strict=True):
                new[position] = statements
        return tuple(stmt for position, part in enumerate(new) for stmt in (*before[position], *part))


def _ends_run(stmt: Stmt) -> bool:
    """Nothing moves past a jump, an assertion, or what may touch memory unseen."""
    jumps = contains(stmt, ir.Return, ir.Report) or contains(stmt, ir.Break, ir.Continue, into_loops=False)
    return jumps or any(map(hides_accesses, walk(stmt)))


def _with_users(body: Body, count: int) -> int:
    """`count`, or as many more statements as use the variables that they declare."""
    names: set[Symbol] = set()
    last_use = {symbol: k for k, stmt in enumerate(body) for symbol in reads(stmt) | variables_set_by(stmt)}
    for position, stmt in enumerate(body):
        is_remark = isinstance(stmt, ir.Comment) and stmt.trailing
        if position >= count and not is_remark and all(last_use.get(name, 0) < position for name in names):
            return position
        names |= {stmt.symbol} if isinstance(stmt, ir.Declare) else set()
    return len(body)


class _Vectors(Grouper):
    def __init__(self, function: Function, offers: Offers, takes_any: bool) -> None:
        super().__init__(function, offers, takes_any)
        self.remainders = Remainders(function)

    def member_of(self, site: Site, width: int) -> Member | None:
        node, size = site.node, width * bits_of(site.type) // 8
        is_plain = (
            self.takes_any and is_movable(node, self.aliases) and getattr(site.type, "kind", "") != "bool"
        )
        if (count := aligned_count(node.base)) > 1:
            buffers = self.aliases.buffers.of(node.base)
            in_memory = bool(buffers) and all(buffer.space in ("parameter", "shared") for buffer in buffers)
            is_wanted = (
                in_memory if is_narrow(site.type) else is_plain and LEAST_BYTES <= size <= ACCESS_BYTES
            )
            numbers = [number for number in range(count) if node.index == ir.number(number)]
            return Member(numbers[0], is_declared=True) if is_wanted and numbers and width == count else None
        if not is_plain or size not in (LEAST_BYTES, 8, ACCESS_BYTES):
            return None
        # A module's array is aligned to its elements alone.
        is_given = all(buffer.space == "parameter" for buffer in self.aliases.buffers.of(node.base))
        number = self.remainders.of(site.place, width) if is_given else None
        return None if number is None else Member(number)

    def wants(self, group: Group) -> bool:
        return not group.is_declared or is_narrow(group.first.type) or group.was_blocked

    def pack_for(self, group: Group) -> Symbol:
        assert isinstance(group.first.type, Scalar)
        name = f"{self.aliases.name_of(group.first.node)}_{'new' if group.first.writes else 'members'}"
        return Symbol(name, Pack(group.first.type, group.width), const=not group.first.writes)

    def loaded(self, group: Group) -> tuple[Body, list[Expr]]:
        pack = self.pack_for(group)
        whole = ir.Helper("load" if group.is_declared else "load_any", (group.address,), type=pack.type)
        members = (ir.load(ir.read(pack), ir.number(number)) for number in range(group.width))
        return (ir.Declare(pack, whole, span=group.first.node.span),), list(members)

    def stored(self, group: Group, stores: list[ir.Store], are_adjacent: bool) -> list[Body]:
        pack, numbers = self.pack_for(group), [member.number for member in group.members.values()]

        def store(values: Expr) -> Stmt:
            name = "store" if group.is_declared else "store_any"
            return ir.Evaluate(ir.Helper(name, (group.address, values), type=VOID), span=stores[0].span)

        # In braces, C++ would refuse some of the conversions that the author left to it.
        if are_adjacent and group.is_declared and is_narrow(pack.type) and numbers == sorted(numbers):
            whole = ir.Aggregate(tuple(one.value for one in stores), type=pack.type)
            return [*[()] * (len(stores) - 1), (store(whole),)]
        result: list[Body] = [
            (ir.Store(ir.read(pack), ir.number(number), one.value, span=one.span),)
            for number, one in zip(numbers, stores, strict=True)
        ]
        result[0] = (ir.Declare(pack), *result[0])
        result[-1] += (store(ir.read(pack)),)
        return result
