"""Runs steps so that no exception, hang or crash in one costs the others."""

import faulthandler
import multiprocessing
import signal
import time
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache

from steps import Context, Failure, Record, Step

from halfconv.devices.select import open_device

GRACE_SECONDS = 10


class OutOfTime(BaseException):
    """Not an Exception, so that nothing below takes it for a fault of its own and carries on."""


class Runner:
    """Keeps one process for the steps, and replaces it if it dies."""

    def __init__(self, device: str, l2_bytes: int) -> None:
        self._settings = device, l2_bytes
        self._pool = _new_pool()

    def architecture(self) -> str | None:
        """Raises DeviceError if the device cannot be opened."""
        return self._pool.submit(_architecture, self._settings).result()

    def run(self, step: Step, kernel: str | None, seconds_left: float) -> Record:
        start, limit = time.monotonic(), min(step.limit_seconds, seconds_left)
        record: Record = {"status": "not run", "reason": "the suite ran out of time"}
        if limit > 0:
            try:
                record = self._pool.submit(_watched_attempt, step, self._settings, kernel, limit).result()
            except BrokenExecutor:
                record = {"status": "failed", "reason": "crashed or hung in native code; see stderr"}
                self._pool = _new_pool()
        return {"step": step.name, "kernel": kernel, **record, "seconds": time.monotonic() - start}

    def close(self) -> None:
        self._pool.shutdown()


def attempt(step: Step, context: Context, kernel: str | None) -> Record:
    record: Record = {"status": "failed", "reason": None}
    try:
        step.run(context, record, *([kernel] if kernel else []))
        record["status"] = "passed"
    except OutOfTime:
        record["reason"] = "stopped at its time limit"
    except Failure as failure:
        record["reason"] = str(failure)
    except Exception as error:
        record.update(reason=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
    return record


def _new_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), faulthandler.enable)


@cache
def _context(device: str, l2_bytes: int) -> Context:
    return Context(open_device(device), l2_bytes)


def _architecture(settings: tuple[str, int]) -> str | None:
    return _context(*settings).device.arch


def _interrupt(*_: object) -> None:
    raise OutOfTime


def _watched_attempt(step: Step, settings: tuple[str, int], kernel: str | None, limit: float) -> Record:
    # Python handles the alarm only between its own instructions, so native code needs the watchdog.
    faulthandler.dump_traceback_later(limit + GRACE_SECONDS, exit=True)
    signal.signal(signal.SIGALRM, _interrupt)
    try:
        context = _context(*settings)
        signal.setitimer(signal.ITIMER_REAL, limit)
        return attempt(step, context, kernel)
    except (Exception, OutOfTime) as error:
        return {"status": "failed", "reason": repr(error)}
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()
