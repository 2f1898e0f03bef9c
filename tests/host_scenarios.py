"""Ways in which programs hold device buffers. Each says which end up in half, and why the rest do not.

The data are small integers, so a converted scenario must print exactly what its original does.
"""

from typing import NamedTuple

PRELUDE = r"""
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>
#define CHECK(call) do { cudaError_t e = (call); if (e) { printf("%s: %d\n", #call, e); exit(2); } } while (0)
#define UP cudaMemcpyHostToDevice
#define DOWN cudaMemcpyDeviceToHost
#define ACROSS cudaMemcpyDeviceToDevice
const int n = 203;
const size_t bytes = n * sizeof(float);
static float in[n], out[n];
static void show(const char *name) {
  printf("%s:", name);
  for (int i = 0; i < n; i++) printf(" %g", out[i]), in[i] = i % 17 - 5, out[i] = -1;
  printf("\n");
}
"""
KERNEL = """
__global__ void twice(const float *from, float *to, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = 2 * from[i] + 1;
}
"""
MIRROR = """__global__ void mirror(const float *from, float *to) {
  extern __shared__ float tile[];
  tile[threadIdx.x] = from[blockIdx.x * blockDim.x + threadIdx.x];
  __syncthreads();
  to[blockIdx.x * blockDim.x + threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x];
}"""
ADD = """
template <int amount, class T> __global__ void add(const T *from, T *to, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i] + amount;
}
"""
ALLOCATE = "float *x, *y; cudaMalloc(&x, bytes); cudaMalloc(&y, bytes); cudaMemcpy(x, in, bytes, UP);\n"
LAUNCH = "twice<<<4, 64>>>(x, y, n);\n"
FETCH = "cudaMemcpy(out, y, bytes, DOWN);\n"


class Scenario(NamedTuple):
    body: str
    narrowed: str
    declarations: str = ""
    stays: tuple[str, str] | None = None  # The buffers that stay float, and a pattern for their reason.
    shows: tuple[str, ...] = ()  # Text of the output.


def escaping(use, reason, declarations=""):
    """`x` has this use too."""
    return Scenario(f"{ALLOCATE}{use}\n{LAUNCH}{FETCH}", "y", declarations, ("x", reason))


SCENARIOS = {
    "sizes_of_every_kind": Scenario(
        """float *x = NULL, *y = 0, scale = 1; const float *view;
        CHECK(cudaMalloc((void **)&x, n * sizeof(*x))); CHECK(cudaMalloc(&y, sizeof y[0] * n));
        CHECK(cudaMemcpy((void *)x, in, n * sizeof(int), UP)); view = x;
        twice<<<dim3(2), 128, 0>>>(view, y, n * scale);
        CHECK(::cudaMemcpy(&out[0], y, n * sizeof *y, DOWN)); CHECK(cudaFree(x));""",
        "x y",
        shows=("__half *x = NULL, *y = 0; float scale = 1; const __half *view;", "n * sizeof(int)"),
    ),
    "offsets": Scenario(
        ALLOCATE
        + """cudaMemset(y, 0, bytes); float *end = x + n, *p = &x[3]; p += 2; ++p;
        cudaMemcpy(x + 100, in + 7, 9 * sizeof(float), UP);
        twice<<<4, 64>>>(p, y + 1, end - p); cudaMemset(y + 20, 0, 12);
        cudaMemcpy(out + 2, &y[1], bytes - 8, DOWN);""",
        "x y",
    ),
    "swaps": Scenario(
        ALLOCATE
        + """for (int step = 0; step < 2; step++) { twice<<<4, 64>>>(x, y, n); std::swap(x, y); }
        auto spare = x; exchange(&x, &y); twice<<<4, 64>>>(n ? spare : x, x, n);
        cudaMemcpy(out, x, bytes, DOWN);""",
        "x y",
        "void exchange(float **a, float **b) { float *kept = *a; *a = *b; *b = kept; }",
    ),
    "array_of_pointers": Scenario(
        """float *d[2]; for (int i = 0; i < 2; i++) cudaMalloc(&d[i], bytes);
        cudaMemcpy(d[0], in, bytes, UP); twice<<<4, 64>>>(d[0], d[1], n); cudaMemcpy(out, d[1], bytes, DOWN);
        for (float *one : d) cudaFree(one);""",
        "d",
    ),
    "wrapper_for_both_formats": Scenario(
        """float *x = upload(in), *y = upload(in), *z = upload(in);
        twice<<<4, 64>>>(x, y, n); cudaMemcpy(out, y, bytes, DOWN);
        cudaMemcpy(out, (char *)z + 8, 40, DOWN);""",
        "x y",
        """static float *upload(const float *host);
        static float *upload(const float *host) {
          float *device; CHECK(cudaMalloc(&device, bytes)); CHECK(cudaMemcpy(device, host, bytes, UP));
          return device;
        }""",
        ("z", "cast to char"),
        ("static __half *upload_half(const float *host);", '"x or y"'),
    ),
    "untyped_wrappers": Scenario(
        """float *x = (float *)grab(bytes), *y = static_cast<float *>(grab(bytes));
        int *other = (int *)grab(8), numbers[2] = {70000, 3};
        move(x, in, bytes, UP); move(other, numbers, 8, UP); twice<<<4, 64>>>(x, y, n);
        move(out, y, bytes, DOWN); move(numbers, other, 8, DOWN); out[0] = numbers[0];""",
        "x y",
        """void *grab(size_t size) { void *p; cudaMalloc(&p, size); return p; }
        void move(void *to, const void *from, size_t size, cudaMemcpyKind kind) {
          cudaMemcpy(to, from, size, kind);
        }""",
    ),
    "template_wrappers": Scenario(
        """float *x = make<float>(n), *y = make<float>(n); int *other = make<int>(2), numbers[2] = {70000, 3};
        send(x, in, n); send(other, numbers, 2); twice<<<4, 64>>>(x, y, n);
        cudaMemcpy(out, y, bytes, DOWN); cudaMemcpy(numbers, other, 8, DOWN); out[0] = numbers[0];
        drop(x);""",
        "x y",
        """template <class T> T *make(int count) {
          T *p; cudaMalloc((void **)&p, sizeof(T) * count); return p;
        }
        template <class T> void send(T *to, const T *from, int count) {
          cudaMemcpy(to, from, count * sizeof(T), UP);
        }
        template <class Pointer> void drop(Pointer &p) { cudaFree(p); p = nullptr; }""",
    ),
    "macros_for_both_formats": Scenario(
        """float *x, *y; int *other, numbers[2] = {70000, 3};
        FILLED(x, in, n); FILLED(y, in, n); FILLED(other, numbers, 2); twice<<<4, 64>>>(x, y, n);
        gpuMemcpy(out, y, bytes, DOWN); gpuMemcpy(numbers, other, 8, DOWN); out[0] = numbers[0];""",
        "x y",
        """#define gpuMemcpy cudaMemcpy
        #define FILLED(device, host, count) \\
          CHECK(cudaMalloc(&device, (count) * sizeof(*device))); \\
          CHECK(cudaMemcpy(device, host, (count) * 4, UP))""",
        shows=("#define FILLED_HALF(", "#device"),
    ),
    "globals_and_references": Scenario(
        "grab(gx); grab(gy); cudaMemcpy(gx, in, bytes, UP); step(); cudaMemcpy(out, gy, bytes, DOWN);",
        "gx gy",
        """typedef float *Pointer; float *unrelated, *gx; static Pointer gy;
        void grab(Pointer &p) { cudaMalloc(&p, bytes); }
        void step() { twice<<<4, 64>>>(gx, gy, n); }""",
    ),
    "struct_of_buffers": Scenario(
        """State *s = (State *)malloc(sizeof(State)); memset(s, 0, sizeof *s); s->host = in; start(s);
        State copy = *s; twice<<<4, 64>>>(copy.x, s->y, n); cudaMemcpy(out, copy.y, bytes, DOWN); free(s);""",
        "s.x s.y",
        """typedef struct { float *host, *x, *y; } State;
        void start(State *s) {
          cudaMalloc(&s->x, bytes); cudaMalloc(&s->y, bytes); cudaMemcpy(s->x, s->host, bytes, UP);
        }""",
        shows=("typedef struct { float *host; __half *x, *y; } State;",),
    ),
    "struct_on_host_and_device": Scenario(
        """Row host = {n, in}, x = on_device(host), y = on_device(host);
        add<<<4, 64>>>(x, y); cudaMemcpy(out, y.at, bytes, DOWN);""",
        "x.at y.at",
        """struct Row { int length; float *at; };
        __global__ void add(const Row a, Row b) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < a.length) b.at[i] += a.at[i];
        }
        Row on_device(const Row &row) {
          Row made{row.length, nullptr};
          cudaMalloc(&made.at, bytes); cudaMemcpy(made.at, row.at, bytes, UP);
          return made;
        }""",
        shows=("Row host = {n, in}; struct_on_host_and_device_::Row_half x =",),
    ),
    "holders_in_other_memory": Scenario(
        """Pair *pair, *spare = (Pair *)zeroed(sizeof(Pair)); float **table;
        cudaMallocManaged(&pair, 9000 * sizeof(Pair));
        cudaMallocHost((void **)&table, 9000 * sizeof(float *));
        Pair &last = pair[8999]; cudaMalloc(&last.x, bytes); cudaMalloc(&table[8999], bytes);
        spare->x = last.x;
        cudaMemcpy(spare->x, in, bytes, UP); twice<<<4, 64>>>(last.x, table[8999], n);
        cudaMemcpy(out, table[8999], bytes, DOWN);""",
        "last.x table",
        "struct Pair { float *x; }; void *zeroed(size_t size) { return calloc(1, size); }",
        shows=("(&pair, 9000 * sizeof(Pair))",),
    ),
    "plain_base": Scenario(
        ALLOCATE + "Result result(y);" + LAUNCH + "result.fetch();",
        "x at",
        """struct Base { float *at; };
        struct Result : Base { Result(float *p) : Base{p} {}
          void fetch() { cudaMemcpy(out, at, bytes, DOWN); } };""",
    ),
    "struct_declared_early": Scenario(
        "Span host = {in}, x, y; make(&x, &host); make(&y, &host); twice<<<4, 64>>>(x.at, y.at, n);"
        "cudaMemcpy(out, y.at, bytes, DOWN);",
        "x.at y.at",
        """typedef struct Span Span; void make(Span *made, const Span *host); struct Span { float *at; };
        void make(Span *made, const Span *host) {
          cudaMalloc(&made->at, bytes); cudaMemcpy(made->at, host->at, bytes, UP);
        }""",
    ),
    "members_walked_as_an_array": Scenario(
        """Both both; float **first = &both.a, *y; for (int i = 0; i < 2; i++) cudaMalloc(first + i, bytes);
        cudaMalloc(&y, bytes); cudaMemcpy(both.b, in, bytes, UP); cudaMemcpy(both.a, both.b, bytes, ACROSS);
        twice<<<4, 64>>>(both.a, y, n);"""
        + FETCH,
        "y",
        "struct Both { float *a, *b; };",
        ("first", "reach the next"),
    ),
    "other_data_cast_to_floats": escaping(
        "int ids[2] = {0x40400000}; float *raw = (float *)ids; cudaMemcpy(x, raw, 8, UP);",
        "not known to be float",
    ),
    "copied_from_managed_floats": escaping(
        "float *shared; cudaMallocManaged(&shared, 4); *shared = 3;"
        "cudaMemcpy(x, shared, 4, cudaMemcpyDefault);",
        "",
    )._replace(stays=("x shared", "managed floats|the host reads")),
    "class_with_methods": Scenario(
        "Solver solver(in); solver.step(); cudaMemcpy(out, solver.result(), bytes, DOWN);",
        "x_ y_",
        """class Solver {
          float *x_ = nullptr, *y_;
         public:
          explicit Solver(const float *host) : y_(nullptr) {
            cudaMalloc(&x_, bytes); cudaMalloc(&this->y_, bytes); cudaMemcpy(x_, host, bytes, UP);
          }
          ~Solver() { cudaFree(x_); }
          void step() { twice<<<4, 64>>>(x_, y_, n); }
          const float *result() const;
        };
        const float *Solver::result() const { return y_; }""",
    ),
    "lambda": Scenario(
        ALLOCATE + "auto go = [&](float *to) { twice<<<4, 64>>>(x, to, n); }; go(y);" + FETCH, "x y"
    ),
    "lambda_in_a_template": Scenario(
        """float *y; timed([&] { cudaMalloc(&held, bytes); cudaMalloc(&y, bytes); });
        cudaMemcpy(held, in, bytes, UP); timed([] { cudaMemset(held, 0, 80); });
        timed([=] { twice<<<4, 64>>>(held, y, n); });"""
        + FETCH,
        "held y",
        "float *held; template <class Work> void timed(Work work) { work(); }",
    ),
    "template_values": Scenario(
        ALLOCATE + "wipe<Mode::Tail, true, 3u>(x);" + LAUNCH + FETCH,
        "x y",
        """enum class Mode { Head, Tail };
        template <Mode mode, bool really, unsigned count> void wipe(float *p) {
          if (really) cudaMemset(p + (mode == Mode::Tail) * 9, 0, 4 * count);
        }""",
    ),
    "member_functions_for_both_formats": Scenario(
        """Pool pool; float *x = (float *)pool.grab(bytes), *y = (float *)Pool().grab(bytes);
        int *other = (int *)pool.grab(8); cudaMemset(other, 1, 8); cudaMemcpy(x, in, bytes, UP);"""
        + LAUNCH
        + FETCH,
        "x y",
        """struct Pool { void *grab(size_t size) const; };
        void *Pool::grab(size_t size) const { void *p; cudaMalloc(&p, size); return p; }""",
    ),
    "macros_in_macros": Scenario(
        """float *x, *y; int *other; START(x); START(y); START(other); cudaMemset(other, 1, bytes);
        cudaMemcpy(y, in, bytes, UP); EXCHANGE(x, y); GO(twice, x, y, n);"""
        + FETCH,
        "x y",
        """#define GRAB(p) CHECK(cudaMalloc((void **)&p, bytes))
        #define START(p) GRAB(p); cudaMemset(p, 0, bytes)
        #define EXCHANGE(a, b) { float *kept = a; a = b; b = kept; }
        #define GO(kernel, ...) kernel<<<4, 64>>>(__VA_ARGS__); (void)#kernel""",
    ),
    "launch_with_gaps_and_comments": Scenario(
        ALLOCATE + "twice << < 4, 64 /* threads */ >> > ( // in, out\n x, y, n);" + FETCH,
        "x y",
        shows=("/* threads */", "// in, out"),
    ),
    "streams": Scenario(
        """float *x, *y, *pinned; cudaStream_t s; cudaStreamCreate(&s); cudaMallocHost(&pinned, bytes);
        memcpy(pinned, in, bytes); cudaMallocAsync(&x, bytes, s); cudaMalloc(&y, bytes);
        cudaMemsetAsync(y, 0, bytes, s); CHECK(cudaMemcpyAsync(x, pinned, bytes, UP, s));
        twice<<<4, 64, 0, s>>>(x, y, n - 9); CHECK(cudaMemcpyAsync(pinned, y, bytes, cudaMemcpyDefault, s));
        cudaFreeAsync(x, s); cudaStreamSynchronize(s); memcpy(out, pinned, bytes);""",
        "x y",
    ),
    "copies_on_the_device": Scenario(
        ALLOCATE
        + """float *saved, *wide; cudaMalloc(&saved, bytes); cudaMalloc(&wide, bytes);
        twice<<<4, 64>>>(x, y, n);
        cudaMemcpy(saved, y, bytes, ACROSS); cudaMemcpy(wide, saved, bytes, ACROSS);
        cudaMemset((char *)wide + 8, 0, 8);
        cudaMemcpyAsync(x + 1, wide, bytes - 4, ACROSS, 0); cudaMemcpyToSymbol(table, x, 64, 4, ACROSS);
        cudaMemcpyFromSymbol(x + 50, table, 32, 8, ACROSS);"""
        + LAUNCH
        + FETCH,
        "x y saved",
        "__constant__ float table[32];",
        ("wide", "cast to char"),
    ),
    "managed_and_untouched": Scenario(
        "float *x, *y; cudaMallocManaged(&x, bytes); cudaMallocManaged(&y, bytes); memcpy(x, in, bytes);"
        + LAUNCH
        + FETCH,
        "y",
        stays=("x", "passed to memcpy"),
    ),
    "managed_and_touched": Scenario(
        "float *x, *y; cudaMalloc(&x, bytes); cudaMallocManaged(&y, bytes); cudaMemcpy(x, in, bytes, UP);"
        + LAUNCH
        + "cudaDeviceSynchronize(); for (int i = 0; i < n; i++) out[i] = y[i];",
        "x",
        stays=("y", "the host reads or writes"),
    ),
    "launch_before_definition": Scenario(
        "go();",
        "x y",
        """__global__ void later(float *, const float *);
        void go() { """
        + ALLOCATE
        + "later<<<1, n>>>(y, x);"
        + FETCH
        + """}
        __global__ void later(float *to, const float *from) { to[threadIdx.x] = from[threadIdx.x] - 3; }""",
    ),
    "launch_of_float_buffers_too": Scenario(
        ALLOCATE
        + LAUNCH
        + FETCH
        + """float *z; cudaMallocManaged(&z, 8); z[0] = 70000; twice<<<1, 1>>>(z, z + 1, 1);
        cudaDeviceSynchronize(); out[0] = z[1];""",
        "x y",
        stays=("z", "the host reads or writes"),
        shows=("twice<<<1, 1>>>(z, z + 1, 1)",),
    ),
    "optional_argument": Scenario(
        ALLOCATE + "biased<<<1, n>>>(y, x); biased<<<1, n>>>(y, NULL);" + FETCH,
        "x y",
        """__global__ void biased(float *to, const float *bias) {
          if (bias) to[threadIdx.x] = bias[threadIdx.x]; else to[threadIdx.x] += 1;
        }""",
    ),
    "index_made_by_another_kernel": Scenario(
        ALLOCATE
        + "float *z; cudaMalloc(&z, bytes); cudaMemset(z, 0, bytes);"
        + LAUNCH
        + "mark<<<1, n>>>(y, z); cudaMemcpy(out, z, bytes, DOWN);",
        "z",
        "__global__ void mark(const float *at, float *to) { to[(int)at[threadIdx.x] + 9] = 1; }",
        ("x y", "become an index"),
    ),
    "cast": escaping("cudaMemset(reinterpret_cast<unsigned *>(x) + 1, 0, 4);", "cast to unsigned"),
    "integer_address": escaping("if ((size_t)x % 16) return;", "cast to size_t"),
    "filled_with_a_pattern": escaping("cudaMemset(x, 1, 8);", "filled with a byte"),
    "integers_copied_in": escaping(
        "int bits = 0x40400000; cudaMemcpy(x, &bits, 4, UP);", "not known to be float"
    ),
    "pitched_copy": escaping("cudaMemcpy2D(x, 16, in, 32, 8, 3, UP);", "pitch"),
    "container": escaping("std::vector<float *> all; all.push_back(x);", "passed to std::vector::push_back"),
    "function_pointer": escaping(
        "void (*clear)(float *) = wipe; clear(x);",
        "function pointer",
        "void wipe(float *p) { cudaMemset(p, 0, 8); }",
    ),
    "pointer_kept_on_device": escaping(
        "cudaMemcpyToSymbol(held, &x, sizeof x);", "raw bytes", "__device__ float *held;"
    ),
    "kept_kernel": escaping(
        "flip<<<1, 32>>>(x);",
        "passed to flip, which is kept|in flip",
        "__global__ void flip(float *p) { ((unsigned *)p)[threadIdx.x] ^= 0x80000000u; }",
    ),
    "cooperating_kernel": Scenario(
        f"{ALLOCATE}mirror<<<3, 64, 64 * sizeof(float)>>>(x, y); cudaMemcpy(out, y, 192 * 4, DOWN);",
        "x y",
        MIRROR,
        shows=("halfconv_launch_mirror(3, 64, 64 * sizeof(float), 0, x, y)",),
    ),
    "more_shared_memory": Scenario(
        ALLOCATE
        + """CHECK(cudaFuncSetAttribute(&mirror, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536));
        cudaFuncSetCacheConfig((const void *)mirror, cudaFuncCachePreferShared);
        int blocks; cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, mirror, 64, 65536);
        mirror<<<3, 64, 65536>>>(x, y); CHECK(cudaGetLastError()); cudaMemcpy(out, y, 192 * 4, DOWN);""",
        "x y",
        MIRROR,
        shows=("halfconv::set_attribute(&mirror, ", "65536, more_shared_memory_::mirror_half"),
    ),
    "attribute_through_a_pointer": Scenario(
        ALLOCATE
        + """auto chosen = mirror;
        CHECK(cudaFuncSetAttribute(chosen, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536));
        mirror<<<3, 64, 65536>>>(x, y); CHECK(cudaGetLastError()); cudaMemcpy(out, y, 192 * 4, DOWN);""",
        "",
        MIRROR,
        ("x y", "attributes of the original through a pointer"),
    ),
    "blocks_that_wait_for_others": Scenario(
        ALLOCATE
        + """int blocks, *flag; cudaMalloc(&flag, 4); cudaMemset(flag, 0xff, 4);
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, patient, 64, 0);
        patient<<<3, 64>>>(x, y, flag); cudaMemcpy(out, y, 192 * 4, DOWN);""",
        "",
        """__global__ void patient(const float *from, float *to, int *flag) {
          while (atomicAdd(flag, 0) == 0) {}
          to[blockIdx.x * 64 + threadIdx.x] = from[blockIdx.x * 64 + threadIdx.x];
        }""",
        ("x y", "may wait for one another"),
    ),
    "kernel_templates": Scenario(
        ALLOCATE
        + """#define TILE 32
        int *ids; cudaMalloc(&ids, 64); cudaMemset(ids, 0, 64); add<1><<<1, 16>>>(ids, ids, 16);
        add<TILE><<<4, 64>>>(x, y, n); add<(3 > 2) << 1, float><<<4, 64>>>(y, x, n); copy<<<4, 64>>>(x, y, n);
        """
        + FETCH,
        "x y",
        ADD
        + """template <typename T, int step = 1> __global__ void copy(const T *from, T *to, int count) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < count) to[i] = from[i] + step;
        }""",
        shows=("add<1><<<1, 16>>>", "launch_add<TILE, float>(4", "<< 1, float>(4", "launch_copy<float>(4"),
    ),
    "switch_in_a_host_template": Scenario(
        ALLOCATE + "int *ids; cudaMalloc(&ids, bytes); cudaMemset(ids, 0, bytes); apply(2, ids, ids);"
        "apply(2, x, y); apply(4, y, x); apply(8, x, y);" + FETCH,
        "x y",
        ADD
        + """#define CASE(size) case size: add<size><<<4, 64>>>(from, to, n); break;
        template <class T> void apply(int size, T *from, T *to) {
          cudaFuncSetAttribute(add<2, T>, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536);
          switch (size) { case 2: add<2, T><<<4, 64, 65536>>>(from, to, n); break; CASE(4) CASE(8) }
          CHECK(cudaGetLastError());
        }""",
        shows=("launch_add<2, T>(4, 64, 65536, 0, ", "launch_add<size, float>(", "add_half<2, T>"),
    ),
    "template_declared_first": Scenario(
        f"{ALLOCATE}start(x, y);{FETCH}",
        "x y",
        """template <int amount, class T> __global__ void add(const T *from, T *to, int count);
        void start(float *from, float *to) { add<3><<<4, 64>>>(from, to, n); }"""
        + ADD,
    ),
    "template_on_a_functor": Scenario(
        ALLOCATE
        + "each<<<4, 64>>>(x, y, Halve()); each<<<4, 64>>>(y, x, Raise{3}); early<Raise>(x, y);"
        + FETCH,
        "",
        """template <class Op> __global__ void each(const float *from, float *to, Op op) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < n) to[i] = op(from[i]);
        }
        template <class Op> void early(float *from, float *to) { each<<<4, 64>>>(from, to, Op{1}); }
        struct Halve { __device__ float operator()(float v) const { return v / 2; } };
        struct Raise { float by; __device__ float operator()(float v) const { return v + by; } };""",
        ("x y", "needs declarations that come after this"),
    ),
    "overloaded_kernels": Scenario(
        ALLOCATE
        + """cudaFuncSetCacheConfig((void (*)(float *, int))twice, cudaFuncCachePreferL1);
        twice<<<4, 50>>>(x, n);"""
        + LAUNCH
        + FETCH,
        "x y",
        "__global__ void twice(float *p, int count) { p[blockIdx.x * 50 + threadIdx.x] *= 2; }",
        shows=("launch_twice(4, 50, 0, 0, x, n)", "static_cast<void (*)(__half *, int)>("),
    ),
    "vectors": Scenario(
        """float4 *x, one = {}; float *y; cudaMalloc(&x, 50 * sizeof(*x)); cudaMalloc(&y, bytes);
        cudaMemcpy(x, in, 50 * sizeof x[0], UP); cudaMemcpy(x + 3, &one, sizeof one, UP);
        turn<<<1, 50>>>(x, reinterpret_cast<float2 *>(y)); twice<<<1, 64>>>((float *)(x + 1), y + 100, 64);
        cudaMemcpy(out, y, 164 * 4, DOWN);""",
        "x y",
        """__global__ void turn(const float4 *from, float2 *to) {
          float4 v = from[threadIdx.x];
          to[threadIdx.x] = make_float2(v.w + v.x, v.y);
        }""",
        shows=("halfconv::half4 *x; float4 one", "50 * sizeof(float4)", "<halfconv::half2 *>(y)"),
    ),
    "structs_of_floats": Scenario(
        """std::vector<Point> points(60); memcpy((void *)points.data(), in, 60 * sizeof(Point));
        Cloud cloud; cudaMalloc((void **)&cloud.points, 60 * sizeof(Point));
        cudaMemcpy(cloud.points, points.data(), 60 * sizeof(Point), UP);
        shift<<<1, 59>>>(cloud.points + 1); cudaMemcpy(out, cloud.points, 60 * sizeof(Point), DOWN);""",
        "cloud.points",
        """typedef struct { float x, y, z; } Point; struct Cloud { Point *points; };
        __global__ void shift(Point *p) { p[threadIdx.x].z = p[threadIdx.x].x - 2 * p[threadIdx.x].y; }""",
    ),
    "struct_that_points_to_itself": Scenario(
        f"{ALLOCATE}Node last = {{x, nullptr}}; twice<<<4, 64>>>(last.values, y, n);{FETCH}",
        "x y",
        "struct Node { float *values; Node *next; };",
    ),
    "member_of_a_vector": escaping("cudaMemcpy(&((float2 *)x)->y, in + 9, 4, UP);", "host reads or writes"),
    "method_of_a_vector": escaping(
        "((Pair *)x)->fill(in + 9);",
        "host reads or writes",
        "struct Pair { float a, b; void fill(float *from) { cudaMemcpy(this, from, 8, UP); } };",
    ),
    "skipped_branch": escaping("\n#ifdef DEBUG\ncudaMemcpy(out, x, bytes, DOWN);\n#endif", "#if branch"),
    "macro_of_another_build": escaping(
        "DUMP();",
        "cannot follow",
        "#ifdef DEBUG\n#define DUMP() cudaMemcpy(out, x, bytes, DOWN)\n#else\n#define DUMP()\n#endif",
    ),
    "name_pasted_in_another_build": Scenario(
        (ALLOCATE + LAUNCH + FETCH).replace("x", "d_in") + "\n#ifdef VERIFY\nBACK(in);\n#endif",
        "y",
        "#define BACK(name) cudaMemcpy(name, d_##name, bytes, DOWN)",
        ("d_in", "#if branch"),
    ),
    "generic_lambda": Scenario(
        """Input input; Other other; cudaMalloc(&input.data, bytes); cudaMalloc(&other.data, 8);
        float *y; cudaMalloc(&y, bytes); auto load = [](auto &one) { cudaMemcpy(one.data, in, 8, UP); };
        cudaMemset(input.data, 0, bytes); std::for_each(&input, &input + 1, load);
        std::for_each(&other, &other + 1, load); twice<<<4, 64>>>(input.data, y, n);"""
        + FETCH,
        "y",
        "struct Input { float *data; Input() {} }; struct Other { float *data; Other() {} };",
        ("data", "cannot follow"),
    ),
    "constructor_that_a_library_calls": escaping(
        "View direct(x); auto made = std::make_unique<View>(in);",
        "a library may call",
        "struct View { View(float *p) { (void)p; } };",
    ),
    "member_template": escaping(
        "Wiper().wipe(x);",
        "cannot be copied",
        "struct Wiper { template <class T> void wipe(T *p) { cudaMemset(p, 0, 8); } };",
    ),
    "type_of_an_element": escaping("decltype(x[0] + 0) big = 70001; in[0] = big;", "reads or writes"),
    "union": escaping("union { float *f; char *c; } u; u.f = x; cudaMemset(u.c + 4, 0, 4);", "union"),
    "host_or_device": escaping("float *either = n ? x : in; (void)either;", "host memory"),
    "virtual_function": escaping(
        "Wiper wiper; Base &base = wiper; base.use(x);",
        "virtual",
        """struct Base { virtual void use(void *) {} };
        struct Wiper : Base { void use(void *p) override { cudaMemset(p, 0, 8); } };""",
    ),
    "recursion": Scenario(
        ALLOCATE + "wipe(x, 3);" + LAUNCH + FETCH,
        "x y",
        "void wipe(float *p, int left) { if (left) cudaMemset(p, 0, 4), wipe(p + 2, left - 1); }",
    ),
    "wrapper_with_state": Scenario(
        "float *x = grab(), *y, *z = grab(); cudaMalloc(&y, bytes); cudaMemcpy(x, in, bytes, UP);"
        + "cudaMemset((char *)z, 0, 4);"
        + LAUNCH
        + FETCH,
        "y",
        "float *grab() { static int calls; float *p; cudaMalloc(&p, bytes + 4 * calls++); return p; }",
        ("x", "cast to char"),
    ),
}


def program(names):
    parts = [
        f"namespace {name}_ {{{KERNEL}{one.declarations}\nvoid run() {{\n{one.body}\n}}\n}}\n"
        for name, one in ((name, SCENARIOS[name]) for name in names)
    ]
    calls = "".join(f'  {name}_::run(); show("{name}");\n' for name in names)
    return f'{PRELUDE}{"".join(parts)}int main() {{\n  show("start");\n{calls}}}\n'
