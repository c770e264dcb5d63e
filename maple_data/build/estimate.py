"""`--dry-run`: build a sample in a scratch folder, and scale it up."""

import random
import tempfile
import time
from dataclasses import dataclass

import numpy as np

from maple_data.build.choices import choose
from maple_data.build.discover import InputFile, find_pdfs
from maple_data.build.driver import worker_setup
from maple_data.build.inventory import Inventory
from maple_data.build.metadata import read_metadata
from maple_data.build.plan import Piece
from maple_data.build.pool import count_workers
from maple_data.build.worker import PROBE, Worker
from maple_data.config import BuildConfig
from maple_data.dataset.draft import existing_manifest, new_manifest
from maple_data.dataset.publish import stored_bytes
from maple_data.dataset.reader import read_inputs
from maple_data.dataset.store import open_store
from maple_data.dataset.stored_vae import store_vae
from maple_data.dataset.tables import FileRecord, file_records, scan_table

_SAMPLE_FILES = 200
_SAMPLE_PAGES = 96
_PAGES_IN_A_ROW = 4


@dataclass(frozen=True)
class Estimate:
    """What a build of the new and changed files would add. Duplicate pages are not foreseen."""

    files: int
    new_files: int
    pages: int
    tokens: int
    bytes: int
    seconds: float
    """Without start-up, on `workers` cores like this machine's."""
    workers: int
    sampled_files: int
    sampled_pages: int


def estimate(config: BuildConfig) -> Estimate:
    """Writes nothing to `config.out`. The sample is built in this process, on this machine."""
    found, store = find_pdfs(config.pdfs), open_store(config.out)
    if config.metadata:
        read_metadata(config.metadata)
    existing = existing_manifest(store)
    choices = choose(config, store, existing)
    # Files are known to be done only if the dataset has no pages pending.
    done = existing and not existing.summary.pending and existing.tables
    inventory = Inventory(
        file_records(scan_table(store, done.files)) if done else [],
        [],
        read_inputs(store),
        config.retry_failed,
    )
    present = {file.origin for file in found}
    new = [file for file in found if inventory.recall(file, present) is None]
    sample = random.Random(0).sample(new, min(len(new), _SAMPLE_FILES))

    with tempfile.TemporaryDirectory(prefix="maple-") as folder:
        scratch = open_store(folder)
        if existing is None:
            assert choices.vae is not None
            vae = store_vae(scratch, choices.vae, cell=0, channels=0)
        else:
            vae = existing.vae
            for file in vae.files:
                scratch.write(file.name, store.read_checked(file))
        setup = worker_setup(config, scratch, choices, vae, found)
        workers = count_workers(setup)
        scratch.write(PROBE, setup.probe)
        worker = Worker()
        facts = worker.start(setup)
        try:
            start = time.monotonic()
            surveyed = [(file, worker.survey([file])[0]) for file in sample]
            survey_seconds = time.monotonic() - start
            documents = list({record.doc_id: (f, record) for f, record in surveyed if record.pages}.values())
            vae = vae.model_copy(update={"cell": facts.cell, "channels": facts.channels})
            result = worker.process(new_manifest(choices.format, vae, choices.settings), _pieces(documents))
        finally:
            worker.stop()

    scale = len(new) / max(len(sample), 1)
    pages = round(scale * sum(record.pages for _, record in documents))
    if config.limit is not None and pages > config.limit:
        scale, pages = scale * config.limit / pages, config.limit
    shards, factor = [result.shard] if result.shard else [], pages / max(len(result.rows), 1)
    return Estimate(
        files=len(found),
        new_files=len(new),
        pages=pages,
        tokens=round(factor * sum(shard.tokens for shard in shards)),
        bytes=round(factor * stored_bytes(shards)),
        seconds=round((factor * result.seconds + scale * survey_seconds) / workers, 1),
        workers=workers,
        sampled_files=len(sample),
        sampled_pages=len(result.rows),
    )


def _pieces(documents: list[tuple[InputFile, FileRecord]]) -> list[Piece]:
    """Short runs of pages, evenly spread, so that the cost of opening a file is shared as in a build."""
    starts = np.cumsum([0, *(record.pages for _, record in documents)])
    step = max(starts[-1] * _PAGES_IN_A_ROW / _SAMPLE_PAGES, _PAGES_IN_A_ROW)
    pieces = []
    for first in np.arange((step - _PAGES_IN_A_ROW) / 2, starts[-1], step).astype(int).tolist():
        for page in range(first, min(first + _PAGES_IN_A_ROW, starts[-1])):
            n = int(np.searchsorted(starts, page, "right")) - 1
            number = page - int(starts[n])
            pieces.append(Piece(*documents[n], number, number + 1))
    return pieces
