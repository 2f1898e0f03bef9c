"""Which buffers host code can rearrange, and what each of their sites then calls the length of a row.

Buffers that are passed for one parameter, or copied to each other, are a group and share a layout.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from halfconv.diagnostics import Span
from halfconv.frontend.program import Kernel
from halfconv.host.cells import Cell, Reason
from halfconv.host.facts import Allocation, Copy, DeviceChosen, Facts, Site, Sized
from halfconv.host.formats import Formats, Offer
from halfconv.host.integers import Constant, Integers, Origin
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import assigned, declared, find, reads
from halfconv.passes.memory.geometry import Declined
from halfconv.passes.memory.layouts import Kind, Layout, Length, described

Parameter = tuple[str, str]  # A kernel's key, and the name that it has for a buffer.


@dataclass(frozen=True, eq=False)
class Group:
    cells: frozenset[Cell]
    parameters: tuple[Parameter, ...]
    sites: tuple[Sized | Copy, ...]


@dataclass(frozen=True, eq=False)
class Arrangement:
    """A group's layout, as each part of the program knows it."""

    group: Group
    kind: Kind
    origin: Origin
    layouts: Mapping[Parameter, Layout]
    lengths: Mapping[Site, str] = field(repr=False)

    def __str__(self) -> str:
        origin = self.origin
        return described(
            self.kind, origin.name or str(origin.value) if isinstance(origin, Constant) else origin.name
        )


@dataclass(frozen=True)
class Arranged:
    """What the rewrite needs of the layouts that were chosen."""

    arrangements: tuple[Arrangement, ...] = ()
    offers: Mapping[str, Offer] = field(default_factory=dict)  # The re-indexed kernels, by key.


def groups_of(facts: Facts, formats: Formats) -> Iterator[Group]:
    sets: dict[Cell | Parameter, Cell] = defaultdict(Cell)  # New cells, for their union-find alone.
    for launch, bound in formats.bound.items():
        for path, cell in bound.items():
            sets[launch.kernel, path].join(sets[cell])
    for copy in formats.copies:
        ends = [end.cell.root for end in copy.ends]
        if len(ends) == 2 and set(ends) <= formats.allocated:
            sets[ends[0]].join(sets[ends[1]])
    members: dict[Cell, list[Cell | Parameter]] = defaultdict(list)
    for member, stand_in in sets.items():
        members[stand_in.root].append(member)
    for joined in members.values():
        cells = frozenset(one for one in joined if isinstance(one, Cell))
        parameters = (one for one in joined if not isinstance(one, Cell))
        sites = (one for one in facts.sites if isinstance(one, Sized | Copy) and cells & set(_cells_of(one)))
        if cells & formats.allocated and any(formats.has(cell, "float") for cell in cells):
            yield Group(cells, tuple(parameters), tuple(sites))


def _cells_of(site: Sized | Copy) -> list[Cell]:
    return [site.cell.root] if isinstance(site, Sized) else [end.cell.root for end in site.ends]


class Arranger:
    def __init__(self, formats: Formats, integers: Integers) -> None:
        self.facts, self.formats, self.integers = formats.facts, formats, integers

    def obstacles(self, group: Group) -> Iterator[Reason]:
        """To any layout."""
        facts, formats = self.facts, self.formats
        for cell, reason in facts.escapes:
            if any(inner in group.cells for _, inner in cell.reachable()):
                yield reason
        for cell, span in facts.offsets:
            if cell.root in group.cells:
                yield Reason("host code makes a pointer into the middle of it", span)
        for site in group.sites:
            yield from (Reason(text, site.cursor.span) for text in self._obstacles_at(site, group))
        for key, path in group.parameters:
            for launch in formats.launches[key]:
                if launch not in formats.converted:
                    yield Reason(f"a launch of {launch.cursor.name} runs the original", launch.cursor.span)
                elif path not in (one.name for one in self.function(key).buffers):
                    yield Reason(f"{launch.cursor.name} reaches it through a struct", launch.cursor.span)
        first = group.sites[0].cursor.span
        if len({formats.is_narrow(cell) for cell in group.cells & formats.allocated}) > 1:
            yield Reason("it is copied to or from a buffer of another format", first)
        if facts.capture:
            yield Reason("the program records its work into a graph", facts.capture)
        choices = [site for site in facts.sites if isinstance(site, DeviceChosen) and site.is_reached()]
        numbers = {one.number if one.number is not None else one for one in choices}
        if len(numbers) > 1 or any(one.number is None and one.repeats() for one in choices):
            yield Reason("the program may use several GPUs", choices[-1].cursor.span)

    def _obstacles_at(self, site: Sized | Copy, group: Group) -> Iterator[str]:
        formats, name = self.formats, site.cursor.name
        if isinstance(site, Allocation):
            if formats.has(site.cell, "managed") or formats.has(site.cell, "double"):
                yield "it is managed memory" if formats.has(site.cell, "managed") else "it holds doubles"
        elif name not in ("cudaMemcpy", "cudaMemset"):
            yield f"it is passed to {name}, which halfconv does not map to a layout"
        elif isinstance(site, Copy):
            own = [end for end in site.ends if end.cell.root in group.cells]
            yield from filter(None, (formats.why_unconverted(site, end) for end in own))
            if formats.direction(site) == "device" and len(own) < 2:
                yield "it is copied on the device to or from memory that halfconv does not follow"

    def function(self, key: str) -> Function:
        planner = self.formats.offers[key].planner
        assert planner
        return planner.function

    def arranged(self, group: Group, key: str, layout: Layout) -> Arrangement:
        """Gives the whole group the layout that one kernel suggests. Raises Declined."""
        length, kernel = layout.length, self.formats.offers[key].kernel
        if isinstance(length, ir.Literal):
            forms = [length] * (not _is_hidden(length.name, kernel)) + [ir.number(length.value)]
            origins: list[Origin] = [self.integers.constant(one, kernel.cursor.unit) for one in forms]
        else:
            origins = self._origins(key, length.symbol)
        causes = []
        for origin in origins:
            try:
                return self._with_origin(group, layout, origin, key)
            except Declined as cause:
                causes.append(cause)
        if causes:
            raise causes[0]
        name = reads(length).pop().name
        raise Declined(f"halfconv cannot show that {name} has one value in every launch of {kernel.name}")

    def _origins(self, key: str, parameter: ir.Symbol) -> list[Origin]:
        """What every launch passes for it."""
        names = [one.name for one in self.formats.offers[key].kernel.parameters]
        if parameter.name not in names or parameter in assigned(self.function(key).body):
            return []
        index, found = names.index(parameter.name), []
        for launch in self.formats.launches[key]:
            found.append(self.integers.origins(launch.cursor.arguments[index], launch.instance))
        return [origin for origin in found[0] if all(origin in other for other in found)]

    def _with_origin(self, group: Group, suggestion: Layout, origin: Origin, suggester: str) -> Arrangement:
        name = f"its row length, {origin.name}," if origin.name else "its row length"
        if self.integers.outlives(set(group.cells), origin):
            raise Declined(f"{name} may be made anew while the buffer is in use")
        lengths: dict[Site, str] = {}
        for site in group.sites:
            if (spelled := self.integers.spelled(origin, site)) is None:
                raise Declined(f"{name} is not known at {_line(site.cursor.span)}")
            lengths[site] = spelled
        layouts = {}
        for key, path in group.parameters:
            own = key == suggester and (isinstance(suggestion.length, ir.Read) or bool(origin.name))
            length = suggestion.length if own else self._length_in(key, path, origin)
            if length is None:
                raise Declined(f"{name} is not passed to {self.function(key).name}")
            layouts[key, path] = Layout(suggestion.kind, length)
        return Arrangement(group, suggestion.kind, origin, layouts, lengths)

    def _length_in(self, key: str, path: str, origin: Origin) -> Length | None:
        """A parameter that its indices use, or else a constant, or else any parameter."""
        offer = self.formats.offers[key]
        assert offer.planner
        passed = [one for one in offer.planner.function.parameters if origin in self._origins(key, one)]
        own = (access for access in offer.planner.accesses if access.buffer.name == path)
        used = {atom.name for access in own for atom in access.index.atoms}
        lengths: list[Length] = [ir.read(one) for one in passed if one.name in used]
        if isinstance(origin, Constant) and self.integers.is_visible(origin, offer.kernel.cursor):
            # Where the kernel does not use the name itself, a nearer declaration may give it another meaning.
            is_own = origin.literal in find(offer.planner.function.body, ir.Literal)
            literal = origin.literal if is_own else self.integers.qualified(origin)
            lengths += [literal] * (origin.value > 0 and not _is_hidden(literal.name, offer.kernel))
        return next(iter([*lengths, *map(ir.read, passed)]), None)


def _is_hidden(constant: str | None, kernel: Kernel) -> bool:
    """Whether its name means a variable, or a template's parameter, somewhere in the kernel."""
    function = kernel.function
    variables = (*function.parameters, *declared(function.body)) if function else ()
    return constant in (*(one.name for one in variables), *(kernel.template.names if kernel.template else ()))


def _line(span: Span) -> str:
    return f"{span.file}:{span.line}"
