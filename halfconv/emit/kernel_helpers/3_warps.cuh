// Warp operations of packed threads.

//@ thread_rank:
__device__ inline unsigned thread_rank() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

//@ block_size:
__device__ inline unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }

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
