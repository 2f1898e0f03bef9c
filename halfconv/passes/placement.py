"""Chooses which operations and variables are narrow, as a minimum cut.

Each candidate lies on the narrow side or the float side of the cut, and pays for its instruction there.
A value pays for one conversion if any of its users is on the other side, however many there are.
Costs are instructions for a pair of lanes, times the trips assumed for each loop around them.
Those in half2 are weighed by their rate on the GPU that the plan is for.
"""

from collections import defaultdict
from collections.abc import Hashable

from halfconv.analysis.rounding import Rounding, operation_of
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr, Symbol
from halfconv.ir.traverse import find, operands, walk
from halfconv.ir.types import FLOAT, is_floating
from halfconv.models.hardware import Hardware
from halfconv.passes.maths.costs import FAST_COSTS
from halfconv.plan import Plan

LOOP_TRIPS = 8
TO_FLOAT, TO_NARROW = 2, 1  # One instruction packs two floats.
PAIRS = 4  # In a packed thread. They share the rounding of a value that all lanes have.

# As half2, and as two floats. The maths is counted from sm_90 SASS.
_COSTS = {"copy": (0, 0), "neg": (0, 0), "abs": (0, 0), "select": (2, 2), "div": (23, 26), "sqrt": (5, 26)}
_COSTS |= dict.fromkeys(("exp", "exp2"), (15, 20)) | dict.fromkeys(("log", "log2", "log10"), (15, 56))
_COSTS |= dict.fromkeys(("sin", "cos"), (30, 50)) | {"rsqrt": (5, 8)}
_COSTS |= dict.fromkeys(("floor", "ceil", "trunc", "rint"), (3, 2))
_PLAIN = (1, 2)
_PARTIAL_SUM = (1.25, 2)  # With its share of the flush to float.
_UNIT = 1000  # Leaves room for a tie to go to float.
_NARROW, _FLOAT = "narrow", "float"


def place(rounding: Rounding, plan: Plan) -> set[Hashable]:
    """The `id` of each narrow operation and each update that takes partial sums; each narrow variable."""
    flow, wherever_allowed = rounding.flow, plan.arith == "half"
    slower = _half2_over_float(plan.hardware)
    costs = _COSTS | FAST_COSTS if rounding.approximates else _COSTS
    operations = {key: expr for key, expr in flow.nodes.items() if rounding.can_narrow(expr)}
    sums = {
        id(stmt): one for stmt in find(flow.function.body, ir.Assign) if (one := rounding.partial_sum(stmt))
    }
    if not sums and all(_name(expr) == "copy" for expr in operations.values()):
        return set()
    variables = _variables(rounding)
    capacity: dict[tuple[Hashable, Hashable], float] = defaultdict(int)
    users: dict[Hashable, set[Hashable]] = defaultdict(set)
    weight: dict[Hashable, int] = defaultdict(int)

    def use(value: Expr, user: Hashable) -> None:
        """Notes that `user` takes `value`, and does the same for all that `value` takes."""
        key: Hashable = value.symbol if isinstance(value, ir.Read) else id(value)
        trips = LOOP_TRIPS ** min(flow.depth[id(value)], 4)
        if is_floating(value.type) and not rounding.is_set_at_launch(value):
            users[key].add(user)
            weight[key] = max(weight[key], 1 if isinstance(value, ir.Read) else trips)
            side = _NARROW if rounding.is_narrow_load(value) else _FLOAT
            if key not in operations and key not in variables:
                capacity[(_NARROW, key) if side == _NARROW else (key, _FLOAT)] = float("inf")
        operation = operation_of(value) if key in operations else None
        parts = operation[1] if operation else operands(value)
        for part in parts:
            use(part, key if operation else _FLOAT)
        if operation:
            narrow, wide = costs.get(operation[0], _PLAIN)
            eager = _UNIT if wherever_allowed and operation[0] not in ("copy", "select") else 0
            capacity[key, _FLOAT] += narrow * slower * trips * _UNIT + 1
            capacity[_NARROW, key] += (wide + eager) * trips * _UNIT
            if isinstance(value, ir.Select):
                use(value.condition, _FLOAT)

    for stmt in find(flow.function.body, ir.Stmt):
        if isinstance(stmt, ir.Assign) and id(stmt) in sums:
            trips = LOOP_TRIPS ** min(flow.depth[id(stmt.value)], 4)
            for factor in sums[id(stmt)].factors:
                use(factor, id(stmt))
            capacity[id(stmt), _FLOAT] += _PARTIAL_SUM[0] * slower * trips * _UNIT + 1
            capacity[_NARROW, id(stmt)] += _PARTIAL_SUM[1] * trips * _UNIT
            continue
        for value in operands(stmt):
            taker: Hashable = _NARROW if rounding.stores_narrow(stmt) else _FLOAT
            if isinstance(stmt, ir.Declare | ir.Assign):
                weight[stmt.symbol] = max(weight[stmt.symbol], LOOP_TRIPS ** min(flow.depth[id(value)], 4))
                taker = stmt.symbol if stmt.symbol in variables else _FLOAT
            use(value, taker)
    for variable in variables:
        capacity[variable, _FLOAT] += 1
    varying = _varying(rounding)
    for key, takers in users.items():
        capacity[key, (key, "widened")] += TO_FLOAT * weight[key] * _UNIT
        capacity[(key, "narrowed"), key] += (
            TO_NARROW * weight[key] * _UNIT // (1 if key in varying else PAIRS)
        )
        for taker in takers:
            capacity[(key, "widened"), taker] = capacity[taker, (key, "narrowed")] = float("inf")
            for ends in ((key, taker), (taker, key)):  # Among equal cuts, the fewest conversions to read.
                capacity[ends] += 2
    return _narrow_side(capacity) & (operations.keys() | sums.keys() | variables)


def _half2_over_float(gpu: Hardware) -> float:
    """How many times as long a half2 instruction takes."""
    return max(gpu.half2_cycles, gpu.issue_cycles) / max(gpu.single_cycles, gpu.issue_cycles)


def _varying(rounding: Rounding) -> set[Hashable]:
    """The values and variables that may differ between neighbouring threads."""
    flow = rounding.flow
    sources = (one for one in flow.nodes.values() if isinstance(one, ir.Coordinate))
    reached = flow.closure((one for one in sources if one.name == "threadIdx"), flow.users)
    return {one.symbol if isinstance(one, ir.Read) else id(one) for one in reached}


def _name(expr: Expr) -> str:
    return (operation_of(expr) or ("",))[0]


def _variables(rounding: Rounding) -> set[Symbol]:
    """The float variables that only ever hold values that may be rounded."""
    allowed: dict[Symbol, bool] = {}
    for node in walk(rounding.flow.function.body):
        if isinstance(node, ir.Declare | ir.Assign | ir.Atomic) and node.symbol and node.symbol.type == FLOAT:
            value = getattr(node, "value", None)
            fits = value is None or (rounding.can_round(value) and rounding.guard_for(value) is None)
            is_direct = isinstance(node, ir.Atomic) or (value is not None and ir.has_effects(value))
            fits = fits and node.symbol.space == "local" and not is_direct  # No conversion can wrap those.
            allowed[node.symbol] = allowed.get(node.symbol, True) and fits
    return {symbol for symbol, fits in allowed.items() if fits}


def _narrow_side(capacity: dict[tuple[Hashable, Hashable], float]) -> set[Hashable]:
    import networkx  # A quarter of a second, which a kernel with nothing to choose should not pay.

    # Numbered nodes keep the cut the same from run to run.
    numbers: dict[Hashable, int] = {_NARROW: 0, _FLOAT: 1}
    graph = networkx.DiGraph()
    graph.add_nodes_from((0, 1))
    for ends, limit in capacity.items():
        graph.add_edge(*(numbers.setdefault(end, len(numbers)) for end in ends), capacity=limit)
    _, (narrow, _) = networkx.minimum_cut(graph, 0, 1)
    return {key for key, number in numbers.items() if number in narrow}
