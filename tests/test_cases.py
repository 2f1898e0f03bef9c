"""The self-checking programs in `cases`, converted whole. The first line of each says what to expect."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import mostly_slow

from halfconv.cli.main import main
from halfconv.programs.toolchain import find_gpu

CASES = Path(__file__).parent / "cases"
NO_OPERATORS = [f"-D__CUDA_NO_{name}__" for name in ("HALF_OPERATORS", "HALF2_OPERATORS", "HALF_CONVERSIONS")]


def halfconv(*words):
    command = [sys.executable, "-m", "halfconv", *words, "--device", "cpu"]
    return subprocess.run(command, capture_output=True, text=True)


def run(program, profile):
    """Its outcome, and the threads, accesses and bytes of its kernels."""
    done = halfconv("run", program, f"-I{CASES}", *NO_OPERATORS, "--profile", profile)
    launches = json.loads(profile.read_text())["launches"]
    return done, [sum(one[key] for one in launches) for key in ("threads", "global_accesses", "global_bytes")]


QUICK = {"saxpy_odd", "dot_overflow", "offset_pointer", "slow_drift"}


@pytest.mark.sampled
@pytest.mark.parametrize("name", mostly_slow(sorted(path.stem for path in CASES.glob("*.cu")), QUICK))
def test_a_converted_program_is_right_or_loud(name, tmp_path):
    case = CASES / f"{name}.cu"
    expected = re.search(r"expect: (\w+)", case.read_text())[1]
    original, before = run(case, tmp_path / "before.json")
    assert original.returncode == 0, original.stdout + original.stderr
    conversion = halfconv(case, "-o", tmp_path / "out.cu", "--pack", "always")
    assert conversion.returncode == 0
    converted, after = run(tmp_path / "out.cu", tmp_path / "after.json")
    if expected == "loud":
        assert converted.returncode == 1
        assert "non-finite" in converted.stderr or "[repeated-update]" in conversion.stderr
        return
    assert (converted.returncode, converted.stderr) == (0, "")
    threads, accesses, moved = (new / old for new, old in zip(after, before, strict=True))
    assert expected == "right" or moved <= 0.85
    assert expected != "packed" or min(threads, accesses) <= 0.6


@pytest.mark.gpu
@pytest.mark.skipif(find_gpu() is None, reason="there is no GPU")
@pytest.mark.parametrize("name", ["saxpy_odd", "offset_pointer", "spmv_csr"])
def test_a_converted_program_is_right_on_a_gpu(name, tmp_path):
    assert main([str(CASES / f"{name}.cu"), "-o", str(tmp_path / "out.cu"), "--pack", "always"]) == 0
    assert main(["run", str(tmp_path / "out.cu"), f"-I{CASES}", "--device", "gpu"]) == 0
