"""What users state about a kernel, in `#pragma halfconv` or in `halfconv.toml`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from halfconv.configuration import configuration_of, read_configuration
from halfconv.diagnostics import Error, Span, listed
from halfconv.frontend.formula import Formula, Number
from halfconv.frontend.macros import Macros
from halfconv.ir.nodes import Symbol
from halfconv.ir.types import Pointer

_USAGE = {
    "size": "size(buffer, elements)",
    "range": "range(name, least, greatest)",
    "value": "value(name, number)",
    "grid": "grid(x, y, z)",
    "block": "block(x, y, z)",
    "shared": "shared(bytes)",
    "keep": "keep(buffer, ...)",
    "width": "width(1, 2, 4 or 8)",
}


@dataclass(frozen=True)
class Clause:
    name: str
    arguments: tuple[str, ...]
    span: Span


@dataclass
class Hints:
    sizes: dict[str, Formula] = field(default_factory=dict)
    ranges: dict[str, tuple[Formula, Formula]] = field(default_factory=dict)
    values: dict[str, Formula] = field(default_factory=dict)
    geometry: dict[str, tuple[Formula, ...]] = field(default_factory=dict)  # By "grid" and "block".
    shared: Formula | None = None  # Bytes of dynamic shared memory.
    keep: set[str] = field(default_factory=set)
    width: int | None = None
    constants: dict[str, Number] = field(default_factory=dict)  # The macros that the formulas name.

    def evaluate(
        self, formula: Formula, arguments: Mapping[str, Number], inside: tuple[str, ...] = ()
    ) -> Number:
        """`inside` names the values being worked out, so that one stated in terms of itself is an error."""

        def value_of(name: str) -> Number:
            known = {**self.constants, **arguments}
            if name in known:
                return known[name]
            if name not in self.values or name in inside:
                raise Error("bad-hint", formula.span, f"`{name}` has no value; add value({name}, NUMBER)")
            return self.evaluate(self.values[name], arguments, (*inside, name))

        return formula.evaluate(value_of)

    def range_of(self, name: str, arguments: Mapping[str, Number]) -> tuple[Number, Number] | None:
        if name not in self.ranges:
            return None
        low, high = self.ranges[name]
        return self.evaluate(low, arguments), self.evaluate(high, arguments)

    def fixed_ranges(self) -> dict[str, tuple[Number, Number]]:
        """The declared ranges that do not depend on other arguments."""
        return {
            name: (self.evaluate(low, {}), self.evaluate(high, {}))
            for name, (low, high) in self.ranges.items()
            if low.names | high.names <= self.constants.keys()
        }

    def extents(self, which: str, arguments: Mapping[str, Number]) -> tuple[int, int, int] | None:
        """Of the "grid" or the "block"."""
        if which not in self.geometry:
            return None
        formulas = self.geometry[which]
        x, y, z, *_ = [*(int(self.evaluate(formula, arguments)) for formula in formulas), 1, 1]
        if min(x, y, z) < 1 or (which == "block" and x * y * z > 1024):
            raise Error("bad-hint", formulas[0].span, f"({x}, {y}, {z}) is not a possible {which}")
        return x, y, z


@cache
def _grammar() -> Any:
    from lark import Lark  # Most files have no pragmas, and should not wait for this.

    grammar = files("halfconv.grammars").joinpath("pragma.lark").read_text()
    return Lark(grammar, parser="lalr", propagate_positions=True)


def parse_pragma(text: str, span: Span) -> list[Clause]:
    from lark import UnexpectedInput

    try:
        tree = _grammar().parse(text)
    except UnexpectedInput:
        advice = "write clauses such as size(x, n * m) range(x, -1, 1)"
        raise Error("bad-hint", span, f"cannot read `#pragma halfconv {text}`; {advice}") from None
    return [
        Clause(
            str(name), tuple(text[part.meta.start_pos : part.meta.end_pos].strip() for part in parts), span
        )
        for name, *parts in (clause.children for clause in tree.children)
    ]


def configured_clauses(source: str) -> dict[str, list[Clause]]:
    """For each kernel name, from the nearest `halfconv.toml` at or above `source`."""
    path = configuration_of(source)
    if path is None:
        return {}
    configuration = read_configuration(path)
    found = {}
    for name, table in configuration.kernels.items():
        for key in (key for key in table if key not in _USAGE):  # Also for a kernel of another file.
            raise _unknown(key, configuration.span_of(key))
        found[name] = list(_clauses(table, configuration.span_of(name)))
    return found


def _unknown(name: str, span: Span) -> Error:
    return Error("bad-hint", span, f"unknown hint `{name}`; the hints are {listed(list(_USAGE))}")


def _clauses(table: dict[str, Any], span: Span) -> Iterator[Clause]:
    def words(value: Any) -> tuple[str, ...]:
        return tuple(map(str, value)) if isinstance(value, list) else (str(value),)

    def subjects(entries: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        """TOML reads `m.value = 1` as a table inside a table."""
        for key, value in entries.items():
            yield from (
                subjects(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
            )

    for name, value in table.items():
        if isinstance(value, dict):
            yield from (Clause(name, (subject, *words(rest)), span) for subject, rest in subjects(value))
        else:
            yield Clause(name, words(value), span)


def gather(
    clauses: Sequence[Clause], parameters: Sequence[Symbol], macros: Macros, given: Mapping[str, int]
) -> Hints:
    """Checks the clauses against a kernel's parameters. A later clause overrides an earlier one.

    `given` has the values of a template's constants.
    """
    hints = Hints()
    buffers = [symbol.name for symbol in parameters if isinstance(symbol.type, Pointer)]
    scalars = [symbol.name for symbol in parameters if symbol.name not in buffers]

    def constant(name: str, span: Span, inside: tuple[str, ...] = ()) -> Number:
        if name in given:
            return given[name]
        macro = macros.definitions.get(name)
        if macro is None or macro.takes_arguments or name in inside:
            raise Error("bad-hint", span, f"`{name}` is neither a scalar parameter nor a numeric macro")
        return Formula(macro.body, span).evaluate(lambda inner: constant(inner, span, (*inside, name)))

    def formula(text: str, span: Span) -> Formula:
        result = Formula(text, span)
        hints.constants |= {name: constant(name, span) for name in result.names if name not in scalars}
        result.check()
        return result

    def subject(name: str, allowed: list[str], clause: Clause) -> str:
        if name not in allowed:
            choices = f"choose from {listed(allowed)}" if allowed else "the kernel has none"
            raise Error(
                "bad-hint", clause.span, f"`{name}` is not a parameter that {clause.name} fits; {choices}"
            )
        return name

    for clause in clauses:
        span = clause.span
        match clause.name, clause.arguments:
            case "size", (name, size):
                hints.sizes[subject(name, buffers, clause)] = formula(size, span)
            case "range", (name, low, high):
                hints.ranges[subject(name, buffers + scalars, clause)] = (
                    formula(low, span),
                    formula(high, span),
                )
                least, greatest = hints.fixed_ranges().get(name, (0, 0))
                if not least <= greatest:
                    raise Error("bad-hint", span, f"the range of {name} is empty; write {_USAGE['range']}")
            case "value", (name, value):
                hints.values[subject(name, scalars, clause)] = formula(value, span)
            case "grid" | "block", extents if 1 <= len(extents) <= 3:
                hints.geometry[clause.name] = tuple(formula(extent, span) for extent in extents)
            case "shared", (size,):
                hints.shared = formula(size, span)
            case "keep", names if names:
                hints.keep |= {subject(name, buffers + scalars, clause) for name in names}
            case "width", ("1" | "2" | "4" | "8" as width,):
                hints.width = int(width)
            case name, _ if name in _USAGE:
                raise Error("bad-hint", span, f"wrong arguments for {name}; write {_USAGE[name]}")
            case name, _:
                raise _unknown(name, span)
    return hints
