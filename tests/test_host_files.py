"""Programs of several files: headers, folders, compilation databases, and files that were not passed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import halfconv
from halfconv.cli.main import main
from halfconv.host import program as host_program

KERNEL = "__global__ void halve(float *x, int n) { if (threadIdx.x < n) x[threadIdx.x] *= 0.5f; }\n"
USE = """
  float h[3] = {2, 4, 6};
  cudaMalloc(&x, sizeof h);
  cudaMemcpy(x, h, sizeof h, cudaMemcpyHostToDevice);
  halve<<<1, 32>>>(x, 3);
  cudaMemcpy(h, x, sizeof h, cudaMemcpyDeviceToHost);
  printf("%g %g %g\\n", h[0], h[1], h[2]);
"""
PROJECT = {
    "include/api.h": """#pragma once
#include <cuda_runtime.h>
#include "sizes.h"
extern float *scratch;
float *to_device(const float *host);
void process(float *x);
""",
    "include/sizes.h": "const int N = 3;\n",
    "src/kernels.cuh": '#include <api.h>\nextern "C" {\n__global__ void halve(float *x, int n);\n}\n',
    "src/kernels.cu": '#include "kernels.cuh"\n' + KERNEL,
    "src/sub dir/process.cu": """#include "../kernels.cuh"
float *scratch;
void process(float *x) {
  cudaMalloc(&scratch, N * sizeof(float));
  halve<<<1, 32>>>(x, N);
  cudaMemcpy(scratch, x, N * sizeof(float), cudaMemcpyDeviceToDevice);
}
""",
    "src/main.cpp": """#include <stdio.h>
#include "api.h"
extern "C" void fill(float *host);
float *to_device(const float *host) {
  float *device;
  cudaMalloc((void **)&device, N * sizeof(float));
  cudaMemcpy(device, host, N * sizeof(float), cudaMemcpyHostToDevice);
  return device;
}
int main() {
  float h[N];
  fill(h);
  float *x = to_device(h);
  process(x);
  cudaMemcpy(h, scratch, sizeof h, cudaMemcpyDeviceToHost);
  printf("%g %g %g\\n", h[0], h[1], h[2]);
}
""",
    "src/fill.c": "void fill(float *new) { new[0] = 2, new[1] = 4, new[2] = 6; }\n",
}
SOURCES = ["main.cpp", "kernels.cu", "sub dir/process.cu", "fill.c"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def convert(*words):
    assert main([*words, "--report", "report.json"]) == 0
    return json.loads(Path("report.json").read_text())


def formats(report):
    return {one["name"]: one["reason"] or one["format"] for one in report["buffers"]}


def printed(*words):
    command = [sys.executable, "-m", "halfconv", "run", *words, "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_buffer_is_followed_across_files_into_a_folder_that_builds_by_itself():
    write(PROJECT)
    report = convert(*(f"src/{name}" for name in SOURCES), "-I", "include", "-o", "out")
    assert formats(report) == {"x": "half", "scratch": "half"}
    assert printed(*(f"out/{name}" for name in SOURCES)) == "1 2 3\n"
    assert Path("out/fill.c").read_text() == PROJECT["src/fill.c"]
    assert all(Path(name).read_text() == text for name, text in PROJECT.items())


def test_a_host_template_is_copied_for_a_file_that_sees_only_its_prototype():
    library = """#include "scale.h"
template <class T> __global__ void times(T *x, int n) { if (threadIdx.x < n) x[threadIdx.x] *= 3; }
namespace library {
template <class T> void scale(T *x, int n) { times<<<1, 32>>>(x, n); }
template void scale<float>(float *, int);
template void scale(int *, int);
}
"""
    use = USE.replace("halve<<<1, 32>>>", "library::scale")
    counts = use.replace("float", "int").replace("%g", "%d")
    write(
        {
            "scale.h": "#include <cuda_runtime.h>\n"
            "namespace library { template <class T> void scale(T *, int); }\n",
            "scale.cu": library,
            "main.cpp": f'#include <stdio.h>\n#include "scale.h"\n'
            f"int main() {{ {{ float *x; {use} }} {{ int *x; {counts} }} }}",
        }
    )
    assert formats(convert("main.cpp", "scale.cu", "-o", "out", "--device", "cpu")) == {"x": "half"}
    assert printed("out/main.cpp", "out/scale.cu") == "6 12 18\n" * 2


def test_a_compilation_database_gives_the_files_and_their_options():
    write(PROJECT | {"build/flags.rsp": '-I"../include"'})
    commands = ["nvcc --options-file flags.rsp -std=c++17 -c", "g++ -isystem/none -I ../include -DA=1 -o x.o"]
    entries = [
        {
            "directory": str(Path("build").absolute()),
            "file": f"../src/{name}",
            "command": commands[".cu" not in name],
        }
        for name in SOURCES
    ]
    write({"build/compile_commands.json": json.dumps(entries)})
    assert formats(convert("-p", "build", "-o", "out", "--no-check")) == {"x": "half", "scratch": "half"}
    assert "__half *scratch" in Path("out/sub dir/process.cu").read_text()


@pytest.mark.parametrize("content", ["", "{", '[{"file": 3}]', "[]", None])
def test_a_bad_compilation_database_is_refused(content, capsys):
    write({} if content is None else {"db.json": content})
    assert main(["-p", "db.json", "-o", "out"]) == 2
    assert capsys.readouterr().err.startswith("db.json:1:1: error: ")
    assert not Path("out").exists()


def test_what_a_missing_file_could_reach_stays_float():
    write(PROJECT)
    report = convert("src/kernels.cu", "src/sub dir/process.cu", "-I", "include", "-o", "out", "--no-check")
    assert "other files may use scratch; pass the file with main too" in formats(report)["scratch"]
    assert "launch-unchanged" in {one["name"] for one in report["diagnostics"]}
    assert Path("out/sub dir/process.cu").read_text().endswith(PROJECT["src/sub dir/process.cu"])


def test_a_function_that_other_files_may_call_keeps_its_signature():
    source = (
        f"{KERNEL}void step(float *x) {{ halve<<<1, 32>>>(x, 3); }}\nvoid demo() {{ float *x;{USE}step(x); }}"
    )
    output = halfconv.convert(f"#include <stdio.h>\n{source}", check=False).source
    assert "void step(float *x) { halve<<<1, 32>>>(x, 3); }" in output
    assert "void step_half(__half *x) { halfconv_launch_halve(1, 32, 0, 0, x, 3); }" in output


def test_a_header_that_c_code_reads_is_not_changed():
    write(
        {
            "shared.h": "#include <stdio.h>\nstruct State { float *x; };\n",
            "main.cu": f'#include "shared.h"\n{KERNEL}int main() {{ State s; float *&x = s.x;{USE}}}',
            "other.c": '#include "shared.h"\n',
        }
    )
    assert "half" not in formats(convert("main.cu", "other.c", "-o", "out", "--no-check")).values()
    assert Path("out/shared.h").read_text() == "#include <stdio.h>\nstruct State { float *x; };\n"


def test_a_kernel_needs_no_variant_of_a_struct_that_c_code_reads():
    kernel = "__global__ void copy(Row row, float *to) { to[threadIdx.x] = row.at[threadIdx.x]; }\n"
    write(
        {
            "row.h": "struct Row { float *at; };\n",
            "a.cu": f'#include "row.h"\n{kernel}',
            "b.c": '#include "row.h"\n',
        }
    )
    assert convert("a.cu", "b.c", "-o", "out")["kernels"][0]["narrowed"] == ["to"]
    assert Path("out/row.h").read_text() == Path("row.h").read_text()


def test_changed_headers_are_pasted_into_a_single_output():
    files = {
        "lib/kernel.cuh": f'\ufeff// Größe\n#pragma once\n#include "unchanged.h"\n{KERNEL}',
        "lib/unchanged.h": "#include <stdio.h>\n",
        "lib/all.h": '#ifndef ALL\n#define ALL\n#include "kernel.cuh" // the kernel\n#endif',
        "main.cu": f'#include "lib/all.h"\n#include "lib/kernel.cuh"\nint main() {{ float *x;{USE}}}\n',
    }
    write({name: text.replace("\n", "\r\n") for name, text in files.items()})
    report = convert("main.cu", "-o", "out.cu", "--replace")
    assert formats(report) == {"x": "half"}
    assert report["kernels"][0]["validation"]["status"] == "passed"
    output = Path("out.cu").read_bytes()
    assert output.count(b"\n") == output.count(b"\r\n")
    assert b"void halve(" not in output
    Path("lib/kernel.cuh").unlink()
    assert printed("out.cu") == "1 2 3\n"


def test_a_library_whose_header_is_missing_is_named():
    source = (
        f"#include <no_blas.h>\n#include <stdio.h>\n{KERNEL}int main() {{ float *x;{USE}blasScale(3,\n x); }}"
    )
    (note,) = (d for d in halfconv.convert(source, check=False).diagnostics if d.name == "buffer-stays-float")
    assert "passed to blasScale" in note.message
    assert source.splitlines()[note.span.line - 1] == " x); }"


def test_repeated_updates_are_warned_of():
    def warnings(launch):
        source = f"#include <stdio.h>\n{KERNEL}int main() {{ float *x;{USE.replace('halve<<<', launch)}}}"
        said = halfconv.convert(source, check=False).diagnostics
        return [one.message for one in said if one.severity == "warning" and one.name != "no-gain"]

    assert warnings("do {} while (0); halve<<<") == []
    (message,) = warnings("for (int i = 0; i < 9; i++) halve<<<")
    assert "update x" in message
    assert "halfconv check" in message


def test_host_code_that_would_not_compile_is_left_as_it_is(monkeypatch):
    edits = host_program.Settled.edits
    monkeypatch.setattr(
        host_program.Settled, "edits", lambda *given: [one for one in edits(*given) if one.text != "__half"]
    )
    result = halfconv.convert(f"#include <stdio.h>\n{KERNEL}int main() {{ float *x;{USE}}}", device="cpu")
    assert "host-code-kept" in {one.name for one in result.diagnostics}
    assert result.source.endswith(f"int main() {{ float *x;{USE}}}")
    assert not result.report["kernels"][0]["launched"]


def test_several_files_need_a_folder(capsys):
    write({"a.cu": KERNEL, "b.cu": "int main() {}", "out": "mine"})
    assert main(["a.cu", "b.cu", "-o", "out"]) == 2
    assert "need a folder" in capsys.readouterr().err
    assert Path("out").read_text() == "mine"


def test_a_build_with_another_element_type_stops():
    source = "#include <stdio.h>\n#ifndef REAL\n#define REAL float\n#endif\n"
    source += f"{KERNEL}int main() {{ float *x;{USE}}}"
    write(
        {"out.cu": halfconv.convert(source.replace("float *", "REAL *").replace("float h", "REAL h")).source}
    )
    command = [sys.executable, "-m", "halfconv", "run", "out.cu", "-DREAL=double", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "convert the program again" in done.stderr


@pytest.mark.slow
def test_two_programs_that_share_a_macro_and_their_names_are_kept_apart():
    use = USE.replace("cudaMalloc(&x, sizeof h)", "GRAB(x, sizeof h)")
    head = f'#include <stdio.h>\n#include "grab.h"\n{KERNEL}'
    write(
        {
            "grab.h": "#define GRAB(p, size) cudaMalloc(&p, size)\n",
            "app.cu": f"{head}int main() {{ float *x;{use}}}",
            "test.cu": f"{head}int main() {{ float *x;{use}cudaFree((char *)x); }}",
        }
    )
    report = convert("app.cu", "test.cu", "-o", "out", "--no-check")
    assert {one["file"]: one["format"] for one in report["buffers"]} == {"app.cu": "half", "test.cu": "float"}
    assert printed("out/app.cu") == printed("out/test.cu") == "1 2 3\n"


def test_a_static_function_may_mean_something_else_in_each_file():
    write(
        {
            "buffer.h": "static ITEM *x;\nstatic void start() { cudaMalloc(&x, 12); }\n",
            "a.cu": f'#include <stdio.h>\n#define ITEM float\n#include "buffer.h"\n{KERNEL}void other();\n'
            f"int main() {{ other();{USE.replace('cudaMalloc(&x, sizeof h)', 'start()')}}}",
            "b.cu": '#define ITEM int\n#include "buffer.h"\nvoid other() { start(); }\n',
        }
    )
    assert "also serves" in formats(convert("a.cu", "b.cu", "-o", "out", "--no-check"))["x"]
    assert Path("out/buffer.h").read_text() == Path("buffer.h").read_text()


def test_a_pasted_header_includes_what_it_did():
    write(
        {
            "lib/kernel.cuh": f'#include "config.h"\n{KERNEL}',
            "lib/config.h": "#include <stdio.h>\n",
            "config.h": "#error not this one\n",
            "main.cu": f'#include "kernel.cuh"\nint main() {{ float *x;{USE}}}\n',
        }
    )
    assert formats(convert("main.cu", "-Ilib", "-o", "out.cu")) == {"x": "half"}
    assert '#include "lib/config.h"' in Path("out.cu").read_text()


def test_a_use_in_a_header_of_another_build_counts():
    write(
        {
            "dump.inc": "cudaMemcpy(h, x, sizeof h, cudaMemcpyDeviceToHost);\n",
            "main.cu": f"#include <stdio.h>\n{KERNEL}int main() {{ float *x;{USE}"
            '#if DUMP\n#include "dump.inc"\n#endif\n}',
        }
    )
    assert "skipped #if branch" in formats(convert("main.cu", "--no-check"))["x"]


def test_a_folder_of_inputs_is_not_overwritten(capsys):
    write({"a.cu": KERNEL, "b.cu": "int main() {}"})
    assert main(["a.cu", "b.cu", "-o", ".", "--no-check"]) == 2
    assert "cannot write over this input" in capsys.readouterr().err
    assert Path("a.cu").read_text() == KERNEL
