// y += transpose(A) * x for a row-major A. Each thread walks down one column.

#define DATA_TYPE float

__global__ void matvec_columns(int rows, int cols, const DATA_TYPE *A, const DATA_TYPE *x, DATA_TYPE *y)
{
    int j = blockIdx.x * blockDim.x + threadIdx.x;

    if (j < cols) {
        for (int i = 0; i < rows; i++)
            y[j] += A[i * cols + j] * x[i];
    }
}
