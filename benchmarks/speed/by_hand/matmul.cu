// A block computes 128 by 128 of C. In half, four warps each keep 64 by 64 in tensor-core fragments, fed
// from padded shared tiles: by a three-stage cp.async pipeline, or, where rows are misaligned, through
// registers that shift aligned packs into place. In float, a thread keeps 8 by 8 in registers.
#include <mma.h>

using namespace nvcuda;

constexpr int SIDE = 128, DEEP = 32;

// Tiles need no edges: past its end a matrix reads as zero, a row of A that runs on into the next meets
// those zeros of B, and the columns of B that run on are never stored.
struct Stage {
    half A[SIDE][DEEP + 8], B[DEEP][SIDE + 8];
};

// Copies four packs, `stride` apart in the matrix and PITCH apart in the tile.
template <int PITCH> INLINE void copy_async(unsigned to, const half *matrix, int at, int stride, int size)
{
    const half *from = matrix + at;
    if (at + 3 * stride < size) {
        EACH(p, 4)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + 2 * PITCH * p),
                         "l"(from + (long long)stride * p) : "memory");
    } else {
        EACH(p, 4) {
            bool is_inside = at + stride * p < size;
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + 2 * PITCH * p),
                         "l"(is_inside ? from + (long long)stride * p : matrix), "r"(16 * is_inside)
                         : "memory");
        }
    }
}

// The pack that starts `shift` elements into two packs.
INLINE Pack<half> shifted(const Pack<half> (&both)[2], int shift)
{
    auto all = bits_as<Pack<half, 8>>(both);
    unsigned words[8];
    Pack<half> pack;
    EACH(w, 8) words[w] = bits_as<unsigned>(all[w]);
    EACH(w, 6) words[w] = shift & 4 ? words[w + 2] : words[w];
    EACH(w, 5) words[w] = shift & 2 ? words[w + 1] : words[w];
    EACH(w, 4) pack[w] = bits_as<half2>(__byte_perm(words[w], words[w + 1], shift & 1 ? 0x5432 : 0x3210));
    return pack;
}

template <bool ALIGNED>
__global__ void __launch_bounds__(128, 2)
    on_tensor_cores(int m, int n, int k, const half *__restrict__ A, const half *__restrict__ B,
                    half *__restrict__ C)
{
    extern __shared__ __align__(128) Stage stages[];
    int tid = threadIdx.x, lane = tid % 32, warp_row = tid / 64 * 64, warp_col = tid / 32 % 2 * 64;
    int top = blockIdx.y * SIDE, left = blockIdx.x * SIDE, steps = (k + DEEP - 1) / DEEP;
    // A thread moves four packs of each tile. Eight neighbours write to different banks.
    int a_row = tid / 32 * 8 + lane / 8 + lane / 4 % 2 * 4, a_col = tid % 4 * 8;
    int b_row = tid / 16, b_col = tid % 16 * 8;
    int a_at = (top + a_row) * k + a_col, b_at = b_row * n + left + b_col;

    wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[4][4];
    EACH(i, 4) EACH(j, 4) wmma::fill_fragment(sums[i][j], 0.0f);
    auto multiply = [&](const Stage &stage) {
        EACH(part, DEEP / 16) {
            wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a[4];
            wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> b;
            EACH(i, 4) wmma::load_matrix_sync(a[i], &stage.A[warp_row + 16 * i][16 * part], DEEP + 8);
            EACH(j, 4) {
                wmma::load_matrix_sync(b, &stage.B[16 * part][warp_col + 16 * j], SIDE + 8);
                EACH(i, 4) wmma::mma_sync(sums[i][j], a[i], b, sums[i][j]);
            }
        }
    };

    if constexpr (ALIGNED && __CUDA_ARCH__ >= 800) {
        unsigned a_to = __cvta_generic_to_shared(&stages[0].A[a_row][a_col]);
        unsigned b_to = __cvta_generic_to_shared(&stages[0].B[b_row][b_col]);
        auto fetch = [&](int step, int stage) {
            if (step < steps) {
                copy_async<32 * (DEEP + 8)>(a_to + stage * int(sizeof(Stage)), A, a_at, 32 * k, m * k);
                copy_async<8 * (SIDE + 8)>(b_to + stage * int(sizeof(Stage)), B, b_at, 8 * n, k * n);
                a_at += DEEP;
                b_at += DEEP * n;
            }
            asm volatile("cp.async.commit_group;");
        };
        EACH(step, 2) fetch(step, step);
#pragma unroll 1
        for (int step = 0, now = 0, vacant = 2; step < steps; step++) {
            asm volatile("cp.async.wait_group 1;" ::: "memory");
            __syncthreads();
            fetch(step + 2, vacant);
            multiply(stages[now]);
            vacant = now;
            now = now == 2 ? 0 : now + 1;
        }
    } else {
        int a_shift = ALIGNED ? 0 : a_at % 8, b_shift = ALIGNED ? 0 : b_at % 8;
        a_at -= a_shift;
        b_at -= b_shift;
        Pack<half> as[4][2], bs[4][2];
        auto fetch = [&](Pack<half> (&packs)[4][2], const half *matrix, int at, int stride, int size) {
            if (at + 3 * stride + 16 <= size) {
                EACH(p, 4) EACH(h, 2) packs[p][h] = load(matrix + at + p * stride + 8 * h);
            } else {
                EACH(p, 4) EACH(h, 2) packs[p][h] = Bounds<false>{size}.read(matrix, at + p * stride + 8 * h);
            }
        };
#pragma unroll 1
        for (int step = 0; step <= steps; step++) {
            if (step < steps) {
                fetch(as, A, a_at + step * DEEP, 32 * k, m * k);
                fetch(bs, B, b_at + step * DEEP * n, 8 * n, k * n);
            }
            if (step > 0)
                multiply(stages[~step & 1]);
            if (step == steps)
                break;
            EACH(p, 4) store(&stages[step & 1].A[a_row + 32 * p][a_col], shifted(as[p], a_shift));
            EACH(p, 4) store(&stages[step & 1].B[b_row + 8 * p][b_col], shifted(bs[p], b_shift));
            __syncthreads();
        }
    }

    // Sixteen rows at a time pass through shared memory, to leave as halves in whole sectors.
    __syncthreads();
    float (*rows)[72] = (float (*)[72])stages + tid / 32 * 16;
    EACH(i, 4) {
        EACH(j, 4) wmma::store_matrix_sync(&rows[0][16 * j], sums[i][j], 72, wmma::mem_row_major);
        __syncwarp();
        int row = top + warp_row + 16 * i, col = left + warp_col;
        if constexpr (ALIGNED) {
            EACH(r, 8) {
                int down = 2 * r + lane / 16, along = lane % 16 * 4;
                float4 four = *(float4 *)&rows[down][along];
                Pack<half, 2> pack = {{__floats2half2_rn(four.x, four.y), __floats2half2_rn(four.z, four.w)}};
                if (row + down < m && col + along < n)
                    *(uint2 *)&C[(row + down) * n + col + along] = bits_as<uint2>(pack);
            }
        } else {
            EACH(h, 2) if (col + 32 * h + lane < n)
                EACH(r, 16) if (row + r < m) C[(row + r) * n + col + 32 * h + lane] = rows[r][32 * h + lane];
        }
        __syncwarp();
    }
}

template <bool ALIGNED>
__global__ void __launch_bounds__(THREADS, 2)
    in_registers(int m, int n, int k, const float *__restrict__ A, const float *__restrict__ B,
                 float *__restrict__ C)
{
    __shared__ __align__(16) float A_tile[2][8][SIDE + 4], B_tile[2][8][SIDE];  // A is transposed.
    int tid = threadIdx.x, top = blockIdx.y * SIDE, left = blockIdx.x * SIDE, steps = (k + 7) / 8;
    int down = tid / 64 * 32 + tid % 32 / 8 * 4, along = tid / 32 % 2 * 64 + tid % 8 * 4;
    int a_at = (top + tid / 2) * k + tid % 2 * 4, b_at = tid / 32 * n + left + tid % 32 * 4;
    auto fetch = [](const float *matrix, int at, int size) {
        Pack<float> pack = {};
        if (ALIGNED && at < size)
            pack = load(matrix + at);
        if (!ALIGNED)
            EACH(e, 4) if (at + e < size) pack[e] = matrix[at + e];
        return pack;
    };

    Pack<float> as = fetch(A, a_at, m * k), bs = fetch(B, b_at, k * n), sums[8][2] = {};
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        EACH(e, 4) A_tile[step & 1][tid % 2 * 4 + e][tid / 2] = as[e];
        store(&B_tile[step & 1][tid / 32][tid % 32 * 4], bs);
        __syncthreads();
        as = fetch(A, a_at += 8, m * k);
        bs = fetch(B, b_at += 8 * n, k * n);
        EACH(d, 8) {
            Pack<float> a[2], b[2];
            EACH(h, 2) a[h] = load(&A_tile[step & 1][d][down + 16 * h]);
            EACH(h, 2) b[h] = load(&B_tile[step & 1][d][along + 32 * h]);
            EACH(h, 2) EACH(e, 4) EACH(i, 8) sums[i][h][e] += a[i / 4][i % 4] * b[h][e];
        }
    }

    EACH(i, 8) EACH(h, 2) {
        int row = top + down + i / 4 * 16 + i % 4, col = left + along + 32 * h;
        if (ALIGNED && row < m && col < n)
            store(C + row * n + col, sums[i][h]);
        if (!ALIGNED && row < m)
            EACH(e, 4) if (col + e < n) C[row * n + col + e] = sums[i][h][e];
    }
}

template <class T> __global__ void naive(int m, int n, int k, const T *A, const T *B, T *C)
{
    constexpr int TILE = 16;
    __shared__ T A_tile[TILE][TILE], B_tile[TILE][TILE];
    int tx = threadIdx.x, ty = threadIdx.y, row = blockIdx.y * TILE + ty, col = blockIdx.x * TILE + tx;

    float sum = 0.0f;
    for (int t = 0; t < (k + TILE - 1) / TILE; t++) {
        A_tile[ty][tx] = row < m && t * TILE + tx < k ? A[row * k + t * TILE + tx] : T(0.0f);
        B_tile[ty][tx] = col < n && t * TILE + ty < k ? B[(t * TILE + ty) * n + col] : T(0.0f);
        __syncthreads();
        for (int i = 0; i < TILE; i++)
            sum += float(A_tile[ty][i] * B_tile[i][tx]);
        __syncthreads();
    }
    if (row < m && col < n)
        C[row * n + col] = sum;
}
