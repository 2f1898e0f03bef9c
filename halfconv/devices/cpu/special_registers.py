"""%tid and its kind."""

from halfconv.devices.cpu.builder import Value
from halfconv.devices.cpu.layout import WARP, Context, Record, field, setting
from halfconv.devices.interface import DeviceError

_CONSTANTS = {"WARP_SZ": WARP, "%nwarpid": 64, "%smid": 0, "%nsmid": 1}


def special_register(name: str, context: Value, record: Value) -> Value:
    """Its value, in 64 bits."""
    if name in _CONSTANTS:
        return context.code.constant("i64", _CONSTANTS[name])
    field_name = name[1:].replace(".", "_")
    match name.split("."):
        case ["%tid", "x" | "y" | "z"]:
            return field(record, Record, field_name).get()
        case ["%ctaid", "x" | "y" | "z"]:
            return field(context, Context, field_name).get()
        case ["%ntid" | "%nctaid", "x" | "y" | "z"]:
            return setting(context, field_name)
        case ["%dynamic_smem_size"]:
            return setting(context, "dynamic_size")
        case ["%clock" | "%clock64" | "%globaltimer"]:  # Time is counted in instructions: runs repeat.
            return field(context, Context, "instructions").get()
        case ["%warpid"]:
            return field(record, Record, "index").get() >> 5
        case ["%laneid"]:
            return lane_of(record)
        case ["%lanemask_eq" | "%lanemask_lt" | "%lanemask_le" | "%lanemask_ge" | "%lanemask_gt"]:
            own = context.code.constant("i64", 1) << lane_of(record)
            below, up_to = own - 1, own + own - 1
            return {"eq": own, "lt": below, "le": up_to, "ge": ~below, "gt": ~up_to}[name[-2:]]
    raise DeviceError(f"the PTX reads {name}, which the CPU device does not know")


def lane_of(record: Value) -> Value:
    return field(record, Record, "index").get() & (WARP - 1)
