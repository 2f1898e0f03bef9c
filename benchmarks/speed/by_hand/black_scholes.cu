// One pack of each array a thread. The normal distribution is a tanh of a cubic, good to 2e-4, and
// the put follows from the call by parity. Only the logarithm and the root pass through float.

INLINE float log2_ratio(float a, float b) { return fast_log2(a) - fast_log2(b); }
INLINE half2 log2_ratio(half2 a, half2 b)
{
    return __floats2half2_rn(log2_ratio(float(a.x), float(b.x)), log2_ratio(float(a.y), float(b.y)));
}

template <class T> INLINE Word<T> fast_cdf(Word<T> x, float sign)
{
    Word<T> inner = x * mad(x * x, literal<T>(0.0356774f), literal<T>(0.7978846f));
    return mad(fast_tanh(inner), literal<T>(0.5f * sign), literal<T>(0.5f * sign));
}

template <class T>
__global__ void fast(T *__restrict__ call, T *__restrict__ put, const T *__restrict__ spot,
                     const T *__restrict__ strike, const T *__restrict__ years, float rate, float volatility,
                     int options)
{
    stream<T, 1>(options, [&](auto bounds, int at) {
        Pack<T> s = bounds.read(spot, at), k = bounds.read(strike, at), t = bounds.read(years, at);
        float inverse = fast_rcp(volatility);
        Word<T> per_log = word<T>(inverse * (1 / LOG2_E));
        Word<T> drift = word<T>(rate * inverse + 0.5f * volatility);
        Word<T> fall = word<T>(-volatility), decay = word<T>(-rate * LOG2_E);
        Pack<T> calls, puts;
        EACH(w, 4) {
            Word<T> inverse_root = fast_rsqrt(t[w]);
            Word<T> scaled = mad(log2_ratio(s[w], k[w]), per_log, drift * t[w]);
            Word<T> d1 = scaled * inverse_root, d2 = mad(fall, t[w], scaled) * inverse_root;
            Word<T> discounted = k[w] * fast_exp2(decay * t[w]);
            calls[w] = mad(s[w], fast_cdf<T>(d1, 1), discounted * fast_cdf<T>(d2, -1));
            puts[w] = calls[w] + (discounted - s[w]);
        }
        bounds.write(call, at, calls);
        bounds.write(put, at, puts);
    });
}

INLINE half normal_cdf(half x) { return half(0.5f) * half(erfcf(half(-0.70710678f) * x)); }

template <class T>
__global__ void naive(T *call, T *put, const T *spot, const T *strike, const T *years, float rate,
                      float volatility, int options)
{
    int option = blockIdx.x * blockDim.x + threadIdx.x;
    if (option < options) {
        T s = spot[option], k = strike[option], t = years[option], r = rate, v = volatility;
        T spread = v * hsqrt(t);
        T d1 = (hlog(s / k) + (r + T(0.5f) * v * v) * t) / spread;
        T d2 = d1 - spread;
        T discounted = k * hexp(-r * t);
        call[option] = s * normal_cdf(d1) - discounted * normal_cdf(d2);
        put[option] = discounted * normal_cdf(-d2) - s * normal_cdf(-d1);
    }
}
