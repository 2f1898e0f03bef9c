typedef struct { int n; float gain; } Settings;

#pragma halfconv width(4)
__kernel void scale(Settings settings, float2 shift, __global const float *x, __global float *y) {
  int i = get_global_id(0);
  if (i < settings.n) y[i] = settings.gain * x[i] + shift.y;
}

#pragma halfconv width(2)
__kernel void reverse(__global const float *x, __global float *y, __local float *new, uchar class) {
  int t = get_local_id(0);
  new[t] = x[get_global_id(0)];
  barrier(CLK_LOCAL_MEM_FENCE);
  y[get_global_id(0)] = new[get_local_size(0) - 1 - t] + class;
}

#pragma halfconv keep(y)
__kernel void transpose(__global const float *x, __global float *y, int rows) {
  int j = get_global_id(0), i = get_global_id(1);
  if (i < rows && j < COLUMNS) y[j * rows + i] = x[i * COLUMNS + j];
}

#define REQUIRED(size) __attribute__((reqd_work_group_size(size, 1, 1)))
#pragma halfconv width(2)
__kernel REQUIRED(64) void fixed(__global float *y) {
  __local float held[64];
  held[get_local_id(0)] = y[get_global_id(0)];
  barrier(CLK_LOCAL_MEM_FENCE);
  y[get_global_id(0)] = held[63 - get_local_id(0)];
}
