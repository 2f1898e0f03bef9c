// Two partial sums in one word. As a pack, a loop would take them apart and join them in every iteration.

//@ word_plus_terms: pairs
template <int Width> __device__ inline unsigned word_plus_terms(unsigned word, pack<$scalar, Width> terms) {
  $pair &sums = reinterpret_cast<$pair &>(word);
#pragma unroll
  for (int pair = 0; pair < Width / 2; ++pair) sums = __hadd2_rn(sums, pairs(terms)[pair]);
  return word;
}

//@ word_plus_products: pairs
template <int Width>
__device__ inline unsigned word_plus_products(unsigned word, pack<$scalar, Width> first,
                                              pack<$scalar, Width> second) {
  $pair &sums = reinterpret_cast<$pair &>(word);
#pragma unroll
  for (int pair = 0; pair < Width / 2; ++pair) sums = __hfma2(pairs(first)[pair], pairs(second)[pair], sums);
  return word;
}

//@ word_total:
__device__ inline float word_total(unsigned word) {
  const $pair sums = reinterpret_cast<$pair &>(word);
  return __low2float(sums) + __high2float(sums);
}
