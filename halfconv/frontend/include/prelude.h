// What nvcc includes before every file, and what older toolkits declared that code still uses.
#include <__clang_cuda_runtime_wrapper.h>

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
