// One 16-byte pack of each array a thread, and one fused multiply-add a word.
// Two such loads a thread keep enough bytes in flight to fill the memory bus.

template <class T> __global__ void fast(int n, float a, const T *__restrict__ x, T *__restrict__ y)
{
    stream<T, 1>(n, [&](auto bounds, int at) {
        Pack<T> xs = bounds.read(x, at), ys = bounds.read(y, at);
        Word<T> factor = word<T>(a);
        EACH(w, 4) ys[w] = mad(factor, xs[w], ys[w]);
        bounds.write(y, at, ys);
    });
}

template <class T> __global__ void naive(int n, float a, const T *x, T *y)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n)
        y[i] = T(a) * x[i] + y[i];
}
