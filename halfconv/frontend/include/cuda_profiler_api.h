// Every toolkit has this header, and the wheels that halfconv needs do not.
extern "C" cudaError_t cudaProfilerStart();
extern "C" cudaError_t cudaProfilerStop();
