"""Joins what the layer saw of an OpenCL program's buffers to what its kernels' sources say of them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import networkx
import numpy as np

from halfconv.analysis.launches import Launched
from halfconv.analysis.relations import Dim3, Setting
from halfconv.analysis.typical import typical_launch
from halfconv.frontend.program import Kernel
from halfconv.interposing.answers import is_buffer
from halfconv.interposing.numbering import numbered
from halfconv.interposing.sources import Build
from halfconv.interposing.trace import Buffer, Launch, Trace
from halfconv.ir.types import FLOAT, Scalar, Type, innermost, is_integer
from halfconv.tune.groups import Group
from halfconv.tune.quality import Results
from halfconv.validate.arrays import Array

Kernels = Mapping[Build, Mapping[str, Kernel] | str]  # By name; or why the source cannot be read.
Place = tuple[int, int]  # A run, and a buffer's number in it.
_UNSEEN = "values that depend on it reach an image or shared memory, where no trial can compare them"


class Profile:
    def __init__(self, traces: Sequence[Trace], kernels: Kernels) -> None:
        self._traces, self._kernels = traces, kernels
        self._buffers = {(at, n): one for at, trace in enumerate(traces) for n, one in trace.buffers.items()}
        self._alike = networkx.Graph()  # Places and parameters that must have one format.
        self._alike.add_nodes_from(self._buffers)
        self._alike.add_edges_from(((at, a), (at, b)) for at, one in enumerate(traces) for a, b in one.ties)
        self._flow = self._alike.copy()  # Those between which values may pass.
        self._types: dict[str, set[Type]] = defaultdict(set)
        self._stays: dict[object, str] = {at: one.stays for at, one in self._buffers.items() if one.stays}
        self._escaping: set[object] = {at for at, one in self._buffers.items() if one.escapes}
        for at, trace in enumerate(traces):
            for launch in dict.fromkeys(trace.launches):
                self._add(at, launch)
        parts = networkx.connected_components(self._flow)
        unseen = {one for part in parts if part & self._escaping for one in part}
        self._stays = dict.fromkeys(unseen, _UNSEEN) | self._stays
        self.unjudged = {one for one in unseen if isinstance(one, str)}  # Kernels, which must not change.
        self.groups: list[Group] = []
        self.reasons: dict[str, str] = {}  # Why a group stays float, by its name.
        self._results: dict[Place, tuple[str, np.dtype]] = {}
        for part in networkx.connected_components(self._alike):
            self._gather(part)

    def _kernel(self, launch: Launch) -> Kernel | str:
        """Or what is to be said of one that cannot be read."""
        if not launch.build:
            return "is not built from source by clBuildProgram"
        if isinstance(known := self._kernels[launch.build], str):
            return f"cannot be read ({known})"
        kernel = known.get(launch.kernel)
        return (
            kernel if kernel and len(kernel.parameters) <= len(launch.arguments) else "is not in its source"
        )

    def _add(self, run: int, launch: Launch) -> None:
        kernel, name = self._kernel(launch), launch.kernel
        places = [(run, one) for one in launch.arguments if isinstance(one, int)]
        self._flow.add_node(name)
        self._flow.add_edges_from((name, one) for one in places)
        may_write_images = isinstance(kernel, str) or re.search(r"write\w* image", " ".join(kernel.types))
        if launch.has_pointers or (may_write_images and self._traces[run].has_unseen_results):
            self._escaping.add(name)
        if isinstance(kernel, str):
            self._stays = dict.fromkeys(places, f"it is passed to {name}, which {kernel}") | self._stays
            return
        for parameter, argument in zip(kernel.parameters, launch.arguments, strict=False):
            if is_buffer(parameter):
                self._types[path := f"{name}.{parameter.name}"].add(innermost(parameter.type))
                if isinstance(argument, int):
                    self._alike.add_edge((run, argument), path)
                elif argument and any(argument):  # A buffer that the layer did not see made.
                    self._escaping.add(name)

    def _gather(self, part: set[Place | str]) -> None:
        places = sorted(one for one in part if isinstance(one, tuple))
        paths = [one for one in self._types if one in part]
        types = {type_ for one in paths for type_ in self._types[one]}
        stem = paths[0].partition(".")[2] if paths else "buffer"
        self._results |= {one: (numbered(stem, [one[1]]), _dtype(types)) for one in places}
        if FLOAT not in types:
            return
        # A number that is another buffer's in some run says nothing.
        others = {number for run, number in self._buffers if (run, number) not in part}
        numbers = {number for _, number in places} - others
        name = numbered(stem, numbers) if numbers else paths[0]
        buffers = [self._buffers[one] for one in places]
        ends = [end for one in buffers for end in one.ends] or [0.0]
        uploads = tuple(size for one in buffers for size in one.uploads)
        downloads = tuple(size for one in buffers for size in one.downloads)
        size, seen = sum(one.size for one in buffers), (min(ends), max(ends))
        self.groups.append(Group((name,), tuple(paths), "float", size, seen, uploads, downloads))
        mixed = (f"{one} takes it as another type" for one in paths if self._types[one] != {FLOAT})
        if reason := next((self._stays[one] for one in places if one in self._stays), next(mixed, None)):
            self.reasons[name] = reason

    def results(self, run: int, trace: Trace, printed: bytes) -> Results:
        """Of any trace with the arguments of that run. A buffer's last goes by the buffer's own name."""
        arrays: dict[str, Array] = {}
        for number, buffer in trace.buffers.items():
            name, dtype = self._results.get((run, number), (f"#{number}", np.dtype(np.uint8)))
            for count, values in enumerate(_returned(buffer, dtype), 1):
                arrays[name if count == len(buffer.results) else f"{name} ({count})"] = values
        return Results(arrays, printed)

    def launches(self, build: Build) -> dict[str, list[Setting]]:
        found, known = defaultdict[str, list[Setting]](list), dict[Launch, Setting]()
        typical: dict[str, Setting] = {}
        for launch in (one for trace in self._traces for one in trace.launches if one.build == build):
            kernel = self._kernel(launch)
            if isinstance(kernel, str) or not kernel.function or kernel.name in self.unjudged:
                continue
            if kernel.name not in typical:
                blocks = (_dim3(launch.local_size),) * all(launch.local_size)
                typical[kernel.name] = typical_launch(kernel.function, kernel.hints, Launched(blocks))
            if launch not in known:
                known[launch] = _setting(kernel, launch, typical[kernel.name])
            found[kernel.name].append(known[launch])
        return found


def _returned(buffer: Buffer, dtype: np.dtype) -> Iterator[Array]:
    for path, offset, size in buffer.results:
        yield np.fromfile(path, dtype, size // dtype.itemsize, offset=offset)


def _dtype(types: set[Type]) -> np.dtype:
    """What is of no one type is compared as bytes, which forgives next to nothing."""
    match list(types):
        case [Scalar() as one] if one.bits >= 8:
            letter = {"float": "f", "signed": "i"}.get(one.kind, "u")
            return np.dtype(f"{letter}{one.bits // 8}")
    return np.dtype(np.uint8)


def _dim3(sizes: Sequence[int]) -> Dim3:
    return sizes[0], sizes[1], sizes[2]


def _setting(kernel: Kernel, launch: Launch, typical: Setting) -> Setting:
    pairs = zip(launch.global_size, launch.local_size, typical.block, strict=True)
    block = [given or max(min(whole, usual), 1) for whole, given, usual in pairs]
    grid = [max(-(-whole // part), 1) for whole, part in zip(launch.global_size, block, strict=True)]
    values = {
        one.name: int.from_bytes(value, "little", signed=one.type.kind == "signed")
        for one, value in zip(kernel.parameters, launch.arguments, strict=False)
        if isinstance(one.type, Scalar) and is_integer(one.type) and isinstance(value, bytes)
    }
    return replace(typical, block=_dim3(block), grid=_dim3(grid), values={**typical.values, **values})
