// One kernel of each kind that a device could treat in its own way.

__kernel void saxpy(int n, float a, __global const float *x, __global float *y) {
  int i = get_global_id(0);
  if (i < n) y[i] = a * x[i] + y[i];
}

__kernel void blend(int n, __global const float4 *x, __global float4 *y) {
  int i = get_global_id(0);
  if (i < n) y[i] = 0.5f * (x[i].wzyx + y[i]);
}

__kernel void group_sums(int n, __global const float *x, __global float *sums, __local float *partial) {
  int i = get_global_id(0), own = get_local_id(0);
  partial[own] = i < n ? x[i] : 0.0f;
  for (int step = get_local_size(0) / 2; step > 0; step /= 2) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (own < step) partial[own] += partial[own + step];
  }
  if (own == 0) sums[get_group_id(0)] = partial[0];
}

__kernel void matvec(int rows, int columns, __global const float *a, __global const float *x, __global float *y) {
  int row = get_global_id(0);
  if (row >= rows) return;
  float sum = 0.0f;
  for (int column = 0; column < columns; column++) sum += a[row * columns + column] * x[column];
  y[row] = sum;
}
