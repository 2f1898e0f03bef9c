// Sends a launch to the converted kernel if its buffers suit that, and otherwise to the original.
#pragma once

namespace {

struct Geometry {
  cl_uint work_dim;
  const size_t *offset, *global_size, *local_size;
};

cl_mem handle_in(const Argument &argument) {
  cl_mem handle = nullptr;
  if (argument.kind == Argument::bytes && argument.value.size() == sizeof handle)
    memcpy(&handle, argument.value.data(), sizeof handle);
  return handle;
}

bool suits(const Entry &entry, const Kernel &kernel, const std::vector<Buffer *> &taken) {
  if (entry.parameters.size() != taken.size() || kernel.has_hidden_pointers || is_given_up) return false;
  for (size_t at = 0; at < taken.size(); ++at) {
    const Argument &argument = kernel.arguments[at];
    if (argument.kind == Argument::unset || argument.kind == Argument::pointer) return false;
    if (entry.parameters[at].kind == narrowed && handle_in(argument)) {
      if (!can_hold(taken[at], entry.parameters[at].format)) return false;
      for (size_t twin = 0; twin < taken.size(); ++twin) {
        const Parameter &one = entry.parameters[at], &same = entry.parameters[twin];
        if (taken[twin] == taken[at] &&
            (same.kind != narrowed || same.format.exponent != one.format.exponent))
          return false;
      }
    } else if (taken[at] && taken[at]->narrow) {
      return false;
    }
  }
  return true;
}

// Each argument is a buffer's number, `x` and its bytes, `-` for none or local memory, or `?` for a pointer.
void record_launch(const Kernel &kernel, const Geometry &geometry, const std::vector<Buffer *> &taken) {
  std::string line;
  for (const size_t *sizes : {geometry.global_size, geometry.local_size})
    for (cl_uint axis = 0; axis < 3; ++axis)
      line += " " + std::to_string(!sizes ? 0 : axis < geometry.work_dim ? sizes[axis] : 1);
  for (size_t at = 0; at < taken.size(); ++at) {
    const Argument &argument = kernel.arguments[at];
    if (taken[at]) {
      line += " " + std::to_string(taken[at]->number);
    } else if (argument.kind == Argument::bytes) {
      line += " x";
      for (const unsigned char byte : argument.value)
        line.append(1, "0123456789abcdef"[byte >> 4]).append(1, "0123456789abcdef"[byte & 15]);
    } else {
      line += argument.kind == Argument::local ? " -" : " ?";
    }
  }
  record("launch %ld %s%s%s", kernel.answer ? kernel.answer->number : -1, kernel.name.c_str(), line.c_str(),
      kernel.has_hidden_pointers ? " ?" : "");
}

// Ranges are read after each of a kernel's first launches, and then eight times for each doubling.
bool is_sampled(const std::string &name) {
  static auto &counts = *new std::map<std::string, long>;
  std::lock_guard<std::mutex> lock(tables);
  const long count = ++counts[name];
  return count < 16 || count % (1L << (60 - __builtin_clzl(count))) == 0;
}

void record_effects(cl_command_queue queue, const Kernel &kernel, const std::vector<Buffer *> &taken) {
  const bool wants_ranges = mode == profiled && is_sampled(kernel.name);
  for (const Buffer *buffer : taken) {
    if (!buffer || buffer->flags & CL_MEM_READ_ONLY) continue;
    // On a CPU, programs read such memory with no call at all.
    if (buffer->flags & CL_MEM_USE_HOST_PTR) record_contents(queue, *buffer, record_result);
    else if (wants_ranges) record_contents(queue, *buffer, record_range);
  }
}

void record_device(cl_command_queue queue) {
  cl_device_id device = nullptr;
  char name[256] = "", version[256] = "";
  next.clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof device, &device, nullptr);
  next.clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name, name, nullptr);
  next.clGetDeviceInfo(device, CL_DRIVER_VERSION, sizeof version, version, nullptr);
  record("device %s (driver %s)", name, version);
  if (wants_ways) record_ways(queue);
}

// The time is the host's work to enqueue it, and the device's to run it.
template <class Enqueue> cl_int timed_launch(const Order &order, const Kernel &kernel, Enqueue enqueue) {
  if (!is_at_least(timed)) return enqueue(order.event);
  cl_event event;
  cl_ulong start = 0, end = 0;
  next.clFinish(order.queue);
  const double before = seconds_on(CLOCK_THREAD_CPUTIME_ID);
  const cl_int status = enqueue(&event);
  const long on_host = 1e9 * (seconds_on(CLOCK_THREAD_CPUTIME_ID) - before);
  if (status != CL_SUCCESS) return status;
  next.clFinish(order.queue);
  if (next.clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_START, sizeof start, &start, nullptr) ||
      next.clGetEventProfilingInfo(event, CL_PROFILING_COMMAND_END, sizeof end, &end, nullptr))
    record("obstacle its device does not give the time of %s", kernel.name.c_str());
  record("ran %ld %s", on_host + (long)(end - start), kernel.name.c_str());
  if (order.event) *order.event = event;
  else next.clReleaseEvent(event);
  return status;
}

cl_int launch_converted(const Order &order, const Kernel &kernel, const Entry &entry, cl_program program,
    const Geometry &geometry, const std::vector<Buffer *> &taken) {
  struct Named { cl_mem memory; const char *name; };  // As the launchers' `halfconv_half_mem`.
  std::vector<Named> named(taken.size());
  std::vector<const void *> values(taken.size());
  for (size_t at = 0; at < taken.size(); ++at) {
    const Parameter &parameter = entry.parameters[at];
    Buffer *buffer = taken[at];
    values[at] = parameter.kind == by_value ? (const void *)kernel.arguments[at].value.data() : &named[at];
    if (parameter.kind == by_value) continue;
    named[at].memory = handle_in(kernel.arguments[at]);
    if (buffer && parameter.kind == narrowed) {
      if (const cl_int failure = narrow_late(order, *buffer, parameter.format)) return failure;
      named[at].memory = buffer->narrow;
    } else if (buffer && parameter.kind == floats && !buffer->is_watched) {
      watch(*buffer, parameter.format.name);
    }
  }
  return timed_launch(order, kernel, [&](cl_event *event) {
    return entry.launch(&next, order.queue, program, geometry.work_dim, geometry.offset, geometry.global_size,
        geometry.local_size, values.data(), order.event_count, order.wait_list, event);
  });
}

cl_int launch(cl_command_queue queue, cl_kernel handle, cl_uint work_dim, const size_t *offset,
    const size_t *global_size, const size_t *local_size, cl_uint count, const cl_event *list,
    cl_event *event) {
  static std::atomic<bool> has_launched{false}, has_fallen_back{false};
  const Kernel &kernel = kernel_of(handle);
  const Order order = {queue, count, list, event};
  const Geometry geometry = {work_dim, offset, global_size, local_size};
  if (!has_launched.exchange(true)) record_device(queue);
  std::vector<Buffer *> taken;
  for (const Argument &argument : kernel.arguments) taken.push_back(buffer_of(handle_in(argument)));
  cl_program program = nullptr;
  const Entry *entry = entry_of(kernel, queue, program);
  cl_int status;
  if (entry && suits(*entry, kernel, taken)) {
    status = launch_converted(order, kernel, *entry, program, geometry, taken);
  } else {
    const char *how = entry ? " with buffers that the plan did not foresee" : ", which is not converted";
    for (Buffer *buffer : taken) {
      if (buffer && buffer->narrow) stop(*buffer, ("it is passed to " + kernel.name + how).c_str());
      if (buffer && mode != profiled) buffer->must_stay = true;  // Or it would be lost to this kernel.
    }
    if (entry && !has_fallen_back.exchange(true)) record("failed %s is launched%s", kernel.name.c_str(), how);
    status = timed_launch(order, kernel, [&](cl_event *own) {
      return next.clEnqueueNDRangeKernel(queue, handle, work_dim, offset, global_size, local_size, count,
          list, own);
    });
  }
  if (status != CL_SUCCESS) return status;
  for (Buffer *buffer : taken)
    if (buffer) buffer->is_blank = buffer->is_unproven = false;
  if (is_at_least(recorded)) {
    record_launch(kernel, geometry, taken);
    record_effects(queue, kernel, taken);
  }
  return status;
}

cl_int launch_task(cl_command_queue queue, cl_kernel handle, cl_uint count, const cl_event *list,
    cl_event *event) {
  const size_t one = 1;
  return launch(queue, handle, 1, nullptr, &one, &one, count, list, event);
}

}  // namespace
