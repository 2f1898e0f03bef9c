// A polynomial of high degree at many points, by Horner's rule.

#define DEGREE 96

#pragma halfconv range(x, -1, 1) range(coefficients, -1, 1)
__global__ void polynomial(const float *x, const float *coefficients, float *y, int n)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {
        float t = x[i];
        float p = coefficients[DEGREE];
        for (int k = DEGREE - 1; k >= 0; k--)
            p = p * t + coefficients[k];
        y[i] = p;
    }
}
