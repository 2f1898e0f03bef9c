"""Prints packs as OpenCL's vectors, and the helpers that packing calls as operations on them."""

from dataclasses import replace
from functools import reduce

from halfconv.analysis.patterns import ACCESS_BYTES
from halfconv.diagnostics import Unsupported
from halfconv.emit.expressions import CONDITIONAL, POSTFIX, PREFIX
from halfconv.emit.opencl.expressions import Printed, ScalarPrinter, qualifier
from halfconv.emit.opencl.formats import is_native, plain_name, stored_name
from halfconv.ir import nodes as ir
from halfconv.ir.nodes import Expr
from halfconv.ir.traverse import operands
from halfconv.ir.types import BOOL, FLOAT, HALF, Array, Pack, Pointer, Type, element_of, is_narrow, lane_type


class PackPrinter(ScalarPrinter):
    def type(self, type_: Type, spelling: str | None = None) -> str:
        if isinstance(type_, Pack) and isinstance(type_.element, Pack):
            pack = plain_name(type_.element)
            return self.formats.helpers.use("members", pack, type_.width, pack=pack, count=type_.width)
        return super().type(type_, spelling)

    def element(self, base: Expr, index: Expr) -> str:
        if not isinstance(base.type, Pack) or not is_native(base.type):
            return super().element(base, index)
        if isinstance(index, ir.Literal) and not index.name:
            return f"{self.text(base, POSTFIX)}.s{int(index.value):x}"
        # A vector takes no subscript. It is an aggregate of its elements, so they may be read this way.
        const = "const " * (isinstance(base, ir.Read) and base.symbol.const)
        lane = self.formats.name(base.type.element)
        return f"(({const}{lane} *)&{self.text(base, POSTFIX)})[{self.text(index)}]"

    def lane_value(self, value: Expr) -> str:
        """As a lane holds it."""
        return f"{self.text(value, CONDITIONAL + 1)} ? -1 : 0" if value.type == BOOL else self.text(value)

    def _printed(self, expr: Expr) -> Printed:
        match expr:
            case ir.Load(base, index, type=Pack()):
                return self.held(expr.type, (f"{self.text(base)}.packs[{self.text(index)}]", POSTFIX))
            case ir.Load(base, index) if base.type == Pack(BOOL, getattr(base.type, "width", 0)):
                return f"(bool){self.element(base, index)}", PREFIX
            case ir.Aggregate(items) if is_native(expr.type):
                return f"({self.type(expr.type)})({', '.join(map(self.lane_value, items)) or 0})", PREFIX
            case ir.Helper(name, arguments) if name not in ("product", "compared") and any(
                isinstance(one.type, Pack) for one in (expr, *arguments)
            ):
                return self._on_packs(expr)
        return super()._printed(expr)

    def _on_packs(self, call: ir.Helper) -> Printed:
        type_, arguments = call.type, call.arguments
        width = next(one.type.width for one in (call, *arguments) if isinstance(one.type, Pack))
        if any(isinstance(one.type, Pointer | Array) and one.type.element == BOOL for one in arguments):
            if call.name.endswith("members"):
                raise Unsupported("it reads a struct of bools as a vector", call.span)
            if call.name != "broadcast":
                return self._flags(call, width), POSTFIX
        match call.name:
            case "broadcast":
                return self._printed(ir.Aggregate(arguments * (1 if is_native(type_) else width), type=type_))
            case "any" | "all":
                return f"{call.name}({self.text(arguments[0])})", POSTFIX
            case "rounded":
                return self.formats.rounded(type_, self.text(arguments[0])), POSTFIX
            case "widened":
                return self.widened(arguments[0])
            case "select":
                return self._select(*arguments)
            case "load" | "load_any" | "shifted":  # An unaligned load is as cheap as a shuffle.
                text = self.formats.load(type_, self.text(arguments[-1]), aligned_in=self._aligned_in(call))
                return self.held(type_, (text, PREFIX if text.startswith("*") else POSTFIX))
            case "store" | "store_any":
                to, values = self.text(arguments[0]), self.stored(arguments[1])
                return self.formats.store(
                    arguments[1].type, values, to, "0", self._aligned_in(call)
                ), CONDITIONAL
            case "load_masked":
                name = self._masked(call.name, type_, arguments[0])
                return self.held(type_, (f"{name}({', '.join(map(self.text, arguments))})", POSTFIX))
            case "store_masked":
                to, values, mask = self.text(arguments[0]), self.stored(arguments[1]), self.text(arguments[2])
                return (
                    f"{self._masked(call.name, arguments[1].type, arguments[0])}({to}, {values}, {mask})",
                    POSTFIX,
                )
            case "load_members":
                return self._load_members(type_, *arguments), POSTFIX
            case "store_members":
                return self._store_members(*arguments), POSTFIX
        if lane_type(type_) == BOOL and self.reads_halves and all(map(_is_just_a_half, arguments)):
            at = next((at for at, one in enumerate(arguments) if not _is_broadcast(one)), 0)
            compared = ir.Helper("compared", (arguments[at],), type=arguments[at].type)
            arguments = (*arguments[:at], compared, *arguments[at + 1 :])
        result = self.operation(call.name, arguments)
        if lane_type(type_) == BOOL and self.formats.is_real(arguments[0].type):
            return f"convert_int{width}({result[0]})", POSTFIX
        return result

    def stored(self, value: Expr) -> str:
        is_made_here = isinstance(value, ir.Aggregate) or _is_broadcast(value)
        if is_made_here and is_narrow(value.type) and operands(value):
            return f"({plain_name(value.type)})({', '.join(map(self.stored, operands(value)))})"
        return super().stored(value)

    def mixed(self, left: Expr, right: Expr) -> tuple[Expr, Expr]:
        """An operator widens a scalar by itself."""
        match left, right:
            case ir.Helper("broadcast", (value,)), _ if value.type != BOOL:
                return value, right
            case _, ir.Helper("broadcast", (value,)) if value.type != BOOL:
                return left, value
        return left, right

    def _select(self, mask: Expr, chosen: Expr, other: Expr) -> Printed:
        """The lanes of the mask must be as wide as those that it chooses among."""
        test = self.text(mask)
        if self.formats.is_real(chosen.type):
            test = f"{self.formats.as_mask(chosen.type)}({test})"
        return f"select({self.text(other)}, {self.text(chosen)}, {test})", POSTFIX

    def _aligned_in(self, call: ir.Helper) -> str | None:
        if call.name not in ("load", "store"):
            return None
        space = self.spaces.of(call.arguments[0])
        return (
            qualifier(space)
            if space in ("global", "constant") or self._is_aligned(call.arguments[0])
            else None
        )

    def _is_aligned(self, pointer: Expr) -> bool:
        """A `__local` parameter need not be."""
        if isinstance(pointer, ir.Read):
            return pointer.symbol.alignment >= ACCESS_BYTES and getattr(pointer.type, "length", -1) > 0
        return isinstance(pointer, ir.Row | ir.Binary) and self._is_aligned(operands(pointer)[0])

    def _transfer(self, section: str, pointer: Expr, shape: str, **words: object) -> str:
        """The helper's name."""
        element, space = element_of(pointer.type), self.spaces.of(pointer)
        name = getattr(element, "name", "") if is_narrow(element) else stored_name(element)
        type_ = self.type(Pointer(element, section.startswith("load"), space=space))
        return self.formats.helpers.use(
            section, name, *shape.split(), space, pointer=type_, space=qualifier(space), **words
        )

    def _masked(self, section: str, type_: Type, pointer: Expr) -> str:
        """The helper that moves the active lanes' bits through a private vector."""
        assert isinstance(type_, Pack)
        width, stored, formats = type_.width, stored_name(type_.element), self.formats
        whole, own = (
            formats.load(type_, at) if section == "load_masked" else formats.store(type_, "values", at)
            for at in ("from" if section == "load_masked" else "to", f"({stored} *)&bits")
        )
        last = reduce(lambda one, other: f"max({one}, {other})", (f"active.s{k:x}" for k in range(width)))
        lanes = ", ".join(map(str, range(width)))
        return self._transfer(
            section,
            pointer,
            str(width),
            width=width,
            pack=plain_name(type_),
            whole=whole,
            own=own,
            active=formats.helpers.use("active_lanes", width, width=width, lanes=lanes, last=last),
            bits=f"{'ushort' if is_narrow(type_) else stored}{width}",
            unit="uchar2" if type_.element == HALF else stored,  # Only characters may stand for a half.
        )

    def _flags(self, call: ir.Helper, width: int) -> str:
        """A bool has no vector, and no set size."""
        verb, arguments = "store" if call.name.startswith("store") else "load", call.arguments
        pointer, *rest = arguments[-1:] if call.name == "shifted" else arguments
        texts = [*map(self.text, (pointer, *rest)), *[f"(int{width})(-1)"] * ("masked" not in call.name)]
        return f"{self._transfer(f'{verb}_flags', pointer, str(width), width=width)}({', '.join(texts)})"

    def _load_members(self, type_: Type, pointer: Expr) -> str:
        pack, count, part, parts = _layout(type_)
        moves = (
            f"const {plain_name(part)} part{k} = {self.formats.load(part, 'from', str(k))};" for k in parts
        )
        packs = (
            _gathered(
                pack, [("part", *divmod(lane * count + member, part.width)) for lane in range(pack.width)]
            )
            for member in range(count)
        )
        words = {"members": self.type(type_), "moves": "\n  ".join(moves), "packs": ", ".join(packs)}
        name = self._transfer("load_members", pointer, f"{count} {pack.width}", **words)
        return f"{name}({self.text(pointer)})"

    def _store_members(self, pointer: Expr, members: Expr) -> str:
        pack, count, part, parts = _layout(members.type)
        values = (
            _gathered(
                part, [("member", *divmod(k * part.width + at, count)[::-1]) for at in range(part.width)]
            )
            for k in parts
        )
        moves = "\n  ".join(f"{self.formats.store(part, one, 'to', str(k))};" for k, one in enumerate(values))
        parameters = ", ".join(f"{plain_name(pack)} member{member}" for member in range(count))
        name = self._transfer(
            "store_members", pointer, f"{count} {pack.width}", moves=moves, parameters=parameters
        )
        return f"{name}({', '.join([self.text(pointer), *map(self.stored, operands(members))])})"


def _is_broadcast(pack: Expr) -> bool:
    return isinstance(pack, ir.Helper) and pack.name == "broadcast"


def _is_just_a_half(pack: Expr) -> bool:
    """Whether a compiler can tell that it may hold nothing else."""
    if isinstance(pack, ir.Helper) and pack.name == "widened":
        return _is_just_a_half(pack.arguments[0])
    is_variable = isinstance(pack, ir.Read) and lane_type(pack.type) in (HALF, FLOAT)
    return is_variable or (_is_broadcast(pack) and lane_type(pack.type) != BOOL)


def _layout(members: Type) -> tuple[Pack, int, Pack, range]:
    """The pack of one member, how many there are, and the parts in which they all move."""
    pack = element_of(members)
    assert isinstance(members, Pack) and isinstance(pack, Pack)
    total = members.width * pack.width
    size = next(size for size in (8, 4, 2) if total % size == 0)
    return pack, members.width, replace(pack, width=size), range(total // size)


def _gathered(type_: Pack, lanes: list[tuple[str, int, int]]) -> str:
    """Each lane comes from a numbered variable, and a lane of that."""
    return f"({plain_name(type_)})({', '.join(f'{name}{number}.s{lane:x}' for name, number, lane in lanes)})"
