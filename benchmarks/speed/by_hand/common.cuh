// Prepended to each kernel here. A kernel is written once for T, which is half or float, and computes
// on 32-bit words: a half2 or a float. Buffers start on 16 bytes and do not overlap.
#include <cuda_fp16.h>

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define EACH(index, count) UNROLL for (int index = 0; index < (count); index++)

constexpr unsigned WARP = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;

template <class To, class From> INLINE To bits_as(const From &from)
{
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Arithmetic on words.

template <class T> INLINE auto splat(T value)
{
    if constexpr (sizeof(T) == 2)
        return __half2half2(value);
    else
        return value;
}

template <class T> using Word = decltype(splat(T()));
template <class T> constexpr int PER_WORD = 4 / sizeof(T);
template <class T> constexpr int PER_PACK = 16 / sizeof(T);

template <class T> INLINE Word<T> word(float value)
{
    if constexpr (sizeof(T) == 2)
        return __float2half2_rn(value);
    else
        return value;
}

// The same for a constant among the normal halves, in arithmetic that the compiler folds.
template <class T> INLINE Word<T> literal(float value)
{
    unsigned bits = bits_as<unsigned>(value);
    unsigned narrow = (bits >> 31 << 15) | ((bits & 0x7fffffff) - 0x38000000 + 0x1000) >> 13;
    return bits_as<Word<T>>(sizeof(T) == 2 ? narrow * 0x10001 : bits);
}

INLINE float mad(float a, float b, float c) { return fmaf(a, b, c); }
INLINE half2 mad(half2 a, half2 b, half2 c) { return __hfma2(a, b, c); }
INLINE float across(float a) { return a; }
INLINE float across(half2 a) { return __low2float(a) + __high2float(a); }

#define APPROXIMATE(name, instruction) \
    INLINE float name(float a) { asm(instruction " %0, %0;" : "+f"(a)); return a; }
#define APPROXIMATE_PAIR(name, instruction) \
    INLINE half2 name(half2 a) { asm(instruction " %0, %0;" : "+r"((unsigned &)a)); return a; }
APPROXIMATE(fast_exp2, "ex2.approx.ftz.f32")
APPROXIMATE(fast_log2, "lg2.approx.ftz.f32")
APPROXIMATE(fast_rcp, "rcp.approx.ftz.f32")
APPROXIMATE(fast_rsqrt, "rsqrt.approx.ftz.f32")
APPROXIMATE(fast_tanh, "tanh.approx.f32")
APPROXIMATE_PAIR(fast_exp2, "ex2.approx.f16x2")
APPROXIMATE_PAIR(fast_tanh, "tanh.approx.f16x2")
INLINE half2 fast_rsqrt(half2 a) { return h2rsqrt(a); }

INLINE float warp_sum(float value)
{
    EACH(step, 5) value += __shfl_xor_sync(WARP, value, 16 >> step);
    return value;
}

// The word that starts `offset` elements into `words`, for a constant offset.
INLINE float word_at(const float *words, int offset) { return words[offset]; }
INLINE half2 word_at(const half2 *words, int offset)
{
    words += offset / 2;
    if (offset % 2 == 0)
        return words[0];
    return bits_as<half2>(__byte_perm(bits_as<unsigned>(words[0]), bits_as<unsigned>(words[1]), 0x5432));
}

// Memory. A pack is moved by one instruction.

template <int WORDS> struct Bits { using Type = unsigned; };
template <> struct Bits<2> { using Type = uint2; };
template <> struct Bits<4> { using Type = uint4; };

template <class T, int WORDS = 4> struct Pack {
    Word<T> words[WORDS];
    INLINE Word<T> &operator[](int index) { return words[index]; }
    INLINE T element(int index) const
    {
        if constexpr (sizeof(T) == 2)
            return index % 2 ? words[index / 2].y : words[index / 2].x;
        else
            return words[index];
    }
};

template <int WORDS = 4, class T> INLINE Pack<T, WORDS> load(const T *from)
{
    auto bits = *(const typename Bits<WORDS>::Type *)from;
    return bits_as<Pack<T, WORDS>>(bits);
}

template <class T> INLINE void store(T *to, const Pack<T> &pack) { *(uint4 *)to = bits_as<uint4>(pack); }

// The pack at `from + SHIFT`, for an aligned `from`. Unless SHIFT is 0, it reads two whole packs.
template <int SHIFT, class T> INLINE Pack<T> load_shifted(const T *from)
{
    Pack<T> both[2] = {load(from), SHIFT ? load(from + PER_PACK<T>) : Pack<T>{}}, pack;
    auto joined = bits_as<Pack<T, 8>>(both);
    EACH(w, 4) pack[w] = word_at(joined.words, SHIFT + w * PER_WORD<T>);
    return pack;
}

// Packs in buffers of `n` elements. Unless all are known to be INSIDE, what is outside reads as zero
// and is not written.
template <bool INSIDE> struct Bounds {
    int n;

    template <int WORDS = 4, class T> INLINE Pack<T, WORDS> read(const T *buffer, int at) const
    {
        constexpr int COUNT = WORDS * PER_WORD<T>;
        if (INSIDE || (at >= 0 && at + COUNT <= n))
            return load<WORDS>(buffer + at);
        T elements[COUNT] = {};
        if (at >= 0 && at < n)
            EACH(e, COUNT - 1) if (at + e < n) elements[e] = buffer[at + e];
        return bits_as<Pack<T, WORDS>>(elements);
    }

    template <class T> INLINE void write(T *buffer, int at, const Pack<T> &pack) const
    {
        if (INSIDE || at + PER_PACK<T> <= n)
            store(buffer + at, pack);
        else if (at < n)
            EACH(e, PER_PACK<T> - 1) if (at + e < n) buffer[at + e] = pack.element(e);
    }
};

// Shapes of work.

constexpr int THREADS = 256;
template <class T> constexpr int BLOCK_STEP = THREADS * PER_PACK<T>;

// Calls body(bounds, at) for a thread that owns PACKS packs, BLOCK_STEP apart, from `at`.
template <class T, int PACKS, class Body> INLINE void stream(int n, Body body)
{
    int at = (blockIdx.x * (PACKS * THREADS) + threadIdx.x) * PER_PACK<T>;
    if (at + (PACKS - 1) * BLOCK_STEP<T> + PER_PACK<T> <= n)
        body(Bounds<true>{n}, at);
    else if (at < n)
        body(Bounds<false>{n}, at);
}

// A warp's row: `head` elements before the first aligned one, whole packs, and a tail. The packs stop
// early enough for load_shifted to read a vector of the row's length. Head and tail go one to a lane.
template <class T, bool ALIGNED> struct Row {
    int head, packs, loose_col;
    bool has_loose;

    INLINE Row(int start, int cols, int lane)
    {
        head = ALIGNED ? 0 : -start & (PER_PACK<T> - 1);
        packs = ALIGNED ? unsigned(cols) / PER_PACK<T> : max(cols / PER_PACK<T> - (head > 0), 0);
        loose_col = lane < head ? lane : lane + packs * PER_PACK<T>;
        has_loose = !ALIGNED && lane < cols - packs * PER_PACK<T>;
    }
};

// The first of a warp's ROWS rows. They lie 8 apart, so that they are aligned alike.
template <int ROWS> INLINE int first_row() { return blockIdx.x * (8 * ROWS) + threadIdx.x / 32; }

template <int N> struct Constant { static constexpr int value = N; };

// Calls body(Constant<value>) for a value from LOW up to, but not including, HIGH.
template <int LOW, int HIGH, class Body> INLINE void as_constant(int value, Body body)
{
    if constexpr (HIGH - LOW == 1)
        body(Constant<LOW>{});
    else if (value < (LOW + HIGH) / 2)
        as_constant<LOW, (LOW + HIGH) / 2>(value, body);
    else
        as_constant<(LOW + HIGH) / 2, HIGH>(value, body);
}
