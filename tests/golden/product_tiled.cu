__global__ void __launch_bounds__(256) kernel_half_tiled(const float *__restrict__ A,
    const float *__restrict__ B, float *__restrict__ C, int m, int n, int p) {
  __shared__ float A_tile[16][16];
  __shared__ float B_tile[16][17];  // Padded against bank conflicts.
  __shared__ float B_tile2[16][16];
  __shared__ float A_tile2[16][17];  // Padded against bank conflicts.
  const int tx = threadIdx.x;
  const int ty = threadIdx.y;
  const int first_x = blockIdx.x * 16;
  const unsigned at_x = first_x + tx;
  const int first_y = blockIdx.y * 16;
  const unsigned at_y = first_y + ty;

  int j = at_x;
  int i = at_y;
  if (first_y >= m || first_x >= m) return;
  const bool active = (i < m) && (j < m);
  float C_value = 0;
  if (active) {
    C_value = C[i * m + j];
    C_value *= 0.5f;  // The old value fades.
  }
  // Both factors are rows.
  for (int first_k = 0; first_k < p; first_k += 16) {
    const int steps = p - first_k < 16 ? p - first_k : 16;
    const int tile_k = first_k + tx;
    if ((i < m) && tile_k < p) {
      A_tile[ty][tx] = A[i * p + tile_k];
      B_tile2[ty][tx] = B[i * p + tile_k];
    }
    const int tile_j = first_x + ty;
    const int tile_k2 = first_k + tx;
    if ((tile_j < m) && tile_k2 < p) {
      B_tile[ty][tx] = B[tile_j * p + tile_k2];
      A_tile2[ty][tx] = A[tile_j * p + tile_k2];
    }
    __syncthreads();
    for (int step = 0; step < steps; ++step) {
      C_value += 2 * A_tile[ty][step] * B_tile[tx][step] + B_tile2[ty][step] * A_tile2[tx][step];
    }
    __syncthreads();
  }
  if (active) C[i * m + j] = C_value;
}
