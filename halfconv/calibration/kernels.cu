// Kernels as people write them. The words after a dollar sign differ between CUDA and OpenCL.

#pragma halfconv range(x, 0, 1) range(y, 0, 1) range(z, 0, 3)
$kernel triad($parameters) {
  int i = $i;
  if (i < n) z[i] = 1.5f * x[i] + y[i];
}

#pragma halfconv range(x, 0, 1) range(z, 0, 1)
$kernel gelu($parameters) {
  int i = $i;
  if (i < n) z[i] = 0.5f * x[i] * (1 + tanh(0.79788f * (x[i] + 0.044715f * x[i] * x[i] * x[i])));
}

#pragma halfconv range(x, 0, 1) range(y, 0, 1) range(z, 0, 2)
$kernel decay($parameters) {
  int i = $i;
  if (i < n) z[i] = exp(-x[i]) * sqrt(y[i] + 1) / (x[i] + 1);
}

#pragma halfconv range(x, 0, 1) range(y, 0, 1) range(z, 0, 49)
$kernel polynomial($parameters) {
  int i = $i;
  if (i >= n) return;
  float t = x[i], value = 0;
  for (int k = 0; k < 48; k++) value = value * t + y[k];
  z[i] = value;
}

#pragma halfconv range(x, 0, 1) range(y, 0, 1) range(z, 0, 15)
$kernel filter($parameters) {
  int i = $i;
  if (i + 15 > n) return;
  float sum = 0;
  for (int k = 0; k < 15; k++) sum += x[i + k] * y[k];
  z[i] = sum;
}

$kernel strided($parameters) {
  int i = $i;
  if (i < n / 4) z[i] = x[4 * i] + y[4 * i + 1];
}

$kernel block_sums($parameters) {
  $shared float cells[256];
  cells[$tx] = x[$i] * y[$i];
  $barrier;
  for (int gap = 128; gap > 0; gap /= 2) {
    if ($tx < gap) cells[$tx] += cells[$tx + gap];
    $barrier;
  }
  if ($tx == 0) z[$i / 256] = cells[0];
}

#pragma halfconv range(x, 0, 1) range(z, 0, 1)
$kernel stencil($parameters) {
  int i = $i, j = $j;
  if (i > 0 && j > 0 && i < n - 1 && j < n - 1)
    z[j * n + i] = 0.25f * (x[j * n + i - 1] + x[j * n + i + 1] + x[(j - 1) * n + i] + x[(j + 1) * n + i]);
}

$kernel transpose($parameters) {
  int i = $i, j = $j;
  if (i < n && j < n) z[i * n + j] = x[j * n + i];
}

$kernel product($parameters) {
  int i = $i, j = $j;
  if (i >= n || j >= n) return;
  float sum = 0;
  for (int k = 0; k < n; k++) sum += x[j * n + k] * y[k * n + i];
  z[j * n + i] = sum;
}

$kernel row_sums($parameters) {
  int i = $i;
  if (i >= n) return;
  float sum = 0;
  for (int k = 0; k < n; k++) sum += x[i * n + k] * y[k];
  z[i] = sum;
}

#pragma halfconv range(x, 0, 1) range(y, 0, 1)
$kernel pairs($parameters) {
  int i = $i;
  if (i >= n) return;
  float own = x[i], sum = 0;
  for (int k = 0; k < n; k++) sum += y[k] * (x[k] - own) * rsqrt((x[k] - own) * (x[k] - own) + 0.25f);
  z[i] = sum;
}
