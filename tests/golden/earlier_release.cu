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
#ifndef HALFCONV_COPY
#define HALFCONV_COPY
// Moves a pack in accesses of its own alignment, at most 16 bytes.
template <int Bytes> struct word { typedef uint4 type; };
template <> struct word<8> { typedef uint2 type; };
template <> struct word<4> { typedef unsigned type; };
template <> struct word<2> { typedef unsigned short type; };
template <int Bytes> __device__ inline void copy(void *to, const void *from) {
  typedef typename word<Bytes>::type Word;
#pragma unroll
  for (unsigned lane = 0; lane < Bytes / sizeof(Word); ++lane)
    static_cast<Word *>(to)[lane] = static_cast<const Word *>(from)[lane];
}
#endif
#ifndef HALFCONV_ALIGNED
#define HALFCONV_ALIGNED
template <int Width, class Element> __host__ __device__ inline bool aligned(const Element *start) {
  return reinterpret_cast<size_t>(start) % (sizeof(Element) * Width < 16 ? sizeof(Element) * Width : 16) == 0;
}
#endif
#ifndef HALFCONV_LOAD
#define HALFCONV_LOAD
template <int Width, class Element> __device__ inline pack<Element, Width> load(const Element *from) {
  pack<Element, Width> values;
  copy<sizeof values>(&values, from);
  return values;
}
#endif
#ifndef HALFCONV_STORE
#define HALFCONV_STORE
template <int Width, class Element> __device__ inline void store(Element *to, pack<Element, Width> values) {
  copy<sizeof values>(to, &values);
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
#ifndef HALFCONV_TAKES_BLOCK
#define HALFCONV_TAKES_BLOCK
#ifndef __CUDACC_RTC__
// A packed entry needs more registers than its original, and a block of over 256 threads may run out of them.
template <class Entry> bool takes_block(Entry *entry, dim3 block) {
  const unsigned threads = block.x * block.y * block.z;
  cudaFuncAttributes limits;
  if (threads <= 256) return true;
  return cudaFuncGetAttributes(&limits, entry) == cudaSuccess && int(threads) <= limits.maxThreadsPerBlock;
}
#endif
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

__global__ void earlier(int n, float a, const float *x, float *y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i] + y[i];
}

// halfconv: earlier with x and y stored as half. Takes the launch geometry of earlier.
__global__ void earlier_half(int n, float a, const __half *x, __half *y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) {
    if (halfconv::fits(a)) {
      y[i] = __hfma(__float2half(a), x[i], y[i]);
    } else {
      y[i] = __float2half(a * __half2float(x[i]) + __half2float(y[i]));
    }
  }
}

// halfconv: earlier_half, 8 threads in one. Launch with halfconv_launch_earlier.
__global__ void earlier_half_x8(int n, float a, const __half *x, __half *y, unsigned threads) {
  const unsigned first = (blockIdx.x * blockDim.x + threadIdx.x) * 8;
  if (first >= threads) return;
  int i = first;
  if (i + 7 < n) {
    const auto x_lanes = halfconv::load<8>(&x[i]);
    const auto y_lanes = halfconv::load<8>(&y[i]);
    halfconv::store(&y[i], halfconv::hfma(halfconv::broadcast<8>(__float2half(a)), x_lanes, y_lanes));
  } else {
    #pragma unroll 1
    for (int lane = 0; lane < 8; ++lane) {
      if (i + lane < n) y[i + lane] = __hfma(__float2half(a), x[i + lane], y[i + lane]);
    }
  }
}

#ifndef __CUDACC_RTC__
// Stands for earlier<<<grid, block, shared, stream>>>(...).
inline void halfconv_launch_earlier(dim3 grid, dim3 block, size_t shared, cudaStream_t stream, int n, float a,
    const __half *x, __half *y) {
  const size_t threads = size_t(grid.x) * block.x;
  if (threads % 8 == 0 && threads <= 0x7fffffff && threads * grid.y * block.y * grid.z * block.z >= 65536 &&
      halfconv::aligned<8>(x) && halfconv::aligned<8>(y) && halfconv::fits(a) &&
      halfconv::takes_block(earlier_half_x8, block)) {
    grid.x = (grid.x + 7) / 8;
    earlier_half_x8<<<grid, block, shared, stream>>>(n, a, x, y, unsigned(threads));
  } else {
    earlier_half<<<grid, block, shared, stream>>>(n, a, x, y);
  }
}
#endif
