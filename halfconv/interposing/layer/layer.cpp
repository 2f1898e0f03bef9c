// An OpenCL layer: the ICD loader puts it between a program and its runtime when OPENCL_LAYERS names it.
// Unlike LD_PRELOAD, that holds however the program found its loader, as PyOpenCL's wheel finds its own.
//
// It is one translation unit, which is the quickest to build. Each header needs only those before it.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_icd.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "conversions.h"  // Generated: those of the header for an OpenCL host.
#include "state.h"
#include "converting.h"
#include "measuring.h"
#include "buffers.h"
#include "unfollowed.h"
#include "programs.h"
#include "launches.h"

namespace {

// The file is written by interposing/running.py.
bool read_settings() {
  const char *given = getenv("HALFCONV_LAYER");
  if (!given) return false;
  folder = strdup(given);
  FILE *file = fopen(path_of("settings").c_str(), "re");
  if (!file) return false;
  unsigned type = 0;
  const bool is_read = fscanf(file, "%d %d %d %u", &mode, &is_bfloat16, &wants_ways, &type) == 4;
  forced_type = type;
  Foreseen one;
  while (fscanf(file, "%ld %ld %ld", &one.first, &one.last, &one.step) == 3 && read_format(file, one.format))
    foreseen.push_back(one);
  fclose(file);
  std::string trace = path_of("trace-XXXXXX");
  trace_file = mkostemp(trace.data(), O_APPEND | O_CLOEXEC);
  return is_read && trace_file >= 0;
}

void follow_buffers(cl_icd_dispatch &table) {
  table.clCreateBuffer = create_buffer;
  table.clCreateBufferWithProperties = create_buffer_with;
  table.clCreateSubBuffer = create_sub_buffer;
  table.clRetainMemObject = retain_memory;
  table.clReleaseMemObject = release_memory;
  table.clGetMemObjectInfo = memory_info;
  table.clEnqueueWriteBuffer = write_buffer;
  table.clEnqueueReadBuffer = read_buffer;
  table.clEnqueueFillBuffer = fill_buffer;
  table.clEnqueueCopyBuffer = copy_buffer;
}

void follow_kernels(cl_icd_dispatch &table) {
  table.clCreateProgramWithSource = create_program;
  table.clBuildProgram = build_program;
#define SOURCELESS(call) table.call = [](auto... arguments) { return forgotten(next.call(arguments...)); }
  SOURCELESS(clCreateProgramWithBinary);
  SOURCELESS(clCreateProgramWithIL);
  SOURCELESS(clCreateProgramWithBuiltInKernels);
  SOURCELESS(clLinkProgram);
#undef SOURCELESS
  table.clCreateKernel = create_kernel;
  table.clCreateKernelsInProgram = create_kernels;
  table.clCloneKernel = clone_kernel;
  table.clSetKernelArg = set_argument;
  table.clSetKernelArgSVMPointer = [](cl_kernel handle, cl_uint index, const void *pointer) {
    return note_argument(next.clSetKernelArgSVMPointer(handle, index, pointer), handle, index,
        {Argument::pointer, {}});
  };
  table.clSetKernelExecInfo = [](cl_kernel handle, auto... rest) {
    kernel_of(handle).has_hidden_pointers = true;
    return next.clSetKernelExecInfo(handle, rest...);
  };
  table.clEnqueueNDRangeKernel = launch;
  table.clEnqueueTask = launch_task;
}

void force_device_type(cl_icd_dispatch &table) {
  table.clGetDeviceIDs = [](cl_platform_id platform, cl_device_type, auto... rest) {
    return next.clGetDeviceIDs(platform, forced_type, rest...);
  };
  table.clCreateContextFromType = [](const cl_context_properties *properties, cl_device_type, auto... rest) {
    return next.clCreateContextFromType(properties, forced_type, rest...);
  };
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" cl_int clGetLayerInfo(cl_uint name, size_t size, void *value, size_t *written) {
  const cl_uint api_version_query = 0x4240, version = 100;  // From cl_layer.h, which older headers lack.
  if (name != api_version_query || (value && size < sizeof version)) return CL_INVALID_VALUE;
  if (value) memcpy(value, &version, sizeof version);
  if (written) *written = sizeof version;
  return CL_SUCCESS;
}

// The loader fills in the calls that are left null.
extern "C" cl_int clInitLayer(cl_uint count, const cl_icd_dispatch *below, cl_uint *own_count,
    const cl_icd_dispatch **own) {
  static cl_icd_dispatch table;
  // A process may have two loaders. Both lead to the same runtimes, so the first one's calls serve.
  if (!folder) {
    if (!read_settings()) return CL_INVALID_VALUE;
    memcpy(&next, below, std::min(sizeof next, count * sizeof(void *)));
    follow_buffers(table);
    follow_kernels(table);
    refuse_the_rest(table);
    if (forced_type) force_device_type(table);
    if (mode != plain) {
      table.clCreateCommandQueue = create_queue;
      table.clCreateCommandQueueWithProperties = create_queue_with_properties;
    }
  }
  *own_count = std::min<size_t>(count, sizeof table / sizeof(void *));
  *own = &table;
  return CL_SUCCESS;
}

// Newer loaders, such as that in PyOpenCL's wheel, take only a layer that has these two.
extern "C" cl_int clInitLayerWithProperties(cl_uint count, const cl_icd_dispatch *below, cl_uint *own_count,
    const cl_icd_dispatch **own, const cl_ulong *) {
  return clInitLayer(count, below, own_count, own);
}

extern "C" cl_int clDeinitLayer() { return CL_SUCCESS; }

#pragma GCC visibility pop
