"""Refuses code that is too large or too deeply nested, before much time goes into it."""

from halfconv import limits
from halfconv.diagnostics import Span, Unsupported
from halfconv.frontend.clang import Cursor
from halfconv.ir.inline import size_of
from halfconv.ir.nodes import Function

_NESTING = ("IF_STMT", "FOR_STMT", "CXX_FOR_RANGE_STMT", "WHILE_STMT", "DO_STMT", "SWITCH_STMT")


def check_extent(definition: Cursor, callers: int) -> None:
    """`callers` is the length of the chain of calls that led to it."""

    def too(reason: str, where: Cursor = definition) -> Unsupported:
        return Unsupported(reason, where.span, limits.NAME)

    if callers > limits.MAX_CALL_DEPTH:
        raise too(f"calls are nested more than {limits.MAX_CALL_DEPTH} deep")
    pending, nodes = [(definition, 0)], 0
    while pending:
        cursor, depth = pending.pop()
        nodes += len(cursor.children)
        if nodes > limits.MAX_FUNCTION_NODES:
            raise too(f"{definition.name} has more than {limits.MAX_FUNCTION_NODES:,} nodes; split it up")
        if depth > limits.MAX_NESTING:
            raise too(f"statements are nested more than {limits.MAX_NESTING} deep", cursor)
        is_scope = cursor.kind == "COMPOUND_STMT"
        pending += (
            (child, depth + (child.kind in _NESTING or (is_scope and child.kind == cursor.kind)))
            for child in cursor.children
        )


def check_expanded_size(kernel: Function) -> Function:
    """NVIDIA's compiler inlines the calls that halfconv leaves."""
    if size_of(kernel) > limits.MAX_EXPANDED_SIZE:
        reason = f"with its calls inlined it has more than {limits.MAX_EXPANDED_SIZE:,} nodes"
        raise Unsupported(reason, kernel.span, limits.NAME)
    return kernel


def check_kernel_count(path: str, count: int) -> None:
    if count > limits.MAX_KERNELS:
        cause = f"it has {count:,} kernels and instantiations, and halfconv takes {limits.MAX_KERNELS}"
        raise limits.refusal(cause, "split it up", Span(path))


def has_too_many_structs(struct: Cursor) -> bool:
    """Thirty structs that each hold two of the last make a billion."""
    found = [struct]
    for outer in found:
        found += filter(None, (field.struct for field in outer.children if field.kind == "FIELD_DECL"))
        if len(found) > limits.MAX_STRUCTS:
            return True
    return False
