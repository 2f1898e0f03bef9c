// Runs the launchers of kernels.cl, built with the options in argv[1], which set COLUMNS to argv[2].
#include "opening.h"

#define rows 45  // A host's macro may have the name of a kernel's parameter.
#ifndef __cplusplus
typedef enum { false, true } bool;
#endif
#include "out.halfconv.h"
#include "out.halfconv.h"

enum { COUNT = 8192 };
static float x[COUNT], y[COUNT];
static halfconv_half_mem x_half, y_half;

static void run_scale(size_t offset, size_t global, const size_t *local) {
  const struct { cl_int n; cl_float gain; } settings = {1001, 2};
  const cl_float2 shift = {{5, 3}};
  cl_event gate = clCreateUserEvent(context, NULL), done;
  cl_int state;
  CHECK(halfconv_write_half(queue, y_half, 0, sizeof x, x, 0, NULL, NULL));
  CHECK(halfconv_launch_scale(queue, program, 1, &offset, &global, local, &settings, shift, x_half, y_half, 1,
      &gate, &done));
  CHECK(clGetEventInfo(done, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof state, &state, NULL));
  REQUIRE(state > CL_RUNNING);
  CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
  CHECK(halfconv_read_half(queue, y_half, 0, sizeof y, y, 1, &done, NULL));
  for (size_t i = 0; i < COUNT; ++i) REQUIRE(y[i] == (i >= offset && i < 1001 ? 2 * x[i] + 3 : x[i]));
}

static void run_reverse(size_t local) {
  const size_t global = 5 * local;
  CHECK(halfconv_launch_reverse(queue, program, 1, NULL, &global, &local, x_half, y_half, local * sizeof(float), 7,
      0, NULL, NULL));
  CHECK(halfconv_read_half(queue, y_half, 0, sizeof y, y, 0, NULL, NULL));
  for (size_t i = 0; i < global; ++i) REQUIRE(y[i] == x[i / local * local + local - 1 - i % local] + 7);
}

static void run_transpose(int columns) {
  const size_t global[] = {80, 48}, local[] = {16, 8};
  cl_mem y_float = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof y, NULL, NULL);
  CHECK(halfconv_launch_transpose(queue, program, 2, NULL, global, local, x_half, y_float, rows, 0, NULL, NULL));
  CHECK(clEnqueueReadBuffer(queue, y_float, CL_TRUE, 0, sizeof y, y, 0, NULL, NULL));
  for (int i = 0; i < rows * columns; ++i) REQUIRE(y[i % columns * rows + i / columns] == x[i]);
}

int main(int count, char **words) {
  const size_t local = 64;
  REQUIRE(count == 3);
  open_device("out.cl", words[1]);
  for (int i = 0; i < COUNT; ++i) x[i] = (float)(i * 7 % 101 - 50);
  x_half = halfconv_create_half(context, CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR, sizeof x, x, "x", NULL);
  y_half = halfconv_create_half(context, CL_MEM_READ_WRITE, sizeof y, NULL, "y", NULL);
  run_transpose(atoi(words[2]));
  run_scale(0, 1024, &local);
  run_scale(0, 1004, NULL);
  run_scale(0, 1003, NULL);
  run_scale(5, 1024, &local);
  run_reverse(64);
  run_reverse(7);
  const size_t twice = 2 * local;
  CHECK(halfconv_launch_fixed(queue, program, 1, NULL, &twice, &local, y_half, 0, NULL, NULL));
  REQUIRE(halfconv_launch_fixed(queue, program, 1, NULL, &twice, &twice, y_half, 0, NULL, NULL) ==
      CL_INVALID_WORK_GROUP_SIZE);
  CHECK(clFinish(queue));
  REQUIRE(halfconv_launch_reverse(queue, NULL, 1, NULL, &local, &local, x_half, y_half, 256, 0, 0, NULL, NULL) ==
      CL_INVALID_PROGRAM);
  return 0;
}
