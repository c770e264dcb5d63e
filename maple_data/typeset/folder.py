"""The output folder. Its SQLite journal lets a run resume, and keeps per-document records out of memory."""

import contextlib
import hashlib
import json
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from maple_core.atomic import atomic_file, write_atomically
from maple_core.errors import MapleError, UsageError
from maple_data.typeset.report import DocumentResult, Report
from maple_data.typeset.sources import SourceDocument

FORMAT_VERSION = 1
_JOURNAL = ".journal.sqlite"
_OWN_PDF = re.compile(r".*-[0-9a-f]{16}\.pdf(\.partial)?")
_SCHEMA = f"""
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE IF NOT EXISTS done (key TEXT PRIMARY KEY, pdf TEXT, size INTEGER, outcome TEXT);
    CREATE INDEX IF NOT EXISTS done_by_size ON done (size);
    CREATE TEMP TABLE live (text_hash BLOB PRIMARY KEY, pdf TEXT UNIQUE, source TEXT);
"""


class OutputFolder:
    """Records each document's result, in input order. Get one from `open_folder`."""

    def __init__(self, report: Report, journal: sqlite3.Connection, text: IO[str], ledger: IO[str]) -> None:
        self.report, self._journal, self._text, self._ledger = report, journal, text, ledger

    def finished(self, key: str) -> tuple[DocumentResult, str] | None:
        """An earlier run's result for the same source and the name of its PDF, if that is still intact."""
        row = self._journal.execute("SELECT pdf, size, outcome FROM done WHERE key = ?", (key,)).fetchone()
        with contextlib.suppress(FileNotFoundError):
            if row and (self.report.pdfs / row[0]).stat().st_size == row[1]:
                return DocumentResult(**json.loads(row[2])), row[0]
        return None

    def store(self, key: str, document: SourceDocument, result: DocumentResult, pdf: bytes) -> str:
        """Write a new PDF, and return its name within the folder of PDFs."""
        if earlier := self.finished(key):  # The same source was in flight twice.
            return earlier[1]
        stem = re.sub(r"[^\w-]+", "_", PurePosixPath(document.path).name.split(".")[0])[:40]
        row = (len(pdf), json.dumps(vars(result)))
        same = self._journal.execute("SELECT pdf FROM done WHERE size = ? AND outcome = ?", row)
        # An upgrade changes every key. An unchanged PDF keeps its name, which datasets refer to.
        for (name,) in same.fetchall():
            path = self.report.pdfs / name
            if path.name.startswith(f"{stem}-") and path.exists() and path.read_bytes() == pdf:
                break
        else:
            name = f"{key[:2]}/{stem}-{key[:16]}.pdf"  # Subfolders keep each listing short.
            write_atomically(self.report.pdfs / name, pdf)
        self._journal.execute("INSERT OR REPLACE INTO done VALUES (?, ?, ?, ?)", (key, name, *row))
        return name

    def add(self, document: SourceDocument, result: DocumentResult, pdf: str | None) -> None:
        """Record a document. A duplicate is left out of the text, as the build would drop its pages."""
        status, reason = "failed", result.reason
        if pdf is not None:
            digest = hashlib.sha256(result.text.encode()).digest()
            same = self._journal.execute("SELECT source FROM live WHERE text_hash = ?", (digest,))
            if first := same.fetchone():
                if not self._is_live(pdf):
                    (self.report.pdfs / pdf).unlink(missing_ok=True)
                status, reason, pdf = "duplicate", f"the same text as {json.loads(first[0])}", None
            else:
                status = "written"
                self._journal.execute(
                    "INSERT INTO live VALUES (?, ?, ?)", (digest, pdf, json.dumps(document.source))
                )
                _write(self._text, text=result.text, pdf=pdf, source=document.source, pages=result.pages)
        self.report.count(document.source, status, result)
        _write(
            self._ledger,
            source=document.source,
            status=status,
            reason=reason,
            pdf=pdf,
            pages=result.pages if pdf else 0,
            kept=round(result.kept_characters / result.characters, 4) if result.characters else None,
            losses=result.losses,
            examples=result.examples,
        )

    def _is_live(self, pdf: str) -> bool:
        return bool(self._journal.execute("SELECT 1 FROM live WHERE pdf = ?", (pdf,)).fetchone())

    def remove_unused(self) -> None:
        """Delete the PDFs that text.jsonl no longer names."""
        for path in self.report.pdfs.glob("??/*"):
            name = path.relative_to(self.report.pdfs).as_posix()
            if not self._is_live(name) and _OWN_PDF.fullmatch(name):
                path.unlink()
                self.report.removed += name.endswith(".pdf")
        self._journal.execute("DELETE FROM done WHERE pdf NOT IN (SELECT pdf FROM live)")


def _write(stream: IO[str], **row: Any) -> None:
    stream.write(json.dumps(row, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def open_folder(out: Path) -> Iterator[OutputFolder]:
    """Lock `out`. text.jsonl is deleted first and written last, so it always matches the PDFs."""
    if out.exists() and not (out / _JOURNAL).exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} holds something that typeset did not write. Choose a new or empty --out.")
    out.mkdir(parents=True, exist_ok=True)
    report = Report(out / "pdfs", out / "text.jsonl", out / "ledger.jsonl")
    outputs = [report.text, out / "report.json", report.ledger]
    try:
        with contextlib.closing(sqlite3.connect(out / _JOURNAL, timeout=0, isolation_level=None)) as journal:
            # The lock lasts until the process ends, however it ends.
            journal.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; BEGIN EXCLUSIVE; COMMIT"
            )
            if journal.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise MapleError(f"A newer release wrote {out}. Upgrade, or choose another --out.")
            journal.executescript(_SCHEMA)
            report.pdfs.mkdir(exist_ok=True)
            for path in outputs:
                path.unlink(missing_ok=True)
            with contextlib.ExitStack() as stack:
                partials = [stack.enter_context(atomic_file(path)) for path in outputs]
                # A file name's undecodable bytes become JSON escapes.
                text, summary, ledger = (
                    stack.enter_context(path.open("w", encoding="utf-8", errors="backslashreplace"))
                    for path in partials
                )
                folder = OutputFolder(report, journal, text, ledger)
                yield folder
                folder.remove_unused()
                json.dump({"format_version": FORMAT_VERSION} | report.as_dict(), summary, indent=2)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise MapleError(
                f"Another typeset is writing to {out}. Wait for it, or choose another --out."
            ) from None
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
            raise MapleError("The disk is full. Free some space and run the same command again.") from None
        raise MapleError(f"{out / _JOURNAL} cannot be used ({error}). Delete {out} and run again.") from None
