// Launches, and questions about kernels.
#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>

#include "runtime.h"

namespace {

constexpr int REGISTERS_PER_THREAD = 32;  // PTX does not say. This many never limit occupancy.

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};
constexpr int MOST_NESTED_LAUNCHES = 64;  // A launch's arguments may themselves launch.
thread_local Configuration configurations[MOST_NESTED_LAUNCHES];
thread_local int nesting = 0;

std::string demangled(const std::string &entry) {
  char *text =
      entry.rfind("_Z", 0) == 0 ? abi::__cxa_demangle(entry.c_str(), nullptr, nullptr, nullptr) : nullptr;
  std::string name = text ? text : entry;
  free(text);
  return name;
}

// A cudaKernel_t is the host function's address too.
template <class Body>
cudaError_t with_kernel(const void *host, Body body) {
  return call([&] {
    auto found = state().kernels.find(host);
    REQUIRE(found != state().kernels.end(), cudaErrorInvalidDeviceFunction);
    Kernel &kernel = found->second;
    if (!kernel.number) {
      std::string names = kernel.entry + '\n' + demangled(kernel.entry);
      std::vector<Word> words = ask(Operation::describe, {module_of(*kernel.binary)}, names).words;
      kernel = {kernel.binary, kernel.entry, words[0], words[1], words[2], words[3]};
      kernel.most_dynamic_shared = SHARED_PER_BLOCK - std::min(kernel.shared, SHARED_PER_BLOCK);
      for (size_t at = 4; at < words.size(); at += 2)
        kernel.parameters.emplace_back(words[at], words[at + 1]);
    }
    return body(kernel);
  });
}

// The server cannot see registered memory, so a kernel works on a copy. Only bytes that it changed go
// back, since other threads may be writing the rest.
template <class Body>
Reply with_mirrors(Body body) {
  State &s = state();
  std::vector<std::string> before;
  for (auto [mirror, host] : s.mirrors) {
    before.emplace_back((char *)host, s.blocks[mirror].size);
    memcpy(s.blocks[mirror].bytes, before.back().data(), before.back().size());
  }
  Reply reply = body();
  auto old = before.begin();
  for (auto [mirror, host] : s.mirrors) {
    const char *now = s.blocks[mirror].bytes;
    if (memcmp(now, old->data(), old->size()))
      for (size_t at = 0; at < old->size(); at++)
        if (now[at] != (*old)[at]) ((char *)host)[at] = now[at];
    ++old;
  }
  return reply;
}

}  // namespace

API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  if (nesting == MOST_NESTED_LAUNCHES) refuse("launches nested so deeply in each other's arguments");
  configurations[nesting++] = {grid, block, shared, stream};
  return 0;
}

API cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void *stream) {
  REQUIRE(nesting, remember(cudaErrorMissingConfiguration));
  const Configuration &top = configurations[--nesting];
  *grid = top.grid;
  *block = top.block;
  *shared = top.shared;
  return give(static_cast<cudaStream_t *>(stream), top.stream);
}

API cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *host) { return give(kernel, host); }

API cudaError_t cudaGetKernel(cudaKernel_t *kernel, const void *host) {
  return with_kernel(host, [&](Kernel &) { return give(kernel, host); });
}

API cudaError_t cudaLaunchKernel(const void *host, dim3 grid, dim3 block, void **arguments, size_t shared,
                                 cudaStream_t stream) {
  return with_kernel(host, [&](Kernel &kernel) {
    TRY(check_stream(stream));
    REQUIRE(arguments || kernel.parameters.empty(), cudaErrorInvalidValue);
    flush_printed();
    std::string bytes;
    for (auto [offset, size] : kernel.parameters) bytes.append(static_cast<char *>(*arguments++), size);
    std::vector<Word> words = {
        kernel.number, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, kernel.most_dynamic_shared};
    Reply reply = with_mirrors([&] { return ask(Operation::launch, words, bytes); });
    if (!reply.words.empty()) state().fault = cudaError_t(reply.words[0]);
    return reply.error;
  });
}

API cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **arguments,
                                   size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launch, const void *host, void **arguments) {
  REQUIRE(launch, remember(cudaErrorInvalidValue));
  for (unsigned index = 0; index < launch->numAttrs; index++) {
    const cudaLaunchAttribute &attribute = launch->attrs[index];
    switch (attribute.id) {
      case cudaLaunchAttributeIgnore:
      case cudaLaunchAttributeAccessPolicyWindow:
      case cudaLaunchAttributePriority:
      case cudaLaunchAttributeProgrammaticStreamSerialization:
      case cudaLaunchAttributePreferredSharedMemoryCarveout: break;
      default: refuse("cudaLaunchKernelEx with the launch attribute " + std::to_string(attribute.id));
    }
  }
  return cudaLaunchKernel(host, launch->gridDim, launch->blockDim, arguments, launch->dynamicSmemBytes,
                          launch->stream);
}

API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *host) {
  return with_kernel(host, [&](Kernel &kernel) {
    TRY(give(attributes, cudaFuncAttributes{kernel.shared, 0, kernel.local, int(kernel.most_threads)}));
    attributes->numRegs = REGISTERS_PER_THREAD;
    attributes->ptxVersion = attributes->binaryVersion = state().architecture;
    attributes->maxDynamicSharedSizeBytes = kernel.most_dynamic_shared;
    attributes->preferredShmemCarveout = cudaSharedmemCarveoutDefault;
    return cudaSuccess;
  });
}

API cudaError_t cudaFuncSetAttribute(const void *host, cudaFuncAttribute attribute, int value) {
  return with_kernel(host, [&](Kernel &kernel) {
    if (attribute == cudaFuncAttributePreferredSharedMemoryCarveout) return cudaSuccess;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) refuse("cudaFuncSetAttribute for clusters");
    REQUIRE(value >= 0 && kernel.shared + value <= SHARED_OPT_IN, cudaErrorInvalidValue);
    return give(&kernel.most_dynamic_shared, value);
  });
}

API cudaError_t cudaFuncSetCacheConfig(const void *host, cudaFuncCache) {
  return with_kernel(host, [](Kernel &) { return cudaSuccess; });
}

API cudaError_t cudaFuncSetSharedMemConfig(const void *host, cudaSharedMemConfig) {
  return with_kernel(host, [](Kernel &) { return cudaSuccess; });
}

API cudaError_t cudaFuncGetName(const char **name, const void *host) {
  return with_kernel(host, [&](Kernel &kernel) { return give(name, kernel.entry.c_str()); });
}

API cudaError_t cudaFuncGetParamInfo(const void *host, size_t index, size_t *offset, size_t *size) {
  return with_kernel(host, [&](Kernel &kernel) {
    REQUIRE(index < kernel.parameters.size(), cudaErrorInvalidValue);
    if (size) *size = kernel.parameters[index].second;
    return give(offset, kernel.parameters[index].first);
  });
}

API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *host,
                                                                       int threads, size_t shared, unsigned) {
  return with_kernel(host, [&](Kernel &kernel) {
    REQUIRE(threads > 0, cudaErrorInvalidValue);
    if (Word(threads) > kernel.most_threads || shared > kernel.most_dynamic_shared) return give(blocks, 0);
    Word by_threads = THREADS_PER_PROCESSOR / ((threads + 31) / 32 * 32);
    Word by_shared = SHARED_PER_PROCESSOR / std::max(kernel.shared + shared, Word(1));
    return give(blocks, std::min({by_threads, by_shared, Word(BLOCKS_PER_PROCESSOR)}));
  });
}

API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *host, int threads,
                                                              size_t shared) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, host, threads, shared, 0);
}

API cudaError_t cudaOccupancyAvailableDynamicSMemPerBlock(size_t *shared, const void *host, int blocks,
                                                          int threads) {
  return with_kernel(host, [&](Kernel &kernel) {
    REQUIRE(blocks > 0 && threads > 0 && SHARED_PER_PROCESSOR / blocks >= kernel.shared,
            cudaErrorInvalidValue);
    return give(shared, std::min(SHARED_PER_PROCESSOR / blocks - kernel.shared, kernel.most_dynamic_shared));
  });
}
