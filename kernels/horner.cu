// exp(x) on [-1, 1]: its Taylor polynomial of degree five, by Horner's rule.

#define C2 0.5f
#define C3 0.16666667f
#define C4 0.041666667f
#define C5 0.0083333333f

#pragma halfconv range(x, -1, 1)
__global__ void horner(const float *x, float *y, unsigned n)
{
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {
        float t = x[i];
        float p = C5;
        p = p * t + C4;
        p = p * t + C3;
        p = p * t + C2;
        p = p * t + 1.0f;
        y[i] = p * t + 1.0f;
    }
}
