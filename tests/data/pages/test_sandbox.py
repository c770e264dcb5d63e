import contextlib
import os
import signal
import threading
import time

import pymupdf
import pytest

from maple_data.pages.document import open_pdf
from maple_data.pages.outcome import PageOptions, PdfError
from maple_data.pages.sandbox import Sandbox
from tests import pdfs
from tests.programs import descendants, wait_for

OPTIONS = PageOptions(max_tiles=4, cell=16, images=False, max_image_pixels=1e9)
BOOK = pdfs.pdf_bytes(*(f"page {n}" for n in range(8)))


def outcomes(path, seconds=60, memory_mb=2000):
    found = []
    with contextlib.closing(Sandbox(4, seconds, memory_mb)) as sandbox:
        for number in range(sandbox.count_pages(str(path), "id")):
            try:
                found.append(sandbox.render(str(path), "id", number, OPTIONS)[1].text)
            except PdfError as error:
                assert error.detail.encode()
                found.append(error.reason)
    return found


@pytest.mark.parametrize(
    ("page", "limits", "expected"),
    [
        (pdfs.hangs, {"seconds": 2}, "timeout"),
        (pdfs.eats_memory, {"memory_mb": 250}, "memory"),
        (pdfs.huge_image, {}, "too_many_pixels"),
        (pdfs.broken_stream, {}, "damaged"),
        (pdfs.missing_stream, {}, "damaged"),
        (pdfs.missing_object, {}, "damaged"),
        (None, {}, ""),
    ],
)
def test_a_bad_page_costs_only_itself(tmp_path, page, limits, expected):
    path = pdfs.write_pdf(tmp_path / "a.pdf", "before", page, "after")
    assert outcomes(path, **limits) == ["before", expected, "after"]


def test_a_page_that_keeps_crashing_fails_and_a_single_death_costs_nothing(tmp_path):
    path = str(pdfs.write_pdf(tmp_path / "a.pdf", "fine", pdfs.hangs))
    others = set(descendants(os.getpid(), "pages.serve"))

    def renderer():
        return wait_for(lambda: set(descendants(os.getpid(), "pages.serve")) - others).pop()

    def crash_three_times():
        for _ in range(3):
            process = renderer()
            wait_for(lambda process=process: any(file.path == path for file in process.open_files()))
            time.sleep(0.2)
            process.send_signal(signal.SIGSEGV)
            others.add(process)

    with contextlib.closing(Sandbox(4, 120, 2000)) as sandbox:
        sandbox.count_pages(path, "id")
        renderer().kill()
        assert sandbox.render(path, "id", 0, OPTIONS)[1].text == "fine"
        threading.Thread(target=crash_three_times, daemon=True).start()
        with pytest.raises(PdfError, match="SIGSEGV") as error:
            sandbox.render(path, "id", 1, OPTIONS)
        assert error.value.reason == "crash"
        assert sandbox.render(path, "id", 0, OPTIONS)[1].text == "fine"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html><body>404</body></html>", "not_pdf"),
        (pymupdf.open(stream=BOOK)[0].get_pixmap().tobytes("png"), "not_pdf"),
        (BOOK[: len(BOOK) // 2], "truncated"),
        (BOOK[:12], "truncated"),
        (b"%PDF-1.7\nnothing here\n%%EOF", "damaged"),
        (pdfs.pdf_bytes("secret", **pdfs.locked("right")), "password"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_unreadable_file_has_its_own_reason(tmp_path, data, reason):
    (tmp_path / "a.pdf").write_bytes(data)
    with pytest.raises(PdfError) as error:
        open_pdf(tmp_path / "a.pdf", ["wrong"])
    assert error.value.reason == reason


@pytest.mark.parametrize("data", [BOOK + b"<p>no object" * 5000, b"junk\n" + BOOK, BOOK[:-6]], ids=range(3))
def test_sloppy_but_whole_files_open(tmp_path, data):
    (tmp_path / "a.pdf").write_bytes(data)
    assert outcomes(tmp_path / "a.pdf") == [f"page {n}" for n in range(8)]
