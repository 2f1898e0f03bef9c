"""How a block's threads are laid over the positions of the author's launch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Symbol, binary, converted, coordinate, number, read
from halfconv.ir.types import INT, UNSIGNED
from halfconv.passes.memory.tiles.needs import Range
from halfconv.passes.memory.tiles.spaces import Space


@dataclass(frozen=True)
class Shape:
    block: tuple[int, int]
    counts: tuple[int, ...]  # The positions that a block takes: across a warp, and down if it has two axes.
    depth: int  # The iterations in a tile. With none, it is the kernel as a whole that is staged.


class Layout:
    def __init__(self, space: Space, shape: Shape, axes: tuple[str, ...]) -> None:
        """`axes` are those of `space`, in the order of the new grid's."""
        self.space, self.shape, self.axes = space, shape, axes
        self.tx, self.ty = (Symbol(name, INT, const=True) for name in ("tx", "ty"))
        self.turn = Symbol("down", INT)  # Where a thread takes several positions down, one after another.
        self.ranges = {
            space.at[axis]: Range(Symbol(f"first_{axis}", INT, const=True), count, space.threads[axis])
            for axis, count in zip(axes, shape.counts, strict=False)
        }

    @property
    def threads(self) -> int:
        return self.shape.block[0] * self.shape.block[1]

    @property
    def has_helpers(self) -> bool:
        """Whether some threads only load."""
        return len(self.shape.counts) == 1 and self.shape.counts[0] < self.threads

    @property
    def takes_turns(self) -> bool:
        return self.shape.counts[1:] > self.shape.block[1:]

    @property
    def rank(self) -> Expr:
        across, down = self.shape.block
        if down == 1:
            return read(self.tx)
        return binary("+", binary("*", read(self.ty), number(across)), read(self.tx))

    @cached_property
    def offsets(self) -> Mapping[Symbol, Expr]:
        """Of a thread's own position, from the block's first."""
        across = self.rank if self.shape.counts[0] > self.shape.block[0] else read(self.tx)
        down = binary("+", read(self.ty), read(self.turn)) if self.takes_turns else read(self.ty)
        return dict(zip(self.ranges, (across, down), strict=False))

    def among_first(self, count: int) -> Expr:
        if count >= self.threads:
            return ir.TRUE
        if count == self.shape.block[0]:
            return binary("==", read(self.ty), number(0))
        return binary("<", self.rank, number(count))

    def position(self, at: Symbol, offset: Expr) -> Expr:
        return self.ranges[at].at(offset)

    def prologue(self) -> Body:
        """It leaves out the position down, if that is taken in turns."""
        body = [
            ir.Declare(symbol, converted(coordinate("threadIdx", axis), INT))
            for symbol, axis in ((self.tx, "x"), (self.ty, "y"))
        ]
        for new, old in zip("xyz", self.axes, strict=False):
            at, block = self.space.at[old], coordinate("blockIdx", new)
            if span := self.ranges.get(at):
                first = binary("*", block, converted(number(span.count), UNSIGNED))
                body.append(ir.Declare(span.first, converted(first, INT)))
            if not (self.takes_turns and new == "y"):
                body.append(ir.Declare(at, self.position(at, self.offsets[at]) if span else block))
        return tuple(body)


def counting(counter: Symbol, start: Expr, end: Expr, step: int, body: Body) -> ir.Loop:
    update = ir.Assign(counter, binary("+", read(counter), number(step)), sugar="++x" if step == 1 else "op=")
    return ir.Loop((ir.Declare(counter, start),), binary("<", read(counter), end), body, (update,))


def when(test: Expr, body: Body) -> Body:
    return body if test == ir.TRUE or not body else (ir.If(test, body),)
