"""A PTX module cut into its functions and variables, so that only those in use are ever parsed."""

import re
from collections.abc import Iterator

from halfconv.devices.interface import DeviceError
from halfconv.devices.ptx_syntax import Function, Variable, parse_function, parse_variables

_NOISE = re.compile(
    r"//[^\n]*|/\*.*?\*/|\.pragma\s[^;]*;|\.(?:version|target|address_size|file|loc)\s[^\n]*", re.DOTALL
)
_END_OF_HEAD = re.compile(r"[{;=]")
_BRACE = re.compile(r"[{}]")
_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\([^)]*\))?\s*([\w$%]+)")
_IDENTIFIER = re.compile(r"(?<![\w$%.])[A-Za-z_$%][\w$]*")


class PtxModule:
    def __init__(self, ptx: str) -> None:
        self.entries: set[str] = set()
        self.functions: dict[str, str] = {}  # The text of each one that has a body, entries included.
        self.variables: dict[str, str] = {}
        self._signatures: dict[str, Function] = {}
        self._parsed_variables: dict[str, Variable] = {}
        for head, text in _items(_NOISE.sub("", ptx)):
            if found := _FUNCTION.search(head):
                if text.endswith("}"):
                    self.functions[found[2]] = text
                    if found[1] == "entry":
                        self.entries.add(found[2])
            elif ".section" not in head and ".alias" not in head:
                self.variables.update(dict.fromkeys(_IDENTIFIER.findall(head), text))

    def signature(self, entry: str) -> Function:
        """The entry without its body."""
        if entry not in self.entries:
            raise DeviceError(f"the PTX has no entry called {entry}")
        if entry not in self._signatures:
            self._signatures[entry] = parse_function(self.functions[entry].partition("{")[0] + "{}")
        return self._signatures[entry]

    def variable(self, name: str) -> Variable:
        if name not in self.variables:
            raise DeviceError(f"the PTX has no variable called {name}")
        if name not in self._parsed_variables:
            declared = parse_variables(self.variables[name])
            self._parsed_variables.update({variable.name: variable for variable in declared})
        return self._parsed_variables[name]

    def has_device_variables(self) -> bool:
        return any(".shared" not in text for text in self.variables.values())

    def text_used_by(self, entry: str) -> str:
        """The entry with every function and variable it can reach: all that its translation depends on."""
        texts = {entry: self.functions[entry]}
        pending = [entry]
        while pending:
            for name in set(_IDENTIFIER.findall(texts[pending.pop()])) - texts.keys():
                if text := self.functions.get(name) or self.variables.get(name):
                    texts[name] = text
                    pending.append(name)
        return "\n".join([entry, *(texts[name] for name in sorted(texts))])


def _items(text: str) -> Iterator[tuple[str, str]]:
    """Each top-level item: its text up to any body or initialiser, and all of its text."""
    start = 0
    while found := _END_OF_HEAD.search(text, start):
        end = _closing_brace(text, found.start()) if found[0] == "{" else text.find(";", found.start())
        if end < 0:
            raise DeviceError("the PTX ends in the middle of a function or variable")
        yield text[start : found.start()], text[start : end + 1].strip()
        start = end + 1


def _closing_brace(text: str, opening: int) -> int:
    depth = 0
    for brace in _BRACE.finditer(text, opening):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return -1
