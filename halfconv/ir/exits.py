"""Turns early exits into structure, so that every thread reaches the end of a body.

    if (i >= n) return;             if (i < n) {
    y[i] = x[i];             ->       y[i] = x[i];
                                    }

An exit that cannot be an `else`, such as a return inside a loop, sets a flag that the rest tests.
"""

from dataclasses import replace

from halfconv.ir.nodes import (
    FALSE,
    TRUE,
    Assign,
    Binary,
    Block,
    Body,
    Break,
    Comment,
    Continue,
    Convert,
    Coordinate,
    Declare,
    If,
    Literal,
    Loop,
    Read,
    Return,
    Stmt,
    Symbol,
    binary,
    negation,
    read,
)
from halfconv.ir.traverse import contains, copied, declared, map_bodies, walk
from halfconv.ir.types import BOOL


def without_returns(body: Body, result: Symbol | None = None) -> Body:
    """Returned values are assigned to `result`."""
    return _Structurer(Return, Symbol("returned", BOOL), result).run(body)


def without_exits(body: Body, kind: type[Stmt], name: str = "skipped") -> Body:
    """Each `kind` of statement skips the rest of `body`. Inner loops keep their `break` and `continue`."""
    return _Structurer(kind, Symbol(name, BOOL)).run(body)


def with_exits_flagged(body: Body, kind: type[Stmt], flag: Symbol) -> Body:
    """The same, and each sets the caller's `flag`, which must be false on entry."""
    return _Structurer(kind, flag).body(body, flagged=True, in_loop=False)


def without_breaks(loop: Loop) -> Body:
    """The declaration of a flag, and a loop that tests it and has no `break` or `continue` of its own.

    A loop with no `break` comes back alone and unchanged. The step is skipped after a break, unless
    nothing could tell: a counter that dies with the loop stays in the header, where analyses look for it.
    """
    if not contains(loop.body, Break, into_loops=False):
        return (loop,)
    flag = Symbol("stopped", BOOL)
    running = negation(read(flag))
    body, step = with_exits_flagged(without_exits(loop.body, Continue), Break, flag), loop.step
    if not all(_is_harmless(stmt, declared(loop.start)) for stmt in step):
        body, step = _joined(body, (If(running, step),)), ()
    condition = copied(running) if loop.condition == TRUE else binary("&&", copied(running), loop.condition)
    return Declare(flag, FALSE), replace(loop, condition=condition, body=body, step=step)


def _is_harmless(step: Stmt, counters: list[Symbol]) -> bool:
    if not isinstance(step, Assign) or step.symbol not in counters:
        return False
    return all(
        isinstance(node, Read | Literal | Coordinate | Convert)
        or (isinstance(node, Binary) and node.op in ("+", "-", "*", "<<", ">>"))
        for node in walk(step.value)
    )


def without_continues(body: Body) -> Body:
    def in_statement(stmt: Stmt) -> Stmt:
        stmt = map_bodies(stmt, without_continues)
        if isinstance(stmt, Loop) and contains(stmt.body, Continue, into_loops=False):
            return replace(stmt, body=without_exits(stmt.body, Continue))
        return stmt

    return tuple(in_statement(stmt) for stmt in body)


def always_exits(body: Body, kinds: tuple[type[Stmt], ...] = (Return, Break, Continue)) -> bool:
    for stmt in body:
        match stmt:
            case If(_, then, otherwise) if always_exits(then, kinds) and always_exits(otherwise, kinds):
                return True
            case Block(inner) if always_exits(inner, kinds):
                return True
        if isinstance(stmt, kinds):
            return True
    return False


def code_of(body: Body) -> Body:
    return tuple(stmt for stmt in body if not isinstance(stmt, Comment))


class _Structurer:
    def __init__(self, kind: type[Stmt], flag: Symbol, result: Symbol | None = None) -> None:
        self.kind, self.flag, self.result = kind, flag, result
        self.flag_is_used = False

    def run(self, body: Body) -> Body:
        body = self.body(body, flagged=False, in_loop=False)
        return (Declare(self.flag, FALSE), *body) if self.flag_is_used else body

    def exits(self, body: Body) -> bool:
        return contains(body, self.kind, into_loops=self.kind not in (Break, Continue))

    def body(self, body: Body, flagged: bool, in_loop: bool) -> Body:
        """`flagged` says that code further out needs to be told of an exit."""
        for position, stmt in enumerate(body):
            if self.exits((stmt,)):
                return body[:position] + self.split(stmt, body[position + 1 :], flagged, in_loop)
        return body

    def split(self, stmt: Stmt, rest: Body, flagged: bool, in_loop: bool) -> Body:
        def inner(body: Body, flagged: bool = flagged) -> Body:
            return self.body(body, flagged, in_loop)

        if isinstance(stmt, self.kind):
            return self.leave(stmt, rest, flagged, in_loop)
        if isinstance(stmt, Loop):
            flag_inside = flagged or in_loop or bool(code_of(rest))
            loop = replace(stmt, body=self.body(stmt.body, flag_inside, in_loop=True))
            if in_loop:
                return loop, If(read(self.flag), (Break(),)), *inner(rest)
            return loop, *self.unless_exited(inner(rest))
        if in_loop:  # The exit becomes a `break`, which skips the rest by itself.
            return map_bodies(stmt, inner), *inner(rest)
        if rest and isinstance(remark := rest[0], Comment) and remark.trailing:  # It speaks of the exit.
            return replace(remark, trailing=False), *self.split(stmt, rest[1:], flagged, in_loop)
        if isinstance(stmt, If) and always_exits(stmt.then, (self.kind,)):
            return _branch(stmt, inner(stmt.then), inner(_joined(stmt.otherwise, rest)))
        if isinstance(stmt, If) and always_exits(stmt.otherwise, (self.kind,)):
            return _branch(stmt, inner(_joined(stmt.then, rest)), inner(stmt.otherwise))
        flag_inside = flagged or bool(code_of(rest))
        return map_bodies(stmt, lambda body: inner(body, flag_inside)), *self.unless_exited(inner(rest))

    def leave(self, stmt: Stmt, rest: Body, flagged: bool, in_loop: bool) -> Body:
        steps: list[Stmt] = []
        if isinstance(stmt, Return) and stmt.value is not None and self.result:
            steps.append(Assign(self.result, stmt.value, span=stmt.span))
        if flagged:
            self.flag_is_used = True
            steps.append(Assign(self.flag, TRUE, span=stmt.span))
        if in_loop:
            steps.append(Break(span=stmt.span))
        return *steps, *(comment for comment in rest[:1] if isinstance(comment, Comment) and comment.text)

    def unless_exited(self, rest: Body) -> Body:
        return (If(negation(read(self.flag)), rest),) if code_of(rest) else rest


def _joined(first: Body, rest: Body) -> Body:
    """Names declared in `first` must not capture those that `rest` reads."""
    return (Block(first), *rest) if declared(first) and code_of(rest) else first + rest


def _branch(stmt: If, then: Body, otherwise: Body) -> Body:
    if code_of(then):
        return (replace(stmt, then=then, otherwise=otherwise),)
    return (If(negation(stmt.condition), then + otherwise, span=stmt.span),)
