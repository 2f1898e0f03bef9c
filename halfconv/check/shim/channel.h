// Tells halfconv of an event, as one line of fields, and serves its reads of device memory until it says go.
#pragma once
#include <cuda_runtime_api.h>
#include <execinfo.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <vector>

#include "shim.h"

namespace {

template <class Move> void move_all(char *bytes, size_t size, Move move) {
  while (size) {
    const ssize_t moved = move(bytes, size);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) _exit(125);  // halfconv has gone.
    bytes += moved, size -= moved;
  }
}

void send_all(const void *bytes, size_t size) {
  move_all((char *)bytes, size, [](char *at, size_t left) { return send(shim::channel(), at, left, MSG_NOSIGNAL); });
}

void serve_reads() {
  struct { uint64_t address, size; } request;
  std::vector<char> bytes;
  for (;;) {
    move_all((char *)&request, sizeof request, [](char *at, size_t left) { return recv(shim::channel(), at, left, 0); });
    if (!request.size) return;
    bytes.resize(1 + request.size);
    bytes[0] = NEXT(cudaMemcpy)(&bytes[1], (void *)request.address, request.size, cudaMemcpyDefault) == cudaSuccess;
    send_all(bytes.data(), bytes.size());
  }
}

std::string field(const std::string &text) { return text; }
std::string field(const char *text) { return text; }
std::string field(long long number) { return std::to_string(number); }
std::string field(const void *address) { return std::to_string(uintptr_t(address)); }
std::string field(const dim3 *size) { return field(size->x) + " " + field(size->y) + " " + field(size->z); }

std::string callers() {
  void *frames[64];
  std::string places;
  for (int index = 0, count = backtrace(frames, 64); index < count; ++index)
    if (const uintptr_t place = shim::place_in_program(frames[index])) places += field(place - 1) + " ";
  return places;
}

template <class... Fields> void tell(const char *event, const Fields &...fields) {
  const int error = errno;
  const std::string line = ((field(shim::thread()) + "\t" + event) + ... + ("\t" + field(fields))) + "\n";
  send_all(line.data(), line.size());
  serve_reads();
  errno = error;
}

}  // namespace
