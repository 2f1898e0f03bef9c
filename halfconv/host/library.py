"""What the CUDA runtime and the standard library do with the pointers that they are given."""

import re

from halfconv.frontend.clang import Cursor
from halfconv.host.cells import Cell, Reason
from halfconv.host.expressions import CASTS, HOST_ALLOCATORS, IN_HOST_MEMORY, Expressions, bare
from halfconv.host.facts import Allocation, Copy, DeviceChosen, Direction, End, Sized, Tuning
from halfconv.ir.types import FLOAT, VOID, innermost

ALLOCATORS = ("cudaMalloc", "cudaMallocAsync", "cudaMallocManaged", "cudaMallocFromPoolAsync")
_PINNED = ("cudaMallocHost", "cudaHostAlloc", "posix_memalign")
_COUNT_AT = {
    "cudaMemset": 2,
    "cudaMemsetAsync": 2,
    "cudaMemPrefetchAsync": 1,
    "cudaMemAdvise": 1,
}
_ADDRESS_ONLY = ("cudaFree", "cudaFreeAsync", "cudaPointerGetAttributes")
_HOST_ONLY = ("free", "cudaFreeHost", "cudaHostRegister", "cudaHostUnregister")
_PRINTS = ("printf", "fprintf", "snprintf", "sprintf")
_DIRECTIONS: dict[object, Direction] = {0: "host", 1: "upload", 2: "download", 3: "device", 4: "inferred"}
_ZERO_OR_NAN = (0, 0xFF)  # The bytes that mean the same in every format when repeated.
_SHARED_MEMORY_ATTRIBUTES = (8, 9)  # The limit of dynamic shared memory, and the carve-out.
_CONTAINERS = ("vector", "array", "valarray")
_OBSTACLES = {
    "cudaMallocPitch|cudaMalloc3D": "its rows have a pitch in bytes",
    "cudaMem(cpy|set)[23]D.*": "it is copied or filled with a pitch in bytes",
    "cudaHostGetDevicePointer": "it is host memory that is mapped to the device",
    "cudaGetSymbolAddress": "it is a __device__ variable",
}


class Library(Expressions):
    def library_call(self, cursor: Cursor, callee: Cursor) -> Cell | None:
        name, arguments = callee.name, cursor.arguments
        scopes = [scope.name for scope in callee.scopes]
        if scopes[:1] == ["std"] and name in ("swap", "move", "forward", "exchange"):
            shapes = [self.shape(argument) for argument in arguments]
            if len(arguments) <= 2 and shapes and shapes[0] and callee.kind == "FUNCTION_DECL":
                return self._passed_on(cursor, callee)
        if scopes not in ([], ["std"]) or not self._is_understood(cursor, name, arguments):
            is_host = name in HOST_ALLOCATORS or (
                name == "data" and scopes[-1:] and scopes[-1] in _CONTAINERS
            )
            self._opaque(cursor, callee, is_template=bool(callee.template))
            if is_host:
                return self.foreign(cursor, IN_HOST_MEMORY, "host")
            if callee.template and (shape := self.shape(cursor)) and shape.struct and not shape.struct.plain:
                return self.fresh(cursor)
            return self.foreign(cursor, f"one pointer stands for it and for what {_called(callee)} returns")
        return self.foreign(cursor, IN_HOST_MEMORY, "host")

    def _passed_on(self, cursor: Cursor, callee: Cursor) -> Cell | None:
        cell = self.value(cursor.arguments[0])
        for other in cursor.arguments[1:]:
            self.flow(other, cell)
        return cell if self.shape(cursor) else None

    def _opaque(self, cursor: Cursor, callee: Cursor, is_template: bool) -> None:
        known = (text for pattern, text in _OBSTACLES.items() if re.fullmatch(pattern, callee.name))
        text = next(known, f"it is passed to {_called(callee)}")
        for argument in cursor.arguments:
            cell, shape = self.value(argument), self.shape(argument)
            # A container can reach the members of a class only through that class's own functions.
            is_held = is_template and shape and shape.struct and not shape.struct.plain
            self.escape(None if is_held else cell, text, cursor)

    def _is_understood(self, cursor: Cursor, name: str, arguments: list[Cursor]) -> bool:
        if name == "cudaStreamBeginCapture":
            self.facts.capture = cursor.span
        if name == "cudaSetDevice":
            self.site(DeviceChosen, cursor, arguments[0].constant)
        if name.startswith(("cudaFuncSet", "cudaOccupancy", "cudaGetFuncBySymbol", "cudaGetKernel")):
            self._note_tuning(cursor, name, arguments)
        if name in ("cudaMemcpy", "cudaMemcpyAsync"):
            to, source = map(self._end, arguments[:2])
            self.site(Copy, cursor, to, source, self._direction(arguments[3]))
            rest = arguments[2:]
        elif match := re.fullmatch("cudaMemcpy(To|From)Symbol(Async)?", name):
            symbol, buffer = arguments[:2] if match[1] == "To" else arguments[1::-1]
            end, is_implied = self._end(buffer), not arguments[4].place.file
            direction = {"To": "upload", "From": "download"}[match[1]] if is_implied else None
            ends = (None, end) if match[1] == "To" else (end, None)
            self.site(Copy, cursor, *ends, direction or self._direction(arguments[4]))
            if innermost(self.element(bare(symbol, void_casts=True)) or VOID) != FLOAT:
                self.escape(end.cell, "it is copied to or from a variable of another type", cursor)
            rest = [symbol, *arguments[2:]]
        elif name in (*ALLOCATORS, *_PINNED) and self._makes_holder(arguments[0]):
            self.value(bare(arguments[0], void_casts=True))
            rest = arguments[1:]
        elif name in ALLOCATORS:
            self.site(Allocation, cursor, cell := self._cell(arguments[0]), 1)
            self.facts.marks += [(cell, "managed")] if "Managed" in name else []
            rest = arguments[1:]
        elif name in _COUNT_AT:
            cell, rest = self._cell(arguments[0]), arguments[1:]
            self.site(Sized, cursor, cell, _COUNT_AT[name])
            byte = arguments[1].constant if "Memset" in name else 0
            if not isinstance(byte, int) or byte & 0xFF not in _ZERO_OR_NAN:
                self.escape(cell, "it is filled with a byte that may mean another number in 16 bits", cursor)
        elif name in _PINNED:
            cell, rest = self._cell(arguments[0]), arguments[1:]
            self.escape(cell, "it is host memory", cursor)
            self.facts.marks.append((cell, "host"))
        elif name in (*_ADDRESS_ONLY, *_HOST_ONLY, *_PRINTS) or self._clears_pointers(name, arguments):
            for argument in arguments:
                self.value(bare(argument, void_casts=True))
            return True
        else:
            return False
        for argument in rest:
            self.flow(argument, None)
        return True

    def _note_tuning(self, cursor: Cursor, name: str, arguments: list[Cursor]) -> None:
        reference = next(filter(None, map(_kernel_named, arguments)), None)
        if reference is None or reference.referenced is None:
            if name == "cudaFuncSetAttribute":
                self.facts.tuned_by_pointer = cursor.span
            return
        key = self.facts.kernel_key(reference.referenced)
        self.asked_about.add(hash(reference))
        if name.startswith("cudaOccupancy"):
            self.facts.resident[key] = cursor.span
        elif name == "cudaFuncSetCacheConfig":
            self.site(Tuning, cursor, key, reference, "set_cache_config")
        elif name == "cudaFuncSetAttribute" and arguments[1].constant in _SHARED_MEMORY_ATTRIBUTES:
            self.site(Tuning, cursor, key, reference, "set_attribute")
        elif name != "cudaFuncSetSharedMemConfig":  # Which no supported GPU heeds.
            text = f"the program may set attributes of the original through {name}"
            self.facts.unchangeable[key] = Reason(text, cursor.span)

    def _makes_holder(self, result: Cursor) -> bool:
        """Whether the memory is for a struct or a table of pointers, whose size never changes."""
        shape = self.shape(bare(result, void_casts=True))
        return bool(shape and (shape.struct or shape.depth > 2))

    def _clears_pointers(self, name: str, arguments: list[Cursor]) -> bool:
        shape = self.shape(bare(arguments[0], void_casts=True)) if name == "memset" else None
        return bool(shape and not shape.is_data and arguments[1].constant == 0)

    def _cell(self, argument: Cursor) -> Cell:
        cell = self.value(argument)
        if cell is None:
            self.escape(cell := Cell(), "it is not float", argument)
        return cell

    def _end(self, argument: Cursor) -> End:
        pointer = bare(argument, void_casts=True)
        is_data = pointer.layers.around == "*" or pointer.layers.around.endswith("[")
        base = "float" if self.element(pointer) else pointer.layers.base
        return End(self._cell(argument), argument, base if is_data and base in ("float", "void") else "other")

    def _direction(self, kind: Cursor) -> Direction:
        """A direction that a wrapper is passed is worked out from the pointers. Its text is dropped."""
        is_variable = bare(kind).kind == "DECL_REF_EXPR"
        return _DIRECTIONS.get(kind.constant, "inferred" if is_variable else "computed")


def _kernel_named(argument: Cursor) -> Cursor | None:
    """Under any casts and `&`."""
    inner = bare(argument)
    if inner.kind in CASTS or (inner.kind == "UNARY_OPERATOR" and inner.unary_operator == "&"):
        return _kernel_named(inner.expressions[-1]) if inner.expressions else None
    is_kernel = inner.kind == "DECL_REF_EXPR" and inner.referenced and inner.referenced.has("CUDAGLOBAL_ATTR")
    return inner if is_kernel else None


def _called(callee: Cursor) -> str:
    """Without the inline namespaces of a library's versions."""
    scopes = [scope.name for scope in callee.scopes]
    owner = scopes[-1:] if callee.kind == "CXX_METHOD" else []
    return "::".join(dict.fromkeys([*scopes[:1], *owner, callee.name]))
