"""Asks the driver about the first GPU, with nothing installed. As a script, fails if there is none."""

import ctypes
import sys
from typing import NamedTuple

_L2_CACHE_SIZE = 38  # From CUDA's CUdevice_attribute.


class Card(NamedTuple):
    name: str
    l2_bytes: int


def find_card() -> Card:
    """Exits with a message if there is none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("There is no GPU here: NVIDIA's driver (libcuda.so.1) is not installed.")

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            sys.exit(f"There is no GPU here: {function} failed with CUDA error {status}.")

    device, l2_bytes, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetAttribute", ctypes.byref(l2_bytes), _L2_CACHE_SIZE, device)
    return Card(name.value.decode(), l2_bytes.value)


if __name__ == "__main__":
    print(find_card().name)
