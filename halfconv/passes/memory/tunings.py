"""The changes to a thread's own accesses, in order, and the choice among them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from halfconv.analysis.relations import Setting
from halfconv.diagnostics import listed
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import walk
from halfconv.ir.verify import verify
from halfconv.passes.memory.carried import carry_values
from halfconv.passes.memory.changes import Change, Offers
from halfconv.passes.memory.groups import group_accesses
from halfconv.passes.memory.registers import hold_invariant, hold_reread, hold_updated
from halfconv.passes.memory.unswitch import unswitch
from halfconv.passes.versions import without_newly_unread
from halfconv.plan import Plan

if TYPE_CHECKING:
    from halfconv.analysis.cost import Cost

MOST_ACCESSES = 300  # A larger kernel is left as it is: the passes compare its accesses in pairs.
LEAST_GAIN = 1.03  # In sectors or in time. The estimate cannot tell less from a tie.


@dataclass(frozen=True)
class Tuning:
    kind: str
    apply: Callable[[Function, Offers], Function]
    done: str  # With the buffers' names to be put in.
    undone: str


# By the names in `Plan.tunings`. Sums come first, because their stores stand in the way of all the rest.
# Grouping saves repeated loads too, with fewer tests, so only what it leaves is looked at again.
TUNINGS = {
    "sums": Tuning(
        "registers", hold_updated, "{} updated in a register and stored once", "{} is updated in memory"
    ),
    "invariants": Tuning(
        "registers", hold_invariant, "{} loaded once before a loop", "{} is loaded in each iteration"
    ),
    "carried": Tuning(
        "registers",
        carry_values,
        "{} carried between iterations in registers",
        "{} is not carried between iterations",
    ),
    "grouped": Tuning("grouped", group_accesses, "{} moved as vectors", "{} is moved element by element"),
    "repeats": Tuning("registers", hold_reread, "{} kept in a register between uses", "{} is loaded again"),
}


def tuned(function: Function, plan: Plan, *names: str) -> Function:
    """By those of them that the plan has."""
    for name in (name for name in names if name in plan.tunings):
        function = _applied(name, function, Offers())
    return function


def with_sums_held(function: Function) -> Function:
    return _applied("sums", unswitch(function), Offers())


def _applied(name: str, function: Function, offers: Offers) -> Function:
    changed = TUNINGS[name].apply(function, offers)
    if not offers.made:
        return function
    return verify(
        replace(changed, body=without_newly_unread(unswitch(changed).body, function.body)), f"tuning ({name})"
    )


def is_small(function: Function) -> bool:
    return sum(isinstance(node, ir.Load | ir.Store) for node in walk(function.body)) <= MOST_ACCESSES


def offered(function: Function) -> list[str]:
    """A quick test, on the kernel as its author wrote it: those that have anything to say."""
    if not is_small(function):
        return []
    found = {name: Offers() for name in TUNINGS}
    for name, offers in found.items():
        TUNINGS[name].apply(function, offers)
    return [name for name, offers in found.items() if offers.made or offers.refused]


def choose(
    function: Function, names: Iterable[str], launch: Callable[[], Setting], by_sectors: bool
) -> tuple[tuple[str, ...], list[Change]]:
    """Those that lower the estimate, each after those before it, and what became of every one."""
    chosen, changes, before = list[str](), list[Change](), None
    for name in names:
        tuning, offers = TUNINGS[name], Offers()
        changed = _applied(name, function, offers)
        for buffer, (span, reason) in offers.refused.items():
            if buffer not in offers.made:
                changes.append(
                    Change(tuning.kind, False, f"{tuning.undone.format(buffer)}: {reason}", span=span)
                )
        if not offers.made:  # It may yet apply, if validation makes the plan keep more buffers float.
            chosen += [name] * (not offers.refused)
            continue
        before, after = before or _cost(function, launch()), _cost(changed, launch())
        buffers, span = listed(list(offers.made)), next(iter(offers.made.values()))
        if reason := _against(before, after, by_sectors):
            changes.append(
                Change(
                    tuning.kind, False, f"with {tuning.done.format(buffers)}, {reason}", before, after, span
                )
            )
        else:
            changes.append(Change(tuning.kind, True, tuning.done.format(buffers), before, after, span))
            chosen, function, before = [*chosen, name], changed, after
    return tuple(chosen), changes


def _cost(function: Function, launch: Setting) -> "Cost":
    from halfconv.analysis.cost import estimate

    return estimate(function, launch)


def _against(before: "Cost", after: "Cost", by_sectors: bool) -> str | None:
    if by_sectors:
        return None if after.sectors < before.sectors else "it would touch no fewer sectors"
    if after.sectors * LEAST_GAIN > before.sectors and after.seconds * LEAST_GAIN > before.seconds:
        return "it would gain too little over what the compiler does by itself"
    return "it would take longer" if after.seconds > before.seconds else None
