// y = A * x for a sparse A in compressed rows, one row a thread.
__global__ void spmv_csr(int rows, const int *row_start, const int *column,
                         const float *value, const float *x, float *y)
{
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows)
        return;

    float dot = 0.0f;
    for (int entry = row_start[row]; entry < row_start[row + 1]; entry++)
        dot += value[entry] * x[column[entry]];
    y[row] = dot;
}
