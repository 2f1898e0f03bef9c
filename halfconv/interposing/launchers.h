// Opens the library that holds one converted program's launchers, for the layer to call.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_icd.h>
#include <string.h>

// The launchers' calls must not come back through the layer.
static thread_local const cl_icd_dispatch *halfconv_next;
#define clCreateKernel halfconv_next->clCreateKernel
#define clSetKernelArg halfconv_next->clSetKernelArg
#define clEnqueueNDRangeKernel halfconv_next->clEnqueueNDRangeKernel
#define clReleaseKernel halfconv_next->clReleaseKernel
#define clGetCommandQueueInfo halfconv_next->clGetCommandQueueInfo
#define clGetKernelWorkGroupInfo halfconv_next->clGetKernelWorkGroupInfo
#define clGetDeviceInfo halfconv_next->clGetDeviceInfo
#define clGetMemObjectInfo halfconv_next->clGetMemObjectInfo

// Becomes whatever a launcher's parameter is. A struct goes by its address.
struct halfconv_value {
  const void *bytes;
  operator const void *() const { return bytes; }
  template <class Type> operator Type() const {
    Type value;
    memcpy(&value, bytes, sizeof value);
    return value;
  }
};

template <auto launcher, int... at>
static cl_int halfconv_adapted(const cl_icd_dispatch *next, cl_command_queue queue, cl_program program,
    cl_uint work_dim, const size_t *offset, const size_t *global_size, const size_t *local_size,
    const void *const *values, cl_uint event_count, const cl_event *wait_list, cl_event *event) {
  halfconv_next = next;
  return launcher(queue, program, work_dim, offset, global_size, local_size, halfconv_value{values[at]}...,
      event_count, wait_list, event);
}
