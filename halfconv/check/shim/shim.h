// The library that `halfconv check` preloads into both programs. Each function stands in front of the one
// that it is named for.
#pragma once
#include <dlfcn.h>
#include <link.h>

#include <cstdint>
#include <cstdlib>

// The function that the program would have called, or null.
#define NEXT_AS(Type, name)                                                \
  ([] {                                                                    \
    static const auto next = reinterpret_cast<Type>(dlsym(RTLD_NEXT, name)); \
    return next;                                                           \
  }())
#define NEXT(name) NEXT_AS(decltype(&name), #name)

// Declared under a name of its own, since the C library's headers differ on the details.
#define STAND_IN(Result, name, ...)                           \
  extern "C" Result in_front_of_##name(__VA_ARGS__) asm(#name); \
  Result in_front_of_##name(__VA_ARGS__)
#define BEHIND(name) NEXT_AS(decltype(&in_front_of_##name), #name)

#pragma GCC visibility push(hidden)
namespace shim {

// The first run is the original's. It leaves its clock readings and the files' old contents for later ones.
inline bool is_first_run() {
  static const bool is_first = getenv("HALFCONV_CHECK_FIRST") && *getenv("HALFCONV_CHECK_FIRST");
  return is_first;
}

// The socket to halfconv. It is -1 in the processes that the program starts.
int channel();

// This thread's place in the order in which the program started them. The main one has 0.
int thread();

// Where an instruction lies in the executable's file, or 0 if it is in a library.
inline uintptr_t place_in_program(const void *instruction) {
  struct Extent { uintptr_t base, start, end; };
  static const Extent program = [] {
    Extent found = {0, UINTPTR_MAX, 0};
    dl_iterate_phdr([](dl_phdr_info *object, size_t, void *data) {
      Extent &extent = *static_cast<Extent *>(data);
      extent.base = object->dlpi_addr;
      for (int index = 0; index < object->dlpi_phnum; ++index) {
        const auto &segment = object->dlpi_phdr[index];
        if (segment.p_type != PT_LOAD) continue;
        if (segment.p_vaddr < extent.start) extent.start = segment.p_vaddr;
        if (segment.p_vaddr + segment.p_memsz > extent.end) extent.end = segment.p_vaddr + segment.p_memsz;
      }
      return 1;  // The executable comes first.
    }, &found);
    return found;
  }();
  const uintptr_t place = reinterpret_cast<uintptr_t>(instruction) - program.base;
  return program.start <= place && place < program.end ? place : 0;
}

}  // namespace shim
#pragma GCC visibility pop
