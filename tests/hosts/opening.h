// What the test hosts share. They are C99 and C++, and each launch is printed on its way to the runtime.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(test) ((test) ? (void)0 : (printf("line %d: %s\n", __LINE__, #test), exit(1)))
#define CHECK(call) REQUIRE((call) == CL_SUCCESS)

static cl_context context;
static cl_command_queue queue;
static cl_program program;
static int is_dry;  // Whether a launch is printed and no more.
static cl_uint last_arguments[32];

static inline cl_int set_argument(cl_kernel kernel, cl_uint index, size_t size, const void *value) {
  if (size == sizeof(cl_uint) && value) last_arguments[index] = *(const cl_uint *)value;
  return clSetKernelArg(kernel, index, size, value);
}

// Prints the entry, the global and local sizes along three axes, and each argument of four bytes.
static inline cl_int enqueue(cl_command_queue on, cl_kernel kernel, cl_uint work_dim, const size_t *offset,
    const size_t *global, const size_t *local, cl_uint event_count, const cl_event *waits, cl_event *event) {
  char name[100];
  cl_uint count;
  CHECK(clGetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, sizeof name, name, NULL));
  CHECK(clGetKernelInfo(kernel, CL_KERNEL_NUM_ARGS, sizeof count, &count, NULL));
  printf("%s", name);
  for (cl_uint axis = 0; axis < 3; ++axis) printf(" %zu", axis < work_dim ? global[axis] : 1);
  for (cl_uint axis = 0; axis < 3; ++axis) printf(" %zu", !local ? 0 : axis < work_dim ? local[axis] : 1);
  for (cl_uint index = 0; index < count; ++index) printf(" %u", last_arguments[index]);
  printf("\n");
  if (is_dry) return CL_SUCCESS;
  return clEnqueueNDRangeKernel(on, kernel, work_dim, offset, global, local, event_count, waits, event);
}
#define clSetKernelArg set_argument
#define clEnqueueNDRangeKernel enqueue

// Builds the file at `path`, if there is one, for the first CPU device.
static inline void open_device(const char *path, const char *options) {
  static char text[1 << 18];
  const char *source = text;
  cl_platform_id platforms[8];
  cl_device_id device = NULL;
  cl_uint count;
  CHECK(clGetPlatformIDs(8, platforms, &count));
  for (cl_uint index = 0; index < count && !device; ++index)
    clGetDeviceIDs(platforms[index], CL_DEVICE_TYPE_CPU, 1, &device, NULL);
  REQUIRE(context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL));
  REQUIRE(queue = clCreateCommandQueue(context, device, 0, NULL));
  if (!path) return;
  FILE *file = fopen(path, "rb");
  REQUIRE(file && fread(text, 1, sizeof text - 1, file));
  fclose(file);
  program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
  CHECK(clBuildProgram(program, 1, &device, options, NULL, NULL));
}
