"""The strategy for a kernel with its launches."""

import random
import re
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from fuzzing import opencl
from fuzzing.cooperation import FLAT, TILE, Blocks
from fuzzing.launches import MOST_COLUMNS, MOST_ROWS, MOST_THREADS, Layout, Setting, setting_for
from fuzzing.patterns import Patterns
from fuzzing.placements import SIZES as NEST_SIZES
from fuzzing.placements import Nest, Placement, placement_for

# Each is written only where a later one, or a kernel, names it.
HELPERS = {
    "cg": "#include <cooperative_groups.h>\n#include <cooperative_groups/reduce.h>\n"
    "namespace cg = cooperative_groups;",
    "AT": "#define AT(k) ((k) + 16)",
    "ROW": "#define ROW 24",
    **{f"SIZE_{size}": f"#define SIZE_{size} {size}" for size in NEST_SIZES},
    "Body": "typedef struct { float x, y, z; } Body;",
    "limit": "__device__ float limit(float v) { return fminf(fmaxf(v, -20.0f), 20.0f); }",
    "scaled": "template <int Factor, class Real>\n__device__ Real scaled(Real v) { return v * Factor; }",
    "fold": """__device__ float fold(float v, int k) {
        if (v > 9) return v - 9;
        for (int j = 0; j < k % 3; ++j) {
          if (v < -5) return -v;
          v -= 1;
        }
        return v;
        }""",
    "wrap": "__device__ int wrap(int k, int n) { return (k % n + n) % n; }",
    "peek": """__device__ float peek(const float *from, int k, int n) {
        if (k < 0 || k >= n) return 0;
        return from[AT(k)];
        }""",
    "order": """__device__ void order(float &low, float *high) {
        if (low <= *high) return;
        float spare = low;
        low = *high;
        *high = spare;
        }""",
    "Pair": """struct Pair {
        float low, high;
        __device__ float spread() const { return limit(high - low); }
        __device__ void widen(float v) { low = fminf(low, v), high = fmaxf(high, v); }
        __device__ Pair operator+(const Pair &other) const { return {limit(low + other.low), other.high}; }
        };""",
    "warp_sum": """__device__ float warp_sum(float v) {
        for (int h = 16; h > 0; h /= 2) v += __shfl_xor_sync(0xffffffff, v, h);
        return v;
        }""",
    "rotate_block": """__device__ void rotate_block(float *values, int rank, int size) {
        float next = values[(rank + 1) % size];
        __syncthreads();
        values[rank] = next;
        __syncthreads();
        }""",
}
POSITIONS = ("blockIdx.x * blockDim.x + threadIdx.x", "threadIdx.x + blockDim.x * blockIdx.x")
RANKS = {1: "threadIdx.x", 2: "ty * blockDim.x + threadIdx.x", 3: "ty * blockDim.x + threadIdx.x"}
SIZES = {1: "blockDim.x", 2: "blockDim.x * blockDim.y", 3: "blockDim.x * blockDim.y * blockDim.z"}


@dataclass(frozen=True)
class Case:
    parameters: tuple[str, ...]
    body: str
    width: int | None  # None leaves it to halfconv.
    is_exact: bool
    settings: tuple[Setting | Placement, ...]
    language: str = "cuda"

    def text(self, name):
        signature = f"__global__ void {name}({', '.join(self.parameters)})"
        pragma = f"#pragma halfconv width({self.width})\n" if self.width else ""
        return f"{pragma}{signature} {{\n{self.body}\n}}"

    def __repr__(self):
        return "\n".join([source_of([self]), *(f"// {setting}" for setting in self.settings)])


def source_of(cases):
    """The kernels are called k0, k1 and so on."""
    text = "\n".join(case.text(f"k{k}") for k, case in enumerate(cases))
    if cases[0].language == "opencl":
        text = opencl.in_opencl(_with_definitions(HELPERS | opencl.HELPERS, text))
    else:
        text = _with_definitions(HELPERS, text)
    lines, depth = [], 0
    for line in filter(None, map(str.strip, text.splitlines())):
        lines.append("  " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"


def _names(name, text):
    return re.search(rf"(?<![.\w]){name}\b", text)


def _with_definitions(definitions, text):
    for name, definition in reversed(definitions.items()):
        text = f"{definition}\n{text}" if _names(name, text) else text
    return text


class _Writer(Blocks):
    language = "cuda"

    def variables(self):
        start = "x[AT(i)]" if self.scope.is_inside else "i < n ? x[AT(i)] : 0.0f"
        return {
            "u": "float u = a - 1;",
            "v": f"float v = {start};",
            "mine": "float *mine = z + i;",
            "p": "int p = 0;",
        }

    def ending(self):
        """Brings out what the thread still holds, and keeps what it has stored."""
        held = "".join(f" + {array.own}" for array in self.scope.owned)
        return f"y[i] = limit(u - v + p % 7{held}{self.choose('', ' - y[i]')});"

    def geometry(self, dimensions):
        """The definitions that place a thread in its block."""
        rank = "block.thread_rank()" if self.has_groups and self.one_in(2) else RANKS[dimensions]
        return {
            "block": "cg::thread_block block = cg::this_thread_block();",
            "team": f"auto team = cg::tiled_partition<{self.choose(32, 16, 8, 4)}>(block);",
            "ty": f"const int ty = {'threadIdx.z * blockDim.y + ' * (dimensions == 3)}threadIdx.y;",
            "rows": f"const int rows = blockDim.y{' * blockDim.z' * (dimensions == 3)};",
            "t": f"const {self.choose('int', 'unsigned')} t = {rank};",
            "T": f"const int T = {SIZES[dimensions]};",
            "lane": f"const int lane = {self.choose('t % 32', 't & 31', 't % warpSize')};",
            "warp": f"const int warp = {self.choose('t / 32', 't >> 5')};",
            "block_rank": f"int block_rank = {'blockIdx.y * gridDim.x + ' * (dimensions > 1)}blockIdx.x;",
        }

    def independent(self, type_):
        self.row_owner = self.choose("thread", "vector")
        start, stride = self.choose(*POSITIONS), "gridDim.x * blockDim.x"
        row = "(blockIdx.y * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y"
        dimensions = self.choose(2, 3)
        layout, frame = self.choose(
            (Layout("ranked"), f"{type_} i = {start};\nif (i >= n) return;\n$work"),
            (Layout("ranked"), f"{type_} i = {start};\nif (i < n) {{\n$work\n}}"),
            (Layout("ranked", is_ragged=False), f"{type_} i = {start};\n$work"),
            (Layout("strided"), f"for ({type_} i = {start}; i < n; i += {stride}) {{\n$work\n}}"),
            (Layout("strided"), f"{type_} i = {start};\nwhile (i < n) {{\n$work\ni += {stride};\n}}"),
            (
                Layout("rows"),
                f"int j = {start}, i = blockIdx.y * ROW + j;\nif (j < ROW && i < n) {{\n$work\n}}",
            ),
            (
                Layout("columns", dimensions),
                f"{type_} j = {start}, i = ({row}) * c + j;\nif (j >= c || i >= n) return;\n$work",
            ),
            (Layout("ranked", dimensions), f"{type_} i = block_rank * T + t;\nif (i >= n) return;\n$work"),
        )
        with self.within(exits=("return",)):
            work = self.sequence(self.statement, (50, 6, 2, 2)) + self.ending()
        body = self.write(frame, work=_with_definitions(self.variables(), work))
        layout = replace(layout, takes_offset=self.language == "opencl" and layout.is_ragged)
        return layout, _with_definitions(self.geometry(layout.dimensions), body)

    def cooperating(self, type_, has_barriers):
        dimensions, guard = self.choose(1, 1, 1, 2, 2, 3), self.choose("none", "tests", "tests", "return")
        # An absent lane has no value, and in OpenCL every work-item must reach each barrier.
        must_stay = self.has_warps or self.language == "opencl"
        guard = "tests" if guard == "return" and must_stay else guard
        self.row_owner = self.choose("thread", "vector", "block", *["warp"] * 3 * self.has_warps)
        self.is_contiguous = dimensions == 1 or self.one_in(2)
        tiled = f"(blockIdx.y * rows + ty) * (gridDim.x * blockDim.x) + {POSITIONS[0]}"
        index = "block_rank * T + t" if self.is_contiguous else tiled
        arrays = [self.choose(*[TILE] * 6 * (dimensions > 1), *FLAT) for _ in range(self.choose(1, 2))]
        self.scope = replace(
            self.scope,
            is_inside=guard != "tests",
            exits=() if must_stay else ("return",),
            owned=tuple(dict.fromkeys(arrays)) if has_barriers or self.one_in(3) else (),
        )
        work = self.sequence(self.block_statement if has_barriers else self.warp_statement, (50, 3, 2))
        work = _with_definitions(self.variables(), work + self.inside(self.ending))
        # A thread that returns leaves its elements set, for the others to read.
        starts = {array.name: f"{array.own} = t % 7;" for array in self.scope.owned}
        starts |= {"pivot": "if (t == 0) pivot = 1;", "bins": "if (t < 4) bins[t] = 0;"}
        setup = [text for name, text in starts.items() if _names(name, work)]
        setup += ["__syncthreads();"] * bool(_names("(pivot|bins)", work))
        setup += ["if (i >= n) return;"] * (guard == "return")
        body = "\n".join([f"{type_} i = {index};", *setup, work])
        definitions = self.geometry(dimensions) | self.shared_memory()
        layout = Layout("ranked", dimensions, guard != "none", self.has_warps)
        return layout, _with_definitions(definitions, body)

    def shared_memory(self):
        return {
            "first": f"__shared__ float first[{MOST_THREADS}];",
            "second": f"__shared__ float second[{MOST_THREADS + 1}];",
            "padded": f"__shared__ float padded[{MOST_THREADS + 3}];",
            "live": f"volatile __shared__ float live[{MOST_THREADS}];",
            "pool": "extern __shared__ float pool[];" * (self.language == "cuda"),
            "upper": "float *upper = pool + T;",
            "tile": f"__shared__ float tile[{MOST_ROWS}][{MOST_COLUMNS + self.below(2)}];",
            "pivot": "__shared__ float pivot;",
            "bins": "__shared__ int bins[4];",
        }

    def case(self, kinds):
        kind, type_ = self.choose(*kinds), self.choose("int", "int", "unsigned", "size_t")
        self.has_groups, self.has_warps = kind == "groups", kind in ("warps", "both", "groups")
        if kind == "independent":
            layout, body = self.independent(type_)
        else:
            layout, body = self.cooperating(type_, has_barriers=kind != "warps")
        parameters = {
            "x": f"const float *{self.choose('', '__restrict__ ')}x",
            "table": "const float *table",
            "keys": "const int *keys",
            "counts": "int *counts",
            "q": f"{self.vector} *q",
            **{name: f"float *{name}" for name in "yzw"},
            **({"pool": "float *pool"} if self.language == "opencl" else {}),
            "a": "float a",
            **{name: f"int {name}" for name in "mdcn"},
        }
        used = tuple(text for name, text in parameters.items() if _names(name, body))
        settings = (setting_for(self, layout, is_awkward) for is_awkward in (False, True, False))
        return Case(used, body, self.choose(2, 4, 8, 8), self.is_exact, tuple(settings), self.language)


class _OpenClWriter(opencl.OpenCl, _Writer):
    language = "opencl"


def _nest_case(writer, kind, language):
    body, starts, is_strided = writer.kernel(kind)
    is_fixed = writer.is_guarded and writer.one_in(4)
    fixed = {name: writer.choose(*NEST_SIZES) for name in "nml" * is_fixed}
    body = re.sub(r"\b[nml]\b", lambda name: f"SIZE_{fixed[name[0]]}", body) if fixed else body
    buffers = sorted({access.buffer for access in writer.accesses if _names(access.buffer, body)})
    restrict, const = writer.choose("", "", "", "__restrict__ "), writer.choose("const ", "const ", "")
    parameters = [
        f"{const * (name in 'abxr')}{writer.record if name in 'rt' else 'float'} *{restrict}{name}"
        for name in buffers
    ]
    scalars = {"alpha": "float", **dict.fromkeys(["n", "m", "l", "ld", "lo", "s"], "int")}
    parameters += [f"{type_} {name}" for name, type_ in scalars.items() if _names(name, body)]
    plain = tuple(name for name in buffers if name not in "rt" and not restrict)
    accesses = tuple(access for access in writer.accesses if access.buffer in buffers)
    nest = Nest(accesses, starts, is_strided, writer.is_guarded, fixed, plain)
    settings = tuple(placement_for(writer, nest, is_awkward) for is_awkward in (False, True, True))
    return Case(tuple(parameters), body, None, writer.is_exact, settings, language)


KINDS = ("independent", "independent", "independent", "barriers", "barriers", "warps", "warps", "both")
OPENCL_KINDS = ("independent", "independent", "barriers")
NEST_KINDS = ("rows", "products", "moves", "records", "windows")  # For the memory optimiser.


@st.composite
def cases(draw, kinds=KINDS, language="cuda"):
    """`kinds` may also have "groups", for cooperative groups, whose header takes seconds to compile."""
    is_exact = draw(st.booleans())
    if kinds[0] in NEST_KINDS:
        writer = Patterns(draw, is_exact)
        return _nest_case(writer, writer.choose(*kinds), language)
    return (_OpenClWriter if language == "opencl" else _Writer)(draw, is_exact).case(kinds)


class _SeededPatterns(Patterns):
    def below(self, count):
        return self.draw.randrange(count)


def fixed_nest(kind, seed, language):
    """The same under every version of Hypothesis, so that a test can count on what it exercises."""
    return _nest_case(_SeededPatterns(random.Random(seed), is_exact=seed % 2 == 1), kind, language)
