"""Walking and rebuilding IR."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from halfconv.ir.nodes import (
    TRUE,
    AddressOf,
    Assign,
    Atomic,
    Barrier,
    Binary,
    Body,
    Collective,
    Declare,
    Expr,
    Function,
    Load,
    Loop,
    Node,
    Read,
    Stmt,
    Symbol,
    short_circuits,
)
from halfconv.limits import STEPS_TO_ANALYSE, spend

N = TypeVar("N", bound=Node)
Tree = Node | Iterable[Node]


_FIELD_NAMES: dict[type, tuple[str, ...]] = {}


def _field_names(node: Node) -> tuple[str, ...]:
    kind = type(node)
    if kind not in _FIELD_NAMES:
        _FIELD_NAMES[kind] = tuple(field.name for field in fields(node) if not field.kw_only)
    return _FIELD_NAMES[kind]


def children(node: Node) -> list[Node]:
    """Nodes never change, and every analysis walks them, so each keeps its list."""
    found: list[Node] | None = vars(node).get("_children")
    if found is None:
        found = vars(node)["_children"] = []
        for name in _field_names(node):
            value = getattr(node, name)
            if isinstance(value, Node):
                found.append(value)
            elif isinstance(value, tuple):
                found += value
    return found


def operands(node: Node) -> list[Expr]:
    spend(STEPS_TO_ANALYSE)
    return [child for child in children(node) if isinstance(child, Expr)]


def walk(tree: Tree, into_loops: bool = True) -> Iterator[Node]:
    """Every node, parents first, in source order."""
    found: list[Node] = []
    for root in [tree] if isinstance(tree, Node) else tree:
        found += _descendants(root) if into_loops else _outside_loops(root)
    spend(len(found))
    return iter(found)


def _descendants(root: Node) -> list[Node]:
    """Itself first. A statement keeps its list, which those around it copy."""
    found: list[Node] | None = vars(root).get("_descendants")
    if found is not None:
        return [root, *found]
    found, stack = [], children(root)[::-1]
    while stack:
        node = stack.pop()
        if isinstance(node, Stmt):
            found += _descendants(node)
        else:
            found.append(node)
            stack += reversed(children(node))
    if isinstance(root, Stmt):
        vars(root)["_descendants"] = found
    return [root, *found]


def _outside_loops(root: Node) -> list[Node]:
    if isinstance(root, Expr):
        return _descendants(root)
    inner = () if isinstance(root, Loop) else children(root)
    return [root, *(node for child in inner for node in _outside_loops(child))]


def find(tree: Tree, kind: type[N]) -> Iterator[N]:
    return iter([node for node in walk(tree) if isinstance(node, kind)])


def contains(tree: Tree, *kinds: type[Node], into_loops: bool = True) -> bool:
    return any(isinstance(node, kinds) for node in walk(tree, into_loops))


def meets(tree: Tree) -> bool:
    """Whether threads wait for each other in it."""
    return contains(tree, Barrier, Collective)


def surely_loaded(node: Node) -> Iterator[Load]:
    """The loads in its own operands that no `&&`, `||` or `?:` guards, inner ones first."""
    for part in operands(node)[: 1 if isinstance(node, Expr) and short_circuits(node) else None]:
        yield from surely_loaded(part)
    if isinstance(node, Load):
        yield node


def conjuncts(test: Expr) -> tuple[Expr, ...]:
    if isinstance(test, Binary) and test.op == "&&":
        return conjuncts(test.left) + conjuncts(test.right)
    return () if test == TRUE else (test,)


def reads(tree: Tree) -> set[Symbol]:
    return {node.symbol for node in find(tree, Read)}


def assigned(tree: Tree) -> set[Symbol]:
    """The variables that change after their declaration."""
    kinds = Assign | Atomic | AddressOf
    return {node.symbol for node in walk(tree) if isinstance(node, kinds) and node.symbol}


def declared(tree: Tree) -> list[Symbol]:
    return [node.symbol for node in find(tree, Declare)]


def defined(tree: Tree) -> set[Symbol]:
    """The variables that get a value in `tree`, so that an expression over them may not move out of it."""
    return assigned(tree) | set(declared(tree))


def module_variables(function: Function) -> list[Symbol]:
    symbols = (node.symbol for node in find(function.body, Read))
    return list(dict.fromkeys(symbol for symbol in symbols if symbol.space == "module"))


def changed(node: N, **changes: Any) -> N:
    """Like `replace`, but a macro's text no longer stands for an expression that differs."""
    if all(_identical(getattr(node, name), value) for name, value in changes.items()):
        return node
    if isinstance(node, Expr):
        changes.setdefault("macro", None)
    return replace(node, **changes)


def _identical(old: object, new: object) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True))
    return old is new if isinstance(old, Node) else old == new


def map_operands(node: N, change: Callable[[Expr], Expr]) -> N:
    """Changes the expressions directly under `node`."""
    spend(STEPS_TO_ANALYSE)
    changes: dict[str, object] = {}
    for name in _field_names(node):
        value = getattr(node, name)
        if isinstance(value, Expr):
            changes[name] = change(value)
        elif isinstance(value, tuple) and value and isinstance(value[0], Expr):
            changes[name] = tuple([change(item) for item in value])
    return changed(node, **changes)


def map_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    """Changes the statement lists directly under `stmt`."""
    spend(STEPS_TO_ANALYSE)
    values = ((name, getattr(stmt, name)) for name in _field_names(stmt))
    bodies = {name: v for name, v in values if isinstance(v, tuple) and v and isinstance(v[0], Stmt)}
    return changed(stmt, **{name: change(body) for name, body in bodies.items()})


def rewrite(node: N, rule: Callable[[Any], Any]) -> N:
    """Applies `rule` to every node, children first."""
    node = map_operands(node, lambda operand: rewrite(operand, rule))
    if isinstance(node, Stmt):
        result: N = rule(map_bodies(node, lambda body: rewrite_body(body, rule)))
    else:
        result = rule(node)
    return result


def rewrite_body(body: Body, rule: Callable[[Any], Any]) -> Body:
    return tuple([rewrite(stmt, rule) for stmt in body])


def without_variables(body: Body, symbols: set[Symbol]) -> Body:
    """Less their declarations and assignments, at any depth."""
    kept = (stmt for stmt in body if not (isinstance(stmt, Declare | Assign) and stmt.symbol in symbols))
    return tuple(map_bodies(stmt, lambda inner: without_variables(inner, symbols)) for stmt in kept)


def copied(expr: Expr) -> Expr:
    return replace(map_operands(expr, copied), macro=expr.macro)


def copied_body(body: Body) -> Body:
    return tuple(replace(map_bodies(map_operands(stmt, copied), copied_body)) for stmt in body)


def substitution(values: Mapping[Symbol, Expr | Symbol]) -> Callable[[Node], Node]:
    """A rule that renames symbols to symbols, and replaces the reads of others by expressions."""

    def rule(node: Node) -> Node:
        if not isinstance(node, Read | Declare | Assign | Atomic | AddressOf) or node.symbol is None:
            return node
        value = values.get(node.symbol)
        if isinstance(value, Symbol):
            retyped = {"type": value.type} if isinstance(node, Read) else {}
            return changed(node, symbol=value, **retyped)
        # Analyses tell expressions apart by identity, so each use gets its own copy.
        return copied(value) if value is not None and isinstance(node, Read) else node

    return rule
