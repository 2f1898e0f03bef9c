from pathlib import Path

import pytest

from halfconv.devices import nvrtc
from halfconv.devices.interface import DeviceError
from halfconv.devices.nvrtc import CompileError, compile_cubin, compile_ptx
from halfconv.files import cuda_root

SOURCE = (
    "namespace ns { __constant__ float table[2]; __global__ void k(float *x) { *x = table[1] * SCALE; } }"
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HALFCONV_CACHE", str(tmp_path))
    return tmp_path


def build(source=SOURCE, scale=3, **more):
    return compile_ptx(source, names=["ns::k", "&ns::table"], options=[f"-DSCALE={scale}"], **more)


def test_names_are_lowered():
    compiled = build("#include <cuda/std/cstdint>\nstatic_assert(__cplusplus == 201703);\n" + SOURCE)
    assert compiled.names == {"ns::k": "_ZN2ns1kEPf", "&ns::table": "_ZN2ns5tableE"}


def test_only_the_wheel_is_loaded():
    build()
    lines = Path("/proc/self/maps").read_text().splitlines()
    folders = {Path(line.split(maxsplit=5)[5]).parent for line in lines if "/libnvrtc" in line}
    assert folders == {(cuda_root() / "lib").resolve()}


def test_no_byte_in_a_comment_ends_the_source():
    comment = bytes(byte for byte in range(256) if byte not in b"\r\n").decode(errors="surrogateescape")
    assert ".entry" in build(f"// {comment}\n{SOURCE}").ptx


def test_cubin():
    assert compile_cubin(SOURCE, arch="sm_90a", options=["-DSCALE=2"]).startswith(b"\x7fELF")


def test_errors_carry_the_log():
    with pytest.raises(CompileError) as caught:
        compile_ptx(SOURCE)
    assert 'identifier "SCALE" is undefined' in caught.value.log


@pytest.mark.parametrize("arch", ["sm_70", "sm_80a", "80", ""])
def test_an_unsupported_architecture_lists_the_others(arch):
    with pytest.raises(DeviceError, match="sm_75, sm_80"):
        build(arch=arch)


def test_the_cache_is_keyed_on_everything_and_spares_compiling(monkeypatch):
    cases = [{}, {"scale": 5}, {"arch": "sm_90"}, {"source": SOURCE.replace("[1]", "[0]")}]
    first = [build(**case) for case in cases]
    assert len({compiled.ptx for compiled in first}) == len(cases)
    monkeypatch.setattr(nvrtc, "_compiled", None)
    assert [build(**case) for case in cases] == first


def test_a_damaged_or_unwritable_cache_is_harmless(cache, monkeypatch):
    expected = build()
    (stored,) = (cache / "ptx").iterdir()
    stored.write_bytes(stored.read_bytes().replace(b"mul", b"add"))
    assert build() == expected
    monkeypatch.setenv("HALFCONV_CACHE", str(stored))
    assert build() == expected
