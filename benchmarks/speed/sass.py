"""What ptxas makes of an entry. It needs the `test` extra's nvcc and nvdisasm, and no GPU."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from halfconv.files import cuda_root


class Assembled(NamedTuple):
    instructions: list[str]  # Every path once, less padding.
    registers: int
    spilled_bytes: int  # With any other use of the stack.


def assembled(ptx: str, entry: str, arch: str) -> Assembled:
    tools = cuda_root() / "bin"
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "entry.ptx"), Path(folder, "entry.cubin")
        source.write_text(ptx)
        command = [tools / "ptxas", "-v", f"-arch={arch}", "-e", entry, source, "-o", cubin]
        log = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
        listing = subprocess.check_output([tools / "nvdisasm", "-c", cubin], text=True)
    found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?(.*?)\s*;", listing)
    (registers,) = re.findall(r"Used (\d+) registers", log)
    stack = max(map(int, re.findall(r"(\d+) bytes stack frame", log)))
    return Assembled([one for one in found if one != "NOP"], int(registers), stack)
