// Checks one area of the CUDA runtime, named by the argument. It is meant to pass on a GPU as well.
#include <cuda_runtime.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <vector>

#define EXPECT(condition) \
  if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(1)
#define OK(call) EXPECT((call) == cudaSuccess)

__constant__ int table[4] = {1, 2, 3, 4};
__device__ int total = 5;
__managed__ int shared_count = 10;

__global__ void add(int *x, int n, int amount) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] += amount;
}
__global__ void use_variables() { total += table[0] + table[3], shared_count++; }
__global__ void __launch_bounds__(64) reverse(int *x) {
  __shared__ int fixed[64];
  extern __shared__ int dynamic[];
  fixed[threadIdx.x] = dynamic[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = fixed[63 - threadIdx.x] + dynamic[63 - threadIdx.x];
}
struct Mixed {
  char tag;
  double scale;
  int *out;
};
__global__ void unpack(char first, Mixed mixed, short last) {
  *mixed.out = first + mixed.tag * mixed.scale + last;
}
__global__ void insist(int n) { assert(n > 0); }
struct Node {
  Node *next;
  int value;
};
__global__ void walk(Node *node, int *sum) {
  for (; node; node = node->next) *sum += node->value;
}

cudaMemoryType type_of(const void *pointer) {
  cudaPointerAttributes attributes;
  OK(cudaPointerGetAttributes(&attributes, pointer));
  return attributes.type;
}

void memory() {
  const int n = 1003;
  int *device, *pinned, *managed, *mapped;
  std::vector<int> pageable(n, 1), registered(n, 4);
  OK(cudaMallocAsync(&device, 4 * n, 0));
  OK(cudaMallocHost(&pinned, 4 * n));
  OK(cudaMallocManaged(&managed, 4 * n));
  OK(cudaHostRegister(registered.data(), 4 * n, cudaHostRegisterMapped));
  EXPECT(type_of(device + 7) == cudaMemoryTypeDevice && type_of(pinned + 7) == cudaMemoryTypeHost);
  EXPECT(type_of(managed) == cudaMemoryTypeManaged && type_of(&registered[7]) == cudaMemoryTypeHost);
  EXPECT(type_of(pageable.data()) == cudaMemoryTypeUnregistered && size_t(device) % 256 == 0);
  for (int i = 0; i < n; i++) pinned[i] = 2, managed[i] = 3;
  OK(cudaMemcpy(device, pageable.data(), 4 * n, cudaMemcpyDefault));
  OK(cudaHostGetDevicePointer(&mapped, registered.data(), 0));
  for (int *buffer : {device, pinned, managed, mapped}) add<<<8, 128>>>(buffer + 1, n - 1, 10);
  OK(cudaMemcpy(pageable.data(), device, 4 * n, cudaMemcpyDefault));
  EXPECT(pageable[0] == 1 && pinned[0] == 2 && managed[0] == 3 && registered[0] == 4);
  EXPECT(pageable[n - 1] == 11 && pinned[n - 1] == 12 && managed[n - 1] == 13 && registered[n - 1] == 14);
  OK(cudaHostUnregister(registered.data()));
  EXPECT(type_of(registered.data()) == cudaMemoryTypeUnregistered);
  OK(cudaFreeAsync(device, 0));
  OK(cudaFreeHost(pinned));
  OK(cudaFree(managed));
  OK(cudaFree(nullptr));
  EXPECT(cudaMalloc(&device, size_t(1) << 50) == cudaErrorMemoryAllocation);
}

void many_allocations() {
  int *sum;
  OK(cudaMallocManaged(&sum, 4));
  for (int round = 0; round < 2; round++) {
    Node *head = nullptr, *node;
    for (int i = 1; i <= 1000; head = node, i++) {
      OK(cudaMallocManaged(&node, sizeof(Node)));
      *node = {head, i};
    }
    *sum = 0;
    walk<<<1, 1>>>(head, sum);
    OK(cudaDeviceSynchronize());
    EXPECT(*sum == 500500);
    for (; head; head = node) {
      node = head->next;
      OK(cudaFree(head));
    }
  }
}

void boxes() {
  char in[3][4][5], out[3][4][5] = {}, rows[4][7] = {};
  for (int i = 0; i < 60; i++) (&in[0][0][0])[i] = i;
  cudaPitchedPtr box;
  OK(cudaMalloc3D(&box, make_cudaExtent(5, 4, 3)));
  cudaMemcpy3DParms copy = {};
  copy.srcPtr = make_cudaPitchedPtr(in, 5, 5, 4), copy.dstPtr = box;
  copy.extent = make_cudaExtent(5, 4, 3), copy.kind = cudaMemcpyHostToDevice;
  OK(cudaMemcpy3D(&copy));
  OK(cudaMemset2D(box.ptr, box.pitch, 99, 2, 3));
  OK(cudaMemcpy2D(rows, 7, box.ptr, box.pitch, 5, 4, cudaMemcpyDeviceToHost));
  EXPECT(rows[2][1] == 99 && rows[2][2] == 12 && rows[3][0] == 15 && rows[3][4] == 19 && rows[2][5] == 0);
  copy.srcPtr = box, copy.srcPos = make_cudaPos(1, 2, 1), copy.dstPtr = make_cudaPitchedPtr(out, 5, 5, 4);
  copy.extent = make_cudaExtent(3, 2, 2), copy.kind = cudaMemcpyDeviceToHost;
  OK(cudaMemcpy3D(&copy));
  EXPECT(out[0][0][0] == in[1][2][1] && out[1][1][2] == in[2][3][3] && out[1][1][3] == 0);
  EXPECT(cudaMemcpy2D(rows, 4, box.ptr, box.pitch, 5, 4, cudaMemcpyDeviceToHost) ==
         cudaErrorInvalidPitchValue);
}

void symbols() {
  int value = 40, *address;
  size_t size;
  OK(cudaMemcpyToSymbol(table, &value, 4, 12));
  shared_count += 5;
  use_variables<<<1, 1>>>();
  OK(cudaGetSymbolAddress((void **)&address, total));
  add<<<1, 1>>>(address, 1, 100);
  OK(cudaMemcpyFromSymbol(&value, total, 4));
  OK(cudaGetSymbolSize(&size, table));
  EXPECT(value == 146 && size == 16 && shared_count == 16);
  EXPECT(cudaMemcpyToSymbol(table, &value, 4, 16) == cudaErrorInvalidValue);
  EXPECT(cudaMemcpyToSymbol(value, &value, 4) == cudaErrorInvalidSymbol);
  OK(cudaDeviceReset());
  OK(cudaMemcpyFromSymbol(&value, total, 4));
  EXPECT(value == 5);
}

void streams() {
  cudaStream_t first, second;
  cudaEvent_t start, end;
  int *x;
  float milliseconds = -1;
  OK(cudaMallocHost(&x, 4));
  OK(cudaStreamCreate(&first));
  OK(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
  OK(cudaEventCreate(&start));
  OK(cudaEventCreate(&end));
  EXPECT(cudaEventElapsedTime(&milliseconds, start, end) == cudaErrorInvalidResourceHandle);
  *x = 1;
  OK(cudaEventRecord(start, first));
  add<<<1, 1, 0, first>>>(x, 1, 2);
  OK(cudaLaunchHostFunc(first, [](void *data) { *(int *)data *= 10; }, x));
  OK(cudaEventRecord(end, first));
  OK(cudaStreamWaitEvent(second, end));
  add<<<1, 1, 0, second>>>(x, 1, 4);
  OK(cudaStreamAddCallback(second, [](cudaStream_t, cudaError_t, void *data) { *(int *)data *= 2; }, x, 0));
  OK(cudaStreamSynchronize(second));
  OK(cudaEventElapsedTime(&milliseconds, start, end));
  EXPECT(*x == 68 && milliseconds >= 0);
  OK(cudaStreamDestroy(first));
  OK(cudaEventDestroy(end));
}

void kernels() {
  int *x, blocks, warp;
  OK(cudaMallocManaged(&x, 256));
  unpack<<<1, 1>>>(1, {2, 10.0, x}, 300);
  OK(cudaDeviceSynchronize());
  EXPECT(*x == 321);
  cudaFuncAttributes attributes;
  OK(cudaFuncGetAttributes(&attributes, reverse));
  EXPECT(attributes.sharedSizeBytes == 256 && attributes.maxThreadsPerBlock == 64);
  reverse<<<1, 64, 60000>>>(x);
  EXPECT(cudaGetLastError() == cudaErrorInvalidValue);
  OK(cudaFuncSetAttribute(reverse, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000));
  void *arguments[] = {&x};
  OK(cudaLaunchKernel(reverse, 1, 64, arguments, 60000));
  OK(cudaDeviceSynchronize());
  EXPECT(x[63] == 642);
  cudaDeviceProp properties;
  OK(cudaGetDeviceProperties(&properties, 0));
  OK(cudaDeviceGetAttribute(&warp, cudaDevAttrWarpSize, 0));
  OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, add, 256, 0));
  EXPECT(warp == 32 && blocks == properties.maxThreadsPerMultiProcessor / 256);
  EXPECT(cudaSetDevice(99) == cudaErrorInvalidDevice);
}

void errors() {
  int *x, value;
  OK(cudaMalloc(&x, 4));
  add<<<1, 2000>>>(x, 1, 1);
  OK(cudaDeviceSynchronize());
  cudaError_t invalid = cudaPeekAtLastError();
  EXPECT(invalid != cudaSuccess);
  std::thread([] { OK(cudaGetLastError()); }).join();
  EXPECT(cudaGetLastError() == invalid);
  OK(cudaGetLastError());
  EXPECT(cudaMemcpy(&value, x, 4, cudaMemcpyKind(9)) == cudaErrorInvalidMemcpyDirection);
  EXPECT(cudaFree(&value) == cudaErrorInvalidValue);
  EXPECT(!strcmp(cudaGetErrorString(cudaGetLastError()), "invalid argument"));
  insist<<<1, 1>>>(0);
  EXPECT(cudaDeviceSynchronize() == cudaErrorAssert);
  EXPECT(!strcmp(cudaGetErrorName(cudaGetLastError()), "cudaErrorAssert"));
  EXPECT(cudaMemcpy(&value, x, 4, cudaMemcpyDeviceToHost) == cudaErrorAssert);
}

void threads() {
  std::vector<std::thread> workers;
  for (int number = 1; number <= 4; number++)
    workers.emplace_back([number] {
      int *x, value;
      OK(cudaMalloc(&x, 4));
      OK(cudaMemset(x, 0, 4));
      for (int step = 0; step < 500; step++) add<<<number, 32>>>(x, 1, number);
      OK(cudaMemcpy(&value, x, 4, cudaMemcpyDeviceToHost));
      EXPECT(value == 500 * number);
    });
  for (std::thread &worker : workers) worker.join();
}

int main(int, char **arguments) {
  std::map<std::string, void (*)()> areas = {{"memory", memory},   {"many_allocations", many_allocations},
                                             {"boxes", boxes},     {"symbols", symbols},
                                             {"errors", errors},   {"streams", streams},
                                             {"kernels", kernels}, {"threads", threads}};
  areas.at(arguments[1])();
  puts("passed");
}
