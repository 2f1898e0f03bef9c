"""Turns settled formats into edits. Where one text serves buffers of both formats, it is copied.

A wrapper `upload` gains `upload_half`, and a macro `UPLOAD` gains `UPLOAD_HALF`. Where a text can neither
change nor be copied, the buffers that wanted the change are blamed, and formats are settled again.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from halfconv.emit.edits import Edit, applied, inserting, replacing
from halfconv.emit.layout import MARK, comment
from halfconv.emit.target import CUDA
from halfconv.emit.transfers import NEEDS_NVCC
from halfconv.frontend.clang import Cursor, Place
from halfconv.frontend.text import decode
from halfconv.host.cells import Cell, Reason
from halfconv.host.facts import Call, Facts, Instance, Launch, Routine, Site
from halfconv.host.formats import Blame, Formats
from halfconv.host.sites import Sites
from halfconv.host.structs import Types
from halfconv.host.syntax import Uneditable, callee_of
from halfconv.host.words import Definition
from halfconv.ir.types import Scalar

Edits = tuple[Edit, ...]


@dataclass
class _Wish:
    """What one site, or one call or expansion with all its sites, needs of a text."""

    edits: Edits = ()
    subjects: list[Cell | Launch] = field(default_factory=list)
    site: Site | None = None


@dataclass(frozen=True)
class Limits:
    read_only: set[str]  # Files that are also read as C, or without CUDA's headers.
    without_nvcc: set[str]  # Files that the host compiler reads by itself.


class Rewrite:
    def __init__(self, facts: Facts, formats: Formats, narrow: Scalar, limits: Limits) -> None:
        self.facts, self.formats, self.narrow, self.limits, self.words = (
            facts,
            formats,
            narrow,
            limits,
            facts.words,
        )
        self.edits: list[Edit] = []
        self.blames: list[Blame] = []
        self.helpers: dict[str, set[str]] = defaultdict(set)  # By file.
        self.prototypes: dict[Place, str] = {}  # Where the launcher of each kernel must be declared.
        self.types = Types(facts, formats, CUDA.formats[narrow].scalar)
        self._sites = Sites(facts, formats, self.types, narrow)
        self._in_instance: dict[Instance | None, list[Site]] = defaultdict(list)
        self._in_text: dict[Place, dict[Instance, None]] = defaultdict(dict)
        for site in (*facts.sites, *self.types.members()):
            self._in_instance[site.instance].append(site)
            if site.instance:
                self._in_text[site.instance.routine.place][site.instance] = None
        self._names: set[str] = set()
        self._copies: dict[Instance, tuple[str, _Wish]] = {}  # The name that its callers must use.
        self._macro_copies: dict[Definition, dict[Edits, str]] = defaultdict(dict)
        self._elsewhere: list[tuple[Place, _Wish]] = []  # For text that all instances share.
        self._done: set[Place] = set()

        for cell, struct in self.types.inexpressible():
            reason = Reason(
                f"a {struct.definition.name} points to the struct that holds it", struct.definition.span
            )
            self.blames += [Blame(inner, reason) for _, inner in cell.reachable() if formats.is_narrow(inner)]
        self._mixed = self._mixed_macros()
        for place in self._in_text:
            self._rewrite_function(place)
        self._wish_of(None)
        self.edits += self._agreed(self._elsewhere).edits

    def _blame(self, wishes: Iterable[_Wish], text: str) -> None:
        for wish in wishes:
            if wish.edits and wish.site:
                self.blames += [
                    Blame(subject, Reason(text, wish.site.cursor.span)) for subject in wish.subjects
                ]

    def _wish(self, site: Site) -> _Wish:
        wish = _Wish((), self._sites.subjects(site), site)
        try:
            if isinstance(site, Call):
                self._rewrite_function(site.callee.routine.place)
                if site.callee in self._copies:
                    name, inner = self._copies[site.callee]
                    wish.subjects, callee = inner.subjects, site.callee.routine.definition
                    scope = callee.qualified_name.removesuffix(callee.name)
                    wish.edits = (self._sites.syntax.renamed(site.cursor, name, scope),)
            elif wish.subjects:
                change = self._sites.change(site)
                wish.edits = tuple(change.edits)
                self._allow(site, wish.edits, change.helper)
        except Uneditable as obstacle:
            self.blames += [
                Blame(subject, Reason(str(obstacle), site.cursor.span)) for subject in wish.subjects
            ]
            wish.edits = ()
        return wish

    def _allow(self, site: Site, edits: Edits, helper: str | None) -> None:
        for file in {edit.place.file for edit in edits}:
            if file in self.limits.read_only:
                raise Uneditable("this file is also read where CUDA's half type cannot be declared")
            used_in = self.words.real(site.cursor.place).file
            if helper in NEEDS_NVCC and used_in in self.limits.without_nvcc:
                raise Uneditable("this copy would need a kernel, and nvcc does not compile this file itself")
            self.helpers[used_in] |= {helper} if helper else set()
        declaration = callee_of(site.cursor).declaration if isinstance(site, Launch) else None
        if isinstance(site, Launch) and declaration and not declaration.is_definition:
            self.prototypes[self._after(declaration)] = site.kernel

    def _after(self, declaration: Cursor) -> Place:
        """Where a neighbour of a function's declaration can be inserted."""
        place = self.words.real(declaration.place)
        ending = rb"[ \t;]*" if declaration.is_definition else rb"\s*;[ \t]*"
        rest = re.compile(ending).match(self._sites.syntax.code(place), place.end)
        if (
            rest is None
            or place.file in self.limits.read_only
            or declaration.spelled_at.start != declaration.name_offset
        ):
            raise Uneditable(f"nothing can be declared beside {declaration.name} at {declaration.span}")
        is_last = self.words.texts[place.file].code[rest.end() : rest.end() + 1] in b"\r\n"
        end = rest.end() if is_last else place.end + len(rest[0].rstrip())
        return Place(place.file, end, end)

    def _expansion(self, site: Site) -> tuple[Definition | None, Place | None]:
        """The macro whose definition the site stands in, and its name at the invocation if that is direct."""
        macro = self.words.macro_at(self._sites.anchor(site))
        at = self.words.real(callee_of(site.cursor).written_at) if macro else None
        if macro is None or at is None or at.file not in self.words.texts:
            return macro, None
        name = re.compile(rb"\w+").match(self.words.texts[at.file].code, at.start)
        return macro, Place(at.file, at.start, name.end()) if name and decode(name[0]) == macro.name else None

    def _mixed_macros(self) -> set[Definition]:
        """Those that must stay as they are for some expansion, so that the others need a copy."""
        wanted: dict[Definition, dict[Place, set[Hashable]]] = defaultdict(lambda: defaultdict(set))
        expanded: dict[Definition, set[int]] = defaultdict(set)
        for site in self.facts.sites:
            macro, name = self._expansion(site)
            if macro:
                ends = getattr(site, "ends", ())
                formats = (
                    bool(self._sites.subjects(site)),
                    *(self.formats.is_narrow(end.cell) for end in ends),
                )
                wanted[macro][self._sites.anchor(site)].add(site if isinstance(site, Call) else formats)
                expanded[macro] |= {name.start} if name else set()
        return {
            macro
            for macro, sites in wanted.items()
            if any(len(formats) > 1 for formats in sites.values()) or self._has_unseen_use(macro)
        }

    def _has_unseen_use(self, macro: Definition) -> bool:
        uses = self.words.invocations(macro.name)
        return any(self.words.is_skipped(use) or self.facts.is_device_code(use) for use in uses)

    def _wish_of(self, instance: Instance | None) -> _Wish:
        """What it needs of its own text. The rest goes to `_elsewhere`."""
        own, expansions = list[tuple[Place, _Wish]](), defaultdict(list)
        routine = instance.routine if instance else None
        places = (
            [routine.place, *(self.words.real(one.place) for one in routine.prototypes)] if routine else []
        )

        def is_own(anchor: Place) -> bool:
            return any(anchor in place for place in places)

        for site in self._in_instance[instance]:
            wish, anchor, (macro, name) = self._wish(site), self._sites.anchor(site), self._expansion(site)
            if macro and len(self.words.definitions[macro.name]) > 1:
                self._blame([wish], f"the macro {macro.name} has more than one definition")
            elif macro in self._mixed and name:
                expansions[macro, name].append((anchor, wish))
            elif macro and self._has_unseen_use(macro):
                self._blame([wish], f"the macro {macro.name} is also used where halfconv cannot follow it")
            else:
                (own if is_own(anchor) and not macro else self._elsewhere).append((anchor, wish))
        for (macro, name), wishes in expansions.items():
            assert macro
            wish = self._agreed(wishes)
            self._elsewhere += [] if wish.edits else wishes  # It goes on using the original.
            wish.edits = (Edit(name, self._copy_macro(macro, wish.edits)),) if wish.edits else ()
            (own if is_own(name) else self._elsewhere).append((name, wish))
        return self._agreed(own)

    def _agreed(self, wishes: Sequence[tuple[Place, _Wish]]) -> _Wish:
        at_anchor: dict[tuple[Place, type], list[_Wish]] = defaultdict(list)
        for anchor, wish in wishes:
            at_anchor[anchor, type(wish.site)].append(wish)
        whole = _Wish()
        for group in at_anchor.values():
            if len({wish.edits for wish in group}) > 1:
                self._blame(group, "the same text also serves a buffer that stays as it is")
            elif group[0].edits:
                whole.edits += group[0].edits
                whole.subjects += [subject for wish in group for subject in wish.subjects]
                whole.site = whole.site or group[0].site
        return whole

    def _fresh_name(self, stem: str) -> str:
        names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
        self._names.add(name := next(n for n in names if n not in self._names and not self.words.is_taken(n)))
        return name

    def _copy_macro(self, macro: Definition, edits: Edits) -> str:
        copies, at = self._macro_copies[macro], macro.place
        if edits not in copies:
            copies[edits] = self._fresh_name(macro.name + ("_HALF" if macro.name.isupper() else "_half"))
            renamed = replacing(at.file, macro.name_at, macro.name_at + len(macro.name), copies[edits])
            text = applied(self.words.texts[at.file], (renamed, *edits), at.start, at.end)
            self.edits.append(inserting(at.file, at.end, f"\n{decode(text)}"))
        return copies[edits]

    def _rewrite_function(self, place: Place) -> None:
        if place in self._done:
            return
        self._done.add(place)
        wishes = {instance: self._wish_of(instance) for instance in self._in_text[place]}
        routine = next(iter(wishes)).routine
        is_template = routine.definition.is_implicit_instantiation or any(
            s.template for s in routine.definition.scopes
        )
        bound = [wish for one, wish in wishes.items() if one.is_exposed or not one.routine.is_copyable]
        if len({wish.edits for wish in bound} | ({()} if is_template else set())) > 1:
            self._blame(bound, f"{routine.definition.name} also serves other buffers, and cannot be copied")
            return
        # The original's name goes to the callers that cannot be given another, or else that need no change.
        in_place = (
            () if is_template else min(bound or wishes.values(), key=lambda wish: bool(wish.edits)).edits
        )
        self.edits += in_place
        names: dict[Edits, str] = {}
        for instance, wish in wishes.items():
            if wish.edits != in_place and instance.callers:
                try:
                    names[wish.edits] = names.get(wish.edits) or self._copy_function(
                        instance.routine, wish.edits
                    )
                except Uneditable as obstacle:
                    self._blame(
                        [wish if wish.edits else next(w for w in wishes.values() if w.edits)], str(obstacle)
                    )
                    continue
                arguments = ", ".join(filter(None, instance.routine.definition.template_arguments))
                self._copies[instance] = names[wish.edits] + f"<{arguments}>" * is_template, wish

    def _copy_function(self, routine: Routine, edits: Edits) -> str:
        definition = routine.definition
        name = self._fresh_name(f"{definition.name}_{'half' if edits else 'float'}")
        original = definition.template if definition.is_implicit_instantiation else definition
        for declaration in (*routine.prototypes, original or definition):
            after, place = self._after(declaration), self.words.real(declaration.place)
            text, at = self.words.texts[place.file], declaration.name_offset
            linkage = re.search(rb'extern\s*"C"\s*\Z', text.code[max(place.start - 80, 0) : place.start])
            inside = [edit for edit in edits if edit.place in place]
            renamed = replacing(place.file, at, at + len(definition.name.encode()), name)
            copy = decode(
                applied(text, (renamed, *inside), place.start - len(linkage[0] if linkage else ""), place.end)
            )
            purpose = comment(
                f"{MARK} {definition.name}, for buffers stored as {self.narrow.name if edits else 'float'}."
            )
            self.edits.append(
                Edit(after, f"\n\n{purpose}\n{copy}" if declaration.is_definition else f"\n{copy};")
            )
        return name
