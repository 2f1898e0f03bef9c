// A warp a row, which is read once and held in registers: PACKS packs a lane, and a peeled element.
// A lane adds up its share in words and the warp adds in float. Where a row is misaligned, weight
// and bias are shifted in registers to match.

constexpr float EPSILON = 1e-5f;

template <class T, int PACKS, bool ALIGNED>
__global__ void fast(T *__restrict__ out, const T *__restrict__ in, const T *__restrict__ weight,
                     const T *__restrict__ bias, int rows, int cols)
{
    constexpr int N = PER_PACK<T>;
    int index = first_row<1>(), lane = threadIdx.x % 32, start = index * cols;
    if (index >= rows)
        return;
    Row<T, ALIGNED> row(start, cols, lane);
    int at = start + row.head + lane * N;
    auto has = [&](int p) { return p < PACKS - 1 || p * 32 + lane < row.packs; };

    Pack<T> packs[PACKS] = {};
    EACH(p, PACKS) if (has(p)) packs[p] = load(in + at + p * 32 * N);
    float loose = row.has_loose ? float(in[start + row.loose_col]) : 0.0f;

    Word<T> sum, squares = {};
    EACH(p, PACKS) {
        Word<T> part = (packs[p][0] + packs[p][1]) + (packs[p][2] + packs[p][3]);
        sum = p ? sum + part : part;
    }
    float share = fast_rcp(cols), mean = warp_sum(across(sum) + loose) * share;
    Word<T> means = word<T>(mean);
    EACH(p, PACKS) if (has(p)) EACH(w, 4) {
        packs[p][w] -= means;
        squares = mad(packs[p][w], packs[p][w], squares);
    }
    loose = row.has_loose ? loose - mean : 0.0f;
    float scale = fast_rsqrt(warp_sum(across(squares) + loose * loose) * share + EPSILON);
    Word<T> scales = word<T>(scale);

    as_constant<0, ALIGNED ? 1 : N>(row.head, [&](auto head) {
        constexpr int HEAD = decltype(head)::value;
        EACH(p, PACKS) if (has(p)) {
            Pack<T> weights = load_shifted<HEAD>(weight + lane * N + p * 32 * N);
            Pack<T> biases = load_shifted<HEAD>(bias + lane * N + p * 32 * N), result;
            EACH(w, 4) result[w] = mad(packs[p][w] * scales, weights[w], biases[w]);
            store(out + at + p * 32 * N, result);
        }
    });
    if (row.has_loose)
        out[start + row.loose_col] = fmaf(loose * scale, weight[row.loose_col], bias[row.loose_col]);
}

template <class T>
__global__ void naive(T *out, const T *in, const T *weight, const T *bias, int rows, int cols)
{
    int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    if (row >= rows)
        return;
    const T *x = in + row * cols;

    T sum = 0.0f, squares = 0.0f;
    for (int col = lane; col < cols; col += 32)
        sum += x[col];
    T mean = warp_sum(sum) / cols;
    for (int col = lane; col < cols; col += 32)
        squares += (x[col] - mean) * (x[col] - mean);
    T scale = rsqrtf(warp_sum(squares) / cols + EPSILON);
    for (int col = lane; col < cols; col += 32)
        out[row * cols + col] = (x[col] - mean) * scale * weight[col] + bias[col];
}
