// The CPU device's libcudart. It keeps CUDA's books, and server.py allocates memory and runs kernels.
// Each call takes effect before it returns, which is one of the orders that streams allow.
//
// replacement.py compiles the files here as one unit. It finds the calls by the API that starts their
// lines, makes their _ptds and _ptsz twins, and has all other calls stop the program.
#pragma once
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#define API extern "C"
#define REQUIRE(condition, error) \
  if (!(condition)) return error
#define TRY(call) \
  if (cudaError_t failure = (call)) return failure

using Word = uint64_t;

// As in server.py.
enum class Operation : Word { allocate, free, load, describe, variable, launch, reset, refuse };
struct Reply {
  cudaError_t error;
  std::vector<Word> words;
};

// Only the holder of `state().lock` may use these.
Reply ask(Operation operation, const std::vector<Word> &words = {}, const std::string &text = "");
bool map_at(Word address, Word size, Word offset);
void flush_printed();
[[noreturn]] void refuse(const std::string &what);

enum class Kind { device, managed, pinned, registered };
struct Block {
  Kind kind;
  Word size;
  char *bytes;  // Where this process finds them.
  unsigned flags = 0;
  Word mapped = 0;  // How much is mapped at the block's own address.
  bool variable = false;
  Word mirror = 0;  // The device's copy of registered memory, once a device pointer is asked for.
};

struct Binary {
  std::vector<std::string_view> ptx;               // Not copied: freed text would litter the heap before main starts.
  Word module = 0;               // The server's number for it, once loaded.
  std::vector<void **> managed;  // The host's pointers to its __managed__ variables.
};

struct Kernel {
  Binary *binary;
  std::string entry;
  Word number = 0;  // The server's, once described.
  Word most_threads = 0, shared = 0, local = 0, most_dynamic_shared = 0;
  std::vector<std::pair<Word, Word>> parameters;  // The offset and size of each.
};

struct Symbol {
  Binary *binary;
  std::string name;
  Word address = 0, size = 0;
};

struct Stream {
  unsigned flags;
  int priority;
};

struct Event {
  unsigned flags;
  bool recorded;
  double milliseconds;
};

struct State {
  std::recursive_mutex lock;
  int owner = 0;  // The process that has connected.
  int channel = -1, arena_file = -1;
  char *arena = nullptr;
  Word arena_size = 0;
  std::string printed;  // By kernels. As on a GPU, it appears when the host next waits or launches.

  cudaError_t fault = cudaSuccess;  // Stays until the device is reset.
  bool fault_seen = false;

  std::map<Word, Block> blocks;
  std::map<Word, Word> mirrors;  // Each to the address that was registered.
  std::map<const void *, Kernel> kernels;
  std::map<const void *, Symbol> symbols;
  std::map<Word, Stream> streams;
  std::map<Word, Event> events;
  Word last_handle = 16;  // Above those of the default streams.

  int architecture = 0;
  unsigned device_flags = 0;
  cudaFuncCache cache = cudaFuncCachePreferNone;
  std::map<int, size_t> limits;
  Word release_threshold = 0;
};
State &state();

constexpr Word SHARED_PER_BLOCK = 48 << 10, SHARED_OPT_IN = 163 << 10, SHARED_PER_PROCESSOR = 164 << 10;
constexpr int THREADS_PER_PROCESSOR = 2048, BLOCKS_PER_PROCESSOR = 32;

Word arena_size();
cudaError_t remember(cudaError_t error);  // As this thread's last error.
cudaError_t usable();
cudaError_t check_stream(cudaStream_t stream);
cudaError_t adopt(const Reply &allocation, Kind kind, Word size, unsigned flags);
void release_all_memory();
Word module_of(Binary &binary);
cudaError_t symbol_of(const void *host, Symbol **symbol);
Block *block_at(const void *pointer, Word *offset);

// A call that answers even after a kernel has faulted.
template <class Body>
cudaError_t query(Body body) {
  std::lock_guard<std::recursive_mutex> held(state().lock);
  return remember(body());
}

template <class Body>
cudaError_t call(Body body) {
  return query([&] {
    TRY(usable());
    return body();
  });
}

template <class Body>
cudaError_t call(cudaStream_t stream, Body body) {
  return call([&] {
    TRY(check_stream(stream));
    return body();
  });
}

template <class Target, class Value>
cudaError_t give(Target *target, Value value) {
  REQUIRE(target, cudaErrorInvalidValue);
  *target = (Target)value;
  return cudaSuccess;
}

inline cudaError_t nothing() { return cudaSuccess; }
