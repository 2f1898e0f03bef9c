// A thread reads sixteen packs, eight at a time, which it adds as words and then in float.
// Shuffles add up the block, which ends in one atomic.

constexpr int PACKS = 16, DEPTH = 8;

template <class T> __global__ void fast(const T *__restrict__ x, float *total, int n)
{
    __shared__ float partial[THREADS / 32];
    float sum = 0.0f;
    stream<T, PACKS>(n, [&](auto bounds, int at) {
        EACH(round, PACKS / DEPTH) {
            Pack<T> packs[DEPTH];
            EACH(p, DEPTH) packs[p] = bounds.read(x, at + (round * DEPTH + p) * BLOCK_STEP<T>);
            EACH(p, DEPTH - 1) EACH(w, 4) packs[0][w] += packs[p + 1][w];
            sum += across((packs[0][0] + packs[0][1]) + (packs[0][2] + packs[0][3]));
        }
    });
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0)
        partial[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
        EACH(warp, THREADS / 32 - 1) sum += partial[warp + 1];
        atomicAdd(total, sum);
    }
}

template <class T> __global__ void naive(const T *x, float *total, int n)
{
    __shared__ T partial[THREADS];
    int tid = threadIdx.x, i = blockIdx.x * blockDim.x + tid;
    partial[tid] = i < n ? x[i] : T(0.0f);
    __syncthreads();
    for (int stride = blockDim.x / 2; stride > 0; stride >>= 1) {
        if (tid < stride)
            partial[tid] += partial[tid + stride];
        __syncthreads();
    }
    if (tid == 0)
        atomicAdd(total, float(partial[0]));
}
