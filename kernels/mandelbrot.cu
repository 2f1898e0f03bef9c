// The Mandelbrot set with an orbit trap: each pixel shows how close its orbit comes to the origin.

#define MAX_STEPS 48

__global__ void mandelbrot(float *shade, int width, int height, float left, float top, float span)
{
    int px = blockIdx.x * blockDim.x + threadIdx.x;
    int py = blockIdx.y * blockDim.y + threadIdx.y;
    if (px >= width || py >= height)
        return;

    float pitch = span / width;
    float c_re = left + px * pitch, c_im = top + py * pitch;

    float re = c_re, im = c_im;
    float nearest = 4.0f;  // Squared, as is the escape radius.
    for (int step = 0; step < MAX_STEPS; step++) {
        float radius = re * re + im * im;
        if (radius > 4.0f)
            break;
        nearest = fminf(nearest, radius);

        float next_re = re * re - im * im + c_re;
        im = 2.0f * re * im + c_im;
        re = next_re;
    }
    shade[py * width + px] = sqrtf(nearest);
}
