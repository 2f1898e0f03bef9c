// One Jacobi sweep for Poisson's equation in a box, with the seven-point stencil.

typedef float field_t;

__global__ void stencil3d(field_t *out, const field_t *u, const field_t *source,
                          int nx, int ny, int nz, float h2)
{
    const int x = blockIdx.x * blockDim.x + threadIdx.x;
    const int y = blockIdx.y * blockDim.y + threadIdx.y;
    const int z = blockIdx.z * blockDim.z + threadIdx.z;

    // The faces hold the boundary condition.
    if (x < 1 || x >= nx - 1 || y < 1 || y >= ny - 1 || z < 1 || z >= nz - 1)
        return;

    const int plane = nx * ny;
    const int cell = z * plane + y * nx + x;
    field_t around = u[cell - 1] + u[cell + 1]
                   + u[cell - nx] + u[cell + nx]
                   + u[cell - plane] + u[cell + plane];
    out[cell] = (around + h2 * source[cell]) * (1.0f / 6.0f);
}
