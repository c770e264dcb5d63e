"""Checking every stored byte against what was recorded."""

import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from maple_core.terminal import progress
from maple_data.dataset.errors import DatasetError
from maple_data.dataset.format.manifest import read_published
from maple_data.dataset.format.tables import read_shards_table
from maple_data.dataset.layout import DAMAGED_SHARDS
from maple_data.dataset.storage import open_store


@dataclass(frozen=True)
class Verification:
    """What `verify` found."""

    shards: int
    """How many were checked."""
    pages: int
    """In the whole dataset."""
    damaged_pages: int
    """In the shards that are damaged."""
    problems: list[str]
    """A sentence for each damaged file."""
    repair: str
    """What to do about the problems; empty if there are none."""

    @property
    def ok(self) -> bool:
        """Whether nothing is damaged."""
        return not self.problems


def verify(location: str | os.PathLike[str]) -> Verification:
    """Read the whole dataset. Damaged shards are noted in it, so that the next build redoes them."""
    store = open_store(location)
    manifest, tables = read_published(store)
    files = (tables.files, tables.ledger, tables.shards, *manifest.vae.files)
    lost = {file: problem for file in files for problem in store.problems([file])}
    problems, repairs = list(lost.values()), []
    if lost:
        names = ", ".join(file.name for file in lost)
        repairs.append(f"To repair it, restore {names} from a copy, or build into a new folder.")

    shards = [] if tables.shards in lost else read_shards_table(store, tables.shards)
    damaged = []
    with (
        ThreadPoolExecutor(4) as threads,
        progress("Verifying", sum(s.rows for s in shards), "pages") as meter,
    ):
        for shard, damage in zip(shards, threads.map(store.problems, (s.files for s in shards)), strict=True):
            meter.advance(shard.rows)
            problems += damage
            if damage:
                damaged.append(shard)
    pages = sum(shard.rows for shard in damaged)
    if damaged:
        repair = "To repair the shards, restore those files from a copy"
        with contextlib.suppress(DatasetError, OSError):  # It may be read-only.
            store.write(DAMAGED_SHARDS, json.dumps([shard.name for shard in damaged]).encode())
            repair += (
                f", or run `maple-data build` again with the same --pdfs and --out: it redoes {pages:,} pages"
            )
        repairs.append(f"{repair}.")
    return Verification(len(shards), manifest.summary.written, pages, problems, " ".join(repairs))
