// Makes buffers narrow, and converts what is copied to, from and between them.
//
// A program fills a buffer before it says which kernel takes it, so the plan goes by order of creation. That
// is a guess until a launch bears it out, and nothing unproven may go back to the host. A buffer that the
// plan did not foresee is float until a converted kernel takes it.
#pragma once

namespace {

const cl_mem_flags host_limits = CL_MEM_HOST_NO_ACCESS | CL_MEM_HOST_READ_ONLY | CL_MEM_HOST_WRITE_ONLY;
const char *const in_pieces = "it is copied in pieces that are not whole floats";
std::atomic<long> buffers_made{0};

Buffer *adopt(cl_mem handle, long number, cl_mem_flags flags, size_t size) {
  Buffer *buffer = new Buffer;
  buffer->number = number;
  buffer->handle = handle;
  buffer->flags = flags;
  buffer->size = size;
  if (mode != plain) record("buffer %ld %zu", number, size);
  std::lock_guard<std::mutex> lock(tables);
  return buffers[handle] = buffer;
}

const Format *format_foreseen(long number) {
  for (const Foreseen &one : foreseen)
    if (one.first <= number && number <= one.last && (number - one.first) % one.step == 0) return &one.format;
  return nullptr;
}

// It has a queue of its own, since converting straight into the buffer saves a copy.
cl_int fill_new(cl_context context, cl_mem narrow, const Format &format, size_t size, const void *host) {
  size_t bytes = 0;
  cl_int status = next.clGetContextInfo(context, CL_CONTEXT_DEVICES, 0, nullptr, &bytes);
  std::vector<cl_device_id> devices(bytes / sizeof(cl_device_id) + 1);
  next.clGetContextInfo(context, CL_CONTEXT_DEVICES, bytes, devices.data(), nullptr);
  const cl_command_queue queue = next.clCreateCommandQueue(context, devices[0], 0, &status);
  if (status != CL_SUCCESS) return status;
  status = transfer(true, {queue}, narrow, format, 0, size, host);
  next.clReleaseCommandQueue(queue);
  return status;
}

cl_mem create_buffer_with(cl_context context, const cl_mem_properties *properties, cl_mem_flags flags,
    size_t size, void *host, cl_int *status) {
  const bool is_special = properties && *properties, is_copied = flags & CL_MEM_COPY_HOST_PTR;
  const char *why = flags & CL_MEM_USE_HOST_PTR ? "it is the host's own memory (CL_MEM_USE_HOST_PTR)"
      : is_special ? "it is made with properties"
      : size % 4 ? "its size is not a whole number of floats" : nullptr;
  const long number = ++buffers_made;
  const Format *format = why || is_given_up || is_copied != !!host ? nullptr : format_foreseen(number);
  if (format || mode >= recorded) flags &= ~host_limits;
  cl_mem_flags used = format ? flags & ~(cl_mem_flags)CL_MEM_COPY_HOST_PTR : flags;
  // What a new buffer happens to hold would count as a range, or as an error.
  void *zeros = mode >= recorded && !host && !is_copied && !why ? calloc(size, 1) : nullptr;
  if (zeros) used |= CL_MEM_COPY_HOST_PTR;
  void *first = zeros ? zeros : format ? nullptr : host;
  cl_mem handle;
  {
    Stopwatch stopwatch(nullptr);
    handle = is_special ? next.clCreateBufferWithProperties(context, properties, used, size, first, status)
                        : next.clCreateBuffer(context, used, format ? size / 2 : size, first, status);
    const bool is_converted = handle && format && host;
    if (const cl_int failure = is_converted ? fill_new(context, handle, *format, size, host) : CL_SUCCESS) {
      next.clReleaseMemObject(handle);
      handle = nullptr;
      if (status) *status = failure;
    }
  }
  free(zeros);
  if (!handle) return nullptr;
  Buffer *buffer = adopt(handle, number, flags, size);
  buffer->is_blank = !host;
  buffer->is_unproven = host;
  if (format) {
    buffer->format = *format;
    buffer->narrow = handle;
  }
  if (why) keep_float(buffer, why);
  if (host) record_upload(*buffer, host, size);
  return handle;
}

cl_mem create_buffer(cl_context context, cl_mem_flags flags, size_t size, void *host, cl_int *status) {
  return create_buffer_with(context, nullptr, flags, size, host, status);
}

cl_mem create_sub_buffer(cl_mem whole, cl_mem_flags flags, cl_buffer_create_type type, const void *region,
    cl_int *status) {
  Buffer *parent = buffer_of(whole);
  keep_float(parent, "it has a sub-buffer");
  const cl_mem handle = next.clCreateSubBuffer(whole, flags, type, region, status);
  if (!handle || !parent) return handle;
  flags |= parent->flags & (CL_MEM_USE_HOST_PTR | CL_MEM_READ_ONLY);
  Buffer *part = adopt(handle, ++buffers_made, flags, ((const cl_buffer_region *)region)->size);
  keep_float(part, "it is a sub-buffer");
  if (mode != plain) record("tie %ld %ld", parent->number, part->number);
  return handle;
}

cl_int retain_memory(cl_mem handle) {
  if (Buffer *buffer = buffer_of(handle)) {
    std::lock_guard<std::mutex> lock(tables);
    ++buffer->references;
  }
  return next.clRetainMemObject(handle);
}

cl_int release_memory(cl_mem handle) {
  if (Buffer *buffer = buffer_of(handle)) {
    std::unique_lock<std::mutex> lock(tables);
    if (--buffer->references == 0) {
      buffers.erase(handle);
      lock.unlock();
      if (buffer->narrow && buffer->narrow != handle) next.clReleaseMemObject(buffer->narrow);
      delete buffer;
    }
  }
  return next.clReleaseMemObject(handle);
}

cl_int memory_info(cl_mem handle, cl_mem_info name, size_t size, void *value, size_t *written) {
  const cl_int status = next.clGetMemObjectInfo(handle, name, size, value, written);
  const Buffer *buffer = status == CL_SUCCESS && value ? buffer_of(handle) : nullptr;
  if (buffer && name == CL_MEM_SIZE) memcpy(value, &buffer->size, sizeof buffer->size);
  if (buffer && buffer->narrow && name == CL_MEM_FLAGS) memcpy(value, &buffer->flags, sizeof buffer->flags);
  return status;
}

// An overflow in a narrowed buffer may reach the host only through a float one.
void watch(Buffer &buffer, const char *name) {
  buffer.format.name = name;
  buffer.is_watched = true;
}

bool can_hold(const Buffer *buffer, const Format &format) {
  if (!buffer) return false;
  if (buffer->narrow) return buffer->format.exponent == format.exponent;
  return !buffer->must_stay && !(buffer->flags & host_limits) && !is_given_up;
}

// Gives a float buffer a narrow one, which stands for it from now on.
cl_int narrow_late(Order order, Buffer &buffer, const Format &format) {
  static std::mutex narrowing;
  if (buffer.narrow) return CL_SUCCESS;
  std::lock_guard<std::mutex> lock(narrowing);
  if (buffer.narrow) return CL_SUCCESS;
  Stopwatch stopwatch(order.queue);
  order.event = nullptr;
  cl_context context = nullptr;
  cl_int status, sent = CL_SUCCESS;
  next.clGetMemObjectInfo(buffer.handle, CL_MEM_CONTEXT, sizeof context, &context, nullptr);
  const cl_mem narrow = next.clCreateBuffer(context, CL_MEM_READ_WRITE, buffer.size / 2, nullptr, &status);
  if (status != CL_SUCCESS) return status;
  if (!buffer.is_blank)
    status = with_mapped(order, buffer.handle, CL_MAP_READ, 0, buffer.size,
        [&](void *floats) { sent = transfer(true, {order.queue}, narrow, format, 0, buffer.size, floats); });
  if (status != CL_SUCCESS || sent != CL_SUCCESS) {
    next.clReleaseMemObject(narrow);
    return status != CL_SUCCESS ? status : sent;
  }
  buffer.format = format;
  buffer.narrow = narrow;
  return CL_SUCCESS;
}

cl_int write_buffer(cl_command_queue queue, cl_mem handle, cl_bool blocks, size_t offset, size_t size,
    const void *host, cl_uint count, const cl_event *list, cl_event *event) {
  Buffer *buffer = buffer_of(handle);
  if ((offset | size) % 4) keep_float(buffer, in_pieces);
  cl_int status;
  {
    Stopwatch stopwatch(queue);
    status = buffer && buffer->narrow && size
        ? transfer(true, {queue, count, list, event}, buffer->narrow, buffer->format, offset, size, host)
        : next.clEnqueueWriteBuffer(queue, handle, blocks, offset, size, host, count, list, event);
  }
  if (!buffer || status != CL_SUCCESS) return status;
  buffer->is_blank = false;
  buffer->is_unproven = true;
  record_upload(*buffer, host, size);
  return status;
}

cl_int read_buffer(cl_command_queue queue, cl_mem handle, cl_bool blocks, size_t offset, size_t size,
    void *host, cl_uint count, const cl_event *list, cl_event *event) {
  Buffer *buffer = buffer_of(handle);
  if ((offset | size) % 4) keep_float(buffer, in_pieces);
  if (buffer && buffer->is_unproven)
    keep_float(buffer, "what the host puts in it is read back before a kernel takes it");
  cl_int status;
  {
    Stopwatch stopwatch(queue);
    if (buffer && buffer->narrow && size) {
      status = transfer(false, {queue, count, list, event}, buffer->narrow, buffer->format, offset, size,
          host);
    } else {
      status = next.clEnqueueReadBuffer(queue, handle, blocks, offset, size, host, count, list, event);
      if (buffer && buffer->is_watched && blocks && status == CL_SUCCESS && has_non_finite(host, size / 4))
        halfconv_report_download(buffer->format.name, halfconv_infinity_bits);
    }
  }
  if (!buffer || status != CL_SUCCESS) return status;
  if (is_at_least(profiled)) record("download %ld %zu", buffer->number, size);
  record_result(*buffer, host, size);
  return status;
}

cl_int fill_buffer(cl_command_queue queue, cl_mem handle, const void *pattern, size_t length, size_t offset,
    size_t size, cl_uint count, const cl_event *list, cl_event *event) {
  Buffer *buffer = buffer_of(handle);
  char wide[128], narrow[64];
  if (!buffer || !pattern || !length || length > sizeof wide || length & (length - 1))
    return next.clEnqueueFillBuffer(queue, handle, pattern, length, offset, size, count, list, event);
  if ((offset | size) % 4) keep_float(buffer, in_pieces);
  const size_t whole = std::max<size_t>(length, 4);
  for (size_t at = 0; at < whole; ++at) {
    wide[at] = ((const char *)pattern)[at % length];
    if (wide[at]) buffer->is_unproven = true;  // Zeros are the same in every type.
  }
  buffer->is_blank = false;
  if (is_at_least(profiled)) record_range(*buffer, wide, whole);
  Stopwatch stopwatch(queue);
  if (!buffer->narrow)
    return next.clEnqueueFillBuffer(queue, handle, pattern, length, offset, size, count, list, event);
  convert(true, wide, narrow, whole / 4, buffer->format);
  return next.clEnqueueFillBuffer(queue, buffer->narrow, narrow, whole / 2, offset / 2, size / 2, count, list,
      event);
}

cl_int copy_buffer(cl_command_queue queue, cl_mem from, cl_mem to, size_t from_offset, size_t to_offset,
    size_t size, cl_uint count, const cl_event *list, cl_event *event) {
  Buffer *source = buffer_of(from), *target = buffer_of(to);
  for (Buffer *one : {source, target}) {
    if ((from_offset | to_offset | size) % 4) keep_float(one, in_pieces);
    if (!source || !target) keep_float(one, "it is copied to or from memory that halfconv does not follow");
  }
  if (source && !target && mode != plain) record("escapes %ld", source->number);
  if (source && target) {
    if (mode != plain) record("tie %ld %ld", source->number, target->number);
    if (const Buffer *narrowed = source->narrow ? source : target->narrow ? target : nullptr) {
      for (Buffer *one : {source, target}) {
        if (!can_hold(one, narrowed->format))
          stop(*narrowed, "it is copied to or from one that is stored otherwise");
        if (!one->narrow && !one->is_blank) one->is_unproven = true;
        if (const cl_int failure = narrow_late({queue, count, list}, *one, narrowed->format)) return failure;
      }
      from = source->narrow;
      to = target->narrow;
      for (size_t *bytes : {&from_offset, &to_offset, &size}) *bytes /= 2;
    }
    if (source->is_watched && !target->is_watched) watch(*target, source->format.name);
    target->is_blank = false;
    if (source->is_unproven) target->is_unproven = true;
  }
  Stopwatch stopwatch(queue);
  return next.clEnqueueCopyBuffer(queue, from, to, from_offset, to_offset, size, count, list, event);
}

}  // namespace
