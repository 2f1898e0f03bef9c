// Accesses that may be misaligned, masked or shifted.

//@ load_any: load aligned
// Sixteen bytes at any even address, in at most four accesses. Twelve of them are whole words.
__device__ inline uint4 load_words(const char *from, bool may_be_odd) {
  const unsigned address = unsigned(reinterpret_cast<size_t>(from));
  if (address % 16 == 0) return *reinterpret_cast<const uint4 *>(from);
  const unsigned odd = may_be_odd ? address & 2 : 0, lead = (address + odd) & 4;
  const uint2 two = *reinterpret_cast<const uint2 *>(from + (odd + lead));
  const unsigned one = *reinterpret_cast<const unsigned *>(from + (odd + 8 - 2 * lead));
  const unsigned a = lead ? one : two.x, b = lead ? two.x : two.y, c = lead ? two.y : one;
  if (!odd) return make_uint4(a, b, c, *reinterpret_cast<const unsigned *>(from + 12));
  const unsigned short *ends = reinterpret_cast<const unsigned short *>(from);
  return make_uint4(__byte_perm(ends[0], a, 0x5410), __byte_perm(a, b, 0x5432), __byte_perm(b, c, 0x5432),
                    __byte_perm(c, ends[7], 0x5432));
}
template <int Width, class Element> __device__ inline pack<Element, Width> load_any(const Element *from) {
  pack<Element, Width> values;
  if (sizeof values % 16 == 0 && (sizeof(Element) == 2 || sizeof(Element) == 4)) {
#pragma unroll
    for (int at = 0; at < Width; at += 16 / sizeof(Element))
      reinterpret_cast<uint4 &>(values[at]) = load_words(reinterpret_cast<const char *>(from + at), sizeof(Element) == 2);
  } else if (halfconv::aligned<Width>(from)) {
    values = halfconv::load<Width>(from);
  } else {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) values[lane] = from[lane];
  }
  return values;
}

//@ load_inner: load_any copy
// A misaligned pack from the two that it lies across, if `is_inner` says that other threads read the rest of them.
template <int Width, class Element>
__device__ inline pack<Element, Width> load_inner(const Element *from, bool is_inner) {
  const int bytes = Width * sizeof(Element), count = bytes / 4;
  const unsigned offset = unsigned(reinterpret_cast<size_t>(from)) % bytes;
  if (!offset || !is_inner) return halfconv::load_any<Width>(from);
  alignas(16) unsigned words[2 * count];
  halfconv::copy<bytes>(words, from - offset / sizeof(Element));
  halfconv::copy<bytes>(words + count, from - offset / sizeof(Element) + Width);
#pragma unroll
  for (int step = count / 2; step; step /= 2)
#pragma unroll
    for (int word = 0; word < count + step; ++word) words[word] = offset & 4 * step ? words[word + step] : words[word];
  pack<Element, Width> values;
#pragma unroll
  for (int word = 0; word < count; ++word)
    reinterpret_cast<unsigned *>(&values)[word] = __funnelshift_r(words[word], words[word + 1], 8 * offset);
  return values;
}

//@ store_any: store aligned
// Sixteen bytes at any even address, in at most four accesses. Twelve of them are whole words.
__device__ inline void store_words(char *to, bool may_be_odd, uint4 words) {
  const unsigned address = unsigned(reinterpret_cast<size_t>(to));
  if (address % 16 == 0) return void(*reinterpret_cast<uint4 *>(to) = words);
  const unsigned odd = may_be_odd ? address & 2 : 0, lead = (address + odd) & 4;
  const unsigned a = __funnelshift_r(words.x, words.y, 8 * odd), b = __funnelshift_r(words.y, words.z, 8 * odd);
  const unsigned c = __funnelshift_r(words.z, words.w, 8 * odd);
  *reinterpret_cast<uint2 *>(to + (odd + lead)) = lead ? make_uint2(b, c) : make_uint2(a, b);
  *reinterpret_cast<unsigned *>(to + (odd + 8 - 2 * lead)) = lead ? a : c;
  if (!odd) return void(*reinterpret_cast<unsigned *>(to + 12) = words.w);
  reinterpret_cast<unsigned short *>(to)[0] = words.x & 0xffff;
  reinterpret_cast<unsigned short *>(to)[7] = words.w >> 16;
}
template <int Width, class Element> __device__ inline void store_any(Element *to, pack<Element, Width> values) {
  if (sizeof values % 16 == 0 && (sizeof(Element) == 2 || sizeof(Element) == 4)) {
#pragma unroll
    for (int at = 0; at < Width; at += 16 / sizeof(Element))
      store_words(reinterpret_cast<char *>(to + at), sizeof(Element) == 2, reinterpret_cast<uint4 &>(values[at]));
  } else if (halfconv::aligned<Width>(to)) {
    halfconv::store(to, values);
  } else {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) to[lane] = values[lane];
  }
}

//@ load_lanes: pack
template <int Width, class Element>
__device__ inline pack<Element, Width> load_lanes(const Element *from, pack<bool, Width> mask) {
  pack<Element, Width> values = {};
#pragma unroll
  for (int lane = 0; lane < Width; ++lane)
    if (mask[lane]) values[lane] = from[lane];
  return values;
}

//@ store_lanes: pack
// Never rewrites an inactive lane: its element may be another thread's.
template <int Width, class Element>
__device__ inline void store_lanes(Element *to, pack<Element, Width> values, pack<bool, Width> mask) {
#pragma unroll
  for (int lane = 0; lane < Width; ++lane)
    if (mask[lane]) to[lane] = values[lane];
}

//@ load_masked: load load_lanes aligned all
template <int Width, class Element>
__device__ inline pack<Element, Width> load_masked(const Element *from, pack<bool, Width> mask) {
  if (halfconv::all(mask) && halfconv::aligned<Width>(from)) return halfconv::load<Width>(from);
  return halfconv::load_lanes(from, mask);
}

//@ store_masked: store store_lanes aligned all
template <int Width, class Element>
__device__ inline void store_masked(Element *to, pack<Element, Width> values, pack<bool, Width> mask) {
  if (halfconv::all(mask) && halfconv::aligned<Width>(to)) return halfconv::store(to, values);
  halfconv::store_lanes(to, values, mask);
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
