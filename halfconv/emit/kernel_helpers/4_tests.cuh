// Tests of addresses, arguments and types.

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
