"""The CPU device in a worker: every launch gets fresh memory."""

import functools
import gc

from halfconv.devices.cpu.engine import Library, Module
from halfconv.devices.cpu.memory import Memory
from halfconv.devices.interface import Code, Identity
from halfconv.devices.ptx_syntax import parser
from halfconv.devices.requests import Reply, Request, argument_bytes, check_symbol


class CpuBackend:
    identity = Identity("cpu", "cpu", None)

    def __init__(self) -> None:
        self._library = functools.lru_cache(maxsize=32)(Library)
        parser()  # Now, while the caller is still busy with other things.
        gc.freeze()  # Or each collection during a translation would walk all that was imported.

    def run(self, code: Code, request: Request) -> Reply:
        assert isinstance(code, str)
        memory = Memory()
        module = Module(self._library(code), memory)
        addresses = []
        for index, content in enumerate(request.buffers):
            addresses.append(memory.allocate(len(content), f"buffer {index}"))
            memory.write(addresses[-1], content)
        for name, content in request.symbols.items():
            check_symbol(name, module.library.ptx.variable(name).size, content)
            memory.write(module.address(name), content)
        if request.sample:
            for address in addresses:
                memory.repeat(address)
            given = request.entry, request.grid, request.block, argument_bytes(request.arguments, addresses)
            tallies = module.sample(*given, request.sample, request.shared_bytes, request.instruction_limit)
            return Reply(request.buffers, None, None, tallies)
        run = module.launch(
            request.entry,
            request.grid,
            request.block,
            argument_bytes(request.arguments, addresses),
            shared_bytes=request.shared_bytes,
            count=request.count,
            instruction_limit=request.instruction_limit,
            contrary=request.contrary,
            strict_masks=request.strict_masks,
        )
        return Reply(tuple(memory.view(address).tobytes() for address in addresses), run.counts, run.seconds)
