// The program that test_stream_transfers.py runs, after the helpers. It prints each check that fails.
#include <vector>

#define EXPECT(condition) \
  if (!(condition)) printf("line %d: %s\n", __LINE__, #condition)
#define SUCCEEDS(call) EXPECT((call) == cudaSuccess)

typedef std::vector<float> Floats;
const size_t room = 1024;
__constant__ float table[16];
cudaError_t elsewhere(void *to, const void *from, size_t bytes);

static short *narrow;
static float *wide, *pinned;
static cudaStream_t stream;

// Ties and near ties of both formats.
static Floats awkward(size_t count) {
  Floats values(count);
  for (size_t index = 0; index < count; ++index) values[index] = (index % 2 ? -1 : 1) * (1 + index / 4096.0f);
  return values;
}

static Floats downloaded(const void *device, size_t count) {
  Floats values(count);
  SUCCEEDS(cudaDeviceSynchronize());
  SUCCEEDS(DOWNLOAD(values.data(), device, 4 * count, "plain"));
  return values;
}

static void kernels_round_as_the_host_does(size_t count, size_t offset) {
  const size_t bytes = 4 * count;
  const Floats values = awkward(count);
  Floats back(count);
  SUCCEEDS(cudaMemset(narrow, 0, NARROW_BYTES(4 * room)));
  SUCCEEDS(UPLOAD(narrow + offset, values.data(), bytes, "plain"));
  const Floats whole = downloaded(narrow, room), expected(&whole[offset], &whole[offset + count]);

  SUCCEEDS(cudaMemsetAsync(narrow, 0, NARROW_BYTES(4 * room), stream));
  SUCCEEDS(UPLOAD_ASYNC(narrow + offset, values.data(), bytes, "plain", stream));
  SUCCEEDS(DOWNLOAD_ASYNC(back.data(), narrow + offset, bytes, "plain", stream));
  EXPECT(back == expected);
  EXPECT(downloaded(narrow, room) == whole);

  SUCCEEDS(cudaMemset(narrow, 0, NARROW_BYTES(4 * room)));
  SUCCEEDS(cudaMemcpy(wide + 1, values.data(), bytes, cudaMemcpyHostToDevice));
  SUCCEEDS(NARROW_COPY(narrow + offset, wide + 1, bytes));
  EXPECT(downloaded(narrow, room) == whole);
  SUCCEEDS(elsewhere(wide + 3, narrow + offset, bytes));
  SUCCEEDS(cudaMemcpy(back.data(), wide + 3, bytes, cudaMemcpyDeviceToHost));
  EXPECT(back == expected);
}

static void symbols_stay_float() {
  const Floats values = {1, 2, 3, 4, 5};
  Floats back(8);
  SUCCEEDS(UPLOAD(narrow, values.data(), 20, "plain"));
  SUCCEEDS(TO_SYMBOL(table, narrow + 1, 12, 8));
  SUCCEEDS(cudaMemcpyFromSymbol(back.data(), table, 32));
  EXPECT(back == Floats({0, 0, 2, 3, 4, 0, 0, 0}));
  SUCCEEDS(FROM_SYMBOL(narrow + 1, table, 12, 12, stream));
  EXPECT(downloaded(narrow, 5) == Floats({1, 3, 4, 0, 5}));
}

static void write_later(float value) {
  const cudaHostFn_t write = [](void *held) {
    pinned[0] = *(float *)held;
    delete (float *)held;
  };
  SUCCEEDS(cudaLaunchHostFunc(stream, write, new float(value)));
}

// 3.4e38 overflows either format, so to scan too early or too late gives a warning.
static void pinned_memory_is_touched_in_stream_order() {
  pinned[0] = 3.4e38f, pinned[1] = NAN;
  write_later(7);
  SUCCEEDS(UPLOAD_ASYNC(narrow, pinned, 4, "ordered", stream));
  SUCCEEDS(DOWNLOAD_ASYNC(pinned + 1, narrow, 4, "ordered", stream));
  write_later(3.4e38f);
  SUCCEEDS(cudaStreamSynchronize(stream));
  EXPECT(pinned[1] == 7);
  write_later(9);  // A plain copy waits for the other streams.
  SUCCEEDS(UPLOAD(narrow, pinned, 4, "ordered"));
  EXPECT(downloaded(narrow, 1) == Floats({9}));
}

static void pageable_memory_may_be_reused_at_once() {
  float value = 5;
  SUCCEEDS(UPLOAD_ASYNC(narrow, &value, 4, "ordered", stream));
  value = 3.4e38f;
  EXPECT(downloaded(narrow, 1) == Floats({5}));
}

static void overflow(float *host, const char *name) {
  for (int turn = 0; turn < 3; ++turn) {
    host[0] = 1, host[1] = 3.4e38f;
    SUCCEEDS(UPLOAD_ASYNC(narrow, host, 8, name, stream));
    SUCCEEDS(DOWNLOAD_ASYNC(host, narrow, 8, name, stream));
    SUCCEEDS(cudaStreamSynchronize(stream));
    EXPECT(host[0] == 1 && host[1] == INFINITY);
  }
}

static cudaError_t copy(int which, void *device, float *host, float *other, size_t bytes) {
  switch (which) {
    case 0: return UPLOAD(device, host, bytes, "plain");
    case 1: return DOWNLOAD(host, device, bytes, "plain");
    case 2: return UPLOAD_ASYNC(device, host, bytes, "plain", stream);
    case 3: return DOWNLOAD_ASYNC(host, device, bytes, "plain", stream);
    case 4: return NARROW_COPY(device, other, bytes, stream);
    default: return WIDEN_COPY(other, device, bytes, stream);
  }
}

#define FAILS(call) EXPECT((call) == cudaErrorInvalidValue && cudaGetLastError() == cudaErrorInvalidValue)

static void errors_are_those_of_the_original_copies() {
  Floats host(room + 1);
  SUCCEEDS(cudaMemset(wide, 0, 4 * room));
  for (int which = 0; which < 6; ++which) {
    SUCCEEDS(copy(which, nullptr, nullptr, nullptr, 0));
    FAILS(copy(which, nullptr, host.data(), wide, 4));
    FAILS(copy(which, narrow, nullptr, nullptr, 4));
    FAILS(copy(which, narrow, host.data(), wide, 4 * room + 4));
    FAILS(copy(which, narrow, host.data(), wide, size_t(1) << 40));
    EXPECT(cudaSetDevice(-1) == cudaErrorInvalidDevice);
    SUCCEEDS(copy(which, narrow, host.data(), wide, 4 * room));
    EXPECT(cudaGetLastError() == cudaErrorInvalidDevice);
  }
  FAILS(NARROW_COPY(narrow, wide + 1, 4 * room));
  FAILS(WIDEN_COPY(wide + 1, narrow, 4 * room));
  FAILS(TO_SYMBOL(table, narrow, 64, 4));
  FAILS(FROM_SYMBOL(narrow, table, 64, 4));
}

static void allocate() {
  SUCCEEDS(cudaMalloc(&narrow, NARROW_BYTES(4 * room)));
  SUCCEEDS(cudaMalloc(&wide, 4 * room));
  SUCCEEDS(cudaMallocHost(&pinned, 8));
  SUCCEEDS(cudaStreamCreate(&stream));
}

int main() {
  allocate();
  for (size_t count : {1, 7, 255, 257, 1001})
    for (size_t offset : {0, 3}) kernels_round_as_the_host_does(count, offset);
  symbols_stay_float();
  pinned_memory_is_touched_in_stream_order();
  pageable_memory_may_be_reused_at_once();
  errors_are_those_of_the_original_copies();
  SUCCEEDS(cudaDeviceReset());
  allocate();
  overflow(Floats(2).data(), "pageable");
  overflow(pinned, "pinned");
  SUCCEEDS(cudaGetLastError());
  puts("finished");
}
