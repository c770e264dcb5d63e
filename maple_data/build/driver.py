"""A build from end to end. The driver holds no pixels and no latents: it plans, commits and publishes."""

import contextlib
import json
import logging
import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from maple_core.terminal import duration, progress
from maple_data.build.choices import Choices, choose
from maple_data.build.discover import InputFile, find_pdfs, local_roots
from maple_data.build.inventory import Changes, Inventory
from maple_data.build.metadata import attach, read_metadata
from maple_data.build.plan import Piece, Units, count_pages, plan
from maple_data.build.pool import Pool, open_pool
from maple_data.build.worker import PROBE, Setup, VaeFacts
from maple_data.config import BuildConfig
from maple_data.dataset import Dataset
from maple_data.dataset.convert import QUESTIONS
from maple_data.dataset.draft import Draft, hold, new_manifest
from maple_data.dataset.manifest import VaeRecord
from maple_data.dataset.publish import publish
from maple_data.dataset.reader import INPUTS, read_inputs
from maple_data.dataset.shards import Rewrite
from maple_data.dataset.store import LocalStore, Store
from maple_data.dataset.stored_vae import store_vae
from maple_data.dataset.tables import FAILED, Shard
from maple_data.dataset.writer import column_types

logger = logging.getLogger(__name__)

_SURVEY_BATCH = 256
_PAGE_EXAMPLES = 20


@dataclass(frozen=True)
class BuildReport:
    summary: dict[str, Any]
    """Of the dataset as a whole, as `Dataset.summary` gives it."""
    new_pages: int
    """Pages processed by this call."""
    replaced_files: int
    renamed_files: int
    missing_files: list[str]
    """Files that the dataset knows and the input no longer has. Their pages are kept."""
    failed_pages: list[dict[str, Any]]
    """The first few that failed in this call. The ledger has all."""
    seconds: float
    startup_seconds: float

    def as_dict(self) -> dict[str, Any]:
        return self.summary | {name: value for name, value in vars(self).items() if name != "summary"}


class _Workers:
    """Starts Ray at the first need, so that a build with nothing to do ends at once."""

    def __init__(self, stack: contextlib.ExitStack, store: Store, setup: Setup) -> None:
        self._stack, self._store, self._setup = stack, store, setup
        self._started: tuple[Pool, VaeFacts] | None = None
        self.startup_seconds = 0.0

    def get(self) -> tuple[Pool, VaeFacts]:
        if self._started is None:
            logger.info("Starting workers.")
            start = time.monotonic()
            self._store.write(PROBE, self._setup.probe)
            self._started = self._stack.enter_context(open_pool(self._setup))
            self.startup_seconds = time.monotonic() - start
        return self._started


def build(config: BuildConfig) -> BuildReport:
    """Bring the dataset at `config.out` up to date with `config.pdfs`, doing only what is new."""
    start = time.monotonic()
    found = find_pdfs(config.pdfs)
    metadata = read_metadata(config.metadata) if config.metadata else None
    with hold(config.out) as (store, lease, existing), contextlib.ExitStack() as stack:
        choices = choose(config, store, existing)
        if existing is not None:
            vae = existing.vae
        else:  # Stored first, since that is where workers on other machines find it.
            assert choices.vae is not None
            vae = store_vae(store, choices.vae, cell=0, channels=0)
        workers = _Workers(stack, store, worker_setup(config, store, choices, vae, found))
        if existing is None:
            facts = workers.get()[1]
            vae = vae.model_copy(update={"cell": facts.cell, "channels": facts.channels})
        draft = Draft(store, lease, existing or new_manifest(choices.format, vae, choices.settings))
        _remember(store, config, choices, found)

        published = draft.files
        changes = _take_inventory(draft, workers, found, config)
        draft.files = changes.files if metadata is None else attach(changes.files, metadata, found)
        columns = column_types(json.loads(file.metadata) for file in draft.files)
        draft.manifest = draft.manifest.model_copy(update={"metadata_columns": columns})
        damaged = draft.forget_damaged_shards(lambda doc_ids: doc_ids <= changes.inputs.keys())
        pieces = plan(draft, changes.inputs, config.retry_failed, config.limit)
        failures = _process(draft, workers, pieces, config) if pieces else []

        def rewriter(jobs: Sequence[Rewrite]) -> Iterator[tuple[Rewrite, Shard]]:
            remaining = iter(jobs)
            with progress("Rewriting", len(jobs), "shards") as meter:
                for done in workers.get()[0].run("rewrite", lambda: next(remaining, None), draft.manifest):
                    meter.advance()
                    yield done

        if draft.manifest.tables and draft.files == published and draft.journal.is_empty() and not damaged:
            draft.tidy()  # A build may have been killed between publishing and this.
        else:
            publish(draft, rewriter)
        store.delete([PROBE])
        summary = Dataset(store.location).summary()
    summary["failed_files"] += [
        {"source": file.source, "reason": file.reason, "detail": f"{file.detail} Its earlier pages are kept."}
        for file in changes.unreadable
    ]
    return BuildReport(
        summary=summary,
        new_pages=count_pages(pieces),
        replaced_files=changes.replaced,
        renamed_files=changes.renamed,
        missing_files=changes.missing,
        failed_pages=failures,
        seconds=round(time.monotonic() - start, 2),
        startup_seconds=round(workers.startup_seconds, 2),
    )


def worker_setup(
    config: BuildConfig, store: Store, choices: Choices, vae: VaeRecord, found: Sequence[InputFile]
) -> Setup:
    sample = next((file.path for file in found if not file.error), None)
    return Setup(
        config, store.location, choices.settings, vae, choices.questions, secrets.token_bytes(16), sample
    )


def _remember(store: Store, config: BuildConfig, choices: Choices, found: Sequence[InputFile]) -> None:
    """Keep the questions for later builds, and the input folders for `maple-data show`."""
    if config.decontaminate and choices.questions is not None:
        store.write(QUESTIONS, choices.questions.to_bytes())
        logger.info(
            "Checking pages against %d questions; %d more are too short to check.",
            len(choices.questions),
            choices.questions.too_short,
        )
    if isinstance(store, LocalStore):
        roots = list(dict.fromkeys(local_roots(found) + read_inputs(store)))
        store.write(INPUTS, json.dumps(roots).encode())


def _take_inventory(
    draft: Draft, workers: _Workers, found: Sequence[InputFile], config: BuildConfig
) -> Changes:
    inventory = Inventory(draft.files, draft.journal.files(), read_inputs(draft.store), config.retry_failed)
    present = {file.origin for file in found}
    unknown = [file for file in found if inventory.recall(file, present) is None]
    if config.limit is None:
        _survey(draft, workers, unknown, inventory)
        return inventory.changes(found, present)
    # Under a limit, read only about as many files as it takes to reach it.
    wave = 4
    while (count := inventory.first_pages(found, config.limit)) is None:
        _survey(draft, workers, unknown[:wave], inventory)
        unknown, wave = unknown[wave:], 2 * wave
    return inventory.changes(found[:count], present)


def _survey(draft: Draft, workers: _Workers, files: Sequence[InputFile], inventory: Inventory) -> None:
    if not files:
        return
    pool, waiting = workers.get()[0], deque(files)

    def take() -> list[InputFile] | None:
        count = min(-(-len(waiting) // (2 * pool.size)), _SURVEY_BATCH)
        return [waiting.popleft() for _ in range(count)] or None

    with progress("Reading", len(files), "files") as meter:
        for batch, records in pool.run("survey", take):
            waiting.extend(batch[len(records) :])
            draft.journal.commit_files(records)
            inventory.add(records)
            meter.advance(len(records))


def _process(
    draft: Draft, workers: _Workers, pieces: Sequence[Piece], config: BuildConfig
) -> list[dict[str, Any]]:
    """Run the pieces, committing each result. Returns the first few pages that failed."""
    (pool, facts), pages = workers.get(), count_pages(pieces)
    if facts.tile_seconds is not None:
        most = facts.tile_seconds * draft.manifest.settings.max_tiles * pages / min(pool.size, pages)
        logger.info(
            "This VAE takes %.2f s a tile on %s, so expect up to about %s for %d pages.%s",
            *(facts.tile_seconds, config.device, duration(most), pages),
            " --device cuda or the built-in VAE is much faster." if config.device == "cpu" else "",
        )
    units = Units(pieces, pool.size, 8 if facts.tile_seconds is None else 1, config.shard_pages)
    failures: list[dict[str, Any]] = []
    with progress("Building", pages, "pages") as meter:
        for unit, result in pool.run("process", units.take, draft.manifest):
            units.put_back(result.rest)
            draft.lease.check()
            draft.journal.commit_pages(result.rows, result.shard)
            meter.advance(len(result.rows))
            sources = {piece.record.doc_id: piece.record.source for piece in unit}
            failures += [
                {"source": sources[row["doc_id"]]} | {key: row[key] for key in ("number", "reason", "detail")}
                for row in result.rows
                if row["status"] == FAILED
            ][: _PAGE_EXAMPLES - len(failures)]
    return failures
