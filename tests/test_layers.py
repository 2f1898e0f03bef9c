"""Imports point one way, as docs/architecture.md says."""

import re
from configparser import ConfigParser
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "halfconv"
LAYERS = """
files units diagnostics limits models choices ir plan flags configuration project frontend analysis passes
widths remapping tuning following planner emit estimates host devices validate architectures attempt
rearranging selection plan_file conversion report lookup tensors arguments resident loaded api prediction
programs calibration check interposing tune sweep lint page integrations cli
"""
ORDER = LAYERS.split()


@pytest.mark.parametrize("layer", ORDER)
def test_a_layer_imports_only_earlier_ones(layer):
    sources = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert sources
    imported = {
        name for source in sources for name in re.findall(r"from halfconv\.(\w+)", source.read_text())
    }
    assert imported <= set(ORDER[: ORDER.index(layer) + 1])


def test_a_wheel_would_hold_every_package():
    setup = ConfigParser()
    setup.read(PACKAGE.parent / "setup.cfg")
    folders = {source.parent.relative_to(PACKAGE.parent) for source in PACKAGE.glob("**/*.py")}
    assert {".".join(folder.parts) for folder in folders} <= set(setup["options"]["packages"].split())


def test_no_modules_import_each_other():
    paths = {
        ".".join(one.relative_to(PACKAGE.parent).with_suffix("").parts): one
        for one in PACKAGE.glob("**/*.py")
    }
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for module, names in re.findall(r"from (halfconv[\w.]*) import (.*)", path.read_text()):
            imports[name] |= paths.keys() & {
                module,
                *(f"{module}.{one}" for one in re.findall(r"\w+", names)),
            }
        imports[name].discard(name)  # A worker is started by importing its own module.
    assert len(list(TopologicalSorter(imports).static_order())) == len(paths)
