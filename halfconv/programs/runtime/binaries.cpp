// What nvcc's generated code registers: fat binaries, and the kernels and variables in them.
#include <fatbinary_section.h>

#include <algorithm>

#include "runtime.h"

namespace {

// NVIDIA does not document these two.
struct FatHeader {
  uint32_t magic;
  uint16_t version, header_size;
  uint64_t size;
};
struct ImageHeader {
  uint16_t kind, version;
  uint32_t header_size;
  uint64_t size;
  uint32_t compressed_size, options;
  uint16_t minor, major;
  uint32_t architecture;
};
constexpr uint32_t FAT_MAGIC = 0xBA55ED50;
constexpr uint16_t PTX_IMAGE = 1;

void take_newest_ptx(Binary &binary, const void *data) {
  auto *fat = static_cast<const FatHeader *>(data);
  if (fat->magic != FAT_MAGIC) return;
  const char *at = static_cast<const char *>(data) + fat->header_size, *end = at + fat->size;
  const ImageHeader *newest = nullptr;
  while (at < end) {
    auto *image = reinterpret_cast<const ImageHeader *>(at);
    if (image->kind == PTX_IMAGE && !image->compressed_size &&
        (!newest || image->architecture > newest->architecture))
      newest = image;
    at += image->header_size + image->size;
  }
  if (!newest) return;
  const char *text = reinterpret_cast<const char *>(newest) + newest->header_size;
  binary.ptx.emplace_back(text, strnlen(text, newest->size));
  state().architecture = std::max(state().architecture, int(newest->architecture));
}

}  // namespace

Word module_of(Binary &binary) {
  if (binary.module) return binary.module;
  std::string texts;
  for (std::string_view text : binary.ptx) texts.append(text).push_back(0);
  return binary.module = ask(Operation::load, {}, texts).words.at(0);
}

cudaError_t symbol_of(const void *host, Symbol **result) {
  auto found = state().symbols.find(host);
  REQUIRE(found != state().symbols.end(), cudaErrorInvalidSymbol);
  Symbol &symbol = found->second;
  if (!symbol.address) {
    Reply reply = ask(Operation::variable, {module_of(*symbol.binary)}, symbol.name);
    TRY(reply.error);
    symbol.address = reply.words[0];
    symbol.size = reply.words[5];
    if (!state().blocks.count(symbol.address))
      TRY(adopt(reply, reply.words[6] ? Kind::managed : Kind::device, symbol.size, 0));
    state().blocks[symbol.address].variable = true;
  }
  return give(result, &symbol);
}

API void **__cudaRegisterFatBinary(void *data) {
  std::lock_guard<std::recursive_mutex> held(state().lock);
  auto *wrapper = static_cast<__fatBinC_Wrapper_t *>(data);
  auto *binary = new Binary;
  if (wrapper->version != FATBINC_LINK_VERSION) take_newest_ptx(*binary, wrapper->data);
  else
    for (auto **part = static_cast<void **>(wrapper->filename_or_fatbins); *part; part++)
      take_newest_ptx(*binary, *part);
  return reinterpret_cast<void **>(binary);
}

API void __cudaRegisterFatBinaryEnd(void **) {}

// At exit, when another thread may be waiting for a kernel.
API void __cudaUnregisterFatBinary(void **) {
  if (std::unique_lock<std::recursive_mutex> held{state().lock, std::try_to_lock}) flush_printed();
}

API void __cudaRegisterFunction(void **binary, const char *host, char *, const char *entry, int, uint3 *,
                                uint3 *, dim3 *, dim3 *, int *) {
  std::lock_guard<std::recursive_mutex> held(state().lock);
  state().kernels[host] = {reinterpret_cast<Binary *>(binary), entry};
}

API void __cudaRegisterVar(void **binary, char *host, char *, const char *name, int, size_t, int, int) {
  std::lock_guard<std::recursive_mutex> held(state().lock);
  state().symbols[host] = {reinterpret_cast<Binary *>(binary), name};
}

API void __cudaRegisterManagedVar(void **binary, void **host, char *, const char *name, int, size_t, int,
                                  int) {
  std::lock_guard<std::recursive_mutex> held(state().lock);
  state().symbols[host] = {reinterpret_cast<Binary *>(binary), name};
  reinterpret_cast<Binary *>(binary)->managed.push_back(host);
}

// Host code calls this before it first touches a __managed__ variable, which it does through a pointer.
API char __cudaInitModule(void **binary) {
  return cudaSuccess == query([&] {
           for (void **host : reinterpret_cast<Binary *>(binary)->managed) {
             Symbol *symbol;
             TRY(symbol_of(host, &symbol));
             *host = reinterpret_cast<void *>(symbol->address);
             state().symbols.emplace(*host, *symbol);
           }
           return cudaSuccess;
         });
}

API cudaError_t cudaGetSymbolAddress(void **address, const void *host) {
  return call([&] {
    Symbol *symbol;
    TRY(symbol_of(host, &symbol));
    return give(address, symbol->address);
  });
}

API cudaError_t cudaGetSymbolSize(size_t *size, const void *host) {
  return call([&] {
    Symbol *symbol;
    TRY(symbol_of(host, &symbol));
    return give(size, symbol->size);
  });
}
