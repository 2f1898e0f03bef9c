"""Puts loop nests in one whole program, whose buffers halfconv may then rearrange, and runs both programs."""

import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import halfconv
from fuzzing.comparison import Finding
from fuzzing.kernels import source_of
from fuzzing.nests import RECORDS

# The data are small integers, so that a sum in another order has the same bits.
PRELUDE = r"""
#include <stdio.h>
static float host[1 << 20];
static float *numbers(int count, int seed) {
  for (int i = 0; i < count; ++i) host[i] = (i * 7 + i / 11 + seed) % 3 - 1;
  return host;
}
static void show(const char *name, int count) {
  unsigned hash = 0;
  for (int i = 0; i < count; ++i) hash = hash * 31 + (host[i] < 1e6f && host[i] > -1e6f ? (int)host[i] : 7);
  printf("%s %u %d\n", name, hash, (int)cudaGetLastError());
}
"""


def _host_function(name, case):
    placement, before, after, arguments = case.settings[0], [], [], []
    values = dict(placement.sizes) | {"alpha": 2}
    for seed, parameter in enumerate(case.parameters):
        type_, own = re.findall(r"\w+", re.sub(r"\bconst\b|__restrict__", "", parameter))
        arguments.append(variable := f"{name}_{own}")
        if "*" not in parameter:
            before.append(f"const {type_} {variable} = {values[own]};")
            continue
        count = max(dict(placement.lengths)[own], len(RECORDS.get(type_, "x")))
        size = f"{count} * sizeof(float)"
        before.append(f"{type_} *{variable};\ncudaMalloc(&{variable}, {size});")
        before.append(f"cudaMemcpy({variable}, numbers({count}, {seed}), {size}, cudaMemcpyHostToDevice);")
        after.append(f"cudaMemcpy(host, {variable}, {size}, cudaMemcpyDeviceToHost);")
        after.append(f'show("{variable}", {count});')
    launch = f"{name}<<<dim3{placement.grid}, dim3{placement.block}>>>({', '.join(arguments)});"
    return "\n".join([f"static void run_{name}() {{", *before, launch, *after, "}"])


def _run(source):
    """Each buffer's hash, and what went wrong, if anything did."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program.cu")).write_text(source)
        command = [sys.executable, "-m", "halfconv", "run", path, "--device", "cpu"]
        done = subprocess.run(command, capture_output=True, text=True)
    return dict(line.split(" ", 1) for line in done.stdout.splitlines()), done.stderr * bool(done.returncode)


def compare_programs(cases, format_):
    """One finding for each case."""
    names = [f"k{number}" for number in range(len(cases))]
    calls = " ".join(f"run_{name}();" for name in names)
    functions = map(_host_function, names, cases)
    source = "\n".join([PRELUDE, source_of(cases), *functions, f"int main() {{ {calls} }}", ""])
    result = halfconv.convert(source, **asdict(format_), check=False)
    (expected, problem), (actual, new_problem) = _run(source), _run(result.source)
    assert not problem, problem
    if new_problem and len(cases) > 1:
        middle = len(cases) // 2
        return compare_programs(cases[:middle], format_) + compare_programs(cases[middle:], format_)
    made = [one["name"] for one in result.report["buffers"] if one["layout"] and one["layout"]["made"]]
    findings = []
    for name, case, entry in zip(names, cases, result.report["kernels"], strict=True):
        exercised = frozenset("layout" for buffer in made if buffer.startswith(f"{name}_"))
        finding = Finding(case, entry["launched"], exercised=exercised)
        wrong = [one for one in expected if one.startswith(f"{name}_") and actual.get(one) != expected[one]]
        if new_problem:
            finding = replace(finding, kind="fault", detail=new_problem[:2000])
        elif wrong:
            finding = replace(finding, kind="differs", detail=f"the programs differ in {wrong[0]}")
        elif entry["reason"]:
            finding = replace(finding, kind="kept", detail=entry["reason"])
        findings.append(finding)
    return findings
