// The softmax of each row, one block a row.

#define BLOCK 256

#pragma halfconv range(in, -8, 8)
__global__ void softmax(const float *in, float *out, int cols)
{
    __shared__ float partial[BLOCK];
    int tid = threadIdx.x;
    const float *x = in + blockIdx.x * cols;
    float *y = out + blockIdx.x * cols;

    float largest = -INFINITY;
    for (int col = tid; col < cols; col += blockDim.x)
        largest = fmaxf(largest, x[col]);
    partial[tid] = largest;
    __syncthreads();
    for (int stride = blockDim.x / 2; stride > 0; stride >>= 1) {
        if (tid < stride)
            partial[tid] = fmaxf(partial[tid], partial[tid + stride]);
        __syncthreads();
    }
    largest = partial[0];
    __syncthreads();

    float total = 0.0f;
    for (int col = tid; col < cols; col += blockDim.x)
        total += expf(x[col] - largest);
    partial[tid] = total;
    __syncthreads();
    for (int stride = blockDim.x / 2; stride > 0; stride >>= 1) {
        if (tid < stride)
            partial[tid] += partial[tid + stride];
        __syncthreads();
    }
    total = partial[0];

    for (int col = tid; col < cols; col += blockDim.x)
        y[col] = expf(x[col] - largest) / total;
}
