"""The memory that Python and the generated code share, and how device addresses are laid out.

The upper bits of an address pick a slot: one allocation or variable, which lies in the middle of the
slot's range. Checking an access is thus one table look-up, and a stray one still shows what it missed.
"""

import ctypes
import enum
from dataclasses import dataclass

from halfconv.devices.cpu.builder import Cell, Value

WARP = 32
SLOT_SHIFT = 36
SLOTS = 1 << 16
SHARED_SHIFT = 23  # A shared address has 32 bits, so it has its own, narrower ranges.
SHARED_SLOTS = range(1, 512)
PRIVATE_SLOTS = range(512, 1024)  # Local variables and parameters.
GLOBAL_SLOTS = range(1024, SLOTS)
LARGEST_ALLOCATION = 1 << (SLOT_SHIFT - 1)


def shared_address(slot: int) -> int:
    return (2 * slot + 1) << (SHARED_SHIFT - 1)


def generic_address(slot: int) -> int:
    return (slot << SLOT_SHIFT) | (shared_address(slot) if slot in SHARED_SLOTS else LARGEST_ALLOCATION)


def _words(names: str) -> list[tuple[str, type[ctypes.c_uint64]]]:
    return [(name, ctypes.c_uint64) for name in names.split()]


class Slot(ctypes.Structure):
    _fields_ = _words("start size host ignored")  # The last has the bits of an offset that sampling drops.


class Context(ctypes.Structure):
    """One launch."""

    _fields_ = (
        *_words("nctaid_x nctaid_y nctaid_z ntid_x ntid_y ntid_z threads"),
        *_words("first_x first_y first_z taken_x taken_y taken_z"),  # The box of blocks that run.
        *_words("tallies"),  # Points at two counts for each of `Shape.opcodes`: of threads, and of warps.
        *_words("slots parameters variables records frames shared printer"),
        *_words("record_size shared_size dynamic_size contrary strict_masks"),
        *_words("limit allowance"),  # In instructions: for the launch, and for one thread or block.
        *_words("ctaid_x ctaid_y ctaid_z thread deadline barrier_votes barrier_threads"),
        *_words("instructions half2_instructions global_accesses global_bytes global_sectors bank_conflicts"),
        *_words("global_requests stored_requests stored_sectors shared_requests shared_passes"),
        *_words("fault fault_address fault_detail"),
        ("escape", ctypes.c_uint64 * 128),  # A jmp_buf.
    )


class Record(ctypes.Structure):
    """One thread. The registers that it needs after a pause follow."""

    _fields_ = (
        *_words("tid_x tid_y tid_z index"),
        *_words("site key posted"),  # Where it resumes, with whom it waits, and what it brings them.
        *_words("published members ballot"),  # What it last brought, who came, and who brought non-zero.
        ("factors", ctypes.c_uint64 * 4),  # Its share of the two matrices that the warp multiplies.
    )


SLOT_BYTES = ctypes.sizeof(Slot)
RECORD_BYTES = ctypes.sizeof(Record)


class Counting(enum.IntEnum):
    NOTHING = 0
    TOTALS = 1
    SAMPLES = 2  # Also each basic block, on buffers that may repeat.


class Status(enum.IntEnum):
    """Why a thread stopped running."""

    EXITED = 0
    AT_BARRIER = 1
    IN_WARP = 2


# The key of a thread that waits IN_WARP is the mask of the lanes it needs. Without a mask it goes on with
# whichever lanes come to the same site, and the key is that site, shifted left by 32, plus maybe these flags.
COUNTS_ACCESS, WRITES = 1 << 63, 1 << 62
SIZE_SHIFT = 56  # A lane then posts its address, under the size of the access.


class Fault(enum.IntEnum):
    READ = 1
    WRITE = 2
    ATOMIC = 3
    TRAP = 4
    ASSERTION = 5
    RUNAWAY = 6
    DEADLOCK = 7
    MASK = 8
    MATRIX = 9


@dataclass(frozen=True)
class Window:
    """A variable of the kernel that has an address, and so a slot, during a launch."""

    name: str
    area: str  # "shared", "dynamic", "parameters" or "frame".
    slot: int
    offset: int
    size: int


@dataclass(frozen=True)
class Shape:
    """What a launch must provide for a translated entry."""

    cooperative: bool  # Whether threads ever pause for each other.
    record_size: int
    frame_size: int
    shared_size: int
    parameter_offsets: list[int]
    variables: list[str]  # The module's variables, in the order of `Context.variables`.
    windows: list[Window]
    opcodes: list[list[str]]  # Of each basic block, if they are counted.


def field(pointer: Value, structure: type[ctypes.Structure], name: str) -> Cell:
    return Cell(pointer.at(getattr(structure, name).offset), "i64")


def setting(context: Value, name: str, type: str = "i64") -> Value:
    """A field of the context that does not change during a launch."""
    return field(context, Context, name).pointer.load(type, constant=True)


def undefined_bits(context: Value) -> Value:
    """All ones is a NaN in every format, so it gets noticed. A second pattern shows where that is ignored."""
    contrary = setting(context, "contrary")
    return contrary.test("ne", 0).select(contrary.like(0x4747474747474747), -1)


def fail(context: Value, fault: Fault, address: Value | int = 0, detail: Value | int = 0) -> None:
    """Ends the launch."""

    def body(context: Value, *values: Value) -> None:
        for name, value in zip(("fault", "fault_address", "fault_detail"), values, strict=True):
            field(context, Context, name).set(value)
        escape = field(context, Context, "escape").pointer
        context.code.external(
            "_longjmp", "void", escape, context.code.constant("i32", 1), attributes="noreturn"
        )

    word = context.code.constant("i64", fault)
    details = word.like(address), word.like(detail)
    context.code.helper("fail", body, context, word, *details, attributes="noinline noreturn cold")


def check_deadline(context: Value) -> None:
    def body(context: Value) -> None:
        executed = field(context, Context, "instructions").get()
        with context.code.when(executed.test("ugt", field(context, Context, "deadline").get()), rare=True):
            fail(context, Fault.RUNAWAY)

    context.code.helper("check_deadline", body, context)
