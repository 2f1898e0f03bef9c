"""A launch's power, from how busy it keeps each unit. Like the time's formulas, these take arrays too."""

from halfconv.models.analytical import Queues
from halfconv.models.hardware import Hardware, Power
from halfconv.models.work import Clocks


def watts_of(queues: Queues, seconds: float, clocks: Clocks, hardware: Hardware, power: Power) -> float:
    """What it would draw with no limit. Switching costs frequency times the square of the voltage."""
    core, memory = clocks.core_mhz / hardware.core_mhz, clocks.memory_mhz / hardware.memory_mhz
    past_knee = (core - power.voltage_knee) / (1 - power.voltage_knee)
    voltage = power.least_voltage + (1 - power.least_voltage) * (past_knee + abs(past_knee)) / 2
    core_joules = (
        queues.instructions * power.issue_watts
        + (queues.arithmetic + queues.slow_arithmetic) * power.arithmetic_watts
        + (queues.shared + queues.l1) * power.shared_watts
        + queues.l2 * power.l2_watts
    )
    return (
        power.static_watts * voltage
        + (power.core_clock_watts + core_joules / seconds) * core * voltage**2
        + (power.memory_clock_watts + queues.dram * power.dram_watts / seconds) * memory
    )
