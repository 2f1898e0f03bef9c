// Times each way of copying floats. Its arguments are a file for the lines `direction method bytes seconds`,
// and then the sizes. A way that gives wrong values ends it.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <vector>

typedef cudaError_t Copy(void *to, const void *from, size_t bytes, const char *name, int exponent);

template <cudaMemcpyKind Kind> cudaError_t plain(void *to, const void *from, size_t bytes, const char *, int) {
  return cudaMemcpy(to, from, bytes, Kind);
}

static double median_seconds(Copy *copy, void *to, const void *from, size_t bytes) {
  std::vector<double> times;
  for (int turn = 0; turn < 6; ++turn) {
    const auto start = std::chrono::steady_clock::now();
    if (copy(to, from, bytes, "a copy", 0) || cudaDeviceSynchronize()) exit(1);
    if (turn) times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

int main(int count, char **words) {
  using namespace halfconv;
  const struct { const char *name; Copy *upload, *download; } ways[] = {
      {"plain", plain<cudaMemcpyHostToDevice>, plain<cudaMemcpyDeviceToHost>},
      {"loop", upload_by_loop_half, download_by_loop_half},
      {"threads", upload_by_threads_half, download_by_threads_half},
      {"pipeline", upload_by_pipeline_half, download_by_pipeline_half},
      {"kernel", upload_by_kernel_half, download_by_kernel_half},
      {"wire", upload_by_wire_half, download_by_wire_half}};
  FILE *file = fopen(words[1], "w");
  for (int at = 2; file && at < count; ++at) {
    const size_t bytes = strtoull(words[at], nullptr, 10);
    std::vector<float> sent(bytes / 4), fetched;
    void *device;
    if (cudaMalloc(&device, bytes)) return 1;
    for (const auto &way : ways) {
      for (size_t index = 0; index < sent.size(); ++index) sent[index] = (index + (&way - ways)) % 2039;
      fetched.assign(sent.size(), -1);
      fprintf(file, "upload %s %zu %g\n", way.name, bytes, median_seconds(way.upload, device, &sent[0], bytes));
      const double seconds = median_seconds(way.download, &fetched[0], device, bytes);
      fprintf(file, "download %s %zu %g\n", way.name, bytes, seconds);
      if (fetched != sent) return 3;
    }
    cudaFree(device);
  }
  return !file || fclose(file);
}
