// Sums over a grid.

//@ sum_of: pack
// Adds pairs in half, in a tree of five levels. If that overflows, it adds them again in float.
__device__ inline float sum_of(const pack<__half, 8> (&packs)[8]) {
  __half2 tree[63];
#pragma unroll
  for (int at = 0; at < 32; ++at) tree[at] = reinterpret_cast<const __half2 *>(packs)[at];
#pragma unroll
  for (int at = 0; at < 31; ++at) tree[32 + at] = __hadd2(tree[2 * at], tree[2 * at + 1]);
  float sum = __low2float(tree[62]) + __high2float(tree[62]);
  if (fabsf(sum) <= 2 * 65504.0f) return sum;
  sum = 0;
#pragma unroll
  for (int at = 0; at < 32; ++at) sum += __low2float(tree[at]) + __high2float(tree[at]);
  return sum;
}
