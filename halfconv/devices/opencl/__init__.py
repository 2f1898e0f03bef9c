"""Any OpenCL platform as a device, through PyOpenCL."""
