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

//@ load: pack
template <int Width, class Element> __device__ inline pack<Element, Width> load(const Element *from) {
  return *reinterpret_cast<const pack<Element, Width> *>(from);
}

//@ store: pack
template <int Width, class Element> __device__ inline void store(Element *to, pack<Element, Width> values) {
  *reinterpret_cast<pack<Element, Width> *>(to) = values;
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
