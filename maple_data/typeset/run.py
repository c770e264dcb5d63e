"""The driver: documents stream through one worker process a core, and land in their input order."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from maple_core.children import ChildError, Limits, PythonChild, child_pool
from maple_core.errors import UsageError
from maple_core.terminal import progress
from maple_core.textfiles import read_text
from maple_data.typeset import pandoc
from maple_data.typeset.folder import Folder, open_folder
from maple_data.typeset.losses import kept_characters
from maple_data.typeset.report import Outcome, Report
from maple_data.typeset.sources import SYNTAXES, Document, find_files, read_documents

_Job = Future[tuple[Outcome, bytes]]
_QUEUED_A_WORKER = 16
_QUEUED_CHARACTERS = 50_000_000


def typeset(
    inputs: Sequence[str | Path] | str | Path,
    out: str | Path,
    *,
    syntax: str | None = None,
    fields: Sequence[str] = (),
    preamble: str | Path | None = None,
    workers: int | None = None,
    timeout: float = 600,
) -> Report:
    """Write `out/pdfs/` and `out/text.jsonl`, which hold the same documents with the same content.

    `inputs` are files, folders or globs. `syntax` overrides their suffixes; table rows are Markdown
    without it. `fields` are the columns that make a row's document. `preamble` is a file of LaTeX
    definitions. A document that takes over `timeout` seconds fails, and costs only itself.
    Running again reuses finished documents and deletes the PDFs that the inputs no longer give.
    """
    if syntax not in (None, *SYNTAXES):
        raise UsageError(f"--from takes {', '.join(SYNTAXES)}, not '{syntax}'.")
    if (workers is not None and workers < 1) or timeout <= 0:
        raise UsageError("--workers and --timeout must be above zero.")
    out = Path(out).expanduser()
    files = find_files([inputs] if isinstance(inputs, str | Path) else inputs, out, syntax)
    definitions = read_text(preamble) if preamble else ""
    recipe, workers = _recipe(definitions), workers or _cores()
    documents = read_documents(files, syntax, fields)
    with (
        open_folder(out) as folder,
        _workers(workers, definitions, timeout) as submit,
        progress("Typesetting", None, "documents") as meter,
    ):
        waiting: deque[tuple[Document, str, _Job | None]] = deque()
        for document in documents:
            key = hashlib.sha256(json.dumps([recipe, document.syntax, document.text]).encode()).hexdigest()
            idle = document.unreadable or folder.finished(key)
            waiting.append((document, key, None if idle else submit(document)))
            while waiting and (
                len(waiting) > workers * _QUEUED_A_WORKER
                or sum(len(entry[0].text) for entry in waiting) > _QUEUED_CHARACTERS
                or waiting[0][2] is None
                or waiting[0][2].done()
            ):
                _land(folder, submit, *waiting.popleft())
                meter.advance()
        while waiting:
            _land(folder, submit, *waiting.popleft())
            meter.advance()
    return folder.report


def _land(
    folder: Folder, submit: Callable[[Document], _Job], document: Document, key: str, job: _Job | None
) -> None:
    if document.unreadable:
        folder.add(document, Outcome(reason=document.unreadable), None)
    elif job is None and (earlier := folder.finished(key)):
        folder.report.reused += 1
        folder.add(document, *earlier)
    else:
        job = job or submit(document)  # Without a job, its earlier PDF was deleted while it waited.
        try:
            outcome, pdf = job.result()
        except ChildError as error:
            characters = kept_characters(document.text, "")[1]
            outcome, pdf = Outcome(reason=f"its worker {error}", characters=characters), b""
        folder.add(document, outcome, folder.store(key, document, outcome, pdf) if pdf else None)


@contextlib.contextmanager
def _workers(count: int, preamble: str, timeout: float) -> Iterator[Callable[[Document], _Job]]:
    with tempfile.TemporaryDirectory(prefix="maple-typeset-") as scratch:
        children = [
            PythonChild("maple_data.typeset.worker:start", Path(scratch), timeout, limits=Limits(timeout))
            for _ in range(count)
        ]
        with child_pool(children) as submit:
            yield lambda document: submit(document.text, document.syntax, preamble)


def _recipe(preamble: str) -> str:
    """A hash of all but the source that decides a PDF. It also fails early if a package is missing."""
    pandoc.executable()
    digest = hashlib.sha256(preamble.encode())
    for module, package in (("typst", "typst"), ("pymupdf", "pymupdf"), ("fontTools", "fonttools")):
        if importlib.util.find_spec(module) is None:
            raise ModuleNotFoundError(name=package)
        digest.update(importlib.metadata.version(package).encode())
    digest.update(importlib.metadata.version("pypandoc_binary").encode())
    for path in sorted(Path(__file__).parent.iterdir()):
        if path.suffix in (".py", ".lua", ".typ"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
