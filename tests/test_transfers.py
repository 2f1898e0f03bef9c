"""The host side of the copies in converted programs, called over a stand-in for the CUDA runtime."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from halfconv.emit.transfers import NEEDS_NVCC, transfer_block, transfer_name
from halfconv.files import cuda_root
from halfconv.ir.types import BFLOAT16, HALF

DTYPES = {HALF: np.float16, BFLOAT16: ml_dtypes.bfloat16}
INCLUDES = [f"-isystem{cuda_root() / folder}" for folder in ("include", "include/cccl")]
INVALID_VALUE = 1
PIECE = 1_000_000

# Device memory is two allocations, one straight after the other. Like CUDA's, a copy must lie within one.
RUNTIME = """
const size_t allocation_bytes = 1 << 23;
char device_memory[2 * allocation_bytes];
cudaError_t last_error;
static size_t allocation(const void *start, size_t offset) {
  return ((size_t)start + offset - (size_t)device_memory) / allocation_bytes;
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *memory, const void *address) {
  memory->type = allocation(address, 0) < 2 ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind) {
  const void *device = kind == cudaMemcpyHostToDevice ? to : from;
  if (!size) return cudaSuccess;
  if (!to || !from || allocation(device, 0) > 1 || allocation(device, 0) != allocation(device, size - 1))
    return last_error = cudaErrorInvalidValue;
  memcpy(to, from, size);
  return cudaSuccess;
}
extern "C" {
int upload(void *to, const void *from, size_t bytes, const char *name) {
  return UPLOAD(to, from, bytes, name);
}
int download(void *to, const void *from, size_t bytes, const char *name) {
  return DOWNLOAD(to, from, bytes, name);
}
}
"""


class Copies:
    def __init__(self, path, narrow):
        self.library, self.narrow, self.dtype = ctypes.CDLL(str(path)), narrow, DTYPES[narrow]
        for call in self.library.upload, self.library.download:
            call.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
        self.device = np.frombuffer((ctypes.c_char * 2**23).in_dll(self.library, "device_memory"), self.dtype)
        self.last_error = ctypes.c_int.in_dll(self.library, "last_error")
        self.names = []  # Like a literal, a name has to last.

    def named(self, name):
        self.names.append(ctypes.create_string_buffer(name.encode()))
        return self.names[-1]

    def upload(self, values, name="values"):
        values = np.asarray(values, np.float32)
        status = self.library.upload(self.device.ctypes, values.ctypes, values.nbytes, self.named(name))
        assert status == 0
        return self.device[: len(values)].copy()

    def download(self, values, name="values"):
        self.device[: len(values)] = values
        host = np.empty(len(values), np.float32)
        assert self.library.download(host.ctypes, self.device.ctypes, host.nbytes, self.named(name)) == 0
        return host


@pytest.fixture(
    scope="module",
    params=[(narrow, build) for narrow in DTYPES for build in ("-O0", "-Ofast", "plain")],
    ids=lambda case: f"{case[0].name} {case[1]}",
)
def copies(request, tmp_path_factory):
    (narrow, build), folder = request.param, tmp_path_factory.mktemp("copies")
    block = transfer_block(["upload", "download"], narrow)
    if build == "plain":  # What a compiler gets that is not like GCC.
        block, build = block.replace("defined(__GNUC__)", "0"), "-O2"
    (folder / "copies.cpp").write_text(block + RUNTIME)
    names = [f"-D{name.upper()}={transfer_name(name, narrow)}" for name in ("upload", "download")]
    flags = [build, "-std=c++11", "-Wall", "-Wextra", "-Werror", "-fPIC", "-fno-gnu-unique", *names]
    subprocess.run(["g++", *flags, *INCLUDES, "-c", "copies.cpp"], cwd=folder, check=True)
    # Linking with -Ofast would make this process flush subnormals.
    subprocess.run(["g++", "-shared", "copies.o", "-o", "copies.so"], cwd=folder, check=True)
    return Copies(folder / "copies.so", narrow)


def assert_same_bits(actual, expected):
    """Any NaN will do for another."""
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(expected)
        assert (np.isnan(actual) == is_nan).all()
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


def rounded(values, dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(dtype)


def test_every_narrow_value_comes_back_and_goes_up_exactly(copies):
    every = np.arange(1 << 16, dtype=np.uint16).view(copies.dtype)
    assert_same_bits(copies.download(every), rounded(every, np.float32))
    assert_same_bits(copies.upload(rounded(every, np.float32)), every)


def test_ties_and_their_neighbours_round_to_nearest_even(copies):
    # Every tie of either format, subnormal or not, is a float whose last twelve bits are zero.
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    assert_same_bits(copies.upload(values), rounded(values, copies.dtype))


@pytest.mark.sampled
@pytest.mark.parametrize("counts", [range(35), [PIECE - 1, PIECE, PIECE + 1, 2 * PIECE + 13]])
def test_ragged_copies_at_any_alignment_touch_nothing_else(copies, counts):
    for count, offset in ((count, offset) for count in counts for offset in (0, 1, 4, 14)):
        values = np.random.default_rng(count).normal(size=count).astype(np.float32)
        narrow, margin = values.astype(copies.dtype), b"\xaa" * offset
        host = np.frombuffer(bytearray(margin + values.tobytes() + b"\xaa" * 40), np.uint8)
        device = copies.device.view(np.uint8)[: offset + 2 * count + 40]
        device[:] = 0xAA
        assert copies.library.upload(device[offset:].ctypes, host[offset:].ctypes, 4 * count, b"x") == 0
        assert device.tobytes() == margin + narrow.tobytes() + b"\xaa" * 40
        assert copies.library.download(host[offset:].ctypes, device[offset:].ctypes, 4 * count, b"x") == 0
        assert host.tobytes() == margin + narrow.astype(np.float32).tobytes() + b"\xaa" * 40


@pytest.mark.parametrize(("count", "place"), [(1, 0), (19, 5), (19, 18), (PIECE + 9, 3), (PIECE + 9, PIECE)])
def test_overflow_is_reported_from_the_first_float_that_overflows(copies, capfd, count, place):
    first = np.uint32({HALF: 0x477FF000, BFLOAT16: 0x7F7F8000}[copies.narrow])
    values, name = np.resize(np.float32([1, np.inf, np.nan, -np.inf]), count), f"big {count} {place} %s"
    values[place] = -(first - 1).view(np.float32)
    assert np.isfinite(copies.upload(values, name)[place])
    assert capfd.readouterr().err == ""
    values[place] = -first.view(np.float32)
    assert np.isinf(copies.upload(values, name)[place])
    assert capfd.readouterr().err == (
        f"halfconv: warning: '{name}' has values that overflow {copies.narrow.name} at upload; "
        "run `halfconv check` on the original\n"
    )


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("place", [2, 18])
def test_non_finite_results_are_reported(copies, capfd, value, place):
    values, name = np.full(19, ml_dtypes.finfo(copies.dtype).min), f"result {value} {place}"
    copies.download(values, name)
    assert capfd.readouterr().err == ""
    values[place] = value
    copies.download(values, name)
    assert f"'{name}' came back with non-finite values" in capfd.readouterr().err


def test_underflow_is_reported_only_when_nothing_is_left(copies, capfd):
    step = float(ml_dtypes.finfo(copies.dtype).smallest_subnormal)
    for kept in ([0.0, -0.0] * 9, [np.inf] * 9, [step * 8] * 9, [1.0] + [step / 4] * (PIECE + 9)):
        copies.upload(kept, "small")
    assert capfd.readouterr().err == ""
    copies.upload([0.0, step / 4, -step] * 9, "small")
    assert "'small' is lost to underflow" in capfd.readouterr().err


def test_each_buffer_and_direction_gets_one_line_among_threads(copies, capfd):
    def copy(turn):
        values, device = np.full(9, 3.4e38, np.float32), copies.device[16 * turn :].ctypes
        copies.library.upload(device, values.ctypes, values.nbytes, copies.named(f"loop{turn % 5}"))
        copies.library.download(values.ctypes, device, values.nbytes, copies.named(f"loop{turn % 5}"))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(copy, range(1000)))
    said = sorted(tuple(line.split()[2:4]) for line in capfd.readouterr().err.splitlines())
    assert said == [(f"'loop{index}'", word) for index in range(5) for word in ("came", "has")]


def test_errors_are_those_of_the_original_copy(copies, capfd):
    values, room = np.ones(len(copies.device) + 1, np.float32), 4 * len(copies.device)
    host, device = values.ctypes, copies.device.ctypes
    cases = [(None, None, 0, 0), (device, host, 0, 0), (device, host, room, 0)]
    cases += [(None, host, 4, INVALID_VALUE), (device, None, 4, INVALID_VALUE)]
    cases += [(device, host, size, INVALID_VALUE) for size in (room + 4, 1 << 40, 2**64 - 4)]
    for device, host, size, expected in cases:
        for call, to, source in (
            (copies.library.upload, device, host),
            (copies.library.download, host, device),
        ):
            copies.last_error.value = pending = 9
            assert call(to, source, size, b"x") == expected
            assert copies.last_error.value == (expected or pending)
    assert (values == 1).all()
    assert capfd.readouterr().err == ""


def test_only_what_is_used_is_emitted():
    assert transfer_block([], HALF) == ""
    assert "cudaMemcpy" not in transfer_block(["narrow_bytes"], HALF)
    assert "upload_half" not in transfer_block(["download"], HALF)
    assert not NEEDS_NVCC & {"narrow_bytes", "upload", "download"}
    assert {"upload_async", "download_async", "widen_copy", "from_symbol"} <= NEEDS_NVCC


def test_the_programs_own_names_are_left_alone(tmp_path):
    own = """
    namespace std {}
    using namespace std;
    int ratio, mutex, pipe, vector, string, set, half;
    int total() { return ratio + mutex + pipe + vector + string + set + half + min + N; }
    static_assert(halfconv::narrow_bytes(4 * 7 + 3) == 2 * 7, "");
    """
    block = transfer_block(["narrow_bytes", "upload", "download"], HALF)
    (tmp_path / "own.cpp").write_text(f"#define CUDA_NO_HALF\n{block}{block}#define min 1\n{own}")
    macros = [f"-D{name}=1" for name in ("N", "M", "SIZE", "BLOCK", "single", "words", "top", "run")]
    subprocess.run(
        ["g++", "-std=c++20", "-fsyntax-only", *macros, *INCLUDES, tmp_path / "own.cpp"], check=True
    )
