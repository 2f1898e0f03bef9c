"""Turns the counters of nvprof and Nsight Compute into `Work`."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from halfconv.models.tables import Metrics, bad, missing, read_metrics
from halfconv.models.work import SECTOR_BYTES, WARP, Clocks, Sample, Work

_GLOBAL = "l1tex__t_{}_pipe_lsu_mem_global_op_{}.sum"
_SHARED = "l1tex__data_pipe_lsu_wavefronts_mem_shared{}.sum"
_CLASS = "smsp__sass_thread_inst_executed_op_{}_pred_on.sum"
# nvprof's name comes first, then Nsight Compute's, then the labels of its details page.
_INSTRUCTIONS = (
    *("inst_executed", "smsp__inst_executed.sum", "sm__inst_executed.sum", "Executed Instructions"),
    *("inst_issued", "smsp__inst_issued.sum"),
)
_OCCUPANCY = ("achieved_occupancy", "sm__warps_active.avg.pct_of_peak_sustained_active", "Achieved Occupancy")
_CORE_HERTZ = ("sm__cycles_elapsed.avg.per_second", "gpc__cycles_elapsed.avg.per_second", "SM Frequency")
_MEMORY_HERTZ = ("dram__cycles_elapsed.avg.per_second", "DRAM Frequency")
_NV_DVFS = """
appName coreF memF time/ms warps achieved_occupancy dram_read_transactions dram_write_transactions
l2_read_transactions l2_write_transactions shared_load_transactions shared_store_transactions
"""
_USUAL_WARPS = 8  # In a block, where only their total was counted.


@dataclass(frozen=True)
class Counted:
    kernel: str  # As the profiler spells it, often with its parameters.
    work: Work
    seconds: float | None
    clocks: Clocks | None

    @property
    def sample(self) -> Sample | None:
        """To anchor a prediction on, or to fit to."""
        return Sample(self.kernel, self.work, self.seconds, clocks=self.clocks) if self.seconds else None


def read_counters(*paths: Path) -> list[Counted]:
    """nvprof counts metrics, events and times in separate tables. They are joined by the kernel's name."""
    launches = [launch for path in paths for launch in read_metrics(path)]
    counted, others = [], dict[str, list[Metrics]]()
    for launch in launches:
        if any(map(launch.has, (*_INSTRUCTIONS, "inst_per_warp", "appName"))):
            counted.append(launch)
        else:
            others.setdefault(launch.kernel, []).append(launch)
    if not counted:
        raise _lacking(launches[0], *_INSTRUCTIONS[:2])
    return [_counted(launch, others.get(launch.kernel, [])) for launch in counted]


def _counted(launch: Metrics, others: list[Metrics]) -> Counted:
    if launch.has("appName"):
        for name in _NV_DVFS.split():
            if not launch.has(name):
                raise _lacking(launch, name)
    seconds = _seconds(launch)
    if seconds is None and (times := [time for other in others if (time := _seconds(other))]):
        seconds = sum(times) / len(times)
    for other in others:
        launch.cells = other.cells | launch.cells
    return Counted(launch.kernel, _work(launch), seconds, _clocks(launch))


def _lacking(launch: Metrics, *names: str) -> Exception:
    return missing(" or ".join(f"`{name}`" for name in names) + f" for {launch.kernel}", launch.span)


def _seconds(launch: Metrics) -> float | None:
    if (milliseconds := _positive(launch, "time/ms")) is not None:
        return milliseconds / 1000
    return _positive(launch, "gpu__time_duration.sum", "Duration", "Avg")


def _clocks(launch: Metrics) -> Clocks | None:
    if (core := _positive(launch, "coreF")) and (memory := _positive(launch, "memF")):
        return Clocks(core, memory)
    core, memory = _positive(launch, *_CORE_HERTZ), _positive(launch, *_MEMORY_HERTZ)
    return Clocks(core / 1e6, memory / 1e6) if core and memory else None


def _positive(launch: Metrics, *names: str) -> float | None:
    if (value := launch.number(*names)) == 0:
        name = next(filter(launch.has, names))
        raise bad(f"`{name}` is 0; leave this launch out, or profile it again", launch.cells[name].span)
    return value


def _work(launch: Metrics) -> Work:
    def count(*names: str) -> float:
        return launch.number(*names) or 0.0

    blocks, threads = _shape(launch)
    if (instructions := launch.number(*_INSTRUCTIONS)) is None:
        if not launch.has("inst_per_warp"):
            raise _lacking(launch, "inst_executed", "inst_per_warp")
        instructions = count("inst_per_warp") * blocks * math.ceil(threads / WARP)
    if (occupancy := launch.number(*_OCCUPANCY)) and occupancy > 1.1:  # Replay can overshoot a little.
        raise bad("the occupancy is above 1; give it as a fraction, or with the unit %", launch.span)

    # These are counted for each active thread.
    lanes = count("smsp__thread_inst_executed_per_inst_executed.ratio")
    lanes = lanes or WARP * min(count("warp_execution_efficiency") or 1, 1)
    integer, single, double, half2 = (
        count(name, _CLASS.format(name.removeprefix("inst_").replace("_", ""))) / lanes
        for name in ("inst_integer", "inst_fp_32", "inst_fp_64", "inst_fp_16")
    )
    control = count("cf_executed") or count("inst_control", _CLASS.format("control")) / lanes
    shared = count(_SHARED.format("")) or (
        count("shared_load_transactions", _SHARED.format("_op_ld"))
        + count("shared_store_transactions", _SHARED.format("_op_st"))
    )
    loaded, loads, l2_reads, dram_reads = _traffic(launch, "ld", "read")
    stored, stores, l2_writes, dram_writes = _traffic(launch, "st", "write")
    if (converted := launch.number("inst_bit_convert", _CLASS.format("conversion"))) is not None:
        conversions = converted / lanes
    else:  # Doubles beside instructions of no known class are mostly floats that were promoted.
        unknown = instructions - integer - single - double - half2 - control - shared - (loads or 0)
        conversions = min(double, max(unknown, 0))

    return Work(
        blocks,
        threads,
        instructions,
        registers=round(count("launch__registers_per_thread", "Registers Per Thread")) or Work.registers,
        block_shared_bytes=round(
            count("launch__shared_mem_per_block_static", "Static Shared Memory Per Block", "Static SMem")
            + count("launch__shared_mem_per_block_dynamic", "Dynamic Shared Memory Per Block", "Dynamic SMem")
        ),
        occupancy=min(occupancy, 1) if occupancy else None,
        integer=integer,
        single=single,
        double=double,
        half2=half2,  # The hardware runs a scalar half as one of these.
        special=count("smsp__inst_executed_pipe_xu.sum") or count("flop_count_sp_special") / lanes,
        conversions=conversions,
        mma=count("smsp__inst_executed_pipe_tensor.sum", "sm__inst_executed_pipe_tensor.sum"),
        control=control,
        global_loads=loads,
        global_stores=stores,
        global_bytes=(loaded + stored) * SECTOR_BYTES,
        shared_bytes=shared * WARP * 4,
        shared_passes=shared,
        # nvprof counts global loads as texture too, since they share a cache.
        texture_passes=max(count("tex_cache_transactions") - count("gld_transactions"), 0),
        loaded_sectors=loaded,
        stored_sectors=stored,
        l2_reads=l2_reads,
        l2_writes=l2_writes,
        dram_reads=dram_reads,
        dram_writes=dram_writes,
    )


def _traffic(launch: Metrics, op: str, verb: str) -> tuple[float, float | None, float | None, float | None]:
    """Sectors asked for, requests, and sectors at L2 and at DRAM. The first may be guessed from the last."""
    asked = launch.number(f"g{op}_transactions", _GLOBAL.format("sectors", op))
    requests = launch.number(_GLOBAL.format("requests", op))
    if asked is not None and (each := launch.number(f"g{op}_transactions_per_request")):
        requests = asked / each
    l2 = launch.number(
        f"l2_{verb}_transactions",
        f"lts__t_sectors_op_{verb}.sum",
        f"lts__t_sectors_srcunit_tex_op_{verb}.sum",
    )
    dram = launch.number(f"dram_{verb}_transactions", f"dram__sectors_{verb}.sum")
    moved = launch.number(f"dram_{verb}_bytes", f"dram__bytes_{verb}.sum", f"dram__bytes_op_{verb}.sum")
    if dram is None and moved is not None:
        dram = moved / SECTOR_BYTES
    if (sectors := next((known for known in (asked, l2, dram) if known is not None), None)) is None:
        raise _lacking(launch, f"dram_{verb}_transactions", f"dram__bytes_{verb}.sum")
    return sectors, requests, l2, dram


def _shape(launch: Metrics) -> tuple[int, int]:
    """Blocks, and threads in each."""
    if launch.has("blocks") and len(sizes := _integers(launch, "blocks")) == 6:
        return math.prod(sizes[:3]), math.prod(sizes[3:])
    if (blocks := _extent(launch, "Grid")) and (threads := _extent(launch, "Block")):
        return blocks, threads
    warps = launch.number("warps", "warps_launched", "smsp__warps_launched.sum", "sm__warps_launched.sum")
    if not warps and (each := launch.number("inst_per_warp")):
        warps = (launch.number(*_INSTRUCTIONS) or 0) / each
    if not warps:
        raise _lacking(launch, "inst_per_warp", "launch__grid_size")
    return math.ceil(warps / _USUAL_WARPS), math.ceil(min(warps, _USUAL_WARPS)) * WARP


def _extent(launch: Metrics, what: str) -> int:
    label = f"{what} Size"
    if launch.has(label) and launch.cells[label].text.startswith("("):
        return math.prod(_integers(launch, label))
    whole = launch.number(f"launch__{what.lower()}_size", label)
    return round(whole or math.prod(launch.number(f"{what} {axis}") or 0 for axis in "XYZ"))


def _integers(launch: Metrics, name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", launch.cells[name].text)]
