// Copies and memsets. Each is of a box: so many slices of so many rows.
#include "runtime.h"

namespace {

// The slots of layout.py that arena.py gives to memory that the host may not follow.
bool is_device_address(Word address) { return address >> 36 >= 4096 && address >> 36 < 65536; }

struct Side {
  const void *start;
  size_t pitch, slice_pitch;
};

// Where this process finds the box. Memory that is `on_device` must be known to CUDA.
cudaError_t reach(const Side &side, cudaExtent box, bool on_device, char **bytes) {
  REQUIRE(box.height * box.depth == 1 || side.pitch >= box.width, cudaErrorInvalidPitchValue);
  using Wide = unsigned __int128;
  Wide span = Wide(box.depth - 1) * side.slice_pitch + Wide(box.height - 1) * side.pitch + box.width;
  Word offset;
  if (Block *block = block_at(side.start, &offset)) {
    REQUIRE(span <= block->size - offset, cudaErrorInvalidValue);
    auto mirror = state().mirrors.find(Word(side.start) - offset);
    return give(bytes, (mirror == state().mirrors.end() ? block->bytes : (char *)mirror->second) + offset);
  }
  REQUIRE(side.start && !on_device && !is_device_address(Word(side.start)), cudaErrorInvalidValue);
  return give(bytes, side.start);
}

bool is_empty(cudaExtent box) { return !box.width || !box.height || !box.depth; }

cudaError_t copy(Side target, Side source, cudaExtent box, cudaMemcpyKind kind, cudaStream_t stream) {
  return call(stream, [&] {
    flush_printed();
    REQUIRE(unsigned(kind) <= cudaMemcpyDefault, cudaErrorInvalidMemcpyDirection);
    if (is_empty(box)) return cudaSuccess;
    char *to, *from;
    TRY(reach(target, box, kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice, &to));
    TRY(reach(source, box, kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice, &from));
    for (size_t z = 0; z < box.depth; z++)
      for (size_t y = 0; y < box.height; y++)
        memmove(to + z * target.slice_pitch + y * target.pitch,
                from + z * source.slice_pitch + y * source.pitch, box.width);
    return cudaSuccess;
  });
}

cudaError_t fill(Side target, int value, cudaExtent box, cudaStream_t stream) {
  return call(stream, [&] {
    if (is_empty(box)) return cudaSuccess;
    char *to;
    REQUIRE(reach(target, box, true, &to) == cudaSuccess, cudaErrorInvalidValue);
    for (size_t z = 0; z < box.depth; z++)
      for (size_t y = 0; y < box.height; y++)
        memset(to + z * target.slice_pitch + y * target.pitch, value, box.width);
    return cudaSuccess;
  });
}

Side side_of(cudaPitchedPtr memory, cudaPos at) {
  size_t slice_pitch = memory.pitch * memory.ysize;
  return {(char *)memory.ptr + at.z * slice_pitch + at.y * memory.pitch + at.x, memory.pitch, slice_pitch};
}

cudaError_t part_of_symbol(void **part, const void *host, size_t size, size_t offset,
                           bool direction_is_right) {
  return call([&] {
    Symbol *symbol;
    TRY(symbol_of(host, &symbol));
    REQUIRE(offset <= symbol->size && size <= symbol->size - offset, cudaErrorInvalidValue);
    REQUIRE(direction_is_right, cudaErrorInvalidMemcpyDirection);
    return give(part, symbol->address + offset);
  });
}

}  // namespace

API cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind kind,
                                cudaStream_t stream) {
  return copy({to}, {from}, {size, 1, 1}, kind, stream);
}

API cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

API cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                                    cudaStream_t stream) {
  REQUIRE(to_device == 0 && from_device == 0, remember(cudaErrorInvalidDevice));
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

API cudaError_t cudaMemcpyPeer(void *to, int to_device, const void *from, int from_device, size_t size) {
  return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, nullptr);
}

API cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                                  size_t width, size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
  return copy({to, to_pitch}, {from, from_pitch}, {width, height, 1}, kind, stream);
}

API cudaError_t cudaMemcpy2D(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                             size_t height, cudaMemcpyKind kind) {
  return cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, width, height, kind, nullptr);
}

API cudaError_t cudaMemcpy3DAsync(const cudaMemcpy3DParms *what, cudaStream_t stream) {
  REQUIRE(what && !what->srcArray && !what->dstArray, remember(cudaErrorInvalidValue));
  return copy(side_of(what->dstPtr, what->dstPos), side_of(what->srcPtr, what->srcPos), what->extent,
              what->kind, stream);
}

API cudaError_t cudaMemcpy3D(const cudaMemcpy3DParms *what) { return cudaMemcpy3DAsync(what, nullptr); }

API cudaError_t cudaMemcpyToSymbolAsync(const void *symbol, const void *from, size_t size, size_t offset,
                                        cudaMemcpyKind kind, cudaStream_t stream) {
  void *to;
  TRY(part_of_symbol(&to, symbol, size, offset,
                     kind != cudaMemcpyHostToHost && kind != cudaMemcpyDeviceToHost));
  return cudaMemcpyAsync(to, from, size, kind, stream);
}

API cudaError_t cudaMemcpyToSymbol(const void *symbol, const void *from, size_t size, size_t offset,
                                   cudaMemcpyKind kind) {
  return cudaMemcpyToSymbolAsync(symbol, from, size, offset, kind, nullptr);
}

API cudaError_t cudaMemcpyFromSymbolAsync(void *to, const void *symbol, size_t size, size_t offset,
                                          cudaMemcpyKind kind, cudaStream_t stream) {
  void *from;
  TRY(part_of_symbol(&from, symbol, size, offset,
                     kind != cudaMemcpyHostToHost && kind != cudaMemcpyHostToDevice));
  return cudaMemcpyAsync(to, from, size, kind, stream);
}

API cudaError_t cudaMemcpyFromSymbol(void *to, const void *symbol, size_t size, size_t offset,
                                     cudaMemcpyKind kind) {
  return cudaMemcpyFromSymbolAsync(to, symbol, size, offset, kind, nullptr);
}

API cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  return fill({to}, value, {size, 1, 1}, stream);
}

API cudaError_t cudaMemset(void *to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

API cudaError_t cudaMemset2DAsync(void *to, size_t pitch, int value, size_t width, size_t height,
                                  cudaStream_t stream) {
  return fill({to, pitch}, value, {width, height, 1}, stream);
}

API cudaError_t cudaMemset2D(void *to, size_t pitch, int value, size_t width, size_t height) {
  return cudaMemset2DAsync(to, pitch, value, width, height, nullptr);
}

API cudaError_t cudaMemset3DAsync(cudaPitchedPtr to, int value, cudaExtent box, cudaStream_t stream) {
  return fill(side_of(to, {}), value, box, stream);
}

API cudaError_t cudaMemset3D(cudaPitchedPtr to, int value, cudaExtent box) {
  return cudaMemset3DAsync(to, value, box, nullptr);
}
