// Layer normalisation, one warp a row.

#define EPSILON 1e-5f

__device__ float warp_sum(float value)
{
    for (int offset = 16; offset > 0; offset /= 2)
        value += __shfl_xor_sync(0xffffffff, value, offset);
    return value;
}

#pragma halfconv range(in, -4, 4) range(weight, -2, 2) range(bias, -1, 1)
__global__ void layer_norm(float *out, const float *in, const float *weight, const float *bias,
                           int rows, int cols)
{
    int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    int lane = threadIdx.x % 32;
    if (row >= rows)
        return;
    const float *x = in + row * cols;

    float sum = 0.0f;
    for (int col = lane; col < cols; col += 32)
        sum += x[col];
    float mean = warp_sum(sum) / cols;

    float squares = 0.0f;
    for (int col = lane; col < cols; col += 32)
        squares += (x[col] - mean) * (x[col] - mean);
    float scale = rsqrtf(warp_sum(squares) / cols + EPSILON);

    for (int col = lane; col < cols; col += 32)
        out[row * cols + col] = (x[col] - mean) * scale * weight[col] + bias[col];
}
