"""Small whole programs for layouts. Their data are small integers, which every format holds exactly."""

from typing import NamedTuple

PRELUDE = r"""
#include <stdio.h>
#include <stdlib.h>
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
#define UP(device, host, count) cudaMemcpy(device, host, (count) * sizeof(float), cudaMemcpyHostToDevice)
static float *numbers(int count) {
  float *values = (float *)malloc(count * sizeof(float));
  for (int i = 0; i < count; ++i) values[i] = (i * 7 + i / 11) % 9 - 4;
  return values;
}
static void show(const char *name, const float *values, int count) {
  unsigned hash = 0;
  for (int i = 0; i < count; ++i) hash = hash * 31 + (int)values[i];
  printf("%s %u %d\n", name, hash, (int)cudaGetLastError());
}
"""
_SWAP = """
__global__ void $_swap(float *p, int n) {
  int i = THREAD;
  if (i < n) p[5 * i] += p[5 * i + 3];
}"""
_SCALE = """
__global__ void $_scale(float *a, int rows, int columns) {
  int i = THREAD;
  if (i < rows)
    for (int j = 1; j < columns; ++j) a[i * columns + j] = fmaxf(a[i * columns + j], a[i * columns] + j % 3);
}"""
_SHOW = 'cudaMemcpy(h, $, {0} * 4, cudaMemcpyDeviceToHost); show("$", h, {0});'


class Scenario(NamedTuple):
    """`$` stands for its name, which is also that of the buffer that it is about."""

    above: str
    body: str  # Of a function of `int seed`, which is called with 1 and then with 2.
    outcome: str  # What is done, or a part of the reason why not.


def interleaved(outcome, before="", after="", allocate="cudaMalloc", pointer="$", above=""):
    body = f"""float *$, *h = numbers(505); {allocate}(&$, 505 * 4); UP($, h, 505); {before}
    $_swap<<<2, 64>>>({pointer}, 100); {after} {_SHOW.format(505)}"""
    return Scenario(_SWAP + above, body, outcome)


def matrix(outcome, length="int columns = 36 + seed;", between="", above="", columns="columns"):
    body = f"""{length} float *$, *h = numbers(4000); cudaMalloc(&$, 4000 * 4); UP($, h, 4000); {between}
    $_scale<<<2, 64>>>($, 70, {columns}); {_SHOW.format(4000)}"""
    return Scenario(_SCALE + above, body, outcome)


MADE = {
    "hidden": Scenario(
        """
const int WIDTH = 5;
enum class Scoped { WIDTH = 5 };
__global__ void $_swap(float *p) { int i = THREAD; if (i < 100) p[WIDTH * i] += p[WIDTH * i + 3]; }
__global__ void $_add(float *p, int WIDTH) { int i = THREAD; if (i < WIDTH) p[i] += i % 3; }
__global__ void $_set(float *p) { int i = THREAD; if (i < 100) p[(int)Scoped::WIDTH * i + 1] = 2; }""",
        f"""float *$, *h = numbers(505); cudaMalloc(&$, 505 * 4); UP($, h, 505);
        $_swap<<<2, 64>>>($); $_add<<<4, 64>>>($, 200); $_set<<<2, 64>>>($); {_SHOW.format(505)}""",
        "panels",
    ),
    "structs": Scenario(
        """struct Body { float x, y, z, mass, charge; };
        __global__ void $_move(Body *bodies, int n) {
          for (Body *one = bodies + THREAD; one < bodies + n; one += gridDim.x * blockDim.x)
            one->x += one->mass;
        }
        __global__ void $_turn(Body *bodies, int n) {
          int i = THREAD;
          if (i >= n) return;
          float y = bodies[i].y;
          bodies[i].y = bodies[n - 1 - i].z;
          bodies[i].charge = y;
        }""",
        f"""Body *$; float *h = numbers(5 * 333); cudaMalloc(&$, 333 * sizeof(*$)); UP($, h, 5 * 333);
        $_move<<<2, 64>>>($, 333); $_turn<<<6, 64>>>($, 333); {_SHOW.format(1665)}""",
        "rows of 5 transposed",
    ),
    "parts": interleaved(
        "rows of 5 transposed",
        "cudaMemset($, 0, 333 * 4); UP($, h + 7, 203); float *twin; cudaMalloc(&twin, 505 * 4);",
        """cudaMemcpy(twin, $, 505 * 4, cudaMemcpyDeviceToDevice); cudaMemset($, 0, 505 * 4);
        cudaMemcpy($, twin, 488 * 4, cudaMemcpyDeviceToDevice);
        cudaMemcpy(h + 1, twin, 167 * 4, cudaMemcpyDeviceToHost); show("$", h, 505);""",
    ),
    "run_time": matrix(
        "rows of columns transposed",
        "int columns = 33; if (seed > 1) columns += seed;",
        "$_flat<<<16, 256>>>($, 3999, columns);",
        """
        __global__ void $_flat(float *a, int count, int width) {
          if (blockIdx.x == 0 && threadIdx.x == 0) a[count] = a[count - 1] + width;
        }""",
    ),
    "wrapping": Scenario(
        """
        __global__ void $_edit(float *p, unsigned n) {
          unsigned i = THREAD, back = -1;
          if (i == 0 || i >= n) return;
          int at = i * 9;
          p[(size_t)(at + back) + 1] += 1;
          at += 2;
          p[at] += p[i * 9 + 4294967295u];
          for (float *one = p + i * 9 + 3, *end = one + 3; one != end;) *one++ += 1;
        }
        static float *$_make(const float *h, int count) {
          float *made;
          cudaMalloc((void **)&made, count * 4);
          UP(made, h, count);
          return made;
        }""",
        f"""float *h = numbers(900), *$ = $_make(h, 900);
        float *plain = $_make(h, 70);
        $_edit<<<2, 64>>>($, 100); {_SHOW.format(900)}
        cudaMemcpy(h, plain, 70 * 4, cudaMemcpyDeviceToHost); show("plain", h, 70);""",
        "rows of 9 transposed",
    ),
    "stencil": Scenario(
        """#define WIDTH 37
        __global__ void $_blur(float *to, const float *from, int rows, int columns) {
          int j = THREAD, i = blockIdx.y * blockDim.y + threadIdx.y, at = i * WIDTH + j;
          if (i > 0 && i < rows && j < columns) to[at] = from[at - WIDTH] + from[at - 1];
        }""",
        f"""float *$, *other, *h = numbers(WIDTH * 50);
        cudaMalloc(&$, WIDTH * 200); cudaMalloc(&other, WIDTH * 200);
        UP($, h, WIDTH * 50); UP(other, h, WIDTH * 50);
        for (int step = 0; step < 3; ++step) {{
          $_blur<<<dim3(2, 7), dim3(32, 8)>>>(other, $, 50, 37);
          float *last = $; $ = other; other = last;
        }}
        {_SHOW.format(1850)}""",
        "rows of WIDTH padded",
    ),
}
DECLINED = {
    "offset": interleaved("into the middle", pointer="$ + 5"),
    "element": interleaved("into the middle", "UP(&$[9], h, 5);"),
    "managed": interleaved("managed memory", allocate="cudaMallocManaged"),
    "asynchronous": interleaved("cudaMemcpyAsync", "cudaMemcpyAsync($, h, 20, cudaMemcpyHostToDevice);"),
    "pitched": interleaved("pitch in bytes", "cudaMemset2D($, 40, 0, 8, 3);"),
    "symbol": interleaved(
        "cudaMemcpyToSymbol",
        "cudaMemcpyToSymbol($_table, $, 32, 0, cudaMemcpyDeviceToDevice);",
        above="\n__constant__ float $_table[8];",
    ),
    "punned": interleaved(
        "something other than floats",
        "$_other<<<1, 1>>>($);",
        above="\n__global__ void $_other(float *p) { ((int *)p)[6] = 0; }",
    ),
    "kept": interleaved(
        "runs the original",
        "$_other<<<1, 1>>>($);",
        above="\n__global__ void $_other(float *p) {}",
    ),
    "changed": matrix("not known at", between="columns += 2;"),
    "aliased": matrix("one value", "int columns = 37, *at = &columns;", "*at += seed;"),
    "computed": matrix("one value", columns="columns + 1"),
    "expanded": matrix("one value", above="\n#define HALF 19\n#define TWICE(n) n * 2", columns="TWICE(HALF)"),
    "unaware": matrix(
        "is not passed to",
        between="$_set<<<1, 1>>>($);",
        above="\n__global__ void $_set(float *a) { a[77] = a[3]; }",
    ),
    "outlived": Scenario(
        _SCALE + "\nstatic float *$;",
        f"""int columns = 36 + seed; float *h = numbers(4000);
        if (!$) {{ cudaMalloc(&$, 4000 * 4); UP($, h, 4000); }}
        $_scale<<<2, 64>>>($, 70, columns); {_SHOW.format(4000)}""",
        "made anew",
    ),
}


def program(scenarios):
    parts = [
        f"{one.above}\nstatic void run_$(int seed) {{\n{one.body}\n}}".replace("$", name)
        for name, one in scenarios.items()
    ]
    calls = " ".join(f"run_{name}(seed);" for name in scenarios)
    return "\n".join(
        [PRELUDE, *parts, f"int main() {{ for (int seed = 1; seed < 3; ++seed) {{ {calls} }} }}\n"]
    )
