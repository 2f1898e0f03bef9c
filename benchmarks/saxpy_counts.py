"""Counts what saxpy executes before and after conversion, and exits with 1 if a target is missed."""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import halfconv
from halfconv.devices.interface import Address, Counts, Launch
from halfconv.devices.nvrtc import compile_cubin, compile_ptx
from halfconv.devices.select import open_device
from halfconv.files import cuda_root

SOURCE = (Path(__file__).parents[1] / "kernels/saxpy.cu").read_text()
ELEMENTS, BLOCK, A = 1_000_000, 256, 1.7
GRID = -(-ELEMENTS // BLOCK)
ARCH = "sm_90"


def float_counts(x: np.ndarray, y: np.ndarray) -> Counts:
    compiled = compile_ptx(SOURCE, names=["saxpy"])
    arguments = (np.int32(ELEMENTS), np.float32(A), Address(0), Address(1))
    geometry = (GRID, 1, 1), (BLOCK, 1, 1)
    launch = Launch(compiled.ptx, compiled.names["saxpy"], *geometry, arguments, (x, y), count=True)
    return open_device("cpu").run(launch).counts


def converted_counts(x: np.ndarray, y: np.ndarray) -> Counts:
    saxpy, result = halfconv.load(halfconv.convert(SOURCE, device="cpu"), "saxpy", "cpu"), y.copy()
    counts = saxpy.run(GRID, BLOCK, (ELEMENTS, A, x, result), count=True).counts
    np.testing.assert_allclose(result, A * x + y, atol=1e-2)
    return counts


def packed_sass() -> list[str]:
    """The packed entry's instructions under `--arith half`, in order."""
    result = halfconv.convert(SOURCE, arith="half", check=False)
    entry = result.report["kernels"][0]["entry"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compile_cubin(result.source, arch=ARCH))
        cubin.flush()
        listing = subprocess.check_output([cuda_root() / "bin/nvdisasm", "-c", cubin.name], text=True)
    (section,) = (part for part in listing.split(".section") if re.match(rf"\s+\.text\.\w*{entry}", part))
    return re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@!?\w+\s+)?(.*?)\s*;", section)


def is_conversion(instruction: str) -> bool:
    """Widening a half is an HADD2.F32."""
    return instruction.startswith(("F2F", "HADD2.F32"))


def main() -> int:
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, ELEMENTS)).astype(np.float32)
    before, after = float_counts(x, y), converted_counts(x, y)
    print(f"Counted on the CPU device, per element of {ELEMENTS:,}:")
    print(f"  {'':20}{'float':>8}{'converted':>11}")
    for name in ("instructions", "global_accesses", "global_bytes", "global_sectors"):
        old, new = (getattr(counts, name) / ELEMENTS for counts in (before, after))
        print(f"  {name.replace('_', ' '):20}{old:8.3f}{new:11.3f}")

    sass = packed_sass()
    opcodes = Counter(instruction.split()[0] for instruction in sass)
    wide = sum(count for opcode, count in opcodes.items() if re.match(r"(LDG|STG).*\.128", opcode))
    fused = sum(count for opcode, count in opcodes.items() if opcode.startswith("HFMA2"))
    print(f"Counted in the packed entry's SASS for {ARCH} under --arith half, its tail included:")
    print("  " + ", ".join(f"{n} {op}" for op, n in opcodes.items() if re.match("LDG|STG|H|F", op)))

    access = after.global_bytes / after.global_accesses
    moved = after.global_bytes / before.global_bytes
    executed = after.instructions / before.instructions
    # Data would need one for each of its pairs. `a` is converted once, on the main path and in the tail.
    conversions = sum(map(is_conversion, sass))
    checks = [
        ("bytes per access", access, "16", access == 16),
        ("bytes, over float", moved, "0.5", moved == 0.5),
        ("instructions, over float", executed, "at most 1/3", executed <= 1 / 3),
        ("SASS: 16-byte accesses", wide, "3", wide == 3),
        ("SASS: HFMA2", fused, "at least 4", fused >= 4),
        ("SASS: conversions", conversions, "at most 2, of `a`", conversions <= 2),
    ]
    print("Targets:")
    for name, value, target, is_met in checks:
        print(f"  {name:26}{value:6.3g}  {'met' if is_met else 'MISSED'} ({target})")
    return 0 if all(is_met for *_, is_met in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
