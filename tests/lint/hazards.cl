#pragma OPENCL EXTENSION cl_khr_fp16 : enable

__kernel void rows(__global const half *a, __global half *out, int n) {
  half sum = 1e-9f;  // constant-out-of-range
  for (int k = 0; k < n; ++k) {
    half value = a[get_global_id(0) * n + k];  // uncoalesced-access
    sum = mad(value, value, sum);              // half-accumulator
  }
  out[get_global_id(0)] = sum;
}

__kernel void scalar(__global half *x) {
  size_t i = get_global_id(0);
  x[i] = x[i] * x[i];  // scalar-half
}

__kernel void pairs(__global half *x, int offset) {
  ((__global half2 *)(x + offset))[get_global_id(0)] = 0;  // unguarded-half2-cast
}

__kernel void good(__global half *x) { vstore_half8(vload_half8(get_global_id(0), x) * 2, get_global_id(0), x); }

__kernel void by_lanes(__global half2 *x) {
  half2 value = x[get_global_id(0)];
  x[get_global_id(0)] = value > (half2)0 ? value : 1e-8h;  // constant-out-of-range
}
