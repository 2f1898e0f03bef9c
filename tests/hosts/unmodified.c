// An OpenCL program that knows nothing of halfconv. Its first argument picks what else it does.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { n = 70001, bytes = n * sizeof(float) };
static const char *mode = "";
static int is(const char *name) { return !strcmp(mode, name); }
#define CHECK(call) if ((call) != CL_SUCCESS) return printf("line %d fails\n", __LINE__), 9

static const char *source =
    "typedef struct { float gain; int n; } Step;\n"
    "__kernel void add(__global const float *x, __global float *y, Step step, float2 ends,\n"
    "                  __local float *spare) {\n"
    "  int i = get_global_id(0);\n"
    "  if (i < step.n) y[i] += step.gain * x[i] + ends.y + BIAS;\n"
    "}\n"
    "__kernel void bits(__global int *words) { words[get_global_id(0)] ^= 1; }\n";

int main(int count, char **words) {
  static float x[n], y[n];
  mode = count > 1 ? words[1] : "";
  for (int i = 0; i < n; i++) x[i] = (1 + i % 97 / 3.0f) * (is("huge") ? 1e3f : 1e-9f);
  cl_platform_id platform;
  cl_device_id device;
  cl_int status;
  CHECK(clGetPlatformIDs(1, &platform, NULL));
  CHECK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_GPU, 1, &device, NULL));
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, &status);
  cl_command_queue queue = clCreateCommandQueue(context, device, 0, &status);

  if (is("integers")) {  // They take the place of x in the order of creation.
    int sent[2] = {1234567, 7}, back[2];
    cl_mem first = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof sent, sent, &status);
    CHECK(clEnqueueReadBuffer(queue, first, CL_TRUE, 0, sizeof back, back, 0, NULL, NULL));
    return printf("%d\n", back[0]), 0;
  }
  for (int i = 0; i < 3 * is("late"); i++) clReleaseMemObject(clCreateBuffer(context, 0, 4, NULL, &status));
  const cl_mem_flags flags = CL_MEM_READ_ONLY | (is("host") ? CL_MEM_USE_HOST_PTR : CL_MEM_COPY_HOST_PTR);
  cl_mem x_buffer = clCreateBuffer(context, flags, bytes, x, &status);
  cl_mem y_buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, bytes, NULL, &status);
  cl_mem copy = clCreateBuffer(context, CL_MEM_HOST_READ_ONLY * !is("late"), bytes, NULL, &status);
  const float start = 1e7f, piece[3] = {3e7f, 4e7f, 5e7f};
  size_t size;
  cl_event written;
  CHECK(clEnqueueFillBuffer(queue, y_buffer, &start, sizeof start, 0, bytes, 0, NULL, NULL));
  CHECK(clEnqueueWriteBuffer(queue, y_buffer, CL_FALSE, 20, sizeof piece, piece, 0, NULL, &written));
  CHECK(clGetMemObjectInfo(y_buffer, CL_MEM_SIZE, sizeof size, &size, NULL));
  CHECK(size != bytes);

  const char *texts[] = {source, is("edited") ? "__kernel void more() {}" : ""};
  cl_program program = clCreateProgramWithSource(context, 2, texts, NULL, &status);
  CHECK(clBuildProgram(program, 0, NULL, is("options") ? "-D BIAS=2e6f" : "-D BIAS=1e6f", NULL, NULL));
  if (is("binary")) {
    CHECK(clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL));
    const unsigned char *binary = malloc(size);
    CHECK(clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof binary, &binary, NULL));
    clReleaseProgram(program);
    program = clCreateProgramWithBinary(context, 1, &device, &size, &binary, NULL, &status);
    CHECK(clBuildProgram(program, 0, NULL, NULL, NULL, NULL));
  }
  cl_kernel add = clCreateKernel(program, "add", &status), bits = clCreateKernel(program, "bits", &status);
  const struct { float gain; int n; } step = {1e15f, n};
  const cl_float2 ends = {{0, 5e5f}};
  const size_t local = 256, global = (n / local + 1) * local, one = 1;
  CHECK(clSetKernelArg(add, 0, sizeof x_buffer, &x_buffer));
  CHECK(clSetKernelArg(add, 1, sizeof y_buffer, &y_buffer));
  CHECK(clSetKernelArg(add, 2, sizeof step, &step) | clSetKernelArg(add, 3, sizeof ends, &ends));
  CHECK(clSetKernelArg(add, 4, 64, NULL));
  CHECK(clEnqueueNDRangeKernel(queue, add, 1, NULL, &global, &local, 1, &written, NULL));

  const size_t origin[3] = {0, 0, 0}, region[3] = {16, 1, 1};
  const cl_buffer_region part = {0, 1024};
  if (is("bits")) {
    CHECK(clSetKernelArg(bits, 0, sizeof y_buffer, &y_buffer));
    CHECK(clEnqueueNDRangeKernel(queue, bits, 1, NULL, &one, NULL, 0, NULL, NULL));
  }
  if (is("map")) clEnqueueMapBuffer(queue, y_buffer, CL_TRUE, CL_MAP_READ, 0, bytes, 0, NULL, NULL, &status);
  if (is("part")) clCreateSubBuffer(y_buffer, 0, CL_BUFFER_CREATE_TYPE_REGION, &part, &status);
  if (is("rectangle"))
    CHECK(clEnqueueReadBufferRect(queue, y_buffer, CL_TRUE, origin, origin, region, 0, 0, 0, 0, y, 0, NULL,
        NULL));
  if (is("bytes")) CHECK(clEnqueueReadBuffer(queue, y_buffer, CL_TRUE, 1, 2, y, 0, NULL, NULL));
  if (is("image")) {
    const cl_image_format format = {CL_RGBA, CL_FLOAT};
    const cl_image_desc shape = {CL_MEM_OBJECT_IMAGE2D, 16, 1};
    cl_mem image = clCreateImage(context, 0, &format, &shape, NULL, &status);
    CHECK(clEnqueueCopyBufferToImage(queue, y_buffer, image, 0, origin, region, 0, NULL, NULL));
  }
  if (is("event")) clCreateUserEvent(context, &status);

  CHECK(clEnqueueCopyBuffer(queue, y_buffer, copy, 4, 8, bytes - 8, 0, NULL, NULL));
  CHECK(clEnqueueReadBuffer(queue, copy, CL_TRUE, 8, bytes - 8, y + 1, 0, NULL, NULL));
  const int is_rounded = y[1] == 4096 * (int)(y[1] / 4096);
  if (is("crash") && is_rounded) raise(SIGKILL);
  if (is("hang") && is_rounded) pause();
  printf("%.9g %.9g %.9g\n", y[1], y[6], y[n - 2]);
  return is("status") ? 7 : 0;
}
