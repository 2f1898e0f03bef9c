"""Kernels in which a packed entry could reuse a stale value, run past a bound, hang, or fail to build."""

import re
import subprocess

import numpy as np
import pytest
from harness import INDEX, convert, entry, launch, original, run, uniform

from halfconv.files import cuda_root
from halfconv.passes.memory.mappings import MAPPINGS

COUNT = 128
PARAMETERS = "const float4 *x, float4 *y, const int *next, float *out"
UPDATES = " ".join(f"y[i].{member} += 0.5f * x[i].{member};" for member in "xyzw")
VECTORS = {
    "chase": """int j = next[i]; float sum = 0;
      for (int k = 0; k < (j & 3); ++k) { sum += x[j].x; j = next[j]; sum += x[j].y; }
      out[i] = sum + x[j].z;""",
    "header": "float sum = 0; int k = 0; for (sum = x[i].y; k < 3; ++k, sum += x[i].z) {} out[i] = sum;",
    "updates": UPDATES,
    "masked_updates": f"if (next[i] & 1) {{ {UPDATES} }}",
    "some_updates": "y[i].z += x[i].z; y[i].x += x[i].x; out[i] = y[i].z - y[i].y;",
    "rotation": "y[i].x = x[i].y; y[i].y = x[i].z; y[i].z = x[i].w; y[i].w = x[i].x;",
    "any_member": "float old = x[i].y; (&y[i].x)[next[i] & 3] = 2; out[i] = old + x[i].y;",
    "new_meanings": "int j; j = next[0]; out[i] = x[j].x; j = i; out[j] += 1;",
}
SHARED = """
__global__ void plain(const float *x, float *y) {
  extern __shared__ float s[];
  s[threadIdx.x] = 2 * x[threadIdx.x]; __syncthreads(); y[threadIdx.x] = s[0];
}
__global__ void signalled(const float *x, float *y) {
  extern __shared__ volatile float s_[];
  s_[threadIdx.x] = 2 * x[threadIdx.x]; __syncthreads(); y[threadIdx.x] = s_[0];
}
"""


@pytest.fixture(scope="module")
def vectors():
    source = SHARED + "".join(
        f"__global__ void {name}({PARAMETERS}) {{ {INDEX} {body} }}\n" for name, body in VECTORS.items()
    )
    return convert(source, pack="always", arith="float"), convert(source, pack="never", arith="float")


def buffers():
    """Small whole numbers, whose sums half holds."""
    x, y = (np.round(uniform(4 * COUNT, -9, 9, seed)) for seed in (1, 2))
    return x, y, np.random.default_rng(3).integers(0, COUNT, COUNT, np.int32), np.zeros(COUNT, np.float32)


@pytest.mark.parametrize("name", VECTORS)
@pytest.mark.parametrize("in_place", [False, True])
def test_loaded_vectors_never_go_stale(vectors, name, in_place):
    packed, scalar = vectors
    assert entry(packed, name)["width"] > 1
    results = []
    for result in (original(scalar), scalar, packed):
        x, y, links, out = buffers()
        launch(result, 2, COUNT // 2, y if in_place else x, y, links, out, name=name)
        results.append([y.tolist(), out.tolist()])
    assert results[0] == results[1] == results[2]


def test_updating_each_member_moves_each_vector_once(vectors):
    packed, scalar = (text_of(result, "updates_half") for result in vectors)
    assert len(re.findall(r"halfconv::(load|store)\b", scalar)) == 3
    assert len(re.findall(r"halfconv::(load|store)_members", packed)) == 3


def text_of(result, name):
    return re.findall(rf"void {name}(?:_x\d)?\(.*?\n}}", result.source, re.DOTALL)[-1]


def test_packed_entries_build_with_no_warning_and_no_local_memory(vectors, tmp_path):
    (tmp_path / "k.cu").write_text(vectors[0].source)
    command = [cuda_root() / "bin" / "nvcc", "-Werror", "all-warnings", "-cubin", "-Xptxas", "-v", "k.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"(\d+) bytes stack frame", done.stdout + done.stderr)) == {"0"}


@pytest.mark.parametrize("mapping", [None, "spread", "tiled"])
def test_a_counter_that_starts_below_zero_as_unsigned_runs_no_iteration(mapping, monkeypatch):
    for other in set(MAPPINGS) - {mapping}:
        monkeypatch.delitem(MAPPINGS, other)
    result = convert("""__global__ void k(const float *x, float *y, unsigned n) {
      const float *row = x + threadIdx.x * n;
      float sum = 0;
      for (unsigned j = threadIdx.x - 3; j < n; ++j) sum += row[j];
      y[threadIdx.x] = sum;
    }""")
    arguments = np.round(uniform(8 * 21, -9, 9)), np.ones(8, np.float32), 21
    assert entry(result)["width"] > 1 or entry(result)["mapped_entry"] == f"k_half_{mapping}"
    assert run(result, 1, 8, *arguments)[1].tolist() == run(original(result), 1, 8, *arguments)[1].tolist()


def reason_not_packed(result):
    (note,) = [one for one in result.diagnostics if one.name == "not-packed"]
    assert entry(result)["width"] == 1
    return str(note)


def test_warps_that_meet_at_different_barriers_are_not_packed():
    source = """__global__ void k(const float *x, float *y) {
      __shared__ float s[32];
      int t = threadIdx.x;
      if (%s) { s[t %% 32] = x[t]; __syncthreads(); } else { __syncthreads(); y[t] = x[t]; }
    }"""
    assert "two sides of a branch" in reason_not_packed(convert(source % "t / 32 == 0", pack="always"))
    assert entry(convert(source % "blockIdx.x == 0", pack="always"))["width"] > 1


def test_threads_that_run_in_step_only_in_another_build_are_not_packed():
    source = """#define BLOCK 32
    __global__ void k(const float *x, float *y) {
      __shared__ volatile float s[256];
      int t = threadIdx.x;
      s[t] = x[t];
      __syncthreads();
      if (BLOCK >= 64 && t < 32) { s[t] += s[t + 32]; s[t] += s[t + 16]; }
      y[t] = s[t];
    }"""
    assert "in step" in reason_not_packed(convert(source, pack="always"))
