// Helpers for the kernels that halfconv converted. The guards let converted files share them.
#ifndef HALFCONV_HAS_fits
#define HALFCONV_HAS_fits
// Whether rounding to half costs no more than the last digit.
static inline bool halfconv_fits(float value) {
  return value == 0 || (fabs(value) >= 6.103515625e-5f && fabs(value) <= 65504.0f);
}
#endif
#ifndef HALFCONV_HAS_real
#define HALFCONV_HAS_real
// Arithmetic is done in half where the device can, and in float elsewhere.
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
typedef half halfconv_real;
#define halfconv_as_real convert_half
#else
typedef float halfconv_real;
#define halfconv_as_real convert_float
#endif
#endif
#ifndef HALFCONV_HAS_fma_real
#define HALFCONV_HAS_fma_real
// Where half has no fused operation it is emulated, slowly. The product of two halves is exact in float.
static inline halfconv_real halfconv_fma_real(halfconv_real first, halfconv_real second,
    halfconv_real third) {
#if defined(cl_khr_fp16) && defined(FP_FAST_FMA_HALF)
  return fma(first, second, third);
#else
  return halfconv_as_real(convert_float(first) * convert_float(second) + convert_float(third));
#endif
}
#endif
#ifndef HALFCONV_HAS_round_half4
#define HALFCONV_HAS_round_half4
static inline float4 halfconv_round_half4(float4 value) {
  ushort4 bits;
  vstore_half4(value, 0, (half *)&bits);
  return vload_half4(0, (const half *)&bits);
}
#endif
#ifndef HALFCONV_HAS_round_one_half
#define HALFCONV_HAS_round_one_half
// Through a vector, for which a CPU has an instruction.
static inline float halfconv_round_one_half(float value) { return halfconv_round_half4((float4)(value)).s0; }
#endif
#ifndef HALFCONV_HAS_round_real
#define HALFCONV_HAS_round_real
static inline halfconv_real halfconv_round_real(float value) {
#ifdef cl_khr_fp16
  return convert_half(value);
#else
  return halfconv_round_one_half(value);
#endif
}
#endif
#ifndef HALFCONV_HAS_reals8
#define HALFCONV_HAS_reals8
#ifdef cl_khr_fp16
typedef half8 halfconv_real8;
#define halfconv_as_real8 convert_half8
#define halfconv_as_mask8 convert_short8
#else
typedef float8 halfconv_real8;
#define halfconv_as_real8 convert_float8
#define halfconv_as_mask8 convert_int8
#endif
#endif
#ifndef HALFCONV_HAS_fma_real8
#define HALFCONV_HAS_fma_real8
// Where half has no fused operation it is emulated, slowly. The product of two halves is exact in float.
static inline halfconv_real8 halfconv_fma_real8(halfconv_real8 first, halfconv_real8 second,
    halfconv_real8 third) {
#if defined(cl_khr_fp16) && defined(FP_FAST_FMA_HALF)
  return fma(first, second, third);
#else
  return halfconv_as_real8(convert_float8(first) * convert_float8(second) + convert_float8(third));
#endif
}
#endif

__kernel void saxpy(int n, float a, __global const float *x, __global float *y) {
  int i = get_global_id(0);
  if (i < n) y[i] = a * x[i] + y[i];
}

// halfconv: saxpy with x and y stored as half. Takes the launch geometry of saxpy.
__kernel void saxpy_half(int n, float a, __global const half *x, __global half *y) {
  int i = get_global_id(0);
  if (i < n) {
    if (halfconv_fits(a)) {
      vstore_half((float)halfconv_fma_real(halfconv_round_real(a), (halfconv_real)vload_half(i, x),
          (halfconv_real)vload_half(i, y)), i, y);
    } else {
      vstore_half(a * vload_half(i, x) + vload_half(i, y), i, y);
    }
  }
}

// halfconv: saxpy_half, 8 threads in one. Launch with halfconv_launch_saxpy.
__kernel void saxpy_half_x8(int n, float a, __global const half *x, __global half *y, uint threads) {
  const uint first = (uint)get_global_id(0) * 8;
  if (first >= threads) return;
  int i = first;
  if (i + 7 < n) {
    const halfconv_real8 x_lanes = halfconv_as_real8(vloada_half8(0, x + i));
    const halfconv_real8 y_lanes = halfconv_as_real8(vloada_half8(0, y + i));
    vstorea_half8(convert_float8(halfconv_fma_real8((halfconv_real8)(halfconv_round_real(a)), x_lanes,
        y_lanes)), 0, y + i);
  } else {
    #pragma unroll 1
    for (int lane = 0; lane < 8; ++lane) {
      if (i + lane < n) {
        vstore_half((float)halfconv_fma_real(halfconv_round_real(a), (halfconv_real)vload_half(i + lane, x),
            (halfconv_real)vload_half(i + lane, y)), i + lane, y);
      }
    }
  }
}
