"""Runs one command, and ends everything that it started. A script of its own, so that it starts quickly.

Orphans are given to this process, so not even a daemon gets away. It reads the command from a socket and
answers how that ended. Once the other end is closed, by request or by the caller's death, all is killed.
"""

import ctypes
import marshal
import os
import resource
import select
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36


def keep(channel: int) -> None:
    os.set_inheritable(channel, False)
    with open(channel, "rb", closefd=False) as stream:
        command, environment, folder = marshal.load(stream)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, the command does not inherit this.
    started = time.monotonic()
    try:
        if folder is not None:
            os.chdir(folder)
        child = os.posix_spawnp(command[0], command, environment, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    except OSError as error:
        os.write(channel, marshal.dumps(str(error)))
        return
    status = None
    while status is None and channel not in select.select([channel, woken], [], [])[0]:
        os.read(woken, 4096)
        while status is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(ended[1]) if ended[0] == child else None
    seconds = time.monotonic() - started
    _end_descendants()
    os.write(channel, marshal.dumps((status, seconds)))


def _end_descendants() -> None:
    try:
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child in _children():
                    os.kill(child, signal.SIGKILL)
                time.sleep(0.002)
    except ChildProcessError:
        return


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as stream:
                if int(stream.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    children.append(int(name))
        except (OSError, IndexError):  # It has just ended.
            continue
    return children


if __name__ == "__main__":
    try:
        keep(int(sys.argv[1]))
    except (BrokenPipeError, ConnectionResetError, EOFError):  # The caller has gone.
        sys.exit(1)
