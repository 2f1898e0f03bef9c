// Stands in front of libcudart. The device is idle at each event, so memory is as that call left it.
#include <cxxabi.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

#include "channel.h"

namespace {

struct Kernel {
  std::string signature;
  std::vector<size_t> parameter_sizes;
  bool has_sizes;
};
struct Symbol {
  std::string name;
  size_t size;
};
struct Known {
  std::mutex mutex;
  std::atomic<int> captures{0};  // Waiting for the device would break a stream capture.
  std::map<const void *, Kernel> kernels;
  std::map<const void *, const void *> functions;  // By cudaKernel_t.
  std::map<const void *, Symbol> symbols;
  std::map<void **, std::vector<std::pair<void **, Symbol>>> managed;  // By module, each with its pointer.
};

// Programs call CUDA from their static constructors and destructors too.
Known &known() {
  static Known *const state = new Known;
  return *state;
}

thread_local bool is_inside;

// One call of the program's. Those of its threads take turns, and libcudart's calls to itself do not count.
struct Turn {
  const bool is_recorded = !is_inside && shim::channel() >= 0 && !known().captures;
  Turn() { if (is_recorded) known().mutex.lock(), is_inside = true; }
  ~Turn() { if (is_recorded) is_inside = false, known().mutex.unlock(); }
  explicit operator bool() const { return is_recorded; }
};

struct Timed {
  cudaError_t status, outcome;  // The outcome is also bad if the work failed once it had started.
  long long nanoseconds;
};

template <class Call> Timed timed(Call call) {
  NEXT(cudaDeviceSynchronize)();
  const auto start = std::chrono::steady_clock::now();
  const cudaError_t status = call(), finished = NEXT(cudaDeviceSynchronize)();
  const std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start;
  return {status, status ? status : finished, taken.count()};
}

const char *name_of(cudaError_t status) { return status ? NEXT(cudaGetErrorName)(status) : ""; }

std::string demangled(const char *name) {
  const char *mangled = strstr(name, "_Z");  // Separate compilation gives static names a prefix.
  char *plain = mangled ? abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr) : nullptr;
  const std::string result = plain ? plain : name;
  free(plain);
  return result;
}

void last_look() {
  if (const Turn turn{}) tell("end");
}

// New memory is cleared, so that what no kernel writes is the same in every run.
template <class Call, class Size> cudaError_t allocate(const char *space, void **pointer, Size size, Call call) {
  const Turn turn;
  if (!turn) return call();
  const Timed done = timed(call);
  if (done.status || !*pointer || !size()) return done.status;
  if (!strcmp(space, "device")) NEXT(cudaMemset)(*pointer, 0, size());
  else if (strcmp(space, "registered")) memset(*pointer, 0, size());
  NEXT(cudaDeviceSynchronize)();
  tell("allocate", space, *pointer, size(), done.nanoseconds, callers());
  return done.status;
}

template <class Call> cudaError_t release(void *pointer, Call call) {
  const Turn turn;
  if (turn && pointer) tell("free", pointer);
  return call();
}

// Of a copy's source, in bytes and rows.
struct Shape { size_t width, height = 1, pitch = 0, depth = 1, slice = 0; };

template <class Call> cudaError_t copy(const void *to, const void *from, Shape shape, int kind, Call call) {
  const Turn turn;
  if (!turn) return call();
  const Timed done = timed(call);
  tell("copy", to, from, kind, shape.width, shape.height, shape.pitch, shape.depth, shape.slice,
       name_of(done.outcome), done.nanoseconds, callers());
  return done.status;
}

char *address_of(const void *symbol) {
  const Turn turn;
  void *address = nullptr;
  const auto found = known().symbols.find(symbol);
  if (!turn || found == known().symbols.end() || NEXT(cudaGetSymbolAddress)(&address, symbol)) return nullptr;
  tell("symbol", "symbol", found->second.name, address, found->second.size);
  return static_cast<char *>(address);
}

template <class Call> cudaError_t fill(void *pointer, size_t size, Call call) {
  const Turn turn;
  if (!turn) return call();
  const Timed done = timed(call);
  tell("fill", pointer, size, name_of(done.outcome), done.nanoseconds, callers());
  return done.status;
}

cudaError_t synchronised(cudaError_t status) {
  if (status == cudaErrorNotReady) return status;
  if (const Turn turn{}) tell("wait", callers());
  return status;
}

cudaError_t unseen(const char *name, cudaError_t status) {
  if (const Turn turn{}) tell("unseen", name);
  return status;
}

template <class Call> cudaError_t copy_3d(const cudaMemcpy3DParms *what, Call call) {
  if (!what || what->dstArray) return call();
  if (what->srcArray) return unseen("cudaMemcpy3D", call());
  const auto corner = [](const cudaPitchedPtr &memory, const cudaPos &at) {
    return static_cast<char *>(memory.ptr) + (at.z * memory.ysize + at.y) * memory.pitch + at.x;
  };
  const cudaPitchedPtr &from = what->srcPtr;
  const Shape shape = {what->extent.width, what->extent.height, from.pitch, what->extent.depth, from.pitch * from.ysize};
  return copy(corner(what->dstPtr, what->dstPos), corner(from, what->srcPos), shape, what->kind, call);
}

// Asking for a parameter beyond the last is the only way to count them, and it leaves an error behind.
void find_sizes(const void *function, Kernel &kernel) {
  kernel.has_sizes = true;
  const auto ask = NEXT(cudaFuncGetParamInfo);
  const bool had_error = NEXT(cudaPeekAtLastError)();
  size_t offset, size;
  while (ask && !ask(function, kernel.parameter_sizes.size(), &offset, &size)) kernel.parameter_sizes.push_back(size);
  if (!had_error) NEXT(cudaGetLastError)();
}

template <class Call>
cudaError_t launch(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared,
                   cudaStream_t stream, Call call) {
  const Turn turn;
  if (!turn) return call();
  if (known().functions.count(function)) function = known().functions[function];
  Kernel &kernel = known().kernels[function];
  if (!kernel.has_sizes && !kernel.signature.empty()) find_sizes(function, kernel);
  std::string values;
  for (size_t index = 0; arguments && index < kernel.parameter_sizes.size(); ++index, values += ' ')
    for (size_t at = 0; at < kernel.parameter_sizes[index]; ++at)
      for (int shift : {4, 0}) values += "0123456789abcdef"[static_cast<char *>(arguments[index])[at] >> shift & 15];
  NEXT(cudaDeviceSynchronize)();
  static const int registered = atexit(last_look);  // Only now, so that it runs before libcudart's own handler.
  (void)registered;
  tell("launch", kernel.signature, &grid, &block, shared, stream, values, callers());
  const Timed done = timed(call);
  tell("launched", name_of(done.outcome), done.nanoseconds);
  return done.status;
}

}  // namespace

#define HOOK(name, parameters, arguments, result)                                    \
  extern "C" cudaError_t name parameters {                                           \
    const auto next = NEXT_AS(cudaError_t(*) parameters, #name);                     \
    const auto call = [&] { return next arguments; };                                \
    return result;                                                                   \
  }
// `--default-stream per-thread` changes the names.
#define TWINS(name, suffix, ...) HOOK(name, __VA_ARGS__) HOOK(name##suffix, __VA_ARGS__)
#define SIZE(bytes) [&] { return size_t(bytes); }

using Kind = cudaMemcpyKind;
using Stream = cudaStream_t;

extern "C" void __cudaRegisterFunction(void **module, const char *function, char *device, const char *name,
                                       int limit, void *thread, void *block, void *size, void *grid, int *warp) {
  known().kernels[function].signature = demangled(name);
  NEXT(__cudaRegisterFunction)(module, function, device, name, limit, thread, block, size, grid, warp);
}

extern "C" void __cudaRegisterVar(void **module, char *symbol, char *device, const char *name, int is_extern,
                                  size_t size, int is_constant, int is_global) {
  known().symbols[symbol] = {demangled(name), size};
  NEXT(__cudaRegisterVar)(module, symbol, device, name, is_extern, size, is_constant, is_global);
}

extern "C" void __cudaRegisterManagedVar(void **module, void **pointer, char *device, const char *name,
                                         int is_extern, size_t size, int is_constant, int is_global) {
  known().managed[module].push_back({pointer, {demangled(name), size}});
  NEXT(__cudaRegisterManagedVar)(module, pointer, device, name, is_extern, size, is_constant, is_global);
}

// This sets the pointers to the __managed__ variables, before the host first touches one.
extern "C" char __cudaInitModule(void **module) {
  const Turn turn;
  const char is_ready = NEXT(__cudaInitModule)(module);
  if (turn && is_ready)
    for (const auto &[pointer, symbol] : known().managed[module])
      tell("symbol", "managed", symbol.name, *pointer, symbol.size);
  return is_ready;
}

extern "C" cudaError_t __cudaGetKernel(cudaKernel_t *handle, const void *function) {
  const Turn turn;
  const cudaError_t status = NEXT(__cudaGetKernel)(handle, function);
  if (!status) known().functions[*handle] = function;
  return status;
}

HOOK(cudaMalloc, (void **p, size_t n), (p, n), allocate("device", p, SIZE(n), call))
TWINS(cudaMallocAsync, _ptsz, (void **p, size_t n, Stream s), (p, n, s), allocate("device", p, SIZE(n), call))
TWINS(cudaMallocFromPoolAsync, _ptsz, (void **p, size_t n, cudaMemPool_t pool, Stream s), (p, n, pool, s),
      allocate("device", p, SIZE(n), call))
HOOK(cudaMallocPitch, (void **p, size_t *pitch, size_t width, size_t height), (p, pitch, width, height),
     allocate("device", p, SIZE(*pitch * height), call))
HOOK(cudaMalloc3D, (cudaPitchedPtr *p, cudaExtent size), (p, size),
     allocate("device", &p->ptr, SIZE(p->pitch * size.height * size.depth), call))
HOOK(cudaMallocManaged, (void **p, size_t n, unsigned flags), (p, n, flags), allocate("managed", p, SIZE(n), call))
HOOK(cudaMallocHost, (void **p, size_t n), (p, n), allocate("pinned", p, SIZE(n), call))
HOOK(cudaHostAlloc, (void **p, size_t n, unsigned flags), (p, n, flags), allocate("pinned", p, SIZE(n), call))
HOOK(cudaHostRegister, (void *p, size_t n, unsigned flags), (p, n, flags), allocate("registered", &p, SIZE(n), call))
HOOK(cudaGetSymbolAddress, (void **p, const void *symbol), (p, symbol), (address_of(symbol), call()))

HOOK(cudaFree, (void *p), (p), release(p, call))
TWINS(cudaFreeAsync, _ptsz, (void *p, Stream s), (p, s), release(p, call))
HOOK(cudaFreeHost, (void *p), (p), release(p, call))
HOOK(cudaHostUnregister, (void *p), (p), release(p, call))
HOOK(cudaDeviceReset, (), (), (last_look(), call()))

TWINS(cudaMemcpy, _ptds, (void *to, const void *from, size_t n, Kind kind), (to, from, n, kind),
      copy(to, from, {n}, kind, call))
TWINS(cudaMemcpyAsync, _ptsz, (void *to, const void *from, size_t n, Kind kind, Stream s), (to, from, n, kind, s),
      copy(to, from, {n}, kind, call))
TWINS(cudaMemcpy2D, _ptds, (void *to, size_t to_pitch, const void *from, size_t pitch, size_t w, size_t h, Kind kind),
      (to, to_pitch, from, pitch, w, h, kind),
      copy(to, from, {w, h, pitch}, kind, call))
TWINS(cudaMemcpy2DAsync, _ptsz,
      (void *to, size_t to_pitch, const void *from, size_t pitch, size_t w, size_t h, Kind kind, Stream s),
      (to, to_pitch, from, pitch, w, h, kind, s),
      copy(to, from, {w, h, pitch}, kind, call))
TWINS(cudaMemcpy3D, _ptds, (const cudaMemcpy3DParms *p), (p), copy_3d(p, call))
TWINS(cudaMemcpy3DAsync, _ptsz, (const cudaMemcpy3DParms *p, Stream s), (p, s), copy_3d(p, call))
TWINS(cudaMemcpyToSymbol, _ptds, (const void *to, const void *from, size_t n, size_t at, Kind kind),
      (to, from, n, at, kind), copy(address_of(to) + at, from, {n}, kind, call))
TWINS(cudaMemcpyToSymbolAsync, _ptsz, (const void *to, const void *from, size_t n, size_t at, Kind kind, Stream s),
      (to, from, n, at, kind, s), copy(address_of(to) + at, from, {n}, kind, call))
TWINS(cudaMemcpyFromSymbol, _ptds, (void *to, const void *from, size_t n, size_t at, Kind kind),
      (to, from, n, at, kind), copy(to, address_of(from) + at, {n}, kind, call))
TWINS(cudaMemcpyFromSymbolAsync, _ptsz, (void *to, const void *from, size_t n, size_t at, Kind kind, Stream s),
      (to, from, n, at, kind, s), copy(to, address_of(from) + at, {n}, kind, call))
TWINS(cudaMemset, _ptds, (void *p, int value, size_t n), (p, value, n), fill(p, n, call))
TWINS(cudaMemsetAsync, _ptsz, (void *p, int value, size_t n, Stream s), (p, value, n, s), fill(p, n, call))

#define LAUNCH(name, Function)                                                                            \
  TWINS(name, _ptsz, (Function f, dim3 grid, dim3 block, void **values, size_t shared, Stream s),         \
        (f, grid, block, values, shared, s), launch(f, grid, block, values, shared, s, call))
LAUNCH(__cudaLaunchKernel, cudaKernel_t)
LAUNCH(cudaLaunchKernel, const void *)
LAUNCH(cudaLaunchCooperativeKernel, const void *)
TWINS(cudaLaunchKernelExC, _ptsz, (const cudaLaunchConfig_t *c, const void *f, void **values), (c, f, values),
      launch(f, c->gridDim, c->blockDim, values, c->dynamicSmemBytes, c->stream, call))

HOOK(cudaDeviceSynchronize, (), (), synchronised(call()))
TWINS(cudaStreamSynchronize, _ptsz, (Stream s), (s), synchronised(call()))
HOOK(cudaEventSynchronize, (cudaEvent_t event), (event), synchronised(call()))
TWINS(cudaStreamQuery, _ptsz, (Stream s), (s), synchronised(call()))
HOOK(cudaEventQuery, (cudaEvent_t event), (event), synchronised(call()))

TWINS(cudaStreamBeginCapture, _ptsz, (Stream s, cudaStreamCaptureMode mode), (s, mode), (++known().captures, call()))
TWINS(cudaStreamEndCapture, _ptsz, (Stream s, cudaGraph_t *graph), (s, graph), [&] {
  const cudaError_t status = call();
  if (known().captures > 0) --known().captures;
  return status;
}())
TWINS(cudaGraphLaunch, _ptsz, (cudaGraphExec_t graph, Stream s), (graph, s), unseen("cudaGraphLaunch", call()))
TWINS(cudaMemcpy2DFromArray, _ptds,
      (void *to, size_t pitch, cudaArray_const_t from, size_t x, size_t y, size_t w, size_t h, Kind kind),
      (to, pitch, from, x, y, w, h, kind), unseen("cudaMemcpy2DFromArray", call()))
