// Accesses that may be misaligned, masked or shifted.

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
