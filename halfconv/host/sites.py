"""The edits that one site needs, once formats are settled."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from halfconv.diagnostics import listed
from halfconv.emit.edits import Edit, inserting
from halfconv.emit.kernel import launcher_name
from halfconv.emit.transfers import transfer_name
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.text import decode
from halfconv.host.buffers import Names
from halfconv.host.cells import Cell
from halfconv.host.declarators import recast, retyped
from halfconv.host.facts import (
    Allocation,
    Copy,
    Declared,
    End,
    Facts,
    Launch,
    Measured,
    Site,
    Sized,
    Tuning,
    TypeNamed,
)
from halfconv.host.formats import Formats, Offer
from halfconv.host.layouts import Arranged, Arrangement
from halfconv.host.structs import Types
from halfconv.host.syntax import Syntax, Uneditable, callee_of, configuration_of, wrapped
from halfconv.host.templates import completing, template_arguments
from halfconv.ir.types import FLOAT, Array, Scalar


@dataclass
class Change:
    edits: list[Edit] = field(default_factory=list)
    helper: str | None = None  # The transfer that it calls.


class Sites:
    def __init__(
        self, facts: Facts, formats: Formats, types: Types, narrow: Scalar, arranged: Arranged
    ) -> None:
        self.facts, self.formats, self.types, self.narrow = facts, formats, types, narrow
        self.arranged, self.offers = arranged.arrangements, {**formats.offers, **arranged.offers}
        self.words, self.syntax = facts.words, Syntax(facts.words)
        # One text may serve several buffers, as in a wrapper. Its message then names them all.
        self._labels: dict[Place, dict[str, None]] = defaultdict(dict)
        names = Names(facts)
        for copy in formats.copies:
            for end in (end for end in copy.ends if formats.is_narrow(end.cell) or self._wired(copy) is end):
                self._labels[self.anchor(copy)][names.of(end.cell, end.cursor, copy)] = None

    def anchor(self, site: Site) -> Place:
        """Sites that stand for the same text have the same anchor."""
        if isinstance(site, Launch):
            return self.words.real(configuration_of(site.cursor).spelled_at)
        is_call = site.cursor.kind == "CALL_EXPR" and not isinstance(site, TypeNamed)
        try:
            return self.syntax.name(site.cursor) if is_call else self.words.real(site.cursor.spelled_at)
        except Uneditable:
            return self.words.real(callee_of(site.cursor).spelled_at)

    def invocation(self, site: Site) -> Place:
        """For a site in a macro's definition, the name of the outermost macro where it is written."""
        marker = configuration_of(site.cursor) if isinstance(site, Launch) else site.cursor
        return self.words.real((callee_of(marker) if marker.kind == "CALL_EXPR" else marker).written_at)

    def subjects(self, site: Site) -> list[Cell | Launch]:
        """What must stay as it is for the site to need no edit."""
        if arrangement := self._arrangement(site):
            return list(arrangement.group.cells)
        match site:
            case Declared():
                cells = [cell for _, cell in site.declarators]
            case Copy() if end := self._wired(site):
                return [end.cell]
            case Copy():
                cells = [end.cell for end in site.ends]
            case TypeNamed() | Measured() | Sized():
                cells = [site.cell]
            case Tuning():
                launches = self.formats.launches.get(site.kernel, ())
                return [launch for launch in launches if launch in self.formats.converted]
            case _:
                return [site] if isinstance(site, Launch) and site in self.formats.converted else []
        return [
            inner for cell in cells if cell for _, inner in cell.reachable() if self.formats.is_narrow(inner)
        ]

    def change(self, site: Site) -> Change:
        """Raises Uneditable."""
        shape = self.facts.shapes.of
        if isinstance(site, Sized | Copy) and (arrangement := self._arrangement(site)):
            return self._rearranged(site, arrangement)
        match site:
            case Declared():
                return self._declared(site)
            case TypeNamed() if type_ := self.types.of(site.cell, shape(site.cursor)):
                return Change(recast(self.words, site.cursor, type_))
            case Measured():
                return Change(self.syntax.size_of(site.cursor, self._measured(site)))
            case Sized():
                return self._fewer_bytes(site, site.cell, site.position)
            case Copy():
                return self._copy(site)
            case Launch():
                return self._launch(site)
            case Tuning():
                try:
                    return self._tuning(site)
                except Uneditable:
                    if site.helper == "set_attribute":  # The other is only a hint.
                        raise
        return Change()

    def _arrangement(self, site: Site) -> Arrangement | None:
        return next((one for one in self.arranged if site in one.lengths), None)

    def _rearranged(self, site: Sized | Copy, arrangement: Arrangement) -> Change:
        arguments, length = self.syntax.arguments(site.cursor), arrangement.lengths[site]
        macro = self.words.macro_at(arguments[0])
        if (macro and length in (macro.parameters or ())) or arrangement.kind in self.words.definitions:
            raise Uneditable("a macro would change the text that names its layout")
        is_narrow = any(map(self.formats.is_narrow, arrangement.group.cells))
        layout = f"halfconv::{arrangement.kind}({length}, {self.narrow.bits // 8 if is_narrow else 4}), "
        if isinstance(site, Allocation):
            count = arguments[site.position]
            opening = inserting(count.file, count.start, f"halfconv::arranged_bytes({layout}")
            return Change([opening, inserting(count.file, count.end, ")")], "layout")
        helper, edits = "fill_arranged", [inserting(arguments[0].file, arguments[0].start, layout)]
        if isinstance(site, Copy):
            direction = self.formats.direction(site)
            if direction != "device" and is_narrow:
                helper = f"{direction}_arranged"
                edits.append(Edit(arguments[3], self._label(site, arguments[direction == "download"])))
            else:
                helper = "copy_arranged" if direction == "device" else f"{direction}_arranged_floats"
                edits.append(self._without(arguments, 3))
        return Change([self.syntax.renamed(site.cursor, transfer_name(helper, self.narrow)), *edits], helper)

    def _without(self, arguments: tuple[Place, ...], position: int) -> Edit:
        before, dropped = arguments[position - 1 : position + 1]
        return self.syntax.keeping_comments(Place(dropped.file, before.end, dropped.end), "")

    def _declared(self, site: Declared) -> Change:
        shape, model = self.facts.shapes.of, site.model
        types = [(one, self.types.of(cell, shape(model or one))) for one, cell in site.declarators]
        is_open = model and types[0][1] and shape(site.cursor) is None
        if model and is_open and model.layers.around != site.cursor.layers.around:
            raise Uneditable("halfconv cannot rewrite the way its type is written in this prototype")
        return Change(retyped(self.words, types, site.can_split))

    def _launch(self, site: Launch) -> Change:
        offer, reference = self.offers[site.kernel], callee_of(site.cursor)
        if not self.facts.prototype_seen(reference) and self._is_above(reference, offer):
            raise Uneditable(f"the launcher of {offer.kernel.name} needs declarations that come after this")
        name = self.syntax.kernel_name(site.cursor)
        new = self.syntax.qualified(name, launcher_name(offer.kernel), offer.kernel.scope)
        deduced = completing(self.facts, name, reference)
        return Change([Edit(name, new), *deduced, *self.syntax.as_call(site.cursor)])

    def _is_above(self, reference: Cursor, offer: Offer) -> bool:
        """Whether it comes before the converted text."""
        at, home = self.words.real(reference.place), offer.home and self.words.real(offer.home)
        return bool(home and home.file == at.file and at.start < home.end)

    def _tuning(self, site: Tuning) -> Change:
        offer = self.offers[site.kernel]
        kernel, emitted = offer.kernel, offer.emitted
        assert emitted
        if self.facts.prototype_seen(site.reference) or self._is_above(site.reference, offer):
            raise Uneditable("the program sets attributes of the original where its entries are not declared")
        arguments = self.syntax.arguments(site.cursor)
        explicit = template_arguments(self.facts, site.reference, arguments[0])
        entries = ""
        for name in (emitted.scalar_name, *(choice.name for choice in emitted.choices)):
            entry = kernel.scope + name + explicit
            if kernel.is_overloaded or (kernel.template and kernel.template.has_rivals):
                entry = f"static_cast<void (*)({', '.join(emitted.types[name])})>({entry})"
            entries += f", {entry}"
        renamed = self.syntax.renamed(site.cursor, transfer_name(site.helper, self.narrow))
        return Change([renamed, inserting(arguments[-1].file, arguments[-1].end, entries)], site.helper)

    def _measured(self, size: Measured) -> str:
        """The original type of the element."""
        element = self.facts.shapes.element(size.cursor.expressions[-1])
        named = element.vector if isinstance(element, Array) else element
        assert named
        return named.name

    def _helper(self, name: str, cell: Cell) -> str:
        """The one that does for this buffer what `name` does for one of floats."""
        if not self.formats.has(cell, "double"):
            return name
        return f"{name}_of_doubles" + "_as_float" * (self.types.stored == FLOAT)

    def _fewer_bytes(self, site: Site, cell: Cell, position: int) -> Change:
        count, helper = self.syntax.arguments(site.cursor)[position], self._helper("narrow_bytes", cell)
        return Change(wrapped(count, transfer_name(helper, self.narrow)), helper)

    def _copy(self, copy: Copy) -> Change:
        to, source = (self._is_narrow(end) for end in (copy.to, copy.source))
        exponents = {self.formats.exponent_of(end.cell) for end in copy.ends}
        if to and source and len(exponents) == 1:
            return self._fewer_bytes(copy, copy.ends[0].cell, 2)
        arguments, direction = self.syntax.arguments(copy.cursor), self.formats.direction(copy)
        if change := self._as_chosen(copy, arguments):
            return change
        if any(exponents):
            raise Uneditable("scaled values are converted only in a synchronous copy to or from the host")
        if direction != "device":
            device = copy.ends[0 if direction == "upload" else -1]
            helper = self._helper(direction + "_async" * ("Async" in copy.cursor.name), device.cell)
            edit = Edit(arguments[3], self._label(copy, arguments[direction == "download"]))
        else:
            is_symbol = len(copy.ends) == 1
            helpers = ("to_symbol", "from_symbol") if is_symbol else ("widen_copy", "narrow_copy")
            helper, edit = helpers[to], self._without(arguments, 3 + is_symbol)
        return Change([self.syntax.renamed(copy.cursor, transfer_name(helper, self.narrow)), edit], helper)

    def _on_device(self, copy: Copy) -> End | None:
        """The device's end of a synchronous copy of floats to or from the host."""
        direction = self.formats.direction(copy)
        if direction not in ("upload", "download") or "Async" in copy.cursor.name or len(copy.ends) < 2:
            return None
        end = copy.ends[direction == "download"]
        return (
            None if self.formats.has(end.cell, "double") or self.formats.why_unconverted(copy, end) else end
        )

    def _wired(self, copy: Copy) -> End | None:
        end = self._on_device(copy)
        choice = self.formats.choice_of(end.cell) if end else None
        return end if choice and choice.wire and not self._is_narrow(end) else None

    def _as_chosen(self, copy: Copy, arguments: tuple[Place, ...]) -> Change | None:
        """None if the plan, if there is one, asks for the usual helper."""
        end, direction = self._on_device(copy), self.formats.direction(copy)
        if not end or not (choice := self.formats.choice_of(end.cell)):
            return None
        method = "wire" if self._wired(copy) else getattr(choice, direction)
        if (method, choice.exponent) == ("loop", 0):
            return None
        helper, label = f"{direction}_by_{method}", self._label(copy, arguments[direction == "download"])
        renamed = self.syntax.renamed(copy.cursor, transfer_name(helper, self.narrow))
        return Change([renamed, Edit(arguments[3], f"{label}, {choice.exponent}")], helper)

    def _is_narrow(self, end: End | None) -> bool:
        return end is not None and self.formats.is_narrow(end.cell)

    def _label(self, copy: Copy, buffer: Place) -> str:
        macro, written = (
            self.words.macro_at(buffer),
            decode(self.syntax.code(buffer)[buffer.start : buffer.end]),
        )
        if macro and written.strip("()") in (macro.parameters or ()):
            return f"#{written.strip('()')}"
        names = listed(list(self._labels[self.anchor(copy)])).replace(" and ", " or ")
        return json.dumps(names, ensure_ascii=False)
