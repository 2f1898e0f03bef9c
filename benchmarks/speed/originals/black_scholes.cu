// Prices of European calls and puts, one option a thread.

typedef float real;

// The standard normal distribution function.
__device__ real normal_cdf(real x)
{
    return 0.5f * erfcf(-0.70710678f * x);
}

#pragma halfconv range(spot, 5, 200) range(strike, 5, 200) range(years, 0.25, 10)
#pragma halfconv range(rate, 0.001, 0.1) range(volatility, 0.1, 0.8)
__global__ void black_scholes(real *call, real *put, const real *spot, const real *strike,
                              const real *years, real rate, real volatility, int options)
{
    int option = blockIdx.x * blockDim.x + threadIdx.x;
    if (option < options) {
        real s = spot[option], k = strike[option], t = years[option];

        real spread = volatility * sqrtf(t);
        real d1 = (logf(s / k) + (rate + 0.5f * volatility * volatility) * t) / spread;
        real d2 = d1 - spread;
        real discounted = k * expf(-rate * t);  // The strike in today's money.

        call[option] = s * normal_cdf(d1) - discounted * normal_cdf(d2);
        put[option] = discounted * normal_cdf(-d2) - s * normal_cdf(-d1);
    }
}
