"""Settles which buffers are narrowed. A buffer has one format in every kernel that it is passed to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from halfconv.choices import BufferChoice, Choices
from halfconv.emit.kernel import Emitted
from halfconv.frontend.clang import Place
from halfconv.frontend.program import Kernel
from halfconv.host.cells import Cell, Reason
from halfconv.host.expressions import IN_HOST_MEMORY
from halfconv.host.facts import Allocation, Copy, DeviceChosen, End, Facts, Launch, Mark
from halfconv.host.launches import why_original
from halfconv.plan import Plan
from halfconv.planner import Planner


@dataclass(frozen=True)
class Offer:
    """What one kernel can do on its own."""

    kernel: Kernel
    planner: Planner | None
    plan: Plan | None  # None for a kept kernel.
    emitted: Emitted | None
    home: Place | None  # What the converted text follows.


@dataclass(frozen=True)
class Blame:
    """Something that cannot be rewritten."""

    subject: Cell | Launch
    reason: Reason


def _rank(reason: Reason) -> int:
    """Once a pointer stands for host memory too, each use of that memory looks like a cause."""
    return 0 if reason.text == IN_HOST_MEMORY else 2 if reason.text.startswith("one pointer") else 1


class Formats:
    """Starts from every buffer narrow, and widens until nothing objects."""

    def __init__(
        self,
        facts: Facts,
        offers: Mapping[str, Offer],
        blames: Sequence[Blame],
        choices: Choices | None = None,
    ) -> None:
        self.facts, self.offers, self._choices = facts, offers, choices
        self.wide: dict[Cell, Reason] = {}
        self.narrowed: dict[str, tuple[str, ...]] = {}  # For each kernel that has a converted launch.
        self.converted: set[Launch] = set()
        self.allocated = {site.cell.root for site in facts.sites if isinstance(site, Allocation)}
        self.copies = [site for site in facts.sites if isinstance(site, Copy)]
        self.launches: dict[str, list[Launch]] = defaultdict(list)
        self.fixed = {blame.subject: blame.reason for blame in blames if isinstance(blame.subject, Launch)}
        self._marks = {(cell.root, mark) for cell, mark in facts.marks}
        for site in facts.sites:
            if isinstance(site, Launch):
                self.launches[site.kernel].append(site)
        for key, launches in self.launches.items():
            offer = offers.get(key)
            if offer and offer.planner and (objection := why_original(facts, key, offer.planner.function)):
                self.fixed |= dict.fromkeys(launches, objection)
        self.bound = {
            launch: dict(self._bind(launch)) for group in self.launches.values() for launch in group
        }

        # A buffer shows its first reason, so causes come before what follows from them.
        for cell, reason in sorted(facts.escapes, key=lambda escape: _rank(escape[1])):
            self._widen(cell, reason)
        for blame in blames:
            if isinstance(blame.subject, Cell):
                self._widen(blame.subject, blame.reason)
        for site in (site for site in facts.sites if isinstance(site, Allocation)):
            if self.has(site.cell, "single") and self.has(site.cell, "double"):
                self._widen(site.cell, Reason("it is used as floats and as doubles", site.cursor.span))
        self._spread_pins()
        self._check_scales()
        settled = -1
        while settled != len(self.wide):
            settled = len(self.wide)
            for copy in self.copies:
                self._check_copy(copy)
            for key, launches in self.launches.items():
                self._settle_kernel(key, launches)
        self.narrow = self._narrow_cells()

    def has(self, cell: Cell, mark: Mark) -> bool:
        return (cell.root, mark) in self._marks

    def original(self, cell: Cell) -> str:
        return "double" if self.has(cell, "double") else "float"

    def is_narrow(self, cell: Cell | None) -> bool:
        return cell is not None and cell.root in self.narrow

    def choice_of(self, cell: Cell) -> BufferChoice | None:
        if self._choices is None:
            return None
        pairs = ((launch, item) for launch, cells in self.bound.items() for item in cells.items())
        passed = (f"{launch.cursor.name}.{path}" for launch, (path, one) in pairs if one is cell.root)
        return self._choices.of_buffer(
            passed, (name for one, _, name in self.facts.names if one.root is cell.root)
        )

    def exponent_of(self, cell: Cell) -> int:
        choice = self.choice_of(cell) if self.is_narrow(cell) else None
        return choice.exponent if choice else 0

    def _widen(self, cell: Cell, reason: Reason) -> None:
        if cell.root not in self.wide:
            self.wide[cell.root] = reason
            for member in list(cell.members.values()):
                self._widen(member, reason)

    def _bind(self, launch: Launch) -> Iterator[tuple[str, Cell]]:
        """The cells that a launch passes, by the names that the kernel has for them."""
        offer = self.offers.get(launch.kernel)
        names = [parameter.name for parameter in offer.kernel.parameters] if offer else []
        for position, argument in enumerate(launch.arguments):
            name = "".join(names[position : position + 1]) or f"argument {position + 1}"
            yield from (
                ((path, cell) for path, cell in argument.reachable(name) if not cell.members)
                if argument
                else ()
            )

    def _spread_pins(self) -> None:
        """What one kernel needs of a buffer's values, it needs of the buffers that they came from."""
        copied: dict[Cell, list[Cell]] = defaultdict(list)
        computed_from: dict[Cell, list[Cell]] = defaultdict(list)
        pending: list[tuple[Cell, bool, Reason]] = []
        pairs = [(copy.to.cell, copy.source.cell) for copy in self.copies if copy.to and copy.source]
        pairs = [(to.root, source.root) for to, source in pairs if {to.root, source.root} <= self.allocated]
        for launch, cells in self.bound.items():
            offer = self.offers.get(launch.kernel)
            if offer is None or offer.planner is None:
                continue
            for source, to, is_copy in offer.planner.flows:
                if source in cells and to in cells:
                    computed_from[cells[to]].append(cells[source])
                    pairs += [(cells[to], cells[source])] * is_copy
            for buffer, pin in offer.planner.pins.items():
                if buffer.name in cells:
                    text = f"in {offer.kernel.name}, where it is {buffer.name}, {pin.reason}"
                    reason = Reason(text, pin.span or offer.kernel.span)
                    self._widen(cells[buffer.name], reason)
                    pending += [(cells[buffer.name], pin.reach == "sources", reason)] * (
                        pin.reach != "itself"
                    )
        for later, earlier in pairs:
            copied[later].append(earlier)
            copied[earlier].append(later)
            computed_from[later].append(earlier)
        passed = set[tuple[Cell, bool]]()
        while pending:
            cell, is_exact, reason = pending.pop()
            if (cell, is_exact) not in passed:
                passed.add((cell, is_exact))
                self._widen(
                    cell,
                    Reason(f"its values go to or from a buffer that stays float: {reason.text}", reason.span),
                )
                pending += [
                    (other, is_exact, reason) for other in (computed_from if is_exact else copied)[cell]
                ]

    def _check_scales(self) -> None:
        """The host and every kernel that takes a buffer must take it over the same power of two."""
        for launch, cells in self.bound.items() if self._choices else ():
            offer = self.offers.get(launch.kernel)
            for path in offer.plan.narrowed if offer and offer.plan else ():
                assert offer and offer.plan
                choice = self.choice_of(cells[path]) if path in cells else None
                if path in cells and offer.plan.scales.get(path, 0) != (choice.exponent if choice else 0):
                    text = f"the plan scales {path} of {launch.cursor.name} otherwise than its other uses"
                    self._widen(cells[path], Reason(text, launch.cursor.span))

    def _settle_kernel(self, key: str, launches: list[Launch]) -> None:
        offer, name = self.offers.get(key), launches[0].cursor.name
        self.converted -= set(launches)
        self.narrowed.pop(key, None)
        plan, planner = (offer.plan, offer.planner) if offer else (None, None)
        if plan is None or planner is None:
            why = "which is kept" if offer else "which is not among the kernels to convert"
            for launch in launches:
                self._widen_arguments(launch, f"it is passed to {name}, {why}")
            return
        active = self._active(launches, plan, {buffer.name for buffer in planner.used})
        for launch in (launch for launch in launches if launch not in active):
            fixed = self.fixed.get(launch)
            why = f"cannot be rewritten: {fixed.text}" if fixed else "has no other buffer to narrow"
            self._widen_arguments(launch, f"this launch of {name} {why}")
        # Host code has no objects of the variant of a class.
        classes = {one.name for one, record in offer.kernel.records.items() if record.stem} if offer else ()
        blocked = {
            path: launch
            for launch in active
            for path in plan.narrowed
            if path not in self.bound[launch]
            or self.bound[launch][path] in self.wide
            or path.partition(".")[0] in classes
        }
        narrowed = planner.without(plan.narrowed, set(blocked))
        for launch in active:
            for path in (path for path in self.bound[launch] if path not in narrowed):
                text = f"{name} takes {path} as {self.original(self.bound[launch][path])}"
                if path in blocked:
                    text += f", since the launch at {blocked[path].cursor.span} passes a buffer that stays so"
                self._widen(self.bound[launch][path], Reason(text, launch.cursor.span))
        if active and (narrowed or not plan.narrowed):
            self.narrowed[key] = narrowed
            self.converted |= set(active)

    def _active(self, launches: list[Launch], plan: Plan, used: set[str]) -> list[Launch]:
        """Those that get the converted kernel. The others hold back no buffer but their own."""
        free = [launch for launch in launches if launch not in self.fixed]
        hopeful = self.allocated - self.wide.keys()
        # A buffer that the kernel takes and never touches may be what other kernels narrow.
        for paths in (used.intersection(plan.narrowed), plan.narrowed):
            if found := [one for one in free if any(self.bound[one].get(path) in hopeful for path in paths)]:
                return found
        return [] if plan.narrowed else free

    def _widen_arguments(self, launch: Launch, text: str) -> None:
        for cell in self.bound[launch].values():
            self._widen(cell, Reason(text, launch.cursor.span))

    def _check_copy(self, copy: Copy) -> None:
        # One with no allocation counts too: a null pointer takes its format from the kernel.
        for end in (end for end in copy.ends if end.cell.root not in self.wide):
            if text := self.why_unconverted(copy, end) or self._why_not_narrowed(copy, end):
                self._widen(end.cell, Reason(text, copy.cursor.span))

    def why_unconverted(self, copy: Copy, end: End) -> str | None:
        """Why the copy cannot be taken to move elements to or from the device buffer at `end`."""
        other, expected = (copy.source, "upload") if end is copy.to else (copy.to, "download")
        direction = self.direction(copy)
        if direction in ("inferred", "computed"):
            return "halfconv cannot tell whether the other side of this copy is on the host or the device"
        if direction not in (expected, "device") or not self._lies_as_said(other, direction):
            return "the direction of this copy is not what halfconv finds its pointers to be"
        if other and not self._holds_the_same(other, end):
            return f"it is copied to or from data that is not known to be {self.original(end.cell)}"
        return None

    def _why_not_narrowed(self, copy: Copy, end: End) -> str | None:
        other = copy.source if end is copy.to else copy.to
        is_mixed = other is not None and other.cell.root in self.wide
        if self.has(end.cell, "double") and not self._can_copy_doubles(copy):
            return "doubles are converted only in a synchronous copy to or from the host"
        if self.direction(copy) == "device" and is_mixed and copy.repeats():
            return "it is copied repeatedly to or from a float buffer, so converting would not pay"
        if other and is_mixed and self.has(other.cell, "managed"):
            return "it is copied to or from managed floats, where an overflow could not be reported"
        if self.facts.capture and "Async" in copy.cursor.name:
            return f"this copy may be recorded into a graph at {self.facts.capture}"
        if "Async" in copy.cursor.name and self._may_change_gpu(copy):
            return "this copy's stream may belong to another GPU; call cudaSetDevice before it"
        return None

    def _may_change_gpu(self, copy: Copy) -> bool:
        """A copy may use the stream of any GPU, and the kernel that converts it only the current one's."""
        choices = [site for site in self.facts.sites if isinstance(site, DeviceChosen) and site.is_reached()]
        has_several = any(one.in_loop for one in choices) or len({one.number for one in choices} - {None}) > 1
        needs_kernel = len(copy.ends) < 2 or any(end.cell.root in self.wide for end in copy.ends)
        return has_several and needs_kernel and not any(one.instance is copy.instance for one in choices)

    def direction(self, copy: Copy) -> str:
        if copy.direction != "inferred":
            return copy.direction
        sides = f"{self._side(copy.source)} to {self._side(copy.to)}"
        directions = {"host to device": "upload", "device to host": "download", "device to device": "device"}
        return directions.get(sides, "inferred")

    def _side(self, end: End | None) -> str | None:
        if end is None:
            return "device"
        is_device, is_host = end.cell.root in self.allocated, self.has(end.cell, "host")
        if (
            is_device == is_host
            or self.has(end.cell, "unknown")
            or (is_host and self.has(end.cell, "other type") and end.element != "float")
        ):
            return None
        return "device" if is_device else "host"

    def _lies_as_said(self, other: End | None, direction: str) -> bool:
        if other is None or direction == "device":
            return direction == "device" and not (other and self.has(other.cell, "host"))
        return other.cell.root not in self.allocated

    def _can_copy_doubles(self, copy: Copy) -> bool:
        if len(copy.ends) < 2:
            return False
        if self.direction(copy) == "device":  # Both sides are then narrowed, and only the count changes.
            return all(end.cell.root in self.allocated - self.wide.keys() for end in copy.ends)
        return "Async" not in copy.cursor.name

    def _holds_the_same(self, end: End, buffer: End) -> bool:
        if self.has(end.cell, "single" if self.has(buffer.cell, "double") else "double"):
            return False
        is_traced = self.has(end.cell, "float") and not self.has(end.cell, "other type")
        is_plain = end.element == "float" and not self.has(end.cell, "other data")
        return is_plain or (end.element == "void" and is_traced)

    def _narrow_cells(self) -> set[Cell]:
        """Those that a converted launch takes, and those that they are copied to or from on the device."""
        narrow = {
            self.bound[launch][path] for launch in self.converted for path in self.narrowed[launch.kernel]
        }
        pairs = [
            {end.cell.root for end in copy.ends} for copy in self.copies if self.direction(copy) == "device"
        ]
        eligible = {cell for cell in self.allocated - self.wide.keys() if self.has(cell, "float")}
        while more := {cell for pair in pairs if pair & narrow for cell in pair & eligible} - narrow:
            narrow |= more
        return narrow
