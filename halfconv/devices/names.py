"""Kernels' names as tools print them."""


def short_name(demangled: str) -> str:
    """`ns::scale<2>` for `void ns::scale<2>(float*)`."""
    name = demangled.replace("(anonymous namespace)::", "").removeprefix("void ")
    depth = 0
    for index in reversed(range(len(name) if name.endswith(")") else 0)):
        depth += {")": 1, "(": -1}.get(name[index], 0)
        if depth == 0:
            return name[:index]
    return name
