// One explicit step of the heat equation on a plate. The border is held fixed.

#define AT(row, col) ((row) * width + (col))

#pragma halfconv range(now, 0, 100) range(diffusion, 0.01, 0.25)
__global__ void stencil2d(const float *now, float *next, int width, int height, float diffusion)
{
    int col = blockIdx.x * blockDim.x + threadIdx.x;
    int row = blockIdx.y * blockDim.y + threadIdx.y;

    if (row > 0 && row < height - 1 && col > 0 && col < width - 1) {
        float around = now[AT(row - 1, col)] + now[AT(row + 1, col)]
                     + now[AT(row, col - 1)] + now[AT(row, col + 1)];
        next[AT(row, col)] = (1.0f - 4.0f * diffusion) * now[AT(row, col)] + diffusion * around;
    }
}
