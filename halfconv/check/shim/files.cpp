// Lets every run start from the same files, and only the first run change them.
//
// Before a file is first changed, its path goes to KEY.path and its content to KEY.data, in a folder of the
// run's own. The first run then changes the real file. A later run starts with a copy of that folder, and
// reads and changes KEY.data instead.
#undef _FORTIFY_SOURCE
#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <functional>
#include <string>

#include "shim.h"

namespace {

using std::string;

string setting(const char *name) { return getenv(name) ? getenv(name) : ""; }

string resolved(const string &path) {
  char real[PATH_MAX];
  if (realpath(path.c_str(), real)) return real;
  const size_t slash = path.rfind('/');
  const string folder = slash == string::npos ? "." : path.substr(0, slash + 1);
  return realpath(folder.c_str(), real) ? string(real) + "/" + path.substr(slash + 1) : "";
}

struct Settings {
  string folder = setting("HALFCONV_CHECK_FILES"), scratch = setting("HALFCONV_CHECK_SCRATCH") + "/";
  long long started = atoll(setting("HALFCONV_CHECK_STARTED").c_str());
  // The CPU device is a process that the program starts, and its cache is not the program's output.
  bool is_on = !folder.empty() && resolved("/proc/self/exe") != resolved(setting("HALFCONV_PYTHON"));
};

const Settings &settings() {
  static const Settings *const read = new Settings;
  return *read;
}

int plain_open(const string &path, int flags, mode_t mode = 0600) {
  return syscall(SYS_openat, AT_FDCWD, path.c_str(), flags | O_CLOEXEC, mode);
}

bool exists(const string &path) { return !syscall(SYS_faccessat, AT_FDCWD, path.c_str(), F_OK); }

bool copy_file(const string &from, const string &to) {
  const int source = plain_open(from, O_RDONLY);
  if (source < 0) return false;
  const int target = plain_open(to, O_WRONLY | O_CREAT | O_TRUNC, 0700);
  ssize_t sent;
  while ((sent = sendfile(target, source, nullptr, 1 << 30)) > 0) continue;
  close(source), close(target);
  return sent == 0;
}

string entry_of(const string &real) { return settings().folder + "/" + std::to_string(std::hash<string>()(real)); }

// False for devices and pipes, and for what this run made by other means, such as mkstemp.
bool remember(const string &real, const string &entry) {
  struct statx file;
  if (!syscall(SYS_statx, AT_FDCWD, real.c_str(), 0, STATX_BASIC_STATS, &file)) {
    const bool is_new = file.stx_ctime.tv_sec * 1000000000LL + file.stx_ctime.tv_nsec >= settings().started;
    if (!S_ISREG(file.stx_mode) || is_new) return false;
    copy_file(real, entry + ".data");
  }
  const int note = plain_open(entry + ".path", O_WRONLY | O_CREAT);
  const bool is_noted = write(note, real.data(), real.size()) > 0;
  close(note);
  return is_noted;
}

// The path that this run is to use.
class Place {
 public:
  Place(const char *path, bool changes, int folder = AT_FDCWD) : given_(path) {
    const int error = errno;
    if (path && *path && settings().is_on) {
      const bool is_whole = folder == AT_FDCWD || *path == '/';
      find(resolved(is_whole ? path : "/proc/self/fd/" + std::to_string(folder) + "/" + path), changes);
    }
    errno = error;
  }
  operator const char *() const { return is_moved() ? moved_.c_str() : given_; }
  bool is_moved() const { return !moved_.empty(); }

 private:
  void find(const string &real, bool changes) {
    for (const char *own : {"/dev/fd/", "/proc/", "/sys/", settings().scratch.c_str()})
      if (real.empty() || !real.rfind(own, 0)) return;
    const string entry = entry_of(real);
    const bool is_known = exists(entry + ".path") || (changes && remember(real, entry));
    if (is_known && !shim::is_first_run()) moved_ = entry + ".data";
  }
  const char *given_;
  string moved_;
};

bool writes(int flags) { return (flags & O_ACCMODE) != O_RDONLY || flags & (O_CREAT | O_TRUNC); }
bool writes(const char *mode) { return mode && strpbrk(mode, "wa+"); }

int move(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
  const Place source(from, true, from_folder), target(to, true, to_folder);
  const int status = syscall(SYS_renameat2, from_folder, (const char *)source, to_folder, (const char *)target, flags);
  if (!status || errno != EXDEV || !target.is_moved() || !copy_file(string(source), string(target))) return status;
  return syscall(SYS_unlinkat, from_folder, (const char *)source, 0);
}

}  // namespace

#define READ_MODE                                                                             \
  va_list rest;                                                                               \
  va_start(rest, flags);                                                                      \
  const mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
  va_end(rest)

#define OPENERS(size)                                                                         \
  STAND_IN(int, open##size, const char *path, int flags, ...) {                               \
    READ_MODE;                                                                                \
    return BEHIND(open##size)(Place(path, writes(flags)), flags, mode);                       \
  }                                                                                           \
  STAND_IN(int, openat##size, int folder, const char *path, int flags, ...) {                 \
    READ_MODE;                                                                                \
    return BEHIND(openat##size)(folder, Place(path, writes(flags), folder), flags, mode);     \
  }                                                                                           \
  STAND_IN(int, __open##size##_2, const char *path, int flags) {                              \
    return BEHIND(__open##size##_2)(Place(path, writes(flags)), flags);                       \
  }                                                                                           \
  STAND_IN(int, creat##size, const char *path, mode_t mode) {                                 \
    return BEHIND(creat##size)(Place(path, true), mode);                                      \
  }                                                                                           \
  STAND_IN(FILE *, fopen##size, const char *path, const char *mode) {                         \
    return BEHIND(fopen##size)(Place(path, writes(mode)), mode);                              \
  }                                                                                           \
  STAND_IN(FILE *, freopen##size, const char *path, const char *mode, FILE *stream) {         \
    return BEHIND(freopen##size)(Place(path, writes(mode)), mode, stream);                    \
  }                                                                                           \
  STAND_IN(int, truncate##size, const char *path, off_t length) {                             \
    return BEHIND(truncate##size)(Place(path, true), length);                                 \
  }                                                                                           \
  STAND_IN(int, stat##size, const char *path, void *result) {                                 \
    return BEHIND(stat##size)(Place(path, false), result);                                    \
  }
OPENERS()
OPENERS(64)

STAND_IN(int, access, const char *path, int mode) { return BEHIND(access)(Place(path, false), mode); }
STAND_IN(int, remove, const char *path) { return BEHIND(remove)(Place(path, true)); }
STAND_IN(int, unlink, const char *path) { return BEHIND(unlink)(Place(path, true)); }
STAND_IN(int, unlinkat, int folder, const char *path, int flags) {
  return BEHIND(unlinkat)(folder, Place(path, true, folder), flags);
}
STAND_IN(int, rename, const char *from, const char *to) { return move(AT_FDCWD, from, AT_FDCWD, to, 0); }
STAND_IN(int, renameat, int from_folder, const char *from, int to_folder, const char *to) {
  return move(from_folder, from, to_folder, to, 0);
}
STAND_IN(int, renameat2, int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
  return move(from_folder, from, to_folder, to, flags);
}

// A folder that the first run made is already there for the others.
STAND_IN(int, mkdir, const char *path, mode_t mode) {
  const int status = BEHIND(mkdir)(path, mode), error = errno;
  if (!settings().is_on) return status;
  const string note = entry_of(resolved(path)) + ".folder";
  if (!status && shim::is_first_run()) close(plain_open(note, O_WRONLY | O_CREAT));
  const bool was_absent = status && !shim::is_first_run() && !syscall(SYS_unlinkat, AT_FDCWD, note.c_str(), 0);
  errno = error;
  return was_absent ? 0 : status;
}
