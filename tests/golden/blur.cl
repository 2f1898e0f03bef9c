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
