// Horner's rule on four packs a thread: sixteen independent chains of fused multiply-adds share each
// coefficient. The coefficients come a pack at a time, and their broadcast is free in SASS.

constexpr int DEGREE = 96, PACKS = 4;

template <class T>
__global__ void fast(const T *__restrict__ x, const T *__restrict__ coefficients, T *__restrict__ y, int n)
{
    stream<T, PACKS>(n, [&](auto bounds, int at) {
        Pack<T> t[PACKS], value[PACKS];
        EACH(p, PACKS) t[p] = bounds.read(x, at + p * BLOCK_STEP<T>);
        Word<T> leading = splat(coefficients[DEGREE]);
        EACH(p, PACKS) EACH(w, 4) value[p][w] = leading;
        EACH(group, DEGREE / PER_PACK<T>) {
            Pack<T> some = load(coefficients + DEGREE - (group + 1) * PER_PACK<T>);
            EACH(e, PER_PACK<T>) {
                Word<T> coefficient = splat(some.element(PER_PACK<T> - 1 - e));
                EACH(p, PACKS) EACH(w, 4) value[p][w] = mad(value[p][w], t[p][w], coefficient);
            }
        }
        EACH(p, PACKS) bounds.write(y, at + p * BLOCK_STEP<T>, value[p]);
    });
}

template <class T> __global__ void naive(const T *x, const T *coefficients, T *y, int n)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {
        T t = x[i], p = coefficients[DEGREE];
        for (int k = DEGREE - 1; k >= 0; k--)
            p = p * t + coefficients[k];
        y[i] = p;
    }
}
