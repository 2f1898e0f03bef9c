// One explicit step of heat diffusion.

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
#ifndef HALFCONV_ANY
#define HALFCONV_ANY
template <int Width> __device__ inline bool any(pack<bool, Width> mask) {
  bool found = false;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) found |= mask[lane];
  return found;
}
#endif
#ifndef HALFCONV_LOAD_LANES
#define HALFCONV_LOAD_LANES
template <int Width, class Element>
__device__ inline pack<Element, Width> load_lanes(const Element *from, pack<bool, Width> mask) {
  pack<Element, Width> values = {};
#pragma unroll
  for (int lane = 0; lane < Width; ++lane)
    if (mask[lane]) values[lane] = from[lane];
  return values;
}
#endif
#ifndef HALFCONV_STORE_LANES
#define HALFCONV_STORE_LANES
// Never rewrites an inactive lane: its element may be another thread's.
template <int Width, class Element>
__device__ inline void store_lanes(Element *to, pack<Element, Width> values, pack<bool, Width> mask) {
#pragma unroll
  for (int lane = 0; lane < Width; ++lane)
    if (mask[lane]) to[lane] = values[lane];
}
#endif
#ifndef HALFCONV_SHIFTED
#define HALFCONV_SHIFTED
// The pack at `from`, which is `Gap` elements on from `loaded`. Only the lanes that `loaded` lacks are loaded.
template <int Gap, int Width, class Element>
__device__ inline pack<Element, Width> shifted(pack<Element, Width> loaded, const Element *from) {
  pack<Element, Width> values;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane)
    values[lane] = lane + Gap >= 0 && lane + Gap < Width ? loaded[lane + Gap] : Element(from[lane]);
  return values;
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
#ifndef HALFCONV_ROUNDED_HALF
#define HALFCONV_ROUNDED_HALF
template <int Width> __device__ inline pack<__half, Width> to_half(pack<float, Width> values) {
  pack<__half, Width> result;
#pragma unroll
  for (int pair = 0; pair < Width / 2; ++pair)
    pairs(result)[pair] = __floats2half2_rn(values[2 * pair], values[2 * pair + 1]);
  return result;
}
#endif
}  // namespace halfconv

#define AT(x, y) ((y) * WIDTH + (x))
#ifndef WIDTH
#define WIDTH 256
#endif
typedef float real;

#pragma halfconv range(before, 0, 100)
__global__ void diffuse(const real *__restrict__ before, real *__restrict__ after, int height, real rate) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < 1 || y < 1 || x >= WIDTH - 1 || y >= height - 1) return;  // The edge is held fixed.

  // Five-point Laplacian.
  real centre = before[AT(x, y)];
  real around = before[AT(x - 1, y)] + before[AT(x + 1, y)] + before[AT(x, y - 1)] + before[AT(x, y + 1)];
  after[AT(x, y)] = centre + rate * (around - 4 * centre);
}

// halfconv: diffuse with before and after stored as half. Takes the launch geometry of diffuse.
__global__ void diffuse_half(const __half *__restrict__ before, __half *__restrict__ after, int height,
    real rate) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < 1 || y < 1 || x >= WIDTH - 1 || y >= height - 1) return;  // The edge is held fixed.

  // Five-point Laplacian.
  real centre = __half2float(before[AT(x, y)]);
  real around = __half2float(before[AT(x - 1, y)]) + __half2float(before[AT(x + 1, y)]) +
      __half2float(before[AT(x, y - 1)]) + __half2float(before[AT(x, y + 1)]);
  after[AT(x, y)] = __float2half(centre + rate * (around - 4 * centre));
}

// halfconv: diffuse_half, 8 threads in one. Launch with halfconv_launch_diffuse.
__global__ void diffuse_half_x8(const __half *__restrict__ before, __half *__restrict__ after, int height,
    real rate, unsigned threads) {
  const unsigned first = (blockIdx.x * blockDim.x + threadIdx.x) * 8;
  if (first >= threads) return;
  const int x = first;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  // The edge is held fixed.
  if (x >= 1 && y >= 1 && x + 7 < WIDTH - 1 && y < height - 1) {
    // Five-point Laplacian.
    const auto before_lanes = halfconv::load<8>(&before[AT(x, y)]);
    halfconv::pack<float, 8> centre;
    #pragma unroll
    for (int lane = 0; lane < 8; ++lane) centre[lane] = __half2float(before_lanes[lane]);
    const auto before_minus_WIDTH = halfconv::load<8>(&before[AT(x, y - 1)]);
    const auto before_plus_WIDTH = halfconv::load<8>(&before[AT(x, y + 1)]);
    const auto before_minus_1 = halfconv::shifted<-1>(before_lanes, &before[AT(x - 1, y)]);
    const auto before_plus_1 = halfconv::shifted<1>(before_lanes, &before[AT(x + 1, y)]);
    halfconv::pack<float, 8> around;
    halfconv::pack<float, 8> result;
    #pragma unroll
    for (int lane = 0; lane < 8; ++lane) {
      around[lane] = __half2float(before_minus_1[lane]) + __half2float(before_plus_1[lane]) +
          __half2float(before_minus_WIDTH[lane]) + __half2float(before_plus_WIDTH[lane]);
      result[lane] = centre[lane] + rate * (around[lane] - 4 * centre[lane]);
    }
    halfconv::store(&after[AT(x, y)], halfconv::to_half(result));
  } else if (x + 7 >= 1 && y >= 1 && x < WIDTH - 1 && y < height - 1) {
    halfconv::pack<bool, 8> taken;
    #pragma unroll
    for (int lane = 0; lane < 8; ++lane) {
      taken[lane] = x + lane >= 1 && y >= 1 && x + lane < WIDTH - 1 && y < height - 1;
    }
    if (halfconv::any(taken)) {
      // Five-point Laplacian.
      const auto before_lanes = halfconv::load_lanes(&before[AT(x, y)], taken);
      halfconv::pack<float, 8> centre = {};
      #pragma unroll
      for (int lane = 0; lane < 8; ++lane) {
        if (taken[lane]) centre[lane] = __half2float(before_lanes[lane]);
      }
      const auto before_minus_WIDTH = halfconv::load_lanes(&before[AT(x, y - 1)], taken);
      const auto before_plus_WIDTH = halfconv::load_lanes(&before[AT(x, y + 1)], taken);
      const auto before_minus_1 = halfconv::load_lanes(&before[AT(x - 1, y)], taken);
      const auto before_plus_1 = halfconv::load_lanes(&before[AT(x + 1, y)], taken);
      halfconv::pack<float, 8> around = {};
      halfconv::pack<float, 8> result = {};
      #pragma unroll
      for (int lane = 0; lane < 8; ++lane) {
        if (taken[lane]) {
          around[lane] = __half2float(before_minus_1[lane]) + __half2float(before_plus_1[lane]) +
              __half2float(before_minus_WIDTH[lane]) + __half2float(before_plus_WIDTH[lane]);
          result[lane] = centre[lane] + rate * (around[lane] - 4 * centre[lane]);
        }
      }
      halfconv::store_lanes(&after[AT(x, y)], halfconv::to_half(result), taken);
    }
  }
}

#ifndef __CUDACC_RTC__
// Stands for diffuse<<<grid, block, shared, stream>>>(...).
inline void halfconv_launch_diffuse(dim3 grid, dim3 block, size_t shared, cudaStream_t stream,
    const __half *__restrict__ before, __half *__restrict__ after, int height, real rate) {
  const size_t threads = size_t(grid.x) * block.x;
  const size_t least_threads = 65536;  // Once packed, fewer would leave a GPU idle.
  if (threads % 8 == 0 && threads <= 0x7fffffff &&
      threads * grid.y * block.y * grid.z * block.z >= least_threads && WIDTH % 8 == 0 &&
      size_t(before) % 16 == 0 && size_t(after) % 16 == 0 && halfconv::takes_block(diffuse_half_x8, block)) {
    grid.x = (grid.x + 7) / 8;
    diffuse_half_x8<<<grid, block, shared, stream>>>(before, after, height, rate, unsigned(threads));
  } else {
    diffuse_half<<<grid, block, shared, stream>>>(before, after, height, rate);
  }
}
#endif
