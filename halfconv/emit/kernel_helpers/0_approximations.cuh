// Approximate maths. docs/fast-math.md gives the errors.

//@ divided:
// For a divisor that many dividends share. Scaling keeps the reciprocal of a subnormal finite.
__device__ inline float divided(float dividend, float divisor) {
  const float scale = fabsf(divisor) < 1e-30f ? 16777216.0f : fabsf(divisor) > 1e30f ? 0.25f : 1.0f;
  return dividend * scale * (1.0f / (divisor * scale));
}

//@ fast_divide:
__device__ inline float fast_divide(float dividend, float divisor) {
  asm("div.full.f32 %0, %1, %2;" : "=f"(dividend) : "f"(dividend), "f"(divisor));
  return dividend;
}

//@ fast_rcp:
__device__ inline float fast_rcp(float value) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value;
}

//@ fast_sqrt:
__device__ inline float fast_sqrt(float value) {
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value;
}

//@ fast_sqrt_full:
// It keeps subnormals, for three more instructions.
__device__ inline float fast_sqrt_full(float value) {
  asm("sqrt.approx.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value;
}

//@ fast_rsqrt:
__device__ inline float fast_rsqrt(float value) {
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value;
}

//@ fast_exp2:
__device__ inline float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value;
}

//@ fast_exp2_full:
// It keeps subnormals, for three more instructions.
__device__ inline float fast_exp2_full(float value) {
  asm("ex2.approx.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value;
}

//@ fast_log2:
__device__ inline float fast_log2(float value) {
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value;
}

//@ fast_tanh:
__device__ inline float fast_tanh(float value) {
  asm("tanh.approx.f32 %0, %1;" : "=f"(value) : "f"(value));
  return value;
}

//@ fast_log2_near_1:
// The instruction's error is absolute there, so a series takes over.
__device__ inline float fast_log2_near_1(float value) {
  const float offset = value - 1.0f, logarithm = __log2f(value);
  const float series = offset * fmaf(offset, fmaf(offset, 0.48089835f, -0.72134752f), 1.442695f);
  return fabsf(offset) < 0.015625f ? series : logarithm;
}

//@ within_a_turn:
// The instructions for sine and cosine are accurate only there.
__device__ inline float within_a_turn(float angle) {
  const float turns = rintf(angle * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
}

//@ fast_sin: within_a_turn
__device__ inline float fast_sin(float angle) {
  const float reduced = within_a_turn(angle), sine = __sinf(reduced);
  return fabsf(reduced) < 0.015625f ? reduced : sine;
}

//@ fast_cos: within_a_turn
__device__ inline float fast_cos(float angle) { return __cosf(within_a_turn(angle)); }

//@ normal_tail: fast_exp2
// The smaller tail of the normal distribution. The polynomial is its logarithm.
__device__ inline float normal_tail(float value) {
  const float size = fabsf(value);
  float power = fmaf(size, -1.5930019e-6f, 5.6889125e-5f);
  power = fmaf(size, fmaf(size, fmaf(size, power, -8.9553238e-4f), 0.0083828997f), -0.053737334f);
  power = fmaf(size, fmaf(size, fmaf(size, power, -0.45865075f), -1.1511901f), -1.0f);
  return fast_exp2(power);
}

//@ fast_normcdf: normal_tail
__device__ inline float fast_normcdf(float value) {
  const float tail = normal_tail(value);
  return value < 0.0f ? tail : 1.0f - tail;
}

//@ fast_normcdf_above: normal_tail
// Of -value. The compiler shares the tail with fast_normcdf(value).
__device__ inline float fast_normcdf_above(float value) {
  const float tail = normal_tail(value);
  return value < 0.0f ? 1.0f - tail : tail;
}

//@ half_constant:
// __float2half, in a form that the compiler folds.
__device__ inline __half half_constant(float value) {
  const unsigned bits = __float_as_uint(value), size = bits & 0x7fffffff;
  if (size < 0x38800000 || size > 0x477fe000) return __float2half(value);
  return __ushort_as_half((bits >> 16 & 0x8000) | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13);
}

//@ half_exp2:
__device__ inline __half half_exp2(__half value) {
  unsigned short &bits = reinterpret_cast<unsigned short &>(value);
  asm("ex2.approx.f16 %0, %1;" : "=h"(bits) : "h"(bits));
  return value;
}
__device__ inline __half2 half_exp2(__half2 value) {
  unsigned &bits = reinterpret_cast<unsigned &>(value);
  asm("ex2.approx.f16x2 %0, %1;" : "=r"(bits) : "r"(bits));
  return value;
}

//@ half_tanh:
__device__ inline __half half_tanh(__half value) {
  unsigned short &bits = reinterpret_cast<unsigned short &>(value);
  asm("tanh.approx.f16 %0, %1;" : "=h"(bits) : "h"(bits));
  return value;
}
__device__ inline __half2 half_tanh(__half2 value) {
  unsigned &bits = reinterpret_cast<unsigned &>(value);
  asm("tanh.approx.f16x2 %0, %1;" : "=r"(bits) : "r"(bits));
  return value;
}

//@ half_erf: half_tanh half_constant
// erf(value / sqrt(2)), as the tanh of a cubic.
__device__ inline __half half_erf(__half value) {
  const __half slope = __hfma(__hmul_rn(value, value), half_constant(0.0347f), half_constant(0.8003f));
  return half_tanh(__hmul_rn(value, slope));
}
__device__ inline __half2 half_erf(__half2 value) {
  const __half cubic = half_constant(0.0347f), linear = half_constant(0.8003f);
  const __half2 slope = __hfma2(__hmul2_rn(value, value), __half2(cubic, cubic), __half2(linear, linear));
  return half_tanh(__hmul2_rn(value, slope));
}
