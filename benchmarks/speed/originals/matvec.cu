// y = A * x for a row-major A, one row a thread.

#pragma halfconv range(A, -1, 1) range(x, -1, 1)
__global__ void matvec(int rows, int cols, const float *A, const float *x, float *y)
{
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < rows) {
        float dot = 0.0f;
        for (int col = 0; col < cols; col++)
            dot += A[row * cols + col] * x[col];
        y[row] = dot;
    }
}
