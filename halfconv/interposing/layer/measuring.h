// What tuning needs of a run: times, ranges, and what comes back to the host.
#pragma once

namespace {

double seconds_on(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Records the time from its making to its end, with the queue empty at both.
class Stopwatch {
 public:
  explicit Stopwatch(cl_command_queue queue) : queue(queue), is_on(is_at_least(timed)) {
    if (!is_on) return;
    if (queue) next.clFinish(queue);
    start = seconds_on(CLOCK_MONOTONIC);
  }
  ~Stopwatch() {
    if (!is_on) return;
    if (queue) next.clFinish(queue);
    record("copied %ld", (long)(1e9 * (seconds_on(CLOCK_MONOTONIC) - start)));
  }

 private:
  cl_command_queue queue;
  bool is_on;
  double start = 0;
};

// Takes any bytes for floats. Only the kernels' parameters say whether they are.
void record_range(const Buffer &buffer, const void *bytes, size_t size) {
  float low = __builtin_inff(), high = -low, value;
  for (size_t at = 0; at + 4 <= size; at += 4) {
    memcpy(&value, (const char *)bytes + at, 4);
    if (!__builtin_isfinite(value)) continue;
    low = std::min(low, value);
    high = std::max(high, value);
  }
  unsigned ends[2];  // As bits, because the program's locale may print a comma for the point.
  memcpy(&ends[0], &low, 4);
  memcpy(&ends[1], &high, 4);
  if (low <= high) record("range %ld %u %u", buffer.number, ends[0], ends[1]);
}

void record_upload(const Buffer &buffer, const void *host, size_t size) {
  if (!is_at_least(profiled)) return;
  record("upload %ld %zu", buffer.number, size);
  record_range(buffer, host, size);
}

// Every result is kept until they fill their allowance, and from then on each buffer's latest.
void record_result(const Buffer &buffer, const void *host, size_t size) {
  static std::mutex writing;
  static size_t written;
  const size_t allowance = 256 << 20;
  if (!is_at_least(recorded)) return;
  std::lock_guard<std::mutex> lock(writing);
  const bool is_kept = written + size <= allowance;
  char name[64];
  snprintf(name, sizeof name, "results-%d-%ld", getpid(), is_kept ? 0 : buffer.number);
  FILE *file = fopen(path_of(name).c_str(), is_kept ? "abe" : "wbe");
  if (!file || fwrite(host, 1, size, file) != size || fclose(file))
    return record("obstacle its results do not fit in the temporary folder");
  record("result %ld %s %zu %zu", buffer.number, name, is_kept ? written : 0, size);
  written += is_kept ? size : 0;
  if (mode == profiled) record_range(buffer, host, size);
}

void record_contents(cl_command_queue queue, const Buffer &buffer,
    void (*recorder)(const Buffer &, const void *, size_t)) {
  const cl_int status = with_mapped({queue}, buffer.handle, CL_MAP_READ, 0, buffer.size,
      [&](void *mapped) { recorder(buffer, mapped, buffer.size); });
  if (status != CL_SUCCESS && recorder == record_result) record("escapes %ld", buffer.number);
}

// Times each way of copying on the program's own device, to a new buffer as most programs do.
// None is released before the end, or the next would get its pages, which are cheaper than new ones.
void record_ways(cl_command_queue queue) {
  const char *const methods[] = {"plain", "loop", "threads"};
  cl_context context = nullptr;
  next.clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, nullptr);
  std::vector<cl_mem> made;
  for (const size_t size : {16 << 20, 2 << 20, 256 << 10, 4 << 10}) {
    std::vector<float> host(size / 4, 1);
    for (int turn = 0; turn < 9; ++turn) {
      const int method = turn % 3;
      const Format format = {0, method == 2, method == 2, "a test"};
      const cl_mem memory = next.clCreateBuffer(context, CL_MEM_READ_WRITE, method ? size / 2 : size, nullptr,
          nullptr);
      if (!memory) continue;
      made.push_back(memory);
      for (const bool is_upload : {true, false}) {
        const double start = seconds_on(CLOCK_MONOTONIC);
        if (method) transfer(is_upload, {queue}, memory, format, 0, size, host.data());
        else if (is_upload)
          next.clEnqueueWriteBuffer(queue, memory, CL_TRUE, 0, size, host.data(), 0, nullptr, nullptr);
        else next.clEnqueueReadBuffer(queue, memory, CL_TRUE, 0, size, host.data(), 0, nullptr, nullptr);
        const long nanoseconds = 1e9 * (seconds_on(CLOCK_MONOTONIC) - start);
        record("way %s %s %zu %ld", is_upload ? "upload" : "download", methods[method], size, nanoseconds);
      }
    }
  }
  for (const cl_mem memory : made) next.clReleaseMemObject(memory);
}

// Kernels are timed by their events, which leave out a runtime's compiling at the first launch.
cl_command_queue create_queue(cl_context context, cl_device_id device, cl_command_queue_properties properties,
    cl_int *status) {
  return next.clCreateCommandQueue(context, device, properties | CL_QUEUE_PROFILING_ENABLE, status);
}

cl_command_queue create_queue_with_properties(cl_context context, cl_device_id device,
    const cl_queue_properties *given, cl_int *status) {
  std::vector<cl_queue_properties> all = {CL_QUEUE_PROPERTIES, CL_QUEUE_PROFILING_ENABLE};
  for (; given && *given; given += 2) {
    if (*given == CL_QUEUE_PROPERTIES) all[1] |= given[1];
    else all.insert(all.end(), given, given + 2);
  }
  all.push_back(0);
  return next.clCreateCommandQueueWithProperties(context, device, all.data(), status);
}

}  // namespace
