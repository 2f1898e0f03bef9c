"""Times the conversion in uploads and downloads against memcpy, and exits with 1 if a target is missed.

The emitted text is built by nvcc and called as a converted program calls it. The CUDA calls in it are
replaced by ones that return at once, which leaves the host's own work: staging, converting and scanning.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from halfconv.emit.transfers import transfer_block, transfer_name
from halfconv.files import cuda_root
from halfconv.ir.types import BFLOAT16, HALF

TARGET = 0.5
SIZES = {"128 kB": 1 << 15, "4 MB": 1 << 20, "512 MB": 1 << 27}  # Of floats.
CALLS = [(name, narrow) for narrow in (HALF, BFLOAT16) for name in ("upload", "download")]

RUNTIME = """
#include <cuda_runtime_api.h>
cudaError_t cudaMemcpy(void *, const void *, size_t, cudaMemcpyKind) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *memory, const void *) {
  memory->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}
extern "C" {
void **__cudaRegisterFatBinary(void *) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
char __cudaInitModule(void **) { return 1; }
}
"""

DRIVER = """
#include <algorithm>
#include <chrono>
#include <vector>

typedef cudaError_t Copy(void *, const void *, size_t, const char *);
cudaError_t plain(void *to, const void *from, size_t bytes, const char *) {
  memcpy(to, from, bytes);
  return cudaSuccess;
}
Copy *const copies[] = {plain, CALLS};

// Prints each copy's best time. They take turns, so that a busy spell on the machine slows them all.
int main(int, char **arguments) {
  const size_t count = atol(arguments[1]), rounds = std::max<size_t>(7, (1 << 26) / count);
  std::vector<float> from(count), to(count);
  for (size_t index = 0; index < 4096; ++index) from[index] = rand() * 200.0 / RAND_MAX - 100;
  for (size_t done = 4096; done < count; done += 4096) memcpy(&from[done], &from[0], 4 * 4096);
  std::vector<double> best(sizeof copies / sizeof *copies, 1e9);
  for (size_t round = 0; round < rounds; ++round)
    for (size_t which = 0; which < best.size(); ++which) {
      plain(to.data(), from.data(), 4 * count, "");  // Each starts with the same in its cache.
      const auto start = std::chrono::steady_clock::now();
      if (copies[which](to.data(), from.data(), 4 * count, "values") != cudaSuccess) return 1;
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      best[which] = std::min(best[which], taken.count());
    }
  for (double seconds : best) printf("%.9f\\n", seconds);
}
"""


def build(folder: Path, flags: list[str]) -> Path:
    blocks = "".join(transfer_block([name], narrow) for name, narrow in CALLS)
    calls = ", ".join(transfer_name(name, narrow) for name, narrow in CALLS)
    (folder / "driver.cu").write_text(blocks + DRIVER.replace("CALLS", calls))
    (folder / "runtime.cpp").write_text(RUNTIME)
    without_cuda = ["-cudart", "none", "-cudadevrt", "none", "-nodlink"]
    command = [cuda_root() / "bin/nvcc", *flags, *without_cuda, "driver.cu", "runtime.cpp", "-o", "driver"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "driver"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ccbin", help="nvcc's host compiler")
    options = parser.parse_args()
    labels, misses = [f"{name} {narrow.name}" for name, narrow in CALLS], []
    print(f"Measured: speed over memcpy's on the same floats, best against best; at least {TARGET}x.")
    print(f"{'nvcc':7}{'floats':>8}{'memcpy':>12}{''.join(f'{label:>19}' for label in labels)}")
    for level, flags in (("no -O", []), ("-O3", ["-O3"])):
        with tempfile.TemporaryDirectory() as folder:
            driver = build(Path(folder), flags + (["-ccbin", options.ccbin] if options.ccbin else []))
            for size, count in SIZES.items():
                printed = subprocess.run([driver, str(count)], capture_output=True, check=True).stdout
                plain, *seconds = map(float, printed.split())
                ratios = {label: plain / taken for label, taken in zip(labels, seconds, strict=True)}
                cells = "".join(f"{ratio:18.2f}x" for ratio in ratios.values())
                print(f"{level:7}{size:>8}{4e-9 * count / plain:7.1f} GB/s{cells}", flush=True)
                misses += [f"{label}, {size}, {level}" for label in labels if ratios[label] < TARGET]
    print("\n".join(f"MISSED {miss}" for miss in misses) or "Every target is met.")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
