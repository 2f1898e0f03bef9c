// Cross-fades two images. A grid-stride loop, so any launch covers the whole image.

__device__ __forceinline__ float mix(float from, float to, float amount)
{
    return (1.0f - amount) * from + amount * to;
}

__global__ void blend(float *__restrict__ out, const float *__restrict__ back,
                      const float *__restrict__ front, float opacity, size_t count)
{
    size_t stride = (size_t)gridDim.x * blockDim.x;
    for (size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride)
        out[i] = mix(back[i], front[i], opacity);
}
