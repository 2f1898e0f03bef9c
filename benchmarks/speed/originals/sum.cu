// Adds an array to *total: a tree in shared memory, then one atomic a block.

#define BLOCK 256

#pragma halfconv range(x, 0, 1)
__global__ void sum(const float *x, float *total, int n)
{
    __shared__ float partial[BLOCK];
    int tid = threadIdx.x;
    int i = blockIdx.x * blockDim.x + tid;

    partial[tid] = i < n ? x[i] : 0.0f;
    __syncthreads();

    for (int stride = blockDim.x / 2; stride > 0; stride >>= 1) {
        if (tid < stride)
            partial[tid] += partial[tid + stride];
        __syncthreads();
    }

    if (tid == 0)
        atomicAdd(total, partial[0]);
}
