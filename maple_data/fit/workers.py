"""Runs rendering jobs in other processes, so that a page that crashes or hangs costs one job."""

import faulthandler
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import cv2
import pymupdf

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    """Why a job gave no result."""

    reason: str


def run_jobs(jobs: Sequence[Callable[[], T]], workers: int, timeout: float) -> Iterator[T | Failure]:
    """The result of each picklable job, in order. A job may take `timeout` seconds."""
    done = 0
    while done < len(jobs):
        with suppress(BrokenProcessPool):
            for result in _until_a_crash(jobs[done:], workers, timeout):
                done += 1
                yield result
            return
        # A dead worker fails every job in flight. Only a run alone shows which was to blame.
        try:
            (result,) = _until_a_crash(jobs[done : done + 1], 1, timeout)
        except BrokenProcessPool:
            result = Failure(f"The renderer crashed, or took more than {timeout:g} s.")
        done += 1
        yield result


def _until_a_crash(jobs: Sequence[Callable[[], T]], workers: int, timeout: float) -> Iterator[T | Failure]:
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, initializer=_start_worker)
    try:
        running: deque[Future[T | Failure]] = deque()
        for job in jobs:
            running.append(pool.submit(_guarded, job, timeout))
            if len(running) > 16 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    cv2.setNumThreads(1)
    pymupdf.TOOLS.mupdf_display_errors(False)


def _guarded(job: Callable[[], T], timeout: float) -> T | Failure:
    # MuPDF never yields to Python's signal handlers. This watchdog is a C thread.
    with open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(timeout, exit=True, file=nowhere)
        try:
            return job()
        except Exception as error:  # MuPDF's errors share no narrower base class.
            return Failure(str(error) or type(error).__name__)
        finally:
            faulthandler.cancel_dump_traceback_later()
            pymupdf.TOOLS.store_shrink(100)
