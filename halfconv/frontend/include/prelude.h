// What nvcc includes before every file, and what older toolkits declared that code still uses.
#include <__clang_cuda_runtime_wrapper.h>

#include <assert.h>
#include <time.h>

// Clang declares these for the device alone, or not at all.
template <class A, class B> __host__ auto min(A a, B b) -> decltype(a + b);
template <class A, class B> __host__ auto max(A a, B b) -> decltype(a + b);
template <class Element, class Value> __device__ void __stcs(Element *, Value);
template <class Element, class Value> __device__ void __stcg(Element *, Value);
template <class Element, class Value> __device__ void __stwb(Element *, Value);
template <class Element> __device__ Element __ldca(const Element *);
template <class Element> __device__ Element __ldlu(const Element *);
__device__ float __tanhf(float);

cudaError_t cudaThreadSynchronize();
cudaError_t cudaThreadExit();

template <class Element, int Dimensions = 1, cudaTextureReadMode Mode = cudaReadModeElementType>
struct __attribute__((device_builtin_texture_type)) texture {
  int normalized;
  cudaTextureFilterMode filterMode;
  cudaTextureAddressMode addressMode[3];
  cudaChannelFormatDesc channelDesc;
};
template <class Element, int Dimensions, cudaTextureReadMode Mode>
__device__ Element tex1Dfetch(texture<Element, Dimensions, Mode>, int);
template <class Element, int Dimensions, cudaTextureReadMode Mode>
__device__ Element tex1D(texture<Element, Dimensions, Mode>, float);
template <class Element, int Dimensions, cudaTextureReadMode Mode>
__device__ Element tex2D(texture<Element, Dimensions, Mode>, float, float);
template <class Element, int Dimensions, cudaTextureReadMode Mode>
__device__ Element tex3D(texture<Element, Dimensions, Mode>, float, float, float);

// Clang knows managed variables only in HIP.
#undef __managed__
#define __managed__ __device__
