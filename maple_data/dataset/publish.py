"""Publishing: settle the ledger, rewrite the shards that lose rows, write the tables, then the manifest."""

import dataclasses
import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from maple_data.dataset import settle, tables
from maple_data.dataset.draft import Draft
from maple_data.dataset.manifest import Manifest, Summary, Tables
from maple_data.dataset.shards import Rewrite, labels_digest, rewrite_shard
from maple_data.dataset.tables import LEDGER, FileRecord, Shard

Rewriter = Callable[[Sequence[Rewrite]], Iterable[tuple[Rewrite, Shard]]]
_PLACE_COLUMNS = LEDGER.names[LEDGER.names.index("shard") :]


def live_documents(files: Iterable[FileRecord]) -> list[FileRecord]:
    """The one record of each document whose pages belong in the dataset, by doc_id."""
    return sorted((file for file in files if file.status == tables.PRIMARY), key=lambda file: file.doc_id)


def publish(draft: Draft, rewriter: Rewriter | None = None, receipts: bool = True) -> None:
    """Make `draft.files` and the receipts the dataset. With `receipts` false they wait for a later build.

    `rewriter` does the rewriting elsewhere, in any order; by default this process does it.
    """
    store, manifest = draft.store, draft.manifest
    documents, known = live_documents(draft.files), draft.all_shards(receipts)
    keys = draft.keys(documents, known, receipts)
    outcome = settle.settle(keys, manifest.settings.deduplicate)
    stored = outcome.stands & ~outcome.demoted & (keys.state == settle.WRITTEN)
    fingerprint = _fingerprint(manifest, documents, keys, stored)

    shards, jobs = _close_up_rows(manifest, documents, known, keys, stored)
    done = (
        rewriter(jobs) if rewriter and jobs else ((job, rewrite_shard(store, manifest, job)) for job in jobs)
    )
    shards.update((job.shard.name, shard) for job, shard in done)
    names = pa.array([shards.get(shard.name, shard).name for shard in known], pa.string())
    sources = pa.array([record.source for record in documents], pa.string())

    def settled() -> Iterator[pa.RecordBatch]:
        start = 0
        for batch, _ in draft.ledger(receipts):
            rows = start + np.flatnonzero(outcome.stands[start : start + len(batch)])
            columns = dict(zip(LEDGER.names, batch.take(rows - start).columns, strict=True))
            start += len(batch)
            columns["source"] = sources.take(keys.doc[rows])
            columns["shard"] = names.take(pa.array(keys.shard[rows], mask=~stored[rows]))
            columns["row"] = pa.array(keys.row[rows].astype(np.int32), mask=~stored[rows])
            yield pa.RecordBatch.from_pydict(_demote(columns, outcome.demoted[rows]), LEDGER)
        yield from tables.to_batches(_file_rows(draft.files), LEDGER)

    totals: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    live = sorted(shards.values(), key=lambda shard: shard.first)
    written = Tables(
        ledger=tables.write_table(store, "ledger", (_count(b, totals, reasons) for b in settled()), LEDGER),
        files=tables.write_table(store, "files", tables.file_batches(draft.files), tables.FILES),
        shards=tables.write_shards_table(store, live),
    )
    summary = Summary(
        files=len(draft.files),
        reasons=dict(sorted(reasons.items())),
        pending=sum(record.pages for record in documents) - int(outcome.stands.sum()),
        bytes=stored_bytes(live),
        **totals,
    )
    changes = {"tables": written, "summary": summary, "fingerprint": fingerprint}
    if receipts:  # A new journal voids the old receipts in the same write that publishes them.
        changes["journal"] = secrets.token_hex(8)
    draft.commit(manifest.model_copy(update=changes), live)


def stored_bytes(shards: Iterable[Shard]) -> int:
    return sum(file.size for shard in shards for file in shard.files)


def _close_up_rows(
    manifest: Manifest,
    documents: Sequence[FileRecord],
    known: Sequence[Shard],
    keys: settle.Keys,
    stored: NDArray[np.bool_],
) -> tuple[dict[str, Shard], list[Rewrite]]:
    """The shards that stay as they are, and those to rewrite. `keys.row` becomes the rows after that."""
    order = np.flatnonzero(stored)
    order = order[np.argsort(keys.shard[order], kind="stable")]
    counts = np.bincount(keys.shard[order], minlength=len(known))
    whole, jobs = {}, []
    for shard, end, count in zip(known, np.cumsum(counts), counts, strict=True):
        if count == 0:
            continue
        members = order[end - count : end]
        records = [documents[n] for n in np.unique(keys.doc[members])]
        # Plain load_dataset knows no files table, so Parquet must hold today's names and metadata itself.
        current = manifest.format == "zarr" or shard.labels == labels_digest(
            manifest, ((record.doc_id, record.source, record.metadata) for record in records)
        )
        if count == shard.rows and current:
            whole[shard.name] = shard
        else:
            jobs.append(Rewrite(shard, keys.row[members].tolist(), {r.doc_id: r for r in records}))
            keys.row[members] = np.arange(count)
    return whole, jobs


def _demote(columns: dict[str, pa.Array], demoted: NDArray[np.bool_]) -> dict[str, pa.Array]:
    if not demoted.any():
        return columns
    values = dict.fromkeys(_PLACE_COLUMNS) | {"status": tables.FILTERED, "reason": tables.DUPLICATE_PAGE}
    return columns | {
        name: pc.if_else(demoted, pa.scalar(value, columns[name].type), columns[name])
        for name, value in values.items()
    }


def _file_rows(files: Iterable[FileRecord]) -> Iterator[dict[str, Any]]:
    """Ledger rows for the files whose pages are not processed: failed, copied or removed."""
    for file in files:
        row = {"doc_id": file.doc_id, "source": file.source, "detail": file.detail or None}
        if file.status == tables.FAILED:
            yield row | {"number": -1, "status": tables.FAILED, "reason": file.reason}
        elif file.status != tables.PRIMARY:
            reason = tables.REMOVED if file.status == tables.REMOVED else tables.DUPLICATE_FILE
            for number in range(file.pages):
                yield row | {"number": number, "status": tables.FILTERED, "reason": reason}


def _count(batch: pa.RecordBatch, totals: Counter[str], reasons: Counter[str]) -> pa.RecordBatch:
    pages = batch.select(["status", "reason", "tokens", "characters"]).filter(
        pc.greater_equal(batch["number"], 0)
    )
    for counter, column in ((totals, "status"), (reasons, "reason")):
        counter.update(
            {n["values"]: n["counts"] for n in pages[column].drop_null().value_counts().to_pylist()}
        )
    written = pages.filter(pc.equal(pages["status"], tables.WRITTEN))
    totals["pages"] += len(pages)
    totals["tokens"] += int(written["tokens"].to_numpy().sum(dtype=np.int64))
    totals["textless"] += int((written["characters"].to_numpy() == 0).sum())
    return batch


def _fingerprint(
    manifest: Manifest, documents: Sequence[FileRecord], keys: settle.Keys, stored: NDArray[np.bool_]
) -> str:
    settings = json.dumps([manifest.vae.sha256, manifest.settings.model_dump()], sort_keys=True)
    digest = hashlib.sha256(settings.encode())
    for record, count in zip(documents, np.bincount(keys.doc[stored], minlength=len(documents)), strict=True):
        if count:
            digest.update(f"{record.doc_id} {count}\n".encode())
    pages = keys.doc[stored].astype(np.int64) << 32 | keys.number[stored]
    pages.sort()
    digest.update(pages.astype("<u4").data)  # The low halves: each document's page numbers.
    return digest.hexdigest()


def elect_primaries(files: Iterable[FileRecord]) -> list[FileRecord]:
    """Give each document one PRIMARY file: the one it had, or else the smallest name. Sorted by source."""
    ordered = sorted(files, key=lambda file: (file.source, file.origin))
    removed = {file.doc_id for file in ordered if file.status == tables.REMOVED}
    primaries: dict[str, FileRecord] = {}
    for status in (tables.PRIMARY, tables.COPY):
        for file in ordered:
            if file.status == status:
                primaries.setdefault(file.doc_id, file)

    def elected(file: FileRecord) -> FileRecord:
        if file.doc_id in removed:
            status, detail = tables.REMOVED, ""
        elif file.status == tables.FAILED:
            return file
        elif primaries[file.doc_id] is file:
            status, detail = tables.PRIMARY, ""
        else:
            status, detail = tables.COPY, f"same bytes as {primaries[file.doc_id].source}"
        unchanged = (file.status, file.detail) == (status, detail)
        return file if unchanged else dataclasses.replace(file, status=status, reason="", detail=detail)

    return [elected(file) for file in ordered]
