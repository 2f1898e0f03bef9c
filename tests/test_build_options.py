"""What build systems pass: compilation databases, `--outputs` and `--depfile`; and `halfconv.toml`."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import SAXPY

from halfconv.cli.main import main
from halfconv.files import cuda_root
from halfconv.integrations.depfile import depfile_text, files_in
from halfconv.plan import Options
from halfconv.project import sources_of


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def database(command, file="k.cu"):
    write(
        {"compile_commands.json": json.dumps([{"directory": os.getcwd(), "file": file, "command": command}])}
    )
    return sources_of([file], Options(), ".")[0]


@pytest.mark.parametrize(
    ("command", "defines", "folders", "extra"),
    [
        (
            "/usr/local/cuda/bin/nvcc -forward-unknown-to-host-compiler -DN=4 -Iinc -isystem=sys -O3 "
            '"--generate-code=arch=compute_80,code=[compute_80,sm_80]" -std=c++20 -x cu -c k.cu -o k.o',
            ["N=4"],
            ["inc"],
            ["-std=c++20", "-isystem", "sys"],
        ),
        ("ccache nvcc -DA=1,B=2 -D C -D=E=1 -I a,b -I=c", ["A=1", "B=2", "C", "E=1"], ["a", "b", "c"], []),
        (
            r"""nvcc '-DP=f(1\,2)' '-DS="a,b"' --define-macro=T=int""",
            ["P=f(1,2)", 'S="a,b"', "T=int"],
            [],
            [],
        ),
        ("g++ -DP='f(1,2)' -iquote a,b -std=gnu++17", ["P=f(1,2)"], ["a,b"], ["-std=c++17"]),
        ("nvcc -DA=1 -DB -UA -UB -DA=2 --std c++14", ["A=2"], [], ["-std=c++14"]),
        (
            "nvcc -Xcompiler -fPIC,-DH=1 -Xcompiler='-Wall -Ihost' -Xcompiler -D -Xcompiler G",
            ["H=1", "G"],
            ["host"],
            [],
        ),
        (
            "nvcc -Xptxas -dlcm=cg -Xlinker -Iignored -Xcudafe -Dignored -ccbin g++ -MD -MT -Dx -dc",
            [],
            [],
            [],
        ),
    ],
)
def test_real_command_lines(command, defines, folders, extra):
    source = database(command)
    assert list(source.defines) == defines
    assert [os.path.relpath(one) for one in source.include_dirs] == folders
    assert [one.removeprefix(f"{os.getcwd()}/") for one in source.extra_args] == extra


def test_a_build_gets_the_switches_that_nvcc_needs():
    source = database("nvcc --extended-lambda --expt-relaxed-constexpr -dc -lineinfo")
    assert source.nvcc_args == ("--extended-lambda", "--expt-relaxed-constexpr", "-rdc=true")


@pytest.mark.parametrize(
    ("command", "cause"),
    [("nvcc -optf gone.rsp", "gone.rsp"), ("nvcc @loop.rsp", "names itself"), ("nvcc -I", "needs a value")],
)
def test_a_command_that_cannot_be_read_is_named(capsys, command, cause):
    entries = [
        {"directory": ".", "file": name, "command": command * (name == "bad.cu") or "nvcc"}
        for name in ("k.cu", "bad.cu")
    ]
    write({"k.cu": SAXPY, "bad.cu": SAXPY, "loop.rsp": "@loop.rsp", "db.json": json.dumps(entries)})
    assert main(["bad.cu", "-p", "db.json", "-o", "out.cu"]) == 2
    assert cause in capsys.readouterr().err
    assert main(["k.cu", "-p", "db.json", "-o", "out.cu", "--no-check"]) == 0


def test_a_toolkit_that_is_named_with_dash_i_is_not_the_users_code():
    toolkit = {
        "cuda/crt/host_defines.h": "#error another version",
        "cuda/cuda_fp16.h": "#error another version",
    }
    library = "__global__ void theirs(float *x) { x[threadIdx.x] *= 2; }"
    write(
        toolkit
        | {"cuda/library.h": library, "k.cu": f"#include <cuda_fp16.h>\n#include <library.h>\n{SAXPY}"}
    )
    assert main(["k.cu", "-Icuda", "-o", "out.cu", "--no-check", "--report", "r.json"]) == 0
    report = json.loads(Path("r.json").read_text())
    assert [(one["name"], one["status"]) for one in report["kernels"]] == [("saxpy", "converted")]


PROJECT = {
    "src/a b#$.h": "",
    "src/kernel.cuh": f'#include "a b#$.h"\n{SAXPY}',
    "src/k.cu": '#include "kernel.cuh"\n#include "near.h"\n#include <far.h>\n#include <cuda_fp16.h>\n',
    "src/near.h": "// Only a comment.",
    "include/far.h": "",
    "halfconv.toml": "[kernels.saxpy]\nkeep = ['x']\n",
}


def test_a_depfile_lists_all_that_was_read_and_make_reads_it():
    write(PROJECT | {"Makefile": "out.cu:\n\ttouch $@\n-include out.d\n"})
    assert main(["src/k.cu", "-Iinclude", "-o", "out.cu", "--depfile", "out.d", "--no-check"]) == 0
    files = files_in(Path("out.d").read_bytes())
    assert {os.path.relpath(one) for one in files if one.startswith(os.getcwd())} == PROJECT.keys()
    assert not any(one.startswith(str(cuda_root())) for one in files)
    assert subprocess.run(["make", "-q"]).returncode == 0
    for name in PROJECT:
        assert subprocess.run(["make", "-q", "-W", os.path.abspath(name)]).returncode == 1


def test_a_depfile_gives_back_awkward_names():
    names = sorted(map(os.path.abspath, ["a:b", "c\\ d", "$(e)", "é#"]))
    assert files_in(depfile_text(["out"], names)) == names


def test_each_of_several_outputs_builds_where_it_is():
    write(
        PROJECT
        | {"src/main.cpp": '#if !__has_include("near.h")\n#error\n#endif\n#include "near.h"\nint main() {}\n'}
    )
    outputs = ["build/deep/k.cu", "build/main.cpp"]
    assert main(["src/k.cu", "src/main.cpp", "-Iinclude", "--no-check", "--outputs", *outputs]) == 0
    assert "saxpy_half" in Path(outputs[0]).read_text()
    for path in outputs:
        subprocess.run(["g++", "-xc++", "-M", "-Iinclude", f"-I{cuda_root()}/include", path], check=True)


@pytest.mark.parametrize(
    "words",
    [
        "--outputs a.cu b.cu",
        "--outputs src/near.h",
        "--outputs halfconv.toml",
        "--outputs a.cu -o b.cu",
        "-o a.cu --depfile src/near.h",
        "-o a.cu --depfile a.cu",
        "-o a.cu --report halfconv.toml",
    ],
)
def test_nothing_is_written_over(words, capsys):
    write(PROJECT)
    assert main(["src/k.cu", "-Iinclude", "--no-check", *shlex.split(words)]) == 2
    assert "error" in capsys.readouterr().err and not Path("a.cu").exists()
    assert all(Path(name).read_text() == text for name, text in PROJECT.items())


@pytest.mark.parametrize(
    ("text", "place", "cause"),
    [
        ("# tolerance\ntolerance = 1", ":2:", "unknown key `tolerance`"),
        ("[kernels.of_another_file]\nkep = ['x']", ":2:", "unknown hint `kep`"),
        ("[[outputs]]\nsource = 'a'\noutput = 'b'\nplans = 'c'", ":4:", "unknown key `plans`"),
        ("[[outputs]]\nsource = 'a'", ":1:", "has a `source` and an `output`"),
        ("outputs = 3", ":1:", "[[outputs]]"),
    ],
)
def test_an_unknown_key_in_a_configuration_above_is_an_error(capsys, text, place, cause):
    write({"halfconv.toml": text, "a/b/k.cu": SAXPY})
    assert main(["a/b/k.cu", "-o", "out.cu", "--no-check"]) == 2
    said = capsys.readouterr().err
    assert f"halfconv.toml{place}" in said and cause in said


SHARED = f"""{SAXPY}
class Held {{ public: float *x; }};
inline void whole(float *host) {{
  float *own;
  cudaMalloc(&own, 400);
  cudaMemcpy(own, host, 400, cudaMemcpyHostToDevice);
  saxpy<<<1, 128>>>(100, 2, own, own);
}}
"""


@pytest.mark.parametrize("partial", [False, True])
def test_what_other_files_share_stays_as_it_is_under_partial(partial):
    use = "Held held; cudaMalloc(&held.x, 400); saxpy<<<1, 128>>>(100, 2, held.x, held.x);"
    write(
        {"shared.h": SHARED, "k.cu": f'#include "shared.h"\nint main() {{ float a[100]; whole(a); {use} }}'}
    )
    assert main(["k.cu", "-o", "out.cu", "--no-check", *["--partial"] * partial]) == 0
    output = Path("out.cu").read_text()
    assert (SHARED[SHARED.index("inline") :].strip() in output) == ("whole_half(a)" in output) == partial
    assert "class Held { public: float *x; };" in output or not partial
    assert "__half *own" in output


def test_conversions_at_once_share_an_empty_cache(tmp_path):
    write({"k.cu": SAXPY})
    environment = os.environ | {"HALFCONV_CACHE": str(tmp_path / "cache")}
    commands = [[sys.executable, "-m", "halfconv", "k.cu", "--strict", "-o", f"{at}.cu"] for at in range(2)]
    assert [one.wait() for one in [subprocess.Popen(words, env=environment) for words in commands]] == [0, 0]
    assert Path("0.cu").read_bytes() == Path("1.cu").read_bytes()
    assert not list(Path("cache").rglob(".halfconv-*"))
