// The helpers that converted kernels call. A line `//@ name: needs` starts each one, and only those in
// use are emitted. Words after a dollar sign are filled in for the format and the operation.

//@ pack:
// One value for each thread that a packed thread stands for.
template <class Element, int Width>
struct alignas(sizeof(Element) * Width < 16 ? sizeof(Element) * Width : 16) pack {
  Element lanes[Width];
  __device__ Element &operator[](int lane) { return lanes[lane]; }
  __device__ Element operator[](int lane) const { return lanes[lane]; }
};

//@ copy:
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

//@ aligned:
template <int Width, class Element> __host__ __device__ inline bool aligned(const Element *start) {
  return reinterpret_cast<size_t>(start) % (sizeof(Element) * Width < 16 ? sizeof(Element) * Width : 16) == 0;
}

//@ load: pack copy
template <int Width, class Element> __device__ inline pack<Element, Width> load(const Element *from) {
  pack<Element, Width> values;
  copy<sizeof values>(&values, from);
  return values;
}

//@ store: pack copy
template <int Width, class Element> __device__ inline void store(Element *to, pack<Element, Width> values) {
  copy<sizeof values>(to, &values);
}

//@ load_any: load aligned
template <int Width, class Element> __device__ inline pack<Element, Width> load_any(const Element *from) {
  if (halfconv::aligned<Width>(from)) return halfconv::load<Width>(from);
  pack<Element, Width> values;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) values[lane] = from[lane];
  return values;
}

//@ store_any: store aligned
template <int Width, class Element> __device__ inline void store_any(Element *to, pack<Element, Width> values) {
  if (halfconv::aligned<Width>(to)) return halfconv::store(to, values);
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) to[lane] = values[lane];
}

//@ any: pack
template <int Width> __device__ inline bool any(pack<bool, Width> mask) {
  bool found = false;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) found |= mask[lane];
  return found;
}

//@ all: pack
template <int Width> __device__ inline bool all(pack<bool, Width> mask) {
  bool found = true;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) found &= mask[lane];
  return found;
}

//@ load_masked: load aligned all
template <int Width, class Element>
__device__ inline pack<Element, Width> load_masked(const Element *from, pack<bool, Width> mask) {
  if (halfconv::all(mask) && halfconv::aligned<Width>(from)) return halfconv::load<Width>(from);
  pack<Element, Width> values = {};
#pragma unroll
  for (int lane = 0; lane < Width; ++lane)
    if (mask[lane]) values[lane] = from[lane];
  return values;
}

//@ store_masked: store aligned all
// Never rewrites an inactive lane: its element may be another thread's.
template <int Width, class Element>
__device__ inline void store_masked(Element *to, pack<Element, Width> values, pack<bool, Width> mask) {
  if (halfconv::all(mask) && halfconv::aligned<Width>(to)) return halfconv::store(to, values);
#pragma unroll
  for (int lane = 0; lane < Width; ++lane)
    if (mask[lane]) to[lane] = values[lane];
}

//@ shifted: pack
// The pack at `from`, which is `Gap` elements on from `loaded`. Only the lanes that `loaded` lacks are loaded.
template <int Gap, int Width, class Element>
__device__ inline pack<Element, Width> shifted(pack<Element, Width> loaded, const Element *from) {
  pack<Element, Width> values;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane)
    values[lane] = lane + Gap >= 0 && lane + Gap < Width ? loaded[lane + Gap] : Element(from[lane]);
  return values;
}

//@ broadcast: pack
template <int Width, class Element> __device__ inline pack<Element, Width> broadcast(Element value) {
  pack<Element, Width> values;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) values[lane] = value;
  return values;
}

//@ select: pack
template <int Width, class Element>
__device__ inline pack<Element, Width> select(pack<bool, Width> mask, pack<Element, Width> chosen,
                                              pack<Element, Width> other) {
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) other[lane] = mask[lane] ? chosen[lane] : other[lane];
  return other;
}

//@ thread_rank:
__device__ inline unsigned thread_rank() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

//@ block_size:
__device__ inline unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }

//@ members: pack
// A pack for each member of a vector.
template <class Element, int Count, int Width> struct members {
  pack<Element, Width> packs[Count];
  __device__ pack<Element, Width> operator[](int member) const { return packs[member]; }
};

//@ copy_elements: copy
// In the widest accesses that `Count` and the address in memory allow.
template <int Count, class Element>
__device__ inline void copy_elements(Element *to, const Element *from, const Element *in_memory) {
  const int bytes = Count * sizeof(Element), step = bytes % 16 == 0 ? 16 : bytes % 8 == 0 ? 8 : bytes % 4 == 0 ? 4 : 2;
  if (reinterpret_cast<size_t>(in_memory) % step == 0) {
#pragma unroll
    for (int at = 0; at < Count; at += step / sizeof(Element)) halfconv::copy<step>(to + at, from + at);
  } else {
#pragma unroll
    for (int at = 0; at < Count; ++at) to[at] = from[at];
  }
}

//@ load_members: members copy_elements
template <int Count, int Width, class Element>
__device__ inline members<Element, Count, Width> load_members(const Element *from) {
  alignas(16) Element all[Count * Width];
  halfconv::copy_elements<Count * Width>(all, from, from);
  members<Element, Count, Width> values;
#pragma unroll
  for (int at = 0; at < Count * Width; ++at) values.packs[at % Count][at / Count] = all[at];
  return values;
}

//@ store_members: members copy_elements
template <int Count, int Width, class Element>
__device__ inline void store_members(Element *to, members<Element, Count, Width> values) {
  alignas(16) Element all[Count * Width];
#pragma unroll
  for (int at = 0; at < Count * Width; ++at) all[at] = values.packs[at % Count][at / Count];
  halfconv::copy_elements<Count * Width>(to, all, to);
}

//@ threads_of: thread_rank
// The 32 lanes of an original warp lie in 32 / Width neighbouring threads. These hold the lanes in `mask`.
template <int Width> __device__ inline unsigned threads_of(unsigned mask) {
  unsigned threads = 0;
#pragma unroll
  for (int thread = 0; thread < 32 / Width; ++thread)
    if (mask >> (thread * Width) & ((1u << Width) - 1)) threads |= 1u << thread;
  return threads << (halfconv::thread_rank() & (32 - 32 / Width));
}

//@ sync_warp:
__device__ inline void sync_warp(unsigned threads) { __syncwarp(threads); }

//@ shuffle_source:
// The lane that a shuffle points at. It may lie beyond the segment, and then the lane keeps its own value.
enum shuffle { shfl, shfl_up, shfl_down, shfl_xor };
template <shuffle Kind> __device__ inline int pointed_at(int lane, int selector, int segment) {
  selector &= 31;
  if (Kind == shfl) return (lane & -segment) | (selector & (segment - 1));
  return Kind == shfl_up ? lane - selector : Kind == shfl_down ? lane + selector : lane ^ selector;
}
template <shuffle Kind> __device__ inline int shuffle_source(int lane, int selector, int segment) {
  const int source = halfconv::pointed_at<Kind>(lane, selector, segment);
  return (Kind == shfl_up ? source >= (lane & -segment) : source <= (lane | (segment - 1))) ? source : lane;
}

//@ shuffled: pack thread_rank shuffle_source
// An original warp's shuffle, with one selector for all its lanes.
template <shuffle Kind, int Width, class Element>
__device__ inline pack<Element, Width> shuffled(unsigned threads, pack<Element, Width> values, int selector,
                                                int segment) {
  const int first = halfconv::thread_rank() * Width % 32;
  pack<Element, Width> result;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) {
    const int source = halfconv::shuffle_source<Kind>(first + lane, selector, segment);
    const int wanted = halfconv::pointed_at<Kind>(lane, selector, segment) & (Width - 1);
    Element value = values[0];
#pragma unroll
    for (int other = 1; other < Width; ++other)
      if (other == wanted) value = values[other];
    const bool is_here = Kind == shfl_xor && (selector & 31) < Width;
    if (!is_here) value = __shfl_sync(threads, value, source / Width, 32 / Width);
    result[lane] = source == first + lane ? values[lane] : value;
  }
  return result;
}

//@ gathered: pack thread_rank shuffle_source
// An original warp's shuffle, with a selector for each lane.
template <shuffle Kind, int Width, class Element>
__device__ inline pack<Element, Width> gathered(unsigned threads, pack<Element, Width> values,
                                                pack<int, Width> selectors, int segment) {
  const int first = halfconv::thread_rank() * Width % 32;
  pack<Element, Width> result = values;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) {
    const int source = halfconv::shuffle_source<Kind>(first + lane, selectors[lane], segment);
#pragma unroll
    for (int other = 0; other < Width; ++other) {
      const Element value = __shfl_sync(threads, values[other], source / Width, 32 / Width);
      if (other == source % Width) result[lane] = value;
    }
  }
  return result;
}

//@ ballot: pack thread_rank
template <int Width> __device__ inline unsigned ballot(unsigned threads, pack<bool, Width> votes) {
  const unsigned start = halfconv::thread_rank() & (32 - 32 / Width);
  unsigned result = 0;
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) {
    const unsigned voters = (__ballot_sync(threads, votes[lane]) & threads) >> start;
#pragma unroll
    for (int thread = 0; thread < 32 / Width; ++thread) result |= (voters >> thread & 1) << (thread * Width + lane);
  }
  return result;
}

//@ any_in_warp: any
template <int Width> __device__ inline bool any_in_warp(unsigned threads, pack<bool, Width> votes) {
  return __any_sync(threads, halfconv::any(votes));
}

//@ between:
template <class Element>
__device__ inline bool between(const Element *element, const Element *one_end, const Element *other_end) {
  return (element >= one_end && element <= other_end) || (element <= one_end && element >= other_end);
}

//@ overlap:
// Whether two runs of elements share a byte. Each is given by its two ends, in either order.
template <class First, class Second>
__device__ inline bool overlap(First *one, First *one_end, Second *other, Second *other_end) {
  const size_t a = reinterpret_cast<size_t>(one), b = reinterpret_cast<size_t>(one_end);
  const size_t c = reinterpret_cast<size_t>(other), d = reinterpret_cast<size_t>(other_end);
  return (a < b ? a : b) < (c < d ? d : c) + sizeof(Second) && (c < d ? c : d) < (a < b ? b : a) + sizeof(First);
}

//@ apart:
// Whether the packs that start at these elements share no byte.
template <int Width, class First, class Second> __device__ inline bool apart(First *first, Second *second) {
  const size_t one = reinterpret_cast<size_t>(first), other = reinterpret_cast<size_t>(second);
  return one + Width * sizeof(First) <= other || other + Width * sizeof(Second) <= one;
}

//@ apart_or_same: apart
template <int Width, class First, class Second> __device__ inline bool apart_or_same(First *first, Second *second) {
  const bool is_same = reinterpret_cast<size_t>(first) == reinterpret_cast<size_t>(second);
  return (is_same && sizeof(First) == sizeof(Second)) || halfconv::apart<Width>(first, second);
}

//@ disjoint:
// Whether `one[one_first .. one_end)` and `other[other_first .. other_end)` share no byte.
template <class One, class Other>
bool disjoint(One *one, long long one_first, long long one_end, Other *other, long long other_first,
              long long other_end) {
  const long long gap = reinterpret_cast<size_t>(other) - reinterpret_cast<size_t>(one);
  const long long one_size = sizeof(One), other_size = sizeof(Other);
  return one_end * one_size <= gap + other_first * other_size || gap + other_end * other_size <= one_first * one_size;
}

//@ fits:
// Whether rounding to half costs no more than the last digit.
__host__ __device__ inline bool fits(float value) {
  return value == 0 || (fabsf(value) >= 6.103515625e-5f && fabsf(value) <= 65504.0f);
}

//@ takes_block:
#ifndef __CUDACC_RTC__
// A packed entry needs more registers than its original, and a block of over 256 threads may run out of them.
template <class Entry> bool takes_block(Entry *entry, dim3 block) {
  const unsigned threads = block.x * block.y * block.z;
  cudaFuncAttributes limits;
  if (threads <= 256) return true;
  return cudaFuncGetAttributes(&limits, entry) == cudaSuccess && int(threads) <= limits.maxThreadsPerBlock;
}
#endif

//@ same_code:
// Whether two pieces of code expand alike.
__host__ __device__ constexpr bool same_code(const char *first, const char *second) {
  return *first == *second && (!*first || same_code(first + 1, second + 1));
}
#define HALFCONV_QUOTED(code) #code
#define HALFCONV_SAME_CODE_AS(first, second) halfconv::same_code(HALFCONV_QUOTED(first), HALFCONV_QUOTED(second))

//@ is_same:
// NVRTC has no <type_traits>.
template <class First, class Second> struct is_same { static constexpr bool value = false; };
template <class First> struct is_same<First, First> { static constexpr bool value = true; };

//@ constant:
template <class Type, Type Value> struct constant {};

//@ only_if:
// Chooses among the conversions of one template by its arguments.
template <bool Holds, class Type> struct only_if {};
template <class Type> struct only_if<true, Type> { typedef Type type; };

//@ refreshed:
// `held`, unless another pointer has since overwritten the element that it was stored to.
__device__ inline float refreshed(float held, $scalar stored) {
  return $to_float($from_float(held)) == $to_float(stored) ? held : $to_float(stored);
}

//@ fused:
// GPUs before sm_80 have no fused multiply-add for this format.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
__device__ inline $scalar fused($scalar first, $scalar second, $scalar third) {
  return $from_float(fmaf($to_float(first), $to_float(second), $to_float(third)));
}
__device__ inline $pair fused($pair first, $pair second, $pair third) {
  return $pair(fused(first.x, second.x, third.x), fused(first.y, second.y, third.y));
}
#else
__device__ inline $scalar fused($scalar first, $scalar second, $scalar third) {
  return __hfma(first, second, third);
}
__device__ inline $pair fused($pair first, $pair second, $pair third) {
  return __hfma2(first, second, third);
}
#endif

//@ pairs: pack
template <int Width> __device__ inline $pair *pairs(pack<$scalar, Width> &values) {
  return reinterpret_cast<$pair *>(&values);
}

//@ rounded: pairs
template <int Width> __device__ inline pack<$scalar, Width> to_$format(pack<float, Width> values) {
  pack<$scalar, Width> result;
#pragma unroll
  for (int pair = 0; pair < Width / 2; ++pair)
    pairs(result)[pair] = $from_floats(values[2 * pair], values[2 * pair + 1]);
  return result;
}

//@ operation: pairs
template <int Width>
__device__ inline pack<$scalar, Width> $name($parameters) {
#pragma unroll
  for (int pair = 0; pair < Width / 2; ++pair)
    pairs(first)[pair] = $intrinsic($arguments);
  return first;
}

//@ comparison: pairs
template <int Width>
__device__ inline pack<bool, Width> $name($parameters) {
  pack<bool, Width> mask;
#pragma unroll
  for (int pair = 0; pair < Width / 2; ++pair) {
    const unsigned bits = $intrinsic($arguments);
    mask[2 * pair] = (bits & 0xffff) != 0;
    mask[2 * pair + 1] = (bits >> 16) != 0;
  }
  return mask;
}
