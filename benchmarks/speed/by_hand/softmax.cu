// A warp a row, which is read once and held in registers: PACKS packs a lane, and a peeled element.
// The declared range keeps every exponential, and a sum of sixteen, among the normal halves, so
// the row's maximum is not needed.

template <class T, int PACKS, bool ALIGNED>
__global__ void fast(const T *__restrict__ in, T *__restrict__ out, int cols)
{
    constexpr int N = PER_PACK<T>;
    int lane = threadIdx.x % 32, start = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * cols;
    Row<T, ALIGNED> row(start, cols, lane);
    int at = start + row.head + lane * N;
    auto has = [&](int p) { return p < PACKS - 1 || p * 32 + lane < row.packs; };

    Pack<T> packs[PACKS];
    EACH(w, 4) packs[PACKS - 1][w] = literal<T>(-1000.0f);
    EACH(p, PACKS) if (has(p)) packs[p] = load(in + at + p * 32 * N);
    float loose = row.has_loose ? fast_exp2(float(in[start + row.loose_col]) * LOG2_E) : 0.0f;

    float total = loose;
    Word<T> sum;
    EACH(p, PACKS) {
        EACH(w, 4) {
            packs[p][w] = fast_exp2(packs[p][w] * literal<T>(LOG2_E));
            sum = p % 4 + w ? sum + packs[p][w] : packs[p][w];
        }
        if (p % 4 == 3 || p == PACKS - 1)
            total += across(sum);
    }
    total = warp_sum(total);

    // 1 / total can be too small for a half, so its root is applied twice.
    Word<T> scale = word<T>(sizeof(T) == 2 ? fast_rsqrt(total) : fast_rcp(total));
    EACH(p, PACKS) {
        EACH(w, 4) packs[p][w] *= scale;
        if (sizeof(T) == 2)
            EACH(w, 4) packs[p][w] *= scale;
        if (has(p))
            store(out + at + p * 32 * N, packs[p]);
    }
    if (row.has_loose)
        out[start + row.loose_col] = loose * fast_rcp(total);
}

INLINE float larger(float a, float b) { return fmaxf(a, b); }
INLINE half larger(half a, half b) { return __hmax(a, b); }
INLINE float exponential(float a) { return expf(a); }
INLINE half exponential(half a) { return hexp(a); }

template <class T> __global__ void naive(const T *in, T *out, int cols)
{
    __shared__ T partial[THREADS];
    int tid = threadIdx.x;
    const T *x = in + blockIdx.x * cols;
    T *y = out + blockIdx.x * cols;

    T largest = -65504.0f;
    for (int col = tid; col < cols; col += blockDim.x)
        largest = larger(largest, x[col]);
    partial[tid] = largest;
    __syncthreads();
    for (int stride = blockDim.x / 2; stride > 0; stride >>= 1) {
        if (tid < stride)
            partial[tid] = larger(partial[tid], partial[tid + stride]);
        __syncthreads();
    }
    largest = partial[0];
    __syncthreads();

    T total = 0.0f;
    for (int col = tid; col < cols; col += blockDim.x)
        total += exponential(x[col] - largest);
    partial[tid] = total;
    __syncthreads();
    for (int stride = blockDim.x / 2; stride > 0; stride >>= 1) {
        if (tid < stride)
            partial[tid] += partial[tid + stride];
        __syncthreads();
    }
    total = partial[0];

    for (int col = tid; col < cols; col += blockDim.x)
        y[col] = exponential(x[col] - largest) / total;
}
