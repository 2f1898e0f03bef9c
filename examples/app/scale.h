#pragma once

// Multiplies `count` floats on the host by GAIN, and adds OFFSET. Returns CUDA's error code.
extern "C" int scale_on_gpu(float *values, int count);
