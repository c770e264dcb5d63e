import csv
import json
import os
import shutil
from collections import Counter

import pytest

from maple_core.errors import UsageError
from maple_data import open_dataset
from maple_data.build import BuildConfig, estimate
from maple_data.build.metadata import read_metadata
from tests import pdfs
from tests.pages import drops, ledger, texts

QUESTION = (
    "A farmer plants 17 rows of 23 cabbages and sells a third of them at the market. How many are left?"
)


def test_every_drop_has_a_ledger_row_with_its_reason(run, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    kept = "A page that holds a sentence or two. " * 3

    def drawing(page):
        page.draw_circle((150, 200), 100)

    pdfs.write_pdf(source / "a.pdf", kept, None, ".", "word " * 200, kept, f"Exercise 4. {QUESTION}", drawing)
    shutil.copy(source / "a.pdf", source / "b.pdf")
    (tmp_path / "exam.jsonl").write_text(json.dumps({"question": QUESTION}))
    (tmp_path / "about.csv").write_text("source;licence;url\na.pdf; CC0;https://example.org/a\n")
    options = {"min_tokens": 20, "max_tokens": 1500, "metadata": tmp_path / "about.csv"}
    summary = run(decontaminate=[tmp_path / "exam.jsonl"], **options).summary
    reasons = ["blank", "too_few_tokens", "too_many_tokens", "duplicate_page", "contaminated"]
    expected = {("a.pdf", n): reason for n, reason in enumerate(reasons, 1)}
    assert drops(out) == expected | {("b.pdf", n): "duplicate_file" for n in range(7)}
    assert [summary[key] for key in ("pages", "written", "filtered", "unchecked")] == [14, 2, 12, 1]

    # A later build checks the same questions, and keeps the metadata, without being told.
    (tmp_path / "exam.jsonl").unlink()
    pdfs.write_pdf(source / "c.pdf", f"Homework: {QUESTION}")
    run()
    assert [row["detail"] for row in ledger(out) if row["source"] == "c.pdf"] == ["exam.jsonl:1"]
    assert open_dataset(out)[0].metadata == {"licence": "CC0", "url": "https://example.org/a"}


def test_bad_files_and_pages_cost_only_themselves_and_can_be_retried(run, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    pdfs.write_pdf(source / os.fsdecode(b"caf\xe9 [1].pdf"), "odd name", pdfs.hangs, pdfs.broken_stream)
    pdfs.write_pdf(source / "locked.pdf", "secret", **pdfs.locked("sesame"))
    pdfs.write_book(source / "long.pdf", 5)
    (source / "empty.pdf").touch()
    with (source / "huge.pdf").open("wb") as file:
        file.truncate(5 * 10**9)
    report = run(page_timeout=3, max_file_pages=4)
    assert {file["source"]: file["reason"] for file in report.summary["failed_files"]} == {
        "locked.pdf": "password",
        "long.pdf": "too_many_pages",
        "empty.pdf": "empty",
        "huge.pdf": "too_large",
    }
    assert report.summary["reasons"] == {"timeout": 1, "damaged": 1}
    assert texts(out) == [("caf\\xe9 [1].pdf", "odd name")]
    assert run(password="sesame").new_pages == 0

    retried = run(password="sesame", retry_failed=True, page_timeout=3)
    assert retried.new_pages == 2 + 1 + 5
    assert [retried.summary[key] for key in ("pages", "written", "failed")] == [9, 7, 2]
    assert not any(b"sesame" in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_real_files_of_every_form_are_accounted_for_and_estimated(run, tmp_path, test_data):
    with (test_data / "formats/expected.tsv").open() as file:
        expected = {row["file"]: int(row["pages"]) for row in csv.DictReader(file, delimiter="\t")}
    options = {"pdfs": test_data / "formats", "password": "openpassword"}
    guess = estimate(BuildConfig(out=tmp_path / "out", **options))
    assert not (tmp_path / "out").exists()
    summary = run(**options).summary
    assert Counter(row["source"] for row in ledger(tmp_path / "out")) == expected
    assert (summary["reasons"], summary["failed_files"]) == ({"duplicate_page": 10}, [])
    assert guess.pages == summary["pages"]
    assert (guess.tokens, guess.bytes) == pytest.approx((summary["tokens"], summary["bytes"]), rel=0.05)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,x\na.pdf,1", "names no file"),
        ("path,text\na.pdf,1", "own column"),
        ("file,x\na,1\na,2", "line 3"),
        ("file,x\n", "no rows"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_metadata(str(tmp_path / "m.csv"))
