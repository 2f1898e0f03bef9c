"""A PyOpenCL program that knows nothing of halfconv. It makes two buffers for each of its steps."""

import sys

import numpy as np
import pyopencl as cl

SOURCE = """
__kernel void blend(__global const float *x, __global const float *fine, __global float *y, int n) {
  int i = get_global_id(0);
  if (i < n) y[i] = x[i] * (fine[i] - 1000);
}
"""
COUNT = 1 << 17

context = cl.create_some_context(interactive=False)
queue, blend = cl.CommandQueue(context), cl.Program(context, SOURCE).build().blend
x = np.linspace(0.1, 3, COUNT, dtype=np.float32)
fine = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=1000 + x / 10)
for _ in range(int(sys.argv[1])):
    before, after = cl.Buffer(context, cl.mem_flags.READ_ONLY, x.nbytes), cl.Buffer(context, 0, x.nbytes)
    cl.enqueue_copy(queue, before, x)
    blend(queue, (COUNT,), None, before, fine, after, np.int32(COUNT))
    y = np.empty_like(x)
    cl.enqueue_copy(queue, y, after)
print(*y[:: COUNT // 4].tolist())
