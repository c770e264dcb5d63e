"""Which ledger rows stand, given the published ones and the receipts.

Planning and publishing both ask this, so a page is planned exactly when it would otherwise have no row.
Only keys are held in memory, 32 bytes a row.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from maple_data.dataset import tables

# When two receipts speak of one page, the later state in this list stands.
PASSING, FAILED, DUPLICATE, FILTERED, WRITTEN = range(5)


@dataclass(frozen=True)
class Keys:
    """One entry for each row scanned, in order."""

    doc: NDArray[np.int32]
    """The document's number, or -1 for a row that is void: its document or its shard has gone."""
    number: NDArray[np.int32]
    state: NDArray[np.int8]
    fresh: NDArray[np.bool_]
    """From a receipt."""
    pixel_hash: NDArray[np.uint64]
    """[N, 2]"""
    shard: NDArray[np.int32]
    row: NDArray[np.int16]


@dataclass(frozen=True)
class Outcome:
    stands: NDArray[np.bool_]
    demoted: NDArray[np.bool_]
    """Written rows that stand as duplicates."""


def scan_keys(
    batches: Iterable[tuple[pa.RecordBatch, bool]], documents: dict[str, int], shards: dict[str, int]
) -> Keys:
    """Keys of (ledger batch, whether it is from receipts) pairs."""
    empty = pa.RecordBatch.from_pylist([], tables.LEDGER)
    columns = [[part] for part in _batch_keys(empty, False, documents, shards)]
    for batch, fresh in batches:
        for column, part in zip(columns, _batch_keys(batch, fresh, documents, shards), strict=True):
            column.append(part)
    joined = []
    while columns:  # One column at a time, so that the parts are freed as it goes.
        joined.append(np.concatenate(columns.pop(0)))
    return Keys(*joined)


def _batch_keys(
    batch: pa.RecordBatch, fresh: bool, documents: dict[str, int], shards: dict[str, int]
) -> tuple[NDArray[Any], ...]:
    def among(column: str, *values: str) -> NDArray[np.bool_]:
        return np.asarray(pc.is_in(batch[column], pa.array(values)))

    number = batch["number"].to_numpy().copy()
    shard = tables.positions(batch["shard"], shards)
    state = np.full(len(batch), FILTERED, np.int8)
    state[among("status", tables.WRITTEN)] = WRITTEN
    state[among("status", tables.FAILED)] = FAILED
    state[among("reason", *tables.PASSING_FAILURES)] = PASSING
    state[among("reason", tables.DUPLICATE_PAGE)] = DUPLICATE
    doc = tables.positions(batch["doc_id"], documents)
    # Rows about whole files are derived from the files table at each publication.
    derived = (number < 0) | among("reason", tables.DUPLICATE_FILE, tables.REMOVED)
    doc[derived | ((state == WRITTEN) & (shard < 0))] = -1
    hashes = batch["pixel_hash"].fill_null(bytes(16))
    pixel_hash = np.frombuffer(hashes.buffers()[1] or b"", np.uint64, 2 * len(batch), 16 * hashes.offset)
    row = batch["row"].fill_null(-1).to_numpy().astype(np.int16)
    return doc, number, state, np.full(len(batch), fresh), pixel_hash.reshape(-1, 2).copy(), shard, row


def settle(keys: Keys, deduplicate: bool) -> Outcome:
    stands = keys.doc >= 0
    page = keys.doc.astype(np.int64) << 32 | keys.number

    # A page with several rows was retried. A receipt's row replaces a published one.
    rivals = _repeated(page, stands)
    rivals = rivals[np.lexsort((keys.state[rivals], keys.fresh[rivals], page[rivals]))]
    stands[rivals[:-1][page[rivals[:-1]] == page[rivals[1:]]]] = False

    demoted = np.zeros_like(stands)
    if deduplicate:
        # Of equal pages a published one stays; among new ones, the smallest (doc_id, number).
        written = stands & (keys.state == WRITTEN)
        high, low = keys.pixel_hash.T
        twins = _repeated(high, written)
        twins = twins[np.lexsort((page[twins], keys.fresh[twins], low[twins], high[twins]))]
        demoted[twins[1:][(keys.pixel_hash[twins[1:]] == keys.pixel_hash[twins[:-1]]).all(1)]] = True

        # A duplicate whose survivor has gone loses its row, and so is processed again.
        duplicates = np.flatnonzero(stands & (keys.state == DUPLICATE))
        survivors = np.flatnonzero(written & _among(high, high[duplicates]))
        whole = keys.pixel_hash.view("S16")[:, 0]
        stands[duplicates[~_among(whole[duplicates], whole[survivors])]] = False
    return Outcome(stands, demoted)


def _repeated(values: NDArray[Any], considered: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Where the considered values occur more than once. Few do, so only those need an indirect sort."""
    ordered = values[considered]
    ordered.sort()
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    del ordered
    return np.flatnonzero(considered & _among(values, repeats))


def _among(values: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.bool_]:
    """As `np.isin`, which would sort all of `values` and take several times their memory."""
    found = np.zeros(len(values), bool)
    if len(wanted):
        wanted = np.sort(wanted)
        for start in range(0, len(values), 2**20):
            part = values[start : start + 2**20]
            found[start : start + 2**20] = wanted[np.searchsorted(wanted[:-1], part)] == part
    return found
