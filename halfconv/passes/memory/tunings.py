"""The changes to a thread's own accesses, in order."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Function
from halfconv.ir.traverse import walk
from halfconv.ir.verify import verify
from halfconv.passes.memory.carried import carry_values
from halfconv.passes.memory.changes import Offers
from halfconv.passes.memory.groups import group_accesses
from halfconv.passes.memory.registers import hold_invariant, hold_reread, hold_updated
from halfconv.passes.memory.unswitch import unswitch
from halfconv.passes.versions import without_newly_unread
from halfconv.plan import Plan

MOST_ACCESSES = 300  # A larger kernel is left as it is: the passes compare its accesses in pairs.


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
        function = applied(name, function, Offers())
    return function


def with_sums_held(function: Function) -> Function:
    return applied("sums", unswitch(function), Offers())


def applied(name: str, function: Function, offers: Offers) -> Function:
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
