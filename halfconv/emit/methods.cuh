// The copies that a plan of `halfconv tune` may ask for, in sections as in transfers.cuh. Each stores, or
// sends, the values over 2 to the power `exponent`.

//@ power_of_two:
inline float power_of_two(int exponent) {
  const unsigned bits = unsigned(127 + exponent) << 23;
  float power;
  memcpy(&power, &bits, sizeof power);
  return power;
}

//@ multiply_floats: power_of_two
#if defined(__GNUC__) && !defined(__clang__)
__attribute__((__optimize__("O3")))
#endif
inline void multiply_floats(char *__restrict to, const char *__restrict from, size_t count, float factor) {
  for (size_t index = 0; index < count; ++index) {
    float value;
    memcpy(&value, from + 4 * index, 4);
    value *= factor;
    memcpy(to + 4 * index, &value, 4);
  }
}

//@ convert_scaled: convert_values multiply_floats warn_once
// `largest` is of what is stored.
template <bool Narrowing>
void convert_scaled_$format(char *wide, char *narrow, size_t count, int exponent, unsigned &largest) {
  const unsigned limit = Narrowing ? infinity_bits : ~0u;
  if (!exponent) return convert_values_$format<Narrowing>(wide, narrow, count, limit, largest);
  char scaled[4 * 2048];
  for (size_t done = 0; done < count; done += 2048) {
    const size_t size = count - done < 2048 ? count - done : 2048;
    if (Narrowing) multiply_floats(scaled, wide + 4 * done, size, power_of_two(-exponent));
    convert_values_$format<Narrowing>(scaled, narrow + 2 * done, size, limit, largest);
    if (!Narrowing) multiply_floats(wide + 4 * done, scaled, size, power_of_two(exponent));
  }
}

//@ convert_in_threads: convert_scaled
template <bool Narrowing> struct share_$format {
  char *wide, *narrow;
  size_t count;
  int exponent;
  unsigned largest;
  static void *convert(void *own) {
    share_$format &share = *(share_$format *)own;
    convert_scaled_$format<Narrowing>(share.wide, share.narrow, share.count, share.exponent, share.largest);
    return nullptr;
  }
};
template <bool Narrowing>
void convert_in_threads_$format(char *wide, char *narrow, size_t count, int exponent, unsigned &largest) {
  enum { parts = 4 };
  share_$format<Narrowing> shares[parts];
  pthread_t threads[parts];
  bool started[parts];
  for (size_t part = 0; part < parts; ++part) {
    const size_t first = count * part / parts, end = count * (part + 1) / parts;
    shares[part] = {wide + 4 * first, narrow + 2 * first, end - first, exponent, 0};
    started[part] = part && !pthread_create(&threads[part], nullptr, shares[0].convert, &shares[part]);
  }
  for (size_t part = 0; part < parts; ++part) {
    started[part] ? (void)pthread_join(threads[part], nullptr) : (void)shares[0].convert(&shares[part]);
    if (shares[part].largest > largest) largest = shares[part].largest;
  }
}

//@ upload_converted: check_range report_upload
template <class Convert>
cudaError_t upload_converted_$format(void *device, const void *host, size_t count, const char *name,
    int exponent, size_t most, Convert convert) {
  if (!count || !host) return cudaMemcpy(device, host, 2 * count, cudaMemcpyHostToDevice);
  cudaError_t status = check_range(device, 2 * count);
  if (status == cudaSuccess) status = cudaStreamSynchronize(0);  // Earlier work may still be writing `host`.
  const size_t piece = count < most ? count : most;
  char *staging = new char[2 * piece];
  unsigned largest = 0;
  for (size_t done = 0; done < count && status == cudaSuccess; done += piece) {
    const size_t size = count - done < piece ? count - done : piece;
    convert((char *)host + 4 * done, staging, size, exponent, largest);
    status = cudaMemcpy((char *)device + 2 * done, staging, 2 * size, cudaMemcpyHostToDevice);
  }
  delete[] staging;
  if (status != cudaSuccess) return status;
  report_upload_$format(name, largest);
  return cudaStreamSynchronize(0);
}

//@ download_converted: report_download
template <class Convert>
cudaError_t download_converted(void *host, const void *device, size_t count, const char *name, int exponent,
    size_t most, Convert convert) {
  if (!count || !host) return cudaMemcpy(host, device, 2 * count, cudaMemcpyDeviceToHost);
  const size_t piece = count < most ? count : most;
  char *staging = new char[2 * piece];
  cudaError_t status = cudaSuccess;
  unsigned largest = 0;
  for (size_t done = 0; done < count && status == cudaSuccess; done += piece) {
    const size_t size = count - done < piece ? count - done : piece;
    status = cudaMemcpy(staging, (const char *)device + 2 * done, 2 * size, cudaMemcpyDeviceToHost);
    if (status == cudaSuccess) convert((char *)host + 4 * done, staging, size, exponent, largest);
  }
  delete[] staging;
  report_download(name, largest);
  return status;
}

//@ upload_by_loop: upload_converted convert_scaled
inline cudaError_t upload_by_loop_$format(void *device, const void *host, size_t bytes, const char *name,
    int exponent) {
  return upload_converted_$format(device, host, bytes / 4, name, exponent, 1000000,
      convert_scaled_$format<true>);
}

//@ download_by_loop: download_converted convert_scaled
inline cudaError_t download_by_loop_$format(void *host, const void *device, size_t bytes, const char *name,
    int exponent) {
  return download_converted(host, device, bytes / 4, name, exponent, 1000000, convert_scaled_$format<false>);
}

//@ upload_by_threads: upload_converted convert_in_threads
inline cudaError_t upload_by_threads_$format(void *device, const void *host, size_t bytes, const char *name,
    int exponent) {
  return upload_converted_$format(device, host, bytes / 4, name, exponent, 6000000,
      convert_in_threads_$format<true>);
}

//@ download_by_threads: download_converted convert_in_threads
inline cudaError_t download_by_threads_$format(void *host, const void *device, size_t bytes,
    const char *name, int exponent) {
  return download_converted(host, device, bytes / 4, name, exponent, 6000000,
      convert_in_threads_$format<false>);
}

//@ pipelined: check_range reported convert_scaled
// One piece is converted while another crosses the bus, from or to pinned memory.
template <bool Uploading>
cudaError_t pipelined_$format(char *device, char *host, size_t count, int exponent, unsigned &largest) {
  const size_t piece = 500000, pieces = (count + piece - 1) / piece;
  char *pinned = nullptr;
  cudaError_t status = check_range(device, 2 * count);
  if (status == cudaSuccess) status = cudaStreamSynchronize(0);
  if (status == cudaSuccess) status = reported(cudaMallocHost((void **)&pinned, 4 * piece));
  if (status != cudaSuccess) return status;
  const auto size = [=](size_t at) { return at + 1 < pieces ? piece : count - at * piece; };
  const auto slot = [=](size_t at) { return pinned + at % 2 * 2 * piece; };
  for (size_t step = 0; step <= pieces && status == cudaSuccess; ++step) {
    const size_t sent = step - Uploading, converted = step - !Uploading;  // Before the first, each wraps.
    if (sent < pieces) {
      char *there = device + 2 * sent * piece;
      status = Uploading ? cudaMemcpyAsync(there, slot(sent), 2 * size(sent), cudaMemcpyHostToDevice, 0)
                         : cudaMemcpyAsync(slot(sent), there, 2 * size(sent), cudaMemcpyDeviceToHost, 0);
    }
    if (converted < pieces)
      convert_scaled_$format<Uploading>(host + 4 * converted * piece, slot(converted), size(converted),
          exponent, largest);
    if (status == cudaSuccess) status = cudaStreamSynchronize(0);
  }
  const cudaError_t freed = cudaFreeHost(pinned);
  return status == cudaSuccess ? freed : status;
}

//@ upload_by_pipeline: pipelined report_upload
inline cudaError_t upload_by_pipeline_$format(void *device, const void *host, size_t bytes, const char *name,
    int exponent) {
  if (bytes < 4 || !host) return cudaMemcpy(device, host, bytes / 4 * 2, cudaMemcpyHostToDevice);
  unsigned largest = 0;
  const cudaError_t status = pipelined_$format<true>((char *)device, (char *)host, bytes / 4, exponent, largest);
  report_upload_$format(name, largest);
  return status;
}

//@ download_by_pipeline: pipelined report_download
inline cudaError_t download_by_pipeline_$format(void *host, const void *device, size_t bytes,
    const char *name, int exponent) {
  if (bytes < 4 || !host) return cudaMemcpy(host, device, bytes / 4 * 2, cudaMemcpyDeviceToHost);
  unsigned largest = 0;
  const cudaError_t status = pipelined_$format<false>((char *)device, (char *)host, bytes / 4, exponent, largest);
  report_download(name, largest);
  return status;
}

//@ rescale: power_of_two reported warn_once
// Converts either way on the device, and finds the largest stored magnitude whose bits are below `limit`.
template <class To, class From>
__global__ void rescale_kernel_$format(To *to, const From *from, size_t count, float factor, unsigned limit,
    unsigned *largest) {
  const size_t index = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
  if (index >= count) return;
  const bool narrowing = sizeof(To) == 2;
  const float given = narrowing ? ((const float *)from)[index] : $to_float(((const $scalar *)from)[index]);
  if (narrowing) (($scalar *)to)[index] = $from_float(given * factor);
  else ((float *)to)[index] = given * factor;
  const unsigned bits = __float_as_uint(narrowing ? given * factor : given) & 0x7fffffff;
  if (bits < limit && bits > *largest) atomicMax(largest, bits);
}
template <class To, class From>
cudaError_t rescale_$format(To *to, const From *from, size_t count, int exponent, unsigned *on_device,
    unsigned &largest) {
  float factor = power_of_two(sizeof(To) == 2 ? -exponent : exponent);
  unsigned limit = sizeof(To) == 2 ? infinity_bits : ~0u;
  void *arguments[] = {&to, &from, &count, &factor, &limit, &on_device};
  cudaError_t status = cudaMemsetAsync(on_device, 0, sizeof largest, 0);
  const void *kernel = (const void *)rescale_kernel_$format<To, From>;
  if (status == cudaSuccess) status = cudaLaunchKernel(kernel, unsigned((count + 255) / 256), 256, arguments, 0, 0);
  if (status == cudaSuccess) status = cudaMemcpy(&largest, on_device, sizeof largest, cudaMemcpyDeviceToHost);
  return reported(status);
}

//@ with_temporaries: check_range reported
// Calls `steps` with an array and a word on the device, once `size` bytes from `device` are known to exist.
template <class Element, class Steps>
cudaError_t with_temporaries(const void *device, size_t size, size_t count, Steps steps) {
  if (!count) return cudaSuccess;
  void *array = nullptr, *word = nullptr;
  cudaError_t status = check_range(device, size);
  if (status == cudaSuccess) status = reported(cudaMallocAsync(&array, count * sizeof(Element), 0));
  if (status == cudaSuccess) status = reported(cudaMallocAsync(&word, sizeof(unsigned), 0));
  if (status == cudaSuccess) status = steps((Element *)array, (unsigned *)word);
  if (array) cudaFreeAsync(array, 0);
  if (word) cudaFreeAsync(word, 0);
  return status;
}

//@ upload_by_kernel: rescale with_temporaries report_upload
inline cudaError_t upload_by_kernel_$format(void *device, const void *host, size_t bytes, const char *name,
    int exponent) {
  return with_temporaries<float>(device, bytes / 4 * 2, bytes / 4, [=](float *floats, unsigned *word) {
    unsigned largest = 0;
    cudaError_t status = cudaMemcpy(floats, host, bytes / 4 * 4, cudaMemcpyHostToDevice);
    if (status == cudaSuccess) status = rescale_$format(($scalar *)device, floats, bytes / 4, exponent, word, largest);
    report_upload_$format(name, largest);
    return status;
  });
}

//@ download_by_kernel: rescale with_temporaries report_download
inline cudaError_t download_by_kernel_$format(void *host, const void *device, size_t bytes, const char *name,
    int exponent) {
  return with_temporaries<float>(device, bytes / 4 * 2, bytes / 4, [=](float *floats, unsigned *word) {
    unsigned largest = 0;
    cudaError_t status = rescale_$format(floats, (const $scalar *)device, bytes / 4, exponent, word, largest);
    report_download(name, largest);
    return status == cudaSuccess ? cudaMemcpy(host, floats, bytes / 4 * 4, cudaMemcpyDeviceToHost) : status;
  });
}

//@ upload_by_wire: rescale with_temporaries upload_by_loop
// The device's buffer holds floats, which are narrow only on the bus.
inline cudaError_t upload_by_wire_$format(void *device, const void *host, size_t bytes, const char *name,
    int exponent) {
  return with_temporaries<$scalar>(device, bytes / 4 * 4, bytes / 4, [=]($scalar *narrow, unsigned *word) {
    unsigned largest = 0;
    const cudaError_t status = upload_by_loop_$format(narrow, host, bytes, name, exponent);
    return status != cudaSuccess ? status : rescale_$format((float *)device, narrow, bytes / 4, exponent, word, largest);
  });
}

//@ download_by_wire: rescale with_temporaries download_by_loop
inline cudaError_t download_by_wire_$format(void *host, const void *device, size_t bytes, const char *name,
    int exponent) {
  return with_temporaries<$scalar>(device, bytes / 4 * 4, bytes / 4, [=]($scalar *narrow, unsigned *word) {
    unsigned largest = 0;
    const cudaError_t status = rescale_$format(narrow, (const float *)device, bytes / 4, exponent, word, largest);
    return status != cudaSuccess ? status : download_by_loop_$format(host, narrow, bytes, name, exponent);
  });
}
