"""Control flow: a function's basic blocks, the order in which a warp goes through them, and liveness."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from halfconv.devices.interface import DeviceError
from halfconv.devices.ptx_syntax import Function, Instruction, Label, Name, Scope, Variable

_TERMINATORS = frozenset({"bra", "brx", "ret", "exit"})


class Names:
    """What one pair of braces declares."""

    def __init__(self, outer: "Names | None") -> None:
        self.outer = outer
        self.declared: dict[str, Variable | Block | Label] = {}

    def find(self, name: str) -> "Variable | Block | Label | None":
        if found := self.declared.get(name):
            return found
        stem = name
        while stem[-1:].isdigit():  # %r12 may come from %r<20>, or from %r1<5>.
            stem = stem[:-1]
            family = self.declared.get(f"{stem}<>")
            if isinstance(family, Variable) and int(name[len(stem) :]) < (family.copies or 0):
                return family
        return self.outer.find(name) if self.outer else None


@dataclass(eq=False)
class Block:
    instructions: list[tuple[Instruction, Names]] = field(default_factory=list)
    targets: "list[Block]" = field(default_factory=list)  # Of the branch that ends it.
    following: "Block | None" = None  # Where control goes if it neither branches nor returns.

    @property
    def successors(self) -> "list[Block]":
        return [*self.targets, self.following] if self.following else self.targets


@dataclass(frozen=True)
class Repeat:
    """The end of a loop: every jump back to its header passes through here."""

    header: Block


@dataclass(frozen=True)
class Graph:
    entry: Block
    # Loops are contiguous, and only a Repeat leads backwards. Running whichever lanes of a warp are
    # earliest in this order makes them meet again after they diverge.
    order: list[Block | Repeat]
    back_edges: set[tuple[Block, Block]]

    def instructions(self) -> Iterator[tuple[Instruction, Names]]:
        for step in self.order:
            if isinstance(step, Block):
                yield from step.instructions


def graph_of(function: Function) -> Graph:
    names = Names(None)
    names.declared.update({variable.name: variable for variable in (*function.results, *function.parameters)})
    blocks = [Block()]
    _cut(function.body, names, blocks)
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        block.following = following
        if block.instructions and _base(block.instructions[-1][0]) in _TERMINATORS:
            last, scope = block.instructions[-1]
            block.targets = _targets(last, scope)
            block.following = following if last.guard else None
    return _ordered(blocks[0])


def _base(instruction: Instruction) -> str:
    return instruction.opcode.partition(".")[0]


def _cut(scope: Scope, outer: Names, blocks: list[Block]) -> None:
    names = Names(outer)
    for statement in scope.statements:
        if isinstance(statement, Instruction):
            blocks[-1].instructions.append((statement, names))
            if _base(statement) in _TERMINATORS:
                blocks.append(Block())
        elif isinstance(statement, Variable):
            names.declared[statement.name + ("" if statement.copies is None else "<>")] = statement
        elif isinstance(statement, Scope):
            _cut(statement, names, blocks)
        elif statement.targets:
            names.declared[statement.name] = statement
        else:
            blocks.append(Block())
            names.declared[statement.name] = blocks[-1]


def _targets(branch: Instruction, names: Names) -> list[Block]:
    if not branch.operands:
        return []
    label = branch.operands[-1]
    found = names.find(label.text) if isinstance(label, Name) else None
    targets = [names.find(name) for name in found.targets] if isinstance(found, Label) else [found]
    blocks = [target for target in targets if isinstance(target, Block)]
    if len(blocks) != len(targets):
        raise DeviceError(f"the PTX has a {branch.opcode} to a label that it does not define")
    return blocks


def _ordered(entry: Block) -> Graph:
    postorder, back_edges = _search(entry)
    position = {block: index for index, block in enumerate(reversed(postorder))}
    predecessors = defaultdict(list)
    for block in postorder:
        for successor in block.successors:
            predecessors[successor].append(block)
    loops: dict[Block, set[int]] = defaultdict(set)  # The positions of the headers of those it is in.
    for latch, header in back_edges:
        start = position[header]
        loops[header].add(start)
        pending = [latch]
        while pending:
            block = pending.pop()
            if start not in loops[block] and position[block] > start:
                loops[block].add(start)
                pending.extend(predecessors[block])
    keys: dict[Block | Repeat, list[int]] = {
        block: [*sorted(loops[block]), position[block]] for block in position
    }
    keys.update({Repeat(header): [*sorted(loops[header]), len(position)] for _, header in back_edges})
    return Graph(entry, sorted(keys, key=keys.__getitem__), back_edges)


def _search(entry: Block) -> tuple[list[Block], set[tuple[Block, Block]]]:
    """Depth first, with its own stack: a long kernel would overflow Python's."""
    postorder, back_edges = [], set()
    finished = {entry: False}
    stack = [(entry, iter(entry.successors))]
    while stack:
        block, successors = stack[-1]
        successor = next(successors, None)
        if successor is None:
            finished[block] = True
            postorder.append(block)
            stack.pop()
        elif successor not in finished:
            finished[successor] = False
            stack.append((successor, iter(successor.successors)))
        elif not finished[successor]:
            back_edges.add((block, successor))
    return postorder, back_edges


def live_on_entry(
    successors: Mapping[str, list[str]], reads: Mapping[str, int], writes: Mapping[str, int]
) -> dict[str, int]:
    """Sets of registers are bit masks. `reads` holds those that a block reads before writing them."""
    live = dict.fromkeys(successors, 0)
    changed = True
    while changed:
        changed = False
        for label in reversed(live):
            needed = 0
            for successor in successors[label]:
                needed |= live[successor]
            needed = reads.get(label, 0) | (needed & ~writes.get(label, 0))
            changed |= needed != live[label]
            live[label] = needed
    return live
