// The gravity on each of n bodies from all the others.

#define SOFTENING 0.01f  // Squared. Keeps close encounters, and a body's pull on itself, finite.

#pragma halfconv range(x, -1, 1) range(y, -1, 1) range(z, -1, 1) range(mass, 0.01, 0.1)
__global__ void nbody(int n, const float *x, const float *y, const float *z, const float *mass,
                      float *ax, float *ay, float *az)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n)
        return;

    float xi = x[i], yi = y[i], zi = z[i];
    float sum_x = 0.0f, sum_y = 0.0f, sum_z = 0.0f;

    for (int j = 0; j < n; j++) {
        float dx = x[j] - xi, dy = y[j] - yi, dz = z[j] - zi;
        float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + SOFTENING);
        float pull = mass[j] * inverse * inverse * inverse;
        sum_x += pull * dx;
        sum_y += pull * dy;
        sum_z += pull * dz;
    }

    ax[i] = sum_x;
    ay[i] = sum_y;
    az[i] = sum_z;
}
