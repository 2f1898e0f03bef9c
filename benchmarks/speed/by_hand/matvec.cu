// A warp takes four rows, which share each pack of x, and keeps sixteen loads a lane in flight.
// Products add up in words, sixteen at a time, and then in float. Misaligned rows are peeled, and
// x is shifted in registers to match.

constexpr int ROWS = 4, DEPTH = 4;

template <class T, bool ALIGNED>
__global__ void __launch_bounds__(THREADS, 2)
    fast(int rows, int cols, const T *__restrict__ A, const T *__restrict__ x, T *__restrict__ y)
{
    constexpr int N = PER_PACK<T>;
    int top = first_row<ROWS>(), lane = threadIdx.x % 32;
    if (top >= rows)
        return;
    Row<T, ALIGNED> row(top * cols, cols, lane);
    const T *a[ROWS];
    float dot[ROWS] = {};
    EACH(r, ROWS) a[r] = A + (top + 8 * r < rows ? top + 8 * r : top) * cols;
    if (row.has_loose)
        EACH(r, ROWS) dot[r] = a[r][row.loose_col] * x[row.loose_col];

    as_constant<0, ALIGNED ? 1 : N>(row.head, [&](auto head) {
        constexpr int HEAD = decltype(head)::value;
        int col = lane * N, end = row.packs * N;
        auto advance = [&](auto depth) {
            Word<T> sums[ROWS];
            EACH(p, depth.value) {
                Pack<T> xs = load_shifted<HEAD>(x + col + p * 32 * N);
                EACH(r, ROWS) {
                    Pack<T> as = load(a[r] + col + HEAD + p * 32 * N);
                    EACH(w, 4) sums[r] = p + w ? mad(as[w], xs[w], sums[r]) : as[w] * xs[w];
                }
            }
            EACH(r, ROWS) dot[r] += across(sums[r]);
            col += depth.value * 32 * N;
        };
#pragma unroll 1
        while (col + (DEPTH - 1) * 32 * N < end)
            advance(Constant<DEPTH>{});
#pragma unroll 1
        while (col < end)
            advance(Constant<1>{});
    });

    EACH(r, ROWS) dot[r] = warp_sum(dot[r]);
    if (lane == 0)
        EACH(r, ROWS) if (top + 8 * r < rows) y[top + 8 * r] = dot[r];
}

template <class T> __global__ void naive(int rows, int cols, const T *A, const T *x, T *y)
{
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < rows) {
        float dot = 0.0f;
        for (int col = 0; col < cols; col++)
            dot += float(A[row * cols + col] * x[col]);
        y[row] = dot;
    }
}
