"""The order and nesting of a host function's text, and where its integer variables change."""

from collections import defaultdict
from functools import cached_property

from halfconv.frontend.clang import Cursor
from halfconv.frontend.constants import key_of
from halfconv.host.expressions import bare
from halfconv.host.words import Words
from halfconv.ir.types import bits_of, is_integer

LOOPS = ("FOR_STMT", "WHILE_STMT", "DO_STMT", "CXX_FOR_RANGE_STMT")
_SCANS = ("scanf", "fscanf", "sscanf", "fread")  # They keep no address that they are given.
_JUMPS = ("GOTO_STMT", "INDIRECT_GOTO_STMT")


class Outline:
    """Positions count the nodes of the tree, parents first, so that macros do not confuse them."""

    def __init__(self, definition: Cursor, words: Words) -> None:
        self.definition, self.words = definition, words
        self.nodes: list[Cursor] = []
        self._parents: list[int] = []
        pending = [(definition, -1)]
        while pending:
            cursor, parent = pending.pop()
            pending += [(child, len(self.nodes)) for child in reversed(cursor.children)]
            self.nodes.append(cursor)
            self._parents.append(parent)
        self._ends = list(range(len(self.nodes)))
        for position in range(len(self.nodes) - 1, 0, -1):
            parent = self._parents[position]
            self._ends[parent] = max(self._ends[parent], self._ends[position])
        self._by_hash: dict[int, list[int]] = defaultdict(list)
        for position, cursor in enumerate(self.nodes):
            self._by_hash[hash(cursor)].append(position)

    def position(self, cursor: Cursor) -> int | None:
        alike = (one for one in self._by_hash[hash(cursor)] if self.nodes[one].kind == cursor.kind)
        return next((one for one in alike if key_of(self.nodes[one]) == key_of(cursor)), None)

    def around(self, position: int) -> list[int]:
        """Innermost first."""
        found = []
        while (position := self._parents[position]) >= 0:
            found.append(position)
        return found

    def loops_around(self, position: int) -> list[Cursor]:
        nodes = (self.nodes[one] for one in self.around(position))
        return [one for one in nodes if one.kind in LOOPS and not _runs_once(one)]

    def is_in_lambda(self, position: int) -> bool:
        return any(self.nodes[one].kind == "LAMBDA_EXPR" for one in self.around(position))

    def is_in_scope(self, declaration: int, position: int) -> bool:
        scope = next(one for one in self.around(declaration) if self.nodes[one].kind != "DECL_STMT")
        return self._ends[declaration] < position <= self._ends[scope]

    @cached_property
    def _declarations(self) -> list[int]:
        kinds = ("VAR_DECL", "PARM_DECL", "ENUM_CONSTANT_DECL")
        return [position for position, cursor in enumerate(self.nodes) if cursor.kind in kinds]

    def variables_at(self, position: int) -> list[int]:
        """Those that their names mean there, innermost first."""
        named = {self.nodes[one].name: one for one in self._declarations if self.is_in_scope(one, position)}
        return sorted(named.values(), reverse=True)

    def writes(self, declaration: int) -> list[int] | None:
        """What changes an integer variable. None if something out of sight may."""
        variable = self.nodes[declaration]
        is_plain = is_integer(variable.type) and bits_of(variable.type) >= 32 and not variable.holds_volatile
        if not is_plain or variable.storage in ("STATIC", "EXTERN") or self.is_in_lambda(declaration):
            return None
        within = self.words.real(self.definition.place)
        if self.words.unseen(variable.name, lambda use: use in within and not self.words.is_member(use)):
            return None
        found = []
        for position, use in enumerate(self.nodes) if not variable.holds_const else ():
            if use.kind == "DECL_REF_EXPR" and use.name == variable.name and use.referenced == variable:
                user, *outer = (one for one in self.around(position) if self.nodes[one].kind != "PAREN_EXPR")
                if _only_reads(self.nodes[user]):
                    continue
                if not self._is_write(user, outer) or self.is_in_lambda(position):
                    return None
                found.append(user)
        return found

    def _is_write(self, user: int, outer: list[int]) -> bool:
        cursor = self.nodes[user]
        if cursor.kind in ("BINARY_OPERATOR", "COMPOUND_ASSIGNMENT_OPERATOR"):
            return cursor.name != "," and self.nodes[outer[0]].kind != "VAR_DECL"
        if cursor.kind == "UNARY_OPERATOR" and cursor.unary_operator == "&":
            call = next(self.nodes[one] for one in outer if self.nodes[one].kind != "UNEXPOSED_EXPR")
            return call.kind == "CALL_EXPR" and call.name in _SCANS
        if cursor.kind == "CALL_EXPR":
            return cursor.name == "operator>>" and bool(cursor.referenced and not cursor.referenced.is_users)
        return cursor.kind == "UNARY_OPERATOR" and "x" in cursor.unary_operator

    def is_settled(self, declaration: int, position: int) -> bool:
        """Whether it keeps the value that it has at `position` for the rest of its life."""
        writes = self.writes(declaration)
        if writes is None or self.is_in_lambda(position) or (writes and self.jumps):
            return False
        for write in writes:
            loops = (one for one in self.around(write) if self.nodes[one].kind in LOOPS)
            # A loop makes a variable anew only if its body declares it.
            kept = [loop for loop in loops if not self._body_holds(loop, declaration)]
            statement = next(one for one in (write, *self.around(write)) if self._is_whole(one))
            if position <= self._ends[max([statement, *kept], key=self._ends.__getitem__)]:
                return False
        return True

    def _is_whole(self, position: int) -> bool:
        """Whether it is no part of a larger expression, whose operands have no order."""
        return not self.nodes[self._parents[position]].is_expression

    def is_made_with(self, declaration: int, other: int) -> bool:
        """Whether a variable is made anew whenever another is."""
        loops = (one for one in self.around(other) if self.nodes[one].kind in LOOPS)
        return not self.jumps and all(self._body_holds(loop, declaration) for loop in loops)

    def _body_holds(self, loop: int, position: int) -> bool:
        between = [one for one in self.around(position) if one > loop]
        return loop in self.around(position) and any(
            self.nodes[one].kind == "COMPOUND_STMT" for one in between
        )

    @cached_property
    def jumps(self) -> bool:
        """Whether a `goto` may lead back, and so make a loop."""
        labels = {one.name: at for at, one in enumerate(self.nodes) if one.kind == "LABEL_STMT"}
        return any(
            one.kind in _JUMPS and labels.get(one.children[0].name if one.children else "", 0) < at
            for at, one in enumerate(self.nodes)
        )


def _only_reads(user: Cursor) -> bool:
    """Whether it takes its operand's value, or makes it const. A call with an error has the same kind."""
    return user.kind == "UNEXPOSED_EXPR" and len(user.children) == 1 and is_integer(user.type)


def _runs_once(loop: Cursor) -> bool:
    return loop.kind == "DO_STMT" and bare(loop.children[-1]).constant == 0
