// What the header for an OpenCL host is made of, in sections as in transfers.cuh. All is both C99 and C++.
// It takes convert_vectors, report_upload and report_download from that file.

//@ dim3:
typedef struct { long long x, y, z; } halfconv_dim3;

//@ argument:
typedef struct { size_t size; const void *value; } halfconv_argument;

//@ call: argument
typedef struct {
  cl_command_queue queue;
  cl_program program;
  const halfconv_argument *arguments;
  cl_uint event_count;
  const cl_event *wait_list;
  cl_event *event;
} halfconv_call;

//@ prepare: call
// Each launch has a kernel object of its own, so that threads may launch at once.
static inline cl_int halfconv_prepare(const halfconv_call *call, const char *entry, cl_uint argument_count,
    cl_kernel *kernel) {
  cl_int status;
  *kernel = clCreateKernel(call->program, entry, &status);
  for (cl_uint index = 0; index < argument_count && status == CL_SUCCESS; ++index)
    status = clSetKernelArg(*kernel, index, call->arguments[index].size, call->arguments[index].value);
  return status;
}

//@ enqueue: prepare
static inline cl_int halfconv_enqueue(const halfconv_call *call, const char *entry, cl_uint argument_count,
    cl_uint work_dim, const size_t *offset, const size_t *global_size, const size_t *local_size) {
  cl_kernel kernel;
  cl_int status = halfconv_prepare(call, entry, argument_count, &kernel);
  if (status == CL_SUCCESS)
    status = clEnqueueNDRangeKernel(call->queue, kernel, work_dim, offset, global_size, local_size,
        call->event_count, call->wait_list, call->event);
  if (kernel) clReleaseKernel(kernel);
  return status;
}

//@ device_of:
static inline cl_device_id halfconv_device_of(cl_command_queue queue) {
  cl_device_id device = NULL;
  clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof device, &device, NULL);
  return device;
}

//@ try_packed: dim3 prepare device_of
// Whether it was enqueued. A packed entry may need more registers or local memory than the device has.
static inline bool halfconv_try_packed(const halfconv_call *call, const char *entry, cl_uint argument_count,
    cl_uint work_dim, halfconv_dim3 grid, halfconv_dim3 block) {
  const size_t local_size[] = {(size_t)block.x, (size_t)block.y, (size_t)block.z};
  const size_t global_size[] = {
      (size_t)(grid.x * block.x), (size_t)(grid.y * block.y), (size_t)(grid.z * block.z)};
  const cl_device_id device = halfconv_device_of(call->queue);
  size_t most_items = 0;
  cl_ulong needed = 0, available = 0;
  cl_kernel kernel;
  if (halfconv_prepare(call, entry, argument_count, &kernel) == CL_SUCCESS) {
    clGetKernelWorkGroupInfo(kernel, device, CL_KERNEL_WORK_GROUP_SIZE, sizeof most_items, &most_items, NULL);
    clGetKernelWorkGroupInfo(kernel, device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof needed, &needed, NULL);
    clGetDeviceInfo(device, CL_DEVICE_LOCAL_MEM_SIZE, sizeof available, &available, NULL);
  }
  const bool fits = local_size[0] * local_size[1] * local_size[2] <= most_items && needed <= available;
  const bool is_enqueued = fits &&
      clEnqueueNDRangeKernel(call->queue, kernel, work_dim, NULL, global_size, local_size, call->event_count,
          call->wait_list, call->event) == CL_SUCCESS;
  if (kernel) clReleaseKernel(kernel);
  return is_enqueued;
}

//@ split: dim3
// Whether the launch is of whole work-groups with no offset. Where the host leaves their size open and
// `multiple` is not zero, takes the largest up to 256 that divides the launch, and is a multiple along x.
static inline bool halfconv_split(cl_uint work_dim, const size_t *offset, const size_t *global_size,
    const size_t *local_size, size_t multiple, halfconv_dim3 *grid, halfconv_dim3 *block) {
  size_t counts[] = {1, 1, 1}, sizes[] = {1, 1, 1}, room = 256;
  if (work_dim < 1 || work_dim > 3 || !global_size || !(local_size || multiple)) return false;
  for (cl_uint axis = 0; axis < work_dim; ++axis) {
    if (local_size) {
      sizes[axis] = local_size[axis];
    } else {
      const size_t step = axis ? 1 : multiple;
      sizes[axis] = room / step * step;
      while (sizes[axis] && global_size[axis] % sizes[axis]) sizes[axis] -= step;
    }
    if (!sizes[axis] || !global_size[axis] || global_size[axis] % sizes[axis]) return false;
    if (offset && offset[axis]) return false;
    counts[axis] = global_size[axis] / sizes[axis];
    room /= sizes[axis];
  }
  const halfconv_dim3 groups = {(long long)counts[0], (long long)counts[1], (long long)counts[2]};
  const halfconv_dim3 group = {(long long)sizes[0], (long long)sizes[1], (long long)sizes[2]};
  *grid = groups;
  *block = group;
  return true;
}

//@ range_of:
// Bytes of the buffer `whole`, which is aligned; or of the host's memory, if that is NULL.
typedef struct { cl_mem whole; long long first, end; } halfconv_range;
static inline halfconv_range halfconv_range_of(cl_mem buffer, int size, long long first, long long end) {
  cl_mem_flags flags = 0;
  cl_mem parent = NULL;
  size_t origin = 0;
  void *host = NULL;
  if (buffer) {
    clGetMemObjectInfo(buffer, CL_MEM_ASSOCIATED_MEMOBJECT, sizeof parent, &parent, NULL);
    clGetMemObjectInfo(buffer, CL_MEM_OFFSET, sizeof origin, &origin, NULL);
    if (parent) buffer = parent;
    clGetMemObjectInfo(buffer, CL_MEM_FLAGS, sizeof flags, &flags, NULL);
  }
  if (flags & CL_MEM_USE_HOST_PTR) clGetMemObjectInfo(buffer, CL_MEM_HOST_PTR, sizeof host, &host, NULL);
  const long long start = (long long)((size_t)host + origin);
  const halfconv_range range = {host ? NULL : buffer, start + size * first, start + size * end};
  return range;
}

//@ aligned: range_of
static inline bool halfconv_aligned(cl_mem buffer, int bytes) {
  return halfconv_range_of(buffer, 1, 0, 0).first % bytes == 0;
}

//@ apart: range_of
static inline bool halfconv_apart(halfconv_range one, halfconv_range other) {
  return one.whole != other.whole || one.end <= other.first || other.end <= one.first;
}

//@ size_of:
static inline long long halfconv_size_of(cl_mem buffer) {
  size_t size = 0;
  if (buffer) clGetMemObjectInfo(buffer, CL_MEM_SIZE, sizeof size, &size, NULL);
  return (long long)size;
}

//@ are_separate: apart size_of
static inline bool halfconv_are_separate(cl_mem one, cl_mem other) {
  return halfconv_apart(halfconv_range_of(one, 1, 0, halfconv_size_of(one)),
                        halfconv_range_of(other, 1, 0, halfconv_size_of(other)));
}

//@ fits:
// Whether rounding to half costs no more than the last digit.
static inline bool halfconv_fits(double value) {
  const double magnitude = value < 0 ? -value : value;
  return value == 0 || (magnitude >= 6.103515625e-5 && magnitude <= 65504.0);
}

//@ mem:
// A buffer that holds $format. It is not a cl_mem, so that neither can be passed for the other.
typedef struct {
  cl_mem mem;
  const char *name;  // For warnings.
} halfconv_${format}_mem;

//@ warn_once:
enum { halfconv_infinity_bits = 0x7f800000 };
static inline void halfconv_warn_once(const char *name, bool is_upload, const char *problem) {
  static volatile unsigned given[64];  // Hashes. Threads that race here can only repeat a warning.
  unsigned hash = is_upload, slot = 0;
  if (!name) name = "a buffer";
  for (const char *letter = name; *letter; ++letter) hash = (hash + (unsigned char)*letter) * 16777619u;
  hash = hash * 2 + 1;
  while (slot < 63 && given[slot] && given[slot] != hash) ++slot;
  if (given[slot] == hash) return;
  given[slot] = hash;
  fprintf(stderr, "halfconv: warning: '%s' %s\n", name, problem);
}

//@ convert_values: convert_vectors
// Both take and give bits. A tie rounds to even.
static inline cl_ushort halfconv_narrow_$format(cl_uint bits) {
@half   const cl_uint sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
@half   if (magnitude > 0x7f800000) return (cl_ushort)(sign | 0x7e00 | (magnitude >> 13 & 0x3ff));
@half   if (magnitude >= 0x477ff000) return (cl_ushort)(sign | 0x7c00);
@half   if (magnitude <= 0x33000000) return (cl_ushort)sign;
@half   const bool is_normal = magnitude >= 0x38800000;
@half   const cl_uint digits = is_normal ? magnitude - 0x38000000 : (magnitude & 0x7fffff) | 0x800000;
@half   const cl_uint dropped = is_normal ? 13 : 126 - (magnitude >> 23);
@half   return (cl_ushort)(sign | (digits + (1u << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped);
@bfloat16   if ((bits & 0x7fffffff) > 0x7f800000) return 0xffff;
@bfloat16   return (cl_ushort)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
static inline cl_uint halfconv_widen_$format(cl_uint bits) {
@half   const cl_uint sign = (bits & 0x8000) << 16, magnitude = bits & 0x7fff;
@half   if (magnitude >= 0x7c00) return sign | (magnitude > 0x7c00 ? 0x7fc00000 : 0x7f800000) | magnitude << 13;
@half   if (magnitude >= 0x400) return sign | ((magnitude << 13) + 0x38000000);
@half   const float subnormal = (float)magnitude / 16777216;
@half   memcpy(&bits, &subnormal, 4);
@half   return sign | bits;
@bfloat16   return bits << 16;
}
// Gives the bits of the largest magnitude: among finite values if it narrows, and otherwise among all.
static inline unsigned halfconv_convert_$format(bool narrowing, char *wide, char *narrow, size_t count) {
  const unsigned limit = narrowing ? 0x7f800000 : ~0u;
  unsigned largest = 0;
  size_t done = 0;
#ifdef HALFCONV_PICK
  if (HALFCONV_PICK(__builtin_cpu_supports("avx2"), true))  // Whatever has AVX2 has F16C.
    done = halfconv_convert_vectors_$format(narrowing, wide, narrow, count, limit, &largest);
#endif
  for (; done < count; ++done) {
    cl_uint wide_bits;
    cl_ushort narrow_bits;
    if (narrowing) {
      memcpy(&wide_bits, wide + 4 * done, 4);
      narrow_bits = halfconv_narrow_$format(wide_bits);
      memcpy(narrow + 2 * done, &narrow_bits, 2);
    } else {
      memcpy(&narrow_bits, narrow + 2 * done, 2);
      wide_bits = halfconv_widen_$format(narrow_bits);
      memcpy(wide + 4 * done, &wide_bits, 4);
    }
    wide_bits &= 0x7fffffff;
    if (wide_bits < limit && wide_bits > largest) largest = wide_bits;
  }
  return largest;
}

//@ of_floats: convert_values report_upload report_download
static inline void halfconv_pack_$format(char *narrow, const float *host, size_t count, const char *name) {
  halfconv_report_upload_$format(name, halfconv_convert_$format(true, (char *)(size_t)host, narrow, count));
}
static inline void halfconv_unpack_$format(float *host, char *narrow, size_t count, const char *name) {
  halfconv_report_download(name, halfconv_convert_$format(false, (char *)host, narrow, count));
}

//@ of_doubles: convert_values report_upload report_download
// A double is rounded to float first.
static inline void halfconv_pack_${format}_of_doubles(char *narrow, const double *host, size_t count,
    const char *name) {
  double largest = 0;  // Of those that are finite.
  float piece[1024];
  for (size_t done = 0; done < count; done += 1024) {
    const size_t size = count - done < 1024 ? count - done : 1024;
    for (size_t index = 0; index < size; ++index) {
      const double value = host[done + index], magnitude = value < 0 ? -value : value;
      if (magnitude > largest && magnitude <= 1.7976931348623157e308) largest = magnitude;
      piece[index] = (float)value;
    }
    halfconv_convert_$format(true, (char *)piece, narrow + $size * done, size);
  }
  unsigned bits;
  piece[0] = (float)largest;
  memcpy(&bits, piece, 4);
  halfconv_report_upload_$format(name, largest > 0 && !bits ? 1 : bits);
}
static inline void halfconv_unpack_${format}_of_doubles(double *host, char *narrow, size_t count,
    const char *name) {
  float piece[1024];
  for (size_t done = 0; done < count; done += 1024) {
    const size_t size = count - done < 1024 ? count - done : 1024;
    halfconv_report_download(name, halfconv_convert_$format(false, (char *)piece, narrow + $size * done, size));
    for (size_t index = 0; index < size; ++index) host[done + index] = piece[index];
  }
}

//@ copy_values: warn_once
// What convert_values and report_upload are to the other formats.
static inline unsigned halfconv_convert_float(bool narrowing, char *wide, char *narrow, size_t count) {
  unsigned largest = 0;
  memcpy(narrowing ? narrow : wide, narrowing ? wide : narrow, 4 * count);
  for (size_t done = 0; done < count && !narrowing; ++done) {
    cl_uint bits;
    memcpy(&bits, wide + 4 * done, 4);
    if ((bits & 0x7fffffff) > largest) largest = bits & 0x7fffffff;
  }
  return largest;
}
static inline void halfconv_report_upload_float(const char *name, unsigned largest) {
  if (largest >= 0x7f800000) halfconv_warn_once(name, true, "has values that overflow float at upload");
  if (largest && largest < 8) halfconv_warn_once(name, true, "is lost to underflow in float at upload");
}

//@ unmap:
static inline cl_int halfconv_unmap(cl_command_queue queue, cl_mem buffer, void *mapped, cl_event *event) {
  cl_event done;
  cl_int status = clEnqueueUnmapMemObject(queue, buffer, mapped, 0, NULL, &done);
  if (status != CL_SUCCESS) return status;
  status = clWaitForEvents(1, &done);
  if (status == CL_SUCCESS && event) *event = done;
  else clReleaseEvent(done);
  return status;
}

//@ transfers: mem unmap
// These stand for clCreateBuffer, and for a blocking clEnqueueWriteBuffer and clEnqueueReadBuffer. Offsets
// and sizes are the original's, in bytes of ${wide}s. CL_MEM_USE_HOST_PTR cannot be had, and is an error.
static inline halfconv_${format}_mem halfconv_create_$format$of(cl_context context, cl_mem_flags flags,
    size_t bytes, const $wide *host, const char *name, cl_int *status) {
  const size_t count = bytes / sizeof *host;
  halfconv_${format}_mem buffer = {NULL, name};
  if (flags & CL_MEM_USE_HOST_PTR) {
    if (status) *status = CL_INVALID_VALUE;
    return buffer;
  }
  char *staging = host && count ? (char *)malloc($size * count) : NULL;
  if (host && count && !staging) {
    if (status) *status = CL_OUT_OF_HOST_MEMORY;
    return buffer;
  }
  if (staging) halfconv_pack_$format$of(staging, host, count, name);
  buffer.mem = clCreateBuffer(context, flags, $size * count, staging, status);
  free(staging);
  return buffer;
}
static inline cl_int halfconv_write_$format$of(cl_command_queue queue, halfconv_${format}_mem buffer,
    size_t offset, size_t bytes, const $wide *host, cl_uint event_count, const cl_event *wait_list,
    cl_event *event) {
#ifdef CL_MAP_WRITE_INVALIDATE_REGION
  const cl_map_flags flags = CL_MAP_WRITE_INVALIDATE_REGION;
#else
  const cl_map_flags flags = CL_MAP_WRITE;
#endif
  cl_int status;
  if (!host || offset % sizeof *host || bytes % sizeof *host) return CL_INVALID_VALUE;
  void *mapped = clEnqueueMapBuffer(queue, buffer.mem, CL_TRUE, flags, offset / sizeof *host * $size,
      bytes / sizeof *host * $size, event_count, wait_list, NULL, &status);
  if (status != CL_SUCCESS) return status;
  halfconv_pack_$format$of((char *)mapped, host, bytes / sizeof *host, buffer.name);
  return halfconv_unmap(queue, buffer.mem, mapped, event);
}
static inline cl_int halfconv_read_$format$of(cl_command_queue queue, halfconv_${format}_mem buffer,
    size_t offset, size_t bytes, $wide *host, cl_uint event_count, const cl_event *wait_list,
    cl_event *event) {
  cl_int status;
  if (!host || offset % sizeof *host || bytes % sizeof *host) return CL_INVALID_VALUE;
  void *mapped = clEnqueueMapBuffer(queue, buffer.mem, CL_TRUE, CL_MAP_READ, offset / sizeof *host * $size,
      bytes / sizeof *host * $size, event_count, wait_list, NULL, &status);
  if (status != CL_SUCCESS) return status;
  halfconv_unpack_$format$of(host, (char *)mapped, bytes / sizeof *host, buffer.name);
  return halfconv_unmap(queue, buffer.mem, mapped, event);
}
