"""What build systems need: dependency files, the CMake package, and a mix-in for setuptools."""
