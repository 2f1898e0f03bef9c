// A block takes 128 bodies, four to a lane, and its eight warps split the sources, each through a
// shared tile of its own. A word holds as many sources as fit. Pulls add up in words, 32 at a time,
// and then in float.

constexpr float SOFTENING = 0.01f;
constexpr int BODIES = 4, WARPS = THREADS / 32, FLUSH = 8;

template <class T>
__global__ void __launch_bounds__(THREADS, 2)
    fast(int n, const T *__restrict__ x, const T *__restrict__ y, const T *__restrict__ z,
         const T *__restrict__ mass, T *__restrict__ ax, T *__restrict__ ay, T *__restrict__ az)
{
    constexpr int N = PER_PACK<T>;
    __shared__ uint4 tiles[WARPS][4][32];
    __shared__ float partial[WARPS][3][32 * BODIES];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_body = blockIdx.x * 32 * BODIES;
    const T *sources[4] = {x, y, z, mass};
    T *pulls[3] = {ax, ay, az};

    Word<T> own[BODIES][3], softening = literal<T>(SOFTENING);
    float totals[BODIES][3] = {};
    EACH(b, BODIES) EACH(axis, 3) own[b][axis] = splat(sources[axis][min(first_body + b * 32 + lane, n - 1)]);

    for (int start = warp * 32 * N; start < n; start += BLOCK_STEP<T>) {
        __syncwarp();
        EACH(array, 4)  // Past the end, a source has no mass.
            store((T *)&tiles[warp][array][lane], Bounds<false>{n}.read(sources[array], start + lane * N));
        __syncwarp();
#pragma unroll 1
        for (int group = 0; group < 32; group += FLUSH) {
            Word<T> sums[BODIES][3] = {};
#pragma unroll 2
            for (int p = 0; p < FLUSH; p++) {
                Pack<T> source[4];
                EACH(array, 4) source[array] = load((const T *)&tiles[warp][array][group + p]);
                EACH(w, 4) EACH(b, BODIES) {
                    Word<T> apart[3], squared = softening;
                    EACH(axis, 3) {
                        apart[axis] = source[axis][w] - own[b][axis];
                        squared = mad(apart[axis], apart[axis], squared);
                    }
                    Word<T> inverse = fast_rsqrt(squared);
                    Word<T> pull = (source[3][w] * inverse) * (inverse * inverse);
                    EACH(axis, 3) sums[b][axis] = mad(pull, apart[axis], sums[b][axis]);
                }
            }
            EACH(b, BODIES) EACH(axis, 3) totals[b][axis] += across(sums[b][axis]);
        }
    }

    EACH(b, BODIES) EACH(axis, 3) partial[warp][axis][b * 32 + lane] = totals[b][axis];
    __syncthreads();
    if (threadIdx.x < 32 * BODIES && first_body + threadIdx.x < n)
        EACH(axis, 3) {
            float total = 0.0f;
            EACH(other, WARPS) total += partial[other][axis][threadIdx.x];
            pulls[axis][first_body + threadIdx.x] = total;
        }
}

template <class T>
__global__ void naive(int n, const T *x, const T *y, const T *z, const T *mass, T *ax, T *ay, T *az)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n)
        return;
    T xi = x[i], yi = y[i], zi = z[i];
    float sum_x = 0.0f, sum_y = 0.0f, sum_z = 0.0f;
    for (int j = 0; j < n; j++) {
        T dx = x[j] - xi, dy = y[j] - yi, dz = z[j] - zi;
        T inverse = hrsqrt(dx * dx + dy * dy + dz * dz + T(SOFTENING));
        T pull = mass[j] * inverse * inverse * inverse;
        sum_x += float(pull * dx);
        sum_y += float(pull * dy);
        sum_z += float(pull * dz);
    }
    ax[i] = sum_x;
    ay[i] = sum_y;
    az[i] = sum_z;
}
