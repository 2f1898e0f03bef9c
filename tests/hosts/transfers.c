// Sends wide.bin through a narrow buffer, in pieces of argv[1] values, and fetches it again.
// WIDE is the type on the host. CALL(name) is that transfer, and MEM its buffer.
#include "opening.h"
#include "out.halfconv.h"

enum { MOST = 1 << 19 };
static WIDE values[MOST];
static cl_ushort bits[2 * MOST];

static void save(const char *path, const void *data, size_t bytes) {
  FILE *file = fopen(path, "wb");
  REQUIRE(file && fwrite(data, 1, bytes, file) == bytes && !fclose(file));
}

int main(int word_count, char **words) {
  FILE *file = fopen("wide.bin", "rb");
  REQUIRE(file && word_count == 2);
  const size_t count = fread(values, sizeof(WIDE), MOST, file), piece = (size_t)atoi(words[1]);
  size_t stored;
  cl_int status;
  open_device(NULL, NULL);
  CALL(create)(context, CL_MEM_USE_HOST_PTR, sizeof values, values, "x", &status);
  REQUIRE(status == CL_INVALID_VALUE);
  MEM x = CALL(create)(context, CL_MEM_READ_WRITE, count * sizeof(WIDE), NULL, "x", &status);
  CHECK(status);
  REQUIRE(CALL(write)(queue, x, sizeof(WIDE), count * sizeof(WIDE), values, 0, NULL, NULL) == CL_INVALID_VALUE);
  for (size_t done = 0; done < count; done += piece) {
    const size_t size = count - done < piece ? count - done : piece;
    CHECK(CALL(write)(queue, x, done * sizeof(WIDE), size * sizeof(WIDE), values + done, 0, NULL, NULL));
  }
  CHECK(clGetMemObjectInfo(x.mem, CL_MEM_SIZE, sizeof stored, &stored, NULL));
  CHECK(clEnqueueReadBuffer(queue, x.mem, CL_TRUE, 0, stored, bits, 0, NULL, NULL));
  save("narrow.bin", bits, stored);
  memset(values, 0, sizeof values);
  CHECK(CALL(read)(queue, x, 0, sizeof(WIDE), values, 0, NULL, NULL));
  if (count > 1)
    CHECK(CALL(read)(queue, x, sizeof(WIDE), (count - 1) * sizeof(WIDE), values + 1, 0, NULL, NULL));
  save("back.bin", values, count * sizeof(WIDE));
  return 0;
}
