// Looks up each token's row of an embedding table, and scales it. Padding gives a row of zeros.

#define PADDING_ID 0

__global__ void embedding(float *out, const float *table, const int *ids, int tokens, int dim, float scale)
{
    int feature = blockIdx.x * blockDim.x + threadIdx.x;
    int token = blockIdx.y * blockDim.y + threadIdx.y;
    if (token >= tokens || feature >= dim)
        return;

    int id = ids[token];
    out[token * dim + feature] = id == PADDING_ID ? 0.0f : scale * table[id * dim + feature];
}
