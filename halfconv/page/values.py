"""The format of each of a kernel's values, and why."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from halfconv.analysis.pins import Pins
from halfconv.analysis.rounding import operation_of
from halfconv.analysis.values import Values
from halfconv.attempt import Attempt
from halfconv.diagnostics import Span
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import declared, find, walk
from halfconv.ir.types import Array, Pointer, Scalar, innermost, is_floating, is_narrow
from halfconv.passes.pipeline import narrowest
from halfconv.plan import Plan


class Value(NamedTuple):
    name: str
    kind: str
    span: Span | None
    format: str
    reason: str


def values_of(attempt: Attempt) -> list[Value]:
    """As they are in the scalar entry, for arguments that pass its tests."""
    planner, plan = attempt.planner, attempt.plan
    if not planner:
        return []
    if not attempt.emitted or not plan:
        return [
            Value(one.name, "buffer", one.span, _name(one), pin.reason) for one, pin in planner.pins.items()
        ]
    arithmetic = _Arithmetic(attempt, plan)
    return [*_buffers(attempt, plan), *arithmetic.parameters(), *arithmetic.variables(), *arithmetic.stores()]


def _name(symbol: Symbol) -> str:
    element = innermost(symbol.type)
    return element.name if isinstance(element, Scalar) else ""


def _buffers(attempt: Attempt, plan: Plan) -> Iterator[Value]:
    planner = attempt.planner
    assert planner
    for buffer in (one for one in planner.function.buffers if is_floating(innermost(one.type)) and one.name):
        format_, known = _name(buffer), planner.stated.ranges.get(buffer)
        if buffer.name in plan.narrowed:
            scale = plan.scales.get(buffer.name)
            format_ = plan.storage + f" over 2^{scale}" * bool(scale)
            reason = (
                f"its range is stated as {known.low:g} to {known.high:g}"
                if known
                else "its range is unverified"
            )
            reason = (
                "tuning measured it on your data"
                if planner.options.choices
                else f"no use needs more; {reason}"
            )
        elif pin := planner.pins.get(buffer):
            reason = pin.reason
        elif innermost(buffer.type) not in planner.options.wide_formats:
            reason = "the options do not narrow this type"
        elif any(one.name == "backed-off" for one in attempt.diagnostics):
            reason = "a plan that narrowed more failed validation"
        else:
            reason = "the program's buffer must keep its format"
        yield Value(buffer.name, "buffer", buffer.span, format_, reason)


class _Arithmetic:
    def __init__(self, attempt: Attempt, plan: Plan) -> None:
        planner = attempt.planner
        assert planner
        self._plan, self._narrow = plan, plan.narrow.name
        self._narrowed = narrowest(planner.function, plan, planner.stated)
        self._body, self._chosen = self._narrowed.source.body, self._narrowed.chosen
        self._pins = Pins(Values(self._narrowed.source, planner.stated.ranges), plan.narrow).values
        self._in_float = "the options or the plan ask for float arithmetic"
        if attempt.tried[0].arith != "float" or planner.options.arith != "float":
            is_half = plan.storage == "half" and not planner.options.choices
            self._in_float = "half arithmetic was not safe here" if is_half else "this plan computes in float"

    def _why_wide(self, values: Sequence[Expr]) -> str:
        rounding = self._narrowed.rounding
        pinned = (self._pins[id(one)].reason for one in values if id(one) in self._pins)
        if rounding is None:
            return next(pinned, self._in_float)
        reasons = (rounding.why_wide(one) for one in values if is_floating(one.type))
        return next(filter(None, (*pinned, *reasons)), "converting it would cost more than it saves")

    def parameters(self) -> Iterator[Value]:
        for symbol in (one for one in self._narrowed.source.parameters if is_floating(one.type) and one.name):
            is_guarded = any(one.symbol is symbol for one in find(self._narrowed.guards, ir.Read))
            reason = f"; it is rounded to {self._narrow} only if a test at run time shows that it fits"
            reason = "an argument keeps its type" + reason * is_guarded
            yield Value(symbol.name, "argument", symbol.span, _name(symbol), reason)

    def variables(self) -> Iterator[Value]:
        held = defaultdict[Symbol, list[Expr]](list)
        for node in walk(self._body):
            if isinstance(node, ir.Declare | ir.Assign) and node.value:
                held[node.symbol].append(node.value)
        narrow_arrays = {
            one.span for one in declared(self._narrowed.fast.body) if is_narrow(innermost(one.type))
        }
        partial = {one.symbol for one in find(self._body, ir.Assign) if id(one) in self._chosen}
        for symbol in dict.fromkeys(declared(self._body)):
            if not is_floating(innermost(symbol.type)) or isinstance(symbol.type, Pointer):
                continue
            kind, format_ = "variable", _name(symbol)
            if is_narrow(innermost(symbol.type)):
                reason = "as it was written"
            elif isinstance(symbol.type, Array):
                kind, reason = (
                    f"{'shared' if symbol.space == 'shared' else 'local'} array",
                    "an array is narrowed only if it holds copies of narrowed data",
                )
                if symbol.span in narrow_arrays:
                    format_, reason = self._plan.storage, "it holds only copies of narrowed data"
            elif symbol in self._chosen:
                format_, reason = self._narrow, "rounding it is safe, and saves instructions"
            else:
                reason = self._why_wide(held[symbol][::-1])
                reason += f"; a few terms at a time may first be added up in {self._narrow}" * (
                    symbol in partial
                )
            yield Value(symbol.name, kind, symbol.span, format_, reason)

    def stores(self) -> Iterator[Value]:
        for store in find(self._body, ir.Store):
            steps = [one for one in _operations(store.value) if is_floating(one.type)]
            if not steps:
                continue
            wide = [one for one in steps if id(one) not in self._chosen]
            name = next((one.symbol.name for one in find(store.base, ir.Read)), "memory")
            own = {one.type.name for one in wide if isinstance(one.type, Scalar)}
            format_ = " and ".join(sorted(own | ({self._narrow} if len(wide) < len(steps) else set())))
            reason = "rounding its steps is safe, and saves instructions"
            if wide:
                reason = self._why_wide([part for one in wide for part in (one, *_parts(one))])
            yield Value(f"the value for {name}", "arithmetic", store.span, format_, reason)


def _parts(expr: Expr) -> list[Expr]:
    return (operation_of(expr) or ("", list(getattr(expr, "arguments", ()))))[1]


def _operations(expr: Expr) -> Iterator[Expr]:
    name, _ = operation_of(expr) or ("", [])
    if name not in ("", "copy") or isinstance(expr, ir.Call):
        yield expr
    for part in _parts(expr):
        yield from _operations(part)
