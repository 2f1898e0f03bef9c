"""The parameters of a device. docs/models.md says where the defaults come from."""

from dataclasses import dataclass

from halfconv.models.work import Clocks


@dataclass(frozen=True)
class Hardware:
    """All at `core_mhz` and `memory_mhz`. On a CPU, a multiprocessor is a core."""

    multiprocessors: int
    core_mhz: float
    memory_mhz: float
    dram_bytes_per_second: float  # As sustained by reads alone, which is below the datasheet's peak.
    l2_bytes: int

    # What one multiprocessor holds.
    l1_bytes: int = 128 << 10
    shared_bytes: int = 96 << 10
    registers: int = 64 << 10
    resident_warps: int = 64
    resident_blocks: int = 32

    # The cycles for which one warp's instruction occupies a multiprocessor: 32 over the results per clock.
    issue_cycles: float = 0.27
    control_cycles: float = 0.4  # On top of issuing it.
    integer_cycles: float = 0.25
    single_cycles: float = 0.25
    half_cycles: float = 0.5
    half2_cycles: float = 0.5
    double_cycles: float = 8.0
    special_cycles: float = 2.0
    conversion_cycles: float = 4.0
    mma_cycles: float = 4.0

    # The same for one of each of these.
    pass_cycles: float = 1.0  # Through shared memory.
    barrier_cycles: float = 2.0
    request_cycles: float = 0.5  # To L1.
    sector_cycles: float = 0.35  # In L1.
    texture_cycles: float = 0.6
    l2_read_cycles: float = 1.0
    l2_write_cycles: float = 3.0
    block_cycles: float = 40.0  # To start it.

    # The cycles for which a warp waits.
    instruction_latency: float = 5.0
    shared_latency: float = 4.0  # For one access of several in flight. L1 takes as long.
    barrier_latency: float = 30.0
    l2_latency: float = 220.0
    dram_latency: float = 200.0  # On top of L2's.
    loads_in_flight: float = 6.0  # Of one warp.

    launch_seconds: float = 3e-6
    turnaround: float = 0.15  # DRAM that alternates between reads and writes loses half this share.
    texture_stall_cycles: float = 0.15  # For which a texture pass holds up the requests bound for DRAM.

    # Each is the p of a p-norm: at 1 two times add up, and the higher, the more the longer hides the other.
    pipe_overlap: float = 1.7  # Between the pipes of a multiprocessor.
    memory_overlap: float = 6.0  # Between the multiprocessors and DRAM.
    latency_overlap: float = 6.0  # Between those and a warp's waiting.

    # A rate goes as its clock to this power. It is below 1 where the card adds a boost to the stated clock.
    core_scaling: float = 1.0
    memory_scaling: float = 1.0

    @property
    def clocks(self) -> Clocks:
        return Clocks(self.core_mhz, self.memory_mhz)


@dataclass(frozen=True)
class Power:
    """Watts at the hardware's own clocks."""

    limit_watts: float
    static_watts: float
    core_clock_watts: float  # Drawn while any kernel runs.
    memory_clock_watts: float

    # Drawn by each when it is always busy.
    issue_watts: float
    arithmetic_watts: float
    shared_watts: float  # L1 too.
    l2_watts: float
    dram_watts: float

    # The core's voltage is `least_voltage` of the full one up to `voltage_knee` of its clock, and then rises.
    least_voltage: float = 0.72
    voltage_knee: float = 0.6


def typical_power(limit_watts: float) -> Power:
    """A guess from the board's limit alone, for a fit to start from."""
    shares = (0.12, 0.12, 0.06, 0.25, 0.2, 0.15, 0.15, 0.3)
    return Power(limit_watts, *(round(share * limit_watts, 1) for share in shares))
