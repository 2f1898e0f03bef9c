// Converts between the host's floats and a narrowed buffer, through a mapping of it.
#pragma once

namespace {

struct Share {
  bool is_upload;
  char *wide, *narrow;
  size_t count;
  int exponent;
  unsigned largest;  // The bits of a magnitude, as `halfconv_convert_half` gives them.
};

typedef float Floats __attribute__((vector_size(16)));
typedef int Words __attribute__((vector_size(16)));

Words are_finite(Floats values) { return ((Words)values & 0x7f800000) != 0x7f800000; }

// Calls `each` with four floats at a time and their bytes' offset and count. The last are padded with zeros.
template <class Each> bool any_of_floats(const char *from, size_t count, Each each) {
  Words found = {};
  Floats values;
  size_t at = 0;
  for (; at + 16 <= 4 * count; at += 16) {
    memcpy(&values, from + at, 16);
    found |= each(values, at, 16);
  }
  values = Floats{};
  memcpy(&values, from + at, 4 * count - at);
  found |= each(values, at, 4 * count - at);
  return found[0] | found[1] | found[2] | found[3];
}

bool has_non_finite(const void *floats, size_t count) {
  return any_of_floats((const char *)floats, count,
      [](Floats values, size_t, size_t) { return ~are_finite(values); });
}

// Whether a finite value overflows.
bool scale(char *to, const char *from, size_t count, int exponent) {
  const float factor = __builtin_ldexpf(1, exponent);
  return any_of_floats(from, count, [=](Floats values, size_t at, size_t bytes) {
    const Floats scaled = values * factor;
    memcpy(to + at, &scaled, bytes);
    return are_finite(values) & ~are_finite(scaled);
  });
}

void *convert_share(void *given) {
  Share &share = *(Share *)given;
  const auto convert = is_bfloat16 ? halfconv_convert_bfloat16 : halfconv_convert_half;
  if (!share.exponent) {
    share.largest = convert(share.is_upload, share.wide, share.narrow, share.count);
    return nullptr;
  }
  const size_t piece = 2048;
  char scaled[4 * piece];
  for (size_t done = 0; done < share.count; done += piece) {
    const size_t count = std::min(piece, share.count - done);
    bool overflows = share.is_upload && scale(scaled, share.wide + 4 * done, count, -share.exponent);
    share.largest = std::max(share.largest, convert(share.is_upload, scaled, share.narrow + 2 * done, count));
    overflows |= !share.is_upload && scale(share.wide + 4 * done, scaled, count, share.exponent);
    if (overflows) share.largest = std::max<unsigned>(share.largest, halfconv_infinity_bits);
  }
  return nullptr;
}

void convert(bool is_upload, const void *wide, void *narrow, size_t count, const Format &format) {
  const size_t most_threads = 8, least_share = 1 << 16;
  size_t parts = 1;
  cpu_set_t cores;
  if ((is_upload ? format.uploads_in_threads : format.downloads_in_threads) &&
      !sched_getaffinity(0, sizeof cores, &cores))
    parts = std::max<size_t>(std::min({(size_t)CPU_COUNT(&cores), most_threads, count / least_share}), 1);
  Share shares[most_threads];
  pthread_t threads[most_threads];
  bool is_started[most_threads] = {};
  for (size_t part = parts; part-- > 0;) {
    const size_t first = count * part / parts, end = count * (part + 1) / parts;
    shares[part] = {is_upload, (char *)wide + 4 * first, (char *)narrow + 2 * first, end - first,
        format.exponent, 0};
    is_started[part] = part && !pthread_create(&threads[part], nullptr, convert_share, &shares[part]);
    if (!is_started[part]) convert_share(&shares[part]);
  }
  unsigned largest = 0;
  for (size_t part = 0; part < parts; ++part) {
    if (is_started[part]) pthread_join(threads[part], nullptr);
    largest = std::max(largest, shares[part].largest);
  }
  if (!is_upload) halfconv_report_download(format.name, largest);
  else (is_bfloat16 ? halfconv_report_upload_bfloat16 : halfconv_report_upload_half)(format.name, largest);
}

// What every command takes besides its own arguments.
struct Order {
  cl_command_queue queue;
  cl_uint event_count = 0;
  const cl_event *wait_list = nullptr;
  cl_event *event = nullptr;
};

// Blocks until `use` has had those bytes, and they are unmapped.
template <class Use>
cl_int with_mapped(const Order &order, cl_mem memory, cl_map_flags flags, size_t offset, size_t size,
    Use use) {
  cl_int status;
  cl_event done;
  void *mapped = next.clEnqueueMapBuffer(order.queue, memory, CL_TRUE, flags, offset, size, order.event_count,
      order.wait_list, nullptr, &status);
  if (status != CL_SUCCESS) return status;
  use(mapped);
  status = next.clEnqueueUnmapMemObject(order.queue, memory, mapped, 0, nullptr, &done);
  if (status != CL_SUCCESS) return status;
  status = next.clWaitForEvents(1, &done);
  if (status == CL_SUCCESS && order.event) *order.event = done;
  else next.clReleaseEvent(done);
  return status;
}

// The offset and the size are in bytes of floats.
cl_int transfer(bool is_upload, const Order &order, cl_mem narrow, const Format &format, size_t offset,
    size_t size, const void *host) {
  if (!host) return CL_INVALID_VALUE;
  const cl_map_flags flags = is_upload ? CL_MAP_WRITE_INVALIDATE_REGION : CL_MAP_READ;
  return with_mapped(order, narrow, flags, offset / 2, size / 2,
      [&](void *mapped) { convert(is_upload, host, mapped, size / 4, format); });
}

}  // namespace
