// Gives every run the same inputs: later runs read the clocks, process number and random devices of the first.
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "shim.h"

namespace {

enum Source { TIME, TIME_OF_DAY, CLOCK, CLOCKS, CHRONO, OPENMP, EVENTS, RANDOM, SOURCES };
struct Tape {
  size_t length;
  char bytes[1 << 20];  // Beyond this, each run reads for itself.
};
struct Tapes {
  pid_t process;
  Tape of[SOURCES];
};

int socket_to_halfconv = -1;
Tapes *tapes;
std::atomic<size_t> positions[SOURCES];
std::atomic<int> threads;
thread_local int this_thread;

__attribute__((constructor)) void start() {
  const char *socket = getenv("HALFCONV_CHECK_SOCKET"), *path = getenv("HALFCONV_CHECK_TAPES");
  if (!socket || !path) return;
  socket_to_halfconv = atoi(socket);
  fcntl(socket_to_halfconv, F_SETFD, FD_CLOEXEC);
  unsetenv("HALFCONV_CHECK_SOCKET");
  const int file = open(path, O_RDWR | O_CREAT, 0600);
  if (file >= 0 && !ftruncate(file, sizeof(Tapes))) {
    void *memory = mmap(nullptr, sizeof(Tapes), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory != MAP_FAILED) tapes = static_cast<Tapes *>(memory);
  }
  close(file);
  if (tapes && shim::is_first_run()) tapes->process = syscall(SYS_getpid);
  pthread_atfork(nullptr, nullptr, [] { socket_to_halfconv = -1, tapes = nullptr; });
}

// Only for the program's own calls: the driver and other libraries need the true time.
void pin(Source source, const void *caller, void *value, size_t size) {
  if (!tapes || !value || !shim::place_in_program(caller)) return;
  Tape &tape = tapes->of[source];
  const size_t at = positions[source].fetch_add(size);
  if (!shim::is_first_run()) {
    if (at + size <= tape.length) memcpy(value, tape.bytes + at, size);
  } else if (at + size <= sizeof tape.bytes) {
    memcpy(tape.bytes + at, value, size);
    if (at + size > tape.length) tape.length = at + size;
  }
}

template <class Value> Value pinned(Source source, const void *caller, Value value) {
  pin(source, caller, &value, sizeof value);
  return value;
}

}  // namespace

int shim::channel() { return socket_to_halfconv; }
int shim::thread() { return this_thread; }

#define CALLER __builtin_return_address(0)

STAND_IN(time_t, time, time_t *result) {
  const time_t now = pinned(TIME, CALLER, BEHIND(time)(nullptr));
  return result ? *result = now : now;
}

STAND_IN(int, gettimeofday, timeval *now, void *zone) {
  const int status = BEHIND(gettimeofday)(now, zone);
  if (!status) pin(TIME_OF_DAY, CALLER, now, sizeof *now);
  return status;
}

STAND_IN(int, clock_gettime, clockid_t which, timespec *now) {
  const int status = BEHIND(clock_gettime)(which, now);
  if (!status) pin(CLOCKS, CALLER, now, sizeof *now);
  return status;
}

STAND_IN(clock_t, clock) { return pinned(CLOCK, CALLER, BEHIND(clock)()); }
STAND_IN(double, omp_get_wtime) { return pinned(OPENMP, CALLER, BEHIND(omp_get_wtime)()); }

// libstdc++'s system_clock::now, steady_clock::now and random_device::operator().
STAND_IN(int64_t, _ZNSt6chrono3_V212system_clock3nowEv) {
  return pinned(CHRONO, CALLER, BEHIND(_ZNSt6chrono3_V212system_clock3nowEv)());
}
STAND_IN(int64_t, _ZNSt6chrono3_V212steady_clock3nowEv) {
  return pinned(CHRONO, CALLER, BEHIND(_ZNSt6chrono3_V212steady_clock3nowEv)());
}
STAND_IN(unsigned, _ZNSt13random_device9_M_getvalEv, void *device) {
  return pinned(RANDOM, CALLER, BEHIND(_ZNSt13random_device9_M_getvalEv)(device));
}

STAND_IN(ssize_t, getrandom, void *bytes, size_t size, unsigned flags) {
  const ssize_t given = BEHIND(getrandom)(bytes, size, flags);
  if (given > 0) pin(RANDOM, CALLER, bytes, given);
  return given;
}

STAND_IN(cudaError_t, cudaEventElapsedTime, float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const cudaError_t status = BEHIND(cudaEventElapsedTime)(milliseconds, start, end);
  if (!status) pin(EVENTS, CALLER, milliseconds, sizeof *milliseconds);
  return status;
}

STAND_IN(pid_t, getpid) { return tapes && shim::place_in_program(CALLER) ? tapes->process : syscall(SYS_getpid); }

// The number that getpid gave may by now be a stranger's.
STAND_IN(int, kill, pid_t process, int signal) {
  return BEHIND(kill)(tapes && process == tapes->process ? syscall(SYS_getpid) : process, signal);
}

// CUDA's own threads are not counted, since they start whenever it is first called.
STAND_IN(int, pthread_create, pthread_t *thread, const pthread_attr_t *options, void *(*body)(void *), void *data) {
  Dl_info caller;
  if (dladdr(CALLER, &caller) && caller.dli_fname && strstr(caller.dli_fname, "libcuda"))
    return BEHIND(pthread_create)(thread, options, body, data);
  struct Start { void *(*body)(void *), *data; int number; };
  Start *const start = new Start{body, data, ++threads};
  const int status = BEHIND(pthread_create)(thread, options, [](void *given) {
    const Start start = *static_cast<Start *>(given);
    delete static_cast<Start *>(given);
    this_thread = start.number;
    return start.body(start.data);
  }, start);
  if (status) delete start;
  return status;
}

// Programs upload arrays that they never filled. What was left in those would differ from run to run.
STAND_IN(void *, malloc, size_t size) { return calloc(1, size); }

STAND_IN(int, posix_memalign, void **memory, size_t alignment, size_t size) {
  const int status = BEHIND(posix_memalign)(memory, alignment, size);
  if (!status && *memory && shim::place_in_program(CALLER)) memset(*memory, 0, size);
  return status;
}
