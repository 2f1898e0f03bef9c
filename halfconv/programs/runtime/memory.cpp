// Allocations. The host cannot follow a device pointer; pinned and managed memory is mapped at its device
// address.
#include <sys/mman.h>

#include "runtime.h"

namespace {

constexpr Word PITCH_ALIGNMENT = 512;
const auto DEFAULT_POOL = cudaMemPool_t(1);

cudaError_t allocate(void **pointer, Word size, Kind kind, unsigned flags = 0) {
  TRY(give(pointer, nullptr));
  if (size == 0) return cudaSuccess;
  const char *names[] = {"device", "managed", "pinned"};
  Reply reply = ask(Operation::allocate, {size, kind != Kind::device}, names[int(kind)]);
  TRY(adopt(reply, kind, size, flags));
  return give(pointer, reply.words[0]);
}

void release(Word address) {
  State &s = state();
  Block block = s.blocks.at(address);
  s.blocks.erase(address);
  if (block.mirror) {
    s.mirrors.erase(block.mirror);
    release(block.mirror);
  }
  if (block.mapped) munmap((void *)address, block.mapped);
  if (block.kind != Kind::registered) ask(Operation::free, {address});
}

cudaError_t free_as(void *pointer, Kind one, Kind other) {
  if (!pointer) return cudaSuccess;
  Word offset;
  Block *block = block_at(pointer, &offset);
  REQUIRE(block && offset == 0 && !block->variable && !state().mirrors.count(Word(pointer)),
          cudaErrorInvalidValue);
  REQUIRE(block->kind == one || block->kind == other, cudaErrorInvalidValue);
  release(Word(pointer));
  return cudaSuccess;
}

cudaError_t device_pointer(void **result, const void *pointer) {
  Word offset;
  Block *block = block_at(pointer, &offset);
  REQUIRE(block, cudaErrorInvalidValue);
  if (block->kind != Kind::registered) return give(result, pointer);
  if (!block->mirror) {
    TRY(allocate((void **)&block->mirror, block->size, Kind::device));
    state().mirrors[block->mirror] = Word(block->bytes);
  }
  return give(result, block->mirror + offset);
}

cudaError_t check_managed(const void *pointer, size_t size) {
  Word offset;
  Block *block = block_at(pointer, &offset);
  return block && block->kind == Kind::managed && size <= block->size - offset ? cudaSuccess
                                                                               : cudaErrorInvalidValue;
}

}  // namespace

// The server gives an address, its offset in the arena, and the address, size and offset of a mapping to
// make.
cudaError_t adopt(const Reply &allocation, Kind kind, Word size, unsigned flags) {
  TRY(allocation.error);
  const std::vector<Word> &words = allocation.words;
  if (words[3] && !map_at(words[2], words[3], words[4]))
    refuse("pinned or managed memory where addresses have fewer than 47 bits, or are taken");
  bool is_own = words[2] == words[0] && words[3] != state().arena_size;
  state().blocks[words[0]] = {kind, size, state().arena + words[1], flags, is_own ? words[3] : 0};
  return cudaSuccess;
}

Block *block_at(const void *pointer, Word *offset) {
  auto after = state().blocks.upper_bound(Word(pointer));
  if (after == state().blocks.begin()) return nullptr;
  auto &[address, block] = *--after;
  *offset = Word(pointer) - address;
  return *offset < block.size ? &block : nullptr;
}

void release_all_memory() {
  std::vector<Word> addresses;
  for (auto &[address, block] : state().blocks)
    if (!block.variable && !state().mirrors.count(address)) addresses.push_back(address);
  for (Word address : addresses) release(address);
}

API cudaError_t cudaMalloc(void **pointer, size_t size) {
  return call([&] { return allocate(pointer, size, Kind::device); });
}

API cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t stream) {
  return call(stream, [&] { return allocate(pointer, size, Kind::device); });
}

API cudaError_t cudaMallocManaged(void **pointer, size_t size, unsigned flags) {
  return call([&] {
    REQUIRE(flags == cudaMemAttachGlobal || flags == cudaMemAttachHost, cudaErrorInvalidValue);
    return allocate(pointer, size, Kind::managed);
  });
}

API cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  return call(
      [&] { return flags < 8 ? allocate(pointer, size, Kind::pinned, flags) : cudaErrorInvalidValue; });
}

API cudaError_t cudaMallocHost(void **pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }

API cudaError_t cudaMallocPitch(void **pointer, size_t *pitch, size_t width, size_t height) {
  return call([&] {
    TRY(give(pitch, width + -width % PITCH_ALIGNMENT));
    size_t size;
    REQUIRE(*pitch >= width && !__builtin_mul_overflow(*pitch, height, &size), cudaErrorMemoryAllocation);
    return allocate(pointer, size, Kind::device);
  });
}

API cudaError_t cudaMalloc3D(cudaPitchedPtr *result, cudaExtent extent) {
  REQUIRE(result, remember(cudaErrorInvalidValue));
  result->xsize = extent.width;
  result->ysize = extent.height;
  return cudaMallocPitch(&result->ptr, &result->pitch, extent.width, extent.height * extent.depth);
}

API cudaError_t cudaFreeAsync(void *pointer, cudaStream_t stream) {
  return call(stream, [&] { return free_as(pointer, Kind::device, Kind::managed); });
}

API cudaError_t cudaFree(void *pointer) { return cudaFreeAsync(pointer, nullptr); }

API cudaError_t cudaFreeHost(void *pointer) {
  return call([&] { return free_as(pointer, Kind::pinned, Kind::pinned); });
}

API cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned flags) {
  return call([&] {
    REQUIRE(pointer && size && flags < 16, cudaErrorInvalidValue);
    Word offset;
    auto next = state().blocks.lower_bound(Word(pointer));
    bool overlaps =
        block_at(pointer, &offset) || (next != state().blocks.end() && next->first - Word(pointer) < size);
    REQUIRE(!overlaps, cudaErrorHostMemoryAlreadyRegistered);
    state().blocks[Word(pointer)] = {Kind::registered, size, static_cast<char *>(pointer), flags};
    return cudaSuccess;
  });
}

API cudaError_t cudaHostUnregister(void *pointer) {
  return call([&] {
    REQUIRE(pointer, cudaErrorInvalidValue);
    return free_as(pointer, Kind::registered, Kind::registered) ? cudaErrorHostMemoryNotRegistered
                                                                : cudaSuccess;
  });
}

API cudaError_t cudaHostGetDevicePointer(void **result, void *pointer, unsigned flags) {
  return call([&] {
    Word offset;
    Block *block = block_at(pointer, &offset);
    REQUIRE(block && block->kind != Kind::device && flags == 0, cudaErrorInvalidValue);
    return device_pointer(result, pointer);
  });
}

API cudaError_t cudaHostGetFlags(unsigned *flags, void *pointer) {
  return call([&] {
    Word offset;
    Block *block = block_at(pointer, &offset);
    REQUIRE(block && (block->kind == Kind::pinned || block->kind == Kind::registered), cudaErrorInvalidValue);
    return give(flags, block->flags | cudaHostAllocMapped);
  });
}

API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
  return call([&] {
    TRY(give(attributes, cudaPointerAttributes{cudaMemoryTypeUnregistered, cudaInvalidDeviceId}));
    Word offset;
    Block *block = block_at(pointer, &offset);
    if (!block || block->kind != Kind::device) attributes->hostPointer = const_cast<void *>(pointer);
    if (!block) return cudaSuccess;
    const cudaMemoryType types[] = {cudaMemoryTypeDevice, cudaMemoryTypeManaged, cudaMemoryTypeHost,
                                    cudaMemoryTypeHost};
    attributes->type = types[int(block->kind)];
    attributes->device = 0;
    return device_pointer(&attributes->devicePointer, pointer);
  });
}

API cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  return call([&] {
    Word used = 0;
    for (auto &[address, block] : state().blocks) used += block.kind == Kind::registered ? 0 : block.size;
    if (free) *free = arena_size() - used;
    if (total) *total = arena_size();
    return cudaSuccess;
  });
}

// Managed memory is always where it is needed.
API cudaError_t cudaMemPrefetchAsync(const void *pointer, size_t size, cudaMemLocation, unsigned,
                                     cudaStream_t stream) {
  return call(stream, [&] { return check_managed(pointer, size); });
}

API cudaError_t cudaMemAdvise(const void *pointer, size_t size, cudaMemoryAdvise, cudaMemLocation) {
  return call([&] { return check_managed(pointer, size); });
}

API cudaError_t cudaStreamAttachMemAsync(cudaStream_t stream, void *pointer, size_t size, unsigned) {
  return call(stream, [&] { return check_managed(pointer, size); });
}

// There is one pool, which holds nothing back.
API cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *pool, int device) {
  return call([&] { return device == 0 ? give(pool, DEFAULT_POOL) : cudaErrorInvalidDevice; });
}

API cudaError_t cudaDeviceGetMemPool(cudaMemPool_t *pool, int device) {
  return cudaDeviceGetDefaultMemPool(pool, device);
}

API cudaError_t cudaMallocFromPoolAsync(void **pointer, size_t size, cudaMemPool_t pool,
                                        cudaStream_t stream) {
  return pool == DEFAULT_POOL ? cudaMallocAsync(pointer, size, stream) : remember(cudaErrorInvalidValue);
}

API cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t) {
  return call([&] { return pool == DEFAULT_POOL ? cudaSuccess : cudaErrorInvalidValue; });
}

API cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void *value) {
  return call([&] {
    REQUIRE(pool == DEFAULT_POOL && value, cudaErrorInvalidValue);
    if (attribute == cudaMemPoolAttrReleaseThreshold) state().release_threshold = *static_cast<Word *>(value);
    return cudaSuccess;
  });
}

API cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void *value) {
  if (attribute != cudaMemPoolAttrReleaseThreshold)
    refuse("cudaMemPoolGetAttribute, but for the release threshold");
  return call([&] {
    return pool == DEFAULT_POOL ? give(static_cast<Word *>(value), state().release_threshold)
                                : cudaErrorInvalidValue;
  });
}
