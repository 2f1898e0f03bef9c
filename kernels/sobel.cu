// Edge strength of a grey image. Pixels beyond the border repeat the nearest one.

__device__ inline float pixel(const float *image, int x, int y, int width, int height)
{
    x = min(max(x, 0), width - 1);
    y = min(max(y, 0), height - 1);
    return image[y * width + x];
}

__global__ void sobel(const float *image, float *edges, int width, int height)
{
    int x = blockIdx.x * blockDim.x + threadIdx.x;
    int y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height)
        return;

    float nw = pixel(image, x - 1, y - 1, width, height);
    float n  = pixel(image, x,     y - 1, width, height);
    float ne = pixel(image, x + 1, y - 1, width, height);
    float w  = pixel(image, x - 1, y,     width, height);
    float e  = pixel(image, x + 1, y,     width, height);
    float sw = pixel(image, x - 1, y + 1, width, height);
    float s  = pixel(image, x,     y + 1, width, height);
    float se = pixel(image, x + 1, y + 1, width, height);

    float gx = (ne + 2.0f * e + se) - (nw + 2.0f * w + sw);
    float gy = (sw + 2.0f * s + se) - (nw + 2.0f * n + ne);
    edges[y * width + x] = sqrtf(gx * gx + gy * gy);
}
