"""What a worker does: survey files, turn pages into a shard, rewrite a shard. It knows nothing of Ray."""

import contextlib
import dataclasses
import json
import os
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maple_core.errors import MapleError
from maple_data.build.discover import InputFile, is_url
from maple_data.build.fetch import Fetcher, check_size
from maple_data.build.plan import Piece
from maple_data.config import BuildConfig
from maple_data.dataset import Page
from maple_data.dataset.manifest import Manifest, Settings, VaeRecord
from maple_data.dataset.shards import Rewrite, rewrite_shard, write_shard, written_row
from maple_data.dataset.store import WORK, open_store
from maple_data.dataset.stored_vae import load_stored_vae
from maple_data.dataset.tables import DUPLICATE_PAGE, FAILED, FILTERED, FileRecord, Shard
from maple_data.pages.contamination import Questions
from maple_data.pages.filters import Filters
from maple_data.pages.outcome import PageOptions, PdfError
from maple_data.pages.sandbox import Sandbox
from maple_data.vae import TILE, NonFiniteLatents

PROBE = f"{WORK}/probe"
# A job hands back what is left when it reaches either: they bound memory, and the work lost to a kill.
JOB_SECONDS = 30
SHARD_BYTES = 64_000_000


@dataclass(frozen=True)
class Setup:
    """All that a worker needs to start, on any machine."""

    config: BuildConfig
    location: str
    settings: Settings
    vae: VaeRecord
    questions: Questions | None
    probe: bytes
    """What the driver has just written to PROBE, in the output."""
    sample_input: str | None
    """A path that the driver can see."""


@dataclass(frozen=True)
class VaeFacts:
    cell: int
    channels: int
    tile_seconds: float | None
    """The time to encode a tile, for a VAE that works on tiles."""


@dataclass
class UnitResult:
    rows: list[dict[str, Any]] = field(default_factory=list)
    shard: Shard | None = None
    rest: list[Piece] = field(default_factory=list)
    seconds: float = 0


def failed_record(file: InputFile, error: PdfError, doc_id: str = "") -> FileRecord:
    return FileRecord(
        file.source, doc_id, 0, FAILED, error.reason, error.detail, file.size, file.stamp, file.origin
    )


class Worker:
    def start(self, setup: Setup) -> VaeFacts:
        config, settings = setup.config, setup.settings
        self._config, self._settings, self._store = config, settings, open_store(setup.location)
        self._check_reach(setup)
        # Before the VAE, so that the renderer starts while torch is imported.
        self._sandbox = Sandbox(
            settings.max_tiles, config.page_timeout, config.page_memory_mb, config.password
        )
        self._fetcher = Fetcher(config.max_file_mb)
        self._filters = Filters(settings.min_tokens, settings.max_tokens, setup.questions)
        self._vae = vae = load_stored_vae(self._store, setup.vae, config.device)
        self._options = PageOptions(
            settings.max_tiles, vae.cell, settings.images, config.max_image_megapixels * 1e6
        )
        return VaeFacts(vae.cell, vae.channels, None if vae.per_cell else self._time_a_tile())

    def survey(self, files: Sequence[InputFile]) -> list[FileRecord]:
        """Hash and count the first of `files`: at least one, and as many as time allows."""
        deadline, records = time.monotonic() + JOB_SECONDS, []
        for file in files:
            records.append(self._survey(file))
            if time.monotonic() > deadline:
                break
        self._fetcher.close()
        return records

    def process(self, manifest: Manifest, pieces: Sequence[Piece]) -> UnitResult:
        """Render, encode and write the pieces' pages as one shard, with a ledger row for each."""
        start, result, name = time.monotonic(), UnitResult(), secrets.token_hex(10)
        pages: list[Page] = []
        hashes: set[bytes] = set()
        size = 0
        for piece in pieces:
            for number in range(piece.start, piece.stop):
                if (
                    result.rest
                    or size > SHARD_BYTES
                    or (result.rows and time.monotonic() > start + JOB_SECONDS)
                ):
                    result.rest.append(dataclasses.replace(piece, start=number))
                    break
                row, page = self._page(piece, number, hashes)
                if page is not None:
                    row |= written_row(page, row["pixel_hash"], self._vae.cell, name, len(pages))
                    pages.append(page)
                    hashes.add(row["pixel_hash"])
                    size += page.latents.nbytes + page.background.nbytes + len(page.png or b"")
                result.rows.append(row)
        if pages:
            result.shard = write_shard(self._store, manifest, pages, name)
        result.seconds = time.monotonic() - start
        return result

    def rewrite(self, manifest: Manifest, job: Rewrite) -> Shard:
        return rewrite_shard(self._store, manifest, job)

    def stop(self) -> None:
        self._fetcher.close()
        self._sandbox.close()

    def _check_reach(self, setup: Setup) -> None:
        where = f"A worker on {socket.gethostname()}"
        try:
            if self._store.read(PROBE) != setup.probe:
                raise MapleError("it sees another folder of that name")
            mine = f"{PROBE}-{secrets.token_hex(8)}"
            self._store.write(mine, b"")
            self._store.delete([mine])
        except (OSError, MapleError) as error:
            raise MapleError(
                f"{where} cannot reach the output {setup.location} ({error}). "
                "Give --out a shared file system or an object store that every node can write to."
            ) from None
        sample = setup.sample_input
        if sample is not None and not is_url(sample) and not os.path.exists(os.path.dirname(sample)):
            raise MapleError(
                f"{where} cannot see the input {sample}. Put the PDFs where every node can read them."
            )

    def _time_a_tile(self) -> float:
        side = TILE // self._vae.cell
        pixels, mask = np.full((TILE, TILE, 3), 255, np.uint8), np.ones((side, side), bool)
        for _ in range(2):  # The first call also prepares kernels.
            start = time.monotonic()
            with contextlib.suppress(NonFiniteLatents):
                self._vae.encode(pixels, mask)
        return time.monotonic() - start

    def _survey(self, file: InputFile) -> FileRecord:
        doc_id = ""
        try:
            if file.error:
                raise PdfError("unreadable", file.error)
            check_size(file.size, self._config.max_file_mb)
            path, doc_id = self._fetcher.identify(file)
            pages = self._sandbox.count_pages(path, doc_id)
            if pages > self._config.max_file_pages:
                raise PdfError("too_many_pages", f"It has {pages:,} pages, above max_file_pages.")
        except PdfError as error:
            return failed_record(file, error, doc_id)
        return FileRecord(file.source, doc_id, pages, size=file.size, stamp=file.stamp, origin=file.origin)

    def _page(self, piece: Piece, number: int, hashes: set[bytes]) -> tuple[dict[str, Any], Page | None]:
        """A page's ledger row, and the page if it is kept. `hashes` are those of the shard so far."""
        record = piece.record
        row: dict[str, Any] = {"doc_id": record.doc_id, "number": number}
        try:
            path = self._fetcher.locate(piece.file, record.doc_id)
            try:
                pixels, content = self._sandbox.render(path, record.doc_id, number, self._options)
            finally:  # A file that changed under the renderer gives pages that are neither version's.
                self._fetcher.locate(piece.file, record.doc_id)
            row |= {
                "pixel_hash": content.pixel_hash,
                "tokens": int(content.mask.sum()),
                "detail": content.note,
            }
            dropped = self._filters.reason(content)
            if dropped is None and self._settings.deduplicate and content.pixel_hash in hashes:
                dropped = DUPLICATE_PAGE, None
            if dropped is not None:
                return row | {"status": FILTERED, "reason": dropped[0], "detail": dropped[1]}, None
            latents = self._vae.encode(pixels, content.mask)
        except PdfError as error:
            return row | {"status": FAILED, "reason": error.reason, "detail": error.detail}, None
        except NonFiniteLatents as error:
            return row | {"status": FAILED, "reason": "non_finite", "detail": str(error)}, None
        return row, Page(
            latents=latents,
            pos_2d=np.argwhere(content.mask),
            background=content.background,
            size=content.size,
            text=content.text,
            source=record.source,
            number=number,
            doc_id=record.doc_id,
            png=content.png,
            metadata=json.loads(record.metadata),
        )
