// Ends in the way that its argument names. Like many programs, it checks few errors.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

extern "C" int cublasCreate_v2(void **);

namespace shapes {
template <int Amount>
__global__ void fill(float *x) {
  x[threadIdx.x] = Amount;
}
}  // namespace shapes
__global__ void spin(volatile float *x) {
  while (*x == 0) continue;
}
__global__ void speak(float *x, int at) {
  printf("device %d %.1f %s\n", at, 2.5, "text");
  x[at] = 1;
}
__global__ void bump(float *x) { x[threadIdx.x] += 1; }
__global__ void grow(void **x) { *x = malloc(8); }

int main(int, char **arguments) {
  std::string way = arguments[1];
  float *x;
  cudaMalloc(&x, 32 * sizeof(float));
  shapes::fill<0><<<1, 32>>>(x);
  puts("started");
  if (way == "crash") fflush(stdout), printf("%f", *x);
  if (way == "daemon" || way == "hang") {
    if (fork() == 0) setsid(), pause();
    fflush(stdout);
  }
  if (way == "hang") spin<<<1, 1>>>(x);
  if (way == "print") speak<<<1, 1>>>(x, 3), puts("host");
  if (way == "invalid") shapes::fill<1><<<0, 32>>>(x), puts(cudaGetErrorName(cudaGetLastError()));
  if (way == "twins") {
    float last;
    bump<<<1, dim3(32, 8)>>>(x);
    cudaMemcpy(&last, x + 31, sizeof last, cudaMemcpyDeviceToHost);
    printf("%g\n", last);
  }
  if (way == "graph") cudaGraphCreate(nullptr, 0);
  if (way == "library") cublasCreate_v2(nullptr);
  if (way == "heap") grow<<<1, 1>>>((void **)x);
  if (way == "fork") {
    fflush(stdout);
    if (fork() == 0) return puts(cudaGetErrorName(cudaFree(x))), 0;
    while (wait(nullptr) > 0) continue;
  }
  if (way == "fault") {
    speak<<<1, 1>>>(x, 32);
    for (auto call :
         {cudaGetLastError, cudaDeviceSynchronize, cudaGetLastError, cudaGetLastError, cudaDeviceReset})
      printf("%d ", call());
  }
  return cudaDeviceSynchronize() ? 1 : 0;
}
