"""How clang is asked to read OpenCL C."""

import re
from collections.abc import Sequence

from halfconv.frontend.components import stand_ins
from halfconv.frontend.located import OWN_HEADERS

PRELUDE = str(OWN_HEADERS / "opencl-prelude.h")

# Those of any current device. Code for one vendor's extensions has a portable branch, which is the one read.
EXTENSIONS = """cl_khr_fp64 cl_khr_fp16 cl_khr_byte_addressable_store cl_khr_3d_image_writes
    cl_khr_global_int32_base_atomics cl_khr_global_int32_extended_atomics cl_khr_local_int32_base_atomics
    cl_khr_local_int32_extended_atomics cl_khr_int64_base_atomics cl_khr_int64_extended_atomics
    cl_khr_subgroups cl_khr_depth_images __opencl_c_fp64 __opencl_c_int64 __opencl_c_images
    __opencl_c_3d_image_writes __opencl_c_read_write_images __opencl_c_generic_address_space
    __opencl_c_program_scope_global_variables __opencl_c_subgroups __opencl_c_atomic_order_acq_rel
    __opencl_c_atomic_order_seq_cst __opencl_c_atomic_scope_device __opencl_c_atomic_scope_all_devices
    __opencl_c_work_group_collective_functions __opencl_c_pipes __opencl_c_device_enqueue
    """.split()  # noqa: SIM905
_ASKS_FOR_HALF = re.compile(rb"^[ \t]*#[ \t]*(el)?if.*\bcl_khr_fp16\b", re.MULTILINE)
# Options of one vendor's compiler, or of the linker, which do not change what the text means.
_IGNORED = re.compile(r"-cl-(nv|intel|amd)-.*|-cl-no-subgroup-ifp|-Werror")


def arguments_for(given: Sequence[str]) -> list[str]:
    """`given` has build options as a host passes them. The last `-cl-std` counts."""
    standard = [word for word in given if word.startswith("-cl-std=")][-1:] or ["-cl-std=CL1.2"]
    return [
        *("-x", "cl", "-target", "spir64", *standard, "-Xclang", "-cl-ext=-all,+" + ",+".join(EXTENSIONS)),
        *("-Xclang", "-fdeclare-opencl-builtins", "-Xclang", "-finclude-default-header"),
        *("-D__OPENCL_VERSION__=300", "-include", PRELUDE),
        *(word for word in given if not _IGNORED.fullmatch(word) and not word.startswith("-cl-std=")),
    ]


def prelude_for(content: bytes) -> bytes:
    """Code that asks whether there is half arithmetic is read as on a device that has none."""
    half = "#pragma OPENCL EXTENSION cl_khr_fp16 : {}\n"
    text = f"#pragma clang system_header\n{half.format('enable')}{stand_ins()}{half.format('disable')}"
    return (text + "#undef cl_khr_fp16\n" * bool(_ASKS_FOR_HALF.search(content))).encode()
