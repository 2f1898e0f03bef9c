"""What, besides its buffers, ties the launches of a kernel to the original."""

from halfconv.frontend.clang import Place
from halfconv.frontend.text import decode, identifiers
from halfconv.host.cells import Reason
from halfconv.host.facts import Facts
from halfconv.ir import nodes as ir
from halfconv.ir.traverse import find
from halfconv.ir.types import Pointer


def why_original(facts: Facts, key: str, kernel: ir.Function) -> Reason | None:
    if key in facts.unchangeable:
        return facts.unchangeable[key]
    if facts.tuned_by_pointer and key in facts.pointed_to:
        return Reason(
            "the program may set attributes of the original through a pointer", facts.tuned_by_pointer
        )
    if key in facts.resident and _may_wait(kernel):
        text = "its blocks may wait for one another, and the program counts how many of the original's fit"
        return Reason(text, facts.resident[key])
    words = facts.words

    def names_it(call: Place) -> bool:
        statement = words.texts[call.file].code[call.start : call.start + 400].partition(b";")[0]
        return kernel.name.rpartition("::")[2] in identifiers(decode(statement))

    if use := words.unseen("cudaFuncSetAttribute", names_it):
        return Reason("the program sets attributes of the original in code that is skipped", words.span(use))
    return None


def _may_wait(kernel: ir.Function) -> bool:
    """Whether it has a loop that could spin on what another block writes."""
    loops = tuple(find(kernel.body, ir.Loop))
    is_volatile = any(isinstance(buffer.type, Pointer) and buffer.type.volatile for buffer in kernel.buffers)
    return bool(loops) and (
        is_volatile
        or any(read.symbol.volatile and read.symbol.space == "module" for read in find(loops, ir.Read))
        or any(isinstance(cast.type, Pointer) and cast.type.volatile for cast in find(loops, ir.Convert))
        or any(atomic.symbol for atomic in find(loops, ir.Atomic))
        or any(map(ir.has_effects, find(loops, ir.Foreign)))
    )
