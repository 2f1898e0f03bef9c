"""How values of each type are held, moved and rounded. Everything here works on text.

Without `cl_khr_fp16` a half exists only behind a pointer. So memory is read into floats and written from
them, and a narrow value is a float, or a `halfconv_real` in a kernel that computes with it.
"""

from halfconv.emit.opencl.helpers import Helpers
from halfconv.ir.types import BFLOAT16, BOOL, DOUBLE, HALF, Pack, Scalar, Type, is_narrow, lane_type

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_MOST_ALIGNED = 16  # In bytes. Launchers test for no more.


def width_of(type_: Type) -> str:
    """What follows the name of a vector's element."""
    return str(type_.width) if isinstance(type_, Pack) else ""


def is_native(type_: Type) -> bool:
    """Whether it is a pack that OpenCL has a vector for. Any other is an array."""
    return isinstance(type_, Pack) and isinstance(type_.element, Scalar) and type_.width in (2, 3, 4, 8, 16)


def plain_name(type_: Type) -> str:
    """Of a scalar or a pack, as it comes from memory. A mask has all bits set in each lane that holds."""
    element = lane_type(type_)
    assert isinstance(element, Scalar), type_
    if element.kind == "float":
        return ("float" if is_narrow(element) else element.name) + width_of(type_)
    name = "int" if element == BOOL else "u" * (element.kind == "unsigned") + _INTEGERS[element.bits]
    return name + width_of(type_)


def stored_name(element: Type) -> str:
    """What a pointer to it points to."""
    return "half" if element == HALF else "ushort" if element == BFLOAT16 else plain_name(element)


class Formats:
    def __init__(self, computes_in_half: bool, names_double: bool) -> None:
        self.names_double = names_double  # Or else the original builds on a device that lacks it.
        self.helpers, self.computes_in_half = Helpers(), computes_in_half

    def is_real(self, type_: Type) -> bool:
        return self.computes_in_half and lane_type(type_) == HALF

    def name(self, type_: Type) -> str:
        if lane_type(type_) == DOUBLE and not self.names_double:
            return self.helpers.use("double", width_of(type_), width=width_of(type_))
        return self._real(type_) if self.is_real(type_) else plain_name(type_)

    def _real(self, type_: Type) -> str:
        name, width = self.helpers.use("real"), width_of(type_)
        if width:
            self.helpers.use("reals", width, width=width)
        return name + width

    def as_real(self, type_: Type) -> str:
        """The function that turns a vector of floats, which half holds exactly, into one of reals."""
        return self._real(type_).replace("real", "as_real")

    def as_mask(self, type_: Type) -> str:
        """The function that makes a mask's lanes as wide as those of these reals."""
        return self._real(type_).replace("real", "as_mask")

    def compared(self, type_: Type) -> str:
        plain = self.helpers.use("compared", width_of(type_), pack=plain_name(type_))
        if not self.is_real(type_):
            return plain
        return self.helpers.use("compared_real", width_of(type_), pack=self.name(type_), compared=plain)

    def _round_half(self, width: str) -> str:
        if width:
            return self.helpers.use("round_half", width, width=width)
        return self.helpers.use("round_one_half", round=self._round_half("4"))

    def fma(self, type_: Type) -> str:
        width, pack = width_of(type_), self.name(type_)
        if self.is_real(type_):
            return self.helpers.use("fma_real", width, width=width, pack=pack, as_real=self.as_real(type_))
        return self.helpers.use("fma_float", width, pack=pack)

    def rounded(self, type_: Type, value: str) -> str:
        """From float."""
        if not self.is_real(type_):
            return self.rounded_float(type_, value)
        width = width_of(type_)
        words = {"real": self._real(type_), "round": self._round_half(width)}
        return f"{self.helpers.use('round_real', width, width=width, **words)}({value})"

    def rounded_float(self, type_: Type, value: str) -> str:
        if lane_type(type_) == BFLOAT16:
            return self._call("from_bfloat16", type_, self._call("to_bfloat16", type_, value))
        return f"{self._round_half(width_of(type_))}({value})"

    def _call(self, section: str, type_: Type, value: str) -> str:
        return f"{self.helpers.use(section, width_of(type_), width=width_of(type_))}({value})"

    def _moves_halves(self, way: str, type_: Type, aligned_in: str | None) -> str:
        width = width_of(type_)
        if _is_aligned(type_, aligned_in):
            return f"{way}a_half{width}"
        return (
            self.helpers.use(f"{way}_half", width, width=width)
            if int(width or 1) > 4
            else f"{way}_half{width}"
        )

    def load(self, type_: Type, pointer: str, index: str = "0", aligned_in: str | None = None) -> str:
        """`aligned_in` is the address space of a pack that is known to be aligned."""
        element, width = lane_type(type_), width_of(type_)
        if element == HALF:
            return f"{self._moves_halves('vload', type_, aligned_in)}({index}, {pointer})"
        if _is_aligned(type_, aligned_in):
            bits = f"*({aligned_in}const {stored_name(element)}{width} *){_bracketed(pointer)}"
        else:
            bits = f"vload{width}({index}, {pointer})" if width else f"{_bracketed(pointer)}[{index}]"
        return self._call("from_bfloat16", type_, bits) if element == BFLOAT16 else bits

    def store(
        self, type_: Type, value: str, pointer: str, index: str = "0", aligned_in: str | None = None
    ) -> str:
        """It rounds `value`."""
        element, width = lane_type(type_), width_of(type_)
        if element == HALF:
            return f"{self._moves_halves('vstore', type_, aligned_in)}({value}, {index}, {pointer})"
        bits = self._call("to_bfloat16", type_, value) if element == BFLOAT16 else value
        if _is_aligned(type_, aligned_in):
            return f"*({aligned_in}{stored_name(element)}{width} *){_bracketed(pointer)} = {bits}"
        return (
            f"vstore{width}({bits}, {index}, {pointer})"
            if width
            else f"{_bracketed(pointer)}[{index}] = {bits}"
        )


def _is_aligned(type_: Type, aligned_in: str | None) -> bool:
    if aligned_in is None or not isinstance(type_, Pack) or not isinstance(type_.element, Scalar):
        return False
    return type_.width != 3 and type_.width * type_.element.bits // 8 <= _MOST_ALIGNED


def _bracketed(pointer: str) -> str:
    return pointer if pointer.isidentifier() else f"({pointer})"
