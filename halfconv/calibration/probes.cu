// Each keeps one unit busy. The words after a dollar sign differ between CUDA and OpenCL.

$kernel idle($parameters) {
  if ($i == n) z[0] = 0;
}

$kernel read($parameters) {
  int i = $i, quarter = n / 4;
  float sum = 0;
  if (i >= quarter) return;
  for (int k = 0; k < 4; k++) sum += x[k * quarter + i] + y[k * quarter + i];
  z[i] = sum;
}

$kernel write($parameters) {
  if ($i < n) z[$i] = 1;
}

$kernel reread($parameters) {
  int i = $i;
  float sum = 0;
  for (int k = 0; k < 64; k++) sum += x[(i + k * 4128) % 262144 % n];
  z[i] = sum;
}

#pragma halfconv range(x, 0, 1) range(y, 0, 1) range(z, 0, 8)
$kernel multiply($parameters) {
  int i = $i;
  float t = x[i] * 0.5f, a = y[i], b = a + 0.25f, c = a + 0.5f, d = a + 0.75f;
  for (int k = 0; k < 128; k++) {
    a = a * t + t;
    b = b * t + t;
    c = c * t + t;
    d = d * t + t;
  }
  z[i] = (a + b) + (c + d);
}

$kernel roots($parameters) {
  int i = $i;
  float a = x[i] + 1, b = y[i] + 1;
  for (int k = 0; k < 64; k++) {
    a = $quick_sine(a);
    b = $quick_sine(b);
  }
  z[i] = a + b;
}

$kernel conversions($parameters) {
  int i = $i;
  float a = x[i], b = y[i];
  for (int k = 0; k < 64; k++) {
    a = (float)((int)a ^ k);
    b = (float)((int)b ^ k);
  }
  z[i] = a + b;
}

$kernel banks($parameters) {
  $shared float cells[512];
  float sum = 0;
  cells[$tx] = x[$i];
  cells[$tx + 256] = y[$i];
  $barrier;
  for (int k = 0; k < 256; k++) sum += cells[$tx + k];
  z[$i] = sum;
}

$kernel barriers($parameters) {
  $shared float cells[256];
  float value = x[$i];
  for (int k = 0; k < 16; k++) {
    cells[$tx] = value;
    $barrier;
    value = cells[255 - $tx];
    $barrier;
  }
  z[$i] = value;
}

// One block, and each load waits for the last.
$kernel chase($parameters) {
  int at = $tx;
  for (int k = 0; k < 2048; k++) at = (at + 8224 + (int)x[at]) % n;
  z[$tx] = at;
}

#if $has_double
$kernel doubles($parameters) {
  int i = $i;
  double t = x[i] * 0.5f, a = y[i], b = t;
  for (int k = 0; k < 64; k++) {
    a = a * t + t;
    b = b * t + t;
  }
  z[i] = a + b;
}
#endif
