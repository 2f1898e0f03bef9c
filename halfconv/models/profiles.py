"""Finds, loads and saves profiles: the bundled ones, and the user's own."""

import os
import re
from pathlib import Path

import platformdirs

from halfconv.diagnostics import Error, Span, listed
from halfconv.files import write_atomically
from halfconv.models.hardware import Hardware
from halfconv.models.profile import Profile, from_json, to_json

_BUNDLED = Path(__file__).with_name("gpus")
_BRANDS = ("nvidia", "geforce", "tesla")


def user_folder() -> Path:
    return Path(os.environ.get("HALFCONV_DATA") or platformdirs.user_data_dir("halfconv"), "profiles")


def profile_names() -> list[str]:
    return sorted({path.stem for folder in (_BUNDLED, user_folder()) for path in folder.glob("*.json")})


def load_profile(name: str | Path, *, own: bool = True) -> Profile:
    """By path or by name. One of the user's own comes before a bundled one, unless `own` is false."""
    if isinstance(name, Path) or name.lower().endswith(".json") or os.sep in name:
        return _read(Path(name))
    folders = [user_folder(), _BUNDLED] if own else [_BUNDLED]
    for path in (path for folder in folders for path in sorted(folder.glob("*.json"))):
        if _key(path.stem) == _key(name):
            return _read(path)
    for path in sorted(_BUNDLED.glob("*.json")):
        if _key(name) in map(_key, _read(path).aliases):
            return load_profile(path.stem, own=own)
    advice = f"there are {listed(profile_names())}; give a profile's path, or run `halfconv calibrate` on it"
    raise Error("unknown-gpu", None, f"no profile is named `{name}`; {advice}")


def save_profile(profile: Profile, path: Path | None = None) -> Path:
    """Without `path`, it goes where `load_profile(profile.name)` finds it."""
    path = path or user_folder() / f"{_key(profile.name) or 'device'}.json"
    content = to_json(profile).encode()
    from_json(content, str(path))  # Never replace a profile by one that would not load.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        message = f"cannot write the profile ({error.strerror}); choose another place"
        raise Error("unwritable-output", Span(str(path)), message) from None
    return path


def cpu_profile(name: str, cores: int, core_mhz: float, cache_bytes: int) -> Profile:
    """Round figures for an OpenCL device on a CPU with 256-bit vectors, for a fit to start from."""
    hardware = Hardware(
        cores,
        core_mhz,
        memory_mhz=1000,  # OpenCL does not tell, and only ratios to it matter.
        dram_bytes_per_second=min(cores * 10e9, 100e9),
        l2_bytes=cache_bytes,
        l1_bytes=512 << 10,
        issue_cycles=1.5,
        control_cycles=2,
        integer_cycles=2,
        single_cycles=2,
        half_cycles=8,
        half2_cycles=16,
        double_cycles=4,
        special_cycles=24,
        conversion_cycles=4,
        mma_cycles=512,
        pass_cycles=4,
        barrier_cycles=16,
        request_cycles=2,
        l2_read_cycles=2,
        block_cycles=100,
        launch_seconds=20e-6,
        memory_overlap=3,
    )
    return Profile(name, "datasheet", hardware, kind="cpu")


def _key(name: str) -> str:
    """`NVIDIA GeForce RTX 4090` and `rtx-4090` are one name."""
    return "".join(word for word in re.findall(r"[^\W_]+", name.lower()) if word not in _BRANDS)


def _read(path: Path) -> Profile:
    try:
        return from_json(path.read_bytes(), str(path))
    except OSError as error:
        message = f"cannot read the profile ({error.strerror}); check the path"
        raise Error("unreadable-input", Span(str(path)), message) from None
