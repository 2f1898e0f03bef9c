// One step of the Adam optimiser. The host folds the bias corrections into step_size.

#define BETA1 0.9f
#define BETA2 0.999f
#define EPSILON 1e-8f

// Steps are too small to register in a half weight, and squared gradients underflow.
#pragma halfconv keep(weight, variance)
__global__ void adam(float *weight, float *momentum, float *variance, const float *gradient,
                     float step_size, int n)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {
        float g = gradient[i];
        float m = BETA1 * momentum[i] + (1.0f - BETA1) * g;
        float v = BETA2 * variance[i] + (1.0f - BETA2) * g * g;

        momentum[i] = m;
        variance[i] = v;
        weight[i] -= step_size * m / (sqrtf(v) + EPSILON);
    }
}
