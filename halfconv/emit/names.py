"""Keeps each name meaning what it did, although inlining moved it into another scope.

float &r = a;                        {
{ float a = 2; r += a; }      ->       float a2 = 2;
                                       a += a2;
                                     }
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from halfconv.frontend.program import Kernel, Program
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Function, Symbol
from halfconv.ir.traverse import children, declared, rewrite_body, substitution, walk

Scope = dict[str, list[Symbol]]  # Innermost last.
_SYNONYMS = {"lane": ("slot",), "first": ("first_thread",), "threads": ("launched_threads",)}


def spellings(name: str) -> Iterator[str]:
    """What a generated variable may be called, best first."""
    yield from (name, *_SYNONYMS.get(name, ()))
    yield from (f"{name}{number}" for number in count(2))


def unshadowed(function: Function) -> Function:
    """A variable of the author's gives up its name if that would hide one that is still in use."""
    own = [one for one in (*function.parameters, *declared(function.body)) if one.authored]
    counts = Counter(map(_word, own))
    if all(count == 1 for count in counts.values()):
        return function
    hiding: set[Symbol] = set()

    def visit(body: Body, outer: Scope, here: set[str]) -> Scope:
        """`here` has the names that C++ would not let `body` declare again."""
        scope = dict(outer)
        for stmt in body:
            if isinstance(stmt, ir.Declare) and stmt.symbol.authored:
                name = stmt.symbol.name
                hiding.update([stmt.symbol] * (name in here))
                scope[name], here = [*scope.get(name, ()), stmt.symbol], here | {name}
            inner = visit(stmt.start, scope, set()) if isinstance(stmt, ir.Loop) else scope
            for node in (stmt, *walk(one for one in children(stmt) if isinstance(one, ir.Expr))):
                if isinstance(node, ir.Read | ir.Assign | ir.Atomic) and node.symbol:
                    alike = inner.get(_word(node.symbol), [])
                    if node.symbol in alike:
                        later = alike[alike.index(node.symbol) + 1 :]
                        hiding.update(one for one in later if one not in function.parameters)
            match stmt:
                case ir.Loop():
                    visit(stmt.step, inner, set())
                    visit(stmt.body, inner, {one.name for one in declared(stmt.start) if one.authored})
                case ir.If():
                    visit(stmt.then, scope, set())
                    visit(stmt.otherwise, scope, set())
                case ir.Block():
                    visit(stmt.body, scope, set())
        return scope

    parameters: Scope = {}
    for parameter in (one for one in function.parameters if one.authored):
        parameters.setdefault(_word(parameter), []).append(parameter)
    visit(function.body, parameters, set(parameters))
    renamed = {symbol: replace(symbol, authored=False) for symbol in hiding}
    return replace(function, body=rewrite_body(function.body, substitution(renamed))) if renamed else function


def _word(symbol: Symbol) -> str:
    return symbol.name.partition(".")[0]


def namespace_members(program: Program, kernel: Kernel) -> set[str]:
    """The names that may mean something else where the kernel stands than they do at file scope."""
    enumerations = (one for one in program.declarations if one.kind == "ENUM_DECL")
    names = {
        *program.declared_names,
        *(
            "::".join([*one.qualified_name.split("::")[:-1], constant.name])
            for one in enumerations
            if one.scopes
            for constant in one.children
        ),
    }
    paths = (name.split("::") for name in names if not name.startswith("halfconv::"))
    members = {word for path in paths for word in path[1:] if word.isidentifier()}
    return members - program.macros.definitions.keys() - set(kernel.template.names if kernel.template else ())
