"""Joins the PTX modules of a program that was built with -rdc."""

import re
from collections.abc import Sequence

from halfconv.devices.ptx_module import PtxModule

_SHARED_LINKAGE = re.compile(r"\s*\.(visible|weak|common|extern)\b")
_EXTERNAL_VARIABLE = re.compile(r"^\.extern\s+\.(?:global|const)\b[^;]*;", re.MULTILINE)


def linked(modules: Sequence[str]) -> str:
    """Names that are private to a module, such as those of its strings, are made to differ."""
    if len(modules) == 1:
        return modules[0]
    texts: list[str] = []
    taken: set[str] = set()
    for index, text in enumerate(modules):
        module = PtxModule(text)
        items = module.functions | module.variables
        clashes = {name for name in items.keys() & taken if not _SHARED_LINKAGE.match(items[name])}
        taken |= items.keys()
        texts.append(_renamed(_EXTERNAL_VARIABLE.sub("", text), clashes - module.entries, f"$module{index}"))
    return "\n".join(texts)


def _renamed(text: str, names: set[str], suffix: str) -> str:
    return re.sub(r"(?<![\w$%.])[\w$]+", lambda word: word[0] + suffix * (word[0] in names), text)
