// No rule may find anything here.
#include <assert.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <stdint.h>

#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

__global__ void transpose(const float *in, float *out, int n) {
  __shared__ float tile[32][33];
  tile[threadIdx.y][threadIdx.x] = in[(blockIdx.y * 32 + threadIdx.y) * n + blockIdx.x * 32 + threadIdx.x];
  __syncthreads();
  out[(blockIdx.x * 32 + threadIdx.y) * n + blockIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}

__global__ void vectors_and_gathers(float4 *points, const int *index, const float *table, float *out, int n) {
  points[INDEX].x += points[INDEX].w + table[index[INDEX]];
  out[2 * INDEX] = out[2 * INDEX + 1];
  if (threadIdx.x == 0) out[INDEX * n] = 0;
}

__global__ void dot(const __half *x, const __half *y, float *out, int n) {
  float sum = 0;
  for (int i = INDEX; i < n; i += gridDim.x * blockDim.x) sum += __half2float(x[i]) * __half2float(y[i]);
  atomicAdd(out, sum);
}

__global__ void column_sums(const __half *a, __half *out, int n) {
  float sum = 0;
  for (int k = 0; k < n; ++k) sum += __half2float(a[k * n + INDEX]);
  out[INDEX] = __float2half(sum);
}

__device__ float not_sums(const __half2 *x, __half2 *y, const int *index, int n) {
  float sum = 0;
  __half2 horner = x[0], most = x[0], part, lanes[4];
  for (int i = 0; i < n; ++i) {
    horner = __hfma2(horner, x[1], x[i]);
    most = __hmax2(most, x[i]);
    y[i] += x[i];
    const int at = 2 * i;
    y[at] = __hadd2(y[at], x[i]);
    __half2 *row = y + i;
    *row += x[i];
    __half2 own = x[i];
    own += y[i];
    part = __float2half2_rn(0);
    for (int k = 0; k < 8; ++k) part = __hadd2(part, x[8 * i + k]);
    for (int k = 0; k < 4; ++k) lanes[k] = x[4 * i + k];
    for (int k = 0; k < 4; ++k) lanes[k] += own;
    sum += __low2float(part) + __high2float(lanes[3]);
  }
  return sum;
}

__device__ __half constants(__half x) {
  const __nv_bfloat16 wide = __float2bfloat16(1e30f);
  const __half a = 65504.0f, b = __float2half(-INFINITY), c = 1e-4f, d = 0;
  return __float2half(__half2float(x) * 1e6f + 1e-12f + float(wide)) + a + b + c + d;
}

__global__ void relu(__half2 *x) {
  const __half2 zero = __float2half2_rn(0), v = x[INDEX];
  x[INDEX] = __hmul2(v, __hgt2(v, zero));
  if (__low2half(v) < __float2half(0) && __hgt(v.y, zero.y)) x[INDEX] = zero;
}

__global__ void with_a_tail(__half *x, int n) {
  __half2 *pairs = (__half2 *)x;
  if (INDEX < n / 2) pairs[INDEX] = __hneg2(pairs[INDEX]);
  if (INDEX == 0 && n % 2) x[n - 1] = __hneg(x[n - 1]);
}

__global__ void by_pairs(__half *x, int n) {
  const int i = 2 * INDEX;
  if (i + 1 < n) *(__half2 *)&x[i] = __float2half2_rn(1);
  else if (i < n) x[i] = 1;
}

__global__ void tests_the_address(__half *x, int offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(x + offset);
  if ((address & 3) == 0) reinterpret_cast<__half2 *>(x + offset)[INDEX] = __float2half2_rn(0);
}

__global__ void packed(__half *x) { ((__half2 *)x)[INDEX] = __float2half2_rn(0); }
__global__ void scalar(__half *x) { x[INDEX] = __hneg(x[INDEX]); }
void launch(__half *x, int n) {
  if (n % 512 == 0) packed<<<n / 512, 256>>>(x);
  else scalar<<<n, 1>>>(x);
}

__global__ void silenced(float *x, __half *y, int n) {
  x[INDEX * n] = 0;  // NOLINT(uncoalesced-access): it runs once.
  // NOLINTNEXTLINE(scalar-half, constant-out-of-range)
  y[INDEX] = 1e9f;
  x[INDEX * n + 1] = 0; /* NOLINT */
}

template <int R> __global__ void blur(const __half *x, __half2 *y, int n) {
  static_assert(R % 2 == 0, "");
  __half2 sum = {}, few[4] = {};
  for (int k = 0; k <= R; ++k) sum += ((const __half2 *)(x + R * blockIdx.y))[INDEX + k];
  for (int k = 0; k < n && k < 3; ++k) sum += y[k];
  for (__half2 one : few) sum += one;
  if (sum == few[0]) y[INDEX] = sum;
}
template __global__ void blur<2>(const __half *, __half2 *, int);
