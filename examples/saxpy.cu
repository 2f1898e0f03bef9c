#include <stdio.h>

#include <vector>

__global__ void saxpy(int n, float a, const float *x, float *y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i] + y[i];
}

int main() {
  const int n = 4000037;
  const size_t bytes = n * sizeof(float);
  std::vector<float> x(n), y(n, 1);
  for (int i = 0; i < n; ++i) x[i] = (i % 1000) / 1000.0f;

  float *d_x, *d_y;
  cudaMalloc(&d_x, bytes);
  cudaMalloc(&d_y, bytes);
  cudaMemcpy(d_x, x.data(), bytes, cudaMemcpyHostToDevice);
  cudaMemcpy(d_y, y.data(), bytes, cudaMemcpyHostToDevice);
  saxpy<<<(n + 255) / 256, 256>>>(n, 2.5f, d_x, d_y);
  cudaMemcpy(y.data(), d_y, bytes, cudaMemcpyDeviceToHost);
  cudaFree(d_x);
  cudaFree(d_y);

  printf("y[%d] = %.2f\n", n - 1, y[n - 1]);
  return cudaGetLastError() != cudaSuccess;
}
