"""Builds each of examples/, runs it on the CPU device, and builds it again after a header changes."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import mostly_slow

from halfconv import __version__
from halfconv.cli.main import main
from halfconv.files import cuda_root
from halfconv.programs import process, replacement

EXAMPLES = Path(__file__).parents[1] / "examples"
IN_HALF = "1.666016 3.000000\n"  # Float gives 1.666667.
# The CPU device reads PTX, through a shared libcudart.
FOR_CPU = "--no-compress"


@pytest.fixture(scope="module")
def toolkit(tmp_path_factory):
    """NVIDIA's wheels, laid out as the toolkit that build systems look for."""
    root = tmp_path_factory.mktemp("toolkit")
    for name in ("include", "nvvm"):
        (root / name).symlink_to(cuda_root() / name)
    shutil.copytree(cuda_root() / "bin", root / "bin", copy_function=os.symlink, ignore=lambda *_: ["nvcc"])
    shutil.copy(cuda_root() / "bin/nvcc", root / "bin")
    shutil.copytree(cuda_root() / "lib", root / "lib64", copy_function=os.symlink)
    (root / "lib").symlink_to("lib64")
    (root / "lib64/libcudart.so").symlink_to(replacement.LIBRARY)
    (root / "cpu").mkdir()
    replacement.install(root / "cpu")
    return root


class Project:
    def __init__(self, root, toolkit, name):
        shutil.copytree(EXAMPLES, root)
        self.root, self.folder, self._toolkit = root, root / name, toolkit
        path = [toolkit / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        self.environment = os.environ | {
            "PATH": os.pathsep.join(map(str, path)),
            "CUDA_PATH": str(toolkit),
            "NVCC_APPEND_FLAGS": FOR_CPU,
            "MAKEFLAGS": "",
        }

    def do(self, *words, status=0):
        done = subprocess.run(words, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        assert (done.returncode == 0) == (status == 0), done.stdout + done.stderr
        return done.stdout + done.stderr

    def edit(self, name, old, new):
        path = self.root / name
        assert old in path.read_text()
        time.sleep(0.02)  # File times are coarse.
        path.write_text(path.read_text().replace(old, new))

    def run(self, program, *arguments):
        """What it prints, and the entries that it launches."""
        environment = {"LD_PRELOAD": str(self._toolkit / "cpu" / replacement.LIBRARY)}
        link = self.folder / "program"
        link.write_text(f"#!/bin/sh\nexec '{program}' \"$@\"\n")
        link.chmod(0o755)
        with (self.folder / "printed").open("w+") as printed:
            given = {"environment": environment, "profile": True, "stdout": printed, "cwd": self.folder}
            ending = process.run(process.Executable(link, "cpu", ()), arguments, **given)
            printed.seek(0)
            assert ending.status == 0, ending
            return printed.read(), [one["kernel"] for one in ending.launches]

    def builds_runs_and_rebuilds(self, build, *program):
        assert "scale: values in half" in self.do(*build)
        printed, kernels = self.run(*program)
        assert printed == IN_HALF and kernels == ["scale_half_x8"]
        assert "values in half" not in self.do(*build)
        self.edit("app/include/settings.h", "2.0f", "6.0f")
        assert "scale: values in half" in self.do(*build)
        assert self.run(*program) == ("3.000000 7.000000\n", ["scale_half_x8"])


@pytest.fixture
def project(tmp_path, toolkit):
    return lambda name, root="my project": Project(tmp_path / root, toolkit, name)


def configured(project, generator, *options, status=0):
    folder = project.do("halfconv", "--cmake-dir").strip()
    given = f"-Dhalfconv_DIR={folder}", "-DCMAKE_CUDA_RUNTIME_LIBRARY=Shared", "-DCMAKE_CUDA_ARCHITECTURES=80"
    return project.do("cmake", "-S", ".", "-B", "build", "-G", generator, *given, *options, status=status)


BUILD = "cmake", "--build", "build"
GENERATORS = ["Ninja", "Unix Makefiles"]


@pytest.mark.parametrize("generator", GENERATORS)
def test_cmake(project, generator):
    example = project("cmake")
    configured(example, generator)
    example.builds_runs_and_rebuilds(BUILD, "build/app")


def test_make(project):
    example = project("make")
    example.builds_runs_and_rebuilds(("make", "NVCCFLAGS=-cudart=shared"), "build/app")
    (example.root / "app/include/settings.h").rename(example.root / "app/include/gain.h")
    example.edit("app/scale.cu", "settings.h", "gain.h")
    assert "values in half" in example.do("make", "build/scale.cu")


def test_meson(project):
    example = project("meson", "project")
    example.do("meson", "setup", "build", "-Dcuda_link_args=-cudart=shared")
    example.builds_runs_and_rebuilds(("ninja", "-C", "build"), "build/app")


def test_setuptools(project):
    example = project("setuptools")
    example.environment["NVCC_APPEND_FLAGS"] += " -cudart=shared"
    script = (
        "import array, scaling; values = array.array('f', [1, 1 / 2, 1 / 3] * 99999 + [1]); "
        "scaling.scale(values); print('%f %f' % (values[2], values[-1]))"
    )
    build = sys.executable, "setup.py", "build_ext", "--inplace"
    example.builds_runs_and_rebuilds(build, sys.executable, "-c", script)
    example.edit("app/scale.cu", "int scale_on", "__global__ void kept(int *x) {}\nint scale_on")
    for _ in range(2):
        assert "kept is kept" in example.do(*build, status=1)


LIBRARY = """
cmake_minimum_required(VERSION 3.20)
project(app CXX CUDA)
find_package(halfconv 0.1 REQUIRED)
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE ../app/include)
add_subdirectory(../app inner)
halfconv_convert(TARGET app PLAN ../app/tuned.plan.json)
"""
INNER = """
add_executable(app main.cpp)
target_sources(app PRIVATE scale.cu scale.h)
target_link_libraries(app PRIVATE settings)
target_compile_definitions(app PRIVATE "TITLE=\\"a b\\"")
set_source_files_properties(scale.cu PROPERTIES COMPILE_DEFINITIONS $<$<COMPILE_LANGUAGE:CUDA>:OFFSET=1.0f>)
"""


@pytest.mark.parametrize("generator", mostly_slow(GENERATORS, []))
def test_cmake_replays_a_plan_for_a_target_of_another_directory(project, generator):
    example = project("cmake", "project")
    (example.folder / "CMakeLists.txt").write_text(LIBRARY)
    (example.root / "app/CMakeLists.txt").write_text(INNER)
    sources = "../app/main.cpp", "../app/scale.cu", "-I../app/include", "-DOFFSET=1.0f"
    example.do(
        "halfconv", "tune", *sources, "-o", "tuned/", "--plan", "../app/tuned.plan.json", "--device", "cpu"
    )
    configured(example, generator, "-DCMAKE_BUILD_TYPE=Release")
    assert "as the plan says" in example.do(*BUILD)
    assert example.run("build/inner/app")[0] == IN_HALF
    example.edit("app/main.cpp", "int main", "// A comment.\nint main")
    again = example.do(*BUILD)
    assert "main.cpp.o" in again and "scale.cu.o" not in again
    example.edit("app/include/settings.h", "2.0f", "6.0f")
    assert "settings.h has changed" in example.do(*BUILD, status=1)


@pytest.mark.slow
def test_cmake_makes_headers_first_and_says_when_there_is_other_code(project):
    example = project("cmake", "project")
    (example.root / "app/include/settings.h").rename(example.folder / "settings.in")
    (example.folder / "other.cpp").write_text("int other;")
    more = """
    add_custom_command(OUTPUT settings.h COMMAND sleep 2 COMMAND cp ../settings.in settings.h)
    target_sources(app PRIVATE settings.h)
    target_include_directories(app PRIVATE ${CMAKE_BINARY_DIR})
    add_library(other other.cpp)
    target_link_libraries(app other)
    """
    example.edit("cmake/CMakeLists.txt", "--strict)", f"--strict){more}")
    configured(example, "Ninja")
    assert "--partial" in example.do(*BUILD, "-j4", "--verbose")
    assert example.run("build/app")[0] == IN_HALF


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("halfconv_convert(app)", "Write halfconv_convert(TARGET"),
        ("halfconv_convert(TARGET other)", "there is no target other"),
        ("halfconv_convert(TARGET app)", "has no CUDA source"),
    ],
)
def test_cmake_names_a_mistake(project, call, message):
    example = project("cmake")
    lines = (
        "project(app NONE)",
        "find_package(halfconv)",
        "add_custom_target(app SOURCES ../app/scale.h)",
        call,
    )
    (example.folder / "CMakeLists.txt").write_text(
        "\n".join(["cmake_minimum_required(VERSION 3.20)", *lines])
    )
    assert message in " ".join(configured(example, "Ninja", status=1).split())


def test_the_cmake_package_has_this_version(capsys):
    assert main(["--cmake-dir"]) == 0
    text = Path(capsys.readouterr().out.strip(), "halfconvConfigVersion.cmake").read_text()
    assert re.search(r"set\(PACKAGE_VERSION (.*)\)", text)[1] == __version__
