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
#ifndef HALFCONV_STRIP
#define HALFCONV_STRIP
// The array is read as lines of `pitch` elements, a whole number of packs, so every access is aligned whatever
// the length of a row. The element below is then one line on and `row_skew` to the right.
struct strip {
  int length, pitch, row_skew;
  int first, end, first_column, end_column;  // Of the elements to work out.
  int start, column;                         // Of this thread's first pack.
  bool is_leftmost, is_rightmost, is_spare;  // The first two have no neighbour to shuffle with on that side.
};
#endif
#ifndef HALFCONV_STRIP_OF
#define HALFCONV_STRIP_OF
template <int Width, int Rows>
__device__ inline strip strip_of(int length, int first_row, int end_row, int first_column, int end_column) {
  strip own;
  own.length = length;
  own.pitch = (length + Width / 2 - 1) & -Width;
  own.row_skew = length - own.pitch;
  own.first = first_row * length + first_column;
  own.end = (end_row - 1) * length + end_column;
  own.first_column = first_column;
  own.end_column = end_column;
  // With an even number of threads to a line, none is both leftmost and rightmost.
  const unsigned across = unsigned(own.pitch + Width) / (2 * Width) * 2;
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, down = thread / across, along = thread - down * across;
  own.start = (first_row * length & -Width) + down * Rows * own.pitch + along * Width;
  own.column = unsigned(own.start) % unsigned(length);
  own.is_leftmost = along == 0 || threadIdx.x % 32 == 0;
  own.is_rightmost = along == across - 1 || threadIdx.x % 32 == 31;
  own.is_spare = int(along * Width) == own.pitch;
  return own;
}
#endif
#ifndef HALFCONV_WINDOW
#define HALFCONV_WINDOW
// On each line, a pack and `Side` words of each of its neighbours.
template <class Element, int Lines, int Side> struct window {
  unsigned words[Lines][Side + 4 + Side];
};
#endif
#ifndef HALFCONV_LOAD_WINDOW
#define HALFCONV_LOAD_WINDOW
template <int Words, class Element>
__device__ inline void load_part(unsigned *words, const Element *buffer, int at, int first, int end, bool is_inside) {
  const int count = Words * 4 / sizeof(Element);
  pack<Element, count> values = {};
  if (is_inside || (at >= first && at + count <= end)) {
    halfconv::copy<4 * Words>(&values, buffer + at);
  } else if (at + count > first && at < end) {
#pragma unroll
    for (int lane = 0; lane < count; ++lane)
      if (at + lane >= first && at + lane < end) values[lane] = buffer[at + lane];
  }
#pragma unroll
  for (int word = 0; word < Words; ++word) words[word] = reinterpret_cast<unsigned *>(&values)[word];
}
template <bool IsInside, class Element, int Lines, int Side>
__device__ inline void load_lines(window<Element, Lines, Side> &lines, const Element *buffer, strip own, int top,
                                  int first, int end) {
  const int width = 16 / sizeof(Element), beside = own.is_leftmost ? -Side * width / 4 : width;
#pragma unroll
  for (int line = 0; line < Lines; ++line)
    load_part<4>(lines.words[line] + Side, buffer, top + line * own.pitch, first, end, IsInside);
  if (!Side || !(own.is_leftmost || own.is_rightmost)) return;
#pragma unroll
  for (int line = 0; line < Lines; ++line)
    load_part<Side + !Side>(lines.words[line], buffer, top + beside + line * own.pitch, first, end, IsInside);
}
// The stencil reads from `least` to `greatest` elements on from its centre. Nothing outside that range is touched.
template <int Top, int Lines, int Side, class Element>
__device__ inline window<Element, Lines, Side> load_window(const Element *buffer, strip own, int least, int greatest) {
  const int width = 16 / sizeof(Element), top = own.start + Top * own.pitch;
  const int first = own.first + least, end = own.end + greatest;
  window<Element, Lines, Side> lines = {};
  if (top - width >= first && top + (Lines - 1) * own.pitch + 2 * width <= end)
    load_lines<true>(lines, buffer, own, top, first, end);
  else
    load_lines<false>(lines, buffer, own, top, first, end);
  return lines;
}
#endif
#ifndef HALFCONV_WITH_SIDES
#define HALFCONV_WITH_SIDES
// Fills in `reach` elements on each side of each pack.
template <class Element, int Lines, int Side>
__device__ inline window<Element, Lines, Side> with_sides(window<Element, Lines, Side> lines, strip own, int reach) {
#pragma unroll
  for (int line = 0; line < Lines; ++line) {
    unsigned *words = lines.words[line], loaded[Side];
#pragma unroll
    for (int word = 0; word < Side; ++word) loaded[word] = words[word];
#pragma unroll
    for (int word = 0; word < Side; ++word) {
      if (4 * word >= reach * int(sizeof(Element))) continue;
      const unsigned left = __shfl_up_sync(~0u, words[Side + 3 - word], 1);
      const unsigned right = __shfl_down_sync(~0u, words[Side + word], 1);
      words[Side - 1 - word] = own.is_leftmost ? loaded[Side - 1 - word] : left;
      words[Side + 4 + word] = own.is_rightmost ? loaded[word] : right;
    }
  }
  return lines;
}
#endif
#ifndef HALFCONV_PACK_AT
#define HALFCONV_PACK_AT
// The pack that starts `shift` elements along a line. Both are constants once loops are unrolled.
template <class Element, int Lines, int Side>
__device__ inline pack<Element, 16 / sizeof(Element)> pack_at(const window<Element, Lines, Side> &lines, int line,
                                                              int shift) {
  const int byte = 4 * Side + shift * int(sizeof(Element));
  const unsigned *words = lines.words[line] + byte / 4;
  pack<Element, 16 / sizeof(Element)> values;
#pragma unroll
  for (int word = 0; word < 4; ++word)
    reinterpret_cast<unsigned *>(&values)[word] = byte % 4 ? __byte_perm(words[word], words[word + 1], 0x5432) : words[word];
  return values;
}
#endif
#ifndef HALFCONV_STORE_STRIP
#define HALFCONV_STORE_STRIP
// A bit for each lane from `first` to below `end`.
template <int Width> __device__ inline unsigned lanes_between(int first, int end) {
  return ~(~0u << (end < 0 ? 0 : end < Width ? end : Width)) & ~0u << (first < 0 ? 0 : first < Width ? first : Width);
}
template <class Element, int Width, int Rows>
__device__ inline void store_strip(Element *buffer, strip own, const pack<Element, Width> (&values)[Rows]) {
  if (own.is_spare) return;
  const int last_column = own.column - (Rows - 1) * own.row_skew;
  if (own.start >= own.first && own.start + (Rows - 1) * own.pitch + Width <= own.end &&
      (own.row_skew > 0 ? last_column : own.column) >= own.first_column &&
      (own.row_skew > 0 ? own.column : last_column) + Width <= own.end_column) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) halfconv::store(buffer + (own.start + row * own.pitch), values[row]);
    return;
  }
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    const int at = own.start + row * own.pitch, left = own.first_column - own.column, right = own.end_column - own.column;
    if (left <= 0 && right >= Width && at >= own.first && at < own.end) {
      halfconv::store(buffer + at, values[row]);
    } else {  // A pack may hold the end of one row and the start of the next.
      unsigned mask = lanes_between<Width>(left, right) | lanes_between<Width>(left + own.length, right + own.length);
      mask &= lanes_between<Width>(own.first - at, own.end - at);
      typedef typename word<sizeof(Element)>::type Bits;
      const unsigned *words = reinterpret_cast<const unsigned *>(&values[row]);
#pragma unroll
      for (int lane = 0; lane < Width; ++lane)
        if (mask & 1 << lane)
          reinterpret_cast<Bits *>(buffer + at)[lane] = Bits(words[lane * 4 / Width] >> lane * 128 / Width % 32);
    }
    own.column -= own.row_skew;
    own.column += own.column < 0 ? own.length : own.column >= own.length ? -own.length : 0;
  }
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

// halfconv: diffuse_half, with 8 rows to a thread and their neighbours in registers, 8 threads in one. Launch
// with halfconv_launch_diffuse.
__global__ void __launch_bounds__(128) diffuse_half_strips(const __half *__restrict__ before,
    __half *__restrict__ after, int height, real rate) {
  const halfconv::strip own = halfconv::strip_of<8, 8>(WIDTH, 1, height - 1, 1, WIDTH - 1);
  const auto before_loaded = halfconv::load_window<-1, 10, 2>(before, own, -WIDTH, WIDTH);
  halfconv::pack<__half, 8> after_strip[8];
  // A copy for each remainder of a row's length, so that every shift is a constant.
  #pragma unroll
  for (int skew = -3; skew < 5; ++skew) {
    if (skew == own.row_skew) {
      const auto before_window = halfconv::with_sides(before_loaded, own, skew >= -2 && skew <= 2 ? 2 : 4);
      #pragma unroll
      for (int line = 0; line < 8; ++line) {
        const auto before_here = halfconv::pack_at(before_window, line + 1, 0);
        const auto before_left = halfconv::pack_at(before_window, line + 1, -1);
        const auto before_right = halfconv::pack_at(before_window, line + 1, 1);
        const auto before_up = halfconv::pack_at(before_window, line, -skew);
        const auto before_down = halfconv::pack_at(before_window, line + 2, skew);
        // The edge is held fixed.

        // Five-point Laplacian.
        halfconv::pack<float, 8> centre;
        halfconv::pack<float, 8> around;
        halfconv::pack<float, 8> result;
        #pragma unroll
        for (int lane = 0; lane < 8; ++lane) {
          centre[lane] = __half2float(before_here[lane]);
          around[lane] = __half2float(before_left[lane]) + __half2float(before_right[lane]) +
              __half2float(before_up[lane]) + __half2float(before_down[lane]);
          result[lane] = centre[lane] + rate * (around[lane] - 4 * centre[lane]);
        }
        after_strip[line] = halfconv::to_half(result);
      }
    }
  }
  halfconv::store_strip(after, own, after_strip);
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
  const long long threads_x = 1ll * grid.x * block.x;
  const long long threads_y = 1ll * grid.y * block.y;
  const long long most_positions = 1 << 30;  // So that an int holds a surplus thread's position too.
  const size_t threads = size_t(grid.x) * block.x;
  const size_t least_threads = 65536;  // Once packed, fewer would leave a GPU idle.
  if (WIDTH >= 16 && height >= 3 && threads_y + 1 >= height && threads_x + 1 >= WIDTH &&
      WIDTH <= most_positions && (long long)height - 1 <= most_positions && threads_y <= most_positions &&
      threads_x <= most_positions && ((long long)height + 63) * WIDTH <= most_positions &&
      size_t(before) % 16 == 0 && size_t(after) % 16 == 0) {
    diffuse_half_strips<<<dim3(unsigned(((((long long)WIDTH * height + 6 - (long long)WIDTH * 2) /
        (((long long)WIDTH + 3) / 8 * 64) + 1) * ((((long long)WIDTH + 3) / 8 + 1) / 2 * 2) + 127) / 128)),
        dim3(128), 0, stream>>>(before, after, height, rate);
  } else if (threads % 8 == 0 && threads <= 0x7fffffff &&
      threads * grid.y * block.y * grid.z * block.z >= least_threads && WIDTH % 8 == 0 &&
      size_t(before) % 16 == 0 && size_t(after) % 16 == 0 && halfconv::takes_block(diffuse_half_x8, block)) {
    grid.x = (grid.x + 7) / 8;
    diffuse_half_x8<<<grid, block, shared, stream>>>(before, after, height, rate, unsigned(threads));
  } else {
    diffuse_half<<<grid, block, shared, stream>>>(before, after, height, rate);
  }
}
#endif
