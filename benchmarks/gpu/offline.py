"""Runs suite.py under this Python, with no network and without changing that Python's packages.

What it lacks comes from .wheels/, and goes with a copy of halfconv into a folder on PYTHONPATH.
Options other than these are passed on to suite.py.
"""

import argparse
import compileall
import configparser
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from card import find_card

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".wheels"
SHARED = [ROOT / "benchmarks", ROOT / "benchmarks/speed"]  # The suite imports from these.
FOR_TESTS = ["hypothesis", "pytest"]
FOR_OPENCL = ["pyopencl", "pytools", "siphash24"]  # Installed only if .wheels/ has them.


def requirements() -> list[str]:
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    return settings["options"]["install_requires"].strip().splitlines()


def is_installed(requirement: str) -> bool:
    """Any version will do: replacing one of NVIDIA's wheels could break the machine's CuPy."""
    try:
        metadata.version(re.split(r"[^\w.-]", requirement)[0])
    except metadata.PackageNotFoundError:
        return False
    return True


def install(missing: list[str], site: Path) -> None:
    print(f"Installing from {WHEELS}: {' '.join(missing)}", flush=True)
    pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "install", "--quiet"]
    options = ["--no-index", "--no-deps", "--no-cache-dir", "--root-user-action=ignore"]
    if subprocess.run([*pip, *options, "--find-links", WHEELS, "--target", site, *missing]).returncode:
        sys.exit("Run `make wheels` on a machine with a network, adding to WHEELS what pip could not find.")


def link_into(target: Path, source: Path) -> None:
    """Makes `target` hold all that `source` does, as links, and keeps what it already has."""
    for entry in source.iterdir():
        twin = target / entry.name
        if not twin.exists():
            twin.symlink_to(entry)
        elif entry.is_dir() and not twin.is_symlink():
            link_into(twin, entry)


def prepare(site: Path, missing: list[str]) -> None:
    shutil.rmtree(site, ignore_errors=True)
    if missing:
        install(missing, site)
    # NVIDIA's wheels share one folder, and halfconv looks for all the headers and NVRTC in the same one.
    if (site / "nvidia").exists() and (nvidia := find_spec("nvidia")):
        for folder in nvidia.submodule_search_locations or []:
            link_into(site / "nvidia", Path(folder))
    for source, target in (("halfconv", "halfconv"), ("grammars", "halfconv/grammars")):
        shutil.copytree(ROOT / source, site / target, ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(site / "halfconv", quiet=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--requirements", action="store_true", help="print halfconv's, and stop")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="where to make gpu-site/")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    options, rest = parser.parse_known_args()
    if options.requirements:
        print("\n".join(requirements()))
        return
    if options.device == "gpu":
        find_card()
    site = options.build.resolve() / "gpu-site"
    optional = [name for name in FOR_OPENCL if any(WHEELS.glob(f"{name}-*.whl"))]
    prepare(site, [wanted for wanted in requirements() + FOR_TESTS + optional if not is_installed(wanted)])
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(site), *map(str, SHARED), os.environ.get("PYTHONPATH")])
    )
    suite = Path(__file__).with_name("suite.py")
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, str(suite), "--device", options.device, *rest])


if __name__ == "__main__":
    main()
