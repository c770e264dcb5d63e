"""A build from start to end. The driver plans, commits and publishes; the workers handle the pages."""

import json
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from maple_core.files import InputFile
from maple_core.terminal import counted, duration, progress
from maple_data.build.discover import find_pdfs, local_roots
from maple_data.build.inventory import Inventory
from maple_data.build.metadata import attach, read_metadata
from maple_data.build.options import resolve_options
from maple_data.build.plan import JobQueue, PageRange, count_pages, plan
from maple_data.build.pool import Workers
from maple_data.build.worker import WorkerSetup
from maple_data.config import BuildConfig
from maple_data.dataset import Dataset
from maple_data.dataset.format.shards import ShardRows
from maple_data.dataset.format.tables import FAILED, FILTERED, WRITTEN, Shard
from maple_data.dataset.layout import INPUTS, QUESTIONS
from maple_data.dataset.reader import read_inputs
from maple_data.dataset.storage import LocalStore
from maple_data.dataset.writing.transaction import Transaction, open_transaction

logger = logging.getLogger(__name__)

# One core does this much in a few seconds, which is about the time that Ray takes to start.
_SMALL_FILES, _SMALL_BYTES, _SMALL_PAGES, _SMALL_SHARDS = 32, 500_000_000, 256, 4
_MAX_FILES_PER_SCAN = 256
_FAILED_PAGES_REPORTED = 20


@dataclass(frozen=True)
class BuildReport:
    """What a call of `build` did."""

    summary: dict[str, Any]
    """Of the dataset as a whole, as `Dataset.summary` gives it."""
    new_pages: int
    """Pages processed by this call: `new_written + new_filtered + new_failed`."""
    replaced_files: int
    """Files whose content has changed, and whose pages were replaced."""
    renamed_files: int
    """Files that were found under a new name, and not processed again."""
    missing_files: list[str]
    """Files that the dataset knows and the input no longer has. Their pages are kept."""
    failed_pages: list[dict[str, Any]]
    """The first 20 pages that failed in this call. The ledger has all."""
    seconds: float
    """The time of the whole call."""
    startup_seconds: float
    """The part of `seconds` spent starting Ray and the workers."""
    new_written: int = 0
    """New pages that were stored."""
    new_filtered: int = 0
    """New pages that were left out on purpose, such as blank pages and duplicates."""
    new_failed: int = 0
    """New pages that could not be read, rendered or encoded."""

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints: the summary's keys and the other fields, in one flat dict."""
        return self.summary | {name: value for name, value in vars(self).items() if name != "summary"}


def build(config: BuildConfig) -> BuildReport:
    """Bring the dataset at `config.out` up to date with `config.pdfs`, doing only what is new."""
    start = time.monotonic()
    found = find_pdfs(config.pdfs)
    metadata = read_metadata(config.metadata) if config.metadata else None
    with open_transaction(config.out) as transaction:
        store = transaction.store
        manifest, questions = resolve_options(config, store, transaction.existing)
        sample = next((file.path for file in found if not file.error), None)
        with Workers(WorkerSetup(config, store.location, manifest, questions, sample)) as workers:
            if transaction.existing is None:
                transaction.create(manifest.changed(vae=workers.get().vae.record))
            if config.decontaminate and questions is not None:  # Later builds check the same questions.
                store.write(QUESTIONS, questions.to_bytes())
                count = counted(len(questions), "question")
                logger.info("Checking pages against %s; %d more are too short.", count, questions.too_short)
            roots = list(dict.fromkeys(local_roots(found) + read_inputs(store)))
            if isinstance(store, LocalStore):  # `maple-data show` looks for the PDFs in these folders.
                store.write(INPUTS, json.dumps(roots).encode())

            scanned = transaction.journal.files()
            inventory = Inventory(found, transaction.files, scanned, roots, config.retry_failed)
            if inventory.files_within(config.limit) is None:
                _scan_files(transaction, workers, inventory, config.limit)
            changes = inventory.changes(inventory.files_within(config.limit))
            files = changes.files if metadata is None else attach(changes.files, metadata, found)
            transaction.set_files(files)
            transaction.drop_damaged_shards(lambda doc_ids: doc_ids <= changes.inputs.keys())
            ranges = plan(transaction, changes.inputs, config.retry_failed, config.limit)
            statuses, failures = _process_pages(transaction, workers, ranges, config)
            duplicates = transaction.publish(lambda jobs: _rewrite_shards(transaction, workers, jobs))
        summary = Dataset(store.location).summary()
    summary["failed_files"] += [
        {"source": file.source, "reason": file.reason, "detail": f"{file.detail} Its earlier pages are kept."}
        for file in changes.unreadable
    ]
    # Only publishing finds duplicates across shards. After an interruption, some may be the earlier call's.
    duplicates = min(duplicates, statuses[WRITTEN])
    return BuildReport(
        summary=summary,
        new_pages=count_pages(ranges),
        replaced_files=changes.replaced,
        renamed_files=changes.renamed,
        missing_files=changes.missing,
        failed_pages=failures,
        seconds=round(time.monotonic() - start, 2),
        startup_seconds=round(workers.startup_seconds, 2),
        new_written=statuses[WRITTEN] - duplicates,
        new_filtered=statuses[FILTERED] + duplicates,
        new_failed=statuses[FAILED],
    )


def _scan_files(transaction: Transaction, workers: Workers, inventory: Inventory, limit: int | None) -> None:
    """Hash the unknown files and count their pages, or only about as many as it takes to reach `limit`."""
    waiting, scanned = deque(inventory.unknown), 0
    pool = workers.get(small=len(waiting) <= _SMALL_FILES and sum(f.size for f in waiting) <= _SMALL_BYTES)

    def next_job() -> list[InputFile] | None:
        if inventory.files_within(limit) is not None:
            return None
        wanted = len(waiting) if limit is None else min(len(waiting), scanned + 1)
        count = min(math.ceil(wanted / (2 * pool.size)), _MAX_FILES_PER_SCAN)
        return [waiting.popleft() for _ in range(count)] or None

    with progress("Reading", len(waiting), "files") as meter:
        for job, records in pool.run("scan", next_job):
            waiting.extendleft(reversed(job[len(records) :]))
            transaction.journal.commit_files(records)
            inventory.add(records)
            scanned += len(records)
            meter.advance(len(records))


def _process_pages(
    transaction: Transaction, workers: Workers, ranges: Sequence[PageRange], config: BuildConfig
) -> tuple[Counter[str], list[dict[str, Any]]]:
    """Process the pages, committing each result. Returns the count of each status, and the first failures."""
    if not ranges:
        return Counter(), []
    pages = count_pages(ranges)
    pool = workers.get(small=pages <= _SMALL_PAGES)
    if (tile_seconds := pool.vae.tile_seconds) is not None:
        most = tile_seconds * transaction.manifest.settings.max_tiles * pages / min(pool.size, pages)
        logger.info(
            "This VAE takes %.2f s a tile on %s, so expect up to about %s for %s.%s",
            *(tile_seconds, config.device, duration(most), counted(pages, "page")),
            " --device cuda or the built-in VAE is much faster." if config.device == "cpu" else "",
        )
    jobs = JobQueue(
        ranges, pool.size, min_pages=8 if tile_seconds is None else 1, max_pages=config.shard_pages
    )
    statuses: Counter[str] = Counter()
    failures: list[dict[str, Any]] = []
    with progress("Building", pages, "pages") as meter:
        for job, result in pool.run("process", jobs.next_job, transaction.manifest):
            jobs.put_back(result.unfinished)
            transaction.commit_pages(result.rows, result.shard)
            meter.advance(len(result.rows))
            statuses.update(row["status"] for row in result.rows)
            sources = {part.record.doc_id: part.record.source for part in job}
            failures += [
                {"source": sources[row["doc_id"]]} | {key: row[key] for key in ("number", "reason", "detail")}
                for row in result.rows
                if row["status"] == FAILED
            ][: _FAILED_PAGES_REPORTED - len(failures)]
    return statuses, failures


def _rewrite_shards(
    transaction: Transaction, workers: Workers, jobs: Sequence[ShardRows]
) -> Iterator[tuple[ShardRows, Shard]]:
    pool, remaining = workers.get(small=len(jobs) <= _SMALL_SHARDS), iter(jobs)
    with progress("Rewriting", len(jobs), "shards") as meter:
        for done in pool.run("rewrite", lambda: next(remaining, None), transaction.manifest):
            meter.advance()
            yield done
