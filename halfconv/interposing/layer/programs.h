// Follows programs from their source to their kernels, and asks halfconv for each one's conversion.
//
// The program's own objects stay as they are. The conversion is a second cl_program beside them.
#pragma once

namespace {

enum Kind { by_value, other_buffer, floats, narrowed };

struct Parameter {
  int kind = by_value;
  Format format;
};

typedef cl_int Launcher(const cl_icd_dispatch *next, cl_command_queue queue, cl_program program,
    cl_uint work_dim, const size_t *offset, const size_t *global_size, const size_t *local_size,
    const void *const *values, cl_uint event_count, const cl_event *wait_list, cl_event *event);

struct Entry {
  Launcher *launch;
  std::vector<Parameter> parameters;
};

// What halfconv says of one source with its options.
struct Answer {
  long number = 0;
  std::atomic<bool> is_launched{false};
  std::string text;
  std::map<std::string, Entry> entries;
  std::map<std::pair<cl_context, cl_device_id>, cl_program> built;
};

struct Argument {
  enum { unset, bytes, local, pointer } kind = unset;
  std::string value;  // For local memory, its size.
};

struct Kernel {
  std::string name;
  const std::string *question = nullptr;  // Null unless it was built from source.
  Answer *answer = nullptr;
  std::vector<Argument> arguments;
  bool has_hidden_pointers = false;
};

struct Program {
  std::string source;
  const std::string *question = nullptr;  // The key of its answer.
};

auto &programs = *new std::map<cl_program, Program>;
auto &kernels = *new std::map<cl_kernel, Kernel>;
auto &answers = *new std::map<std::string, Answer>;
std::mutex asking;

cl_program create_program(cl_context context, cl_uint count, const char **texts, const size_t *lengths,
    cl_int *status) {
  const cl_program program = next.clCreateProgramWithSource(context, count, texts, lengths, status);
  if (!program) return program;
  std::string source;
  for (cl_uint at = 0; at < count; ++at)
    source.append(texts[at], lengths && lengths[at] ? lengths[at] : strlen(texts[at]));
  std::lock_guard<std::mutex> lock(tables);
  programs[program] = {source.substr(0, source.find_last_not_of('\0') + 1)};
  return program;
}

// For one with no source, which may have the address of one that is gone.
cl_program forgotten(cl_program program) {
  std::lock_guard<std::mutex> lock(tables);
  programs.erase(program);
  return program;
}

void adopt_kernel(cl_program program, cl_kernel handle) {
  size_t length = 0;
  cl_uint count = 0;
  next.clGetKernelInfo(handle, CL_KERNEL_FUNCTION_NAME, 0, nullptr, &length);
  std::string name(length, '\0');
  next.clGetKernelInfo(handle, CL_KERNEL_FUNCTION_NAME, length, name.data(), nullptr);
  next.clGetKernelInfo(handle, CL_KERNEL_NUM_ARGS, sizeof count, &count, nullptr);
  std::lock_guard<std::mutex> lock(tables);
  const auto found = programs.find(program);
  const std::string *question = found == programs.end() ? nullptr : found->second.question;
  kernels[handle] = {name.c_str(), question, question ? &answers[*question] : nullptr,
      std::vector<Argument>(count)};
}

cl_kernel create_kernel(cl_program program, const char *name, cl_int *status) {
  const cl_kernel handle = next.clCreateKernel(program, name, status);
  if (handle) adopt_kernel(program, handle);
  return handle;
}

cl_int create_kernels(cl_program program, cl_uint room, cl_kernel *handles, cl_uint *made) {
  cl_uint count = 0;
  const cl_int status = next.clCreateKernelsInProgram(program, room, handles, &count);
  for (cl_uint at = 0; status == CL_SUCCESS && handles && at < count; ++at)
    adopt_kernel(program, handles[at]);
  if (made) *made = count;
  return status;
}

cl_kernel clone_kernel(cl_kernel source, cl_int *status) {
  const cl_kernel handle = next.clCloneKernel(source, status);
  std::lock_guard<std::mutex> lock(tables);
  if (handle) kernels[handle] = kernels[source];
  return handle;
}

Kernel &kernel_of(cl_kernel handle) {
  std::lock_guard<std::mutex> lock(tables);
  return kernels[handle];
}

cl_int note_argument(cl_int status, cl_kernel handle, cl_uint index, Argument argument) {
  if (status != CL_SUCCESS) return status;
  std::vector<Argument> &arguments = kernel_of(handle).arguments;
  if (index >= arguments.size()) arguments.resize(index + 1);
  arguments[index] = std::move(argument);
  return status;
}

cl_int set_argument(cl_kernel handle, cl_uint index, size_t size, const void *value) {
  const cl_int status = next.clSetKernelArg(handle, index, size, value);
  if (status != CL_SUCCESS) return status;
  if (!value)
    return note_argument(status, handle, index, {Argument::local, {(const char *)&size, sizeof size}});
  return note_argument(status, handle, index, {Argument::bytes, {(const char *)value, size}});
}

FILE *connect_to_halfconv() {
  const int directory = open(folder, O_PATH | O_CLOEXEC);
  const int channel = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_un address = {AF_UNIX, {}};  // It has no room for a long path.
  snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/socket", directory);
  const bool is_connected = !connect(channel, (sockaddr *)&address, sizeof address);
  close(directory);
  if (!is_connected) close(channel);
  return is_connected ? fdopen(channel, "rb") : nullptr;
}

bool read_format(FILE *file, Format &format) {
  return fscanf(file, "%d %d %d %ms", &format.exponent, &format.uploads_in_threads,
      &format.downloads_in_threads, (char **)&format.name) == 4;
}

// The answer is a file, written by interposing/answers.py. Without one, no kernel is converted.
void read_answer(Answer &answer) {
  const std::string stem = path_of("program-" + std::to_string(answer.number));
  FILE *file = fopen((stem + ".answer").c_str(), "rbe");
  if (!file) return;
  void *library = dlopen((stem + ".so").c_str(), RTLD_NOW | RTLD_LOCAL);
  Launcher *const *launchers = library ? (Launcher *const *)dlsym(library, "halfconv_launchers") : nullptr;
  size_t entries = 0, count = 0, length = 0;
  char *name;
  bool is_read = launchers && fscanf(file, "%zu %zu", &entries, &length) == 2;
  for (size_t at = 0; at < entries; ++at) {
    is_read = is_read && fscanf(file, "%ms %zu", &name, &count) == 2;
    if (!is_read) break;
    Entry &entry = answer.entries[name] = {launchers[at], std::vector<Parameter>(count)};
    for (Parameter &one : entry.parameters)
      is_read = is_read && fscanf(file, "%d", &one.kind) == 1 && read_format(file, one.format);
    free(name);
  }
  answer.text.resize(length);
  if (!is_read || fgetc(file) != '\n' || fread(answer.text.data(), 1, length, file) != length) {
    answer.entries.clear();
    record("failed its launchers do not load");
  }
  fclose(file);
}

void ask(const std::string &question, Answer &answer) {
  answer.number = -1;
  FILE *channel = connect_to_halfconv();
  if (!channel) return;
  for (size_t done = 0; done < question.size();) {
    const ssize_t sent = send(fileno(channel), question.data() + done, question.size() - done, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) break;
    done += std::max<ssize_t>(sent, 0);
  }
  shutdown(fileno(channel), SHUT_WR);
  while (fscanf(channel, "%ld", &answer.number) != 1 && ferror(channel) && errno == EINTR) clearerr(channel);
  fclose(channel);
  read_answer(answer);
}

// Null if nothing of it is converted, or that does not build.
cl_program converted_for(const std::string &question, Answer &answer, cl_context context,
    cl_device_id device) {
  std::lock_guard<std::mutex> lock(asking);
  if (!answer.number) ask(question, answer);
  if (answer.entries.empty()) return nullptr;
  const auto [built, is_new] = answer.built.try_emplace({context, device});
  if (!is_new) return built->second;
  const char *text = answer.text.c_str(), *options = strchr(question.c_str(), '\0') + 1;
  const cl_program made = next.clCreateProgramWithSource(context, 1, &text, nullptr, nullptr);
  if (made && next.clBuildProgram(made, 1, &device, options, nullptr, nullptr) == CL_SUCCESS)
    return built->second = made;
  record("failed the converted %s does not build on this device", answer.entries.begin()->first.c_str());
  return nullptr;
}

// The kernel's conversion, built for the queue's device; or null.
const Entry *entry_of(const Kernel &kernel, cl_command_queue queue, cl_program &program) {
  if (!kernel.answer) return nullptr;
  cl_context context = nullptr;
  cl_device_id device = nullptr;
  next.clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, nullptr);
  next.clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof device, &device, nullptr);
  program = converted_for(*kernel.question, *kernel.answer, context, device);
  if (!kernel.answer->is_launched.exchange(true)) record("used %ld", kernel.answer->number);
  const auto found = kernel.answer->entries.find(kernel.name);
  return program && found != kernel.answer->entries.end() ? &found->second : nullptr;
}

cl_int build_program(cl_program program, cl_uint count, const cl_device_id *devices, const char *options,
    void (*notify)(cl_program, void *), void *data) {
  std::pair<const std::string, Answer> *asked = nullptr;
  {
    char directory[PATH_MAX];
    std::lock_guard<std::mutex> lock(tables);
    const auto found = programs.find(program);
    if (found != programs.end()) {
      std::string question = getcwd(directory, sizeof directory) ? directory : "/";
      question.append(1, '\0').append(options ? options : "").append(1, '\0').append(found->second.source);
      asked = &*answers.try_emplace(question).first;
      found->second.question = &asked->first;
    }
  }
  const cl_int status = next.clBuildProgram(program, count, devices, options, notify, data);
  // The first launch would do this, but a program that times its kernels expects the wait here.
  cl_context context = nullptr;
  cl_device_id device = count && devices ? devices[0] : nullptr;
  if (status == CL_SUCCESS && asked && !notify &&
      !next.clGetProgramInfo(program, CL_PROGRAM_CONTEXT, sizeof context, &context, nullptr) &&
      (device || !next.clGetProgramInfo(program, CL_PROGRAM_DEVICES, sizeof device, &device, nullptr)))
    converted_for(asked->first, asked->second, context, device);
  return status;
}

}  // namespace
