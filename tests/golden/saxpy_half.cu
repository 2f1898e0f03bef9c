#include <cuda_fp16.h>

// Helpers for the kernels that halfconv converted. The guards let converted files share them.
namespace halfconv {
#ifndef HALFCONV_PACK
#define HALFCONV_PACK
// One value for each thread that a packed thread stands for.
template <class Element, int Width>
struct alignas(sizeof(Element) * Width < 16 ? sizeof(Element) * Width : 16) pack {
  Element lanes[Width];
  __device__ Element &operator[](int lane) { return lanes[lane]; }
  __device__ Element operator[](int lane) const { return lanes[lane]; }
};
#endif
#ifndef HALFCONV_LOAD
#define HALFCONV_LOAD
template <int Width, class Element> __device__ inline pack<Element, Width> load(const Element *from) {
  return *reinterpret_cast<const pack<Element, Width> *>(from);
}
#endif
#ifndef HALFCONV_STORE
#define HALFCONV_STORE
template <int Width, class Element> __device__ inline void store(Element *to, pack<Element, Width> values) {
  *reinterpret_cast<pack<Element, Width> *>(to) = values;
}
#endif
#ifndef HALFCONV_BROADCAST
#define HALFCONV_BROADCAST
template <int Width, class Element> __device__ inline pack<Element, Width> broadcast(Element value) {
  pack<Element, Width> values;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) values[lane] = value;
  return values;
}
#endif
#ifndef HALFCONV_FITS
#define HALFCONV_FITS
// Whether rounding to half costs no more than the last digit.
__host__ __device__ inline bool fits(float value) {
  return value == 0 || (fabsf(value) >= 6.103515625e-5f && fabsf(value) <= 65504.0f);
}
#endif
#ifndef HALFCONV_PAIRS_HALF
#define HALFCONV_PAIRS_HALF
template <int Width> __device__ inline __half2 *pairs(pack<__half, Width> &values) {
  return reinterpret_cast<__half2 *>(&values);
}
#endif
#ifndef HALFCONV_FMA_HALF
#define HALFCONV_FMA_HALF
template <int Width>
__device__ inline pack<__half, Width> hfma(pack<__half, Width> first, pack<__half, Width> second,
    pack<__half, Width> third) {
#pragma unroll
  for (int pair = 0; pair < Width / 2; ++pair)
    pairs(first)[pair] = __hfma2(pairs(first)[pair], pairs(second)[pair], pairs(third)[pair]);
  return first;
}
#endif
}  // namespace halfconv

__global__ void saxpy(int n, float a, const float *x, float *y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i] + y[i];
}

// halfconv: saxpy with x and y stored as half. Takes the launch geometry of saxpy.
__global__ void saxpy_half(int n, float a, const __half *x, __half *y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) {
    if (halfconv::fits(a)) {
      y[i] = __hfma(__float2half(a), x[i], y[i]);
    } else {
      y[i] = __float2half(a * __half2float(x[i]) + __half2float(y[i]));
    }
  }
}

// halfconv: saxpy_half, 8 threads in one. Launch with halfconv_launch_saxpy.
__launch_bounds__(1024) __global__ void saxpy_half_x8(int n, float a, const __half *x, __half *y) {
  int i = (blockIdx.x * blockDim.x + threadIdx.x) * 8;
  if (i + 7 < n) {
    const auto x_lanes = halfconv::load<8>(&x[i]);
    const auto y_lanes = halfconv::load<8>(&y[i]);
    halfconv::store(&y[i], halfconv::hfma(halfconv::broadcast<8>(__float2half(a)), x_lanes, y_lanes));
  } else if (i < n) {
    #pragma unroll 1
    for (int lane = 0; lane < 8; ++lane) {
      if (i + lane < n) y[i + lane] = __hfma(__float2half(a), x[i + lane], y[i + lane]);
    }
  }
}

#ifndef __CUDACC_RTC__
// Stands for saxpy<<<grid, block, shared, stream>>>(...).
inline void halfconv_launch_saxpy(dim3 grid, dim3 block, size_t shared, cudaStream_t stream, int n, float a,
    const __half *x, __half *y) {
  const size_t threads = size_t(grid.x) * block.x;
  const size_t least_threads = 65536;  // Once packed, fewer would leave a GPU idle.
  if (threads <= 0x7fff0000 && threads * grid.y * block.y * grid.z * block.z >= least_threads && n > 0 &&
      size_t(x) % 16 == 0 && size_t(y) % 16 == 0 && halfconv::fits(a)) {
    grid.x = (grid.x + 7) / 8;
    saxpy_half_x8<<<grid, block, shared, stream>>>(size_t(n) < threads ? n : static_cast<int>(threads), a, x,
        y);
  } else {
    saxpy_half<<<grid, block, shared, stream>>>(n, a, x, y);
  }
}
#endif
