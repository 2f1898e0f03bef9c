"""python setup.py build_ext --inplace"""

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

import halfconv


class NvccBuildExt(build_ext):
    """Stands for whatever builds your CUDA now, such as PyTorch's `BuildExtension`."""

    def build_extensions(self):
        self.compiler.src_extensions.append(".cu")
        nvcc = ["nvcc", "-Xcompiler=-fPIC"]
        linker = ["nvcc", "-shared"]
        self.compiler.set_executables(
            compiler_so=nvcc,
            compiler_so_cxx=nvcc,
            linker_so=linker,
            linker_so_cxx=linker,
            compiler_cxx=["nvcc"],
        )
        super().build_extensions()


class BuildExt(halfconv.BuildExtMixin, NvccBuildExt):
    halfconv_options = ("--strict",)


extension = Extension(
    "scaling",
    ["module.cpp", "../app/scale.cu"],
    include_dirs=["../app/include"],
    define_macros=[("OFFSET", "1.0f")],
)
setup(name="scaling", version="1", ext_modules=[extension], cmdclass={"build_ext": BuildExt})
