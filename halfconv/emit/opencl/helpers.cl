// The helpers that converted OpenCL kernels call. A line `//@ name:` starts each one. OpenCL C has no
// templates and no overloading, so each is written out for the types, width and address space in use.

//@ real:
// Arithmetic is done in half where the device can, and in float elsewhere.
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef half halfconv_real;
#define halfconv_as_real convert_half
#else
typedef float halfconv_real;
#define halfconv_as_real convert_float
#endif

//@ reals:
#ifdef cl_khr_fp16
typedef half$width halfconv_real$width;
#define halfconv_as_real$width convert_half$width
#define halfconv_as_mask$width convert_short$width
#else
typedef float$width halfconv_real$width;
#define halfconv_as_real$width convert_float$width
#define halfconv_as_mask$width convert_int$width
#endif

//@ vload_half:
#if defined(POCL_DEVICE_ADDRESS_BITS) && defined(__x86_64__)  // pocl's built-in faults unless aligned.
#define $name(at, from) ({ ushort$width halfconv_bits; \
  __builtin_memcpy(&halfconv_bits, (from) + $width * (size_t)(at), sizeof halfconv_bits); \
  vload_half$width(0, (const half *)&halfconv_bits); })
#else
#define $name vload_half$width
#endif

//@ vstore_half:
#if defined(POCL_DEVICE_ADDRESS_BITS) && defined(__x86_64__)  // pocl's built-in faults unless aligned.
#define $name(value, at, to) ({ ushort$width halfconv_bits; \
  vstore_half$width(value, 0, (half *)&halfconv_bits); \
  __builtin_memcpy((to) + $width * (size_t)(at), &halfconv_bits, sizeof halfconv_bits); })
#else
#define $name vstore_half$width
#endif

//@ round_half:
static inline float$width $name(float$width value) {
  ushort$width bits;
  vstore_half$width(value, 0, (half *)&bits);
  return vload_half$width(0, (const half *)&bits);
}

//@ round_one_half:
// Through a vector, for which a CPU has an instruction.
static inline float $name(float value) { return $round((float4)(value)).s0; }

//@ round_real:
static inline $real $name(float$width value) {
#ifdef cl_khr_fp16
  return convert_half$width(value);
#else
  return $round(value);
#endif
}

//@ from_bfloat16:
static inline float$width $name(ushort$width bits) { return as_float$width(convert_uint$width(bits) << 16); }

//@ to_bfloat16:
// Rounds to nearest, ties to even. A NaN stays one.
static inline ushort$width $name(float$width value) {
  const uint$width bits = as_uint$width(value), nearest = bits + 0x7fffu + (bits >> 16 & 1u);
  return convert_ushort$width(((bits & 0x7fffffffu) > 0x7f800000u ? (uint$width)(0x7fff0000u) : nearest) >> 16);
}

//@ product:
// A product that is not fused with the sum around it.
static inline $pack $name($pack first, $pack second) { return first * second; }

//@ compared:
// Adding zero changes no comparison. It keeps the compiler from comparing emulated halves lane by lane.
static inline $pack $name($pack values) { return values + 0.0f; }

//@ compared_real:
static inline $pack $name($pack values) {
#ifdef cl_khr_fp16
  return values;
#else
  return $compared(values);
#endif
}

//@ fma_real:
// Where half has no fused operation it is emulated, slowly. The product of two halves is exact in float.
static inline $pack $name($pack first, $pack second, $pack third) {
#if defined(cl_khr_fp16) && defined(FP_FAST_FMA_HALF)
  return fma(first, second, third);
#else
  return $as_real(convert_float$width(first) * convert_float$width(second) + convert_float$width(third));
#endif
}

//@ fma_float:
static inline $pack $name($pack first, $pack second, $pack third) { return first * second + third; }

//@ double:
// The type of a literal such as 0.5.
#if defined(cl_khr_fp64) || defined(__opencl_c_fp64)
typedef double$width $name;
#else
typedef float$width $name;
#endif

//@ same_code:
// Whether two pieces of code expand alike. Standard C can compare only their lengths.
#define halfconv_quoted(code) #code
#if defined(__clang_major__) && __clang_major__ >= 15
#define $name(first, second) !__builtin_strcmp(halfconv_quoted(first), halfconv_quoted(second))
#else
#define $name(first, second) sizeof halfconv_quoted(first) == sizeof halfconv_quoted(second)
#endif

//@ fits:
// Whether rounding to half costs no more than the last digit.
static inline bool $name(float value) {
  return value == 0 || (fabs(value) >= 6.103515625e-5f && fabs(value) <= 65504.0f);
}

//@ refreshed:
// `held`, unless another pointer has since overwritten the element that it was stored to.
static inline float $name(float held, float stored) { return $rounded == stored ? held : stored; }

//@ between:
static inline bool $name(uintptr_t element, uintptr_t one_end, uintptr_t other_end) {
  return (element >= one_end && element <= other_end) || (element <= one_end && element >= other_end);
}

//@ overlap:
// Whether two runs of elements share a byte. Each is given by its two ends, in either order.
static inline bool $name(ulong one, ulong one_end, uint one_size, ulong other, ulong other_end, uint other_size) {
  return min(one, one_end) < max(other, other_end) + other_size && min(other, other_end) < max(one, one_end) + one_size;
}

//@ apart:
// Whether these two runs of bytes share none.
static inline bool $name(uintptr_t first, uint first_size, uintptr_t second, uint second_size) {
  return first + first_size <= second || second + second_size <= first;
}

//@ apart_or_same:
static inline bool $name(uintptr_t first, uint first_size, uintptr_t second, uint second_size) {
  return (first == second && first_size == second_size) || $apart(first, first_size, second, second_size);
}

//@ thread_rank:
static inline uint $name(void) {
  return get_local_id(0) + get_local_size(0) * (get_local_id(1) + get_local_size(1) * get_local_id(2));
}

//@ block_size:
static inline uint $name(void) { return get_local_size(0) * get_local_size(1) * get_local_size(2); }

//@ active_lanes:
// Each lane's number, or an active lane's in place of an inactive one's. A CPU would mispredict a test of each.
static inline int$width $name(int$width mask) {
  const int$width lanes = (int$width)($lanes), active = lanes & mask;
  return select((int$width)($last), lanes, mask);
}

//@ load_masked:
// Never reads an inactive lane's element, which need not exist.
static inline $pack $name(${pointer}from, int$width mask) {
  if (all(mask)) return $whole;
  if (!any(mask)) return 0;
  const int$width lanes = $active(mask);
  $bits bits;
  #pragma unroll
  for (int lane = 0; lane < $width; ++lane)
    (($unit *)&bits)[lane] = ((${space}const $unit *)from)[((const int *)&lanes)[lane]];
  return $own;
}

//@ store_masked:
// Never rewrites an inactive lane: its element may be another work-item's.
static inline void $name(${pointer}to, $pack values, int$width mask) {
  if (all(mask)) {
    $whole;
  } else if (any(mask)) {
    const int$width lanes = $active(mask);
    $bits bits;
    $own;
    #pragma unroll
    for (int lane = 0; lane < $width; ++lane) {
      const int at = ((const int *)&lanes)[lane];
      (($space$unit *)to)[at] = (($unit *)&bits)[at];
    }
  }
}

//@ load_flags:
static inline int$width $name(${pointer}from, int$width mask) {
  for (int lane = 0; lane < $width; ++lane)
    if (((int *)&mask)[lane]) ((int *)&mask)[lane] = from[lane] ? -1 : 0;
  return mask;
}

//@ store_flags:
static inline void $name(${pointer}to, int$width values, int$width mask) {
  for (int lane = 0; lane < $width; ++lane)
    if (((int *)&mask)[lane]) to[lane] = ((int *)&values)[lane];
}

//@ members:
// A pack for each member of a vector.
typedef struct { $pack packs[$count]; } $name;

//@ load_members:
static inline $members $name(${pointer}from) {
  $moves
  const $members values = {{$packs}};
  return values;
}

//@ store_members:
static inline void $name(${pointer}to, $parameters) {
  $moves
}
