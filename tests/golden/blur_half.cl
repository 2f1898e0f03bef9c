// Helpers for the kernels that halfconv converted. The guards let converted files share them.
#ifndef HALFCONV_HAS_vload_half8
#define HALFCONV_HAS_vload_half8
#if defined(POCL_DEVICE_ADDRESS_BITS) && defined(__x86_64__)  // pocl's built-in faults unless aligned.
#define halfconv_vload_half8(at, from) ({ ushort8 halfconv_bits; \
  __builtin_memcpy(&halfconv_bits, (from) + 8 * (size_t)(at), sizeof halfconv_bits); \
  vload_half8(0, (const half *)&halfconv_bits); })
#else
#define halfconv_vload_half8 vload_half8
#endif
#endif

#define GROUP 256

// A three-point blur within each work-group, added to a running total.
__kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void blur(__global const float *restrict image, __global float *restrict total, float weight) {
  __local float row[GROUP];
  const int i = get_global_id(0), column = get_local_id(0);
  row[column] = image[i];
  barrier(CLK_LOCAL_MEM_FENCE);

  float value = row[column];
  if (column > 0 && column < GROUP - 1) value = 0.5f * value + 0.25f * (row[column - 1] + row[column + 1]);
  total[i] += weight * value;
}

// If this does not build, convert blur again with this build's macros.
__constant int halfconv_macros_of_blur = 1 / ((GROUP) == (256));

// halfconv: blur with image and total stored as half. Takes the launch geometry of blur.
__kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void blur_half(__global const half *restrict image, __global half *restrict total, float weight) {
  __local ushort row[GROUP];
  const int i = get_global_id(0);
  const int column = get_local_id(0);
  vstore_half(vload_half(i, image), column, (__local half *)row);
  barrier(CLK_LOCAL_MEM_FENCE);

  float value = vload_half(column, (__local half *)row);
  if (column > 0 && column < GROUP - 1) {
    value = 0.5f * value +
        0.25f * (vload_half(column - 1, (__local half *)row) + vload_half(column + 1, (__local half *)row));
  }
  vstore_half(vload_half(i, total) + weight * value, i, total);
}

// halfconv: blur_half, 8 threads in one. Launch with halfconv_launch_blur.
__kernel void blur_half_x8(__global const half *restrict image, __global half *restrict total, float weight) {
  const uint thread_x = (uint)get_local_id(0) * 8;
  const uint block_size = (uint)get_local_size(0) * 8;
  __local __attribute__((aligned(16))) ushort row[GROUP];
  const int i = (uint)get_group_id(0) * block_size + thread_x;
  const int column = thread_x;
  const float8 image_lanes = vloada_half8(0, image + i);
  vstorea_half8(image_lanes, 0, (__local half *)row + column);
  barrier(CLK_LOCAL_MEM_FENCE);

  const float8 row_lanes = vloada_half8(0, (__local half *)row + column);
  float8 value = row_lanes;
  if (column > 0 && column + 7 < GROUP - 1) {
    const float8 row_minus_1 = halfconv_vload_half8(0, (__local half *)row + (column - 1));
    const float8 row_plus_1 = halfconv_vload_half8(0, (__local half *)row + (column + 1));
    value = 0.5f * value + 0.25f * (row_minus_1 + row_plus_1);
    const float8 total_lanes = vloada_half8(0, total + i);
    vstorea_half8(total_lanes + weight * value, 0, total + i);
  } else {
    if (column > 0 && column + 7 < GROUP - 1) {
      const float8 row_minus_1 = halfconv_vload_half8(0, (__local half *)row + (column - 1));
      const float8 row_plus_1 = halfconv_vload_half8(0, (__local half *)row + (column + 1));
      value = 0.5f * value + 0.25f * (row_minus_1 + row_plus_1);
    } else {
      #pragma unroll
      for (int lane = 0; lane < 8; ++lane) {
        if (column + lane > 0 && column + lane < GROUP - 1) {
          ((float *)&value)[lane] = 0.5f * ((float *)&value)[lane] + 0.25f *
              (vload_half(column + lane - 1, (__local half *)row) +
              vload_half(column + lane + 1, (__local half *)row));
        }
      }
    }
    const float8 total_lanes = vloada_half8(0, total + i);
    vstorea_half8(total_lanes + weight * value, 0, total + i);
  }
}
