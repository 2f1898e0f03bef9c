// One program with many behaviours, chosen by its first argument, so that the tests build it once.
#include <cuda_runtime.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <fstream>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

typedef std::vector<float> Floats;
struct Field {
  float *cells;
  int count;
};

__device__ double grand_total;
__managed__ float shared_total;

__global__ void step(float *y, const float *x, float a, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}

__global__ void relax(const float *in, float *out, float source, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = 0.5f * in[i] + 0.25f * (in[max(i - 1, 0)] + in[min(i + 1, n - 1)]) + source;
}

__global__ void grow(Field field, float factor) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < field.count) field.cells[i] *= factor;
}

__global__ void distance(const float *y, float goal, int *is_far) { *is_far = fabsf(y[0] - goal) > 1e-6f; }

__global__ void summarise(const float *y, int *thousandths, float *view, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) thousandths[i] = 1000 * y[i], view[i] = 2 * y[i];
}

__global__ void total(const int *counts) { grand_total = counts[0] / 3.0, shared_total = counts[1]; }

__global__ void excess(const float *x, float *above, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) above[i] = x[i] - 1000;
}

template <class Real> __global__ void third(const int *counts, Real *thirds) { *thirds = *counts / Real(3); }

Floats ramp(int n, float low, float high) {
  Floats values(n);
  for (int i = 0; i < n; i++) values[i] = low + (high - low) * i / n;
  return values;
}

float *uploaded(const Floats &values) {
  float *device;
  cudaMalloc(&device, values.size() * sizeof(float));
  cudaMemcpy(device, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice);
  return device;
}

Floats downloaded(const float *device, int n) {
  Floats values(n);
  cudaMemcpy(values.data(), device, n * sizeof(float), cudaMemcpyDeviceToHost);
  return values;
}

Floats stepped(const Floats &y, const Floats &x, float a, int steps, bool downloads = true) {
  const int n = y.size();
  float *d_y = uploaded(y);
  float *d_x = uploaded(x);
  for (int s = 0; s < steps; s++) step<<<(n + 127) / 128, 128>>>(d_y, d_x, a, n);  // STEP
  Floats result = downloads ? downloaded(d_y, n) : y;
  cudaFree(d_y), cudaFree(d_x);
  return result;
}

void stencil(int n, float source, int steps) {
  float *front, *back;
  cudaMalloc(&front, n * sizeof(float)); cudaMalloc(&back, n * sizeof(float));
  cudaMemcpy(front, Floats(n, 323).data(), n * sizeof(float), cudaMemcpyHostToDevice);
  for (int s = 0; s < steps; s++) {
    relax<<<(n + 127) / 128, 128>>>(front, back, source, n);
    std::swap(front, back);
  }
  downloaded(front, n);
}

// Each tiny step is lost, but none is ever built on.
void touch_up(int n) {
  float *d_in = uploaded(ramp(n, 1, 2)), *d_out = uploaded(Floats(n, 0));
  for (int s = 1; s <= 3; s++) {
    relax<<<(n + 127) / 128, 128>>>(d_in, d_out, s * s * s * 5, n);
    step<<<(n + 127) / 128, 128>>>(d_out, d_in, 1e-3f, n);
  }
  grow<<<(n + 127) / 128, 128>>>({d_in, n}, 1.0001f);
  downloaded(d_out, n);
}

void spike(int n) {
  Floats values = ramp(n, 1, 2);
  values[n / 2 + 7] = 3000;
  float *d_cells = uploaded(values);
  Field field = {d_cells + 3, n - 3};
  for (int s = 0; s < 4; s++) grow<<<(n + 255) / 256, 256>>>(field, 3);  // GROW
  downloaded(d_cells, n);
}

void converge(int n, float goal, int most) {
  float *d_guess = uploaded(Floats(n, 0));
  int *d_far, is_far = 1, count = 0;
  cudaMalloc(&d_far, sizeof(int));
  for (; is_far && count < most; count++) {
    float *d_push = uploaded(Floats(n, 0.5f * goal));
    step<<<(n + 127) / 128, 128>>>(d_guess, d_guess, -0.5f, n);
    step<<<(n + 127) / 128, 128>>>(d_guess, d_push, 1, n);
    distance<<<1, 1>>>(d_guess, goal, d_far);
    cudaMemcpy(&is_far, d_far, sizeof(int), cudaMemcpyDeviceToHost);
    cudaFree(d_push);
    printf("iteration %d\n", count);
  }
  printf("done after %d iterations: %.4f\n", count, downloaded(d_guess, n)[0]);
}

void many_ways(int n, float top) {
  float *d_values = uploaded(ramp(n, 1, top)), *pinned, *view;
  int *d_thousandths;
  double sum;
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  cudaMalloc(&d_thousandths, n * sizeof(int));
  cudaMallocManaged(&view, n * sizeof(float));
  cudaMallocHost(&pinned, n * sizeof(float));
  summarise<<<(n + 127) / 128, 128, 0, stream>>>(d_values, d_thousandths, view, n);
  total<<<1, 1, 0, stream>>>(d_thousandths + 5);
  cudaMemcpyAsync(pinned, d_values + 1, (n - 1) * sizeof(float), cudaMemcpyDeviceToHost, stream);
  cudaStreamSynchronize(stream);
  std::vector<int> thousandths(n);
  cudaMemcpy(thousandths.data(), d_thousandths, n * sizeof(int), cudaMemcpyDefault);
  cudaMemcpyFromSymbol(&sum, grand_total, sizeof sum);
  printf("%.2f %.2f %.2f\n", view[0], sum, shared_total);
}

// Only every 64th result is wrong in half, and only those come back.
void column(const std::string &way) {
  const int n = 1024;
  Floats x(n, 4000), found(n);
  for (int i = 0; i < n; i += 64) x[i] = 1000.2f;
  float *d_near = uploaded(x), *above;
  if (way == "polled") cudaHostAlloc(&above, n * sizeof(float), cudaHostAllocMapped);
  else cudaMalloc(&above, n * sizeof(float));
  excess<<<n / 128, 128>>>(d_near, above, way == "polled" ? 1 : n);
  cudaMemcpy3DParms box = {};
  box.srcPtr = make_cudaPitchedPtr(above, 128, 32, 8), box.srcPos = make_cudaPos(0, 2, 1);
  box.dstPtr = make_cudaPitchedPtr(found.data(), 4, 1, 1);
  box.extent = make_cudaExtent(4, 1, 3), box.kind = cudaMemcpyDeviceToHost;
  if (way == "2d") cudaMemcpy2D(found.data(), 4, above, 256, 4, 16, cudaMemcpyDeviceToHost);
  if (way == "3d") cudaMemcpy3D(&box);
  if (way == "polled") {
    while (cudaStreamQuery(0) == cudaErrorNotReady) continue;
    above[0] = 0;
  }
}

template <class Real> void in_precision() {
  int *d_count;
  Real *d_third, result;
  cudaMalloc(&d_count, sizeof(int));
  cudaMalloc(&d_third, sizeof(Real));
  third<<<1, 1>>>(d_count, d_third);
  cudaMemcpy(&result, d_third, sizeof(Real), cudaMemcpyDeviceToHost);
  cudaFree(d_count), cudaFree(d_third);
}

void probe(int n) {
  float *d_signal = uploaded(ramp(n, 0.9f, 1.1f)), value;
  float *d_level = uploaded(Floats(n, 1));
  step<<<(n + 127) / 128, 128>>>(d_signal, d_level, -1, n);
  for (int i = n - 1; i >= 0; i -= 100) cudaMemcpy(&value, d_signal + i, sizeof(float), cudaMemcpyDeviceToHost);
}

// The threads take their turns in one order in float, and in the other in half.
void threads(int n) {
  const bool is_half = stepped(Floats(n, 1), Floats(n, 0.1f), 1, 1)[0] != 1.1f;
  std::atomic<int> done{0};
  float *d_both = uploaded(ramp(2 * n, 1, 2));
  const auto work = [&](int which) {
    while (done != (which == is_half)) std::this_thread::yield();
    printf("thread %d: %f\n", which, stepped(Floats(n, 1 + 4 * which), Floats(n, 0.3f), 1, 1)[0]);
    step<<<(n + 127) / 128, 128>>>(d_both + which * n, d_both + which * n, 1, n);
    downloaded(d_both + which * n, n);
    done++;
  };
  std::thread first(work, 0), second(work, 1);
  first.join(), second.join();
}

// Reads its standard input and a file that it then changes, and draws from every source of chance.
void surroundings(int n) {
  float start = 0, runs = 0;
  if (scanf("%f", &start) != 1) exit(3);
  std::ifstream("state.txt") >> runs;
  std::mt19937 random(time(nullptr) + getpid() + clock() + std::random_device()() +
                      std::chrono::steady_clock::now().time_since_epoch().count());
  Floats x(n);
  for (float &value : x) value = 1 + random() % 1000 / 999.0f;
  stepped(Floats(n, start + runs), x, 1, 1);
  const float result = stepped(Floats(n, start + runs), Floats(n, 0.1f), 1, 1)[0];
  std::ofstream("state.tmp") << runs + 1;
  rename("state.tmp", "state.txt");
  FILE *log = fopen("log.txt", "a");
  fprintf(log, "result %.4f\n", result);
  fclose(log);
  if (system(("echo " + std::to_string(result) + " > child.txt").c_str())) exit(4);
}

int main(int argc, char **argv) {
  const std::string mode = argv[1];
  const int n = 1003;
  const float number = argc > 2 ? atof(argv[2]) : 0;
  Floats x = ramp(n, 1, 2);
  if (mode == "drift") stepped(Floats(n, 320), x, 0.02f, number);
  if (mode == "few") {
    for (int i = 0; i < n; i++) x[i] = i % 50 ? number * x[i] : 1e-4f;
    stepped(ramp(n, 1, 2), x, 1, 3);
  }
  if (mode == "scaled") stepped(Floats(n, 0), ramp(n, number, 2 * number), 1, 1);
  if (mode == "holes") {
    for (int i = 0; i < n; i += number) x[i] = NAN;
    stepped(Floats(n, 1), x, 1, 1);
  }
  if (mode == "no-download") stepped(x, x, 1, 1, false);
  if (mode == "other-download") {
    stepped(x, x, 1, 1, false);
    stepped(x, x, 1, 0);
  }
  if (mode == "no-launch") stepped(x, x, 1, 0);
  if (mode == "stencil") stencil(n, number, 1);
  if (mode == "touch-up") touch_up(n);
  if (mode == "spike") spike(300007);
  if (mode == "converge") converge(n, 1.1f, number);
  if (mode == "many-ways") many_ways(n, number);
  if (mode == "surroundings") surroundings(n);
  if (mode == "column") column(argv[2]);
  if (mode == "precisions") in_precision<float>(), in_precision<double>();
  if (mode == "probe") probe(n);
  if (mode == "threads") threads(n);
  if (mode == "chatter") {
    unsigned noise;
    std::ifstream("/dev/urandom").read((char *)&noise, sizeof noise);
    printf("[%s:%d] built at %s\nkernel %u\n", __FILE__, __LINE__, __TIME__, noise);
  }
  if (mode == "chatter" || mode == "binary") {
    Floats y = stepped(Floats(n, 1000), x, 1, 1);
    for (float &value : y) value -= number;
    std::ofstream("y.bin").write("Y 1\n\0", 5).write((char *)y.data(), n * sizeof(float));
  }
  if (mode == "faint") {
    for (int i = 0; i < n; i += 2) x[i] = 1e-9f;
    stepped(Floats(n, 0), x, 1, 1);
  }
  if (mode == "urandom") {
    std::vector<unsigned char> bytes(n);
    std::ifstream("/dev/urandom").read((char *)bytes.data(), n);
    stepped(x, Floats(bytes.begin(), bytes.end()), 1, 1);
  }
  if (mode.rfind("strict-", 0) == 0) {
    const bool is_exact = fabsf(stepped(Floats(n, 1), Floats(n, 0.1f), 1, 1)[0] - 1.1f) < 1e-6f;
    const bool fails = is_exact == (number != 0);  // With a number, the original does.
    if (mode == "strict-words") puts(fails ? "Test FAILED" : "Test PASSED");
    if (mode == "strict-crash" && fails) raise(SIGSEGV);
    if (mode == "strict-hang" && fails) pause();
    if (mode == "strict-status") return fails;
  }
  return 0;
}
