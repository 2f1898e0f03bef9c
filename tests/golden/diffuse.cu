// One explicit step of heat diffusion.

#define AT(x, y) ((y) * WIDTH + (x))
#ifndef WIDTH
#define WIDTH 256
#endif
typedef float real;

#pragma halfconv range(before, 0, 100)
__global__ void diffuse(const real *__restrict__ before, real *__restrict__ after, int height, real rate) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x;
  const int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x < 1 || y < 1 || x >= WIDTH - 1 || y >= height - 1) return;  // The edge is held fixed.

  // Five-point Laplacian.
  real centre = before[AT(x, y)];
  real around = before[AT(x - 1, y)] + before[AT(x + 1, y)] + before[AT(x, y - 1)] + before[AT(x, y + 1)];
  after[AT(x, y)] = centre + rate * (around - 4 * centre);
}
