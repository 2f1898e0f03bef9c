// Approximate maths. docs/fast-math.md gives the errors.

//@ divided:
// For a divisor that many dividends share. Scaling keeps the reciprocal of a subnormal finite.
__device__ inline float divided(float dividend, float divisor) {
  const float scale = fabsf(divisor) < 1e-30f ? 16777216.0f : fabsf(divisor) > 1e30f ? 0.25f : 1.0f;
  return dividend * scale * (1.0f / (divisor * scale));
}

//@ fast_divide:
__device__ inline float fast_divide(float dividend, float divisor) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(dividend) : "f"(divisor));
  return dividend;
}

//@ fast_rcp:
__device__ inline float fast_rcp(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

//@ fast_sqrt:
__device__ inline float fast_sqrt(float value) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

//@ fast_sqrt_full:
// It keeps subnormals, for three more instructions.
__device__ inline float fast_sqrt_full(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

//@ fast_rsqrt:
__device__ inline float fast_rsqrt(float value) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

//@ fast_exp2:
__device__ inline float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

//@ fast_exp2_full:
// It keeps subnormals, for three more instructions.
__device__ inline float fast_exp2_full(float value) {
  asm("ex2.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

//@ fast_log2:
__device__ inline float fast_log2(float value) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

//@ fast_tanh:
__device__ inline float fast_tanh(float value) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(value));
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

//@ fast_normcdf: fast_exp2
// The polynomial is the logarithm of the tail.
__device__ inline float fast_normcdf(float value) {
  const float size = fabsf(value);
  float power = fmaf(size, -1.5930019e-6f, 5.6889125e-5f);
  power = fmaf(size, fmaf(size, fmaf(size, power, -8.9553238e-4f), 0.0083828997f), -0.053737334f);
  power = fmaf(size, fmaf(size, fmaf(size, power, -0.45865075f), -1.1511901f), -1.0f);
  const float tail = fast_exp2(power);
  return value < 0.0f ? tail : 1.0f - tail;
}

//@ half_exp2:
__device__ inline __half half_exp2(__half value) {
  asm("ex2.approx.f16 %0, %0;" : "+h"(reinterpret_cast<unsigned short &>(value)));
  return value;
}
__device__ inline __half2 half_exp2(__half2 value) {
  asm("ex2.approx.f16x2 %0, %0;" : "+r"(reinterpret_cast<unsigned &>(value)));
  return value;
}

//@ half_tanh:
__device__ inline __half half_tanh(__half value) {
  asm("tanh.approx.f16 %0, %0;" : "+h"(reinterpret_cast<unsigned short &>(value)));
  return value;
}
__device__ inline __half2 half_tanh(__half2 value) {
  asm("tanh.approx.f16x2 %0, %0;" : "+r"(reinterpret_cast<unsigned &>(value)));
  return value;
}

//@ half_erf: half_tanh
// erf(value / sqrt(2)), as the tanh of a cubic.
__device__ inline __half half_erf(__half value) {
  const __half slope = __hfma(__hmul_rn(value, value), __float2half(0.0347f), __float2half(0.8003f));
  return half_tanh(__hmul_rn(value, slope));
}
__device__ inline __half2 half_erf(__half2 value) {
  const __half2 slope = __hfma2(__hmul2_rn(value, value), __float2half2_rn(0.0347f), __float2half2_rn(0.8003f));
  return half_tanh(__hmul2_rn(value, slope));
}
