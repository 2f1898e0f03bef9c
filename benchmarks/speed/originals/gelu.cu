// The GELU activation, in its tanh form.

#define SQRT_2_OVER_PI 0.7978845608f
#define GELU_CUBIC 0.044715f

#pragma halfconv range(in, -8, 8)
__global__ void gelu(const float *in, float *out, int n)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n)
        return;

    float x = in[i];
    float inner = SQRT_2_OVER_PI * (x + GELU_CUBIC * x * x * x);
    out[i] = 0.5f * x * (1.0f + tanhf(inner));
}
