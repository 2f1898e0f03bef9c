// What the layer knows of the program's buffers and kernels, and how it tells halfconv what happens.
#pragma once

namespace {

// `plain` only follows the plan. The others also time each command, and `recorded` keeps what comes back.
enum Mode { plain, timed, recorded, profiled };

struct Format {
  int exponent = 0, uploads_in_threads = 0, downloads_in_threads = 0;
  const char *name = nullptr;  // For warnings.
};

struct Buffer {
  long number = 0;  // In order of creation, from 1.
  cl_mem handle = nullptr;
  size_t size = 0;  // The original's.
  cl_mem_flags flags = 0;
  long references = 1;
  std::atomic<cl_mem> narrow{nullptr};  // `handle` itself, unless it was narrowed after it was made.
  Format format;
  std::atomic<bool> is_blank{true}, must_stay{false};
  std::atomic<bool> is_unproven{false};  // It has bytes from the host that no kernel has yet taken as floats.
  std::atomic<bool> is_watched{false};  // It is float, and a converted kernel has had it.
};

// The buffers of these numbers are narrow from the start.
struct Foreseen {
  long first, last, step;
  Format format;
};

cl_icd_dispatch next;  // The runtime, or the layer below.
const char *folder;
int mode, is_bfloat16, wants_ways, trace_file = -1;
cl_device_type forced_type;
std::atomic<bool> is_given_up{false};
std::mutex tables;  // Never held while waiting for the runtime, whose callbacks may need it.

// These are never destroyed, because a program may call OpenCL from its own destructors.
auto &foreseen = *new std::vector<Foreseen>;
auto &buffers = *new std::map<cl_mem, Buffer *>;

// Adds a line to the trace.
__attribute__((format(printf, 1, 2))) void record(const char *format, ...) {
  char *line;
  va_list values;
  va_start(values, format);
  const int length = vasprintf(&line, format, values);
  va_end(values);
  if (length < 0) abort();
  line[length] = '\n';
  if (write(trace_file, line, length + 1) != length + 1 && mode != plain) abort();
  free(line);
}

std::string path_of(const std::string &name) { return std::string(folder) + "/" + name; }

// The floats are gone, so there is nothing right to go on with.
[[noreturn]] void stop(const Buffer &buffer, const char *why) {
  record("stale buffer %ld is narrowed as %s, but %s", buffer.number, buffer.format.name, why);
  fflush(stdout);
  _exit(2);
}

Buffer *buffer_of(cl_mem handle) {
  std::lock_guard<std::mutex> lock(tables);
  const auto found = buffers.find(handle);
  return found == buffers.end() ? nullptr : found->second;
}

// For a use that only a float buffer can have.
void keep_float(Buffer *buffer, const char *why) {
  if (!buffer) return;
  if (buffer->narrow) stop(*buffer, why);
  if (!buffer->must_stay.exchange(true) && mode == profiled) record("stays %ld %s", buffer->number, why);
}

// For what makes it unsafe to wait for a command, or hides commands from the layer.
void give_up(const char *why) {
  std::lock_guard<std::mutex> lock(tables);
  for (const auto &one : buffers)
    if (one.second->narrow) stop(*one.second, why);
  if (!is_given_up.exchange(true)) record("obstacle %s", why);
}

bool is_at_least(Mode least) { return mode >= least && !is_given_up; }

}  // namespace
