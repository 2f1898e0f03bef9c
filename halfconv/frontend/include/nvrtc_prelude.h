// What kernels take from nvcc and from the C and C++ libraries, which NVRTC lacks.
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef signed short int16_t;
typedef unsigned short uint16_t;
typedef signed int int32_t;
typedef unsigned int uint32_t;
#ifdef HALFCONV_LIBRARY_INTEGERS  // NVIDIA's C++ library declares these itself under NVRTC, as `long long`.
#include <cuda/std/cstdint>
#else
typedef signed long int64_t;
typedef unsigned long uint64_t;
typedef long intptr_t;
typedef unsigned long uintptr_t;
#endif
typedef long ssize_t;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef unsigned long long CUtexObject, CUsurfObject, CUdeviceptr;

#define __NVCC__ 1
#define CUDA_VERSION 13000
#define CUDART_VERSION 13000
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-07f
#define DBL_MAX 1.7976931348623157e+308
#define DBL_MIN 2.2250738585072014e-308
#define DBL_EPSILON 2.2204460492503131e-16
#define INFINITY __int_as_float(0x7f800000)
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)
#define NAN __int_as_float(0x7fc00000)
#define CHAR_BIT 8
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807l
#define LLONG_MAX 9223372036854775807ll
#define UINT8_MAX 255
#define UINT16_MAX 65535
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define SIZE_MAX 18446744073709551615ul
#define RAND_MAX INT_MAX
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

// <cmath> takes integers, and mixed arguments, as doubles.
namespace halfconv_math {
template <class T, class = decltype(~T()), class = decltype(T() * 1.0)> struct integer { typedef double result; };
template <class A, class B, bool = __is_class(A) || __is_class(B)> struct numbers { typedef double result; };
template <class A, class B> struct numbers<A, B, true> {};
template <class A> struct numbers<A, A, false> {};
template <> struct numbers<int, int, false> { typedef double result; };
}  // namespace halfconv_math
#define HALFCONV_UNARY(f) \
  template <class T> __device__ typename halfconv_math::integer<T>::result f(T x) { return f(double(x)); }
#define HALFCONV_BINARY(f) \
  template <class A, class B> __device__ typename halfconv_math::numbers<A, B>::result f(A x, B y) { \
    return f(double(x), double(y)); \
  }
HALFCONV_UNARY(sqrt) HALFCONV_UNARY(exp) HALFCONV_UNARY(exp2) HALFCONV_UNARY(log) HALFCONV_UNARY(log2)
HALFCONV_UNARY(log10) HALFCONV_UNARY(sin) HALFCONV_UNARY(cos) HALFCONV_UNARY(floor) HALFCONV_UNARY(ceil)
HALFCONV_UNARY(fabs)
HALFCONV_BINARY(pow) HALFCONV_BINARY(fmin) HALFCONV_BINARY(fmax) HALFCONV_BINARY(fmod)
HALFCONV_BINARY(atan2) HALFCONV_BINARY(copysign)

namespace std {
using ::size_t; using ::ptrdiff_t; using ::int8_t; using ::uint8_t; using ::int16_t; using ::uint16_t;
using ::int32_t; using ::uint32_t; using ::int64_t; using ::uint64_t; using ::abs; using ::acos;
using ::acosh; using ::asin; using ::asinh; using ::atan; using ::atan2; using ::atanh; using ::cbrt;
using ::ceil; using ::copysign; using ::cos; using ::cosh; using ::erf; using ::erfc; using ::exp;
using ::exp2; using ::expm1; using ::fabs; using ::fdim; using ::floor; using ::fma; using ::fmax;
using ::fmin; using ::fmod; using ::hypot; using ::isfinite; using ::isinf; using ::isnan; using ::ldexp;
using ::lgamma; using ::log; using ::log10; using ::log1p; using ::log2; using ::lrint; using ::lround;
using ::max; using ::min; using ::nearbyint; using ::pow; using ::remainder; using ::rint; using ::round;
using ::signbit; using ::sin; using ::sinh; using ::sqrt; using ::tan; using ::tanh; using ::tgamma;
using ::trunc; using ::ceilf; using ::cosf; using ::expf; using ::fabsf; using ::floorf; using ::fmaxf;
using ::fminf; using ::logf; using ::powf; using ::sinf; using ::sqrtf; using ::tanhf;
using ::printf;
}

// Validation fills in variables by their addresses, and a managed one's is no constant.
#undef __managed__
#define __managed__ __device__

// Validation binds no textures. In both kernels, a fetch gives a smooth function of its handle and coordinates.
#ifdef HALFCONV_GENERATED_TEXTURES
#include <texture_types.h>
template <class T, int Dimensions = 1, int Mode = 0> struct texture {};  // The references of older toolkits.

namespace halfconv_textures {
template <class T> __device__ auto part(T *texel, int) -> decltype(&texel->x);
template <class T> __device__ T *part(T *texel, long);

template <class T, class... Coordinates>
__device__ T fetch(unsigned long long handle, Coordinates... coordinates) {
  float phase = handle % 1024, pace = 0.9f;
  const float each[] = {float(coordinates)...};
  for (float coordinate : each) {
    phase = __fmaf_rn(pace, coordinate, phase);
    pace += 0.7f;
  }
  T texel;
  auto parts = reinterpret_cast<decltype(part(&texel, 0))>(&texel);
  parts[0] = 0.5f;
  const float most = parts[0] ? 1 : sizeof(*parts) == 1 ? 127 : 7;  // A wider integer may be an index.
  for (unsigned k = 0; k < sizeof(T) / sizeof(*parts); k++)
    parts[k] = __fmul_rn(most, __fmaf_rn(0.45f, __sinf(__fadd_rn(phase, k)), 0.55f));
  return texel;
}

template <class T, class... Coordinates>
__device__ void fetch(T *texel, unsigned long long handle, Coordinates... coordinates) {
  *texel = fetch<T>(handle, coordinates...);
}

template <class T, int Dimensions, int Mode, class... Coordinates>
__device__ T fetch(texture<T, Dimensions, Mode>, Coordinates... coordinates) {
  return fetch<T>(0ull, coordinates...);
}
}  // namespace halfconv_textures

#define tex1Dfetch halfconv_textures::fetch
#define tex1D halfconv_textures::fetch
#define tex2D halfconv_textures::fetch
#define tex3D halfconv_textures::fetch
#define tex1DLayered halfconv_textures::fetch
#define tex2DLayered halfconv_textures::fetch
#define texCubemap halfconv_textures::fetch
#define texCubemapLayered halfconv_textures::fetch
#define tex1DLod halfconv_textures::fetch
#define tex2DLod halfconv_textures::fetch
#define tex3DLod halfconv_textures::fetch
#define tex2Dgather halfconv_textures::fetch
#endif
