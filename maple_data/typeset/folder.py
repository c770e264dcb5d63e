"""The output folder. Its journal lets a run resume, and keeps what grows with the corpus out of memory."""

import contextlib
import hashlib
import json
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from maple_core.errors import MapleError, UsageError
from maple_data.typeset.report import Outcome, Report
from maple_data.typeset.sources import Document

FORMAT_VERSION = 1
_JOURNAL = ".journal.sqlite"
_OWN_PDF = re.compile(r".*-[0-9a-f]{16}\.pdf(\.partial)?")
_SCHEMA = f"""
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE IF NOT EXISTS done (key TEXT PRIMARY KEY, pdf TEXT, size INTEGER, outcome TEXT);
    CREATE TEMP TABLE live (text_hash BLOB PRIMARY KEY, pdf TEXT UNIQUE, source TEXT);
"""


class Folder:
    """Takes documents in their order. Use `open_folder`."""

    def __init__(self, report: Report, journal: sqlite3.Connection, text: IO[str], ledger: IO[str]) -> None:
        self.report, self._journal, self._text, self._ledger = report, journal, text, ledger

    def finished(self, key: str) -> tuple[Outcome, str] | None:
        """What an earlier run made of the same source, and its PDF, if that is still there and whole."""
        row = self._journal.execute("SELECT pdf, size, outcome FROM done WHERE key = ?", (key,)).fetchone()
        with contextlib.suppress(FileNotFoundError):
            if row and (self.report.pdfs / row[0]).stat().st_size == row[1]:
                return Outcome(**json.loads(row[2])), row[0]
        return None

    def store(self, key: str, document: Document, outcome: Outcome, pdf: bytes) -> str:
        """Write a new PDF, and return its name within the folder of PDFs."""
        if earlier := self.finished(key):  # The same source was in flight twice.
            return earlier[1]
        stem = re.sub(r"[^\w-]+", "_", PurePosixPath(document.path).name.split(".")[0])[:40]
        name = f"{key[:2]}/{stem}-{key[:16]}.pdf"  # Subfolders keep each listing short.
        path = self.report.pdfs / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.partial")
        partial.write_bytes(pdf)
        partial.replace(path)
        row = (key, name, len(pdf), json.dumps(vars(outcome)))
        self._journal.execute("INSERT OR REPLACE INTO done VALUES (?, ?, ?, ?)", row)
        return name

    def add(self, document: Document, outcome: Outcome, pdf: str | None) -> None:
        """A repeated text is left out: the build drops repeated pages, so only the text would repeat."""
        status, reason = "failed", outcome.reason
        if pdf is not None:
            digest = hashlib.sha256(outcome.text.encode()).digest()
            if first := self._journal.execute(
                "SELECT source FROM live WHERE text_hash = ?", (digest,)
            ).fetchone():
                if not self._is_live(pdf):
                    (self.report.pdfs / pdf).unlink(missing_ok=True)
                status, reason, pdf = "duplicate", f"the same text as {json.loads(first[0])}", None
            else:
                status = "written"
                self._journal.execute(
                    "INSERT INTO live VALUES (?, ?, ?)", (digest, pdf, json.dumps(document.source))
                )
                _write(self._text, text=outcome.text, pdf=pdf, source=document.source, pages=outcome.pages)
        self.report.count(document.source, status, outcome)
        _write(
            self._ledger,
            source=document.source,
            status=status,
            reason=reason,
            pdf=pdf,
            pages=outcome.pages if pdf else 0,
            kept=round(outcome.kept_characters / outcome.characters, 4) if outcome.characters else None,
            losses=outcome.losses,
            examples=outcome.examples,
        )

    def _is_live(self, pdf: str) -> bool:
        return bool(self._journal.execute("SELECT 1 FROM live WHERE pdf = ?", (pdf,)).fetchone())

    def sweep(self) -> None:
        """Delete the PDFs that the text no longer names."""
        for path in self.report.pdfs.glob("??/*"):
            name = path.relative_to(self.report.pdfs).as_posix()
            if not self._is_live(name) and _OWN_PDF.fullmatch(name):
                path.unlink()
                self.report.removed += name.endswith(".pdf")
        self._journal.execute("DELETE FROM done WHERE pdf NOT IN (SELECT pdf FROM live)")


def _write(stream: IO[str], **row: Any) -> None:
    stream.write(json.dumps(row, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def open_folder(out: Path) -> Iterator[Folder]:
    """text.jsonl exists only while it matches the PDFs: it goes first and comes back last."""
    if out.exists() and not (out / _JOURNAL).exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} holds something that typeset did not write. Choose a new or empty --out.")
    out.mkdir(parents=True, exist_ok=True)
    report = Report(out / "pdfs", out / "text.jsonl", out / "ledger.jsonl")
    outputs = [report.ledger, out / "report.json", report.text]
    partials = [path.with_name(f".{path.name}.partial") for path in outputs]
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
            for path in reversed(outputs):
                path.unlink(missing_ok=True)
            with (
                _create(partials[0]) as ledger,
                _create(partials[1]) as summary,
                _create(partials[2]) as text,
            ):
                folder = Folder(report, journal, text, ledger)
                yield folder
                folder.sweep()
                json.dump({"format_version": FORMAT_VERSION} | report.as_dict(), summary, indent=2)
            for partial, path in zip(partials, outputs, strict=True):
                os.replace(partial, path)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise MapleError(
                f"Another typeset is writing to {out}. Wait for it, or choose another --out."
            ) from None
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
            raise MapleError("The disk is full. Free some space and run the same command again.") from None
        raise MapleError(f"{out / _JOURNAL} cannot be used ({error}). Delete {out} and run again.") from None


def _create(path: Path) -> IO[str]:
    # A file name's undecodable bytes become JSON escapes.
    return path.open("w", encoding="utf-8", errors="backslashreplace")
