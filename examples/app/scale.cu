#include "scale.h"
#include "settings.h"

__global__ void scale(float *values, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) values[i] = values[i] * GAIN + OFFSET;
}

int scale_on_gpu(float *values, int count) {
  float *on_gpu;
  if (cudaError_t error = cudaMalloc(&on_gpu, count * sizeof(float))) return error;
  cudaMemcpy(on_gpu, values, count * sizeof(float), cudaMemcpyHostToDevice);
  scale<<<(count + 255) / 256, 256>>>(on_gpu, count);
  cudaMemcpy(values, on_gpu, count * sizeof(float), cudaMemcpyDeviceToHost);
  cudaFree(on_gpu);
  return cudaGetLastError();
}
