// Starts server.py when it is first needed, and talks to it. Device memory is a file that both map.
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "runtime.h"

State &state() {
  static State *kept = new State;  // Never destroyed: programs call CUDA from their own destructors.
  return *kept;
}

namespace {

constexpr int UNUSABLE = 2;
constexpr Word STOP = ~Word(0);
constexpr Word LARGEST_ARENA = Word(32) << 30;
constexpr const char *BOOTSTRAP =
    "import os, sys\n"
    "os.closerange(5, 1 << 16)\n"
    "sys.path[:] = os.environ['HALFCONV_IMPORT_PATH'].split(os.pathsep)\n"
    "from halfconv.programs.server import serve\n"
    "serve(3, 4)";

// Taken as the library loads, before the program can change it.
const std::vector<char *> &server_environment = *[] {
  auto *kept = new std::vector<char *>{strdup("OPENBLAS_NUM_THREADS=1")};
  for (char **entry = environ; *entry; entry++)
    if (strncmp(*entry, "LD_PRELOAD=", 11) && strncmp(*entry, "OPENBLAS_NUM_THREADS=", 21))
      kept->push_back(strdup(*entry));
  kept->push_back(nullptr);
  return kept;
}();

[[noreturn]] void stop() {
  flush_printed();
  fflush(stdout);
  _exit(UNUSABLE);
}

[[noreturn]] void lost(const char *cause) {
  fprintf(stderr, "halfconv: error: the CPU device %s [device-lost]\n", cause);
  stop();
}

// Out of the way of the numbers that the server is given, and of those that programs dup2 to.
int moved_up(int file) {
  int moved = fcntl(file, F_DUPFD_CLOEXEC, 64);
  close(file);
  return moved;
}

void open_arena(State &s) {
  s.arena_size = arena_size();
  s.arena_file = moved_up(memfd_create("halfconv-device", MFD_CLOEXEC));
  if (s.arena_file < 0 || ftruncate(s.arena_file, s.arena_size)) lost("cannot make its memory");
  void *bytes =
      mmap(nullptr, s.arena_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, s.arena_file, 0);
  if (bytes == MAP_FAILED) lost("cannot map its memory");
  s.arena = static_cast<char *>(bytes);
}

// The shell leaves at once, so the program has no child that it does not know of.
void start_server(State &s) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) lost("cannot open a socket");
  s.channel = moved_up(ends[0]);
  int theirs = moved_up(ends[1]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 1, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, theirs, 3);
  posix_spawn_file_actions_adddup2(&actions, s.arena_file, 4);
  const char *script = "\"${HALFCONV_PYTHON:?start this program with halfconv run}\" -P -c \"$1\" &";
  const char *command[] = {"sh", "-c", script, "halfconv", BOOTSTRAP, nullptr};
  pid_t shell;
  if (posix_spawn(&shell, "/bin/sh", &actions, nullptr, const_cast<char **>(command),
                  server_environment.data()))
    lost("cannot start its process");
  while (waitpid(shell, nullptr, 0) < 0 && errno == EINTR) continue;
  posix_spawn_file_actions_destroy(&actions);
  close(theirs);
}

template <class Move>
void transfer(size_t size, Move move) {
  for (size_t done = 0; done < size;) {
    ssize_t moved = move(done);
    if (moved > 0) done += moved;
    else if (moved == 0 || errno != EINTR) lost("has died; it may have run out of memory");
  }
}

void receive(void *bytes, size_t size) {
  transfer(size, [&](size_t done) { return recv(state().channel, (char *)bytes + done, size - done, 0); });
}

}  // namespace

Word arena_size() {
  Word size = std::min(Word(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE), LARGEST_ARENA);
  for (auto resource : {RLIMIT_AS, RLIMIT_FSIZE})
    if (rlimit limit; getrlimit(resource, &limit) == 0) size = std::min(size, Word(limit.rlim_cur / 4));
  return size >> 20 << 20;
}

Reply ask(Operation operation, const std::vector<Word> &words, const std::string &text) {
  State &s = state();
  if (!s.owner) {
    open_arena(s);
    start_server(s);
    s.owner = getpid();
  }
  if (s.owner != getpid()) return {cudaErrorInitializationError, {}};
  Word head[] = {Word(operation), words.size(), text.size()};
  std::string request((char *)head, sizeof head);
  request.append((const char *)words.data(), words.size() * sizeof(Word)).append(text);
  transfer(request.size(), [&](size_t done) {
    return send(s.channel, request.data() + done, request.size() - done, MSG_NOSIGNAL);
  });

  struct {
    Word error, words, printed, said;
  } sizes;
  receive(&sizes, sizeof sizes);
  Reply reply{sizes.error == STOP ? cudaErrorUnknown : cudaError_t(sizes.error),
              std::vector<Word>(sizes.words)};
  std::string texts(sizes.printed + sizes.said, 0);
  receive(reply.words.data(), sizes.words * sizeof(Word));
  receive(texts.data(), texts.size());
  s.printed.append(texts, 0, sizes.printed);
  if (sizes.said) {
    flush_printed();
    fflush(stdout);
    fwrite(texts.data() + sizes.printed, 1, sizes.said, stderr);
    fflush(stderr);
  }
  if (sizes.error == STOP) stop();
  return reply;
}

bool map_at(Word address, Word size, Word offset) {
  int flags = MAP_SHARED | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
  void *bytes = mmap((void *)address, size, PROT_READ | PROT_WRITE, flags, state().arena_file, offset);
  if (bytes != MAP_FAILED && Word(bytes) != address) munmap(bytes, size);
  return Word(bytes) == address;
}

void flush_printed() {
  std::string &printed = state().printed;
  if (printed.empty()) return;
  fwrite(printed.data(), 1, printed.size(), stdout);
  fflush(stdout);
  printed.clear();
}

// An error code would be lost on a program that checks none.
void refuse(const std::string &what) {
  state().lock.lock();
  ask(Operation::refuse, {}, what);
  lost(("does not support " + what).c_str());  // In a forked child, which has no server.
}

API void halfconv_unsupported(const char *name) { refuse(name); }
