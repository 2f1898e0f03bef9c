"""Sets of pointers that must have one element type.

A cell stands for the innermost type in a declaration, so `p`, `&p` and `p + 1` share one. Whatever copies
a pointer joins two cells, as in Steensgaard's analysis. The cell of a struct has a cell for each member.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from halfconv.diagnostics import Span


@dataclass(frozen=True)
class Reason:
    """Why a buffer stays float."""

    text: str
    span: Span


class Cell:
    def __init__(self) -> None:
        self._parent = self
        self._members: dict[str, Cell] = {}

    @property
    def root(self) -> "Cell":
        """The one cell that stands for all that are joined."""
        cell = self
        while cell._parent is not cell:
            cell._parent = cell._parent._parent
            cell = cell._parent
        return cell

    @property
    def members(self) -> dict[str, "Cell"]:
        return self.root._members

    def member(self, path: str) -> "Cell":
        """`path` is a name, or several with dots between."""
        cell = self
        for name in filter(None, path.split(".")):
            cell = cell.members.setdefault(name, Cell())
        return cell.root

    def join(self, other: "Cell") -> None:
        pending = [(self, other)]
        while pending:
            first, second = (cell.root for cell in pending.pop())
            if first is not second:
                second._parent = first
                pending += [
                    (first._members.setdefault(name, cell), cell) for name, cell in second._members.items()
                ]

    def reachable(self, path: str = "", above: tuple["Cell", ...] = ()) -> Iterator[tuple[str, "Cell"]]:
        """Its root and those of its members at any depth, each with its path from `path`."""
        if self.root not in above:
            yield path, self.root
            for name, cell in list(self.members.items()):
                yield from cell.reachable(f"{path}.{name}".lstrip("."), (*above, self.root))
