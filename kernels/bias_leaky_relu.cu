// The end of a dense layer, in place: adds each feature's bias, then applies a leaky ReLU.

#define NEGATIVE_SLOPE 0.1f

static __device__ float leaky_relu(float x)
{
    return x > 0.0f ? x : NEGATIVE_SLOPE * x;
}

__global__ void bias_leaky_relu(float *activations, const float *bias, int batch, int features)
{
    int feature = blockIdx.x * blockDim.x + threadIdx.x;
    int sample = blockIdx.y;

    if (sample < batch && feature < features) {
        float *row = activations + (size_t)sample * features;
        row[feature] = leaky_relu(row[feature] + bias[feature]);
    }
}
