// The host code that converted programs call at their copies, in sections as in kernel_helpers/. A line that
// starts with `@half` or `@bfloat16` is kept for that format only.
//
// This goes above the user's own text, so it keeps to headers that declare few names: <mutex> or <atomic>
// would collide with a program's own `ratio`, `mutex` or `pipe`. The sections that host.h
// names are also C.

//@ narrow_bytes:
constexpr size_t narrow_bytes(size_t bytes) { return bytes / 4 * 2; }

//@ check_range:
// Fails as cudaMemcpy would, and sets the last error, unless a range ends in memory that CUDA allocated.
inline cudaError_t check_range(const void *start, size_t size) {
  cudaPointerAttributes last_byte = {};
  cudaError_t status = start ? cudaPointerGetAttributes(&last_byte, (char *)start + size - 1) : cudaSuccess;
  if (status != cudaSuccess || last_byte.type != cudaMemoryTypeUnregistered) return status;
  return cudaMemcpy(nullptr, nullptr, size, cudaMemcpyHostToDevice);
}

//@ convert_vectors:
// Converts either way, and raises `largest` to the largest magnitude below `limit`. Both are a float's bits.
#if defined(__GNUC__) && defined(__x86_64__) && !defined(__CUDA_ARCH__)
#define HALFCONV_PICK(x86, arm) x86
#define HALFCONV_ASM(to, from, x86, arm) __asm__(x86 : "=&x"(to) : "x"(from))
#elif defined(__GNUC__) && defined(__aarch64__) && !defined(__CUDA_ARCH__)
#define HALFCONV_PICK(x86, arm) arm
#define HALFCONV_ASM(to, from, x86, arm) __asm__(arm : "=w"(to) : "w"(from))
#endif
#ifdef HALFCONV_PICK
HALFCONV_PICK(__attribute__((target("avx2,f16c"))), )
#ifndef __clang__
__attribute__((__optimize__("O2", "unroll-loops")))  // By default, nvcc does not optimise host code.
#endif
inline size_t convert_vectors_$format(bool narrowing, char *wide, char *narrow, size_t count,
    unsigned limit, unsigned *largest) {
  enum { lanes = HALFCONV_PICK(8, 4) };
  typedef unsigned __attribute__((vector_size(4 * lanes))) wide_lanes;
  short __attribute__((vector_size(2 * lanes))) narrow_bits;
  wide_lanes wide_bits, highest = {0};
  highest += *largest - limit;
  for (size_t done = 0; done + lanes <= count; done += lanes) {
    if (narrowing) {
      __builtin_memcpy(&wide_bits, wide + 4 * done, sizeof wide_bits);
@half       HALFCONV_ASM(narrow_bits, wide_bits, "vcvtps2ph $$0, %1, %0", "fcvtn %0.4h, %1.4s");
@bfloat16       typedef int __attribute__((vector_size(4 * lanes))) signed_lanes;
@bfloat16       const signed_lanes is_nan = (signed_lanes)(wide_bits & 0x7fffffff) > 0x7f800000;
@bfloat16       const signed_lanes rounded = (signed_lanes)(wide_bits + 0x7fff + (wide_bits >> 16 & 1)) >> 16 | is_nan;
@bfloat16       HALFCONV_ASM(narrow_bits, rounded, "vextracti128 $$1, %1, %0; vpackssdw %0, %x1, %0",
@bfloat16                    "xtn %0.4h, %1.4s");
      __builtin_memcpy(narrow + 2 * done, &narrow_bits, sizeof narrow_bits);
    } else {
      __builtin_memcpy(&narrow_bits, narrow + 2 * done, sizeof narrow_bits);
@half       HALFCONV_ASM(wide_bits, narrow_bits, "vcvtph2ps %1, %0", "fcvtl %0.4s, %1.4h");
@bfloat16       HALFCONV_ASM(wide_bits, narrow_bits, "vpmovzxwd %1, %0", "uxtl %0.4s, %1.4h");
@bfloat16       wide_bits <<= 16;
      __builtin_memcpy(wide + 4 * done, &wide_bits, sizeof wide_bits);
    }
    const wide_lanes shifted = (wide_bits & 0x7fffffff) - limit;  // Those below it wrap to the top.
#ifdef __cplusplus
    highest = shifted > highest ? shifted : highest;
#else
    highest ^= (highest ^ shifted) & (wide_lanes)(shifted > highest);
#endif
  }
  for (size_t lane = 0; lane < lanes; ++lane)
    if (highest[lane] + limit > *largest) *largest = highest[lane] + limit;
  return count - count % lanes;
}
#endif

//@ convert_values: convert_vectors
template <bool Narrowing>
void convert_values_$format(char *wide, char *narrow, size_t count, unsigned limit, unsigned &largest) {
  size_t done = 0;
#ifdef HALFCONV_PICK
  if (HALFCONV_PICK(__builtin_cpu_supports("avx2"), true))  // Whatever has AVX2 has F16C.
    done = convert_vectors_$format(Narrowing, wide, narrow, count, limit, &largest);
#endif
  for (; done < count; ++done) {
    union { float value; unsigned wide_bits; } one_float;
    $scalar rounded;
    if (Narrowing) {
      memcpy(&one_float, wide + 4 * done, 4);
      rounded = $from_float(one_float.value);
      memcpy(narrow + 2 * done, &rounded, 2);
    } else {
      memcpy((void *)&rounded, narrow + 2 * done, 2);
      one_float.value = $to_float(rounded);
      memcpy(wide + 4 * done, &one_float, 4);
    }
    one_float.wide_bits &= 0x7fffffff;
    if (one_float.wide_bits < limit && one_float.wide_bits > largest) largest = one_float.wide_bits;
  }
}

//@ warn_once:
constexpr unsigned infinity_bits = 0x7f800000;
#ifdef _WIN32
inline void lock_stderr(bool locked) { locked ? _lock_file(stderr) : _unlock_file(stderr); }
#else
inline void lock_stderr(bool locked) { locked ? flockfile(stderr) : funlockfile(stderr); }
#endif
inline void warn_once(const char *name, bool is_upload, const char *problem) {
  static struct warning { const char *name; bool is_upload; warning *next; } *warnings;
  lock_stderr(true);  // This guards the list too.
  warning *given = warnings;
  while (given && (given->is_upload != is_upload || strcmp(given->name, name))) given = given->next;
  if (!given) {
    warnings = new warning{name, is_upload, warnings};
    fprintf(stderr, "halfconv: warning: '%s' %s; run `halfconv check` on the original\n", name, problem);
  }
  lock_stderr(false);
}

//@ report_upload: warn_once
inline void report_upload_$format(const char *name, unsigned largest) {
@half   const unsigned too_large = 0x477ff000, too_small = 0x35000000;  // 65520, and eight steps above zero.
@bfloat16   const unsigned too_large = 0x7f7f8000, too_small = 0x80000;  // 3.39e38, and eight steps above zero.
  if (largest >= too_large) warn_once(name, true, "has values that overflow $format at upload");
  if (largest && largest < too_small) warn_once(name, true, "is lost to underflow in $format at upload");
}

//@ report_download: warn_once
inline void report_download(const char *name, unsigned largest) {
  if (largest >= infinity_bits) warn_once(name, false, "came back with non-finite values (infinity or NaN)");
}

//@ upload: check_range convert_values report_upload
inline cudaError_t upload_$format(void *device, const void *host, size_t bytes, const char *name) {
  // A piece is small enough to stay in cache. It is no power of two, so that a copy which overruns its
  // allocation has a piece that spans the end, and fails.
  const size_t count = bytes / 4, piece = count < 1000000 ? count : 1000000;
  if (!count || !host) return cudaMemcpy(device, host, 2 * count, cudaMemcpyHostToDevice);
  cudaError_t status = check_range(device, 2 * count);
  if (status == cudaSuccess) status = cudaStreamSynchronize(0);  // Earlier work may still be writing `host`.
  char *staging = new char[2 * piece];
  unsigned largest = 0;
  for (size_t done = 0; done < count && status == cudaSuccess; done += piece) {
    const size_t size = count - done < piece ? count - done : piece;
    convert_values_$format<true>((char *)host + 4 * done, staging, size, infinity_bits, largest);
    status = cudaMemcpy((char *)device + 2 * done, staging, 2 * size, cudaMemcpyHostToDevice);
  }
  delete[] staging;
  if (status != cudaSuccess) return status;
  report_upload_$format(name, largest);
  return cudaStreamSynchronize(0);  // A copy from pinned memory would have arrived by now.
}

//@ download: convert_values report_download
// Copies into the upper half of `host`, and widens from there.
inline cudaError_t download_$format(void *host, const void *device, size_t bytes, const char *name) {
  const size_t count = bytes / 4;
  char *upper_half = host ? (char *)host + 2 * count : nullptr;
  const cudaError_t status = cudaMemcpy(upper_half, device, 2 * count, cudaMemcpyDeviceToHost);
  unsigned largest = 0;
  if (status == cudaSuccess) convert_values_$format<false>((char *)host, upper_half, count, ~0u, largest);
  report_download(name, largest);
  return status;
}

//@ reported:
// For steps that the original copy did not have. The program may not be looking for a failure there.
inline cudaError_t reported(cudaError_t status) {
  if (status != cudaSuccess)
    fprintf(stderr, "halfconv: error: a copy could not be converted: %s\n", cudaGetErrorString(status));
  return status;
}

//@ staged: check_range reported
// Converts by a kernel, in stream order. Only `fill` and `drain`, which are plain copies, touch the program's
// own memory, so CUDA checks its pointers and sizes as it did before.
template <class To, class From, class Fill, class Drain>
cudaError_t staged(void (*kernel)(To *, const From *, size_t), const void *narrow, size_t count,
    cudaStream_t stream, Fill fill, Drain drain) {
  if (!count) return cudaSuccess;
  char *staging = nullptr;
  const size_t first_bytes = (count * sizeof(From) + 255) / 256 * 256;
  cudaError_t status = check_range(narrow, 2 * count);
  if (status != cudaSuccess) return status;
  status = reported(cudaMallocAsync((void **)&staging, first_bytes + count * sizeof(To), stream));
  if (status != cudaSuccess) return status;
  void *from = staging, *to = staging + first_bytes, *arguments[] = {&to, &from, &count};
  status = fill(from);
  const unsigned block_count = unsigned((count + 255) / 256);
  if (status == cudaSuccess)  // Unlike <<<>>>, this returns its error, and leaves an earlier one pending.
    status = reported(cudaLaunchKernel((const void *)kernel, block_count, 256, arguments, 0, stream));
  if (status == cudaSuccess) status = drain(to);
  const cudaError_t freed = cudaFreeAsync(staging, stream);
  return status == cudaSuccess ? freed : status;
}

//@ narrowed: staged
template <class Narrow> __global__ void narrow_kernel_$format(Narrow *to, const float *from, size_t count) {
  const size_t index = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (index < count) to[index] = $from_float(from[index]);
}
template <class Fill>
cudaError_t narrowed_$format(void *narrow, size_t bytes, cudaStream_t stream, Fill fill) {
  const auto drain = [=](void *from) {
    return cudaMemcpyAsync(narrow, from, bytes / 4 * 2, cudaMemcpyDeviceToDevice, stream);
  };
  return staged(narrow_kernel_$format<$scalar>, narrow, bytes / 4, stream, fill, drain);
}

//@ widened: staged
template <class Narrow> __global__ void widen_kernel_$format(float *to, const Narrow *from, size_t count) {
  const size_t index = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (index < count) to[index] = $to_float(from[index]);
}
template <class Drain>
cudaError_t widened_$format(const void *narrow, size_t bytes, cudaStream_t stream, Drain drain) {
  const auto fill = [=](void *to) {
    return cudaMemcpyAsync(to, narrow, bytes / 4 * 2, cudaMemcpyDeviceToDevice, stream);
  };
  return staged(widen_kernel_$format<$scalar>, narrow, bytes / 4, stream, fill, drain);
}

//@ scan: convert_values report_upload report_download
// Looks for bad values among the floats of an asynchronous copy, at the time when the copy may touch them.
struct scan_$format {
  const void *host;
  size_t count;
  const char *name;
  bool is_upload;

  void inspect() const {
    const unsigned limit = is_upload ? infinity_bits : ~0u;
    char discarded[2 * 2048];
    unsigned largest = 0;
    for (size_t done = 0; done < count; done += 2048) {
      const size_t size = count - done < 2048 ? count - done : 2048;
      convert_values_$format<true>((char *)host + 4 * done, discarded, size, limit, largest);
    }
    is_upload ? report_upload_$format(name, largest) : report_download(name, largest);
  }
  static void CUDART_CB inspect_and_delete(void *pending) {
    ((scan_$format *)pending)->inspect();
    delete (scan_$format *)pending;
  }
  cudaError_t enqueue(cudaStream_t stream) const {
    cudaPointerAttributes memory = {};
    cudaError_t status = count ? cudaPointerGetAttributes(&memory, host) : cudaSuccess;
    if (status != cudaSuccess || !count) return status;
    if (memory.type == cudaMemoryTypeUnregistered) {  // Pageable memory may be freed as soon as we return.
      if (!is_upload) status = cudaStreamSynchronize(stream);
      if (status == cudaSuccess) inspect();
    } else {
      scan_$format *later = new scan_$format(*this);
      status = cudaLaunchHostFunc(stream, inspect_and_delete, later);
      if (status != cudaSuccess) delete later;
    }
    return status;
  }
};

//@ upload_async: narrowed scan
inline cudaError_t upload_async_$format(void *device, const void *host, size_t bytes, const char *name,
    cudaStream_t stream = 0) {
  const cudaError_t status = narrowed_$format(device, bytes, stream, [=](void *to) {
    return cudaMemcpyAsync(to, host, bytes / 4 * 4, cudaMemcpyHostToDevice, stream);
  });
  return status == cudaSuccess ? scan_$format{host, bytes / 4, name, true}.enqueue(stream) : status;
}

//@ download_async: widened scan
inline cudaError_t download_async_$format(void *host, const void *device, size_t bytes, const char *name,
    cudaStream_t stream = 0) {
  const cudaError_t status = widened_$format(device, bytes, stream, [=](void *from) {
    return cudaMemcpyAsync(host, from, bytes / 4 * 4, cudaMemcpyDeviceToHost, stream);
  });
  return status == cudaSuccess ? scan_$format{host, bytes / 4, name, false}.enqueue(stream) : status;
}

//@ narrow_copy: narrowed
inline cudaError_t narrow_copy_$format(void *narrow, const void *wide, size_t bytes,
    cudaStream_t stream = 0) {
  return narrowed_$format(narrow, bytes, stream, [=](void *to) {
    return cudaMemcpyAsync(to, wide, bytes / 4 * 4, cudaMemcpyDeviceToDevice, stream);
  });
}

//@ widen_copy: widened
inline cudaError_t widen_copy_$format(void *wide, const void *narrow, size_t bytes,
    cudaStream_t stream = 0) {
  return widened_$format(narrow, bytes, stream, [=](void *from) {
    return cudaMemcpyAsync(wide, from, bytes / 4 * 4, cudaMemcpyDeviceToDevice, stream);
  });
}

//@ to_symbol: widened
template <class Symbol>
cudaError_t to_symbol_$format(const Symbol &symbol, const void *narrow, size_t bytes, size_t offset,
    cudaStream_t stream = 0) {
  return widened_$format(narrow, bytes, stream, [&](void *from) {
    return cudaMemcpyToSymbolAsync(symbol, from, bytes / 4 * 4, offset, cudaMemcpyDeviceToDevice, stream);
  });
}

//@ from_symbol: narrowed
template <class Symbol>
cudaError_t from_symbol_$format(void *narrow, const Symbol &symbol, size_t bytes, size_t offset,
    cudaStream_t stream = 0) {
  return narrowed_$format(narrow, bytes, stream, [&](void *to) {
    return cudaMemcpyFromSymbolAsync(to, symbol, bytes / 4 * 4, offset, cudaMemcpyDeviceToDevice, stream);
  });
}

//@ narrow_bytes_of_doubles:
constexpr size_t narrow_bytes_of_doubles(size_t bytes) { return bytes / 8 * 2; }

//@ narrow_bytes_of_doubles_as_float:
constexpr size_t narrow_bytes_of_doubles_as_float(size_t bytes) { return bytes / 8 * 4; }

//@ send_as_floats: warn_once
template <class Send>
cudaError_t send_as_floats(const void *host, size_t count, const char *name, Send send) {
  if (!count || !host) return send(host);
  cudaError_t status = cudaStreamSynchronize(0);  // Earlier work may still be writing `host`.
  if (status != cudaSuccess) return status;
  float *rounded = new float[count];
  double largest = 0;  // Of those that are finite.
  for (size_t index = 0; index < count; ++index) {
    double value;
    memcpy(&value, (const char *)host + 8 * index, 8);
    rounded[index] = (float)value;
    const double magnitude = value < 0 ? -value : value;
    if (magnitude > largest && magnitude <= 1.7976931348623157e308) largest = magnitude;
  }
  if (largest >= 3.4028235677973366e38) warn_once(name, true, "has values that overflow float at upload");
  if (largest && largest < 1.1e-44) warn_once(name, true, "is lost to underflow in float at upload");
  status = send(rounded);
  delete[] rounded;
  return status;
}

//@ fetch_as_floats: report_download
// Fetches into the upper half of `host`, and widens from there.
template <class Fetch> cudaError_t fetch_as_floats(void *host, size_t count, const char *name, Fetch fetch) {
  char *upper_half = host ? (char *)host + 4 * count : nullptr;
  const cudaError_t status = fetch(upper_half);
  unsigned largest = 0;
  for (size_t index = 0; index < count && status == cudaSuccess; ++index) {
    union { float value; unsigned wide_bits; } one_float;
    memcpy(&one_float, upper_half + 4 * index, 4);
    const double widened = one_float.value;
    memcpy((char *)host + 8 * index, &widened, 8);
    if ((one_float.wide_bits & 0x7fffffff) > largest) largest = one_float.wide_bits & 0x7fffffff;
  }
  report_download(name, largest);
  return status;
}

//@ upload_of_doubles: send_as_floats upload
inline cudaError_t upload_of_doubles_$format(void *device, const void *host, size_t bytes, const char *name) {
  return send_as_floats(host, bytes / 8, name, [=](const void *from) {
    return upload_$format(device, from, bytes / 8 * 4, name);
  });
}

//@ download_of_doubles: fetch_as_floats download
inline cudaError_t download_of_doubles_$format(void *host, const void *device, size_t bytes,
    const char *name) {
  return fetch_as_floats(host, bytes / 8, name, [=](void *to) {
    return download_$format(to, device, bytes / 8 * 4, name);
  });
}

//@ upload_of_doubles_as_float: send_as_floats
inline cudaError_t upload_of_doubles_as_float(void *device, const void *host, size_t bytes,
    const char *name) {
  return send_as_floats(host, bytes / 8, name, [=](const void *from) {
    const cudaError_t status = cudaMemcpy(device, from, bytes / 8 * 4, cudaMemcpyHostToDevice);
    return status == cudaSuccess ? cudaStreamSynchronize(0) : status;  // As a copy from pinned memory waits.
  });
}

//@ download_of_doubles_as_float: fetch_as_floats
inline cudaError_t download_of_doubles_as_float(void *host, const void *device, size_t bytes,
    const char *name) {
  return fetch_as_floats(host, bytes / 8, name, [=](void *to) {
    return cudaMemcpy(to, device, bytes / 8 * 4, cudaMemcpyDeviceToHost);
  });
}

//@ set_attribute:
// Sets it for the original kernel, and then for each entry that stands in for it.
template <class Kernel, class... Entries>
cudaError_t set_attribute(Kernel *original, cudaFuncAttribute attribute, int value, Entries *...entries) {
  const void *kernels[] = {(const void *)original, (const void *)entries...};
  for (const void *kernel : kernels)
    if (const cudaError_t status = cudaFuncSetAttribute(kernel, attribute, value)) return status;
  return cudaSuccess;
}

//@ set_cache_config:
// Sets it for the original kernel, and then for each entry that stands in for it.
template <class Kernel, class... Entries>
cudaError_t set_cache_config(Kernel *original, cudaFuncCache preference, Entries *...entries) {
  const void *kernels[] = {(const void *)original, (const void *)entries...};
  for (const void *kernel : kernels)
    if (const cudaError_t status = cudaFuncSetCacheConfig(kernel, preference)) return status;
  return cudaSuccess;
}
