// C = A * B for row-major A (m by k) and B (k by n), through tiles in shared memory.

#define TILE 16

#pragma halfconv range(A, -1, 1) range(B, -1, 1)
__global__ void matmul(int m, int n, int k, const float *A, const float *B, float *C)
{
    __shared__ float A_tile[TILE][TILE];
    __shared__ float B_tile[TILE][TILE];

    int tx = threadIdx.x, ty = threadIdx.y;
    int row = blockIdx.y * TILE + ty;
    int col = blockIdx.x * TILE + tx;

    float sum = 0.0f;
    for (int t = 0; t < (k + TILE - 1) / TILE; t++) {
        A_tile[ty][tx] = row < m && t * TILE + tx < k ? A[row * k + t * TILE + tx] : 0.0f;
        B_tile[ty][tx] = col < n && t * TILE + ty < k ? B[(t * TILE + ty) * n + col] : 0.0f;
        __syncthreads();

        for (int i = 0; i < TILE; i++)
            sum += A_tile[ty][i] * B_tile[i][tx];
        __syncthreads();
    }

    if (row < m && col < n)
        C[row * n + col] = sum;
}
