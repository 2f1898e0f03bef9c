// Kernels whose sectors depend on what the compiler merges, hoists or drops, and on how warps diverge.
#define I int i = blockIdx.x * blockDim.x + threadIdx.x
#define J int j = blockIdx.y * blockDim.y + threadIdx.y
#define R __restrict__

__global__ void restricted_sum(const float *R a, const float *R x, float *R y, int n) {
  I;
  if (i < n) for (int k = 0; k < n; k++) y[i] += a[k * n + i] * x[i];
}
__global__ void invariant_load(const float *a, const float *x, float *y, int n) {
  I;
  if (i >= n) return;
  float sum = 0;
  for (int k = 0; k < n; k++) sum += a[k] * x[i];
  y[i] = sum;
}
__global__ void aliased_invariant(const float *x, float *y, int n) {
  I;
  if (i < n) for (int k = 0; k < n; k++) y[k * n + i] = x[i] * k;
}
__global__ void guarded_invariant(const float *a, const float *x, float *y, int n) {
  I;
  if (i >= n) return;
  float sum = 0;
  for (int k = 0; k < n; k++) if (k < i) sum += a[k] * x[i];
  y[i] = sum;
}
__global__ void twice_invariant(const float *a, const float *x, float *y, int n) {
  I;
  if (i >= n) return;
  float sum = 0;
  for (int k = 0; k < n; k++) for (int l = 0; l < n; l++) sum += a[k * n + l] * x[i];
  y[i] = sum;
}
__global__ void dead_store(const float *x, float *y, int n) {
  I;
  if (i < n) { float v = x[i]; y[i] = 0; y[i] += v; y[i] *= v; }
}
__global__ void dead_load(const float *x, const float *z, float *y, int n) {
  I;
  if (i < n) { float unused = z[i], also = unused * 2; y[i] = x[i]; }
}
__global__ void other_types(const int *x, float *y, float *z, int n) {
  I;
  if (i < n) { y[i] = x[i]; z[i] = x[i]; }
}
__global__ void both_branches(const float *x, float *y, int n) {
  I;
  if (i >= n) return;
  if (i % 2) y[i] = x[i] * 2; else y[i] = x[i] + 1;
}
__global__ void long_branches(const float *x, const float *z, float *y, int n) {
  I;
  if (i >= n) return;
  if (i % 2) y[i] = x[i] * z[i]; else y[i] = z[i + 1] + 1;
}
__global__ void partly_loaded(const float *x, float *y, int n) {
  I;
  if (i >= n) return;
  float v = 1;
  if (i > 3) v = x[i] * x[i - 1];
  y[i] = v + x[i];
}
__global__ void window(const float *x, float *y, int n) {
  I;
  if (i >= n) return;
  float sum = 0;
  for (int k = 1; k < n - 1; k++) sum += x[i * n + k - 1] * x[i * n + k] + x[i * n + k + 1];
  y[i] = sum;
}
__global__ void column_window(const float *R x, float *R y, int n) {
  I;
  if (i < n) for (int k = 1; k < n - 1; k++) y[k * n + i] = x[(k - 1) * n + i] + x[k * n + i] + x[(k + 1) * n + i];
}
__global__ void running_sum(const float *x, float *y, int n) {
  I;
  if (i < n) for (int k = 1; k < n; k++) y[i * n + k] = y[i * n + k - 1] + x[i * n + k];
}
__global__ void running_columns(const float *x, float *y, int n) {
  I;
  if (i < n) for (int k = 1; k < n; k++) y[k * n + i] = y[(k - 1) * n + i] + x[k * n + i];
}
__global__ void unrolled_window(const float *x, float *y, int n) {
  I;
  if (i >= n) return;
  float sum = 0;
  for (int k = 0; k < 6; k++) sum += x[i + k] * x[i + k + 1];
  y[i] = sum - x[i + 2];
}
__global__ void unrolled_invariants(const float *a, const float *x, float *y, int n) {
  I;
  if (i >= n) return;
  float sum = 0;
  for (int k = 0; k < n; k++) for (int l = 0; l < 3; l++) sum += a[k * 3 + l] * x[i * 3 + l];
  y[i] = sum;
}
__global__ void filter(const float *x, const float *w, float *y, int n) {
  I; J;
  if (i < 2 || j < 2 || i >= n - 2 || j >= n - 2) return;
  float sum = 0;
  for (int r = -2; r <= 2; r++) for (int c = -2; c <= 2; c++) sum += x[(j + r) * n + i + c] * w[(r + 2) * 5 + c + 2];
  y[j * n + i] = sum;
}
__global__ void vectors(const float4 *x, float4 *y, float2 *z, int n) {
  I;
  if (i < n) { float4 v = x[i]; v.x += v.w; y[i] = v; z[i].x = v.y; z[i].y = v.z; }
}
__global__ void some_members(const float4 *x, float4 *y, int n) {
  I;
  if (i < n) { float a = x[i].x, b = x[i].y, c = x[i].z; y[i].x = a; y[i].y = b; y[i].z = c; }
}
__global__ void far_members(const float4 *x, float *y, int n) {
  I;
  if (i < n) y[i] = x[i].x + x[i].w;
}
__global__ void triples(const float3 *x, float3 *y, int n) {
  I;
  if (i < n) y[i] = x[i];
}
__global__ void cast_to_vectors(const float *x, float *y, int n) {
  I;
  if (i < n / 4) ((float4 *)y)[i] = ((const float4 *)x)[i];
}
__global__ void flat_transpose(const float *x, float *y, int n) {
  I;
  if (i < n * n) y[i % n * n + i / n] = x[i];
}
__global__ void triangle(const float *a, float *y, int n) {
  I;
  if (i >= n) return;
  float sum = 0;
  for (int k = 0; k < n; k++) { if (k > i) break; sum += a[i * n + k]; }
  y[i] = sum;
}
__global__ void skipping(const float *a, float *y, int n) {
  I;
  if (i >= n) return;
  for (int k = n - 1; k >= 0; k -= 2) { if (k % 3 == 0) continue; y[k * n + i] = a[i * n + k]; }
}
__global__ void leaving(const float *a, float *y, int n) {
  I;
  if (i >= n) return;
  for (int k = 0; k != n / 2; k++) { if (k == i) return; y[k * n + i] = a[k]; }
  for (int k = 0; k < n; k++) y[i * n + k] = 1;
}
__global__ void walking(const float *a, float *y, int n) {
  I;
  if (i >= n) return;
  const float *p = a + i, *end = a + n * n;
  float sum = 0;
  do { sum += *p; p += n; } while (p < end);
  y[i] = sum;
}
__global__ void doubling(const float *x, float *y, int n) {
  I;
  if (i >= n) return;
  float sum = 0;
  for (int step = 1; step < n; step *= 2) if (i >= step) sum += x[i - step];
  for (unsigned step = n; step > 0; step >>= 1) sum += x[(i ^ step) * 2];
  y[i] = sum;
}
__global__ void running_index(const float *x, float *y, int n) {
  I;
  if (i >= n) return;
  int at = i;
  for (int k = 0; k < n / 2; k++) { y[at] = x[k]; at += n; y[at] = x[k + 1]; at += n; }
}
__global__ void tiled(const float *a, const float *b, float *c, int n) {
  __shared__ float left[16][16], right[16][16];
  int x = threadIdx.x, y = threadIdx.y, i = blockIdx.x * 16 + x, j = blockIdx.y * 16 + y;
  float sum = 0;
  for (int k = 0; k < n; k += 16) {
    left[y][x] = j < n && k + x < n ? a[j * n + k + x] : 0;
    right[y][x] = i < n && k + y < n ? b[(k + y) * n + i] : 0;
    __syncthreads();
    for (int l = 0; l < 16; l++) sum += left[y][l] * right[l][x];
    __syncthreads();
  }
  if (i < n && j < n) c[j * n + i] = sum;
}
__global__ void across_barrier(const float *x, const float *R z, float *y, int n) {
  I;
  float v = i < n ? x[i] + z[i] : 0;
  __syncthreads();
  if (i < n) y[i] = v * x[i] * z[i];
}
__global__ void warp_rows(const float *a, float *y, int n) {
  I;
  int row = i / 32, lane = threadIdx.x % 32;
  if (row >= n) return;
  float sum = 0;
  for (int k = lane; k < n; k += 32) sum += a[row * n + k];
  for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (lane == 0) atomicAdd(&y[row], sum);
}
__global__ void repeated_guard(const float *x, float *y, int n) {
  I;
  float v = 0;
  if (i < n) v = x[i];
  v = v * v;
  if (i < n) y[i] = v + x[i];
}
__global__ void resampled(const float *x, float *y, int n) {
  I;
  if (i < n) y[i] = x[(int)(i * 2.5f)] + x[min(i * 3, n - 1)];
}
__global__ void sometimes_invariant(const float *a, const float *x, float *y, int n) {
  I;
  if (i >= n) return;
  float sum = 0;
  for (int k = 0; k < n; k++) if ((k + i) % 3) sum += a[k] * x[i];
  y[i] = sum;
}
__global__ void upper_triangle(const float *a, float *y, int n) {
  I;
  if (i >= n) return;
  float sum = 0;
  for (int k = i; k < n; k++) sum += a[k * n + i];
  for (int k = 0; k < i; k++) sum *= a[k * n + i];
  y[i] = sum;
}
__global__ void striding(const float *x, float *y, int n) {
  for (I; i < n; i += gridDim.x * blockDim.x) y[i] = x[i];
}
__global__ void block_rows(const float *x, float *y, int n) {
  for (int k = threadIdx.x; k < n; k += blockDim.x) y[blockIdx.x * n + k] = x[blockIdx.x * n + k] * x[k];
}
__constant__ float weights[8] = {1, 2, 3, 4, 5, 6, 7, 8};
__device__ const float table[8] = {1, 2, 3, 4, 5, 6, 7, 8};
__global__ void from_the_module(float *y, int n) {
  I;
  if (i < n) y[i] = weights[i % 8] + table[i % 8];
}
__global__ void far_corner(float *y, int n) {
  I; J;
  if (i >= n - 70 && j >= n - 45 && i < n && j < n) y[j * n + i] += 1;
}
