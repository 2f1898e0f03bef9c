"""Tries a parse in a process that can be lost.

Nothing can stop libclang once it has started, and a few lines of macros, templates or nesting are enough to
overflow its stack or fill the machine's memory. So a file is first parsed in a forked copy of this process,
under limits. The copy leaves out the system headers that are not precompiled, which are most of the time.
"""

import ctypes
import faulthandler
import os
import resource
import select
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from clang import cindex

from halfconv import limits
from halfconv.diagnostics import Span
from halfconv.frontend.clang import bound

_FINE, _TOO_LARGE = b"f", b"l"
_TREE = 1  # Among the kinds of memory that clang accounts for.
_SLOWEST = 12  # A busy machine, or a header that is a pipe, makes the clock this much slower than the core.
_EXPANDS = "look for a macro or a template that multiplies, and pass libraries with -isystem, not -I"


class _Amount(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int), ("bytes", ctypes.c_ulong))


class _Usage(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("count", ctypes.c_uint), ("amounts", ctypes.POINTER(_Amount)))


def try_parsing(path: str, parse: Callable[[], Any]) -> None:
    """Raises Error if `parse` would go past a limit."""
    bound("toggleCrashRecovery", None, ctypes.c_uint)  # Loads the library once, for both processes.
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as answers:
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                child = os.fork()  # Other threads do not matter: the copy calls only libclang.
            if child == 0:
                _parse_and_exit(parse, writer)
        except OSError:  # With no process to spare, it is still better to parse than to refuse.
            return
        finally:
            os.close(writer)
        try:
            waiting = select.poll()
            waiting.register(answers)
            answer = answers.read(1) if waiting.poll(1000 * limits.PARSE_SECONDS * _SLOWEST) else None
        finally:
            ending = _end(child)
    if answer != _FINE:
        raise limits.refusal(*_explained(answer, ending), Span(path))


def _end(child: int) -> int | None:
    """The signal that it died of."""
    with suppress(ProcessLookupError, ChildProcessError):  # A caller may have told Linux to reap children.
        os.kill(child, signal.SIGKILL)
        return os.WTERMSIG(os.waitpid(child, 0)[1])
    return None


def _explained(answer: bytes | None, ending: int | None) -> tuple[str, str]:
    if answer == _TOO_LARGE:
        size = limits.MAX_TREE_BYTES // limits.MEGABYTE
        return f"its syntax tree is larger than {size} MB", _EXPANDS
    if answer is None or ending == signal.SIGXCPU:
        return f"clang takes more than {limits.PARSE_SECONDS} seconds to parse it", _EXPANDS
    if ending in (signal.SIGSEGV, signal.SIGBUS):
        return "it overflows clang's stack", "look for code that is nested thousands deep"
    return f"clang cannot parse it within {limits.PARSE_BYTES // limits.MEGABYTE} MB of memory", _EXPANDS


def _parse_and_exit(parse: Callable[[], Any], writer: int) -> NoReturn:
    answer = _FINE  # An error is for the real parse to report.
    try:
        _confine()
        usage = bound("getCXTUResourceUsage", _Usage, cindex.TranslationUnit)(parse())
        tree = sum(amount.bytes for amount in usage.amounts[: usage.count] if amount.kind == _TREE)
        answer = _TOO_LARGE if tree > limits.MAX_TREE_BYTES else _FINE
    finally:
        with suppress(OSError):
            os.write(writer, answer)
        os._exit(0)


def _confine() -> None:
    """A crash must end the process, and leave no message and no core file."""
    faulthandler.disable()
    os.environ["LIBCLANG_DISABLE_CRASH_RECOVERY"] = "1"
    bound("toggleCrashRecovery", None, ctypes.c_uint)(0)
    signal.signal(signal.SIGXCPU, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_CPU, limits.PARSE_SECONDS)
    with suppress(OSError):
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        _lower(resource.RLIMIT_DATA, data_pages * resource.getpagesize() + limits.PARSE_BYTES)


def _lower(kind: int, value: int) -> None:
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if soft == resource.RLIM_INFINITY else min(value, soft), hard))
