"""Imports point one way, as docs/architecture.md says."""

import re
from configparser import ConfigParser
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
