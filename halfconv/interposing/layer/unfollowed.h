// The calls that only a float buffer can take. What they bring back still counts as a result.
#pragma once

namespace {

template <class Other> Buffer *buffer_in(Other) { return nullptr; }
Buffer *buffer_in(cl_mem handle) { return buffer_of(handle); }
Buffer *buffer_in(const cl_image_desc *image) { return image ? buffer_of(image->buffer) : nullptr; }

// Its values go where no trial can compare them.
void escape(Buffer *buffer, const char *why) {
  keep_float(buffer, why);
  if (buffer && mode != plain) record("escapes %ld", buffer->number);
}

void *map_buffer(cl_command_queue queue, cl_mem handle, cl_bool blocks, cl_map_flags flags, size_t offset,
    size_t size, cl_uint count, const cl_event *list, cl_event *event, cl_int *status) {
  Buffer *buffer = buffer_of(handle);
  keep_float(buffer, "the host maps it");
  void *mapped;
  {
    Stopwatch stopwatch(queue);
    mapped = next.clEnqueueMapBuffer(queue, handle, blocks, flags, offset, size, count, list, event, status);
  }
  if (mapped && buffer && !(flags & CL_MAP_WRITE_INVALIDATE_REGION)) record_result(*buffer, mapped, size);
  return mapped;
}

void refuse_the_rest(cl_icd_dispatch &table) {
  static const char *const by_rectangles = "it is copied by rectangles";
  static const char *const with_image = "it shares data with an image";
  table.clEnqueueMapBuffer = map_buffer;
  table.clEnqueueUnmapMemObject = [](cl_command_queue queue, auto... rest) {
    Stopwatch stopwatch(queue);
    return next.clEnqueueUnmapMemObject(queue, rest...);
  };
  table.clEnqueueReadBufferRect = [](cl_command_queue queue, cl_mem handle, auto... rest) {
    Buffer *buffer = buffer_of(handle);
    keep_float(buffer, by_rectangles);
    const cl_int status = (Stopwatch(queue), next.clEnqueueReadBufferRect(queue, handle, rest...));
    if (buffer && is_at_least(recorded)) record_contents(queue, *buffer, record_result);
    return status;
  };
  table.clEnqueueWriteBufferRect = [](cl_command_queue queue, cl_mem handle, auto... rest) {
    keep_float(buffer_of(handle), by_rectangles);
    Stopwatch stopwatch(queue);
    return next.clEnqueueWriteBufferRect(queue, handle, rest...);
  };
  table.clEnqueueCopyBufferRect = [](cl_command_queue queue, cl_mem from, cl_mem to, auto... rest) {
    Buffer *source = buffer_of(from), *target = buffer_of(to);
    keep_float(source, by_rectangles);
    keep_float(target, by_rectangles);
    if (!target) escape(source, by_rectangles);
    if (source && target && mode != plain) record("tie %ld %ld", source->number, target->number);
    Stopwatch stopwatch(queue);
    return next.clEnqueueCopyBufferRect(queue, from, to, rest...);
  };

#define BEFORE(call, step) table.call = [](auto... arguments) { step; return next.call(arguments...); }
  BEFORE(clEnqueueCopyImageToBuffer, (keep_float(buffer_in(arguments), with_image), ...));
  BEFORE(clEnqueueCopyBufferToImage, (escape(buffer_in(arguments), with_image), ...));
  BEFORE(clCreateImage, (escape(buffer_in(arguments), with_image), ...));
  BEFORE(clCreateImageWithProperties, (escape(buffer_in(arguments), with_image), ...));
  // Results may leave by these, unseen.
  BEFORE(clEnqueueReadImage, if (mode != plain) record("unseen"));
  BEFORE(clEnqueueMapImage, if (mode != plain) record("unseen"));
  BEFORE(clEnqueueAcquireGLObjects, if (mode != plain) record("unseen"));
  BEFORE(clSVMAlloc, if (mode != plain) record("unseen"));
  // A converted transfer blocks, and would wait for ever for an event that the program sets afterwards.
  BEFORE(clCreateUserEvent, give_up("the program makes user events"));
  BEFORE(clEnqueueNativeKernel, give_up("the program runs native kernels"));
#undef BEFORE

  // The calls of an extension go straight to the runtime.
  static const auto checked = [](const char *name, void *address) {
    for (const char *start : {"clCommand", "clEnqueue", "clSetKernelArg", "clCreateBuffer"})
      if (address && !strncmp(name, start, strlen(start)))
        give_up("the program asks for an extension's commands");
    return address;
  };
  table.clGetExtensionFunctionAddress = [](const char *name) {
    return checked(name, next.clGetExtensionFunctionAddress(name));
  };
  table.clGetExtensionFunctionAddressForPlatform = [](cl_platform_id platform, const char *name) {
    return checked(name, next.clGetExtensionFunctionAddressForPlatform(platform, name));
  };
}

}  // namespace
