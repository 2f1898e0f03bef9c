"""Profilers' CSV, in each of its layouts. The figures are made up."""

import pytest
from pytest import approx

from halfconv.diagnostics import Error
from halfconv.models.counters import read_counters

NCU = [
    ("gpu__time_duration.sum", "usecond", "1,250.5"),
    ("smsp__inst_executed.sum", "inst", "1,600,000"),
    ("dram__bytes_read.sum", "Mbyte", "3.20"),
    ("dram__bytes_write.sum", "Kbyte", "64"),
    ("lts__t_sectors_op_read.sum", "sector", "150,000"),
    ("lts__t_sectors_op_write.sum", "sector", "n/a"),
    ("sm__warps_active.avg.pct_of_peak_sustained_active", "%", "75"),
    ("smsp__sass_thread_inst_executed_op_fp16_pred_on.sum", "inst", "6,400"),
    ("launch__shared_mem_per_block_static", "Kbyte/block", "4.10"),
    ("sm__cycles_elapsed.avg.per_second", "cycle/nsecond", "1.41"),
    ("dram__cycles_elapsed.avg.per_second", "Ghz", "1.215"),
]
CHATTER = '==PROF== Connected to process 7\nsize, "unclosed\n==PROF== Disconnected\n'
LAUNCH = ("scale(float *, int)", "(64, 4, 1)", "(500, 2, 1)")
NVPROF = """==9== NVPROF is profiling process 9, command: ./a.out
==9== Metric result:
"Device","Kernel","Invocations","Metric Name","Metric Description","Min","Max","Avg"
"V100 (0)","scale(float*, int)",2,"inst_executed","Instructions Executed",1,3200000,1600000
"V100 (0)","scale(float*, int)",2,"inst_per_warp","Instructions per warp",200,200,2.000000e+02
"V100 (0)","scale(float*, int)",2,"warp_execution_efficiency","Efficiency",50%,50%,50.000000%
"V100 (0)","scale(float*, int)",2,"inst_fp_32","FP Instructions(Single)",1600,1600,1600
"V100 (0)","scale(float*, int)",2,"gld_transactions","Global Load Transactions",800,800,800
"V100 (0)","scale(float*, int)",2,"gld_transactions_per_request","Per Request",8,8,8.000000
"V100 (0)","scale(float*, int)",2,"gst_transactions","Global Store Transactions",400,400,400
"""
SUMMARY = """==9== Profiling result:
"Type","Time(%)","Time","Calls","Avg","Min","Max","Name"
,%,ms,,us,us,us,
"GPU activities",90.0,0.5,2,250.0,240.0,260.0,"scale(float*, int)"
"GPU activities",10.0,0.05,1,50.0,50.0,50.0,"[CUDA memcpy HtoD]"
"""
TRACE = """"Start","Duration","Grid X","Grid Y","Grid Z","Block X","Block Y","Block Z","Static SMem","Name"
ms,us,,,,,,,KB,
1.0,240.0,50,40,1,16,8,1,2.0,"scale(float*, int) [114]"
2.0,260.0,50,40,1,16,8,1,2.0,"scale(float*, int) [117]"
"""


def table(*rows):
    return "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows)


def long_form(metrics=NCU):
    header = "ID", "Kernel Name", "Block Size", "Grid Size", "Metric Name", "Metric Unit", "Metric Value"
    return CHATTER + table(header, *((launch, *LAUNCH, *metric) for launch in (0, 1) for metric in metrics))


def raw_form():
    names, units, values = zip(*NCU, strict=True)
    header = "ID", "Kernel Name", "Block Size", "Grid Size", *names
    return CHATTER + table(header, ("", "", "", "", *units), (0, *LAUNCH, *values), (1, *LAUNCH, *values))


@pytest.fixture
def read(tmp_path):
    def read(*texts, **saved):
        paths = [tmp_path / f"{number}.csv" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, **saved)
        return read_counters(*paths)

    return read


@pytest.mark.parametrize("text", [long_form(), raw_form()], ids=["long", "raw"])
def test_nsight_compute(read, text):
    first, second = read(text)
    work = first.work
    assert first == second
    assert first.kernel == "scale(float *, int)"
    assert (first.sample.seconds, *first.clocks) == approx((1250.5e-6, 1410, 1215))
    assert (work.blocks, work.threads_per_block, work.block_shared_bytes) == (1000, 256, 4100)
    assert (work.instructions, work.half2, work.occupancy) == (1.6e6, 200, 0.75)
    assert (work.l2_reads, work.l2_writes, work.dram_reads, work.dram_writes) == (150e3, None, 100e3, 2000)


def test_nvprof_metrics_alone_have_no_time(read):
    [counted] = read(NVPROF)
    work = counted.work
    assert counted.sample is None
    assert (work.warps, work.single, work.global_loads, work.stored_sectors) == (8000, 100, 100, 400)


def test_nvprof_takes_times_and_shapes_from_its_other_tables(read):
    [summed], [traced] = read(SUMMARY + NVPROF), read(NVPROF, TRACE)
    assert (summed.seconds, traced.seconds) == approx((250e-6, 250e-6))
    work = traced.work
    assert (work.blocks, work.threads_per_block, work.block_shared_bytes) == (2000, 128, 2048)


def test_a_kernel_may_have_a_columns_name(read):
    assert read(NVPROF.replace("scale(float*, int)", "Kernel"))[0].kernel == "Kernel"


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(TRACE + NVPROF, encoding="utf-8-sig", newline="\r\n") == read(TRACE + NVPROF)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", r"`Kernel Name`.*missing-column"),
        (SUMMARY, r"`inst_executed`.*missing-column"),
        (long_form(NCU[:3]), r"`dram__bytes_write.sum` for scale.*missing-column"),
        (NVPROF.replace("inst_per_warp", "ipc"), r"`inst_per_warp`.*missing-column"),
        (NVPROF.replace('"Avg"', '"Mean"'), r"`Avg`.*missing-column"),
        (long_form().replace("3.20", "3,20"), r"0.csv:7:1.*`dram__bytes_read.sum` is `3,20`.*LC_ALL"),
        (long_form().replace("Mbyte", "furlong"), r"unknown unit `furlong`"),
        (long_form().replace("1,250.5", "0"), r"`gpu__time_duration.sum` is 0"),
        (long_form().replace('"%"', '""'), r"occupancy is above 1"),
        (NVPROF.replace(",400,400,400", ",400"), r"0.csv:10:1.*6 cells"),
        (NVPROF.replace(",400,400,400", ",-4,-4,-4"), r"`gst_transactions` is `-4`"),
    ],
    ids=range(11),
)
def test_what_is_wrong_is_named(read, text, named):
    with pytest.raises(Error, match=named):
        read(text)
