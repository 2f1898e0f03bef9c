"""Turns `goto` and `switch` into branches and loops.

    if (a) goto done;                 if (!a) {              again: f();                do {
    f();                       ->       f();                 if (a) goto again;   ->      f();
    done: g();                        }                                                 } while (a);
                                      g();

Lowering leaves marks for labels and jumps, and each block removes those of its own labels. So a jump that
is left at the end goes into a block from outside.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from halfconv.diagnostics import Unsupported
from halfconv.ir import nodes as ir
from halfconv.ir.exits import always_exits, code_of, with_exits_flagged, without_exits
from halfconv.ir.nodes import Body, Expr, Stmt, Symbol
from halfconv.ir.traverse import (
    assigned,
    contains,
    copied,
    find,
    map_bodies,
    reads,
    rewrite_body,
    substitution,
    walk,
)
from halfconv.ir.types import BOOL, Array, Opaque


@dataclass(frozen=True)
class Label(Stmt):
    name: str


@dataclass(frozen=True)
class Jump(Stmt):
    label: str


@dataclass(frozen=True)
class _Exit(Stmt):
    """A jump to the label that is being removed."""


@dataclass
class Case:
    """The statements from one group of a switch's labels to the next."""

    tests: list[Callable[[Expr], Expr]] = field(default_factory=list)  # Of the selector.
    is_default: bool = False
    body: Body = ()


def without_labels(body: Body) -> Body:
    while labels := [(position, stmt) for position, stmt in enumerate(body) if isinstance(stmt, Label)]:
        position, label = labels[0]
        before, after = body[:position], body[position + 1 :]
        if label.name in _targets(after):
            before, after = _looped(before, label, after)
        body = _skipping(before, label.name, after)
    return body


def chosen_case(selector: Expr, cases: Sequence[Case]) -> Body:
    """`selector` may be read again in any case."""
    shared, bodies, _ = _widened([case.body for case in cases], ())
    runs: list[list[Case]] = [[]]
    for case, body in zip(cases, bodies, strict=True):
        if case.tests or case.is_default:  # Nothing reaches the statements above the first label.
            runs[-1].append(replace(case, body=without_labels(body)))
            if always_exits(runs[-1][-1].body, (ir.Break, ir.Continue, ir.Return, Jump)):
                runs.append([])

    def matches(cases: Sequence[Case]) -> Expr:
        tests = [test(copied(selector)) for case in cases for test in case.tests]
        return reduce(lambda left, right: ir.binary("||", left, right), tests)

    def fallen_through(run: list[Case]) -> Body:
        body: list[Stmt] = []
        for count, case in enumerate(run[:-1], 1):
            has_default = any(one.is_default for one in run[:count])
            entered = ir.negation(matches(run[count:])) if has_default else matches(run[:count])
            body.append(ir.If(entered, _unwrapped(case.body)))
        return _unwrapped(without_exits((*body, *run[-1].body), ir.Break, "left_switch"))

    default = next((run for run in runs if any(case.is_default for case in run)), None)
    chain = fallen_through(default) if default else ()
    for run in reversed(runs):
        if run and run is not default:
            chain = (ir.If(matches(run), fallen_through(run), chain if code_of(chain) else ()),)
    body = (*shared, *chain)
    return (ir.Block(body),) if any(isinstance(stmt, ir.Declare) for stmt in body) else body


def _unwrapped(body: Body) -> Body:
    if len(code_of(body)) != 1:
        return body
    return tuple(inner for stmt in body for inner in (stmt.body if isinstance(stmt, ir.Block) else (stmt,)))


def _targets(tree: Body | Stmt) -> set[str]:
    return {jump.label for jump in find(tree, Jump)}


def _replaced(body: Body, old: Stmt, new: Body, into_loops: bool = True) -> Body:
    def inside(stmt: Stmt) -> Body:
        if stmt == old:
            return tuple(replace(one, span=stmt.span) for one in new)
        if isinstance(stmt, ir.Loop) and not into_loops:
            return (stmt,)
        return (map_bodies(stmt, lambda inner: _replaced(inner, old, new, into_loops)),)

    return tuple(one for stmt in body for one in inside(stmt))


def _skipping(before: Body, label: str, after: Body) -> Body:
    """Joins the two, where each jump to `label` skips the rest of the first."""
    first = next((position for position, stmt in enumerate(before) if label in _targets(stmt)), None)
    if first is None:
        return before + after
    shared, (skipped,), after = _widened([before[first:]], after)
    structured = without_exits(_replaced(skipped, Jump(label), (_Exit(),)), _Exit, f"to_{label}")
    return (*before[:first], *shared, *structured, *after)


def _looped(before: Body, label: Label, after: Body) -> tuple[Body, Body]:
    """Makes a loop of the statements from `label` to the last jump back."""
    inner, end = {label.name}, 0
    for position, stmt in enumerate(after):
        if _targets(stmt) & inner:
            inner |= {one.name for one in after[end:position] if isinstance(one, Label)}
            end = position + 1
    body, after = after[:end], after[end:]
    for name in sorted((inner - {label.name}) & _targets(before)):  # These enter at the top, and jump on.
        flag = Symbol(f"enters_at_{name}", BOOL)
        entering = (ir.Assign(flag, ir.TRUE), Jump(label.name))
        before = (ir.Declare(flag, ir.FALSE), *_replaced(before, Jump(name), entering))
        body = (ir.If(ir.read(flag), (ir.Assign(flag, ir.FALSE), Jump(name))), *body)

    match body[-1]:
        case ir.If(condition, (Jump(target),), ()) if target == label.name not in _targets(body[:-1]):
            body, again = body[:-1], None
        case _:
            again = Symbol(f"to_{label.name}", BOOL)
            condition = ir.read(again)
    shared, (body,), (test, *rest) = _widened([body], (ir.If(condition, ()), *after))
    assert isinstance(test, ir.If)
    body, leaving = without_labels(body), list[Stmt]()
    for stmt, name in ((ir.Break(), "breaks"), (ir.Continue(), "continues")):
        if contains(body, type(stmt), into_loops=False):  # It belongs to a loop or switch further out.
            flag = Symbol(name, BOOL)
            body = _replaced(body, stmt, (ir.Assign(flag, ir.TRUE), ir.Break()), into_loops=False)
            shared += (ir.Declare(flag, ir.FALSE),)
            leaving.append(ir.If(ir.read(flag), (stmt,)))
    if again:
        body = with_exits_flagged(_replaced(body, Jump(label.name), (_Exit(),)), _Exit, again)
        body, shared = (ir.Assign(again, ir.FALSE), *body), (*shared, ir.Declare(again))
    loop = ir.Loop((), test.condition, body, tests_first=False, span=label.span)
    return before, (*shared, loop, *leaving, *rest)


def _named(tree: Body) -> set[Symbol]:
    return reads(tree) | assigned(tree)


def _widened(parts: Sequence[Body], after: Body) -> tuple[Body, list[Body], Body]:
    """Takes out the declarations that must outlive their part, once that is in braces."""
    shared, bodies, renamed = list[Stmt](), list[Body](), dict[Symbol, Symbol]()
    everything = (*(stmt for part in parts for stmt in part), *after)
    for count, part in enumerate(parts, 1):
        later = _named((*(stmt for other in parts[count:] for stmt in other), *after))
        body: list[Stmt] = []
        for stmt in reversed(part):
            if isinstance(stmt, ir.Declare) and stmt.symbol in later:
                later |= reads(stmt.extents)
        for stmt in part:
            if not isinstance(stmt, ir.Declare) or stmt.symbol not in later:
                body.append(stmt)
                continue
            symbol = stmt.symbol
            earlier = everything[: next(at for at, one in enumerate(everything) if one is stmt)]
            if symbol.authored and any(one.name == symbol.name for one in _named(earlier)):
                raise _out_of_scope(symbol)
            if stmt.value is None or _is_constant(stmt):
                shared.append(stmt)
                continue
            if isinstance(symbol.type, Array | Opaque):
                raise _out_of_scope(symbol)
            if symbol.const:
                renamed[symbol] = replace(symbol, const=False)
            shared.append(replace(stmt, value=None))
            body.append(ir.Assign(symbol, stmt.value, span=stmt.span))
        bodies.append(tuple(body))
    for stmt in find(everything, ir.Declare):
        for symbol in reads(stmt.extents) & renamed.keys():
            raise _out_of_scope(symbol)
    rename = substitution(renamed)
    first, *bodies, after = (rewrite_body(body, rename) for body in (tuple(shared), *bodies, after))
    return first, bodies, after


def _is_constant(declaration: ir.Declare) -> bool:
    kinds = ir.Declare | ir.Literal | ir.Unary | ir.Binary | ir.Convert | ir.Aggregate
    return declaration.symbol.const and all(isinstance(node, kinds) for node in walk(declaration))


def _out_of_scope(symbol: Symbol) -> Unsupported:
    reason = f"it jumps across the declaration of {symbol.name}; declare that above the jumps and labels"
    return Unsupported(reason, symbol.span)
