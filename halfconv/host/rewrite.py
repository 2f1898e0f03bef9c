"""Turns settled formats into edits, for texts that may each serve several buffers.

Where they want different edits, a function is copied: `upload` gains `upload_half`. Where a text can neither
change nor be copied, the buffers that wanted the change are blamed, and formats are settled again.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from halfconv.emit.edits import Edit
from halfconv.emit.transfers import NEEDS_NVCC
from halfconv.frontend.clang import Place
from halfconv.host.cells import Cell, Reason
from halfconv.host.copies import Copies, Edits
from halfconv.host.facts import Call, Facts, Instance, Launch, Routine, Site
from halfconv.host.formats import Blame, Formats
from halfconv.host.layouts import Arranged
from halfconv.host.sites import Sites
from halfconv.host.structs import Types
from halfconv.host.syntax import Uneditable, callee_of
from halfconv.ir.types import FORMATS
from halfconv.plan import narrow_format


@dataclass
class _Wish:
    """What one site, or one call or expansion with all its sites, needs of a text."""

    edits: Edits = ()
    subjects: list[Cell | Launch] = field(default_factory=list)
    site: Site | None = None


_Vote = tuple[Hashable, _Wish]  # Those with one key are about the same text.


@dataclass(frozen=True)
class Limits:
    read_only: set[str]  # Files that are also read as C, or without CUDA's headers.
    without_nvcc: set[str]  # Files that the host compiler reads by itself.


class Rewrite:
    def __init__(
        self, facts: Facts, formats: Formats, storage: str, limits: Limits, arranged: Arranged
    ) -> None:
        self.words, self.limits = facts.words, limits
        self.blames: list[Blame] = []
        self.helpers: dict[str, set[str]] = defaultdict(set)  # By file.
        self.prototypes: dict[
            tuple[Place, str], None
        ] = {}  # Where the launcher of each kernel must be declared.
        self.types = Types(facts, formats, FORMATS[storage], limits.read_only)
        self._sites = Sites(facts, formats, self.types, narrow_format(storage), arranged)
        self._copies = Copies(facts.words, limits.read_only, storage)
        self._in_instance: dict[Instance | None, list[Site]] = defaultdict(list)
        self._in_text: dict[Place, dict[Instance, None]] = defaultdict(dict)
        for site in (*facts.sites, *self.types.members()):
            self._in_instance[site.instance].append(site)
            if site.instance:
                self._in_text[site.instance.routine.place][site.instance] = None
        self._in_place: dict[Place, Edits] = {}
        self._renamed: dict[Instance, tuple[str, _Wish]] = {}  # With the name that its callers must use.
        self._elsewhere: list[_Vote] = []  # On text that is no one function's.

        for cell, reason in self.types.inexpressible():
            self.blames += [Blame(inner, reason) for _, inner in cell.reachable() if formats.is_narrow(inner)]
        for place in self._in_text:
            self._rewrite_function(place)
        self._wish_of(None)
        shared = self._agreed(self._elsewhere).edits
        self.edits = [
            *(edit for edits in self._in_place.values() for edit in edits),
            *shared,
            *self.types.declarations(),
            *self._copies.edits,
        ]

    def _blame(self, wishes: Iterable[_Wish], text: str) -> None:
        for wish in wishes:
            if wish.site:
                self.blames += [
                    Blame(subject, Reason(text, wish.site.cursor.span)) for subject in wish.subjects
                ]

    def _wish(self, site: Site) -> _Wish:
        wish = _Wish((), self._sites.subjects(site), site)
        try:
            if isinstance(site, Call):
                self._rewrite_function(site.callee.routine.place)
                if site.callee in self._renamed:
                    name, inner = self._renamed[site.callee]
                    wish.subjects = inner.subjects
                    wish.edits = (self._call_of_copy(site, name),)
                    self._allow(site, wish.edits, None)
            elif wish.subjects:
                change = self._sites.change(site)
                wish.edits = tuple(change.edits)
                self._allow(site, wish.edits, change.helper)
        except Uneditable as obstacle:
            self._blame([wish], str(obstacle))
            wish.edits = ()
        return wish

    def _call_of_copy(self, call: Call, name: str) -> Edit:
        routine, seen = call.callee.routine, callee_of(call.cursor).declaration
        callee = routine.definition
        if seen and not callee.template and not self._holds(routine, self.words.real(seen.place)):
            raise Uneditable(f"{callee.name} is called through a prototype that halfconv cannot copy")
        scope = callee.qualified_name.removesuffix(callee.name) if callee.kind == "FUNCTION_DECL" else ""
        if routine.is_generic and not routine.is_called_from_afar:
            # Constants stay as they are written, and so follow the build's macros.
            written = dict(enumerate(self._sites.syntax.template_arguments(call.cursor)))
            values = enumerate(zip(callee.template_values, callee.template_arguments, strict=True))
            arguments = (
                written.get(position, spelled) if isinstance(value, int) else spelled
                for position, (value, spelled) in values
            )
            name = f"{name.partition('<')[0]}<{', '.join(filter(None, arguments))}>"
        return self._sites.syntax.renamed(call.cursor, name, scope)

    def _allow(self, site: Site, edits: Edits, helper: str | None) -> None:
        used_in = self.words.real(site.cursor.place).file
        if edits and self.limits.read_only.intersection([used_in, *(edit.place.file for edit in edits)]):
            raise Uneditable("this file is also read where CUDA's half type cannot be declared")
        if helper in NEEDS_NVCC and used_in in self.limits.without_nvcc:
            raise Uneditable("this copy would need a kernel, and nvcc does not compile this file itself")
        self.helpers[used_in] |= {helper} if helper else set()
        if isinstance(site, Launch) and (seen := self._sites.facts.prototype_seen(callee_of(site.cursor))):
            self.prototypes[self._copies.after(seen), site.kernel] = None

    def _holds(self, routine: Routine, place: Place) -> bool:
        return place in routine.place or any(
            place in self.words.real(one.place) for one in routine.prototypes
        )

    def _wish_of(self, instance: Instance | None) -> _Wish:
        """What it needs of its own text. The rest goes to `_elsewhere`."""
        own, in_macros = list[_Vote](), defaultdict[Place, list[_Vote]](list)

        def votes_at(place: Place) -> list[_Vote]:
            return own if instance and self._holds(instance.routine, place) else self._elsewhere

        for site in self._in_instance[instance]:
            anchor = self._sites.anchor(site)
            votes = (
                in_macros[self._sites.invocation(site)] if self.words.macro_at(anchor) else votes_at(anchor)
            )
            votes.append(((anchor, type(site).__name__), self._wish(site)))
        for at, votes in in_macros.items():
            wish = self._agreed(votes)
            inner = [edit for edit in wish.edits if self.words.macro_at(edit.place)]
            try:
                renamed = [self._copies.invocation(at, inner)] if inner else []
                wish.edits = (*renamed, *(edit for edit in wish.edits if edit not in inner))
            except Uneditable as obstacle:
                self._blame([wish], str(obstacle))
                wish.edits = ()
            votes_at(at).append((at, wish))
        return self._agreed(own)

    def _agreed(self, votes: Sequence[_Vote]) -> _Wish:
        on_text: dict[Hashable, list[_Wish]] = defaultdict(list)
        for key, wish in votes:
            on_text[key].append(wish)
        whole = _Wish()
        for group in on_text.values():
            if len({wish.edits for wish in group}) > 1:
                self._blame(
                    (one for one in group if one.edits),
                    "the same text also serves a buffer that stays as it is",
                )
            elif group[0].edits:
                whole.edits += group[0].edits
                whole.subjects += [subject for wish in group for subject in wish.subjects]
                whole.site = whole.site or group[0].site
        return whole

    def _rewrite_function(self, place: Place) -> None:
        if place in self._in_place:
            return
        self._in_place[place] = ()
        wishes = {instance: self._wish_of(instance) for instance in self._in_text[place]}
        routine = next(iter(wishes)).routine
        bound = [wish for one, wish in wishes.items() if one.is_exposed or not one.routine.is_copyable]
        keeps_text = routine.is_generic or routine.is_shared
        if len({wish.edits for wish in bound} | ({()} if keeps_text else set())) > 1:
            text = f"{routine.definition.name} may also serve other buffers, and cannot be copied"
            self._blame((wish for wish in bound if wish.edits), text)
            return
        # The original's name goes to the callers that cannot be given another, or else that need no change.
        if not keeps_text:
            self._in_place[place] = min(bound or wishes.values(), key=lambda wish: bool(wish.edits)).edits
        names: dict[Edits, str] = {}
        for instance, wish in wishes.items():
            if wish.edits != self._in_place[place] and instance.callers:
                try:
                    if not wish.edits:
                        raise Uneditable(f"{routine.definition.name} also serves buffers that stay float")
                    names[wish.edits] = names.get(wish.edits) or self._copies.function(
                        instance.routine, wish.edits
                    )
                except Uneditable as obstacle:
                    self._blame([wish] if wish.edits else bound, str(obstacle))
                    continue
                arguments = ", ".join(filter(None, instance.routine.definition.template_arguments))
                name = names[wish.edits] + f"<{arguments}>" * routine.is_generic
                self._renamed[instance] = name, wish
                if instance.routine.is_called_from_afar:
                    self._copies.instantiate(instance.routine, name)
