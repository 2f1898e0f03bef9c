"""Whole kernels on the CPU engine: memory, calls, faults and counts."""

import re
from dataclasses import replace

import numpy as np
import pytest
from devices.ptx_harness import BUILDS, launch_of, run, run_build, run_everywhere

from halfconv.devices.cpu import engine, jit
from halfconv.devices.cpu.engine import Library, Module
from halfconv.devices.cpu.memory import Memory
from halfconv.devices.interface import Address, Counts, DeviceError, KernelFault, Launch


def handwritten(body, *buffers, block=1, **more):
    ptx = f""".version 8.0\n.target sm_80\n.address_size 64
        .visible .entry k(.param .u64 p) {{
            .reg .pred %p<4>; .reg .b32 %r<8>; .reg .b64 %rd<4>;
            {body}
        }}"""
    return Launch(ptx, "k", (1, 1, 1), (block, 1, 1), (Address(0),), buffers or (np.zeros(64, "u4"),), **more)


def fault_of(launch):
    """The same in every build."""
    messages = set()
    for build in BUILDS:
        with pytest.raises(KernelFault) as caught:
            run_build(launch, *build)
        messages.add(str(caught.value))
    (message,) = messages
    return message


def test_every_thread_knows_its_coordinates():
    source = """__global__ void k(int *out) {
        int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        int lane; asm("mov.u32 %0, %%laneid;" : "=r"(lane));
        out[block * blockDim.x * blockDim.y * blockDim.z + thread] +=
            100 * block + gridDim.z * 10000 + lane; }"""
    (out,) = run(source, np.zeros((24, 105), "i4"), grid=(2, 3, 4), block=(3, 5, 7))
    assert np.array_equal(out, 40000 + 100 * np.arange(24)[:, None] + np.arange(105) % 32)


@pytest.mark.parametrize("options", [(), ("-G",), ("-lineinfo",)], ids=["optimised", "debug", "lines"])
@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_calls_tables_local_arrays_and_generic_pointers(options, arch):
    source = """
        __constant__ short table[2][3] = {{1, -2, 3}, {4}};
        __device__ double scales[2] = {0.5, 8};
        __device__ double *chosen = &scales[1];
        struct Pair { char tag; double value; };
        __device__ __noinline__ int read(const int *p, int i) { return p[i]; }
        __device__ __noinline__ Pair twice(Pair p, const int *q) {
            return {char(-p.tag), 2 * p.value + read(q, 1)}; }
        __global__ void k(double *out, const int *in, signed char tag) {
            __shared__ int mine[8];
            int i = threadIdx.x, squares[6];
            for (int j = 0; j < 6; j++) squares[j] = j * j + i;
            mine[i] = 1000;
            Pair p = twice(twice({char(tag), 1.0}, in), squares);
            out[i] = p.value + (signed char)p.tag + read(squares, i) + read(mine, i)
                + table[i / 3][i % 3] * *chosen;
        }"""
    out, _ = run(source, np.zeros(6), np.int32([0, 10]), np.int8(-3), block=6, options=options, arch=arch)
    i = np.arange(6)
    assert np.array_equal(out, 24 + (1 + i) - 3 + (i * i + i) + 1000 + 8 * np.array([1, -2, 3, 4, 0, 0]))


def test_a_structure_passed_by_value_can_be_indexed():
    source = """struct S { int a[5]; };
        __global__ void k(char c, const __grid_constant__ S s, int *out) {
            out[threadIdx.x] = s.a[4 - threadIdx.x] + c; }"""
    structure = np.arange(5, dtype="i4").view("V20")[0]
    assert run(source, np.int8(1), structure, np.zeros(5, "i4"), block=5)[0].tolist() == [5, 4, 3, 2, 1]


def test_scopes_guards_jump_tables_and_unset_registers():
    body = """
        ld.param.u64 %rd1, [p]; mov.u32 %r1, %tid.x; mad.wide.u32 %rd1, %r1, 4, %rd1;
        { .reg .b32 %r1; mov.u32 %r1, 010; bra done; mov.u32 %r1, 0; done: add.u32 %r2, %r1, %r7; }
        { bra done; done: setp.eq.u32 %p1|%p2, %r1, 1; }
        @!%p2 add.u32 %r2, %r2, 0b10;
        cases: .branchtargets zero, one, two;
        brx.idx %r1, cases;
        zero: add.u32 %r2, %r2, 100;
        one: add.u32 %r2, %r2, 0x100;
        two: st.global.u32 [%rd1], %r2;"""
    assert run_everywhere(handwritten(body, np.zeros(3, "u4"), block=3))[0].tolist() == [364, 266, 8]


def test_atomics():
    source = """__global__ void k(int *i, unsigned *u, float *f, double *d, __half2 *h, float2 *pair) {
        int t = blockIdx.x * blockDim.x + threadIdx.x;
        i[8 + atomicAdd(i, 1)] += 1; atomicMin(i + 1, -t); atomicMax(i + 2, t); atomicOr(i + 3, 1 << t % 5);
        atomicXor(i + 4, t); atomicAdd(i + 6, atomicCAS(i + 5, 0, 9) == 0); atomicExch(i + 7, 4);
        atomicInc(u, 6); atomicDec(u + 1, 6);
        atomicAdd(f, 0.5f); atomicAdd(f + 1, 1e-40f); atomicAdd(d, 0.25);
        atomicAdd(h, __floats2half2_rn(1, -2)); atomicAdd(pair, make_float2(1, 3)); }"""
    buffers = [
        np.zeros(size, dtype) for size, dtype in ((108, "i4"), (2, "u4"), (2, "f4"), (1, "f8"), (2, "f2"))
    ]
    got = run(source, *buffers, np.zeros(2, "f4"), grid=2, block=50, arch="sm_90")
    integers = [100, -99, 99, 31, 0, 9, 1, 4] + [1] * 100
    assert [array.tolist() for array in got] == [integers, [2, 5], [50, 0], [25], [100, -200], [100, 300]]


def test_printf():
    source = r"""__global__ void k(float x) {
        printf("%d|%5.2f|%-3s|%llx|%c|%u|%g%%\n", -(int)threadIdx.x, x, "ab", 1ll << 40, 'z', -1, 1e-5); }"""
    lines = run_build(launch_of(source, np.float32(1.5), block=2))[1].output.splitlines()
    assert lines == [b"%d| 1.50|ab |10000000000|z|4294967295|1e-05%%" % n for n in (0, -1)]


def test_memory_and_variables_last_between_launches():
    launch = launch_of("__device__ int calls = 10; __global__ void k(int *x) { *x += calls++; }")
    memory = Memory()
    module = Module(Library(launch.code), memory)
    x = memory.allocate(4, "x")

    def call():
        module.launch(launch.entry, (1, 1, 1), (1, 1, 1), [x.to_bytes(8, "little")])

    call()
    call()
    assert memory.view(x).view("i4")[0] == 21
    assert memory.view(module.address("calls")).view("i4")[0] == 12
    memory.free(x)
    memory.allocate(4, "y")
    with pytest.raises(KernelFault, match="in no buffer"):
        call()


def test_starting_again_optimised_repeats_no_effect(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFCONV_CACHE", str(tmp_path))
    source = """__device__ int total = 1;
        __global__ void k(unsigned *x, int n) {
            printf("once"); x[0] += total++;
            for (int i = 0; i < n; i++) x[1 + (i & 1)] += 1; }"""
    (x,), outcome = run_build(launch_of(source, np.zeros(3, "u4"), 20_000_000))
    assert len(list((tmp_path / "objects").iterdir())) == 2
    assert (x.tolist(), outcome.output) == ([1, 10_000_000, 10_000_000], b"once")


def test_machine_code_is_cached_by_entry_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFCONV_CACHE", str(tmp_path))
    source = "__constant__ int c[2] = {0, %d}; __global__ void k(int *x) { *x = c[*x]; }"
    launch = launch_of(source % 7, np.ones(1, "i4"))
    run_build(launch)
    (stored,) = (tmp_path / "objects").iterdir()
    stored.write_bytes(stored.read_bytes()[:-50])
    assert run_build(launch)[0][0] == 7
    assert run_build(launch_of(source % 8, np.ones(1, "i4")))[0][0] == 8
    monkeypatch.setattr(jit, "translate", None)
    assert run_build(replace(launch, code=launch.code + ".entry other() { not even PTX }"))[0][0] == 7


WHO = re.escape("by thread (0, 0, 0) of block (0, 0, 0)")


@pytest.mark.parametrize(
    ("statement", "index", "expected"),
    [
        (
            "x[0] = y[i]",
            10,
            f"out-of-bounds read of 4 bytes {WHO} at byte offset 40 of buffer 1, which has 40 bytes",
        ),
        ("x[i] = 1", -1, "out-of-bounds write of 4 bytes .* offset -4 of buffer 0"),
        ("x[i] = 1", 2**31 - 1, "out-of-bounds write .* offset 8589934588 of buffer 0"),
        ("((char *)x)[i] = 1", 40, "out-of-bounds write of 1 byte .* offset 40 of buffer 0"),
        ("((float4 *)x)[i] = *(float4 *)y", 2, "out-of-bounds write of 16 bytes .* offset 32 of buffer 0"),
        ("*(float2 *)x = *(float2 *)(y + i)", 1, "misaligned read of 8 bytes .* offset 4 of buffer 1"),
        ("atomicAdd(y + i, 1)", 10, "out-of-bounds atomic of 4 bytes"),
        ("*(float *)(size_t)i = 1", 0, "out-of-bounds write .* address 0x0, which is in no buffer"),
        ("x[0] = table[i]", 3, "out-of-bounds read .* offset 12 of the variable table"),
        ("__shared__ float s[4]; s[i] = 1; x[0] = s[i / 2]", 4, "offset 16 of the shared variable"),
        ("extern __shared__ float d[]; d[i] = 1", 0, "offset 0 of the dynamic shared array"),
        ("float l[40] = {}; l[i / 2] = 1; x[0] = l[i]", 40, "offset 160 of the local memory"),
        ("if (i) __trap()", 1, "trap in thread"),
        ("assert(i < 3)", 3, "assertion `i < 3` on line 1 failed in thread"),
    ],
)
def test_faults(statement, index, expected):
    source = f"__constant__ float table[3]; __global__ void k(float *x, float *y, int i) {{ {statement}; }}"
    assert re.search(expected, fault_of(launch_of(source, np.zeros(10, "f4"), np.zeros(10, "f4"), index)))


@pytest.mark.parametrize("count", [False, True])
def test_a_fault_names_the_thread(count):
    source = "__global__ void k(int *x) { x[threadIdx.x * threadIdx.y * threadIdx.z * blockIdx.y] = 1; }"
    launch = launch_of(source, np.zeros(48, "i4"), grid=(1, 3), block=(5, 4, 3), count=count)
    assert "thread (4, 3, 2) of block (0, 2, 0)" in fault_of(launch)


def test_the_limit_is_on_all_threads_together():
    launch = handwritten("mov.u32 %r1, 0; mov.u32 %r1, 1; ret;", block=10)
    run_everywhere(replace(launch, instruction_limit=30))
    assert fault_of(replace(launch, instruction_limit=29)).startswith("runaway loop: thread (9, 0, 0)")


def test_the_default_limit_is_on_each_thread(monkeypatch):
    monkeypatch.setattr(engine, "THREAD_ALLOWANCE", 1000)
    body = "again: add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, {}; @%p1 bra again;"
    run_everywhere(handwritten(body.format(333), block=1024))
    assert fault_of(handwritten(body.format(334), block=1024)).startswith("runaway loop: thread (0, 0, 0)")


def test_a_loop_with_two_ways_in_is_stopped():
    body = "mov.u32 %r1, %tid.x; setp.eq.u32 %p1, %r1, 0; @%p1 bra b; a: add.u32 %r1, %r1, 1; b: bra a;"
    assert "runaway" in fault_of(handwritten(body, instruction_limit=1000))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("tex.1d.v4.u32.s32 {%r1, %r2, %r3, %r4}, [%rd1, {%r1}];", "instruction tex.1d.v4.u32.s32"),
        ("prmt.b32.f4e %r1, %r1, %r1, %r1;", "instruction prmt.b32.f4e"),
        ("cvt.rn.satfinite.e4m3x2.f32 %r1, %r1, %r1;", "instruction cvt.rn.satfinite.e4m3x2.f32"),
        ("cp.async.bulk.commit_group;", "instruction cp.async.bulk.commit_group"),
        ("bar.arrive 1, 32;", "instruction bar.arrive"),
        ("bar.sync 1, 32;", "part of a block"),
        ("mov.u32 %r1, %clusterid.x;", "reads %clusterid.x"),
        ("mov.u32 %r9, 1;", "not a declared register"),
        ("call k;", "recursion"),
        ("call malloc;", "calls malloc"),
        ("bra nowhere;", "does not define"),
        ("add.u32 %r1, %r1 %r2;", "cannot parse the PTX `add.u32 %r1, %r1 %r2;`"),
        ("add.u32 %r1, %r1;", "add.u32"),
    ],
)
def test_what_is_not_supported_is_named(body, expected):
    with pytest.raises(DeviceError, match=re.escape(expected)):
        run_build(handwritten(body))


def counts_of(launch):
    (counts,) = {run_build(replace(launch, count=True), *build)[1].counts for build in BUILDS}
    return counts


def test_counts():
    body = """
        ld.param.u64 %rd1, [p]; mov.u32 %r1, %tid.x; mad.wide.u32 %rd1, %r1, 4, %rd1;
        setp.ge.u32 %p1, %r1, 36; @%p1 bra done;
        ld.global.u32 %r2, [%rd1]; add.f16x2 %r2, %r2, %r2; setp.lt.u32 %p2, %r1, 9;
        @%p2 st.u16 [%rd1], %r2;
        done: ret;"""
    # 36 threads run all ten instructions and 4 run six. The loads fill 4 + 1 sectors, the stores touch 2.
    assert counts_of(handwritten(body, block=40)) == Counts(40, 384, 36, 36 + 9, 36 * 4 + 9 * 2, 7)


@pytest.mark.parametrize(
    ("statement", "accesses", "sectors"),
    [
        ("x[t] = 1", 64, 8),
        ("x[t + 1] = 1", 64, 10),
        ("x[8 * t] = 1", 64, 64),
        ("x[0] = 1", 64, 2),
        ("x[63 - t] = 1", 64, 8),
        ("x[t % 3 * 8] = 1", 64, 6),
        ("((float4 *)x)[t] = float4{1, 2, 3, 4}", 64, 32),
        ("atomicAdd(x + t, 1)", 64, 8),
        ("__shared__ float s[64]; s[t] = t; __syncthreads(); x[t] = s[63 - t]", 64, 8),
        # The lanes of a warp meet again after a branch, a loop and a call.
        ("if (t & 1) put(x + t); x[64 + t] = 1", 96, 16),
        ("ROLLED for (int i = 0; i < t % 4; i++) x[64 * i + t] = 1; x[256 + t] = 1", 96 + 64, 24 + 8),
        # In each of four rounds a different half of the lanes stores.
        ("ROLLED for (int i = 0; i < n; i++) if ((t + i) & 1) x[t] = i", 128, 32),
    ],
)
def test_sectors(statement, accesses, sectors):
    source = f"""#define ROLLED _Pragma("unroll 1")
        __device__ __noinline__ void put(float *p) {{ *p = 2; }}
        __global__ void k(float *x, int n) {{ int t = threadIdx.x; {statement}; }}"""
    counts = counts_of(launch_of(source, np.zeros(512, "f4"), 4, block=64))
    assert (counts.global_accesses, counts.global_sectors) == (accesses, sectors)
