// Clang's CUDA wrapper includes this cuRAND header, of which kernels need nothing.
