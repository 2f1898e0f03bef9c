// Streams and events. No work is ever pending, so there is nothing to wait for.
#include <chrono>

#include "runtime.h"

namespace {

constexpr int LEAST_PRIORITY = 0, GREATEST_PRIORITY = -5;

Stream stream_of(cudaStream_t stream) {
  auto found = state().streams.find(Word(stream));
  return found == state().streams.end() ? Stream{cudaStreamDefault, LEAST_PRIORITY} : found->second;
}

template <class Body>
cudaError_t with_event(cudaEvent_t event, cudaStream_t stream, Body body) {
  return call(stream, [&] {
    auto found = state().events.find(Word(event));
    return found == state().events.end() ? cudaErrorInvalidResourceHandle : body(found->second);
  });
}

}  // namespace

cudaError_t check_stream(cudaStream_t stream) {
  bool known = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread ||
               state().streams.count(Word(stream));
  return known ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

API cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return call([&] {
    REQUIRE(stream && flags <= cudaStreamNonBlocking, cudaErrorInvalidValue);
    state().streams[++state().last_handle] = {
        flags, std::max(GREATEST_PRIORITY, std::min(priority, LEAST_PRIORITY))};
    return give(stream, state().last_handle);
  });
}

API cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, LEAST_PRIORITY);
}

API cudaError_t cudaStreamCreate(cudaStream_t *stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

API cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(
      [&] { return state().streams.erase(Word(stream)) ? cudaSuccess : cudaErrorInvalidResourceHandle; });
}

API cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call(stream, [] {
    flush_printed();
    return cudaSuccess;
  });
}

API cudaError_t cudaDeviceSynchronize() { return cudaStreamSynchronize(nullptr); }
API cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

API cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned *flags) {
  return call(stream, [&] { return give(flags, stream_of(stream).flags); });
}

API cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  return call(stream, [&] { return give(priority, stream_of(stream).priority); });
}

API cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long *number) {
  return call(stream, [&] { return give(number, stream ? stream : cudaStreamLegacy); });
}

API cudaError_t cudaStreamGetDevice(cudaStream_t stream, int *device) {
  return call(stream, [&] { return give(device, 0); });
}

API cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  return call(stream, [&] { return give(status, cudaStreamCaptureStatusNone); });
}

// Its attributes are hints about caches and scheduling.
API cudaError_t cudaStreamSetAttribute(cudaStream_t stream, cudaStreamAttrID, const cudaStreamAttrValue *) {
  return call(stream, nothing);
}

API cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  if (least) *least = LEAST_PRIORITY;
  if (greatest) *greatest = GREATEST_PRIORITY;
  return call(nothing);
}

// Both run on the calling thread, without the lock.
API cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
  REQUIRE(function, remember(cudaErrorInvalidValue));
  TRY(cudaStreamSynchronize(stream));
  function(data);
  return cudaSuccess;
}

API cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void *data,
                                      unsigned flags) {
  cudaError_t fault = cudaSuccess;
  TRY(query([&] {
    REQUIRE(callback && flags == 0, cudaErrorInvalidValue);
    REQUIRE(!state().fault_seen, state().fault);
    flush_printed();
    fault = state().fault;
    return check_stream(stream);
  }));
  callback(stream, fault, data);
  return cudaSuccess;
}

API cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return call([&] {
    REQUIRE(event && flags < 8, cudaErrorInvalidValue);
    state().events[++state().last_handle] = {flags};
    return give(event, state().last_handle);
  });
}

API cudaError_t cudaEventCreate(cudaEvent_t *event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

API cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call(
      [&] { return state().events.erase(Word(event)) ? cudaSuccess : cudaErrorInvalidResourceHandle; });
}

API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return with_event(event, stream, [](Event &recorded) {
    std::chrono::duration<double, std::milli> now = std::chrono::steady_clock::now().time_since_epoch();
    recorded = {recorded.flags, true, now.count()};
    return cudaSuccess;
  });
}

API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

API cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return with_event(event, nullptr, [](Event &) { return cudaDeviceSynchronize(); });
}

API cudaError_t cudaEventQuery(cudaEvent_t event) { return cudaEventSynchronize(event); }

API cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return with_event(event, stream, [](Event &) { return cudaSuccess; });
}

API cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return with_event(start, nullptr, [&](Event &first) {
    return with_event(end, nullptr, [&](Event &last) {
      bool timed = !((first.flags | last.flags) & cudaEventDisableTiming);
      REQUIRE(first.recorded && last.recorded && timed, cudaErrorInvalidResourceHandle);
      return give(milliseconds, last.milliseconds - first.milliseconds);
    });
  });
}
