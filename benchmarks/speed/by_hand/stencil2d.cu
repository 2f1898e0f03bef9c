// A thread holds a pack of each of ten rows and writes eight. Side neighbours come by shuffle.
// The plate is read at a pitch of whole packs, width - SKEW, so every access is aligned at any width:
// the element below is then one pitch on and SKEW to the right.

constexpr int ROWS = 8;

template <class T, int SKEW, bool INSIDE>
INLINE void strip(const T *__restrict__ now, T *__restrict__ next, int width, Bounds<INSIDE> bounds, int top,
                  float diffusion)
{
    constexpr int N = PER_PACK<T>, HALO = SKEW * SKEW > PER_WORD<T> * PER_WORD<T> ? 2 : 1;
    int pitch = width - SKEW, lane = threadIdx.x, x = (blockIdx.x * 32 + lane) * N;
    int start = top + min(x, pitch);  // Lanes past the pitch only serve as a neighbour.

    Pack<T> packs[ROWS + 2];
    Pack<T, HALO> beyond[ROWS + 2] = {};  // What lies beside the warp, in its first and last lanes.
    EACH(r, ROWS + 2) packs[r] = bounds.read(now, start + (r - 1) * pitch);
    if (lane == 0 || lane == 31) {
        int beside = start + (lane ? N : -HALO * PER_WORD<T>);
        EACH(r, ROWS + 2) if (SKEW || (r > 0 && r <= ROWS))
            beyond[r] = bounds.template read<HALO>(now, beside + (r - 1) * pitch);
    }

    Word<T> lines[ROWS + 2][4 + 2 * HALO];
    auto widen = [&](int r) {
        EACH(w, 4) lines[r][HALO + w] = packs[r][w];
        EACH(w, HALO) {
            if (r == 0 ? SKEW > 0 : r <= ROWS || SKEW < 0) {
                Word<T> left = __shfl_up_sync(WARP, packs[r][4 - HALO + w], 1);
                lines[r][w] = lane == 0 ? beyond[r][w] : left;
            }
            if (r == 0 ? SKEW < 0 : r <= ROWS || SKEW > 0) {
                Word<T> right = __shfl_down_sync(WARP, packs[r][w], 1);
                lines[r][HALO + 4 + w] = lane == 31 ? beyond[r][w] : right;
            }
        }
    };
    EACH(r, ROWS + 2) widen(r);
    if (x >= pitch)
        return;

    Word<T> kept = word<T>(1.0f - 4.0f * diffusion), shared = word<T>(diffusion);
    Pack<T> results[ROWS];
    EACH(r, ROWS) EACH(w, 4) {
        int e = (HALO + w) * PER_WORD<T>;
        Word<T> around = (word_at(lines[r], e - SKEW) + word_at(lines[r + 2], e + SKEW))
                       + (word_at(lines[r + 1], e - 1) + word_at(lines[r + 1], e + 1));
        results[r][w] = mad(kept, packs[r + 1][w], shared * around);
    }

    int col = SKEW ? unsigned(start) % width : x;
    auto is_inner_row = [&](int at) { return INSIDE || (at >= width && at < bounds.n - width); };
    if (INSIDE && col > max(SKEW, 0) * ROWS && col + N + max(-SKEW, 0) * ROWS < width) {
        EACH(r, ROWS) store(next + start + r * pitch, results[r]);
        return;
    }
    EACH(r, ROWS) {
        int at = start + r * pitch;
        if (col > 0 && col + N < width) {
            if (is_inner_row(at))
                store(next + at, results[r]);
        } else {
            EACH(e, N) if (col + e != 0 && col + e != width - 1 && col + e != width && is_inner_row(at + e))
                next[at + e] = results[r].element(e);
        }
        if (SKEW) {
            col -= SKEW;
            col += col < 0 ? width : col >= width ? -width : 0;
        }
    }
}

// For a width of 16 or more. A block is 32 by 4.
template <class T, int SKEW>
__global__ void __launch_bounds__(128)
    fast(const T *__restrict__ now, T *__restrict__ next, int width, int height, float diffusion)
{
    int n = width * height, pitch = width - SKEW, top = (blockIdx.y * 4 + threadIdx.y) * ROWS * pitch;
    if (top > 0 && top + (ROWS + 1) * pitch + 2 * PER_PACK<T> <= n)
        strip<T, SKEW>(now, next, width, Bounds<true>{n}, top, diffusion);
    else if (top < n - width)
        strip<T, SKEW>(now, next, width, Bounds<false>{n}, top, diffusion);
}

template <class T> __global__ void naive(const T *now, T *next, int width, int height, float diffusion)
{
    int col = blockIdx.x * blockDim.x + threadIdx.x;
    int row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row > 0 && row < height - 1 && col > 0 && col < width - 1) {
        int at = row * width + col;
        T around = now[at - width] + now[at + width] + now[at - 1] + now[at + 1];
        next[at] = T(1.0f - 4.0f * diffusion) * now[at] + T(diffusion) * around;
    }
}
