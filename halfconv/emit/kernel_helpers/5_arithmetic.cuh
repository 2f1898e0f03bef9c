// Arithmetic in the 16-bit formats.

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
