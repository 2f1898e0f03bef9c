// What a warp needs to walk along a row.

//@ past_aligned:
template <class Element> __device__ inline int past_aligned(const Element *element, unsigned width) {
  return unsigned(reinterpret_cast<size_t>(element)) / unsigned(sizeof(Element)) % width;
}

//@ until_aligned:
// How many elements come before the first that starts a pack.
template <class Element> __device__ inline int until_aligned(const Element *row, unsigned width) {
  return (0u - unsigned(reinterpret_cast<size_t>(row))) / unsigned(sizeof(Element)) % width;
}

//@ load_across: pack
// The 16 bytes that start `shift` elements after the aligned `from`. Unless that is 0, it reads 32.
template <class Element>
__device__ inline pack<Element, 16 / sizeof(Element)> load_across(const Element *from, int shift) {
  uint4 a = reinterpret_cast<const uint4 *>(from)[0];
  if (shift) {
    uint4 b = reinterpret_cast<const uint4 *>(from)[1];
    // The compiler would split a load of which it needs three words.
    asm volatile("" ::"r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w));
    const unsigned bits = shift * 8 * sizeof(Element);
    if (bits & 64) a = make_uint4(a.z, a.w, b.x, b.y), b.x = b.z, b.y = b.w;
    if (bits & 32) a = make_uint4(a.y, a.z, a.w, b.x), b.x = b.y;
    if (bits & 31)
      a = make_uint4(__funnelshift_r(a.x, a.y, bits), __funnelshift_r(a.y, a.z, bits),
                     __funnelshift_r(a.z, a.w, bits), __funnelshift_r(a.w, b.x, bits));
  }
  pack<Element, 16 / sizeof(Element)> values;
  *reinterpret_cast<uint4 *>(&values) = a;
  return values;
}

//@ add_terms: pairs
template <int Width>
__device__ inline pack<$scalar, 2> add_terms(pack<$scalar, 2> sum, pack<$scalar, Width> terms) {
#pragma unroll
  for (int pair = 0; pair < Width / 2; ++pair) *pairs(sum) = __hadd2_rn(*pairs(sum), pairs(terms)[pair]);
  return sum;
}

//@ add_products: pairs
template <int Width>
__device__ inline pack<$scalar, 2> add_products(pack<$scalar, 2> sum, pack<$scalar, Width> first,
                                                pack<$scalar, Width> second) {
#pragma unroll
  for (int pair = 0; pair < Width / 2; ++pair)
    *pairs(sum) = __hfma2(pairs(first)[pair], pairs(second)[pair], *pairs(sum));
  return sum;
}

//@ keep_greatest: pairs
template <int Width>
__device__ inline pack<$scalar, 2> keep_greatest(pack<$scalar, 2> most, pack<$scalar, Width> values) {
#pragma unroll
  for (int pair = 0; pair < Width / 2; ++pair) *pairs(most) = __hmax2(*pairs(most), pairs(values)[pair]);
  return most;
}

//@ keep_least: pairs
template <int Width>
__device__ inline pack<$scalar, 2> keep_least(pack<$scalar, 2> least, pack<$scalar, Width> values) {
#pragma unroll
  for (int pair = 0; pair < Width / 2; ++pair) *pairs(least) = __hmin2(*pairs(least), pairs(values)[pair]);
  return least;
}

//@ held: pack copy
// A pack that is set by whole words, so that the compiler does not take it apart at a branch.
template <class Element, int Width> struct held : pack<Element, Width> {
  __device__ held() { *this = pack<Element, Width>{}; }
  __device__ void operator=(pack<Element, Width> values) { halfconv::copy<sizeof values>(this, &values); }
};

//@ across_warp:
// __shfl_xor_sync for a whole warp.
template <int Gap> __device__ inline float across_warp(float value) {
  float other;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;" : "=f"(other) : "f"(value), "n"(Gap));
  return other;
}

//@ warp_sum: across_warp
__device__ inline float warp_sum(float value) {
  value += across_warp<16>(value);
  value += across_warp<8>(value);
  value += across_warp<4>(value);
  value += across_warp<2>(value);
  value += across_warp<1>(value);
  return value;
}

//@ warp_max: across_warp
__device__ inline float warp_max(float value) {
  value = fmaxf(value, across_warp<16>(value));
  value = fmaxf(value, across_warp<8>(value));
  value = fmaxf(value, across_warp<4>(value));
  value = fmaxf(value, across_warp<2>(value));
  value = fmaxf(value, across_warp<1>(value));
  return value;
}

//@ warp_min: across_warp
__device__ inline float warp_min(float value) {
  value = fminf(value, across_warp<16>(value));
  value = fminf(value, across_warp<8>(value));
  value = fminf(value, across_warp<4>(value));
  value = fminf(value, across_warp<2>(value));
  value = fminf(value, across_warp<1>(value));
  return value;
}
