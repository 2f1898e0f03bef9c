// Each thread has a last error. A kernel's fault is seen by the next call that needs the device, and then by
// all.
#include <unistd.h>

#include "runtime.h"

namespace {

thread_local cudaError_t last_error = cudaSuccess;

const struct Wording {
  int code;
  const char *name, *text;
} WORDINGS[] = {
#include "errors.inc"
};

Wording wording_of(cudaError_t error) {
  for (const Wording &wording : WORDINGS)
    if (wording.code == error) return wording;
  return {error, "unrecognized error code", "unrecognized error code"};
}

}  // namespace

cudaError_t remember(cudaError_t error) {
  if (error != cudaSuccess) last_error = error;
  return error;
}

cudaError_t usable() {
  State &s = state();
  REQUIRE(!s.owner || s.owner == getpid(), cudaErrorInitializationError);
  s.fault_seen = s.fault != cudaSuccess;
  return s.fault;
}

API cudaError_t cudaPeekAtLastError() {
  return query([] { return state().fault_seen ? state().fault : last_error; });
}

API cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

API const char *cudaGetErrorName(cudaError_t error) { return wording_of(error).name; }
API const char *cudaGetErrorString(cudaError_t error) { return wording_of(error).text; }

API cudaError_t cudaDeviceReset() {
  return query([] {
    State &s = state();
    REQUIRE(!s.owner || s.owner == getpid(), cudaErrorInitializationError);
    flush_printed();
    release_all_memory();
    if (s.owner) ask(Operation::reset);
    s.streams.clear();
    s.events.clear();
    s.limits.clear();
    s.device_flags = 0;
    for (auto &[host, kernel] : s.kernels) kernel.number = 0;
    if (s.fault) last_error = cudaSuccess;
    s.fault = cudaSuccess;
    s.fault_seen = false;
    return cudaSuccess;
  });
}
