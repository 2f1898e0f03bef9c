"""Sorts the instantiations of one kernel template into groups, each of which one converted text serves."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import zip_longest
from typing import Any

from halfconv.diagnostics import Unsupported, as_refusal
from halfconv.frontend.clang import Cursor
from halfconv.frontend.constants import Constants, Source
from halfconv.frontend.templates import Arguments, Template, arguments_of, number_in, overlap, parameters_of
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import walk

MOST_TEXTS = 24  # For one template.
_LARGEST_EXAMPLE = 256  # Larger constants make validation slow, and show nothing more.


@dataclass
class Group:
    definition: Cursor  # The instantiation that is lowered; the template itself if there is none.
    template: Template
    function: ir.Function | None = None
    refusal: Unsupported | None = None


def groups_of(
    source: Source,
    primary: Cursor,
    instances: Sequence[Cursor],
    is_wanted: Callable[[Cursor], bool],
    lower: Callable[[Cursor, Constants], ir.Function],
) -> list[Group]:
    """`instances` includes explicit specialisations. If none `is_wanted`, the first stands for them all."""
    others = [one for one in source.declarations if one.identity == primary.identity and one != primary]
    defined = [instance for instance in instances if instance.is_definition]
    try:
        blank = Template(primary, parameters_of(source, primary, others))
        if not defined:
            reason = "it is a template that the file does not instantiate, and float does not fit it"
            raise Unsupported(f"{reason}; add an explicit instantiation", primary.span)
    except Unsupported as refusal:
        template = Template(primary, instances=dict.fromkeys(defined, ()))
        return [Group(defined[0] if defined else primary, template, refusal=refusal)]
    groups, spelled = list[Group](), dict[Cursor, Arguments]()
    written: dict[Arguments, str] = {}
    wanted = list(filter(is_wanted, defined)) or defined[:1]
    for instance in instances:
        try:
            arguments = arguments_of(source, instance, blank.parameters)
            if written.setdefault(arguments, instance.identity) != instance.identity:  # As `2` and `2u` are.
                raise Unsupported("its template arguments differ from others only in type", instance.span)
            spelled[instance] = arguments
        except Unsupported as refusal:
            if instance in wanted:
                _add(groups, Group(instance, replace(blank, instances={instance: ()}), refusal=refusal))
    special = [
        dict(zip(blank.names, arguments, strict=True))
        for instance, arguments in spelled.items()
        if not instance.is_implicit_instantiation
    ]
    for instance in sorted((one for one in wanted if one in spelled), key=lambda one: _rank(spelled[one])):
        arguments, is_special = spelled[instance], not instance.is_implicit_instantiation
        if home := next((one for one in groups if one.function and one.template.covers(arguments)), None):
            home.template.instances[instance] = arguments
            continue
        template = replace(blank, arguments=arguments, instances={instance: arguments}, cases=[], excluded=[])
        group = Group(instance, template)
        try:
            if sum(bool(one.function) for one in groups) >= MOST_TEXTS:
                reason = f"its template would need more than {MOST_TEXTS} different conversions"
                raise Unsupported(reason, primary.span)
            _lower(source, group, lower, is_special)
        except Exception as cause:
            group.refusal = as_refusal(cause, instance.span)
        if not is_special:
            template.excluded += [one for one in special if any(overlap(c, one) for c in template.cases)]
        _add(groups, group)
    return groups


def _rank(arguments: Arguments) -> tuple[int, int]:
    """The first is validated. It should be one that packs, and take as many of the branches as it can."""
    sizes = [size for argument in arguments if (size := number_in(argument)) and argument != "true"]
    unfit = sum(size % 8 != 0 or size > _LARGEST_EXAMPLE for size in sizes)
    return unfit, arguments.count("true") - 8 * sum(size for size in sizes if size <= _LARGEST_EXAMPLE)


def _lower(
    source: Source, group: Group, lower: Callable[[Cursor, Constants], ir.Function], is_special: bool
) -> None:
    template = group.template
    numbers = {one.name for one in template.parameters if one.kind == "number" and one.type and one.name}
    constants = Constants(source, group.definition, () if is_special else numbers)
    function = lower(group.definition, constants)
    free = set() if is_special else numbers - constants.fixed(function)
    pairs = zip(template.names, template.arguments, strict=True)
    template.cases.append({name: argument for name, argument in pairs if name not in free})
    template.assertions = tuple(constants.assertions.values())
    template.meanings = frozenset(constants.names.values())
    group.function = function


def _add(groups: list[Group], new: Group) -> None:
    for group in groups:
        if _is_alike(group, new):
            group.template.instances |= new.template.instances
            group.template.cases += new.template.cases
            group.template.excluded += new.template.excluded
            return
    groups.append(new)


def _is_alike(first: Group, second: Group) -> bool:
    if first.refusal and second.refusal:
        return first.refusal.reason == second.refusal.reason
    if not first.function or not second.function or first.definition.place != second.definition.place:
        return False
    ours, theirs = first.template.cases[0], second.template.cases[0]
    numbers = {one.name for one in first.template.parameters if one.kind == "number"}
    if ours.keys() != theirs.keys() or any(ours[name] != theirs[name] for name in ours.keys() - numbers):
        return False
    pairs = zip_longest(*(_shape(one, first.template.meanings) for one in (first.function, second.function)))
    return _types(first.definition) == _types(second.definition) and all(a == b for a, b in pairs)


def _types(definition: Cursor) -> list[str]:
    return [parameter.resolved_spelling for parameter in definition.arguments]


def _shape(function: ir.Function, named: Collection[str]) -> Iterator[object]:
    """All that can show in the text, which leaves out the values of the literals with these names."""
    numbers: dict[ir.Symbol, int] = {}

    def plain(value: Any) -> object:
        if isinstance(value, ir.Symbol):
            return numbers.setdefault(value, len(numbers)), tuple(vars(value).values())
        if isinstance(value, ir.Function):
            return value.name
        return len(value) if isinstance(value, tuple) else isinstance(value, ir.Node) or value

    yield from map(plain, function.parameters)
    for node in walk(function.body):
        is_named = isinstance(node, ir.Literal) and node.name in named
        names = (one.name for one in fields(node) if not (is_named and one.name == "value"))
        yield type(node), [plain(getattr(node, name)) for name in names]
