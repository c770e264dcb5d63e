"""The driver: documents stream through one worker process a core, and land in their input order."""

import base64
import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import queue
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from maple_core.errors import MapleError, UsageError
from maple_core.terminal import progress
from maple_core.textfiles import read_text
from maple_data.typeset import pandoc
from maple_data.typeset.child import Child, ChildError
from maple_data.typeset.folder import Folder, open_folder
from maple_data.typeset.losses import kept_characters
from maple_data.typeset.report import Outcome, Report
from maple_data.typeset.sources import SYNTAXES, Document, find_files, read_documents

_Job = Future[tuple[Outcome, bytes]]
_START_SECONDS = 300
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
        outcome, pdf = (
            job or submit(document)
        ).result()  # With no job, its PDF has gone since it was queued.
        folder.add(document, outcome, folder.store(key, document, outcome, pdf) if pdf else None)


@contextlib.contextmanager
def _workers(count: int, preamble: str, timeout: float) -> Iterator[Callable[[Document], _Job]]:
    """Processes start only when there is work for them. Each thread here waits on one."""
    with tempfile.TemporaryDirectory(prefix="maple-typeset-") as scratch:
        # -P: a file in the current folder must not stand in for a module.
        argv = [sys.executable, "-P", "-m", "maple_data.typeset.worker", scratch, str(timeout)]
        children = [Child(argv, group=True) for _ in range(count)]
        idle = queue.LifoQueue[Child]()
        for child in children:
            idle.put(child)

        def work(document: Document) -> tuple[Outcome, bytes]:
            child = idle.get()
            try:
                _start(child)
                answer = child.ask(
                    {"text": document.text, "syntax": document.syntax, "preamble": preamble}, timeout
                )
            except ChildError as error:
                return Outcome(
                    reason=f"its worker {error}", characters=kept_characters(document.text, "")[1]
                ), b""
            finally:
                idle.put(child)
            return Outcome(**answer["outcome"]), base64.b64decode(answer["pdf"])

        pool = ThreadPoolExecutor(count)
        try:
            yield lambda document: pool.submit(work, document)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for child in children:
                child.kill()
            pool.shutdown()
            for child in children:
                child.close()


def _start(child: Child) -> None:
    """A worker that cannot start is the installation's fault, and not that of each document in turn."""
    try:
        if not child.running:
            child.ask(None, _START_SECONDS)
    except ChildError as error:
        raise MapleError(f"A typesetting worker {error} as it started. Its own message is above.") from None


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
