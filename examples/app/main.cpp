#include <stdio.h>

#include "scale.h"

static float values[1000003];

int main() {
  const int count = sizeof values / sizeof *values;
  for (int i = 0; i < count; ++i) values[i] = 1.0f / (1 + i % 3);
  if (int error = scale_on_gpu(values, count)) return fprintf(stderr, "CUDA error %d\n", error), 1;
  printf("%.6f %.6f\n", values[2], values[count - 1]);
}
