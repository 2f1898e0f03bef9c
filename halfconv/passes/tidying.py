"""Makes a packed entry easier to read, and changes nothing that it does.

const unsigned first = (...) * 8;
int i = first;                                        int i = (...) * 8;
const auto x_lanes = load<8>(&x[i]);        ->        const auto x_lanes = load<8>(&x[i]);
const auto x_lanes2 = load<8>(&x[i + n]);             const auto x_plus_n = load<8>(&x[i + n]);
"""

from dataclasses import replace

from halfconv.analysis.polynomial import Polynomial, local_form, variable_atom
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Body, Expr, Function, Stmt, Symbol
from halfconv.ir.traverse import find, map_bodies, reads, rewrite, rewrite_body, substitution
from halfconv.ir.types import Pack, Pointer

_LOADED = "_lanes"  # Ends the name that packing gives to a load.
_LONGEST_NAME = 32


def tidied(function: Function) -> Function:
    body = _without_first_copy(function.body)
    names: dict[Symbol, Symbol] = {}
    _name_neighbours(body, {}, names)
    return replace(function, body=rewrite_body(body, substitution(names)) if names else body)


def _without_first_copy(body: Body) -> Body:
    """The first variable is the thread's position, which is the same wherever it is worked out."""
    match body:
        case [ir.Declare(Symbol(authored=False, const=True) as first, ir.Binary() as value), *rest]:
            uses = [stmt for stmt in rest for node in find(stmt, ir.Read) if node.symbol is first]
            if len(uses) == 1 and isinstance(uses[0], ir.Declare) and _is_of_coordinates(value):
                rule = substitution({first: value})
                return tuple(rewrite(stmt, rule) if stmt is uses[0] else stmt for stmt in rest)
    return body


def _is_of_coordinates(value: Expr) -> bool:
    return all(
        isinstance(one, ir.Coordinate | ir.Literal | ir.Binary | ir.Convert) for one in find(value, Expr)
    )


def _name_neighbours(body: Body, outer: dict[str, Expr], names: dict[Symbol, Symbol]) -> Body:
    """`outer` has the address of each load whose name is in scope."""
    scope = dict(outer)
    for stmt in body:
        if isinstance(stmt, ir.Declare) and (address := _loaded_from(stmt)):
            name = stmt.symbol.name
            if name not in scope:
                scope[name] = address
            elif words := _distance(scope[name], address):
                better = f"{name.removesuffix(_LOADED)}_{words}"
                names[stmt.symbol] = replace(
                    stmt.symbol, name=better if len(better) <= _LONGEST_NAME else name
                )
        map_bodies(stmt, lambda inner: _name_neighbours(inner, scope, names))
    return body


def _loaded_from(stmt: Stmt) -> Expr | None:
    match stmt:
        case ir.Declare(Symbol(name, Pack(), authored=False), ir.Helper(_, arguments)) if name.endswith(
            _LOADED
        ):
            return next((one for one in arguments if isinstance(one.type, Pointer)), None)
    return None


def _distance(start: Expr, end: Expr) -> str | None:
    """In words, such as "minus_width_plus_1", if variables and numbers are all that it takes."""
    (base, first), (other, second) = ir.subscript(start), ir.subscript(end)
    if base != other:
        return None
    gap: Polynomial = local_form(second) - local_form(first)
    names = {variable_atom(symbol): symbol.name.rpartition(".")[2] for symbol in reads((first, second))}
    names |= {one: one.name for one in gap.atoms if one.kind == "constant" and one.name.isidentifier()}
    words = []
    for atoms, factor in gap.terms:
        if not names.keys() >= set(atoms):
            return None
        factors = [str(abs(factor))] * (abs(factor) != 1 or not atoms) + sorted(names[one] for one in atoms)
        words.append((not atoms, "_".join(["plus" if factor > 0 else "minus", *factors])))
    return "_".join(word for _, word in sorted(words)) or "again"
