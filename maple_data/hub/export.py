"""A dataset as the hub holds it: Parquet shards, made in memory one by one, and the files that name them."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from maple_data.dataset import Dataset, tables
from maple_data.dataset.convert import shard_reader
from maple_data.dataset.manifest import Manifest, Tables
from maple_data.dataset.parquet_shard import encode_parquet
from maple_data.dataset.publish import live_documents, stored_bytes
from maple_data.dataset.shards import labels_digest
from maple_data.dataset.store import StoredFile
from maple_data.dataset.tables import Shard
from maple_data.hub.privacy import scrubbed

FOLDER_SHARDS = 1000
OURS = re.compile(r"data/[0-9a-f]+/[0-9a-f]{20}\.parquet|tables/\w+-[0-9a-f]{16}\.parquet|vae/[^/]+")
"""The only files that a push ever deletes."""

_NUMBERED = re.compile(r"data/(\d{5,})/")


def labelled_shards(dataset: Dataset) -> list[Shard]:
    """The shards, each with the digest of today's names and metadata: a zarr shard's own goes stale."""
    shards, index = dataset.shards(), dataset.index
    records = {record.doc_id: record for record in live_documents(tables.file_records(dataset.files()))}
    pairs = np.unique(index.shard.astype(np.int64) << 32 | index.doc)
    groups = np.split(pairs & 0xFFFFFFFF, np.searchsorted(pairs >> 32, np.arange(1, len(shards))))

    def labels(doc_ids: Sequence[str]) -> str:
        documents = ((doc_id, records[doc_id].source, records[doc_id].metadata) for doc_id in doc_ids)
        return labels_digest(dataset.manifest, documents)

    return [
        dataclasses.replace(shard, labels=labels(index.doc_ids[group].tolist()))
        for shard, group in zip(shards, groups, strict=True)
    ]


def new_paths(shards: Sequence[Shard], published: Sequence[Shard]) -> list[str]:
    """Places in folders that the published card does not name, so that no reader sees these shards early.

    A file's name stands for its pages and their labels, so a push that is run again knows its own files.
    """
    used = (_NUMBERED.match(shard.files[0].name) for shard in published)
    first = max((int(match[1]) + 1 for match in used if match), default=0)
    names = (hashlib.sha256(f"{shard.name} {shard.labels}".encode()).hexdigest()[:20] for shard in shards)
    return [f"data/{first + n // FOLDER_SHARDS:05}/{name}.parquet" for n, name in enumerate(names)]


def as_parquet(dataset: Dataset, shards: Mapping[str, Shard]) -> Iterator[tuple[Shard, bytes]]:
    """For shards by new path, each one's record and bytes. The next is made while the caller sends one."""
    read = shard_reader(dataset)

    def export(shard: Shard, path: str) -> tuple[Shard, bytes]:
        if dataset.manifest.format == "hf":
            content = dataset.store.read_checked(shard.files[0])
        else:
            content = bytes(encode_parquet(read(shard), dataset.manifest))
        return dataclasses.replace(shard, files=(_record(path, content),)), content

    with ThreadPoolExecutor(1) as thread:
        ahead = None
        for path, shard in shards.items():
            ready, ahead = ahead, thread.submit(export, shard, path)
            if ready:
                yield ready.result()
        if ahead:
            yield ahead.result()


def hub_manifest(dataset: Dataset, shards: Sequence[Shard]) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest of the dataset made of `shards`, and the tables and VAE files that it names.

    Equal content gives equal names and bytes, so pushing an unchanged dataset changes nothing.
    """
    shard_rows = tables.to_batches(map(dataclasses.asdict, shards), tables.SHARDS)
    parts = {
        "files": (scrubbed(dataset.files()), tables.FILES),
        "ledger": (scrubbed(dataset.ledger()), tables.LEDGER),
        "shards": (shard_rows, tables.SHARDS),
    }
    contents, records = {}, {}
    for kind, (batches, schema) in parts.items():
        content = bytes(tables.encode_table(batches, schema))
        name = f"tables/{kind}-{hashlib.sha256(content).hexdigest()[:16]}.parquet"
        contents[name], records[kind] = content, _record(name, content)
    local = dataset.manifest
    contents |= {file.name: dataset.store.read_checked(file) for file in local.vae.files}
    changes = {
        "format": "hf",
        "journal": records["ledger"].sha256[:16],
        "tables": Tables(**records),
        "summary": local.summary.model_copy(update={"bytes": stored_bytes(shards)}),
    }
    return local.model_copy(update=changes), contents


def _record(name: str, content: bytes) -> StoredFile:
    return StoredFile(name, len(content), hashlib.sha256(content).hexdigest())
