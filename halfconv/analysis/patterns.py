"""What an access looks like to a warp: stride, alignment, sectors, footprint and reuse."""

from dataclasses import dataclass

from halfconv.analysis.accesses import Access
from halfconv.analysis.polynomial import Atom, Polynomial, constant_value
from halfconv.analysis.relations import WARP, Relations, Setting, TooHard
from halfconv.analysis.reuse import Reuse, reuse_of
from halfconv.diagnostics import listed
from halfconv.ir import nodes as ir
from halfconv.ir.types import FLOAT, innermost

ACCESS_BYTES = 16
VERBS = {ir.Load: "load", ir.Store: "store", ir.Atomic: "atomic"}
_KINDS = {
    "uniform": "uniform (one element for the warp)",
    "contiguous": "coalesced (stride 1)",
    "reversed": "coalesced (stride -1)",
    "strided": "uncoalesced (stride {stride})",
    "irregular": "irregular (no fixed stride)",
    "indirect": "indirect (data decides the index)",
}


@dataclass(frozen=True)
class Pattern:
    kind: str  # "uniform", "contiguous", "reversed", "strided", "irregular" or "indirect".
    index: str
    lane_stride: str | None  # In elements.
    aligned: bool | None  # Whether the first of a pack of threads starts a 16-byte access.
    aligned_if: list[str]  # What must be a multiple of the pack's width for that.
    sectors: int | None  # Per warp, in the source's format.
    narrow_sectors: int | None
    footprint: tuple[int, int] | None  # The least and greatest index at the example launch.
    reuse: list[str]
    relation: str | None
    reuses: list[Reuse]  # At the example launch.


def plain_text(value: Polynomial) -> str:
    return value.text(
        lambda atom: f"{atom.name.partition('#')[0]}[...]" if atom.kind == "data" else _unnumbered(atom)
    )


def _unnumbered(atom: Atom) -> str:
    return "".join(part.lstrip("0123456789") if k else part for k, part in enumerate(atom.name.split("#")))


class Patterns:
    """`example` fixes a launch for the figures. Without one there are only symbolic facts."""

    def __init__(self, accesses: list[Access], symbolic: Setting, example: Setting | None) -> None:
        self.accesses = accesses
        self.symbolic = Relations(accesses, symbolic)
        self.example = Relations(accesses, example) if example else None

    def of(self, access: Access) -> Pattern:
        stride = access.lane_stride
        if stride is None:
            kind = (
                "indirect"
                if any(a.kind in ("data", "unknown") for a in access.index.all_atoms)
                else "irregular"
            )
        else:
            kind = {0: "uniform", 1: "contiguous", -1: "reversed", None: "strided"}.get(
                stride.constant, "strided"
            )
        aligned, conditions = self._alignment(access) if kind == "contiguous" else (None, [])
        sectors = narrow = footprint = relation = None
        try:
            relation = str(self.symbolic.of(access).coalesce())
            if self.example:
                sectors, narrow = (
                    self.example.sectors_per_warp(access, size) for size in (access.element_bytes, 2)
                )
                low, high = self.example.footprint(access) or (0, float("inf"))
                footprint = (int(low), int(high)) if high - low < float("inf") else None
        except TooHard:
            pass
        text = stride and plain_text(stride)
        return Pattern(
            kind,
            plain_text(access.index),
            text or None,
            aligned,
            conditions,
            sectors,
            narrow,
            footprint,
            self._reuse(access),
            relation,
            reuse_of(access, self.example) if self.example else [],
        )

    def _alignment(self, access: Access) -> tuple[bool | None, list[str]]:
        """For packs of 16-bit elements, in a block that is a whole number of packs wide."""
        width, conditions = ACCESS_BYTES // 2, []
        for monomial, coefficient in access.index.terms:
            names = {atom.name for atom in monomial}
            value = Polynomial(((monomial, coefficient),)).substituted(constant_value)
            if (
                monomial
                and not names & {"threadIdx.x", "blockDim.x"}
                and any(c % width for _, c in value.terms)
            ):
                sizes = [atom for atom in monomial if atom.kind == "parameter"] or list(monomial)
                conditions.append("*".join(map(_unnumbered, sizes)))
        if conditions:
            return None if access.index.offset % width == 0 else False, list(dict.fromkeys(conditions))
        return access.index.offset % width == 0, []

    def _reuse(self, access: Access) -> list[str]:
        atoms = access.index.all_atoms
        found = [
            f"the same element in every iteration of {_unnumbered(c)}"
            for c in access.counters
            if c not in atoms
        ]
        used = {atom.name for other in self.accesses for atom in other.index.all_atoms}
        for axis in "xyz" if not access.writes else "":
            thread = f"threadIdx.{axis}"
            if thread in used and Atom(thread) not in atoms:
                found.append(f"shared by the threads along {axis}")
        gaps = (
            (other.index - access.index).constant for other in self.accesses if other.buffer is access.buffer
        )
        if (
            not access.writes
            and access.lane_stride == Polynomial.of(1)
            and any(gap and abs(gap) < WARP for gap in gaps)
        ):
            found.append("also read by a neighbouring thread")
        return found


def facts_of(access: Access, pattern: Pattern) -> list[str]:
    facts = [_KINDS[pattern.kind].format(stride=pattern.lane_stride)]
    if pattern.kind == "contiguous":
        conditional = f"aligned if {listed(pattern.aligned_if)} is a multiple of 8"
        facts.append({True: "aligned", False: "not aligned", None: conditional}[pattern.aligned])
    if pattern.sectors:
        narrow = f" ({pattern.narrow_sectors} in half)" if innermost(access.buffer.type) == FLOAT else ""
        facts.append(f"{pattern.sectors} sector{'s' * (pattern.sectors > 1)} per warp{narrow}")
    if pattern.footprint:
        facts.append(f"elements {pattern.footprint[0]} to {pattern.footprint[1]}")
    return facts + pattern.reuse
