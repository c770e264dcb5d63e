"""The result of typesetting one document, and the totals of a run."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_MAX_LISTED_FAILURES = 100


@dataclass(frozen=True)
class DocumentResult:
    text: str = ""
    pages: int = 0
    reason: str | None = None
    """Why the document failed, if it did."""
    characters: int = 0
    kept_characters: int = 0
    losses: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Report:
    """What `typeset` returns. `documents` = `written` + `duplicates` + `failed`."""

    pdfs: Path
    """The folder to give to `maple-data build --pdfs`."""
    text: Path
    """The same documents as JSONL."""
    ledger: Path
    """A JSONL file with each document's status and losses."""
    documents: int = 0
    written: int = 0
    duplicates: int = 0
    failed: int = 0
    complete: int = 0
    """Written documents with no loss of any kind."""
    reused: int = 0
    """Documents that an earlier run had typeset."""
    removed: int = 0
    """PDFs of an earlier run whose documents are no longer in the inputs."""
    pages: int = 0
    characters: int = 0
    kept_characters: int = 0
    losses: Counter[str] = field(default_factory=Counter)
    """What was left out, counted by kind: formulas, diagrams, images and so on."""
    failures: list[dict[str, str]] = field(default_factory=list)
    """The first 100, as `{source, reason}`. The ledger has them all."""

    @property
    def kept(self) -> float:
        """The share of the sources' letters and digits that reached both outputs, duplicates excluded."""
        return self.kept_characters / self.characters if self.characters else float(self.written > 0)

    def count(self, source: str, status: str, result: DocumentResult) -> None:
        self.documents += 1
        if status == "duplicate":
            self.duplicates += 1
            return
        self.characters += result.characters
        self.kept_characters += result.kept_characters
        self.losses.update(result.losses)
        if result.reason is None:
            self.written += 1
            self.complete += not result.losses
            self.pages += result.pages
        else:
            self.failed += 1
            if len(self.failures) < _MAX_LISTED_FAILURES:
                self.failures.append({"source": source, "reason": result.reason})

    def as_dict(self) -> dict[str, Any]:
        paths = {name: str(getattr(self, name)) for name in ("pdfs", "text", "ledger")}
        return vars(self) | paths | {"kept": self.kept, "losses": dict(self.losses)}
