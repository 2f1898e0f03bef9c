"""The copies that convert by a kernel, in a whole program."""

import subprocess
import sys
from pathlib import Path

import pytest

from halfconv.devices.select import open_device
from halfconv.emit.transfers import transfer_block, transfer_name
from halfconv.files import cuda_root
from halfconv.frontend.translation_unit import TranslationUnit
from halfconv.ir.types import BFLOAT16, HALF

NAMES = (
    *("narrow_bytes", "upload", "download", "upload_async", "download_async"),
    *("narrow_copy", "widen_copy", "to_symbol", "from_symbol"),
)
NVCC = cuda_root() / "bin/nvcc"
CHECKS = Path(__file__).with_name("stream_transfers.cuh").read_text()


def header(narrow):
    """The helpers, and a macro for each that leaves out the format."""
    macros = "".join(f"#define {name.upper()} {transfer_name(name, narrow)}\n" for name in NAMES)
    return transfer_block(NAMES, narrow) + macros


def write_program(folder, narrow):
    """The second file holds the same kernels as the first, and must link with it."""
    elsewhere = "cudaError_t elsewhere(void *a, const void *b, size_t n) { return WIDEN_COPY(a, b, n); }"
    (folder / "main.cu").write_text(header(narrow) + CHECKS)
    (folder / "other.cu").write_text(header(narrow) + elsewhere)
    return folder / "main.cu", folder / "other.cu"


def assert_passes(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "finished\n"), done.stderr
    said = [line.split()[2:4] for line in done.stderr.splitlines() if line.startswith("halfconv: warning")]
    assert said == [[f"'{name}'", word] for name in ("pageable", "pinned") for word in ("has", "came")]


@pytest.mark.sampled
@pytest.mark.parametrize("narrow", [HALF, BFLOAT16], ids=lambda narrow: narrow.name)
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_values_messages_and_errors(tmp_path, narrow, device):
    if device == "gpu" and (not NVCC.exists() or open_device("auto").kind != "gpu"):
        pytest.skip("needs a GPU, CuPy and nvcc")
    assert_passes(
        sys.executable, "-m", "halfconv", "run", *write_program(tmp_path, narrow), "--device", device
    )


def test_stream_order_when_work_is_done_late(tmp_path):
    """The CPU device does all work at once, so it cannot show this."""
    sources = *write_program(tmp_path, HALF), Path(__file__).with_name("deferred_runtime.cpp")
    without_cuda = ["-cudart", "none", "-cudadevrt", "none", "-nodlink"]
    subprocess.run([NVCC, *without_cuda, *sources, "-o", tmp_path / "program"], check=True)
    assert_passes(tmp_path / "program")


@pytest.mark.sampled
@pytest.mark.parametrize("flags", [["-std=c++11"], ["-std=c++20", "-O3", "-rdc=true"]], ids=" ".join)
def test_both_formats_build_together_under_strict_options(tmp_path, flags):
    (tmp_path / "all.cu").write_text(transfer_block(NAMES, BFLOAT16) + header(HALF) + CHECKS)
    absent = ["HALF_OPERATORS", "HALF2_OPERATORS", "HALF_CONVERSIONS"]
    absent += [name.replace("HALF", "BFLOAT16") for name in absent]
    strict = ["-Werror", "all-warnings", "-Xcompiler", "-Wall,-Wextra,-Werror", "-DN=512"]
    command = [NVCC, *flags, *strict, *(f"-D__CUDA_NO_{name}__" for name in absent)]
    subprocess.run([*command, "-c", "all.cu"], cwd=tmp_path, check=True)


def test_libclang_reads_them():
    text = transfer_block(NAMES, BFLOAT16) + header(HALF) + CHECKS
    assert TranslationUnit("all.cu", {"all.cu": text.encode()}, "sm_80", []).problems == []
