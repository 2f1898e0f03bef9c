// Each line that a rule must find names it, and no other line may be found.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <float.h>

#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)
#define EPSILON 1e-8f
constexpr float LARGE = 1e5f;

__global__ void transpose(const float *in, float *out, int width, int height) {
  int x = INDEX, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < width && y < height) out[x * height + y] = in[y * width + x];  // uncoalesced-access
}

__global__ void row_sums(const float *a, float *sums, int n) {
  float sum = 0;
  for (int k = 0; k < n; ++k) sum += a[INDEX * n + k];  // uncoalesced-access
  sums[INDEX] = sum;
}

__global__ void every_32nd(float *x) { x[INDEX * 32] = 0; }  // uncoalesced-access

__global__ void flat_transpose(const float *in, float *out) {
  int i = INDEX;
  out[i] = in[i % 1024 * 1024 + i / 1024];  // uncoalesced-access
}

__device__ void sums(const __half *x, const __half2 *pairs, __half *out, int n, int row) {
  __half a = 0, b = 0, c = 0, d = 0, e = 0;
  __half2 both = __float2half2_rn(0);
  for (int i = 0; i < n; ++i) {
    a += x[i];                                               // half-accumulator
    b = __hadd(x[i], b);                                     // half-accumulator
    c = __hfma(x[i], x[i], c);                               // half-accumulator
    d = __float2half(__half2float(d) + __half2float(x[i]));  // half-accumulator
    __half next = e - x[i] * x[i];
    e = next;                                  // half-accumulator
    both = __hfma2(pairs[i], pairs[i], both);  // half-accumulator
    out[row] += x[i];                          // half-accumulator
  }
  for (int i = 0; i < 8; ++i)
    for (int j = 0; j < 8; ++j) a = a + x[8 * i + j];  // half-accumulator
  atomicAdd(out, a);                                   // half-accumulator
}

__device__ void tiles(const __half *x, __half *out, int n) {
  for (int row = 0; row < n; ++row) {
    __half sum = 0;
    int k = 0;
    while (k < n) sum += x[row * n + k++];  // half-accumulator
    out[row] = sum;
  }
  __half held[4] = {};
  for (int k = 0; k < n; ++k)
    for (int j = 0; j < 4; ++j) held[j] += x[4 * k + j];  // half-accumulator
}

template <class T> __global__ void total(const T *x, T *out, int n) {
  T sum = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += x[i];  // half-accumulator
  out[threadIdx.x] = sum;
}
template __global__ void total(const __nv_bfloat16 *, __nv_bfloat16 *, int);

__device__ __half constants(__half x, bool is_masked) {
  __half a = __float2half(EPSILON);         // constant-out-of-range
  __half b = LARGE;                         // constant-out-of-range
  __half2 c = __floats2half2_rn(1, 70000);  // constant-out-of-range
  a = -FLT_MAX;                             // constant-out-of-range
  b = __float2half(is_masked ? -1e9f : 0);  // constant-out-of-range
  return x * (__half)1e-7 + a + b + c.x;    // constant-out-of-range
}

__global__ void relu(__half2 *x) {
  const __half2 zero = __float2half2_rn(0), v = x[INDEX];
  if (v < zero) x[INDEX] = zero;             // half2-branch
  x[INDEX] = __hbgt2(v, zero) ? v : zero;    // half2-branch
  const bool is_positive = !(v <= zero);     // half2-branch
  if (INDEX > 0 && is_positive) x[INDEX] = v;
}

__global__ void loses_the_last(__half *x, int n) {
  __half2 *pairs = (__half2 *)x;  // unguarded-half2-cast
  if (INDEX < n / 2) pairs[INDEX] = __hneg2(pairs[INDEX]);
}

__global__ void odd_rows(__half *x, int n) {
  __half *row = x + blockIdx.y * n;
  __half2 *pairs = reinterpret_cast<__half2 *>(row);  // unguarded-half2-cast
  if (2 * INDEX + 1 < n) pairs[INDEX] = __hneg2(pairs[INDEX]);
}

__device__ __half2 shifted(const __half *x, int i, int n) {
  if (n % 2) return {};
  return *(const __half2 *)&x[2 * i + 1];  // unguarded-half2-cast
}

void launch(__half *x, int n) { relu<<<n / 2 / 256, 256>>>((__half2 *)x); }  // unguarded-half2-cast

__global__ void haxpy(int n, __half a, const __half *x, __half *y) {
  int i = INDEX;
  if (i < n) y[i] = __hfma(a, x[i], y[i]);  // scalar-half
}

__global__ void strides_by_the_grid(const __half *x, __half *y, int n) {
  for (int i = INDEX; i < n; i += gridDim.x * blockDim.x) y[i] = x[i] * x[i] + y[i];  // scalar-half
}

struct Particle { float x, y, z, w, dx, dy, dz, mass; };
__global__ void structs(Particle *particles) { particles[INDEX].x = 0; }  // uncoalesced-access

__device__ void add_to(__half &sum, __half term) { sum = __hadd(sum, term); }
__device__ __half plus(__half a, __half b) { return a + b; }
__device__ bool is_above(__half2 a, __half2 b) { return a > b; }  // half2-branch
__device__ void indirectly(const __half2 *x, const int *ends, __half a, __half b, __half c, __half2 d, int n) {
  float epsilon = 1e-12f;
  for (int i = 0; i < n; ++i) {
    add_to(a, x[i].x);    // half-accumulator
    b = plus(b, x[i].y);  // half-accumulator
    if (ends[i]) c = 0;
    c = is_above(x[i], d) ? c + x[i].x : c;  // half-accumulator
    const float2 wide = __half22float2(d);
    d = __floats2half2_rn(wide.x + 1, epsilon * 0 + wide.y);  // half-accumulator
  }
  a = epsilon;  // constant-out-of-range
}

__global__ void moved(__half *x, const __half *gain, __half *y, int n) {
  x += blockIdx.y * n;
  ((__half2 *)x)[INDEX] = __half2();                 // unguarded-half2-cast
  reinterpret_cast<__half2 &>(y[INDEX]) = __half2(); // unguarded-half2-cast
  ((__half2 *)y)[INDEX] = __half2half2(gain[0]);     // unguarded-half2-cast
}
void steps(__half *x, int n) {
  for (int step = 0; step < 1000; ++step)
    if (step % 100) moved<<<1, 32>>>(x, x, x, n);
}

__global__ void bias(__half *x, const __half *b, int n) { x[INDEX] += b[INDEX % n]; }  // scalar-half
