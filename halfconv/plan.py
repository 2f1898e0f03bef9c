"""What the user asked for, and what is to be done with each kernel. Both are plain data."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from halfconv.choices import Choices
from halfconv.diagnostics import Error, listed
from halfconv.ir.types import DOUBLE, FLOAT, FORMATS, HALF, Scalar
from halfconv.models.hardware import Hardware
from halfconv.models.profile import Profile
from halfconv.models.profiles import load_profile

CHOICES = {
    "storage": tuple(FORMATS),
    "arith": ("auto", "half", "float"),
    "pack": ("auto", "always", "never"),
    "memory": ("auto", "always", "never"),
    "device": ("auto", "gpu", "cpu"),
    "language": ("cuda", "opencl"),
}
DEFAULT_ARCH = "sm_80"
REARRANGED = "_rearranged"  # Ends the names of what takes buffers in another layout than the author's.
# What an entry adds to its kernel's name.
ENTRY_ENDING = r"_half(_x\d|_(exchanged|pairwise|spread|strips|summed|tensor|tiled|rearranged)\w*)?$"
ARCHITECTURES = tuple(f"sm_{number}" for number in (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121))
_GPUS = {75: "t4", 80: "a100", 86: "rtx4090", 90: "h100"}  # Each stands for those up to the next.


@cache
def profile_for(gpu: str | None = None, arch: str | None = None) -> Profile:
    """The user's own profiles count only if one is named, so that the output is the same on every machine."""
    if gpu is not None:
        return load_profile(gpu)
    return load_profile(_GPUS[max(one for one in _GPUS if not arch or one <= _capability(arch))], own=False)


def _capability(arch: str) -> int:
    return int(arch[3:].rstrip("af"))


def narrow_format(storage: str) -> Scalar:
    """The 16-bit format: of arithmetic, and of storage unless that is float."""
    return HALF if FORMATS[storage] == FLOAT else FORMATS[storage]


@dataclass(frozen=True)
class Options:
    storage: str = "half"
    arith: str = "auto"
    pack: str = "auto"
    device: str = "auto"
    tolerance: float = 1e-2
    check: bool = True
    replace: bool = False
    arch: str | None = None
    kernels: tuple[str, ...] = ()
    include_dirs: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()
    extra_args: tuple[str, ...] = ()
    narrow_double: bool = False
    memory: str = "auto"
    language: str = "cuda"
    fast_math: bool = False
    gpu: str | None = None
    choices: Choices | None = None  # Those of a plan file. They were measured, so nothing is validated.
    partial: bool = False  # The program has other files, which are built as they are.

    @property
    def profile(self) -> Profile:
        return profile_for(self.gpu, self.arch)

    @property
    def keeps_bits(self) -> bool:
        """Whether every entry must give the bits of the scalar one, so that no sum may be reordered."""
        return self.pack == "always" or (self.stored == FLOAT and self.arith == "float")

    @property
    def capability(self) -> int:
        """That of the oldest GPU that the output is for, such as 80. It must still build for any."""
        return _capability(self.arch or ARCHITECTURES[0])

    @property
    def stored(self) -> Scalar:
        """What a narrowed buffer holds."""
        return FORMATS[self.storage]

    @property
    def wide_formats(self) -> tuple[Scalar, ...]:
        """Those whose buffers are narrowed."""
        return (FLOAT,) * (self.stored != FLOAT) + (DOUBLE,) * self.narrow_double

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise Error(
                    "bad-option", None, f"{name} is {value!r}; the choices are {listed(list(choices))}"
                )
        if not 0 <= self.tolerance < float("inf"):
            raise Error("bad-option", None, f"the tolerance is {self.tolerance}; give a number such as 1e-2")
        if self.arch is not None and (
            not re.fullmatch(r"sm_\d+[af]?", self.arch) or _capability(self.arch) < 75
        ):
            raise Error("bad-option", None, f"the architecture is {self.arch!r}; give sm_75 or later")
        if self.gpu is not None:
            profile_for(self.gpu, self.arch)


@dataclass(frozen=True)
class Packing:
    """The fields of a plan that say how it packs."""

    width: int
    least_threads: int
    lanes: Literal["threads", "iterations"]
    multiples: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    storage: str
    narrowed: tuple[str, ...]  # The buffers that are stored in that format.
    arith: str
    width: int  # Logical threads per thread of the packed entry; 1 for no packed entry.
    least_threads: int = 0  # A smaller launch takes the scalar entry.
    lanes: Literal["threads", "iterations"] = "threads"  # What the packed entry takes `width` of at a time.
    multiples: tuple[str, ...] = ()  # Integer parameters that it takes for multiples of the width.
    mapping: str = ""  # How the work is given to other threads before they are packed, if it is.
    tunes_accesses: bool = False  # Whether each thread's own accesses are grouped and held.
    language: str = "cuda"
    tunings: tuple[str, ...] = ()  # Which of those changes pay.
    uniform: tuple[str, ...] = ()  # The buffers that warps read alike. They are read-only where that is safe.
    constants: tuple[str, ...] = ()  # Those of them that a packed entry takes as `__constant`.
    fast_math: bool = False
    capability: int = 75  # Of the GPU that choices are made for.
    hardware: Hardware = field(default_factory=lambda: profile_for().hardware, repr=False)  # Its rates.
    tolerance: float = 1e-2
    keeps_bits: bool = False  # Whether every entry must give the bits of the scalar one.
    may_pack: bool = True  # Whether a mapping may make wide accesses of its own.
    exponents: tuple[tuple[str, int], ...] = ()  # See `scales`.
    fallback: Packing | None = None  # Of a third entry, for the launches that the second refuses.

    @property
    def scales(self) -> dict[str, int]:
        """Each of these narrowed buffers holds its values over 2 to that power."""
        return {name: exponent for name, exponent in self.exponents if name in self.narrowed}

    @property
    def has_second_entry(self) -> bool:
        return self.width > 1 or bool(self.mapping)

    @property
    def ending(self) -> str:
        """What the second entry adds to the scalar one's name."""
        return f"_{self.mapping}" if self.mapping else f"_x{self.width}"

    @property
    def plain(self) -> "Plan":
        """With the scalar entry alone."""
        return replace(self, **vars(Packing(1, 0, "threads", ())), mapping="", constants=(), fallback=None)

    @property
    def fallen_back(self) -> "Plan":
        """With the third entry as its second."""
        return replace(self.plain, **vars(self.fallback)) if self.fallback else self.plain

    def falling_back_to(self, other: "Plan") -> "Plan":
        """OpenCL's launchers choose between two entries only."""
        packing = Packing(other.width, other.least_threads, other.lanes, other.multiples)
        return replace(self, fallback=packing) if other.width > 1 and self.language == "cuda" else self

    @property
    def of_precision(self) -> "Plan":
        """Only what bears on the format of each value."""
        return replace(self.plain, tunes_accesses=False, tunings=(), uniform=())

    @property
    def narrow(self) -> Scalar:
        return narrow_format(self.storage)

    @property
    def stored(self) -> Scalar:
        """What a narrowed buffer holds. Only buffers of doubles are narrowed to float."""
        return FORMATS[self.storage]
