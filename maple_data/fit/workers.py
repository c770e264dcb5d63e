"""Runs rendering jobs in child processes, so that a page that crashes or hangs fails only its own job."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import cv2
import pymupdf

from maple_core.children import ChildError, Limits, PythonChild, child_pool
from maple_data.pages.outcome import PdfError

T = TypeVar("T")


def run_jobs(jobs: Sequence[Callable[[], T]], workers: int, timeout: float) -> Iterator[T | PdfError]:
    """The result or error of each picklable job, in order. A job may take `timeout` seconds."""
    children = [PythonChild(f"{__name__}:_start_child", limits=Limits(timeout)) for _ in range(workers)]
    with child_pool(children) as submit:
        for future in [submit(job) for job in jobs]:
            try:
                yield future.result()
            except ChildError as error:
                yield PdfError(error.reason, f"The renderer {error}.")


def _start_child() -> Callable[[Callable[[], Any]], Any]:
    cv2.setNumThreads(1)
    pymupdf.TOOLS.mupdf_display_errors(False)
    return _run_job


def _run_job(job: Callable[[], T]) -> T | PdfError:
    try:
        return job()
    except Exception as error:  # MuPDF's errors share no narrower base class.
        return PdfError("damaged", str(error) or type(error).__name__)
    finally:
        pymupdf.TOOLS.store_shrink(100)
