// The hardware's tanh and five other operations a word. With a single input, a thread loads two
// packs before it computes, to keep enough bytes in flight.

constexpr float SQRT_2_OVER_PI = 0.7978845608f, GELU_CUBIC = 0.044715f;

template <class T> __global__ void fast(const T *__restrict__ in, T *__restrict__ out, int n)
{
    stream<T, 2>(n, [&](auto bounds, int at) {
        Word<T> linear = literal<T>(SQRT_2_OVER_PI), cubic = literal<T>(SQRT_2_OVER_PI * GELU_CUBIC);
        Pack<T> packs[2];
        EACH(p, 2) packs[p] = bounds.read(in, at + p * BLOCK_STEP<T>);
        EACH(p, 2) {
            EACH(w, 4) {
                Word<T> x = packs[p][w], halved = x * literal<T>(0.5f);
                packs[p][w] = mad(halved, fast_tanh(x * mad(x * x, cubic, linear)), halved);
            }
            bounds.write(out, at + p * BLOCK_STEP<T>, packs[p]);
        }
    });
}

template <class T> __global__ void naive(const T *in, T *out, int n)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n)
        return;
    T x = in[i];
    T inner = T(SQRT_2_OVER_PI) * (x + T(GELU_CUBIC) * x * x * x);
    out[i] = T(0.5f) * x * (T(1.0f) + T(tanhf(inner)));
}
