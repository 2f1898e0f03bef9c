// A stand-in for the CUDA runtime that does queued work as late as CUDA may, so that a helper which touches
// memory too early is caught. It has one queue for all streams, and knows only half's conversion kernels.
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

struct Allocation { size_t size; cudaMemoryType type; };
static std::vector<std::function<void()>> queue;
static cudaError_t last_error;
// nvcc's code fills these from other files' constructors.
static std::map<const void *, std::string> kernels __attribute__((init_priority(101)));
static std::map<size_t, Allocation> allocations __attribute__((init_priority(101)));

static cudaMemoryType type_of(const void *start, size_t size) {
  for (auto &[base, allocation] : allocations)
    if (size_t offset = (size_t)start - base; offset < allocation.size && size <= allocation.size - offset)
      return allocation.type;
  return cudaMemoryTypeUnregistered;
}
static cudaError_t allocate(void **start, size_t size, cudaMemoryType type) {
  allocations[size_t(*start = memset(malloc(size + 64), 0xff, size))] = {size, type};
  return cudaSuccess;
}
static cudaError_t later(std::function<void()> work) { return queue.push_back(work), cudaSuccess; }

template <class To, class From> static cudaError_t convert(size_t threads, void **arguments) {
  To *to = *(To **)arguments[0];
  const From *from = *(From **)arguments[1];
  const size_t count = std::min(threads, *(size_t *)arguments[2]);
  return later([=] { for (size_t index = 0; index < count; ++index) to[index] = To(from[index]); });
}

extern "C" {
cudaError_t cudaDeviceSynchronize() {
  for (auto &work : std::exchange(queue, {})) work();
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
cudaError_t cudaDeviceReset() { return cudaDeviceSynchronize(), allocations.clear(), cudaSuccess; }
cudaError_t cudaStreamCreate(cudaStream_t *) { return cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device ? last_error = cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char *cudaGetErrorString(cudaError_t) { return "an error"; }

cudaError_t cudaMalloc(void **start, size_t size) { return allocate(start, size, cudaMemoryTypeDevice); }
cudaError_t cudaMallocHost(void **start, size_t size) { return allocate(start, size, cudaMemoryTypeHost); }
cudaError_t cudaHostAlloc(void **start, size_t size, unsigned) { return cudaMallocHost(start, size); }
cudaError_t cudaMallocAsync(void **start, size_t size, cudaStream_t) { return cudaMalloc(start, size); }
cudaError_t cudaFreeAsync(void *start, cudaStream_t) {
  return allocations.erase((size_t)start), later([=] { free(start); });
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *memory, const void *address) {
  return memory->type = type_of(address, 1), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind, cudaStream_t) {
  if (!size) return cudaSuccess;
  const bool to_pageable = !type_of(to, size), from_pageable = !type_of(from, size);
  if (!to || !from || (to_pageable && kind != cudaMemcpyDeviceToHost) ||
      (from_pageable && kind != cudaMemcpyHostToDevice))
    return last_error = cudaErrorInvalidValue;
  if (from_pageable)
    return later([=, held = std::string((const char *)from, size)] { memcpy(to, held.data(), size); });
  return later([=] { memcpy(to, from, size); });
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind) {
  cudaDeviceSynchronize();
  const cudaError_t status = cudaMemcpyAsync(to, from, size, kind, 0);
  return cudaDeviceSynchronize(), status;
}
cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t) {
  return later([=] { memset(to, value, size); });
}
cudaError_t cudaMemset(void *to, int value, size_t size) { return cudaMemsetAsync(to, value, size, 0); }
cudaError_t cudaMemcpyToSymbolAsync(const void *symbol, const void *from, size_t size, size_t offset,
                                    cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpyAsync((char *)symbol + offset, from, size, kind, 0);
}
cudaError_t cudaMemcpyFromSymbolAsync(void *to, const void *symbol, size_t size, size_t offset,
                                      cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpyAsync(to, (char *)symbol + offset, size, kind, 0);
}
cudaError_t cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size, size_t offset,
                                 cudaMemcpyKind kind) {
  return cudaMemcpy(to, (char *)symbol + offset, size, kind);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t work, void *data) {
  return later([=] { work(data); });
}
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t,
                             cudaStream_t) {
  const bool narrows = kernels.at(kernel).find("narrow_kernel") != std::string::npos;
  return (narrows ? convert<__half, float> : convert<float, __half>)(grid.x * block.x, arguments);
}

void **__cudaRegisterFatBinary(void *) { return nullptr; }
void __cudaRegisterFunction(void **, const void *kernel, const char *name, ...) { kernels[kernel] = name; }
void __cudaRegisterVar(void **, void *symbol, void *, void *, int, size_t size, ...) {
  allocations[(size_t)symbol] = {size, cudaMemoryTypeDevice};
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaInitModule() {}
void __cudaPopCallConfiguration() { abort(); }
void __cudaGetKernel() { abort(); }
void __cudaLaunchKernel() { abort(); }
}
