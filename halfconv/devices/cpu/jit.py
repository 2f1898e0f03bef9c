"""Compiles a translated entry to machine code, by way of the disk cache, and loads it."""

import ctypes
import functools
import hashlib
import itertools
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from halfconv.devices import cache
from halfconv.devices.cpu.layout import Context, Counting, Shape, Window
from halfconv.devices.cpu.translate import translate
from halfconv.devices.interface import DeviceError
from halfconv.devices.ptx_module import PtxModule
from halfconv.devices.ptx_syntax import grammar
from halfconv.files import cache_path

_serials = itertools.count()


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    @property
    def native_half(self) -> bool:
        """Elsewhere LLVM would convert by calling functions that this process may not have."""
        return self.triple.startswith(("aarch64", "arm64")) or "+f16c" in self.features.split(",")


@functools.cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


class Program:
    """Loaded machine code, which lives as long as this object does."""

    def __init__(self, shape: Shape, machine_code: bytes) -> None:
        self.shape = shape
        library = llvm.JITLibraryBuilder().add_object_img(machine_code).add_current_process()
        self._library = library.export_symbol("launch").link(_linker(), f"kernel{next(_serials)}")
        self.launch = ctypes.CFUNCTYPE(None, ctypes.POINTER(Context))(self._library["launch"])


class Kernel:
    """One entry, counting or not, in a quick and an optimised build. Each is made when first needed."""

    def __init__(self, module: PtxModule, entry: str, counting: Counting, target: Target) -> None:
        self._module = module
        self._entry = entry
        self._counting = counting
        self._target = target
        text = module.text_used_by(entry)
        self.length = text.count(";")
        self._key = repr((_translator_digest(), target, counting)), text
        self._translation: tuple[str, Shape] | None = None
        self._programs: dict[bool, Program] = {}

    def has_optimised(self) -> bool:
        return True in self._programs or self._load(True)

    def program(self, optimised: bool) -> Program:
        if optimised not in self._programs and not self._load(optimised):
            target = self._target
            if self._translation is None:
                self._translation = translate(self._module, self._entry, self._counting, target.native_half)
            ir, shape = self._translation
            machine_code = compile_ir(ir, target, optimised)
            cache.write(self._path(optimised), json.dumps(asdict(shape)).encode() + b"\n" + machine_code)
            self._programs[optimised] = Program(shape, machine_code)
        return self._programs[optimised]

    def _path(self, optimised: bool) -> Path:
        return cache_path("objects", *self._key, str(optimised))

    def _load(self, optimised: bool) -> bool:
        stored = cache.read(self._path(optimised))
        if stored is None:
            return False
        head, _, machine_code = stored.partition(b"\n")
        fields = json.loads(head)
        fields["windows"] = [Window(**window) for window in fields["windows"]]
        self._programs[optimised] = Program(Shape(**fields), machine_code)
        return True


def compile_ir(ir: str, target: Target, optimised: bool) -> bytes:
    machine = _machine(target, optimised)
    head = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    try:
        module = llvm.parse_assembly(head + ir, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise DeviceError(f"the CPU device cannot translate this PTX: {error}") from None
    if optimised:
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        # NVIDIA's compiler has unrolled the loops, and bounds checks leave nothing to vectorise.
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@functools.cache
def _machine(target: Target, optimised: bool) -> Any:
    _initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2 if optimised else 0, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    """JITLink keeps an object's sections together, as the small code model needs. That compiles faster."""
    _initialise()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@functools.cache
def _initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


@functools.cache
def _translator_digest() -> str:
    folder = Path(__file__).parent
    digest = hashlib.sha256(repr((llvmlite.__version__, llvm.llvm_version_info)).encode())
    for path in sorted([*folder.glob("*.py"), *folder.parent.glob("ptx_*.py")]):
        digest.update(path.read_bytes())
    digest.update(grammar().encode())
    return digest.hexdigest()
