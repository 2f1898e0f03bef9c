// There is one device. Its limits are those of compute capability 8.0, and it has few multiprocessors, since
// programs size their work by them.
#include <climits>

#include "runtime.h"

namespace {

constexpr int KILOHERTZ = 1000000;

template <class Body>
cudaError_t about(int device, Body body) {
  return query([&] { return device == 0 ? body() : cudaErrorInvalidDevice; });
}

// What is left at zero is not supported.
cudaDeviceProp properties() {
  cudaDeviceProp p = {"halfconv CPU device"};
  int architecture = state().architecture ? state().architecture : 80;
  p.major = architecture / 10;
  p.minor = architecture % 10;
  p.multiProcessorCount = 4;
  p.totalGlobalMem = arena_size();
  p.totalConstMem = 64 << 10;
  p.sharedMemPerBlock = SHARED_PER_BLOCK;
  p.sharedMemPerBlockOptin = SHARED_OPT_IN;
  p.sharedMemPerMultiprocessor = SHARED_PER_PROCESSOR;
  p.regsPerBlock = p.regsPerMultiprocessor = 64 << 10;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.memPitch = p.maxGridSize[0] = INT_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.maxThreadsPerMultiProcessor = THREADS_PER_PROCESSOR;
  p.maxBlocksPerMultiProcessor = BLOCKS_PER_PROCESSOR;
  p.textureAlignment = p.surfaceAlignment = 512;
  p.texturePitchAlignment = 32;
  p.memoryBusWidth = 64;
  p.l2CacheSize = 1 << 20;
  p.canMapHostMemory = p.unifiedAddressing = p.managedMemory = p.concurrentManagedAccess = 1;
  p.hostRegisterSupported = p.hostRegisterReadOnlySupported = p.memoryPoolsSupported = 1;
  p.concurrentKernels = p.asyncEngineCount = p.streamPrioritiesSupported = 1;
  p.globalL1CacheSupported = p.localL1CacheSupported = 1;
  p.deviceNumaId = p.hostNumaId = -1;
  return p;
}

int attribute_of(const cudaDeviceProp &p, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return p.major;
    case cudaDevAttrComputeCapabilityMinor: return p.minor;
    case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
    case cudaDevAttrTotalConstantMemory: return p.totalConstMem;
    case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxRegistersPerBlock: return p.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return p.regsPerMultiprocessor;
    case cudaDevAttrWarpSize: return p.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX: return p.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return p.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return p.maxThreadsDim[2];
    case cudaDevAttrMaxGridDimX: return p.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return p.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return p.maxGridSize[2];
    case cudaDevAttrMaxPitch: return p.memPitch;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return p.maxBlocksPerMultiProcessor;
    case cudaDevAttrTextureAlignment: return p.textureAlignment;
    case cudaDevAttrSurfaceAlignment: return p.surfaceAlignment;
    case cudaDevAttrTexturePitchAlignment: return p.texturePitchAlignment;
    case cudaDevAttrGlobalMemoryBusWidth: return p.memoryBusWidth;
    case cudaDevAttrL2CacheSize: return p.l2CacheSize;
    case cudaDevAttrCanMapHostMemory: return p.canMapHostMemory;
    case cudaDevAttrUnifiedAddressing: return p.unifiedAddressing;
    case cudaDevAttrManagedMemory: return p.managedMemory;
    case cudaDevAttrConcurrentManagedAccess: return p.concurrentManagedAccess;
    case cudaDevAttrHostRegisterSupported: return p.hostRegisterSupported;
    case cudaDevAttrHostRegisterReadOnlySupported: return p.hostRegisterReadOnlySupported;
    case cudaDevAttrMemoryPoolsSupported: return p.memoryPoolsSupported;
    case cudaDevAttrConcurrentKernels: return p.concurrentKernels;
    case cudaDevAttrGpuOverlap:
    case cudaDevAttrAsyncEngineCount: return p.asyncEngineCount;
    case cudaDevAttrStreamPrioritiesSupported: return p.streamPrioritiesSupported;
    case cudaDevAttrGlobalL1CacheSupported: return p.globalL1CacheSupported;
    case cudaDevAttrLocalL1CacheSupported: return p.localL1CacheSupported;
    case cudaDevAttrNumaId: return p.deviceNumaId;
    case cudaDevAttrHostNumaId: return p.hostNumaId;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return KILOHERTZ;
    case cudaDevAttrSingleToDoublePrecisionPerfRatio: return 2;
    default: return 0;
  }
}

}  // namespace

API cudaError_t cudaGetDeviceCount(int *count) { return remember(give(count, 1)); }
API cudaError_t cudaGetDevice(int *device) { return remember(give(device, 0)); }
API cudaError_t cudaChooseDevice(int *device, const cudaDeviceProp *) { return cudaGetDevice(device); }
API cudaError_t cudaSetDevice(int device) { return about(device, nothing); }
API cudaError_t cudaInitDevice(int device, unsigned, unsigned) { return about(device, nothing); }
API cudaError_t cudaDriverGetVersion(int *version) { return remember(give(version, CUDART_VERSION)); }
API cudaError_t cudaRuntimeGetVersion(int *version) { return remember(give(version, CUDART_VERSION)); }
API cudaError_t cudaProfilerStart() { return call(nothing); }
API cudaError_t cudaProfilerStop() { return call(nothing); }
API cudaError_t cudaCtxResetPersistingL2Cache() { return call(nothing); }
API cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return remember(cudaErrorInvalidDevice); }
API cudaError_t cudaDeviceDisablePeerAccess(int) { return remember(cudaErrorInvalidDevice); }
API cudaError_t cudaDeviceSetSharedMemConfig(cudaSharedMemConfig) { return call(nothing); }

API cudaError_t cudaGetDeviceProperties(cudaDeviceProp *result, int device) {
  return about(device, [&] { return give(result, properties()); });
}

API cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
  return about(device, [&] {
    REQUIRE(attribute > 0 && attribute < cudaDevAttrMax, cudaErrorInvalidValue);
    return give(value, attribute_of(properties(), attribute));
  });
}

API cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  return about(device | peer, [&] { return give(can, 0); });
}

API cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
  return about(device, [&] {
    REQUIRE(text && length > 0, cudaErrorInvalidValue);
    snprintf(text, length, "0000:00:00.0");
    return cudaSuccess;
  });
}

API cudaError_t cudaSetDeviceFlags(unsigned flags) {
  return query(
      [&] { return flags & ~cudaDeviceMask ? cudaErrorInvalidValue : give(&state().device_flags, flags); });
}

API cudaError_t cudaGetDeviceFlags(unsigned *flags) {
  return query([&] { return give(flags, state().device_flags | cudaDeviceMapHost); });
}

API cudaError_t cudaDeviceSetCacheConfig(cudaFuncCache cache) {
  return call([&] { return give(&state().cache, cache); });
}

API cudaError_t cudaDeviceGetCacheConfig(cudaFuncCache *cache) {
  return call([&] { return give(cache, state().cache); });
}

API cudaError_t cudaDeviceGetSharedMemConfig(cudaSharedMemConfig *banks) {
  return call([&] { return give(banks, cudaSharedMemBankSizeFourByte); });
}

API cudaError_t cudaDeviceSetLimit(cudaLimit limit, size_t value) {
  return call([&] {
    REQUIRE(unsigned(limit) <= cudaLimitPersistingL2CacheSize, cudaErrorUnsupportedLimit);
    return give(&state().limits[limit], value);
  });
}

API cudaError_t cudaDeviceGetLimit(size_t *value, cudaLimit limit) {
  return call([&] {
    REQUIRE(unsigned(limit) <= cudaLimitPersistingL2CacheSize, cudaErrorUnsupportedLimit);
    const size_t defaults[] = {1024, 16 << 20, 8 << 20, 2, 2048, 64, 0};
    return give(value, state().limits.emplace(limit, defaults[limit]).first->second);
  });
}

// Programs make these at start-up, whether or not they go on to use a texture.
API cudaChannelFormatDesc cudaCreateChannelDesc(int x, int y, int z, int w, cudaChannelFormatKind kind) {
  return {x, y, z, w, kind};
}
