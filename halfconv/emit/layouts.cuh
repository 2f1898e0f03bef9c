// The host code for buffers whose elements are rearranged on the device, in sections as in transfers.cuh.

//@ layout:
// Element j of row i lies at (i / height * pitch + j) * height + i % height. Each takes `size` bytes.
struct layout { size_t length, height, pitch, size; };
inline layout panels(long long length, size_t size) {
  const size_t row = length < 1 ? 1 : length;
  return {row, 32, row, size};
}
inline layout padded(long long length, size_t size) {
  const size_t row = length < 1 ? 1 : length;
  return {row, 1, (row + 15) / 16 * 16, size};
}
// The bytes that hold so many bytes of floats. It rounds up to whole panels, or to whole rows.
inline size_t arranged_bytes(layout order, size_t bytes) {
  const size_t group = order.height * order.length, count = bytes / 4;
  const size_t groups = count / group + (count % group != 0), each = order.height * order.pitch * order.size;
  return groups > ~size_t(0) / each ? ~size_t(0) : groups * each;
}

//@ rearrange: layout check_range reported
enum plain_side { plain_neither, plain_source, plain_target };  // The one that is in the author's order.
// Copies the first `count` elements. With no source, it fills them with `bits`.
template <class Bits>
__global__ void rearrange_kernel(Bits *to, const Bits *from, layout order, size_t count, int plain, int bits) {
  const size_t place = blockIdx.x * size_t(blockDim.x) + threadIdx.x, line = place / order.height;
  const size_t row = line / order.pitch * order.height + place % order.height, column = line % order.pitch;
  const size_t index = row * order.length + column;
  if (column >= order.length || index >= count) return;
  to[plain == plain_target ? index : place] = from ? from[plain == plain_source ? index : place] : Bits(bits);
}
inline cudaError_t rearrange(void *to, const void *from, layout order, size_t count, int plain, int bits = 0) {
  const size_t bytes = arranged_bytes(order, 4 * count);
  if (!count) return cudaSuccess;
  cudaError_t status = plain == plain_target ? cudaSuccess : check_range(to, bytes);
  if (status == cudaSuccess && from && plain != plain_source) status = check_range(from, bytes);
  if (status != cudaSuccess) return status;
  void *arguments[] = {&to, &from, &order, &count, &plain, &bits};
  const void *kernel = order.size == 2 ? (const void *)rearrange_kernel<unsigned short>
                                       : (const void *)rearrange_kernel<unsigned>;
  return reported(cudaLaunchKernel(kernel, unsigned((bytes / order.size + 255) / 256), 256, arguments, 0, 0));
}

//@ in_pieces: rearrange
// Calls `move` for each piece of a copy, with device memory for it, its place, and its first index and count.
template <class Move> cudaError_t in_pieces(layout order, const void *device, size_t bytes, Move move) {
  const size_t count = bytes / 4, group = order.height * order.length, most = ((1 << 24) / group + 1) * group;
  const size_t piece = count < most ? count : most;
  if (!count) return cudaSuccess;
  void *staging = nullptr;
  cudaError_t status = check_range(device, arranged_bytes(order, bytes));
  if (status == cudaSuccess) status = reported(cudaMallocAsync(&staging, piece * order.size, 0));
  if (status != cudaSuccess) return status;
  for (size_t done = 0; done < count && status == cudaSuccess; done += piece) {
    char *place = (char *)device + arranged_bytes(order, 4 * done);
    status = move(staging, place, done, count - done < piece ? count - done : piece);
  }
  cudaError_t ended = cudaFreeAsync(staging, 0);
  if (ended == cudaSuccess) ended = cudaStreamSynchronize(0);  // Other streams may use the result at once.
  return status == cudaSuccess ? ended : status;
}

//@ upload_arranged: in_pieces upload
inline cudaError_t upload_arranged_$format(layout order, void *device, const void *host, size_t bytes,
    const char *name) {
  return in_pieces(order, device, bytes, [=](void *staging, void *place, size_t first, size_t count) {
    const cudaError_t status = upload_$format(staging, (const float *)host + first, 4 * count, name);
    return status == cudaSuccess ? rearrange(place, staging, order, count, plain_source) : status;
  });
}

//@ download_arranged: in_pieces download
inline cudaError_t download_arranged_$format(layout order, void *host, const void *device, size_t bytes,
    const char *name) {
  return in_pieces(order, device, bytes, [=](void *staging, void *place, size_t first, size_t count) {
    const cudaError_t status = rearrange(staging, place, order, count, plain_target);
    return status == cudaSuccess ? download_$format((float *)host + first, staging, 4 * count, name) : status;
  });
}

//@ upload_arranged_floats: in_pieces
inline cudaError_t upload_arranged_floats(layout order, void *device, const void *host, size_t bytes) {
  return in_pieces(order, device, bytes, [=](void *staging, void *place, size_t first, size_t count) {
    const cudaError_t status = cudaMemcpy(staging, (const float *)host + first, 4 * count, cudaMemcpyHostToDevice);
    return status == cudaSuccess ? rearrange(place, staging, order, count, plain_source) : status;
  });
}

//@ download_arranged_floats: in_pieces
inline cudaError_t download_arranged_floats(layout order, void *host, const void *device, size_t bytes) {
  return in_pieces(order, device, bytes, [=](void *staging, void *place, size_t first, size_t count) {
    const cudaError_t status = rearrange(staging, place, order, count, plain_target);
    if (status != cudaSuccess) return status;
    return cudaMemcpy((float *)host + first, staging, 4 * count, cudaMemcpyDeviceToHost);
  });
}

//@ copy_arranged: rearrange
inline cudaError_t copy_arranged(layout order, void *to, const void *from, size_t bytes) {
  if (!from) return cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice);
  return rearrange(to, from, order, bytes / 4, plain_neither);
}

//@ fill_arranged: rearrange
inline cudaError_t fill_arranged(layout order, void *device, int byte, size_t bytes) {
  return rearrange(device, nullptr, order, bytes / 4, plain_neither, int((byte & 0xff) * 0x01010101u));
}
